"""Statements on the history's `scans` table, which backs the result cache."""

import json
import sqlite3
import time
from dataclasses import replace

import msgspec

from snap_agent.events import Origin, Recalled
from snap_agent.history.database import parse_summary
from snap_agent.history.result_cache import CachedResult, ScanRecord
from snap_agent.history.scan import ScanState
from snap_agent.history.summary_rows import IS_ANNOTATED, PARTY_KEY_FIELDS

MAX_PREVIOUS_SCANS = 16  # a recorder may reuse one file name for every call


def find_result(
    database: sqlite3.Connection, model_id: int, sha256: str, read_as: str, keeps_audio: bool
) -> CachedResult | None:
    query = "SELECT json FROM scans WHERE sha256 = ? AND judge = ? ORDER BY id DESC"
    for [line] in database.execute(query, [sha256, model_id]).fetchall():
        record = _parse_scan_record(line)
        # With --keep-audio, a flagged call that never had audio is scored again.
        query = (
            "SELECT json, party FROM summaries WHERE id = ? AND NOT (? AND EXISTS ("
            "SELECT 1 FROM records WHERE summary = summaries.id AND NOT has_had_audio "
            "AND outcome IN ('synthetic', 'review')))"
        )
        rows = [
            database.execute(query, [row_id, keeps_audio]).fetchone()
            for row_id in sorted(record.summary_ids)
        ]
        # Row ids are not reused, so a pruned or replaced summary invalidates the result.
        if record.read_as == read_as and all(rows):
            return CachedResult(record, [_parse_cached_summary(*row) for row in rows])
    return None


def find_previous_scans(
    database: sqlite3.Connection, model_id: int, file_id: str, path: bytes
) -> dict[int, ScanRecord]:
    rows = database.execute(
        "SELECT id, json FROM scans WHERE (file_id = ? OR path = ?) AND judge = ? "
        "ORDER BY +id DESC LIMIT ?",  # with "+", SQLite does not scan the table by id
        [file_id, path, model_id, MAX_PREVIOUS_SCANS],
    )
    return {row_id: _parse_scan_record(line) for row_id, line in rows}


def insert_scan(database: sqlite3.Connection, scan: ScanState, model_id: int) -> bool:
    """Store `scan`, and return whether a result that it superseded has had kept audio."""
    is_reusable = scan.is_complete and len(scan.summary_ids) == scan.stream_count
    record = ScanRecord(
        scan.sha256,
        scan.size,
        scan.read_as,
        tuple(scan.summary_ids),
        tuple(scan.errors),
        tuple(scan.alerts),
        scan.checksums.create_checkpoint(),
    )
    # A scan that began before a change of model is not a result of the current one.
    query = "SELECT 1 FROM summaries WHERE id = ? AND judge != ?"
    is_reusable &= not any(
        database.execute(query, [row_id, model_id]).fetchone() for row_id in scan.summary_ids
    )
    has_audio = is_reusable and _delete_superseded_scans(database, scan)
    database.execute(
        "INSERT INTO scans VALUES (NULL, ?, ?, ?, ?, ?, ?)",
        (
            *(time.time(), model_id, scan.sha256 if is_reusable else None),
            # The json module accepts the lone surrogates of a file name in `errors`.
            *(scan.file_id, scan.path, json.dumps(msgspec.to_builtins(record))),
        ),
    )
    return has_audio


def _delete_superseded_scans(database: sqlite3.Connection, scan: ScanState) -> bool:
    """Delete the results for prefixes of this file, and return whether one has had kept audio.

    A detection stays unless `scan` alerted, and so does a result with a label or a note.
    """
    has_audio = False
    for scan_id, record in scan.previous_scans.items():
        is_audio_prefix = scan.checksums.matches_checkpoint(record.checkpoint or {})
        if not (is_audio_prefix or record in scan.prefix_scans):
            continue
        database.execute("DELETE FROM scans WHERE id = ?", [scan_id])
        query = (
            "SELECT summaries.id, records.id, has_had_audio, party FROM summaries "
            "JOIN records ON summary = summaries.id "
            f"WHERE summaries.id = ? AND (verdict != 'synthetic' OR ?) AND NOT {IS_ANNOTATED}"
        )
        for row_id in record.summary_ids:
            if row := database.execute(query, [row_id, bool(scan.alerts)]).fetchone():
                has_audio |= bool(row[2])
                database.execute(
                    "UPDATE alert_records SET record = (SELECT records.id FROM json_each(?) "
                    "JOIN summaries ON summaries.id = value "
                    "JOIN records ON summary = summaries.id WHERE party = ?) WHERE record = ?",
                    [json.dumps(scan.summary_ids), row[3], row[1]],
                )
                database.execute("DELETE FROM summaries WHERE id = ?", [row_id])
    return has_audio


def _parse_cached_summary(line: str, party_key: str) -> Recalled:
    """Leave out what --metadata added: a copy of the recording may have another row."""
    summary = parse_summary(line)
    fields = dict(zip(PARTY_KEY_FIELDS, json.loads(party_key), strict=True))
    return replace(summary, origin=Origin(summary.origin.input, summary.origin.stream, **fields))


def _parse_scan_record(line: str) -> ScanRecord:
    return msgspec.convert(json.loads(line), ScanRecord, str_keys=True)
