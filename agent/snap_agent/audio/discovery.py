"""Find the recordings in a directory."""

import mimetypes
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from snap_agent.audio.containers import AMBIGUOUS_SUFFIXES, RAW_FORMATS_BY_SUFFIX
from snap_agent.audio.file_types import HEADER_BYTES, detect_file_type
from snap_agent.errors import ConfigError
from snap_agent.storage import open_shared

# Python's built-in table, so that the result does not depend on the system's mime.types.
_MEDIA_TYPES = mimetypes.MimeTypes().types_map[True]
_UNKNOWN_MEDIA_TYPE = "application/octet-stream"
_MEDIA_SUFFIXES = (  # audio, or containers that may hold it
    *(".flac", ".ogg", ".oga", ".m4a", ".amr", ".caf", ".mkv", ".mka", ".wma", ".awb", ".spx"),
    *(".lbc", ".zip", ".tar", ".pcap", ".pcapng", *RAW_FORMATS_BY_SUFFIX, *AMBIGUOUS_SUFFIXES),
)
_DOCUMENT_SUFFIXES = (
    *(".md", ".log", ".jsonl", ".yaml", ".docx", ".xlsx", ".webp", ".onnx"),
    *(f"{name}{journal}" for name in (".db", ".sqlite") for journal in ("", "-wal", "-shm")),
)

# Process-wide, like the POSIX locks that it protects.
_excluded_file_ids: list[str] = []


def get_file_id(status: os.stat_result) -> str:
    """Return an identifier that a rename does not change."""
    return f"{status.st_dev}:{status.st_ino}"


def get_content_signature(status: os.stat_result) -> tuple[int, int]:
    """Return the fields of `status` that a write changes and a rename does not."""
    return status.st_size, status.st_mtime_ns


@contextmanager
def exclude_files(names: Iterable[str]) -> Iterator[None]:
    """Keep the files in `names` from being opened as inputs, under any path.

    Closing any descriptor of a SQLite database cancels the process's locks on it.
    """
    file_ids = []
    for name in names:
        with suppress(OSError):
            if (status := Path(name).stat()).st_ino:  # 0 on file systems without file ids
                file_ids.append(get_file_id(status))
    _excluded_file_ids.extend(file_ids)
    try:
        yield
    finally:
        for file_id in file_ids:
            _excluded_file_ids.remove(file_id)


def is_excluded_file(status: os.stat_result) -> bool:
    """Return whether `exclude_files` forbids opening the file."""
    return get_file_id(status) in _excluded_file_ids


def is_excluded_directory(path: Path) -> bool:
    """Return whether `exclude_files` names the directory, such as that of the history's audio."""
    with suppress(OSError):
        return is_excluded_file(path.stat())
    return False


def is_candidate_file(status: os.stat_result) -> bool:
    """Return whether a directory entry may be opened. Opening a FIFO or a device would block."""
    return stat.S_ISREG(status.st_mode) and not is_excluded_file(status)


def walk_files(directory: str | Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """Yield every file below `directory` in name order. Symlinked directories are visited once."""
    visited = set()
    for parent, subdirectories, names in os.walk(directory, onerror=on_error, followlinks=True):
        subdirectories.sort()
        if (real_path := Path(parent).resolve()) in visited or is_excluded_directory(real_path):
            subdirectories.clear()
            continue
        visited.add(real_path)
        for path in (Path(parent, name) for name in sorted(names)):
            with suppress(OSError):  # a broken link is yielded, so that opening it gives an error
                if not is_candidate_file(path.stat()):
                    continue
            yield path


def iter_audio_files(directory: Path) -> Iterator[Path]:
    """Yield the audio files below `directory`. Raises ConfigError if a part cannot be listed."""

    def raise_config_error(error: OSError) -> None:
        raise ConfigError(f"{error.filename}: {error.strerror}.") from error

    return (
        path for path in walk_files(directory, raise_config_error) if not is_non_audio_file(path)
    )


def is_non_audio_file(path: Path) -> bool:
    """Return `is_document` for the file at `path`; by its name alone if it cannot be read."""
    try:
        with open_shared(path) as file:
            head = file.read(HEADER_BYTES)
    except OSError:
        head = None
    return is_document(path, head)


def is_document(name: PurePath, head: bytes | None) -> bool:
    """Return whether `name`, or ASCII text in `head`, suggests a file that is not media.

    Such a file is skipped only if it also fails to decode.
    """
    suffix = name.suffix.lower()
    if name.name.startswith(".") or suffix in _DOCUMENT_SUFFIXES:
        return True
    if detect_file_type(head or b"", suffix) != "audio" or _is_media_suffix(suffix):
        return False
    return is_document_suffix(suffix) or (head is not None and head.isascii())


def is_document_suffix(suffix: str) -> bool:
    """Return whether the lowercase `suffix` belongs to a known format that is not media."""
    is_known = _MEDIA_TYPES.get(suffix, _UNKNOWN_MEDIA_TYPE) != _UNKNOWN_MEDIA_TYPE
    return suffix in _DOCUMENT_SUFFIXES or (is_known and not _is_media_suffix(suffix))


def is_recording_suffix(suffix: str) -> bool:
    """Return whether the lowercase `suffix` belongs to a media format other than a capture."""
    return _is_media_suffix(suffix) and "pcap" not in suffix


def _is_media_suffix(suffix: str) -> bool:
    return suffix in _MEDIA_SUFFIXES or _MEDIA_TYPES.get(suffix, "").startswith(("audio", "video"))
