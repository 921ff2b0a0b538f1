"""Draws class-balanced training batches of random excerpts from a speech pool."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snap_exporter.data.datasets import Clip
from snap_exporter.fitting.adapters.device_augmentation import (
    BlockEffect,
    DeviceAugmenter,
    normalize_variance,
    resample_blocks,
)
from snap_exporter.fitting.adapters.speech_pool import SpeechPool
from snap_exporter.fitting.head.training_set import compute_emphasis_weight, compute_source_weights
from snap_exporter.recipe import Recipe

IndexArray = NDArray[np.int64]

AUGMENTED_FRACTION = 0.35  # of a batch: clean excerpts that are augmented on the device
VIEW_WEIGHTS = {"clean": 2.0, "noisy": 0.5, "reverberant": 0.5}  # 1 for each other view
SPEEDS = 0.88, 0.94, 1, 1, 1, 1.06, 1.12  # of the augmented excerpts
DYNAMIC_RANGE_FRAME_SAMPLES = 400


class Batch(NamedTuple):
    audio: Tensor  # [blocks, samples]
    is_synthetic: Tensor  # [blocks], as floats
    views: Tensor  # indices into the recipe's views, for the leading rows: those from the pool
    clips: IndexArray


class BatchSampler:
    def __init__(
        self,
        pool: SpeechPool,
        augmenter: DeviceAugmenter,
        recipe: Recipe,
        clips: Sequence[Clip],
        mask: NDArray[np.bool_],
    ) -> None:
        """Only the clips where `mask` is true are drawn."""
        self._pool, self._first_rows, self._augmenter = pool, pool.first_rows, augmenter
        self._rng, self._clean_view = np.random.default_rng(0), recipe.views.index("clean")
        self._is_synthetic = np.array([clip.is_synthetic for clip in clips])
        weights = compute_source_weights(clips) * np.sqrt(pool.block_counts[self._clean_view])
        weights *= mask * [compute_emphasis_weight(clip, recipe.emphasis) for clip in clips]
        for members in self._is_synthetic, ~self._is_synthetic:
            weights[members] /= 2 * weights[members].sum()
        self._clip_probabilities = weights
        self._view_weights = np.array([[VIEW_WEIGHTS.get(view, 1)] for view in recipe.views])

    def draw_batch(self, block_count: int, denoisers: Sequence[BlockEffect]) -> Batch:
        clips, block_samples = self._draw_clips(block_count), self._pool.blocks.shape[1]
        pool_clips, augmented_clips = np.split(
            clips, [round((1 - AUGMENTED_FRACTION) * block_count)]
        )
        # The Gumbel-max trick: a weighted choice among the views that each clip has.
        keys = np.log(self._view_weights) + self._rng.gumbel(
            size=(len(self._view_weights), len(pool_clips))
        )
        views = np.where(self._pool.block_counts[:, pool_clips] > 0, keys, -np.inf).argmax(axis=0)
        sample_count = round(block_samples * self._rng.choice(SPEEDS))
        clean = self._cut_excerpts(augmented_clips, self._clean_view, sample_count)
        with torch.no_grad():
            augmented = self._augmenter.augment_blocks(
                resample_blocks(clean, block_samples), denoisers
            )
        audio = torch.cat([self._cut_excerpts(pool_clips, views, block_samples), augmented])
        labels = self._is_synthetic[clips].astype(np.float32)
        return Batch(audio, self._copy_to_device(labels), self._copy_to_device(views), clips)

    def draw_denoising_pairs(self, block_count: int) -> tuple[Tensor, Tensor]:
        """Return noisy blocks and their targets: the excerpts with the widest dynamic range."""
        clips = self._draw_clips(3 * block_count)
        excerpts = self._cut_excerpts(clips, self._clean_view, self._pool.blocks.shape[1])
        frames = excerpts.unfold(1, DYNAMIC_RANGE_FRAME_SAMPLES, DYNAMIC_RANGE_FRAME_SAMPLES)
        clean = excerpts[frames.std(2).amin(1).argsort()[:block_count]]
        return self._augmenter.add_backgrounds(clean), clean

    def _draw_clips(self, count: int) -> IndexArray:
        return self._rng.choice(len(self._is_synthetic), count, p=self._clip_probabilities)

    def _cut_excerpts(
        self, clips: IndexArray, views: IndexArray | int, sample_count: int
    ) -> Tensor:
        """Return an excerpt of each clip, treated as circular, from a random position."""
        samples, block_samples = self._pool.blocks.view(-1), self._pool.blocks.shape[1]
        lengths = self._pool.block_counts[views, clips] * block_samples
        columns = (
            self._rng.integers(lengths),
            lengths,
            self._first_rows[views, clips] * block_samples,
        )
        start, length, offset = self._copy_to_device(np.stack(columns))[..., None]
        positions = torch.arange(sample_count, device=samples.device)
        return normalize_variance(samples[offset + (start + positions) % length])

    def _copy_to_device(self, array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(self._pool.blocks.device, non_blocking=True)
