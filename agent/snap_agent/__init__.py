"""Flags synthetic speech in calls. Start with `Detector`."""

import os
from typing import TYPE_CHECKING, Any

from snap_agent.errors import ConfigError, InputError, SnapError
from snap_agent.events import (
    Alert,
    Clear,
    Error,
    Event,
    Gap,
    GapReason,
    Origin,
    Score,
    Skipped,
    SpeakerSummary,
    Start,
    Summary,
    to_json,
)

if TYPE_CHECKING:
    from snap_agent.app.api.detector import Detector
    from snap_agent.app.api.streams import AsyncStream, Stream
    from snap_agent.audio.containers import RawFormat

# Both libraries send telemetry by default, and read these variables at import time.
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

__all__ = [
    "Alert",
    "AsyncStream",
    "Clear",
    "ConfigError",
    "Detector",
    "Error",
    "Event",
    "Gap",
    "GapReason",
    "InputError",
    "Origin",
    "RawFormat",
    "Score",
    "Skipped",
    "SnapError",
    "SpeakerSummary",
    "Start",
    "Stream",
    "Summary",
    "to_json",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that the capture process and `--help` load neither FFmpeg nor ONNX Runtime.
    if name == "Detector":
        from snap_agent.app.api.detector import Detector

        return Detector
    if name == "RawFormat":
        from snap_agent.audio.containers import RawFormat

        return RawFormat
    if name in ("Stream", "AsyncStream"):
        from snap_agent.app.api import streams

        return getattr(streams, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
