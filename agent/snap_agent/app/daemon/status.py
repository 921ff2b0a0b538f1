"""The running agent's side of the status, pause, resume and call commands."""

import math
import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path, PurePath
from threading import Thread

from snap_agent.app.api.detector import Detector
from snap_agent.app.config.settings import Settings
from snap_agent.app.daemon.detector_factory import DetectorReloader
from snap_agent.app.daemon.ipc import Message
from snap_agent.app.daemon.switching_scorer import SwitchingScorer
from snap_agent.events import Alert, Error, Event, Origin, Paused, Resumed, to_fields
from snap_agent.history.store import HistoryStore
from snap_agent.sources.context import SourceContext

ACTIVITY_TIMEOUT_S = 3.0  # an input is "hearing" for this long after its last audio
MAX_LISTED = 200  # inputs or streams in one response
MAX_CACHED_NAMES = 1024


class AgentStatus:
    def __init__(
        self,
        settings: Settings,
        detector: Detector,
        scorer: SwitchingScorer,
        context: SourceContext,
        get_output_failures: Callable[[], dict[str, str]],
        history: HistoryStore | None,
    ) -> None:
        self.pending_events: deque[Event] = deque()  # for the run loop to dispatch
        self.detector = detector
        self.reloader = DetectorReloader(settings, detector.factory.block_samples)
        self._inputs, self._history = settings.inputs[:MAX_LISTED], history
        self._history_path = settings.history and str(Path(settings.history).resolve())
        self._scorer, self._context = scorer, context
        self._get_output_failures = get_output_failures
        self._errors: dict[str, tuple[float, str]] = {}  # by input: monotonic time and message
        self._last_alert: Message | None = None
        self._inputs_by_path = {PurePath(name): name for name in self._inputs}
        self._find_input = lru_cache(MAX_CACHED_NAMES)(self._find_nearest_input)

    def on_audio(self, origin: Origin) -> None:
        if name := self._find_input(origin.input):
            self._context.status.record_audio(name)

    def on_event(self, event: Event) -> None:
        if isinstance(event, Alert):
            self._last_alert = to_fields(event)
        elif isinstance(event, Error) and (name := self._find_input(event.input)):
            self._errors[name] = time.monotonic(), event.message

    def get_failures(self) -> dict[str, str]:
        """Return the latest error of each failing input and output, by name."""
        input_failures = {
            source["input"]: source["error"] or "it delivers no audio"
            for source in map(self._describe_input, self._inputs)
            if source["state"] == "failing"
        }
        return input_failures | self._get_output_failures()

    def handle_request(self, request: Message) -> Message:
        """Apply the command in `request`, and return the agent's status.

        Runs on an IPC thread, so it does not wait for the model.
        """
        context = self._context
        match request.get("command"):
            case "pause" if not context.paused.is_set():
                context.paused.set()
                self.pending_events.append(Paused())
            case "resume" if context.paused.is_set():
                context.paused.clear()
                self.pending_events.append(Resumed())
            case "call start":
                context.status.start_call(request.get("call_id"))
            case "call end":
                context.status.end_call(request.get("call_id"))
            case "reload model":
                self.reloader.failure = None
                Thread(target=self.reloader.load_detector, daemon=True).start()
        context.work_queue.wake_consumer()
        failures = self.get_failures()
        return {
            "pid": os.getpid(),
            "healthy": not failures,
            "failures": failures,
            "paused": context.paused.is_set(),
            "model": self.detector.model.contract.name,
            "provider": self.detector.model.provider,
            "threshold": self.detector.threshold,
            "inputs": [self._describe_input(name) for name in self._inputs],
            "streams": self._describe_streams(),
            "last_alert": self._last_alert,
            "history": self._history_path,
            "keep_audio": bool(self._history and self._history.recorder),
            "model_error": self.reloader.failure,
        }

    def _find_nearest_input(self, name: str) -> str | None:
        """Return the input that is `name`, or else the innermost input that contains it."""
        if name in self._inputs:
            return name
        path = PurePath(name)
        return next(filter(None, map(self._inputs_by_path.get, (path, *path.parents))), None)

    def _describe_input(self, name: str) -> Message:
        audio_time = self._context.status.get_last_audio_time(name)
        error_time, error_message = self._errors.get(name, (-math.inf, None))
        failing_flag = self._context.status.get_failing_flag(name)
        if self._context.paused.is_set():
            state = "paused"
        elif error_time > audio_time if failing_flag is None else failing_flag:
            state = "failing"
        else:
            state = "hearing" if time.monotonic() - audio_time < ACTIVITY_TIMEOUT_S else "waiting"
        return {"input": name, "state": state, "error": error_message}

    def _get_record_id(self, origin: Origin) -> str | None:
        record_id = self._history_path and self._history and self._history.get_record_id(origin)
        return str(record_id) if record_id else None

    def _describe_streams(self) -> list[Message]:
        return [
            {key: value for key, value in asdict(origin).items() if value is not None}
            | {
                "p_synthetic": stream.evidence,
                "alerting": stream.is_alerting,
                "suspicious": stream.needs_review,
                "alerts": stream.alert_count,
                "speakers": [
                    {
                        "speaker": speaker,
                        "p_synthetic": policy.evidence,
                        "alerting": policy.is_alerting,
                    }
                    for speaker, policy in stream.policies_by_speaker.items()
                ],
                "record_id": self._get_record_id(origin),
            }
            for origin, stream in list(self._scorer.open_streams.items())[:MAX_LISTED]
        ]
