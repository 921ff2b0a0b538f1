"""CUDA selection, and fallback to the CPU."""

import json
import signal
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from helpers.support import filter_by_name, filter_by_type, write_wav
from snap_agent import ConfigError, Detector, Score, Summary
from snap_agent.app.config.settings import Settings
from snap_agent.app.daemon import run_loop
from snap_agent.model import runtime
from snap_agent.model.runtime import CPU, CUDA, open_session
from snap_agent.sources.files import prefetch


@pytest.fixture
def fake_cuda(monkeypatch):
    """A fake CUDA session that runs the float16 route on the CPU, and fails on demand."""

    class Session:
        lists_cuda, remaining_run_count = True, 10**6

        def __init__(self, graph, route):
            self._real = open_session(graph, CPU, route, 0)
            self.get_modelmeta = self._real.get_modelmeta

        def get_providers(self):
            return [CUDA, CPU] if Session.lists_cuda else [CPU]

        def run(self, *arguments):
            Session.remaining_run_count -= 1
            if Session.remaining_run_count < 0:
                raise RuntimeError("CUDA failure 719:\nunspecified launch failure")
            return self._real.run(*arguments)

    def open_fake_session(graph, device, route, *options):
        return (
            Session(graph, route) if device == CUDA else open_session(graph, CPU, route, *options)
        )

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("noise on stdout"))
    monkeypatch.setattr(runtime, "open_session", open_fake_session)
    return Session


def test_cuda_session_disables_tf32(monkeypatch):
    """The numerical effect needs a GPU; benchmarks/cuda.py measures it."""
    sessions = []

    def open_on_cuda(graph, options, providers, **_):
        sessions.append(dict(providers[:1]))
        return SimpleNamespace(get_providers=lambda: [CUDA, CPU])

    monkeypatch.setattr(onnxruntime, "InferenceSession", open_on_cuda)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    assert runtime.Runtime(b"").provider == "cuda"
    assert [options_by_provider[CUDA]["use_tf32"] for options_by_provider in sessions] == [0]


def test_missing_cuda_libraries(stub_model_path, fake_cuda, capsys):
    fake_cuda.lists_cuda = False
    assert Detector(stub_model_path).ready.provider == "cpu"
    assert capsys.readouterr().out == ""
    with pytest.raises(ConfigError, match="libraries did not load"):
        Detector(stub_model_path, provider="cuda")


def test_cuda_failure_mid_stream_falls_back_without_losing_scores(
    detector, fake_cuda, synthetic_wav
):
    fake_cuda.remaining_run_count = 1
    failing = Detector()
    assert failing.ready.provider == "cuda"
    failing.model.score_blocks([np.ones(32_000, np.float32)], [], [[0]])
    assert failing.ready.provider == "cuda"
    events, expected = list(failing.scan(synthetic_wav)), list(detector.scan(synthetic_wav))
    assert failing.ready.provider == "cpu"
    assert len(filter_by_type(events, Score)) == len(filter_by_type(expected, Score))
    assert filter_by_type(events, Summary)[0].verdict == "synthetic"


def test_cuda_overflow_reruns_only_that_batch_on_cpu(detector, fake_cuda, speech, monkeypatch):
    model, run = Detector().model, fake_cuda.run
    monkeypatch.setattr(fake_cuda, "run", lambda *a: [np.nan * output for output in run(*a)])
    [logit] = model.score_blocks(speech[:1], [], [[0]]).logits
    assert logit == pytest.approx(
        detector.model.score_blocks(speech[:1], [], [[0]]).logits[0], abs=0.01
    )
    assert model.provider == "cuda"


def test_cuda_run_prefetches_directory_in_worker_processes(
    stub_model_path, fake_cuda, loud, tmp_path, monkeypatch, capfd
):
    files = [tmp_path / f"{number:02}.wav" for number in range(prefetch.MIN_FILE_COUNT)]
    for file in files:
        write_wav(file, loud[:80_000] if file == files[3] else np.zeros(16_000))
    monkeypatch.setattr(run_loop, "count_usable_cores", lambda: 4)
    monkeypatch.setattr(signal, "signal", lambda *handling: None)
    monkeypatch.delattr(prefetch, "segment_file")  # so this process cannot read them
    assert run_loop.run_agent(Settings(inputs=(str(tmp_path),), model=str(stub_model_path))) == 0
    summaries = filter_by_name(map(json.loads, capfd.readouterr().out.splitlines()), "summary")
    assert [summary["input"] for summary in summaries] == list(map(str, files))
    assert [summary["stream"] for summary in summaries if summary["verdict"] == "synthetic"] == [
        "4"
    ]
