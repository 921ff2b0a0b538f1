"""Per-frame labels computed from the signal alone. -1 means unlabelled."""

from typing import cast

import numpy as np
from numpy.typing import NDArray

from snap_agent.units import SAMPLE_RATE, Float32Array

Labels = NDArray[np.intp]

# The encoders' frame grid: 25 ms windows with a 20 ms hop.
FRAME_SAMPLES, HOP_SAMPLES = 400, 320
SILENCE_DB = 30
BAND_COUNT = 4
BAND_MARGIN = 0.5  # in standard deviations of the frame
# Full-band flatness would mostly separate telephone audio from wideband audio.
FLATNESS_BAND_HZ = 200, 3400
MIN_POWER = 1e-7  # of the clip's mean; about the rounding noise of 16-bit speech

NAMES = {
    "silence": ["speech", "silence"],
    "frequency": [f"{pattern:04b}" for pattern in range(2**BAND_COUNT)],  # lowest band first
    "harmonicity": ["harmonic", "noisy"],
}


def compute_power_spectra(blocks: Float32Array, frame_count: int) -> Float32Array:
    """Return [blocks * frame_count, bins] power spectra, relative to the clip's mean power."""
    padded = np.pad(blocks - blocks.mean(), [(0, 0), (0, FRAME_SAMPLES)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, FRAME_SAMPLES, axis=1)
    framed = windows[:, ::HOP_SAMPLES][:, :frame_count].reshape(-1, FRAME_SAMPLES)
    power = np.abs(np.fft.rfft(framed * np.hanning(FRAME_SAMPLES))[:, 1:]) ** 2
    return cast(Float32Array, (power / (power.mean() or 1) + MIN_POWER).astype(np.float32))


def label_frames(power: Float32Array, mean_log_power: Float32Array) -> dict[str, Labels]:
    """Return per-frame labels for each group in NAMES.

    Spectra are whitened by the data set's `mean_log_power`; whitening per clip would hide a band
    limit.
    """
    is_silent = _find_edge_silence(power.sum(axis=1))
    frequency = _label_band_patterns(np.log(power) - mean_log_power)
    harmonicity = np.full(len(power), -1)
    harmonicity[~is_silent] = _apply_otsu_threshold(_compute_log_flatness(power[~is_silent]))
    return {
        "silence": is_silent.astype(np.intp),
        # Silent frames are excluded, so that silence is not counted in two groups.
        "frequency": np.where(is_silent, -1, frequency),
        "harmonicity": harmonicity,
    }


def _find_edge_silence(energy: Float32Array) -> NDArray[np.bool_]:
    loud = np.flatnonzero(energy >= energy.max() * 10 ** (-SILENCE_DB / 10))
    frames = np.arange(len(energy))
    return cast(NDArray[np.bool_], (frames < loud[0]) | (frames > loud[-1]))


def _label_band_patterns(whitened: Float32Array) -> Labels:
    peaks = whitened.reshape(len(whitened), BAND_COUNT, -1).max(axis=2)
    is_on = peaks > (whitened.mean(axis=1) + BAND_MARGIN * whitened.std(axis=1))[:, None]
    return cast(Labels, is_on @ 2 ** np.arange(BAND_COUNT)[::-1])


def _compute_log_flatness(power: Float32Array) -> Float32Array:
    low, high = (hz * FRAME_SAMPLES // SAMPLE_RATE for hz in FLATNESS_BAND_HZ)
    band = power[:, low:high]
    return cast(Float32Array, np.log(band).mean(axis=1) - np.log(band.mean(axis=1)))


def _apply_otsu_threshold(values: Float32Array) -> NDArray[np.bool_]:
    """Return whether each value exceeds the threshold that maximizes between-class variance."""
    ranked, below = np.sort(values), np.arange(1, len(values) + 1)
    between = np.cumsum(ranked - ranked.mean()) ** 2 / (below * np.maximum(len(values) - below, 1))
    return cast(NDArray[np.bool_], values > ranked[between.argmax()])
