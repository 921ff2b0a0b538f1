"""The scorer's input items."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from snap_agent.errors import InputError
from snap_agent.events import (
    Error,
    Gap,
    GapReason,
    Origin,
    Recalled,
    Skipped,
    Start,
)
from snap_agent.units import Float32Array, Span, samples_to_seconds


@dataclass(frozen=True, slots=True)
class Block:
    """Speech with its pauses removed. Positions refer to the stream, pauses included."""

    samples: Float32Array
    runs: tuple[Span, ...]  # the stream's sample ranges that `samples` was taken from
    new_samples: int  # count of samples that are in no previous block

    @property
    def start_sample(self) -> int:
        return self.runs[0][0]

    @property
    def end_sample(self) -> int:
        return self.runs[-1][1]


@dataclass(frozen=True, slots=True)
class Speech:
    """A block to score."""

    origin: Origin
    block: Block


@dataclass(frozen=True, slots=True)
class Ended:
    """The end of a stream, with its totals in samples at the model's rate."""

    origin: Origin
    audio_samples: int
    speech_samples: int
    lost_samples: int = 0
    is_truncated: bool = False  # audio of unknown length is missing at the end
    sha256: str | None = None
    lost_packets: int | None = None


@dataclass(frozen=True, slots=True)
class Unscored:
    """A speech block that was dropped before inference."""

    gap: Gap
    sample_count: int

    @classmethod
    def from_speech(cls, speech: Speech, reason: GapReason) -> "Unscored":
        span = (
            samples_to_seconds(speech.block.start_sample),
            samples_to_seconds(speech.block.end_sample),
        )
        return cls(Gap(speech.origin, *span, reason), speech.block.new_samples)


class HistoryRecord:
    """Base of the items that pass through the scorer, in order, to the history only."""


# Those that are events already pass through the scorer.
ScorerInput = Speech | Unscored | Ended | Start | Gap | Skipped | Error | Recalled | HistoryRecord


def collect_blocks(items: Iterable[ScorerInput]) -> dict[Origin, list[Block]]:
    """Return the speech blocks in `items`, grouped by stream.

    Streams are in order of their first block. Raises `InputError` at the first `Error` item.
    """
    blocks: dict[Origin, list[Block]] = defaultdict(list)
    for item in items:
        if isinstance(item, Error):
            raise InputError(f"{item.input}: {item.message}")
        if isinstance(item, Speech):
            blocks[item.origin].append(item.block)
    return dict(blocks)
