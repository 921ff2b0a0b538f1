"""Opens the WASAPI loopback of an output device or of a process. Importable only on Windows."""

import ctypes
from functools import partial

from snap_agent.sources.devices.servers.packet_recorder import (
    BUFFER_S,
    PACKET_CHANNELS,
    PacketCapture,
    PacketRecorder,
)
from snap_agent.sources.devices.servers.state import LOOPBACK_RATE, OutputDevice, Recorder
from snap_agent.sources.devices.servers.wasapi_com import (
    COM_ERRORS,
    WAVEFORMATEX,
    IAudioCaptureClient,
    IAudioClient,
    activate_interface,
    create_enumerator,
)

SHARED_MODE, IEEE_FLOAT_FORMAT, SILENT_FLAG = 0, 3, 2
# AUDCLNT_STREAMFLAGS_LOOPBACK, _AUTOCONVERTPCM and _SRC_DEFAULT_QUALITY
STREAM_FLAGS = 0x0002_0000 | 0x8000_0000 | 0x0800_0000
SAMPLE_BITS, FRAME_BYTES = 32, 4 * PACKET_CHANNELS
REFERENCE_TIMES_PER_SECOND = 10**7


def open_wasapi_recorder(device: OutputDevice, channels: int, process_id: int | None) -> Recorder:
    """Start recording `device`, or what `process_id` and its descendants play on any device."""
    start_capture = (
        partial(EndpointCapture, device.monitor_name)
        if process_id is None
        else partial(start_process_capture, process_id)
    )
    return PacketRecorder(device, channels, start_capture, (*COM_ERRORS, RuntimeError))


class EndpointCapture:
    """soundcard's reads block, and poll every millisecond while the device is idle."""

    def __init__(self, endpoint_id: str) -> None:
        self._client = activate_interface(create_enumerator().GetDevice(endpoint_id), IAudioClient)
        rates = LOOPBACK_RATE, LOOPBACK_RATE * FRAME_BYTES
        wave_format = WAVEFORMATEX(
            IEEE_FLOAT_FORMAT, PACKET_CHANNELS, *rates, FRAME_BYTES, SAMPLE_BITS
        )
        duration = round(BUFFER_S * REFERENCE_TIMES_PER_SECOND)
        self._client.Initialize(SHARED_MODE, STREAM_FLAGS, duration, 0, wave_format, None)
        service = self._client.GetService(IAudioCaptureClient._iid_)
        self._capture_client = service.QueryInterface(IAudioCaptureClient)
        self._client.Start()

    def read(self) -> bytes | None:
        if not self._capture_client.GetNextPacketSize():
            return None
        address, frame_count, flags, _, _ = self._capture_client.GetBuffer()
        size = frame_count * FRAME_BYTES
        packet = bytes(size) if flags & SILENT_FLAG else ctypes.string_at(address, size)
        self._capture_client.ReleaseBuffer(frame_count)
        return packet or None

    def stop(self) -> None:
        self._client.Stop()


def start_process_capture(process_id: int) -> PacketCapture:
    """Raises RuntimeError if Windows cannot record only `process_id`."""
    # proc-tap's public class does not say when it has fallen back to the whole default output.
    from proctap._native import ProcessLoopback

    loopback = ProcessLoopback(process_id)
    if not loopback.is_process_specific():
        raise RuntimeError(loopback.get_last_error() or "process loopback is unavailable")
    expected = {"sample_rate": LOOPBACK_RATE, "channels": PACKET_CHANNELS}
    actual = loopback.get_format()
    if not (expected | {"bits_per_sample": SAMPLE_BITS}).items() <= actual.items():
        raise RuntimeError(f"the format is {actual}; expected {expected} in float32")
    loopback.start()
    capture: PacketCapture = loopback
    return capture
