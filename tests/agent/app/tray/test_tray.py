"""The tray's states, and the real icon and menu in a tray under Xvfb."""

import socket
import sys
from itertools import combinations

import numpy as np
import pytest

from helpers.desktop import TRAY_ICON_SIZE, capture_screen, run_display, run_tray_host, run_xdotool
from helpers.live import InProcessAgent, send_command
from helpers.support import (
    AGENT_COMMAND,
    AUDIOSOCKET_ID,
    build_audiosocket_audio,
    find_free_port,
    run_in_background,
    wait_until,
)
from snap_agent.app.cli import main
from snap_agent.app.tray.state import summarize_statuses


def build_status(*streams, **fields):
    streams = [{"input": "app:auto", "stream": "1", "alerts": 0} | stream for stream in streams]
    return {"paused": False, "failures": {}, "streams": streams} | fields


def render_icon(state):
    """Return the icon as [height, width, (red, green, blue, alpha)] at the tray's size."""
    from PIL import Image

    from snap_agent.app.tray.icons import SIZE, draw_icon

    icon = draw_icon(state)
    image = Image.frombytes("RGBA", (SIZE, SIZE), bytes(icon.constBits()), "raw", "BGRA")
    return np.asarray(image.resize((TRAY_ICON_SIZE, TRAY_ICON_SIZE)), float)


STATES = "idle", "listening", "suspicious", "alert", "paused", "failing"


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ([], ("failing", False, False)),
        ([build_status({}, failures={"hook": "failed"})], ("failing", True, False)),
        ([build_status({"alerts": 1}, failures={"hook": "failed"})], ("alert", True, False)),
        ([build_status({"suspicious": True}), build_status({"alerts": 1})], ("alert", True, False)),
        ([build_status({"alerts": 1}, paused=True)], ("paused", False, True)),
        ([build_status({}), build_status(paused=True)], ("paused", True, True)),
    ],
)
def test_most_important_state_is_shown(statuses, expected):
    state = summarize_statuses(statuses)
    assert (state.name, state.can_pause, state.can_resume) == expected


def test_icons_differ_without_colour():
    """Compares only what is white, what is filled and what is transparent."""
    icons = map(render_icon, STATES)
    shapes = [(icon[..., 3] > 128) * (1 + (icon[..., :3].min(axis=2) > 200)) for icon in icons]
    assert min(np.mean(a != b) for a, b in combinations(shapes, 2)) > 0.15


def test_missing_extra_is_explained(monkeypatch, capsys):
    monkeypatch.setenv("DISPLAY", ":unused")
    monkeypatch.delitem(sys.modules, "snap_agent.app.tray.application", raising=False)
    monkeypatch.setitem(sys.modules, "PySide6.QtCore", None)
    assert main(["tray"]) == 2
    assert "'.[desktop]'" in capsys.readouterr().err


@pytest.mark.slow
def test_tray_shows_every_state_and_pauses(stub_model_path, loud, monkeypatch):
    icons = {state: render_icon(state) for state in STATES}

    def identify_icon():
        screen, size = np.asarray(capture_screen(), float), TRAY_ICON_SIZE
        errors = {
            state: min(
                np.abs(screen[:size, x : x + size] - icon[..., :3])[icon[..., 3] == 255].mean()
                for x in range(4)  # the tray adds a margin
            )
            for state, icon in icons.items()
        }
        return min(errors, key=errors.get) if min(errors.values()) < 45 else None

    def wait_for_icon(state):
        wait_until(lambda: identify_icon() == state, f"the {state} icon")

    def choose_menu_item(key, x):  # two clicks at one position could be a double click
        def read_menu_area():
            return capture_screen().crop((60, 80, 200, 120)).tobytes()

        closed_area = read_menu_area()
        run_xdotool("mousemove", x, 10, "click", 3)
        wait_until(lambda: read_menu_area() != closed_area, "the menu")
        run_xdotool("key", key)
        wait_until(lambda: read_menu_area() == closed_area, "the menu to close")
        run_xdotool("mousemove", 600, 280)

    def send_speech(peak):  # the stub model alerts above a peak of 0.36
        connection.sendall(build_audiosocket_audio(loud[:96_000] * peak / 0.9))

    port = find_free_port()
    with run_display(monkeypatch), run_tray_host(), run_in_background(*AGENT_COMMAND, "tray"):
        wait_for_icon("failing")
        with InProcessAgent(stub_model_path, f"audiosocket://:{port}"):
            wait_for_icon("idle")
            choose_menu_item("p", 4)
            wait_for_icon("paused")
            assert send_command("status")["paused"]
            choose_menu_item("r", 19)
            wait_for_icon("idle")
            with socket.create_connection(("127.0.0.1", port)) as connection:
                connection.sendall(AUDIOSOCKET_ID)
                for state, peak in ("listening", 0.05), ("suspicious", 0.33), ("alert", 0.9):
                    send_speech(peak)
                    wait_for_icon(state)
            wait_for_icon("idle")
