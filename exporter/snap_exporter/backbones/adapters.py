"""Low-rank updates of a checkpoint's weights, which are merged as each tensor is read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from snap_agent.units import Float32Array
from snap_exporter.backbones.checkpoint import Checkpoint


@dataclass(frozen=True)
class LowRankUpdate:
    up: NDArray[np.float16]  # [outputs, rank]
    down: NDArray[np.float16]  # [rank, inputs]


def merge_adapters(checkpoint: Checkpoint, adapters: Mapping[str, LowRankUpdate]) -> Checkpoint:
    """Return `checkpoint` with `up @ down` added to each tensor that `adapters` names."""
    tensors = checkpoint.tensors
    updates = {tensors.stored_names.get(name): update for name, update in adapters.items()}

    def read_merged(stored_name: str) -> Float32Array:
        tensor = np.asarray(tensors.read(stored_name), np.float32)
        if update := updates.get(stored_name):
            delta = np.matmul(update.up, update.down, dtype=np.float32)
            tensor = tensor + delta.reshape(tensor.shape)
        return tensor

    return replace(checkpoint, tensors=replace(tensors, read=read_merged))
