"""Split WAV data into segments: unfinalized, concatenated, or with a header on every chunk.

Files and streams share the header parser, so both yield the same samples.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, cast

from snap_agent.audio.containers import (
    ContainerSegment,
    FileSlice,
    RandomAccessFile,
    RawEncoding,
    RawFormat,
    StreamBuffer,
    open_container,
)
from snap_agent.audio.demux.declared_length import MIN_PLACEHOLDER_SIZE_32, MIN_PLACEHOLDER_SIZE_64
from snap_agent.audio.resample import check_format
from snap_agent.errors import InputError

# Each packet costs one Python call, and FFmpeg's default packets are far smaller.
LARGE_PACKET_OPTIONS = {"max_size": "16384", "max_probe_packets": "1"}
WAV_SIGNATURE = re.compile(rb"(?:RIF[FX]|RF64)....WAVE", re.DOTALL)
WAV_HEADER = re.compile(WAV_SIGNATURE.pattern + rb"[\w ]{4}", re.DOTALL)
WAV_HEADER_BYTES = 16
FORMAT_CHUNK_BYTES = 40  # of WAVE_FORMAT_EXTENSIBLE
EXTENSIBLE_FORMAT_TAG = 0xFFFE
BIG_ENDIAN_ENCODINGS = {  # by (format tag, bits per sample)
    **{(1, bits): f"s{bits}be" for bits in (16, 24, 32)},
    **{(3, bits): f"f{bits}be" for bits in (32, 64)},
    **{(1, 8): "u8", (6, 8): "alaw", (7, 8): "mulaw"},
}

_Content = RandomAccessFile | StreamBuffer
_ByteOrder = Literal["little", "big"]


@dataclass(frozen=True, slots=True)
class _WavHeader:
    byte_order: _ByteOrder
    format_chunk: bytes
    data_start: int
    data_end: int | None  # None if the header declares no size, or a placeholder

    def compute_missing_s(self, end_offset: int) -> float | None:
        """Return the duration declared beyond `end_offset`, or None if there is none."""
        missing_bytes = (self.data_end or 0) - end_offset
        byte_rate = int.from_bytes(self.format_chunk[8:12], self.byte_order)
        return missing_bytes / byte_rate if missing_bytes > 0 and byte_rate else None

    def get_raw_format(self) -> RawFormat | None:
        """Return the sample format of a RIFX file, which FFmpeg would read as little-endian."""
        if self.byte_order == "little":
            return None
        if len(self.format_chunk) < 16:
            raise InputError("its big-endian WAV header has no complete fmt chunk")
        format_tag, channel_count, sample_rate, bits = struct.unpack_from(
            ">HHI6xH", self.format_chunk
        )
        if format_tag == EXTENSIBLE_FORMAT_TAG:  # the subformat GUID starts with the real tag
            format_tag = max(self.format_chunk[24:28], default=0)
        if (format_tag, bits) not in BIG_ENDIAN_ENCODINGS:
            raise InputError("it is a compressed big-endian WAV; convert it with sox")
        check_format(sample_rate, channel_count)
        encoding = cast(RawEncoding, BIG_ENDIAN_ENCODINGS[format_tag, bits])
        return RawFormat(encoding, sample_rate, channel_count)


def iter_wav_segments(content: RandomAccessFile) -> Iterator[ContainerSegment]:
    """Yield one segment for each WAV header in the seekable `content`."""
    start = 0
    while start < content.size:
        header = _parse_header(content, start)
        trailer_end = _find_trailer_end(content, header)
        end = content.find_pattern(WAV_HEADER, trailer_end or header.data_end or header.data_start)
        if raw_format := header.get_raw_format():
            data_end = min(header.data_end or end, end) if trailer_end else end
            container = open_container(
                FileSlice(content.file, min(header.data_start, data_end), data_end), raw_format
            )
        else:
            container = open_container(
                FileSlice(content.file, start, end),
                None,
                ignore_length=str(int(trailer_end is None)),
                **LARGE_PACKET_OPTIONS,
            )
        yield ContainerSegment(container, header.compute_missing_s(content.size))
        start = end


class WavStreamSegment:
    """A file object for one WAV in a stream. It ends with that WAV's audio data."""

    def __init__(self, buffer: StreamBuffer, start: int) -> None:
        """Parse the header at offset `start`. Raises InputError for an unsupported RIFX format."""
        self._buffer, self._header = buffer, _parse_header(buffer, start)
        self.raw_format = self._header.get_raw_format()
        self.offset = self._header.data_start if self.raw_format else start
        self._has_undeclared_data = self._has_ended = False

    @property
    def missing_s(self) -> float | None:
        """After `read` has returned b"": the declared duration that never arrived."""
        return self._header.compute_missing_s(self.offset)

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes, blocking until at least one is available."""
        declared_end = self._header.data_end or self._header.data_start
        if self.offset < declared_end:
            data = self._buffer.read_at(self.offset, min(size, declared_end - self.offset))
            self.offset += len(data)
            return data
        if not (self._has_undeclared_data or self._has_ended):
            if trailer_end := _find_trailer_end(self._buffer, self._header):
                self.offset, self._has_ended = trailer_end, True
                while self._read_until_next_header(size):
                    pass
            self._has_undeclared_data = not trailer_end
        return b"" if self._has_ended else self._read_until_next_header(size)

    def _read_until_next_header(self, size: int) -> bytes:
        data = self._buffer.read_at(self.offset, size + WAV_HEADER_BYTES, WAV_HEADER_BYTES + 1)
        if match := WAV_HEADER.search(data):
            data = data[: match.start()]
        elif len(data) > WAV_HEADER_BYTES:  # the last bytes may be the start of a header
            data = data[:-WAV_HEADER_BYTES]
        self.offset += min(size, len(data))
        return data[:size]


def _parse_header(content: _Content, start: int) -> _WavHeader:
    """Walk the chunks from `start` to the data chunk, or to the first malformed one."""
    byte_order: _ByteOrder = "big" if content[start : start + 4] == b"RIFX" else "little"
    offset, format_chunk, rf64_size = start + 12, b"", 0
    while chunk := _parse_chunk_header(content, offset, byte_order):
        name, size = chunk
        offset += 8
        if name == b"data":
            size = rf64_size or (size if size < MIN_PLACEHOLDER_SIZE_32 else 0)
            return _WavHeader(byte_order, format_chunk, offset, offset + size if size else None)
        if name == b"ds64":
            rf64_size = int.from_bytes(content[offset + 8 : offset + 16], byte_order)
            rf64_size *= rf64_size < MIN_PLACEHOLDER_SIZE_64
        if name == b"fmt ":
            format_chunk = content[offset : offset + min(size, FORMAT_CHUNK_BYTES)]
        offset = _skip_padding(content, offset + size, size)
    if byte_order == "big":
        raise InputError("its big-endian WAV header has no data chunk")
    return _WavHeader(byte_order, format_chunk, offset, None)


def _find_trailer_end(content: _Content, header: _WavHeader) -> int | None:
    """Return the offset after the metadata chunks that follow the audio data.

    Returns None if the declared size is missing or stale, so that the audio continues until the
    next WAV header. A size is stale if the recorder exited before it updated the header.
    """
    if header.data_end is None:
        return None
    offset = _skip_padding(content, header.data_end, header.data_end - header.data_start)
    while chunk := _parse_chunk_header(content, offset, header.byte_order):
        name, size = chunk
        if name == b"data" or not content[offset + 7 + size : offset + 8 + size]:
            break
        offset = _skip_padding(content, offset + 8 + size, size)
    following = content[offset : offset + WAV_HEADER_BYTES]
    is_end = not following or following[:3] in (b"TAG", b"ID3") or WAV_HEADER.match(following)
    return offset if is_end else None


def _parse_chunk_header(
    content: _Content, offset: int, byte_order: _ByteOrder
) -> tuple[bytes, int] | None:
    """Return the name and size of the chunk at `offset`, or None if no chunk starts there."""
    header = content[offset : offset + 8]
    if len(header) == 8 and re.match(rb"(?!RIF[FX]|RF64)[\w ]{4}", header):
        return header[:4], int.from_bytes(header[4:], byte_order)
    return None


def _skip_padding(content: _Content, offset: int, chunk_size: int) -> int:
    """Return the offset after the pad byte of an odd-sized chunk, which some writers omit."""
    return offset + int(chunk_size % 2 == 1 and content[offset : offset + 1] == b"\0")
