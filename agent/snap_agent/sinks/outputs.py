"""Opens the sinks that the settings enable, and fans events out to them."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryFile

from snap_agent.errors import ConfigError
from snap_agent.events import Event, Origin
from snap_agent.sinks import csv_table, event_log, hook, stderr, stdout
from snap_agent.sinks.outbox import QueuedSink
from snap_agent.sinks.sink import AudioSink, SinkContext, SinkOptions
from snap_agent.units import Float32Array

FLUSH_TIMEOUT_S = 5.0  # how long a stopping daemon waits for a stalled reader or hook


def _open_terminal(context: SinkContext) -> QueuedSink:
    from snap_agent.sinks import terminal  # rich is slow to import

    return terminal.open_sink(context)


def _open_notifier(context: SinkContext) -> QueuedSink:
    from snap_agent.sinks.notifications import notifier  # asyncio is slow to import

    return notifier.open_sink(context)


def _open_report(context: SinkContext) -> QueuedSink:
    from snap_agent.sinks.report import html_report  # jinja2 is slow to import

    return html_report.open_sink(context)


def _open_webhook(context: SinkContext) -> QueuedSink:
    from snap_agent.sinks.forwarding import forwarder, webhook  # ssl and urllib are slow to import

    transport = webhook.WebhookTransport(
        str(context.options.webhook), context.options.webhook_secret
    )
    return forwarder.open_forwarder(transport, context)


def _open_syslog(context: SinkContext) -> QueuedSink:
    from snap_agent.sinks.forwarding import forwarder, syslog

    return forwarder.open_forwarder(syslog.SyslogTransport(str(context.options.syslog)), context)


# Each sink's factory, and a predicate that is truthy when the options enable it.
SINKS: dict[Callable[[SinkContext], QueuedSink], Callable[[SinkOptions], object]] = {
    stderr.open_sink: lambda options: True,
    _open_terminal: lambda options: options.is_interactive,
    stdout.open_sink: lambda options: not options.is_interactive,
    event_log.open_sink: lambda options: options.log_file,
    hook.open_sink: lambda options: options.hook,
    _open_notifier: lambda options: options.notify,
    csv_table.open_sink: lambda options: options.csv,
    _open_report: lambda options: options.report,
    _open_webhook: lambda options: options.webhook,
    _open_syslog: lambda options: options.syslog,
}


class Outputs:
    """All the sinks of one run."""

    def __init__(self, context: SinkContext) -> None:
        self._queues = [
            open_sink(context)
            for open_sink, is_enabled in SINKS.items()
            if is_enabled(context.options)
        ]
        sinks = (queue.sink for queue in self._queues)
        self._audio_sinks = [sink for sink in sinks if isinstance(sink, AudioSink)]

    def write(self, event: Event) -> None:
        for queue in self._queues:
            queue.put(event)

    def on_audio(self, origin: Origin, start_sample: int, samples: Float32Array) -> None:
        for sink in self._audio_sinks:
            sink.on_audio(origin, start_sample, samples)

    def get_failures(self) -> dict[str, str]:
        """Return the current error of each failing sink, by name."""
        return {name: text for queue in self._queues for name, text in queue.get_failures().items()}

    def close(self, use_timeout: bool) -> bool:
        """Flush and close every sink, and return whether all required ones succeeded.

        With `use_timeout`, an optional sink is abandoned after FLUSH_TIMEOUT_S.
        """
        for queue in sorted(self._queues, key=lambda queue: not queue.is_required):
            queue.close(FLUSH_TIMEOUT_S if use_timeout and not queue.is_required else None)
        return not any(queue.is_required and queue.has_failed for queue in self._queues)


def check_output_paths(report: str | None, csv: str | None) -> None:
    """Raise ConfigError if a path has the wrong suffix or its directory is not writable.

    Called before any work, so that a typo costs neither a recording nor a long run.
    """
    for name, suffixes in (report, (".html", ".htm")), (csv, (".csv",)):
        if name is None:
            continue
        if Path(name).suffix.lower() not in suffixes or Path(name).is_dir():
            raise ConfigError(f"{name}: would be overwritten. Give a name ending in {suffixes[0]}.")
        try:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=Path(name).parent).close()
        except OSError as error:
            raise ConfigError(f"{name}: cannot be written: {error.strerror}.") from error
