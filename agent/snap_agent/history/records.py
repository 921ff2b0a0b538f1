"""Lists, searches, labels and deletes the records of a history. A record is one party of a call."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from snap_agent.errors import ConfigError
from snap_agent.events import Recalled, Summary
from snap_agent.formatting.text import format_party_label
from snap_agent.history.database import (
    MIN_HASH_MATCH_LENGTH,
    index_summaries,
    open_database,
    parse_summary,
    upgrade_schema,
)

Label = Literal["genuine", "synthetic"]

LABELS: tuple[Label, ...] = get_args(Label)
MAX_NOTE_LENGTH = 10_000
MAX_SEARCH_TERMS = 16
# The parties of one call are stored within this time and this many rows of each other.
MAX_PARTY_DELAY_S, MAX_PARTY_DISTANCE = 120, 256
IS_UNREVIEWED = "label IS NULL AND outcome IN ('synthetic', 'review')"
_SELECT_RECORDS = """
SELECT json, records.id, summary, records.time, judge, label, note, has_had_audio,
    EXISTS (SELECT 1 FROM audio WHERE record = records.id)
FROM records CROSS JOIN summaries ON summaries.id = summary
"""


@dataclass(frozen=True)
class Annotation:
    """The fields that outputs add to a stored summary."""

    record_id: str
    label: str | None
    note: str | None


@dataclass(frozen=True)
class Record:
    summary: Recalled
    id: int  # the public `record_id`; it survives the replacement of the summary
    summary_id: int  # orders the records by when they were last written
    time: float
    model_id: int
    label: Label | None
    note: str | None
    has_had_audio: bool
    has_audio: bool

    @property
    def annotation(self) -> Annotation:
        return Annotation(str(self.id), self.label, self.note)


@dataclass(frozen=True)
class RecordFilter:
    """An empty field selects every record."""

    text: str = ""  # words that must all occur in a name, a number, the metadata, note or hash
    outcome: str = ""
    label: str = ""  # a Label, "none", or "unreviewed": flagged and unlabelled
    since: float | None = None
    before_summary_id: int | None = None


class Records:
    """One connection to a history. Every method raises sqlite3.Error."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        database.create_function("casefold", 1, str.casefold, deterministic=True)

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        with self.database:
            yield self.database

    def list_records(self, record_filter: RecordFilter, max_count: int) -> list[Record]:
        """Return the newest records that match."""
        conditions, values = _build_conditions(record_filter)
        ids = f"SELECT id FROM records WHERE {conditions} ORDER BY summary DESC LIMIT ?"
        return self._select_records(f"records.id IN ({ids})", *values, max_count)

    def list_labelled(self) -> list[Record]:
        """Return the labelled records that have audio."""
        return self._select_records(
            "label IS NOT NULL AND records.id IN (SELECT record FROM audio)"
        )

    def count_labels(self) -> dict[str, tuple[int, int]]:
        """Return for each label the number of its records, and of those with audio."""
        rows = self.database.execute(
            "SELECT label, count(*), sum(id IN (SELECT record FROM audio)) FROM records "
            "WHERE label IS NOT NULL GROUP BY label"
        )
        return dict.fromkeys(LABELS, (0, 0)) | {row[0]: row[1:] for row in rows}

    def count_unreviewed(self) -> int:
        query = f"SELECT count(*) FROM records WHERE {IS_UNREVIEWED}"
        return int(self.database.execute(query).fetchone()[0])

    def find_record(self, record_id: str | int) -> Record | None:
        return next(iter(self._select_records("records.id = ?", str(record_id))), None)

    def find_alert_record(self, event_id: str) -> Record | None:
        condition = "records.id IN (SELECT record FROM alert_records WHERE event_id = ?)"
        return next(iter(self._select_records(condition, event_id)), None)

    def list_parties(self, record: Record) -> list[Record]:
        """Return `record`, then the records of the other channels and tracks of its call."""
        parties = {format_party_label(record.summary.origin): record}
        if "" in parties:
            return [record]
        neighbours = self._select_records(
            "summary BETWEEN ? AND ? AND abs(records.time - ?) < ?",
            *(record.summary_id - MAX_PARTY_DISTANCE, record.summary_id + MAX_PARTY_DISTANCE),
            *(record.time, MAX_PARTY_DELAY_S),
        )
        for other in sorted(
            neighbours, key=lambda other: abs(other.summary_id - record.summary_id)
        ):
            is_same_call = get_call_identity(other.summary) == get_call_identity(record.summary)
            if is_same_call and other.model_id == record.model_id:
                parties.setdefault(format_party_label(other.summary.origin), other)
        return list(parties.values())

    def set_label(self, record: Record, label: Label | None) -> None:
        with self.database:
            self.database.execute("UPDATE records SET label = ? WHERE id = ?", [label, record.id])

    def set_note(self, record: Record, note: str) -> None:
        """An empty `note` removes it. Raises ConfigError if it exceeds MAX_NOTE_LENGTH."""
        if len(note) > MAX_NOTE_LENGTH:
            raise ConfigError(
                f"the note has {len(note):,} characters; the limit is {MAX_NOTE_LENGTH:,}."
            )
        stored_note = note.encode(errors="backslashreplace").decode() or None
        with self.database:
            statement = "UPDATE records SET note = ? WHERE id = ?"
            self.database.execute(statement, [stored_note, record.id])

    def delete_records(self, records: list[Record]) -> list[str]:
        """Delete `records` with their alerts and scans, and return their audio files' names."""
        ids = json.dumps([record.id for record in records])
        selected = "IN (SELECT value FROM json_each(?))"
        with self.database as database:
            query = f"SELECT name FROM audio WHERE record {selected}"
            names = [name for [name] in database.execute(query, [ids])]
            for table, column, rows in (
                ("alerts", "id", "alert FROM alert_records WHERE record"),
                ("scans", "sha256", "sha256 FROM records WHERE id"),
                ("summaries", "id", "summary FROM records WHERE id"),
            ):
                statement = f"DELETE FROM {table} WHERE {column} IN (SELECT {rows} {selected})"
                database.execute(statement, [ids])
        with suppress(sqlite3.Error):  # until a checkpoint, the log holds the deleted text
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return names

    def _select_records(self, condition: str, *values: object) -> list[Record]:
        query = f"{_SELECT_RECORDS} WHERE {condition} ORDER BY summary DESC"
        rows = self.database.execute(query, values)
        return [Record(parse_summary(line), *columns) for line, *columns in rows]


@contextmanager
def open_records(file: Path) -> Iterator[Records]:
    """Yield the records of the history in `file`, which is created or migrated if necessary.

    Raises ConfigError if it is not a history, or if a statement in the block fails.
    """
    try:
        with closing(open_database(file)) as database:
            upgrade_schema(database)
            with database:
                if index_summaries(database):  # an earlier release's deletions do not cascade
                    database.execute(
                        "DELETE FROM records WHERE summary NOT IN (SELECT id FROM summaries)"
                    )
            yield Records(database)
    except sqlite3.Error as error:
        raise ConfigError(f"{file}: cannot be used as a history: {error}.") from error


def get_call_identity(summary: Summary) -> tuple[str | None, ...]:
    """Return a tuple that is equal for all the parties of one call."""
    origin = summary.origin
    base_stream = None if summary.sha256 or origin.call_id else origin.base_stream
    return origin.input, summary.sha256, origin.call_id, origin.began, base_stream


def _build_conditions(record_filter: RecordFilter) -> tuple[str, list[Any]]:
    """Return the WHERE clause on `records`, and its parameters."""
    filters: list[tuple[str, list[Any]]] = [("1", [])]
    if record_filter.label in ("none", "unreviewed"):
        filters.append(("label IS NULL" if record_filter.label == "none" else IS_UNREVIEWED, []))
    elif record_filter.label:
        filters.append(("label = ?", [record_filter.label]))
    for condition, value in (
        ("outcome = ?", record_filter.outcome),
        ("time >= ?", record_filter.since),
        ("summary < ?", record_filter.before_summary_id),
    ):
        if value:
            filters.append((condition, [value]))
    for term in record_filter.text.casefold().split()[:MAX_SEARCH_TERMS]:
        columns = ["search", "iif(note IS NULL, '', casefold(note))"]
        columns += ["sha256"] * (len(term) >= MIN_HASH_MATCH_LENGTH)
        condition = " OR ".join(f"instr({column}, ?)" for column in columns)
        filters.append((f"({condition})", [term] * len(columns)))
    conditions = " AND ".join(condition for condition, _ in filters)
    return conditions, [value for _, values in filters for value in values]
