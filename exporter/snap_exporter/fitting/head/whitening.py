"""Whitening that penalizes a linear model's dependence on nuisance variation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import cast

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, cholesky, solve_triangular

from snap_agent.units import Float32Array

BATCH_GROUP_COUNT = 1000


@dataclass(frozen=True)
class Scatter:
    """A within-group scatter matrix."""

    total: Float32Array  # [width, width]; only its lower triangle is filled
    degrees_of_freedom: int

    @classmethod
    def from_groups(cls, groups: Iterable[Float32Array], width: int) -> "Scatter":
        """Return the pooled scatter of `groups`, each of shape [rows, width]."""
        deviations = (group - group.mean(axis=0) for group in groups if len(group) > 1)
        total, degrees_of_freedom = np.zeros((width, width), np.float32, order="F"), 0
        while batch := list(islice(deviations, BATCH_GROUP_COUNT)):
            total = blas.ssyrk(1, np.vstack(batch).T, 1, total, lower=True, overwrite_c=True)
            degrees_of_freedom += sum(len(deviation) - 1 for deviation in batch)
        return cls(total, degrees_of_freedom)

    @classmethod
    def from_weighted_rows(cls, rows: Float32Array, weight: NDArray[np.floating]) -> "Scatter":
        """Return the covariance of `rows` under the sample weights `weight`."""
        fractions = (weight / weight.sum()).astype(np.float32)
        deviations = (rows - fractions @ rows) * np.sqrt(fractions)[:, None]
        return cls(blas.ssyrk(1, deviations.T, lower=True), 1)

    def subtract_groups(self, groups: Iterable[Float32Array]) -> "Scatter":
        """Return this scatter without the contribution of `groups`."""
        removed = Scatter.from_groups(groups, len(self.total))
        remainder = np.subtract(self.total, removed.total, out=removed.total)
        return Scatter(remainder, self.degrees_of_freedom - removed.degrees_of_freedom)


class Whitener:
    """A linear map that attenuates the high-variance directions of `nuisances`.

    A ridge penalty on whitened coordinates equals the ordinary ridge penalty plus the output
    variance of each nuisance scatter, multiplied by its factor.
    """

    def __init__(self, width: int, nuisances: Sequence[tuple[float, Scatter]]) -> None:
        covariance = np.eye(width, dtype=np.float32)
        for factor, scatter in nuisances:
            covariance += scatter.total * np.float32(factor / max(scatter.degrees_of_freedom, 1))
        self._root = cholesky(covariance, lower=True, overwrite_a=True, check_finite=False)

    def whiten_columns(self, columns: Float32Array) -> Float32Array:
        return cast(
            Float32Array, solve_triangular(self._root, columns, lower=True, check_finite=False)
        )

    def unwhiten_coefficients(self, coefficients: Float32Array) -> Float32Array:
        """Convert `coefficients` ([width, n]) from whitened to original coordinates."""
        solution = solve_triangular(self._root, coefficients.astype(np.float32), "T", lower=True)
        return cast(Float32Array, solution)
