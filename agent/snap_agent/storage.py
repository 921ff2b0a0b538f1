"""The cache directory, checksums, and writes that either complete or change nothing."""

import errno
import hashlib
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from platformdirs import user_cache_path

from snap_agent.errors import ConfigError

MAX_MARKER_OFFSET = 300  # bytes
OWNER_ONLY_MODE = 0o600


def get_cache_directory() -> Path:
    """Return $SNAP_AGENT_CACHE, or the platform's cache directory for snap-agent."""
    return Path(os.environ.get("SNAP_AGENT_CACHE") or user_cache_path("snap-agent", False))


def open_shared(file: Path, buffering: int = -1) -> BinaryIO:
    """Open `file` for reading, without preventing its writer from renaming or deleting it."""
    if sys.platform == "win32":
        import ctypes
        import msvcrt

        kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel32.CreateFileW.restype = ctypes.c_ssize_t

        def open_descriptor(name: str, flags: int) -> int:
            # GENERIC_READ; FILE_SHARE_READ, _WRITE and _DELETE; OPEN_EXISTING
            handle = kernel32.CreateFileW(name, ctypes.c_ulong(1 << 31), 7, None, 3, 0, None)
            if handle == -1:
                error = ctypes.WinError(ctypes.get_last_error())
                error.filename = name
                raise error
            return msvcrt.open_osfhandle(handle, flags)

        return open(file, "rb", buffering, opener=open_descriptor)
    else:  # noqa: RET505 (mypy skips a platform's branch only in this form)
        return file.open("rb", buffering)


def compute_file_digest(file: Path) -> str:
    """Return the SHA-256 of `file` in hexadecimal."""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def write_checksum(file: Path) -> None:
    """Store the digest of a cached `file` in a .sha256 file beside it."""
    file.with_suffix(".sha256").write_text(compute_file_digest(file))


def verify_checksum(file: Path) -> bool:
    """Return whether `file` exists and matches the digest stored by `write_checksum`."""
    try:
        return file.with_suffix(".sha256").read_bytes() == compute_file_digest(file).encode()
    except OSError:
        return False


@contextmanager
def write_atomically(file: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `file` only if the block raises nothing."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary_file = file.with_name(f".{uuid4().hex}.partial")
    try:
        yield temporary_file
        temporary_file.replace(file)
    finally:
        temporary_file.unlink(missing_ok=True)


@contextmanager
def write_private_file(file: Path) -> Iterator[BinaryIO]:
    """Yield a stream whose content atomically replaces `file`, readable only by its owner.

    A symbolic link to a regular file is followed. Raises OSError with `file` as its filename.
    """
    try:
        with write_atomically(file.resolve() if file.is_file() else file) as temporary_file:
            temporary_file.touch(OWNER_ONLY_MODE, exist_ok=False)
            with temporary_file.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from error


def append_private_file(file: Path, content: bytes, header: bytes = b"") -> int:
    """Append `content` to `file`, after `header` if the file is empty. Return the new size.

    A new file is readable only by its owner, and so is one that was world-readable. Raises
    OSError after removing a partial write. The file is opened on each call, so appending
    survives a full disk and external rotation.
    """
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, OWNER_ONLY_MODE)
    with os.fdopen(descriptor, "ab", buffering=0) as stream:
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IROTH:
            with suppress(PermissionError):  # another user owns it, and chose its mode
                file.chmod(OWNER_ONLY_MODE)
        data = content if status.st_size else header + content
        if data and stream.write(data) < len(data):
            stream.truncate(status.st_size)  # a partial line would corrupt the next one too
            raise OSError(errno.ENOSPC, "the disk is full", str(file))
        return status.st_size + len(data)


def check_overwrite(file: Path, marker: bytes, description: str) -> None:
    """Raise ConfigError unless `file` is absent, empty, or has `marker` near its start.

    `marker` identifies an earlier output of the same type, which `description` names.
    """
    if file.is_file():
        with file.open("rb") as content:
            start = content.read(MAX_MARKER_OFFSET)
        if start and marker not in start:
            raise ConfigError(f"{file}: exists, and is not {description}. Give another name.")
