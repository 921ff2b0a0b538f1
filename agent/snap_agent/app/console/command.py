"""Starts the console, or opens the one that already serves the history."""

import argparse
import hashlib
import os
import secrets
import socket
import time
import webbrowser
from contextlib import suppress
from pathlib import Path
from threading import Thread
from urllib.parse import quote, urlsplit

from filelock import FileLock, Timeout

from snap_agent.app.config.paths import find_history_file
from snap_agent.app.daemon.ipc import get_control_directory
from snap_agent.errors import ConfigError, SnapError
from snap_agent.history.records import open_records
from snap_agent.storage import write_private_file

HOST = "127.0.0.1"
START_TIMEOUT_S, POLL_INTERVAL_S = 10.0, 0.05


def run_console(arguments: argparse.Namespace) -> int:
    """Serve until SIGINT or SIGTERM, and return the exit status. Raises ConfigError."""
    if not 0 <= arguments.port <= 65_535:
        raise ConfigError(f"--port is {arguments.port}. Give a number from 1 to 65535.")
    file = find_history_file(arguments.history, arguments.config).resolve()
    with open_records(file):  # a bad file is reported before any URL
        pass
    name = hashlib.sha256(os.fsencode(file)).hexdigest()[:16]
    url_file = get_control_directory() / f"console-{name}.url"
    lock = FileLock(url_file.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _open_running_console(url_file, arguments)
        return 0
    try:
        url_file.unlink(missing_ok=True)  # left by a console that was killed
        _serve_history(file, url_file, arguments)
    finally:
        url_file.unlink(missing_ok=True)
        lock.release()
    return 0


def _serve_history(file: Path, url_file: Path, arguments: argparse.Namespace) -> None:
    from snap_agent.app.config.settings import load_settings
    from snap_agent.app.console.server import serve_console

    settings = load_settings(arguments.config, {})
    try:
        listener = socket.create_server((HOST, arguments.port))
    except OSError as error:
        raise ConfigError(
            f"port {arguments.port} cannot be used: {os.strerror(error.errno or 0)}. Give another "
            "--port, or none."
        ) from error
    secret = secrets.token_urlsafe(24)
    url = f"http://{HOST}:{listener.getsockname()[1]}/{secret}/"
    with write_private_file(url_file) as stream:
        stream.write(url.encode())
    # On a thread, because a text-mode browser returns only when it is closed.
    Thread(target=_publish_url, args=[url, arguments], daemon=True).start()
    with listener:
        serve_console(listener, secret, file, settings, arguments.model)


def _open_running_console(url_file: Path, arguments: argparse.Namespace) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while not (url := _read_url(url_file)):
        if time.monotonic() > deadline:
            raise SnapError("another console is starting for this history. Try again.")
        time.sleep(POLL_INTERVAL_S)
    if arguments.model or arguments.port not in (0, urlsplit(url).port):
        raise ConfigError(
            f"a console for this history already runs on port {urlsplit(url).port}. Stop it, or "
            "leave out --port and --model to open it."
        )
    _publish_url(url, arguments)


def _read_url(url_file: Path) -> str | None:
    with suppress(FileNotFoundError):
        return url_file.read_text()
    return None


def _publish_url(url: str, arguments: argparse.Namespace) -> None:
    url += f"alerts/{quote(arguments.call, safe='')}" if arguments.call else ""
    print(url, flush=True)
    if not arguments.no_browser:
        webbrowser.open(url)
