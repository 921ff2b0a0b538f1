"""Find audio that repeats across calls, in time linear in the number of calls."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from snap_agent.dsp import spectrogram
from snap_agent.dsp.fingerprints import HASH_FRAMES, MIN_SIMILARITY, Fingerprint, FingerprintIndex
from snap_agent.dsp.prompt_matcher import MIN_MATCHED_FRAMES
from snap_agent.dsp.spectrogram import DELTA_LAG_FRAMES
from snap_agent.units import Float32Array, Span

# Each call is compared with the known repeats, and with the last two hours of other audio.
POOL_FRAMES = 450_000
MAX_CANDIDATES_PER_MINUTE = 60
MAX_PAUSE_FRAMES = 94
SMOOTHING_RADIUS = 10
MIN_SMOOTHED_SIMILARITY = 0.2
MIN_EDGE_SIMILARITY, PAUSE_COST = 0.3, 0.03


@dataclass(frozen=True)
class Occurrence:
    """One appearance of a repeated segment."""

    call: str
    frames: Span  # in that call
    frame_offset: int  # frame in the first occurrence's call minus frame in this call


@dataclass(eq=False)
class RepeatedSegment:
    """Audio that occurs in several calls."""

    occurrences: list[Occurrence] = field(default_factory=list)

    @property
    def calls(self) -> set[str]:
        return {occurrence.call for occurrence in self.occurrences}

    @property
    def median_occurrence(self) -> Occurrence:
        """The first occurrence, trimmed to the median start and end of all of them."""
        edges = [
            np.add(occurrence.frames, occurrence.frame_offset) for occurrence in self.occurrences
        ]
        first, end = np.median(edges, axis=0).astype(int).tolist()
        return Occurrence(self.occurrences[0].call, (first, end), 0)


class RecurrenceFinder:
    """Accumulates the repeated segments of the calls that are added to it."""

    def __init__(self) -> None:
        self._segments: dict[Fingerprint, RepeatedSegment] = {}
        self._known, self._pool = FingerprintIndex(), FingerprintIndex()
        self._first_frames: dict[Fingerprint, int] = {}  # of each repeat, in its first call
        self._pooled_frames = 0

    def add_call(
        self, call: str, magnitudes: Float32Array
    ) -> list[tuple[RepeatedSegment, Occurrence]]:
        """Add one channel's spectrogram, and return the segments that it is the first to repeat."""
        unmatched, new_segments = magnitudes.copy(), []
        for known, frame_offset, (first, end) in _find_matches(self._known, magnitudes):
            occurrence = Occurrence(call, (first, end), frame_offset + self._first_frames[known])
            self._segments[known].occurrences.append(occurrence)
            unmatched[first:end] = 0
        for pooled, frame_offset, (first, end) in _find_matches(self._pool, unmatched, call):
            unmatched[first:end] = 0
            known = Fingerprint.from_magnitudes(
                pooled.name, pooled.magnitudes[first + frame_offset : end + frame_offset].copy()
            )
            self._known.add_fingerprint(known)
            self._first_frames[known] = first + frame_offset
            original = Occurrence(pooled.name, (first + frame_offset, end + frame_offset), 0)
            repetition = Occurrence(call, (first, end), frame_offset)
            self._segments[known] = RepeatedSegment([original, repetition])
            new_segments.append((self._segments[known], repetition))
        if unmatched.any():
            self._pool.add_fingerprint(Fingerprint.from_magnitudes(call, unmatched))
            self._pooled_frames += len(magnitudes)
        while self._pooled_frames > POOL_FRAMES and len(self._pool.fingerprints) > 1:
            self._pooled_frames -= len(self._pool.fingerprints[0].magnitudes)
            self._pool.evict_oldest()
        return new_segments

    def list_repeated_segments(self) -> list[RepeatedSegment]:
        """Return the segments, most frequent first, without those that overlap an earlier one."""
        retained: list[RepeatedSegment] = []
        covered_spans: dict[str, list[Span]] = defaultdict(list)
        for segment in sorted(
            self._segments.values(), key=lambda segment: -len(segment.occurrences)
        ):
            overlap_count = sum(
                _is_within(occurrence.frames, covered_spans[occurrence.call])
                for occurrence in segment.occurrences
            )
            if 4 * overlap_count < len(segment.occurrences):
                retained.append(segment)
                for occurrence in segment.occurrences:
                    covered_spans[occurrence.call].append(occurrence.frames)
        return retained


def concatenate_chunks(chunks: list[tuple[int, Float32Array]]) -> Float32Array:
    """Return one signal from (start sample, samples) `chunks`, with zeros in the gaps."""
    samples = np.zeros(chunks[-1][0] + len(chunks[-1][1]), np.float32)
    for start, chunk in chunks:
        samples[start : start + len(chunk)] = chunk
    return samples


def _is_within(span: Span, others: list[Span]) -> bool:
    return any(
        2 * (min(span[1], end) - max(span[0], first)) > span[1] - span[0] for first, end in others
    )


def _find_matches(
    index: FingerprintIndex, magnitudes: Float32Array, excluded_name: str | None = None
) -> Iterator[tuple[Fingerprint, int, Span]]:
    """Yield (fingerprint, frame offset, frame span) for each match of `magnitudes` in `index`."""
    candidates = index.rank_candidates(index.collect_votes(magnitudes, 0))
    max_candidates = round(
        MAX_CANDIDATES_PER_MINUTE * (1 + len(magnitudes) / spectrogram.FRAMES_PER_SECOND / 60)
    )
    matches: dict[Fingerprint, list[Span]] = defaultdict(list)
    for fingerprint, frame_offset, frame in candidates[:max_candidates]:
        middle = frame + HASH_FRAMES // 2
        is_new = magnitudes[middle].any() and not _is_within(
            (middle, middle + 1), matches[fingerprint]
        )
        if is_new and fingerprint.name != excluded_name:
            frame_offset, span = _extend_match(fingerprint, magnitudes, frame_offset, middle)
            if span and not _is_within(span, matches[fingerprint]):
                matches[fingerprint].append(span)
                yield fingerprint, frame_offset, span


def _extend_match(
    fingerprint: Fingerprint, magnitudes: Float32Array, frame_offset: int, frame: int
) -> tuple[int, Span | None]:
    """Return the refined offset, and the similar span around `frame` if it is long enough."""
    radius = MIN_MATCHED_FRAMES
    while True:
        first = max(frame - radius, 0, -frame_offset)
        end = min(frame + radius, len(magnitudes), len(fingerprint.magnitudes) - frame_offset)
        if not first <= frame < end:
            return frame_offset, None
        query_delta = spectrogram.compute_spectral_delta(
            spectrogram.slice_with_padding(magnitudes, first - DELTA_LAG_FRAMES, end)
        )
        if radius == MIN_MATCHED_FRAMES:
            frame_offset = max(
                frame_offset,
                frame_offset + 1,
                key=lambda offset: fingerprint.compute_similarity(
                    query_delta, first + offset
                ).sum(),
            )
        active_frames = np.flatnonzero(
            fingerprint.get_active_mask(first + frame_offset, end + frame_offset)
        )
        similarity = fingerprint.compute_similarity(query_delta, first + frame_offset)
        similarity = similarity[active_frames]
        run = _find_similar_run(similarity, active_frames, frame - first)
        if len(run) < MIN_MATCHED_FRAMES // 3 or similarity[run].mean() < MIN_SIMILARITY:
            return frame_offset, None
        span = first + int(active_frames[run[0]]), first + int(active_frames[run[-1]]) + 1
        if max(frame - span[0], span[1] - frame) + MAX_PAUSE_FRAMES < radius:
            return frame_offset, span if len(run) >= MIN_MATCHED_FRAMES else None
        radius *= 4


def _find_similar_run(
    similarity: Float32Array, frames: NDArray[np.intp], center_frame: int
) -> NDArray[np.intp]:
    if not len(frames):
        return frames
    smoothed = spectrogram.compute_moving_average(
        np.pad(similarity, SMOOTHING_RADIUS, "symmetric"), SMOOTHING_RADIUS
    )
    is_similar = smoothed > MIN_SMOOTHED_SIMILARITY
    breaks = np.cumsum(~is_similar | (np.diff(frames, prepend=0) > MAX_PAUSE_FRAMES))
    nearest = np.abs(frames - center_frame).argmin()
    run = np.flatnonzero(is_similar & (breaks == breaks[nearest]))
    if not len(run):
        return run
    # Smoothing extends the run past its true ends, so trim it to its maximum-score subarray.
    pauses = np.diff(frames[run], prepend=frames[run[0]]) - 1
    cumulative_score = np.cumsum(similarity[run] - MIN_EDGE_SIMILARITY - PAUSE_COST * pauses)
    end = cumulative_score.argmax() + 1
    return run[np.append(0, cumulative_score)[:end].argmin() : end]
