"""Fits SNAP's head to embeddings."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.utils.extmath import randomized_svd

from snap_agent.errors import ConfigError
from snap_agent.units import Float32Array
from snap_exporter.data.datasets import Clip
from snap_exporter.fitting.head.training_set import TrainingSet
from snap_exporter.fitting.head.whitening import Scatter, Whitener
from snap_exporter.graph.head import EmbeddingStats, Head, project_out

FOLD_COUNT = 5
MIN_CLIPS_PER_CLASS = 3  # every training fold needs both classes
STATS_COMPONENT_COUNT = 24
# Penalty on the logit variance between the blocks of one clip, relative to the L2 penalty.
# Cross-validated EER on the starter's corpus is flat from 1 to 3.
CONTENT_PENALTY = 1.5
# Penalty on the logit variance among genuine windows. It keeps genuine scores similar across
# channel conditions, so that one threshold applies to all of them.
GENUINE_PENALTY = 0.5


def fit_speaker_subspace(rows: TrainingSet, max_rank: int) -> Float32Array:
    """Return the [width, K] principal components of the genuine speakers' centroids.

    K is at most `max_rank`. Raises ConfigError if there are fewer than two genuine speakers.
    """
    centroids = compute_speaker_centroids(rows.x, rows)
    if len(centroids) < 2:
        raise ConfigError(
            "the genuine clips have 1 speaker; at least 2 are required. Add speakers, or clear "
            "the speaker column."
        )
    offsets = rows.basis.inverse_transform_offsets(centroids - centroids.mean(axis=0))
    return compute_principal_components(offsets, min(max_rank, len(centroids) - 1))[0]


def compute_speaker_centroids(values: Float32Array, rows: TrainingSet) -> Float32Array:
    """Return the mean of `values` (aligned with `rows`) for each genuine speaker."""
    speakers = np.unique(rows.speaker[~rows.is_synthetic], return_inverse=True)[1]
    labels = np.full(len(values), -1)
    labels[~rows.is_synthetic] = speakers
    return compute_label_means(values, labels)


def compute_label_means(rows: Float32Array, labels: NDArray[np.intp]) -> Float32Array:
    """Return the mean of `rows` for each label from 0. Rows with label -1 are excluded."""
    members = np.flatnonzero(labels >= 0)
    sizes = np.bincount(labels[members]).astype(np.float32)
    entries = 1 / sizes[labels[members]], (labels[members], members)
    return cast(Float32Array, sparse.csr_array(entries, (len(sizes), len(rows))) @ rows)


class HeadFitter:
    """Logistic regression on whitened coordinates, with the whitening folded into the weights."""

    def __init__(self, rows: TrainingSet, content: Scatter | None = None) -> None:
        """`content` is the within-clip scatter. None disables whitening, as in the SNAP paper."""
        nuisances = []
        if content:
            genuine = Scatter.from_weighted_rows(
                rows.x[~rows.is_synthetic], rows.weight[~rows.is_synthetic]
            )
            nuisances = [(CONTENT_PENALTY, content), (GENUINE_PENALTY, genuine)]
        self._basis, self._whitener = rows.basis, Whitener(rows.x.shape[1], nuisances)
        self._x, self._is_synthetic = self._whitener.whiten_columns(rows.x.T).T, rows.is_synthetic
        self._weight = rows.weight.copy()
        for members in rows.is_synthetic, ~rows.is_synthetic:
            self._weight[members] *= len(members) / 2 / rows.weight[members].sum()

    def fit(self, subspace: Float32Array, c: float) -> Head:
        """Return a head that nulls `subspace` ([width, K]); `c` is scikit-learn's `C`."""
        x = project_out(
            self._x, self._whitener.whiten_columns(self._basis.transform_directions(subspace))
        )
        regression = LogisticRegression(C=c, max_iter=1000, tol=3e-4)
        regression.fit(x, self._is_synthetic, self._weight)
        weights = self._basis.inverse_transform_weights(
            self._whitener.unwhiten_coefficients(regression.coef_.T)
        )[:, 0]
        bias = regression.intercept_[0] - weights.astype(float) @ self._basis.centre
        return Head(subspace, weights, float(bias))


def compute_embedding_stats(rows: TrainingSet) -> EmbeddingStats:
    basis, (directions, variances) = (
        rows.basis,
        compute_principal_components(rows.x, STATS_COMPONENT_COUNT),
    )
    return EmbeddingStats(basis.centre, basis.scale, basis.axes @ directions, variances)


def assign_folds(
    clips: Sequence[Clip], max_folds: int = FOLD_COUNT
) -> tuple[NDArray[np.intp], str]:
    """Return each clip's fold index and the grouping column: source, else speaker, else clip.

    Raises ConfigError if a class has fewer than `MIN_CLIPS_PER_CLASS` clips.
    """
    is_synthetic = np.array([clip.is_synthetic for clip in clips])
    for column in "source", "speaker", "clip":
        groups = np.array([clip.get_tag(column) or str(clip.path) for clip in clips])
        min_group_count = min(len(set(groups[is_synthetic])), len(set(groups[~is_synthetic])))
        if min_group_count >= (MIN_CLIPS_PER_CLASS if column == "clip" else FOLD_COUNT):
            folds = np.zeros(len(clips), np.intp)
            splitter = StratifiedGroupKFold(min(max_folds, min_group_count))
            for fold, (_, held_out) in enumerate(splitter.split(groups, is_synthetic, groups)):
                folds[held_out] = fold
            return folds, column
    raise ConfigError(
        f"one class has {min_group_count} clip(s) with speech; at least {MIN_CLIPS_PER_CLASS} per "
        "class are required. Add clips, or use `snap-model adapt`."
    )


def compute_principal_components(
    centred: Float32Array, count: int
) -> tuple[Float32Array, Float32Array]:
    """Return up to `count` components of `centred` as columns, and their variances."""
    _, singular_values, axes = randomized_svd(centred, min(count, *centred.shape), random_state=0)
    return cast(Float32Array, axes.T), cast(Float32Array, singular_values**2 / len(centred))
