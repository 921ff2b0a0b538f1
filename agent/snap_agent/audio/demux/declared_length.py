"""Read the length that a header declares, where FFmpeg replaces it by the length that it finds.

FFmpeg discards an MP3's Xing header on a pipe, and limits the other formats here to the file size.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from snap_agent.audio.containers import RandomAccessFile, StreamBuffer

# Writers that cannot seek declare 0, or a value near the maximum of the field.
MIN_PLACEHOLDER_SIZE_32, MIN_PLACEHOLDER_SIZE_64 = 0x7000_0000, 1 << 48
MAX_METADATA_BYTES = 1 << 16
MAX_CAF_CHUNKS = 64
CAF_HEADER_BYTES, CAF_CHUNK_HEADER_BYTES = 8, 12
ID3_HEADER_BYTES = 10
MP3_HEADER_BYTES = 54  # a frame header, the longest side information, and a VBRI header
MPEG1_SAMPLE_RATES = (44_100, 48_000, 32_000)

_ASF_SIGNATURE = bytes.fromhex("3026b2758e66cf11")
# The File Properties object: GUID, object size, file id, file size.
_ASF_SIZE = re.compile(rb"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}(.{8})", re.DOTALL)
_FLV_SIZE = re.compile(rb"\x08filesize\0(.{8})", re.DOTALL)
_MP3_FRAME_COUNT = re.compile(
    rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{11,36}?(?:(?:Xing|Info)\0\0\0[\1\3\5\7\t\v\r\x0f]|VBRI.{10})"
    rb"(.{4})",
    re.DOTALL,
)

_Content = RandomAccessFile | StreamBuffer


@dataclass(frozen=True, slots=True)
class DeclaredLength:
    """Each field is 0 if the header does not declare it."""

    size: int = 0  # a complete file has at least this many bytes
    duration_s: float = 0.0


def parse_declared_length(content: _Content) -> DeclaredLength:
    """Return the length in the header of `content`. Reads no further than the header."""
    try:
        size = _parse_size(content)
        duration_s = _parse_mp3_duration(content)
    except struct.error:  # the header itself is truncated, which the demuxer reports
        return DeclaredLength()
    return DeclaredLength(int(size) if 0 < size < MIN_PLACEHOLDER_SIZE_64 else 0, duration_s)


def iter_caf_chunks(content: _Content) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name, start offset and end offset of each chunk, up to the audio data.

    A data chunk of undeclared size has an end offset of 0.
    """
    start = CAF_HEADER_BYTES
    for _ in range(MAX_CAF_CHUNKS):
        if len(header := content[start : start + CAF_CHUNK_HEADER_BYTES]) < CAF_CHUNK_HEADER_BYTES:
            return
        name, size = struct.unpack(">4sq", header)
        end = start + CAF_CHUNK_HEADER_BYTES + size if size >= 0 else 0
        yield name, start, end
        if name == b"data" or not end:
            return
        start = end


def _parse_size(content: _Content) -> float:
    head = content[:12]
    if head.startswith(b"caff"):
        return max((end for name, _, end in iter_caf_chunks(content) if name == b"data"), default=0)
    if head.startswith(b"riff"):  # Wave64
        return _read_integer(content, 16, "<Q")
    if head.startswith(b"RIFF") and head.endswith(b"AVI "):
        size = _read_integer(content, 4, "<I")
        return 8 + size if size < MIN_PLACEHOLDER_SIZE_32 else 0
    if head.startswith(b".snd"):
        size = _read_integer(content, 8, ">I")
        return _read_integer(content, 4, ">I") + size if size < MIN_PLACEHOLDER_SIZE_32 else 0
    if head.startswith(b".SoX"):  # 32-bit samples
        return _read_integer(content, 4, "<I") + 4 * _read_integer(content, 8, "<Q")
    if head.startswith(_ASF_SIGNATURE):
        match = _ASF_SIZE.search(
            content[: min(_read_integer(content, 16, "<Q"), MAX_METADATA_BYTES)]
        )
        return int.from_bytes(match[1], "little") if match else 0
    if head.startswith(b"FLV"):  # the first tag has the metadata
        tag_end = 24 + int.from_bytes(content[14:17])
        match = _FLV_SIZE.search(content[: min(tag_end, MAX_METADATA_BYTES)])
        return float(struct.unpack(">d", match[1])[0]) if match else 0
    return 0


def _parse_mp3_duration(content: _Content) -> float:
    start = 0
    if (tag := content[:ID3_HEADER_BYTES]).startswith(b"ID3"):  # its size has 7 bits per byte
        start = ID3_HEADER_BYTES + sum(byte << 7 * index for index, byte in enumerate(tag[:5:-1]))
    elif not tag.startswith(b"\xff"):
        return 0.0
    header = content[start : start + MP3_HEADER_BYTES]
    if not (match := _MP3_FRAME_COUNT.match(header)) or (rate_index := header[2] >> 2 & 3) == 3:
        return 0.0
    # MPEG-2 and MPEG-2.5 have half the samples per frame, at a half and a quarter of the rate.
    is_mpeg25 = not header[1] & 0x10
    return int.from_bytes(match[1]) * 1152 * (1 + is_mpeg25) / MPEG1_SAMPLE_RATES[rate_index]


def _read_integer(content: _Content, offset: int, layout: str) -> int:
    return int(struct.unpack(layout, content[offset : offset + struct.calcsize(layout)])[0])
