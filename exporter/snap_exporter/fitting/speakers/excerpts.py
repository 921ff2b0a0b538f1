"""Draws pairs of excerpts of one voice, through simulated lines, in the spectral domain."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from snap_agent.units import Float32Array
from snap_exporter.data.datasets import Clip
from snap_exporter.graph import speakers

SLICE_FRAMES = 1 + (speakers.SLICE_SAMPLES - speakers.FRAME_SAMPLES) // speakers.HOP_SAMPLES
SLICE_HOP_FRAMES = speakers.SLICE_SAMPLES // speakers.HOP_SAMPLES
EXCERPT_SLICES = 4
MIN_FRAMES = 2 * EXCERPT_SLICES * SLICE_HOP_FRAMES
# Each group of a batch comes from one source, so that its voices share a recording set-up.
GROUP_COUNT, GROUP_VOICES = 20, 4
OTHER_CLIP_PROBABILITY = 0.5  # that a named speaker's second excerpt is from another clip
MAX_FREQUENCY_WARP = 0.12  # which makes a new voice

Spectrogram = NDArray[np.float16]  # [frames, bins] of log power

_FOURIER_BASIS = speakers.create_fourier_basis()


def compute_log_spectrogram(speech: Float32Array) -> Spectrogram:
    """Return the spectrogram of 16 kHz `speech`, relative to its mean power."""
    if len(speech) < speakers.FRAME_SAMPLES:
        return np.empty((0, len(speakers.FREQUENCY_BINS)), np.float16)
    frames = np.lib.stride_tricks.sliding_window_view(speech, speakers.FRAME_SAMPLES)
    spectra = np.ascontiguousarray(frames[:: speakers.HOP_SAMPLES]) @ _FOURIER_BASIS
    power = (spectra**2).reshape(len(spectra), 2, -1).sum(axis=1)
    return np.asarray(np.log(power / (power.mean() + 1e-20) + 1e-9), np.float16)


class ExcerptSampler:
    def __init__(self, clips: Sequence[Clip], spectrograms: Sequence[Spectrogram]) -> None:
        """Each of `spectrograms` must have at least MIN_FRAMES."""
        self._rng, self._spectrograms = np.random.default_rng(0), spectrograms
        # Unnamed speakers of one source may be one voice, so are never contrasted with each other.
        names = [clip.get_tag("speaker") or clip.get_tag("source") for clip in clips]
        self._voices = np.unique(names, return_inverse=True)[1]
        sessions: dict[tuple[object, ...], list[int]] = {}
        for index, clip in enumerate(clips):
            speaker = clip.get_tag("speaker") or clip.path
            key = clip.get_tag("source"), speaker, clip.is_synthetic, clip.get_tag("generator")
            sessions.setdefault(key, []).append(index)
        by_source: dict[object, list[list[int]]] = {}
        for (source, *_), members in sessions.items():
            by_source.setdefault(source, []).append(members)
        self._sources = list(by_source.values())
        frame_counts = [
            [sum(len(spectrograms[index]) for index in members) for members in source]
            for source in self._sources
        ]
        weights = np.array([np.sqrt(counts).sum() for counts in frame_counts]) ** 0.75
        self._source_probabilities = weights / weights.sum()
        self._noise = torch.empty(4096, len(speakers.FREQUENCY_BINS)).exponential_()

    def draw_batch(self) -> tuple[Tensor, Tensor]:
        """Return [2, voices, EXCERPT_SLICES, frames, bins] of power, and each voice's label."""
        rng, excerpts, labels = self._rng, [], []
        for source in rng.choice(len(self._sources), GROUP_COUNT, p=self._source_probabilities):
            for session in rng.integers(len(self._sources[source]), size=GROUP_VOICES):
                members = self._sources[source][session]
                first, second = (members[index] for index in rng.integers(len(members), size=2))
                second = second if rng.random() < OTHER_CLIP_PROBABILITY else first
                phase = rng.random()
                excerpts.append(
                    [self._cut_excerpt(first, phase), self._cut_excerpt(second, phase + 0.5)]
                )
                labels.append(self._voices[first])
        levels = torch.from_numpy(np.array(excerpts)).transpose(0, 1).float()
        power = self._augment_spectra(
            torch.unflatten(levels, 1, (GROUP_COUNT, GROUP_VOICES))
        ).flatten(1, 2)
        return torch.unflatten(power, 2, (EXCERPT_SLICES, SLICE_FRAMES)), torch.tensor(labels)

    def _cut_excerpt(self, clip: int, phase: float) -> Spectrogram:
        """Slices from `phase` onwards, as a fraction of the clip, which is treated as circular."""
        spectrogram = self._spectrograms[clip]
        starts = int(phase * len(spectrogram)) + SLICE_HOP_FRAMES * np.arange(EXCERPT_SLICES)
        frames = (starts[:, None] + np.arange(SLICE_FRAMES)).ravel()
        return np.asarray(spectrogram.take(frames, axis=0, mode="wrap"))

    def _augment_spectra(self, levels: Tensor) -> Tensor:
        """From [2, groups, voices, frames, bins] of log power. A group shares a line."""
        bin_count, bins = levels.shape[-1], torch.tensor(speakers.FREQUENCY_BINS)
        warps = 1 + MAX_FREQUENCY_WARP * (2 * torch.rand(GROUP_COUNT, 1, 1, 1) - 1)
        warped_bins = ((bins * warps).round().long() - bins[0]).clamp(0, bin_count - 1)
        levels = levels.gather(-1, warped_bins.expand_as(levels))

        def draw_responses(*shape: int) -> Tensor:
            knots = torch.randn(int(np.prod(shape)), 1, 6)
            curves = functional.interpolate(knots, bin_count, mode="linear", align_corners=True)
            return curves.view(*shape, 1, bin_count)

        def draw_flags(probability: float, *shape: int) -> Tensor:
            return torch.rand(*shape, 1, 1) < probability

        voices = GROUP_COUNT, GROUP_VOICES
        corner_bins = 3 + 8 * torch.rand(GROUP_COUNT, 1, 1, 1)
        high_pass = -torch.log1p((corner_bins / bins) ** 6) * draw_flags(0.4, GROUP_COUNT, 1)
        response = high_pass + 0.7 * draw_responses(GROUP_COUNT, 1)
        response = response + 0.8 * draw_responses(*voices) * draw_flags(0.3, *voices)
        power = (levels + (response + 0.2 * draw_responses(2, *voices))).exp()
        noise_levels = -4 - 7 * torch.rand(GROUP_COUNT, 1, 1, 1) + draw_responses(GROUP_COUNT, 1)
        noise = self._noise[torch.randint(len(self._noise), levels.shape[:-1])]
        return power + noise * (noise_levels.exp() * draw_flags(0.6, GROUP_COUNT, 1))
