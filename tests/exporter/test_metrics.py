"""The metrics, against other implementations and worked cases."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from sklearn.metrics import roc_curve

from snap_exporter import metrics


@given(st.integers(0, 2**32), st.integers(1, 200), st.sampled_from([-1, 0, 1, 12]))
def test_eer_agrees_with_scikit_learn(seed, count, decimals):
    is_synthetic = np.arange(count + 30) < count
    scores = np.random.default_rng(seed).normal(is_synthetic, 1).round(decimals)  # rounding ties
    false_alarms, recall, _ = roc_curve(is_synthetic, scores)
    expected = brentq(lambda rate: 1 - rate - np.interp(rate, false_alarms, recall), -1e-9, 1)
    assert metrics.compute_eer(scores, is_synthetic) == pytest.approx(expected, abs=1e-6)


def test_costs_match_analytic_values():
    scores, is_synthetic = np.log([9, 1 / 3, 3, 1 / 9]), np.array([True, True, False, False])
    assert metrics.compute_min_dcf(scores, is_synthetic) == 0.5  # flag only the first, missing half
    assert metrics.compute_cllr(scores, is_synthetic) == pytest.approx((np.log2(10 / 9) + 2) / 2)
    assert metrics.compute_classification_metrics(scores > -2, is_synthetic) == {
        "false_alarm_rate": 0.5,
        "recall": 1,
        "precision": 2 / 3,
        "f1": 0.8,
        "accuracy": 0.75,
    }
