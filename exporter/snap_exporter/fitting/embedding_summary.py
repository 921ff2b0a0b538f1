"""The parts of a model that are fitted to embeddings once its head is known."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from snap_exporter.artifacts.training_stats import TrainingStats
from snap_exporter.data.embeddings import Example
from snap_exporter.fitting.head.training import assign_folds, compute_embedding_stats
from snap_exporter.fitting.head.training_set import TrainingSet
from snap_exporter.fitting.head.whitening import Scatter
from snap_exporter.fitting.source_head.selection import FittedSource, fit_source_head
from snap_exporter.graph.head import EmbeddingStats, Head, normalize_rows


@dataclass(frozen=True)
class EmbeddingSummary:
    embedding_stats: EmbeddingStats
    training_stats: TrainingStats  # without the calibration
    source: FittedSource | None


def summarize_examples(
    examples: Sequence[Example], head: Head, window_blocks: int
) -> EmbeddingSummary:
    """Return the summary of `examples`. Those with a positive mean logit count as flagged."""
    rows = TrainingSet.from_examples(examples, window_blocks)
    basis, embedding_stats = rows.basis, compute_embedding_stats(rows)
    del rows
    blocks = list(
        basis.transform_arrays(normalize_rows(example.load_pooled()) for example in examples)
    )
    content = Scatter.from_groups(blocks, basis.axes.shape[1])
    means = np.stack([coordinates.mean(axis=0) for coordinates in blocks])
    folds, _ = assign_folds([example.clip for example in examples])
    return EmbeddingSummary(
        embedding_stats,
        TrainingStats.from_examples(examples, head, embedding_stats, window_blocks),
        fit_source_head(
            examples, blocks, basis, folds, basis.compute_logits(head, means) > 0, content
        ),
    )
