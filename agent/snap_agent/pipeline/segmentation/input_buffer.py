"""Batch a call's packets, because each call to the segmenter has a fixed cost."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from snap_agent.audio.payload_decoder import PayloadDecoder
from snap_agent.errors import InputError
from snap_agent.events import GapReason, Origin
from snap_agent.pipeline.items import Ended, ScorerInput
from snap_agent.pipeline.segmentation.segmenter import PAUSED, Segmenter, SkipReason
from snap_agent.units import Float32Array

MAX_BUFFERED_S = 1.0
IDLE_TIMEOUT_S = 3.0  # after this long without speech, `flush_if_due` stops flushing early


class InputBuffer:
    """Buffers up to `MAX_BUFFERED_S` of one stream, and passes its scorer items to `emit`."""

    def __init__(
        self,
        origin: Origin,
        segmenter: Segmenter,
        emit: Callable[[list[ScorerInput]], None],
        is_paused: Callable[[], bool] = bool,
    ) -> None:
        self.origin, self.segmenter = origin, segmenter
        self.seconds_since_speech = 0.0
        self.lost_packets: int | None = None
        self._emit, self._is_paused = emit, is_paused
        self._samples: list[Float32Array] = []
        self._payloads: list[bytes] = []  # not yet decoded; they follow `_samples`
        self._decoder: PayloadDecoder | None = None
        self._format = (0, 0)
        self._buffered_s = 0.0

    @property
    def position_s(self) -> float:
        return self.segmenter.position_s + self._buffered_s

    def push_samples(self, samples: Float32Array, sample_rate: int) -> None:
        """Buffer `samples` ([samples, channels]), or skip them while paused."""
        self._set_format(sample_rate, samples.shape[1])
        if self._is_paused():
            self.skip_audio(len(samples) / sample_rate, PAUSED)
            return
        self._samples.append(samples)
        self._buffered_s += len(samples) / sample_rate
        if self._buffered_s >= MAX_BUFFERED_S:
            self._flush()

    def push_payload(self, decoder: PayloadDecoder, payload: bytes) -> float:
        """Buffer an encoded `payload`, and return its length in samples."""
        rate = decoder.format.sample_rate
        if decoder is not self._decoder:
            self._flush()
            self._decoder = decoder
            self._set_format(rate, decoder.format.channels)
        if not decoder.samples_per_byte or self._is_paused():
            self._decode_payloads()
            self.push_samples(samples := decoder.decode(payload), rate)
            return len(samples)
        sample_count = len(payload) * decoder.samples_per_byte
        self._payloads.append(payload)
        self._buffered_s += sample_count / rate
        if self._buffered_s >= MAX_BUFFERED_S:
            self._flush()
        return sample_count

    def skip_audio(self, duration_s: float, reason: SkipReason | None) -> None:
        """Advance by `duration_s` without audio; `reason` is None for silence."""
        self._flush()
        self.seconds_since_speech += duration_s
        self._emit(self.segmenter.skip_audio(duration_s, reason))

    def emit_start(self) -> None:
        self._emit(self.segmenter.emit_start())

    def flush_if_due(self) -> None:
        """Flush the buffer if its audio could complete a block."""
        if (
            self.seconds_since_speech < IDLE_TIMEOUT_S
            and self._buffered_s >= self.segmenter.seconds_until_block
        ):
            self._flush()

    def close(self) -> None:
        """Flush the buffer and end the stream."""
        self._flush()
        self._emit(
            [
                replace(item, lost_packets=self.lost_packets) if isinstance(item, Ended) else item
                for item in self.segmenter.close()
            ]
        )

    def _set_format(self, sample_rate: int, channels: int) -> None:
        if (sample_rate, channels) != self._format:
            self._flush()
            self._format = (sample_rate, channels)
            self._emit(
                self.segmenter.push_samples(np.empty((0, channels), np.float32), sample_rate)
            )

    def _decode_payloads(self) -> None:
        if self._payloads and self._decoder:
            payload, self._payloads = b"".join(self._payloads), []
            try:
                self._samples.append(self._decoder.decode(payload))
            except InputError:
                lost_s = len(payload) * self._decoder.samples_per_byte / self._format[0]
                self.skip_audio(lost_s, GapReason.DAMAGED_AUDIO)

    def _flush(self) -> None:
        self._decode_payloads()
        self._buffered_s = 0.0
        if self._samples:
            samples, self._samples = np.concatenate(self._samples), []
            previous_speech_samples, rate = self.segmenter.speech_samples, self._format[0]
            self._emit(self.segmenter.push_samples(samples, rate))
            has_new_speech = self.segmenter.speech_samples > previous_speech_samples
            self.seconds_since_speech = (
                0 if has_new_speech else self.seconds_since_speech + len(samples) / rate
            )
