"""Gives a sink its own thread and bounded queue, which isolate its stalls and failures."""

import logging
from threading import Condition, Thread

from snap_agent.errors import report_internal_error
from snap_agent.events import Event
from snap_agent.pipeline.event_buffer import MAX_QUEUED_SCORES, EventBuffer
from snap_agent.sinks.sink import RetryingSink, Sink

log = logging.getLogger(__name__)


class QueuedSink:
    def __init__(
        self,
        name: str,
        sink: Sink,
        is_live: bool,
        event_type: type[Event] | None = None,
        is_required: bool = False,
    ) -> None:
        """Start the thread that writes to `sink`, which log messages call `name`.

        A full queue drops events if `is_live`, and otherwise blocks. With an `event_type`, other
        events are ignored. If `is_required`, the run waits for the sink, and fails if it does.
        """
        self.sink, self.is_required, self.has_failed = sink, is_required, False
        self._name, self._is_live, self._event_type = name, is_live, event_type
        self._queue = EventBuffer()
        self._condition = Condition()
        self._is_closing = False
        self._write_failure: str | None = None
        self._thread = Thread(target=self._write_events, daemon=True)
        self._thread.start()

    def get_failures(self) -> dict[str, str]:
        """Return {name: message} while the sink's latest write or delivery has failed."""
        message = self.sink.failure if isinstance(self.sink, RetryingSink) else None
        message = message or self._write_failure
        return {self._name: message} if message else {}

    def put(self, event: Event) -> None:
        if self._event_type and not isinstance(event, self._event_type):
            return
        with self._condition:
            if not self._is_live:
                self._condition.wait_for(lambda: len(self._queue) < MAX_QUEUED_SCORES)
            self._queue.put(event)
            self._condition.notify_all()

    def close(self, timeout_s: float | None) -> None:
        """Write the queued events and close the sink, waiting at most `timeout_s`."""
        with self._condition:
            self._is_closing = True
            self._condition.notify_all()
        self._thread.join(timeout_s)
        if self._thread.is_alive():
            self.has_failed = True
            log.warning("%s: gave up with %d event(s) unwritten", self._name, len(self._queue))

    def _pop_event(self) -> Event | None:
        """Block until there is an event. Return None once the queue is closed and empty."""
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._is_closing)
            self._condition.notify_all()
            return self._queue.pop() if self._queue else None

    def _write_events(self) -> None:
        while True:
            event, message = self._pop_event(), None
            try:
                self.sink.write(event) if event else self.sink.close()
            except OSError as error:
                message = error.strerror or str(error)
            except Exception as error:  # if this thread died, `put` would block the whole run
                message = report_internal_error(error)
            if message is not None:
                self.has_failed = True
                if message != self._write_failure:
                    log.warning("%s: %s", self._name, message)
            self._write_failure = message
            if event is None:
                return
