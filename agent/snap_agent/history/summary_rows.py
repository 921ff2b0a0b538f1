"""Statements that insert, update and prune the history's summaries."""

import json
import sqlite3
import time
from dataclasses import replace

from snap_agent.events import Origin, Recalled, Summary, to_fields, to_json
from snap_agent.history.database import DAY_S, extract_record_columns, index_summaries, read_setting

# Stored in the `party` column in this order. Changing it needs a migration.
PARTY_KEY_FIELDS = ("call_id", "channel", "track", "caller", "callee", "began")
IS_ANNOTATED = (
    "EXISTS (SELECT 1 FROM records WHERE summary = summaries.id AND coalesce(label, note) NOT NULL)"
)


def insert_summary(
    database: sqlite3.Connection,
    summary: Summary,
    described: Origin,
    model_id: int,
    record_id: int | None,
) -> tuple[int, int]:
    """Return the ids of the new row and of its record, which is `record_id` if that exists.

    The row replaces one with the same model, hash and party, and else takes over that one's record.
    """
    key = model_id, summary.sha256, get_party_key(summary.origin)
    has_key = "judge = ? AND summaries.sha256 = ? AND party = ?"
    # An interrupted rescan must not erase a detection, nor another record's label.
    database.execute(
        f"UPDATE summaries SET sha256 = NULL WHERE {has_key} "
        f"AND (verdict = 'synthetic' AND ? OR ? AND {IS_ANNOTATED})",
        [*key, summary.verdict != "synthetic", record_id is not None],
    )
    index_summaries(database)
    previous = database.execute(
        "SELECT id, summary FROM records WHERE id = ifnull(?, (SELECT records.id FROM summaries "
        f"JOIN records ON summary = summaries.id WHERE {has_key}))",
        [record_id, *key],
    ).fetchone()
    if previous:  # detached, so that the deletion does not cascade
        database.execute("UPDATE records SET summary = NULL WHERE id = ?", previous[:1])
        database.execute("DELETE FROM summaries WHERE id = ?", previous[1:])
    stored_time, line = time.time(), to_json(replace(summary, origin=described))
    row = stored_time, *key, summary.verdict, summary.review, line
    cursor = database.execute("REPLACE INTO summaries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row)
    row_id = cursor.lastrowid or 0
    if not previous:
        index_summaries(database)
        return row_id, row_id
    database.execute(
        "UPDATE records SET (summary, time, outcome, sha256, search) = (?, ?, ?, ?, ?) "
        "WHERE id = ?",
        [row_id, stored_time, *extract_record_columns(line), previous[0]],
    )
    return row_id, previous[0]


def update_origin(
    database: sqlite3.Connection, summary: Recalled, described: Origin, model_id: int
) -> None:
    """Give the stored summary the values of `described`, unless it is a copy's."""
    query = "SELECT id, json FROM summaries WHERE judge = ? AND sha256 = ? AND party = ?"
    key = model_id, summary.sha256, get_party_key(summary.origin)
    for row_id, line in database.execute(query, key).fetchall():
        stored = json.loads(line)
        if stored["input"] == described.input:
            fields = to_fields(replace(summary, origin=described))
            fields |= {name: stored[name] for name in ("event", "time", "stream")}
            statement = "UPDATE summaries SET json = ? WHERE id = ?"
            database.execute(statement, [line := json.dumps(fields), row_id])
            statement = "UPDATE records SET search = ? WHERE summary = ?"
            database.execute(statement, [extract_record_columns(line)[2], row_id])


def prune_rows(database: sqlite3.Connection) -> None:
    """Delete the rows that are older than the retention, except for labelled calls."""
    if not (retention_days := read_setting(database, "retention_days")):
        return
    labelled = "SELECT id, summary FROM records WHERE label IS NOT NULL"
    conditions = {
        "summaries": f"id NOT IN (SELECT summary FROM ({labelled}))",
        "alerts": f"id NOT IN (SELECT alert FROM alert_records JOIN ({labelled}) ON id = record)",
        "scans": "1",
        "recordings": "1",
    }
    if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'journal'").fetchone():
        conditions["journal"] = "1"
    cutoff_time = time.time() - retention_days * DAY_S
    for table, condition in conditions.items():
        database.execute(f"DELETE FROM {table} WHERE time < ? AND {condition}", [cutoff_time])


def get_party_key(origin: Origin) -> str:
    """Return what identifies the party within a recording, whatever the file is named."""
    return json.dumps([getattr(origin, name) for name in PARTY_KEY_FIELDS])
