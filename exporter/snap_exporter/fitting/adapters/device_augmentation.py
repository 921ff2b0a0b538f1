"""Augmentation on the training device, which gives a clean block new acoustics at every draw."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from snap_agent.units import SAMPLE_RATE
from snap_exporter.data.augmentation.codecs import PHONE_RATE
from snap_exporter.data.augmentation.presets import create_background_effect, create_room_effect
from snap_exporter.data.augmentation.recorded import AcousticLibrary

BlockEffect = Callable[[Tensor], Tensor]  # [blocks, samples] to the same shape

# The fraction of a batch's blocks that each effect is applied to.
ROOM_FRACTION, BACKGROUND_FRACTION, DENOISED_FRACTION = 0.35, 0.55, 0.24
TELEPHONE_FRACTION, MU_LAW_FRACTION, PCM16_FRACTION = 0.5, 0.6, 0.3
PASSBAND_FRACTION = 0.91  # of the Nyquist frequency, as in soxr
MU = 255


class DeviceAugmenter:
    def __init__(
        self,
        library: AcousticLibrary | None,
        block_samples: int,
        bank_size: int,
        device: torch.device,
    ) -> None:
        """Draw `bank_size` backgrounds and impulse responses from the effects of the views."""
        rng = np.random.default_rng(0)
        add_background, add_room = create_background_effect(library), create_room_effect(library)
        carrier = rng.standard_normal(block_samples, np.float32)
        impulse = np.eye(1, block_samples, dtype=np.float32)[0]
        backgrounds, responses = (
            torch.from_numpy(np.stack(rows)).to(device)
            for rows in (
                [add_background(carrier, rng) - carrier for _ in range(bank_size)],
                [add_room(impulse, rng) for _ in range(bank_size)],
            )
        )
        self._background_levels = backgrounds.std(1, keepdim=True)
        self._backgrounds, self._responses = torch.fft.rfft(backgrounds), torch.fft.rfft(responses)

    def augment_blocks(self, blocks: Tensor, denoisers: Sequence[BlockEffect]) -> Tensor:
        """Return unit-variance `blocks` with random acoustics, enhancement and bandwidth."""
        blocks = blocks * torch.randn_like(blocks[:, :1]).sign()
        blocks = _apply_to_fraction(ROOM_FRACTION, self._add_rooms, blocks)
        blocks = _apply_to_fraction(BACKGROUND_FRACTION, self.add_backgrounds, blocks)
        for denoiser in denoisers:
            blocks = _apply_to_fraction(DENOISED_FRACTION / len(denoisers), denoiser, blocks)
        peak_db = -1 - 19 * torch.rand_like(blocks[:, :1])
        blocks = blocks * 10 ** (peak_db / 20) / (blocks.abs().amax(1, keepdim=True) + 1e-9)
        blocks = _apply_to_fraction(TELEPHONE_FRACTION, apply_telephone, blocks)
        return _apply_to_fraction(PCM16_FRACTION, partial(_quantize_samples, bits=16), blocks)

    def add_backgrounds(self, blocks: Tensor) -> Tensor:
        """Add backgrounds, each with a random spectral envelope and circular shift."""
        indices = torch.randint(len(self._backgrounds), blocks.shape[:1], device=blocks.device)
        bins = torch.arange(self._backgrounds.shape[1], device=blocks.device)
        knots = torch.randn(len(blocks), 1, 8, device=blocks.device) / 2
        envelopes = functional.interpolate(knots, len(bins), mode="linear")[:, 0].exp()
        shifts = torch.randint_like(indices, blocks.shape[1])[:, None]
        phases = (shifts * bins % blocks.shape[1]) * (2 * np.pi / blocks.shape[1])
        spectra = self._backgrounds[indices] * torch.polar(envelopes, phases)
        backgrounds = normalize_variance(torch.fft.irfft(spectra, blocks.shape[1]))
        return blocks + backgrounds * self._background_levels[indices]

    def _add_rooms(self, blocks: Tensor) -> Tensor:
        """The convolution is circular, so a block starts in the tail of earlier speech."""
        indices = torch.randint(len(self._responses), blocks.shape[:1], device=blocks.device)
        spectra = torch.fft.rfft(blocks) * self._responses[indices]
        return normalize_variance(torch.fft.irfft(spectra, blocks.shape[1]))


def normalize_variance(blocks: Tensor) -> Tensor:
    return blocks / (blocks.std(1, keepdim=True) + 1e-9)


def resample_blocks(blocks: Tensor, sample_count: int) -> Tensor:
    """Return `blocks`, treated as periodic, resampled to `sample_count` samples each."""
    if sample_count == blocks.shape[1]:
        return blocks
    bin_count = min(sample_count, blocks.shape[1]) // 2 + 1
    ramp = torch.linspace(1, 0, bin_count, device=blocks.device) / (1 - PASSBAND_FRACTION)
    gains = torch.sin(ramp.clamp(max=1) * np.pi / 2) ** 2
    spectra = torch.fft.rfft(blocks, norm="forward")[:, :bin_count] * gains
    return torch.as_tensor(torch.fft.irfft(spectra, sample_count, norm="forward"))


def apply_telephone(blocks: Tensor) -> Tensor:
    """Sample `blocks`, whose peaks are at most 1, at 8 kHz as 16-bit PCM or mu-law."""
    narrowband = resample_blocks(blocks, blocks.shape[1] * PHONE_RATE // SAMPLE_RATE)
    encoded = _apply_to_fraction(MU_LAW_FRACTION, _apply_mu_law, _quantize_samples(narrowband, 16))
    return resample_blocks(encoded, blocks.shape[1])


def _apply_mu_law(blocks: Tensor) -> Tensor:
    compressed = _quantize_samples(torch.log1p(MU * blocks.abs()) / np.log1p(MU), 8)
    return blocks.sign() * torch.expm1(compressed * np.log1p(MU)) / MU


def _quantize_samples(blocks: Tensor, bits: int) -> Tensor:
    step = 2.0 ** (1 - bits)
    return torch.round(blocks / step) * step


def _apply_to_fraction(fraction: float, effect: BlockEffect, blocks: Tensor) -> Tensor:
    """The number of blocks is fixed, so that tensor shapes are the same in every step."""
    rows = torch.randperm(len(blocks), device=blocks.device)[
        : max(1, round(fraction * len(blocks)))
    ]
    return blocks.index_copy(0, rows, effect(blocks[rows]))
