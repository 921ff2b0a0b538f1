"""What a sound server reports, and the interfaces that each platform implements."""

from dataclasses import dataclass
from typing import Literal, Protocol

from snap_agent.units import Float32Array

LOOPBACK_RATE = 48_000  # the sound server resamples

# The part of the state that a caller needs. "calls" needs playback streams only while some
# application holds a microphone. A server may report more.
Scope = Literal["devices", "calls", "streams"]


@dataclass(frozen=True)
class Application:
    name: str
    binary: str


@dataclass(frozen=True)
class OutputDevice:
    index: int  # on PulseAudio, a reconnected device has the same name and a new index
    name: str
    monitor_name: str  # what a recorder opens; unique
    is_default: bool = False
    is_filter: bool = False  # it passes its audio on to another output device


@dataclass(frozen=True)
class PlaybackStream:
    index: int  # on Windows, the process id
    application: Application
    process_id: str | None
    device: OutputDevice | None  # None while the stream is being moved
    role: str = ""


@dataclass(frozen=True)
class MicrophoneStream:
    application: Application
    process_id: str | None


@dataclass(frozen=True)
class ServerState:
    devices: tuple[OutputDevice, ...] = ()
    playback_streams: tuple[PlaybackStream, ...] = ()
    microphone_streams: tuple[MicrophoneStream, ...] = ()  # muted ones too, but not corked ones
    detection_delay_s: float = 0.0  # a new stream may have existed for this long already


class Recorder(Protocol):
    """Records an output device or one playback stream, without rerouting it."""

    device: OutputDevice
    has_ended: bool  # as of the latest `read_samples`; also if it could not start
    has_received_audio: bool

    def read_samples(self) -> Float32Array:
        """Return the new audio, as [samples, channels] at LOOPBACK_RATE. Never blocks."""

    def close(self) -> None: ...


class SoundServer(Protocol):
    def poll_state(self, timeout_s: float, scope: Scope) -> ServerState:
        """Return the current state, as soon as it changes or else after at most `timeout_s`."""

    def open_recorder(
        self, device: OutputDevice, channels: int, latency_s: float, stream_index: int | None = None
    ) -> Recorder:
        """Start recording `device`, or only the playback stream with `stream_index`."""
