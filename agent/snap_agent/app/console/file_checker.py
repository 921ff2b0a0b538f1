"""Scores uploaded files into the history, one at a time. An upload itself is never written."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from io import BytesIO
from itertools import count
from threading import Event, Lock
from typing import Literal

from msgspec import structs

from snap_agent.app.api.detector import Detector
from snap_agent.app.api.event_processor import EventProcessor, build_settings_key
from snap_agent.app.console.context import ConsoleContext
from snap_agent.app.daemon.detector_factory import create_detector
from snap_agent.errors import SnapError, report_internal_error
from snap_agent.events import Error, Origin, Summary
from snap_agent.history.audio.recorder import AudioRecorder
from snap_agent.history.audio.recording import Recording, StoredAudio
from snap_agent.history.model_info import ModelInfo
from snap_agent.history.model_selection import DetectorOptions, resolve_model
from snap_agent.history.store import HistoryStore
from snap_agent.sources.files.reader import FileReader, InputFile
from snap_agent.units import Float32Array

MAX_LISTED_CHECKS = 50
MAX_MEMORY_AUDIO_BYTES = 1_000_000_000


@dataclass
class Check:
    id: int
    name: str
    state: Literal["queued", "loading", "scoring", "done"] = "queued"
    fraction: float = 0.0  # of the file's bytes that have been decoded
    results: dict[int, Summary] = field(default_factory=dict)  # by record id
    errors: list[str] = field(default_factory=list)


class MemoryAudio:
    """The audio of checked files that the user did not ask to keep. The oldest is evicted."""

    def __init__(self) -> None:
        self.audio_by_record: dict[int, tuple[StoredAudio, int]] = {}  # with its size in bytes
        self._record_ids: dict[Recording, int] = {}

    def create_recording(self) -> Recording:
        return Recording(bytearray(), MAX_MEMORY_AUDIO_BYTES)

    def save_recording(self, record_id: int, recording: Recording) -> None:
        self._record_ids[recording] = record_id  # a bytearray cannot grow while it is being read

    def release_recording(self, recording: Recording, is_saved: bool) -> None:
        if record_id := self._record_ids.pop(recording, None):
            entries = self.audio_by_record
            entries.pop(record_id, None)
            entries[record_id] = recording.audio, recording.size
            total_size = 0
            for key, (_, size) in reversed(entries.copy().items()):
                if (total_size := total_size + size) > MAX_MEMORY_AUDIO_BYTES:
                    entries.pop(key, None)


class FileChecker:
    """Thread-safe."""

    def __init__(self, context: ConsoleContext) -> None:
        self._context, self._memory = context, MemoryAudio()
        self._checks: deque[Check] = deque(maxlen=MAX_LISTED_CHECKS)
        self._executor, self._stop, self._ids = ThreadPoolExecutor(1), Event(), count(1)
        self._detectors: dict[tuple[str, DetectorOptions], Detector] = {}  # at most one
        self._lock = Lock()
        self.queued_bytes = 0

    def submit_file(self, name: str, file: BytesIO, keep_audio: bool) -> Check:
        check, size = Check(next(self._ids), name), file.getbuffer().nbytes
        with self._lock:
            self.queued_bytes += size
            self._checks.appendleft(check)
        self._executor.submit(self._run_check, check, file, size, keep_audio)
        return check

    def list_checks(self) -> list[Check]:
        """Return copies of the latest checks, newest first."""
        with self._lock:
            return [replace(check, results=check.results.copy()) for check in self._checks]

    def find_audio(self, record_id: int) -> StoredAudio | None:
        entry = self._memory.audio_by_record.get(record_id)
        return entry[0] if entry else None

    def forget_records(self, record_ids: list[int]) -> None:
        with self._lock:
            for record_id in record_ids:
                self._memory.audio_by_record.pop(record_id, None)
                for check in list(self._checks):
                    if check.results.pop(record_id, None) and not check.results:
                        self._checks.remove(check)

    def close(self) -> None:
        self._stop.set()
        self._executor.shutdown(cancel_futures=True)

    def _run_check(self, check: Check, file: BytesIO, size: int, keep_audio: bool) -> None:
        try:
            check.state = "loading"
            detector = self._load_detector()
            check.state = "scoring"
            self._score_file(check, detector, file, size, keep_audio)
        except (SnapError, OSError) as error:
            check.errors.append(str(error))
        except Exception as error:
            check.errors.append(report_internal_error(error))
        finally:
            with self._lock:
                self.queued_bytes -= size
                check.state = "done"

    def _load_detector(self) -> Detector:
        options, file = self._context.read_detector_options(), self._context.history_file
        key = resolve_model(file, options.model), options
        if key not in self._detectors:
            self._detectors.clear()
            overrides = structs.asdict(options) | {"history": str(file)}
            self._detectors[key] = create_detector(
                structs.replace(self._context.settings, **overrides)
            )
        return self._detectors[key]

    def _score_file(
        self, check: Check, detector: Detector, file: BytesIO, size: int, keep_audio: bool
    ) -> None:
        def on_audio(origin: Origin, start_sample: int, samples: Float32Array) -> None:
            check.fraction = file.tell() / size
            processor.on_audio(origin, start_sample, samples)

        factory = replace(detector.factory, audio_callback=on_audio)
        model_info = ModelInfo(detector.ready, detector.model.contract)
        key = build_settings_key(model_info.ready, factory, None, None)
        history = HistoryStore(self._context.history_file, model_info, key)
        with closing(EventProcessor(history, None)) as processor:
            if keep_audio:
                history.keep_audio(keep_all=True)
            else:
                history.recorder = AudioRecorder(self._memory, keep_all=True)
            reader = FileReader(factory, stop=self._stop, compute_hashes=True)
            items = reader.read_input(InputFile(check.name, file, is_explicit_input=True))
            for event in processor.process_events(detector.create_scorer().process_items(items)):
                if isinstance(event, Error):
                    check.errors.append(f"{event.input}: {event.message}")
                elif isinstance(event, Summary) and processor.last_record_id:
                    check.results[processor.last_record_id] = event
        for name, message in processor.get_failures().items():
            check.errors.append(f"The {name} could not be stored: {message}")
