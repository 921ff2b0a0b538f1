"""Evidence Subspace Projection: the fraction of a decision vector in a group's contrast span."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
from scipy import sparse

from snap_agent.units import Float32Array
from snap_exporter.audit.activations import ACTIVE_NEURON_FRACTION, LayerActivations
from snap_exporter.audit.signal_labels import Labels

RANK_TOLERANCE = 1e-3  # relative to the largest singular value; limited by float32


@dataclass(frozen=True)
class Projection:
    e: float  # fraction of the decision vector's squared norm, 0 to 1
    effective_rank: float

    @property
    def per_rank(self) -> float:
        return self.e / self.effective_rank


class Coverage(NamedTuple):
    """Neuron coverage; both fields are [labels, neurons]."""

    # Tokens are weighted by frame count, as in mean pooling.
    by_time: Float32Array
    by_token: Float32Array  # as in the paper: each distinct token has weight 1


def compute_coverage(
    layers: Sequence[LayerActivations], tokens: Labels, labels: Labels
) -> Coverage:
    """Return the fraction of each label's tokens on which each neuron is active above chance.

    `labels` are consecutive from 0. Frames labelled -1 are excluded.
    """
    frames, token_count = np.flatnonzero(labels >= 0), tokens.max() + 1
    cells, cell_of_frame, sizes = np.unique(
        labels[frames] * token_count + tokens[frames], return_inverse=True, return_counts=True
    )
    frames_in_cell, cells_in_label = (
        _build_membership_matrix(cell_of_frame),
        _build_membership_matrix(cells // token_count),
    )
    weights = sparse.vstack([cells_in_label * sizes.astype(np.float32), cells_in_label], "csr")
    covered = []
    for layer in layers:
        active_neurons = layer.active_neurons[frames].astype(np.int32)
        starts = np.arange(0, active_neurons.size + 1, active_neurons.shape[1], dtype=np.int32)
        csr_data = np.ones(active_neurons.size, np.float32), active_neurons.ravel(), starts
        counts = frames_in_cell @ sparse.csr_array(csr_data, (len(frames), layer.neuron_count))
        counts.data[:] = counts.data > ACTIVE_NEURON_FRACTION * np.repeat(
            sizes, np.diff(counts.indptr)
        )
        covered.append((weights @ counts).toarray())
    return Coverage(*np.split(np.hstack(covered) / weights.sum(axis=1)[:, None], 2))


def compute_contrasts(rows: Float32Array) -> Float32Array:
    """Return each row minus the mean of the other rows."""
    return cast(Float32Array, rows - (rows.sum(axis=0) - rows) / (len(rows) - 1))


def project_standardised(
    decision: Float32Array, groups: Sequence[Float32Array]
) -> list[Projection]:
    """Project the spoof contrast `decision` onto each group, after z-scoring each column.

    A group's contrasts sum to zero, so only the scale is estimated.
    """
    squares = 2 * decision**2 + sum((group**2).sum(axis=0) for group in groups)
    scale = np.sqrt(np.where(squares > 0, squares, 1)).astype(np.float32)
    return [project_decision(decision / scale, group / scale) for group in groups]


def project_decision(decision: Float32Array, group: Float32Array) -> Projection:
    """Return the projection of `decision` onto the row space of `group`."""
    rows = _normalize_rows(group).astype(float)
    # The Gram matrix gives the SVD of a few very long rows at a fraction of the cost.
    squares, eigenvectors = np.linalg.eigh(rows @ rows.T)
    is_significant = squares > RANK_TOLERANCE**2 * squares.max()
    if not is_significant.any():
        return Projection(0.0, 1.0)
    singular = np.sqrt(squares[is_significant])
    along_basis = (rows @ _normalize_rows(decision)) @ eigenvectors[:, is_significant] / singular
    fractions = singular / singular.sum()
    return Projection(
        float(along_basis @ along_basis), float(np.exp(-fractions @ np.log(fractions)))
    )


def _normalize_rows(rows: Float32Array) -> Float32Array:
    return cast(
        Float32Array, rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-30)
    )


def _build_membership_matrix(group_indices: Labels) -> sparse.csr_array:
    coordinates = group_indices.astype(np.int32), np.arange(len(group_indices), dtype=np.int32)
    return sparse.csr_array((np.ones(len(group_indices), np.float32), coordinates))
