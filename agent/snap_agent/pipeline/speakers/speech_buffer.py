"""Joins one speaker's turns into blocks, as the gate joins a channel's runs of speech."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from snap_agent.pipeline.items import Block
from snap_agent.pipeline.segmentation.gate import MIN_TAIL_FRACTION
from snap_agent.units import Float32Array, Span


class Chunk(NamedTuple):
    """Samples that were contiguous in the stream."""

    start_sample: int
    samples: Float32Array


def split_block(block: Block) -> list[Chunk]:
    """Return one chunk for each of `block.runs`, without any repetition that filled the block."""
    ends = np.cumsum([end - start for start, end in block.runs])
    return list(map(Chunk, [start for start, _ in block.runs], np.split(block.samples, ends)))


def count_samples(chunks: Iterable[Chunk]) -> int:
    return sum(len(chunk.samples) for chunk in chunks)


def slice_chunks(chunks: Sequence[Chunk], start: int, end: int) -> list[Chunk]:
    """Return samples `start` to `end` of the concatenation of `chunks`."""
    selected, offset = [], 0
    for chunk in chunks:
        first, last = max(start - offset, 0), min(end - offset, len(chunk.samples))
        if first < last:
            selected.append(Chunk(chunk.start_sample + first, chunk.samples[first:last]))
        offset += len(chunk.samples)
    return selected


class SpeechBuffer:
    """Given all of a gate's speech, it returns that gate's blocks, sample for sample."""

    def __init__(self, block_samples: int) -> None:
        self.pending: list[Chunk] = []  # in no block yet, in stream order
        self._previous: list[Chunk] = []  # the last block's, to complete a tail
        self._block_samples = block_samples

    def add_chunks(self, chunks: Iterable[Chunk]) -> None:
        # Copies, so that a short turn does not keep its whole block in memory.
        copies = (Chunk(chunk.start_sample, chunk.samples.copy()) for chunk in chunks)
        self.pending = sorted([*self.pending, *copies], key=attrgetter("start_sample"))

    def pop_blocks(self) -> list[Block]:
        """Remove and return every complete block."""
        blocks = []
        while (pending_samples := count_samples(self.pending)) >= self._block_samples:
            self._previous = slice_chunks(self.pending, 0, self._block_samples)
            self.pending = slice_chunks(self.pending, self._block_samples, pending_samples)
            blocks.append(self._join_chunks(self._previous, self._block_samples))
        return blocks

    def pop_last_blocks(self) -> list[Block]:
        """As `pop_blocks`, and then the remainder, by the rule of `SpeechGate.close`."""
        blocks = self.pop_blocks()
        new_samples = count_samples(self.pending)
        if new_samples >= (MIN_TAIL_FRACTION * self._block_samples if self._previous else 1):
            overlap = slice_chunks(self._previous, new_samples, self._block_samples)
            chunks = sorted([*overlap, *self.pending], key=attrgetter("start_sample"))
            blocks.append(self._join_chunks(chunks, new_samples))
        self.pending = []
        return blocks

    def _join_chunks(self, chunks: Sequence[Chunk], new_samples: int) -> Block:
        runs: list[Span] = []
        for start, samples in chunks:
            end = start + len(samples)
            runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, end))
        speech = np.concatenate([chunk.samples for chunk in chunks])
        return Block(np.resize(speech, self._block_samples), tuple(runs), new_samples)
