"""The Python API's input types and options."""

import asyncio
import io
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from helpers.support import filter_by_type, write_wav
from snap_agent import ConfigError, Detector, InputError, RawFormat, Score, Summary
from snap_agent.model.inference import Model
from snap_agent.pipeline.scoring.policy import compute_threshold


@pytest.fixture(scope="module")
def stub_detector(stub_model_path):
    return Detector(stub_model_path)


def remove_origin(summary):
    return replace(summary, origin=None)


def test_bytes_and_file_objects_score_like_the_path(stub_detector, synthetic_wav):
    content, [expected] = synthetic_wav.read_bytes(), stub_detector.score_file(synthetic_wav)
    after_junk = io.BytesIO(b"junk" + content)
    after_junk.seek(4)
    with synthetic_wav.open("rb") as file:
        for recording in content, file, after_junk, SimpleNamespace(read=lambda: content):
            assert remove_origin(stub_detector.score_file(recording)[0]) == remove_origin(expected)
        assert not file.closed
    with synthetic_wav.open() as text, pytest.raises(InputError, match="rb"):
        stub_detector.score_file(text)


def test_payloads_score_like_the_file(stub_detector, mulaw):
    stream = stub_detector.stream(codec="PCMU")
    events = [event for payload in mulaw for event in stream.push(payload)] + stream.close()
    [expected] = stub_detector.score_file(b"".join(mulaw), RawFormat("mulaw", 8000))
    assert remove_origin(events[-1]) == remove_origin(expected)
    with pytest.raises(InputError, match="codec="):
        stub_detector.stream(8000).push(mulaw[0])
    with pytest.raises(InputError, match="bytes"):
        stub_detector.stream(codec="pcmu").push(np.zeros(160, np.int16))


def test_caller_may_reuse_its_buffer(stub_detector, quiet, tmp_path):
    stream, buffer = stub_detector.stream(16_000), np.empty(320, np.float32)
    for packet in quiet[:96_000].reshape(-1, 320):
        buffer[:] = packet
        stream.push(buffer)
    [expected] = stub_detector.score_file(write_wav(tmp_path / "a.wav", quiet[:96_000]))
    assert stream.close()[-1].speech_s == pytest.approx(expected.speech_s, abs=0.1)


def test_async_forms_keep_the_model_off_the_event_loop(
    stub_detector, mulaw, synthetic_wav, monkeypatch
):
    threads, score = set(), Model.score_blocks
    monkeypatch.setattr(
        Model, "score_blocks", lambda *a: threads.add(threading.current_thread()) or score(*a)
    )

    async def collect_events():
        stream = stub_detector.stream_async(codec="pcmu")
        *pushed, last = await asyncio.gather(*map(stream.push, mulaw), stream.close())
        return [event for batch in (*pushed, last) for event in batch]

    events = asyncio.run(collect_events())
    assert asyncio.run(stub_detector.score_file_async(synthetic_wav))[0].scored_s > 9
    assert threads and threading.main_thread() not in threads
    expected = list(stub_detector.scan(b"".join(mulaw), raw=RawFormat("mulaw", 8000)))
    assert [event.end_s for event in filter_by_type(events, Score)] == [
        event.end_s for event in filter_by_type(expected, Score)
    ]


@pytest.mark.slow
def test_workers_give_the_scores_of_one_thread(detector, synthetic_wav):
    actual, expected = (
        [score.p_synthetic for score in filter_by_type(scanner.scan(synthetic_wav), Score)]
        for scanner in (Detector(threads=3, in_bulk=True), detector)
    )
    assert actual == expected != []


@pytest.mark.slow
def test_false_alarm_rate_picks_the_threshold(detector, stub_model_path):
    contract = detector.model.contract
    thresholds = {point.false_alarm_rate: point.threshold for point in contract.trade_off.points}
    assert Detector(false_alarm_rate=0.02).threshold == pytest.approx(thresholds[0.02])
    assert (
        thresholds[0.05] < compute_threshold(contract, 0.03) < thresholds[0.02] < contract.threshold
    )
    with pytest.raises(ConfigError, match=r"support only 0\.002"):
        compute_threshold(contract, 0.001)
    with pytest.raises(ConfigError, match="no table"):
        Detector(stub_model_path, false_alarm_rate=0.02)


@pytest.mark.parametrize(
    ("peak", "expected"),
    [(0.1, ("not_detected", False)), (0.3, ("not_detected", True)), (0.5, ("synthetic", False))],
)
def test_call_near_the_threshold_is_marked_for_review(stub_detector, loud, peak, expected):
    stream = stub_detector.stream(16_000)
    [summary] = filter_by_type(stream.push(loud * peak / 0.9) + stream.close(), Summary)
    assert (summary.verdict, summary.review) == expected
