"""Private sound servers with two outputs, `desk` (the default) and `headset`, and a microphone."""

import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from helpers.support import find_executable, run_in_background, wait_until

SERVER_TYPES = "pulseaudio", "pipewire"


def run_pactl(*arguments):
    command = [find_executable("pactl"), *map(str, arguments)]
    return subprocess.check_output(command, text=True).strip()


def list_indices(object_type):
    """Return the indices of the server's "sink-inputs", "source-outputs" and so on."""
    return [line.split()[0] for line in run_pactl("list", "short", object_type).splitlines()]


def add_output(name):
    """Return the index of the module that provides the new output `name`."""
    index = run_pactl("load-module", "module-null-sink", f"sink_name={name}", "norewinds=1")
    wait_until(lambda: name in run_pactl("list", "short", "sinks"), f"the output {name}")
    return index


@contextmanager
def isolate_sound_environment(monkeypatch):
    """Point every sound client and server at a temporary directory, and yield it."""
    with tempfile.TemporaryDirectory() as directory:  # short enough for a socket path
        for name in "PULSE_STATE_PATH", "PIPEWIRE_RUNTIME_DIR", "XDG_STATE_HOME":
            monkeypatch.setenv(name, directory)
        Path(directory, "pulse").mkdir(0o700)
        monkeypatch.setenv("PULSE_RUNTIME_PATH", f"{directory}/pulse")
        monkeypatch.setenv("PULSE_SERVER", f"unix:{directory}/pulse/native")
        for bus in "SESSION", "SYSTEM":
            monkeypatch.setenv(f"DBUS_{bus}_BUS_ADDRESS", f"unix:path={directory}/bus")
        Path(directory, "alsa.conf").write_text("pcm.default.type pulse\nctl.default.type pulse\n")
        monkeypatch.setenv("ALSA_CONFIG_PATH", f"{directory}/alsa.conf")
        yield Path(directory)


def wait_for_server():
    command = [find_executable("pactl"), "info"]
    wait_until(lambda: not subprocess.run(command, capture_output=True).returncode, "the server")


@contextmanager
def run_pulseaudio(directory):
    """Run PulseAudio with only the output `desk`."""
    with run_in_background(
        *("pulseaudio", "-n", "--exit-idle-time=-1", "--use-pid-file=no"),
        *("-L", "module-null-sink sink_name=desk norewinds=1"),
        *("-L", f"module-native-protocol-unix auth-anonymous=1 socket={directory}/pulse/native"),
    ):
        wait_for_server()
        yield


@contextmanager
def run_pipewire(directory):
    """Run PipeWire, WirePlumber and pipewire-pulse with only the output `desk`."""
    with ExitStack() as stack:
        bus_command = "dbus-daemon", "--session", f"--address=unix:path={directory}/bus"
        for socket_name, command in {"bus": bus_command, "pipewire-0": ["pipewire"]}.items():
            (directory / socket_name).unlink(missing_ok=True)
            stack.enter_context(run_in_background(*command))
            wait_until((directory / socket_name).exists, command[0])
        stack.enter_context(run_in_background("wireplumber"))
        stack.enter_context(run_in_background("pipewire-pulse"))
        wait_for_server()
        add_output("desk")
        wait_until(lambda: run_pactl("get-default-sink") == "desk", "WirePlumber")
        yield


@contextmanager
def run_desktop_server(server_type, directory):
    is_pipewire = server_type == "pipewire"
    with (run_pipewire if is_pipewire else run_pulseaudio)(directory):
        run_pactl("set-default-sink", "desk")
        add_output("headset")
        if is_pipewire:
            source_class = "media.class=Audio/Source/Virtual"
            run_pactl("load-module", "module-null-sink", "sink_name=microphone", source_class)
        else:
            run_pactl("load-module", "module-null-source", "source_name=microphone")
        wait_until(lambda: "microphone" in run_pactl("list", "short", "sources"), "the microphone")
        run_pactl("set-default-source", "microphone")
        yield


def play_audio(application, wav, device="headset"):
    """Return a context manager in which `application` plays `wav`."""
    options = f"--client-name={application}", f"--device={device}", "--latency-msec=200"
    return run_in_background("paplay", *options, wav)


def hold_microphone(application):
    options = f"--client-name={application}", "--device=microphone", "--latency-msec=200"
    return run_in_background("parec", *options)
