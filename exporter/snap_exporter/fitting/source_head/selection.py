"""Selection of the source head's loss and thresholds on held-out sources."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from tqdm import trange

from snap_agent.model.contract import Tracing
from snap_agent.units import Float32Array
from snap_exporter.data.datasets import Clip
from snap_exporter.data.embeddings import Example
from snap_exporter.fitting.head.pca import PcaProjection
from snap_exporter.fitting.head.whitening import Scatter
from snap_exporter.fitting.source_head.identification import compute_identification_threshold
from snap_exporter.fitting.source_head.projection import (
    SIGNATURE_WIDTH,
    SourceTrainingSet,
    fit_projections,
)
from snap_exporter.fitting.source_head.trials import PairSampler, Trials, compute_judgement_rates
from snap_exporter.graph.head import SourceHead
from snap_exporter.metrics import BoolArray, compute_eer

log = logging.getLogger(__name__)

# In the worst view: the maximum fraction of different-generator pairs classified as same, and of
# same-generator pairs classified as different.
MAX_PAIR_ERROR_RATE = 0.05


@dataclass(frozen=True)
class FittedSource:
    head: SourceHead
    tracing: Tracing
    eer_by_method: dict[str, float]


def fit_source_head(
    examples: Sequence[Example],
    blocks: Sequence[Float32Array],
    basis: PcaProjection,
    folds: NDArray[np.intp],
    is_flagged: BoolArray,
    content: Scatter,
) -> FittedSource | None:
    """Return the best source head, or None if the clips yield too few trials.

    `blocks` has each example's coordinates in `basis`; `is_flagged` has its held-out verdict.
    """
    is_usable = np.array([_has_class(example.clip) for example in examples])
    examples, folds = list(compress(examples, is_usable)), folds[is_usable]
    blocks = list(compress(blocks, is_usable))
    rows, views = (
        SourceTrainingSet.from_examples(examples, blocks, basis),
        np.array([example.view for example in examples]),
    )
    sampler, is_call = PairSampler(rows.clips), views != "revoiced"
    is_eligible = is_flagged[is_usable] & is_call

    def sample_within_folds(mask: BoolArray) -> Trials:
        # Signatures from different folds' heads are not comparable.
        return sampler.sample_trials(mask, lambda a, b: folds[a] == folds[b])

    cross_speaker_trials = sampler.sample_trials(
        is_call, lambda a, b: (folds[a] == folds[b]) & ~sampler.has_same_speaker(a, b)
    )
    flagged_trials, held_out_folds = sample_within_folds(is_eligible), np.unique(folds)
    if not (
        cross_speaker_trials
        and flagged_trials
        and all(sampler.sample_trials(folds != fold) for fold in held_out_folds)
    ):
        log.info("no source head: it needs more detected clips, of several generators per source")
        return None
    held_out: dict[str, Float32Array] = defaultdict(
        lambda: np.zeros((2, len(folds), SIGNATURE_WIDTH), np.float32)
    )
    # Features of the whole clip, and of the first block, on which an early alert is based.
    features = rows.x, np.stack([coordinates[0] for coordinates in blocks])
    for index in trange(len(held_out_folds), desc="fitting the source head", unit="fold", delay=10):
        is_held_out = folds == held_out_folds[index]
        # `content` includes the held-out clips, but not their means or labels.
        for method, head in fit_projections(rows.select_rows(~is_held_out), content).items():
            fold_signatures = [
                basis.compute_signatures(head, coordinates[is_held_out]) for coordinates in features
            ]
            held_out[method][:, is_held_out, : len(head.offset)] = fold_signatures
    errors = {
        name: compute_eer(
            cross_speaker_trials.compute_similarities(signatures[0]), cross_speaker_trials.is_same
        )
        for name, signatures in held_out.items()
    }
    method = min(errors, key=lambda name: errors[name])
    log.info("source head: %s, %.1f %% EER on held-out pairs", method, 100 * errors[method])
    clip_signatures, first_signatures = held_out[method]
    trials_by_view = filter(
        None,
        [
            flagged_trials,
            *(sample_within_folds(is_eligible & (views == view)) for view in set(views)),
        ],
    )
    different_below, same_above = _compute_thresholds(list(trials_by_view), clip_signatures)
    rates = compute_judgement_rates(flagged_trials, clip_signatures, different_below, same_above)
    generators = tuple(
        sorted({clip.get_tag("generator") for clip in rows.clips if clip.is_synthetic})
    )
    named_above = compute_identification_threshold(
        rows.clips, folds, is_eligible, clip_signatures, first_signatures
    )
    tracing = Tracing(
        method, different_below, same_above, errors[method], rates, generators, named_above
    )
    return FittedSource(fit_projections(rows, content)[method], tracing, errors)


def _has_class(clip: Clip) -> bool:
    """Return whether `clip` is genuine or has one generator (`a+b` is ambiguous)."""
    generator = clip.get_tag("generator")
    return bool(generator and "+" not in generator) or not clip.is_synthetic


def _compute_thresholds(
    trials_by_view: Sequence[Trials], signatures: Float32Array
) -> tuple[float, float]:
    lows, highs = [], []
    for trials in trials_by_view:
        similarities = trials.compute_similarities(signatures)
        lows.append(np.quantile(similarities[trials.is_same], MAX_PAIR_ERROR_RATE))
        highs.append(np.quantile(similarities[~trials.is_same], 1 - MAX_PAIR_ERROR_RATE))
    # If the two distributions are well separated, the gap between them is the unsure range.
    low, high = sorted([float(min(lows)), float(max(highs))])
    return low, high
