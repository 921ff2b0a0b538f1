"""Lists the audio endpoints and sessions of Windows by polling. Importable only on Windows."""

import ctypes
import math
import sys
import time
import winreg
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from ctypes import wintypes
from dataclasses import replace
from typing import Any

from snap_agent.errors import InputError
from snap_agent.sources.devices.servers.state import (
    OutputDevice,
    Recorder,
    Scope,
    ServerState,
    SoundServer,
)
from snap_agent.sources.devices.servers.wasapi_capture import open_wasapi_recorder
from snap_agent.sources.devices.servers.wasapi_com import (
    COM_ERRORS,
    IAudioSessionControl2,
    IAudioSessionManager2,
    activate_interface,
    create_enumerator,
    read_friendly_name,
)
from snap_agent.sources.devices.servers.windows_sessions import SessionOwners

assert sys.platform == "win32"


RENDER, CAPTURE = 0, 1  # EDataFlow
COMMUNICATIONS_ROLE = 2  # ERole
ACTIVE = 1  # both DEVICE_STATE_ACTIVE and AudioSessionStateActive
QUERY_INTERVAL_S, CALL_START_QUERY_INTERVAL_S = 0.5, 0.05
CALL_START_S = 3.0  # after a microphone opens, its playback stream is expected within this time
MICROPHONE_USAGE_KEY = (
    r"Software\Microsoft\Windows\CurrentVersion\CapabilityAccessManager\ConsentStore\microphone"
)


class MicrophoneUsageWatcher:
    """Windows logs each use of a microphone in the registry, which signals a call without polling.

    The key is undocumented, so a change is only a reason to query the sessions early.
    """

    def __init__(self) -> None:
        self._event = wintypes.HANDLE(ctypes.windll.kernel32.CreateEventW(None, 0, 0, None))
        self._key: winreg.HKEYType | None = None
        with suppress(OSError):
            self._key = winreg.OpenKey(winreg.HKEY_CURRENT_USER, MICROPHONE_USAGE_KEY)
        self._request_notification()

    def wait_for_change(self, timeout_s: float) -> bool:
        if ctypes.windll.kernel32.WaitForSingleObject(self._event, math.ceil(timeout_s * 1000)):
            return False
        self._request_notification()
        return True

    def close(self) -> None:
        if self._key:
            self._key.Close()
        ctypes.windll.kernel32.CloseHandle(self._event)

    def _request_notification(self) -> None:
        if self._key:
            changes = winreg.REG_NOTIFY_CHANGE_NAME | winreg.REG_NOTIFY_CHANGE_LAST_SET
            ctypes.windll.advapi32.RegNotifyChangeKeyValue(
                wintypes.HANDLE(int(self._key)), True, changes, self._event, True
            )


class WasapiServer:
    def __init__(self, watcher: MicrophoneUsageWatcher) -> None:
        self._enumerator, self._watcher = create_enumerator(), watcher
        self._owners, self._state = SessionOwners(), ServerState()
        self._device_names: dict[str, str] = {}  # by endpoint id
        self._query_time = self._call_start_time = -math.inf

    def poll_state(self, timeout_s: float, scope: Scope) -> ServerState:
        is_call_starting = time.monotonic() < self._call_start_time + CALL_START_S
        interval_s = CALL_START_QUERY_INTERVAL_S if is_call_starting else QUERY_INTERVAL_S
        remaining_s = max(self._query_time + interval_s - time.monotonic(), 0)
        if has_changed := self._watcher.wait_for_change(min(timeout_s, remaining_s)):
            self._call_start_time = time.monotonic()
        if has_changed or remaining_s <= timeout_s:
            previous_time, self._query_time = self._query_time, time.monotonic()
            state = self._query_state(scope)
            if set(state.microphone_streams) - set(self._state.microphone_streams):
                self._call_start_time = self._query_time
            delay_s = min(self._query_time - previous_time, QUERY_INTERVAL_S)
            self._state = replace(state, detection_delay_s=delay_s)
        return self._state

    def open_recorder(
        self, device: OutputDevice, channels: int, latency_s: float, stream_index: int | None = None
    ) -> Recorder:
        return open_wasapi_recorder(device, channels, stream_index)

    def _query_state(self, scope: Scope) -> ServerState:
        inputs = [] if scope == "devices" else self._list_endpoints(CAPTURE)
        recording_ids = [pid for endpoint in inputs for pid in list_active_process_ids(endpoint)]
        if scope == "calls" and not recording_ids:
            return ServerState()
        default_id = None
        with suppress(*COM_ERRORS):  # there is no output device
            default_id = self._enumerator.GetDefaultAudioEndpoint(
                RENDER, COMMUNICATIONS_ROLE
            ).GetId()
        devices, playing_devices = [], dict[int, OutputDevice]()
        for endpoint in self._list_endpoints(RENDER):
            devices.append(device := self._describe_endpoint(endpoint, default_id))
            if scope != "devices":
                playing_devices |= dict.fromkeys(list_active_process_ids(endpoint), device)
        streams = self._owners.identify_streams(playing_devices, recording_ids)
        return ServerState(tuple(devices), *streams)

    def _list_endpoints(self, data_flow: int) -> list[Any]:
        collection = self._enumerator.EnumAudioEndpoints(data_flow, ACTIVE)
        return [collection.Item(index) for index in range(collection.GetCount())]

    def _describe_endpoint(self, endpoint: Any, default_id: str | None) -> OutputDevice:
        if (endpoint_id := endpoint.GetId()) not in self._device_names:
            self._device_names[endpoint_id] = read_friendly_name(endpoint) or endpoint_id
        name = self._device_names[endpoint_id]
        return OutputDevice(0, name, endpoint_id, is_default=endpoint_id == default_id)


def list_active_process_ids(endpoint: Any) -> list[int]:
    """Return the processes that have a running stream on the IMMDevice `endpoint`."""
    try:
        sessions = activate_interface(endpoint, IAudioSessionManager2).GetSessionEnumerator()
        return [
            session.QueryInterface(IAudioSessionControl2).GetProcessId()
            for session in map(sessions.GetSession, range(sessions.GetCount()))
            if session.GetState() == ACTIVE
        ]
    except COM_ERRORS:
        if endpoint.GetState() == ACTIVE:
            raise
        return []  # it was unplugged after it was listed


@contextmanager
def connect_to_wasapi() -> Iterator[SoundServer]:
    try:
        with closing(MicrophoneUsageWatcher()) as watcher:
            yield WasapiServer(watcher)
    except COM_ERRORS as error:
        raise InputError(f"Windows Audio does not answer; start that service ({error})") from error
