"""IPC between a running agent and the control commands. Imports little, for a fast start.

Each agent writes a discovery file to a directory that only its user can access. On Unix its socket
is in the same directory. A Windows named pipe is accessible to other users, so every request must
also carry the secret from the discovery file.
"""

import hmac
import json
import logging
import os
import secrets
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path
from threading import Thread
from typing import Any

from snap_agent.errors import SnapError

log = logging.getLogger(__name__)

REQUEST_TIMEOUT_S = 5.0
MAX_REQUEST_BYTES = 1 << 14

Message = dict[str, Any]


def get_control_directory() -> Path:
    """Return the directory of discovery files and sockets, creating it if necessary.

    Raises SnapError if it is not a directory that only the current user can access.
    """
    if sys.platform == "win32":
        directory = Path(os.environ["LOCALAPPDATA"], "snap-agent", "run")
        directory.mkdir(parents=True, exist_ok=True)
        return directory
    uid = os.getuid()
    directory = _find_unix_directory(uid)
    directory.mkdir(0o700, parents=True, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != uid or status.st_mode & 0o077:
        raise SnapError(
            f"control directory {directory} has owner uid {status.st_uid} and mode "
            f"{stat.filemode(status.st_mode)}; expected uid {uid} and mode drwx------. Remove it."
        )
    return directory


@contextmanager
def serve_requests(
    agent_info: Message, handle_request: Callable[[Message], Message]
) -> Iterator[None]:
    """Publish `agent_info`, and call `handle_request` on a new thread for each request.

    If the listener cannot be created, logs a warning and runs the block without it.
    """
    secret = secrets.token_hex(16)
    try:
        discovery_file = get_control_directory() / f"{os.getpid()}.json"
        discovery_file.with_suffix("").unlink(missing_ok=True)
        listener = Listener(_get_address(discovery_file), backlog=16)
        temporary_file = discovery_file.with_suffix(".partial")
        temporary_file.write_text(json.dumps({**agent_info, "pid": os.getpid(), "secret": secret}))
        temporary_file.replace(discovery_file)
    except (OSError, SnapError) as error:
        log.warning("status, pause and call cannot reach this agent: %s", error)
        yield
        return

    def handle_connection(connection: Any) -> None:
        with connection, suppress(OSError, EOFError, ValueError):
            if connection.poll(REQUEST_TIMEOUT_S):
                request = json.loads(connection.recv_bytes(MAX_REQUEST_BYTES))
                if isinstance(request, dict) and hmac.compare_digest(
                    str(request.get("secret")).encode(), secret.encode()
                ):
                    connection.send_bytes(json.dumps(handle_request(request)).encode())

    def accept_connections() -> None:
        with suppress(OSError):
            while True:
                Thread(target=handle_connection, args=[listener.accept()], daemon=True).start()

    Thread(target=accept_connections, daemon=True).start()
    try:
        yield
    finally:
        discovery_file.unlink(missing_ok=True)
        with suppress(OSError):
            listener.close()


def list_running_agents() -> list[Message]:
    """Return each running agent's discovery record, and delete those of dead processes."""
    agents = []
    for discovery_file in sorted(get_control_directory().glob("*.json")):
        try:
            agent_info = json.loads(discovery_file.read_bytes())
            address = _get_address(discovery_file)
            Client(address).close()
            agents.append(agent_info | {"address": address})
        except (FileNotFoundError, ConnectionRefusedError):
            discovery_file.unlink(missing_ok=True)
            discovery_file.with_suffix("").unlink(missing_ok=True)
    return agents


def send_request(agent: Message, request: Message) -> Message:
    """Send `request` to the agent with discovery record `agent`, and return its response.

    Raises SnapError if the connection fails, or after `REQUEST_TIMEOUT_S`.
    """
    with suppress(OSError, EOFError), Client(agent["address"]) as connection:
        connection.send_bytes(json.dumps({**request, "secret": agent["secret"]}).encode())
        if connection.poll(REQUEST_TIMEOUT_S):
            return dict(json.loads(connection.recv_bytes()))
    raise SnapError(f"the agent with pid {agent['pid']} did not respond.")


def _find_unix_directory(uid: int) -> Path:
    if sys.platform == "darwin":  # macOS deletes old files from its temporary directories
        return Path.home() / "Library" / "Application Support" / "snap-agent" / "run"
    # A hook or a cron job may run without XDG_RUNTIME_DIR, and must still find the agent.
    candidates = os.environ.get("XDG_RUNTIME_DIR"), f"/run/user/{uid}"
    parent = next((path for path in candidates if path and os.access(path, os.W_OK)), None)
    return Path(parent, "snap-agent") if parent else Path(f"/tmp/snap-agent-{uid}")


def _get_address(discovery_file: Path) -> str:
    if sys.platform == "win32":
        return rf"\\.\pipe\snap-agent-{discovery_file.stem}"
    return str(discovery_file.with_suffix(""))
