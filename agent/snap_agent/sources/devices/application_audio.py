"""Records the playback streams of one application, and mixes them into one call."""

import time
from collections.abc import Mapping, Sequence

import numpy as np

from snap_agent.events import GapReason
from snap_agent.pipeline.segmentation.segmenter import PAUSED, SkipReason
from snap_agent.sources.context import SourceContext
from snap_agent.sources.devices.capture_process import RETRY_INTERVAL_S
from snap_agent.sources.devices.servers.state import (
    LOOPBACK_RATE,
    PlaybackStream,
    Recorder,
    SoundServer,
)
from snap_agent.sources.live_call import LiveCall
from snap_agent.units import Float32Array

LATENCY_S = 0.04
MAX_SKEW_SAMPLES = LOOPBACK_RATE // 2  # a stream that lags by more is treated as silent
MAX_IMMEDIATE_RETRIES = 2  # a recorder fails to start if its stream moves or ends at that moment
# A stream that is older when it is selected was playing something else before the call.
MAX_START_DELAY_S = 2.0
MIN_LATE_START_S = 0.06  # PulseAudio can take this much from a stream before it announces it
ONSET_SAMPLES = LOOPBACK_RATE // 200  # a recording that begins with these as zeros cut off nothing
NO_SAMPLES: Float32Array = np.empty((0, 1), np.float32)


class StreamMixer:
    """Sums mono streams whose chunks arrive at different times."""

    def __init__(self) -> None:
        self._buffers: dict[int, Float32Array] = {}

    def mix_chunks(self, chunks: dict[int, Float32Array]) -> Float32Array:
        """Return the mix that is complete after `chunks`, which has a key for each open stream."""
        for index, samples in chunks.items():
            self._buffers[index] = np.concatenate([self._buffers.get(index, NO_SAMPLES), samples])
        longest = max(map(len, self._buffers.values()), default=0)
        shortest = min((len(self._buffers[index]) for index in chunks), default=longest)
        mix = np.zeros((max(shortest, longest - MAX_SKEW_SAMPLES), 1), np.float32)
        for index, samples in list(self._buffers.items()):
            mix[: len(samples)] += samples[: len(mix)]
            if len(samples) > len(mix):
                self._buffers[index] = samples[len(mix) :]
            else:
                del self._buffers[index]
        return mix


class ApplicationAudio:
    """The call begins at the first non-zero sample, so a silent application gives no events."""

    def __init__(
        self, context: SourceContext, server: SoundServer, name: str, application_name: str
    ) -> None:
        self._server = server
        self.last_signal_time = time.monotonic()  # of the latest non-zero sample
        self._context, self._name, self._application_name = context, name, application_name
        self._recorders: dict[int, Recorder] = {}  # by playback stream index
        self._device_names: dict[int, str] = {}  # where each stream plays, by its index
        self._failures: dict[int, tuple[int, float]] = {}  # consecutive count, and latest time
        self._mixer, self._device_name = StreamMixer(), ""
        self._call: LiveCall | None = None
        self._start_times: dict[int, float] = {}  # of the streams with no samples recorded yet
        self._missed_s = 0.0  # an estimate of what was played before those recordings began
        self._last_audio_time = 0.0
        self._is_interrupted = False  # since `_last_audio_time`, for `_skip_reason`
        self._skip_reason: SkipReason | None = None

    @property
    def is_failing(self) -> bool:
        return any(count > MAX_IMMEDIATE_RETRIES for count, _ in self._failures.values())

    @property
    def is_idle(self) -> bool:
        """Whether the call has had speech, but none for `idle_s`."""
        call, idle_s = self._call, self._context.options.idle_s
        return bool(call and call.segmenter.speech_samples and call.seconds_since_speech >= idle_s)

    def record_streams(
        self, streams: Sequence[PlaybackStream], start_times: Mapping[int, float]
    ) -> None:
        """Read the audio that has arrived, and record exactly `streams` from now on.

        `start_times` has the earliest monotonic time at which each can have begun, by its index.
        """
        chunks = {index: recorder.read_samples() for index, recorder in self._recorders.items()}
        self._measure_late_starts(chunks)
        self._push_samples(self._mixer.mix_chunks(chunks))
        is_paused = self._context.paused.is_set()
        devices = {} if is_paused else {stream.index: stream.device for stream in streams}
        previous_names = self._device_names
        self._device_names = {
            index: device.monitor_name for index, device in devices.items() if device
        }
        self._failures = {
            index: failure
            for index, failure in self._failures.items()
            if index in devices and not len(chunks.get(index, NO_SAMPLES))
        }
        for index, recorder in list(self._recorders.items()):
            if index not in devices or recorder.has_ended:
                self._recorders.pop(index).close()
                if index in devices and not recorder.has_received_audio:
                    self._record_failure(index)
                # PulseAudio ends a recording when its stream moves to another device.
                self._interrupt_call(GapReason.DEVICE_LOST if index in devices else None)
            elif self._call and self._device_names.get(index) != previous_names.get(index):
                # PipeWire and Windows continue it, and do not say whether they dropped audio.
                self._call.skip_audio(0, GapReason.DEVICE_LOST)
        if is_paused:
            self._interrupt_call(PAUSED)
        elif not devices and self._skip_reason == GapReason.DEVICE_LOST:
            self._skip_reason = None  # the recorder ended because its stream did
        self._start_times = {
            index: start_time for index, start_time in self._start_times.items() if index in devices
        }
        for index, device in devices.items():
            if device and index not in self._recorders and self._is_retry_due(index):
                now = time.monotonic()
                is_new = now - start_times[index] < MAX_START_DELAY_S
                self._start_times.setdefault(index, start_times[index] if is_new else now)
                self._recorders[index] = self._server.open_recorder(device, 1, LATENCY_S, index)
            self._device_name = device.name if device else self._device_name

    def end_call(self) -> None:
        """End the call, if there is one. The next non-zero sample begins another."""
        if self._skip_reason:
            self._skip_until(time.monotonic())
        if self._call:
            self._call.close()
        self._call = None

    def close(self, is_cut_off: bool = False) -> None:
        """Stop recording. If `is_cut_off`, report that the rest of the call is lost."""
        for recorder in self._recorders.values():
            recorder.close()
        self._push_samples(self._mixer.mix_chunks({}))
        if is_cut_off and self._call and self._skip_reason != PAUSED:
            self._call.skip_audio(0, GapReason.DEVICE_LOST)
        self.end_call()

    def _measure_late_starts(self, chunks: dict[int, Float32Array]) -> None:
        for index, samples in chunks.items():
            if len(samples) and index in self._start_times:
                elapsed_s = time.monotonic() - self._start_times.pop(index)
                if samples[:ONSET_SAMPLES].any():
                    missed_s = elapsed_s - len(samples) / LOOPBACK_RATE
                    self._missed_s = max(self._missed_s, missed_s, MIN_LATE_START_S)

    def _is_retry_due(self, index: int) -> bool:
        count, failure_time = self._failures.get(index, (0, 0.0))
        return count <= MAX_IMMEDIATE_RETRIES or time.monotonic() > failure_time + RETRY_INTERVAL_S

    def _record_failure(self, index: int) -> None:
        count = self._failures.get(index, (0, 0.0))[0] + 1
        self._failures[index] = count, time.monotonic()
        if count == MAX_IMMEDIATE_RETRIES + 1:
            message = f"the sound server refuses to record {self._application_name}"
            self._context.report_outage(self._name, message)

    def _interrupt_call(self, reason: SkipReason | None) -> None:
        if not self._recorders:
            self._is_interrupted, self._skip_reason = True, reason or self._skip_reason
        elif reason and self._call:  # other streams continue, so the position does not jump
            self._call.skip_audio(0, reason)

    def _skip_until(self, end_time: float) -> None:
        if self._call and self._is_interrupted:
            duration_s = max(end_time - self._last_audio_time, LATENCY_S)
            self._call.skip_audio(duration_s, self._skip_reason)
        self._is_interrupted, self._skip_reason = False, None

    def _push_samples(self, samples: Float32Array) -> None:
        if not len(samples):
            return
        now = time.monotonic()
        # The interval of a move or a pause already includes the late start that follows it.
        missed_s = 0.0 if self._call and self._skip_reason else self._missed_s
        is_continuous, self._missed_s = self._call and not self._is_interrupted, 0.0
        self._skip_until(now - len(samples) / LOOPBACK_RATE - missed_s)
        self._last_audio_time = now
        if samples.any():
            self.last_signal_time = now
            self._call = self._call or self._open_call()
        if self._call:
            if missed_s:  # beside other streams, the position does not jump
                self._call.push_samples(NO_SAMPLES, LOOPBACK_RATE)
                self._call.skip_audio(0 if is_continuous else missed_s, GapReason.LATE_START)
            self._call.push_samples(samples, LOOPBACK_RATE)
            self._call.flush_if_due()
            self._context.status.record_audio(self._name)

    def _open_call(self) -> LiveCall:
        return LiveCall(
            self._context,
            self._name,
            "pcm",
            application=self._application_name,
            device=self._device_name,
        )
