"""A telephone-band spectrogram, and the features that match one recording in another."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from snap_agent.units import SAMPLE_RATE, Float32Array

HOP_SAMPLES, WINDOW_SAMPLES = 256, 1024
FRAMES_PER_SECOND = SAMPLE_RATE / HOP_SAMPLES
PADDING_SAMPLES = (WINDOW_SAMPLES - HOP_SAMPLES) // 2  # centers frame k on hop k
# 312 to 3,312 Hz, which every telephone channel passes, in bands that resolve pitch harmonics.
FIRST_BIN, BAND_BINS, BAND_COUNT = 20, 4, 48
RETAINED_FRAMES = 512
DELTA_LAG_FRAMES = 2
MAGNITUDE_FLOOR = 0.03  # relative to a frame's maximum; codec noise dominates below it

_WINDOW = np.hanning(WINDOW_SAMPLES).astype(np.float32)
# Compensates the spectral tilt of speech, so that the upper bands contribute too.
_PRE_EMPHASIS = np.sqrt(FIRST_BIN + BAND_BINS * np.arange(BAND_COUNT), dtype=np.float32)


def compute_band_spectra(samples: NDArray[np.floating[Any]]) -> NDArray[Any]:
    """Return the complex STFT, [frames, BAND_COUNT, BAND_BINS], of at least `WINDOW_SAMPLES`."""
    windows = sliding_window_view(samples, WINDOW_SAMPLES)[::HOP_SAMPLES]
    bins = np.fft.rfft(windows * _WINDOW)[:, FIRST_BIN : FIRST_BIN + BAND_BINS * BAND_COUNT]
    return bins.reshape(len(bins), BAND_COUNT, BAND_BINS)


def compute_magnitudes(spectra: NDArray[Any]) -> Float32Array:
    """Return the pre-emphasized magnitudes, [frames, BAND_COUNT], of `compute_band_spectra`."""
    components = spectra.view(spectra.real.dtype)
    return np.asarray(
        np.sqrt(np.einsum("fbp,fbp->fb", components, components)) * _PRE_EMPHASIS, np.float32
    )


def compute_band_magnitudes(samples: Float32Array) -> Float32Array:
    """Return the magnitudes, [frames, BAND_COUNT], of each complete window in `samples`."""
    if len(samples) < WINDOW_SAMPLES:
        return np.empty((0, BAND_COUNT), np.float32)
    return compute_magnitudes(compute_band_spectra(samples))


def compute_spectrogram(samples: Float32Array) -> Float32Array:
    """Return the magnitudes, [frames, BAND_COUNT], of a whole signal, with centered frames."""
    padded = np.pad(samples, PADDING_SAMPLES)
    step = RETAINED_FRAMES * HOP_SAMPLES
    starts = range(0, len(padded), step)
    return np.vstack(
        [
            compute_band_magnitudes(padded[offset : offset + step + 2 * PADDING_SAMPLES])
            for offset in starts
        ]
    )


def compute_spectral_delta(magnitudes: Float32Array) -> Float32Array:
    """Return the time difference of the log spectrum's slope, as unit-length rows.

    The shape is [frames - DELTA_LAG_FRAMES, BAND_COUNT - 1]. Gain and fixed filtering cancel out,
    so only the same recording gives similar rows.
    """
    log_magnitudes = np.log(
        magnitudes + MAGNITUDE_FLOOR * magnitudes.max(axis=1, keepdims=True) + 1e-12
    )
    slopes = log_magnitudes[:, 1:] - log_magnitudes[:, :-1]
    deltas = slopes[DELTA_LAG_FRAMES:] - slopes[:-DELTA_LAG_FRAMES]
    return np.asarray(deltas / (np.sqrt(compute_energy(deltas))[:, None] + 1e-3), np.float32)


def compute_energy(rows: Float32Array) -> Float32Array:
    """Return the sum of squares of each of `rows`."""
    return np.asarray(np.einsum("fb,fb->f", rows, rows))


def compute_excess_energy(magnitudes: Float32Array, bound: Float32Array) -> Float32Array:
    """Return each frame's energy in the part of `magnitudes` that exceeds `bound`."""
    return compute_energy(np.maximum(magnitudes - bound, 0))


def apply_max_filter(magnitudes: Float32Array) -> Float32Array:
    """Return the 3-frame maximum along axis 0, which tolerates one frame of misalignment."""
    maxima = magnitudes.copy()
    np.maximum(maxima[1:], magnitudes[:-1], out=maxima[1:])
    np.maximum(maxima[:-1], magnitudes[1:], out=maxima[:-1])
    return maxima


def compute_moving_average(values: Float32Array, radius: int) -> Float32Array:
    """Return the centered mean of `values`, shorter by `radius` at each end."""
    return np.convolve(values, np.full(2 * radius + 1, 1 / (2 * radius + 1), np.float32), "valid")


def slice_with_padding(rows: Float32Array, first: int, end: int) -> Float32Array:
    """Return `rows[first:end]`, zero-padded where the range is out of bounds."""
    if first >= 0 and end <= len(rows):
        return rows[first:end]
    padded = np.zeros((end - first, rows.shape[1]), np.float32)
    inside = rows[max(first, 0) : max(end, 0)]
    padded[max(-first, 0) : max(-first, 0) + len(inside)] = inside
    return padded


class Spectrogram:
    """The last `RETAINED_FRAMES` of a stream's spectrogram, indexed from stream position 0."""

    def __init__(self, position: int) -> None:
        self.end_frame, offset_in_frame = divmod(position, HOP_SAMPLES)
        self._magnitudes: Float32Array = np.empty((0, BAND_COUNT), np.float32)
        self._unframed: Float32Array = np.zeros(PADDING_SAMPLES + offset_in_frame, np.float32)

    def push_samples(self, samples: Float32Array) -> None:
        samples = np.concatenate([self._unframed, samples])
        magnitudes = compute_band_magnitudes(samples)
        self._unframed = samples[len(magnitudes) * HOP_SAMPLES :]
        self._magnitudes = np.concatenate([self._magnitudes[-RETAINED_FRAMES:], magnitudes])
        self.end_frame += len(magnitudes)

    def get_frames(self, first: int, end: int) -> Float32Array:
        """Return the magnitudes of frames `first` to `end`, with zeros for those not retained."""
        start = self.end_frame - len(self._magnitudes)
        return slice_with_padding(self._magnitudes, first - start, end - start)
