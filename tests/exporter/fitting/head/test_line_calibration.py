"""The offset and the expected recall by line, on simulated scores."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit

from snap_exporter.data.datasets import Clip
from snap_exporter.fitting.head.line_calibration import fit_line_offset, fit_recall


def simulate_values(rng, means, deviations, measure_noise=0.05):
    """Return values whose logit has `means` and `deviations` by line, and each example's line."""
    lines = rng.integers(2, size=20_000)
    logits = rng.normal(np.take(means, lines), np.take(deviations, lines))
    measures = np.eye(2)[lines] + rng.normal(0, measure_noise, (len(lines), 2))
    return np.column_stack([logits, measures]), lines


def create_examples(lines):
    """Return an example per entry of `lines`. Those at odd indices are synthetic."""
    return [
        SimpleNamespace(clip=Clip(Path(), index % 2 == 1), view=str(line), block_count=2)
        for index, line in enumerate(lines)
    ]


@pytest.mark.parametrize("seed", range(3))
def test_offset_equalizes_false_alarms_between_lines(seed):
    values, lines = simulate_values(np.random.default_rng(seed), (-8, -3), (2, 3))
    logits = fit_line_offset(values[:, 1:], values[:, 0]).compute_values(values)[:, 0]
    is_flagged = logits > np.quantile(logits, 0.99)
    assert [is_flagged[lines == line].mean() for line in (0, 1)] == pytest.approx([0.01] * 2, 0.3)


@pytest.mark.parametrize("measure_noise", [0.05, 0.4])
@pytest.mark.parametrize("threshold_logit", [1, 2, 3])
def test_recall_follows_the_line_and_the_threshold(threshold_logit, measure_noise):
    values, lines = simulate_values(np.random.default_rng(0), (6, 1), (3, 3), measure_noise)
    peaks = values[:, 0]
    readout, slope = fit_recall(create_examples(lines), values[:, 1:], peaks, expit(2))
    for members in lines == 0, lines == 1:
        # A call averages the measures of many blocks.
        [recall_logit] = readout.compute_values(values[members].mean(axis=0))
        assert expit(recall_logit - slope * threshold_logit) == pytest.approx(
            np.mean(peaks[members] > threshold_logit), abs=0.03
        )


def test_recall_is_not_estimated_if_every_clone_is_detected():
    values, lines = simulate_values(np.random.default_rng(0), (50, 50), (1, 1))
    assert fit_recall(create_examples(lines), values[:, 1:], values[:, 0], 0.9) is None
