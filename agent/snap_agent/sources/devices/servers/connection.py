"""Selects this platform's sound server, and imports its libraries on first use."""

import sys
from contextlib import AbstractContextManager

from snap_agent.sources.devices.servers.state import SoundServer

MIN_WINDOWS_BUILD = 20438  # below this, proc-tap records the default output instead of a process


def find_application_capture_error() -> str | None:
    """Return why `app:` inputs cannot work on this platform, or None if they can."""
    if sys.platform == "darwin":
        return "macOS is not supported. Install BlackHole, and use mic:BlackHole."
    if sys.platform == "win32":
        from importlib.util import find_spec

        if (build := sys.getwindowsversion().build) < MIN_WINDOWS_BUILD:
            return f"this input needs Windows 11, but the build is {build}. Use loopback."
        if not find_spec("proctap"):
            return "this input needs proc-tap, which exists only for x64 Python. Use loopback."
    return None


def has_sound_server() -> bool:
    """Return whether this platform is one that `connect_to_server` supports."""
    return sys.platform in ("linux", "win32")


def connect_to_server() -> AbstractContextManager[SoundServer]:
    """The context raises InputError if there is no server, or when it disconnects."""
    if sys.platform == "win32":
        from snap_agent.sources.devices.servers.wasapi import connect_to_wasapi

        return connect_to_wasapi()
    else:  # noqa: RET505 (mypy skips a platform's branch only in this form)
        from snap_agent.sources.devices.servers.pulse import connect_to_pulse

        return connect_to_pulse()
