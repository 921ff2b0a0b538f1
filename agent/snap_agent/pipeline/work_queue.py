"""The queue between the source threads and the scorer."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from threading import Condition

from snap_agent.events import GapReason
from snap_agent.model.inference import BATCH_BLOCKS
from snap_agent.pipeline.items import ScorerInput, Speech, Unscored

MAX_QUEUE_DELAY_S = 4.0  # a live block that waits longer is reported as overloaded
MAX_LIVE_BLOCKS = 512  # 64 MB of 2 s blocks
QUEUED_ITEMS_PER_BLOCK = 4  # allows for each short file's Start and Ended


@dataclass(eq=False)
class StreamQueue:
    """One call's items, in order. Under overload a live stream drops speech; others block."""

    is_live: bool
    is_throttled: bool = False  # live, but the sender is under backpressure, so drop nothing
    items: deque[tuple[float, ScorerInput]] = field(default_factory=deque)


class WorkQueue:
    """A thread-safe queue with many producers and one consumer, served round-robin."""

    def __init__(
        self, clock: Callable[[], float] = time.monotonic, batch_blocks: int = BATCH_BLOCKS
    ) -> None:
        self._clock, self.batch_blocks = clock, batch_blocks
        self._changed = Condition()
        self._round_robin: deque[StreamQueue] = deque()  # non-empty streams
        self._live_block_count = 0
        self._drain_futures: list[tuple[StreamQueue, Future[None]]] = []

    def put_items(self, stream: StreamQueue, items: Iterable[ScorerInput]) -> None:
        """Append `items` to `stream`. Blocks while a stream that is not live is full."""
        max_queued_items = QUEUED_ITEMS_PER_BLOCK * self.batch_blocks
        for item in items:
            with self._changed:
                if not stream.is_live:
                    self._changed.wait_for(lambda: len(stream.items) < max_queued_items)
                elif isinstance(item, Speech):
                    # A stream with an empty queue did not cause the overload.
                    if (
                        self._live_block_count >= MAX_LIVE_BLOCKS
                        and stream.items
                        and not stream.is_throttled
                    ):
                        item = Unscored.from_speech(item, GapReason.OVERLOADED)
                    else:
                        self._live_block_count += 1
                if not stream.items:
                    self._round_robin.append(stream)
                stream.items.append((self._clock(), item))
                self._changed.notify_all()

    def take_batch(self, timeout_s: float) -> list[ScorerInput]:
        """Return up to `batch_blocks` speech blocks with the items between them.

        Takes one block per stream in turn. Waits up to `timeout_s` if the queue is empty.
        """
        batch: list[ScorerInput] = []
        block_count = 0
        with self._changed:
            self._resolve_drain_futures()
            if not self._round_robin:
                self._changed.wait(timeout_s)
            while self._round_robin and block_count < self.batch_blocks:
                stream = self._round_robin[0]
                enqueue_time, item = stream.items.popleft()
                if stream.is_live and isinstance(item, Speech):
                    self._live_block_count -= 1
                    if self._clock() - enqueue_time > MAX_QUEUE_DELAY_S and not stream.is_throttled:
                        item = Unscored.from_speech(item, GapReason.OVERLOADED)
                batch.append(item)
                block_count += isinstance(item, Speech)
                if not stream.items:
                    self._round_robin.popleft()
                elif isinstance(item, Speech):
                    self._round_robin.rotate(-1)
            self._changed.notify_all()
        return batch

    def get_drained_future(self, stream: StreamQueue) -> Future[None]:
        """Return a future that resolves when `take_batch` next finds `stream` empty."""
        future: Future[None] = Future()
        with self._changed:
            self._drain_futures.append((stream, future))
            self._changed.notify_all()
        return future

    def wake_consumer(self) -> None:
        """Make a waiting `take_batch` return."""
        with self._changed:
            self._changed.notify_all()

    def _resolve_drain_futures(self) -> None:
        for stream, future in self._drain_futures:
            if not stream.items and future.set_running_or_notify_cancel():
                future.set_result(None)
        self._drain_futures = [pair for pair in self._drain_futures if pair[0].items]
