"""Cross-validates a recipe on embedded clips."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count

import numpy as np
from numpy.typing import NDArray

from snap_agent.units import Float32Array
from snap_exporter.data.embeddings import Example
from snap_exporter.fitting.head.calibration import Calibration, calibrate_scores
from snap_exporter.fitting.head.grid_search import Candidate, cross_validate, select_best_candidate
from snap_exporter.fitting.head.training_set import TrainingSet
from snap_exporter.fitting.head.whitening import Scatter
from snap_exporter.graph.head import normalize_rows, pool_sliding_windows
from snap_exporter.recipe import Recipe


@dataclass(frozen=True)
class CrossValidationResult:
    blocks: list[Float32Array]  # per example: [blocks, rank] PCA coordinates
    content: Scatter
    candidates: list[Candidate]
    best: Candidate
    window_logits: list[Float32Array]  # per example, from a head fitted without its fold
    calibration: Calibration


def cross_validate_recipe(
    recipe: Recipe,
    examples: Sequence[Example],
    rows: TrainingSet,
    folds: NDArray[np.intp],
    nulled: Sequence[int],
) -> CrossValidationResult:
    """Search the grid of `nulled` and `recipe.regularisation`, and calibrate the best head.

    K = 0 in `nulled` is evaluated for comparison, but never selected.
    """
    blocks = list(
        rows.basis.transform_arrays(normalize_rows(example.load_pooled()) for example in examples)
    )
    # Blocks of one clip differ mainly in phonetic content, which their scatter therefore estimates.
    content = Scatter.from_groups(blocks, rows.x.shape[1])
    contents = (content.subtract_groups(compress(blocks, folds == k)) for k in count())
    candidates = cross_validate(rows, folds, nulled, recipe.regularisation, contents)
    best = select_best_candidate(candidate for candidate in candidates if candidate.nulled)
    window_logits = [
        best.fold_heads[fold].compute_logits(
            pool_sliding_windows(example.load_pooled(), recipe.window_blocks)
        )
        for example, fold in zip(examples, folds, strict=True)
    ]
    is_call = [example.view != "revoiced" for example in examples]
    calls, call_logits = list(compress(examples, is_call)), list(compress(window_logits, is_call))
    return CrossValidationResult(
        blocks,
        content,
        candidates,
        best,
        window_logits,
        calibrate_scores(calls, call_logits, recipe),
    )
