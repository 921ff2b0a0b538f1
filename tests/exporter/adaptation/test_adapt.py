"""snap-model adapt, and its estimates from a head's training statistics."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs

from helpers.support import run_snap_model, segment_samples, write_wav
from snap_agent import Detector
from snap_agent.pipeline.items import collect_blocks
from snap_agent.pipeline.scoring.policy import compute_logit, sigmoid
from snap_exporter.adaptation import command
from snap_exporter.adaptation.channels import augment_blocks, split_speakers
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.artifacts.operating_points import build_trade_off, get_supported_rates
from snap_exporter.artifacts.training_stats import TrainingStats
from snap_exporter.data.datasets import Clip
from snap_exporter.graph.head import EmbeddingStats, Head, normalize_rows

MAIN_WITHOUT_EXTRAS = """
import sys
from importlib.machinery import PathFinder
EXTRAS, find = "torch sklearn matplotlib pyrnnoise webrtc_noise_gain".split(), PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in EXTRAS else find(name, *rest)
from snap_exporter.cli import main
sys.exit(main())
"""


def run_without_extras(*arguments):
    command_line = [sys.executable, "-c", MAIN_WITHOUT_EXTRAS, *map(str, arguments)]
    return subprocess.run(command_line, capture_output=True, text=True)


@pytest.mark.slow
def test_adapt_learns_whole_calls_without_extras(
    starter, detector, genuine, synthetic, genuine_wav, synthesize_speech, tmp_path
):
    """The genuine reader represents an undetected generator, in calls that start with a prompt."""
    greeting = synthesize_speech("Thank you for calling. Your call may be recorded.", "rms")
    for name in "fake", "real":
        (tmp_path / "data" / name).mkdir(parents=True)
    for index, speech in enumerate(np.split(genuine[:240_000], 3)):
        caller = np.append(greeting, speech)
        stereo = np.stack([np.resize(synthetic, len(caller)), caller], 1)
        write_wav(tmp_path / f"data/fake/{index}.wav", stereo)
    write_wav(tmp_path / "data/real/fraud.wav", np.stack([0 * synthetic, synthetic], 1)[:70_000])
    flags = "--channel", 1, "--ignore", write_wav(tmp_path / "greeting.wav", greeting)
    result = run_without_extras(
        "adapt", "starter", "--data", tmp_path / "data", *flags, "--out", tmp_path / "m"
    )
    assert result.returncode == 0, result.stderr
    warnings, table = result.stdout.split("Before")
    assert ("are excluded" in warnings, "fraud.wav" in warnings) == (True, True)
    [[before, after]] = [line.split()[3::3] for line in table.splitlines() if "clones" in line]
    assert (before, int(after) > 0, "Training set, narrowband: caught" in table) == (
        "0",
        True,
        True,
    )
    adapted = Detector(tmp_path / "m")
    assert adapted.score_file(genuine_wav)[0].verdict == "synthetic"
    # The speech after 15 s was not trained on. It ends up near the threshold.
    assert detector.score_file(genuine_wav, start=15)[0].p_synthetic < 0.1
    assert adapted.score_file(genuine_wav, start=15)[0].p_synthetic > 0.8
    assert adapted.model.contract.has_exits
    assert adapted.threshold != starter.metadata.threshold
    assert adapted.model.contract.trade_off.points != starter.metadata.trade_off.points


@pytest.mark.slow
def test_eval_runs_without_extras_and_other_commands_name_the_extra(
    fitted_directory, clips, tmp_path
):
    assert (
        run_without_extras("eval", fitted_directory, "--data", clips, "--out", tmp_path).returncode
        == 0
    )
    assert (tmp_path / "metrics.json").is_file()
    for action in "fit", "audit":
        result = run_without_extras(action, fitted_directory, "--data", clips, "--out", tmp_path)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1)
        assert "pip install '.[train]'" in result.stderr
    result = run_without_extras(
        "export", fitted_directory, "--out", tmp_path / "a.onnx"
    )  # a .bin checkpoint
    assert (result.returncode, "needs torch" in result.stderr) == (2, True)


@pytest.mark.slow
def test_model_with_only_additional_errors_is_not_written(
    fitted_directory, clips, tmp_path, monkeypatch, capsys
):
    def fine_tune_to_always_alert(model, channels):
        worse = replace(model, head=replace(model.head, bias=1e4))
        return worse, {channel.clip.path: worse for channel in channels}

    monkeypatch.setattr(command, "fine_tune_and_validate", fine_tune_to_always_alert)
    shutil.copytree(clips / "real", tmp_path / "data/real")
    assert (
        run_snap_model(
            "adapt", fitted_directory, "--data", tmp_path / "data", "--out", tmp_path / "m"
        )
        == 1
    )
    assert ("8 of 8" in capsys.readouterr().out, (tmp_path / "m").exists()) == (True, False)


@pytest.mark.slow
def test_head_without_training_stats_is_adapted(fitted_directory, clips, tmp_path, capsys):
    replace(FittedModel.load(fitted_directory), training_stats=None).save(tmp_path)
    assert run_snap_model("adapt", tmp_path, "--data", clips, "--out", tmp_path / "m") == 0
    assert "no training statistics" in capsys.readouterr().out


@pytest.mark.slow
def test_genuine_recording_that_barely_alerts_is_excluded(
    fitted_directory, clips, tmp_path, capsys
):
    data_directory = shutil.copytree(clips / "real", tmp_path / "data/real")
    fraud = shutil.copy(clips / "fake/fake0.wav", data_directory / "fraud.wav")
    # Scale the evidence down, and put the threshold just under this recording's peak.
    fitted = FittedModel.load(fitted_directory)
    peak_logit = compute_logit(Detector(fitted_directory).score_file(fraud)[0].p_synthetic)
    policy = structs.replace(
        fitted.metadata.policy, gain=fitted.metadata.policy.gain / 20, offset=0
    )
    head_logit = (peak_logit - fitted.metadata.policy.offset) / 20
    metadata = structs.replace(fitted.metadata, policy=policy, threshold=sigmoid(0.8 * head_logit))
    replace(fitted, metadata=metadata).save(model_directory := tmp_path / "model")

    def adapt_head(name, *flags):
        arguments = "--data", data_directory.parent, "--out", tmp_path / name, *flags
        assert run_snap_model("adapt", model_directory, *arguments) == 0
        return FittedModel.load(tmp_path / name).head.weights, capsys.readouterr().out

    weights, output = adapt_head("default")
    assert "are excluded" in output
    assert [line.strip() for line in output.splitlines() if ".wav" in line] == [str(fraud)]
    assert "Excluded recordings flagged 1 of 1" in " ".join(output.split())
    trusting_weights, output = adapt_head("trusting", "--trust-labels")
    assert str(fraud) in output
    assert not np.array_equal(trusting_weights, weights)
    fraud.unlink()
    np.testing.assert_array_equal(adapt_head("without")[0], weights)


@pytest.mark.slow
def test_only_alerting_recordings_is_an_error(fitted_directory, clips, tmp_path, capsys):
    shutil.copytree(clips / "fake", tmp_path / "data/real")
    arguments = "--data", tmp_path / "data", "--out", tmp_path / "adapted"
    assert run_snap_model("adapt", fitted_directory, *arguments) == 2
    assert "add --trust-labels" in capsys.readouterr().err
    assert not (tmp_path / "adapted").exists()


@pytest.mark.slow
def test_file_name_does_not_affect_the_model(fitted_directory, clips, tmp_path):
    weights = []
    for name in "a", "a-longer-name":
        (tmp_path / name / "fake").mkdir(parents=True)
        shutil.copy(clips / "real/real0.wav", tmp_path / name / "fake" / f"{name}.wav")
        arguments = "--data", tmp_path / name, "--out", tmp_path / "adapted"
        assert run_snap_model("adapt", fitted_directory, *arguments) == 0
        weights.append(FittedModel.load(tmp_path / "adapted").head.weights)
    np.testing.assert_array_equal(*weights)


def test_speakers_of_a_mixed_call_are_learned_separately(starter, detector, genuine, synthetic):
    call = np.concatenate([genuine[:96_000], synthetic[:96_000], genuine[96_000:192_000]])
    [blocks] = collect_blocks(segment_samples(call)).values()
    is_synthetic = [
        set(detector.model.score_blocks(speech, [], [[n] for n in range(len(speech))]).logits > 3)
        for speech in split_speakers(starter, blocks)
    ]
    assert is_synthetic == [{False}, {True}]


def test_augmentation_seed_depends_on_the_samples(monkeypatch):
    monkeypatch.setattr(
        "snap_exporter.adaptation.channels.ADAPTATION_AUGMENTATIONS",
        [lambda samples, rng: rng.random(len(samples))],
    )
    first, repeated, other = (
        next(augment_blocks([np.full(8, level, np.float32)]))[0].tolist() for level in (1, 1, 2)
    )
    assert first == repeated != other


def test_training_stats_predict_the_effect_of_an_update():
    rng, width = np.random.default_rng(0), 60
    is_synthetic = np.arange(6000) % 2 == 1
    z = rng.normal(size=(6000, width)) @ rng.normal(size=(width, width)) + 50
    z = normalize_rows(z + 4 * np.outer(is_synthetic, rng.normal(size=width)))
    embedding_stats = EmbeddingStats(z.mean(axis=0), z.std(axis=0), None, None)
    x = (z - embedding_stats.centre) / embedding_stats.scale
    weights = x[is_synthetic].mean(axis=0) / embedding_stats.scale
    head = Head(np.zeros((width, 1), np.float32), weights, -float(weights @ embedding_stats.centre))
    examples = [
        SimpleNamespace(
            view="clean", clip=Clip(Path(), bool(label)), load_pooled=lambda row=row: row[None]
        )
        for row, label in zip(z, is_synthetic, strict=True)
    ]
    peaks = {
        ("wideband", label): head.compute_logits(z[is_synthetic == label])
        for label in (False, True)
    }
    update = rng.normal(0, 0.3, width).astype(np.float32)
    predicted = (
        TrainingStats.from_examples(examples, head, embedding_stats, 1)
        .apply_calibration(peaks, 1.0)
        .apply_update(update, 1.0)
        .held_out_peaks
    )
    assert predicted.keys() == peaks.keys()
    for (_, label), actual in predicted.items():
        expected = (head.compute_logits(z) + x @ update)[is_synthetic == label]
        assert abs(expected.std() / peaks["wideband", label].std() - 1) > 0.1
        np.testing.assert_allclose(
            *(np.quantile(logits, [0.05, 0.5, 0.95]) for logits in (actual, expected)),
            atol=0.2 * expected.std(),
        )


def test_operating_points_bound_every_band_and_need_enough_clips():
    rng = np.random.default_rng(0)
    means = {
        ("narrowband", False): 0,
        ("narrowband", True): 3,
        ("wideband", False): -1,
        ("wideband", True): 4,
    }
    table = build_trade_off(
        {k: rng.normal(m, 1, 600) for k, m in means.items()}, get_supported_rates(600), ""
    )
    assert [point.false_alarm_rate for point in table.points] == [0.01, 0.02, 0.05, 0.1]
    for point in table.points:
        narrow, wide = (point.bands[band].false_alarms for band in ("narrowband", "wideband"))
        assert wide < narrow == pytest.approx(point.false_alarm_rate, abs=0.002)
    assert build_trade_off({}, get_supported_rates(8), "") is None
