"""Splits one device's audio into calls, and charges each outage to the call that it affected."""

import time

from snap_agent.events import GapReason
from snap_agent.pipeline.segmentation.segmenter import PAUSED, SkipReason
from snap_agent.sources.context import SourceContext
from snap_agent.sources.devices.capture_process import CHUNK_S, CapturedChunk
from snap_agent.sources.live_call import LiveCall

MUTE_TIMEOUT_S = 5.0
MUTED_MESSAGE = "only zeros are arriving; unmute the microphone, or allow this program to use it"


class CallTracker:
    """A call is delimited by `call start` and `call end`, or else by `idle_s` without speech."""

    def __init__(self, context: SourceContext, name: str) -> None:
        self._context, self._name = context, name
        self.waits_for_signal = False  # if true, zeros do not open a call
        self._call: LiveCall | None = None
        self._boundary = context.status.call_boundary
        self._last_chunk: CapturedChunk | None = None
        # Why there has been no audio since `_accounted_time`.
        self._gap_reason: SkipReason | None = None
        self._accounted_time = 0.0  # monotonic; earlier time is already charged, or needs no call
        self._zeros_s = 0.0

    @property
    def has_received_audio(self) -> bool:
        return self._last_chunk is not None

    def on_audio(self, chunk: CapturedChunk) -> None:
        self._set_gap_reason(None)
        self._last_chunk = chunk
        if self.waits_for_signal and not (self._call or chunk.samples.any()):
            return
        call = self._call or self._open_call(chunk)
        if chunk.follows_overflow:
            call.skip_audio(0, GapReason.OVERFLOW)
        if chunk.silent_s:
            call.skip_audio(chunk.silent_s, None)
        call.push_samples(chunk.samples, chunk.sample_rate)
        call.flush_if_due()
        self._context.status.record_audio(self._name)
        # One caller's evidence must not count against the next.
        is_idle = call.seconds_since_speech >= self._context.options.idle_s
        if is_idle and call.segmenter.speech_samples and not self._boundary.is_open:
            self._close_call()
        if chunk.is_microphone:
            self._detect_mute(chunk)

    def pause_capture(self) -> None:
        self._set_gap_reason(PAUSED)

    def handle_device_loss(self, message: str) -> None:
        """Call after every failed attempt to read the device. Reports the first."""
        is_new_outage = self._gap_reason != GapReason.DEVICE_LOST
        self.record_device_loss()
        if is_new_outage:
            self._context.report_outage(self._name, message)

    def record_device_loss(self) -> None:
        """Charge the outage to the current call, without emitting an `Error`."""
        if self._gap_reason is None:
            self._gap_reason = GapReason.DEVICE_LOST  # it began with the last chunk
        self._set_gap_reason(GapReason.DEVICE_LOST)
        if not self._boundary.is_open:
            self._close_call()

    def close(self) -> None:
        self._set_gap_reason(None)
        self._close_call()

    def _set_gap_reason(self, reason: SkipReason | None) -> None:
        """Account for the time up to now under the previous reason, across any call boundary."""
        if (boundary := self._context.status.call_boundary) is not self._boundary:
            self._account_until(boundary.created_time)
            self._close_call()
            self._boundary = boundary
        is_call_in_outage = self._boundary.is_open and self._gap_reason == GapReason.DEVICE_LOST
        if is_call_in_outage and not self._call and self._last_chunk and not self.waits_for_signal:
            self._open_call(self._last_chunk)
        self._account_until(time.monotonic())
        self._gap_reason = reason

    def _account_until(self, end_time: float) -> None:
        if end_time > self._accounted_time:
            if self._call and self._gap_reason:
                self._call.skip_audio(end_time - self._accounted_time, self._gap_reason)
            self._accounted_time = end_time

    def _open_call(self, template: CapturedChunk) -> LiveCall:
        """Start a call with the sample rate and channel count of `template`."""
        self._call = LiveCall(
            self._context, self._name, "pcm", self._boundary.call_id, device=template.device
        )
        self._call.push_samples(template.samples[:0], template.sample_rate)
        self._call.emit_start()
        return self._call

    def _close_call(self) -> None:
        if self._call:
            self._call.close()
        self._call = None

    def _detect_mute(self, chunk: CapturedChunk) -> None:
        zeros_s = 0 if chunk.samples.any() else self._zeros_s + CHUNK_S
        if self._zeros_s < MUTE_TIMEOUT_S <= zeros_s:
            self._context.report_warning(self._name, MUTED_MESSAGE)
        self._zeros_s = zeros_s
