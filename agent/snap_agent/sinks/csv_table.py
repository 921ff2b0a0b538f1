"""--csv: one row for each summary or error, for spreadsheets."""

import codecs
import csv
import io
import json
import logging
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryFile

from snap_agent.events import Error, Event, Ready, Recalled, Summary, format_timestamp
from snap_agent.formatting import text
from snap_agent.history.model_info import ModelInfo
from snap_agent.history.records import Annotation
from snap_agent.sinks.outbox import QueuedSink
from snap_agent.sinks.sink import SinkContext
from snap_agent.storage import append_private_file, check_overwrite, write_private_file

log = logging.getLogger(__name__)

# Users' spreadsheets depend on the order, so new columns go last.
COLUMNS = (
    *("input", "stream", "call_id", "channel", "track"),
    *("verdict", "p_synthetic", "audio_s", "speech_s", "alerts", "message", "scored_s"),
    *("review", "finding", "first_alert_s", "spans", "caller", "callee", "began", "sha256"),
    *("model", "model_sha256", "threshold", "version", "time"),
    *("speaker_count", "speaker", "speakers"),
    *("event_id", "host", "user", "application", "device", "party", "metadata"),
    "expected_recall",
)
ANNOTATION_COLUMNS = ("record_id", "label", "note")  # only in a table from the history
SPEAKER_FIELDS = ("speaker", "verdict", "p_synthetic", "speech_s")  # spans would overflow a cell
MAX_FIELD_LENGTH = 2**31 - 1  # the csv module's default is less than a day-long stream's `spans`


class SummaryTable:
    """Writes the CSV. A failed input gets a row too, or it would pass for a clean one."""

    def __init__(self, file: Path, append: bool, columns: Sequence[str] = COLUMNS) -> None:
        """Raise ConfigError if `file` exists and is not such a table.

        An existing table is extended if `append`. Otherwise `close` replaces it, provided that
        there was a summary and every row was written.
        """
        check_overwrite(file, b'"input","stream","call_id"', "a table of summaries")
        self._file, self._has_summary = file, False
        self._columns = columns
        self._model_fields: dict[str, object] = {}
        # By name: a call that is open when the model changes ends on the earlier one.
        self._fields_by_model: dict[str | None, dict[str, object]] = {}
        self._existing_digests: set[str | None] = set()
        self._pending = b""  # encoded rows, retried with the next one if a write fails
        self._replacement: io.FileIO | None = None
        has_table = file.is_file() and file.stat().st_size > 0
        if has_table and not append:
            self._replacement = TemporaryFile(buffering=0, dir=file.parent)  # noqa: SIM115
        elif has_table:
            self._migrate_table()
        # Excel needs the byte-order mark to detect UTF-8.
        self._header = codecs.BOM_UTF8 + _encode_row(self._columns)
        if not self._replacement:
            append_private_file(file, b"", self._header)

    def write(self, event: Event) -> None:
        if isinstance(event, Ready):
            self._model_fields = self._fields_by_model[event.model] = asdict(event)
        elif isinstance(event, Recalled) and event.sha256 in self._existing_digests:
            pass
        elif isinstance(event, Summary | Error):
            self._has_summary |= isinstance(event, Summary)
            model = event.model if isinstance(event, Summary) else None
            model_fields = self._fields_by_model.get(model, self._model_fields)
            row = {"time": format_timestamp(), **model_fields, **_build_row(event)}
            self._pending += _encode_row(_escape_formula(row.get(key)) for key in self._columns)
            self._flush_rows()

    def write_stored_summary(
        self, summary: Summary, model_info: ModelInfo, time: str, annotation: Annotation
    ) -> None:
        """Add a row for a summary that `model_info` produced at `time` (RFC 3339)."""
        self._model_fields = asdict(model_info.ready) | {"time": time} | asdict(annotation)
        self.write(summary)

    def close(self) -> None:
        """Raises OSError, leaving an existing table unchanged, if a row cannot be written."""
        if not self._replacement:
            self._flush_rows()
            return
        with self._replacement as rows:
            if not self._has_summary:
                log.warning("%s: is kept as it was, since no audio was read", self._file)
                return
            self._flush_rows()
            rows.seek(0)
            with write_private_file(self._file) as stream:
                stream.write(self._header)
                shutil.copyfileobj(rows, stream)

    def _flush_rows(self) -> None:
        while self._pending:
            if self._replacement:
                self._pending = self._pending[self._replacement.write(self._pending) :]
            else:
                append_private_file(self._file, self._pending, self._header)
                self._pending = b""

    def _migrate_table(self) -> None:
        """Add missing columns after the existing table's own, and terminate its last row."""
        csv.field_size_limit(MAX_FIELD_LENGTH)
        with self._file.open(newline="", encoding="utf-8-sig", errors="replace") as lines:
            table = csv.DictReader(lines)
            self._existing_digests = {row.get("sha256") for row in table}
            header = table.fieldnames or []
        missing_columns = [column for column in COLUMNS if column not in header]
        self._columns = [*header, *missing_columns]
        content = self._file.read_bytes()
        if missing_columns or not content.endswith(b"\n"):
            header_line, *rows = content.splitlines(keepends=True)
            names = "".join(f',"{column}"' for column in missing_columns).encode()
            content = b"".join([header_line.rstrip(), names, b"\r\n", *rows])
            with write_private_file(self._file) as stream:
                stream.write(content.rstrip(b"\r\n") + b"\r\n")


def _build_row(event: Summary | Error) -> dict[str, object]:
    row = asdict(event)
    if isinstance(event, Error):
        return row | {"verdict": "error"}
    speakers = [{key: speaker[key] for key in SPEAKER_FIELDS} for speaker in row["speakers"]]
    most_suspicious = text.find_most_suspicious_speaker(event)
    return {
        # A summary from an earlier release has no model or threshold of its own.
        **{key: value for key, value in row.items() if value is not None},
        **row["origin"],
        "metadata": event.origin.metadata and json.dumps(event.origin.metadata, ensure_ascii=False),
        "finding": text.format_summary(event),
        "review": str(event.review).lower(),
        "spans": "; ".join(f"{start_s:.1f} to {end_s:.1f}" for start_s, end_s in event.spans),
        "speaker_count": len(speakers) or None,
        "speaker": most_suspicious and most_suspicious.speaker,
        "speakers": json.dumps(speakers) if speakers else None,
    }


def _encode_row(values: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(values)
    return line.getvalue().encode()


def _escape_formula(value: object) -> object:
    """Prefix text that a spreadsheet would evaluate with an apostrophe."""
    if not isinstance(value, str):
        return value
    escaped = text.escape_control_characters(value)
    return f"'{escaped}" if escaped.lstrip().startswith(("=", "+", "-", "@")) else escaped


def open_sink(context: SinkContext) -> QueuedSink:
    name, inputs = str(context.options.csv), context.inputs
    table = SummaryTable(Path(name), append=inputs.is_unbounded)
    return QueuedSink(name, table, inputs.is_live, is_required=True)
