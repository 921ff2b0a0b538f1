"""Fine-tunes a fitted head on new recordings, without access to its training set."""

from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs
from scipy.optimize import minimize
from scipy.special import expit

from snap_agent.model.contract import BandRates
from snap_agent.pipeline.scoring.policy import compute_logit, sigmoid
from snap_agent.units import Float32Array
from snap_exporter.artifacts import operating_points
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.graph.head import Head, project_out
from snap_exporter.metrics import BoolArray, ScoreArray

# Candidate penalty weights, relative to the mean loss on the new windows.
REGULARIZATION_STRENGTHS = tuple(0.05 * 1.6**exponent for exponent in range(16))
MAX_RECALL_LOSS, MAX_FALSE_ALARM_INCREASE = 0.015, 0.002
DEFAULT_REGULARIZATION_STRENGTH = 3.0  # for a head without training statistics
# Penalty weights, relative to variance, for shifting a class mean and for rescaling the logit.
MEAN_WEIGHT, SLOPE_WEIGHT = 3.0, 10.0
SYNTHETIC_MARGIN = 1.0  # target logit of synthetic windows, above the threshold
ESTIMATED_RATES_NOTE = " Then adapted, with the effect on those clips estimated."


@dataclass(frozen=True)
class AdaptationSet:
    """Training windows: embeddings `z` ([windows, width]), labels and sample weights."""

    z: Float32Array
    is_synthetic: BoolArray
    weight: ScoreArray


class HeadFineTuner:
    """Kernel logistic regression for a weight update, penalized by the training covariance."""

    def __init__(self, fitted: FittedModel, adaptation_set: AdaptationSet) -> None:
        self._fitted, self._adaptation_set = fitted, adaptation_set
        embedding_stats = fitted.embedding_stats
        speaker_directions = fitted.head.subspace / embedding_stats.scale[:, None]
        x = project_out(
            (adaptation_set.z - embedding_stats.centre) / embedding_stats.scale, speaker_directions
        )
        penalized_directions = [
            embedding_stats.directions.T * np.sqrt(embedding_stats.variances)[:, None]
        ]
        if fitted.training_stats:
            penalized_directions += [
                MEAN_WEIGHT * fitted.training_stats.means,
                SLOPE_WEIGHT * fitted.training_stats.slopes,
            ]
        axes = project_out(np.vstack(penalized_directions), speaker_directions)
        # x times the inverse covariance (Woodbury identity). The smallest stored variance is an
        # upper bound for the directions that were not stored.
        min_variance = max(float(embedding_stats.variances[-1]), 1.0)
        inner = axes @ axes.T + min_variance * np.eye(len(axes), dtype=np.float32)
        self._update_basis = (x - np.linalg.solve(inner, axes @ x.T).T @ axes) / min_variance
        self._kernel = (x @ self._update_basis.T).astype(float)
        synthetic_target = fitted.metadata.alerting_logit + SYNTHETIC_MARGIN
        target_logits = np.where(adaptation_set.is_synthetic, synthetic_target, 0)
        self._margins = fitted.head.compute_logits(adaptation_set.z) - target_logits

    def fine_tune_head(self, row_mask: BoolArray) -> FittedModel:
        """Return a model fine-tuned on the windows selected by `row_mask`.

        It uses the weakest regularization whose estimated recall loss is at most MAX_RECALL_LOSS.
        """
        if self._fitted.training_stats is None:
            return self._apply_update(
                self._solve_update(row_mask, DEFAULT_REGULARIZATION_STRENGTH), row_mask
            )
        min_recall = _estimate_mean_recall(self._fitted) - MAX_RECALL_LOSS
        low, high = 0, len(REGULARIZATION_STRENGTHS) - 1
        while low < high:
            middle = (low + high) // 2
            candidate = self._apply_update(
                self._solve_update(row_mask, REGULARIZATION_STRENGTHS[middle]), row_mask
            )
            is_within_budget = _estimate_mean_recall(candidate) >= min_recall
            low, high = (low, middle) if is_within_budget else (middle + 1, high)
        return self._apply_update(
            self._solve_update(row_mask, REGULARIZATION_STRENGTHS[low]), row_mask
        )

    def _solve_update(self, row_mask: BoolArray, regularization_strength: float) -> Float32Array:
        """Return a standardized weight update, penalized by its effect on training logits."""
        kernel, margins = self._kernel[np.ix_(row_mask, row_mask)], self._margins[row_mask]
        signs = np.where(self._adaptation_set.is_synthetic[row_mask], 1, -1)
        weight = self._adaptation_set.weight[row_mask] / self._adaptation_set.weight[row_mask].sum()

        def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
            logit_deltas = kernel @ coefficients
            signed_margins = signs * (margins + logit_deltas)
            loss = (
                weight @ np.logaddexp(0, -signed_margins)
                + regularization_strength / 2 * coefficients @ logit_deltas
            )
            return loss, regularization_strength * logit_deltas - kernel @ (
                weight * signs * expit(-signed_margins)
            )

        options = {"maxiter": 150}
        solution = minimize(
            compute_loss_and_gradient,
            np.zeros(len(signs)),
            jac=True,
            method="L-BFGS-B",
            options=options,
        )
        coefficients = np.zeros(len(row_mask), np.float32)
        coefficients[row_mask] = solution.x
        return np.asarray(coefficients @ self._update_basis, np.float32)

    def _apply_update(self, update: Float32Array, row_mask: BoolArray) -> FittedModel:
        """Return the model with `update` added to its weights and its threshold recalibrated."""
        fitted = self._fitted
        old_head, metadata, correction = (
            fitted.head,
            fitted.metadata,
            update / fitted.embedding_stats.scale,
        )
        bias = old_head.bias - float(correction @ fitted.embedding_stats.centre)
        head = Head(old_head.subspace, old_head.weights + correction, bias)
        # The old error rates were measured on another head.
        metadata = structs.replace(metadata, error_rates={})
        if fitted.training_stats is None:
            return replace(fitted, head=head, metadata=metadata)
        training_stats, logit_threshold = (
            fitted.training_stats.apply_update(update, metadata.policy.gain),
            compute_logit(metadata.threshold),
        )
        before, after = fitted.training_stats.held_out_peaks, training_stats.held_out_peaks
        false_alarm_rate = max(
            band_rates.false_alarms
            for band_rates in operating_points.compute_band_rates(before, logit_threshold).values()
        )
        allowed_increase = MAX_FALSE_ALARM_INCREASE * bool(
            self._adaptation_set.is_synthetic[row_mask].any()
        )
        same_rate_logit, relaxed_logit = (
            operating_points.compute_logit_threshold(after, false_alarm_rate + extra_rate)
            for extra_rate in (0, allowed_increase)
        )
        reference_logit = operating_points.compute_logit_threshold(before, false_alarm_rate)
        logit_threshold += min(
            same_rate_logit - reference_logit, max(relaxed_logit - reference_logit, 0)
        )
        policy, trade_off = metadata.policy, metadata.trade_off
        if trade_off:
            rates = [point.false_alarm_rate for point in trade_off.points]
            trade_off = operating_points.build_trade_off(
                after,
                rates,
                trade_off.method.removesuffix(ESTIMATED_RATES_NOTE) + ESTIMATED_RATES_NOTE,
            )
            policy = structs.replace(
                policy, review_margin=operating_points.compute_review_margin(after, logit_threshold)
            )
        # The threshold is never below a probability of 0.5.
        threshold = sigmoid(max(logit_threshold, 0))
        metadata = structs.replace(
            metadata, threshold=threshold, trade_off=trade_off, policy=policy
        )
        return replace(fitted, head=head, metadata=metadata, training_stats=training_stats)


def estimate_training_rates(fitted: FittedModel) -> dict[str, BandRates]:
    """Return the error rates by bandwidth; empty if the head has no training statistics."""
    logit_threshold = compute_logit(fitted.metadata.threshold)
    return (
        operating_points.compute_band_rates(fitted.training_stats.held_out_peaks, logit_threshold)
        if fitted.training_stats
        else {}
    )


def _estimate_mean_recall(fitted: FittedModel) -> float:
    return float(np.mean([rates.caught for rates in estimate_training_rates(fitted).values()]))
