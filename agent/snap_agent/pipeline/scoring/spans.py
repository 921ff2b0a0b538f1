"""Finds when each speaker talks, and which of a speaker's speech sounds synthetic."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from snap_agent.units import SAMPLE_RATE, Span, seconds_to_samples

# A block's logit is modelled as linear in the fraction of the block that is synthetic, between
# these levels. On calls joined from training clips, half or twice these costs does about as well.
HUMAN_LOGIT, MIN_SYNTHETIC_LOGIT = -3.5, 2.0
FRACTION_VARIANCE = 0.1
# The cost of a change of class is lowest in a pause of FULL_PAUSE_S, where turns usually change.
CHANGE_COST, PAUSED_CHANGE_COST, FULL_PAUSE_S = 3.0, 0.5, 0.4
SEGMENT_SAMPLES = seconds_to_samples(0.25)
MAX_MERGE_GAP_SAMPLES = seconds_to_samples(2.0)


@dataclass(frozen=True, slots=True)
class ScoredBlock:
    runs: tuple[Span, ...]
    logit: float  # of this block alone
    is_alerting: bool


def find_speaker_spans(blocks: Mapping[int, Sequence[ScoredBlock]]) -> dict[int, list[Span]]:
    """Return each speaker's turns. A turn spans short pauses, but no other speaker's speech."""
    spans: dict[int, list[Span]] = {speaker: [] for speaker in blocks}
    runs = ((run, speaker) for speaker in blocks for block in blocks[speaker] for run in block.runs)
    previous_speaker = None
    for (start, end), speaker in sorted(runs):
        turns = spans[speaker]
        if speaker == previous_speaker and start - turns[-1][1] <= MAX_MERGE_GAP_SAMPLES:
            start, end = turns[-1][0], max(end, turns.pop()[1])
        turns.append((start, end))
        previous_speaker = speaker
    return spans


def intersect_spans(first: Sequence[Span], second: Sequence[Span]) -> Iterator[Span]:
    """Yield the overlaps of two sorted lists of disjoint spans."""
    first_index = second_index = 0
    while first_index < len(first) and second_index < len(second):
        starts, ends = zip(first[first_index], second[second_index], strict=True)
        if max(starts) < min(ends):
            yield max(starts), min(ends)
        first_index += ends[0] <= ends[1]
        second_index += ends[1] <= ends[0]


def find_synthetic_spans(blocks: Sequence[ScoredBlock]) -> list[Span]:
    """Return where one speaker's `blocks` sound synthetic: nowhere, unless one was alerting."""
    alerting = [block for block in blocks if block.is_alerting]
    if not alerting:
        return []
    synthetic_logit = max(
        float(np.median([block.logit for block in alerting])), MIN_SYNTHETIC_LOGIT
    )
    logits = np.array([block.logit for block in blocks])
    fractions = np.clip((logits - HUMAN_LOGIT) / (synthetic_logit - HUMAN_LOGIT), 0, 1)
    block_segments = list(_split_segments(blocks))
    labels = _decode_viterbi(block_segments, fractions.tolist())
    segments = (segment for block in block_segments for segment in block)
    spans: list[Span] = []
    was_synthetic = False
    for (start, end), is_synthetic in zip(segments, labels, strict=True):
        if is_synthetic:
            if was_synthetic and start - spans[-1][1] <= MAX_MERGE_GAP_SAMPLES:
                start = spans.pop()[0]
            spans.append((start, end))
        was_synthetic = is_synthetic
    # A low threshold can raise an alert although no segment is labelled synthetic.
    peak_runs = max(alerting, key=lambda block: block.logit).runs
    return spans or [(peak_runs[0][0], peak_runs[-1][1])]


def _split_segments(blocks: Sequence[ScoredBlock]) -> Iterator[list[Span]]:
    """Yield each block's new speech, in segments of about SEGMENT_SAMPLES."""
    previous_end = 0
    for block in blocks:
        segments: list[Span] = []
        for start, end in block.runs:
            if (start := max(start, previous_end)) < end:
                count = max(1, round((end - start) / SEGMENT_SAMPLES))
                segments += pairwise(start + (end - start) * n // count for n in range(count + 1))
                previous_end = end
        yield segments


def _decode_viterbi(blocks: Sequence[Sequence[Span]], fractions: Sequence[float]) -> list[bool]:
    """Return whether each segment is synthetic, allowing one change of class in a block."""
    costs, change_indices, previous_end = [0.0, 0.0], [], 0
    for segments, fraction in zip(blocks, fractions, strict=True):
        offsets = [0, *accumulate(end - start for start, end in segments)]
        # For each class at the block's end: the cost, and the index of the change, or -1.
        best = [
            (costs[label] + (fraction - label) ** 2 / FRACTION_VARIANCE, -1) for label in (0, 1)
        ]
        for index, (start, end) in enumerate(segments):
            pause = min((start - previous_end) / SAMPLE_RATE / FULL_PAUSE_S, 1) ** 0.5
            change_cost = CHANGE_COST + pause * (PAUSED_CHANGE_COST - CHANGE_COST)
            previous_end, fraction_before = end, offsets[index] / offsets[-1]
            for label, expected in (0, fraction_before), (1, 1 - fraction_before):
                error_cost = (fraction - expected) ** 2 / FRACTION_VARIANCE
                best[label] = min(best[label], (costs[1 - label] + change_cost + error_cost, index))
        costs = [cost for cost, _ in best]
        change_indices.append([index for _, index in best])
    is_synthetic, labels = costs[1] < costs[0], []
    for segments, indices in zip(reversed(blocks), reversed(change_indices), strict=True):
        change_index = indices[is_synthetic]
        labels += [is_synthetic != (n < change_index) for n in reversed(range(len(segments)))]
        is_synthetic ^= change_index >= 0
    return labels[::-1]
