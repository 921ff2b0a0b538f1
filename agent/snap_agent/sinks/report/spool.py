"""Moves finished report entries out of memory until the page is rendered."""

import os
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

Handle = int | bytes  # an offset in the file, or the record itself if it could not be written


class Spool:
    """An append-only store of objects in an anonymous, owner-only temporary file."""

    def __init__(self, directory: Path) -> None:
        # Beside the report, because the system's temporary directory may be in RAM.
        self._file = TemporaryFile(buffering=0, dir=directory)  # noqa: SIM115

    def append(self, record: object) -> Handle:
        """Store `record`, and return its handle. While the disk is full, it stays in memory."""
        data = pickle.dumps(record)
        offset = self._file.seek(0, os.SEEK_END)
        try:
            return offset if self._file.write(data) == len(data) else data
        except OSError:
            return data

    def read_records(self, handles: Iterable[Handle]) -> Iterator[Any]:
        """Yield the record for each of `handles`, loading one at a time."""
        for handle in handles:
            if isinstance(handle, bytes):
                yield pickle.loads(handle)
            else:
                self._file.seek(handle)
                yield pickle.load(self._file)

    def close(self) -> None:
        self._file.close()
