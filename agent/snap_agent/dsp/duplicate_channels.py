"""Separate what the channels of a track have in common from what each one carries alone.

Correlation alone cannot identify a duplicate, because a loud common-mode signal (hum, a tone,
music, noise or a third voice) dominates it. Correlated channels are therefore also compared
cell by cell in the spectrogram, where quieter speech on one of them still stands out. Where it does
not, a common-mode signal that is not speech is cancelled if the remainder is speech.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snap_agent.dsp.spectrogram import (
    WINDOW_SAMPLES,
    compute_band_spectra,
    compute_energy,
    compute_magnitudes,
)
from snap_agent.units import Float32Array

# A duplicate stays above this through lossy stereo coding.
MIN_DUPLICATE_CORRELATION = 0.95
# Above this the channels differ only by rounding, and their spectra need no comparison.
IDENTICAL_CORRELATION = 1 - 1e-7
# Once started, cancellation continues down to this, so that it does not toggle within a phrase.
MIN_COMMON_MODE_CORRELATION = 0.3
# The first of two duplicates is retained, unless the second has this many times its power: the
# first is then an echo of the second.
ECHO_POWER_RATIO = 4.0
# A cell's magnitude beyond this multiple of the other channel's is unshared. Codec noise is less.
UNSHARED_MAGNITUDE_RATIO = 2.0
# Relative to a frame's maximum. Below it a codec may drop a band from one channel only.
CODEC_FLOOR = 0.1
# Above this squared coherence, a band differs between the channels only by a linear filter.
MAX_UNSHARED_COHERENCE = 0.8
# Mean unshared energy below this fraction of the median cell's energy is ignored. The median
# does not depend on the level of a narrowband common-mode signal.
MIN_UNSHARED_FRACTION = 0.1
# A channel has unshared content alone if it has this many times the other's unshared energy.
ONE_SIDED_ENERGY_RATIO = 10.0
# A stationary signal's frames differ in energy by less than this ratio, and its bands change by
# less than this mean absolute log power between windows.
MAX_STATIONARY_ENERGY_RATIO, MAX_STATIONARY_LOG_CHANGE = 2.5, 0.6
# With overlapping frames the z-score has a standard deviation of about 1.5 for duplicates.
MIN_UNSHARED_Z_SCORE = 4.0
# The excess power is half its variance if one channel has all of the difference. Below these
# fractions of that, it is codec noise. Replacing the first channel in error would lose speech.
MIN_FIRST_FRACTION, MIN_SECOND_FRACTION = 0.85, 0.5
# The evidence for which channel has the quieter signal halves in about 2 s.
EVIDENCE_DECAY = 0.92


@dataclass
class _PairState:
    """Two channels with a common-mode signal."""

    gain: float  # its amplitude in the second relative to the first
    # The decayed sums of `_measure_excess_power`, and which of the pair they last showed to differ.
    evidence: NDArray[np.float64] = field(default_factory=lambda: np.zeros(2))
    unshared_index: int | None = None


class ChannelSeparator:
    """Removes duplicate channels and cancels common-mode signals, in one track's windows."""

    def __init__(self, contains_speech: Callable[[Float32Array], bool]) -> None:
        self._contains_speech = contains_speech
        self._pair_states: dict[tuple[int, int], _PairState] = {}
        self._previous_window: NDArray[np.float64] = np.empty((0, 0))

    def separate_channels(self, window: Float32Array) -> dict[int, Float32Array | None]:
        """Return the remainder of each channel of `window` ([samples, channels]) that is a copy.

        That is None for a duplicate: another channel's signal at any gain and polarity. If one
        channel is another plus a quieter signal, it is that signal. The other channel is not in
        the result, so the common part is never lost.
        """
        centered = (window - window.mean(axis=0)).astype(np.float64)
        covariance = centered.T @ centered
        power = covariance.diagonal()
        correlation = np.abs(covariance) / (np.sqrt(np.outer(power, power)) + 1e-300)
        remainders: dict[int, Float32Array | None] = {}
        previous_window = (
            self._previous_window if self._previous_window.shape == window.shape else centered
        )
        self._previous_window = centered
        previous_states, self._pair_states = self._pair_states, {}
        for first, second in np.argwhere(correlation > MIN_COMMON_MODE_CORRELATION).tolist():
            pair = (first, second)
            is_correlated = correlation[pair] > MIN_DUPLICATE_CORRELATION
            if first >= second or remainders.keys() & pair:
                continue
            if not (is_correlated or pair in previous_states):
                continue
            state = self._pair_states[pair] = previous_states.get(pair) or _PairState(1.0)
            if is_correlated:
                state.gain = float(np.sqrt(power[second] / power[first]))
            has_unshared = (False, False)
            if correlation[pair] < IDENTICAL_CORRELATION and len(window) >= WINDOW_SAMPLES:
                gains = np.array([[state.gain], [1.0]]) / np.sqrt(power[second])
                has_unshared = self._detect_unshared_content(
                    centered.T[[first, second]] * gains,
                    previous_window.T[[first, second]] * gains,
                    state,
                )
            if has_unshared[0] != has_unshared[1]:
                target, reference = pair if has_unshared[0] else (second, first)
                common_mode = covariance[pair] / power[reference] * centered[:, reference]
                remainders[target] = (window[:, target] - common_mode).astype(np.float32)
            elif is_correlated and not any(has_unshared):
                duplicate = first if power[second] > ECHO_POWER_RATIO * power[first] else second
                remainders[duplicate] = None
        return remainders

    def _detect_unshared_content(
        self, samples: NDArray[np.float64], previous_samples: NDArray[np.float64], state: _PairState
    ) -> tuple[bool, bool]:
        """Return whether each of two level-matched channels may have content that the other lacks.

        `samples` and `previous_samples` are [2, samples] of consecutive windows.
        """
        spectra = _compute_spectra(samples)
        magnitudes = _compute_magnitudes(spectra)
        first_energy, second_energy = _measure_dominant_energy(spectra, magnitudes)
        if first_energy or second_energy:
            return (
                ONE_SIDED_ENERGY_RATIO * first_energy >= second_energy,
                ONE_SIDED_ENERGY_RATIO * second_energy >= first_energy,
            )
        # The difference of two copies of speech is codec noise that can pass for a second voice.
        # That of noise or music cannot, so speech in it is retained however quiet it is.
        recent_samples = np.hstack([previous_samples, samples]).astype(np.float32)
        reference_index = int(state.unshared_index == 0)
        reference, other = recent_samples[reference_index], recent_samples[1 - reference_index]
        is_stationary = _is_stationary(magnitudes.min(axis=0), previous_samples)
        if not is_stationary and self._contains_speech(reference):
            return False, False
        difference = other - other @ reference / (reference @ reference) * reference
        if not self._contains_speech(difference):
            # The first stays whole, or a duplicate's speech in noise would be split over both.
            return False, state.unshared_index == 1
        excess, variance = _measure_excess_power(spectra)
        min_fraction = MIN_FIRST_FRACTION if excess > 0 else MIN_SECOND_FRACTION
        if abs(excess) + np.sqrt(variance) < min_fraction * variance / 2:
            return False, state.unshared_index == 1
        state.evidence = state.evidence * (EVIDENCE_DECAY, EVIDENCE_DECAY**2) + (excess, variance)
        for total, total_variance in state.evidence, (excess, variance):  # the latter prevails
            if abs(total) > MIN_UNSHARED_Z_SCORE * np.sqrt(total_variance):
                state.unshared_index = int(total < 0)
        return state.unshared_index == 0, state.unshared_index != 0


def _compute_spectra(samples: NDArray[np.float64]) -> NDArray[Any]:
    return np.stack([compute_band_spectra(channel) for channel in samples.astype(np.float32)])


def _compute_magnitudes(spectra: NDArray[Any]) -> Float32Array:
    return np.stack([compute_magnitudes(channel) for channel in spectra])


def _measure_dominant_energy(
    spectra: NDArray[Any], magnitudes: Float32Array
) -> tuple[float, float]:
    """Return each channel's mean energy in the cells that it dominates, or zeros if negligible."""
    cross_power = np.abs(np.einsum("fbk,fbk->b", spectra[0], spectra[1].conj())) ** 2
    band_power = (np.abs(spectra) ** 2).sum(axis=(1, 3))
    is_incoherent = cross_power <= MAX_UNSHARED_COHERENCE * band_power.prod(axis=0)
    common = magnitudes.min(axis=0)
    floor = CODEC_FLOOR * common.max(axis=1, keepdims=True)
    bound = UNSHARED_MAGNITUDE_RATIO * magnitudes[::-1] + floor
    excess = np.maximum(magnitudes - bound, 0) * is_incoherent
    first_energy, second_energy = (excess**2).mean(axis=(1, 2)).tolist()
    if max(first_energy, second_energy) > MIN_UNSHARED_FRACTION * np.median(common) ** 2:
        return first_energy, second_energy
    return 0.0, 0.0


def _is_stationary(common: Float32Array, previous_samples: NDArray[np.float64]) -> bool:
    """Return whether the magnitudes `common` are steady, and equal the previous window's."""
    frame_energy = compute_energy(common)
    if frame_energy.max() > MAX_STATIONARY_ENERGY_RATIO * frame_energy.min():
        return False
    previous_common = _compute_magnitudes(_compute_spectra(previous_samples)).min(axis=0)
    log_change = np.log(
        (compute_energy(common.T) + 1e-20) / (compute_energy(previous_common.T) + 1e-20)
    )
    return bool(np.abs(log_change).mean() < MAX_STATIONARY_LOG_CHANGE)


def _measure_excess_power(spectra: NDArray[Any]) -> tuple[float, float]:
    """Return the first channel's whitened power minus the second's, and the variance of that.

    It is positive if the difference of the channels is part of the first, negative if it is part
    of the second, and near 0 if it is part of both.
    """
    first, second = spectra.astype(np.complex128)
    # The power-weighted median ratio is the common signal's gain. Speech is too sparse to bias it.
    ratios = (first / (second + 1e-20)).real.ravel()
    order = np.argsort(ratios)
    cumulative_power = np.cumsum(np.minimum(np.abs(first), np.abs(second)).ravel()[order] ** 2)
    second *= ratios[order[np.searchsorted(cumulative_power, cumulative_power[-1] / 2)]]
    first_power, second_power = np.abs(first) ** 2, np.abs(second) ** 2
    background = np.minimum(first_power.mean(axis=0), second_power.mean(axis=0)) + 1e-20
    excess = ((first_power - second_power) / background).sum()
    variance = 2 * (np.abs(first - second) ** 2 / background).sum()
    return float(excess), float(variance)
