"""Adapts a WASAPI capture, which delivers no packets while nothing plays, to `Recorder`."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import numpy as np

from snap_agent.sources.devices.servers.state import LOOPBACK_RATE, OutputDevice
from snap_agent.units import Float32Array

log = logging.getLogger(__name__)

PACKET_CHANNELS = 2
BUFFER_S = 1.0  # of each capture; older audio is overwritten
SILENCE_TIMEOUT_S = 0.2  # packets are 10 ms apart


class PacketCapture(Protocol):
    def read(self) -> bytes | None:
        """Return the next packet of stereo float32 at LOOPBACK_RATE, or None if there is none."""

    def stop(self) -> None: ...


class PacketRecorder:
    def __init__(
        self,
        device: OutputDevice,
        channels: int,
        start_capture: Callable[[], PacketCapture],
        error_types: tuple[type[Exception], ...],
    ) -> None:
        """The recording ends when `start_capture` or its result raises one of `error_types`."""
        self.device, self._channels, self._error_types = device, channels, error_types
        self.has_ended = self.has_received_audio = False
        self._capture: PacketCapture | None = None
        try:
            self._capture = start_capture()
        except error_types as error:
            log.debug("%s: cannot start recording: %s", device.name, error)
        self._read_time = self._audio_time = time.monotonic()

    def read_samples(self) -> Float32Array:
        now, data = time.monotonic(), None
        # After an overrun the recording ends, so that the caller reports a gap and reopens it.
        if self._capture and now - self._read_time < BUFFER_S:
            with suppress(*self._error_types):
                data = b"".join(iter(self._capture.read, None))
        self.has_ended, self._read_time = self.has_ended or data is None, now
        samples = np.frombuffer(data or b"", "<f4").reshape(-1, PACKET_CHANNELS)
        if data == b"" and (silent_s := now - self._audio_time) >= SILENCE_TIMEOUT_S:
            samples = np.zeros((round(silent_s * LOOPBACK_RATE), PACKET_CHANNELS), np.float32)
        if len(samples):
            self.has_received_audio, self._audio_time = True, now
        return samples.mean(axis=1, keepdims=True) if self._channels == 1 else samples

    def close(self) -> None:
        if self._capture:
            with suppress(*self._error_types):
                self._capture.stop()
        self._capture = None
