"""--history: writes summaries, alerts and scans to SQLite."""

import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, replace
from pathlib import Path
from threading import Lock
from uuid import UUID, uuid4, uuid5

import msgspec

from snap_agent.audio.discovery import exclude_files
from snap_agent.errors import ConfigError
from snap_agent.events import (
    Alert,
    Clear,
    Event,
    Gap,
    GapReason,
    Origin,
    Recalled,
    Start,
    StreamEvent,
    Summary,
    to_json,
)
from snap_agent.history import scan_rows
from snap_agent.history.audio.directory import AudioDirectory
from snap_agent.history.audio.recorder import AudioRecorder
from snap_agent.history.database import open_database, read_setting, upgrade_schema, write_setting
from snap_agent.history.journal import Journal, create_message
from snap_agent.history.model_info import ModelInfo
from snap_agent.history.result_cache import CachedResult, ReportedAlert, ScanRecord
from snap_agent.history.scan import ScanFinished, ScanState, StreamScanned
from snap_agent.history.summary_rows import get_party_key, insert_summary, prune_rows, update_origin
from snap_agent.pipeline.items import HistoryRecord

PRUNE_INTERVAL_S = 3600


class HistoryStore:
    """Written before any other output, so that an event that a reader saw survives a crash."""

    def __init__(
        self,
        file: Path | None,
        model: ModelInfo,
        settings_key: str,
        limits: Mapping[str, float | None] | None = None,
    ) -> None:
        """Open `file`, or a history in memory. Raises ConfigError if it cannot be written.

        Results are reused only under the same `settings_key`. `limits` replaces the file's
        `retention_days`, `audio_days` and `audio_max_mb`; a value of None keeps the stored one.
        """
        self.recorder: AudioRecorder | None = None
        self._database, self._lock = open_database(file), Lock()
        self._scans: dict[Origin, ScanState] = {}
        self._start_hashes: dict[Origin, str | None] = {}
        # An alert is listed at once as a summary, which the stream's final summary replaces.
        self._open_record_ids: dict[Origin, int] = {}
        self._journals: list[Journal] = []
        self._has_superseded_audio = False
        self._model_ids: dict[str | None, int] = {}  # by the `model` of events
        self._exclusion, self._prune_time = ExitStack(), 0.0
        try:
            upgrade_schema(self._database)
            self.select_model(model, settings_key)
            with self.open_transaction() as database:
                for name, value in (limits or {}).items():
                    if value is not None:
                        write_setting(database, name, value)
                insert = "INSERT OR IGNORE INTO settings VALUES ('id_namespace', ?)"
                database.execute(insert, [str(uuid4())])
                self._id_namespace = UUID(read_setting(database, "id_namespace"))
            self._audio_directory = file and AudioDirectory(file, self.open_transaction)
            self.prune_if_due()
        except sqlite3.Error as error:
            raise ConfigError(f"{file}: cannot be written: {error}.") from error
        if file:
            names = (
                f"{file.resolve()}{suffix}" for suffix in ("", "-wal", "-shm", ".audio", ".models")
            )
            self._exclusion.enter_context(exclude_files(names))

    def select_model(self, model: ModelInfo, settings_key: str) -> None:
        """Look up results under `settings_key` from now on. Raises sqlite3.Error."""
        model_json = (msgspec.json.encode(part).decode() for part in (model.ready, model.contract))
        with self.open_transaction() as database:
            insert = "INSERT OR IGNORE INTO judges VALUES (NULL, ?, ?, ?)"
            database.execute(insert, [settings_key, *model_json])
            query = "SELECT id FROM judges WHERE settings = ?"
            self._model_id: int = database.execute(query, [settings_key]).fetchone()[0]
        self._model_ids[model.ready.model] = self._model_id

    def keep_audio(self, keep_all: bool = False) -> AudioRecorder:
        """Return the recorder, which needs the streams' audio. Raises ConfigError.

        It keeps the calls that alert or need review, or with `keep_all` every call.
        """
        directory = self._audio_directory
        assert directory, "a history in memory keeps no audio"
        try:
            directory.start_writing()
        except OSError as error:
            raise ConfigError(f"{directory.path}: cannot be written: {error.strerror}.") from error
        self._exclusion.enter_context(exclude_files([str(directory.path)]))
        self.recorder = AudioRecorder(directory, keep_all)
        return self.recorder

    def get_record_id(self, origin: Origin) -> int | None:
        """Return the record of an open stream; it has one from its first alert."""
        return self._open_record_ids.get(origin)

    def is_repeated_alert(self, event: Event | HistoryRecord) -> bool:
        """Return whether `event` is an alert or clear that an earlier scan of its file reported.

        It is if it overlaps one for the same party and speaker, and the audio up to that one is
        unchanged. Call once for each event, in order, and do not write a repeated one.
        """
        if not isinstance(event, Alert | Clear) or not (scan := self._scans.get(event.origin)):
            return False
        key = f"{type(event).__name__} {event.speaker} {get_party_key(event.origin)}"
        checkpoint = scan.checksums.create_checkpoint(event.end_s)
        scan.alerts.append(ReportedAlert(key, event.start_s, event.end_s, checkpoint))
        repeated_alerts = [
            alert
            for record in (*scan.prefix_scans, *scan.previous_scans.values())
            for alert in record.alerts
            if alert.key == key
            and max(alert.start_s, event.start_s) < min(alert.end_s, event.end_s)
            and alert not in scan.repeated_alerts
            and (record in scan.prefix_scans or scan.checksums.matches_checkpoint(alert.checkpoint))
        ]
        scan.repeated_alerts += repeated_alerts
        return bool(repeated_alerts)

    def stabilize_event_id(self, event: Event | HistoryRecord) -> Event | HistoryRecord:
        """Return `event`, with an id derived from its file's content if it is an alert on a file.

        A file whose scan was killed is scanned again, and its alerts must keep their ids. Each
        history has a random namespace, so ids are still globally unique.
        """
        if not isinstance(event, Alert) or not (sha256 := self._start_hashes.get(event.origin)):
            return event
        stream = (
            self._model_id,
            event.host,
            sha256,
            event.origin.input,
            get_party_key(event.origin),
        )
        name = ascii((*stream, event.speaker, event.start_s, event.end_s))
        return replace(event, event_id=str(uuid5(self._id_namespace, name)))

    def open_journal(self, destination: str) -> Journal:
        """Return the journal of `destination`, to which `write` adds from now on.

        Raises ConfigError if the history cannot be written.
        """
        try:
            journal = Journal(self.open_transaction, destination)
        except sqlite3.Error as error:
            raise ConfigError(f"the history cannot be written: {error}.") from error
        self._journals.append(journal)
        return journal

    def write(self, event: Event | HistoryRecord, described: Origin | None = None) -> int | None:
        """Store `event` if the history or a journal keeps its type. Raises sqlite3.Error.

        `described` is its origin after --metadata. It is stored, but is no part of any key.
        Returns the record's id for an alert or a summary that was stored.
        """
        record_id = None
        try:
            record_id = self._write_event(event, described)
        finally:
            if self.recorder and isinstance(event, StreamEvent) and not isinstance(event, Recalled):
                self.recorder.on_event(event, record_id)
        return record_id

    def prune_if_due(self) -> None:
        """Apply the retention, at most every PRUNE_INTERVAL_S. Raises sqlite3.Error."""
        if self.recorder:
            self.recorder.release_ended_calls()
        if time.time() >= self._prune_time:
            self._prune_time = time.time() + PRUNE_INTERVAL_S
            with self.open_transaction() as database:
                prune_rows(database)
            if self._audio_directory:
                self._audio_directory.prune_files()

    def _write_event(self, event: Event | HistoryRecord, described: Origin | None) -> int | None:
        match event:
            case Start():
                self._start_hashes[event.origin] = event.sha256
            case StreamScanned():
                self._scans[event.origin] = event.scan
            case Gap(reason=GapReason.MODEL_FAILED) if event.origin in self._scans:
                self._scans[event.origin].is_complete = False
            case Alert():
                return self._add_alert(event, described or event.origin)
            case Recalled():
                if described and astuple(described) != astuple(event.origin):
                    with self.open_transaction() as database:
                        update_origin(database, event, described, self._model_id)
            case Summary():
                return self._add_final_summary(event, described or event.origin)
            case ScanFinished():
                with self.open_transaction() as database:
                    has_audio = scan_rows.insert_scan(database, event.scan, self._model_id)
                self._has_superseded_audio |= has_audio
            case _ if (
                self._journals and not isinstance(event, HistoryRecord) and create_message(event)
            ):
                with self.open_transaction() as database:
                    self._add_to_journals(database, event)
        return None

    def close(self) -> None:
        if self.recorder:
            self.recorder.close()
        if self._audio_directory:
            if self._has_superseded_audio:
                self._prune_time = 0
                with suppress(sqlite3.Error):
                    self.prune_if_due()
            self._audio_directory.close()
        with self._lock, self._exclusion:
            self._database.close()

    def find_result(self, sha256: str, read_as: str) -> CachedResult | None:
        with self.open_transaction() as database:
            return scan_rows.find_result(
                database, self._model_id, sha256, read_as, bool(self.recorder)
            )

    def find_previous_scans(self, file_id: str, path: bytes) -> dict[int, ScanRecord]:
        with self.open_transaction() as database:
            return scan_rows.find_previous_scans(database, self._model_id, file_id, path)

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._database:
            yield self._database

    def _add_to_journals(self, database: sqlite3.Connection, event: Event) -> None:
        """Share the event's transaction: once it is stored, no later scan reports it again."""
        if self._journals and (message := create_message(event)):
            for journal in self._journals:
                journal.add_message(database, message)

    def _add_alert(self, alert: Alert, described: Origin) -> int:
        stored_alert = replace(alert, origin=described)
        record_id = self._open_record_ids.get(alert.origin)
        with self.open_transaction() as database:
            self._add_to_journals(database, stored_alert)
            row = time.time(), self._get_model_id(alert), to_json(stored_alert)
            alert_id = database.execute("INSERT INTO alerts VALUES (NULL, ?, ?, ?)", row).lastrowid
            if not database.execute("SELECT 1 FROM records WHERE id = ?", [record_id]).fetchone():
                summary = Summary(
                    *(alert.origin, "synthetic", alert.p_synthetic, alert.end_s, 0.0, 1),
                    spans=((alert.start_s, alert.end_s),),
                    first_alert_s=alert.end_s,
                    sha256=self._start_hashes.get(alert.origin),
                )
                model_id = self._get_model_id(alert)
                _, record_id = insert_summary(database, summary, described, model_id, None)
            link = alert_id, record_id, alert.event_id
            database.execute("REPLACE INTO alert_records VALUES (?, ?, ?)", link)
        assert record_id
        self._open_record_ids[alert.origin] = record_id
        return record_id

    def _add_final_summary(self, summary: Summary, described: Origin) -> int | None:
        origin = summary.origin
        self._start_hashes.pop(origin, None)
        scan, record_id = self._scans.pop(origin, None), self._open_record_ids.pop(origin, None)
        with self.open_transaction() as database:
            self._add_to_journals(database, replace(summary, origin=described))
            # The silence on a device between two calls is not stored.
            if summary.speech_s or summary.sha256 or origin.call_id or summary.alerts or scan:
                model_id = self._get_model_id(summary)
                row_id, record_id = insert_summary(
                    database, summary, described, model_id, record_id
                )
        if scan:
            scan.summary_ids.append(row_id)
        return record_id

    def _get_model_id(self, event: Alert | Summary) -> int:
        return self._model_ids.get(event.model, self._model_id)
