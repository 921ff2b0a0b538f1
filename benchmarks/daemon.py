"""Response times of `status` and `history`, and CPU usage on a silent loopback. Linux only."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from harness import concatenate_speech, create_parser
from snap_agent import Detector, Origin, Summary
from snap_agent.history.model_info import ModelInfo
from snap_agent.history.store import HistoryStore

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from helpers.support import (
    AUDIOSOCKET_ID,
    Daemon,
    build_audiosocket_audio,
    find_free_port,
    run_in_background,
)

CALL_COUNT = 100_000


def time_command(title, *command_arguments):
    times = []
    for _ in range(9):
        started = time.perf_counter()
        command = [Path(sys.executable).with_name("snap-agent"), *command_arguments]
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    print(f"{title}: median {sorted(times)[4]:.2f} s, max {max(times):.2f} s", flush=True)


def measure_status():
    audio = build_audiosocket_audio(concatenate_speech(arguments.manifest, 20))
    agent = Daemon("--input", f"audiosocket://:{(port := find_free_port())}").__enter__()
    with ExitStack() as stack:
        time_command("status, idle", "status")
        for _ in range(60):
            call = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            call.sendall(AUDIOSOCKET_ID + audio)
        time_command("status, with 20 minutes of speech waiting", "status")
        agent.process.kill()  # rather than wait for all that to be scored


def measure_history():
    detector = Detector()
    store = HistoryStore(directory / "h.db", ModelInfo(detector.ready, detector.model.contract), "")
    for n in range(CALL_COUNT):
        verdict = "not_detected" if n % 100 else "synthetic"
        store.write(Summary(Origin("loopback", str(n), f"+1555{n}"), verdict, 0.5, 60.0, 40.0, 0))
    store.close()
    for flags in [], ["--verdict", "synthetic"], ["--match", "+155599999"]:
        time_command(
            f"history of {CALL_COUNT:,} calls {' '.join(flags)}",
            "history",
            "--history",
            directory / "h.db",
            *flags,
        )


def measure_silent_loopback():
    os.environ |= {"PULSE_SERVER": f"unix:{directory}/pulse", "PULSE_RUNTIME_PATH": str(directory)}
    modules = (
        "module-null-sink",
        f"module-native-protocol-unix auth-anonymous=1 socket={directory}/pulse",
    )
    with run_in_background(
        "pulseaudio",
        "-n",
        "--exit-idle-time=-1",
        "--use-pid-file=no",
        "-L",
        modules[0],
        "-L",
        modules[1],
    ):
        time.sleep(1)
        with Daemon("--input", "loopback") as agent:
            time.sleep(5)
            parent = psutil.Process(agent.process.pid)
            processes = [parent, *parent.children()]
            before = [sum(process.cpu_times()[:2]) for process in processes]
            time.sleep(20)
            cpu_percents = [
                5 * (sum(process.cpu_times()[:2]) - start_cpu_s)
                for process, start_cpu_s in zip(processes, before, strict=True)
            ]
    print(
        f"silent loopback: {sum(cpu_percents):.2f} % of a core, "
        f"{cpu_percents[0]:.2f} of it in the agent"
    )


arguments = create_parser(__doc__).parse_args()
with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    os.environ["XDG_RUNTIME_DIR"] = name
    measure_status()
    measure_history()
    measure_silent_loopback()
