"""--log-file: JSON Lines in a rotating file."""

from logging.handlers import RotatingFileHandler
from pathlib import Path

from snap_agent.events import Event, Ready, to_json
from snap_agent.sinks.outbox import QueuedSink
from snap_agent.sinks.sink import SinkContext
from snap_agent.storage import append_private_file, check_overwrite


class EventLog:
    """Every file begins with a `ready` event, whose `schema` is the log's format version."""

    def __init__(self, file: Path, max_bytes: int, backup_count: int) -> None:
        self._file, self._max_bytes = file, max_bytes
        self._rotation = RotatingFileHandler(file, backupCount=backup_count, delay=True)
        self._ready_line = b""
        check_overwrite(file, b'{"event": "', "an event log")
        file.parent.mkdir(parents=True, exist_ok=True)
        append_private_file(file, b"")

    def write(self, event: Event) -> None:
        line, header = f"{to_json(event)}\n".encode(), self._ready_line
        if isinstance(event, Ready):
            self._ready_line, header = line, b""
        if append_private_file(self._file, line, header) >= self._max_bytes:
            self._rotation.doRollover()

    def close(self) -> None:
        pass


def open_sink(context: SinkContext) -> QueuedSink:
    options, name = context.options, str(context.options.log_file)
    event_log = EventLog(Path(name), round(options.log_max_mb * 1e6), options.log_backups)
    return QueuedSink(name, event_log, context.inputs.is_live)
