"""Read the members of archives, compressed files and mail without extracting them to disk."""

import bz2
import copy
import gzip
import io
import lzma
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, cast

from snap_agent.audio.file_types import FileType
from snap_agent.errors import InputError
from snap_agent.sources.files.mail.attachment import Attachment
from snap_agent.sources.files.mail.mime import iterate_attachments, iterate_mbox_messages

MAX_NESTING_DEPTH = 8
MAX_MEMBERS = 200_000
# Speech barely compresses, but a silent channel does.
MAX_EXPANSION_RATIO, BASE_BUDGET_BYTES = 100, 256 << 20
MAX_TAR_HEADER_BYTES = 1 << 20
# A backward seek restarts decompression, so members up to this size are buffered in memory.
MAX_BUFFERED_BYTES = 64 << 20
READ_BYTES = 1 << 14  # zipfile does not bound the output of one LZMA read

CORRUPTION_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)
DECOMPRESSORS: dict[FileType, Callable[[BinaryIO], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
}


class LimitError(InputError):
    """An extraction limit was exceeded. It aborts the whole input, not only one member."""


@dataclass(frozen=True)
class Member:
    """A file in an archive or a mail. Call `open` before advancing to the next member."""

    name: str
    open: Callable[[], BinaryIO]
    is_media: bool = False  # declared as audio, video or a message, so never skipped by its name


class ExtractionBudget:
    """The bytes and members that one input of `size` bytes may expand to, at all depths."""

    def __init__(self, size: int) -> None:
        self._remaining_bytes, self._remaining_members = (
            BASE_BUDGET_BYTES + MAX_EXPANSION_RATIO * size,
            MAX_MEMBERS,
        )

    def consume_bytes(self, size: int, member_count: int = 0) -> None:
        """Deduct `size` bytes and `member_count` members. Raises `LimitError` past a limit."""
        self._remaining_bytes -= size
        self._remaining_members -= member_count
        if self._remaining_members < 0:
            raise LimitError(f"it has over {MAX_MEMBERS:,} members; extract it, or split it")
        if self._remaining_bytes < 0:
            raise LimitError(
                f"it expands to over {MAX_EXPANSION_RATIO} times its size; "
                "if you trust it, extract it"
            )


class DecompressingReader(io.RawIOBase):
    """A seekable decompressor that charges each output byte to `budget` once."""

    def __init__(self, file_type: FileType, file: BinaryIO, budget: ExtractionBudget) -> None:
        self._stream, self._budget, self._max_offset = DECOMPRESSORS[file_type](file), budget, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._stream.readinto1(buffer)
        self._budget.consume_bytes(max(0, self._stream.tell() - self._max_offset))
        self._max_offset = max(self._max_offset, self._stream.tell())
        return size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self.read(1 << 20):
            pass
        return int(self._stream.seek(offset, io.SEEK_CUR if whence == io.SEEK_END else whence))

    def tell(self) -> int:
        return int(self._stream.tell())


def iterate_members(
    file_type: FileType, file: BinaryIO, budget: ExtractionBudget
) -> Iterator[Member]:
    """Yield the members of a zip, tar, mail or mbox `file`, and charge them to `budget`.

    Raises `InputError` or one of `CORRUPTION_ERRORS` if `file` is corrupt or exceeds a limit.
    """
    if file_type == "zip":
        return _iterate_zip_members(file, budget)
    if file_type == "tar":
        return _iterate_tar_members(file, budget)
    attachments = iterate_mbox_messages(file) if file_type == "mbox" else iterate_attachments(file)
    return _iterate_mail_members(attachments, budget)


def buffer_if_small(file: BinaryIO) -> BinaryIO:
    """Return `file` at offset 0: as an in-memory copy if it has at most `MAX_BUFFERED_BYTES`."""
    buffer = io.BytesIO()
    while chunk := file.read(READ_BYTES):
        if buffer.write(chunk) and buffer.tell() > MAX_BUFFERED_BYTES:
            buffer = cast(io.BytesIO, file)
            break
    buffer.seek(0)
    return buffer


@contextmanager
def _translate_header_errors() -> Iterator[None]:
    """Wrap a `zipfile` or `tarfile` call, which raises built-in exceptions for corrupt headers."""
    try:
        yield
    except NotImplementedError as error:
        raise InputError(
            f"it uses an unsupported zip feature ({error}); extract it with 7z x"
        ) from error
    except MemoryError as error:  # an LZMA header can request a dictionary of up to 4 GB
        raise InputError("it is damaged, or needs too much memory to extract") from error
    except (ValueError, OverflowError, IndexError, struct.error) as error:
        raise InputError(f"it has a damaged header ({error})") from error


def _iterate_zip_members(file: BinaryIO, budget: ExtractionBudget) -> Iterator[Member]:
    with _translate_header_errors():
        archive = zipfile.ZipFile(file)
    with archive:
        entries = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]
        budget.consume_bytes(sum(entry.file_size for entry in entries), len(entries))
        for entry in entries:
            yield Member(entry.filename, partial(_open_zip_member, archive, entry, budget))


@_translate_header_errors()
def _open_zip_member(
    archive: zipfile.ZipFile, entry: zipfile.ZipInfo, budget: ExtractionBudget
) -> BinaryIO:
    if entry.flag_bits & 1:
        raise InputError("it is encrypted; extract the archive with its password")
    if entry.compress_type == zipfile.ZIP_BZIP2:
        # zipfile would expand a whole read at once, which for bzip2 can be gigabytes.
        stored_entry = copy.copy(entry)
        stored_entry.compress_type, stored_entry.file_size = zipfile.ZIP_STORED, entry.compress_size
        stored_entry.CRC = cast(int, None)  # it covers the decompressed bytes; bzip2 has its own
        compressed = cast(BinaryIO, archive.open(stored_entry))
        return buffer_if_small(io.BufferedReader(DecompressingReader("bzip2", compressed, budget)))
    return buffer_if_small(cast(BinaryIO, archive.open(entry)))


class _TarHeader(tarfile.TarInfo):
    """Rejects corrupt headers, which tarfile treats as end of file, and oversized long names."""

    @classmethod
    def frombuf(cls, buf: Any, *arguments: Any) -> Any:
        return _parse_tar_header(super().frombuf, buf, *arguments)

    @classmethod
    def _frombuf(cls, buf: bytes, *arguments: Any, **options: Any) -> Any:
        """Newer patch releases of tarfile, Debian 12's among them, call this and not `frombuf`."""
        return _parse_tar_header(super()._frombuf, buf, *arguments, **options)  # type: ignore[misc]


def _parse_tar_header(
    parse: Callable[..., tarfile.TarInfo], buf: bytes, *arguments: Any, **options: Any
) -> tarfile.TarInfo:
    try:
        header = parse(buf, *arguments, **options)
    except tarfile.HeaderError as error:
        if len(buf) == tarfile.BLOCKSIZE and not any(buf):
            raise
        raise EOFError(error) from error
    if header.size < 0 or (header.size > MAX_TAR_HEADER_BYTES and not header.isfile()):
        raise EOFError(f"a tar header has the invalid size {header.size}")
    return header


def _iterate_tar_members(file: BinaryIO, budget: ExtractionBudget) -> Iterator[Member]:
    with _translate_header_errors():
        archive = tarfile.TarFile(fileobj=file, tarinfo=_TarHeader)
    with archive:
        for entry in iter(_translate_header_errors()(archive.next), None):
            budget.consume_bytes(max(entry.size, 0), 1)
            if entry.isfile():
                content = cast(BinaryIO, archive.extractfile(entry))
                yield Member(entry.name.removeprefix("./"), partial(buffer_if_small, content))


def _iterate_mail_members(
    attachments: Iterator[Attachment], budget: ExtractionBudget
) -> Iterator[Member]:
    for attachment in attachments:
        budget.consume_bytes(0, 1)
        yield Member(attachment.name, attachment.open, attachment.is_media)
