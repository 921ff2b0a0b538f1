"""The evidence for each speaker of one stream, and the summary that it adds up to."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from snap_agent import events
from snap_agent.events import Alert, Clear, Event, Origin, Score, SpeakerSummary, Summary, Verdict
from snap_agent.model.contract import Contract
from snap_agent.pipeline.items import Block, Ended
from snap_agent.pipeline.scoring.policy import AlertPolicy, compute_logit, sigmoid
from snap_agent.pipeline.scoring.signatures import KnownGenerators
from snap_agent.pipeline.scoring.spans import (
    ScoredBlock,
    find_speaker_spans,
    find_synthetic_spans,
    intersect_spans,
)
from snap_agent.pipeline.speakers.splitter import SpeakerSplitter
from snap_agent.units import Float32Array, Span, samples_to_seconds

MAX_UNSCORED_FRACTION = 0.1  # of the speech; with more, a stream without an alert is incomplete


class BlockResult(NamedTuple):
    window_logit: float  # of the window that the block ends
    block_logit: float
    signature: Float32Array | None
    recall_logit: float | None = None


class SpeakerState:
    def __init__(self, contract: Contract, threshold: float) -> None:
        self.policy = AlertPolicy(contract.policy, threshold)
        self.pooled: list[Float32Array] = []  # of the last window's blocks
        self.signatures: deque[Float32Array | None] = deque(maxlen=contract.window_blocks)
        self.blocks: list[ScoredBlock] = []
        self.scored_samples = 0
        self.recall_logit_sum = 0.0
        self.peak_span: events.Span | None = None  # the window in which the evidence peaked


class StreamState:
    """Only the scorer's thread may change it. Any thread may read its properties."""

    def __init__(self, origin: Origin, contract: Contract, threshold: float) -> None:
        self.splitter = contract.speakers and SpeakerSplitter(
            contract.speakers, contract.block_samples
        )
        self.unscored_samples = 0
        self._origin, self._contract, self._threshold = origin, contract, threshold
        self._speakers: dict[int, SpeakerState] = {}
        self._first_alert_s: float | None = None

    @property
    def evidence(self) -> float | None:
        """The most suspicious speaker's, from 0 to 1; None until one has enough speech."""
        return max(filter(None, (policy.evidence for policy in self._policies)), default=None)

    @property
    def is_alerting(self) -> bool:
        return any(policy.is_alerting for policy in self._policies)

    @property
    def needs_review(self) -> bool:
        return any(policy.needs_review for policy in self._policies)

    @property
    def alert_count(self) -> int:
        return sum(policy.alert_count for policy in self._policies)

    @property
    def policies_by_speaker(self) -> dict[int, AlertPolicy]:
        return {speaker: state.policy for speaker, state in self._speakers.copy().items()}

    @property
    def _policies(self) -> list[AlertPolicy]:
        return list(self.policies_by_speaker.values())

    def get_speaker(self, speaker: int) -> SpeakerState:
        if speaker not in self._speakers:
            self._speakers[speaker] = SpeakerState(self._contract, self._threshold)
        return self._speakers[speaker]

    def release_closed_speakers(self) -> None:
        """Free the embeddings of the speakers that the splitter no longer tracks."""
        if self.splitter:
            for speaker in self._speakers.keys() - self.splitter.open_speakers:
                self._speakers[speaker].pooled.clear()

    def add_result(
        self, speaker: int, block: Block, result: BlockResult, known: KnownGenerators | None
    ) -> Iterator[Event]:
        """Yield the block's Score, and an Alert or a Clear if the speaker's state changes."""
        state = self.get_speaker(speaker)
        policy, was_alerting = state.policy, state.policy.is_alerting
        evidence = policy.update(result.window_logit)
        state.scored_samples += block.new_samples
        state.recall_logit_sum += result.recall_logit or 0
        state.blocks.append(ScoredBlock(block.runs, result.block_logit, policy.is_alerting))
        # A block that scores as genuine has no generator. If it exited early, it has no signature.
        state.signatures.append(result.signature if result.block_logit > 0 else None)
        window = state.blocks[-self._contract.window_blocks :]
        [span] = _convert_spans([(min(member.runs[0][0] for member in window), block.end_sample)])
        if evidence == policy.peak:
            state.peak_span = span
        yield Score(self._origin, *span, sigmoid(result.window_logit), speaker=speaker)
        if policy.is_alerting and not was_alerting:
            self._first_alert_s = self._first_alert_s or span[1]
            name = known.identify_generator(state.signatures) if known else None
            yield Alert(self._origin, *span, evidence, name, speaker=speaker)
        elif was_alerting and not policy.is_alerting:
            yield Clear(self._origin, *span, evidence, speaker=speaker)

    def create_summary(self, ended: Ended) -> Summary:
        """Return the stream's summary, whose verdict is that of its most suspicious speaker."""
        states = self._speakers or {0: SpeakerState(self._contract, self._threshold)}
        suspect = max(states.values(), key=lambda state: state.policy.peak or 0)
        verdict = self._choose_verdict(suspect.policy, ended)
        needs_review = verdict == "not_detected" and suspect.policy.needs_review
        turns = find_speaker_spans({speaker: state.blocks for speaker, state in states.items()})
        synthetic_spans = sorted(
            span
            for speaker, state in states.items()
            for span in intersect_spans(find_synthetic_spans(state.blocks), turns[speaker])
        )
        speakers = (
            SpeakerSummary(
                speaker,
                self._choose_verdict(state.policy, ended),
                state.policy.peak,
                samples_to_seconds(state.scored_samples),
                _convert_spans(turns[speaker]),
            )
            for speaker, state in sorted(self._speakers.items())
            if state.blocks
        )
        return Summary(
            ended.origin,
            verdict,
            suspect.policy.peak,
            audio_s=samples_to_seconds(ended.audio_samples),
            speech_s=samples_to_seconds(ended.speech_samples),
            alerts=self.alert_count,
            scored_s=samples_to_seconds(sum(state.scored_samples for state in states.values())),
            spans=_convert_spans(synthetic_spans),
            review=needs_review,
            first_alert_s=self._first_alert_s,
            sha256=ended.sha256,
            lost_packets=ended.lost_packets,
            speakers=tuple(speakers),
            review_span=suspect.peak_span if needs_review else None,
            expected_recall=self._estimate_recall() if verdict == "not_detected" else None,
        )

    def _estimate_recall(self) -> float | None:
        """Return the recall on the roughest speaker's line, if the model estimates it."""
        if (slope := self._contract.recall_slope) is None:
            return None
        states = (state for state in self._speakers.values() if state.blocks)
        logit = min(state.recall_logit_sum / len(state.blocks) for state in states)
        return round(sigmoid(logit - slope * compute_logit(self._threshold)), 2)

    def _choose_verdict(self, policy: AlertPolicy, ended: Ended) -> Verdict:
        """Unscored audio may be any speaker's, so it makes each one without an alert incomplete."""
        # Lost audio is assumed to have held the same fraction of speech as the rest.
        lost_fraction = ended.lost_samples / max(1, ended.audio_samples + ended.lost_samples)
        unscored_fraction = self.unscored_samples / max(1, ended.speech_samples)
        missing_fraction = lost_fraction + (1 - lost_fraction) * unscored_fraction
        is_incomplete = missing_fraction > MAX_UNSCORED_FRACTION or ended.is_truncated
        return "incomplete" if is_incomplete and not policy.alert_count else policy.verdict


def _convert_spans(spans: Iterable[Span]) -> tuple[events.Span, ...]:
    return tuple((samples_to_seconds(start), samples_to_seconds(end)) for start, end in spans)
