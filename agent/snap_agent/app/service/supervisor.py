"""`snap-agent supervise`: runs the agent in a child process, and restarts it after a failure.

The Task Scheduler never restarts a task that crashes, and launchd cannot tell a crash from a
configuration error. Imports little, because this process runs for as long as the agent.
"""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Thread

from platformdirs import user_log_path

from snap_agent.storage import append_private_file

RESTART_DELAY_S = 5.0
FINAL_STATUSES = (0, 2, 3)  # a requested stop, a configuration error, and --fail-on-alert
MAX_LOG_BYTES = 1 << 20

Main = Callable[[list[str]], int]


def get_log_path() -> Path:
    """Return the file that receives a supervised agent's standard error."""
    # launchd does not create directories, and ~/Library/Logs exists.
    directory = user_log_path(None if sys.platform == "darwin" else "snap-agent", False)
    return directory / "snap-agent.log"


def supervise_agent(main: Main, arguments: list[str]) -> int:
    """Run `main(arguments)` until its exit status is final, or SIGTERM or SIGINT arrives.

    Returns 0, so that no service manager restarts the supervisor.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    context = multiprocessing.get_context("spawn")
    with suppress(KeyboardInterrupt):
        while True:
            _rotate_log()
            process = context.Process(target=_run_agent, args=(main, arguments))
            process.start()
            try:
                process.join()
            finally:
                if sys.platform != "win32":  # there it kills; Ctrl-C reaches the child directly
                    process.terminate()
                process.join()
                _write_log_line(f"the agent exited with status {process.exitcode}")
            if process.exitcode in FINAL_STATUSES:
                break
            time.sleep(RESTART_DELAY_S)
    return 0


def _run_agent(main: Main, arguments: list[str]) -> None:
    sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    with suppress(OSError):  # a full disk must not prevent alerts
        sys.stderr = get_log_path().open("a", encoding="utf-8")
    Thread(target=_stop_after_supervisor, daemon=True).start()
    sys.exit(main([*arguments, "--json"]))  # Windows takes its null device for a terminal


def _stop_after_supervisor() -> None:
    """The Task Scheduler ends a task by killing it, and open calls still need their summaries."""
    if supervisor := multiprocessing.parent_process():
        supervisor.join()
        signal.raise_signal(signal.SIGTERM)


def _rotate_log() -> None:
    path = get_log_path()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.stat().st_size > MAX_LOG_BYTES:
            path.replace(path.with_suffix(".old.log"))
    _write_log_line("starting the agent")


def _write_log_line(message: str) -> None:
    with suppress(OSError):
        append_private_file(
            get_log_path(), f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n".encode()
        )
