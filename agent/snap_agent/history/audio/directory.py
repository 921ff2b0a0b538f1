"""The directory of audio files beside a history, and the `audio` table that lists them."""

import errno
import json
import re
import sqlite3
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

import msgspec

from snap_agent.history.audio.recording import Recording, StoredAudio, StreamTrace
from snap_agent.history.database import DAY_S, OpenTransaction, get_audio_directory, read_setting

if TYPE_CHECKING:
    from filelock import BaseFileLock

DEFAULT_AUDIO_DAYS, DEFAULT_AUDIO_MAX_MB = 30, 10_000
FILE_NAME = re.compile(r"([0-9a-f]{16})(-\d+\.wav|\.lock)")  # group 1 identifies the writer
_SELECT_AUDIO = "FROM audio JOIN records ON records.id = audio.record"


class AudioDirectory:
    """Several processes may share a directory. Each holds a lock while it has files in progress.

    A file that no row lists is deleted once its writer's lock is free, as after a kill.
    """

    def __init__(self, history_file: Path, open_transaction: OpenTransaction) -> None:
        self.path, self._open_transaction = get_audio_directory(history_file), open_transaction
        self._writer_id, self._file_numbers = uuid4().hex[:16], count(1)
        self._lock: BaseFileLock | None = None
        self._open_names: set[str] = set()
        with open_transaction() as database:
            self._max_bytes = read_audio_limits(database)[1]

    def start_writing(self) -> None:
        """Create the directory and take this writer's lock. Raises OSError."""
        self.path.mkdir(0o700, exist_ok=True)
        self.path.chmod(0o700)
        self._lock = self._create_lock(self._writer_id)
        self._lock.acquire()

    def create_recording(self) -> Recording:
        name = f"{self._writer_id}-{next(self._file_numbers)}.wav"
        self._open_names.add(name)
        return Recording(self.path / name, self._max_bytes)

    def save_recording(self, record_id: int, recording: Recording) -> None:
        """List `recording` as the audio of `record_id`, and evict older audio to fit it.

        Raises sqlite3.Error, FileNotFoundError if its file was deleted, or another OSError if the
        audio of labelled calls leaves no space for it.
        """
        name, trace = _get_name(recording), json.dumps(msgspec.to_builtins(recording.audio.trace))
        size = (self.path / name).stat().st_size
        with self._open_transaction() as database:
            database.execute("UPDATE records SET has_had_audio = 1 WHERE id = ?", [record_id])
            query = "SELECT name FROM audio WHERE record = ? AND name != ?"
            replaced = [row[0] for row in database.execute(query, [record_id, name])]
            database.execute(
                "REPLACE INTO audio SELECT id, ?, ?, ?, ? FROM records WHERE id = ?",
                [name, time.time(), size, trace, record_id],
            )
            evicted = _evict_rows(database)
        self.delete_files([*replaced, *evicted])
        if name in evicted:
            message = "the audio of labelled calls fills audio_max_mb; raise it, or delete some"
            raise OSError(errno.ENOSPC, message)

    def release_recording(self, recording: Recording, is_saved: bool) -> None:
        """End the use of `recording`, and delete its file unless it `is_saved`."""
        self._open_names.discard(_get_name(recording))
        if not is_saved:
            self.delete_files([_get_name(recording)])

    def read_audio(self, record_id: int) -> StoredAudio | None:
        with self._open_transaction() as database:
            query = "SELECT name, json FROM audio WHERE record = ?"
            row = database.execute(query, [record_id]).fetchone()
        if not (row and FILE_NAME.fullmatch(row[0]) and (self.path / row[0]).is_file()):
            return None
        return StoredAudio(self.path / row[0], msgspec.convert(json.loads(row[1]), StreamTrace))

    def prune_files(self) -> None:
        """Apply the retention and the size limit, and delete unlisted files of ended writers."""
        if not self.path.is_dir():
            return
        matches = filter(None, (FILE_NAME.fullmatch(file.name) for file in self.path.iterdir()))
        writers = {match[0]: match[1] for match in matches}
        # The locks are tested first: a writer that ends later may yet list its files.
        active_writers = {
            writer
            for name, writer in writers.items()
            if name.endswith(".lock") and writer != self._writer_id and self._is_locked(writer)
        }
        with self._open_transaction() as database:
            expired = database.execute(
                f"SELECT name {_SELECT_AUDIO} WHERE label IS NULL AND audio.time < ?",
                [time.time() - read_audio_limits(database)[0] * DAY_S],
            ).fetchall()
            database.executemany("DELETE FROM audio WHERE name = ?", expired)
            deleted = [name for [name] in expired] + _evict_rows(database)
            retained = {name for [name] in database.execute("SELECT name FROM audio")}
        retained |= {*self._open_names.copy(), f"{self._writer_id}.lock"}
        unlisted = [
            name for name in writers.keys() - retained if writers[name] not in active_writers
        ]
        self.delete_files([*deleted, *unlisted])

    def delete_files(self, names: list[str]) -> None:
        for name in filter(FILE_NAME.fullmatch, names):
            with suppress(OSError):  # `prune_files` retries; Windows cannot delete an open file
                (self.path / name).unlink()

    def close(self) -> None:
        if self._lock:
            self._lock.release()
            self.delete_files([f"{self._writer_id}.lock"])

    def _create_lock(self, writer_id: str) -> "BaseFileLock":
        from filelock import FileLock  # imports asyncio, which is slow

        return FileLock(self.path / f"{writer_id}.lock", mode=0o600, thread_local=False)

    def _is_locked(self, writer_id: str) -> bool:
        try:
            with self._create_lock(writer_id).acquire(blocking=False):
                return False
        except OSError:  # includes filelock.Timeout
            return True


def read_audio_limits(database: sqlite3.Connection) -> tuple[float, int]:
    """Return the retention in days, and the size limit in bytes."""
    days = read_setting(database, "audio_days") or DEFAULT_AUDIO_DAYS
    return days, int(1e6 * (read_setting(database, "audio_max_mb") or DEFAULT_AUDIO_MAX_MB))


def _evict_rows(database: sqlite3.Connection) -> list[str]:
    """Delete the oldest unlabelled rows beyond the size limit, and return their file names."""
    free_bytes = read_audio_limits(database)[1]
    if database.execute("SELECT total(size) FROM audio").fetchone()[0] <= free_bytes:
        return []
    query = f"SELECT name, size, label {_SELECT_AUDIO} ORDER BY label IS NULL, audio.time DESC"
    evicted = []
    for name, size, label in database.execute(query).fetchall():
        if label or size <= free_bytes:
            free_bytes -= size
        else:
            evicted.append(name)
    database.executemany("DELETE FROM audio WHERE name = ?", [[name] for name in evicted])
    return evicted


def _get_name(recording: Recording) -> str:
    assert isinstance(recording.audio.content, Path)
    return recording.audio.content.name
