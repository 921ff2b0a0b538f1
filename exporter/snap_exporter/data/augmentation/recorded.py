"""Augmentation with recorded noise and music, and with measured impulse responses."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from numpy.random import Generator
from scipy import signal

from snap_agent.audio.discovery import iter_audio_files
from snap_agent.audio.reader import read_mono
from snap_agent.errors import ConfigError
from snap_agent.units import Float32Array, seconds_to_samples
from snap_exporter.data.augmentation import acoustics

SUBDIRECTORIES = ("noise", "music", "room", "device")
DIRECT_PATH_SAMPLES = seconds_to_samples(0.0025)
MAX_RESPONSE_SAMPLES = seconds_to_samples(1.5)


@dataclass(frozen=True)
class AcousticLibrary:
    """16 kHz mono signals, none of them silent. `room` and `device` are impulse responses."""

    noise: list[Float32Array]
    music: list[Float32Array]
    room: list[Float32Array]
    device: list[Float32Array]

    @classmethod
    def from_directory(cls, directory: Path) -> "AcousticLibrary":
        """Read each of `SUBDIRECTORIES`. Raises ConfigError if one has no audio."""
        return cls(*(_read_signals(directory / name) for name in SUBDIRECTORIES))

    def compute_digest(self) -> str:
        digest = hashlib.sha256()
        for name in SUBDIRECTORIES:
            digest.update(name.encode())
            for samples in getattr(self, name):
                digest.update(samples.tobytes())
        return digest.hexdigest()[:16]


def _read_signals(directory: Path) -> list[Float32Array]:
    files = sorted(iter_audio_files(directory)) if directory.is_dir() else []
    signals = [np.trim_zeros(samples) for samples in map(read_mono, files) if samples.any()]
    if not signals:
        raise ConfigError(
            f"{directory}: has no audio other than silence. --acoustics needs the subdirectories "
            f"{', '.join(SUBDIRECTORIES)}."
        )
    return signals


def add_recording(
    samples: Float32Array,
    rng: Generator,
    recordings: list[Float32Array],
    snr_db: tuple[float, float],
    max_stretch: float = 1,
) -> Float32Array:
    """Mix in a looped excerpt of one of `recordings`, resampled by up to `max_stretch`."""
    recording, stretch = (
        recordings[rng.integers(len(recordings))],
        max_stretch ** rng.uniform(-1, 1),
    )
    indices = rng.integers(len(recording)) + np.arange(int(len(samples) / stretch) + 2)
    excerpt = acoustics.stretch_samples(recording.take(indices, mode="wrap"), stretch)
    return acoustics.mix_at_snr(samples, excerpt[: len(samples)], rng.uniform(*snr_db))


def apply_room_response(
    samples: Float32Array,
    rng: Generator,
    responses: list[Float32Array],
    direct_db: tuple[float, float],
    max_stretch: float = 1,
) -> Float32Array:
    """Convolve with a measured tail, behind a direct path whose energy is `direct_db` above it.

    The response is resampled by up to `max_stretch`, which scales the room.
    """
    response = responses[rng.integers(len(responses))]
    response = response[np.abs(response).argmax() :][:MAX_RESPONSE_SAMPLES]
    tail = acoustics.stretch_samples(response, max_stretch ** rng.uniform(-1, 1))
    return acoustics.convolve_tail(samples, tail, DIRECT_PATH_SAMPLES, rng.uniform(*direct_db))


def apply_loudspeaker(
    samples: Float32Array, rng: Generator, responses: list[Float32Array]
) -> Float32Array:
    """Clip softly, as a small driver does, and convolve with a measured device's response."""
    drive = np.float32(rng.uniform(0.3, 3) / (np.abs(samples).max() + 1e-9))
    response = responses[rng.integers(len(responses))]
    onset = max(0, int(np.abs(response).argmax()) - DIRECT_PATH_SAMPLES)
    output = signal.fftconvolve(np.tanh(samples * drive), response[onset:][:MAX_RESPONSE_SAMPLES])
    return cast(Float32Array, output[: len(samples)].astype(np.float32))
