"""Online speaker tracking: assigns slices of speech to tracks, with no speaker count given.

The model is two-covariance PLDA. In the graph's embedding space, a speaker's slices scatter around
that speaker's mean with unit variance, and the means around zero with `SpeakerSettings.variances`.
A set of slices is summarised by its statistics: the slice count, followed by the embeddings' sum.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snap_agent.model.contract import SpeakerSettings
from snap_agent.units import Float32Array

Statistics = NDArray[np.float64]  # [..., 1 + embedding width]
NO_TRACK = -1


class _Turn(NamedTuple):
    start: int
    end: int  # exclusive
    track: int  # NO_TRACK for a new speaker


class SpeakerTracker:
    """One stream's tracks. Each takes constant memory, however long its speaker talks."""

    def __init__(self, settings: SpeakerSettings) -> None:
        self._settings = settings
        self._variances = np.array(settings.variances)
        self._tracks: dict[int, Statistics] = {}
        self._previous_track = NO_TRACK
        self._created_count = 0

    def assign_slices(self, embeddings: Float32Array, is_after_pause: Iterable[bool]) -> list[int]:
        """Return the track of each row of `embeddings`, which continue the stream's speech.

        The decision is final: it waits for no later audio, so it adds no delay.
        """
        settings = self._settings
        statistics = np.column_stack([np.ones(len(embeddings)), embeddings])
        costs = np.where(list(is_after_pause), settings.paused_change_cost, settings.change_cost)
        tracks: list[int] = []
        while (offset := len(tracks)) < len(statistics):
            for start, end, track in self._decode_turns(statistics[offset:], costs[offset:]):
                self._add_turn(track, statistics[offset + start : offset + end].sum(axis=0))
                tracks += [self._previous_track] * (end - start)
                if track == NO_TRACK:  # decode again, as the later turns may be this speaker's
                    break
        return tracks

    def find_nearest(self, track: int, candidates: Iterable[int]) -> tuple[float, int]:
        """Return the highest log-likelihood ratio for sharing a speaker with `track`, and whose.

        With no `candidates`, returns minus infinity and NO_TRACK.
        """
        reference = self._limit_count(self._tracks[track])
        ratios = [(-np.inf, NO_TRACK)]
        for candidate in candidates:
            other = self._limit_count(self._tracks[candidate])
            joint, *separate = self._compute_likelihoods(
                np.stack([reference + other, reference, other])
            )
            ratios.append((float(joint - sum(separate)), candidate))
        return max(ratios)

    def merge_tracks(self, source: int, target: int) -> None:
        self._tracks[target] += self._tracks.pop(source)
        if self._previous_track == source:
            self._previous_track = target

    def remove_track(self, track: int) -> None:
        del self._tracks[track]

    def _add_turn(self, track: int, statistics: Statistics) -> None:
        if track == NO_TRACK:
            track, self._created_count = self._created_count, self._created_count + 1
        self._tracks[track] = self._tracks.get(track, 0) + self._discount_turns(statistics)
        self._previous_track = track

    def _decode_turns(self, statistics: Statistics, change_costs: Statistics) -> list[_Turn]:
        """Return the most likely division of the slices into turns, by dynamic programming."""
        settings, slice_count = self._settings, len(statistics)
        labels, no_speech = [*self._tracks, NO_TRACK], np.zeros_like(statistics[0])
        tracks = self._limit_count(np.array([*self._tracks.values(), no_speech]))
        totals = np.vstack([no_speech, statistics.cumsum(axis=0)])
        ends, starts = np.tril_indices(slice_count + 1, -1)
        turns = self._discount_turns(totals[ends] - totals[starts])
        predictive = self._compute_likelihoods(turns[:, None] + tracks)
        predictive -= self._compute_likelihoods(tracks)
        # Undoes the discount, which would otherwise favour many short turns over one long one.
        predictive *= settings.likelihood_scale * (ends - starts)[:, None] / turns[:, :1]
        gains = np.zeros((slice_count + 1, slice_count, len(labels)))  # [end, start, label]
        gains[ends, starts] = predictive - change_costs[starts, None]
        gains[..., -1] -= settings.new_speaker_cost
        if self._previous_track in self._tracks:
            gains[:, 0, labels.index(self._previous_track)] += change_costs[0]

        best_gains, last_turns = np.zeros(slice_count + 1), {}
        for end in range(1, slice_count + 1):
            candidates = gains[end, :end] + best_gains[:end, None]
            start, label_index = divmod(int(candidates.argmax()), len(labels))
            best_gains[end] = candidates[start, label_index]
            last_turns[end] = _Turn(start, end, labels[label_index])
        path = [last_turns[slice_count]]
        while path[-1].start:
            path.append(last_turns[path[-1].start])
        return path[::-1]

    def _compute_likelihoods(self, statistics: Statistics) -> Statistics:
        """The log marginal likelihood of one speaker, less the terms that every grouping shares."""
        counts, sums = statistics[..., :1], statistics[..., 1:]
        terms = sums**2 / (counts + 1 / self._variances) - np.log1p(counts * self._variances)
        return np.asarray(terms.sum(axis=-1) / 2)

    def _discount_turns(self, statistics: Statistics) -> Statistics:
        """Slices of one turn are correlated, so they count as fewer independent ones."""
        design_effects = 1 + self._settings.turn_correlation * (statistics[..., :1] - 1)
        return statistics * (self._settings.likelihood_scale / design_effects)

    def _limit_count(self, statistics: Statistics) -> Statistics:
        """A voice varies over a call, which limits how precisely its mean can be known."""
        return statistics / (1 + statistics[..., :1] / self._settings.max_effective_slices)
