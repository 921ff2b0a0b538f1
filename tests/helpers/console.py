"""Runs the console command."""

import subprocess
from contextlib import contextmanager

from helpers.support import AGENT_COMMAND, TIMEOUT_S, check_no_crash


@contextmanager
def run_console(history, *options):
    """Run `snap-agent console`, and yield its URL. It must exit cleanly on SIGTERM."""
    command = [*AGENT_COMMAND, "console", "--history", history, "--no-browser", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()
            stderr = process.communicate(timeout=TIMEOUT_S)[1]
    check_no_crash(stderr)
    assert process.returncode == 0, stderr
