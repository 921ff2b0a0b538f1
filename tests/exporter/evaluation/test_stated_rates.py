"""The comparison of a model's stated rates with measured ones."""

from pathlib import Path

import pytest

from snap_agent.app.api.clip_scoring import ClipResult
from snap_agent.model.contract import OperatingPoint, TradeOff
from snap_exporter.data.datasets import Clip
from snap_exporter.evaluation.calibration import measure_calibration
from snap_exporter.evaluation.detection import EvaluationRun

TRADE_OFF = TradeOff((OperatingPoint(0.01, 0.9, {}), OperatingPoint(0.1, 0.6, {})), "")
GENUINE = [
    ClipResult("not_detected", 0.1, None, expected_recall=0.8),
    ClipResult("not_detected", 0.2, None, expected_recall=0.7),
    ClipResult("not_detected", 0.7, None, review=True, expected_recall=0.6),
    ClipResult("synthetic", 0.95, None),
    ClipResult("too_little_speech", None, None),
]
SYNTHETIC = [
    ClipResult("synthetic", 0.99, None),
    ClipResult("not_detected", 0.8, None, review=True, expected_recall=0.1),
    ClipResult("too_little_speech", None, None),
]


def create_run(genuine, synthetic):
    clips = [Clip(Path(), label) for label in [False] * len(genuine) + [True] * len(synthetic)]
    return EvaluationRun("clean", clips, None, None, genuine + synthetic)


def test_rates_exclude_clips_with_too_little_speech():
    metrics = measure_calibration(create_run(GENUINE, SYNTHETIC), TRADE_OFF)
    assert (metrics["review_rate"], metrics["recall"]) == (0.25, 0.5)
    assert metrics["expected_recall"] == pytest.approx(0.7)
    strict, loose = (metrics["operating_points"][rate] for rate in ("0.01", "0.1"))
    assert (strict["false_alarm_rate"], strict["recall"]) == (0.25, 0.5)
    assert (loose["false_alarm_rate"], loose["recall"]) == (0.5, 1)
    assert strict["false_alarm_interval"] == pytest.approx([0.0063, 0.8059], abs=1e-4)


def test_rates_of_an_absent_class_are_none():
    metrics = measure_calibration(create_run([], SYNTHETIC), TRADE_OFF)
    assert (metrics["review_rate"], metrics["expected_recall"]) == (None, None)
    assert metrics["operating_points"]["0.1"] == {
        "false_alarm_rate": None,
        "false_alarm_interval": None,
        "recall": 1,
    }
