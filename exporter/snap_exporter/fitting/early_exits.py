"""Training of early exits, which predict the head's logit from shallow taps without labels."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve

from snap_agent.units import Float32Array
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.data.embeddings import Example
from snap_exporter.fitting.exit_substitutes import create_exit, get_readout
from snap_exporter.fitting.head.pca import compute_feature_scales
from snap_exporter.fitting.head.training import assign_folds
from snap_exporter.graph.exits import EarlyExit
from snap_exporter.graph.head import Readout, normalize_rows

log = logging.getLogger(__name__)

# Maximum fraction of the blocks with a positive logit that one exit may take. docs/accuracy.md
# gives the effect of larger values.
MAX_MISS_FRACTION = 0.001
# Maximum fraction of the blocks below the alerting logit that one exit may take as synthetic.
MAX_FALSE_EXIT_FRACTION = 0.0001
MIN_POSITIVE_BLOCKS = 5000  # so that five blocks are below the exit threshold
MAX_EXAMPLES = 16_000


def fit_exits(fitted: FittedModel, examples: Sequence[Example]) -> FittedModel:
    """Return `fitted` with its recipe's exits. `examples` must hold the exits' taps."""
    if not fitted.recipe.exits:
        return fitted
    order = np.random.default_rng(0).permutation(len(examples))
    examples = [examples[index] for index in np.sort(order[:MAX_EXAMPLES])]
    pooled = np.vstack([example.load_pooled() for example in examples])
    taps = np.hsplit(
        np.vstack([example.load_exit_taps() for example in examples]), len(fitted.recipe.exits)
    )
    if (fitted.head.compute_logits(normalize_rows(pooled)) > 0).sum() < MIN_POSITIVE_BLOCKS:
        log.info("too little synthetic speech to set early exits by, so the model has none")
        return fitted.remove_exits()
    by_clip, _ = assign_folds([example.clip for example in examples])
    folds = np.repeat(by_clip, [example.block_count for example in examples])
    return replace(fitted, exits=tuple(fit_exit(tap, pooled, folds, fitted) for tap in taps))


def fit_exit(
    tap: Float32Array, pooled: Float32Array, folds: NDArray[np.intp], fitted: FittedModel
) -> EarlyExit:
    """Fit a ridge regression, and set its exit thresholds on cross-validated predictions."""
    values, x = get_readout(fitted).compute_values(normalize_rows(pooled)), normalize_rows(tap)
    centre, means = x.mean(axis=0), values.mean(axis=0)
    x -= centre
    x /= (scale := compute_feature_scales(x))
    targets, predictions = values - means, np.full(len(x), means[0])
    scatter = x.T @ x + len(centre) * np.eye(len(centre), dtype=np.float32)
    for fold in np.unique(folds):
        held_out = x[is_held_out := folds == fold]
        fold_weights = solve(
            scatter - held_out.T @ held_out, (targets[:, 0] * ~is_held_out) @ x, assume_a="pos"
        )
        predictions[is_held_out] += held_out @ fold_weights
    weights = solve(scatter, x.T @ targets, assume_a="pos") / scale[:, None]
    readout = Readout(weights, np.asarray(means - centre.astype(float) @ weights, np.float32))
    bar, upper_threshold = compute_exit_thresholds(
        predictions, values[:, 0], fitted.metadata.alerting_logit
    )
    is_genuine = predictions <= max(bar, np.quantile(predictions, 0.1))
    typical = pooled[is_genuine] / np.linalg.norm(tap[is_genuine], axis=1, keepdims=True)
    return create_exit(readout, bar, typical.mean(axis=0), fitted, upper_threshold)


def compute_exit_thresholds(
    predictions: Float32Array, logits: Float32Array, alerting_logit: float
) -> tuple[float, float]:
    """Return the lower and upper exit thresholds for held-out `predictions` of `logits`.

    The lower is at most 0, and the upper is at least `alerting_logit`.
    """
    lower = np.quantile(predictions[logits > 0], MAX_MISS_FRACTION)
    upper = np.quantile(predictions[logits < alerting_logit], 1 - MAX_FALSE_EXIT_FRACTION)
    return min(float(lower), 0), max(float(upper), alerting_logit)
