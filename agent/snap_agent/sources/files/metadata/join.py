"""Finds each stream's row of --metadata, and adds its values to the stream's origin."""

import gc
import logging
import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from threading import Lock

from snap_agent.errors import ConfigError
from snap_agent.events import Origin, format_timestamp
from snap_agent.sources.files.metadata.table import Row, read_table

log = logging.getLogger(__name__)


class MetadataJoin:
    """Any thread may use it."""

    def __init__(self, file: Path) -> None:
        """Raises ConfigError if `file` cannot be read."""
        self._file, self._lock = file, Lock()
        self._described_origins: dict[Origin, Origin] = {}
        self._matched_inputs: dict[str, str] = {}  # by the row's file name
        self._unmatched_inputs: set[str] = set()
        self._version = self._read_version()
        self._load_table()

    def describe_origin(self, origin: Origin, is_last_use: bool = False) -> Origin:
        """Return `origin` with its row's values. They stay the same until `is_last_use`."""
        with self._lock:
            described = self._described_origins.pop(origin, None) or self._join_row(origin)
            if not is_last_use:
                self._described_origins[origin] = described
            return described

    def log_unmatched_counts(self) -> None:
        rows = self._table.rows
        if unmatched_rows := [row for row in rows if row.file not in self._matched_inputs]:
            log.warning(
                "%s: %d of %d rows matched no recording; the first is on line %d",
                *(self._file, len(unmatched_rows), len(rows), unmatched_rows[0].line_number),
            )
        if inputs := self._unmatched_inputs:
            log.warning(
                "%s: %d input(s) have no row, such as %r", self._file, len(inputs), min(inputs)
            )

    def _read_version(self) -> tuple[int, int] | None:
        try:
            status = self._file.stat()
        except OSError:
            return None
        return (status.st_mtime_ns, status.st_size) if self._file.is_file() else None

    def _load_table(self) -> None:
        was_collecting = gc.isenabled()
        gc.disable()  # collections slow a large load, and rows form no cycles
        try:
            self._table = read_table(self._file)
            self._rows_by_name: dict[str, list[Row]] = defaultdict(list)
            for row in self._table.rows:
                self._rows_by_name[_normalize_path(row.file).rpartition("/")[2]].append(row)
        finally:
            if was_collecting:
                gc.enable()

    def _reload_if_changed(self) -> None:
        """A recorder appends to its export while --follow runs."""
        if (version := self._read_version()) not in (None, self._version):
            self._version = version
            try:
                self._load_table()
            except ConfigError as error:
                log.warning("%s The earlier rows stay in use.", error)

    def _join_row(self, origin: Origin) -> Origin:
        self._reload_if_changed()
        if not (row := self._find_row(origin.input)):
            self._unmatched_inputs.add(origin.input)
            return origin
        self._unmatched_inputs.discard(origin.input)
        values = self._table.get_values(row)
        call_id, caller, callee = (values.pop(key, None) for key in ("call_id", "caller", "callee"))
        parties = {
            key: values.pop(key) for key in list(values) if re.fullmatch(r"channel_\d+", key)
        }
        is_mixdown = origin.channel is None and len(parties) > 1
        # A capture can hold many calls, so what it says about each one takes precedence.
        return replace(
            origin,
            call_id=origin.call_id or call_id,
            caller=origin.caller or caller,
            callee=origin.callee or callee,
            began=origin.began or (format_timestamp(row.began.timestamp()) if row.began else None),
            party=None if is_mixdown else parties.get(f"channel_{origin.channel or 0}"),
            metadata=values | (origin.metadata or {}) or None,
        )

    def _find_row(self, input_name: str) -> Row | None:
        """Return the row that matches the most of the path, or None if different rows tie."""
        path = os.path.abspath(input_name)  # noqa: PTH100 (a link's own name is the one to match)
        *directories, name = _normalize_path(path).split("/")
        candidates = self._rows_by_name.get(name) or self._rows_by_name.get(Path(name).stem, [])
        ranked = [
            ((depth, Path(path).name in row.file), row)  # then the exact letter case decides
            for row in candidates
            if (depth := _count_shared_directories(row.file, directories)) is not None
        ]
        if not ranked:
            return None
        best_rank = max(rank for rank, _ in ranked)
        row, *ties = (row for rank, row in ranked if rank == best_rank)
        if conflict := next((other for other in ties if other.cells != row.cells), None):
            log.warning(
                "%s: lines %d and %d both match %r, so neither is used",
                *(self._file, row.line_number, conflict.line_number, input_name),
            )
            return None
        if (first_path := self._matched_inputs.setdefault(row.file, path)) != path:
            log.warning(
                "%s: line %d matches both %r and %r; add the directory to its file name",
                *(self._file, row.line_number, first_path, path),
            )
        return row


def _count_shared_directories(row_path: str, directories: list[str]) -> int | None:
    """Return how many trailing directories match, or None if `row_path` is another file's.

    An absolute path is the recorder's own, so it need not match beyond the file name.
    """
    row_path = _normalize_path(row_path)
    expected = [part for part in row_path.split("/")[:-1] if part not in (".", "..", "")]
    count = 0
    while count < min(len(expected), len(directories)) and expected[~count] == directories[~count]:
        count += 1
    is_absolute = row_path.startswith("/") or ":/" in row_path
    return count if is_absolute or count == len(expected) else None


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold().replace("\\", "/")
