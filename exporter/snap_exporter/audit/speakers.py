"""SNAP's speaker diagnostics: whether nulling removes speaker identity and lowers the EER."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import silhouette_score
from sklearn.model_selection import StratifiedKFold, cross_val_score

from snap_agent.errors import ConfigError
from snap_agent.units import Float32Array
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.audit.activations import FrameActivations
from snap_exporter.audit.signal_labels import Labels
from snap_exporter.fitting.head.grid_search import cross_validate
from snap_exporter.fitting.head.pca import PcaProjection
from snap_exporter.fitting.head.training import (
    HeadFitter,
    assign_folds,
    compute_speaker_centroids,
    fit_speaker_subspace,
)
from snap_exporter.fitting.head.training_set import TrainingSet
from snap_exporter.graph.head import project_out
from snap_exporter.metrics import BoolArray, compute_eer

SCREE_DIRECTIONS = 50
NULLED_COUNTS = (0, 1, 2, 5, 10, 20, 50)
SPEAKER_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
PROBE_FOLD_COUNT = 3  # also the minimum clip count per speaker


@dataclass(frozen=True)
class Separation:
    """A metric before nulling, after nulling, and with permuted labels."""

    before: float
    after: float
    chance: float


@dataclass(frozen=True)
class Point:
    count: int
    eer: float


@dataclass(frozen=True)
class Diagnostics:
    """The `speakers` object of audit.json. Fields that lack data are None or empty."""

    scree: list[float]  # explained fraction of between-speaker variance, per direction
    nulled: int
    nulled_share: float | None  # fraction of that variance in the nulled subspace
    class_silhouette: Separation
    speaker_silhouette: Separation | None
    speaker_probe: Separation | None  # accuracy
    probed_speakers: int
    eer_by_nulled: list[Point]
    eer_by_speakers: dict[str, list[Point]]


def compute_diagnostics(activations: FrameActivations, fitted: FittedModel) -> Diagnostics:
    """Return the speaker diagnostics of `fitted` on the clips in `activations`."""
    rows, subspace = TrainingSet.from_clips(activations.clips, activations.z), fitted.head.subspace
    centroids = compute_speaker_centroids(activations.z, rows)
    centroids -= centroids.mean(axis=0)
    variances = np.linalg.eigvalsh(centroids @ centroids.T)[:0:-1]
    total = float(variances.sum())
    _, speaker, sizes = np.unique(rows.speaker, return_inverse=True, return_counts=True)
    is_probed = sizes[speaker] >= PROBE_FOLD_COUNT
    probed_speakers = int((sizes >= PROBE_FOLD_COUNT).sum())
    speaker_silhouette = speaker_probe = None
    if probed_speakers > 1:
        speaker_silhouette, speaker_probe = (
            _measure_separation(measure, activations.z[is_probed], speaker[is_probed], subspace)
            for measure in (_compute_silhouette, _compute_probe_accuracy)
        )
    by_nulled: list[Point] = []
    by_speakers: dict[str, list[Point]] = {}
    with suppress(ConfigError):  # too few speakers to hold any out
        folds, c = assign_folds(activations.clips)[0], max(fitted.recipe.regularisation)
        by_nulled = [
            Point(t.nulled, t.eer) for t in cross_validate(rows, folds, NULLED_COUNTS, [c])
        ]
        by_speakers = _compute_eer_by_speaker_count(
            rows, activations.z, folds, speaker, subspace.shape[1], c
        )
    return Diagnostics(
        scree=(variances[:SCREE_DIRECTIONS] / total).tolist() if total else [],
        nulled=subspace.shape[1],
        nulled_share=float(((centroids @ subspace) ** 2).sum()) / total if total else None,
        class_silhouette=_measure_separation(
            _compute_silhouette, activations.z, rows.is_synthetic * 1, subspace
        ),
        speaker_silhouette=speaker_silhouette,
        speaker_probe=speaker_probe,
        probed_speakers=probed_speakers,
        eer_by_nulled=by_nulled,
        eer_by_speakers=by_speakers,
    )


def _measure_separation(
    measure: Callable[[Float32Array, Labels], float],
    z: Float32Array,
    labels: Labels,
    subspace: Float32Array,
) -> Separation:
    nulled, shuffled = project_out(z, subspace), np.random.default_rng(0).permutation(labels)
    return Separation(measure(z, labels), measure(nulled, labels), measure(nulled, shuffled))


def _compute_silhouette(z: Float32Array, labels: Labels) -> float:
    return float(silhouette_score(z, labels, metric="cosine"))


def _compute_probe_accuracy(z: Float32Array, speaker: Labels) -> float:
    probe, x = (
        RidgeClassifier(alpha=0.1 * z.shape[1]),
        PcaProjection.fit_embeddings(z.copy()).transform(z),
    )
    return float(cross_val_score(probe, x, speaker, cv=StratifiedKFold(PROBE_FOLD_COUNT)).mean())


def _compute_eer_by_speaker_count(
    rows: TrainingSet, z: Float32Array, folds: Labels, speaker: Labels, nulled: int, c: float
) -> dict[str, list[Point]]:
    """Return cross-validated EER curves over the number of training speakers."""
    rank = np.random.default_rng(0).random(speaker.max() + 1)[speaker]
    curves: dict[str, list[Point]] = {"without nulling": [], "with nulling": []}
    for fraction in SPEAKER_FRACTIONS:
        training_masks = [(folds != fold) & (rank < fraction) for fold in range(folds.max() + 1)]
        if not all(_can_fit(speaker[mask], rows.is_synthetic[mask]) for mask in training_masks):
            continue
        logits = np.zeros((2, len(folds)))
        for fold, mask in enumerate(training_masks):
            fitter, subspace = (
                HeadFitter(part := rows.select_rows(mask)),
                fit_speaker_subspace(part, nulled),
            )
            for scores, nulled_basis in zip(logits, (subspace[:, :0], subspace), strict=True):
                scores[folds == fold] = fitter.fit(nulled_basis, c).compute_logits(z[folds == fold])
        count = round(np.mean([len(set(speaker[mask])) for mask in training_masks]))
        for curve, scores in zip(curves.values(), logits, strict=True):
            curve.append(Point(count, compute_eer(scores, rows.is_synthetic)))
    return curves


def _can_fit(speaker: Labels, is_synthetic: BoolArray) -> bool:
    return bool(is_synthetic.any()) and len(set(speaker[~is_synthetic])) > 1
