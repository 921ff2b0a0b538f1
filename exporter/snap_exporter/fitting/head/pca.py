"""Randomized PCA, which reduces the embedding width before a head is fitted."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import cast

import numpy as np
from scipy.linalg import qr

from snap_agent.units import Float32Array
from snap_exporter.graph.head import Head, SourceHead

# On the starter's 16,384 taps, cross-validated errors are 2 % above those of a fit on all of them.
MAX_COMPONENTS = 3584
BATCH_ARRAY_COUNT = 500


@dataclass(frozen=True)
class PcaProjection:
    """Per-feature standardization followed by a projection onto the principal subspace.

    No variance is lost if the rows or features number at most `MAX_COMPONENTS`.
    """

    centre: Float32Array
    scale: Float32Array
    axes: Float32Array  # [width, rank], orthonormal

    @classmethod
    def fit_embeddings(cls, z: Float32Array) -> "PcaProjection":
        """Return the projection fitted to `z` ([rows, width]), which is overwritten."""
        centre = z.mean(axis=0)
        z -= centre
        scale = compute_feature_scales(z)
        z /= scale
        axes = _orthonormalize_columns(
            z[np.random.default_rng(0).permutation(len(z))[:MAX_COMPONENTS]].T
        )
        if axes.shape[1] < min(z.shape):  # one power iteration
            axes = _orthonormalize_columns(((z @ axes).T @ z).T)
        return cls(centre, scale, axes)

    def transform(self, z: Float32Array) -> Float32Array:
        """Return the [rows, rank] coordinates of `z` ([rows, width])."""
        return ((z - self.centre) / self.scale) @ self.axes

    def transform_arrays(self, arrays: Iterable[Float32Array]) -> Iterator[Float32Array]:
        """Yield `transform` of each array, batching small arrays into one matrix product."""
        remaining = iter(arrays)
        while batch := list(islice(remaining, BATCH_ARRAY_COUNT)):
            ends = np.cumsum([len(array) for array in batch])
            yield from np.split(self.transform(np.vstack(batch)), ends[:-1])

    def inverse_transform_offsets(self, coordinates: Float32Array) -> Float32Array:
        """Return the [rows, width] offsets from `centre` that `coordinates` represent."""
        return (coordinates @ self.axes.T) * self.scale

    def transform_directions(self, directions: Float32Array) -> Float32Array:
        """Return the [rank, n] coordinate displacements of `directions` ([width, n])."""
        return self.axes.T @ (directions / self.scale[:, None])

    def inverse_transform_weights(self, coefficients: Float32Array) -> Float32Array:
        """Return [width, n] weights on `z - centre`, given `coefficients` on coordinates."""
        return (self.axes @ coefficients) / self.scale[:, None]

    def compute_logits(self, head: Head, coordinates: Float32Array) -> Float32Array:
        """Return the logits at `coordinates` of `head`, which was fitted in this projection."""
        return coordinates @ ((head.weights * self.scale) @ self.axes) + head.compute_logits(
            self.centre[None]
        )

    def compute_signatures(self, head: SourceHead, coordinates: Float32Array) -> Float32Array:
        projection = self.axes.T @ (head.projection * self.scale[:, None])
        return coordinates @ projection + head.compute_signatures(self.centre)


def compute_feature_scales(centred: Float32Array) -> Float32Array:
    """Return the standard deviation of each column of `centred`, with a lower bound."""
    scale = np.sqrt(np.einsum("rw,rw->w", centred, centred) / len(centred))
    # The lower bound avoids amplifying the rounding noise of inactive neurons.
    return cast(Float32Array, np.maximum(scale, 0.05 * np.median(scale) + 1e-12))


def _orthonormalize_columns(columns: Float32Array) -> Float32Array:
    return cast(Float32Array, qr(columns, overwrite_a=True, mode="economic", check_finite=False)[0])
