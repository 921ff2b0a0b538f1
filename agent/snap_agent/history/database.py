"""The history's schema and its migrations. It has few imports, so that listing starts quickly."""

import json
import sqlite3
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec

from snap_agent.errors import ConfigError
from snap_agent.events import Ready, Recalled
from snap_agent.history.model_info import ModelInfo
from snap_agent.model.contract import Contract

HISTORY_FORMAT = 3
APPLICATION_ID = 0x534E4150  # "SNAP"
BUSY_TIMEOUT_S = 10.0
DEFAULT_RETENTION_DAYS, DAY_S = 365, 86_400
SEARCHED_FIELDS = (
    *("input", "call_id", "caller", "callee", "track"),
    *("generator", "application", "party"),
)
MIN_HASH_MATCH_LENGTH = 6  # shorter runs of digits occur in many hashes by chance

OpenTransaction = Callable[[], AbstractContextManager[sqlite3.Connection]]

# A row of `judges` is a model with the settings that affect its verdicts. In `summaries` and
# `alerts`, `json` is the event as it was written.
_CREATE_FORMAT_1 = """
CREATE TABLE judges (id INTEGER PRIMARY KEY, settings TEXT UNIQUE, ready TEXT, contract TEXT);
CREATE TABLE summaries (
    id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, judge INTEGER, sha256 TEXT, party TEXT,
    verdict TEXT, review INTEGER, json TEXT, UNIQUE (judge, sha256, party));
CREATE TABLE alerts (id INTEGER PRIMARY KEY, time REAL, judge INTEGER, json TEXT);
CREATE TABLE recordings (
    time REAL, judge INTEGER, sha256 TEXT, file_id TEXT, json TEXT, UNIQUE (judge, sha256));
CREATE INDEX summaries_by_time ON summaries (time);
CREATE INDEX alerts_by_time ON alerts (time);
CREATE INDEX recordings_by_file ON recordings (file_id)
"""

# In `scans`, `json` is a ScanRecord, and `sha256` is NULL unless the scan covered the whole file.
# Format 1 could store a clean verdict for audio that was never scored, so its results stay
# reusable only if every party is synthetic. `recordings` is no longer written; its rows expire.
_UPGRADE_TO_FORMAT_2 = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value);
CREATE TABLE scans (
    id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, judge INTEGER, sha256 TEXT, file_id TEXT,
    path BLOB, json TEXT);
CREATE INDEX scans_by_sha256 ON scans (sha256);
CREATE INDEX scans_by_file_id ON scans (file_id);
CREATE INDEX scans_by_path ON scans (path);
INSERT INTO scans (time, judge, sha256, json)
SELECT recordings.time, judge, sha256, json_object(
    'sha256', sha256, 'size', 0, 'summary_ids', json_group_array(summaries.id),
    'read_as', json_extract(recordings.json, '$.read_as'))
FROM recordings JOIN summaries USING (judge, sha256)
WHERE json_array_length(recordings.json, '$.errors') = 0
GROUP BY judge, sha256 HAVING min(verdict = 'synthetic')
"""

# A row of `records` holds what outlives the replacement of a summary, and the columns to search,
# apart from the long JSON. Its id is that of its first summary. In `audio`, `json` is a
# StreamTrace. An earlier alert belongs to the next synthetic summary of its stream.
_UPGRADE_TO_FORMAT_3 = """
CREATE TABLE records (
    id INTEGER PRIMARY KEY, summary INTEGER UNIQUE REFERENCES summaries ON DELETE CASCADE,
    time REAL, outcome TEXT, sha256 TEXT, search TEXT, label TEXT, note TEXT,
    has_had_audio INTEGER DEFAULT 0);
CREATE INDEX records_by_label ON records (label, outcome);
CREATE TABLE alert_records (
    alert INTEGER PRIMARY KEY REFERENCES alerts ON DELETE CASCADE, record INTEGER, event_id TEXT);
CREATE INDEX alert_records_by_record ON alert_records (record);
CREATE INDEX alert_records_by_event_id ON alert_records (event_id);
CREATE TABLE audio (
    record INTEGER PRIMARY KEY REFERENCES records ON DELETE CASCADE, name TEXT UNIQUE, time REAL,
    size INTEGER, json TEXT);
CREATE INDEX audio_by_size ON audio (size);
CREATE TEMP TABLE detections AS
SELECT id, time, judge, json_extract(json, '$.input', '$.stream') AS stream FROM summaries
WHERE verdict = 'synthetic';
CREATE INDEX temp.detections_by_stream ON detections (stream, time);
INSERT INTO alert_records
SELECT id, (
    SELECT id FROM detections WHERE stream = json_extract(alerts.json, '$.input', '$.stream')
    AND judge = alerts.judge AND time >= alerts.time ORDER BY time LIMIT 1
), json_extract(json, '$.event_id') FROM alerts;
DROP TABLE detections
"""
_MIGRATIONS = (_CREATE_FORMAT_1, _UPGRADE_TO_FORMAT_2, _UPGRADE_TO_FORMAT_3)
# Temporary, so that an older format can be listed without changing its file.
_CREATE_FORMAT_3_VIEWS = """
CREATE TEMP VIEW records AS SELECT id, id AS summary, NULL AS label, NULL AS note FROM summaries;
CREATE TEMP TABLE alert_records (alert INTEGER PRIMARY KEY, record INTEGER);
CREATE TEMP TABLE audio (record INTEGER PRIMARY KEY, name TEXT, json TEXT)
"""


def open_database(file: Path | None) -> sqlite3.Connection:
    """Open the history in `file`, or one in memory, and create it if it is empty.

    An older format is not changed: its summaries and alerts can be read as they are.
    Raises ConfigError if `file` is not a history, or has a newer format.
    """
    if file:
        # Only SQLite opens it: closing another descriptor would cancel this process's locks.
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists():
            file.touch(0o600)  # SQLite gives its journal files the same mode
    other_file_message = f"{file}: exists, and is not a history. Give another name."
    try:
        database = sqlite3.connect(file or ":memory:", BUSY_TIMEOUT_S, check_same_thread=False)
        application_id, version, table_count = database.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        is_one_byte = file and file.stat().st_size == 1  # SQLite would take it for empty
        if is_one_byte or (table_count and application_id != APPLICATION_ID):
            raise ConfigError(other_file_message)
        if version > HISTORY_FORMAT:
            raise ConfigError(
                f"{file}: has format version {version}, but this release reads up to "
                f"{HISTORY_FORMAT}. Upgrade snap-agent."
            )
        if not table_count:
            if file:
                file.chmod(0o600)
            database.executescript("PRAGMA journal_mode = WAL")
            upgrade_schema(database)
        database.executescript(
            "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON; PRAGMA foreign_keys = ON"
        )
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
            raise ConfigError(other_file_message) from error
        raise ConfigError(f"{file}: cannot be used as a history: {error}.") from error
    return database


def upgrade_schema(database: sqlite3.Connection) -> None:
    """Migrate `database` to HISTORY_FORMAT in one transaction. Raises sqlite3.Error."""
    if _read_version(database) >= HISTORY_FORMAT:  # without waiting for the write lock
        return
    with database:
        database.execute("BEGIN IMMEDIATE")
        if (version := _read_version(database)) >= HISTORY_FORMAT:
            return
        for statement in ";".join(_MIGRATIONS[version:]).split(";"):
            database.execute(statement)
        # Format 1 did not record its retention, so a migrated file has none until a run sets it.
        if version == 0:
            write_setting(database, "retention_days", DEFAULT_RETENTION_DAYS)
        index_summaries(database)
        database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        database.execute(f"PRAGMA user_version = {HISTORY_FORMAT}")


def emulate_schema(database: sqlite3.Connection) -> None:
    """Let this connection read an older format as the current one. Raises sqlite3.Error."""
    if _read_version(database) < HISTORY_FORMAT:
        database.executescript(_CREATE_FORMAT_3_VIEWS)


def index_summaries(database: sqlite3.Connection) -> bool:
    """Add a record for each summary after the last one that has a record.

    That includes those of an agent of an earlier release that was running during the migration.
    Returns whether there were any.
    """
    rows = database.execute(
        "SELECT id, time, json FROM summaries "
        "WHERE id > (SELECT ifnull(max(summary), 0) FROM records)"
    )
    if records := [(row[0], row[0], row[1], *extract_record_columns(row[2])) for row in rows]:
        database.executemany(
            "INSERT OR IGNORE INTO records (id, summary, time, outcome, sha256, search) "
            "VALUES (?, ?, ?, ?, ?, ?)",
            records,
        )
    return bool(records)


def extract_record_columns(line: str) -> tuple[str, str | None, str]:
    """Return `outcome`, `sha256` and `search` for the summary in the JSON `line`."""
    fields = json.loads(line)
    search = "\n".join(list_searched_values(fields)).casefold().encode(errors="backslashreplace")
    outcome = "review" if fields.get("review") else fields["verdict"]
    return outcome, fields.get("sha256"), search.decode()


def list_searched_values(fields: dict[str, Any]) -> list[str]:
    """Return the names, numbers and metadata values in an event's JSON object."""
    values = [fields[name] for name in SEARCHED_FIELDS if name in fields]
    return [*values, *fields.get("metadata", {}).values()]


def get_audio_directory(history_file: Path) -> Path:
    return Path(f"{history_file.resolve()}.audio")


def read_setting(database: sqlite3.Connection, name: str) -> Any:
    """Return the value of `name` in the `settings` table, or None."""
    if _read_version(database) < 2:
        return None
    row = database.execute("SELECT value FROM settings WHERE name = ?", [name]).fetchone()
    return row and row[0]


def write_setting(database: sqlite3.Connection, name: str, value: str | float | None) -> None:
    database.execute("REPLACE INTO settings VALUES (?, ?)", [name, value])


def _read_version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def parse_summary(line: str) -> Recalled:
    """Return the summary in the JSON `line`. Fields that its release lacked get their defaults."""
    fields = json.loads(line)
    return msgspec.convert(fields | {"origin": fields}, Recalled)


def read_model_infos(database: sqlite3.Connection) -> dict[int, ModelInfo]:
    """Return the models by the id in the `judge` columns."""
    return {
        model_id: ModelInfo(
            msgspec.json.decode(ready, type=Ready), msgspec.json.decode(contract, type=Contract)
        )
        for model_id, ready, contract in database.execute("SELECT id, ready, contract FROM judges")
    }
