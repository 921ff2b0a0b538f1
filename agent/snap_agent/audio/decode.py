"""Decode a container's audio tracks to float samples, and report missing audio as gaps."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, cast

import av
import numpy as np
from numpy.typing import NDArray

from snap_agent.audio.containers import ContainerSegment
from snap_agent.errors import InputError
from snap_agent.events import GapReason
from snap_agent.units import Float32Array

CHUNK_S = 1.0  # frames are batched, because each chunk has a fixed cost in the pipeline
UNKNOWN_CODEC = "unknown"  # of a track for which FFmpeg has no decoder
TIMESTAMP_JITTER_S = 0.05
MAX_TIMESTAMP_JUMP_S = 86_400  # a larger jump is a clock reset, not elapsed time
MAX_FRAMING_BYTES = 300  # container overhead between two packets: an Ogg page header
CORRUPTION_WINDOW_S = 2.0  # a timestamp jump this soon after corruption is attributed to it
AMR_SILENCE_BYTES = 6  # frames up to this size are DTX silence, which FFmpeg rejects
# Codec delay and padding make an intact file's declared duration differ by up to this.
DURATION_TOLERANCE_S = 0.3
# In other formats FFmpeg estimates the duration from the bit rate or the last timestamp.
_FORMATS_WITH_DURATION = {
    "flac",
    "aiff",
    "mov",
    "matroska",
    "mp3",
    "wv",
    "ape",
    "tta",
    "nistsphere",
}


@dataclass(frozen=True, slots=True)
class AudioChunk:
    """Consecutive samples of one track. `track` is its zero-based index among audio tracks."""

    track: int
    codec: str
    samples: Float32Array  # [samples, channels]
    sample_rate: int
    track_count: int = 1  # decodable tracks in the recording

    @property
    def duration_s(self) -> float:
        return len(self.samples) / self.sample_rate


@dataclass(frozen=True, slots=True)
class AudioGap:
    """An interval of one track without audio. `duration_s` is 0 if unknown."""

    track: int
    codec: str
    duration_s: float
    reason: GapReason | Literal["paused"] | None  # None if no packets were written, as in a mute


def decode_segment(
    segment: ContainerSegment, chunk_s: float = CHUNK_S
) -> Iterator[AudioChunk | AudioGap]:
    """Yield the audio of every track in chunks of about `chunk_s`, and a gap for each loss.

    A track without a decoder, or without audio, yields only gaps. Closes the container.
    Raises `InputError` if it has no audio track.
    """
    with segment.container as container:
        if not container.streams.audio:
            raise InputError("it has no audio track")
        tracks: dict[int, _TrackDecoder] = {}
        for number, stream in enumerate(container.streams.audio):
            if stream.codec_context is None:
                duration_s = float((stream.duration or 0) * (stream.time_base or 0))
                yield AudioGap(number, UNKNOWN_CODEC, duration_s, GapReason.UNREADABLE_FROM_HERE)
            else:
                tracks[stream.index] = _TrackDecoder(number, stream, chunk_s)
        reason, is_truncated = GapReason.TRUNCATED_FILE, segment.missing_s is not None
        ends_in_packet, offsets = False, _PacketOffsets(*segment.packet_offset_range or ())
        try:
            for packet in container.demux():
                if offsets.detect_corruption(packet):
                    for track in tracks.values():
                        track.mark_corrupt()
                if (index := cast(av.AudioStream, packet.stream).index) in tracks:
                    ends_in_packet = packet.is_corrupt if packet.size else ends_in_packet
                    yield from tracks[index].decode_packet(packet)
        except av.FFmpegError:
            reason, is_truncated = GapReason.UNREADABLE_FROM_HERE, True
        except IndexError:  # from PyAV 15, for the extra stream that a truncated FLV tag creates
            is_truncated = True
        if not (is_truncated or offsets.has_reached_last):
            reason, is_truncated = GapReason.UNREADABLE_FROM_HERE, True
        is_truncated = is_truncated or segment.has_missing_bytes()
        for track in tracks.values():
            yield from track.flush()
            missing_s = segment.missing_s or _compute_missing_duration(segment, track)
            if missing_s or is_truncated or (ends_in_packet and segment.is_complete_file):
                is_corrupt = container.format.name == "ogg" and not is_truncated
                yield track.create_gap(missing_s, GapReason.DAMAGED_AUDIO if is_corrupt else reason)
            elif not track.covered_s:
                yield track.create_gap(0, None)


def convert_to_float32(samples: NDArray[Any]) -> Float32Array:
    """Return `samples` as float32, with integer types scaled to [-1, 1)."""
    if samples.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return samples.astype(np.float32, copy=False)
    half_range = 2.0 ** (8 * samples.dtype.itemsize - 1)
    scaled = samples.astype(np.float32) / np.float32(half_range)
    return scaled - 1 if samples.dtype.kind == "u" else scaled


def get_frame_samples(frame: av.AudioFrame) -> NDArray[Any]:
    """Return the samples of `frame` as [samples, channels], in the decoder's dtype."""
    if frame.format.name == "s64":  # not supported by to_ndarray
        value_count = frame.samples * frame.layout.nb_channels
        return np.frombuffer(bytes(frame.planes[0]), np.int64, value_count).reshape(
            frame.samples, -1
        )
    samples = frame.to_ndarray()
    return samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1)


class _PacketOffsets:
    """Detects bytes that the demuxer skipped, which distinguishes corruption from a mute."""

    def __init__(self, first_offset: int | None = None, last_offset: int = 0) -> None:
        self._offset, self._last_offset = (
            first_offset,
            last_offset,
        )  # packets of one page share their position
        self._size = 0

    @property
    def has_reached_last(self) -> bool:
        return (self._offset or 0) >= self._last_offset

    def detect_corruption(self, packet: Any) -> bool:
        has_skipped_bytes = False
        if packet.pos not in (None, self._offset):
            has_skipped_bytes = (
                packet.pos > (self._offset or packet.pos) + self._size + MAX_FRAMING_BYTES
            )
            self._offset, self._size = packet.pos, 0
        self._size += packet.size
        return bool(has_skipped_bytes or packet.is_corrupt)


class _TrackDecoder:
    def __init__(self, number: int, stream: av.AudioStream, chunk_s: float) -> None:
        self.stream = stream
        self.covered_s = 0.0  # decoded, or reported as lost
        self._number, self._chunk_s = number, chunk_s
        self._codec = stream.codec_context.codec.canonical_name
        self._buffer: list[NDArray[Any]] = []
        self._buffered_s = 0.0
        self._format = (0, 0)
        self.next_time_s: float | None = None
        container = cast(av.container.InputContainer, stream.container)
        self._track_count = sum(
            other.codec_context is not None for other in container.streams.audio
        )
        self._container_start_s = (container.start_time or 0) / av.time_base
        self._corrupt_until_s, self._covered_bytes = -1.0, 0
        # Some writers count the padding of the data chunk as data.
        self._max_padding_bytes = 7 if container.format.name == "w64" else 1
        if self._codec == "speex" and stream.codec_context.sample_rate == 16_000:
            stream.codec_context.extradata = None  # with it, PyAV 15 doubles each frame's length
        if self._codec == "flac":
            stream.codec_context.options = {"err_detect": "crccheck+explode"}

    def decode_packet(self, packet: Any) -> Iterator[AudioChunk | AudioGap]:
        try:
            frames = packet.decode()
        except av.FFmpegError:
            duration_s = float((packet.duration or 0) * packet.time_base)
            if (
                self._codec == "mp3" and self._covered_bytes
            ):  # a false sync word consumes valid frames
                duration_s = packet.size * (self.covered_s + self._buffered_s) / self._covered_bytes
            self._covered_bytes += packet.size
            if self.next_time_s is not None:
                self.next_time_s += duration_s
            if self._codec.startswith("amr") and packet.size <= AMR_SILENCE_BYTES:
                sample_rate = self.stream.codec_context.sample_rate
                yield from self._buffer_samples(
                    np.zeros((round(duration_s * sample_rate), 1), np.float32), sample_rate
                )
            elif packet.size > self._max_padding_bytes:
                yield from self.flush()
                yield self.create_gap(duration_s, GapReason.DAMAGED_AUDIO)
                self.mark_corrupt()
            return
        self._covered_bytes += packet.size
        for frame in frames:
            if not frame.samples:
                continue
            time_s, duration_s = frame.time, frame.samples / frame.sample_rate
            if time_s is not None:
                yield from self._advance_to_timestamp(time_s)
            time_s = self.next_time_s if time_s is None else time_s
            self.next_time_s = None if time_s is None else time_s + duration_s
            yield from self._buffer_samples(get_frame_samples(frame), frame.sample_rate)

    @property
    def is_near_corruption(self) -> bool:
        return self.covered_s <= self._corrupt_until_s

    def mark_corrupt(self) -> None:
        self._corrupt_until_s = self.covered_s + self._buffered_s + CORRUPTION_WINDOW_S

    def _advance_to_timestamp(self, time_s: float) -> Iterator[AudioChunk | AudioGap]:
        if self.next_time_s is None:  # a track may start later than the others
            skipped_s = time_s - self._container_start_s if self._track_count > 1 else 0
            skipped_s = time_s if self._corrupt_until_s > 0 else skipped_s
        else:
            skipped_s = time_s - self.next_time_s
        if skipped_s > TIMESTAMP_JITTER_S:
            yield from self.flush()
            skipped_s *= skipped_s <= MAX_TIMESTAMP_JUMP_S
            yield self.create_gap(
                skipped_s, GapReason.DAMAGED_AUDIO if self.is_near_corruption else None
            )

    def _buffer_samples(self, samples: NDArray[Any], sample_rate: int) -> Iterator[AudioChunk]:
        if (sample_rate, samples.shape[1]) != self._format:
            yield from self.flush()
            self._format = (sample_rate, samples.shape[1])
        self._buffer.append(samples)
        self._buffered_s += len(samples) / sample_rate
        if self._buffered_s >= self._chunk_s:
            yield from self.flush()

    def flush(self) -> Iterator[AudioChunk]:
        if self._buffer:
            samples = convert_to_float32(np.concatenate(self._buffer))
            self.covered_s += self._buffered_s
            self._buffer, self._buffered_s = [], 0.0
            yield AudioChunk(self._number, self._codec, samples, self._format[0], self._track_count)

    def create_gap(self, duration_s: float, reason: GapReason | None) -> AudioGap:
        self.covered_s += duration_s
        return AudioGap(self._number, self._codec, duration_s, reason)


def _compute_missing_duration(segment: ContainerSegment, track: _TrackDecoder) -> float:
    container, stream = segment.container, track.stream
    format_name = container.format.name.split(",")[0]
    # Corruption just before the last Ogg page causes no timestamp jump, so check the duration.
    if format_name not in _FORMATS_WITH_DURATION and not (
        format_name == "ogg" and track.is_near_corruption
    ):
        return 0.0
    if segment.declared_s:
        declared_s = segment.declared_s
    elif stream.duration and stream.time_base:
        declared_s = float(stream.duration * stream.time_base)
    elif len(container.streams) == 1:
        declared_s = (container.duration or 0) / av.time_base
    else:
        return 0.0  # the container's duration may be that of a longer video track
    # Without a Xing header, an MP3's duration is only its size over its first frame's bit rate.
    declared_bytes = declared_s * (stream.codec_context.bit_rate or 0) / 8
    is_estimate = not segment.declared_s and declared_bytes <= 1.01 * (container.size or 0)
    if format_name == "mp3" and is_estimate:
        return 0.0
    # Matroska's duration is where its last frame ends, however late its first began.
    missing_s = declared_s - max(
        track.covered_s, (format_name == "matroska") * (track.next_time_s or 0)
    )
    return missing_s if missing_s > DURATION_TOLERANCE_S else 0.0
