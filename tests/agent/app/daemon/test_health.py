"""`healthy` in `status`, and the `health` event."""

from contextlib import ExitStack

import pytest

from helpers.live import send_command
from helpers.sound_servers import isolate_sound_environment, run_pactl, run_pulseaudio
from helpers.support import Daemon, wait_until, write_wav
from snap_agent.app.daemon.health import HealthDebouncer


@pytest.mark.parametrize(
    ("failing_names", "expected_times_s"),
    [
        (["", "a", "", "a", "", ""], []),
        (["a", "a", "a", "a", "", "", "", ""], [2, 6]),
        (["a", "a", "a", "", "a", "a", "a"], [2]),
        (["a", "ab", "a", "ab", "ab", "ab"], [2, 5]),
    ],
    ids=["brief failures", "outage", "brief recovery", "second failure"],
)
def test_only_a_lasting_change_is_reported(failing_names, expected_times_s):
    """`failing_names` has one entry per second, with one letter per failing input."""
    debouncer = HealthDebouncer()
    assert expected_times_s == [
        time_s
        for time_s, names in enumerate(failing_names)
        if debouncer.should_report(dict.fromkeys(names, f"error {time_s}"), time_s)
    ]


@pytest.mark.slow
def test_health_follows_an_input_and_an_output(stub_model_path, loud, tmp_path, monkeypatch):
    (recordings := tmp_path / "recordings").mkdir()
    flags = "--input", "app:auto", recordings, "--follow", "--hook", "false"
    with isolate_sound_environment(monkeypatch) as directory, ExitStack() as first_server:
        first_server.enter_context(run_pulseaudio(directory))
        with Daemon("--model", stub_model_path, *flags) as agent:
            wait_until(lambda: "snap-agent" in run_pactl("list", "clients"), "the connection")
            assert send_command("status")["healthy"] is True
            first_server.close()
            [outage] = agent.wait_for("health")
            assert outage["healthy"] is send_command("status")["healthy"] is False
            assert "no sound server" in outage["failures"]["app:auto"]
            with run_pulseaudio(directory):
                assert agent.wait_for("health", 2)[1]["healthy"] is True
                assert send_command("status")["healthy"] is True
                write_wav(recordings / "call.wav", loud)
                assert list(agent.wait_for("health", 3)[2]["failures"]) == ["hook"]
                assert send_command("status")["healthy"] is False
                assert agent.stop() == 0
