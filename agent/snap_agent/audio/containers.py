"""Open a recording with PyAV, without letting its name or content refer to other files."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

import av
from av.container import InputContainer

RawEncoding = Literal[
    "s16le", "s16be", "s24le", "s32le", "f32le", "u8", "mulaw", "alaw", "g722", "gsm",
    "g723", "g726", "g726be", "g726le", "g729", "ilbc", "vox",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class RawFormat:
    """The encoding, sample rate in Hz and channel count of headerless audio."""

    encoding: RawEncoding
    sample_rate: int
    channels: int = 1


_ENCODINGS_NAMED_AS_SUFFIX: tuple[RawEncoding, ...] = ("g726be", "g726le", "g729", "ilbc", "vox")
# The suffixes of Asterisk and SoX. The format of .raw and .pcm depends on the recorder.
RAW_FORMATS_BY_SUFFIX = {
    **dict.fromkeys([".ulaw", ".ul", ".mulaw", ".mu", ".pcmu"], RawFormat("mulaw", 8000)),
    **dict.fromkeys([".alaw", ".al", ".pcma"], RawFormat("alaw", 8000)),
    **dict.fromkeys([".sln", ".slin"], RawFormat("s16le", 8000)),
    **{f".sln{khz}": RawFormat("s16le", khz * 1000) for khz in (12, 16, 24, 32, 48, 96, 192)},
    ".sln44": RawFormat("s16le", 44_100),
    ".g722": RawFormat("g722", 16_000),
    ".gsm": RawFormat("gsm", 8000),
    **dict.fromkeys([".g723", ".g7231", ".g723_1"], RawFormat("g723", 8000)),
    **{f".g726{kbps}": RawFormat("g726", 8000) for kbps in ("", "-16", "-24", "-32", "-40")},
    **{f".{name}": RawFormat(name, 8000) for name in _ENCODINGS_NAMED_AS_SUFFIX},
}
AMBIGUOUS_SUFFIXES = (".raw", ".pcm")
SEARCH_CHUNK_BYTES, MAX_PATTERN_BYTES = 1 << 16, 64

# Excludes playlists, and the formats whose probes accept random bytes.
_ALLOWED_FORMATS = (
    "wav,w64,aiff,caf,au,flac,mp3,aac,loas,ogg,mov,matroska,amr,asf,avi,flv,mpegts,mpeg,"
    "ac3,eac3,wv,ape,tta,nistsphere,voc,dss,mxf,rm,sox,ircam,qcp,ilbc,bit"
)
# Before version 19, PyAV rejects tags that are not UTF-8 by default.
_METADATA_OPTIONS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
)


@dataclass(frozen=True, slots=True)
class ContainerSegment:
    """One open container of a file, which may consist of several concatenated ones."""

    container: InputContainer
    # If it is known to be truncated: the declared seconds that are missing, or 0 if undeclared.
    missing_s: float | None = None
    is_complete_file: bool = False  # if True, ending inside a packet means truncation
    # Expected byte offsets of the first and last packets, for formats that declare no duration.
    packet_offset_range: tuple[int, int] | None = None
    declared_s: float = 0.0  # if FFmpeg does not report the declared duration
    # Called after the last packet: whether the input is shorter than its header declares.
    has_missing_bytes: Callable[[], bool] = bool


def open_container(file: Any, raw: RawFormat | None, **options: str) -> InputContainer:
    """Return a demuxer for the file object `file`, with the format `raw` or else by probing.

    Raises `av.FFmpegError` if the format is not recognized.
    """
    # With a file object and no protocols, FFmpeg cannot open a path or URL in the content.
    options["protocol_whitelist"] = "none"
    if raw is None:
        options["format_whitelist"] = _ALLOWED_FORMATS
    elif raw.encoding not in ("g722", "gsm"):
        options |= {"sample_rate": str(raw.sample_rate), "ch_layout": f"{raw.channels}c"}
    demuxer = raw.encoding if raw else None
    container: InputContainer = av.open(
        file, "r", demuxer, container_options=options, **_METADATA_OPTIONS
    )
    return container


class FileSlice:
    """A byte range of a file. It has no name, so FFmpeg cannot probe it by extension."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self._file, self._start, self._end = file, start, end
        file.seek(start)

    def read(self, size: int) -> bytes:
        return self._file.read(max(0, min(size, self._end - self._file.tell())))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = (self._start, self._file.tell(), self._end)[whence] + offset
        if not self._start <= target < 2**48:  # a corrupt header can hold any offset
            return -1
        return self._file.seek(target) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start


class RandomAccessFile:
    """Slice access to the bytes of a seekable file."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.file, self.size = file, size

    def __getitem__(self, span: slice) -> bytes:
        start = span.start or 0
        if start >= self.size:
            return b""
        self.file.seek(start)
        return self.file.read(min(span.stop, self.size) - start)

    def find_pattern(self, pattern: re.Pattern[bytes], start: int) -> int:
        """Return the offset of the first match from `start` on, or `size` if there is none.

        A match must be at most `MAX_PATTERN_BYTES` long.
        """
        for offset in range(start, self.size, SEARCH_CHUNK_BYTES):
            if match := pattern.search(
                self[offset : offset + SEARCH_CHUNK_BYTES + MAX_PATTERN_BYTES]
            ):
                return offset + match.start()
        return self.size


class StreamBuffer:
    """Bounded lookahead by absolute offset into a stream that cannot seek."""

    READ_BYTES = 1 << 16
    MAX_LOOKAHEAD_BYTES = 1 << 24

    def __init__(self, read: Callable[[int], bytes]) -> None:
        """`read(size)` blocks until it has at least one byte, and returns b"" at the end."""
        self.is_rewindable = True  # if False, `read_at` frees the bytes before its offset
        self._read, self._data, self._start, self._has_ended = read, bytearray(), 0, False

    def __getitem__(self, span: slice) -> bytes:
        """Block until `span` has arrived. Bytes beyond the lookahead limit are left out."""
        stop = span.stop - self._start
        if stop <= self.MAX_LOOKAHEAD_BYTES:
            self._fill_buffer(stop)
        return bytes(self._data[(span.start or 0) - self._start : stop])

    def read_at(self, offset: int, size: int, min_size: int = 1) -> bytes:
        """Return up to `size` bytes at `offset`, and fewer than `min_size` only at the end."""
        if not self.is_rewindable:
            freed_size = min(offset - self._start, len(self._data))
            del self._data[:freed_size]
            self._start += freed_size
        index = offset - self._start
        self._fill_buffer(index + min_size)
        return bytes(self._data[index : index + size])

    def _fill_buffer(self, size: int) -> None:
        while len(self._data) < size and not self._has_ended:
            data = self._read(self.READ_BYTES)
            self._data += data
            self._has_ended = not data


class StreamCursor:
    """A file object that reads `header`, and then a `StreamBuffer` from `offset`."""

    def __init__(self, buffer: StreamBuffer, header: bytes = b"", offset: int = 0) -> None:
        self._buffer, self._header, self._offset = buffer, header, offset

    def read(self, size: int) -> bytes:
        if self._header:
            data, self._header = self._header[:size], self._header[size:]
            return data
        data = self._buffer.read_at(self._offset, size)
        self._offset += len(data)
        return data

    def skip_to(self, offset: int) -> bool:
        """Discard the bytes before `offset`. Return False if the stream ends earlier."""
        while self._offset < offset and self.read(StreamBuffer.READ_BYTES):
            pass
        return self._offset >= offset
