"""The event types and their serializer. Class and field names are the JSON wire format."""

import json
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, Literal

SCHEMA_VERSION = 1
UNKNOWN_GENERATOR = "unknown"  # `Alert.generator` when no reference is close enough

Verdict = Literal["synthetic", "not_detected", "too_little_speech", "incomplete"]
Span = tuple[float, float]  # (start_s, end_s) in the original audio


class GapReason(StrEnum):
    """Why audio was lost or not scored. Each member equals its JSON string."""

    DAMAGED_AUDIO = "damaged audio"
    TRUNCATED_FILE = "truncated file"
    UNREADABLE_FROM_HERE = "unreadable from here"
    INVALID_SAMPLES = "invalid samples"
    FILE_CHANGED = "file changed"
    INTERRUPTED = "interrupted"
    PACKET_LOSS = "packet loss"
    OVERFLOW = "overflow"
    DEVICE_LOST = "device lost"
    LATE_START = "late start"
    OVERLOADED = "overloaded"
    MODEL_FAILED = "model failed"


@dataclass(frozen=True, slots=True)
class Origin:
    """Identifies a stream: one channel or track of one call or recording.

    The fields from `application` on only describe it, and take no part in equality or hashing.
    """

    input: str
    stream: str  # "3", or "3.1" for channel 1 of multichannel stream 3
    call_id: str | None = None
    channel: int | None = None  # zero-based; None in mono audio
    track: str | None = None
    caller: str | None = None
    callee: str | None = None
    began: str | None = None  # the UTC time of position 0, from a capture or --metadata
    application: str | None = field(default=None, compare=False)  # that plays the audio
    device: str | None = field(default=None, compare=False)  # that the audio is captured from
    party: str | None = field(default=None, compare=False)  # the channel's name, such as "agent"
    metadata: dict[str, str] | None = field(default=None, compare=False)  # the user's own fields

    @property
    def base_stream(self) -> str:
        """`stream` without its channel suffix: "3" for both "3" and "3.1"."""
        return self.stream.partition(".")[0]

    def replace_base_stream(self, base_stream: str) -> "Origin":
        """Return a copy renumbered to `base_stream`, with the same channel suffix."""
        return replace(self, stream=base_stream + self.stream.removeprefix(self.base_stream))

    def select_channel(self, channel: int) -> "Origin":
        """Return the origin of the zero-based `channel` of this multichannel stream."""
        return replace(self, stream=f"{self.stream}.{channel}", channel=channel)


@dataclass(frozen=True, slots=True)
class Ready:
    """The model is loaded and every listener is bound."""

    schema: int
    model: str
    provider: str
    threshold: float
    model_sha256: str = ""
    version: str = ""  # of snap-agent


@dataclass(frozen=True, slots=True)
class Start:
    """A stream opened."""

    origin: Origin
    codec: str
    sample_rate: int
    sha256: str | None = None  # of the recording, if an output requires it


@dataclass(frozen=True, slots=True)
class _ScoredWindow:
    origin: Origin
    start_s: float
    end_s: float
    p_synthetic: float  # 0 is human, 1 is synthetic
    # Zero-based, within the stream. Keyword-only, so `Alert.generator` stays the fifth argument.
    speaker: int = field(default=0, kw_only=True)


@dataclass(frozen=True, kw_only=True)
class Identified:
    """Which event this is, and what produced it. These fields take no part in equality."""

    event_id: str | None = field(default=None, compare=False)  # a UUID, the same in every output
    host: str | None = field(default=None, compare=False)
    user: str | None = field(default=None, compare=False)
    model: str | None = field(default=None, compare=False)
    threshold: float | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Score(_ScoredWindow):
    """The score of one window of one speaker. Windows of different speakers may overlap."""


@dataclass(frozen=True, slots=True)
class Alert(_ScoredWindow, Identified):
    """The speaker's running evidence rose above the threshold in this window."""

    generator: str | None = None  # a reference's name or "unknown"; None without references


@dataclass(frozen=True, slots=True)
class Clear(_ScoredWindow):
    """The speaker's running evidence fell below the clearing threshold after an alert."""


@dataclass(frozen=True, slots=True)
class Gap:
    """Audio was lost or not scored. `start_s` equals `end_s` if the duration is unknown."""

    origin: Origin
    start_s: float
    end_s: float
    reason: GapReason


@dataclass(frozen=True, slots=True)
class Skipped:
    """Audio was excluded at the user's request."""

    origin: Origin
    start_s: float
    end_s: float
    reason: str  # "known prompt" or "paused"
    prompt: str | None = None  # path of the matching prompt file


@dataclass(frozen=True, slots=True)
class Error:
    """An input, or one of its clients, failed."""

    input: str
    message: str


@dataclass(frozen=True, slots=True)
class SpeakerSummary:
    """The result for one speaker of a stream."""

    speaker: int  # zero-based, as in this speaker's Score, Alert and Clear events
    verdict: Verdict
    p_synthetic: float | None  # peak of this speaker's running evidence; None if never scored
    speech_s: float
    spans: tuple[Span, ...]  # when this speaker talks


@dataclass(frozen=True, slots=True)
class Summary(Identified):
    """The result for a stream that ended. Its verdict is that of the most suspicious speaker."""

    origin: Origin
    verdict: Verdict
    p_synthetic: float | None  # peak of the running evidence; None if nothing was scored
    audio_s: float
    speech_s: float
    alerts: int
    scored_s: float = 0.0  # the part of `speech_s` that the model scored
    spans: tuple[Span, ...] = ()  # when the synthetic voice speaks
    review: bool = False  # no alert, but the evidence came close to the threshold
    first_alert_s: float | None = None
    sha256: str | None = None
    lost_packets: int | None = None  # RTP only
    speakers: tuple[SpeakerSummary, ...] = ()
    review_span: Span | None = None  # with `review`: the window in which the evidence peaked
    expected_recall: float | None = None  # not_detected only: held-out recall on such a line


@dataclass(frozen=True, slots=True)
class Recalled(Summary):
    """A summary from the history, for a recording that was scored earlier."""


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """Emitted every `heartbeat_s` on live inputs."""

    streams: int
    provider: str
    paused: bool = False


@dataclass(frozen=True, slots=True)
class Health(Identified):
    """An input or output of a daemon began to fail, or recovered."""

    healthy: bool
    failures: dict[str, str]  # the latest error of each failing input and output, by name


@dataclass(frozen=True, slots=True)
class Paused:
    """No audio is scored until Resumed."""


@dataclass(frozen=True, slots=True)
class Resumed:
    """Scoring continues after Paused."""


@dataclass(frozen=True, slots=True)
class Dropped:
    """A reader fell behind live audio, and `count` events were not written to it."""

    count: int


Event = (
    Ready
    | Start
    | Score
    | Alert
    | Clear
    | Gap
    | Skipped
    | Error
    | Summary
    | Heartbeat
    | Health
    | Paused
    | Resumed
    | Dropped
)
StreamEvent = Start | Score | Alert | Clear | Gap | Skipped | Summary  # those with an `origin`
NULLABLE_FIELDS = ("p_synthetic", "first_alert_s")  # any other None is omitted from the JSON


def format_timestamp(epoch_s: float | None = None) -> str:
    """Return `epoch_s`, or the current time, as RFC 3339 in UTC."""
    moment = datetime.now(UTC) if epoch_s is None else datetime.fromtimestamp(epoch_s, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def to_fields(event: Event) -> dict[str, Any]:
    """Return the JSON object of `event`, with its origin flattened and the current `time`."""
    fields: dict[str, Any] = asdict(event)
    fields = fields.pop("origin", {}) | fields
    fields = {k: v for k, v in fields.items() if v is not None or k in NULLABLE_FIELDS}
    return {"event": type(event).__name__.lower(), "time": format_timestamp(), **fields}


def to_json(event: Event) -> str:
    """Return `event` as one line of ASCII JSON, without a line terminator."""
    return json.dumps(to_fields(event))


def parse_origin(fields: dict[str, Any]) -> Origin:
    """Return the origin in `fields`, the JSON object of a stream event."""
    return Origin(**{key: fields[key] for key in Origin.__dataclass_fields__ if key in fields})
