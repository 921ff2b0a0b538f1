"""Several voices in one channel, through the default model."""

from dataclasses import replace

import numpy as np
import pytest
import soxr

from helpers.support import filter_by_type, segment_files, write_wav
from snap_agent import Alert, Gap, Score, Summary

TURN_SAMPLES, PAUSE_SAMPLES = 36_000, 6000


@pytest.fixture(scope="module")
def meeting(genuine, voices, tmp_path_factory):
    """An 8 kHz file in which a person and two synthetic voices each take four turns, in order."""
    speakers = genuine, voices["flite-slt"], voices["espeak-en-us"]
    turns = [
        np.pad(0.05 * samples[start : start + TURN_SAMPLES] / samples.std(), (0, PAUSE_SAMPLES))
        for start in range(0, 4 * TURN_SAMPLES, TURN_SAMPLES)
        for samples in speakers
    ]
    narrowband = soxr.resample(np.concatenate(turns), 16_000, 8000)
    return write_wav(tmp_path_factory.mktemp("meeting") / "meeting.wav", narrowband, 8000)


@pytest.fixture(scope="module")
def meeting_events(detector, meeting):
    return list(detector.scan(meeting))


def measure_voice_fractions(spans):
    """Return the fraction of `spans` that lies in the turns of each of the meeting's voices."""
    samples = np.concatenate([np.arange(start * 16_000, end * 16_000) for start, end in spans])
    voice_indices = (samples // (TURN_SAMPLES + PAUSE_SAMPLES) % 3).astype(int)
    return np.bincount(voice_indices, minlength=3) / len(samples)


def test_each_synthetic_speaker_raises_one_alert(meeting_events):
    [summary] = filter_by_type(meeting_events, Summary)
    verdicts = {}
    for speaker in summary.speakers:
        fractions = measure_voice_fractions(speaker.spans)
        assert fractions.max() > 0.9
        verdicts[fractions.argmax()] = speaker.verdict
    assert len(summary.speakers) == 3
    assert verdicts == {0: "not_detected", 1: "synthetic", 2: "synthetic"}
    assert sorted(alert.speaker for alert in filter_by_type(meeting_events, Alert)) == [
        speaker.speaker for speaker in summary.speakers if speaker.verdict == "synthetic"
    ]
    assert (summary.verdict, summary.alerts) == ("synthetic", 2)
    assert summary.p_synthetic == max(speaker.p_synthetic for speaker in summary.speakers)
    assert measure_voice_fractions(summary.spans)[0] < 0.05
    total_s = sum(speaker.speech_s for speaker in summary.speakers)
    assert total_s == pytest.approx(summary.scored_s, abs=0.01)
    assert summary.scored_s > 0.93 * summary.speech_s


def test_speakers_do_not_depend_on_batching(detector, meeting, meeting_events):
    scorer = detector.create_scorer()
    events = [event for item in segment_files(meeting) for event in scorer.score_items([item])]
    pairs = zip(filter_by_type(events, Score), filter_by_type(meeting_events, Score), strict=True)
    for actual, expected in pairs:
        assert actual.p_synthetic == pytest.approx(expected.p_synthetic, abs=0.01)
        assert replace(actual, origin=expected.origin, p_synthetic=expected.p_synthetic) == expected


@pytest.mark.parametrize("method", ["embed_speakers", "score_blocks"])
def test_model_failure_gives_gaps_and_no_clean_verdict(detector, meeting, monkeypatch, method):
    def raise_error(*arguments):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(detector.model, method, raise_error)
    errors = []
    events = list(detector.create_scorer(errors.append).score_items(segment_files(meeting)))
    assert {gap.reason for gap in filter_by_type(events, Gap)} == {"model failed"}
    assert errors
    assert (events[-1].verdict, events[-1].scored_s) == ("incomplete", 0)


def test_speaker_embeddings_do_not_depend_on_gain(detector, speech):
    loud, quiet = (detector.model.embed_speakers(speech * gain) for gain in (1, 2**-10))
    assert loud.shape[:2] == (len(speech), 8)
    np.testing.assert_allclose(quiet, loud, atol=1e-3)
