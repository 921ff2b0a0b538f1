"""Training set statistics, for estimating the effect of a weight update on error rates.

Only aggregates are stored: means, random mixtures of all clips, and held-out score quantiles.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from snap_agent.units import Float32Array
from snap_exporter.artifacts.operating_points import Peaks, get_band
from snap_exporter.data.embeddings import Example
from snap_exporter.graph.head import EmbeddingStats, Head, pool_disjoint_windows

GROUPS = [(band, label) for band in ("narrowband", "wideband") for label in (False, True)]
MIXTURE_COUNT = 96  # they give a variance to within 15 %
QUANTILE_COUNT, NOISE_POINTS = 1000, 16
MAX_EXAMPLES = 12_000


@dataclass(frozen=True)
class TrainingStats:
    """Statistics with one row per entry of `GROUPS`, standardized by `EmbeddingStats`."""

    peaks: Float32Array  # [groups, QUANTILES]; NaN for a group with no clips
    means: Float32Array
    slopes: Float32Array  # regression of the centred embedding on the centred logit
    mixtures: Float32Array  # random vectors with the residual covariance

    @classmethod
    def from_examples(
        cls,
        examples: Sequence[Example],
        head: Head,
        embedding_stats: EmbeddingStats,
        window_blocks: int,
    ) -> "TrainingStats":
        """Return the statistics for the uncalibrated `head`; `apply_calibration` completes them."""
        rng, width = np.random.default_rng(0), len(head.weights)
        examples = [examples[index] for index in rng.permutation(len(examples))[:MAX_EXAMPLES]]
        quantiles = np.full((len(GROUPS), QUANTILE_COUNT), np.nan, np.float32)
        means, slopes = np.zeros((2, len(GROUPS), width), np.float32)
        mixtures = np.zeros((MIXTURE_COUNT, width), np.float32)
        for row, group in enumerate(GROUPS):
            members = [
                example
                for example in examples
                if (get_band(example.view), example.clip.is_synthetic) == group
            ]
            if not members:
                continue
            z = np.stack(
                [
                    pool_disjoint_windows(example.load_pooled(), window_blocks)[0]
                    for example in members
                ]
            )
            logits, x = head.compute_logits(z), (z - embedding_stats.centre) / embedding_stats.scale
            means[row], logits = x.mean(axis=0), logits - logits.mean()
            slopes[row] = logits @ x / (logits @ logits + 1e-9)
            x -= means[row] + np.outer(logits, slopes[row])
            mixtures += rng.standard_normal((MIXTURE_COUNT, len(x)), np.float32) @ x
        return cls(quantiles, means, slopes, mixtures / np.float32(np.sqrt(len(examples))))

    def apply_calibration(self, peaks: Peaks, gain: float) -> "TrainingStats":
        """Return these statistics with the held-out `peaks`, for the head scaled by `gain`."""
        quantiles, levels = self.peaks.copy(), (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT
        for row, group in enumerate(GROUPS):
            if group in peaks:
                quantiles[row] = np.quantile(peaks[group], levels)
        return TrainingStats(quantiles, self.means, self.slopes / np.float32(gain), self.mixtures)

    @property
    def held_out_peaks(self) -> Peaks:
        rows = zip(GROUPS, self.peaks, strict=True)
        return {group: peaks for group, peaks in rows if np.isfinite(peaks).all()}

    def apply_update(self, step: Float32Array, gain: float) -> "TrainingStats":
        """Return the estimated statistics after adding `step` to the standardized weights.

        `gain` converts window logits to evidence logits.
        """
        levels = (np.arange(NOISE_POINTS) + 0.5) / NOISE_POINTS
        normal = np.array([NormalDist().inv_cdf(level) for level in levels])
        noise = gain * np.sqrt(np.mean((self.mixtures @ step) ** 2)) * normal / normal.std()
        stretch = 1 + self.slopes @ step
        centres = self.peaks.mean(axis=1)
        shifted = stretch[:, None] * (self.peaks - centres[:, None])
        shifted += (centres + gain * (self.means @ step))[:, None]
        blurred = np.sort(np.add.outer(shifted, noise).reshape(len(GROUPS), -1))
        peaks = blurred[:, NOISE_POINTS // 2 :: NOISE_POINTS].astype(np.float32)
        return TrainingStats(peaks, self.means, self.slopes, self.mixtures)
