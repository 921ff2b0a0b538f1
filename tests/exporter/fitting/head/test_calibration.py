"""Fold assignment, PCA, calibration and thresholds."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from snap_exporter.data.datasets import Clip
from snap_exporter.fitting.fit import select_clips
from snap_exporter.fitting.head import pca
from snap_exporter.fitting.head.calibration import calibrate_scores
from snap_exporter.fitting.head.training import HeadFitter, assign_folds, fit_speaker_subspace
from snap_exporter.fitting.head.training_set import TrainingSet
from snap_exporter.fitting.source_head.identification import compute_identification_threshold
from snap_exporter.recipe import Encoder, Recipe

RECIPE = Recipe(encoders=(Encoder("any", (1,)),))


def make_example(number, is_synthetic, view):
    return SimpleNamespace(clip=Clip(Path(str(number)), is_synthetic), view=view)


def test_calibration_recovers_log_odds_and_limits_false_alarms_in_each_band():
    rng, examples, logits = np.random.default_rng(0), [], []
    for view in "clean", "narrowband":
        for number, is_synthetic in enumerate([False] * 2000 + [True] * 500):
            examples.append(make_example(number, is_synthetic, view))
            logits.append(np.full(4, 5 * rng.normal(2 if is_synthetic else -2, 2) + 7))
    calibration = calibrate_scores(examples, logits, RECIPE)
    assert (calibration.gain, calibration.offset) == pytest.approx((1 / 5, -7 / 5), rel=0.1)
    # The 1 % target, plus a few clips excluded from threshold selection as suspected mislabels.
    assert 0.01 <= max(rates.false_alarms for rates in calibration.error_rates.values()) <= 0.013


def test_a_small_view_is_limited_to_twice_the_false_alarm_rate():
    rng, examples, logits = np.random.default_rng(0), [], []
    for view, genuine_count, genuine_mean in ("clean", 10_000, -6), ("suppressed", 500, -2):
        for is_synthetic in [False] * genuine_count + [True] * 500:
            examples.append(make_example(len(examples), is_synthetic, view))
            logits.append(np.full(4, rng.normal(8 if is_synthetic else genuine_mean, 2.5)))
    recipe = replace(RECIPE, false_alarm_rate=0.002)
    rates = calibrate_scores(examples, logits, recipe).error_rates
    assert rates["suppressed"].false_alarms == pytest.approx(0.004, abs=0.0021)
    assert rates["clean"].false_alarms < 0.002


def test_a_few_mislabelled_clips_do_not_set_the_threshold():
    labels = np.arange(3000) < 1000
    logits = np.random.default_rng(0).normal(np.where(labels, 4.5, -4.5), 3)
    logits[:30] = 12

    def compute_rates(mislabelled_count):
        examples = [
            make_example(n, label and n >= mislabelled_count, "clean")
            for n, label in enumerate(labels)
        ]
        return calibrate_scores(examples, [np.full(4, x) for x in logits], RECIPE).error_rates[
            "clean"
        ]

    assert compute_rates(30).misses == pytest.approx(compute_rates(0).misses, abs=0.03)
    assert compute_rates(30).false_alarms > 0.02  # they are still counted


def test_no_source_is_in_two_folds():
    clips = [Clip(Path(str(n)), n % 2 == 0, {"source": str(n % 7)}) for n in range(100)]
    folds, held_out = assign_folds(clips)
    assert (held_out, len(set(folds))) == ("source", 5)
    assert (
        len({(clip.get_tag("source"), fold) for clip, fold in zip(clips, folds, strict=True)}) == 7
    )


def test_recipe_skips_and_joins_sources():
    recipe = replace(RECIPE, skip={"source": ("bad",)}, same_source=("bot-*",))
    clips = [Clip(Path(), True, {"source": name}) for name in ("bot-a", "bad", "robot-c", "bot-b")]
    sources = [clip.get_tag("source") for clip in select_clips(recipe, clips)]
    assert sources == ["bot-*", "robot-c", "bot-*"]


@pytest.mark.parametrize(("noise_scale", "is_identifiable"), [(0.1, True), (10, False)])
def test_identification_is_enabled_only_at_target_precision(noise_scale, is_identifiable):
    rng, generators = np.random.default_rng(0), np.arange(600) % 30
    clips = [Clip(Path(str(n)), True, {"generator": str(g)}) for n, g in enumerate(generators)]
    clip_signatures, first_signatures = rng.normal(size=(30, 32))[generators] + rng.normal(
        0, noise_scale, (2, 600, 32)
    )
    threshold = compute_identification_threshold(
        clips, np.zeros(600, int), np.ones(600, bool), clip_signatures, first_signatures
    )
    assert 0.2 < threshold < 0.9 if is_identifiable else threshold == 1


def test_a_large_distinctive_generator_does_not_hide_wrong_names():
    rng = np.random.default_rng(0)
    generators = np.r_[np.zeros(4000, int), 1 + np.arange(80) % 10]
    clips = [Clip(Path(str(n)), True, {"generator": str(g)}) for n, g in enumerate(generators)]
    # The ten small generators are indistinguishable, so their names are wrong 9 times in 10.
    signatures = np.eye(32)[np.minimum(generators, 1)] + rng.normal(0, 0.02, (4080, 32))
    folds, is_flagged = np.zeros(4080, int), np.ones(4080, bool)
    assert compute_identification_threshold(clips, folds, is_flagged, signatures, signatures) == 1


def test_pca_reconstructs_embeddings_and_preserves_logits(monkeypatch):
    monkeypatch.setattr(pca, "MAX_COMPONENTS", 20)
    rng = np.random.default_rng(0)
    z = rng.normal(size=(300, 10)) @ rng.normal(size=(10, 200)) + rng.normal(9, 0.01, (300, 200))
    clips = [Clip(Path(str(n)), bool(label)) for n, label in enumerate(z[:, 0] > 9)]
    rows = TrainingSet.from_clips(clips, z := z.astype(np.float32))
    assert rows.x.shape == (300, 20)
    np.testing.assert_allclose(
        rows.basis.centre + rows.basis.inverse_transform_offsets(rows.x), z, atol=0.1
    )
    head = HeadFitter(rows).fit(fit_speaker_subspace(rows, 2), 1)
    np.testing.assert_allclose(
        rows.basis.compute_logits(head, rows.x), head.compute_logits(z), atol=0.01
    )


def test_emphasis_multiplies_a_clips_weight():
    pooled = np.random.default_rng(0).random((3, 2, 4), np.float32)
    examples = [
        SimpleNamespace(
            clip=Clip(Path(), False, {"line": line}),
            view="clean",
            block_count=2,
            load_pooled=embedding.copy,
        )
        for line, embedding in zip(("plain", "rare", ""), pooled, strict=True)
    ]
    weight = TrainingSet.from_examples(examples, 2, {"line": {"rare": 4}}).weight
    assert weight / weight[0] == pytest.approx([1, 4, 1])
