"""Files, --follow, rtp://, the history, hooks, the control commands and stopping, on Windows."""

import json
import socket
import struct
import sys
import time
import wave

import numpy as np
import pytest

from helpers.waiting import wait_until

# The agent raises the event itself, because it has no console window.
RAISE_EVENT_SCRIPT = """
import ctypes, os, signal, sys, threading, time
from snap_agent.app.cli.main import main
def raise_event():
    while not os.path.exists(sys.argv[-1] + ".stop"):
        time.sleep(0.05)
    {}
threading.Thread(target=raise_event, daemon=True).start()
sys.exit(main())
"""
CONSOLE_EVENTS = {
    "Ctrl-Break": "signal.raise_signal(signal.SIGBREAK)",
    # Windows runs this routine on a new thread, and then kills the process.
    "window closed": "ctypes.windll.kernelbase.CtrlRoutine(2); os._exit(9)",
}


def parse_lines(output):
    return [json.loads(line) for line in output.splitlines()]


def bind_udp_socket():
    udp_socket = socket.socket(type=socket.SOCK_DGRAM)
    udp_socket.bind(("127.0.0.1", 0))
    return udp_socket


def send_rtp(wav, port):
    with wave.open(str(wav)) as file:
        samples = np.frombuffer(file.readframes(-1), "<i2").astype(">i2")
    with bind_udp_socket() as sender:
        for sequence, start in enumerate(range(0, len(samples), 320)):
            header = struct.pack("!BBHII", 0x80, 96, sequence, start, 1)
            sender.sendto(header + samples[start : start + 320].tobytes(), ("127.0.0.1", port))
            time.sleep(0.005)


def test_file_reaches_the_history_the_report_and_a_batch_hook(
    run_command, stub_model_path, speech_wav, directory
):
    hook = directory / "hook.bat"
    hook.write_text('@set /p ALERT=\n@echo %~1 %ALERT%>"%~dp0alert.txt"\n')
    history, report = directory / "history.db", directory / "report.html"
    flags = "--history", history, "--report", report, "--hook", f'"{hook.as_posix()}" "a b"'
    result = run_command("--model", stub_model_path, "--input", speech_wav, *flags)
    assert (result.returncode, result.stderr) == (0, b"")
    assert (directory / "alert.txt").read_text().startswith('a b {"event": "alert"')
    assert "Иван" in report.read_text("utf-8")
    [row] = parse_lines(run_command("history", "--history", history).stdout)
    assert (row["input"], row["verdict"]) == (str(speech_wav), "synthetic")


def test_script_that_windows_cannot_start_is_rejected(directory):
    from snap_agent import ConfigError
    from snap_agent.sinks.hook import resolve_hook

    (script := directory / "hook.vbs").touch()
    with pytest.raises(ConfigError, match="interpreter first"):
        resolve_hook([str(script)])


def test_followed_recording_can_be_renamed(start_agent, speech_wav, directory):
    (recordings := directory / "recordings").mkdir()
    (config := directory / "config.yaml").write_text("idle_s: 4")
    agent = start_agent("--follow", "--input", recordings, "--config", config)
    path = speech_wav.rename(recordings / "recording.wav")
    with path.open("ab", buffering=0) as recorder:  # keeps growing until it is being read
        wait_until(lambda: recorder.write(bytes(2)) and agent.events[1:], "the stream's start")
    path.rename(recordings / "finished.wav")
    assert agent.wait_for("summary")["verdict"] == "synthetic"
    assert [event["event"] for event in agent.events if event["event"] in ("alert", "error")] == [
        "alert"
    ]


@pytest.mark.parametrize("event_name", CONSOLE_EVENTS)
def test_rtp_call_is_summarized_at_a_console_event(start_agent, speech_wav, directory, event_name):
    with bind_udp_socket() as probe:
        port = probe.getsockname()[1]
    command = sys.executable, "-c", RAISE_EVENT_SCRIPT.format(CONSOLE_EVENTS[event_name])
    url, history = f"rtp://:{port}?codec=l16&rate=16000", directory / "history.db"
    agent = start_agent("--input", url, "--history", history, command=command)
    send_rtp(speech_wav, port)
    agent.wait_for("alert")
    history.with_suffix(".db.stop").touch()
    assert agent.wait_for_exit() == 0
    assert agent.wait_for("summary")["verdict"] == "synthetic"


def test_control_commands_and_a_busy_port(start_agent, run_command, directory):
    with bind_udp_socket() as other_program:
        url = f"rtp://:{other_program.getsockname()[1]}"
        agent = start_agent("--follow", "--input", directory, url)
        message = agent.wait_for("error")["message"]
    assert message.endswith("Address already in use")
    assert run_command("pause").returncode == 0
    assert json.loads(run_command("status").stdout)["paused"]
    assert run_command("resume").returncode == 0
    agent.wait_for("resumed")
