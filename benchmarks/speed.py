"""Runs the CPU benchmarks of docs/speed.md one after another, in about 15 minutes."""

import subprocess
import sys
import time
from pathlib import Path

from harness import create_parser, describe_machine

parser = create_parser(__doc__)
parser.add_argument("directory", type=Path, help="for checkpoints and graphs (3 GB); reused")
parser.add_argument("--baseline", help="as for starter.py")
parser.add_argument("--node-directory", help="as for standalone.py")
arguments = parser.parse_args()
baseline_flags = ["--baseline", arguments.baseline] if arguments.baseline else []
node_flags = ["--node-directory", arguments.node_directory] if arguments.node_directory else []
benchmarks = [
    ["starter.py", arguments.directory / "starter", *baseline_flags],
    ["calls.py", "--calls", "1", "48", "--seconds", "40", "--silence"],
    ["wavlm.py", arguments.directory / "wavlm"],
    ["interfaces.py"],
    ["standalone.py", *node_flags],
]
print(describe_machine())
failure_count = 0
for script, *flags in benchmarks:
    print(f"\n== {script}", flush=True)
    started = time.monotonic()
    command = [sys.executable, "-u", Path(__file__).with_name(script), arguments.manifest, *flags]
    failure_count += bool(status := subprocess.call(command))
    print(f"status {status}, after {time.monotonic() - started:.0f} s")
sys.exit(failure_count)
