"""Read a pipe without blocking a stop request, and apply `pause` to its audio."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from queue import Empty, Full, Queue
from threading import Event, Thread

from snap_agent.audio.decode import AudioChunk, AudioGap
from snap_agent.pipeline.segmentation.segmenter import PAUSED
from snap_agent.sources.context import POLL_INTERVAL_S

READ_BYTES = 1 << 16
MAX_QUEUED_READS = 4


class PipeReader:
    """Reads a descriptor on its own thread. A stop request ends the stream."""

    def __init__(self, descriptor: int, stop: Event) -> None:
        self._stop, self._closed = stop, Event()
        self._results: Queue[bytes | OSError] = Queue(MAX_QUEUED_READS)
        self._buffer, self._has_ended = b"", False
        # The thread may outlive `descriptor`, whose number would then refer to another file.
        Thread(target=self._read_descriptor, args=[os.dup(descriptor)], daemon=True).start()

    def read(self, size: int) -> bytes:
        """Return 1 to `size` bytes, or b"" at the end. Raises OSError."""
        while (data := self.poll(size)) is None:
            pass
        return data

    def poll(self, size: int) -> bytes | None:
        """Like `read`, but return None if nothing arrives within POLL_INTERVAL_S."""
        if not (self._buffer or self._has_ended or self._stop.is_set()):
            try:
                result = self._results.get(timeout=POLL_INTERVAL_S)
            except Empty:
                return None
            if isinstance(result, OSError):
                self._has_ended = True
                raise result
            self._buffer, self._has_ended = result, not result
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return data

    def close(self) -> None:
        self._closed.set()

    def _read_descriptor(self, descriptor: int) -> None:
        try:
            while not self._closed.is_set() and (data := os.read(descriptor, READ_BYTES)):
                self._put_result(data)
            self._put_result(b"")
        except OSError as error:
            self._put_result(error)
        finally:
            os.close(descriptor)

    def _put_result(self, result: bytes | OSError) -> None:
        while not self._closed.is_set():
            with suppress(Full):
                self._results.put(result, timeout=POLL_INTERVAL_S)
                return


class GuardedStream:
    """Ends the stream at a read error and records it, so that decoders flush their audio."""

    def __init__(
        self, poll: Callable[[int], bytes | None], error_types: tuple[type[Exception], ...]
    ) -> None:
        self.error: Exception | None = None
        self._poll, self._error_types, self._head = poll, error_types, b""

    def peek_head(self, size: int) -> bytes:
        """Return the first `size` bytes without consuming them. Call once, before any read."""
        head = b""
        while len(head) < size and (data := self.read(size - len(head))):
            head += data
        self._head = head
        return head

    def read(self, size: int) -> bytes:
        """Return 1 to `size` bytes, or b"" at the end or after an error."""
        while (data := self.poll(size)) is None:
            pass
        return data

    def poll(self, size: int) -> bytes | None:
        """Like `read`, but return None whenever the underlying `poll` does."""
        if self._head or self.error:
            data, self._head = self._head[:size], self._head[size:]
            return data
        try:
            return self._poll(size)
        except self._error_types as error:
            self.error = error
            return b""


def replace_paused_audio(
    chunks: Iterable[AudioChunk | AudioGap], is_paused: Callable[[], bool]
) -> Iterator[AudioChunk | AudioGap]:
    """Yield `chunks`, with a gap in place of each one that arrives while `is_paused()`."""
    for chunk in chunks:
        if isinstance(chunk, AudioChunk) and is_paused():
            yield replace(chunk, samples=chunk.samples[:0])
            yield AudioGap(chunk.track, chunk.codec, chunk.duration_s, PAUSED)
        else:
            yield chunk
