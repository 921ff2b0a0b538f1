"""Reads an audio device in a child process.

PortAudio enumerates devices only once, and both libraries can hang or abort when a device or the
sound server disappears. Restarting the process recovers from all of these.
"""

import multiprocessing
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from snap_agent.errors import InputError
from snap_agent.sources.devices.servers.pulse import NO_SERVER_MESSAGE
from snap_agent.sources.devices.servers.state import LOOPBACK_RATE
from snap_agent.units import Float32Array

CHUNK_S = 0.1
# An idle output device yields exact zeros. After IDLE_AFTER_S, only their duration is sent.
IDLE_AFTER_S, IDLE_REPORT_INTERVAL_S = 1.0, 0.5
DEVICE_RECHECK_INTERVAL_S = 1.0
OPEN_TIMEOUT_S, READ_TIMEOUT_S, RETRY_INTERVAL_S = 10.0, 3.0, 1.0
LIST_TIMEOUT_S = 30.0
NO_AUDIO_MESSAGE = "the device delivers no audio; check that it is connected"
LOOPBACK_CHANNELS = 2  # WASAPI garbles one-channel loopback
# Inputs that carry what an output plays, and so yield zeros when it is idle.
VIRTUAL_INPUT_PATTERN = re.compile(
    "blackhole|soundflower|loopback|cable output|voicemeeter|stereo mix|monitor of", re.IGNORECASE
)


@dataclass(frozen=True, slots=True)
class CapturedChunk:
    samples: Float32Array
    sample_rate: int
    follows_overflow: bool = False
    silent_s: float = 0.0  # of zeros before `samples`
    device: str | None = None  # the output device's name
    is_microphone: bool = False  # a physical one, which never yields only zeros unless muted


class SilenceCompressor:
    """Replaces the zeros of an idle output device by their duration."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._zeros_s = self._unsent_s = 0.0

    def compress_samples(self, samples: Float32Array) -> CapturedChunk | None:
        """Return the chunk for `samples` at LOOPBACK_RATE, or None if no report is due."""
        duration_s = len(samples) / LOOPBACK_RATE
        self._zeros_s = 0 if samples.any() else self._zeros_s + duration_s
        if self._zeros_s > IDLE_AFTER_S:
            samples, self._unsent_s = samples[:0], self._unsent_s + duration_s
        if not len(samples) and self._unsent_s < IDLE_REPORT_INTERVAL_S:
            return None
        silent_s, self._unsent_s = self._unsent_s, 0.0
        return CapturedChunk(samples, LOOPBACK_RATE, silent_s=silent_s, device=self._device)


@contextmanager
def start_device_process(
    produce: Callable[..., Iterator[object]], *arguments: str
) -> Iterator[Any]:
    """Run `produce(*arguments)` in a child process, which is killed when the block ends.

    Yields a connection that receives each value, and then any error's message as a str.
    """
    spawn_context = multiprocessing.get_context("spawn")
    parent_end, child_end = spawn_context.Pipe(duplex=False)
    process = spawn_context.Process(
        target=_send_values, args=(child_end, produce, arguments), daemon=True
    )
    process.start()
    child_end.close()
    try:
        with parent_end:
            yield parent_end
    finally:
        process.kill()
        process.join()
        process.close()


def capture_device(device_type: str, name: str) -> Iterator[CapturedChunk]:
    """`device_type` is "mic" or "loopback". An empty `name` selects the default device."""
    return _read_microphone(name) if device_type == "mic" else _read_loopback(name)


def list_device_names(device_type: str) -> list[str]:
    """Return the names of the "mic" or "loopback" devices. Raises InputError if unavailable."""
    result: list[str] | str = "the audio library crashed or hung; check the sound configuration"
    with start_device_process(_query_names, device_type) as connection, suppress(EOFError, OSError):
        if connection.poll(LIST_TIMEOUT_S):
            result = connection.recv()
    if isinstance(result, str):
        raise InputError(result)
    return result


def _send_values(
    parent: Any, produce: Callable[..., Iterator[object]], arguments: tuple[str, ...]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    null_descriptor = os.open(os.devnull, os.O_WRONLY)  # ALSA logs every absent card
    os.dup2(null_descriptor, 1)
    os.dup2(null_descriptor, 2)
    try:
        for value in produce(*arguments):
            parent.send(value)
    except Exception as error:  # each library has its own error types
        parent.send(str(error) or "the device stopped")


def _query_names(device_type: str) -> Iterator[list[str]]:
    if device_type == "mic":
        yield [device["name"] for device in _list_microphones()]
    else:
        yield [device.name for device in _list_monitors()]


def _read_microphone(name: str) -> Iterator[CapturedChunk]:
    devices = _list_microphones()
    sounddevice = sys.modules["sounddevice"]
    if name:
        device = devices[_match_device_name(name, [entry["name"] for entry in devices])]
    else:
        device = sounddevice.query_devices(kind="input")
    rate = int(device["default_samplerate"])
    is_microphone = not VIRTUAL_INPUT_PATTERN.search(device["name"])
    with sounddevice.InputStream(
        rate, device=device["index"], channels=1, latency="high"
    ) as stream:
        while True:
            samples, overflowed = stream.read(int(rate * CHUNK_S))
            yield CapturedChunk(samples, rate, overflowed, is_microphone=is_microphone)


def _read_loopback(name: str) -> Iterator[CapturedChunk]:
    chunk_samples = int(LOOPBACK_RATE * CHUNK_S)
    while True:
        monitor = _find_monitor(name)
        is_id_readable = sys.platform != "win32"  # WASAPI's is a GUID
        compressor = SilenceCompressor(
            monitor.id.removesuffix(".monitor") if is_id_readable else monitor.name
        )
        with monitor.recorder(LOOPBACK_RATE, LOOPBACK_CHANNELS, chunk_samples) as recorder:
            # A headset changes the default speaker, and the sound server does not move a recording.
            while _is_still_selected(monitor, name):
                deadline = time.monotonic() + DEVICE_RECHECK_INTERVAL_S
                while time.monotonic() < deadline:
                    samples = recorder.record(chunk_samples).astype("float32", copy=False)
                    if chunk := compressor.compress_samples(samples):
                        yield chunk


def _find_monitor(name: str) -> Any:
    """Match by id if possible, because two devices can have the same name."""
    monitors = _list_monitors()
    requested_name = name or sys.modules["soundcard"].default_speaker().id
    id_matches = [
        device for device in monitors if device.id in (requested_name, f"{requested_name}.monitor")
    ]
    names = [device.name.removeprefix("Monitor of ") for device in monitors]
    return (
        id_matches[0]
        if id_matches
        else monitors[_match_device_name(requested_name.removeprefix("Monitor of "), names)]
    )


def _is_still_selected(monitor: Any, name: str) -> bool:
    soundcard, speaker = sys.modules["soundcard"], monitor.id.removesuffix(".monitor")
    speakers = soundcard.all_speakers() if name else [soundcard.default_speaker()]
    return speaker in [device.id for device in speakers]


def _list_microphones() -> list[Any]:
    try:
        import sounddevice
    except OSError as error:
        raise InputError("PortAudio is missing; install it (apt install libportaudio2)") from error
    devices = [device for device in sounddevice.query_devices() if device["max_input_channels"]]
    if not devices:
        raise InputError("there is no microphone; plug one in, or start the sound server")
    return devices


def _list_monitors() -> list[Any]:
    if sys.platform == "darwin":
        raise InputError("macOS has no loopback; install BlackHole, and use mic:BlackHole")
    try:
        import soundcard
    except (OSError, AssertionError) as error:
        raise InputError(NO_SERVER_MESSAGE) from error
    return [
        device for device in soundcard.all_microphones(include_loopback=True) if device.isloopback
    ]


def _match_device_name(requested_name: str, names: Sequence[str]) -> int:
    if requested_name in names:
        return names.index(requested_name)
    # Windows lists a device once for each of its sound APIs, under the same name.
    matches = {name for name in names if requested_name.casefold() in name.casefold()}
    if len(matches) != 1:
        candidates = ", ".join(map(repr, sorted(matches or set(names))))
        raise InputError(
            f"{requested_name!r} matches {len(matches)} devices; use one of: {candidates}"
        )
    return names.index(matches.pop())
