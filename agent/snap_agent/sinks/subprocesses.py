"""Runs external programs for the sinks and the tray, without a shell."""

import logging
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import Thread

from snap_agent.errors import ConfigError

log = logging.getLogger(__name__)

BATCH_SUFFIXES = (".bat", ".cmd")
CREATE_NO_WINDOW: int = getattr(subprocess, "CREATE_NO_WINDOW", 0)  # 0 except on Windows


def find_program(program: str, fix: str) -> str:
    """Return the absolute path of `program`. Raises ConfigError, ending in `fix`."""
    if not (path := shutil.which(program)):
        raise ConfigError(f"{program}: no such program. {fix}")
    suffix = Path(path).suffix.lower()
    if sys.platform == "win32" and suffix not in (".exe", ".com", *BATCH_SUFFIXES):
        raise ConfigError(
            f"{program}: Windows runs only .exe, .com, .bat and .cmd files. Put the script's "
            "interpreter first, such as `powershell -File` or `python`."
        )
    return str(Path(path).absolute())


def run_program(command: Sequence[str], stdin_text: str, timeout_s: float) -> None:
    """Run `command`. Raises TimeoutError after `timeout_s`, and ChildProcessError on failure."""
    is_batch_file = sys.platform == "win32" and command[0].lower().endswith(BATCH_SUFFIXES)
    with subprocess.Popen(
        _format_batch_command(command) if is_batch_file else command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,  # the agent's carries the events
        start_new_session=True,
        creationflags=0 if sys.stderr.isatty() else CREATE_NO_WINDOW,
    ) as process:
        try:
            process.communicate(stdin_text.encode(), timeout_s)
        except subprocess.TimeoutExpired as error:
            _kill_process_tree(process)
            raise TimeoutError(f"{command[0]} was stopped after {timeout_s:g} s") from error
    if process.returncode:
        raise ChildProcessError(f"{command[0]} exited with status {process.returncode}")


def build_agent_command(*arguments: str) -> list[str]:
    """Return the command that runs snap-agent with `arguments`, and opens no console window."""
    windowless_python = Path(sys.executable).with_name("pythonw.exe")
    python = str(windowless_python) if windowless_python.exists() else sys.executable
    # -P: nothing is imported from the working directory, which other users may be able to write.
    return [python, "-P", "-m", "snap_agent", *arguments]


def open_console(history: str | None, event_id: str | None = None) -> None:
    """Start `snap-agent console` on `history`, at the call of the alert `event_id`."""
    command = build_agent_command("console")
    command += ["--history", str(Path(history).absolute())] if history else []
    command += ["--call", event_id] if event_id else []
    if os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid()) and shutil.which("systemd-run"):
        # A service can start before DISPLAY is set, and stopping it would kill the browser too.
        launcher = ["systemd-run", "--user", "--collect", "--property=KillMode=process", "--"]
        command = [*launcher, command[0], *(word.replace("$", "$$") for word in command[1:])]
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True
        )
    except OSError as error:
        log.warning("the console cannot be started: %s", error)
    else:
        Thread(target=process.wait, daemon=True).start()


def _format_batch_command(command: Sequence[str]) -> str:
    """cmd.exe splits at & and other characters that `subprocess` leaves unquoted."""
    words = (
        word if re.fullmatch(r"[\w.:/\\-]+", word) else '"{}"'.format(word.replace('"', '""'))
        for word in command
    )
    return f'"{os.environ["COMSPEC"]}" /d /s /c "{" ".join(words)}"'


def _kill_process_tree(process: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        import psutil

        with suppress(psutil.Error, OSError):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
    else:
        os.killpg(process.pid, signal.SIGKILL)
