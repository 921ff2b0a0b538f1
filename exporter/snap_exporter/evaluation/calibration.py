"""Compares the rates that a model states with those measured on labelled clips."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import binomtest

from snap_agent.model.contract import TradeOff
from snap_agent.pipeline.scoring.policy import compute_logit
from snap_exporter.evaluation.detection import EvaluationRun
from snap_exporter.metrics import BoolArray


def measure_calibration(run: EvaluationRun, trade_off: TradeOff | None) -> dict[str, Any]:
    """Return the review rate, the mean expected recall and the rates at each operating point.

    Clips with too little speech are excluded, as they are from the model's own estimates. Each
    rate is None if its class has no clips.
    """
    pairs = zip(run.clips, run.results, strict=True)
    scored = [(clip, result) for clip, result in pairs if clip.is_counted and result.p_synthetic]
    genuine, synthetic = (
        [result for clip, result in scored if clip.is_synthetic == label] for label in (False, True)
    )
    genuine_logits, synthetic_logits = (
        np.array([compute_logit(result.p_synthetic or 0.5) for result in results])
        for results in (genuine, synthetic)
    )

    def measure_operating_point(threshold: float) -> dict[str, Any]:
        is_flagged = genuine_logits > compute_logit(threshold)
        interval = genuine and binomtest(int(is_flagged.sum()), len(genuine)).proportion_ci()
        return {
            "false_alarm_rate": _compute_mean(is_flagged),
            "false_alarm_interval": list(interval) or None,
            "recall": _compute_mean(synthetic_logits > compute_logit(threshold)),
        }

    return {
        "review_rate": _compute_mean([result.review for result in genuine]),
        "recall": _compute_mean([result.verdict == "synthetic" for result in synthetic]),
        # From genuine clips: the missed clones are a biased sample, on the rougher lines.
        "expected_recall": _compute_mean(
            [result.expected_recall for result in genuine if result.expected_recall is not None]
        ),
        "operating_points": {
            f"{point.false_alarm_rate:g}": measure_operating_point(point.threshold)
            for point in (trade_off.points if trade_off else ())
        },
    }


def _compute_mean(values: Sequence[float] | BoolArray) -> float | None:
    return float(np.mean(values)) if len(values) else None
