"""Load the greetings and hold messages that `--ignore` excludes from scoring."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from snap_agent.audio.discovery import iter_audio_files
from snap_agent.audio.reader import read_mono
from snap_agent.dsp.fingerprints import Fingerprint, FingerprintIndex
from snap_agent.dsp.prompt_matcher import MIN_PROMPT_FRAMES
from snap_agent.dsp.spectrogram import FRAMES_PER_SECOND, compute_energy, compute_spectrogram
from snap_agent.errors import ConfigError, InputError

SILENCE_ENERGY_FRACTION = 1e-4  # of the mean energy; quieter frames at either end are trimmed


def load_prompts(locations: Iterable[Path]) -> FingerprintIndex:
    """Return an index of the audio files in `locations`, which are files or directories.

    Raises `ConfigError` for an empty directory, or a file that is unreadable or too short.
    """
    index = FingerprintIndex()
    for location in locations:
        files = list(iter_audio_files(location)) if location.is_dir() else [location]
        if not files:
            raise ConfigError(f"{location}: contains no audio files. Add the prompts to ignore.")
        for file in files:
            index.add_fingerprint(_load_prompt(file))
    return index


def hash_prompts(index: FingerprintIndex | None) -> list[str]:
    """Return the sorted SHA-256 digests of the prompts' spectrograms, ignoring their names."""
    return (
        sorted(
            hashlib.sha256(fingerprint.magnitudes.tobytes()).hexdigest()
            for fingerprint in index.fingerprints
        )
        if index
        else []
    )


def _load_prompt(file: Path) -> Fingerprint:
    try:
        magnitudes = compute_spectrogram(read_mono(file))
    except InputError as error:
        raise ConfigError(f"ignore: {error}") from error
    energies = compute_energy(magnitudes)
    active_frames = np.flatnonzero(
        energies > SILENCE_ENERGY_FRACTION * energies.sum() / max(len(energies), 1)
    )
    prompt = (
        Fingerprint.from_magnitudes(str(file), magnitudes[active_frames[0] : active_frames[-1] + 1])
        if len(active_frames)
        else None
    )
    if not prompt or prompt.get_active_mask(0, len(prompt.magnitudes)).sum() < MIN_PROMPT_FRAMES:
        raise ConfigError(
            f"{file}: has under {MIN_PROMPT_FRAMES / FRAMES_PER_SECOND:.1f} s of audio, too little "
            "to recognise. Remove it."
        )
    return prompt
