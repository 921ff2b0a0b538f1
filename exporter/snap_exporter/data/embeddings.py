"""Embedding of clips with the inference pipeline, cached in SQLite."""

import hashlib
import json
import sqlite3
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from snap_agent.audio.reader import read_mono
from snap_agent.model.inference import BATCH_BLOCKS
from snap_agent.model.runtime import Provider, Runtime
from snap_agent.model.vad_graph import load_vad_graph
from snap_agent.storage import compute_file_digest, get_cache_directory
from snap_agent.units import SAMPLE_RATE, Float32Array
from snap_exporter.data.augmentation.presets import RECORDED_VIEWS, create_views
from snap_exporter.data.augmentation.recorded import AcousticLibrary
from snap_exporter.data.clip_audio import MIN_CLIP_SAMPLES, read_speech_blocks
from snap_exporter.data.datasets import Clip
from snap_exporter.parallel import map_clips
from snap_exporter.recipe import View

MAX_UTTERANCE_SAMPLES = 30 * SAMPLE_RATE  # Whisper has no positions beyond this
STORED_PEAK = 1e4  # embeddings are scale-invariant, so each clip is scaled to fit float16
# Part of the cache key. Increment it when a change to decoding, segmentation, augmentation or the
# storage format alters the embedding of an unchanged file.
PREPROCESSING_VERSION = 2
PREPROCESSING_LIBRARIES = ("av", "numpy", "pyrnnoise", "scipy", "soundfile", "soxr")


def compute_cache_key(graph: bytes, block_samples: int | None, provider: str) -> str:
    """Return a digest of all that determines an embedding, except the audio and the view."""
    graph_digests = [hashlib.sha256(content).hexdigest() for content in (graph, load_vad_graph())]
    library_versions = [
        (name, library.version)
        for name in PREPROCESSING_LIBRARIES
        for library in distributions(name=name)
    ]
    inputs = [graph_digests, block_samples, provider, PREPROCESSING_VERSION, library_versions]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]


def read_clip_blocks(
    path: Path,
    block_samples: int | None,
    view: View = "clean",
    library: AcousticLibrary | None = None,
) -> list[Float32Array]:
    """Return the speech blocks of `path` in `view`.

    If `block_samples` is None, return the clip as one block, without gating or augmentation.
    """
    if block_samples is None:
        samples = read_mono(path)
        return [samples[:MAX_UTTERANCE_SAMPLES]] * (len(samples) >= MIN_CLIP_SAMPLES)
    return read_speech_blocks(path, block_samples, create_views(library)[view], view)


class EmbeddingCache:
    """An SQLite store of float16 embeddings. Not thread-safe."""

    def __init__(self, file: Path, width: int) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o600)  # embeddings derive from the user's audio
        self._width = width
        self._database = sqlite3.connect(file, 60, isolation_level=None, check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.executescript(
            "PRAGMA page_size = 65536; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "CREATE TABLE IF NOT EXISTS embeddings (key TEXT PRIMARY KEY, pooled BLOB)"
        )

    def get_block_counts(self) -> dict[str, int]:
        query = "SELECT key, length(pooled) / ? FROM embeddings"
        return dict(self._database.execute(query, [2 * self._width]))

    def put(self, key: str, pooled: Float32Array) -> None:
        scaled = pooled * (STORED_PEAK / np.abs(pooled).max(initial=1e-9))
        row = key, scaled.astype(np.float16).tobytes()
        self._database.execute("INSERT OR IGNORE INTO embeddings VALUES (?, ?)", row)

    def __getitem__(self, key: str) -> NDArray[np.float16]:
        query = "SELECT pooled FROM embeddings WHERE key = ?"
        [stored] = self._database.execute(query, [key]).fetchone()
        return np.frombuffer(stored, np.float16).reshape(-1, self._width)


@dataclass(frozen=True)
class Example:
    """One clip in one view. Embeddings may stay on disk, as a corpus can exceed memory."""

    clip: Clip
    view: View
    block_count: int
    cache: EmbeddingCache | dict[str, NDArray[np.float16]]
    key: str
    exit_width: int = 0  # leading columns of the stored rows, which hold the early exits' taps

    def load_pooled(self) -> Float32Array:
        """Return the [blocks, width] embeddings, with an arbitrary scale per example."""
        return self.cache[self.key][:, self.exit_width :].astype(np.float32)

    def load_exit_taps(self) -> Float32Array:
        """Return the [blocks, exit_width] taps, on the same scale as `load_pooled`."""
        return self.cache[self.key][:, : self.exit_width].astype(np.float32)


class Embedder:
    def __init__(
        self,
        graph: ModelProto,
        block_samples: int | None,
        provider: Provider = "auto",
        library: AcousticLibrary | None = None,
    ) -> None:
        content = graph.SerializeToString()
        self._runtime = Runtime(content, provider, threads=1)
        self._width = graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value
        self._block_samples, self._library = block_samples, library
        key = compute_cache_key(content, block_samples, self._runtime.provider)
        self.cache_file = get_cache_directory() / "embeddings" / f"{key}.sqlite"

    def encode_blocks(self, blocks: Sequence[Float32Array]) -> Float32Array:
        """Return the [blocks, width] embeddings of `blocks`, without caching."""
        batches = (
            blocks[start : start + BATCH_BLOCKS] for start in range(0, len(blocks), BATCH_BLOCKS)
        )
        pooled = [self._runtime.run({"blocks": np.stack(batch)})[0] for batch in batches]
        return np.vstack([np.empty((0, self._width), np.float32), *pooled])

    def embed_clips(self, clips: Sequence[Clip], view: View = "clean") -> list[Example]:
        """Return an example per clip. Each is cached on completion, so runs are resumable."""
        cache = EmbeddingCache(self.cache_file, self._width)
        library = self._library if view in RECORDED_VIEWS else None
        prefix = f"{view} {library.compute_digest()}" if library else view
        keys = [f"{prefix} {compute_file_digest(clip.path)}" for clip in clips]
        block_counts = cache.get_block_counts()
        missing = {
            key: clip for key, clip in zip(keys, clips, strict=True) if key not in block_counts
        }

        def embed_clip(clip: Clip) -> Float32Array:
            blocks = read_clip_blocks(clip.path, self._block_samples, view, library)
            return self.encode_blocks(blocks)

        embedded = map_clips(embed_clip, list(missing.values()), f"embedding, {view}")
        for key, pooled in zip(missing, embedded, strict=True):
            cache.put(key, pooled)
            block_counts[key] = len(pooled)
        pairs = zip(clips, keys, strict=True)
        return [Example(clip, view, block_counts[key], cache, key) for clip, key in pairs]
