"""The paper's experiment: whole utterances, float weights, no gate, no augmentation, K = 5."""

from collections.abc import Iterator, Sequence

import numpy as np

from snap_agent.model.runtime import Provider
from snap_exporter.backbones.encoder_graph import EncoderGraphBuilder
from snap_exporter.data.datasets import Clip
from snap_exporter.data.embeddings import Embedder
from snap_exporter.evaluation.detection import EvaluationRun
from snap_exporter.fitting.head.grid_search import cross_validate, select_best_candidate
from snap_exporter.fitting.head.training import HeadFitter, assign_folds, fit_speaker_subspace
from snap_exporter.fitting.head.training_set import TrainingSet
from snap_exporter.graph.head import normalize_rows
from snap_exporter.recipe import Recipe

PAPER_NULLED = 5


def reproduce_paper(
    recipe: Recipe, train: Sequence[Clip], tests: dict[str, list[Clip]], provider: Provider
) -> Iterator[EvaluationRun]:
    """Fit a head on `train`, and yield one evaluation run for each set in `tests`."""
    embedder = Embedder(EncoderGraphBuilder.from_recipe(recipe).build_float_graph(), None, provider)
    examples = [example for example in embedder.embed_clips(train) if example.block_count]
    folds, _ = assign_folds([example.clip for example in examples])
    rows = TrainingSet.from_examples(examples, 1)
    best = select_best_candidate(cross_validate(rows, folds, [PAPER_NULLED], recipe.regularisation))
    head = HeadFitter(rows).fit(fit_speaker_subspace(rows, PAPER_NULLED), best.c)
    for name, clips in tests.items():
        pooled = (example.load_pooled() for example in embedder.embed_clips(clips))
        logits = np.array(
            [
                head.compute_logits(normalize_rows(embedding))[0] if len(embedding) else 0
                for embedding in pooled
            ]
        )
        yield EvaluationRun(name, clips, logits, logits > 0)
