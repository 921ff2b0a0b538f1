"""Augmentation with an acoustic library, and by the phase vocoder."""

import shutil

import numpy as np
import pytest

from helpers.support import run_snap_model, write_wav
from snap_agent.errors import ConfigError
from snap_exporter.data.augmentation import recorded
from snap_exporter.data.augmentation.presets import RECORDED_VIEWS, create_views
from snap_exporter.data.augmentation.time_stretch import stretch_time


@pytest.fixture
def acoustics_directory(tmp_path):
    rng, directory = np.random.default_rng(0), tmp_path / "acoustics"
    for name in recorded.SUBDIRECTORIES:
        (directory / name).mkdir(parents=True)
        decay = np.logspace(0, -3, 4000) if name in ("room", "device") else 1
        write_wav(directory / name / "a.wav", rng.normal(0, 0.1, 4000) * decay)
    return directory


@pytest.fixture
def library(acoustics_directory):
    return recorded.AcousticLibrary.from_directory(acoustics_directory)


@pytest.mark.parametrize("seed", range(8))
def test_recording_and_room_have_the_requested_levels(library, genuine, seed):
    rng = np.random.default_rng(seed)
    speech = genuine[: rng.integers(8000, 50_000)]
    noise = recorded.add_recording(speech, rng, library.noise, (12, 12), 1.5) - speech
    assert 20 * np.log10(speech.std() / noise.std()) == pytest.approx(12, abs=0.01)
    impulse = np.eye(1, 16_000, dtype=np.float32)[0]
    response = recorded.apply_room_response(impulse, rng, library.room, (6, 6), 1.5)
    assert 20 * np.log10(response[0] / np.linalg.norm(response[1:])) == pytest.approx(6, abs=0.01)


@pytest.mark.parametrize("view", RECORDED_VIEWS)
@pytest.mark.parametrize("gain", [0, 1])
def test_recorded_view_is_finite(library, genuine, view, gain):
    for seed in range(12):
        samples = create_views(library)[view](gain * genuine[:1600], np.random.default_rng(seed))
        assert (samples.dtype, np.isfinite(samples).all()) == (np.float32, True)


def test_library_without_audio_in_a_subdirectory_is_rejected(acoustics_directory):
    write_wav(acoustics_directory / "music" / "a.wav", np.zeros(4000))
    with pytest.raises(ConfigError, match="music: has no audio"):
        recorded.AcousticLibrary.from_directory(acoustics_directory)
    shutil.rmtree(acoustics_directory / "noise")
    with pytest.raises(ConfigError, match="noise: has no audio"):
        recorded.AcousticLibrary.from_directory(acoustics_directory)


@pytest.mark.slow
def test_recorded_channel_needs_the_library(fitted_directory, clips, acoustics_directory, capsys):
    arguments = "eval", fitted_directory, "--data", clips, "--channel", "music"
    assert run_snap_model(*arguments) == 2
    assert "--acoustics" in capsys.readouterr().err
    assert run_snap_model(*arguments, "--acoustics", acoustics_directory) == 0
    assert "| music | 8 | 8 |" in capsys.readouterr().out


@pytest.mark.parametrize("locks_phase", [False, True])
@pytest.mark.parametrize("ratio", [0.8, 1.25])
def test_stretch_changes_the_duration_but_not_the_pitch(ratio, locks_phase):
    tone = np.sin(2 * np.pi * 440 * np.arange(32_000) / 16_000).astype(np.float32)
    stretched = stretch_time(tone, ratio, 1024, locks_phase)
    assert len(stretched) == pytest.approx(ratio * len(tone), abs=1024)
    assert np.abs(np.fft.rfft(stretched[4000:20_000])).argmax() == 440
