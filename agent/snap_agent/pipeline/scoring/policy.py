"""Turns window scores into running evidence, and evidence into alerts."""

import math

import numpy as np
from numpy.typing import NDArray

from snap_agent.errors import ConfigError
from snap_agent.events import Verdict
from snap_agent.model.contract import Contract, PolicySettings

# The long-call margin grows between these block counts, and is then capped so that it cannot mask a
# synthetic voice in a very long call.
CLIP_BLOCKS, LONG_CALL_BLOCKS = 3, 30
MIN_LONG_TERM_BLOCKS = 4


def sigmoid(logit: float) -> float:
    # Beyond this a float would round to exactly 1, and could no longer be ranked.
    return 1 / (1 + math.exp(-min(max(logit, -36), 36)))


def compute_logit(p: float) -> float:
    return math.log(p / (1 - p))


class AlertPolicy:
    """One speaker's evidence. It changes only when that speaker talks."""

    def __init__(self, settings: PolicySettings, threshold: float) -> None:
        self.is_alerting = False
        self.alert_count = 0
        self.peak: float | None = None  # None until `min_blocks` have been scored
        self.evidence: float | None = None
        self._settings, self._threshold = settings, threshold
        self._clear_below = sigmoid(compute_logit(threshold) - settings.clear_margin)
        self._average = settings.opening_logit
        self._logit_sum = 0.0
        self._block_count = 0

    @property
    def verdict(self) -> Verdict:
        if self.peak is None:
            return "too_little_speech"
        return "synthetic" if self.alert_count else "not_detected"

    @property
    def needs_review(self) -> bool:
        review_above = sigmoid(compute_logit(self._threshold) - self._settings.review_margin)
        return not self.alert_count and (self.peak or 0) > review_above

    def update(self, logit: float) -> float:
        """Add the next window's `logit`, and return the evidence as a probability."""
        settings = self._settings
        self._block_count += 1
        self._average += (1 - settings.memory) * (logit - self._average)
        self._logit_sum += logit
        evidence = sigmoid(max(self._compute_short_term_logit(), self._compute_long_term_logit()))
        if self._block_count >= settings.min_blocks:
            self.evidence, self.peak = evidence, max(self.peak or 0, evidence)
            if self.is_alerting:
                self.is_alerting = evidence >= self._clear_below
            elif evidence > self._threshold:
                self.is_alerting = True
                self.alert_count += 1
        return evidence

    def _compute_short_term_logit(self) -> float:
        """The moving average, which catches a clone that takes over from the voice it imitates."""
        settings = self._settings
        length = min(max(self._block_count, CLIP_BLOCKS), LONG_CALL_BLOCKS) / CLIP_BLOCKS
        margin = settings.long_call_margin * math.log(length, LONG_CALL_BLOCKS / CLIP_BLOCKS)
        return settings.gain * self._average + settings.offset - margin

    def _compute_long_term_logit(self) -> float:
        """The mean of every window, which catches a clone that stays just below the threshold."""
        settings = self._settings
        if settings.long_term_offset is None or self._block_count < MIN_LONG_TERM_BLOCKS:
            return -math.inf
        mean = self._logit_sum / self._block_count
        return settings.gain * mean + settings.offset + settings.long_term_offset


def compute_peak_logit(window_logits: NDArray[np.floating], settings: PolicySettings) -> float:
    policy = AlertPolicy(settings, 0.5)
    for logit in window_logits.tolist():
        policy.update(logit)
    return compute_logit(policy.peak or 0.5)


def compute_threshold(contract: Contract, false_alarm_rate: float) -> float:
    """Return the threshold for `false_alarm_rate`, interpolated between operating points.

    Raises ConfigError if the model has no operating points or the rate is outside their range.
    """
    if contract.trade_off is None:
        raise ConfigError(
            f"{contract.name}: carries no table of false alarms, so a rate cannot be turned into a "
            "threshold. Give --threshold, or fit or adapt the model again with this release."
        )
    points = contract.trade_off.points
    min_rate, max_rate = points[0].false_alarm_rate, points[-1].false_alarm_rate
    if not min_rate <= false_alarm_rate <= max_rate:
        raise ConfigError(
            f"false_alarm_rate is {false_alarm_rate:g}, but the operating points of "
            f"{contract.name} support only {min_rate:g} to {max_rate:g}. Give a fraction such as "
            f"{min_rate:g}."
        )
    rates = np.log([point.false_alarm_rate for point in points])
    logits = [compute_logit(point.threshold) for point in points]
    return sigmoid(float(np.interp(math.log(false_alarm_rate), rates, logits)))
