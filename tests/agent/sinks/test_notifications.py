"""--notify: the text and lifetime of notifications, and their delivery to a real dunst."""

import asyncio
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from helpers.desktop import run_display, run_dunst
from helpers.events import MODEL_INFO, build_stream_events, build_summary, write_events
from helpers.sound_servers import (
    hold_microphone,
    isolate_sound_environment,
    play_audio,
    run_desktop_server,
)
from helpers.support import Daemon, wait_until, write_wav
from snap_agent import Alert, Error, Origin
from snap_agent.app.config.settings import Settings
from snap_agent.events import Health
from snap_agent.sinks import subprocesses
from snap_agent.sinks.notifications import backends, notifier, presenter
from snap_agent.sinks.sink import InputInfo, SinkContext

CALL = Origin("app:auto", "1", application="Phone")


class RecordingBackend:
    def __init__(self):
        self.shown, self.withdrawn = [], []

    async def show(self, notification):
        self.shown.append(notification)

    async def withdraw(self, notification):
        self.withdrawn.append(notification)


@pytest.fixture
def create_notifier(monkeypatch):
    monkeypatch.setattr(presenter, "MIN_DISPLAY_S", 0.01)
    monkeypatch.setattr(presenter, "RETRY_INTERVAL_S", 0.1)

    def create(backend, is_stopping=True, **settings):
        inputs = InputInfo(True, True, True, 0, ["app:auto", "call.wav"], ["app:auto"])
        options = Settings(**settings).sink_options
        context = SinkContext(options, inputs, MODEL_INFO, bool, is_stopping=lambda: is_stopping)
        return notifier.Notifier(context, presenter.Presenter(backend))

    return create


@pytest.mark.parametrize(
    ("origin", "peaks", "expected_lines"),
    [
        (CALL, [0.95], ["Phone, at 0:04"]),
        (CALL, [0.1, 0.95, 0.99], ["Phone, speaker 2, at 0:08", "Phone, speaker 3, at 0:12"]),
        (
            Origin("loopback", "1.0", "7", 0, caller="+44\n" + "9" * 99, device="headset"),
            [0.95],
            [f"headset, caller +44\\n{'9' * 47}…, call 7, at 0:04"],
        ),
    ],
)
def test_alert_names_the_call_and_gives_advice(create_notifier, origin, peaks, expected_lines):
    backend = RecordingBackend()
    write_events(
        create_notifier(backend), build_stream_events(build_summary(*peaks, origin=origin))
    )
    bodies = [notification.body for notification in backend.shown]
    assert bodies == [f"{line}\n{notifier.ADVICE}" for line in expected_lines]


def test_only_the_ended_call_is_withdrawn(create_notifier):
    sink = create_notifier(backend := RecordingBackend())
    other_call, recording = replace(CALL, stream="2"), Origin("call.wav", "3")
    for origin in other_call, recording, CALL:
        sink.write(Alert(origin, 0, 2, 0.99))
    for origin in recording, CALL:
        sink.write(build_summary(0.99, origin=origin))
    assert wait_until(lambda: backend.withdrawn, "the withdrawal") == [backend.shown[2]]
    sink.close()
    assert backend.withdrawn == [backend.shown[2], backend.shown[0]]


def test_each_failure_is_shown_once_until_it_ends(create_notifier):
    sink = create_notifier(backend := RecordingBackend())
    sink.write(Health(False, {"app:auto": "no server"}))
    sink.write(Health(False, {"app:auto": "no server", "hook": "failed", "notification": "x"}))
    sink.write(Health(False, {"hook": "failed"}))
    assert wait_until(lambda: backend.withdrawn, "the withdrawal") == backend.shown[:1]
    sink.close()
    assert [(notification.title, notification.body) for notification in backend.shown] == [
        (notifier.INPUT_FAILURE_TITLE, "app:auto: no server"),
        (notifier.OUTPUT_FAILURE_TITLE, "hook: failed"),
    ]


@pytest.mark.parametrize(("is_stopping", "expected"), [(True, []), (False, [notifier.EXIT_TITLE])])
def test_exit_after_a_failure_is_shown(create_notifier, is_stopping, expected):
    backend = RecordingBackend()
    write_events(create_notifier(backend, is_stopping), [Error("rtp://:5004", "cannot listen")])
    assert [notification.title for notification in backend.shown] == expected
    assert not backend.withdrawn


def test_macos_passes_the_text_as_arguments(monkeypatch):
    commands = []
    monkeypatch.setattr(backends, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(backends, "run_program", lambda command, *_: commands.append(command))
    asyncio.run(backends.create_backend().show(backends.Notification("title", 'a" & b', True)))
    assert [(command[0], *command[-2:]) for command in commands] == [
        ("osascript", "title", 'a" & b')
    ]


@pytest.mark.slow
def test_alert_waits_for_dunst_and_opens_the_console(create_notifier, tmp_path, monkeypatch):
    arguments_path, history = tmp_path / "arguments", str(tmp_path / "history.db")
    script = f'echo "$@" > {arguments_path}.partial; mv {arguments_path}.partial {arguments_path}'
    monkeypatch.setattr(
        subprocesses, "build_agent_command", lambda *words: ["sh", "-c", script, "sh", *words]
    )
    with run_display(monkeypatch):
        sink = create_notifier(backends.create_backend(), history=history)
        sink.write(Alert(replace(CALL, caller="<b>Bank & Co\x1b[31m"), 0, 2, 0.99, event_id="id"))
        assert "notification service is unavailable" in wait_until(lambda: sink.failure, "failure")
        with run_dunst(tmp_path) as dunst:
            wait_until(lambda: dunst.count_displayed() and not sink.failure, "the retry")
            assert re.search(r"caller &lt;b&gt;Bank &amp; Co\\+x1b\[31m", dunst.read_log())
            dunst.click_notification()
            wait_until(arguments_path.exists, "the action")
            sink.close()
    assert arguments_path.read_text() == f"console --history {history} --call id\n"


@pytest.mark.slow
def test_notifications_follow_a_call_and_the_sound_server(
    stub_model_path, loud, tmp_path, monkeypatch
):
    def wait_for_display(count, text):
        wait_until(lambda: dunst.count_displayed() == count and text in dunst.read_log(), text)

    wav = write_wav(tmp_path / "loud.wav", loud)
    with (
        isolate_sound_environment(monkeypatch) as directory,
        run_display(monkeypatch),
        run_dunst(tmp_path) as dunst,
        Daemon("--model", stub_model_path, "--input", "app:auto", "--notify"),
    ):
        wait_for_display(1, "no sound server answers")
        with run_desktop_server("pulseaudio", directory):
            wait_for_display(0, "")
            with hold_microphone("Phone"), play_audio("Phone", wav):
                wait_for_display(1, "Phone, at 0:0")
            wait_for_display(0, "call back on a number that you know")
