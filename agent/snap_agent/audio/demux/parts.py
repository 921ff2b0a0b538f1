"""Select the demuxer for a file or a stream, and split concatenated recordings into segments."""

import io
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import BinaryIO

import av

from snap_agent.audio.bitstream import BITSTREAM_ENCODINGS, RawBitstream
from snap_agent.audio.containers import (
    AMBIGUOUS_SUFFIXES,
    RAW_FORMATS_BY_SUFFIX,
    ContainerSegment,
    FileSlice,
    RandomAccessFile,
    RawFormat,
    StreamBuffer,
    StreamCursor,
    open_container,
)
from snap_agent.audio.decode import MAX_FRAMING_BYTES
from snap_agent.audio.demux.declared_length import (
    CAF_HEADER_BYTES,
    iter_caf_chunks,
    parse_declared_length,
)
from snap_agent.audio.demux.wav import WAV_SIGNATURE, WavStreamSegment, iter_wav_segments
from snap_agent.audio.file_types import AUDIO_SIGNATURE
from snap_agent.errors import InputError

EMPTY_FILE_MESSAGE = "the file is empty"
SIGNATURE_BYTES = 12
CAF_FORMAT_CHUNKS = (b"desc", b"kuki", b"pakt")
FRAMED_FORMATS = ("aac", "voc")  # every packet declares its size
OGG_HEADER_BYTES = 27  # its last byte is the length of the segment table
# The length of a stream is unknown, and probing it must not delay the first score.
STREAMING_OPTIONS = {"max_probe_packets": "1", "analyzeduration": "100000"}


@dataclass(frozen=True, slots=True)
class Truncation:
    """A stream ended before the end that it declared."""

    missing_s: float  # 0 if unknown


Segment = ContainerSegment | RawBitstream | Truncation


def open_segments(file: BinaryIO, suffix: str, raw: RawFormat | None) -> Iterator[Segment]:
    """Yield the segments of the seekable `file`. Raises InputError or av.FFmpegError."""
    content = RandomAccessFile(file, size := file.seek(0, io.SEEK_END))
    head = content[:SIGNATURE_BYTES]
    if WAV_SIGNATURE.match(head):
        yield from iter_wav_segments(content)
    elif head.startswith(b"OggS"):
        yield from _iter_ogg_segments(file, size)
    elif head[4:8] == b"ftyp":
        for start, end in pairwise([*_find_mp4_offsets(file, size), size]):
            container = open_container(FileSlice(file, start, end), None)
            yield ContainerSegment(container, is_complete_file=True)
    else:
        declared_size = parse_declared_length(content).size
        segment = _open_by_content_or_name(lambda: FileSlice(file, 0, size), head, suffix, raw)
        if isinstance(segment, ContainerSegment):
            segment = replace(segment, has_missing_bytes=lambda: size < declared_size)
        yield segment


def open_streaming_segments(
    read: Callable[[int], bytes], suffix: str, raw: RawFormat | None
) -> Iterator[Segment]:
    """Like `open_segments`, for a pipe or a growing file that is read through `read(size)`."""
    buffer, offset = StreamBuffer(read), 0
    if not WAV_SIGNATURE.match(head := buffer[:SIGNATURE_BYTES]):
        ogg = _OggStreamCursor(buffer) if head.startswith(b"OggS") else None
        if ogg:
            segment: Segment = ContainerSegment(open_container(ogg, None, **STREAMING_OPTIONS))
        else:
            segment = _open_stream(buffer, head, suffix, raw)
        buffer.is_rewindable = False
        yield segment
        if ogg and ogg.has_partial_page:
            yield Truncation(0.0)
        return
    buffer.is_rewindable = False
    while WAV_SIGNATURE.match(buffer[offset : offset + SIGNATURE_BYTES]):
        wav = WavStreamSegment(buffer, offset)
        options = STREAMING_OPTIONS | ({} if wav.raw_format else {"ignore_length": "1"})
        yield ContainerSegment(open_container(wav, wav.raw_format, **options))
        if wav.missing_s:
            yield Truncation(wav.missing_s)
        offset = wav.offset


def resolve_raw_format(suffix: str, raw: RawFormat | None) -> RawFormat | None:
    """Return the format that `suffix` implies, unless `raw` refines it (a .vox at 6 kHz)."""
    implied = RAW_FORMATS_BY_SUFFIX.get(suffix)
    return raw if not implied or (raw and raw.encoding.startswith(implied.encoding)) else implied


def _open_stream(buffer: StreamBuffer, head: bytes, suffix: str, raw: RawFormat | None) -> Segment:
    """Open a stream that is neither WAV nor Ogg."""
    declared, header, offset = parse_declared_length(buffer), b"", 0
    if head.startswith(b"caff"):
        # Apple and libsndfile write a `free` chunk, which FFmpeg can skip only by seeking.
        header, offset = buffer[:CAF_HEADER_BYTES], CAF_HEADER_BYTES
        for name, start, end in iter_caf_chunks(buffer):
            if name in CAF_FORMAT_CHUNKS:
                header += buffer[start:end]
            offset = start
    cursors: list[StreamCursor] = []

    def open_cursor() -> StreamCursor:
        cursors.append(StreamCursor(buffer, header, offset))
        return cursors[-1]

    segment = _open_by_content_or_name(open_cursor, head, suffix, raw, is_streaming=True)
    if not isinstance(segment, ContainerSegment):
        return segment
    return replace(
        segment,
        declared_s=declared.duration_s,
        has_missing_bytes=lambda: not cursors[-1].skip_to(declared.size),
    )


def _open_by_content_or_name(
    open_file: Callable[[], FileSlice | StreamCursor],
    head: bytes,
    suffix: str,
    raw: RawFormat | None,
    is_streaming: bool = False,
) -> Segment:
    """Prefer a container signature in `head` to the raw format that `suffix` or `raw` gives."""
    if not head:
        raise InputError(EMPTY_FILE_MESSAGE)
    raw, options = resolve_raw_format(suffix, raw), STREAMING_OPTIONS if is_streaming else {}
    may_be_raw = raw is not None or suffix in AMBIGUOUS_SUFFIXES
    is_bitstream = raw is not None and raw.encoding in BITSTREAM_ENCODINGS
    # The bytes of these codecs are uniformly distributed, so they often match an MP3 frame header.
    has_signature = AUDIO_SIGNATURE.match(head) and not (is_bitstream and head[0] == 0xFF)
    if has_signature or not may_be_raw:
        try:
            container = open_container(open_file(), None, **options)
            # PCM of undeclared length normally ends in a short packet.
            name = container.format.name
            is_complete_file = name in FRAMED_FORMATS or not (is_streaming or name == "caf")
            return ContainerSegment(container, is_complete_file=is_complete_file)
        except av.FFmpegError:
            if not may_be_raw:
                raise
    if raw is None:
        raise InputError(
            f"a {suffix} file does not declare its format; give --raw-format, --raw-rate and "
            "--raw-channels (Asterisk's .pcm is --raw-format mulaw --raw-rate 8000)"
        )
    if is_bitstream:
        return RawBitstream(open_file().read, raw)
    return ContainerSegment(open_container(open_file(), raw, **options))


def _iter_ogg_segments(file: BinaryIO, size: int) -> Iterator[ContainerSegment]:
    """Yield one segment for each chained logical stream."""
    starts, offset, follows_first_page = [0], 0, True
    # By segment start: the offsets of the first and last pages on which audio packets begin.
    page_ranges: dict[int, tuple[int, int]] = {}

    def extend_page_range() -> None:
        page_ranges[starts[-1]] = page_ranges.get(starts[-1], [offset])[0], offset

    file.seek(0)
    while len(header := file.read(OGG_HEADER_BYTES)) == OGG_HEADER_BYTES and header[:4] == b"OggS":
        is_first_page, is_continued = bool(header[5] & 2), header[5] & 1
        if is_first_page and not follows_first_page:
            starts.append(offset)
        follows_first_page, length = is_first_page, sum(file.read(header[-1]))
        if length and not is_continued and int.from_bytes(header[6:14], "little", signed=True) > 0:
            extend_page_range()
        offset = file.seek(length, io.SEEK_CUR)
    if offset + MAX_FRAMING_BYTES < size:  # data follows a corrupt page header
        extend_page_range()
    for start, end in pairwise([*starts, size]):
        first_page, last_page = page_ranges.get(start, (start, start))
        yield ContainerSegment(
            open_container(FileSlice(file, start, end), None),
            0.0 if end == size < offset else None,
            packet_offset_range=(first_page - start, last_page - start),
        )


class _OggStreamCursor(StreamCursor):
    """Follows the page boundaries, because FFmpeg discards a partial last page silently."""

    def __init__(self, buffer: StreamBuffer) -> None:
        super().__init__(buffer)
        self._next_page_offset: int | None = 0  # None after a corrupt page header

    @property
    def has_partial_page(self) -> bool:
        return self._next_page_offset is not None and self._offset < self._next_page_offset

    def read(self, size: int) -> bytes:
        data = super().read(size)
        while (offset := self._next_page_offset) is not None and offset < self._offset:
            header = self._buffer[offset : offset + OGG_HEADER_BYTES]
            self._next_page_offset = None
            if header.startswith(b"OggS"):
                table_start = offset + OGG_HEADER_BYTES
                table_end = table_start + header[-1]
                self._next_page_offset = table_end + sum(self._buffer[table_start:table_end])
        return data


def _find_mp4_offsets(file: BinaryIO, size: int) -> list[int]:
    """Return the offset of each top-level ftyp box."""
    starts, offset = [0], 0
    while offset + 16 <= size:
        file.seek(offset)
        length, name, long_length = struct.unpack(">I4sQ", file.read(16))
        if name == b"ftyp" and offset:
            starts.append(offset)
        if (length := long_length if length == 1 else length) < 8:
            break
        offset += length
    return starts
