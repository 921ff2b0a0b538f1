"""Lists the devices and streams of PulseAudio or pipewire-pulse, and waits for changes."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from snap_agent.errors import InputError
from snap_agent.sources.devices.servers.state import (
    Application,
    MicrophoneStream,
    OutputDevice,
    PlaybackStream,
    Recorder,
    Scope,
    ServerState,
    SoundServer,
)

CLIENT_NAME = "snap-agent"
NO_SERVER_MESSAGE = "no sound server answers; start PulseAudio or pipewire-pulse"
RECHECK_INTERVAL_S = 1.0  # pipewire-pulse does not announce every move of a stream
# Names that a toolkit gives to every program that is built on it.
TOOLKIT_NAMES = frozenset({"Chromium", "WEBRTC VoiceEngine"})


class PulseServer:
    def __init__(self, client: Any, stop_listening: type[Exception]) -> None:
        self._client, self._stop_listening = client, stop_listening
        self._state, self._is_stale = ServerState(), True
        self._query_time = 0.0
        client.event_callback_set(self._on_change)
        client.event_mask_set("server", "sink", "source", "sink_input", "source_output")

    def poll_state(self, timeout_s: float, scope: Scope) -> ServerState:
        if not self._is_stale:
            self._client.event_listen(timeout_s)
        is_recheck_due = time.monotonic() > self._query_time + RECHECK_INTERVAL_S
        if self._is_stale or (
            is_recheck_due and scope == "streams" and self._state.playback_streams
        ):
            self._is_stale, self._query_time = False, time.monotonic()
            self._state = self._query_state()
        return self._state

    def open_recorder(
        self, device: OutputDevice, channels: int, latency_s: float, stream_index: int | None = None
    ) -> Recorder:
        from snap_agent.sources.devices.servers.pulse_recorder import MonitorRecorder

        return MonitorRecorder(self._client._ctx, device, channels, latency_s, stream_index)

    def _on_change(self, event: object) -> None:
        self._is_stale = True
        raise self._stop_listening

    def _query_state(self) -> ServerState:
        client = self._client
        default_name = client.server_info().default_sink_name
        devices = {
            sink.index: OutputDevice(
                sink.index,
                sink.name,
                sink.monitor_source_name,
                is_default=sink.name == default_name,
                is_filter="device.master_device" in sink.proplist,
            )
            for sink in client.sink_list()
        }
        microphone_indices = {
            source.index for source in client.source_list() if not source.monitor_of_sink_name
        }
        playback_streams = tuple(
            PlaybackStream(
                stream.index,
                *_identify_owner(stream.proplist),
                devices.get(stream.sink),
                stream.proplist.get("media.role", "").lower(),
            )
            for stream in client.sink_input_list()
            if _is_from_application(stream.proplist)
        )
        microphone_streams = tuple(
            MicrophoneStream(*_identify_owner(stream.proplist))
            for stream in client.source_output_list()
            if stream.source in microphone_indices
            and not stream.corked
            and _is_from_application(stream.proplist)
        )
        return ServerState(tuple(devices.values()), playback_streams, microphone_streams)


@contextmanager
def connect_to_pulse() -> Iterator[SoundServer]:
    try:
        import pulsectl
    except OSError as error:  # libpulse is not installed
        raise InputError(NO_SERVER_MESSAGE) from error
    try:
        with pulsectl.Pulse(CLIENT_NAME, connect=False) as client:
            client.connect(autospawn=False)  # with `timeout`, pulsectl waits for all of it
            yield PulseServer(client, pulsectl.PulseLoopStop)
    except (
        pulsectl.PulseError,
        pulsectl.PulseDisconnected,
        pulsectl._pulsectl.pa.CallError,  # a request on a connection that has just closed
    ) as error:
        raise InputError(NO_SERVER_MESSAGE) from error


def identify_application(properties: Mapping[str, str]) -> Application:
    """Return the application that owns a stream with these PulseAudio `properties`."""
    binary = properties.get("application.process.binary", "")
    name = properties.get("application.name", "").removesuffix(" input")  # Chrome's recording
    name = re.sub(r"^(?:ALSA plug-in|PipeWire ALSA) \[(.+)\]$", r"\1", name)
    return Application((binary or name) if not name or name in TOOLKIT_NAMES else name, binary)


def _identify_owner(properties: Mapping[str, str]) -> tuple[Application, str | None]:
    return identify_application(properties), properties.get("application.process.id")


def _is_from_application(properties: Mapping[str, str]) -> bool:
    """Return False for the agent's streams and the server's own, such as an echo canceller's."""
    name = identify_application(properties).name
    return name not in ("", CLIENT_NAME) and "node.link-group" not in properties
