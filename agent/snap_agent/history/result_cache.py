"""What the history stores about each scan of a file, and the interface that sources query."""

import os
from dataclasses import dataclass
from typing import Protocol

from snap_agent.events import Recalled
from snap_agent.history.checksums import Checkpoint


@dataclass(frozen=True)
class ReportedAlert:
    """An alert or clear event that a scan reported. The field names are stored."""

    key: str  # the event type, the party and the speaker
    start_s: float
    end_s: float
    checkpoint: Checkpoint  # of the audio up to `end_s`


@dataclass(frozen=True)
class ScanRecord:
    """One scan of one file. The field names are stored."""

    sha256: str | None  # of the whole file; None if it changed during the scan
    size: int
    read_as: str  # repr of the RawFormat that the file's suffix implies, or ""
    summary_ids: tuple[int, ...]
    errors: tuple[str, ...] = ()
    alerts: tuple[ReportedAlert, ...] = ()
    checkpoint: Checkpoint | None = None  # of all the audio


@dataclass(frozen=True)
class CachedResult:
    """A scan that covered a whole file, and its summaries."""

    record: ScanRecord
    summaries: list[Recalled]


class ResultCache(Protocol):
    """The scans made with the current model and settings. Called on the sources' threads."""

    def find_result(self, sha256: str, read_as: str) -> CachedResult | None:
        """Return the result for a file with this content, if one covers all of it."""

    def find_previous_scans(self, file_id: str, path: bytes) -> dict[int, ScanRecord]:
        """Return the latest scans of the file with this id or absolute path, by row id."""


def encode_path(name: str) -> bytes:
    """Return the absolute path of `name` as bytes, since it need not be valid Unicode."""
    return os.fsencode(os.path.abspath(name))  # noqa: PTH100 (resolve costs a call per component)
