"""Detection metrics. Scores are logits of *synthetic*; a false alarm is a flagged genuine clip."""

import numpy as np
from numpy.typing import NDArray

ScoreArray = NDArray[np.floating]
BoolArray = NDArray[np.bool_]

# ASVspoof 5: rejecting genuine speech costs 1, accepting a spoof 10, and 5 % of trials are spoofs.
FALSE_ALARM_WEIGHT = 1 * 0.95 / (10 * 0.05)
BOOTSTRAP_RUNS = 1000


def compute_error_curve(
    scores: ScoreArray, is_synthetic: BoolArray
) -> tuple[ScoreArray, ScoreArray]:
    """Return the false-alarm and miss rates at each distinct score, in descending order."""
    order = np.argsort(-scores, kind="stable")
    ranked = scores[order]
    is_last_of_tie = np.append(ranked[1:] != ranked[:-1], True)
    true_positives = np.append(0, np.cumsum(is_synthetic[order])[is_last_of_tie])
    false_positives = np.append(0, np.cumsum(~is_synthetic[order])[is_last_of_tie])
    return false_positives / false_positives[-1], 1 - true_positives / true_positives[-1]


def compute_eer(scores: ScoreArray, is_synthetic: BoolArray) -> float:
    """Return the equal error rate, interpolated on the error curve."""
    false_alarms, misses = compute_error_curve(scores, is_synthetic)
    return float(np.interp(0, false_alarms - misses, false_alarms))


def compute_auc(scores: ScoreArray, is_synthetic: BoolArray) -> float:
    """Return the area under the ROC curve."""
    false_alarms, misses = compute_error_curve(scores, is_synthetic)
    return float(np.trapezoid(1 - misses, false_alarms))


def compute_eer_interval(scores: ScoreArray, is_synthetic: BoolArray) -> tuple[float, float]:
    """Return the 95 % confidence interval of the EER, from a bootstrap stratified by class."""
    rng = np.random.default_rng(0)
    classes = [np.flatnonzero(is_synthetic), np.flatnonzero(~is_synthetic)]
    resamples = (
        np.concatenate([rng.choice(members, len(members)) for members in classes])
        for _ in range(BOOTSTRAP_RUNS)
    )
    low, high = np.quantile(
        [compute_eer(scores[indices], is_synthetic[indices]) for indices in resamples],
        [0.025, 0.975],
    )
    return float(low), float(high)


def compute_min_dcf(scores: ScoreArray, is_synthetic: BoolArray) -> float:
    """Return the minimum normalized detection cost, with the ASVspoof 5 parameters."""
    false_alarms, misses = compute_error_curve(scores, is_synthetic)
    return float((FALSE_ALARM_WEIGHT * false_alarms + misses).min())


def compute_cllr(scores: ScoreArray, is_synthetic: BoolArray) -> float:
    """Return the log-likelihood-ratio cost in bits: 0 is perfect; constant 0 logits give 1."""
    loss = np.logaddexp(0, np.where(is_synthetic, -scores, scores))
    return float((loss[is_synthetic].mean() + loss[~is_synthetic].mean()) / (2 * np.log(2)))


def compute_classification_metrics(
    is_flagged: BoolArray, is_synthetic: BoolArray
) -> dict[str, float | None]:
    """Return the metrics of the decisions `is_flagged`; None where a denominator is zero."""

    def compute_ratio(count: int, total: int) -> float | None:
        return float(count / total) if total else None

    true_positives = (is_flagged & is_synthetic).sum()
    return {
        "false_alarm_rate": compute_ratio(
            (is_flagged & ~is_synthetic).sum(), (~is_synthetic).sum()
        ),
        "recall": compute_ratio(true_positives, is_synthetic.sum()),
        "precision": compute_ratio(true_positives, is_flagged.sum()),
        "f1": compute_ratio(2 * true_positives, is_flagged.sum() + is_synthetic.sum()),
        "accuracy": compute_ratio((is_flagged == is_synthetic).sum(), len(is_flagged)),
    }
