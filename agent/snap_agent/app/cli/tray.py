"""`snap-agent tray`, and its entry point that opens no console window on Windows."""

import os
import sys

from snap_agent.app.cli.error_handling import run_command
from snap_agent.errors import ConfigError


def show_tray() -> int:
    """Return the exit status. Raises ConfigError without the `desktop` extra or a display."""
    if sys.platform == "linux" and not any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"))
    ):
        raise ConfigError("the tray needs a display, but DISPLAY is not set. Run it on a desktop.")
    try:
        from snap_agent.app.tray.application import run_tray
    except ImportError as error:
        raise ConfigError(
            f"the tray needs the desktop extra ({error}). In the clone: pip install '.[desktop]'"
        ) from error
    return run_tray()


def main() -> int:
    return run_command("snap-agent", show_tray)
