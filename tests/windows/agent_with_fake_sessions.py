"""Runs the agent with substitutes for what Wine 8 lacks: loopback and the list of sessions.

An output's monitor, which Wine lists as a microphone, stands in for its loopback and for a
process's. The first argument is a directory with a file `PID.plays` or `PID.records` per session.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

from snap_agent.app.cli import main
from snap_agent.sources.devices.servers import connection, wasapi, wasapi_capture
from snap_agent.sources.devices.servers.wasapi_com import create_enumerator, read_friendly_name

EndpointCapture = wasapi_capture.EndpointCapture
sessions_directory = Path(sys.argv[1])


def find_monitor_id(output_name):
    collection = create_enumerator().EnumAudioEndpoints(wasapi.CAPTURE, wasapi.ACTIVE)
    endpoints = map(collection.Item, range(collection.GetCount()))
    return next(
        item.GetId() for item in endpoints if read_friendly_name(item).endswith(output_name)
    )


def capture_monitor(endpoint_id):
    name = read_friendly_name(create_enumerator().GetDevice(endpoint_id))
    return EndpointCapture(find_monitor_id(name))


def list_active_process_ids(endpoint):
    suffix = {"headset": "plays", "Monitor of desk": "records"}.get(read_friendly_name(endpoint))
    return [int(path.stem) for path in sessions_directory.glob(f"*.{suffix}")]


class FakeProcessLoopback(EndpointCapture):
    def __init__(self, process_id):
        assert (sessions_directory / f"{process_id}.plays").exists()

    def is_process_specific(self):
        return True

    def get_format(self):
        return {"channels": 2, "sample_rate": 48_000, "bits_per_sample": 32, "block_align": 8}

    def start(self):
        super().__init__(find_monitor_id("headset"))


connection.MIN_WINDOWS_BUILD = 0
wasapi.list_active_process_ids = list_active_process_ids
wasapi_capture.EndpointCapture = capture_monitor
sys.modules["proctap._native"] = SimpleNamespace(ProcessLoopback=FakeProcessLoopback)
sys.exit(main(sys.argv[2:]))
