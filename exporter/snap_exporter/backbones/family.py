"""The interface that each encoder architecture implements."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from snap_exporter.backbones.checkpoint import Checkpoint
from snap_exporter.graph.builder import GraphBuilder, Value
from snap_exporter.recipe import Encoder, Tap

# Yields [blocks, frames, width] values in computation order. Nodes are added and tensors are read
# only as the iterator advances.
Taps = Iterator[tuple[Tap, Value]]


class LazyTaps(dict[Tap, Value]):
    """Tap values by tap. Looking up a missing tap adds the encoder's nodes up to that tap."""

    def __init__(self, taps: Taps) -> None:
        self._taps = taps

    def __missing__(self, tap: Tap) -> Value:
        return self.build_taps([tap])[tap]

    def build_taps(self, taps: Iterable[Tap]) -> "LazyTaps":
        """Add graph nodes until all of `taps` exist, and return self."""
        requested = set(taps)
        while not self.keys() >= requested:
            self.update([next(self._taps)])
        return self


@dataclass(frozen=True)
class Family:
    # Takes unit-variance audio, [blocks, samples, 1], and the prefix of its matmul names.
    taps: Callable[[GraphBuilder, Value, Checkpoint, Encoder, str], Taps]
    task_prefix: str  # tensor name prefix in fine-tuned checkpoints, such as ASR models
    depth_key: str = "num_hidden_layers"  # the three *_key fields name keys of config.json
    width_key: str = "hidden_size"
    neurons_key: str = "intermediate_size"
    feed_forward_count: int = 1  # per block
    specific_recipe_keys: tuple[str, ...] = ()  # Encoder fields that only this family reads
