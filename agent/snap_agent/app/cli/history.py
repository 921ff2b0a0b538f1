"""The history and label commands: list or export stored results, and label them."""

import argparse
import json
import sqlite3
import sys
from collections.abc import Iterable
from contextlib import closing, nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from snap_agent.app.config.paths import find_history_file
from snap_agent.errors import ConfigError
from snap_agent.events import parse_origin
from snap_agent.formatting.text import (
    OUTCOME_LABELS,
    escape_control_characters,
    format_probability,
    format_stream_label,
    format_time,
    get_outcome,
)
from snap_agent.formatting.times import parse_time
from snap_agent.history.database import (
    MIN_HASH_MATCH_LENGTH,
    emulate_schema,
    list_searched_values,
    open_database,
    parse_summary,
    read_model_infos,
)

MAX_SHOWN_ROWS = 200
# An agent of an earlier release adds summaries without records; their ids are the same later.
_SUMMARY_TABLES = "summaries AS events LEFT JOIN records ON summary = events.id"
_ALERT_TABLES = (
    "alerts AS events LEFT JOIN alert_records ON alert = events.id "
    "LEFT JOIN records ON records.id = record"
)

Row = tuple[str, int | None, str | None, str | None]  # the event's JSON, record id, label and note


def show_history(arguments: argparse.Namespace) -> int:
    """Run the command and return its exit status. Raises ConfigError."""
    file = _find_existing_history(arguments)
    if arguments.alerts and (arguments.report or arguments.csv or arguments.verdict):
        raise ConfigError("--alerts cannot be combined with --verdict, --report or --csv.")
    if arguments.report_audio and not arguments.report:
        raise ConfigError("--report-audio needs a report. Add --report FILE.html.")
    conditions, values = _build_conditions(arguments)
    record_id = "records.id" if arguments.alerts else "ifnull(records.id, events.id)"
    tables = _ALERT_TABLES if arguments.alerts else _SUMMARY_TABLES
    query = f"json, {record_id}, label, note FROM {tables} WHERE {conditions} ORDER BY events.id"
    try:
        with closing(open_database(file)) as database:
            emulate_schema(database)
            database.create_function(
                "matches_text", 1, lambda line: _matches_text(line, arguments.match)
            )
            if arguments.report or arguments.csv:
                rows = database.execute(f"SELECT judge, {query}", values).fetchall()
                _write_files(rows, file, database, arguments)
            elif arguments.json or not sys.stdout.isatty():
                cursor = database.execute(f"SELECT {query}", values)
                with suppress(BrokenPipeError), open(1, "w", 1 << 20, closefd=False) as stdout:
                    stdout.writelines(map(_format_json_line, cursor))
            else:
                query = f"SELECT {query} DESC LIMIT {MAX_SHOWN_ROWS + 1}"
                _print_table(database.execute(query, values).fetchall())
    except sqlite3.Error as error:
        raise ConfigError(f"{file}: cannot be read: {error}.") from error
    return 0


def label_record(arguments: argparse.Namespace) -> int:
    """Run the label command and return its exit status. Raises ConfigError."""
    from snap_agent.history.records import open_records

    with open_records(file := _find_existing_history(arguments)) as records:
        record_id = escape_control_characters(arguments.record_id)
        if not (record := records.find_record(record_id)):
            raise ConfigError(
                f"{file}: has no record {record_id}. Give a record_id from `snap-agent history`."
            )
        if arguments.note is not None:
            records.set_note(record, arguments.note)
        records.set_label(record, None if arguments.label == "none" else arguments.label)
    return 0


def _find_existing_history(arguments: argparse.Namespace) -> Path:
    if not (file := find_history_file(arguments.history, arguments.config)).is_file():
        raise ConfigError(f"{file}: there is no history. Run the agent with --history FILE.db.")
    return file


def _build_conditions(arguments: argparse.Namespace) -> tuple[str, list[Any]]:
    """Return the WHERE clause for the filter options, and its parameters."""
    is_review = arguments.verdict == "review"
    filters: dict[str, Any] = {
        "events.time >= ?": arguments.since and parse_time(arguments.since),
        "events.time < ?": arguments.until and parse_time(arguments.until),
        "review = ?" if is_review else "verdict = ?": is_review or arguments.verdict,
        "ifnull(label, 'none') = ?": arguments.label,
        # The substring search spares most rows the JSON parsing.
        "instr(json, ?) AND matches_text(json)": (
            arguments.match and json.dumps(arguments.match)[1:-1]
        ),
    }
    active_filters = {condition: value for condition, value in filters.items() if value is not None}
    return " AND ".join(["1", *active_filters]), list(active_filters.values())


def _matches_text(line: str, text: str) -> bool:
    """Return whether `text` occurs in a name, a number or the hash of the JSON event `line`."""
    fields = json.loads(line)
    hashes = [fields.get("sha256", "")] * (len(text) >= MIN_HASH_MATCH_LENGTH)
    return any(text in value for value in [*list_searched_values(fields), *hashes])


def _format_json_line(row: Row) -> str:
    """Extend the stored JSON object without parsing it, which would triple the time."""
    line, record_id, label, note = row
    id_json = f'"{record_id}"' if record_id else "null"
    label_json, note_json = (
        (json.dumps(label) if label else "null"),
        (json.dumps(note) if note else "null"),
    )
    return f'{line[:-1]}, "record_id": {id_json}, "label": {label_json}, "note": {note_json}}}\n'


def _print_table(newest_first: list[Row]) -> None:
    if not newest_first:
        print("Nothing in the history matches.")
        return
    if len(newest_first) > MAX_SHOWN_ROWS:
        print(f"Only the last {MAX_SHOWN_ROWS} are shown. --since and --csv give others.")
    template = "{:>6}  {:<16}  {:<17} {:>8}  {:<9}  {}"
    print(template.format("Record", "Time", "Verdict", "Evidence", "Label", "Call"))
    for line, record_id, label, note in reversed(newest_first[:MAX_SHOWN_ROWS]):
        fields = json.loads(line)
        local_time = datetime.fromisoformat(fields["time"]).astimezone().strftime("%Y-%m-%d %H:%M")
        if fields["event"] == "alert":
            outcome = f"Alert at {format_time(fields['end_s'])}"
        else:
            outcome = OUTCOME_LABELS[get_outcome(parse_summary(line))]
        probability = format_probability(fields["p_synthetic"])
        call = format_stream_label(parse_origin(fields))
        call += f" ({escape_control_characters(note)})" if note else ""
        print(template.format(record_id or "", local_time, outcome, probability, label or "", call))


def _write_files(
    rows: Iterable[tuple[int, str, int, str | None, str | None]],
    file: Path,
    database: sqlite3.Connection,
    arguments: argparse.Namespace,
) -> None:
    from snap_agent.history.audio.directory import AudioDirectory
    from snap_agent.history.records import Annotation
    from snap_agent.sinks.csv_table import ANNOTATION_COLUMNS, COLUMNS, SummaryTable
    from snap_agent.sinks.outputs import check_output_paths
    from snap_agent.sinks.report.html_report import HtmlReport

    check_output_paths(arguments.report, arguments.csv)
    report = arguments.report and HtmlReport(Path(arguments.report), None, arguments.report_audio)
    columns = *COLUMNS, *ANNOTATION_COLUMNS
    table = arguments.csv and SummaryTable(Path(arguments.csv), False, columns)
    model_infos = read_model_infos(database)
    audio_directory = AudioDirectory(file, lambda: nullcontext(database))
    for model_id, line, record_id, label, note in rows:
        stored = parse_summary(line), model_infos[model_id], json.loads(line)["time"]
        annotation = Annotation(str(record_id), label, note)
        if report:
            report.write_stored_summary(*stored, annotation, audio_directory.read_audio(record_id))
        if table:
            table.write_stored_summary(*stored, annotation)
    for output in filter(None, [report, table]):
        output.close()
