"""Trim the silence at the start of a stream.

Scores vary slightly with the block boundaries. The resampler and the gate count from the first
non-silent sample, so that prepended silence does not move the boundaries.
"""

import numpy as np

from snap_agent.units import Float32Array

SILENCE_THRESHOLD = 1e-6  # below one 16-bit quantization step attenuated by 24 dB
DC_OFFSET_SAMPLES = 8  # this many equal samples at the start are silence with a DC offset


class LeadingSilenceTrimmer:
    def __init__(self) -> None:
        self.dc_offset: Float32Array | None = None  # of the silence, per channel
        self._buffer: list[Float32Array] = []
        self._has_signal = False

    def trim_silence(self, samples: Float32Array) -> tuple[int, Float32Array]:
        """Return the number of samples trimmed, and the remaining samples. Time is axis 0."""
        if self._has_signal:
            return 0, samples
        if self.dc_offset is None:
            samples = np.concatenate([*self._buffer, samples])
            if len(samples) < DC_OFFSET_SAMPLES:
                self._buffer = [samples]
                return 0, samples[:0]
            self.dc_offset = samples[0] * (
                np.ptp(samples[:DC_OFFSET_SAMPLES], axis=0) <= SILENCE_THRESHOLD
            )
        signal_indices = np.nonzero(np.abs(samples - self.dc_offset) > SILENCE_THRESHOLD)[0]
        self._has_signal = bool(len(signal_indices))
        silent_count = int(signal_indices[0]) if self._has_signal else len(samples)
        return silent_count, samples[silent_count:]
