"""CPU time of --follow on a directory of existing files, against a batch, and its idle load."""

import signal
import subprocess
import tempfile
import time
from pathlib import Path
from threading import Thread

import numpy as np
import psutil

from harness import AGENT_COMMAND, SAMPLE_RATE, concatenate_speech, create_parser, write_wav

SPEECH_S = 120
SETTLE_S, IDLE_MEASUREMENT_S = 5, 60


def read_cpu_s(process):
    return sum(process.cpu_times()[:2])


def measure_agent(arguments, file_count):
    """Return the CPU seconds until the last summary, and with --follow the idle core fraction."""
    with psutil.Popen([*AGENT_COMMAND, *map(str, arguments)], stdout=subprocess.PIPE) as agent:
        summary_count = 0
        while summary_count < file_count:
            if not (line := agent.stdout.readline()):
                raise SystemExit(f"snap-agent exited after {summary_count} summaries")
            summary_count += line.startswith((b'{"event": "summary"', b'{"event": "recalled"'))
        scoring_cpu_s, idle_fraction = read_cpu_s(agent), None
        (stdout_reader := Thread(target=agent.stdout.read)).start()
        if "--follow" in arguments:
            time.sleep(SETTLE_S)
            scoring_cpu_s = read_cpu_s(agent)
            time.sleep(IDLE_MEASUREMENT_S)
            idle_fraction = (read_cpu_s(agent) - scoring_cpu_s) / IDLE_MEASUREMENT_S
            agent.send_signal(signal.SIGTERM)
        stdout_reader.join()
    return scoring_cpu_s, idle_fraction


parser = create_parser(__doc__)
parser.add_argument("--files", type=int, default=10_000)
parser.add_argument("--seconds", type=float, default=0.5, help="short files show the overhead")
parser.add_argument("--model", default="starter")
options = parser.parse_args()
speech = concatenate_speech(options.manifest, SPEECH_S, is_synthetic=False)
length = round(options.seconds * SAMPLE_RATE)
with tempfile.TemporaryDirectory() as directory:
    for index, start in enumerate(np.linspace(0, len(speech) - length, options.files, dtype=int)):
        write_wav(Path(directory, f"{index:05}.wav"), speech[start : start + length])
    arguments = ["--model", options.model, "--input", directory]
    batch_s, _ = measure_agent(arguments, options.files)
    print(f"batch: {batch_s:.1f} s of CPU for {options.files} files", flush=True)
    follow_s, idle_fraction = measure_agent([*arguments, "--follow"], options.files)
    print(f"--follow: {follow_s:.1f} s of CPU ({follow_s / batch_s:.2f} times the batch)")
    print(f"idle: {100 * idle_fraction:.2f} % of a core")
