"""Evidence and summaries of several speakers, from given logits."""

import numpy as np
import pytest
from msgspec import structs

from snap_agent import Alert, Clear, Origin
from snap_agent.model.contract import Contract, PolicySettings
from snap_agent.pipeline.items import Block, Ended
from snap_agent.pipeline.scoring.policy import sigmoid
from snap_agent.pipeline.scoring.signatures import KnownGenerators
from snap_agent.pipeline.scoring.stream_state import BlockResult, StreamState

ORIGIN = Origin("call.wav", "1")
CONTRACT = Contract(
    name="test",
    block_samples=32_000,
    window_blocks=1,
    pooled_width=1,
    threshold=sigmoid(3),
    policy=PolicySettings(memory=0.5, min_blocks=1),
    error_rates={},
    provenance={},
)


def score_turns(turns, **ended_fields):
    """Each (speaker, logit) is one block of 2 s. Returns the state, its events and its summary."""
    state, events = StreamState(ORIGIN, CONTRACT, CONTRACT.threshold), []
    for index, (speaker, logit) in enumerate(turns):
        block = Block(np.empty(0), ((32_000 * index, 32_000 * (index + 1)),), 32_000)
        events += state.add_result(speaker, block, BlockResult(logit, logit, None), None)
    sample_count = 32_000 * len(turns)
    ended = Ended(ORIGIN, sample_count, sample_count, **ended_fields)
    return state, events, state.create_summary(ended)


def test_evidence_does_not_fade_while_others_talk():
    state, events, summary = score_turns([(0, 5), *[(1, -9)] * 20, (0, 5), (1, -9)])
    changes = [event for event in events if isinstance(event, Alert | Clear)]
    assert [(type(event), event.speaker, event.end_s) for event in changes] == [(Alert, 0, 44)]
    assert (state.is_alerting, state.evidence) == (True, pytest.approx(sigmoid(3.75)))
    assert summary.spans == summary.speakers[0].spans == ((0, 2), (42, 44))
    assert summary.speakers[1].spans == ((2, 42), (44, 46))


def test_synthetic_spans_leave_out_another_speakers_short_turn():
    assert score_turns([(0, 9), (1, -9), (0, 9)])[2].spans == ((0, 2), (4, 6))


def test_review_names_the_window_of_the_peak():
    summary = score_turns([(0, -4), (1, 0), (1, 4), (0, -4), (1, -4)])[2]
    assert (summary.verdict, summary.review, summary.review_span) == ("not_detected", True, (4, 6))


def test_missing_audio_leaves_no_speaker_a_clean_verdict():
    summary = score_turns([(0, -9), (1, 9)], is_truncated=True)[2]
    assert [speaker.verdict for speaker in summary.speakers] == ["incomplete", "synthetic"]


@pytest.mark.parametrize(("block_logit", "expected"), [(9, "robot"), (-1, "unknown")])
def test_alert_names_the_generator_of_only_the_synthetic_blocks(block_logit, expected):
    robot, other = np.eye(2, dtype=np.float32)
    known = KnownGenerators(["robot"], robot[None], named_above=0.9)
    state = StreamState(ORIGIN, structs.replace(CONTRACT, window_blocks=2), CONTRACT.threshold)
    block = Block(np.empty(0), ((0, 32_000),), 32_000)
    results = BlockResult(-2, -2, other), BlockResult(20, block_logit, robot)
    *_, alert = (event for result in results for event in state.add_result(0, block, result, known))
    assert alert.generator == expected
