"""From window scores to alerts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snap_agent.model.contract import PolicySettings
from snap_agent.pipeline.scoring.policy import AlertPolicy, sigmoid


@given(st.lists(st.floats(-50, 50), max_size=50), st.floats(0.01, 0.99))
def test_verdict_is_synthetic_exactly_when_peak_exceeds_threshold(logits, threshold):
    policy = AlertPolicy(PolicySettings(), threshold)
    for logit in logits:
        policy.update(logit)
    assert (
        (policy.verdict == "synthetic")
        == ((policy.peak or 0) > threshold)
        == (policy.alert_count > 0)
    )
    assert (policy.verdict == "too_little_speech") == (len(logits) < 2)


def test_call_length_neither_triggers_nor_suppresses_alerts():
    policy = AlertPolicy(PolicySettings(), sigmoid(2))
    for logit in [1.9] * 36_000 + [-30] * 36_000:
        policy.update(logit)
    assert policy.alert_count == 0
    for _ in range(5):
        policy.update(4)
    assert policy.alert_count == 1


def test_hysteresis_gives_one_alert_for_oscillating_evidence():
    policy = AlertPolicy(PolicySettings(), sigmoid(2))
    for logit in ([3] * 8 + [1] * 8) * 10:
        policy.update(logit)
    assert policy.alert_count == 1


def test_long_call_margin_is_zero_for_clips_and_capped():
    policy = AlertPolicy(PolicySettings(memory=0, long_call_margin=1), 0.5)
    evidence = [policy.update(3) for _ in range(5000)]
    assert evidence == sorted(evidence, reverse=True)
    assert (evidence[2], evidence[29], evidence[-1]) == pytest.approx([*map(sigmoid, (3, 2, 2))])


def test_opening_logit_decays():
    policy = AlertPolicy(PolicySettings(memory=0.5, opening_logit=-4), 0.5)
    assert [policy.update(4) for _ in range(3)] == pytest.approx([*map(sigmoid, (0, 2, 3))])


@pytest.mark.parametrize(
    ("logits", "long_term_offset", "alert_count"),
    [
        ([2.5] * 4, 1, 1),
        ([2.5] * 3, 1, 0),
        ([2.5] * 100, None, 0),
        ([-3, 2.5, 2.5] * 30, 1, 0),
        ([-5] * 1000 + [5] * 3, 1, 1),
    ],
)
def test_long_term_mean_has_a_lower_threshold_than_a_peak(logits, long_term_offset, alert_count):
    policy = AlertPolicy(PolicySettings(long_term_offset=long_term_offset), sigmoid(3))
    for logit in logits:
        policy.update(logit)
    assert policy.alert_count == alert_count
