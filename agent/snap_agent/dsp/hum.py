"""Cancel mains hum that is about as loud as speech, or louder.

Such hum closes the speech gate and lowers the model's scores. A high-pass filter leaves its
harmonics, so the waveform of one period is estimated from the past second and subtracted.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snap_agent.units import SAMPLE_RATE, Float32Array

MAINS_FREQUENCIES_HZ = (50, 60)
COMMON_PERIOD_SAMPLES = SAMPLE_RATE // 10
UPDATE_FRAMES, HISTORY_FRAMES = 8, 32
PERIOD_POINTS = 320  # one period is resampled to this length
# Detection: the autocorrelation at COMMON_PERIOD_SAMPLES, and the deviation of the frequency.
MIN_CORRELATION, MAX_FREQUENCY_DEVIATION = 0.5, 0.02
# Hum is present in every frame, unlike a monotone voice at a multiple of the mains frequency.
MIN_FRAME_POWER_RATIO = 0.4
# Hum below this fraction of the loudest recent frame's power is left in the audio.
MIN_PEAK_POWER_RATIO = 0.03
PEAK_POWER_DECAY = 0.98  # per update: halves in 9 s
# A harmonic is part of the hum if its power is this many times the variance of its estimate.
MIN_HARMONIC_SNR = 12.0


@dataclass(frozen=True, slots=True)
class _Hum:
    period_samples: float
    waveform: NDArray[np.float64]  # [PERIOD_POINTS]
    start_position: float  # a stream position at which a period starts
    power: float

    def predict_samples(self, position: int, sample_count: int) -> Float32Array:
        offsets = position - self.start_position + np.arange(sample_count)
        phases = offsets / self.period_samples % 1 * PERIOD_POINTS
        closed_waveform = np.append(self.waveform, self.waveform[0])
        samples = np.interp(phases, np.arange(PERIOD_POINTS + 1), closed_waveform)
        return np.asarray(samples, np.float32)


class HumCanceller:
    """The state of one channel. It adds no delay, and its output is independent of chunking."""

    def __init__(self) -> None:
        self._hum: _Hum | None = None
        # Contiguous frames that end at `_end_position`, and the variance of each.
        self._frames: deque[Float32Array] = deque(maxlen=HISTORY_FRAMES)
        self._powers: deque[float] = deque(maxlen=HISTORY_FRAMES)
        self._end_position = self._frame_count = 0
        self._peak_power = 0.0

    def cancel_hum(self, frames: Float32Array, position: int) -> Float32Array:
        """Return `frames` ([frames, samples], starting at stream `position`) without the hum."""
        if position != self._end_position:
            self._frames.clear()
            self._powers.clear()
            self._end_position, self._frame_count = position, 0
        output = frames.copy()
        for index, power in enumerate(frames.var(axis=1).tolist()):
            frame, self._peak_power = frames[index], max(self._peak_power, power)
            if self._hum and self._hum.power > MIN_PEAK_POWER_RATIO * self._peak_power:
                residual = frame - self._hum.predict_samples(self._end_position, len(frame))
                if residual.var() < power:  # false once the hum has stopped or changed its phase
                    output[index] = residual
            self._frames.append(frame)
            self._powers.append(power)
            self._end_position += len(frame)
            self._frame_count += 1
            if self._frame_count % UPDATE_FRAMES == 0:
                self._hum = self._detect_hum()
                self._peak_power *= PEAK_POWER_DECAY
        return output

    def _detect_hum(self) -> _Hum | None:
        max_power = min(self._powers) / MIN_FRAME_POWER_RATIO
        min_power = MIN_PEAK_POWER_RATIO * self._peak_power
        if max_power <= min_power:
            return None
        samples = np.concatenate(self._frames)
        samples -= samples.mean()
        if self._hum:
            periods = [self._hum.period_samples]
        else:
            first, second = samples[:-COMMON_PERIOD_SAMPLES], samples[COMMON_PERIOD_SAMPLES:]
            if first @ second <= MIN_CORRELATION * (second @ second):
                return None
            periods = [SAMPLE_RATE / frequency for frequency in MAINS_FREQUENCIES_HZ]
        candidates = [_fit_hum(samples, period, self._end_position) for period in periods]
        hum = max(candidates, key=lambda candidate: candidate.power)
        deviations = np.divide(SAMPLE_RATE / hum.period_samples, MAINS_FREQUENCIES_HZ) - 1
        is_mains = np.abs(deviations).min() < MAX_FREQUENCY_DEVIATION
        return hum if is_mains and min_power < hum.power < max_power else None


def _fit_hum(samples: Float32Array, period_samples: float, end_position: int) -> _Hum:
    """Return the periodic part of `samples`, whose period is near `period_samples`."""
    harmonics = _compute_harmonics(samples, period_samples)
    orders = np.arange(harmonics.shape[1])
    # The phase drift between periods corrects the period: a long lag is precise but ambiguous.
    for lag in 1, len(harmonics) // 2:
        drift = (harmonics[lag:] * harmonics[:-lag].conj()).mean(axis=0)
        # Weighted by the coherent power, so that the harmonics of a voice have no influence.
        power = np.abs(harmonics.mean(axis=0)) ** 2
        weights = orders * power**2 / (harmonics.var(axis=0) + 1e-3 * power.max() + 1e-30)
        angle = weights @ np.angle(drift) / (weights @ orders + 1e-30)
        period_samples /= 1 + np.clip(angle / (2 * np.pi * lag), -0.01, 0.01)
        harmonics = _compute_harmonics(samples, period_samples)
    mean = harmonics.mean(axis=0)
    is_significant = np.abs(mean) ** 2 * len(harmonics) > MIN_HARMONIC_SNR * harmonics.var(axis=0)
    waveform = np.fft.irfft(mean * is_significant * (orders > 0))
    return _Hum(period_samples, waveform, end_position - 1, float(waveform.var()))


def _compute_harmonics(samples: Float32Array, period_samples: float) -> NDArray[np.complex128]:
    """Return the spectrum of each whole period before the last sample: [periods, harmonics]."""
    last_index = len(samples) - 1
    point_count = int(last_index / period_samples) * PERIOD_POINTS
    indices = last_index + np.arange(-point_count, 0) * (period_samples / PERIOD_POINTS)
    return np.fft.rfft(
        np.interp(indices, np.arange(len(samples)), samples).reshape(-1, PERIOD_POINTS)
    )
