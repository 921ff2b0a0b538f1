"""Writes the gated speech of clips in each training view to files, on every core."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from snap_agent.model.runtime import count_usable_cores
from snap_agent.storage import write_private_file
from snap_agent.units import Float32Array
from snap_exporter.data.augmentation.effect import Effect
from snap_exporter.data.augmentation.presets import create_views
from snap_exporter.data.augmentation.recorded import AcousticLibrary
from snap_exporter.data.clip_audio import read_speech_blocks
from snap_exporter.data.datasets import Clip
from snap_exporter.data.view_sampling import assign_views
from snap_exporter.recipe import Recipe, View

CHUNK_CLIPS = 16

_worker_effects: dict[str, Effect | None] = {}


def write_views(
    clips: Sequence[Clip], recipe: Recipe, library: AcousticLibrary | None, directory: Path
) -> list[Path]:
    """Return a file of raw float32 blocks per view in `directory`, writing those that are missing.

    16 bits would not do: the encoder standardizes each band, so it responds to rounding noise in
    an empty one.
    """
    files = [directory / f"{view}.f32" for view in recipe.views]
    # Processes, because codecs and suppressors hold the GIL between their frames.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(count_usable_cores(), context, _initialize_worker, (library,)) as pool:
        for view, file, mask in zip(recipe.views, files, assign_views(clips, recipe), strict=True):
            if file.with_suffix(".npy").is_file():
                continue
            indices = np.flatnonzero(mask).tolist()
            jobs = [(clips[index].path, recipe.block_samples, view) for index in indices]
            results = pool.map(_read_normalized_blocks, jobs, chunksize=CHUNK_CLIPS)
            counts = np.zeros(len(clips), np.int64)
            with write_private_file(file) as output:
                progress = tqdm(indices, f"augmenting, {view}", unit="clip", delay=1, mininterval=1)
                for index, blocks in zip(progress, results, strict=True):
                    output.write(blocks.tobytes())
                    counts[index] = len(blocks)
            with write_private_file(file.with_suffix(".npy")) as output:
                np.save(output, counts)
    return files


def _initialize_worker(library: AcousticLibrary | None) -> None:
    threadpool_limits(1)
    _worker_effects.update(create_views(library))


def _read_normalized_blocks(job: tuple[Path, int, View]) -> Float32Array:
    path, block_samples, view = job
    blocks = np.array(read_speech_blocks(path, block_samples, _worker_effects[view], view))
    return np.asarray(blocks / (blocks.std() + 1e-12) if blocks.size else blocks, np.float32)
