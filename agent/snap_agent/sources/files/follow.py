"""--follow: score the files below a path as they appear and change.

Every file is read as a batch reads it once it has been idle for `idle_s`. A streamable recording is
also tailed until then, and if that covered the final content, the read finds the stored result.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Thread

from snap_agent.audio.containers import RAW_FORMATS_BY_SUFFIX
from snap_agent.audio.discovery import get_content_signature, get_file_id
from snap_agent.audio.reader import NO_AUDIO, describe_read_error
from snap_agent.errors import report_internal_error
from snap_agent.events import Error, Recalled
from snap_agent.pipeline.items import Ended, ScorerInput
from snap_agent.sources.context import SourceContext, SourceOptions
from snap_agent.sources.files.reader import FileReader, create_reader, segment_file
from snap_agent.sources.files.tail import is_streamable, tail_file
from snap_agent.sources.files.watcher import DirectoryWatcher, get_change_signature, read_status
from snap_agent.sources.source import Source, ThreadSource

DIRECTORY_POLL_INTERVAL_S = 0.5
SWEEP_TIME_FRACTION = 0.003  # of each interval, for checking files that have not changed recently
MAX_REMOVED_FILES = 1024  # retained to recognize a rename
# A recorder may write a header long before any audio. Up to these sizes, that is not an error.
MAX_PARTIAL_HEADER_BYTES, MAX_HEADER_BYTES = 256, 8192


def open_source(name: str, options: SourceOptions) -> Source:
    return ThreadSource(name, "growing", follow_path)


def follow_path(context: SourceContext, name: str) -> None:
    """Follow the file or directory `name` until the run stops."""
    try:
        Path(name).stat()
    except OSError as error:
        context.report_failure(name, describe_read_error(error))
    else:
        _Follower(context, str(Path(name))).run_until_stopped()


@dataclass(eq=False)
class _FollowedFile:
    """The state of one file, which a rename preserves."""

    path: str
    status: os.stat_result
    changed_time: float  # monotonic
    may_tail: bool = True  # once for each change
    tail_thread: Thread | None = None
    reported_hashes: set[str] = field(default_factory=set)
    reported_errors: set[str] = field(default_factory=set)

    @property
    def is_tailed(self) -> bool:
        return self.tail_thread is not None and self.tail_thread.is_alive()


class _Follower:
    def __init__(self, context: SourceContext, root: str) -> None:
        self._context, self._root, self._reader = context, root, create_reader(context)
        self._watcher = DirectoryWatcher(root, self._report_error)
        self._interval_s = min(DIRECTORY_POLL_INTERVAL_S, max(context.options.idle_s, 0.02))
        self._next_poll_time = 0.0
        self._files: dict[str, _FollowedFile] = {}  # by path
        self._files_by_id: dict[str, _FollowedFile] = {}
        self._removed_files: dict[str, _FollowedFile] = {}  # by file id, oldest first
        # Ordered sets of the files that await a read.
        self._active_files: dict[_FollowedFile, None] = {}
        self._idle_files: dict[_FollowedFile, None] = {}
        self._tail_threads: list[Thread] = []

    def run_until_stopped(self) -> None:
        context = self._context
        try:
            while not context.stop.wait(max(0, self._next_poll_time - time.monotonic())):
                self._poll_if_due()
                while self._idle_files and not (context.paused.is_set() or context.stop.is_set()):
                    self._enqueue_and_wait(self._read_idle_files())
        finally:
            for thread in self._tail_threads:
                thread.join()

    def _enqueue_and_wait(self, items: Iterable[ScorerInput]) -> None:
        """Return once the history holds the results, which the next scan of a file looks up."""
        queue = self._context.enqueue_items(self._context.iterate_pausable(items))
        self._context.work_queue.get_drained_future(queue).result()

    def _poll_if_due(self) -> None:
        if time.monotonic() < self._next_poll_time:
            return
        changes = self._watcher.poll_changes(SWEEP_TIME_FRACTION * self._interval_s)
        for path in [path for path, status in changes.items() if status is None]:
            self._remove_file(path)
        for path, status in changes.items():
            if status:
                self._update_file(path, status)
        self._schedule_active_files()
        self._next_poll_time = time.monotonic() + self._interval_s

    def _remove_file(self, path: str) -> None:
        if file := self._files.pop(path, None):
            self._active_files.pop(file, None)
            self._idle_files.pop(file, None)
            if self._files_by_id.get(file_id := get_file_id(file.status)) is file:
                self._removed_files[file_id] = self._files_by_id.pop(file_id)
            if len(self._removed_files) > MAX_REMOVED_FILES:
                del self._removed_files[next(iter(self._removed_files))]

    def _update_file(self, path: str, status: os.stat_result) -> None:
        """Record the new `status` of `path`, and make the file await a read."""
        file, file_id = self._files.get(path), get_file_id(status)
        if file is None or get_file_id(file.status) != file_id:
            self._remove_file(path)
            if (file := self._find_renamed_file(path, status)) is None:
                age_s = max(0, time.time() - status.st_mtime)  # an mtime can be in the future
                file = _FollowedFile(path, status, time.monotonic() - age_s)
            self._files[path] = self._files_by_id[file_id] = file
        if get_content_signature(status) != get_content_signature(file.status):
            file.changed_time, file.may_tail, file.reported_errors = time.monotonic(), True, set()
        file.status = status
        self._idle_files.pop(file, None)
        self._active_files[file] = None

    def _find_renamed_file(self, path: str, status: os.stat_result) -> _FollowedFile | None:
        file_id = get_file_id(status)
        if (file := self._files_by_id.get(file_id)) and not _has_file_id(file.path, file_id):
            self._remove_file(file.path)  # the watcher has not reached its old directory yet
        file = self._removed_files.pop(file_id, None)
        # The id of a deleted file is reused, but not while a tail holds that file open.
        if file is None or not (
            file.is_tailed or get_content_signature(file.status) == get_content_signature(status)
        ):
            return None
        old_format, new_format = (
            RAW_FORMATS_BY_SUFFIX.get(Path(name).suffix.lower()) for name in (file.path, path)
        )
        if old_format != new_format:
            file.reported_hashes = set()
        file.path = path
        return file

    def _schedule_active_files(self) -> None:
        """Queue the files that have become idle, and start tailing the others."""
        options, now = self._context.options, time.monotonic()
        self._tail_threads = [thread for thread in self._tail_threads if thread.is_alive()]
        idle_files = []
        for file in reversed(self._active_files):
            if file.is_tailed:
                continue
            if now - file.changed_time >= options.idle_s:
                idle_files.append(file)
            elif (
                file.may_tail
                and len(self._tail_threads) < options.max_streams
                and not self._context.paused.is_set()
            ):
                file.may_tail = False
                if file.status.st_size and is_streamable(Path(file.path), options.raw):
                    file.tail_thread = Thread(target=self._tail_file, args=[file], daemon=True)
                    file.tail_thread.start()
                    self._tail_threads.append(file.tail_thread)
        for file in sorted(idle_files, key=lambda file: file.changed_time):
            del self._active_files[file]
            self._idle_files[file] = None

    def _read_idle_files(self) -> Iterator[ScorerInput]:
        """Yield the items of idle files, newest first, until one is due for a second time."""
        visited: set[_FollowedFile] = set()
        while self._idle_files and not self._context.stop.is_set():
            if (file := next(reversed(self._idle_files))) in visited:
                return
            self._idle_files.popitem()
            if self._confirm_unchanged(file) and file.status.st_size:
                visited.add(file)
                for item in self._read_file(file):
                    yield item
                    self._poll_if_due()  # a long file must not delay tailing a new call
            self._poll_if_due()

    def _confirm_unchanged(self, file: _FollowedFile) -> bool:
        """The watcher may not have checked `file` recently. If it has changed, requeue it."""
        try:
            status = read_status(file.path)
        except OSError:
            return False  # the watcher reports the new path, or the error
        if get_change_signature(status) == get_change_signature(file.status):
            return True
        self._update_file(file.path, status)
        return False

    def _read_file(self, file: _FollowedFile) -> Iterator[ScorerInput]:
        path, size, errors = file.path, file.status.st_size, file.reported_errors
        known_hashes, known_errors = file.reported_hashes, errors.copy()
        file.reported_hashes = set()
        items = segment_file(path, self._create_reader(known_hashes), path == self._root)
        for item in _drop_reported_results(items, known_hashes, file.reported_hashes):
            if not isinstance(item, Error):
                yield item
            elif not _is_header_only(item, path, size) and not self._context.stop.is_set():
                errors.add(key := f"{item.input.removeprefix(path)} {item.message}")
                if key not in known_errors:
                    yield item

    def _tail_file(self, file: _FollowedFile) -> None:
        known_hashes, new_hashes = file.reported_hashes, set[str]()
        try:
            with suppress(OSError):  # the read that follows reports every error
                reader = self._create_reader(known_hashes)
                items = tail_file(Path(file.path), reader, file.changed_time)
                items = _drop_reported_results(items, known_hashes, new_hashes)
                self._enqueue_and_wait(item for item in items if not isinstance(item, Error))
        except Exception as error:  # otherwise the thread would end without a trace
            self._context.report_failure(file.path, report_internal_error(error))
        file.reported_hashes = new_hashes or known_hashes

    def _create_reader(self, reported_hashes: set[str]) -> FileReader:
        return replace(self._reader, reported_hashes=reported_hashes)

    def _report_error(self, path: str, error: OSError) -> None:
        self._context.report_failure(path, describe_read_error(error))


def _drop_reported_results(
    items: Iterable[ScorerInput], known_hashes: set[str], new_hashes: set[str]
) -> Iterator[ScorerInput]:
    """Drop recalled results with `known_hashes`, and add each result's hash to `new_hashes`."""
    for item in items:
        if isinstance(item, Ended | Recalled):
            new_hashes.add(item.sha256 or "")
        if not (isinstance(item, Recalled) and item.sha256 in known_hashes):
            yield item


def _is_header_only(error: Error, path: str, size: int) -> bool:
    max_size = MAX_HEADER_BYTES if error.message == NO_AUDIO else MAX_PARTIAL_HEADER_BYTES
    return size <= max_size and os.access(path, os.R_OK)


def _has_file_id(path: str, file_id: str) -> bool:
    try:
        return get_file_id(read_status(path)) == file_id
    except OSError:
        return False
