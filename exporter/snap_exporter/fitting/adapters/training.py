"""The loss and the optimizer that train a `Network`."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from tqdm import trange

from snap_agent.units import SAMPLE_RATE
from snap_exporter.backbones.checkpoint import Checkpoint
from snap_exporter.data.augmentation.recorded import AcousticLibrary
from snap_exporter.data.datasets import Clip
from snap_exporter.fitting.adapters.batches import Batch, BatchSampler
from snap_exporter.fitting.adapters.denoiser import train_denoisers
from snap_exporter.fitting.adapters.device_augmentation import DeviceAugmenter
from snap_exporter.fitting.adapters.network import Network, NetworkOutputs
from snap_exporter.fitting.adapters.speech_pool import SpeechPool
from snap_exporter.recipe import AdapterSettings, Recipe

EXIT_LOSS_WEIGHT = 0.15  # of each exit, against 1 for the head
READOUT_LEARNING_RATE, WEIGHT_DECAY, WARMUP_FRACTION = 0.003, 0.05, 0.06
INITIALIZATION_BATCH_COUNT = 8
MAX_BANK_SIZE, MAX_DENOISER_STEPS = 2000, 600
# A block is narrowband if the band above this frequency is this far below its total power.
HIGH_BAND_HZ, NARROWBAND_DB = 4400, -55


class NetworkTrainer:
    """Holds what the networks of all folds share. None of it depends on the labels."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe,
        settings: AdapterSettings,
        clips: Sequence[Clip],
        pool: SpeechPool,
        library: AcousticLibrary | None,
    ) -> None:
        self.pool, self._device = pool, pool.blocks.device
        self._checkpoint, self._recipe, self._settings = checkpoint, recipe, settings
        bank_size = min(settings.steps, MAX_BANK_SIZE)
        augmenter = DeviceAugmenter(library, recipe.block_samples, bank_size, self._device)
        self._create_sampler = partial(BatchSampler, pool, augmenter, recipe, clips)
        sampler = self._create_sampler(np.ones(len(clips), bool))
        self._denoisers = train_denoisers(
            partial(sampler.draw_denoising_pairs, settings.batch_blocks // 4),
            min(settings.steps, MAX_DENOISER_STEPS),
            self._device,
        )
        names = [clip.get_tag("speaker") or str(clip.path) for clip in clips]
        is_synthetic = [clip.is_synthetic for clip in clips]
        self._speakers = np.where(is_synthetic, -1, np.unique(names, return_inverse=True)[1])

    def train_network(self, mask: NDArray[np.bool_], title: str) -> Network:
        """Train on the clips where `mask` is true, for the same number of epochs at any size."""
        settings, sampler = self._settings, self._create_sampler(mask)
        network = self._create_network(sampler)
        groups = [
            {"params": list(network.encoder.parameters()), "lr": settings.learning_rate},
            {"params": list(network.readouts.parameters()), "lr": READOUT_LEARNING_RATE},
        ]
        optimizer = torch.optim.AdamW(
            groups, betas=(0.9, 0.98), weight_decay=WEIGHT_DECAY, fused=True
        )
        step_count = max(2, round(settings.steps * mask.mean()))

        def compute_rate_factor(step: int) -> float:
            progress = (step + 1) / (step_count + 1)
            return min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_rate_factor)
        for _ in trange(step_count, desc=title, unit="step", delay=1, mininterval=1):
            batch = sampler.draw_batch(settings.batch_blocks, self._denoisers)
            optimizer.zero_grad()
            torch.autograd.backward(self._compute_loss(network(batch.audio).values, batch))
            torch.nn.utils.clip_grad_norm_(network.encoder.parameters(), 1.0)
            optimizer.step()
            schedule.step()
        return network.eval()

    def iterate_outputs(self, network: Network, rows: NDArray[np.intp]) -> Iterator[NetworkOutputs]:
        """Yield the outputs of `network` for `rows` of the pool, batch by batch."""
        for batch in torch.split(
            torch.from_numpy(rows).to(self._device), 2 * self._settings.batch_blocks
        ):
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                outputs = network(self.pool.blocks[batch])
            yield outputs

    def _create_network(self, sampler: BatchSampler) -> Network:
        torch.manual_seed(0)
        recipe, settings = self._recipe, self._settings
        network = Network(self._checkpoint, recipe, settings.rank, len(recipe.views) + 1)
        network.to(self._device)
        batches = [
            sampler.draw_batch(settings.batch_blocks, self._denoisers)
            for _ in range(INITIALIZATION_BATCH_COUNT)
        ]
        speakers = self._speakers[np.concatenate([batch.clips for batch in batches])]
        network.eval().initialize_readouts(
            [batch.audio for batch in batches], torch.from_numpy(speakers).to(self._device)
        )
        if self._device.type == "cuda":
            for module in (*network.encoder.expansions, *network.encoder.connections):
                module.compile(dynamic=False)
        return network.train()

    def _compute_loss(self, values: Tensor, batch: Batch) -> Tensor:
        """Cross-entropy of each readout's logit, plus the squared error of its line measures."""
        logits, smoothing = values[..., 0], self._settings.label_smoothing
        labels = batch.is_synthetic * (1 - 2 * smoothing) + smoothing
        losses = functional.binary_cross_entropy_with_logits(
            logits, labels[:, None].expand_as(logits), reduction="none"
        ).mean(0)
        row_count = len(batch.views)
        view_indices = torch.arange(len(self._recipe.views), device=values.device)
        is_narrowband = detect_narrowband(batch.audio[:row_count])
        expected = torch.column_stack([batch.views[:, None] == view_indices, is_narrowband]).float()
        line_errors = values[:row_count, :, 1:] - expected[:, None]
        return losses[-1] + EXIT_LOSS_WEIGHT * losses[:-1].sum() + line_errors.square().mean()


def detect_narrowband(blocks: Tensor) -> Tensor:
    """Return whether each of [blocks, samples] has almost no power above `HIGH_BAND_HZ`."""
    window = torch.hann_window(blocks.shape[1], device=blocks.device)
    power = torch.fft.rfft(blocks * window).abs().square()
    high_band = power[:, HIGH_BAND_HZ * blocks.shape[1] // SAMPLE_RATE :]
    return torch.lt(high_band.sum(1), power.sum(1) * 10 ** (NARROWBAND_DB / 10))
