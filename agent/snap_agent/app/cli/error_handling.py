"""Logging and error handling for both commands: one line on standard error for each failure."""

import argparse
import io
import logging
import os
import sys
import traceback
from collections.abc import Callable

from snap_agent.errors import ConfigError, SnapError, TransientError, report_internal_error

log = logging.getLogger(__name__)

EXIT_FAILED, EXIT_USAGE, EXIT_INTERRUPTED = 1, 2, 130
EXIT_TEMPORARY_FAILURE = 75  # EX_TEMPFAIL in sysexits.h; the systemd unit restarts after it
PACKAGES = ("snap_agent", "snap_exporter")


class _StderrHandler(logging.Handler):
    def __init__(self, program: str) -> None:
        super().__init__()
        self._program = program

    def emit(self, record: logging.LogRecord) -> None:
        from snap_agent.formatting.text import escape_control_characters

        lines = [f"{self._program}: {record.getMessage()}"]
        if record.exc_info and log.isEnabledFor(logging.DEBUG):
            lines += "".join(traceback.format_exception(*record.exc_info)).splitlines()
        # sys.stderr is looked up on each call, because the terminal view replaces it.
        print("\n".join(map(escape_control_characters, lines)), file=sys.stderr, flush=True)


class VersionAction(argparse.Action):
    """Like argparse's "version" action, but reads the slow package metadata only on demand."""

    def __call__(self, parser: argparse.ArgumentParser, *unused: object) -> None:
        from importlib.metadata import version

        print(f"{parser.prog} {version('snap-agent')}")
        parser.exit()


def add_verbose_option(parser: argparse.ArgumentParser) -> None:
    """Add --verbose, whose value is for `run_command`."""
    parser.add_argument("--verbose", action="store_true", help="print tracebacks of errors")


def set_verbose(verbose: bool) -> None:
    """Turn tracebacks and DEBUG messages on or off."""
    for package in PACKAGES:
        logging.getLogger(package).setLevel(logging.DEBUG if verbose else logging.INFO)


def run_command(program: str, action: Callable[[], int], verbose: bool = False) -> int:
    """Call `action` and return its exit status, or log its exception and return the status for it.

    Log lines are prefixed with `program`. With `verbose`, a traceback follows each error.
    """
    # A closed stream's descriptor would go to the next file opened, which would get its output.
    for name in "stdin", "stdout", "stderr":
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r" if name == "stdin" else "w"))  # noqa: PTH123, SIM115
    if sys.platform == "win32" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe has the locale's code page
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_StderrHandler(program)], False
    set_verbose(verbose)
    try:
        return action()
    except SnapError as error:
        log.exception("%s", error)
        if isinstance(error, TransientError):
            return EXIT_TEMPORARY_FAILURE
        return EXIT_USAGE if isinstance(error, ConfigError) else EXIT_FAILED
    except OSError as error:
        log.exception("%s: %s", error.filename or "error", error.strerror or error)
        return EXIT_FAILED
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except Exception as error:
        log.error("%s", report_internal_error(error))
        return EXIT_FAILED
