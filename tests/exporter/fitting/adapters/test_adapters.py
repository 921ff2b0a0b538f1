"""Training of adapters, on a tiny w2v-BERT with random weights."""

import numpy as np
import pytest
import torch

from helpers import backbones
from helpers.support import run_snap_model
from snap_agent import Detector
from snap_agent.model.contract import Effort
from snap_agent.model.runtime import Runtime
from snap_agent.storage import get_cache_directory
from snap_exporter.artifacts.export import export_model
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.backbones.adapters import LowRankUpdate
from snap_exporter.backbones.encoder_graph import EncoderGraphBuilder
from snap_exporter.fitting.adapters import model as adapted_model
from snap_exporter.fitting.adapters.network import Network
from snap_exporter.fitting.adapters.training import NetworkTrainer
from snap_exporter.fitting.head import line_calibration
from snap_exporter.graph.head import normalize_rows
from snap_exporter.recipe import load_recipe

RECIPE = """
encoders: [{{backbone: {backbone}, neurons: [2, 3]}}]
pooling: [root_rms]
block_s: 1
window_blocks: 2
exits: [1]
views: [clean, telephone]
nulled: [1]
adapters: {{rank: 2, steps: 30, batch_blocks: 8}}
"""


@pytest.fixture(scope="module")
def recipe_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("w2v-bert")
    backbones.save_random_w2v_bert(directory, "wav2vec2_bert.")
    (file := directory / "recipe.yaml").write_text(RECIPE.format(backbone=directory))
    return file


def test_graph_with_merged_adapters_equals_the_torch_network(recipe_file, speech):
    builder = EncoderGraphBuilder.from_recipe(load_recipe(recipe_file))
    network = Network(builder.backbones[0].checkpoint, builder.recipe, 2, 1).eval()
    network.requires_grad_(False)
    adapters = {}
    for layer in network.encoder.iterate_adapters():
        layer.up.normal_(0, 0.2)
        adapters[layer.tensor_name] = LowRankUpdate(layer.up.numpy(), layer.down.numpy())
    for parameter in network.readouts.parameters():
        parameter.normal_()
    blocks = torch.from_numpy(speech)
    network.initialize_readouts([blocks], torch.arange(len(blocks)))
    expected = network(blocks)
    merged, unmerged = (
        Runtime(graph.build_float_graph().SerializeToString(), "cpu").run({"blocks": speech})[0]
        for graph in (builder.merge_adapters(adapters), builder)
    )
    np.testing.assert_allclose(merged, expected.pooled, atol=2e-3)
    assert np.abs(unmerged - merged).max() > 0.05
    values = network.export_readouts()[-1].compute_values(normalize_rows(merged))
    np.testing.assert_allclose(values, expected.values[:, -1], atol=0.05)


@pytest.mark.slow
def test_fit_trains_stores_and_resumes(
    recipe_file, clips, genuine_wav, synthetic_wav, speech, tmp_path, monkeypatch
):
    monkeypatch.setattr(adapted_model, "MIN_CLIPS", 1)
    monkeypatch.setattr(line_calibration, "MIN_EXAMPLES", 1)
    first, second = tmp_path / "first" / "model", tmp_path / "second" / "model"
    assert run_snap_model("fit", recipe_file, "--data", clips, "--out", first) == 0
    fitted, detector = FittedModel.load(first), Detector(first)
    assert len(fitted.adapters) == 12
    assert all(update.up.any() for update in fitted.adapters.values())
    assert "Adapters: rank 2" in (first / "MODEL_CARD.md").read_text()
    assert not list(get_cache_directory().glob("speech/*/*"))
    [genuine], [synthetic] = map(detector.score_file, (genuine_wav, synthetic_wav))
    assert (genuine.verdict, synthetic.verdict) == ("not_detected", "synthetic")
    assert (0 <= genuine.expected_recall <= 1, synthetic.expected_recall) == (True, None)
    outputs = detector.model.score_blocks(speech[:, :16_000], [], [[0]], Effort.NO_EXITS)
    expected = fitted.recall.compute_values(normalize_rows(outputs.pooled))
    np.testing.assert_allclose(outputs.recall_logits, expected, atol=1e-3)
    export_model(first, tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == (first / "model.onnx").read_bytes()

    monkeypatch.delattr(NetworkTrainer, "train_network")
    assert run_snap_model("fit", recipe_file, "--data", clips, "--out", second) == 0
    assert (second / "model.onnx").read_bytes() == (first / "model.onnx").read_bytes()


@pytest.mark.slow
def test_few_clips_fit_a_head_without_adapters(recipe_file, clips, tmp_path, capsys):
    assert run_snap_model("fit", recipe_file, "--data", clips, "--out", tmp_path) == 0
    assert "without adapters" in capsys.readouterr().err
    fitted = FittedModel.load(tmp_path)
    assert (fitted.adapters, fitted.recipe.adapters) == ({}, None)


def test_unsupported_pooling_is_rejected(recipe_file, clips, tmp_path, capsys):
    (file := tmp_path / "mean.yaml").write_text(recipe_file.read_text().replace("root_rms", "mean"))
    assert run_snap_model("fit", file, "--data", clips, "--out", tmp_path / "out") == 2
    assert "adapters need one encoder" in capsys.readouterr().err
