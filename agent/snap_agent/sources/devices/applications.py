"""app:NAME and app:auto: selects the playback streams of each call, and decides when it ends."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from snap_agent.errors import ConfigError
from snap_agent.sources.context import SourceContext, SourceOptions
from snap_agent.sources.devices.application_audio import LATENCY_S, ApplicationAudio
from snap_agent.sources.devices.server_listener import run_server_capture
from snap_agent.sources.devices.servers.connection import find_application_capture_error
from snap_agent.sources.devices.servers.state import (
    Application,
    MicrophoneStream,
    PlaybackStream,
    Scope,
    ServerState,
    SoundServer,
)
from snap_agent.sources.source import Source, ThreadSource

AUTO = "auto"
IDLE_POLL_INTERVAL_S = 0.5  # only `pause` and a stop wait for it; a change of streams does not
REOPEN_TIMEOUT_S = 1.0  # an application may close and reopen its streams to change the device
# A microphone that is reopened after this long, with only zeros played meanwhile, is a new call.
CALL_SEPARATION_S = 2.0
CALL_ROLES = frozenset({"phone", "communication"})
MEDIA_ROLES = frozenset({"video", "movie", "music"})


def open_source(name: str, options: SourceOptions) -> Source:
    """Raises ConfigError if `name` has no application, or the platform cannot record one."""
    if error_message := find_application_capture_error():
        raise ConfigError(f"{name}: {error_message}")
    if not name.partition(":")[2].strip():
        raise ConfigError(f"{name}: the application is missing. Use app:NAME or app:auto.")
    return ThreadSource(name, "live", listen_to_applications)


def listen_to_applications(context: SourceContext, name: str) -> None:
    run_server_capture(context, name, ApplicationsCapture(context, name))


class ApplicationSession:
    """Follows one application from the start of a call until `has_ended`."""

    def __init__(
        self, context: SourceContext, server: SoundServer, name: str, application: Application
    ) -> None:
        self.audio = ApplicationAudio(context, server, name, application.name)
        self.has_ended = False
        self.process_ids: set[str | None] = set()
        self._context, self._is_auto = context, name == f"app:{AUTO}"
        self._stream_indices: set[int] = set()
        self._active_time = self._microphone_time = time.monotonic()
        self._had_microphone = False

    def update_session(
        self,
        streams: Sequence[PlaybackStream],
        has_microphone: bool,
        start_times: Mapping[int, float],
    ) -> None:
        now, is_paused = time.monotonic(), self._context.paused.is_set()
        if has_microphone:
            if not self._had_microphone and self._is_new_call(now):
                self.audio.end_call()
            self._microphone_time = now
        self._had_microphone = has_microphone
        if self._is_auto:
            streams = self._select_call_streams(streams, has_microphone)
            silent_s = now - max(self.audio.last_signal_time, self._microphone_time)
            if silent_s > self._context.options.idle_s and not is_paused:
                streams = []
        self._stream_indices = {stream.index for stream in streams}
        self.process_ids |= {stream.process_id for stream in streams}
        self.audio.record_streams(streams, start_times)
        if self.audio.is_idle and not (self._is_auto or has_microphone):
            self.audio.end_call()
        if streams or has_microphone:
            self._active_time = now
        self.has_ended = now - self._active_time > REOPEN_TIMEOUT_S

    def _is_new_call(self, now: float) -> bool:
        was_silent = self.audio.last_signal_time < self._microphone_time + REOPEN_TIMEOUT_S
        return was_silent and now - self._microphone_time >= CALL_SEPARATION_S

    def _select_call_streams(
        self, streams: Sequence[PlaybackStream], has_microphone: bool
    ) -> list[PlaybackStream]:
        if not has_microphone:  # some applications mute by closing the microphone
            return [stream for stream in streams if stream.index in self._stream_indices]
        return (
            [stream for stream in streams if stream.role in CALL_ROLES]
            or [stream for stream in streams if stream.role not in MEDIA_ROLES]
            or list(streams)
        )


class ApplicationsCapture:
    def __init__(self, context: SourceContext, name: str) -> None:
        self._context, self._name = context, name
        self._requested_name = name.partition(":")[2]
        self._sessions: dict[Application, ApplicationSession] = {}
        self._start_times: dict[int, float] = {}  # monotonic, by playback stream index

    @property
    def scope(self) -> Scope:
        return "calls" if self._requested_name == AUTO and not self._sessions else "streams"

    @property
    def poll_interval_s(self) -> float:
        return LATENCY_S if self._sessions else IDLE_POLL_INTERVAL_S

    @property
    def is_failing(self) -> bool:
        return any(session.audio.is_failing for session in self._sessions.values())

    def update_capture(self, server: SoundServer, state: ServerState) -> None:
        start_time = time.monotonic() - state.detection_delay_s
        self._start_times = {
            stream.index: self._start_times.get(stream.index, start_time)
            for stream in state.playback_streams
        }
        streams_by_application = defaultdict(list)
        for stream in state.playback_streams:
            streams_by_application[stream.application].append(stream)
        for application in dict.fromkeys([*self._sessions, *streams_by_application]):
            streams, session = streams_by_application[application], self._sessions.get(application)
            process_ids = {stream.process_id for stream in streams}
            process_ids |= session.process_ids if session else set()
            has_microphone = any(
                _is_same_application(microphone, application, process_ids)
                for microphone in state.microphone_streams
            )
            if not session:
                if not self._is_selected(application, has_microphone):
                    continue
                session = ApplicationSession(self._context, server, self._name, application)
                self._sessions[application] = session
            session.update_session(streams, has_microphone, self._start_times)
            if session.has_ended:
                self._sessions.pop(application).audio.close()

    def handle_server_loss(self) -> None:
        self._start_times = {}  # a new server reuses the indices
        while self._sessions:
            self._sessions.popitem()[1].audio.close(is_cut_off=True)

    def close(self) -> None:
        for session in self._sessions.values():
            session.audio.close()

    def _is_selected(self, application: Application, has_microphone: bool) -> bool:
        if self._requested_name == AUTO:
            return has_microphone
        names = application.name, application.binary
        return any(self._requested_name.casefold() in name.casefold() for name in names)


def _is_same_application(
    microphone: MicrophoneStream, application: Application, process_ids: set[str | None]
) -> bool:
    """A process id alone is ambiguous, because each sandbox numbers its own processes."""
    return microphone.application == application or (
        microphone.process_id in process_ids - {None}
        and microphone.application.binary == application.binary
    )
