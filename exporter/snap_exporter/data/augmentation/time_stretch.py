"""Tempo and pitch changes by a phase vocoder, as media players and voice changers make them."""

from typing import cast

import numpy as np
import soxr
from numpy.random import Generator
from scipy import ndimage, signal

from snap_agent.units import SAMPLE_RATE, Float32Array

OVERLAP_FACTOR = 4


def change_tempo_or_pitch(samples: Float32Array, rng: Generator) -> Float32Array:
    """Change either the tempo or the pitch by 5 to 30 %, up or down."""
    ratio = rng.uniform(1.05, 1.3) ** rng.choice([-1, 1])
    frame_samples = int(rng.choice([512, 512, 1024, 1024, 2048]))
    stretched = stretch_time(samples, ratio, frame_samples, locks_phase=rng.random() < 0.6)
    if rng.random() < 0.5:
        return stretched
    return cast(Float32Array, soxr.resample(stretched, SAMPLE_RATE * ratio, SAMPLE_RATE))


def stretch_time(
    samples: Float32Array, ratio: float, frame_samples: int, locks_phase: bool
) -> Float32Array:
    """Return `samples` lengthened by `ratio`, at the same pitch.

    With `locks_phase`, each bin keeps its phase relative to the nearest spectral peak.
    """
    hop_samples = frame_samples // OVERLAP_FACTOR
    padded = np.pad(samples, (frame_samples // 2, frame_samples + hop_samples))
    frames = np.lib.stride_tricks.sliding_window_view(padded, frame_samples)
    starts = np.arange(0, len(samples) + hop_samples - 1, hop_samples / ratio).astype(int)
    window = signal.get_window("hann", frame_samples).astype(np.float32)
    spectra, next_spectra = (np.fft.rfft(frames[starts + n] * window) for n in (0, hop_samples))
    magnitudes, input_phases = np.abs(spectra), np.angle(spectra)
    advances = np.angle(next_spectra) - input_phases
    is_peak = magnitudes == ndimage.maximum_filter1d(magnitudes, 5, axis=1)
    phases = input_phases.copy()
    for index in range(1, len(phases)):
        phases[index] = phases[index - 1] + advances[index - 1]
        if locks_phase:
            peaks = np.flatnonzero(is_peak[index])
            nearest = peaks[np.searchsorted((peaks[1:] + peaks[:-1]) / 2, range(phases.shape[1]))]
            phases[index] = input_phases[index] + (phases[index] - input_phases[index])[nearest]
    output_spectra = (magnitudes * np.exp(1j * phases)).T / window.sum()
    overlap_samples = frame_samples - hop_samples
    output = signal.istft(output_spectra, nperseg=frame_samples, noverlap=overlap_samples)[1]
    return cast(Float32Array, output.astype(np.float32))
