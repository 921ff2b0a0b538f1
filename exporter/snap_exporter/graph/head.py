"""A NumPy reference of SNAP's head, which the graph computes after the encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from snap_agent.units import Float32Array

EmbeddingArray = NDArray[np.floating]  # embeddings are kept in float16, and worked on in float32


@dataclass(frozen=True)
class Head:
    subspace: Float32Array  # U: [width, K], orthonormal
    weights: Float32Array
    bias: float

    def compute_logits(self, z: Float32Array) -> Float32Array:
        """Return the logits of synthetic for `z` ([rows, width], unit length)."""
        nulled = z - (z @ self.subspace) @ self.subspace.T
        return (nulled @ self.weights + self.bias).astype(np.float32)

    def to_readout(self) -> "Readout":
        nulled = self.weights - self.subspace @ (self.weights @ self.subspace)
        return Readout(nulled[:, None].astype(np.float32), np.array([self.bias], np.float32))


@dataclass(frozen=True)
class Readout:
    """An affine map from unit-length embeddings to `n` values."""

    weights: Float32Array  # [width, n]
    bias: Float32Array  # [n]

    @classmethod
    def concatenate(cls, readouts: Sequence["Readout"]) -> "Readout":
        weights = np.hstack([readout.weights for readout in readouts])
        return cls(weights, np.concatenate([readout.bias for readout in readouts]))

    def select_value(self, index: int) -> "Readout":
        return Readout(self.weights[:, [index]], self.bias[[index]])

    def compute_values(self, z: Float32Array) -> Float32Array:
        return z @ self.weights + self.bias

    def append_map(self, other: "Readout") -> "Readout":
        """Return the readout that applies `other` to this one's values."""
        return Readout(self.weights @ other.weights, other.compute_values(self.bias))


@dataclass(frozen=True)
class SourceHead:
    """A linear map to signatures. A clip's signature is the mean over its blocks."""

    projection: Float32Array  # [width, signature width], and exact in float16
    offset: Float32Array

    @classmethod
    def from_projection(cls, centre: Float32Array, projection: Float32Array) -> "SourceHead":
        # Rounded before the offset is set, which then cancels the rounding's effect on `centre`.
        rounded = (projection / np.abs(projection).max() * 1e3).astype(np.float16)
        return cls(rounded.astype(np.float32), -centre @ rounded.astype(np.float32))

    def compute_signatures(self, z: Float32Array) -> Float32Array:
        return z @ self.projection + self.offset


@dataclass(frozen=True)
class EmbeddingStats:
    """Training embedding statistics, for adapting a head without the training set."""

    centre: Float32Array
    scale: Float32Array
    directions: Float32Array  # [width, n]: principal components of the standardized embeddings
    variances: Float32Array  # along each of them


def normalize_rows(rows: EmbeddingArray) -> Float32Array:
    rows = rows.astype(np.float32, copy=False)
    return np.asarray(rows / np.linalg.norm(rows, axis=-1, keepdims=True), np.float32)


def project_out(x: Float32Array, columns: Float32Array) -> Float32Array:
    """Return `x` projected onto the orthogonal complement of `columns` ([width, n])."""
    directions, _ = np.linalg.qr(columns)
    projection = (x @ directions) @ directions.T
    return cast(Float32Array, np.subtract(x, projection, out=projection))


def pool_sliding_windows(pooled: EmbeddingArray, window_blocks: int) -> Float32Array:
    """Return the unit embedding of the window that ends at each block, as at inference."""
    pooled, ends = pooled.astype(np.float32), range(1, len(pooled) + 1)
    return normalize_rows(
        np.stack([pooled[max(0, end - window_blocks) : end].sum(0) for end in ends])
    )


def pool_disjoint_windows(pooled: EmbeddingArray, window_blocks: int) -> Float32Array:
    """Return unit embeddings of non-overlapping windows of about `window_blocks` blocks."""
    groups = np.array_split(pooled.astype(np.float32), max(1, round(len(pooled) / window_blocks)))
    return normalize_rows(np.stack([group.sum(0) for group in groups]))
