"""Which call an outage or a pause is charged to, on a simulated clock and without a device."""

import sys
from itertools import islice
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from helpers.support import create_call_registry, drain_queue, get_error_messages
from snap_agent import Gap, Skipped, Start
from snap_agent.sources.devices import call_tracker
from snap_agent.sources.devices.capture_process import CapturedChunk, capture_device
from snap_agent.sources.run_state import CallBoundary


class SimulatedDevice:
    def __init__(self):
        self.time_s = 100.0
        self.context = create_call_registry().context
        self.context.status = SimpleNamespace(
            call_boundary=CallBoundary(created_time=0), record_audio=lambda name: None
        )
        self.tracker = call_tracker.CallTracker(self.context, "loopback")

    def capture_audio(self, duration_s):
        for _ in range(duration_s):
            self.tracker.on_audio(CapturedChunk(np.zeros((16_000, 1), np.float32), 16_000))

    def fail_for(self, duration_s):
        for _ in range(duration_s):
            self.tracker.handle_device_loss("unplugged")
            self.time_s += 1

    def pause_for(self, duration_s):
        for _ in range(duration_s):
            self.tracker.pause_capture()
            self.time_s += 1

    def set_call(self, call_id):
        self.context.status.call_boundary = CallBoundary(bool(call_id), call_id, self.time_s)

    def collect_calls(self):
        """Return each call's id, with the reason and the span of each interval that it missed."""
        self.tracker.close()
        self.items = drain_queue(self.context.work_queue)
        intervals = {}
        for item in self.items:
            if isinstance(item, Start):
                intervals[item.origin] = []
            elif isinstance(item, Gap | Skipped):
                intervals[item.origin].append((item.reason, item.start_s, item.end_s))
        return [(origin.call_id, missed) for origin, missed in intervals.items()]


@pytest.fixture
def device(monkeypatch):
    simulated = SimulatedDevice()
    monkeypatch.setattr(call_tracker, "time", SimpleNamespace(monotonic=lambda: simulated.time_s))
    return simulated


def test_outage_is_not_charged_to_the_next_call(device):
    device.capture_audio(2)
    device.time_s += 3  # the read timeout
    device.fail_for(60)
    device.capture_audio(2)
    assert device.collect_calls() == [(None, [("device lost", 2, 5)]), (None, [])]
    assert get_error_messages(device.items) == ["unplugged (retrying until it is back)"]


def test_outage_within_a_started_call_is_its_gap(device):
    device.set_call("a")
    device.capture_audio(2)
    device.fail_for(10)
    device.capture_audio(2)
    assert device.collect_calls() == [("a", [("device lost", 2, 12)])]


def test_outage_is_split_at_call_boundaries(device):
    device.set_call("interrupted")
    device.capture_audio(2)
    device.fail_for(5)
    device.set_call("missed")
    device.fail_for(20)
    device.set_call(None)
    device.fail_for(600)
    device.set_call("late")
    device.fail_for(3)
    device.capture_audio(2)
    device.set_call("complete")
    device.capture_audio(2)
    assert device.collect_calls() == [
        ("interrupted", [("device lost", 2, 7)]),
        ("missed", [("device lost", 0, 20)]),
        ("late", [("device lost", 0, 3)]),
        ("complete", []),
    ]


def test_pause_does_not_relabel_an_outage(device):
    device.set_call("a")
    device.capture_audio(2)
    device.fail_for(5)
    device.pause_for(10)
    device.fail_for(3)
    assert device.collect_calls() == [
        ("a", [("device lost", 2, 7), ("paused", 7, 17), ("device lost", 17, 20)])
    ]


def test_call_within_a_pause_is_not_recorded(device):
    device.set_call("before")
    device.capture_audio(2)
    device.pause_for(4)
    device.set_call("during")
    device.pause_for(10)
    device.set_call("after")
    device.capture_audio(2)
    assert device.collect_calls() == [("before", [("paused", 2, 6)]), ("after", [])]


@pytest.mark.parametrize(("device_name", "error_count"), [("Headset", 1), ("BlackHole 2ch", 0)])
def test_only_a_physical_microphone_is_reported_as_muted(monkeypatch, device_name, error_count):
    stream = mock.MagicMock()
    stream.__enter__().read.return_value = np.zeros((1600, 1), np.float32), False
    entry = {"name": device_name, "index": 0, "max_input_channels": 1, "default_samplerate": 16e3}
    library = SimpleNamespace(query_devices=lambda: [entry], InputStream=lambda *_, **__: stream)
    monkeypatch.setitem(sys.modules, "sounddevice", library)
    context = create_call_registry().context
    tracker = call_tracker.CallTracker(context, f"mic:{device_name[:5]}")
    for chunk in islice(capture_device("mic", device_name[:5]), 60):
        tracker.on_audio(chunk)
    assert len(get_error_messages(drain_queue(context.work_queue))) == error_count
