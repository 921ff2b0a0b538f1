"""Overload is bounded, shared and reported."""

import numpy as np

from helpers.support import drain_queue, filter_by_type
from snap_agent import Origin
from snap_agent.pipeline.items import Block, Speech, Unscored
from snap_agent.pipeline.work_queue import (
    MAX_LIVE_BLOCKS,
    MAX_QUEUE_DELAY_S,
    StreamQueue,
    WorkQueue,
)


def build_speech(stream):
    return Speech(Origin("", str(stream)), Block(np.empty(0), ((0, 16_000),), 16_000))


def test_overload_is_shared_fairly_and_reported():
    now = 0
    work_queue, items = WorkQueue(lambda: now), []
    streams = [StreamQueue(is_live=True) for _ in range(16)]
    for now in range(100):  # noqa: B007 - the clock reads it
        for number, stream in enumerate(streams):
            work_queue.put_items(stream, [build_speech(number)] * (10 if number == 0 else 1))
        items += work_queue.take_batch(0)
    scored_streams = [item.origin.stream for item in filter_by_type(items, Speech)]
    assert {scored_streams.count(str(number)) for number in range(16)} == {50}
    now += MAX_QUEUE_DELAY_S + 1
    items += drain_queue(work_queue)
    assert len(filter_by_type(items, Unscored)) == 100 * 25 - len(scored_streams)


def test_flooding_stream_is_bounded_and_does_not_starve_others():
    work_queue = WorkQueue(lambda: 0)
    work_queue.put_items(StreamQueue(is_live=True), [build_speech("flood")] * 2 * MAX_LIVE_BLOCKS)
    work_queue.put_items(StreamQueue(is_live=True), [build_speech("quiet")])
    scored_streams = [
        item.origin.stream for item in filter_by_type(drain_queue(work_queue), Speech)
    ]
    assert (scored_streams[1], len(scored_streams)) == ("quiet", MAX_LIVE_BLOCKS + 1)
