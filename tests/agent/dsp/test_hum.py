"""Mains hum is removed before the speech gate and the model. Other audio is unchanged."""

import numpy as np
import pytest

from helpers.support import (
    concatenate_speech,
    get_speech_durations,
    segment_samples,
    write_wav,
)
from snap_agent.dsp.hum import HumCanceller

FRAME_SAMPLES = 512
SAMPLE_COUNT = 192 * FRAME_SAMPLES


def create_hum(frequency_hz, orders):
    phases = 2 * np.pi * frequency_hz * np.arange(SAMPLE_COUNT) / 16_000
    hum = sum(np.sin(order * phases + order**2) / order for order in orders)
    return (0.15 * hum / hum.std()).astype(np.float32)


def cancel_hum(samples):
    return HumCanceller().cancel_hum(samples.reshape(-1, FRAME_SAMPLES), 0).ravel()


@pytest.fixture(scope="module")
def speech(synthetic):
    """26 dB below `create_hum`."""
    return synthetic[:SAMPLE_COUNT] * np.float32(0.0075 / synthetic[:SAMPLE_COUNT].std())


@pytest.mark.parametrize(
    ("frequency_hz", "orders"),
    [(50, [1]), (60.1, [1]), (49.8, [2]), (59.95, [1, 2, 3, 5]), (50.03, range(1, 70))],
)
def test_mono_speech_under_hum_passes_the_gate(speech, frequency_hz, orders):
    expected_s = get_speech_durations(segment_samples(speech))[None]
    durations = get_speech_durations(segment_samples(speech + create_hum(frequency_hz, orders)))
    assert durations == {None: pytest.approx(expected_s, abs=0.6)}


def test_synthetic_speech_under_harmonic_hum_alerts(detector, speech, tmp_path):
    path = write_wav(tmp_path / "a.wav", speech + create_hum(59.97, [1, 2, 3, 5]))
    assert [summary.verdict for summary in detector.score_file(path)] == ["synthetic"]


def test_speech_without_loud_hum_is_unchanged(speech, genuine, voices):
    faint_hum = 0.003 * create_hum(50, [1, 3])
    for samples in genuine, *voices.values(), (speech + faint_hum)[16_000:]:
        samples = samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES]
        np.testing.assert_array_equal(cancel_hum(samples), samples)


def test_silence_after_hum_stays_silent():
    samples = create_hum(50, [1]) * (np.arange(SAMPLE_COUNT) < 100 * FRAME_SAMPLES)
    output = cancel_hum(samples)
    assert np.abs(output[8 * FRAME_SAMPLES : 100 * FRAME_SAMPLES]).max() < 1e-3
    assert not output[100 * FRAME_SAMPLES :].any()


def test_cancellation_continues_after_lost_audio():
    hum, canceller = create_hum(60.05, [1, 3]), HumCanceller()
    canceller.cancel_hum(hum[: 32 * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES), 0)
    position = 32 * FRAME_SAMPLES + 333
    frames = hum[position:][: 32 * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    assert np.abs(canceller.cancel_hum(frames, position)).max() < 2e-3


def test_hum_cancellation_does_not_depend_on_chunking(speech):
    samples = speech + create_hum(50.02, [1, 3])
    split_indices = np.random.default_rng(0).integers(0, len(samples), 200)
    expected = concatenate_speech(segment_samples(samples))
    assert len(expected)
    np.testing.assert_array_equal(
        concatenate_speech(segment_samples(samples, split_indices=split_indices)), expected
    )
