"""The training windows of a head, with their labels and sample weights."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.typing import NDArray

from snap_agent.units import Float32Array
from snap_exporter.data.datasets import Clip
from snap_exporter.data.embeddings import Example
from snap_exporter.fitting.head.pca import PcaProjection
from snap_exporter.graph.head import pool_disjoint_windows
from snap_exporter.metrics import BoolArray, ScoreArray
from snap_exporter.recipe import Emphasis

MAX_PCA_EXAMPLES = 24_000  # 1.6 GB of the starter's windows


@dataclass(frozen=True)
class TrainingSet:
    basis: PcaProjection
    x: Float32Array  # [windows, rank], in the coordinates of `basis`
    example: NDArray[np.intp]  # index of each window's example
    is_synthetic: BoolArray
    speaker: NDArray[np.str_]
    weight: ScoreArray

    @classmethod
    def from_examples(
        cls, examples: Sequence[Example], window_blocks: int, emphasis: Emphasis | None = None
    ) -> "TrainingSet":
        """Return the non-overlapping windows of `examples`, in a PCA fitted to a sample."""

        def pool_windows(example: Example) -> Float32Array:
            return pool_disjoint_windows(example.load_pooled(), window_blocks)

        rng = np.random.default_rng(0)
        sampled = np.sort(rng.permutation(len(examples))[:MAX_PCA_EXAMPLES])
        sampled_windows = (rng.choice(pool_windows(examples[index])) for index in sampled)
        row_dtype = np.dtype((np.float32, examples[0].load_pooled().shape[1]))
        basis = PcaProjection.fit_embeddings(np.fromiter(sampled_windows, row_dtype, len(sampled)))
        fill_fractions = np.minimum(
            [example.block_count / window_blocks for example in examples], 1
        )
        emphasis_weights = [
            compute_emphasis_weight(example.clip, emphasis or {}) * (1 + (example.view == "clean"))
            for example in examples
        ]
        coordinates = list(basis.transform_arrays(map(pool_windows, examples)))
        return cls._from_coordinates(
            basis,
            coordinates,
            [example.clip for example in examples],
            fill_fractions * emphasis_weights,
        )

    @classmethod
    def from_clips(cls, clips: Sequence[Clip], z: Float32Array) -> "TrainingSet":
        """Return a training set with one row of `z` ([clips, width]) per clip."""
        basis = PcaProjection.fit_embeddings(z.copy())
        return cls._from_coordinates(
            basis, list(basis.transform(z)[:, None]), clips, np.ones(len(z))
        )

    @classmethod
    def _from_coordinates(
        cls,
        basis: PcaProjection,
        coordinates: Sequence[Float32Array],
        clips: Sequence[Clip],
        emphasis: ScoreArray,
    ) -> "TrainingSet":
        counts = np.array([len(array) for array in coordinates])
        example = np.repeat(np.arange(len(clips)), counts)
        is_synthetic = np.array([clip.is_synthetic for clip in clips])
        speaker = np.array([clip.get_tag("speaker") or str(clip.path) for clip in clips])
        # The total weight of a recording grows with the square root of its window count.
        by_example = (
            is_synthetic,
            speaker,
            emphasis * compute_source_weights(clips) / np.sqrt(counts),
        )
        return cls(
            basis, np.vstack(coordinates), example, *(column[example] for column in by_example)
        )

    def select_rows(self, mask: BoolArray) -> "TrainingSet":
        columns = (field.name for field in fields(self) if field.name != "basis")
        return replace(self, **{name: getattr(self, name)[mask] for name in columns})


def compute_emphasis_weight(clip: Clip, emphasis: Emphasis) -> float:
    return math.prod(by_value.get(clip.get_tag(column), 1) for column, by_value in emphasis.items())


def compute_source_weights(clips: Sequence[Clip]) -> ScoreArray:
    """Return clip weights such that a source's total grows with the square root of its size."""
    sizes = Counter((clip.get_tag("source"), clip.is_synthetic) for clip in clips)

    def compute_weight(source: str, is_synthetic: bool) -> float:
        # A source with both classes gets double weight: its recording conditions cannot leak the
        # label.
        has_both = (source, not is_synthetic) in sizes
        return (1 + has_both) / math.sqrt(sizes[source, is_synthetic])

    return np.array([compute_weight(clip.get_tag("source"), clip.is_synthetic) for clip in clips])
