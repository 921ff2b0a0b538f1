"""A bounded queue of events for a reader that may fall behind live audio."""

from collections import deque

from snap_agent.events import Dropped, Event, Heartbeat, Score

MAX_QUEUED_SCORES = 1000  # with this many events queued, scores and heartbeats are dropped
MAX_QUEUED_EVENTS = 100_000  # with this many, the reader is presumed dead and memory is protected


class EventBuffer:
    """Drops scores long before alerts, and reports every drop. Not thread-safe."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._dropped_count = 0

    def __len__(self) -> int:
        """Return the number of events that `pop` can return."""
        return len(self._events) + bool(self._dropped_count)

    def put(self, event: Event) -> None:
        limit = MAX_QUEUED_SCORES if isinstance(event, Score | Heartbeat) else MAX_QUEUED_EVENTS
        if len(self._events) < limit:
            self._events.append(event)
        else:
            self._dropped_count += 1

    def pop(self) -> Event:
        """Return a `Dropped` event if any were dropped, or else the oldest event.

        Raises IndexError if the buffer is empty.
        """
        if self._dropped_count:
            count, self._dropped_count = self._dropped_count, 0
            return Dropped(count)
        return self._events.popleft()
