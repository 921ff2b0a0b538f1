"""One stream's audio as a WAV file that is valid after every write.

The samples are the float32 values that the pipeline received, so `snap-model adapt` sees no storage
codec, not even quantization noise.
"""

import errno
import os
import shutil
import struct
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from snap_agent.events import Alert, Event, Gap, GapReason, Origin, Score, Skipped, Start
from snap_agent.storage import OWNER_ONLY_MODE
from snap_agent.units import SAMPLE_RATE, Float32Array

HEADER_BYTES, SAMPLE_BYTES = 44, 4
MAX_WAV_BYTES = 4_000_000_000  # RIFF sizes have 32 bits
MAX_STORED_GAP_SAMPLES = 5 * SAMPLE_RATE
MIN_FREE_BYTES = 200_000_000  # left for the history and the other outputs

Content = Path | bytearray  # a WAV file, or its bytes


@dataclass
class StreamTrace:
    """What a view needs besides the summary and the samples. The field names are stored."""

    codec: str = ""
    sample_rate: int = SAMPLE_RATE
    # (sample in the stream, sample in the file) at the start and after each shortened gap.
    jumps: list[tuple[int, int]] = field(default_factory=list)
    scores: list[tuple[float, float, float, int]] = field(default_factory=list)
    gaps: list[tuple[float, float, GapReason]] = field(default_factory=list)
    skipped: list[tuple[float, float, str, str | None]] = field(default_factory=list)
    alerts: list[tuple[float, float, float, str | None, int]] = field(default_factory=list)

    def add_event(self, event: Event) -> None:
        match event:
            case Start():
                self.codec, self.sample_rate = event.codec, event.sample_rate
            case Score():
                p_synthetic = round(event.p_synthetic, 3)
                self.scores.append((event.start_s, event.end_s, p_synthetic, event.speaker))
            case Gap():
                self.gaps.append((event.start_s, event.end_s, event.reason))
            case Skipped():
                self.skipped.append((event.start_s, event.end_s, event.reason, event.prompt))
            case Alert():
                self.alerts.append(
                    (event.start_s, event.end_s, event.p_synthetic, event.generator, event.speaker)
                )

    def create_events(self, origin: Origin) -> list[Event]:
        """Return the Start event, then the others grouped by type."""
        return [
            Start(origin, self.codec, self.sample_rate),
            *(Score(origin, *row[:3], speaker=row[3]) for row in self.scores),
            *(Gap(origin, *row) for row in self.gaps),
            *(Skipped(origin, *row) for row in self.skipped),
            *(Alert(origin, *row[:4], speaker=row[4]) for row in self.alerts),
        ]


@dataclass(frozen=True)
class StoredAudio:
    content: Content
    trace: StreamTrace

    def map_samples(self) -> Float32Array:
        """Return the samples written so far, without reading them. Raises OSError."""
        if isinstance(self.content, bytearray):
            return np.frombuffer(self.content, np.float32, offset=HEADER_BYTES)
        sample_count = (self.content.stat().st_size - HEADER_BYTES) // SAMPLE_BYTES
        if sample_count <= 0:
            return np.empty(0, np.float32)
        return np.asarray(np.memmap(self.content, np.float32, "r", HEADER_BYTES, (sample_count,)))

    def list_segments(self, samples: Float32Array) -> list[tuple[int, Float32Array]]:
        """Split the result of `map_samples` into (sample in the stream, contiguous samples)."""
        jumps = self.trace.jumps
        ends = [file_sample for _, file_sample in jumps[1:]] + [len(samples)]
        return [
            (stream_sample, samples[start:end])
            for (stream_sample, start), end in zip(jumps, ends, strict=False)
        ]


class Recording:
    """Buffers a stream's samples and appends them to `content`. Not thread-safe."""

    def __init__(self, content: Content, max_bytes: int) -> None:
        self.audio = StoredAudio(content, StreamTrace())
        self.size = 0  # bytes written, with the header
        self._max_bytes = min(max_bytes, MAX_WAV_BYTES)
        self._chunks: deque[tuple[int, Float32Array]] = deque()
        self._end_sample = 0  # in the stream, of what was written

    @property
    def buffered_s(self) -> float:
        """The time from the first buffered chunk to the last."""
        return (self._chunks[-1][0] - self._chunks[0][0]) / SAMPLE_RATE if self._chunks else 0

    def add_samples(self, start_sample: int, samples: Float32Array) -> None:
        self._chunks.append((start_sample, samples.astype(np.float32)))

    def trim_buffer(self, max_s: float) -> None:
        """Drop the oldest chunks until `buffered_s` is at most `max_s`."""
        while self.buffered_s > max_s:
            self._chunks.popleft()

    def flush(self) -> None:
        """Write the buffer. Raises OSError, and the buffered audio then becomes a gap."""
        chunks, self._chunks = self._chunks, deque()
        size, end_sample = self.size or HEADER_BYTES, self._end_sample
        parts: list[bytes] = []
        jumps = []
        for start_sample, samples in chunks:
            is_first = size == HEADER_BYTES
            gap_samples = 0 if is_first else max(start_sample - end_sample, 0)
            silence = bytes(SAMPLE_BYTES * min(gap_samples, MAX_STORED_GAP_SAMPLES))
            size += len(silence)
            if is_first or gap_samples > MAX_STORED_GAP_SAMPLES:
                jumps.append((start_sample, (size - HEADER_BYTES) // SAMPLE_BYTES))
            parts += silence, samples.tobytes()
            size, end_sample = size + samples.nbytes, start_sample + len(samples)
        if size > self._max_bytes:
            message = f"one call's audio exceeds the limit of {self._max_bytes / 1e6:g} MB"
            raise OSError(errno.EFBIG, message)
        if parts:
            self._append_data(b"".join(parts), size)
            self.size, self._end_sample = size, end_sample
            self.audio.trace.jumps += jumps

    def _append_data(self, data: bytes, new_size: int) -> None:
        content, header = self.audio.content, build_wav_header(new_size - HEADER_BYTES)
        if isinstance(content, bytearray):
            content[:HEADER_BYTES] = header
            content += data
            return
        if shutil.disk_usage(content.parent).free < MIN_FREE_BYTES + len(data):
            raise OSError(errno.ENOSPC, f"the disk has under {MIN_FREE_BYTES / 1e6:g} MB free")
        if not self.size:
            content.touch(OWNER_ONLY_MODE)
        # Opened for each write, because a capture can hold more calls than there are descriptors.
        with content.open("r+b", buffering=0) as file:
            file.seek(self.size or HEADER_BYTES)
            if file.write(data) < len(data):
                file.truncate(self.size)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            file.seek(0)
            file.write(header)


def build_wav_header(data_bytes: int) -> bytes:
    """Return the header for `data_bytes` of mono IEEE float samples at SAMPLE_RATE."""
    return struct.pack(
        "<4sI8sIHHIIHH4sI",
        *(b"RIFF", data_bytes + HEADER_BYTES - 8, b"WAVEfmt ", 16),
        *(3, 1, SAMPLE_RATE, SAMPLE_RATE * SAMPLE_BYTES, SAMPLE_BYTES, 8 * SAMPLE_BYTES),
        *(b"data", data_bytes),
    )
