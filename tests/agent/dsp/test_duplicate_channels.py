"""A channel is dropped only if it has no speech of its own."""

import numpy as np
import pytest
from scipy.signal import lfilter

from helpers.support import (
    concatenate_speech,
    get_speech_durations,
    run_ffmpeg,
    segment_files,
    segment_samples,
    write_wav,
)

TIMES_S = np.arange(96_000) / 16_000
NOTES_HZ = 220 * 2 ** ((TIMES_S * 3 // 1 * 5 % 12) / 12)
NOISE = np.random.default_rng(0).normal(size=len(TIMES_S))
COMMON_MODE_SIGNALS = {
    "50 Hz": np.sin(2 * np.pi * 50 * TIMES_S),
    "60 Hz and harmonics": sum(np.sin(2 * np.pi * 60 * k * TIMES_S) / k for k in (1, 2, 3, 5)),
    "tone": np.sin(2 * np.pi * 1000 * TIMES_S),
    "buzz": sum(np.sin(2 * np.pi * 50 * k * TIMES_S + k * k) / k for k in range(1, 70)),
    "noise": NOISE,
    "modulated noise": NOISE * (1.2 + np.sin(2 * np.pi * 1.3 * TIMES_S)),
    "music": sum(np.sin(2 * np.pi * k * NOTES_HZ * TIMES_S) / k for k in range(1, 8)),
}


def set_level(samples, level_db=0):
    return samples * (0.15 * 10 ** (level_db / 20) / samples.std())


def measure_speech(*channels):
    return get_speech_durations(segment_samples(np.stack(channels, axis=1)))


@pytest.fixture(scope="module")
def speech(synthetic):
    return synthetic[: len(TIMES_S)]


@pytest.mark.parametrize("speech_channel", [0, 1])
@pytest.mark.parametrize(
    ("name", "speech_db", "min_speech_s"),
    [
        ("50 Hz", -26, 4.5),
        ("60 Hz and harmonics", -26, 4.5),
        ("tone", -26, 4.5),
        ("buzz", -20, 4),
        ("noise", -12, 3),
        ("noise", -20, 4),
        ("modulated noise", -20, 4),
        ("music", -20, 3),
    ],
)
def test_speech_under_a_common_mode_signal_stays_in_its_channel(
    speech, name, speech_db, min_speech_s, speech_channel
):
    channels = [set_level(COMMON_MODE_SIGNALS[name]) * gain for gain in (1, -0.8)]
    channels[speech_channel] += set_level(speech, speech_db)
    durations = measure_speech(*channels)
    assert durations.pop(speech_channel) > min_speech_s
    assert sum(durations.values()) < 0.5


def test_parties_take_turns_under_hum(speech, genuine):
    hum, silence = set_level(COMMON_MODE_SIGNALS["50 Hz"]), np.zeros(48_000)
    first, second = np.append(genuine[:48_000], silence), np.append(silence, speech[:48_000])
    durations = measure_speech(hum + set_level(first, -24), hum + set_level(second, -24))
    assert durations == pytest.approx(measure_speech(first, second), abs=0.5)


def test_shared_voice_is_retained_beside_a_quieter_one(speech, genuine):
    shared = set_level(genuine[: len(speech)])
    durations = measure_speech(shared, shared + set_level(speech, -12))
    assert durations[0] == pytest.approx(measure_speech(shared)[None], abs=0.3)
    assert durations[1] > 2


def test_cancellation_does_not_depend_on_chunking(speech):
    hum = set_level(COMMON_MODE_SIGNALS["50 Hz"])
    call = np.stack([hum, hum + set_level(speech, -15)], axis=1)
    expected = concatenate_speech(segment_samples(call))
    split_indices = np.random.default_rng(0).integers(0, len(call), 30)
    assert len(expected)
    np.testing.assert_array_equal(
        concatenate_speech(segment_samples(call, split_indices=split_indices)), expected
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp3", "-b:a 32k -joint_stereo 0"),
        ("a.m4a", "-b:a 24k"),
        ("a.opus", "-b:a 12k"),
        ("a.wav", "-ar 8000 -c:a pcm_mulaw"),
        ("a.wav", "-c:a adpcm_ima_wav"),
    ],
)
def test_duplicate_through_a_lossy_codec_is_one_stream(speech, tmp_path, name, options):
    source = write_wav(tmp_path / "source.wav", np.stack([speech, 0.7 * speech], axis=1))
    durations = get_speech_durations(segment_files(run_ffmpeg(source, tmp_path / name, options)))
    assert list(durations) == [0]


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp3", "-b:a 32k -joint_stereo 0"), ("a.wav", "-c:a pcm_mulaw")]
)
def test_duplicate_of_speech_in_noise_keeps_its_speech(speech, tmp_path, name, options):
    noisy = set_level(speech, -6) + set_level(lfilter([1], [1, -0.9], NOISE), -10)
    source = write_wav(tmp_path / "source.wav", np.stack([noisy, 0.7 * noisy], axis=1))
    durations = get_speech_durations(segment_files(run_ffmpeg(source, tmp_path / name, options)))
    assert durations == {0: pytest.approx(measure_speech(noisy)[None], abs=1)}


def test_filtered_or_noisy_duplicate_is_one_stream(speech):
    noisy = speech + 0.03 * speech.std() * np.random.default_rng(0).normal(size=(2, len(speech)))
    assert list(measure_speech(*noisy)) == [0]
    assert list(measure_speech(speech, lfilter([0.4], [1, -0.6], speech))) == [0]
