"""Adds a unique id, the host, the user and the model to alerts and summaries."""

import getpass
import socket
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import TypeVar
from uuid import uuid4

from snap_agent.events import Alert, Event, Identified, Recalled, Summary
from snap_agent.pipeline.items import HistoryRecord, ScorerInput
from snap_agent.pipeline.scoring.scorer import Scorer

IdentifiedEvent = TypeVar("IdentifiedEvent", bound=Identified)


class IdentifyingScorer(Scorer):
    """Fills the fields of `events.Identified`. A recalled summary keeps its stored ones."""

    def process_items(self, items: Iterable[ScorerInput]) -> Iterator[Event | HistoryRecord]:
        for event in super().process_items(items):
            if isinstance(event, Alert | Summary) and not isinstance(event, Recalled):
                event = identify_event(event, self._model.contract.name, self._threshold)
            yield event


def identify_event(event: IdentifiedEvent, model: str, threshold: float) -> IdentifiedEvent:
    """Return a copy of `event` with a new `event_id`, and this host and user."""
    host, user = socket.gethostname(), get_user_name()
    return replace(
        event, event_id=str(uuid4()), host=host, user=user, model=model, threshold=threshold
    )


@cache
def get_user_name() -> str | None:
    """Return the login name, or None if the user id has none, as in some containers."""
    try:
        return getpass.getuser()
    except (KeyError, OSError, ImportError):
        return None
