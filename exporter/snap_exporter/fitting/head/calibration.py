"""Platt scaling and threshold selection on held-out scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from msgspec.structs import replace
from sklearn.linear_model import LogisticRegression

from snap_agent.model.contract import ErrorRates, PolicySettings, TradeOff
from snap_agent.pipeline.scoring.policy import compute_peak_logit, sigmoid
from snap_agent.pipeline.segmentation.gate import MIN_SPEECH_SAMPLES
from snap_exporter.artifacts.operating_points import (
    Peaks,
    build_trade_off,
    compute_logit_threshold,
    compute_review_margin,
    get_band,
    get_supported_rates,
)
from snap_exporter.data.embeddings import Example
from snap_exporter.metrics import BoolArray, ScoreArray, compute_eer
from snap_exporter.recipe import Recipe

MIN_GAIN = 0.01  # positive, so that a chance-level head outputs 0.5 and is never inverted
MAX_MISLABELLED_FRACTION = 0.02
# One view may exceed the false-alarm rate by this factor. With 1, the threshold would follow the
# sampling error of the smallest view.
MAX_VIEW_RATE_FACTOR = 2


@dataclass(frozen=True)
class Calibration:
    gain: float
    offset: float
    policy: PolicySettings
    threshold: float
    error_rates: dict[str, ErrorRates]
    peaks: Peaks
    trade_off: TradeOff | None

    def compute_peak(self, window_logits: ScoreArray) -> float:
        """Return the peak evidence, as a logit, of a clip with uncalibrated `window_logits`."""
        return compute_peak_logit(self.gain * window_logits + self.offset, self.policy)

    def is_flagged(self, window_logits: ScoreArray) -> bool:
        """Return whether a clip with these uncalibrated `window_logits` raises an alert."""
        return sigmoid(self.compute_peak(window_logits)) > self.threshold


def calibrate_scores(
    examples: Sequence[Example], window_logits: Sequence[ScoreArray], recipe: Recipe
) -> Calibration:
    """Return the calibration, alert policy and threshold for `examples`.

    `window_logits` has one array per example, from a head fitted without that example's fold.
    """
    is_synthetic = np.array([example.clip.is_synthetic for example in examples])
    lengths = np.array([len(logits) for logits in window_logits])
    gain, offset = _fit_platt_scaling(
        np.concatenate(window_logits), np.repeat(is_synthetic, lengths)
    )
    # One block suffices if it covers MIN_SPEECH_SAMPLES, or if a class has no clip of two blocks.
    can_have_two = min(lengths[is_synthetic].max(), lengths[~is_synthetic].max()) >= 2
    needs_two = can_have_two and recipe.block_samples < MIN_SPEECH_SAMPLES
    policy = PolicySettings(recipe.memory, recipe.opening_logit, min_blocks=1 + bool(needs_two))
    is_scored = lengths >= policy.min_blocks
    is_synthetic, views = (
        is_synthetic[is_scored],
        np.array([example.view for example in examples])[is_scored],
    )
    scored_logits = compress(window_logits, is_scored)
    peaks = np.array(
        [compute_peak_logit(gain * logits + offset, policy) for logits in scored_logits]
    )
    peak_gain, peak_offset = _fit_platt_scaling(peaks, is_synthetic)
    peaks = peak_gain * peaks + peak_offset
    by_view = {str(view): views == view for view in dict.fromkeys(views)}
    by_view = {view: mask for view, mask in by_view.items() if len(set(is_synthetic[mask])) == 2}
    is_counted = ~_find_suspected_mislabels(list(compress(examples, is_scored)), peaks)
    bands = np.array([get_band(view) for view in views])
    by_band = {band: bands == band for band in map(get_band, by_view)}
    banded = {
        (band, label): peaks[mask & is_counted & (is_synthetic == label)]
        for band, mask in by_band.items()
        for label in (False, True)
    }
    view_quantile = max(1 - MAX_VIEW_RATE_FACTOR * recipe.false_alarm_rate, 0)
    logit_threshold = max(
        0.0,  # a threshold of 0.5
        compute_logit_threshold(banded, recipe.false_alarm_rate),
        *(
            float(np.quantile(peaks[mask & is_counted & ~is_synthetic], view_quantile))
            for mask in by_view.values()
        ),
    )
    error_rates = {
        view: ErrorRates(
            false_alarms=float(np.mean(peaks[mask & ~is_synthetic] > logit_threshold)),
            misses=float(np.mean(peaks[mask & is_synthetic] <= logit_threshold)),
            eer=compute_eer(peaks[mask], is_synthetic[mask]),
        )
        for view, mask in by_view.items()
    }
    paths = np.array([str(example.clip.path) for example in examples])[is_scored]
    min_genuine_count = min(
        (len(set(paths[mask & ~is_synthetic])) for mask in by_band.values()), default=0
    )
    method = "Cross-validated on short training clips through simulated lines."
    trade_off = build_trade_off(banded, get_supported_rates(min_genuine_count), method)
    policy = replace(
        policy,
        gain=peak_gain,
        offset=peak_offset,
        long_call_margin=recipe.long_call_margin,
        long_term_offset=recipe.long_term_offset,
    )
    if trade_off:
        policy = replace(policy, review_margin=compute_review_margin(banded, logit_threshold))
    return Calibration(
        gain, offset, policy, sigmoid(logit_threshold), error_rates, banded, trade_off
    )


def _find_suspected_mislabels(examples: Sequence[Example], peaks: ScoreArray) -> BoolArray:
    """Return a mask of genuine examples whose clip's mean peak exceeds the synthetic median.

    They count in each view's false alarms, but are excluded from the selection of thresholds.
    """
    is_synthetic = np.array([example.clip.is_synthetic for example in examples])
    clip_indices = np.unique([str(example.clip.path) for example in examples], return_inverse=True)[
        1
    ]
    means = (np.bincount(clip_indices, peaks) / np.bincount(clip_indices))[clip_indices]
    is_suspect = ~is_synthetic & (means > np.median(means[is_synthetic]))
    # A larger fraction indicates a weak head rather than bad labels, so nothing is excluded.
    return np.asarray(is_suspect & (is_suspect[~is_synthetic].mean() <= MAX_MISLABELLED_FRACTION))


def _fit_platt_scaling(logits: ScoreArray, is_synthetic: BoolArray) -> tuple[float, float]:
    """Return the gain and offset that calibrate `logits` for equal class priors."""
    scale = float(logits.std()) or 1.0
    regression = LogisticRegression(class_weight="balanced").fit(
        logits[:, None] / scale, is_synthetic
    )
    return max(float(regression.coef_[0, 0]), MIN_GAIN) / scale, float(regression.intercept_[0])
