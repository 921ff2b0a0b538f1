"""Trains the final network and one per fold. Each result is cached, so a run can be resumed."""

import hashlib
import multiprocessing
import pickle
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from snap_agent.storage import compute_file_digest, get_cache_directory, write_private_file
from snap_agent.units import Float32Array
from snap_exporter.backbones.adapters import LowRankUpdate
from snap_exporter.backbones.checkpoint import Checkpoint
from snap_exporter.data.augmentation.recorded import AcousticLibrary
from snap_exporter.data.datasets import Clip
from snap_exporter.data.embeddings import PREPROCESSING_VERSION, Example
from snap_exporter.data.view_files import write_views
from snap_exporter.fitting.adapters.speech_pool import SpeechPool
from snap_exporter.fitting.adapters.training import NetworkTrainer
from snap_exporter.fitting.embedding_summary import EmbeddingSummary, summarize_examples
from snap_exporter.fitting.head.training import assign_folds
from snap_exporter.graph.head import Head, Readout
from snap_exporter.recipe import AdapterSettings, Recipe

Result = TypeVar("Result")

FOLD_COUNT = 3
TRAINING_VERSION = 1  # part of the cache key; increment it when training gives other results


@dataclass(frozen=True)
class TrainedNetwork:
    adapters: dict[str, LowRankUpdate]
    subspace: Float32Array
    readouts: list[Readout]  # of each exit, and then of the head
    typical: Float32Array  # [exits, width]: a genuine embedding, per unit of each exit tap's norm
    block_counts: NDArray[np.int64]  # [views, clips], of the speech that it was trained on


@dataclass(frozen=True)
class AdapterTrainingResult:
    network: TrainedNetwork
    summary: EmbeddingSummary
    # [blocks, readouts, values], ordered by view and then clip, from networks without that fold
    held_out_values: Float32Array
    held_out_column: str


def train_adapters(
    checkpoint: Checkpoint,
    recipe: Recipe,
    settings: AdapterSettings,
    clips: Sequence[Clip],
    library: AcousticLibrary | None,
    device: torch.device,
) -> AdapterTrainingResult:
    speech_directory, directory = find_cache_directories(recipe, settings, clips, library)
    examples_file = speech_directory / f"{directory.name}.pickle"
    folds, held_out_column = assign_folds(clips, FOLD_COUNT)

    @cache
    def get_trainer() -> NetworkTrainer:
        files = write_views(clips, recipe, library, speech_directory)
        pool = SpeechPool.load(files, device)
        return NetworkTrainer(checkpoint, recipe, settings, clips, pool, library)

    def score_fold(fold: int) -> NDArray[np.float16]:
        trainer = get_trainer()
        network = trainer.train_network(folds != fold, f"training without fold {fold + 1}")
        outputs = trainer.iterate_outputs(network, trainer.pool.find_rows(folds == fold))
        return torch.cat([batch.values for batch in outputs]).half().numpy(force=True)

    def train_final_network() -> TrainedNetwork:
        network, examples = _train_and_embed(get_trainer(), recipe, clips)
        _save_result(examples_file, examples)
        return network

    network = _load_or_compute(directory / "network.pickle", train_final_network)
    readout = network.readouts[-1]
    head = Head(network.subspace, readout.weights[:, 0], float(readout.bias[0]))
    summarize = partial(_summarize_file, examples_file, head, recipe.window_blocks)
    # The summary needs only the CPU. In a thread it would delay each kernel launch.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        summary = executor.submit(_load_or_compute, directory / "summary.pickle", summarize)
        fold_values = [
            _load_or_compute(directory / f"fold{fold}.pickle", partial(score_fold, fold))
            for fold in range(folds.max() + 1)
        ]
    block_folds = np.repeat(np.tile(folds, len(recipe.views)), network.block_counts.ravel())
    values = np.empty((len(block_folds), *fold_values[0].shape[1:]), np.float32)
    values[block_folds.argsort(kind="stable")] = np.concatenate(fold_values)
    result = AdapterTrainingResult(network, summary.result(), values, held_out_column)
    shutil.rmtree(speech_directory, ignore_errors=True)  # it holds the user's audio
    return result


def is_training_cached(
    recipe: Recipe,
    settings: AdapterSettings,
    clips: Sequence[Clip],
    library: AcousticLibrary | None,
) -> bool:
    """Return whether `train_adapters` has no network left to train."""
    directory = find_cache_directories(recipe, settings, clips, library)[1]
    return (directory / f"fold{FOLD_COUNT - 1}.pickle").is_file()


def find_cache_directories(
    recipe: Recipe,
    settings: AdapterSettings,
    clips: Sequence[Clip],
    library: AcousticLibrary | None,
) -> tuple[Path, Path]:
    """Return the directories of the augmented speech and of the training results."""
    audio = [compute_file_digest(clip.path) for clip in clips], library and library.compute_digest()
    views = recipe.views, recipe.view_fractions
    speech_inputs = audio, views, recipe.block_samples, PREPROCESSING_VERSION
    labels = [(clip.is_synthetic, clip.tags) for clip in clips]
    model = recipe.encoders, recipe.exits, recipe.nulled[0], recipe.window_blocks
    training = recipe.emphasis, settings, TRAINING_VERSION
    speech_key, training_key = (
        hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()[:16]
        for inputs in (speech_inputs, (speech_inputs, labels, model, training))
    )
    root = get_cache_directory()
    return root / "speech" / speech_key, root / "adapters" / training_key


def _load_or_compute(file: Path, compute: Callable[[], Result]) -> Result:
    if file.is_file():
        result: Result = pickle.loads(file.read_bytes())
        return result
    _save_result(file, result := compute())
    return result


def _save_result(file: Path, result: object) -> None:
    with write_private_file(file) as output:
        pickle.dump(result, output)


def _summarize_file(examples_file: Path, head: Head, window_blocks: int) -> EmbeddingSummary:
    return summarize_examples(pickle.loads(examples_file.read_bytes()), head, window_blocks)


def _train_and_embed(
    trainer: NetworkTrainer, recipe: Recipe, clips: Sequence[Clip]
) -> tuple[TrainedNetwork, list[Example]]:
    """Train on all `clips`, and embed each in its clean view and in one other."""
    network = trainer.train_network(np.ones(len(clips), bool), "training on all clips")
    counts, clean_view = trainer.pool.block_counts, recipe.views.index("clean")
    keys = np.random.default_rng(0).random(counts.shape) * (counts > 0)
    keys[clean_view] = 0
    is_selected = keys == keys.max(axis=0)
    is_selected[clean_view] = True
    is_selected &= counts > 0
    batches = [
        [tensor.half().cpu() for tensor in (batch.values[:, -1, 0], batch.pooled, batch.exit_norms)]
        for batch in trainer.iterate_outputs(network, trainer.pool.find_rows(is_selected))
    ]
    logits, pooled, exit_norms = (torch.cat(parts).numpy() for parts in zip(*batches, strict=True))
    is_genuine = logits <= np.median(logits)
    typical = (
        (1 / exit_norms[is_genuine].astype(np.float32)).T
        @ pooled[is_genuine]
        / int(is_genuine.sum())
    )
    arrays = np.split(pooled, counts[is_selected].cumsum()[:-1])
    embeddings = {str(index): array for index, array in enumerate(arrays)}
    examples = [
        Example(clips[clip], recipe.views[view], len(embeddings[key]), embeddings, key)
        for key, (view, clip) in zip(embeddings, np.argwhere(is_selected), strict=True)
    ]
    adapters = {
        layer.tensor_name: LowRankUpdate(
            *(factor.half().numpy(force=True) for factor in (layer.up, layer.down))
        )
        for layer in network.encoder.iterate_adapters()
    }
    subspace = network.subspace.numpy(force=True)
    return TrainedNetwork(adapters, subspace, network.export_readouts(), typical, counts), examples
