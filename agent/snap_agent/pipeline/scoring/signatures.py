"""Signatures: source-head outputs, with high cosine similarity within one generator."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from snap_agent.events import UNKNOWN_GENERATOR
from snap_agent.units import Float32Array


def merge_signatures(blocks: Iterable[Float32Array]) -> Float32Array:
    """Return the unit-length mean of the block signatures `blocks`."""
    total = np.sum(list(blocks), axis=0)
    return np.asarray(total / np.linalg.norm(total), np.float32)


@dataclass(frozen=True)
class KnownGenerators:
    names: Sequence[str]
    # Mean unit signature per generator. It is not renormalized, so a dot product with it is the
    # mean similarity to the generator's clips.
    means: Float32Array
    named_above: float

    def identify_generator(self, blocks: Iterable[Float32Array | None]) -> str:
        """Return the generator of the block signatures `blocks`, ignoring each None."""
        if not (signatures := [block for block in blocks if block is not None]):
            return UNKNOWN_GENERATOR
        similarities = self.means @ merge_signatures(signatures)
        best = int(similarities.argmax())
        return self.names[best] if similarities[best] > self.named_above else UNKNOWN_GENERATOR
