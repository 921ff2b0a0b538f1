"""Service definitions that start the agent at login."""

import argparse
import getpass
import os
import plistlib
import re
import subprocess
from pathlib import Path
from xml.sax.saxutils import escape

from snap_agent.app.config.paths import get_default_history_path
from snap_agent.app.config.settings import Settings
from snap_agent.app.service.supervisor import get_log_path
from snap_agent.errors import ConfigError
from snap_agent.sinks.subprocesses import build_agent_command
from snap_agent.sources.schemes import Inputs

SYSTEMD_UNIT_HEADER = "[Unit]\nDescription=snap-agent:"
XML_FORBIDDEN_PATTERN = "[\0-\x08\x0b-\x1f\ud800-\udfff]"
LAUNCHD_LABEL = "snap-agent"
DESCRIPTION = "alerts when a voice sounds synthetic"


def render_service_definition(manager: str, arguments: list[str], settings: Settings) -> str:
    """Return a definition for `manager` that runs the agent with `arguments`.

    `manager` is "systemd", "launchd" or "windows". Raises ConfigError if no input is unbounded.
    """
    if not Inputs(settings.inputs, settings.source_options).is_unbounded:
        raise ConfigError("a service needs a live input. Add one, such as --input loopback.")
    service_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    service_parser.add_argument("--print-service")
    command = build_agent_command() if manager == "systemd" else build_agent_command("supervise")
    command += [] if settings.history else ["--history", str(get_default_history_path())]
    command += service_parser.parse_known_args(arguments)[1]
    if manager != "systemd" and re.search(XML_FORBIDDEN_PATTERN, f"{Path.cwd()}{''.join(command)}"):
        raise ConfigError(
            "an argument or the working directory has a character that XML cannot represent."
        )
    render = {
        "systemd": _render_systemd_unit,
        "launchd": _render_launchd_plist,
        "windows": _render_windows_task,
    }[manager]
    return render(command, str(Path.cwd()))


def _render_systemd_unit(command: list[str], directory: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "%": "%%", "$": "$$"})
    if not directory.isprintable():
        raise ConfigError(
            f"working directory {directory!r} has control characters, which a systemd unit cannot "
            "represent. Run from another directory."
        )
    command_line = " ".join(f'"{argument.translate(escapes)}"' for argument in command)
    return f"""\
{SYSTEMD_UNIT_HEADER} {DESCRIPTION}
After=pipewire-pulse.service pulseaudio.service

[Service]
WorkingDirectory={directory.replace("%", "%%")}
ExecStart={command_line}
KillMode=mixed
Restart=on-failure
RestartSec=5
RestartPreventExitStatus=2

[Install]
WantedBy=default.target
"""


def _render_launchd_plist(command: list[str], directory: str) -> str:
    definition = {
        "Label": LAUNCHD_LABEL,
        "ProgramArguments": command,
        "WorkingDirectory": directory,
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "ProcessType": "Interactive",  # launchd throttles the CPU and I/O of any other job
        "StandardErrorPath": str(get_log_path()),
    }
    return plistlib.dumps(definition).decode()


def _render_windows_task(command: list[str], directory: str) -> str:
    # Without a UserId, the task applies to every user, and only an administrator may create it.
    user = escape("\\".join(filter(None, [os.environ.get("USERDOMAIN"), getpass.getuser()])))
    # Priority 4 is normal. The default, 7, lowers the CPU, I/O and memory priorities.
    task = f"""\
<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <RegistrationInfo><Description>snap-agent: {DESCRIPTION}</Description></RegistrationInfo>
  <Triggers><LogonTrigger><UserId>{user}</UserId></LogonTrigger></Triggers>
  <Principals>
    <Principal><UserId>{user}</UserId><LogonType>InteractiveToken</LogonType></Principal>
  </Principals>
  <Settings>
    <DisallowStartIfOnBatteries>false</DisallowStartIfOnBatteries>
    <StopIfGoingOnBatteries>false</StopIfGoingOnBatteries>
    <ExecutionTimeLimit>PT0S</ExecutionTimeLimit>
    <Priority>4</Priority>
    <RestartOnFailure><Interval>PT1M</Interval><Count>255</Count></RestartOnFailure>
  </Settings>
  <Actions>
    <Exec>
      <Command>{escape(command[0])}</Command>
      <Arguments>{escape(subprocess.list2cmdline(command[1:]))}</Arguments>
      <WorkingDirectory>{escape(directory)}</WorkingDirectory>
    </Exec>
  </Actions>
</Task>
"""
    # ASCII survives every code page, and a shell's redirection.
    return task.encode("ascii", "xmlcharrefreplace").decode()
