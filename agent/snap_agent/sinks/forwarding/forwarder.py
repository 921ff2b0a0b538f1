"""Delivers messages on a thread of its own, and retries them with backoff."""

import heapq
import itertools
import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Condition, Thread
from typing import Protocol

from snap_agent.errors import report_internal_error
from snap_agent.events import Event
from snap_agent.history.journal import Journal, Message, create_message
from snap_agent.sinks.outbox import QueuedSink
from snap_agent.sinks.sink import SinkContext

log = logging.getLogger(__name__)

INITIAL_BACKOFF_S, MAX_BACKOFF_S = 1.0, 300.0
MAX_PENDING_MESSAGES = 100_000
CLOSE_TIMEOUT_S = 20.0  # how long a finished run waits without any delivery succeeding
STOP_TIMEOUT_S = 3.0  # how long a run waits in total after a signal
POLL_INTERVAL_S = 0.1


class DeliveryError(Exception):
    """A message was not delivered. The text holds no credential."""

    def __init__(self, reason: str, is_rejected: bool = False, retry_after_s: float = 0.0) -> None:
        """`is_rejected` means that the receiver is up, and may accept other messages."""
        super().__init__(reason)
        self.is_rejected, self.retry_after_s = is_rejected, retry_after_s


class Transport(Protocol):
    name: str  # for logs, so without credentials
    destination: str  # identifies the receiver across runs

    def send_message(self, message: Message) -> None:
        """Raises DeliveryError or OSError."""

    def close(self) -> None: ...


@dataclass(order=True)
class _Entry:
    due_time: float  # on the monotonic clock
    sequence_number: int
    message: Message = field(compare=False)
    failure_count: int = field(default=0, compare=False)


class Forwarder:
    """Delivers each message at least once. `write` never waits for the receiver."""

    def __init__(
        self, transport: Transport, journal: Journal | None, is_stopping: Callable[[], bool]
    ) -> None:
        """Start with the messages that an earlier run left in `journal`."""
        self.failure: str | None = None  # why the latest attempt failed
        self._transport, self._journal, self._is_stopping = transport, journal, is_stopping
        self._condition, self._sequence = Condition(), itertools.count()
        self._entries: list[_Entry] = []  # a heap
        self._pending_count = self._dropped_count = 0
        self._resume_time = self._progress_time = 0.0
        self._is_closed = False
        for message in journal.read_messages(MAX_PENDING_MESSAGES) if journal else ():
            self._add_message(message)
        Thread(target=self._deliver_messages, daemon=True).start()

    def write(self, event: Event) -> None:
        if message := create_message(event):
            self._add_message(message)

    def close(self) -> None:
        """Wait while deliveries succeed. Raises OSError if a message is left and not journaled."""
        stop_deadline = float("inf")
        with self._condition:
            self._progress_time = time.monotonic()
            while self._pending_count:
                if self._is_stopping():
                    stop_deadline = min(stop_deadline, time.monotonic() + STOP_TIMEOUT_S)
                if time.monotonic() > min(stop_deadline, self._progress_time + CLOSE_TIMEOUT_S):
                    break
                self._condition.wait(POLL_INTERVAL_S)
            self._is_closed = True
            self._condition.notify_all()
            undelivered_count = self._pending_count + self._dropped_count
        if not undelivered_count:
            return
        error_message = f"{undelivered_count} event(s) were not delivered"
        if not self._journal or self._journal.count_messages() < undelivered_count:
            raise OSError(f"{error_message}; a writable --history keeps them for the next run")
        log.warning(
            "%s: %s; the history keeps them for the next run", self._transport.name, error_message
        )

    def _add_message(self, message: Message) -> None:
        with self._condition:
            if self._pending_count >= MAX_PENDING_MESSAGES:
                self._dropped_count += 1
                raise OSError(f"{MAX_PENDING_MESSAGES} events are waiting, so newer ones are not")
            self._pending_count += 1
            heapq.heappush(self._entries, _Entry(time.monotonic(), next(self._sequence), message))
            self._condition.notify_all()

    def _pop_due_entry(self) -> _Entry | None:
        """Block until an entry is due. Return None once the forwarder is closed."""
        with self._condition:
            while not self._is_closed:
                delay_s = None
                if self._entries:
                    delay_s = max(self._entries[0].due_time, self._resume_time) - time.monotonic()
                    if delay_s <= 0:
                        return heapq.heappop(self._entries)
                self._condition.wait(delay_s)
        return None

    def _deliver_messages(self) -> None:
        while entry := self._pop_due_entry():
            try:
                self._transport.send_message(entry.message)
            except DeliveryError as error:
                self._schedule_retry(entry, error)
            except OSError as error:
                self._schedule_retry(entry, DeliveryError(error.strerror or str(error)))
            except Exception as error:  # the other messages must still be delivered
                self._schedule_retry(entry, DeliveryError(report_internal_error(error), True))
            else:
                if self._journal:
                    self._journal.remove_message(entry.message)
                with self._condition:
                    self._pending_count -= 1
                    self.failure, self._progress_time = None, time.monotonic()
                    self._condition.notify_all()
        self._transport.close()

    def _schedule_retry(self, entry: _Entry, error: DeliveryError) -> None:
        """An outage delays every message and keeps their order. A rejection delays only one."""
        if str(error) != self.failure:
            log.warning("%s: %s; retrying", self._transport.name, error)
        backoff_s = min(INITIAL_BACKOFF_S * 2 ** min(entry.failure_count, 30), MAX_BACKOFF_S)
        backoff_s *= random.uniform(0.75, 1)  # a fleet must not retry in step
        entry.failure_count += 1
        with self._condition:
            self.failure, now = str(error), time.monotonic()
            if error.is_rejected:
                entry.due_time = now + backoff_s
            self._resume_time = now + max(
                error.retry_after_s, 0 if error.is_rejected else backoff_s
            )
            heapq.heappush(self._entries, entry)


def open_forwarder(transport: Transport, context: SinkContext) -> QueuedSink:
    journal = context.open_journal(transport.destination) if context.open_journal else None
    forwarder, inputs = Forwarder(transport, journal, context.is_stopping), context.inputs
    return QueuedSink(
        transport.name, forwarder, inputs.is_live, is_required=not inputs.is_unbounded
    )
