"""A whole clip's verdict and signature."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from snap_agent.errors import InputError
from snap_agent.events import Alert, Clear, Error, Event, Origin, Score, Summary, Verdict
from snap_agent.model.inference import Model
from snap_agent.pipeline.items import ScorerInput
from snap_agent.pipeline.scoring.scorer import Scorer
from snap_agent.pipeline.scoring.signatures import merge_signatures
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.sources.files.batch import segment_paths
from snap_agent.sources.files.reader import FileReader
from snap_agent.units import Float32Array


@dataclass(frozen=True)
class ClipResult:
    """The result for a clip's highest-scoring speaker."""

    verdict: Verdict
    p_synthetic: float | None
    signature: Float32Array | None  # of unit length; None with too little speech or no source head
    review: bool = False
    expected_recall: float | None = None  # as in the summary


def score_clip_file(
    model: Model, threshold: float, name: str, factory: SegmenterFactory
) -> ClipResult:
    return score_clip(model, threshold, segment_paths([name], FileReader(factory)))


def score_clip(
    model: Model, threshold: float, items: Iterable[ScorerInput], needs_signature: bool = True
) -> ClipResult:
    """Score `items` as one clip. Raises InputError if they contain an error.

    Without `needs_signature` the result has no signature, and blocks can exit early.
    """
    signatures: dict[tuple[Origin, int], list[Float32Array]] = defaultdict(list)

    def add_signature(origin: Origin, speaker: int, signature: Float32Array) -> None:
        signatures[origin, speaker].append(signature)

    scorer = Scorer(model, threshold, on_signature=add_signature if needs_signature else None)
    events = list(scorer.score_items(items))
    if error := next((event for event in events if isinstance(event, Error)), None):
        raise InputError(f"{error.input}: {error.message}")
    summaries = (event for event in events if isinstance(event, Summary))
    party = max(summaries, key=lambda summary: summary.p_synthetic or 0)
    result = ClipResult(party.verdict, party.p_synthetic, None, party.review, party.expected_recall)
    if party.p_synthetic is None or not signatures:
        return result
    key = party.origin, max(party.speakers, key=lambda entry: entry.p_synthetic or 0).speaker
    speaker_events = [
        event
        for event in events
        if isinstance(event, Score | Alert | Clear) and (event.origin, event.speaker) == key
    ]
    blocks = signatures[key]
    suspect_indices = sorted(
        set(_find_suspect_blocks(speaker_events, model.contract.window_blocks))
    )
    signature = merge_signatures([blocks[index] for index in suspect_indices] or blocks)
    return replace(result, signature=signature)


def _find_suspect_blocks(events: Sequence[Event], window_blocks: int) -> Iterator[int]:
    """Yield the block indices of each run of positive windows that includes an alert."""
    is_positive: list[bool] = []
    alerting: list[bool] = []
    for event in events:
        if isinstance(event, Score):
            is_positive.append(event.p_synthetic > 0.5)
            alerting.append(any(alerting[-1:]))
        elif isinstance(event, Alert | Clear):
            alerting[-1] = isinstance(event, Alert)
    for is_suspect, run in groupby(
        range(len(is_positive)), lambda index: is_positive[index] or alerting[index]
    ):
        blocks = list(run)
        if is_suspect and any(alerting[index] for index in blocks):
            # A window turns positive once about half of its blocks are synthetic.
            yield from range(max(0, blocks[0] - window_blocks // 2), blocks[-1] + 1)
