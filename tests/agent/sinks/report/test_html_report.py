"""The report's memory use, its geometry, and what survives a failed write."""

import gc
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.events import MODEL_INFO, ORIGIN, build_stream_events, build_summary, write_events
from snap_agent import Error, Origin, Score
from snap_agent.sinks.report.html_report import HtmlReport
from snap_agent.sinks.report.timeline import build_timeline
from snap_agent.sinks.report.waveform import PEAK_COUNT, WaveformSummary


def test_finished_calls_are_not_kept_in_memory(tmp_path):
    report = HtmlReport(tmp_path / "a.html", MODEL_INFO, embed_audio=True)
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 16_000).astype(np.float32)

    def add_calls(numbers):
        for number in numbers:
            origin = Origin("rtp://127.0.0.1:5004", str(number), f"call-{number}")
            report.on_audio(origin, 0, samples)
            for event in build_stream_events(build_summary(0.1, 0.99, origin=origin)):
                report.write(event)
            report.write(Error(origin.input, f"client {number} failed " * 100))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        initial_bytes, final_bytes = add_calls(range(10)), add_calls(range(10, 50))
    finally:
        tracemalloc.stop()
    report.close()
    assert (final_bytes - initial_bytes) / 40 < 1000  # each call's Opus alone is 3,000 bytes
    page = (tmp_path / "a.html").read_text()
    assert page.count("<audio ") == page.count('<tr data-verdict="error">') == 50
    assert list(tmp_path.iterdir()) == [tmp_path / "a.html"]


def test_call_that_ends_while_the_disk_is_full_is_reported(tmp_path, limit_file_size):
    report = HtmlReport(tmp_path / "a.html", MODEL_INFO)
    with limit_file_size(100):
        for name in "first", "second":
            report.write(build_summary(0.99, origin=Origin(name, "1")))
    write_events(report, [build_summary(0.99, origin=Origin("third", "1"))])
    page = (tmp_path / "a.html").read_text()
    assert all(f"<h2>{name}</h2>" in page for name in ("first", "second", "third"))


def test_failed_write_keeps_the_existing_report(tmp_path, limit_file_size):
    file = tmp_path / "a.html"
    write_events(HtmlReport(file, MODEL_INFO), [build_summary(0.1)])
    content, report = file.read_bytes(), HtmlReport(file, MODEL_INFO)
    report.write(build_summary(0.99))
    with limit_file_size(5000), pytest.raises(OSError, match=r"a\.html"):
        report.close()
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (content, [file])


def test_envelope_keeps_its_size_and_its_peak():
    waveform, impulse = WaveformSummary(encode_audio=False), np.zeros(16_384, np.float32)
    impulse[0] = 1
    waveform.add_samples(0, impulse / 2)
    waveform.add_samples(position := 16_000 * 86_400, impulse)
    assert len(waveform.peaks) <= PEAK_COUNT
    assert np.flatnonzero(waveform.peaks).tolist() == [0, position // waveform.samples_per_peak]


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(1, 5), st.integers(0, 2)), max_size=8))
def test_unscored_time_is_the_complement_of_overlapping_windows(windows):
    scores = [
        Score(ORIGIN, start_s, start_s + length_s, 0.5, speaker=speaker)
        for start_s, length_s, speaker in windows
    ]
    summary = build_summary(0.1, 0.1, 0.1, audio_s=25.0)  # 40 units per second
    timeline = build_timeline(summary, scores, WaveformSummary(encode_audio=False))
    unscored_seconds = set()
    for rectangle in timeline.unscored.split("M")[1:]:
        left, right = rectangle.partition("V")[0].split(" 0H")
        unscored_seconds.update(range(int(left) // 40, int(right) // 40))
    scored_seconds = {second for score in scores for second in range(score.start_s, score.end_s)}
    assert unscored_seconds == set(range(25)) - scored_seconds
