"""Decode a file or a stream to audio chunks and gaps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Protocol

import av
import numpy as np

from snap_agent.audio.bitstream import RawBitstream, decode_bitstream
from snap_agent.audio.containers import RawFormat
from snap_agent.audio.decode import CHUNK_S, AudioChunk, AudioGap, decode_segment
from snap_agent.audio.demux.parts import Segment, Truncation, open_segments, open_streaming_segments
from snap_agent.audio.resample import Resampler
from snap_agent.errors import InputError
from snap_agent.events import GapReason
from snap_agent.storage import open_shared
from snap_agent.units import Float32Array

READ_ERRORS = (InputError, OSError, av.FFmpegError)
NO_AUDIO = "it holds no audio that can be decoded"
STREAMING_CHUNK_S = 0.25


class ByteStream(Protocol):
    def read(self, size: int, /) -> bytes:
        """Return 1 to `size` bytes, or b"" at the end of the stream."""


def read_file(path: Path, raw: RawFormat | None = None) -> Iterator[AudioChunk | AudioGap]:
    """Decode the file at `path`. Raises one of READ_ERRORS."""
    with open_shared(path) as file:
        yield from read_recording(file, path.suffix.lower(), raw)


def read_recording(
    file: BinaryIO, suffix: str, raw: RawFormat | None
) -> Iterator[AudioChunk | AudioGap]:
    """Decode `file`. The lowercase `suffix` and `raw` apply only if it has no header."""
    if file.seekable():
        return _decode_segments(open_segments(file, suffix, raw), CHUNK_S)
    return read_stream(file, raw, suffix)


def read_stream(
    stream: ByteStream, raw: RawFormat | None, suffix: str = ""
) -> Iterator[AudioChunk | AudioGap]:
    """Like `read_recording`, without seeking, in chunks of about STREAMING_CHUNK_S."""
    return _decode_segments(open_streaming_segments(stream.read, suffix, raw), STREAMING_CHUNK_S)


def read_tracks(path: Path) -> list[Float32Array]:
    """Return each track as [samples, channels] at the model's rate. Raises one of READ_ERRORS."""
    resamplers: dict[int, Resampler] = defaultdict(Resampler)
    tracks: dict[int, list[Float32Array]] = defaultdict(list)
    for chunk in read_file(path):
        if isinstance(chunk, AudioChunk):
            samples = np.nan_to_num(chunk.samples)
            tracks[chunk.track] += resamplers[chunk.track].push_samples(samples, chunk.sample_rate)
    if not tracks:
        raise InputError(NO_AUDIO)
    if any(len({array.shape[1] for array in arrays}) > 1 for arrays in tracks.values()):
        raise InputError("its number of channels changes; split the file at that position")
    return [np.concatenate(arrays + resamplers[track].flush()) for track, arrays in tracks.items()]


def read_channels(path: Path) -> list[Float32Array]:
    """Return every channel of every track at the model's rate. Raises InputError."""
    try:
        return [np.ascontiguousarray(channel) for track in read_tracks(path) for channel in track.T]
    except READ_ERRORS as error:
        raise InputError(f"{path}: {describe_read_error(error)}") from error


def read_mono(path: Path) -> Float32Array:
    """Return the channel with the highest variance, including its silence. Raises InputError."""
    channels = read_channels(path)
    return max(channels, key=lambda channel: float(channel.var())) if channels[1:] else channels[0]


def describe_read_error(error: Exception) -> str:
    """Return the message of an `Error` event for one of READ_ERRORS."""
    if isinstance(error, av.FFmpegError):
        return "it is not audio in a known format (if it has no header, give --raw-format)"
    return getattr(error, "strerror", None) or str(error)


def _decode_segments(
    segments: Iterable[Segment], chunk_s: float
) -> Iterator[AudioChunk | AudioGap]:
    codec = None
    for segment in segments:
        if isinstance(segment, RawBitstream):
            yield from decode_bitstream(segment)
        elif not isinstance(segment, Truncation):
            for chunk in decode_segment(segment, chunk_s):
                codec = chunk.codec
                yield chunk
        elif codec:
            yield AudioGap(0, codec, segment.missing_s, GapReason.TRUNCATED_FILE)
