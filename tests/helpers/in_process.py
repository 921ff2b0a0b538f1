"""Runs the agent in the test's process, which avoids the start-up cost of a subprocess."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from helpers.schema import parse_event
from helpers.support import TIMEOUT_S, filter_by_name, wait_until
from snap_agent.app.config.settings import Settings
from snap_agent.app.daemon.run_loop import AgentRun
from snap_agent.events import to_fields, to_json


class InProcessAgent:
    """An agent on a thread. `events` holds the JSON objects that its sinks received."""

    def __init__(self, model_path, *inputs, **settings):
        settings = {k: str(v) if isinstance(v, Path) else v for k, v in settings.items()}
        self.events, self.exit_status = [], None
        self._run = AgentRun(
            Settings(inputs=tuple(map(str, inputs)), model=str(model_path), json=True, **settings)
        )
        write_event = self._run._sinks.write

        def record_event(event):
            write_event(event)
            parse_event(to_json(event))
            self.events.append(to_fields(event))

        self._run._sinks.write = record_event

    def __enter__(self):
        self._executor = ThreadPoolExecutor(1)
        self._result = self._executor.submit(self._run.run_to_completion)
        self.wait_for("ready")
        return self

    def __exit__(self, *error):
        self._run.stop.set()
        self.exit_status = self._result.result(TIMEOUT_S)
        self._executor.shutdown()

    def run_to_completion(self):
        self.exit_status = self._run.run_to_completion()
        return self

    def send_command(self, command):
        self._run._status.handle_request({"command": command})

    def get_events(self, name):
        return filter_by_name(self.events, name)

    def get_results(self):
        return [event for event in self.events if event["event"] in ("summary", "recalled")]

    def wait_for(self, name, count=1):
        wait_until(lambda: len(self.get_events(name)) >= count, f"{count} {name} event(s)")
        return self.get_events(name)


def run_batch(model_path, *inputs, **settings):
    """Return the finished InProcessAgent."""
    return InProcessAgent(model_path, *inputs, **settings).run_to_completion()
