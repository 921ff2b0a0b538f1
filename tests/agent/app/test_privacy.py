"""With the model cached, a run opens no connection and writes only the requested outputs."""

import os
import re
import socket
import stat
import subprocess
import sys
from types import SimpleNamespace

import pytest

from helpers.support import AGENT_COMMAND, find_executable, write_wav

pytestmark = pytest.mark.slow

# CI and the test run set these, and each would disable the libraries' telemetry for us.
TELEMETRY_VARIABLES = ("CI", "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY")
NETWORK_CALL = r"\b(connect|sendto|sendmsg|sendmmsg)\("
# glibc tries this local socket when it looks up the login name for the events' `user` field.
NAME_CACHE_SOCKET = 'sa_family=AF_UNIX, sun_path="/var/run/nscd/socket"'
WRITE_CALL = r"O_WRONLY|O_RDWR|O_CREAT|\b(creat|mkdir|rename|link|symlink|truncate)(at2?)?\("
OUTPUT_FLAGS = (
    *("--csv", "out/a.csv", "--report", "out/a.html"),
    *("--log-file", "out/a.log", "--history", "out/a.db"),
)
TRACE_SCRIPT = "import sys; from snap_exporter.cli import main; sys.exit(main())"
API_SCRIPT = "import snap_agent; print(snap_agent.Detector().score_file('a.wav'))"


def trace_command(command, directory):
    """Run `command` in `directory`, and return its stdout, connections and unrequested writes.

    Raises CalledProcessError if it fails: a program that exits early would prove nothing.
    """
    environment = {k: v for k, v in os.environ.items() if k not in TELEMETRY_VARIABLES}
    environment |= {"HOME": str(directory), "PYTHONDONTWRITEBYTECODE": "1"}
    strace = [find_executable("strace"), "-f", "--seccomp-bpf", "-e", "%network,%file"]
    stdout = subprocess.check_output(
        [*strace, "-o", "strace.log", *command], cwd=directory, env=environment, text=True
    )
    lines = (directory / "strace.log").read_text().splitlines()
    calls = [line for line in lines if NAME_CACHE_SOCKET not in line]
    allowed_path = rf"({re.escape(str(directory))}/)?out(/.*)?|/dev/null|/dev/shm/sem.*"
    written_paths = {
        path
        for call in calls
        if re.search(WRITE_CALL, call)
        for path in re.findall(r'"(.*?)"', call)
    }
    return SimpleNamespace(
        stdout=stdout,
        connections=[call for call in calls if re.search(NETWORK_CALL, call)],
        writes=sorted(path for path in written_paths if not re.fullmatch(allowed_path, path)),
    )


@pytest.mark.parametrize(
    ("command", "expected_output"),
    [
        ([*AGENT_COMMAND, "--input", "a.wav", *OUTPUT_FLAGS], '"verdict": "synthetic"'),
        ([sys.executable, "-c", TRACE_SCRIPT, "trace", "a.wav", "b.wav"], "b.wav"),
        ([sys.executable, "-c", API_SCRIPT], "verdict='synthetic'"),
    ],
    ids=["agent", "trace", "api"],
)
def test_run_opens_no_connection_and_writes_only_private_outputs(
    detector, synthetic, tmp_path, command, expected_output
):
    write_wav(tmp_path / "a.wav", synthetic[:80_000])
    write_wav(tmp_path / "b.wav", synthetic[80_000:160_000])
    trace = trace_command(command, tmp_path)
    assert expected_output in trace.stdout
    assert (trace.connections, trace.writes) == ([], [])
    modes = {f"out/{f.name}": stat.S_IMODE(f.stat().st_mode) for f in tmp_path.glob("out/*")}
    assert modes == {name: 0o600 for name in OUTPUT_FLAGS[1::2] if name in command}


def test_tracer_detects_a_connection_a_write_and_a_failure(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        script = (
            f"import socket; socket.socket().connect({server.getsockname()});"
            "open('without', 'w').close()"
        )
        trace = trace_command([sys.executable, "-c", script], tmp_path)
    assert (len(trace.connections), trace.writes) == (1, ["without"])
    with pytest.raises(subprocess.CalledProcessError):
        trace_command([sys.executable, "-c", TRACE_SCRIPT, "trace", "missing.wav"], tmp_path)
