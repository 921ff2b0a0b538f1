"""The snap-agent command. Imports are local to each action, to keep start-up fast."""

import argparse
import json
import shlex
import sys
from pathlib import Path
from typing import Any

from snap_agent.app.cli.error_handling import (
    VersionAction,
    add_verbose_option,
    run_command,
    set_verbose,
)
from snap_agent.errors import ConfigError

COMMANDS = {
    "status": "say what the running agent hears",
    "pause": "stop listening, until resume",
    "resume": "listen again",
    "call": "say where a call on mic or loopback starts or ends",
    "history": "list what was scored, or write it as a report or a table",
    "label": "mark a call in the history as genuine or synthetic",
    "console": "review calls, check files and adapt the model, in a browser",
    "schema": "print the JSON Schema of the events",
    "install-service": "run at login, with these flags; by default --input app:auto",
    "uninstall-service": "stop and remove the service, and keep the history and the settings",
    "tray": "show the agent's state in the system tray; needs the desktop extra",
}
LABELS = ["genuine", "synthetic", "none"]
VERDICTS = ["synthetic", "review", "not_detected", "incomplete", "too_little_speech"]


def split_command(text: str) -> list[str]:
    """Split `text` as a POSIX shell would, except that on Windows a backslash is literal."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":
        lexer.escape, lexer.quotes = "", '"'
    return list(lexer)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="snap-agent",
        description="Listens to calls and recordings, and alerts when a voice sounds synthetic.",
        epilog=f"Other commands, each with its own --help: {', '.join(COMMANDS)}. "
        "Exit status: 0 when every input was read, 1 when any failed, 2 for bad usage.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=VersionAction, nargs=0, help="show the version")
    add_verbose_option(parser)
    add = parser.add_argument_group("what to listen to").add_argument
    add(
        "--input",
        dest="inputs",
        action="extend",
        nargs="+",
        metavar="SOURCE",
        help="a file, a directory, a capture, an archive, - (stdin), mic[:NAME], loopback[:NAME], "
        "app:auto (each application while it holds the microphone), app:NAME, "
        "rtp://HOST:PORT, audiosocket://HOST:PORT or ws://HOST:PORT; may be repeated",
    )
    add("--follow", action="store_true", help="keep reading files and directories as they grow")
    add("--raw-format", metavar="NAME", help="audio with no header: s16le, mulaw, alaw, f32le, ...")
    add("--raw-rate", type=int, metavar="HZ", help="its sample rate")
    add("--raw-channels", type=int, metavar="N", help="its channels (default 1)")
    add("--rtp-codec", metavar="CODEC", help="for captures without SDP: ilbc, 97=l16/16000, ...")
    add("--allow", action="append", metavar="RANGE", help="a sender's address or CIDR range")
    list_option: dict[str, Any] = {"action": "extend", "nargs": "+"}
    add("--channel", type=int, metavar="N", help="score only these, counted from 0", **list_option)
    add("--start", type=float, metavar="SECONDS", help="score from here")
    add("--end", type=float, metavar="SECONDS", help="score up to here")
    add(
        "--ignore", metavar="FILE|DIRECTORY", help="your own greetings, to leave out", **list_option
    )
    add("--metadata", metavar="FILE.csv", help="a recorder's export, joined by file name")
    add = parser.add_argument_group("how to score it").add_argument
    add("--config", type=Path, metavar="FILE", help="settings; flags override them")
    add("--model", metavar="NAME|FILE.onnx", help="default: starter")
    add("--threshold", type=float, metavar="P", help="alert above this (default: the model's)")
    add("--false-alarm-rate", type=float, metavar="R", help="such as 0.02, to set the threshold")
    add("--provider", choices=["auto", "cuda", "cpu"], help="default: auto")
    add("--threads", type=int, metavar="N", help="for the model (default: one a core, at most 16)")
    add("--references", metavar="DIRECTORY", help="clips of known generators, for alerts to name")
    add = parser.add_argument_group("where results go").add_argument
    add("--json", action="store_true", help="write JSON Lines even to a terminal")
    add("--report", metavar="FILE.html", help="write a self-contained report")
    add("--report-audio", action="store_true", help="embed the audio in the report")
    add("--csv", metavar="FILE.csv", help="write the summaries as a table")
    add("--history", metavar="FILE.db", help="keep summaries and alerts; score nothing twice")
    add("--keep-audio", action="store_true", help="store flagged calls' audio with the history")
    add("--log-file", metavar="FILE", help="append the events to a rotating log")
    add(
        "--notify",
        action="store_true",
        help="show a desktop notification for each alert and failure",
    )
    add("--hook", type=split_command, metavar="COMMAND", help="run with each alert on its stdin")
    add("--webhook", metavar="URL", help="POST each alert and summary as signed JSON")
    add("--syslog", metavar="ADDRESS", help="local, a socket's path, udp://HOST or tcp://HOST")
    add("--fail-on-alert", action="store_true", help="exit with status 3 if anything alerted")
    add = parser.add_argument_group("instead of listening").add_argument
    add("--check", action="store_true", help="test the model, its speed and the audio devices")
    add("--list-devices", action="store_true", help="list what mic: and loopback: accept")
    add(
        "--print-service",
        choices=["systemd", "launchd", "windows"],
        help="print a service definition that runs the rest of this command at login",
    )
    return parser


def build_command_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="snap-agent")
    commands = parser.add_subparsers(dest="command")
    for name, description in COMMANDS.items():
        subparser = commands.add_parser(name, description=description, allow_abbrev=False)
        add_verbose_option(subparser)
        add = subparser.add_argument
        if name in ("schema", "uninstall-service", "tray"):
            continue
        if name in ("status", "history"):
            add("--json", action="store_true", help="write JSON even to a terminal")
        if name == "call":
            add("edge", choices=["start", "end"])
            add("call_id", nargs="?", metavar="CALL_ID", help="such as the caller's number")
        if name not in ("history", "label", "console"):
            add("--pid", type=int, help="which agent, if several are running")
            continue
        add(
            "--history", type=Path, metavar="FILE.db", help="default: the settings', or a service's"
        )
        add("--config", type=Path, metavar="FILE")
        if name == "label":
            add("record_id", metavar="RECORD_ID", help="as `snap-agent history` lists it")
            add("label", choices=LABELS, help="none removes the label")
            add("--note", metavar="TEXT", help="replaces the call's note")
            continue
        if name == "console":
            add("--port", type=int, default=0, metavar="N", help="on 127.0.0.1 (default: any free)")
            add("--no-browser", action="store_true", help="only print the URL")
            add("--call", metavar="EVENT_ID", help="open the call of this alert")
            add("--model", metavar="NAME|FILE.onnx", help="default: that of the latest run")
            continue
        add("--since", metavar="WHEN", help="such as yesterday, 7d, 12h or 2027-01-31")
        add("--until", metavar="WHEN")
        add("--verdict", choices=VERDICTS)
        add("--label", choices=LABELS)
        add("--match", metavar="TEXT", help="part of a name, a number or a hash")
        add("--alerts", action="store_true", help="list the alerts, and not the summaries")
        add("--report", metavar="FILE.html")
        add("--report-audio", action="store_true", help="embed the kept audio in the report")
        add("--csv", metavar="FILE.csv")
    return parser


def check_no_credentials(flags: dict[str, Any]) -> None:
    """Raise ConfigError if `flags`, which a service definition would show, hold a credential."""
    if {"@", "?"} & set(flags.get("webhook", "")):
        raise ConfigError(
            "--webhook has a password or a query, which the service definition would show. "
            "Set webhook in the config file instead."
        )


def _run_subcommand(arguments: argparse.Namespace) -> int:
    if arguments.command == "history":
        from snap_agent.app.cli.history import show_history

        return show_history(arguments)
    if arguments.command == "label":
        from snap_agent.app.cli.history import label_record

        return label_record(arguments)
    if arguments.command == "console":
        from snap_agent.app.console.command import run_console

        return run_console(arguments)
    if arguments.command == "schema":
        from snap_agent.formatting.schema import build_event_schema

        print(json.dumps(build_event_schema(), indent=2))
        return 0
    if arguments.command == "tray":
        from snap_agent.app.cli.tray import show_tray

        return show_tray()
    if arguments.command == "uninstall-service":
        from snap_agent.app.service.installation import uninstall_service

        print(uninstall_service())
        return 0
    from snap_agent.app.cli.control import run_control_command

    return run_control_command(arguments)


def _run_install_command(flags: dict[str, Any], arguments: list[str]) -> int:
    from snap_agent.app.config.settings import resolve_settings
    from snap_agent.app.service.installation import install_service

    if flags.keys() & {"check", "list_devices", "print_service"}:
        raise ConfigError("install-service takes no --check, --list-devices or --print-service.")
    check_no_credentials(flags)
    print(install_service(arguments, *resolve_settings(flags.pop("config", None), flags)))
    return 0


def _run_main_command(flags: dict[str, Any], arguments: list[str]) -> int:
    from snap_agent.app.config.settings import resolve_settings

    should_check, should_list_devices = flags.pop("check", False), flags.pop("list_devices", False)
    service_manager = flags.pop("print_service", None)
    settings, origins = resolve_settings(flags.pop("config", None), flags)
    set_verbose(settings.verbose)
    if should_check or should_list_devices:
        from snap_agent.app.cli import check

        return check.run_checks(settings, origins) if should_check else check.list_devices()
    if service_manager:
        check_no_credentials(flags)
        from snap_agent.app.service.definitions import render_service_definition

        print(render_service_definition(service_manager, arguments, settings), end="")
        return 0
    from snap_agent.app.daemon.run_loop import run_agent

    return run_agent(settings)


def main(argv: list[str] | None = None) -> int:
    """Run the command with `argv`, by default the process's arguments. Return the exit status."""
    arguments = sys.argv[1:] if argv is None else argv
    if arguments[:1] == ["supervise"]:  # what the definitions for launchd and Windows run
        from snap_agent.app.service.supervisor import supervise_agent

        return supervise_agent(main, arguments[1:])
    parser, run = build_parser(), _run_main_command
    if arguments[:1] == ["install-service"]:  # it takes the main command's flags
        parser.prog, parser.description = "snap-agent install-service", COMMANDS[arguments[0]]
        arguments, run = arguments[1:], _run_install_command
    elif arguments and arguments[0] in COMMANDS:
        parsed = build_command_parser().parse_args(arguments)
        return run_command("snap-agent", lambda: _run_subcommand(parsed), parsed.verbose)
    flags = vars(parser.parse_args(arguments))
    verbose = flags.get("verbose", False)
    return run_command("snap-agent", lambda: run(flags, arguments), verbose)
