"""Runs the agent's run loop on a thread, which avoids an interpreter start for each test."""

from collections import defaultdict
from concurrent.futures import Future
from threading import Thread
from unittest import mock

import numpy as np

from helpers.schema import parse_event
from helpers.support import TIMEOUT_S, filter_by_name, wait_until
from snap_agent.app.config.settings import load_settings
from snap_agent.app.daemon import run_loop
from snap_agent.app.daemon.ipc import list_running_agents, send_request
from snap_agent.events import to_json


class _RecordingOutputs:
    """Replaces the sinks, and keeps each event's JSON and each stream's audio."""

    def __init__(self):
        self.events, self.audio_chunks = [], defaultdict(list)

    def write(self, event):
        self.events.append(parse_event(to_json(event)))

    def on_audio(self, origin, start_sample, samples):
        self.audio_chunks[origin.stream].append(samples.copy())

    def get_failures(self):
        return {}

    def close(self, use_timeout):
        return True


class InProcessAgent:
    """Real sources, scorer and IPC. `__exit__` stops it, and checks for `expected_status`."""

    def __init__(self, model_path, *inputs, expected_status=0, **settings):
        flags = {"model": str(model_path), "provider": "cpu", "inputs": list(map(str, inputs))}
        self._settings = load_settings(None, flags | settings)
        self._outputs, self._expected_status = _RecordingOutputs(), expected_status
        self._agent_run, self._exit_status = None, Future()
        self.events = self._outputs.events

    def __enter__(self):
        with mock.patch.object(run_loop, "Outputs", return_value=self._outputs):
            Thread(target=self._run_agent, daemon=True).start()
            wait_until(lambda: self._exit_status.done() or self.get_events("ready"), "ready")
        if self._exit_status.done():
            self._exit_status.result()
        return self

    def __exit__(self, error_type, *error):
        self._agent_run.stop.set()
        exit_status = self._exit_status.result(TIMEOUT_S)
        if error_type:
            print(*self.events[-30:], sep="\n")
        else:
            assert exit_status == self._expected_status

    def get_events(self, name):
        return filter_by_name(self.events, name)

    def wait_for(self, name, count=1):
        wait_until(lambda: len(self.get_events(name)) >= count, f"{count} {name} event(s)")
        return self.get_events(name)

    def get_audio(self, stream):
        """Return the 16 kHz samples that the pipeline received for the stream id `stream`."""
        return np.concatenate(self._outputs.audio_chunks[stream])

    def _run_agent(self):
        try:
            self._agent_run = run_loop.AgentRun(self._settings)
            self._exit_status.set_result(self._agent_run.run_to_completion())
        except Exception as error:
            self._exit_status.set_exception(error)


def send_command(command, call_id=None):
    """Send a control command to the only running agent, and return its status."""
    [agent] = list_running_agents()
    return send_request(agent, {"command": command, "call_id": call_id})
