"""install-service and uninstall-service."""

import asyncio
import sys
import time
from collections.abc import Collection
from contextlib import suppress

import msgspec

from snap_agent.app.config.settings import Settings
from snap_agent.app.daemon.detector_factory import create_detector
from snap_agent.app.daemon.ipc import Message, send_request
from snap_agent.app.service.definitions import render_service_definition
from snap_agent.app.service.managers import POLL_INTERVAL_S, ServiceManager, create_service_manager
from snap_agent.errors import SnapError
from snap_agent.sinks.hook import resolve_hook
from snap_agent.sinks.notifications.backends import Notification, create_backend
from snap_agent.sources.devices.servers.connection import (
    find_application_capture_error,
    has_sound_server,
)

KEEP_AUDIO_QUESTION = (
    "Keep the audio of calls that alert or need review, so that you can listen to them later?\n"
    "It stays on this computer. Recording a call may need the caller's consent. [y/N] "
)
START_TIMEOUT_S = 60.0
SETTLE_S = 2.0  # an input that cannot open fails just after the agent starts to respond


def install_service(arguments: list[str], settings: Settings, origins: Collection[str]) -> str:
    """Install, start and check a service that runs with `arguments`. Return a message for the user.

    `origins` names the settings that a flag or a config file has set.
    Raises ConfigError before anything is changed, and SnapError if the service is not healthy.
    """
    manager = create_service_manager()
    if not settings.inputs:
        arguments = [*arguments, "--input", name := _choose_default_input()]
        settings = msgspec.structs.replace(settings, inputs=(name,))
    arguments = arguments if "--notify" in arguments else [*arguments, "--notify"]
    if "keep_audio" not in origins and _ask_about_keeping_audio():
        arguments = [*arguments, "--keep-audio"]
    definition = render_service_definition(manager.name, arguments, settings)
    if settings.hook:
        resolve_hook(settings.hook)
    create_detector(settings)  # builds the graph here, where its progress and errors are visible
    manager.install(definition)
    inputs = ", ".join(source["input"] for source in _wait_until_healthy(manager)["inputs"])
    message = f"Installed {manager.location}. It listens to {inputs} now, and after every login."
    body = f"Alerts about {inputs} will appear here."
    try:
        asyncio.run(create_backend().show(Notification("snap-agent is listening", body, False)))
    except OSError as error:
        return f"{message}\nYou will not see its alerts yet, because {error}"
    return f"{message}\nA test notification was sent. If you did not see it, allow notifications."


def uninstall_service() -> str:
    """Stop and remove the service, but not the user's data. Return a message for the user."""
    manager = create_service_manager()
    if not manager.is_installed():
        return "The service is not installed."
    manager.uninstall()
    return f"Removed {manager.location}. The history and the settings are kept."


def _ask_about_keeping_audio() -> bool:
    """Return True only if the user answers yes at a terminal."""
    with suppress(EOFError):
        return sys.stdin.isatty() and input(KEEP_AUDIO_QUESTION).strip().lower() in ("y", "yes")
    return False


def _choose_default_input() -> str:
    if not has_sound_server():
        return "mic:BlackHole"
    return "loopback" if find_application_capture_error() else "app:auto"


def _wait_until_healthy(manager: ServiceManager) -> Message:
    """Return the service's status. Raises SnapError if it exits, fails or never responds."""
    deadline, hint = time.monotonic() + START_TIMEOUT_S, manager.log_hint
    while not _request_status(manager):
        if time.monotonic() > deadline:
            raise SnapError(f"the service did not respond in {START_TIMEOUT_S:g} s. {hint}")
        time.sleep(POLL_INTERVAL_S)
    time.sleep(SETTLE_S)
    status = _request_status(manager)
    if not (status and status["healthy"]):
        failures = status["failures"] if status else {"status": "no response"}
        details = "; ".join(f"{name}: {message}" for name, message in failures.items())
        raise SnapError(f"the service is installed, but not healthy ({details}). {hint}")
    return status


def _request_status(manager: ServiceManager) -> Message | None:
    """Return None while the service is starting. Raises SnapError if it has exited."""
    if agent := manager.find_agent():
        with suppress(SnapError):
            return send_request(agent, {"command": "status"})
    return None
