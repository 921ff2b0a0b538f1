"""The open network calls: their limit, and the timer that flushes them."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from snap_agent.errors import InputError
from snap_agent.pipeline.segmentation.echo_prompt_filter import EchoGroup
from snap_agent.sources.context import SourceContext
from snap_agent.sources.live_call import LiveCall

MAX_WARNINGS_PER_SECOND = 20  # rate limit for error events
CLIENT_IDLE_TIMEOUT_S = 120.0
HANDSHAKE_TIMEOUT_S = 10.0
BACKPRESSURE_POLL_INTERVAL_S = 0.02


async def apply_backpressure(calls: Iterable[LiveCall]) -> None:
    """Wait while any of `calls` has a full queue, so that its sender is not read."""
    for call in calls:
        while call.is_queue_full():
            await asyncio.sleep(BACKPRESSURE_POLL_INTERVAL_S)


def format_stream_limit_error(max_streams: int) -> str:
    return f"a call was refused because {max_streams} are open; raise max_streams"


class CallRegistry:
    """Use from the network thread only."""

    def __init__(self, context: SourceContext) -> None:
        self.context = context
        self.tick_callbacks: list[Callable[[], None]] = []
        self._calls: set[LiveCall] = set()
        self._connection_count = 0
        self._warning_second, self._warning_count = 0, 0

    @property
    def is_accepting_calls(self) -> bool:
        """Whether a new call would be scored."""
        context = self.context
        is_full = len(self._calls) >= context.options.max_streams
        return not (is_full or context.paused.is_set() or context.stop.is_set())

    def open_call(
        self,
        name: str,
        codec: str,
        call_id: str | None = None,
        track: str | None = None,
        echo_group: EchoGroup | None = None,
        metadata: dict[str, str] | None = None,
    ) -> LiveCall:
        """Return a new call on the input `name`. Raises InputError at `max_streams`."""
        limit = self.context.options.max_streams
        if len(self._calls) >= limit:
            raise InputError(format_stream_limit_error(limit))
        call = LiveCall(self.context, name, codec, call_id, track, echo_group, metadata=metadata)
        self._calls.add(call)
        return call

    def close_call(self, call: LiveCall) -> None:
        if call in self._calls:
            self._calls.remove(call)
            call.close()

    def close_all_calls(self) -> None:
        for call in list(self._calls):
            self.close_call(call)

    def handle_tick(self) -> None:
        for callback in self.tick_callbacks:
            callback()
        for call in self._calls:
            call.flush_if_due()

    def report_warning(self, name: str, message: str) -> None:
        second = int(time.monotonic())
        self._warning_count = self._warning_count + 1 if second == self._warning_second else 1
        self._warning_second = second
        if self._warning_count <= MAX_WARNINGS_PER_SECOND:
            self.context.report_warning(name, message)

    @contextmanager
    def track_connection(self) -> Iterator[None]:
        """Count a connection, even one that sends no audio. Raises InputError at the limit."""
        limit = 2 * self.context.options.max_streams
        if self._connection_count >= limit:
            raise InputError(f"a client was refused because {limit} are open; raise max_streams")
        self._connection_count += 1
        try:
            yield
        finally:
            self._connection_count -= 1
