"""Checksums of decoded audio, which show whether two scans of a file read the same samples."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

import numpy as np

from snap_agent.audio.decode import AudioChunk, AudioGap

# By track: the checksum of its first N decoded seconds, as (N, checksum).
Checkpoint = dict[int, tuple[int, int]]


class AudioMismatchError(Exception):
    """A file no longer starts with the audio that was read from it."""


@dataclass
class _TrackChecksums:
    """Independent of how the samples are split into chunks."""

    seconds: list[int] = field(default_factory=list)  # the CRC-32 of each complete second
    partial_crc: int = 0
    partial_sample_count: int = 0
    sample_count: int = 0
    gap_count: int = 0
    sample_format: tuple[int, int] = (0, 0)  # sample rate, channel count

    def add_chunk(self, chunk: AudioChunk | AudioGap) -> None:
        if isinstance(chunk, AudioGap):
            self.gap_count += 1
            self._add_text(f"{chunk.duration_s:.2f} {chunk.reason}")
            return
        samples, sample_rate = np.ascontiguousarray(chunk.samples), chunk.sample_rate
        if (sample_format := (sample_rate, samples.shape[1])) != self.sample_format:
            self.sample_format, self.partial_sample_count = sample_format, 0
            self._add_text(str(sample_format))
        self.sample_count += len(samples)
        while count := min(len(samples), sample_rate - self.partial_sample_count):
            self.partial_crc = zlib.crc32(samples[:count].data, self.partial_crc)
            self.partial_sample_count += count
            samples = samples[count:]
            if self.partial_sample_count == sample_rate:
                self.seconds.append(self.partial_crc)
                self.partial_crc = self.partial_sample_count = 0

    def compute_prefix_crc(self, second_count: int) -> int:
        return zlib.crc32(np.array(self.seconds[:second_count], "<u4").data)

    def count_content_seconds(self) -> int:
        """Return the seconds before a constant tail, such as the unwritten preallocated space."""
        tail = list(takewhile(lambda crc: crc == self.seconds[-1], reversed(self.seconds)))
        # The second before the tail is only partly written.
        return max(0, len(self.seconds) - len(tail) - 1) if len(tail) > 1 else len(self.seconds)

    def _add_text(self, text: str) -> None:
        self.partial_crc = zlib.crc32(text.encode(), self.partial_crc)


class AudioChecksums:
    """The checksums of one scan. One thread adds chunks while another may read checkpoints."""

    def __init__(self) -> None:
        self._tracks: dict[int, _TrackChecksums] = defaultdict(_TrackChecksums)

    def add_chunk(self, chunk: AudioChunk | AudioGap) -> None:
        self._tracks[chunk.track].add_chunk(chunk)

    def create_checkpoint(self, position_s: float | None = None) -> Checkpoint:
        """Return the checksums up to `position_s`; by default, up to each track's constant tail."""
        checkpoint = {}
        for index, track in self._tracks.copy().items():
            limit = track.count_content_seconds() if position_s is None else int(position_s)
            if second_count := min(limit, len(track.seconds)):
                checkpoint[index] = second_count, track.compute_prefix_crc(second_count)
        return checkpoint

    def matches_checkpoint(self, checkpoint: Checkpoint) -> bool:
        """Return whether the audio starts with that of `checkpoint`; False if that is empty."""
        return bool(checkpoint) and all(
            index in self._tracks and self._tracks[index].compute_prefix_crc(second_count) == crc
            for index, (second_count, crc) in checkpoint.items()
        )

    def skip_prefix(
        self, chunks: Iterable[AudioChunk | AudioGap]
    ) -> Iterator[AudioChunk | AudioGap]:
        """Yield what follows the audio added so far in `chunks`, a second decoding of the file.

        Raises AudioMismatchError unless `chunks` starts with exactly that audio.
        """
        unverified = {
            index: (replace(track, seconds=track.seconds.copy()), _TrackChecksums())
            for index, track in self._tracks.items()
        }
        for chunk in chunks:
            if chunk.track not in unverified:
                yield chunk
                continue
            expected, actual = unverified[chunk.track]
            remainder = None
            if isinstance(chunk, AudioChunk):
                count = expected.sample_count - actual.sample_count
                remainder = replace(chunk, samples=chunk.samples[count:])
                chunk = replace(chunk, samples=chunk.samples[:count])
            actual.add_chunk(chunk)
            if actual == expected:
                del unverified[chunk.track]
                if remainder and remainder.duration_s:
                    yield remainder
            elif remainder and remainder.duration_s:
                raise AudioMismatchError
        if unverified:
            raise AudioMismatchError
