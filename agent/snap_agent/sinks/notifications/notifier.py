"""Turns alerts and failures into notifications, and ends each with its call or its failure."""

from collections import defaultdict
from functools import partial

from snap_agent.events import Alert, Error, Event, Health, Origin, Score, Summary
from snap_agent.formatting import text
from snap_agent.sinks.notifications.backends import Notification, create_backend
from snap_agent.sinks.notifications.presenter import Presenter
from snap_agent.sinks.outbox import QueuedSink
from snap_agent.sinks.sink import SinkContext
from snap_agent.sinks.subprocesses import open_console

SINK_NAME = "notification"
ALERT_TITLE = "This voice sounds synthetic"
ADVICE = "Share nothing and approve nothing. Hang up, and call back on a number that you know."
INPUT_FAILURE_TITLE = "snap-agent may be missing calls"
OUTPUT_FAILURE_TITLE = "snap-agent cannot record or forward alerts"
EXIT_TITLE = "snap-agent has stopped listening"
MAX_DETAIL_LENGTH = 60  # a caller chooses its own name, and must not push the advice out of view
MAX_FAILURE_LENGTH = 300


class Notifier:
    def __init__(self, context: SinkContext, presenter: Presenter) -> None:
        self._context, self._presenter = context, presenter
        self._speakers: defaultdict[Origin, set[int]] = defaultdict(set)  # of each open stream
        self._failing_names: set[str] = set()
        self._last_error: Error | None = None

    @property
    def failure(self) -> str | None:
        return self._presenter.failure

    def write(self, event: Event) -> None:
        if isinstance(event, Score | Alert):
            self._speakers[event.origin].add(event.speaker)
        if isinstance(event, Alert):
            self._show_alert(event)
        elif isinstance(event, Summary):
            for speaker in self._speakers.pop(event.origin, ()):
                self._presenter.end_notification((event.origin, speaker))
        elif isinstance(event, Health):
            self._show_failures(event.failures)
        elif isinstance(event, Error):
            self._last_error = event

    def close(self) -> None:
        error, context = self._last_error, self._context
        if error and context.inputs.is_unbounded and not context.is_stopping():
            body = _format_failure(error.input, error.message)
            self._presenter.show_once(Notification(EXIT_TITLE, body, is_urgent=False))
        self._presenter.close()

    def _show_alert(self, alert: Alert) -> None:
        origin, history = alert.origin, self._context.options.history
        body = f"{_describe_alert(alert, len(self._speakers[origin]) > 1)}\n{ADVICE}"
        # A recording's summary can follow its alert at once, and nobody is on that call.
        is_live = origin.input in self._context.inputs.live_names
        has_action = history and self._context.inputs.is_streaming  # else the agent has exited
        action = partial(open_console, history, alert.event_id) if has_action else None
        notification = Notification(ALERT_TITLE, body, is_live, action)
        if is_live:
            self._presenter.show_until_ended((origin, alert.speaker), notification)
        else:
            self._presenter.show_once(notification)

    def _show_failures(self, failures: dict[str, str]) -> None:
        names = failures.keys() - {SINK_NAME}
        for name in self._failing_names - names:
            self._presenter.end_notification(name)
        for name in sorted(names - self._failing_names):
            is_input = name in self._context.inputs.names
            title = INPUT_FAILURE_TITLE if is_input else OUTPUT_FAILURE_TITLE
            body = _format_failure(name, failures[name])
            self._presenter.show_until_ended(name, Notification(title, body, is_urgent=True))
        self._failing_names = names


def open_sink(context: SinkContext) -> QueuedSink:
    notifier = Notifier(context, Presenter(create_backend()))
    return QueuedSink(SINK_NAME, notifier, context.inputs.is_live)


def _describe_alert(alert: Alert, has_other_speakers: bool) -> str:
    origin = alert.origin
    details = [
        origin.application or origin.device or origin.input[-MAX_DETAIL_LENGTH:],
        origin.caller and f"caller {origin.caller}",
        origin.call_id and f"call {origin.call_id}",
        "" if origin.device else text.format_party_label(origin),  # an output's channels are alike
        text.format_speakers([alert.speaker]) if has_other_speakers or alert.speaker else "",
        f"at {text.format_time(alert.end_s)}",
        alert.generator and text.format_generator(alert.generator),
    ]
    return ", ".join(_shorten_text(detail, MAX_DETAIL_LENGTH) for detail in details if detail)


def _format_failure(name: str, message: str) -> str:
    return _shorten_text(f"{name}: {message}", MAX_FAILURE_LENGTH)


def _shorten_text(value: str, max_length: int) -> str:
    value = text.escape_control_characters(value)
    return value if len(value) <= max_length else f"{value[: max_length - 1]}…"
