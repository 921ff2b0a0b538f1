"""Fixtures for Windows. The other tests' fixtures need Linux programs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from threading import Thread

import pytest

from helpers.stub_model import write_stub_model
from helpers.waiting import TIMEOUT_S, wait_until

AGENT_COMMAND = sys.executable, "-m", "snap_agent"


class WindowsAgent:
    """A snap-agent subprocess whose events are collected."""

    def __init__(self, *arguments, command=AGENT_COMMAND):
        self.process = subprocess.Popen(
            [*command, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        self.events = []
        self._reader = Thread(target=self._read_events, daemon=True)
        self._reader.start()

    def wait_for(self, name, **fields):
        """Return the first event called `name` that has `fields`."""
        expected = (fields | {"event": name}).items()
        return wait_until(
            lambda: next((event for event in self.events if expected <= event.items()), None),
            f"a {name} event with {fields}",
        )

    def wait_for_exit(self):
        status = self.process.wait(TIMEOUT_S)
        self._reader.join()
        return status

    def _read_events(self):
        for line in self.process.stdout:
            self.events.append(json.loads(line))


@pytest.fixture(scope="session")
def stub_model_path(tmp_path_factory):
    return write_stub_model(tmp_path_factory.mktemp("model") / "loud.onnx")


@pytest.fixture
def directory(tmp_path):
    """Its name is outside the code page, and has characters that cmd.exe interprets."""
    (path := tmp_path / "José & Иван").mkdir()
    return path


@pytest.fixture
def speech_wav(directory):
    """About 4 s of speech that is loud enough for the stub model to alert."""
    return Path(shutil.copy(os.environ["SPEECH_WAV"], directory / "speech.wav"))


@pytest.fixture
def run_command():
    def run(*arguments, **options):
        command = [*AGENT_COMMAND, *map(str, arguments)]
        return subprocess.run(command, input=b"", capture_output=True, **options)

    return run


@pytest.fixture
def start_agent(stub_model_path):
    agents = []

    def start(*arguments, **options):
        agents.append(WindowsAgent("--model", stub_model_path, *arguments, **options))
        agents[-1].wait_for("ready")
        return agents[-1]

    yield start
    for agent in agents:
        agent.process.kill()
        agent.wait_for_exit()
        print(*agent.events[-20:], sep="\n")
