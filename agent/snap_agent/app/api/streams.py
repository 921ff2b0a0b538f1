"""The Python API's live streams."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snap_agent.app.api.event_processor import EventProcessor
from snap_agent.audio.decode import convert_to_float32
from snap_agent.audio.payload_decoder import PayloadDecoder
from snap_agent.errors import InputError
from snap_agent.events import Event, Origin
from snap_agent.pipeline.items import ScorerInput
from snap_agent.pipeline.scoring.scorer import Scorer
from snap_agent.pipeline.segmentation.input_buffer import InputBuffer
from snap_agent.pipeline.segmentation.segmenter import Segmenter

Audio = NDArray[np.floating] | NDArray[np.integer] | bytes | bytearray | memoryview


class Stream:
    """One call. Use each stream from one thread; different streams may use different ones."""

    def __init__(
        self,
        origin: Origin,
        segmenter: Segmenter,
        scorer: Scorer,
        processor: EventProcessor,
        layout: tuple[int, int],
        decoder: PayloadDecoder | None,
    ) -> None:
        self._items: list[ScorerInput] = []
        self._buffer: InputBuffer | None = InputBuffer(origin, segmenter, self._items.extend)
        self._scorer, self._processor, self._decoder = scorer, processor, decoder
        self._sample_rate, self._channels = layout
        self._buffer.push_samples(np.empty((0, self._channels), np.float32), self._sample_rate)

    def push(self, samples: Audio) -> list[Event]:
        """Add audio, and return the events that it produces.

        `samples` has shape [samples] or [samples, channels], and holds floats in [-1, 1] or
        16- or 32-bit PCM. A stream opened with a codec takes that codec's bytes instead.
        Raises InputError for another shape or type, or if the stream is closed.
        """
        if self._buffer is None:
            raise InputError("the stream is closed; open another with Detector.stream()")
        if self._decoder:
            self._buffer.push_payload(self._decoder, _convert_payload(samples, self._decoder))
        else:
            self._buffer.push_samples(self._convert_samples(samples), self._sample_rate)
        self._buffer.flush_if_due()
        return self._score_items()

    def close(self) -> list[Event]:
        """Score the buffered audio, and return the last events, with a Summary per channel."""
        if not (buffer := self._buffer):
            return []
        self._buffer = None
        with closing(self._processor):
            buffer.close()
            return self._score_items()

    def _score_items(self) -> list[Event]:
        items, self._items[:] = self._items.copy(), []
        return list(self._processor.process_events(self._scorer.process_items(items)))

    def _convert_samples(self, samples: Audio) -> NDArray[np.float32]:
        array = np.asarray(samples)
        if array.dtype.kind != "f" and array.dtype.name not in ("int16", "int32"):
            # Bytes are more often G.711 than 8-bit PCM, and would be scored as noise.
            raise InputError(
                f"samples are {'bytes' if isinstance(samples, bytes) else array.dtype}; give "
                "floats, or int16 or int32 PCM, or open the stream with codec="
            )
        if array.ndim == 1:
            array = array[:, None]
        if array.shape[1:] != (self._channels,):
            raise InputError(
                f"samples have shape {np.shape(samples)}, but the stream was opened with "
                f"channels={self._channels}; give [samples, channels]"
            )
        return convert_to_float32(array).copy()  # the caller may reuse its buffer


class AsyncStream:
    """A Stream that runs on a worker thread. Calls take effect in the order that they begin."""

    def __init__(self, open_stream: Callable[[], Stream]) -> None:
        self._open_stream, self._lock = open_stream, asyncio.Lock()
        self._stream: Stream | None = None
        self._undelivered: list[Event] = []

    async def push(self, samples: Audio) -> list[Event]:
        """Like `Stream.push`. `samples` is copied when the coroutine starts."""
        copied = samples.copy() if isinstance(samples, np.ndarray) else bytes(samples)
        return await self._run_on_thread(lambda stream: stream.push(copied))

    async def close(self) -> list[Event]:
        """Like `Stream.close`."""
        return await self._run_on_thread(Stream.close)

    async def _run_on_thread(self, operation: Callable[[Stream], list[Event]]) -> list[Event]:
        def run_operation() -> None:
            self._stream = self._stream or self._open_stream()
            self._undelivered += operation(self._stream)

        async def run_with_lock() -> None:
            async with self._lock:
                await asyncio.to_thread(run_operation)

        # A cancelled call still finishes, and the next call returns its events.
        await asyncio.shield(run_with_lock())
        count = len(self._undelivered)
        events, self._undelivered[:count] = self._undelivered[:count], []
        return events


def _convert_payload(payload: Any, decoder: PayloadDecoder) -> bytes:
    if isinstance(payload, np.ndarray) and payload.dtype != np.uint8:
        raise InputError(f"the stream takes {decoder.codec_name} bytes, and not {payload.dtype}")
    payload = bytes(payload)
    return decoder.extract_speech_frames(payload) if decoder.codec_name == "g729" else payload
