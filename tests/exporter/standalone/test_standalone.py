"""The standalone graph against the agent, under default session options."""

import re
import subprocess
import sys

import numpy as np
import pytest
from onnxruntime import InferenceSession
from scipy.special import logit

from helpers.support import ROOT, run_snap_model
from snap_agent import ConfigError, Detector
from snap_agent.model.contract import Effort
from snap_agent.model.inference import Model
from snap_agent.model.runtime import RUNTIME_ERRORS
from snap_agent.model.vad_graph import FRAME_SAMPLES
from snap_agent.pipeline.segmentation.gate import SpeechGate


def export_standalone(model, directory):
    file = directory / "standalone.onnx"
    assert run_snap_model("export", model, "--standalone", "--out", file) == 0
    return file


@pytest.fixture(scope="module")
def tiny_graph(fitted_directory, tmp_path_factory):
    return export_standalone(fitted_directory, tmp_path_factory.mktemp("standalone"))


class AlwaysSpeechVad:
    def predict_speech(self, frames):
        return np.ones(len(frames), np.float32)


def test_starter_gives_the_agents_window_logits(detector, speech, genuine_wav, tmp_path):
    session = InferenceSession(export_standalone("starter", tmp_path))
    assert [value.name for value in session.get_inputs()] == ["waveform"]
    [actual] = session.run(["p_synthetic"], {"waveform": speech[2:6].reshape(2, -1)})
    expected = detector.model.score_blocks(speech[2:6], [], [[0, 1], [2, 3]], Effort.MINIMAL).logits
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, 1 / (1 + np.exp(-expected)), atol=1e-6, rtol=1e-4)

    (tmp_path / "speech.wav").write_bytes(genuine_wav.read_bytes()[: 44 + 2 * 32_000])
    sample = re.search(r"```python\n(.*?)```", (ROOT / "docs/graph.md").read_text(), re.DOTALL)[1]
    assert float(subprocess.check_output([sys.executable, "-c", sample], cwd=tmp_path)) < 0.5


@pytest.mark.parametrize("frame_count", [40, 62, 70, 71, 125, 200])
def test_waveform_is_cut_as_the_gate_cuts_it(tiny_graph, fitted_directory, speech, frame_count):
    model = Model(fitted_directory / "model.onnx", "cpu")
    contract, sample_count = model.contract, frame_count * FRAME_SAMPLES
    waveforms = np.stack([speech.ravel()[start:][:sample_count] for start in (4000, 140_000)])
    [actual] = InferenceSession(tiny_graph).run(None, {"waveform": waveforms})
    for waveform, probability in zip(waveforms, actual, strict=True):
        gate = SpeechGate(contract.block_samples, AlwaysSpeechVad())
        blocks = [block.samples for block in [*gate.push(waveform), *gate.close()]]
        pooled = [model.score_blocks([block], [], [[0]]).pooled[0] for block in blocks]
        size = min(len(blocks), contract.window_blocks)
        windows = [range(first, first + size) for first in range(len(blocks) - size + 1)]
        expected = model.score_blocks(blocks[:1], pooled, windows).logits.mean()
        assert logit(float(probability)) == pytest.approx(expected, abs=0.05)


def test_short_waveform_is_repeated_and_empty_one_raises(tiny_graph, speech):
    session, waveform = InferenceSession(tiny_graph), speech[1:2, :4000]
    short, repeated = (session.run(None, {"waveform": np.tile(waveform, n)})[0] for n in (1, 4))
    np.testing.assert_array_equal(short, repeated)
    with pytest.raises(RUNTIME_ERRORS, match="out of data bounds"):
        session.run(None, {"waveform": waveform[:, :0]})


def test_agent_rejects_a_standalone_graph(tiny_graph):
    with pytest.raises(ConfigError, match="without --standalone"):
        Detector(tiny_graph)
