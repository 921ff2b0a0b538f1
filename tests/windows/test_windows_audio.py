"""`loopback` and `app:auto` on Wine's WASAPI, whose outputs are those of a real PulseAudio."""

import os
import sys
import winreg
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import soundfile

from snap_agent.sources.devices.servers import wasapi, wasapi_capture

SCRIPT = Path(__file__).with_name("agent_with_fake_sessions.py")


@contextmanager
def play_on_headset(wav):
    import sounddevice  # after comtypes, because PortAudio would choose another COM apartment

    devices = sounddevice.query_devices()
    index = next(device["index"] for device in devices if device["name"] == "headset")
    sounddevice.play(*soundfile.read(wav), device=index, loop=True)
    try:
        yield
    finally:
        sounddevice.stop()


def test_every_output_and_each_call_are_captured(start_agent, speech_wav, directory):
    command = sys.executable, SCRIPT, directory
    agent = start_agent("--input", "loopback", "app:auto", command=command)
    playback, microphone = (directory / f"{os.getpid()}.{use}" for use in ("plays", "records"))
    playback.touch()
    with play_on_headset(speech_wav):
        agent.wait_for("alert", input="loopback", device="headset")
        assert not any(event.get("input") == "app:auto" for event in agent.events)
        microphone.touch()
        agent.wait_for("alert", input="app:auto", device="headset")
    playback.unlink()
    microphone.unlink()
    assert agent.wait_for("summary", input="app:auto")["verdict"] == "synthetic"
    assert not any(event["event"] == "error" for event in agent.events)


def test_process_capture_never_falls_back_to_the_whole_output():
    """The real proc-tap, on a Windows build without process loopback."""
    with pytest.raises(RuntimeError):
        wasapi_capture.start_process_capture(os.getpid())


def test_each_use_of_the_microphone_ends_the_wait():
    key_path = rf"{wasapi.MICROPHONE_USAGE_KEY}\NonPackaged\snap-agent-test"
    with (
        winreg.CreateKey(winreg.HKEY_CURRENT_USER, key_path) as key,
        closing(wasapi.MicrophoneUsageWatcher()) as watcher,
    ):
        for start_time in 1, 2:
            assert not watcher.wait_for_change(0)
            winreg.SetValueEx(key, "LastUsedTimeStart", 0, winreg.REG_QWORD, start_time)
            assert watcher.wait_for_change(60)
    winreg.DeleteKey(winreg.HKEY_CURRENT_USER, key_path)
