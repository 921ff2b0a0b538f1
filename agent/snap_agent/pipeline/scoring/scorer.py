"""Speech in, events out. Blocks of any number of streams share one run of the graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import starmap, zip_longest

from snap_agent.events import Event, GapReason, Origin, Start
from snap_agent.model.contract import Effort
from snap_agent.model.inference import Model
from snap_agent.pipeline.items import Ended, HistoryRecord, ScorerInput, Speech, Unscored
from snap_agent.pipeline.scoring.signatures import KnownGenerators
from snap_agent.pipeline.scoring.stream_state import BlockResult, SpeakerState, StreamState
from snap_agent.pipeline.speakers.splitter import SpeakerBlock
from snap_agent.units import Float32Array

MAX_BATCH_ITEMS = 512  # so that a long run of silent files is still reported as it is read


@dataclass(frozen=True, slots=True)
class _SpeakerSpeech(Speech):
    """A block of one speaker. Without a speaker network, every block is speaker 0."""

    speaker: int


def batch_items(items: Iterable[ScorerInput], max_blocks: int) -> Iterator[list[ScorerInput]]:
    """Group `items` in order. An item that no block precedes in its batch is passed on at once."""
    batch: list[ScorerInput] = []
    block_count = 0
    for item in items:
        batch.append(item)
        block_count += isinstance(item, Speech)
        if block_count in (0, max_blocks) or len(batch) == MAX_BATCH_ITEMS:
            yield batch
            batch, block_count = [], 0
    if batch:
        yield batch


class Scorer:
    """Use from one thread at a time, except for `open_streams`."""

    def __init__(
        self,
        model: Model,
        threshold: float,
        known: KnownGenerators | None = None,
        on_signature: Callable[[Origin, int, Float32Array], None] | None = None,
        on_failure: Callable[[Exception], None] | None = None,
    ) -> None:
        """`on_signature` gets each block's stream, speaker and signature.

        With `on_failure`, a batch that the model fails on becomes gaps instead of an exception.
        """
        self._on_failure = on_failure
        self._model, self._threshold = model, threshold
        self._known, self._on_signature = known, on_signature
        self._effort = Effort.SYNTHETIC_SIGNATURES if known else Effort.MINIMAL
        if on_signature:
            self._effort = Effort.SIGNATURES
        self._streams: dict[Origin, StreamState] = {}

    @property
    def open_streams(self) -> dict[Origin, StreamState]:
        return self._streams.copy()

    def score_items(self, items: Iterable[ScorerInput]) -> Iterator[Event]:
        """Yield the events for `items`, in order. They do not depend on how items are batched."""
        return (item for item in self.process_items(items) if not isinstance(item, HistoryRecord))

    def process_items(self, items: Iterable[ScorerInput]) -> Iterator[Event | HistoryRecord]:
        """As `score_items`, with each HistoryRecord passed through in its position."""
        for batch in batch_items(items, self._model.batch_blocks):
            try:
                embeddings = self._embed_speakers(batch)
            except Exception as error:  # ONNX Runtime's errors share no narrower base
                batch, embeddings = self._handle_failure(error, batch), iter(())
            batch = list(self._split_speakers(batch, embeddings))
            try:
                results = self._score_speech([i for i in batch if isinstance(i, _SpeakerSpeech)])
            except Exception as error:
                batch, results = self._handle_failure(error, batch), iter(())
            yield from self._emit_events(batch, results)

    def _get_stream(self, origin: Origin) -> StreamState:
        if origin not in self._streams:
            self._streams[origin] = StreamState(origin, self._model.contract, self._threshold)
        return self._streams[origin]

    def _handle_failure(self, error: Exception, batch: list[ScorerInput]) -> list[ScorerInput]:
        if self._on_failure is None:
            raise error
        self._on_failure(error)
        return [
            Unscored.from_speech(item, GapReason.MODEL_FAILED) if isinstance(item, Speech) else item
            for item in batch
        ]

    def _embed_speakers(self, batch: Sequence[ScorerInput]) -> Iterator[Float32Array]:
        blocks = [item.block.samples for item in batch if isinstance(item, Speech)]
        has_work = blocks and self._model.contract.speakers
        return iter(self._model.embed_speakers(blocks) if has_work else ())

    def _split_speakers(
        self, batch: Sequence[ScorerInput], embeddings: Iterator[Float32Array]
    ) -> Iterator[ScorerInput]:
        """Replace each Speech by the single-speaker blocks that it completes."""
        for item in batch:
            if isinstance(item, Speech | Ended):
                splitter = self._get_stream(item.origin).splitter
                if isinstance(item, Ended):
                    blocks = splitter.close() if splitter else []
                elif splitter:
                    blocks = splitter.push_block(item.block, next(embeddings))
                else:
                    blocks = [SpeakerBlock(0, item.block)]
                yield from (
                    _SpeakerSpeech(item.origin, block, speaker) for speaker, block in blocks
                )
            if not isinstance(item, Speech):
                yield item

    def _score_speech(self, speech: Sequence[_SpeakerSpeech]) -> Iterator[BlockResult]:
        """A window holds the last blocks of one speaker, whoever spoke between them."""
        if not speech:
            return iter(())
        states = [self._get_stream(item.origin).get_speaker(item.speaker) for item in speech]
        cached: list[Float32Array] = []
        last_windows: dict[SpeakerState, list[int]] = {}
        for state in dict.fromkeys(states):
            last_windows[state] = list(range(len(cached), len(cached) + len(state.pooled)))
            cached += state.pooled
        windows = []
        for row, state in enumerate(states, len(cached)):
            last_windows[state] = [*last_windows[state], row][-self._model.contract.window_blocks :]
            windows += [last_windows[state], [row]]
        pooled, logits, signatures, recall_logits = self._model.score_blocks(
            [item.block.samples for item in speech], cached, windows, self._effort
        )
        rows = [*cached, *pooled]
        for state, window in last_windows.items():
            state.pooled = [rows[row].copy() for row in window]
        for origin in {item.origin for item in speech}:
            self._streams[origin].release_closed_speakers()
        columns = (
            logits[::2].tolist(),
            logits[1::2].tolist(),
            () if signatures is None else signatures,
            () if recall_logits is None else recall_logits[:, 0].tolist(),
        )
        return starmap(BlockResult, zip_longest(*columns))

    def _emit_events(
        self, batch: Sequence[ScorerInput], results: Iterator[BlockResult]
    ) -> Iterator[Event | HistoryRecord]:
        for item in batch:
            if isinstance(item, Speech):
                assert isinstance(item, _SpeakerSpeech)
                result, stream = next(results), self._get_stream(item.origin)
                if self._on_signature and result.signature is not None:
                    self._on_signature(item.origin, item.speaker, result.signature)
                yield from stream.add_result(item.speaker, item.block, result, self._known)
            elif isinstance(item, Unscored):
                self._get_stream(item.gap.origin).unscored_samples += item.sample_count
                yield item.gap
            elif isinstance(item, Ended):
                summary = self._get_stream(item.origin).create_summary(item)
                del self._streams[item.origin]
                yield summary
            else:
                if isinstance(item, Start):
                    self._get_stream(item.origin)
                yield item
