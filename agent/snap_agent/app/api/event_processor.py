"""The steps between the scorer and the outputs: --metadata, the history and its audio."""

import json
import logging
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import astuple, replace

from snap_agent.app.api.prompts import hash_prompts
from snap_agent.audio.containers import RawFormat
from snap_agent.events import Alert, Event, Origin, Ready, StreamEvent, Summary
from snap_agent.history.store import HistoryStore
from snap_agent.pipeline.items import HistoryRecord
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.sources.files.metadata.join import MetadataJoin
from snap_agent.units import Float32Array

log = logging.getLogger(__name__)


class EventProcessor:
    """A storage failure is logged and never raised: a full disk must not silence the alerts."""

    def __init__(self, history: HistoryStore | None, metadata: MetadataJoin | None) -> None:
        self.history, self._metadata = history, metadata
        self.last_record_id: int | None = None  # of the latest event, if it was stored
        self._history_failure: str | None = None
        self._has_failed = False

    @property
    def has_failed(self) -> bool:
        """Whether any result or audio could not be stored."""
        recorder = self.history and self.history.recorder
        return self._has_failed or bool(recorder and recorder.has_failed)

    def get_failures(self) -> dict[str, str]:
        """Return the current error of the history and of its audio, by name."""
        recorder = self.history.recorder if self.history else None
        failures = {"history": self._history_failure, "audio": recorder and recorder.failure}
        return {name: message for name, message in failures.items() if message}

    def on_audio(self, origin: Origin, start_sample: int, samples: Float32Array) -> None:
        if self.history and self.history.recorder:
            self.history.recorder.on_audio(origin, start_sample, samples)

    def describe_origin(self, origin: Origin) -> Origin:
        return self._metadata.describe_origin(origin) if self._metadata else origin

    def process_event(self, event: Event | HistoryRecord) -> Event | None:
        """Store `event`, and return it as the outputs receive it, or None if they do not."""
        self.last_record_id = None
        if self.history:
            if self.history.is_repeated_alert(event):
                return None
            event = self.history.stabilize_event_id(event)
        described = None
        if self._metadata and isinstance(event, StreamEvent):
            described = self._metadata.describe_origin(event.origin, isinstance(event, Summary))
        try:
            if self.history:
                self.last_record_id = self.history.write(event, described)
                if isinstance(event, Alert | Summary):  # most other events are not stored
                    self._history_failure = None
        except sqlite3.Error as error:
            self._record_failure(error)
        if isinstance(event, HistoryRecord):
            return None
        if described and isinstance(event, StreamEvent):
            return replace(event, origin=described)
        return event

    def process_events(self, events: Iterable[Event | HistoryRecord]) -> Iterator[Event]:
        return filter(None, map(self.process_event, events))

    def prune_if_due(self) -> None:
        try:
            if self.history:
                self.history.prune_if_due()
        except (sqlite3.Error, OSError) as error:
            self._record_failure(error)

    def close(self) -> None:
        if self._metadata:
            self._metadata.log_unmatched_counts()
        if self.history:
            self.history.close()

    def _record_failure(self, error: Exception) -> None:
        self._history_failure, self._has_failed = str(error), True
        log.warning("the history cannot be written: %s", error)


def build_settings_key(
    ready: Ready, factory: SegmenterFactory, raw: RawFormat | None, rtp_codec: str | None
) -> str:
    """Return the history's key for everything that affects a recording's result."""
    model = ready.model_sha256, ready.threshold
    shaping = astuple(factory.selection), raw and astuple(raw), hash_prompts(factory.prompts)
    return json.dumps([*model, *shaping, *filter(None, [rtp_codec])])
