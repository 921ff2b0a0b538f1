"""status, pause, resume and call: the commands that send requests to a running agent."""

import argparse
import json
import sys

from snap_agent.app.daemon.ipc import Message, list_running_agents, send_request
from snap_agent.errors import ConfigError, SnapError

MAX_CALL_ID_LENGTH = 200


def run_control_command(arguments: argparse.Namespace) -> int:
    """Run the control command in `arguments`, and return the exit status.

    Raises SnapError if no agent responds, and ConfigError if several match.
    """
    request = {"command": arguments.command}
    if arguments.command == "call":
        call_id = (arguments.call_id or "")[:MAX_CALL_ID_LENGTH] or None
        request = {"command": f"call {arguments.edge}", "call_id": call_id}
    status = send_request(_select_agent(arguments.pid, arguments.command == "call"), request)
    if arguments.command == "status":
        if arguments.json or not sys.stdout.isatty():
            print(json.dumps(status))
        else:
            print(*_format_status(status), sep="\n")
    return 0


def _select_agent(pid: int | None, needs_device: bool) -> Message:
    agents = [agent for agent in list_running_agents() if pid in (None, agent["pid"])]
    if not agents:
        raise SnapError(f"no agent {f'with pid {pid} ' if pid else ''}is running.")
    if needs_device and not (agents := [agent for agent in agents if agent["has_devices"]]):
        raise SnapError("no agent listens to mic or loopback, and other inputs know their calls.")
    if len(agents) > 1:
        choices = "; ".join(
            f"--pid {agent['pid']} ({', '.join(agent['inputs'][:3])})" for agent in agents
        )
        raise ConfigError(f"{len(agents)} agents are running. Pick one: {choices}")
    return agents[0]


def _format_status(status: Message) -> list[str]:
    from snap_agent.events import parse_origin
    from snap_agent.formatting import text

    def format_label(fields: Message) -> str:
        return text.format_stream_label(parse_origin(fields))

    lines = [
        f"{'Paused' if status['paused'] else 'Listening'} (pid {status['pid']}): {status['model']} "
        f"on {status['provider']}, alerting above {status['threshold']:.2f}"
    ]
    for name, message in status.get("failures", {}).items():  # an older agent has none
        lines.append(f"NOT HEALTHY  {name}: {message}")
    for source in status["inputs"]:
        error_suffix = f" (last error: {source['error']})" if source["error"] else ""
        lines.append(f"Input  {source['input']}: {source['state']}{error_suffix}")
    for stream in status["streams"]:
        past_state = "alerted earlier" if stream["alerts"] else ""
        state = "SOUNDS SYNTHETIC" if stream["alerting"] else past_state
        evidence = text.format_probability(stream["p_synthetic"])
        details = [f"evidence {evidence}" if evidence else "no score yet", state]
        lines.append(f"Call   {format_label(stream)}: {', '.join(filter(None, details))}")
    alert = status["last_alert"]
    lines.append(f"Last alert: {alert['time']}, {format_label(alert)}" if alert else "No alert yet")
    return list(map(text.escape_control_characters, lines))
