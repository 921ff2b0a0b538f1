"""The parts of Windows capture that need no Windows: session owners, and packets with pauses."""

import os
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from snap_agent.sources.devices.servers import packet_recorder, windows_sessions
from snap_agent.sources.devices.servers.state import LOOPBACK_RATE, OutputDevice

HEADSET = OutputDevice(0, "Headset", "{id}")
PROCESSES = {  # binary and parent, by process id; negative, so that none is the test's own
    0: ("System Idle Process", None),
    -1: ("explorer.exe", None),
    -2: ("ms-teams.exe", -1),
    -3: ("msedgewebview2.exe", -2),
    -4: ("msedgewebview2.exe", -3),
    -5: ("chrome.exe", -1),
    -6: ("chrome.exe", -5),
    -9: (None, -1),
    -7: ("svchost.exe", None),
    os.getpid(): ("python.exe", -1),
    -8: ("python.exe", os.getpid()),
}


class FakeProcess:
    def __init__(self, pid):
        if pid not in PROCESSES:
            raise psutil.NoSuchProcess(pid)
        self.pid = pid

    def name(self):
        if PROCESSES[self.pid][0] is None:
            raise psutil.AccessDenied(self.pid)
        return PROCESSES[self.pid][0]

    def parents(self):
        parent_id = PROCESSES[self.pid][1]
        return [] if parent_id is None else [parent := FakeProcess(parent_id), *parent.parents()]


@pytest.mark.parametrize(
    ("playing_ids", "recording_ids", "expected_streams", "expected_holders"),
    [
        ([-4, -6], [-2], [(-4, "ms-teams"), (-6, "chrome")], ["ms-teams"]),
        ([-4, -2, -1], [-4], [(-2, "ms-teams"), (-1, "explorer")], ["ms-teams"]),
        ([0, -7, -99], [-7, -8, os.getpid()], [], []),
        ([-9], [-9], [(-9, "process -9")], ["process -9"]),
    ],
    ids=[
        "embedded browser",
        "child is not recorded twice",
        "system, exited and the agent",
        "no name",
    ],
)
def test_sessions_are_attributed_to_applications(
    monkeypatch, playing_ids, recording_ids, expected_streams, expected_holders
):
    monkeypatch.setattr(windows_sessions.psutil, "Process", FakeProcess)
    owners = windows_sessions.SessionOwners()
    streams, holders = owners.identify_streams(dict.fromkeys(playing_ids, HEADSET), recording_ids)
    assert [(stream.index, stream.application.name) for stream in streams] == expected_streams
    assert [holder.application.name for holder in holders] == expected_holders


class FakeCapture:
    def __init__(self, monkeypatch):
        self.time_s, self._packets = 0.0, []
        clock = SimpleNamespace(monotonic=lambda: self.time_s)
        monkeypatch.setattr(packet_recorder, "time", clock)
        self.recorder = packet_recorder.PacketRecorder(HEADSET, 1, lambda: self, (OSError,))

    def read(self):
        if isinstance(packet := self._packets.pop(0) if self._packets else None, OSError):
            raise packet
        return packet

    def deliver_packets(self, elapsed_s, *packets):
        self.time_s, self._packets = self.time_s + elapsed_s, list(packets)
        return self.recorder.read_samples()[:, 0].tolist()


def test_pause_in_packets_becomes_silence(monkeypatch):
    capture, packet = FakeCapture(monkeypatch), np.array([1, 0, 0.5, 1], "<f4").tobytes()
    assert capture.deliver_packets(0.125, packet, packet) == [0.5, 0.75] * 2
    assert capture.deliver_packets(0.125) == []
    assert capture.deliver_packets(0.125) == [0] * (LOOPBACK_RATE // 4)
    assert not capture.recorder.has_ended


@pytest.mark.parametrize(("elapsed_s", "packet"), [(0.1, OSError()), (2, bytes(8))])
def test_device_loss_or_overrun_ends_the_recording(monkeypatch, elapsed_s, packet):
    capture = FakeCapture(monkeypatch)
    assert capture.deliver_packets(elapsed_s, packet) == []
    assert capture.recorder.has_ended
