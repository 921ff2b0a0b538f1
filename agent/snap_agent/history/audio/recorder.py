"""Records every open stream, and keeps the calls that alert or need review."""

import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Lock
from typing import Protocol

from snap_agent.events import Alert, Origin, Score, Start, StreamEvent, Summary
from snap_agent.history.audio.recording import Recording
from snap_agent.units import Float32Array

log = logging.getLogger(__name__)

BUFFER_S, FLAGGED_BUFFER_S = 10.0, 1.0
MAX_LEAD_IN_S = 30.0  # a device's stream can be open for hours before anyone speaks
SAVE_INTERVAL_S = 5.0  # for the scores of an open call
# A channel that duplicates another can deliver audio, but never starts.
START_TIMEOUT_S = 60.0


class RecordingStore(Protocol):
    def create_recording(self) -> Recording: ...

    def save_recording(self, record_id: int, recording: Recording) -> None: ...

    def release_recording(self, recording: Recording, is_saved: bool) -> None: ...


@dataclass
class _Stream:
    recording: Recording
    awaits_speech: bool
    is_started: bool = False
    is_ended: bool = False
    record_id: int | None = None
    saved_time: float | None = None  # monotonic


@dataclass
class _Call:
    is_flagged: bool
    streams: dict[Origin, _Stream] = field(default_factory=dict)
    ended_time: float = 0.0  # monotonic, of the latest summary


class AudioRecorder:
    """Thread-safe. No method raises for a storage failure, which must not delay an alert."""

    def __init__(self, store: RecordingStore, keep_all: bool = False) -> None:
        self.failure: str | None = None  # why the latest write failed; None if it succeeded
        self.has_failed = False
        self._store, self._keep_all, self._lock = store, keep_all, Lock()
        self._calls: dict[tuple[str, str], _Call] = {}
        self._ending_keys: set[tuple[str, str]] = set()

    def on_audio(self, origin: Origin, start_sample: int, samples: Float32Array) -> None:
        with self._lock:
            call, stream = self._get_stream(origin)
            stream.recording.add_samples(start_sample, samples)
            if stream.awaits_speech:
                stream.recording.trim_buffer(MAX_LEAD_IN_S)
            elif stream.recording.buffered_s >= (FLAGGED_BUFFER_S if call.is_flagged else BUFFER_S):
                with self._record_failure(stream.recording):
                    stream.recording.flush()

    def on_event(self, event: StreamEvent, record_id: int | None) -> None:
        """`record_id` is the stream's record in the history, if it has one yet.

        When this returns for an alert, the audio up to it survives a kill of the process.
        """
        with self._lock:
            call, stream = self._get_stream(event.origin)
            stream.recording.audio.trace.add_event(event)
            stream.record_id = record_id or stream.record_id
            stream.is_started |= isinstance(event, Start)
            stream.awaits_speech &= not isinstance(event, Score)
            if isinstance(event, Summary):
                call.is_flagged |= event.review or event.alerts > 0
                call.ended_time, stream.is_ended = time.monotonic(), True
                self._ending_keys.add(_get_call_key(event.origin))
                self._release_calls(is_closing=False)
            elif isinstance(event, Alert):
                call.is_flagged = True
                self._save_stream(stream)
            elif stream.saved_time and time.monotonic() > stream.saved_time + SAVE_INTERVAL_S:
                self._save_stream(stream)

    def release_ended_calls(self) -> None:
        """Call periodically, to delete the audio of channels that never started."""
        with self._lock:
            self._release_calls(is_closing=False)

    def close(self) -> None:
        with self._lock:
            self._ending_keys.update(self._calls)
            self._release_calls(is_closing=True)

    def _get_stream(self, origin: Origin) -> tuple[_Call, _Stream]:
        call = self._calls.setdefault(_get_call_key(origin), _Call(self._keep_all))
        if origin not in call.streams:
            is_device = bool(origin.device) or origin.input.partition(":")[0] == "mic"
            call.streams[origin] = _Stream(self._store.create_recording(), is_device)
        return call, call.streams[origin]

    def _release_calls(self, is_closing: bool) -> None:
        """An ended stream waits for the other parties of its call, since one may yet alert."""
        for key in list(self._ending_keys):
            call = self._calls[key]
            is_overdue = time.monotonic() > call.ended_time + START_TIMEOUT_S
            is_over = is_closing or all(
                stream.is_ended or (is_overdue and not stream.is_started)
                for stream in call.streams.values()
            )
            for origin, stream in list(call.streams.items()):
                if is_over or (stream.is_ended and call.is_flagged):
                    if call.is_flagged:
                        self._save_stream(stream)
                    self._store.release_recording(stream.recording, bool(stream.saved_time))
                    del call.streams[origin]
            if is_over:
                self._ending_keys.remove(key)
                del self._calls[key]

    def _save_stream(self, stream: _Stream) -> None:
        if stream.record_id is None:
            return
        with self._record_failure(stream.recording):
            try:
                stream.recording.flush()
            finally:  # what was written before a failure is still kept
                if stream.recording.size:
                    self._store.save_recording(stream.record_id, stream.recording)
                    stream.saved_time = time.monotonic()

    @contextmanager
    def _record_failure(self, recording: Recording) -> Iterator[None]:
        initial_size = recording.size
        try:
            yield
            if recording.size > initial_size:
                self.failure = None
        except FileNotFoundError:
            pass  # the user deleted the call while it was open, or it was evicted
        except (OSError, sqlite3.Error) as error:
            message = getattr(error, "strerror", None) or str(error)
            if message != self.failure:
                log.warning("audio is not kept: %s", message)
            self.failure, self.has_failed = message, True


def _get_call_key(origin: Origin) -> tuple[str, str]:
    """Return a key that is equal for the channels and the tracks of one call."""
    has_tracks = origin.track and origin.call_id
    return origin.input, f"call {origin.call_id}" if has_tracks else origin.base_stream
