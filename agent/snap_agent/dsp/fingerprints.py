"""An inverted index of audio fingerprints, which finds where audio may have occurred before."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snap_agent.dsp.spectrogram import (
    DELTA_LAG_FRAMES,
    compute_energy,
    compute_spectral_delta,
    slice_with_padding,
)
from snap_agent.units import Float32Array

# A hash is the signs of the deltas of four spectral DCT coefficients, over five steps of 80 ms.
# About 14 hashes per second survive GSM or 8 kb/s Opus; two voices share 1 in 200,000.
GROUP_STARTS = (0, 5, 12, 26)
HASH_STEPS, HASH_STEP_FRAMES = 5, 5
HASH_FRAMES = HASH_STEPS * HASH_STEP_FRAMES + 3
HASH_FLOOR = 0.01  # relative to the maximum group; channel noise dominates below it
BUCKET_SIZE = 4  # positions per hash; a newer one overwrites the oldest
MIN_VOTES = 2
# Mean cosine of two spectral deltas: at least 0.43 through those codecs, 0 +- 0.03 by chance.
MIN_SIMILARITY = 0.3
PAUSE_ENERGY_FRACTION = 0.01  # of a recording's mean energy

_GROUPS = np.arange(len(GROUP_STARTS))
_DCT_BASIS = np.cos(np.pi * np.outer(_GROUPS + 0.5, _GROUPS) / len(_GROUPS))

IndexArray = NDArray[np.int64]


def compute_hashes(magnitudes: Float32Array) -> IndexArray:
    """Return a hash for each frame that starts a run of `HASH_FRAMES`. Silence hashes to 0."""
    hash_count = max(0, len(magnitudes) - HASH_FRAMES + 1)
    groups = np.add.reduceat(magnitudes * magnitudes, GROUP_STARTS, axis=1)
    groups = groups[2:] + groups[1:-1] + groups[:-2]
    coefficients = (groups + HASH_FLOOR * groups.max(axis=1, keepdims=True)) ** 0.15 @ _DCT_BASIS
    delta_bits = (coefficients[HASH_STEP_FRAMES:] > coefficients[:-HASH_STEP_FRAMES]) @ (
        1 << _GROUPS
    )
    digits = delta_bits[
        np.add.outer(np.arange(hash_count), HASH_STEP_FRAMES * np.arange(HASH_STEPS))
    ]
    return np.asarray(digits @ (1 << len(_GROUPS) * np.arange(HASH_STEPS)))


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """A named recording's band magnitudes, [frames, BAND_COUNT]."""

    name: str
    magnitudes: Float32Array
    mean_energy: float

    @classmethod
    def from_magnitudes(cls, name: str, magnitudes: Float32Array) -> "Fingerprint":
        return cls(name, magnitudes, float(compute_energy(magnitudes).mean()))

    def get_active_mask(self, first: int, end: int) -> NDArray[np.bool_]:
        """Return whether each frame from `first` to `end` is louder than a pause."""
        return (
            compute_energy(slice_with_padding(self.magnitudes, first, end))
            > PAUSE_ENERGY_FRACTION * self.mean_energy
        )

    def compute_similarity(self, query_delta: Float32Array, first: int) -> Float32Array:
        """Return the cosine of each row of `query_delta` with this recording's, from `first` on."""
        reference_delta = compute_spectral_delta(
            slice_with_padding(self.magnitudes, first - DELTA_LAG_FRAMES, first + len(query_delta))
        )
        return np.asarray(np.einsum("fb,fb->f", reference_delta, query_delta))


class FingerprintIndex:
    """Maps hashes to positions on one frame axis, on which fingerprints are `SPACING` apart."""

    SPACING = 1024

    def __init__(self) -> None:
        self.fingerprints: list[Fingerprint] = []
        self._starts: list[int] = []
        self._end = self.SPACING
        self._table = np.zeros((1 << len(_GROUPS) * HASH_STEPS, BUCKET_SIZE), np.int32)
        self._insert_counts = np.zeros(len(self._table), np.uint8)

    def add_fingerprint(self, fingerprint: Fingerprint) -> None:
        hashes, positions = np.unique(compute_hashes(fingerprint.magnitudes), return_index=True)
        hashes, positions = hashes[hashes > 0], positions[hashes > 0]
        self._table[hashes, self._insert_counts[hashes] % BUCKET_SIZE] = self._end + positions
        self._insert_counts[hashes] += 1
        self.fingerprints.append(fingerprint)
        self._starts.append(self._end)
        self._end += len(fingerprint.magnitudes) + self.SPACING

    def evict_oldest(self) -> None:
        del self.fingerprints[0], self._starts[0]

    def collect_votes(self, magnitudes: Float32Array, first: int) -> IndexArray:
        """Return [hits, 2]: each hit's frame, counted from `first`, and its offset to the index."""
        positions = self._table[compute_hashes(magnitudes)]
        rows, slots = np.nonzero(positions >= (self._starts or [self._end])[0])
        return np.stack([rows + first, positions[rows, slots] - rows - first], axis=1)

    def rank_candidates(self, votes: IndexArray) -> list[tuple[Fingerprint, int, int]]:
        """Return (fingerprint, frame offset into it, a matching frame), most votes first."""
        frames, offsets = votes[np.argsort(votes[:, 1], kind="stable")].T
        vote_counts = np.searchsorted(offsets, offsets + 1, "right") - np.searchsorted(
            offsets, offsets
        )
        accepted = np.flatnonzero(
            (vote_counts >= MIN_VOTES) & (np.diff(offsets, prepend=-(2**40)) > 0)
        )
        candidates = []
        for vote_index in accepted[np.argsort(-vote_counts[accepted], kind="stable")].tolist():
            frame, offset = int(frames[vote_index]), int(offsets[vote_index])
            fingerprint_index = bisect_right(self._starts, frame + offset) - 1
            candidates.append(
                (
                    self.fingerprints[fingerprint_index],
                    offset - self._starts[fingerprint_index],
                    frame,
                )
            )
        return candidates
