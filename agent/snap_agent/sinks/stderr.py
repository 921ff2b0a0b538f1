"""Errors and hints, as lines on standard error."""

import logging
from collections.abc import Callable

from snap_agent.events import Error, Event
from snap_agent.sinks.outbox import QueuedSink
from snap_agent.sinks.sink import SinkContext

log = logging.getLogger(__name__)


class StderrSink:
    """A sink, because a softphone that never reads standard error must not stall the model."""

    def __init__(self, get_hints: Callable[[], list[str]]) -> None:
        self._get_hints = get_hints

    def write(self, event: Event) -> None:
        if isinstance(event, Error):
            log.error("%s: %s", event.input, event.message)

    def close(self) -> None:
        for hint in self._get_hints():
            log.info("%s", hint)


def open_sink(context: SinkContext) -> QueuedSink:
    # The terminal view prints the hints itself.
    sink = StderrSink(list if context.options.is_interactive else context.get_hints)
    return QueuedSink("standard error", sink, context.inputs.is_live, event_type=Error)
