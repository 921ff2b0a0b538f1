"""The options, queues and flags that the sources of one run share."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from snap_agent.audio.containers import RawFormat
from snap_agent.errors import report_internal_error
from snap_agent.events import Error
from snap_agent.history.result_cache import ResultCache
from snap_agent.pipeline.items import ScorerInput
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.pipeline.work_queue import StreamQueue, WorkQueue
from snap_agent.sources.run_state import EventBus, RunStatus

POLL_INTERVAL_S = 0.1


@dataclass(frozen=True)
class SourceOptions:
    """The settings that sources read."""

    raw: RawFormat | None
    follow: bool
    idle_s: float
    max_streams: int
    allow: tuple[str, ...]
    token: str | None
    compute_hashes: bool
    requires_audio: bool  # an output embeds the audio, so a stored result is not enough
    rtp_codec: str | None = None
    notify: bool = False

    @property
    def waits_for_devices(self) -> bool:
        """Whether a device that is absent at start-up is retried: a notification reports it."""
        return self.notify


@dataclass
class SourceContext:
    options: SourceOptions
    factory: SegmenterFactory
    work_queue: WorkQueue = field(default_factory=WorkQueue)
    stop: threading.Event = field(default_factory=threading.Event)
    paused: threading.Event = field(default_factory=threading.Event)
    status: RunStatus = field(default_factory=RunStatus)
    event_bus: EventBus = field(default_factory=EventBus)
    result_cache: ResultCache | None = None
    reader_process_count: int = 0  # for finished files
    _finished_flags: list[threading.Event] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return all(flag.is_set() for flag in self._finished_flags)

    def spawn_thread(self, name: str, job: Callable[[], object]) -> None:
        """Run `job` for the input `name` on a thread. The run lasts until every job returns."""
        finished = threading.Event()

        def run_job() -> None:
            try:
                job()
            except Exception as error:  # otherwise a crashed source would look like a silent one
                self.status.set_failing(name, True)
                self.report_failure(name, report_internal_error(error))
            finally:
                finished.set()
                self.work_queue.wake_consumer()

        self._finished_flags.append(finished)
        threading.Thread(target=run_job, daemon=True).start()

    def wait_while_paused(self) -> None:
        while self.paused.is_set() and not self.stop.wait(POLL_INTERVAL_S):
            pass

    def iterate_pausable(self, items: Iterable[ScorerInput]) -> Iterator[ScorerInput]:
        """Yield `items`, blocking while the run is paused. For stored audio."""
        for item in items:
            self.wait_while_paused()
            yield item

    def enqueue_items(self, items: Iterable[ScorerInput]) -> StreamQueue:
        """Enqueue `items` without dropping any, and return their queue.

        Blocks while the queue is full. An `Error` item marks the run as failed.
        """
        queue = StreamQueue(is_live=False)
        for item in items:
            if isinstance(item, Error):
                self.status.record_failure()
            self.work_queue.put_items(queue, [item])
        return queue

    def report_failure(self, name: str, message: str) -> None:
        """Emit an `Error` that ends the input `name`, and mark the run as failed."""
        self.enqueue_items([Error(name, message)])

    def report_outage(self, name: str, message: str) -> None:
        """Emit an `Error` for an outage that the input `name` retries."""
        self.report_warning(name, f"{message} (retrying until it is back)")

    def report_warning(self, name: str, message: str) -> None:
        """Emit an `Error` after which the input `name` continues. Never blocks."""
        self.work_queue.put_items(StreamQueue(is_live=True), [Error(name, message)])
