"""What a report retains of a stream's audio: its envelope, its bandwidth and, optionally, Opus."""

import io
from collections.abc import Sequence

import av
import numpy as np

from snap_agent.units import SAMPLE_RATE, Float32Array, samples_to_seconds

FRAME_SAMPLES = 512
PEAK_COUNT = 4096  # even when half full, several for each column of the plot
FREQUENCIES_HZ = np.fft.rfftfreq(FRAME_SAMPLES, 1 / SAMPLE_RATE)
# The average spectrum of wideband speech stays within about 50 dB of its peak.
MIN_RELATIVE_POWER = 10 ** (-55 / 10)
WINDOW = np.hanning(FRAME_SAMPLES).astype(np.float32)
EXCERPT_COUNT, EXCERPT_SAMPLES = 1000, 8192  # two excerpts for each column of the plot
AUDIO_BIT_RATE = 24_000
MAX_ENCODED_GAP_SAMPLES = 5 * SAMPLE_RATE


class WaveformSummary:
    """Its size is independent of the stream's duration, except for the encoded audio."""

    def __init__(self, encode_audio: bool) -> None:
        self.end_sample = self._encoded_samples = 0
        self.samples_per_peak = FRAME_SAMPLES  # doubles whenever `_peaks` is full
        # (position in the stream, position in the encoded audio) after each shortened gap.
        self.jumps_s: list[tuple[float, float]] = []
        self._peaks = np.zeros(PEAK_COUNT, np.float32)
        self._partial_frame: Float32Array = np.empty(0, np.float32)
        self._power = np.zeros(len(FREQUENCIES_HZ))
        self._encoder = _OpusEncoder() if encode_audio else None

    @property
    def peaks(self) -> Float32Array:
        """The peak amplitude of each `samples_per_peak` samples, from position 0."""
        return self._peaks[: -(-self.end_sample // self.samples_per_peak)]

    @property
    def bandwidth_hz(self) -> float | None:
        """The highest frequency with significant power, or None for silence."""
        audible = FREQUENCIES_HZ[self._power > MIN_RELATIVE_POWER * self._power.max()]
        return float(audible[-1]) if len(audible) else None

    def add_samples(self, start_sample: int, samples: Float32Array) -> None:
        """Add 16 kHz mono `samples`. A gap before `start_sample` counts as silence."""
        gap_samples = start_sample - self.end_sample
        if gap_samples > 0:
            self._append_samples(np.zeros(min(gap_samples, MAX_ENCODED_GAP_SAMPLES), np.float32))
        if gap_samples > MAX_ENCODED_GAP_SAMPLES:
            self.end_sample = start_sample
            self.jumps_s.append(
                (samples_to_seconds(start_sample), samples_to_seconds(self._encoded_samples))
            )
        self._append_samples(samples)

    def add_excerpts(self, segments: Sequence[tuple[int, Float32Array]]) -> None:
        """Add (start sample, samples) pairs. Of a long stream, only evenly spaced parts count."""
        stride = max(EXCERPT_SAMPLES, sum(len(part) for _, part in segments) // EXCERPT_COUNT)
        for start_sample, samples in segments:
            for offset in range(0, len(samples), stride):
                self.end_sample, self._partial_frame = start_sample + offset, samples[:0]
                self._append_samples(samples[offset : offset + EXCERPT_SAMPLES])
            self.end_sample, self._partial_frame = start_sample + len(samples), samples[:0]
            self._append_samples(samples[:0])

    def finish_audio(self) -> bytes | None:
        """Return the audio as Ogg Opus, or None without `encode_audio`."""
        return self._encoder.finish_stream() if self._encoder else None

    def _append_samples(self, samples: Float32Array) -> None:
        self.end_sample += len(samples)
        self._encoded_samples += len(samples)
        if self._encoder:
            self._encoder.encode_samples(samples)
        while self.end_sample > PEAK_COUNT * self.samples_per_peak:
            self._peaks = np.pad(self._peaks.reshape(-1, 2).max(axis=1), (0, PEAK_COUNT // 2))
            self.samples_per_peak *= 2
        samples = np.concatenate([self._partial_frame, samples])
        framed_length = len(samples) - len(samples) % FRAME_SAMPLES
        frames = samples[:framed_length].reshape(-1, FRAME_SAMPLES)
        self._partial_frame = samples[framed_length:]
        frames = frames - frames.mean(axis=1, keepdims=True)
        starts = self.end_sample - len(samples) + np.arange(0, framed_length, FRAME_SAMPLES)
        np.maximum.at(self._peaks, starts // self.samples_per_peak, np.abs(frames).max(axis=1))
        self._power += np.square(np.abs(np.fft.rfft(frames[::2] * WINDOW))).sum(axis=0)


def encode_opus(samples: Float32Array) -> bytes:
    """Return 16 kHz mono `samples` as Ogg Opus."""
    encoder = _OpusEncoder()
    for start in range(0, len(samples), 10 * SAMPLE_RATE):
        encoder.encode_samples(samples[start : start + 10 * SAMPLE_RATE])
    return encoder.finish_stream()


class _OpusEncoder:
    def __init__(self) -> None:
        self._output = io.BytesIO()
        self._container = av.open(self._output, "w", "ogg")
        options = {"compression_level": "2"}
        self._stream = self._container.add_stream("libopus", SAMPLE_RATE, options, layout="mono")
        self._stream.codec_context.bit_rate = AUDIO_BIT_RATE

    def encode_samples(self, samples: Float32Array) -> None:
        frame = av.AudioFrame.from_ndarray(samples.clip(-1, 1)[None], "flt", "mono")
        frame.sample_rate = SAMPLE_RATE
        self._container.mux(self._stream.encode(frame))

    def finish_stream(self) -> bytes:
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._output.getvalue()
