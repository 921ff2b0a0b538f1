"""Files written by previous releases load, and give the same scores."""

import json
import shutil

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

from helpers.backbones import save_fixed_wavlm
from helpers.support import ROOT, compute_logit, filter_by_type, run_snap_model
from snap_agent import Detector, Score
from snap_agent.app.config.settings import load_settings
from snap_agent.model.contract import Effort
from snap_exporter.artifacts.model_directory import FittedModel


# 0.1.0 has a fit of the fixed backbone on the `clips` fixture, and 0.2.0 its starter. scores.json
# is what each release gave for the `genuine` fixture.
@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_head_recipe_and_graph_metadata(genuine_wav, tmp_path, monkeypatch, release):
    stored = shutil.copytree(ROOT / f"tests/data/release-{release}", tmp_path / "model")
    save_fixed_wavlm(tmp_path / "backbone")
    monkeypatch.chdir(tmp_path)
    assert run_snap_model("export", "model", "--out", "new.onnx") == 0
    graph = onnx.load("new.onnx")
    graph.metadata_props[0].value = (stored / "contract.json").read_text()
    onnx.save(graph, "old.onnx")
    expected = json.loads((stored / "scores.json").read_text())
    threshold = json.loads(graph.metadata_props[0].value)["threshold"]
    assert np.std(expected) > 0.3  # or a constant score would pass
    for file in "new.onnx", "old.onnx":
        detector = Detector(file, provider="cpu")
        scores = filter_by_type(detector.scan(genuine_wav), Score)
        actual = [compute_logit(score.p_synthetic) for score in scores]
        # Those releases rounded the weights with other scales, so quantization error is redrawn.
        np.testing.assert_allclose(actual, expected, atol=0.4)
        assert np.corrcoef(actual, expected)[0, 1] > 0.98
        assert detector.threshold == threshold


# The inputs and outputs of 0.1.0's graphs, which the test above takes from today's builder. Here a
# block's one pooled value is its peak, and a window's logit is the sum of its members'.
FIRST_INTERFACE = """
<ir_version: 10, opset_import: ["" : 21]>
snap (float[blocks, samples] blocks, float[route] route, float[earlier, 1] earlier,
      int64[windows, members] windows) => (float[blocks, 1] pooled, float[windows] logits)
<int64[1] time = {1}, int64[2] members = {1, 2}, float[1, 1] filler = {0}> {
    pooled = ReduceMax(blocks, time)
    rows = Concat <axis = 0> (earlier, pooled, filler)
    gathered = Gather(rows, windows)
    logits = ReduceSum <keepdims = 0> (gathered, members)
}
"""


def test_graph_with_the_first_release_interface(synthetic, tmp_path):
    contract = json.loads((ROOT / "tests/data/release-0.1.0/contract.json").read_text())
    graph = onnx.parser.parse_model(FIRST_INTERFACE)
    onnx.helper.set_model_props(graph, {"snap": json.dumps(contract | {"pooled_width": 1})})
    onnx.save(graph, tmp_path / "old.onnx")
    stream = Detector(tmp_path / "old.onnx").stream(16_000)
    scores = filter_by_type(stream.push(synthetic.clip(-0.125, 0.125)), Score)
    actual = [compute_logit(score.p_synthetic) for score in scores[:6]]
    assert actual == pytest.approx([0.125, 0.25, 0.375, 0.5, 0.5, 0.5])


def test_first_release_settings():
    settings = load_settings(ROOT / "tests/data/release-0.1.0/config.yaml", {})
    assert (settings.threshold, settings.references) == (pytest.approx(0.8), None)


@pytest.mark.parametrize("release", ["0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0"])
def test_starter_head_as_earlier_releases_wrote_it(detector, genuine, tmp_path, release):
    """The earlier heads have 0.7.0's arrays, less those that were added since."""
    directory = shutil.copytree(ROOT / "tests/data/release-0.7.0", tmp_path / "model")
    newer_prefixes = {
        "0.3.0": ("speaker", "exit", "peaks", "means", "slopes", "mixtures"),
        "0.4.0": ("speaker", "exit"),
        "0.5.0": ("speaker",),
        "0.6.0": (),
    }
    if release in newer_prefixes:
        old = {
            name: array
            for name, array in load_file(directory / "head.safetensors").items()
            if not (name.startswith(newer_prefixes[release]) or "recall" in name)
        }
        metadata = (ROOT / f"tests/data/release-{release}/head-metadata.json").read_text()
        save_file(old, directory / "head.safetensors", {"snap": metadata})
        shutil.copy(ROOT / f"tests/data/release-{max(release, '0.4.0')}/recipe.yaml", directory)
    assert run_snap_model("export", directory, "--out", tmp_path / "old.onnx") == 0
    stored = Detector(tmp_path / "old.onnx", provider="cpu").model
    expected = json.loads((directory / "scores.json").read_text())  # from 0.7.0, without exits
    blocks = genuine[: 32_000 * len(expected)].reshape(len(expected), -1)
    windows = [[index] for index in range(len(blocks))]
    actual = stored.score_blocks(blocks, [], windows, Effort.NO_EXITS).logits
    assert np.std(expected) > 0.5  # or a constant score would pass
    np.testing.assert_allclose(actual, expected, atol=0.4)  # another CPU rounds differently
    assert all(
        early_exit.upper_threshold == np.inf for early_exit in FittedModel.load(directory).exits
    )
    assert (stored.contract.trade_off is None) == (release == "0.3.0")
    assert (stored.contract.speakers is None) == (release < "0.6.0")
    assert (stored.contract.policy.long_term_offset is None) == (release < "0.6.0")
    assert (stored.contract.recall_slope is None) == (release < "0.7.0")


def test_graph_before_format_8_gets_only_efforts_that_it_knows(detector, speech, monkeypatch):
    model, efforts = Detector(provider="cpu").model, []
    model.contract = replace(model.contract, format_version=7)
    run = model._runtime.run
    monkeypatch.setattr(
        model._runtime, "run", lambda inputs: efforts.append(inputs["effort"]) or run(inputs)
    )
    model.score_blocks(speech[:1], [], [[0]], Effort.SYNTHETIC_SIGNATURES)
    assert efforts == [Effort.MINIMAL]
