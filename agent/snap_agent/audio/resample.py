"""Resample a stream to the model's rate, across changes of sample rate or channel count."""

import numpy as np
import soxr

from snap_agent.audio.leading_silence import LeadingSilenceTrimmer
from snap_agent.errors import InputError
from snap_agent.units import SAMPLE_RATE, Float32Array

MIN_RATE, MAX_RATE = 6_000, 768_000
MAX_CHANNELS = 32


def check_format(sample_rate: int, channels: int) -> None:
    """Raise `InputError` if `sample_rate` (Hz) or the number of `channels` is unsupported."""
    if not MIN_RATE <= sample_rate <= MAX_RATE:
        raise InputError(f"the sample rate is {sample_rate} Hz; use {MIN_RATE} to {MAX_RATE} Hz")
    if not 1 <= channels <= MAX_CHANNELS:
        raise InputError(f"there are {channels} channels; use 1 to {MAX_CHANNELS}")


class Resampler:
    """A streaming resampler for arrays of [samples, channels]."""

    def __init__(self) -> None:
        self._format = (SAMPLE_RATE, 1)
        self._silence_trimmer = LeadingSilenceTrimmer()
        self._silence_carry = 0  # remainder from converting its length to the model's rate
        self._filter: soxr.ResampleStream | None = None
        self._dc_offset: Float32Array = np.zeros(1, np.float32)

    def push_samples(self, samples: Float32Array, sample_rate: int) -> list[Float32Array]:
        """Return the resampled chunks that are ready. Raises `InputError` as `check_format`."""
        chunks = []
        if (sample_rate, samples.shape[1]) != self._format:
            check_format(sample_rate, samples.shape[1])
            chunks = self.flush()
            self._format, self._silence_trimmer = (
                (sample_rate, samples.shape[1]),
                LeadingSilenceTrimmer(),
            )
        if sample_rate == SAMPLE_RATE:
            return [*chunks, samples]
        silent_count, samples = self._silence_trimmer.trim_silence(samples)
        if silent_count:
            output_count, self._silence_carry = divmod(
                self._silence_carry + silent_count * SAMPLE_RATE, sample_rate
            )
            chunks.append(
                np.full(
                    (output_count, samples.shape[1]), self._silence_trimmer.dc_offset, np.float32
                )
            )
        if not len(samples):
            return [*chunks, samples]
        if self._filter is None:
            self._filter = soxr.ResampleStream(sample_rate, SAMPLE_RATE, samples.shape[1])
            # The filter starts from zero, so a DC offset would otherwise begin with a click.
            self._dc_offset = samples[0].copy()
        resampled = self._filter.resample_chunk(samples - self._dc_offset)
        return [*chunks, resampled + self._dc_offset]

    def flush(self) -> list[Float32Array]:
        """Return the samples that remain in the filter, and reset it."""
        if self._filter is None:
            return []
        tail = self._filter.resample_chunk(np.empty((0, self._format[1]), np.float32), last=True)
        self._filter = None
        return [tail + self._dc_offset]
