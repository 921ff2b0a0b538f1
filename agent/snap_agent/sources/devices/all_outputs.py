"""`loopback` without a name: one stream for each output device."""

import time

from snap_agent.sources.context import SourceContext
from snap_agent.sources.devices.call_tracker import CallTracker
from snap_agent.sources.devices.capture_process import (
    CHUNK_S,
    LOOPBACK_CHANNELS,
    NO_AUDIO_MESSAGE,
    OPEN_TIMEOUT_S,
    READ_TIMEOUT_S,
    RETRY_INTERVAL_S,
    SilenceCompressor,
)
from snap_agent.sources.devices.server_listener import run_server_capture
from snap_agent.sources.devices.servers.state import (
    OutputDevice,
    Recorder,
    Scope,
    ServerState,
    SoundServer,
)


def listen_to_all_outputs(context: SourceContext, name: str) -> None:
    run_server_capture(context, name, AllOutputsCapture(context, name))


class DeviceCapture:
    """Records one output device, and restarts the recorder when it ends or stalls."""

    def __init__(self, context: SourceContext, name: str, device_name: str) -> None:
        self.tracker, self.is_failing = CallTracker(context, name), False
        self._context, self._name = context, name
        self._compressor = SilenceCompressor(device_name)
        self._recorder: Recorder | None = None
        self._deadline = self._retry_time = 0.0

    def update_capture(self, server: SoundServer, device: OutputDevice) -> None:
        now = time.monotonic()
        is_paused = self._context.paused.is_set()
        if is_paused or (self._recorder and self._recorder.device.index != device.index):
            self.stop_recording()
        if is_paused:
            self.tracker.pause_capture()
        elif self._recorder:
            self._read_audio(self._recorder, now)
        elif now >= self._retry_time:
            self._recorder = server.open_recorder(device, LOOPBACK_CHANNELS, CHUNK_S)
            self._deadline = now + OPEN_TIMEOUT_S

    def stop_recording(self) -> None:
        if self._recorder:
            self._recorder.close()
        self._recorder = None

    def close(self) -> None:
        self.stop_recording()
        self.tracker.close()

    def _read_audio(self, recorder: Recorder, now: float) -> None:
        if len(samples := recorder.read_samples()):
            self.is_failing, self._deadline = False, now + READ_TIMEOUT_S
            if chunk := self._compressor.compress_samples(samples):
                self.tracker.on_audio(chunk)
        elif recorder.has_ended or now > self._deadline:
            self.stop_recording()
            self._retry_time = now + RETRY_INTERVAL_S
            self.tracker.record_device_loss()
            # A recorder also ends just before its device or the server is reported as gone.
            if not (recorder.has_ended and recorder.has_received_audio) and not self.is_failing:
                self.is_failing = True
                message = f"{recorder.device.name}: {NO_AUDIO_MESSAGE}"
                self._context.report_outage(self._name, message)


class AllOutputsCapture:
    poll_interval_s = CHUNK_S
    scope: Scope = "devices"

    def __init__(self, context: SourceContext, name: str) -> None:
        self._context, self._name = context, name
        self._captures: dict[str, DeviceCapture] = {}  # by monitor name

    @property
    def is_failing(self) -> bool:
        return any(capture.is_failing for capture in self._captures.values())

    def update_capture(self, server: SoundServer, state: ServerState) -> None:
        devices = {device.monitor_name: device for device in state.devices if not device.is_filter}
        # Unread audio is discarded: PulseAudio moves such a recording to the microphone.
        for key in self._captures.keys() - devices.keys():
            self._captures.pop(key).close()
        for key, device in devices.items():
            if key not in self._captures:
                self._captures[key] = DeviceCapture(self._context, self._name, device.name)
            capture = self._captures[key]
            capture.tracker.waits_for_signal = not device.is_default
            capture.update_capture(server, device)

    def handle_server_loss(self) -> None:
        for capture in self._captures.values():
            capture.stop_recording()
            capture.tracker.record_device_loss()

    def close(self) -> None:
        for capture in self._captures.values():
            capture.close()
