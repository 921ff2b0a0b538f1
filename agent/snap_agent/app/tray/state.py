"""Reduces the status of every running agent to what the tray shows. Needs no GUI toolkit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from snap_agent.app.daemon.ipc import Message, list_running_agents, send_request
from snap_agent.errors import SnapError
from snap_agent.events import parse_origin
from snap_agent.formatting.text import escape_control_characters, format_call_label

StateName = Literal["idle", "listening", "suspicious", "alert", "paused", "failing"]


@dataclass(frozen=True)
class TrayState:
    name: StateName
    description: str  # one line of plain text
    can_pause: bool = False
    can_resume: bool = False
    history: str | None = None


def request_state(command: str = "status") -> TrayState:
    """Send `command` to every agent, and return their combined state. Blocks on each."""
    try:
        return summarize_statuses(
            [send_request(agent, {"command": command}) for agent in list_running_agents()]
        )
    except (SnapError, OSError) as error:
        return TrayState("failing", escape_control_characters(f"Failing: {error}"))


def summarize_statuses(statuses: Sequence[Message]) -> TrayState:
    """Return the state for the agents' responses to `status`."""
    active = [status for status in statuses if not status["paused"]]
    name, description = _select_state(statuses, active)
    history = next(filter(None, (status.get("history") for status in statuses)), None)
    can_resume = len(active) < len(statuses)
    return TrayState(
        name, escape_control_characters(description), bool(active), can_resume, history
    )


def _select_state(statuses: Sequence[Message], active: Sequence[Message]) -> tuple[StateName, str]:
    if not statuses:
        return "failing", "Failing: no agent is running"
    streams = [stream for status in active for stream in status["streams"]]
    failures = [failure for status in active for failure in status.get("failures", {}).items()]
    if alerted := [stream for stream in streams if stream["alerts"]]:
        return "alert", f"Alert: a voice sounds synthetic in {_format_call(alerted[0])}"
    if suspicious := [stream for stream in streams if stream.get("suspicious")]:
        return (
            "suspicious",
            f"Suspicious: a voice is close to an alert in {_format_call(suspicious[0])}",
        )
    if failures:
        return "failing", f"Failing: {': '.join(failures[0])}"
    if len(active) < len(statuses):
        return "paused", "Paused: calls are not checked"
    if streams:
        return "listening", f"Listening to {_format_call(streams[0])}"
    return "idle", "Idle: waiting for a call"


def _format_call(stream: Message) -> str:
    origin = parse_origin(stream)
    return origin.application or format_call_label(origin)
