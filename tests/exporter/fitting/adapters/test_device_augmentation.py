"""Augmentation in torch, against the effects that it stands in for."""

import numpy as np
import pytest
import soxr
import torch

from snap_exporter.fitting.adapters import device_augmentation
from snap_exporter.fitting.adapters.denoiser import train_denoisers
from snap_exporter.fitting.adapters.training import detect_narrowband

CPU = torch.device("cpu")


def compute_snr_db(actual, expected):
    return 10 * np.log10(np.sum(np.square(expected)) / np.sum(np.square(actual - expected)))


def test_telephone_matches_resampling_to_8_khz(speech):
    expected = soxr.resample(soxr.resample(speech.T, 16_000, 8000), 8000, 16_000).T
    actual = device_augmentation.apply_telephone(torch.from_numpy(speech))
    assert 25 < compute_snr_db(actual.numpy(), expected) < 50  # mu-law alone gives about 37 dB
    assert detect_narrowband(actual).all()
    assert not detect_narrowband(torch.from_numpy(speech)).any()


@pytest.mark.parametrize("seed", range(3))
def test_augmented_blocks_are_finite_and_differ_between_draws(speech, seed):
    torch.manual_seed(seed)
    augmenter = device_augmentation.DeviceAugmenter(None, 32_000, 4, CPU)
    blocks = device_augmentation.normalize_variance(torch.from_numpy(speech))
    blocks[0] = 0
    first, second = (augmenter.augment_blocks(blocks, []) for _ in range(2))
    assert first.shape == blocks.shape
    assert first.abs().max() < 2
    assert (first != second).any(1)[1:].all()


@pytest.mark.slow
def test_trained_denoisers_raise_the_snr(speech):
    clean = device_augmentation.normalize_variance(torch.from_numpy(speech[:, :4000]))

    def draw_pairs():
        return clean + torch.randn_like(clean) / 2, clean

    for denoiser in train_denoisers(draw_pairs, 40, CPU):
        noisy, _ = draw_pairs()
        before, after = (
            compute_snr_db(blocks.numpy(force=True), clean.numpy())
            for blocks in (noisy, denoiser(noisy))
        )
        assert after > before + 2
