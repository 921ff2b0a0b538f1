"""A private desktop: Xvfb, a session bus, the dunst notification daemon and a system tray."""

import json
import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from helpers.support import find_executable, run_in_background, wait_until

SCREEN_SIZE, TRAY_ICON_SIZE = (640, 300), 22  # the size is Qt's choice
DUNST_CONFIG = "[global]\nmarkup = full\nwidth = 560\nfont = Sans 11\noffset = 10x30\n"


@contextmanager
def run_display(monkeypatch):
    """Run Xvfb and a session bus, and point child processes at them."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        screen = "{}x{}x24".format(*SCREEN_SIZE)
        command = "Xvfb", "-displayfd", "1", "-noreset", "-screen", "0", screen
        server = stack.enter_context(run_in_background(*command, stdout=subprocess.PIPE))
        stack.callback(server.wait)
        stack.callback(server.terminate)  # so that it removes its socket
        monkeypatch.setenv("DISPLAY", f":{int(server.stdout.readline())}")
        monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
        # Without service directories, the bus never starts a notification daemon by itself.
        (config := Path(directory, "bus.conf")).write_text(
            f"<busconfig><listen>unix:path={directory}/bus</listen><policy context='default'>"
            "<allow own='*'/><allow send_destination='*'/><allow receive_sender='*'/>"
            "</policy></busconfig>"
        )
        stack.enter_context(run_in_background("dbus-daemon", f"--config-file={config}"))
        wait_until(Path(directory, "bus").exists, "the session bus")
        monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", f"unix:path={directory}/bus")
        yield


class Dunst:
    """Reads what dunst received from its own log, and what it displays from its D-Bus interface."""

    def __init__(self, log_path):
        self._log_path, self._address = log_path, os.environ["DBUS_SESSION_BUS_ADDRESS"]

    def count_displayed(self):
        """Return None if dunst is not running."""
        reply = self._run_busctl("get-property", "displayedLength")
        return json.loads(reply)["data"] if reply else None

    def read_log(self):
        return self._log_path.read_text()

    def click_notification(self):
        self._run_busctl("call", "NotificationAction", "u", "0")

    def _run_busctl(self, verb, *arguments):
        target = "org.freedesktop.Notifications", "/org/freedesktop/Notifications"
        command = find_executable("busctl"), f"--address={self._address}", "--json=short", verb
        return subprocess.run(
            [*command, *target, "org.dunstproject.cmd0", *arguments], capture_output=True
        ).stdout


@contextmanager
def run_dunst(directory):
    (config := directory / "dunstrc").write_text(DUNST_CONFIG)
    with (
        (directory / "dunst.log").open("w") as log,
        run_in_background("stdbuf", "-oL", "dunst", "-config", config, "-print", stdout=log),
    ):
        dunst = Dunst(directory / "dunst.log")
        wait_until(lambda: dunst.count_displayed() == 0, "dunst")
        yield dunst


def run_tray_host():
    """Return a context manager in which the screen's top left corner is a tray."""
    options = f"--edge top --align left --widthtype request --height {TRAY_ICON_SIZE}"
    return run_in_background("trayer", *options.split())


def capture_screen():
    """Return the screen as a Pillow image."""
    from PIL import ImageGrab

    return ImageGrab.grab(xdisplay=os.environ["DISPLAY"])


def run_xdotool(*arguments):
    subprocess.run([find_executable("xdotool"), *map(str, arguments)], check=True)
