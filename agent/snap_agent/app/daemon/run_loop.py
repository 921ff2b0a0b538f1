"""One run of the agent: sources on threads, the model on the main thread, events to sinks."""

import multiprocessing
import sqlite3
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from snap_agent.app.api.detector import Detector
from snap_agent.app.api.event_processor import EventProcessor, build_settings_key
from snap_agent.app.api.identity import identify_event
from snap_agent.app.config.settings import Settings
from snap_agent.app.daemon.detector_factory import create_detector
from snap_agent.app.daemon.health import HealthDebouncer
from snap_agent.app.daemon.ipc import serve_requests
from snap_agent.app.daemon.prompt_hints import PromptHints
from snap_agent.app.daemon.signals import stop_on_signals
from snap_agent.app.daemon.status import AgentStatus
from snap_agent.app.daemon.switching_scorer import SwitchingScorer
from snap_agent.errors import ConfigError
from snap_agent.events import (
    Error,
    Event,
    Health,
    Heartbeat,
    Origin,
    Summary,
)
from snap_agent.history.model_info import ModelInfo
from snap_agent.history.model_selection import DetectorOptions, write_detector_options
from snap_agent.history.store import HistoryStore
from snap_agent.model.runtime import count_usable_cores
from snap_agent.pipeline.items import HistoryRecord
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory, Selection
from snap_agent.pipeline.work_queue import WorkQueue
from snap_agent.sinks.outputs import Outputs, check_output_paths
from snap_agent.sinks.sink import InputInfo, SinkContext
from snap_agent.sources.context import SourceContext
from snap_agent.sources.files.metadata.join import MetadataJoin
from snap_agent.sources.schemes import Inputs
from snap_agent.units import Float32Array

IDLE_POLL_INTERVAL_S = 0.5
MAX_READER_PROCESSES = 6
EXIT_FAILED, EXIT_ALERTED = 1, 3


def run_agent(settings: Settings) -> int:
    """Run until every input ends or a signal arrives, and return the exit status.

    Call from the main thread. Raises ConfigError for invalid `settings`.
    """
    if not settings.inputs:
        raise ConfigError("no input was given. Give --input FILE, or --input mic.")
    agent_run = AgentRun(settings)
    stop_on_signals(agent_run.stop)
    return agent_run.run_to_completion()


class AgentRun:
    """Connects the sources, the scorer and the sinks. Setting `stop` ends the run."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._inputs = settings, Inputs(settings.inputs, settings.source_options)
        selection = Selection.from_options(settings.channel, settings.start, settings.end)
        check_output_paths(settings.report, settings.csv)
        metadata = MetadataJoin(Path(settings.metadata)) if settings.metadata else None
        self._detector = detector = create_detector(settings)
        self._model_info = ModelInfo(detector.ready, detector.model.contract)
        self._switched_models: dict[str | None, ModelInfo] = {}
        self.stop = stop = threading.Event()
        factory = replace(detector.factory, audio_callback=self._on_audio, selection=selection)
        self._history = None
        if settings.history or settings.follow:
            self._history = _open_history(settings, self._model_info, factory)
        self._processor = EventProcessor(self._history, metadata)
        self._prompt_hints = None if self._inputs.is_streaming else PromptHints()
        get_hints = self._prompt_hints.get_hints if self._prompt_hints else list
        input_info = InputInfo(
            self._inputs.is_live,
            self._inputs.is_unbounded,
            self._inputs.is_streaming,
            self._inputs.count_files() if settings.sink_options.is_interactive else 0,
            settings.inputs,
            self._inputs.live_names,
        )
        open_journal = self._history.open_journal if self._history and settings.history else None
        self._sinks = Outputs(
            SinkContext(
                settings.sink_options,
                input_info,
                self._model_info,
                stop.set,
                get_hints,
                stop.is_set,
                open_journal,
                self._switched_models,
            )
        )
        work_queue = WorkQueue(batch_blocks=detector.model.batch_blocks)
        self._context = SourceContext(settings.source_options, factory, work_queue, stop)
        self._context.result_cache = self._history
        if detector.model.provider == "cuda":  # on a CPU, one thread reads enough for the model
            self._context.reader_process_count = min(
                count_usable_cores() // 2, MAX_READER_PROCESSES
            )
        self._scorer = SwitchingScorer(detector.create_scorer(self._report_model_failure))
        self._status = AgentStatus(
            settings,
            detector,
            self._scorer,
            self._context,
            self._get_output_failures,
            self._history,
        )
        self._health_debouncer = HealthDebouncer()
        self._has_alerted = False

    def run_to_completion(self) -> int:
        """Return the exit status, once the sources have ended and the sinks are closed."""
        inputs, context = self._inputs, self._context
        agent_info = {"inputs": self._settings.inputs[:10], "has_devices": inputs.has_devices}
        agent_info["is_supervised"] = multiprocessing.parent_process() is not None
        with (
            serve_requests(agent_info, self._status.handle_request)
            if inputs.is_streaming
            else nullcontext()
        ):
            inputs.start_sources(context)
            self._dispatch_event(self._model_info.ready)
            self._process_items()
        are_sinks_complete = self._sinks.close(use_timeout=context.stop.is_set())
        self._processor.close()  # after the sinks, which remove what they deliver from the journal
        if not are_sinks_complete or context.status.has_failed or self._processor.has_failed:
            return EXIT_FAILED
        return EXIT_ALERTED if self._has_alerted and self._settings.fail_on_alert else 0

    def _process_items(self) -> None:
        context, heartbeat_s = self._context, self._settings.heartbeat_s
        next_heartbeat_time = time.monotonic() + heartbeat_s
        while True:
            are_sources_done = context.is_finished
            items = context.work_queue.take_batch(
                0 if are_sources_done else min(IDLE_POLL_INTERVAL_S, heartbeat_s)
            )
            while self._status.pending_events:
                self._dispatch_event(self._status.pending_events.popleft())
            if are_sources_done and not items:
                return
            if detector := self._status.reloader.take_detector():
                self._switch_detector(detector)
            self._processor.prune_if_due()
            for event in self._scorer.process_items(items):
                self._dispatch_event(event)
            if self._inputs.is_unbounded:
                self._report_health_change()
            if self._inputs.is_streaming and time.monotonic() >= next_heartbeat_time:
                next_heartbeat_time = time.monotonic() + heartbeat_s
                streams, provider = len(self._scorer.open_streams), self._detector.model.provider
                self._dispatch_event(Heartbeat(streams, provider, context.paused.is_set()))

    def _switch_detector(self, detector: Detector) -> None:
        model_info, settings = ModelInfo(detector.ready, detector.model.contract), self._settings
        key = build_settings_key(
            model_info.ready, self._context.factory, settings.raw, settings.rtp_codec
        )
        try:
            if self._history:
                self._history.select_model(model_info, key)
        except sqlite3.Error as error:
            self._status.reloader.failure = f"the history cannot be written: {error}"
            return
        self._detector = self._status.detector = detector
        self._switched_models[model_info.ready.model] = model_info
        self._scorer.current = detector.create_scorer(self._report_model_failure)
        self._dispatch_event(model_info.ready)

    def _get_output_failures(self) -> dict[str, str]:
        return self._sinks.get_failures() | self._processor.get_failures()

    def _report_health_change(self) -> None:
        failures, detector = self._status.get_failures(), self._detector
        if self._health_debouncer.should_report(failures, time.monotonic()):
            health = Health(not failures, failures)
            self._dispatch_event(
                identify_event(health, detector.model.contract.name, detector.threshold)
            )

    def _on_audio(self, origin: Origin, start_sample: int, samples: Float32Array) -> None:
        self._processor.on_audio(origin, start_sample, samples)
        origin = self._processor.describe_origin(origin)
        self._status.on_audio(origin)
        self._sinks.on_audio(origin, start_sample, samples)
        if self._prompt_hints:
            self._prompt_hints.on_audio(origin, start_sample, samples)

    def _dispatch_event(self, item: Event | HistoryRecord) -> None:
        if not (event := self._processor.process_event(item)):
            return
        self._has_alerted |= isinstance(event, Summary) and event.alerts > 0
        self._sinks.write(event)
        self._status.on_event(event)
        if self._prompt_hints:
            self._prompt_hints.on_event(event)
        self._context.event_bus.publish(event)

    def _report_model_failure(self, error: Exception) -> None:
        self._context.status.record_failure()
        self._dispatch_event(Error(self._settings.model, f"the model failed: {error}"))


def _open_history(
    settings: Settings, model_info: ModelInfo, factory: SegmenterFactory
) -> HistoryStore:
    """Return the store for `settings.history`, or one in memory. Raises ConfigError."""
    limits = {
        "retention_days": settings.history_days,
        "audio_days": settings.audio_days,
        "audio_max_mb": settings.audio_max_mb,
    }
    key = build_settings_key(model_info.ready, factory, settings.raw, settings.rtp_codec)
    file = Path(settings.history) if settings.history else None
    history = HistoryStore(file, model_info, key, limits)
    with suppress(sqlite3.Error), history.open_transaction() as database:  # for the console only
        options = msgspec.convert(settings, DetectorOptions, from_attributes=True)
        write_detector_options(database, options)
    if settings.keep_audio and file:
        history.keep_audio()
    return history
