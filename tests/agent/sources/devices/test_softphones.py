"""Capture from a real sound server, and real SIP calls."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest

from helpers.live import send_command
from helpers.softphones import configure_baresip
from helpers.sound_servers import isolate_sound_environment, run_pulseaudio
from helpers.support import (
    ROOT,
    Daemon,
    filter_by_name,
    find_executable,
    find_free_port,
    get_root_prefix,
    require_dependency,
    run_agent,
    run_command,
    run_in_background,
    wait_until,
    write_wav,
)
from snap_agent.sources.devices.capture_process import READ_TIMEOUT_S

PRINT_MICROPHONES_SCRIPT = """
import sounddevice
for device in sounddevice.query_devices():
    if device["max_input_channels"]:
        print(device["name"])
"""

pytestmark = pytest.mark.slow


@pytest.fixture
def tmp_path(tmp_path_factory):
    """A short path, because baresip truncates that of a recording to 127 characters."""
    return tmp_path_factory.mktemp("sip")


@pytest.fixture
def start_agent(stub_model_path):
    return lambda *arguments: Daemon("--model", stub_model_path, *arguments)


@pytest.fixture
def loud_wav(loud, tmp_path):
    return write_wav(tmp_path / "loud.wav", loud)


@pytest.fixture
def quiet_wav(quiet, tmp_path):
    """Offset from `loud_wav`, which has the same speech, so that it is not taken for an echo."""
    return write_wav(tmp_path / "quiet.wav", np.roll(quiet, -160_000))


@pytest.fixture
def start_pulseaudio(monkeypatch):
    """Returns a context manager that runs a private PulseAudio with one null sink."""
    with isolate_sound_environment(monkeypatch) as directory:
        yield lambda: run_pulseaudio(directory)


def list_microphones():
    """Return PortAudio's input devices: none without PortAudio or ALSA's PulseAudio plugin."""
    command = [sys.executable, "-c", PRINT_MICROPHONES_SCRIPT]
    return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()


@pytest.mark.parametrize("source", ["mic", "loopback"])
def test_capture_resumes_after_sound_server_restart(
    start_pulseaudio, start_agent, loud_wav, source
):
    with ExitStack() as first_server:
        first_server.enter_context(start_pulseaudio())
        if source == "mic":
            require_dependency(list_microphones(), "libportaudio2 and libasound2-plugins")
        with start_agent("--input", source) as agent:
            if source == "mic":
                assert "only zeros" in agent.wait_for("error")[0]["message"]
            agent.wait_for("start")
            with run_in_background("paplay", "--latency-msec=100", loud_wav):
                agent.wait_for("alert")
                first_server.close()
            [first_summary] = agent.wait_for("summary")
            assert agent.wait_for("gap")[-1]["reason"] == "device lost"
            with start_pulseaudio(), run_in_background("paplay", "--latency-msec=100", loud_wav):
                agent.wait_for("alert", first_summary["alerts"] + 1)
                assert agent.stop() == 0
    gaps = filter_by_name(agent.events, "gap")
    outage_streams = {gap["stream"] for gap in gaps if gap["reason"] == "device lost"}
    assert outage_streams == {first_summary["stream"]}


def test_silence_separates_callers(start_pulseaudio, start_agent, loud, quiet, tmp_path):
    config_path = tmp_path / "config.yaml"
    config_path.write_text("idle_s: 1.5\n")
    with (
        start_pulseaudio(),
        start_agent("--input", "loopback:null", "--config", config_path) as agent,
    ):
        agent.wait_for("start")
        for count, samples in enumerate([loud, quiet], 1):
            wav = write_wav(tmp_path / "a.wav", samples[:56_000])
            subprocess.run(["paplay", "--latency-msec=100", wav], check=True)
            summaries = agent.wait_for("summary", count)
    assert [summary["verdict"] for summary in summaries] == ["synthetic", "not_detected"]


@pytest.mark.parametrize("has_alsa_device", [True, False])
def test_devices_are_listed_and_a_wrong_name_lists_them_too(
    start_pulseaudio, stub_model_path, has_alsa_device
):
    if not has_alsa_device:
        Path(os.environ["ALSA_CONFIG_PATH"]).write_text("pcm.default.type missing_plugin\n")
    with start_pulseaudio():
        microphones = list_microphones()
        listing = run_command("--list-devices")
        result = run_agent("--model", stub_model_path, "--input", "loopback:headset")
    expected_lines = [*(f"mic:{name}" for name in microphones), "loopback:Monitor of Null Output"]
    assert (listing.returncode, listing.stdout.splitlines()) == (0, expected_lines)
    assert ("snap-agent: mic: " in listing.stderr) == (not microphones)
    assert has_alsa_device or not microphones
    assert result.returncode == 1
    assert "'Null Output'" in result.stderr


def test_device_listing_survives_a_portaudio_abort(start_pulseaudio):
    Path(os.environ["ALSA_CONFIG_PATH"]).write_text("")
    with start_pulseaudio():
        listing = run_command("--list-devices")
    assert (listing.returncode, listing.stdout) == (0, "loopback:Monitor of Null Output\n")
    assert listing.stderr.startswith("snap-agent: mic: ")


@pytest.mark.usefixtures("detector")
def test_check_reports_model_and_devices(start_pulseaudio):
    with start_pulseaudio():
        output = run_command("--check").stdout
    subjects = [line.split()[1] for line in output.splitlines()[:6]]
    assert subjects == ["setting", "model", "provider", "speed", "mic", "loopback"]
    assert "of which 10 are clones" in " ".join(output.split())


def test_missing_portaudio_fails_only_the_microphone(stub_model_path, loud_wav, tmp_path):
    (tmp_path / "sounddevice.py").write_text("raise OSError('PortAudio library not found')")
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path}
    result = run_agent("--model", stub_model_path, "--input", "mic", loud_wav, env=environment)
    assert "libportaudio2" in filter_by_name(result.events, "error")[0]["message"]
    assert filter_by_name(result.events, "alert")


def test_followed_sip_call_alerts_only_on_the_synthetic_leg(
    start_agent, quiet_wav, loud_wav, tmp_path
):
    analyst_address = configure_baresip(tmp_path / "analyst", quiet_wav)
    configure_baresip(tmp_path / "caller", loud_wav)
    config_path = tmp_path / "config.yaml"
    config_path.write_text("idle_s: 3\n")
    flags = "--follow", "--input", tmp_path / "analyst/recordings", "--config", config_path
    with (
        run_in_background("baresip", "-f", tmp_path / "analyst") as softphone,
        start_agent(*flags) as agent,
    ):
        dial = "-e", f"/dial {analyst_address}"
        with run_in_background("baresip", "-f", tmp_path / "caller", *dial):
            recording = Path(agent.wait_for("alert")[0]["input"])
            size_at_alert = recording.stat().st_size
            wait_until(lambda: recording.stat().st_size > size_at_alert, "the call to continue")
            agent.wait_for("score", 4)
            softphone.terminate()
        summaries = agent.wait_for("summary", 2)
    verdicts = {summary["input"][-7:]: summary["verdict"] for summary in summaries}
    assert verdicts == {"dec.wav": "synthetic", "enc.wav": "not_detected"}


def test_loopback_captures_a_reconnected_headset(start_pulseaudio, start_agent, loud_wav):
    """The two sinks have the same description, as two headsets of one model do."""
    pactl = find_executable("pactl")
    load_headset = [pactl, "load-module", "module-null-sink", "sink_name=headset", "norewinds=1"]
    with start_pulseaudio(), start_agent("--input", "loopback") as agent:
        agent.wait_for("start")
        time.sleep(READ_TIMEOUT_S + 1.5)  # an idle speaker is not an error
        for call_id in "1", "2":  # connected, disconnected and connected again
            module_index = subprocess.check_output(load_headset).strip()
            subprocess.run([pactl, "set-default-sink", "headset"], check=True)
            assert call_id == "2" or not filter_by_name(agent.events, "error")
            send_command("call start", call_id)
            with run_in_background("paplay", "--latency-msec=100", "-d", "headset", loud_wav):
                wait_until(
                    lambda call_id=call_id: agent.wait_for("alert")[-1].get("call_id") == call_id,
                    f"an alert in call {call_id}",
                )
            subprocess.run([pactl, "unload-module", module_index], check=True)


def test_pause_closes_the_device(start_pulseaudio, start_agent):
    def count_recording_streams():
        output = subprocess.check_output(["pactl", "list", "short", "source-outputs"])
        return len(output.splitlines())

    with start_pulseaudio(), start_agent("--input", "loopback") as agent:
        agent.wait_for("start")
        assert count_recording_streams() == 1
        send_command("pause")
        wait_until(lambda: count_recording_streams() == 0, "the device to close")
        send_command("resume")
        assert agent.wait_for("skipped")[0]["reason"] == "paused"
    assert not filter_by_name(agent.events, "gap") + filter_by_name(agent.events, "error")


def get_sip_user(event):
    return event.get("call_id", "").removeprefix("sip:").partition("@")[0]


def wait_for_call_event(agent, name, sip_user, count=1):
    wait_until(
        lambda: (
            list(map(get_sip_user, filter_by_name(agent.events, name))).count(sip_user) >= count
        ),
        f"{count} {name} event(s) of {sip_user}",
    )


def test_baresip_recipe_in_the_docs(
    start_pulseaudio, start_agent, quiet_wav, loud_wav, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    page, control_port = (ROOT / "docs/softphones.md").read_text(), str(find_free_port())
    recipe = page.partition("### baresip")[2].replace("4444", control_port)
    config, script = re.findall(r"```\w*\n(.*?)```", recipe, re.DOTALL)[:2]
    address = configure_baresip(
        tmp_path / "analyst",
        quiet_wav,
        player="alsa,default",
        extra_config=f"module alsa.so\n{config}",
    )
    history_path = tmp_path / "h.db"
    with (
        start_pulseaudio(),
        start_agent("--input", "loopback", "--history", history_path) as agent,
        run_in_background("baresip", "-f", tmp_path / "analyst") as softphone,
    ):
        wait_until(lambda: psutil.Process(softphone.pid).net_connections("tcp")[2:], "baresip")
        with run_in_background(sys.executable, "-c", script):
            for name, wav in {"clone": loud_wav, "person": quiet_wav}.items():  # back to back
                configure_baresip(tmp_path / name, wav)
                dial = "-e", f"/dial {address}"
                with run_in_background("baresip", "-f", tmp_path / name, *dial) as caller:
                    wait_for_call_event(agent, "score", name, count=2)
                    caller.terminate()  # which hangs up
                    wait_for_call_event(agent, "summary", name)
    rows = map(json.loads, run_command("history", "--history", history_path).stdout.splitlines())
    # Speech that precedes `call start` belongs to a stream without a call id.
    verdicts = [(get_sip_user(row), row["verdict"]) for row in rows if get_sip_user(row)]
    assert verdicts == [("clone", "synthetic"), ("person", "not_detected")]
    assert set(map(get_sip_user, filter_by_name(agent.events, "alert"))) - {""} == {"clone"}


def test_captured_sip_call_has_the_verdicts_of_its_recordings(
    stub_model_path, quiet_wav, loud_wav, tmp_path
):
    # Only root can signal tcpdump, so a root shell ends it when its standard input closes.
    as_root = *get_root_prefix("to capture on loopback"), "sh", "-c", '"$@" & read _; kill $!', "sh"
    port_config = "rtp_ports 47000-47100\n"
    address = configure_baresip(tmp_path / "analyst", quiet_wav, extra_config=port_config)
    configure_baresip(tmp_path / "caller", loud_wav, duration_s=4, extra_config=port_config)
    capture_filter = f"port {address.rpartition(':')[2]} or portrange 47000-47100"
    tcpdump = "tcpdump", "-i", "lo", "-U", "--immediate-mode", "-w", "-", capture_filter
    capture_path, log_path = tmp_path / "call.pcap", tmp_path / "tcpdump.log"
    with (
        capture_path.open("wb") as capture_file,
        log_path.open("wb") as log_file,
        subprocess.Popen(
            [*as_root, *tcpdump], stdin=subprocess.PIPE, stdout=capture_file, stderr=log_file
        ),
        run_in_background("baresip", "-f", tmp_path / "analyst"),
    ):
        wait_until(lambda: "listening on" in log_path.read_text(), "tcpdump")
        with run_in_background("baresip", "-f", tmp_path / "caller", "-e", f"/dial {address}"):
            wait_until(lambda: b"BYE sip:" in capture_path.read_bytes(), "the end of the call")
    inputs = capture_path, tmp_path / "analyst/recordings"
    result = run_agent("--model", stub_model_path, "--input", *inputs)
    summaries = {
        summary.get("track") or summary["input"][-7:]: summary
        for summary in filter_by_name(result.events, "summary")
    }
    caller = summaries["caller"]
    assert caller["call_id"] == summaries["callee"]["call_id"]
    assert (caller["caller"], caller["callee"], result.returncode) == ("caller", "analyst", 0)
    assert {name: summary["verdict"] for name, summary in summaries.items()} == {
        "caller": "synthetic",
        "callee": "not_detected",
        "dec.wav": "synthetic",
        "enc.wav": "not_detected",
    }
