"""Detect file changes below a path by polling, at a cost that does not grow with the file count.

Polling works on network file systems, where change notifications miss other hosts' writes.
"""

import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from snap_agent.audio.discovery import get_content_signature, is_candidate_file, is_excluded_file

RECENT_ENTRY_COUNT = 32  # the most recently changed files, and directories, checked at every poll
MIN_SWEEP_COUNT = 32  # of the others, checked in rotation
# A directory's mtime can be this coarse (FAT), so a change is followed by a second listing.
TIMESTAMP_RESOLUTION_S = 2.0

# By path: the file's status, or None if it was removed.
Changes = dict[str, os.stat_result | None]


@dataclass(eq=False)
class _Entry:
    path: str
    signature: tuple[int, ...] = ()
    is_directory: bool = False
    is_removed: bool = False
    is_scheduled: bool = False
    has_error: bool = False
    real_path: Path | None = None  # only while the directory is listed under this path
    relist_time: float | None = None
    children: dict[str, tuple[int, "_Entry"]] = field(default_factory=dict)  # by name, with inode


class _PollSchedule:
    """Selects entries to check: the recently changed ones, then the others in rotation."""

    def __init__(self) -> None:
        self._recent: dict[_Entry, None] = {}
        self._rotation: deque[_Entry] = deque()

    def add_entry(self, entry: _Entry) -> None:
        self._rotation.append(entry)

    def mark_recent(self, entry: _Entry) -> None:
        self._recent.pop(entry, None)
        self._recent[entry] = None
        if len(self._recent) > RECENT_ENTRY_COUNT:
            del self._recent[next(iter(self._recent))]

    def select_entries(self, budget_s: float) -> Iterator[_Entry]:
        yield from list(self._recent)
        deadline = time.perf_counter() + budget_s
        for count in range(len(self._rotation)):
            if count >= MIN_SWEEP_COUNT and time.perf_counter() > deadline:
                return
            if not (entry := self._rotation.popleft()).is_removed:
                self._rotation.append(entry)
                yield entry


class DirectoryWatcher:
    """Watches a file, or a directory tree. A directory is listed again only if it has changed."""

    def __init__(self, root: str, on_error: Callable[[str, OSError], None]) -> None:
        """`on_error` is called once each time that a path becomes unreadable."""
        self._root, self._on_error = _Entry(root), on_error
        self._files, self._directories = _PollSchedule(), _PollSchedule()
        self._listed_directories: dict[Path, _Entry] = {}
        self._unchecked: list[_Entry] = []
        self._changes: Changes = {}
        self._changed_entries: list[tuple[float, _Entry]] = []

    def poll_changes(self, budget_s: float) -> Changes:
        """Return the changes since the last call; the first call returns every file.

        About `budget_s` is spent on entries that have not changed recently.
        """
        self._check_tree(self._root)
        for schedule in self._directories, self._files:
            for entry in schedule.select_entries(budget_s / 2):
                self._check_tree(entry)
        for _, entry in sorted(self._changed_entries, key=lambda change: change[0]):
            self._get_schedule(entry).mark_recent(entry)
        changes, self._changes, self._changed_entries = self._changes, {}, []
        return changes

    def _get_schedule(self, entry: _Entry) -> _PollSchedule:
        return self._directories if entry.is_directory else self._files

    def _check_tree(self, entry: _Entry) -> None:
        """Check `entry`, and every new entry below it."""
        self._unchecked.append(entry)
        while self._unchecked:
            entry = self._unchecked.pop()
            try:
                if not entry.is_removed:
                    self._check_entry(entry)
                    entry.has_error = False
            except OSError as error:
                self._handle_error(entry, error)
            if not entry.is_scheduled:
                entry.is_scheduled = True
                self._get_schedule(entry).add_entry(entry)

    def _check_entry(self, entry: _Entry) -> None:
        status = read_status(entry.path)
        signature = get_change_signature(status)
        is_directory = stat.S_ISDIR(status.st_mode)
        if entry.signature and is_directory != entry.is_directory:
            self._clear_entry(entry)
        is_changed = signature != entry.signature
        entry.is_directory = is_directory
        entry.signature = signature
        if is_changed:
            self._changed_entries.append((status.st_mtime, entry))
        if is_directory and not is_excluded_file(status):
            is_due = entry.relist_time is not None and time.monotonic() >= entry.relist_time
            if is_changed or is_due or entry.has_error or entry.real_path is None:
                entry.relist_time = (
                    time.monotonic() + TIMESTAMP_RESOLUTION_S if is_changed else None
                )
                self._list_directory(entry)
        elif is_changed:
            is_input = is_candidate_file(status) or stat.S_ISLNK(status.st_mode)
            self._changes[entry.path] = status if is_input else None

    def _list_directory(self, directory: _Entry) -> None:
        real_path = Path(directory.path).resolve()
        if real_path != directory.real_path:
            self._clear_children(directory)
            if self._listed_directories.setdefault(real_path, directory) is not directory:
                return  # a symbolic link to a directory that is already watched
            directory.real_path = real_path
        with os.scandir(directory.path) as listing:
            inodes = {child.name: child.inode() for child in listing}
        for name in directory.children.keys() - inodes.keys():
            _, entry = directory.children.pop(name)
            self._clear_entry(entry)
            entry.is_removed = True
        for name, inode in inodes.items():
            previous = directory.children.get(name)
            if previous is None or previous[0] != inode:
                entry = previous[1] if previous else _Entry(str(Path(directory.path, name)))
                directory.children[name] = inode, entry
                self._unchecked.append(entry)

    def _handle_error(self, entry: _Entry, error: OSError) -> None:
        is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        is_root_directory = entry is self._root and entry.is_directory
        if not entry.has_error and (is_root_directory or not is_missing):
            self._on_error(entry.path, error)
        if is_missing:
            self._clear_entry(entry)
        entry.has_error = True

    def _clear_entry(self, entry: _Entry) -> None:
        """Report the files at and below `entry` as removed."""
        if not entry.is_directory:
            self._changes[entry.path] = None
        self._clear_children(entry)
        entry.signature = ()

    def _clear_children(self, directory: _Entry) -> None:
        for _, child in directory.children.values():
            self._clear_entry(child)
            child.is_removed = True
        directory.children = {}
        if directory.real_path:
            del self._listed_directories[directory.real_path]
            directory.real_path = None


def read_status(path: str) -> os.stat_result:
    """Return the status of `path`, or of the link itself if it is broken. Raises OSError."""
    try:
        return os.stat(path)  # noqa: PTH116 (called for every polled entry)
    except OSError:
        return os.lstat(path)


def get_change_signature(status: os.stat_result) -> tuple[int, ...]:
    """Return a value that differs after a write, even one that restores the size and the mtime."""
    return status.st_ino, status.st_ctime_ns, *get_content_signature(status)
