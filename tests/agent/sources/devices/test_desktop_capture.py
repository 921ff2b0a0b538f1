"""`loopback` and `app:` on real PulseAudio and PipeWire."""

import json
from contextlib import ExitStack

import numpy as np
import pytest

from helpers.live import send_command
from helpers.softphones import configure_baresip
from helpers.sound_servers import (
    SERVER_TYPES,
    add_output,
    hold_microphone,
    isolate_sound_environment,
    list_indices,
    play_audio,
    run_desktop_server,
    run_pactl,
)
from helpers.support import (
    Daemon,
    filter_by_name,
    run_command,
    run_in_background,
    wait_until,
    write_wav,
)
from snap_agent.sources.devices.servers.connection import connect_to_server

pytestmark = pytest.mark.slow


@pytest.fixture(params=SERVER_TYPES)
def start_server(request, monkeypatch):
    with isolate_sound_environment(monkeypatch) as directory:
        yield lambda: run_desktop_server(request.param, directory)


@pytest.fixture
def loud_wav(loud, tmp_path):
    return write_wav(tmp_path / "loud.wav", np.tile(loud, 3))


@pytest.fixture
def quiet_wav(quiet, tmp_path):
    return write_wav(tmp_path / "quiet.wav", np.tile(quiet, 3))


def wait_for_event(agent, name, **fields):
    def find_events():
        events = filter_by_name(agent.events, name)
        return [event for event in events if fields.items() <= event.items()]

    wait_until(find_events, f"a {name} event with {fields}")
    return find_events()[0]


def test_loopback_captures_every_output(start_server, stub_model_path, loud_wav, quiet_wav):
    with start_server(), Daemon("--model", stub_model_path, "--input", "loopback") as agent:
        wait_for_event(agent, "start", device="desk")
        module_index = add_output("dock")
        with (
            play_audio("Radio", quiet_wav, "desk"),
            play_audio("Phone", loud_wav, "headset"),
            play_audio("Meeting", loud_wav, "dock"),
        ):
            wait_for_event(agent, "score", device="desk")
            wait_for_event(agent, "alert", device="headset")
            wait_for_event(agent, "alert", device="dock")
        run_pactl("unload-module", module_index)
        wait_for_event(agent, "summary", device="dock")
        wait_until(lambda: len(list_indices("source-outputs")) == 2, "one recording per output")
    summaries = filter_by_name(agent.events, "summary")
    assert sorted((summary["device"], summary["verdict"]) for summary in summaries) == [
        ("desk", "not_detected"),
        ("dock", "synthetic"),
        ("headset", "synthetic"),
    ]
    assert not filter_by_name(agent.events, "error")


def test_auto_captures_only_calls(start_server, stub_model_path, loud_wav, quiet_wav, tmp_path):
    """A video plays on the same output before, during and after a meeting and a SIP call."""
    alsa_config = "module alsa.so\n"
    address = configure_baresip(
        tmp_path / "analyst", None, player="alsa,default", extra_config=alsa_config
    )
    configure_baresip(tmp_path / "caller", loud_wav)
    flags = "--model", stub_model_path, "--input", "app:auto", "--history", tmp_path / "h.db"
    with start_server(), Daemon(*flags) as agent, play_audio("Video", loud_wav):
        wait_until(lambda: list_indices("sink-inputs"), "the video")
        assert not list_indices("source-outputs")
        with (
            hold_microphone("Meeting"),
            play_audio("Meeting", quiet_wav),
            run_in_background("env", "PULSE_SINK=headset", "baresip", "-f", tmp_path / "analyst"),
            run_in_background("baresip", "-f", tmp_path / "caller", "-e", f"/dial {address}"),
        ):
            wait_for_event(agent, "alert", application="baresip", device="headset")
            wait_for_event(agent, "score", application="Meeting")
        agent.wait_for("summary", 2)
        assert not list_indices("source-outputs")
    rows = map(json.loads, run_command("history", *flags[-2:]).stdout.splitlines())
    assert sorted((row["application"], row["verdict"] == "synthetic") for row in rows) == [
        ("Meeting", False),
        ("baresip", True),
    ]
    assert not filter_by_name(agent.events, "error")


def test_call_survives_a_move_and_the_next_follows_a_restart(
    start_server, stub_model_path, loud_wav
):
    def wait_for_scores():
        agent.wait_for("score", len(filter_by_name(agent.events, "score")) + 2)

    def move_to_desk():
        """PipeWire acknowledges a move before its session manager has made it."""
        run_pactl("move-sink-input", *list_indices("sink-inputs"), "desk")
        [stream] = json.loads(run_pactl("--format=json", "list", "sink-inputs"))
        sinks = json.loads(run_pactl("--format=json", "list", "sinks"))
        return any((sink["index"], sink["name"]) == (stream["sink"], "desk") for sink in sinks)

    with ExitStack() as first_server:
        first_server.enter_context(start_server())
        with Daemon("--model", stub_model_path, "--input", "app:auto") as agent:
            with play_audio("Phone", loud_wav):
                with hold_microphone("Phone"):
                    agent.wait_for("alert")
                    wait_until(move_to_desk, "the sound server to move the stream")
                wait_for_scores()  # after the move, and with the microphone closed
                assert len(filter_by_name(agent.events, "start")) == 1
                wait_for_event(agent, "gap", reason="device lost")
                first_server.close()
            agent.wait_for("summary")
            assert "no sound server" in agent.wait_for("error")[0]["message"]
            assert send_command("status")["inputs"][0]["state"] == "failing"
            with start_server():
                wait_until(
                    lambda: send_command("status")["inputs"][0]["state"] == "waiting", "recovery"
                )
                with hold_microphone("Phone"), play_audio("Phone", loud_wav):
                    second_stream = agent.wait_for("start", 2)[1]["stream"]
                    wait_for_event(agent, "alert", stream=second_stream)
                agent.wait_for("summary", 2)
                assert agent.stop() == 0
    assert len(filter_by_name(agent.events, "error")) == 1
    gaps = [gap for gap in filter_by_name(agent.events, "gap") if gap["stream"] == second_stream]
    assert {gap["reason"] for gap in gaps} <= {"late start"}


def test_named_application_is_captured_without_a_microphone(
    start_server, stub_model_path, loud_wav, quiet_wav
):
    with start_server(), Daemon("--model", stub_model_path, "--input", "app:radio") as agent:
        with play_audio("Video", loud_wav), play_audio("Web Radio", quiet_wav):
            agent.wait_for("score")
        [summary] = agent.wait_for("summary")
    assert (summary["application"], summary["alerts"]) == ("Web Radio", 0)


def test_recorder_closed_while_connecting_leaves_no_stream(start_server):
    with start_server(), connect_to_server() as server:
        device = server.poll_state(0.1, "devices").devices[0]
        server.open_recorder(device, 1, 0.04).close()
        recorder = server.open_recorder(device, 1, 0.04)

        def count_recordings():
            server.poll_state(0.05, "devices")
            recorder.read_samples()
            return recorder.has_received_audio and len(list_indices("source-outputs"))

        wait_until(lambda: count_recordings() == 1, "only the open recorder's stream")
        recorder.close()
