"""The status, pause, resume and call commands."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from helpers.live import InProcessAgent, send_command
from helpers.support import (
    AUDIOSOCKET_ID,
    Daemon,
    build_audiosocket_audio,
    find_free_port,
    get_root_prefix,
    run_command,
    wait_until,
    write_wav,
)
from snap_agent import SnapError
from snap_agent.app.cli import main
from snap_agent.app.daemon.ipc import get_control_directory, list_running_agents, send_request
from snap_agent.sources.live_call import LiveCall
from snap_agent.sources.run_state import RunStatus


@pytest.fixture
def get_status(capsys):
    def run_status_command(*arguments):
        assert main(["status", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return run_status_command


@pytest.fixture
def agent(stub_model_path):
    port = find_free_port()
    with InProcessAgent(stub_model_path, f"audiosocket://:{port}") as running_agent:
        running_agent.address = "127.0.0.1", port
        yield running_agent


@pytest.mark.slow
def test_killed_agent_is_not_listed(stub_model_path):
    killed_agent = Daemon("--model", stub_model_path, "--input", f"ws://:{find_free_port()}")
    killed_agent.__enter__().stop(signal.SIGKILL)
    result = run_command("status")
    assert (result.returncode, result.stdout, "no agent" in result.stderr) == (1, "", True)


def test_status_and_pause_during_a_call(agent, get_status, loud, quiet, capsys, monkeypatch):
    push_payload, payload_sizes = LiveCall.push_payload, []

    def record_payload(call, decoder, payload):
        sample_count = push_payload(call, decoder, payload)
        payload_sizes.append(sample_count)
        return sample_count

    def send_audio(samples):
        expected_count = sum(payload_sizes) + len(samples)
        call.sendall(build_audiosocket_audio(samples))
        wait_until(lambda: sum(payload_sizes) == expected_count, "the agent to read the audio")

    monkeypatch.setattr(LiveCall, "push_payload", record_payload)
    assert (get_status()["inputs"][0]["state"], get_status()["streams"]) == ("waiting", [])
    with socket.create_connection(agent.address) as call:
        call.sendall(AUDIOSOCKET_ID)
        send_audio(quiet[:64_000])
        agent.wait_for("score")
        assert main(["pause"]) == 0
        send_audio(loud[:80_000])
        assert (get_status()["paused"], get_status()["streams"][0]["alerts"]) == (True, 0)
        assert main(["resume"]) == 0
        send_audio(loud[:80_000])
        [alert] = agent.wait_for("alert")
        wait_until(lambda: get_status()["last_alert"], "the alert")
        status = get_status()
    assert (status["paused"], status["model"]) == (False, "loud")
    assert status["streams"][0]["alerting"]
    [summary], [skipped] = agent.wait_for("summary"), agent.wait_for("skipped")
    assert (skipped["start_s"], skipped["end_s"], skipped["reason"]) == (4, 9, "paused")
    assert (alert["end_s"] > 9, summary["audio_s"]) == (True, 9)
    assert len(agent.get_events("paused") + agent.get_events("resumed")) == 2
    assert main(["call", "start"]) == 1
    assert "mic or loopback" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("inputs", "file", "expected_input"),
    [
        (["calls", "calls2"], "calls2/a.wav", "calls2"),
        (["calls", "calls/today"], "calls/today/a.wav", "calls/today"),
        (["./calls/", "calls2/"], "calls/a.wav", "./calls/"),
        (["calls", "."], "calls.wav", "."),
    ],
)
def test_status_credits_a_file_to_the_input_that_contains_it(
    stub_model_path, quiet, tmp_path, monkeypatch, inputs, file, expected_input
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("snap_agent.app.daemon.status.ACTIVITY_TIMEOUT_S", 3600)
    for directory in inputs:
        Path(directory).mkdir(exist_ok=True)
    write_wav(Path(file), quiet[:16_000])
    with InProcessAgent(stub_model_path, *inputs, follow=True, idle_s=0.2) as agent:
        agent.wait_for("summary")
        states = {entry["input"]: entry["state"] for entry in send_command("status")["inputs"]}
    assert states == dict.fromkeys(inputs, "waiting") | {expected_input: "hearing"}


def test_call_end_applies_only_to_the_current_call():
    status = RunStatus()
    status.start_call("on hold")
    status.start_call("current")
    status.end_call("on hold")
    assert (status.call_boundary.is_open, status.call_boundary.call_id) == (True, "current")
    status.end_call("current")
    assert not status.call_boundary.is_open


@pytest.mark.slow
def test_several_agents_require_a_pid(agent, stub_model_path, get_status, capsys):
    with Daemon("--model", stub_model_path, "--input", f"ws://:{find_free_port()}") as other_agent:
        pids = [os.getpid(), other_agent.process.pid]
        assert main(["pause"]) == 2
        message = capsys.readouterr().err
        assert all(f"--pid {pid}" in message for pid in pids)
        assert main(["pause", "--pid", str(pids[1])]) == 0
        assert [get_status("--pid", pid)["paused"] for pid in pids] == [False, True]


def test_request_with_wrong_secret_is_ignored(agent, get_status):
    with pytest.raises(SnapError, match="did not respond"):
        send_request(list_running_agents()[0] | {"secret": "wrong"}, {"command": "pause"})
    assert not get_status()["paused"]


PRINT_ACCESSIBLE_FILES_SCRIPT = """
import os, socket, sys
os.setgid(65534), os.setuid(65534)
def access_file(path):
    socket.socket(socket.AF_UNIX).connect(path) if path[-1].isdigit() else open(path).close()
for path in sys.argv[1:]:
    try:
        access_file(path)
        print(os.path.basename(path))
    except PermissionError:
        pass
"""


@pytest.mark.slow
def test_other_user_can_access_neither_agent_nor_history(stub_model_path, monkeypatch):
    root_prefix = get_root_prefix("to act as another user")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        directory.chmod(0o755)
        (directory / "public").touch(0o644)
        monkeypatch.setenv("XDG_RUNTIME_DIR", name)
        flags = "--input", f"ws://:{find_free_port()}", "--history", directory / "h.db"
        with Daemon("--model", stub_model_path, *flags, umask=0):
            files = [path for path in directory.rglob("*") if not path.is_dir()]
            command = [*root_prefix, sys.executable, "-Bc", PRINT_ACCESSIBLE_FILES_SCRIPT, *files]
            accessible_names = subprocess.check_output(command)
    assert {"h.db", "public"} < {file.name for file in files}
    assert len([file for file in files if file.parent.name == "snap-agent"]) == 2
    assert accessible_names == b"public\n"


def test_macos_control_directory_is_not_temporary(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("snap_agent.app.daemon.ipc.sys", SimpleNamespace(platform="darwin"))
    assert get_control_directory() == tmp_path / "Library/Application Support/snap-agent/run"
