"""Joins the files of a rotated capture, such as trace.pcap0 and trace.pcap1, into one input."""

import io
import os
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from snap_agent.audio.discovery import is_candidate_file, is_recording_suffix
from snap_agent.audio.file_types import HEADER_BYTES, detect_file_type
from snap_agent.audio.reader import READ_ERRORS
from snap_agent.sources.files import archives
from snap_agent.storage import open_shared

if TYPE_CHECKING:  # imported on first use, since most runs have no capture
    from snap_agent.sources.captures.continuity import CaptureEnd, CaptureStart

T = TypeVar("T")
# What differs between the names of one rotation: counters, dates, and compression after rotation.
_VARIABLE_PARTS = re.compile(
    r"\.(gz|bz2|xz)$|[\W\d_]|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
    r"|mon|tue|wed|thu|fri|sat|sun"
)
MAX_OPEN_ROTATIONS = 16  # with one name pattern, such as one for each interface


@dataclass
class _Rotation:
    names: list[str]
    start: "CaptureStart"  # of the last file
    previous_end: "CaptureEnd | None" = None

    @cached_property
    def end(self) -> "CaptureEnd | None":
        """The end of the last file, with the keys of all. Reads that file."""
        from snap_agent.sources.captures.continuity import read_end

        end = _inspect_capture(self.names[-1], read_end)
        if end and self.previous_end:
            end.keys.update(self.previous_end.keys)
        return end


def group_rotated_files(names: Iterable[str]) -> Iterator[list[str]]:
    """Yield each of `names` once: alone, or with the other files of its rotation, in time order.

    Files are joined if they are in one directory, their names differ only in digits and dates,
    and each continues the previous one (`CaptureEnd.is_continued_by`).
    """
    for _, entries in groupby(names, os.path.dirname):
        siblings = list(entries)
        patterns = [_get_name_pattern(name) for name in siblings]
        counts, candidates = Counter(patterns), dict[str, list[str]]()
        for name, pattern in zip(siblings, patterns, strict=True):
            if pattern is not None and counts[pattern] > 1:
                candidates.setdefault(pattern, []).append(name)
        rotations = [group for names in candidates.values() for group in _find_rotations(names)]
        by_first_name = {group[0]: group for group in rotations}
        later_names = {name for group in rotations for name in group[1:]}
        yield from (by_first_name.get(name, [name]) for name in siblings if name not in later_names)


def _get_name_pattern(name: str) -> str | None:
    """Return None for a recording, which need not be opened to rule out a capture."""
    base_name = name.rpartition(os.sep)[2].lower()
    if is_recording_suffix(base_name[base_name.rfind(".") :]):
        return None
    return _VARIABLE_PARTS.sub("", base_name)


def _find_rotations(names: list[str]) -> list[list[str]]:
    from snap_agent.sources.captures.continuity import read_start

    starts = {name: start for name in names if (start := _inspect_capture(name, read_start))}
    rotations: list[_Rotation] = []
    for name, start in sorted(starts.items(), key=lambda entry: entry[1].time_s):
        continued = [
            rotation
            for rotation in ([] if start.is_new_call else rotations[-MAX_OPEN_ROTATIONS:])
            if rotation.start.time_s < start.time_s
            and rotation.end
            and rotation.end.is_continued_by(start)
        ]
        if not continued:
            rotations.append(_Rotation([name], start))
            continue
        previous = max(  # the most similar name, as in eth0_1.pcap and eth0_2.pcap
            reversed(continued),
            key=lambda rotation: sum(map(str.__eq__, rotation.names[-1], name)),
        )
        rotations.remove(previous)
        rotations.append(_Rotation([*previous.names, name], start, previous.end))
    return [rotation.names for rotation in rotations if len(rotation.names) > 1]


def _inspect_capture(name: str, inspect: Callable[[Callable[[int], bytes]], T]) -> T | None:
    """Return None if `name` is not a readable capture. Reading it alone reports any error."""
    with suppress(*READ_ERRORS, *archives.CORRUPTION_ERRORS, archives.LimitError):
        if is_candidate_file(Path(name).stat()):
            with _open_decompressed(name) as file:
                if detect_file_type(file.read(HEADER_BYTES), "") == "capture":
                    file.seek(0)
                    return inspect(file.read)
    return None


@contextmanager
def _open_decompressed(name: str) -> Iterator[BinaryIO]:
    with open_shared(Path(name)) as file:
        file_type = detect_file_type(file.read(HEADER_BYTES), "")
        budget = archives.ExtractionBudget(file.seek(0, io.SEEK_END))
        file.seek(0)
        if file_type in archives.DECOMPRESSORS:
            yield io.BufferedReader(archives.DecompressingReader(file_type, file, budget))
        else:
            yield file


class ConcatenatedFile(io.RawIOBase):
    """The decompressed contents of several files in sequence. It can seek only to its start."""

    def __init__(self, names: list[str]) -> None:
        self._names, self._position = names, 0
        self._size_limit = 0  # of the read in progress
        self._chunks = self._read_chunks()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._size_limit = len(buffer)
        chunk = next(self._chunks, b"") if self._size_limit else b""
        buffer[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (offset, whence) != (0, io.SEEK_SET):
            raise io.UnsupportedOperation(f"cannot seek to offset {offset}, whence {whence}")
        self._chunks.close()
        self._chunks, self._position = self._read_chunks(), 0
        return 0

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self._chunks.close()
        super().close()

    def _read_chunks(self) -> Generator[bytes, None, None]:
        for name in self._names:
            with _open_decompressed(name) as file:
                while chunk := file.read(self._size_limit):
                    yield chunk
