"""Decoding and segmentation of clips, with the same code as at inference."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from snap_agent.audio.decode import AudioChunk
from snap_agent.audio.reader import read_file, read_tracks
from snap_agent.pipeline.items import ScorerInput, collect_blocks
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.pipeline.segmentation.tracks import segment_tracks
from snap_agent.storage import compute_file_digest
from snap_agent.units import SAMPLE_RATE, Float32Array
from snap_exporter.data.augmentation.effect import Effect

MIN_CLIP_SAMPLES = SAMPLE_RATE // 10  # shorter audio has no speech and is too short to encode


def segment_clip(
    path: Path, block_samples: int, augmentation: Effect | None = None, salt: str = ""
) -> Iterator[ScorerInput]:
    """Yield the scorer's input for `path`, after `augmentation` if one is given.

    The augmentation is seeded by the file's SHA-256 and `salt`.
    """
    chunks = read_file(path) if augmentation is None else _read_augmented(augmentation, path, salt)
    return segment_tracks(chunks, str(path), SegmenterFactory(block_samples))


def read_speech_blocks(
    path: Path, block_samples: int, augmentation: Effect | None = None, salt: str = ""
) -> list[Float32Array]:
    """Return the speech blocks of the party with the most speech, to which the label applies.

    Raises InputError if the file cannot be decoded.
    """
    blocks_by_origin = collect_blocks(segment_clip(path, block_samples, augmentation, salt))
    return [block.samples for block in max(blocks_by_origin.values(), key=len, default=[])]


def _read_augmented(augmentation: Effect, path: Path, salt: str) -> Iterator[AudioChunk]:
    seed = [int(compute_file_digest(path), 16), *salt.encode()]
    for track_index, track in enumerate(read_tracks(path)):
        if len(track) >= MIN_CLIP_SAMPLES:
            # All channels use one seed, so duplicate channels remain identical.
            augmented = [
                augmentation(channel.copy(), np.random.default_rng(seed)) for channel in track.T
            ]
            track = np.stack(augmented, axis=1)
        yield AudioChunk(track_index, "pcm", track, SAMPLE_RATE)
