"""--hook: the user's program, run for each alert."""

from collections.abc import Sequence

from snap_agent.events import Alert, Event, to_json
from snap_agent.sinks.outbox import QueuedSink
from snap_agent.sinks.sink import SinkContext
from snap_agent.sinks.subprocesses import find_program, run_program


def resolve_hook(command: Sequence[str]) -> list[str]:
    """Return `command` with its program's full path. Raises ConfigError if it cannot be run."""
    fix = "Give the hook's program, then its arguments, as a list."
    return [find_program(command[0], fix), *command[1:]]


class Hook:
    def __init__(self, command: Sequence[str], timeout_s: float) -> None:
        self._command, self._timeout_s = resolve_hook(command), timeout_s

    def write(self, event: Event) -> None:
        if isinstance(event, Alert):
            run_program(self._command, f"{to_json(event)}\n", self._timeout_s)

    def close(self) -> None:
        pass


def open_sink(context: SinkContext) -> QueuedSink:
    hook = Hook(context.options.hook, context.options.hook_timeout_s)
    return QueuedSink("hook", hook, context.inputs.is_live, event_type=Alert)
