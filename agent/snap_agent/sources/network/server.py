"""The event loop thread that serves every network listener."""

import asyncio
import errno
import selectors
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from snap_agent.sources.context import SourceContext
from snap_agent.sources.network.call_registry import CallRegistry
from snap_agent.sources.network.endpoint import Endpoint
from snap_agent.sources.source import SourceMode

TICK_INTERVAL_S = 0.1
READ_YIELD_S = 0.001
# asyncio repeats the address in its message, and os.strerror does not know Winsock's codes.
BIND_ERRORS = {
    errno.EADDRINUSE: "Address already in use",
    errno.EADDRNOTAVAIL: "Cannot assign requested address",
    errno.EACCES: "Permission denied",
}


@dataclass(frozen=True)
class NetworkSource:
    endpoint: Endpoint
    # Binds the endpoint, and returns a function that closes it.
    start_server: Callable[[CallRegistry, Endpoint], Awaitable[Callable[[], None]]]
    mode: SourceMode = "live"
    is_device: bool = False

    def count_files(self) -> int:
        return 0

    @classmethod
    def start(cls, sources: Sequence["NetworkSource"], context: SourceContext) -> None:
        bound = threading.Event()
        job = partial(_run_event_loop, context, sources, bound)
        context.spawn_thread(sources[0].endpoint.name, job)
        bound.wait()


class _BatchingSelector(selectors.DefaultSelector):
    """Sleeps while idle so that messages accumulate: a wakeup costs more than one message."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if ready := super().select(0):
            return ready
        time.sleep(TICK_INTERVAL_S if timeout is None else min(timeout, TICK_INTERVAL_S))
        return super().select(0)


def _run_event_loop(
    context: SourceContext, sources: Sequence[NetworkSource], bound: threading.Event
) -> None:
    try:
        with asyncio.Runner(
            loop_factory=lambda: asyncio.SelectorEventLoop(_BatchingSelector())
        ) as runner:
            runner.run(_serve_sources(context, sources, bound))
    finally:
        bound.set()


async def _serve_sources(
    context: SourceContext, sources: Sequence[NetworkSource], bound: threading.Event
) -> None:
    registry, close_callbacks = CallRegistry(context), []
    for source in sources:
        endpoint = source.endpoint
        try:
            close_callbacks.append(await source.start_server(registry, endpoint))
        except OSError as error:
            context.report_failure(
                endpoint.name,
                f"cannot listen on {endpoint.host} port {endpoint.port}: "
                f"{BIND_ERRORS.get(error.errno or 0, error.strerror)}",
            )
    bound.set()
    try:
        while close_callbacks and not context.stop.is_set():
            await asyncio.sleep(TICK_INTERVAL_S)
            await asyncio.sleep(READ_YIELD_S)  # read what has accumulated, before the flush
            registry.handle_tick()
    finally:
        for close_server in close_callbacks:
            close_server()
        registry.close_all_calls()
