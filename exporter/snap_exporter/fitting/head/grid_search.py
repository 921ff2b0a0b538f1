"""Hyperparameter and tap selection by cross-validation."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from tqdm import trange

from snap_agent.units import Float32Array
from snap_exporter.data.datasets import Clip
from snap_exporter.fitting.head.training import HeadFitter, assign_folds, fit_speaker_subspace
from snap_exporter.fitting.head.training_set import TrainingSet
from snap_exporter.fitting.head.whitening import Scatter
from snap_exporter.graph.head import Head, normalize_rows
from snap_exporter.metrics import compute_eer
from snap_exporter.recipe import Recipe


@dataclass(frozen=True)
class Candidate:
    nulled: int  # K
    c: float
    eer: float  # over held-out windows of every channel
    fold_heads: list[Head]


def cross_validate(
    rows: TrainingSet,
    example_folds: NDArray[np.intp],
    nulled: Iterable[int],
    regularisation: Sequence[float],
    contents: Iterator[Scatter] | None = None,
) -> list[Candidate]:
    """Return a candidate for each K in `nulled` and each C in `regularisation`.

    `contents` yields the within-clip scatter of each fold's training rows, in fold order.
    """
    folds = example_folds[rows.example]
    fold_count, nulled = folds.max() + 1, list(nulled)
    subspaces = [
        fit_speaker_subspace(rows.select_rows(folds != fold), max(nulled))
        for fold in range(fold_count)
    ]
    max_rank = min(subspace.shape[1] for subspace in subspaces)
    heads: dict[tuple[int, float], list[Head]] = {
        (min(k, max_rank), c): [] for k in nulled for c in regularisation
    }
    logits = {setting: np.zeros(len(folds)) for setting in heads}
    for fold in trange(fold_count, desc="cross-validating", unit="fold", delay=10):
        fitter = HeadFitter(rows.select_rows(folds != fold), next(contents) if contents else None)
        held_out = rows.x[folds == fold]
        for k, c in heads:
            heads[k, c].append(fitter.fit(subspaces[fold][:, :k], c))
            logits[k, c][folds == fold] = rows.basis.compute_logits(heads[k, c][-1], held_out)
        del fitter  # free it before the next fold; a fitter can use gigabytes
    return [
        Candidate(*setting, compute_eer(logits[setting], rows.is_synthetic), heads[setting])
        for setting in heads
    ]


def select_best_candidate(candidates: Iterable[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.eer)


def choose_taps(
    clips: Sequence[Clip], z: Float32Array, recipe: Recipe, tap_widths: Sequence[int]
) -> list[bool]:
    """Return a mask of the taps to retain, by backward elimination; at least one per encoder."""
    encoder_indices = [index for index, encoder in enumerate(recipe.encoders) for _ in encoder.taps]
    folds, _ = assign_folds(clips)
    c = recipe.regularisation[len(recipe.regularisation) // 2]

    def measure_eer(mask: list[bool]) -> float:
        narrowed = TrainingSet.from_clips(clips, normalize_rows(z[:, np.repeat(mask, tap_widths)]))
        return cross_validate(narrowed, folds, recipe.nulled[:1], [c])[0].eer

    mask = [True] * len(encoder_indices)
    best_eer = measure_eer(mask)
    for tap in reversed(range(len(encoder_indices))):
        candidate_mask = [is_selected and index != tap for index, is_selected in enumerate(mask)]
        if (
            encoder_indices[tap] in compress(encoder_indices, candidate_mask)
            and (candidate_eer := measure_eer(candidate_mask)) <= best_eer
        ):
            mask, best_eer = candidate_mask, candidate_eer
    return mask
