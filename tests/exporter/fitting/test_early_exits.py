"""Fitting and storing early exits."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from helpers.support import run_snap_model
from snap_agent import Detector
from snap_exporter.artifacts.export import export_model
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.fitting import early_exits
from snap_exporter.graph.head import Head, Readout, normalize_rows, project_out


def test_exit_threshold_generalizes_and_substitutes_score_as_predicted():
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(30_000, 8))
    tap, pooled = (
        (20 + hidden @ rng.normal(size=(8, width)) + rng.normal(0, noise, (30_000, width)))
        for width, noise in ((32, 2), (64, 0.1))
    )
    tap, pooled = tap.astype(np.float32), pooled.astype(np.float32)
    head = Head(np.eye(64, 1, dtype=np.float32), rng.normal(0, 30, 64).astype(np.float32), 0)
    head = replace(head, bias=-head.compute_logits(normalize_rows(pooled)).mean())
    recall = Readout(project_out(rng.normal(0, 30, (1, 64)), head.subspace).T, np.zeros(1))
    fitted = FittedModel(None, head, None, SimpleNamespace(alerting_logit=0.5), recall=recall)
    early_exit = early_exits.fit_exit(tap[:10_000], pooled[:10_000], np.arange(10_000) % 5, fitted)
    predictions = normalize_rows(tap[10_000:]) @ early_exit.weights + early_exit.bias
    is_positive = head.compute_logits(normalize_rows(pooled[10_000:])) > 0
    assert (
        0 < np.mean(predictions[is_positive] < early_exit.bar) < 4 * early_exits.MAX_MISS_FRACTION
    )
    assert np.mean(predictions[~is_positive] < early_exit.bar) > 0.3
    is_alerting = head.compute_logits(normalize_rows(pooled[10_000:])) > 0.5
    exits_as_synthetic = predictions > early_exit.upper_threshold
    assert exits_as_synthetic[~is_alerting].mean() < 10 * early_exits.MAX_FALSE_EXIT_FRACTION
    assert exits_as_synthetic[is_alerting].mean() > 0.2
    substitutes = early_exit.typical + np.outer([0, -1], early_exit.slope)
    actual = head.compute_logits(normalize_rows(substitutes))
    np.testing.assert_allclose(actual, [early_exit.bar, early_exit.bar - 1], atol=0.05)
    substitutes = normalize_rows(early_exit.typical + np.outer([0, 1], early_exit.recall_slope))
    np.testing.assert_allclose(recall.compute_values(substitutes)[:, 0], [0, 1], atol=0.05)
    np.testing.assert_allclose(head.compute_logits(substitutes), early_exit.bar, atol=0.05)


@pytest.fixture
def early_exit_recipe(recipe, tmp_path):
    (file := tmp_path / "early-exit.yaml").write_text(recipe.read_text() + "exits: [1]\n")
    return file


def test_fit_stores_exits_and_the_recipe_can_drop_them(
    early_exit_recipe, clips, synthetic_wav, tmp_path, monkeypatch
):
    monkeypatch.setattr(early_exits, "MIN_POSITIVE_BLOCKS", 5)
    output_directory = tmp_path / "out"
    assert run_snap_model("fit", early_exit_recipe, "--data", clips, "--out", output_directory) == 0
    export_model(output_directory, tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == (output_directory / "model.onnx").read_bytes()
    assert Detector(output_directory).model.contract.has_exits
    assert Detector(output_directory).score_file(synthetic_wav)[0].p_synthetic > 0.5
    (output_directory / "recipe.yaml").write_text(
        early_exit_recipe.read_text().replace("exits: [1]", "")
    )
    export_model(output_directory, tmp_path / "plain.onnx")
    assert not Detector(tmp_path / "plain.onnx").model.contract.has_exits


def test_few_clips_give_no_exits(early_exit_recipe, clips, tmp_path, capsys):
    output_directory = tmp_path / "out"
    assert run_snap_model("fit", early_exit_recipe, "--data", clips, "--out", output_directory) == 0
    assert "too little synthetic speech" in capsys.readouterr().err
    assert FittedModel.load(output_directory).recipe.exits == ()
    shutil.copy(early_exit_recipe, output_directory / "recipe.yaml")
    assert run_snap_model("export", output_directory, "--out", tmp_path / "a.onnx") == 2
    assert "lacks one of the recipe's exits" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("exits", "expected_message"), [("[3]", "not before the last tap"), ("[2, 1]", "out of order")]
)
def test_invalid_exits_are_rejected(
    early_exit_recipe, clips, tmp_path, capsys, exits, expected_message
):
    early_exit_recipe.write_text(
        early_exit_recipe.read_text().replace("exits: [1]", f"exits: {exits}")
    )
    assert run_snap_model("fit", early_exit_recipe, "--data", clips, "--out", tmp_path / "out") == 2
    assert expected_message in capsys.readouterr().err
