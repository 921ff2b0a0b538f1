"""Changes the model of a running agent without interrupting a call."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from snap_agent.events import Event, Origin
from snap_agent.pipeline.items import Ended, HistoryRecord, ScorerInput, Speech, Unscored
from snap_agent.pipeline.scoring.scorer import Scorer
from snap_agent.pipeline.scoring.stream_state import StreamState


class SwitchingScorer:
    """A stream keeps the scorer that was current at its first speech, so one model judges it."""

    def __init__(self, scorer: Scorer) -> None:
        self.current = scorer
        self._scorers: dict[Origin, Scorer] = {}  # of the streams that have had speech

    @property
    def open_streams(self) -> dict[Origin, StreamState]:
        """Any thread may read it."""
        scorers = self._scorers.copy()
        streams = self.current.open_streams
        for scorer in set(scorers.values()) - {self.current}:
            streams |= {
                origin: state
                for origin, state in scorer.open_streams.items()
                if scorers.get(origin) is scorer
            }
        return streams

    def process_items(self, items: Iterable[ScorerInput]) -> Iterator[Event | HistoryRecord]:
        for scorer, group in groupby(items, self._select_scorer):
            yield from scorer.process_items(list(group))

    def _select_scorer(self, item: ScorerInput) -> Scorer:
        if isinstance(item, Speech | Unscored):
            origin = item.origin if isinstance(item, Speech) else item.gap.origin
            return self._scorers.setdefault(origin, self.current)
        return (
            self._scorers.pop(item.origin, self.current)
            if isinstance(item, Ended)
            else self.current
        )
