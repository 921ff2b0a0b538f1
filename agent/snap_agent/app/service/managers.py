"""Registers, starts and removes the service with each platform's service manager."""

import getpass
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

from platformdirs import user_config_path

from snap_agent.app.daemon.ipc import Message, list_running_agents
from snap_agent.app.service.definitions import LAUNCHD_LABEL, SYSTEMD_UNIT_HEADER
from snap_agent.app.service.supervisor import get_log_path
from snap_agent.errors import ConfigError, SnapError
from snap_agent.storage import write_private_file

UNIT_NAME = "snap-agent.service"
STOP_TIMEOUT_S, POLL_INTERVAL_S = 30.0, 0.25


class ServiceManager(Protocol):
    """Its constructor raises ConfigError, and its methods raise SnapError."""

    name: str  # as --print-service accepts it
    location: str  # of the definition, for messages
    log_hint: str

    def is_installed(self) -> bool: ...

    def install(self, definition: str) -> None:
        """Register `definition` in place of any earlier one, and start it."""

    def uninstall(self) -> None: ...

    def find_agent(self) -> Message | None:
        """Return the service's discovery record, or None while it is starting."""


def create_service_manager() -> ServiceManager:
    if sys.platform == "win32":
        return TaskScheduler()
    return Launchd() if sys.platform == "darwin" else Systemd()


class Systemd:
    name, log_hint = "systemd", f"See `journalctl --user -u {UNIT_NAME}`."

    def __init__(self) -> None:
        if not shutil.which("systemctl"):
            raise ConfigError("this command needs systemd. Use --print-service instead.")
        try:
            _run_systemctl("show", "--property=Version")
        except SnapError as error:
            raise ConfigError(f"{error} Run this command in a desktop session.") from error
        self._path = user_config_path("systemd") / "user" / UNIT_NAME
        self.location = str(self._path)
        _check_ownership(self._path, SYSTEMD_UNIT_HEADER)

    def is_installed(self) -> bool:
        return self._path.exists()

    def install(self, definition: str) -> None:
        _write_definition(self._path, definition)
        _run_systemctl("daemon-reload")
        _run_systemctl("enable", UNIT_NAME)
        _run_systemctl("restart", UNIT_NAME)

    def uninstall(self) -> None:
        _run_systemctl("disable", "--now", UNIT_NAME)
        self._path.unlink(missing_ok=True)  # `disable` removes it if it is a symbolic link
        _run_systemctl("daemon-reload")

    def find_agent(self) -> Message | None:
        pid = int(_run_systemctl("show", "--property=MainPID", "--value", UNIT_NAME))
        if not pid:
            raise SnapError(f"the service is installed, but it exited. {self.log_hint}")
        return next((agent for agent in list_running_agents() if agent["pid"] == pid), None)


class _SupervisedService:
    """A service that runs `snap-agent supervise`, whose child is the agent."""

    def __init__(self) -> None:
        self.log_hint = f"See {get_log_path()}."

    def find_agent(self) -> Message | None:
        return next((agent for agent in list_running_agents() if agent.get("is_supervised")), None)

    def _stop_service(self, *command: str) -> None:
        with suppress(SnapError):  # it is not running
            run_manager_command(*command)
        deadline = time.monotonic() + STOP_TIMEOUT_S
        while agent := self.find_agent():
            if time.monotonic() > deadline:
                raise SnapError(f"the agent with pid {agent['pid']} did not stop. End it first.")
            time.sleep(POLL_INTERVAL_S)


class Launchd(_SupervisedService):
    name = "launchd"

    def __init__(self) -> None:
        super().__init__()
        self._path = Path.home() / "Library" / "LaunchAgents" / f"{LAUNCHD_LABEL}.plist"
        self.location, self._domain = str(self._path), f"gui/{os.getuid()}"
        _check_ownership(self._path, "<string>snap_agent</string>")

    def is_installed(self) -> bool:
        return self._path.exists()

    def install(self, definition: str) -> None:
        self.uninstall()
        _write_definition(self._path, definition)
        run_manager_command("launchctl", "bootstrap", self._domain, self.location)

    def uninstall(self) -> None:
        self._stop_service("launchctl", "bootout", f"{self._domain}/{LAUNCHD_LABEL}")
        self._path.unlink(missing_ok=True)


class TaskScheduler(_SupervisedService):
    name = "windows"

    def __init__(self) -> None:
        super().__init__()
        self._task = "/tn", f"snap-agent-{getpass.getuser()}"  # all users share the namespace
        self.location = f"the task {self._task[1]}"

    def is_installed(self) -> bool:
        with suppress(SnapError):
            run_manager_command("schtasks", "/query", *self._task)
            return True
        return False

    def install(self, definition: str) -> None:
        with TemporaryDirectory() as directory:
            (path := Path(directory, "task.xml")).write_text(definition, "utf-16")
            run_manager_command("schtasks", "/create", *self._task, "/xml", str(path), "/f")
        self._stop_service("schtasks", "/end", *self._task)
        run_manager_command("schtasks", "/run", *self._task)

    def uninstall(self) -> None:
        self._stop_service("schtasks", "/end", *self._task)
        run_manager_command("schtasks", "/delete", *self._task, "/f")


def run_manager_command(*command: str) -> str:
    """Return the standard output of `command`. Raises SnapError if it fails."""
    encoding = "oem" if sys.platform == "win32" else None
    result = subprocess.run(command, capture_output=True, encoding=encoding, errors="replace")
    if result.returncode:
        raise SnapError(f"`{' '.join(command)}` failed: {result.stderr.strip().rstrip('.')}.")
    return result.stdout.strip()


def _run_systemctl(*arguments: str) -> str:
    return run_manager_command("systemctl", "--user", *arguments)


def _check_ownership(path: Path, marker: str) -> None:
    if path.exists() and marker.encode() not in path.read_bytes():
        raise ConfigError(f"{path} was not written by snap-agent. Move it away first.")


def _write_definition(path: Path, definition: str) -> None:
    with write_private_file(path) as file:
        file.write(definition.encode(errors="surrogateescape"))
