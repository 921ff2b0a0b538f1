"""Fitting, adapting and exporting."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from helpers.backbones import save_random_wavlm
from helpers.support import ROOT, filter_by_name, run_agent, run_snap_model, write_wav
from snap_agent import Detector
from snap_exporter.artifacts import export
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.data.datasets import Clip
from snap_exporter.data.embeddings import EmbeddingCache
from snap_exporter.fitting.head.grid_search import choose_taps
from snap_exporter.recipe import Encoder, Recipe


def test_fitted_model_separates_classes(fitted_directory, genuine_wav, synthetic_wav):
    result = run_agent(
        "--model", fitted_directory / "model.onnx", "--input", genuine_wav, synthetic_wav
    )
    genuine_score, synthetic_score = (
        summary["p_synthetic"] for summary in filter_by_name(result.events, "summary")
    )
    assert synthetic_score > max(genuine_score, 0.5)
    assert "8 genuine and 8 synthetic" in (fitted_directory / "MODEL_CARD.md").read_text()
    assert FittedModel.load(fitted_directory).speakers  # copied from the default model


def test_second_fit_reuses_the_embeddings(
    fitted_directory, recipe, clips, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(EmbeddingCache, "put", lambda *_: pytest.fail("embedded again"))
    card = (fitted_directory / "MODEL_CARD.md").read_text()
    (tmp_path / "MODEL_CARD.md").write_text(f"My own notes.\n{card}")
    assert run_snap_model("fit", recipe, "--data", clips, "--out", tmp_path) == 0
    assert "no speaker id" in capsys.readouterr().err
    first, second = (
        FittedModel.load(directory).head.weights for directory in (fitted_directory, tmp_path)
    )
    np.testing.assert_allclose(first, second, rtol=1e-3)
    assert (tmp_path / "MODEL_CARD.md").read_text().startswith("My own notes.")


def test_model_no_better_than_chance_is_not_written(recipe, clips, tmp_path, capsys):
    """Each recording appears under both labels, so the classes cannot be separated."""
    rows = ["path,label,speaker"]
    for path in sorted((clips / "real").iterdir()):
        for label in "real", "fake":
            rows.append(
                f"{shutil.copy(path, tmp_path / f'{label}-{path.name}')},{label},{path.stem}"
            )
    (tmp_path / "clips.csv").write_text("\n".join(rows))
    arguments = "--data", tmp_path / "clips.csv", "--out", tmp_path / "model"
    assert run_snap_model("fit", recipe, *arguments) == 1
    assert "chance is 50 %" in capsys.readouterr().err
    assert not list((tmp_path / "model").iterdir())


def test_choosing_layers(recipe, clips, synthetic_wav, tmp_path):
    assert run_snap_model("fit", recipe, "--data", clips, "--out", tmp_path, "--choose-layers") == 0
    model = FittedModel.load(tmp_path)
    assert (len(model.recipe.encoders[0].layers), len(model.head.weights)) == (1, 64)
    assert Detector(tmp_path).score_file(synthetic_wav)[0].p_synthetic > 0.5


@pytest.mark.parametrize("informative_tap", [0, 1, 2])
def test_tap_selection_retains_informative_tap(informative_tap):
    clips = [Clip(Path(str(number)), number % 2 == 1) for number in range(200)]
    z = np.random.default_rng(0).normal(5, 1, (200, 3, 40)).astype(np.float32)
    z[1::2, informative_tap, :20] += 3
    recipe = Recipe(encoders=(Encoder("any", layers=(1, 2, 3)),))
    assert choose_taps(clips, z.reshape(200, -1), recipe, [40] * 3) == [
        tap == informative_tap for tap in range(3)
    ]


def test_part_with_large_quantization_error_stays_float(recipe, clips, tmp_path):
    shutil.copy(recipe.parent / "config.json", tmp_path)
    tensors = torch.load(recipe.parent / "pytorch_model.bin")
    # An outlier channel with zero outgoing weights: no effect in float, large error in int8.
    tensors["feature_projection.layer_norm.weight"][0] = 2000
    tensors["feature_projection.projection.weight"][:, 0] = 0
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    output_directory = tmp_path / "out"
    assert (
        run_snap_model(
            "fit", recipe, "--backbone", tmp_path, "--data", clips, "--out", output_directory
        )
        == 0
    )
    assert FittedModel.load(output_directory).metadata.float_parts == ("encoder1.projection",)


@pytest.mark.slow
def test_full_size_wavlm(clips, synthetic, tmp_path):
    """One view of few clips, because each block takes about a second."""
    save_random_wavlm(tmp_path)
    output_directory, recipe = tmp_path / "out", tmp_path / "recipe.yaml"
    published_recipe = (ROOT / "models/wavlm-large/recipe.yaml").read_text()
    recipe.write_text(f"{published_recipe}views: [clean]\n")
    subset = shutil.copytree(
        clips, tmp_path / "subset", ignore=shutil.ignore_patterns("*[1357].wav")
    )
    flags = "--backbone", tmp_path, "--data", subset, "--out", output_directory
    assert run_snap_model("fit", recipe, *flags) == 0
    synthetic_wav = write_wav(tmp_path / "a.wav", synthetic[:80_000])
    assert (output_directory / "model.onnx").stat().st_size <= 330e6
    result = run_agent("--model", output_directory / "model.onnx", "--input", synthetic_wav)
    assert result.events[-1]["p_synthetic"] > 0.5
    shutil.rmtree(tmp_path)  # 1.6 GB


def test_export_reproduces_fitted_graph(fitted_directory, tmp_path):
    assert run_snap_model("export", fitted_directory, "--out", tmp_path / "a.onnx") == 0
    assert (tmp_path / "a.onnx").read_bytes() == (fitted_directory / "model.onnx").read_bytes()
    assert str(tmp_path.parent).encode() not in (tmp_path / "a.onnx").read_bytes()


def test_export_rejects_fingerprint_mismatch(fitted_directory, tmp_path, capsys):
    model = FittedModel.load(fitted_directory)
    swapped = replace(model.recipe, encoders=(replace(model.recipe.encoders[0], layers=(1, 3)),))
    dataclasses.replace(model, recipe=swapped).save(tmp_path)
    assert run_snap_model("export", tmp_path, "--out", tmp_path / "out/a.onnx") == 2
    assert "fingerprint" in capsys.readouterr().err
    assert not list((tmp_path / "out").iterdir())


def test_interrupted_export_keeps_the_old_file(fitted_directory, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(export, "Model", interrupt)
    (tmp_path / "a.onnx").write_text("snap-model old")
    assert run_snap_model("export", fitted_directory, "--out", tmp_path / "a.onnx") == 130
    assert [file.read_text() for file in tmp_path.iterdir()] == ["snap-model old"]


def test_export_and_adapt_do_not_overwrite_other_outputs(fitted_directory, clips, tmp_path):
    other = shutil.copytree(fitted_directory, tmp_path / "other")
    head = (other / "head.safetensors").read_bytes()
    assert run_snap_model("export", fitted_directory, "--out", other / "head.safetensors") == 2
    assert run_snap_model("adapt", fitted_directory, "--data", clips, "--out", other) == 2
    assert (other / "head.safetensors").read_bytes() == head
    assert run_snap_model("export", fitted_directory, "--out", other / "model.onnx") == 0
