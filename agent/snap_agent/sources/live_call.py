"""Connects one live call to the work queue."""

import time
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from snap_agent.pipeline.segmentation.echo_prompt_filter import EchoGroup
from snap_agent.pipeline.segmentation.input_buffer import InputBuffer
from snap_agent.pipeline.work_queue import StreamQueue
from snap_agent.sources.context import SourceContext

MAX_LEAD_S = 3.0  # a sender further ahead of real time than this is replaying a recording
MAX_THROTTLED_ITEMS = 16


class LiveCall(InputBuffer):
    def __init__(
        self,
        context: SourceContext,
        name: str,
        codec: str,
        call_id: str | None = None,
        track: str | None = None,
        echo_group: EchoGroup | None = None,
        application: str | None = None,
        device: str | None = None,
        metadata: dict[str, str] | None = None,
    ) -> None:
        self._work_queue, self._stream_queue = context.work_queue, StreamQueue(is_live=True)
        self._start_time = time.monotonic()
        origin = context.factory.create_origin(name, call_id, track)
        origin = replace(origin, application=application, device=device, metadata=metadata)
        segmenter = context.factory.create_segmenter(origin, codec, echo_group)
        emit = partial(self._work_queue.put_items, self._stream_queue)
        super().__init__(origin, segmenter, emit, context.paused.is_set)

    def is_queue_full(self) -> bool:
        """Return whether to stop reading from the sender, for transports with flow control.

        A sender that is faster than real time is throttled from then on, and loses no audio.
        """
        queue = self._stream_queue
        queue.is_throttled |= self.position_s > time.monotonic() - self._start_time + MAX_LEAD_S
        return queue.is_throttled and len(queue.items) >= MAX_THROTTLED_ITEMS

    def get_drained_future(self) -> Future[None]:
        """Return a future that completes once every queued item is scored and its events sent."""
        return self._work_queue.get_drained_future(self._stream_queue)
