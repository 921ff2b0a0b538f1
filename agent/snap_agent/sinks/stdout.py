"""JSON Lines on standard output."""

import errno
import os
import sys
from collections.abc import Callable

from snap_agent.events import Event, to_json
from snap_agent.sinks.outbox import QueuedSink
from snap_agent.sinks.sink import SinkContext


class StdoutSink:
    def __init__(self, on_closed: Callable[[], None]) -> None:
        self._on_closed = on_closed

    def write(self, event: Event) -> None:
        # Unbuffered, or a reader that has stalled would also block the interpreter's exit.
        line = f"{to_json(event)}\n".encode()
        try:
            while line:
                line = line[os.write(sys.stdout.fileno(), line) :]
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows reports EINVAL
                raise
            self._on_closed()

    def close(self) -> None:
        pass


def open_sink(context: SinkContext) -> QueuedSink:
    inputs, sink = context.inputs, StdoutSink(context.stop_run)
    return QueuedSink("standard output", sink, inputs.is_live, is_required=not inputs.is_unbounded)
