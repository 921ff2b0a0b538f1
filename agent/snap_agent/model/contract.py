"""The graph's metadata schema. The exporter writes it; the agent validates it on load."""

from enum import IntEnum
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

METADATA_KEY = "snap"
# 1 had no signatures among its outputs, and reads as a graph with no source head. 2 had no
# opening_logit, long_call_margin or named_above. 3 had no trade_off or review_margin. 4 had no
# early exits. 5 had no speaker network and no long_term_offset. 6 had weights that saturate
# int8 products on x86 without VNNI. 7 had no exits for synthetic blocks.
GRAPH_FORMAT = 8
SYNTHETIC_EXITS_FORMAT = 8  # the first that accepts Effort.SYNTHETIC_SIGNATURES
# The ONNX model_version of a graph whose int8 products cannot saturate, with or without a contract.
NON_SATURATING_VERSION = 1
EFFORT_INPUT = "effort"  # only in a graph with early exits
SLICES_INPUT = "slices"  # only in a graph with a speaker network, whose last output it feeds
RECALL_OUTPUT = "recall_logits"  # only if the contract has a recall_slope

Threshold = Annotated[float, Meta(gt=0, lt=1)]


class Effort(IntEnum):
    MINIMAL = 0  # early exits skip the encoder; an exited block's signature is invalid
    SIGNATURES = 1  # the same scores, with every block encoded to the end
    NO_EXITS = 2  # the default when the input is omitted
    SYNTHETIC_SIGNATURES = 3  # as MINIMAL, but only blocks that exit as genuine skip the encoder


class PolicySettings(Struct, frozen=True):
    """Evidence is an exponential moving average of window logits, starting at `opening_logit`.

    It does not grow with call length, and it responds to a synthetic voice that starts mid-call.
    """

    # Decay factor per block. A higher value gives fewer false alerts and misses more short turns.
    memory: Annotated[float, Meta(ge=0, lt=1)] = 0.3
    # A negative value reduces the influence of an outlier in the first block.
    opening_logit: float = 0.0
    gain: Annotated[float, Meta(gt=0)] = 1.0  # gain and offset calibrate the average as a logit
    offset: float = 0.0
    clear_margin: Annotated[float, Meta(ge=0)] = 2.0  # how far, in logit, below the threshold
    # Logit subtracted from the evidence by block 30, as long calls have more chances of a false
    # alert.
    long_call_margin: Annotated[float, Meta(ge=0)] = 0.0
    min_blocks: Annotated[int, Meta(ge=1)] = 2
    review_margin: Annotated[float, Meta(ge=0)] = 2.0  # how far, in logit, below the threshold
    # Logit added to the mean of all of a speaker's windows, which varies less than their peak. The
    # evidence is the higher of that and the moving average. None leaves the mean out.
    long_term_offset: float | None = None


class SpeakerSettings(Struct, frozen=True, kw_only=True):
    """The speaker tracker's model and costs, as log-likelihoods.

    The defaults were chosen on calls joined from training voices that the network had not seen.
    """

    slice_samples: Annotated[int, Meta(ge=1)]  # of speech for each embedding
    variances: tuple[Annotated[float, Meta(gt=0)], ...]  # between speakers, in each dimension
    likelihood_scale: Annotated[float, Meta(gt=0)] = 1.1
    turn_correlation: Annotated[float, Meta(ge=0, le=1)] = 0.03  # between slices of one turn
    max_effective_slices: Annotated[float, Meta(gt=0)] = 9.5
    new_speaker_cost: float = 3.0
    change_cost: float = 10.0
    paused_change_cost: float = 1.0
    merge_ratio: float = -2.4  # above it, a provisional track joins an existing speaker
    closing_merge_ratio: float = -25.0  # the same, for one that ends without filling a block


class ErrorRates(Struct, frozen=True):
    """Fractions of clips at the model's threshold, on held-out sources."""

    false_alarms: float
    misses: float
    eer: float


class BandRates(Struct, frozen=True):
    false_alarms: float
    caught: float


class OperatingPoint(Struct, frozen=True):
    false_alarm_rate: Threshold  # that no band exceeds
    threshold: Threshold
    bands: dict[str, BandRates]  # narrowband and wideband


class TradeOff(Struct, frozen=True):
    """Error rates at several thresholds, on held-out sources."""

    points: Annotated[tuple[OperatingPoint, ...], Meta(min_length=1)]  # the strictest first
    method: str  # in a sentence


class JudgementRates(Struct, frozen=True):
    """Rates on pairs of flagged clips, half of which share a generator."""

    wrong_when_same: float
    wrong_when_different: float
    unsure: float

    def get_error_rate(self, judgement: str) -> float | None:
        return {"same": self.wrong_when_same, "different": self.wrong_when_different}.get(judgement)


class Tracing(Struct, frozen=True):
    """Thresholds on the cosine similarity of signatures, with rates on held-out sources."""

    method: str
    different_below: float
    same_above: float
    eer: float
    rates: JudgementRates
    generators: tuple[str, ...]  # in the training set
    named_above: float | None = None  # minimum similarity for an alert to report a generator

    def classify_similarity(self, similarity: float) -> str:
        if similarity > self.same_above:
            return "same"
        return "different" if similarity < self.different_below else "unsure"


class Contract(Struct, frozen=True, kw_only=True):
    format_version: int = GRAPH_FORMAT
    name: str
    sample_rate: Literal[16_000] = 16_000
    logit_of: Literal["synthetic"] = "synthetic"
    block_samples: Annotated[int, Meta(ge=1000)]
    window_blocks: Annotated[int, Meta(ge=1)]
    pooled_width: Annotated[int, Meta(ge=1)]
    threshold: Threshold
    policy: PolicySettings
    error_rates: dict[str, ErrorRates]  # by view, such as "narrowband"
    trade_off: TradeOff | None = None
    tracing: Tracing | None = None
    has_exits: bool = False
    speakers: SpeakerSettings | None = None
    # The logit of expected recall is the mean of RECALL_OUTPUT, less this per logit of threshold.
    recall_slope: Annotated[float, Meta(ge=0)] | None = None
    provenance: dict[str, Any]
