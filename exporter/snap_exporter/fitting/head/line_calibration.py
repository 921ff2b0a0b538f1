"""Calibration by line: an offset of the logit, and the expected recall, from line measures.

A window's *values* are its logit and then its line measures. Each measure is a linear estimate,
from the embedding, of whether the audio is in one of the training views.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge

from snap_agent.pipeline.scoring.policy import compute_logit
from snap_agent.units import Float32Array
from snap_exporter.data.embeddings import Example
from snap_exporter.fitting.head.training_set import TrainingSet, compute_source_weights
from snap_exporter.graph.head import Readout, pool_sliding_windows, project_out
from snap_exporter.metrics import BoolArray, ScoreArray

MIN_EXAMPLES = 1000  # of each class; fewer cannot show how a tail quantile varies
# The quantile of genuine scores that the offset equalizes. A more extreme one is too noisy.
OFFSET_QUANTILE = 0.99
OFFSET_PENALTY, PINBALL_SMOOTHING = 1e-4, 0.05  # for scores at unit variance
RECALL_THRESHOLD_STEPS = -1.5, 0, 1.5  # logits around the default threshold


def fit_line_measures(
    rows: TrainingSet,
    examples: Sequence[Example],
    folds: NDArray[np.intp],
    subspace: Float32Array,
    window_blocks: int,
) -> tuple[Readout, list[Float32Array]]:
    """Return a ridge regression of each window's view on its embedding, which nulls `subspace`.

    The second value has each example's [windows, measures], from a regression without its fold.
    """
    views = np.array([example.view for example in examples])[rows.example]
    targets = (views[:, None] == np.unique(views)).astype(np.float32)
    x = project_out(rows.x, rows.basis.transform_directions(subspace))

    def fit_readout(mask: BoolArray) -> Readout:
        regression = Ridge(len(subspace), copy_X=False).fit(x[mask], targets[mask])
        weights = rows.basis.inverse_transform_weights(np.atleast_2d(regression.coef_).T)
        return Readout(
            weights, np.asarray(regression.intercept_ - rows.basis.centre @ weights, np.float32)
        )

    fold_readouts = {fold: fit_readout(folds[rows.example] != fold) for fold in set(folds)}
    measures = [
        fold_readouts[fold].compute_values(
            pool_sliding_windows(example.load_pooled(), window_blocks)
        )
        for example, fold in zip(examples, folds, strict=True)
    ]
    return fit_readout(np.ones(len(x), bool)), measures


def fit_line_offset(measures: ScoreArray, peaks: ScoreArray) -> Readout:
    """Return the map from values to a logit whose upper genuine quantile is equal on every line.

    `measures` ([examples, measures]) and `peaks` belong to genuine examples. `peaks` is their
    peak evidence, on the scale of the uncalibrated logit.
    """
    scale, centre = peaks.std(), measures.mean(axis=0)
    scores, centred = peaks / scale, measures - centre

    def compute_loss_and_gradient(parameters: ScoreArray) -> tuple[float, ScoreArray]:
        """The smoothed pinball loss, with a ridge penalty on all but the intercept."""
        weights = parameters[1:]
        residuals = (scores - parameters[0] - centred @ weights) / PINBALL_SMOOTHING
        losses = np.logaddexp(0, residuals) - (1 - OFFSET_QUANTILE) * residuals
        slopes = (1 - OFFSET_QUANTILE - expit(residuals)) / len(scores)
        loss = PINBALL_SMOOTHING * losses.mean() + OFFSET_PENALTY * weights @ weights
        return loss, np.r_[slopes.sum(), slopes @ centred + 2 * OFFSET_PENALTY * weights]

    weights = scale * minimize(compute_loss_and_gradient, np.zeros(1 + len(centre)), jac=True).x[1:]
    bias = centre @ weights
    return Readout(np.array([1, *-weights], np.float32)[:, None], np.array([bias], np.float32))


def fit_recall(
    examples: Sequence[Example], measures: ScoreArray, peaks: ScoreArray, threshold: float
) -> tuple[Readout, float] | None:
    """Return a map from values to the logit of recall at a threshold of 0.5, and its slope.

    The logit of recall falls by the slope per logit of threshold. `measures` and `peaks` (logits)
    have a row per example. Returns None if every synthetic example is detected, or none.
    """
    is_synthetic = np.array([example.clip.is_synthetic for example in examples])
    # A call has more than one block, and more blocks give a clone more chances to alert.
    block_counts = np.array([example.block_count for example in examples])
    indices = np.flatnonzero(is_synthetic & (block_counts >= min(2, np.median(block_counts))))
    thresholds = np.repeat(np.add(compute_logit(threshold), RECALL_THRESHOLD_STEPS), len(indices))
    rows = np.tile(indices, len(RECALL_THRESHOLD_STEPS))
    is_detected = peaks[rows] > thresholds
    if is_detected.all() or not is_detected.any():
        return None
    weights = compute_source_weights([example.clip for example in examples])[rows]

    def fit_regression(features: ScoreArray) -> LogisticRegression:
        return LogisticRegression(max_iter=1000).fit(
            np.column_stack([thresholds, features[rows]]), is_detected, weights / weights.mean()
        )

    direction = fit_regression(measures).coef_[0, 1:]
    # The measures of a short clip are noisy, which attenuates `direction`. Its gain is therefore
    # refitted on the mean of each view's genuine examples, since most summaries are of those.
    views = np.unique([example.view for example in examples], return_inverse=True)[1]
    sums, counts = (
        np.bincount(views, values * ~is_synthetic) for values in (measures @ direction, 1)
    )
    regression = fit_regression((sums / np.maximum(counts, 1))[views])
    [[threshold_weight, gain]] = regression.coef_
    # The logit has no weight: recall describes the line, whatever the verdict.
    readout = Readout(
        np.array([0, *gain * direction], np.float32)[:, None],
        regression.intercept_.astype(np.float32),
    )
    return readout, max(-float(threshold_weight), 0)
