"""Records an output device or one playback stream on an open libpulse connection.

A recorder in another process, such as `parec`, would miss a call's start while it connects.
"""

import ctypes
from ctypes import byref, c_size_t, c_uint32, c_void_p

import numpy as np
from pulsectl import _pulsectl as bindings

from snap_agent.sources.devices.servers.state import LOOPBACK_RATE, OutputDevice
from snap_agent.units import Float32Array

SAMPLE_BYTES = 4
SERVER_DEFAULT = 2**32 - 1
STREAM_CREATING, STREAM_READY = 1, 2  # in pa_stream_state_t; "failed" and "terminated" are higher
# Without DONT_MOVE, the server links a recording to the microphone when its target disappears.
STREAM_FLAGS = bindings.PA_STREAM_DONT_MOVE | bindings.PA_STREAM_ADJUST_LATENCY

ReadCallback = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_void_p)

# pulsectl binds only some stream functions, and declares the size_t of pa_stream_peek as an int.
libpulse = ctypes.CDLL("libpulse.so.0")
libpulse.pa_stream_new.restype = c_void_p


def _disconnect_when_ready(address: int, user_data: object) -> None:
    if libpulse.pa_stream_get_state(c_void_p(address)) == STREAM_READY:
        libpulse.pa_stream_disconnect(c_void_p(address))


_on_state_change = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(_disconnect_when_ready)


class MonitorRecorder:
    """Receives audio while the connection's main loop runs."""

    def __init__(
        self,
        connection: object,
        device: OutputDevice,
        channels: int,
        latency_s: float,
        stream_index: int | None,
    ) -> None:
        """`connection` is a pointer to a pa_context."""
        self.device, self._channels = device, channels
        self.has_ended = self.has_received_audio = False
        self._fragments: list[bytes] = []
        self._callback = ReadCallback(self._on_readable)  # libpulse does not keep it alive
        sample_spec = bindings.PA_SAMPLE_SPEC(bindings.PA_SAMPLE_FLOAT32NE, LOOPBACK_RATE, channels)
        attributes = bindings.PA_BUFFER_ATTR(*[SERVER_DEFAULT] * 4)
        attributes.fragsize = round(latency_s * LOOPBACK_RATE) * channels * SAMPLE_BYTES
        stream = c_void_p(libpulse.pa_stream_new(connection, b"monitor", byref(sample_spec), None))
        self._stream = stream
        if stream:
            if stream_index is not None:
                libpulse.pa_stream_set_monitor_stream(stream, c_uint32(stream_index))
            libpulse.pa_stream_set_read_callback(stream, self._callback, None)
            source_name = device.monitor_name.encode()
            if libpulse.pa_stream_connect_record(
                stream, source_name, byref(attributes), STREAM_FLAGS
            ):
                self.close()

    def read_samples(self) -> Float32Array:
        data, self._fragments = b"".join(self._fragments), []
        is_open = self._stream and libpulse.pa_stream_get_state(self._stream) <= STREAM_READY
        self.has_ended = not is_open
        self.has_received_audio |= bool(data)
        return np.frombuffer(data, np.float32).reshape(-1, self._channels)

    def close(self) -> None:
        if self._stream:
            libpulse.pa_stream_set_read_callback(self._stream, None, None)
            if libpulse.pa_stream_get_state(self._stream) == STREAM_CREATING:
                libpulse.pa_stream_set_state_callback(self._stream, _on_state_change, None)
            else:
                libpulse.pa_stream_disconnect(self._stream)
            libpulse.pa_stream_unref(self._stream)
        self._stream = c_void_p()

    def _on_readable(self, *unused: object) -> None:
        address, size = c_void_p(), c_size_t()
        while not libpulse.pa_stream_peek(self._stream, byref(address), byref(size)) and size:
            length = size.value
            self._fragments.append(ctypes.string_at(address, length) if address else bytes(length))
            libpulse.pa_stream_drop(self._stream)
