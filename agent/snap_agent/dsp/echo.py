"""Detect the frames of a near-end channel that contain only the echo of a far-end channel."""

import numpy as np
from numpy.typing import NDArray

from snap_agent.dsp import spectrogram
from snap_agent.dsp.spectrogram import (
    BAND_COUNT,
    DELTA_LAG_FRAMES,
    Spectrogram,
    compute_energy,
    compute_moving_average,
)
from snap_agent.units import Float32Array

DELAY_COUNT = 31  # candidate delays in frames, up to 480 ms
FORGETTING_FACTOR = 0.98  # per step in which the far end is louder
# A sum of n cosines of unrelated deltas has a deviation of 0.21 sqrt(n); this is six times that.
MIN_CORRELATION = 1.3
MIN_ECHO_SIMILARITY = 0.35  # only frames above this update the gain estimate
MAX_ECHO_GAIN = 0.6  # or else two microphones on one voice would each count as echo
MAGNITUDE_TOLERANCE = 2.0
TAIL_FRAMES, TAIL_DECAY = 12, 0.8  # reverberation
MAX_RESIDUAL_FRACTION = 0.1  # more unexplained energy than this is near-end speech
LOOKAHEAD_FRAMES = 4


class EchoPath:
    """A running estimate of the delay and per-band gain from one channel into another."""

    def __init__(self) -> None:
        self._correlation, self._effective_frame_count = np.zeros(DELAY_COUNT), 0.0
        self._log_gains, self._weights = np.zeros(BAND_COUNT), np.zeros(BAND_COUNT)
        self._delay: int | None = None

    def detect_echo(
        self, near: Spectrogram, far: Spectrogram, first: int, end: int
    ) -> NDArray[np.bool_] | bool:
        """Update the estimate from frames `first` to `end`, and return a mask of echo frames.

        Returns False while no echo path is established.
        """
        self._update_estimate(near, far, first, end)
        if self._delay is None or not self._weights.any():
            return False
        mean_log_gain = self._log_gains.sum() / self._weights.sum()
        if mean_log_gain > np.log(MAX_ECHO_GAIN):
            return False
        first, end = first - LOOKAHEAD_FRAMES, end + LOOKAHEAD_FRAMES
        far_end = spectrogram.apply_max_filter(
            far.get_frames(first - self._delay - TAIL_FRAMES, end - self._delay)
        )
        tail_windows = np.lib.stride_tricks.sliding_window_view(far_end, TAIL_FRAMES + 1, axis=0)
        far_end = (tail_windows * TAIL_DECAY ** np.arange(TAIL_FRAMES, -1, -1)).max(axis=2)
        # Shrink bands with few measurements toward the mean gain.
        gains = np.exp((self._log_gains + 0.1 * mean_log_gain) / (self._weights + 0.1))
        magnitudes = near.get_frames(first, end)
        residual = compute_moving_average(
            spectrogram.compute_excess_energy(magnitudes, MAGNITUDE_TOLERANCE * gains * far_end),
            LOOKAHEAD_FRAMES,
        )
        return residual < MAX_RESIDUAL_FRACTION * compute_moving_average(
            compute_energy(magnitudes), LOOKAHEAD_FRAMES
        )

    def _update_estimate(self, near: Spectrogram, far: Spectrogram, first: int, end: int) -> None:
        near_end = near.get_frames(first - DELTA_LAG_FRAMES, end)
        far_end = far.get_frames(first - DELTA_LAG_FRAMES - DELAY_COUNT + 1, end)
        rows = np.arange(end - first)
        delayed_indices = rows - np.arange(DELAY_COUNT)[:, None] + DELAY_COUNT - 1  # [delay, frame]
        near_energy = compute_energy(near_end[DELTA_LAG_FRAMES:])
        max_far_energy = compute_energy(far_end[DELTA_LAG_FRAMES:])[delayed_indices].max(axis=0)
        is_far_dominant = (max_far_energy > 2 * near_energy) & (near_energy > 0)
        if not is_far_dominant.any():
            return
        similarity = (
            spectrogram.compute_spectral_delta(far_end)
            @ spectrogram.compute_spectral_delta(near_end).T
        )[delayed_indices, rows] * is_far_dominant
        self._correlation = FORGETTING_FACTOR * self._correlation + similarity.sum(axis=1)
        self._effective_frame_count = (
            FORGETTING_FACTOR**2 * self._effective_frame_count + is_far_dominant.sum()
        )
        normalized_correlation = self._correlation / np.sqrt(self._effective_frame_count + 2)
        if normalized_correlation.max() > MIN_CORRELATION:
            self._delay = int(normalized_correlation.argmax())
        if self._delay is not None:
            delayed_far_end = far_end[DELTA_LAG_FRAMES:][delayed_indices[self._delay]]
            self._update_gains(
                near_end[DELTA_LAG_FRAMES:], delayed_far_end, similarity[self._delay]
            )

    def _update_gains(
        self, near_end: Float32Array, delayed_far_end: Float32Array, similarity: Float32Array
    ) -> None:
        is_strong = delayed_far_end > spectrogram.MAGNITUDE_FLOOR * delayed_far_end.max()
        weights = is_strong * np.maximum(similarity - MIN_ECHO_SIMILARITY, 0)[:, None]
        log_ratios = np.log((near_end + 1e-12) / (delayed_far_end + 1e-12))
        self._log_gains = FORGETTING_FACTOR * self._log_gains + (weights * log_ratios).sum(axis=0)
        self._weights = FORGETTING_FACTOR * self._weights + weights.sum(axis=0)
