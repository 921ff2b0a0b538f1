"""Each second of input is scored, non-speech, skipped, or covered by a gap.

`sources/captures/test_packet_accounting.py` has the same property for RTP packets.
"""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from helpers import fuzz
from helpers.captures import build_pcap, build_rtp_stream
from helpers.support import (
    drain_queue,
    filter_by_type,
    find_executable,
    get_error_messages,
    run_ffmpeg,
    segment_samples,
    write_wav,
)
from snap_agent import Detector, Error, Gap, Origin, Summary
from snap_agent.pipeline.work_queue import StreamQueue, WorkQueue

TAIL_S = 0.5  # trailing speech shorter than this is not scored
MIN_SPEECH_S = 1.25  # less speech than this is not scored


@pytest.fixture(scope="module")
def stub_detector(stub_model_path):
    return Detector(stub_model_path)


def assert_accounted(events, input_s, tolerance_s, may_be_unreadable=False):
    """An error excuses nothing: only an input with no summary at all may be unreadable."""
    error_messages, summaries = get_error_messages(events), filter_by_type(events, Summary)
    assert may_be_unreadable or not error_messages
    assert not any("internal" in message for message in error_messages)
    if error_messages and not summaries:
        return
    [summary], gaps = summaries, filter_by_type(events, Gap)
    gap_s = sum(gap.end_s - gap.start_s for gap in gaps)
    has_unknown_length_gap = any(gap.start_s == gap.end_s for gap in gaps)
    assert has_unknown_length_gap or summary.audio_s + gap_s >= input_s - tolerance_s
    overloaded_s = sum(gap.end_s - gap.start_s for gap in gaps if gap.reason == "overloaded")
    is_scored = summary.scored_s + overloaded_s + TAIL_S >= summary.speech_s
    assert is_scored or summary.speech_s < MIN_SPEECH_S
    if summary.verdict == "not_detected":
        assert summary.audio_s >= 0.9 * input_s - tolerance_s
        assert summary.scored_s + TAIL_S >= 0.9 * summary.speech_s


@pytest.mark.parametrize(
    "events",
    [
        [],
        [Error("a", "internal error: KeyError()")],
        [Summary(Origin("a", "1"), "not_detected", 0.1, 4, 4, 0, 4), Error("a", "it is damaged")],
    ],
    ids=["no output", "internal error", "clean verdict for a part"],
)
def test_accounting_check_can_fail(events):
    with pytest.raises((AssertionError, ValueError)):
        assert_accounted(events, 10, 0.35, may_be_unreadable=True)


@pytest.fixture(scope="module")
def recordings(quiet, tmp_path_factory):
    directory = tmp_path_factory.mktemp("recordings")
    wav = write_wav(directory / "a.wav", quiet[:160_000])
    formats = {"flac": "", "opus": "", "mp3": "", "webm": "", "m4a": "-movflags faststart"}
    encoded = [run_ffmpeg(wav, directory / f"a.{name}", flags) for name, flags in formats.items()]
    return [wav, *encoded]


@pytest.mark.slow
@settings(max_examples=150)
@example(file_index=2, position=0.9375, size=1, is_truncated=False)  # the penultimate Ogg page
@given(
    file_index=st.integers(0, 5),
    position=st.floats(0.05, 0.99),
    size=st.integers(1, 6000),
    is_truncated=st.booleans(),
)
def test_damaged_files(stub_detector, recordings, file_index, position, size, is_truncated):
    content = bytearray(recordings[file_index].read_bytes())
    offset = int(position * len(content))
    noise = np.random.default_rng(size).bytes(len(content[offset : offset + size]))
    content[offset : None if is_truncated else offset + size] = b"" if is_truncated else noise
    # Damage near the start can destroy the header, or leave no complete page or cluster.
    assert_accounted(list(stub_detector.scan(content)), 10, 0.35, may_be_unreadable=position < 0.2)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    loss_rate=st.floats(0, 0.4),
    jitter_s=st.floats(0, 0.4),
    duplicate_rate=st.floats(0, 0.3),
    seed=st.integers(0, 99),
)
def test_packet_schedules(stub_detector, mulaw, loss_rate, jitter_s, duplicate_rate, seed):
    rng, packets = np.random.default_rng(seed), build_rtp_stream(2 * mulaw, first_sequence=65_400)
    disturbed = [
        (time_s + rng.uniform(0, jitter_s), packet)
        for time_s, packet in packets[5:-25]
        for _ in range((rng.random() > loss_rate) * (1 + (rng.random() < duplicate_rate)))
    ]
    content = build_pcap(packets[:5] + disturbed + packets[-25:])
    assert_accounted(list(stub_detector.scan(content)), 10, 0.05)


@pytest.fixture(scope="module")
def quiet_items(quiet):
    return segment_samples(quiet)


@settings(max_examples=60)
@given(delays_s=st.lists(st.floats(0, 9), min_size=30, max_size=30))
def test_overload(stub_detector, quiet_items, delays_s):
    now_s, items = [0.0], []
    work_queue, stream_queue = WorkQueue(lambda: now_s[0]), StreamQueue(is_live=True)
    for item, delay_s in zip(quiet_items, delays_s, strict=False):
        work_queue.put_items(stream_queue, [item])
        now_s[0] += delay_s
        items += drain_queue(work_queue)
    assert_accounted(list(stub_detector.create_scorer().score_items(items)), 24.7, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_short_fuzz(target, tmp_path):
    find_executable("ffmpeg"), find_executable("flite"), find_executable("editcap")
    assert fuzz.run_fuzzer(target, tmp_path, rounds=150)["rounds"] == 150
