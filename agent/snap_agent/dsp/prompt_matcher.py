"""Find the frames of a call that contain only a known prompt."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from snap_agent.dsp.fingerprints import HASH_FRAMES, MIN_SIMILARITY, Fingerprint, FingerprintIndex
from snap_agent.dsp.spectrogram import (
    DELTA_LAG_FRAMES,
    Spectrogram,
    apply_max_filter,
    compute_energy,
    compute_excess_energy,
    compute_moving_average,
    compute_spectral_delta,
    slice_with_padding,
)
from snap_agent.units import Float32Array

# Audio is delayed by this, so that a prompt is matched before its first word is released.
DELAY_FRAMES = 144
# Active frames only. A synthetic voice can repeat a word or two exactly in different sentences.
MIN_MATCHED_FRAMES = 80
MIN_PROMPT_FRAMES = 32  # a prompt shorter than MIN_MATCHED_FRAMES must match in full
MAX_CANDIDATES = 6  # verified per step
MAGNITUDE_TOLERANCE = 1.5  # ratio by which a codec can change a band's magnitude
NOISE_TOLERANCE = 1.5  # multiple of each band's 10th percentile
MAX_ADDED_FRACTION = 0.02  # of the prompt's energy; more than this may be a second voice
MAX_MISSING_FRACTION = 0.1
SMOOTHING_RADIUS = 6
MIN_SKIPPED_FRAMES = 15  # longer than the gaps between a caller's syllables


@dataclass
class _Match:
    prompt: Fingerprint
    frame_offset: int  # prompt frame minus call frame
    gains: Float32Array  # the channel's gain per band
    noise: Float32Array  # the channel's noise floor per band
    mean_energy: float


class PromptMatcher:
    """Tracks which prompts are playing in one channel."""

    def __init__(self, index: FingerprintIndex) -> None:
        self._index = index
        self._votes = np.empty((0, 2), np.int64)
        self._matches: list[_Match] = []

    def update_matches(self, spectrogram: Spectrogram, first: int, end: int) -> None:
        """Update the matches with frames `first` to `end`, which must follow the previous ones."""
        first_hashed, start = first - HASH_FRAMES + 1, end - DELAY_FRAMES
        votes = self._index.collect_votes(spectrogram.get_frames(first_hashed, end), first_hashed)
        self._votes = np.concatenate([self._votes[self._votes[:, 0] >= start], votes])
        self._matches = [
            match
            for match in self._matches
            if first - DELAY_FRAMES + match.frame_offset < len(match.prompt.magnitudes)
        ]
        candidates = self._index.rank_candidates(self._votes)[:MAX_CANDIDATES]
        if not candidates:
            return
        magnitudes = spectrogram.get_frames(start - DELTA_LAG_FRAMES, end)
        query_delta, magnitudes = compute_spectral_delta(magnitudes), magnitudes[DELTA_LAG_FRAMES:]
        verified: list[_Match] = []
        for prompt, frame_offset, _ in candidates:
            if not any(_is_same_alignment(match, prompt, frame_offset) for match in verified):
                verified += filter(
                    None, [_verify_candidate(prompt, magnitudes, query_delta, start, frame_offset)]
                )
        for match in verified:
            # Replace older matches, to track gain changes and clock drift.
            others = (
                other
                for other in self._matches
                if not _is_same_alignment(other, match.prompt, match.frame_offset)
            )
            self._matches = [*others, match]

    def label_frames(self, spectrogram: Spectrogram, first: int, end: int) -> list[str | None]:
        """Return for each frame the name of the prompt that is its only content, or None."""
        names: list[str | None] = [None] * (end - first)
        # Longest first, as prompts may begin with the same words.
        for match in sorted(self._matches, key=lambda match: -len(match.prompt.magnitudes)):
            is_prompt_only = _compute_prompt_only_mask(match, spectrogram, first, end)
            for frame_index in np.flatnonzero(is_prompt_only).tolist():
                names[frame_index] = names[frame_index] or match.prompt.name
        return names


def _is_same_alignment(match: _Match, prompt: Fingerprint, frame_offset: int) -> bool:
    return match.prompt is prompt and abs(match.frame_offset - frame_offset) <= 2


def _verify_candidate(
    prompt: Fingerprint,
    magnitudes: Float32Array,
    query_delta: Float32Array,
    first: int,
    frame_offset: int,
) -> _Match | None:
    prompt_first, prompt_end = first + frame_offset, first + frame_offset + len(magnitudes)
    is_active = prompt.get_active_mask(prompt_first, prompt_end)
    is_whole = prompt_first <= 0 and prompt_end >= len(prompt.magnitudes)
    if is_active.sum() < (MIN_PROMPT_FRAMES if is_whole else MIN_MATCHED_FRAMES):
        return None
    similarities = {
        offset: prompt.compute_similarity(query_delta, first + offset)[is_active]
        for offset in (frame_offset, frame_offset + 1)
    }
    frame_offset = max(similarities, key=lambda offset: similarities[offset].sum())
    quarters = np.array_split(similarities[frame_offset], 4)
    if min(quarter.mean() for quarter in quarters) < MIN_SIMILARITY:
        return None
    reference = slice_with_padding(
        prompt.magnitudes, first + frame_offset, first + frame_offset + len(magnitudes)
    )
    gains = (reference * magnitudes).sum(axis=0) / ((reference * reference).sum(axis=0) + 1e-12)
    decile_index = len(magnitudes) // 10
    noise = NOISE_TOLERANCE * np.partition(magnitudes, decile_index, axis=0)[decile_index]
    mean_energy = float(compute_energy(gains * reference)[is_active].mean())
    return _Match(prompt, frame_offset, gains, noise, mean_energy)


def _compute_prompt_only_mask(
    match: _Match, spectrogram: Spectrogram, first: int, end: int
) -> NDArray[np.bool_]:
    margin = SMOOTHING_RADIUS + MIN_SKIPPED_FRAMES - 1
    magnitudes = spectrogram.get_frames(first - margin, end + margin)
    prompt_frames = np.arange(first - margin, end + margin) + match.frame_offset
    is_inside = (prompt_frames >= 0) & (prompt_frames < len(match.prompt.magnitudes))
    expected = match.gains * slice_with_padding(
        match.prompt.magnitudes, prompt_frames[0], prompt_frames[-1] + 1
    )

    def compute_relative_energy(energies: Float32Array) -> Float32Array:
        return compute_moving_average(energies * is_inside, SMOOTHING_RADIUS) / (
            match.mean_energy + 1e-20
        )

    added = compute_relative_energy(
        compute_excess_energy(
            magnitudes, MAGNITUDE_TOLERANCE * apply_max_filter(expected) + match.noise
        )
    )
    missing = compute_relative_energy(
        compute_excess_energy(expected, MAGNITUDE_TOLERANCE * apply_max_filter(magnitudes))
    )
    is_prompt_only = (added < MAX_ADDED_FRACTION) & (
        missing <= MAX_MISSING_FRACTION * (compute_relative_energy(compute_energy(expected)) + 0.1)
    )
    is_prompt_only &= is_inside[SMOOTHING_RADIUS:-SMOOTHING_RADIUS]
    begins_run = sliding_window_view(is_prompt_only, MIN_SKIPPED_FRAMES).all(axis=1)
    return np.asarray(sliding_window_view(begins_run, MIN_SKIPPED_FRAMES).any(axis=1))
