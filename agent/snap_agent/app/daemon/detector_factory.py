"""Builds the command's Detector, so that the Python API does not depend on the settings."""

import logging
from pathlib import Path
from threading import Lock

from snap_agent.app.api.detector import Detector
from snap_agent.app.config.settings import Settings
from snap_agent.errors import ConfigError, SnapError
from snap_agent.history.model_selection import resolve_model

log = logging.getLogger(__name__)


class DetectorReloader:
    """Loads the currently selected model on an IPC thread, for the run loop to take."""

    def __init__(self, settings: Settings, block_samples: int) -> None:
        self.failure: str | None = None  # why the latest reload failed
        self._settings, self._block_samples, self._lock = settings, block_samples, Lock()
        self._loaded: list[Detector] = []

    def load_detector(self) -> None:
        with self._lock:
            self.failure = None
            try:
                detector = _load_model(self._settings, _resolve_model(self._settings))
            except (SnapError, OSError) as error:
                self.failure = str(error)
                return
            if detector.factory.block_samples == self._block_samples:
                self._loaded.append(detector)
            else:
                self.failure = "the model has another block length. Restart the agent."

    def take_detector(self) -> Detector | None:
        return self._loaded.pop(0) if self._loaded else None


def create_detector(settings: Settings) -> Detector:
    """Return the Detector for `settings`. Raises ConfigError if the model cannot be loaded.

    A model that was selected in the history's console replaces the one that it was adapted from.
    """
    if (model := _resolve_model(settings)) != settings.model:
        try:
            return _load_model(settings, model)
        except ConfigError as error:  # otherwise a service would stop listening
            log.warning("%s Using %s instead.", error, settings.model)
    return _load_model(settings, settings.model)


def _resolve_model(settings: Settings) -> str:
    return resolve_model(Path(settings.history) if settings.history else None, settings.model)


def _load_model(settings: Settings, model: str) -> Detector:
    return Detector(
        model,
        threshold=settings.threshold,
        false_alarm_rate=settings.false_alarm_rate,
        provider=settings.provider,
        threads=settings.threads,
        references=settings.references,
        ignore=settings.ignore,
        in_bulk=True,
    )
