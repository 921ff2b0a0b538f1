"""Channel conditions, training views and noise suppressors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.support import find_executable
from snap_exporter.data.augmentation import suppressors
from snap_exporter.data.augmentation.presets import CHANNEL_CONDITIONS, create_views

VIEWS = create_views()


@pytest.mark.parametrize("name", sorted(CHANNEL_CONDITIONS.keys() - {"clean", "stretch"}))
def test_condition_changes_samples_but_not_duration(genuine, name):
    find_executable("sox")
    augmented = CHANNEL_CONDITIONS[name](genuine, np.random.default_rng(0))
    assert len(augmented) == pytest.approx(len(genuine), abs=1500)
    assert np.abs(augmented[:160_000] - genuine[:160_000]).max() > 1e-3
    power = np.abs(np.fft.rfft(augmented)) ** 2
    is_narrow = power[len(power) * 9 // 16 :].sum() < 1e-6 * power.sum()
    assert is_narrow == (name in ("g711", "gsm", "amr", "g723", "g729", "mp3_8khz"))


@pytest.mark.parametrize("view", sorted(VIEWS.keys() - {"clean"}))
@settings(max_examples=12)
@given(
    seed=st.integers(0, 2**32), length=st.sampled_from([1600, 20_000]), gain=st.sampled_from([0, 1])
)
def test_view_is_deterministic_and_finite(genuine, view, seed, length, gain):
    find_executable("sox")
    clip = gain * genuine[16_000:][:length]
    first, second = (VIEWS[view](clip, np.random.default_rng(seed)) for _ in "ab")
    np.testing.assert_array_equal(first, second)
    assert (first.dtype, np.isfinite(first).all()) == (np.float32, True)


@pytest.mark.parametrize(
    "suppress",
    [
        suppressors.apply_spectral_suppressor,
        suppressors.apply_rnnoise,
        suppressors.apply_webrtc_suppressor,
    ],
)
def test_suppressor_attenuates_noise_more_than_speech(genuine, suppress):
    rng = np.random.default_rng(0)
    noisy = np.append(genuine[:96_000], np.zeros(48_000)) + rng.normal(0, 0.003, 144_000)
    cleaned = suppress(noisy.astype(np.float32), rng)
    assert cleaned[:96_000].std() > 0.6 * noisy[:96_000].std()
    assert cleaned[-16_000:].std() < 0.6 * noisy[-16_000:].std()
