"""Turns a channel's blocks, which may mix voices, into blocks that hold one speaker each."""

from collections.abc import Collection, Iterable
from itertools import groupby, pairwise
from typing import NamedTuple

from snap_agent.model.contract import SpeakerSettings
from snap_agent.pipeline.items import Block
from snap_agent.pipeline.segmentation.gate import MIN_SPEECH_SAMPLES
from snap_agent.pipeline.speakers.speech_buffer import (
    SpeechBuffer,
    count_samples,
    slice_chunks,
    split_block,
)
from snap_agent.pipeline.speakers.tracker import SpeakerTracker
from snap_agent.units import Float32Array, seconds_to_samples

# Beyond this, the track that has been silent the longest is closed, which bounds the memory.
MAX_TRACKS = 32
MIN_PAUSE_SAMPLES = seconds_to_samples(0.05)


class SpeakerBlock(NamedTuple):
    speaker: int  # from 0, in the order of each speaker's first block
    block: Block


class SpeakerSplitter:
    """One stream's state. A track is provisional until its first block makes it a speaker."""

    def __init__(self, settings: SpeakerSettings, block_samples: int) -> None:
        self._settings, self._block_samples = settings, block_samples
        self._tracker = SpeakerTracker(settings)
        self._buffers: dict[int, SpeechBuffer] = {}  # by track, the most recent last
        self._speakers: dict[int, int] = {}  # by track
        self._speaker_count = 0
        self._end_sample = 0
        self._ended_after_pause = False

    @property
    def open_speakers(self) -> Collection[int]:
        """The speakers that may still get a block."""
        return self._speakers.values()

    def push_block(self, block: Block, embeddings: Float32Array) -> list[SpeakerBlock]:
        """Return the blocks that `block` completes. `embeddings` has a row for each slice of it."""
        self._distribute_speech(block, embeddings)
        self._merge_provisional_tracks(self._settings.merge_ratio)
        blocks = [
            labelled
            for track, buffer in self._buffers.items()
            for labelled in self._label_blocks(track, buffer.pop_blocks())
        ]
        while len(self._buffers) > MAX_TRACKS:
            blocks += self._close_track(next(iter(self._buffers)))
        return sorted(blocks, key=lambda labelled: labelled.block.end_sample)

    def close(self) -> list[SpeakerBlock]:
        """Return each speaker's last block."""
        self._merge_provisional_tracks(self._settings.closing_merge_ratio)
        # Short tracks go first, while there are others to merge them into.
        tracks = sorted(self._buffers, key=lambda track: not self._is_too_short(track))
        blocks = [labelled for track in tracks for labelled in self._close_track(track)]
        return sorted(blocks, key=lambda labelled: labelled.block.end_sample)

    def _distribute_speech(self, block: Block, embeddings: Float32Array) -> None:
        """Add the block's new speech to the buffers, cutting at a pause where one is near."""
        chunks, slice_samples = split_block(block), self._settings.slice_samples
        end = count_samples(chunks)
        start = end - block.new_samples
        first = min(start // slice_samples, len(embeddings) - 1)
        last = min(-(-end // slice_samples), len(embeddings))
        pauses = self._find_pauses(block)
        is_after_pause = [index in pauses for index in range(first, last)]
        is_after_pause[0] |= self._ended_after_pause
        self._ended_after_pause = last in pauses
        tracks = self._tracker.assign_slices(embeddings[first:last], is_after_pause)
        cuts = [pauses.get(index, index * slice_samples) for index in range(first + 1, last)]
        slices = zip(
            tracks, pairwise([start, *(max(cut, start) for cut in cuts), end]), strict=True
        )
        for track, turn in groupby(slices, key=lambda pair: pair[0]):
            spans = [span for _, span in turn]
            buffer = self._buffers.pop(track, None) or SpeechBuffer(self._block_samples)
            buffer.add_chunks(slice_chunks(chunks, spans[0][0], spans[-1][1]))
            self._buffers[track] = buffer

    def _find_pauses(self, block: Block) -> dict[int, int]:
        """Map the index of a slice to the offset in `block` of a pause near that slice's start."""
        pauses, offset = {}, 0
        for start, end in block.runs:
            if start - self._end_sample >= MIN_PAUSE_SAMPLES:
                pauses[round(offset / self._settings.slice_samples)] = offset
            offset, self._end_sample = offset + end - start, end
        return pauses

    def _merge_provisional_tracks(self, min_ratio: float) -> None:
        for track in [track for track in self._buffers if track not in self._speakers]:
            ratio, nearest = self._tracker.find_nearest(track, self._speakers)
            if ratio > min_ratio:
                self._merge_tracks(track, nearest)

    def _is_too_short(self, track: int) -> bool:
        pending_samples = count_samples(self._buffers[track].pending)
        return track not in self._speakers and pending_samples < MIN_SPEECH_SAMPLES

    def _close_track(self, track: int) -> list[SpeakerBlock]:
        """Speech too short for a verdict of its own is scored with the most similar voice."""
        if self._is_too_short(track) and (others := self._buffers.keys() - {track}):
            self._merge_tracks(track, self._tracker.find_nearest(track, others)[1])
            return []
        blocks = self._label_blocks(track, self._buffers.pop(track).pop_last_blocks())
        self._tracker.remove_track(track)
        self._speakers.pop(track, None)
        return blocks

    def _merge_tracks(self, source: int, target: int) -> None:
        self._tracker.merge_tracks(source, target)
        self._buffers[target].add_chunks(self._buffers.pop(source).pending)

    def _label_blocks(self, track: int, blocks: Iterable[Block]) -> list[SpeakerBlock]:
        labelled = []
        for block in blocks:
            if track not in self._speakers:
                self._speakers[track] = self._speaker_count
                self._speaker_count += 1
            labelled.append(SpeakerBlock(self._speakers[track], block))
        return labelled
