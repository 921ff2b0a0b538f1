"""Batched inference: speech blocks to embeddings, window logits and signatures."""

import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from snap_agent.errors import ConfigError
from snap_agent.model.contract import (
    EFFORT_INPUT,
    GRAPH_FORMAT,
    METADATA_KEY,
    SLICES_INPUT,
    SYNTHETIC_EXITS_FORMAT,
    Contract,
    Effort,
)
from snap_agent.model.runtime import RUNTIME_ERRORS, Provider, Runtime, count_usable_cores
from snap_agent.units import SAMPLE_RATE, Float32Array
from snap_agent.validation import convert_document

BATCH_BLOCKS = 8  # for each worker; larger batches gain under 3 % on a CPU, and cost delay
CUDA_BATCH_BLOCKS = 128
MAX_DEFAULT_WORKERS = 16  # one thread decodes and gates for them all
MIN_SHARD_SAMPLES = 2 * SAMPLE_RATE  # smaller shards are bound by memory bandwidth
# A graph without a speaker network needs a block even to score cached embeddings. This is the
# shortest valid one.
_PLACEHOLDER_BLOCK = np.sin(np.arange(1000, dtype=np.float32) ** 2)
_LOAD_ERRORS: tuple[type[Exception], ...] = (*RUNTIME_ERRORS, KeyError, json.JSONDecodeError)

Shard = TypeVar("Shard")
Result = TypeVar("Result")


class ModelOutputs(NamedTuple):
    pooled: Float32Array  # [blocks, width]; reusable as `cached_embeddings`
    logits: Float32Array  # one for each window
    signatures: Float32Array | None = None  # one for each block, if the model has a source head
    recall_logits: Float32Array | None = None  # [blocks, 1], if the model estimates recall


class Model:
    def __init__(
        self, file: Path, provider: Provider = "auto", threads: int = 0, in_bulk: bool = False
    ) -> None:
        """Load `file`; raises ConfigError if it is not a valid model.

        With `in_bulk`, threads process separate blocks: higher throughput, higher latency.
        """
        try:
            self._runtime = Runtime(file, provider, 1 if in_bulk else threads)
            metadata = json.loads(self._runtime.metadata[METADATA_KEY])
        except _LOAD_ERRORS as error:
            raise ConfigError(
                f"{file}: is damaged, or is not a snap-agent model that this release can load. "
                "Write it again with `snap-model export`, without --standalone."
            ) from error
        self.file = file
        self.contract = convert_document(metadata, Contract, GRAPH_FORMAT, str(file))
        self._workers = (
            (threads or min(count_usable_cores(), MAX_DEFAULT_WORKERS)) if in_bulk else 1
        )
        self._pool = ThreadPoolExecutor(self._workers)

    @property
    def provider(self) -> str:
        return self._runtime.provider

    @property
    def batch_blocks(self) -> int:
        return CUDA_BATCH_BLOCKS if self.provider == "cuda" else BATCH_BLOCKS * self._workers

    def score_blocks(
        self,
        blocks: Sequence[Float32Array],
        cached_embeddings: Sequence[Float32Array],
        windows: Sequence[Sequence[int]],
        effort: Effort = Effort.SIGNATURES,
    ) -> ModelOutputs:
        """Encode `blocks`, and return their embeddings and signatures and a logit per window.

        Each of `windows` lists indices into `cached_embeddings` followed by `blocks`.
        """
        shard_size = -(-MIN_SHARD_SAMPLES // len(blocks[0]))
        if self.provider == "cuda" or len(blocks) <= shard_size:
            return self._run_graph(blocks, cached_embeddings, windows, effort)
        logits = np.full(len(windows), np.nan, np.float32)

        def run_shard(first: int) -> ModelOutputs:
            """Encode one shard, and score the windows that depend on no other shard."""
            shard, cached_count = blocks[first : first + shard_size], len(cached_embeddings)
            rows = [
                *range(cached_count),
                *range(cached_count + first, cached_count + first + len(shard)),
            ]
            shard_indices = {row: index for index, row in enumerate(rows)}
            local_windows = [
                index for index, window in enumerate(windows) if shard_indices.keys() >= set(window)
            ]
            members = [[shard_indices[row] for row in windows[index]] for index in local_windows]
            outputs = self._run_graph(shard, cached_embeddings, members or [[0]], effort)
            logits[local_windows] = outputs.logits[: len(local_windows)]
            return outputs

        # Also for one worker: rounding would otherwise depend on the batch, by up to 0.2 in logit.
        shard_outputs = self._map_shards(run_shard, range(0, len(blocks), shard_size))
        pooled = np.vstack([output.pooled for output in shard_outputs])
        signatures, recall_logits = (
            None if parts[0] is None else np.vstack(parts)
            for parts in zip(*(output[2:] for output in shard_outputs), strict=True)
        )
        if np.isnan(logits).any():
            blocks = [] if self.contract.speakers else [_PLACEHOLDER_BLOCK]
            all_embeddings = [*cached_embeddings, *pooled]
            logits = self._run_graph(blocks, all_embeddings, windows, Effort.MINIMAL).logits
        return ModelOutputs(pooled, logits, signatures, recall_logits)

    def embed_speakers(self, blocks: Sequence[Float32Array]) -> Float32Array:
        """Return [blocks, slices, width]: a speaker embedding for each whole slice of each block.

        It needs a graph whose contract has `speakers`, and does not run the encoder.
        """
        assert self.contract.speakers
        slice_samples = self.contract.speakers.slice_samples
        slice_count = len(blocks[0]) // slice_samples
        inputs = self._create_inputs([], [np.ones(self.contract.pooled_width, np.float32)], [[0]])

        def embed_shard(shard: Float32Array) -> Float32Array:
            return self._runtime.run(inputs | {SLICES_INPUT: shard.reshape(-1, slice_samples)})[-1]

        speech = np.stack(blocks)[:, : slice_count * slice_samples]
        shard_count = 1 if self.provider == "cuda" else -(-len(blocks) // BATCH_BLOCKS)
        embeddings = np.vstack(self._map_shards(embed_shard, np.array_split(speech, shard_count)))
        return embeddings.reshape(len(blocks), slice_count, -1)

    def _map_shards(self, run: Callable[[Shard], Result], shards: Iterable[Shard]) -> list[Result]:
        return list(self._pool.map(run, shards) if self._workers > 1 else map(run, shards))

    def _run_graph(
        self,
        blocks: Sequence[Float32Array],
        cached_embeddings: Sequence[Float32Array],
        windows: Sequence[Sequence[int]],
        effort: Effort,
    ) -> ModelOutputs:
        inputs = self._create_inputs(blocks, cached_embeddings, windows)
        if self.contract.has_exits:
            is_old_format = self.contract.format_version < SYNTHETIC_EXITS_FORMAT
            if is_old_format and effort == Effort.SYNTHETIC_SIGNATURES:
                effort = Effort.MINIMAL  # equivalent, as only its genuine blocks exit
            inputs[EFFORT_INPUT] = np.array(effort, np.int64)
        pooled, logits, *optional = self._runtime.run(inputs)
        signatures = optional.pop(0) if self.contract.tracing else None
        recall_logits = None if self.contract.recall_slope is None else optional[0]
        return ModelOutputs(pooled, logits, signatures, recall_logits)

    def _create_inputs(
        self,
        blocks: Sequence[Float32Array],
        cached_embeddings: Sequence[Float32Array],
        windows: Sequence[Sequence[int]],
    ) -> dict[str, NDArray[Any]]:
        members = np.full((len(windows), max(map(len, windows))), -1, np.int64)
        for row, window in zip(members, windows, strict=True):
            row[: len(window)] = window
        cached = np.array(cached_embeddings, np.float32).reshape(-1, self.contract.pooled_width)
        no_blocks = np.empty((0, self.contract.block_samples), np.float32)
        return {
            "blocks": np.stack(blocks) if len(blocks) else no_blocks,
            "earlier": cached,
            "windows": members,
        }
