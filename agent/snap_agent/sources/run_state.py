"""State that the run loop owns and shares with the sources' threads."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Lock

from snap_agent.events import Event, Origin


@dataclass(frozen=True, eq=False)
class CallBoundary:
    """The latest `call start` or `call end` command. Compared by identity."""

    is_open: bool = False
    call_id: str | None = None
    created_time: float = field(default_factory=time.monotonic)


class RunStatus:
    """Input activity, the current call boundary and the failure flag. Thread-safe."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._last_audio_times: dict[str, float] = {}
        self._failing_flags: dict[str, bool] = {}
        self._call_boundary = CallBoundary()
        self._has_failed = False

    @property
    def has_failed(self) -> bool:
        return self._has_failed

    @property
    def call_boundary(self) -> CallBoundary:
        return self._call_boundary

    def record_failure(self) -> None:
        """Make the run exit with status 1."""
        self._has_failed = True

    def record_audio(self, input_name: str) -> None:
        self._last_audio_times[input_name] = time.monotonic()

    def get_last_audio_time(self, input_name: str) -> float:
        """Return when `input_name` last delivered audio, on the monotonic clock, or -inf."""
        return self._last_audio_times.get(input_name, -math.inf)

    def set_failing(self, input_name: str, is_failing: bool) -> None:
        """For an input whose health does not follow from whether it delivers audio."""
        self._failing_flags[input_name] = is_failing

    def get_failing_flag(self, input_name: str) -> bool | None:
        """Return the latest `set_failing` value, or None if there is none."""
        return self._failing_flags.get(input_name)

    def start_call(self, call_id: str | None) -> None:
        with self._lock:
            self._call_boundary = CallBoundary(True, call_id)

    def end_call(self, call_id: str | None) -> None:
        """End the current call, unless `call_id` names another, such as one put on hold."""
        with self._lock:
            if self._call_boundary.is_open and call_id in (None, self._call_boundary.call_id):
                self._call_boundary = CallBoundary()


class EventBus:
    """Delivers a stream's events, on every channel, to the source that subscribed to it."""

    def __init__(self) -> None:
        self._subscribers: dict[str, Callable[[Event], None]] = {}

    def subscribe(self, origin: Origin, callback: Callable[[Event], None]) -> None:
        """`callback` runs on the publisher's thread, and must not block."""
        self._subscribers[origin.stream] = callback

    def unsubscribe(self, origin: Origin) -> None:
        del self._subscribers[origin.stream]

    def publish(self, event: Event) -> None:
        origin: Origin | None = getattr(event, "origin", None)
        if origin and (callback := self._subscribers.get(origin.base_stream)):
            callback(event)
