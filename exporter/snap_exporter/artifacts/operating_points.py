"""Operating points: thresholds and error rates derived from held-out scores."""

from collections.abc import Mapping

import numpy as np

from snap_agent.model.contract import BandRates, OperatingPoint, TradeOff
from snap_agent.pipeline.scoring.policy import sigmoid
from snap_exporter.metrics import ScoreArray

FALSE_ALARM_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1)
MIN_FALSE_ALARMS = 5  # expected count below which a rate is not reported
REVIEW_FRACTION = 0.02  # of genuine clips
NARROW_VIEWS = ("telephone", "compressed", "narrowband", "mobile")

# The peak evidence of clips, as logits, by band and by whether they are synthetic.
Peaks = Mapping[tuple[str, bool], ScoreArray]


def get_band(view: str) -> str:
    return "narrowband" if view in NARROW_VIEWS else "wideband"


def get_supported_rates(genuine_clips: int) -> list[float]:
    return [rate for rate in FALSE_ALARM_RATES if rate * genuine_clips >= MIN_FALSE_ALARMS]


def compute_logit_threshold(peaks: Peaks, false_alarm_rate: float) -> float:
    """Return the lowest logit at which no band exceeds `false_alarm_rate`."""
    genuine = (scores for (_, is_synthetic), scores in peaks.items() if not is_synthetic)
    return max((float(np.quantile(scores, 1 - false_alarm_rate)) for scores in genuine), default=0)


def compute_band_rates(peaks: Peaks, logit_threshold: float) -> dict[str, BandRates]:
    return {
        band: BandRates(
            *(round(float(np.mean(peaks[band, s] > logit_threshold)), 4) for s in (False, True))
        )
        for band in sorted({band for band, _ in peaks})
    }


def build_trade_off(peaks: Peaks, rates: list[float], method: str) -> TradeOff | None:
    logit_thresholds = {rate: compute_logit_threshold(peaks, rate) for rate in rates}
    points = tuple(
        OperatingPoint(rate, sigmoid(logit), compute_band_rates(peaks, logit))
        for rate, logit in logit_thresholds.items()
    )
    return TradeOff(points, method) if points else None


def compute_review_margin(peaks: Peaks, logit_threshold: float) -> float:
    false_alarm_rate = max(
        rates.false_alarms for rates in compute_band_rates(peaks, logit_threshold).values()
    )
    return max(
        0.0,
        logit_threshold
        - compute_logit_threshold(peaks, min(false_alarm_rate + REVIEW_FRACTION, 1)),
    )
