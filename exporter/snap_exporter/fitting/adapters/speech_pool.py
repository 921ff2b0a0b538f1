"""The gated speech of the training clips in every view, in the training device's memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray


@dataclass(frozen=True)
class SpeechPool:
    blocks: torch.Tensor  # [blocks, samples] at unit variance, ordered by view and then by clip
    block_counts: NDArray[np.int64]  # [views, clips]; 0 where a clip lacks the view or speech

    @classmethod
    def load(cls, files: Sequence[Path], device: torch.device) -> "SpeechPool":
        """Load one file of `write_views` per view onto `device`."""
        counts = np.stack([np.load(file.with_suffix(".npy")) for file in files])
        views = [np.memmap(file, np.float32, "c") for file in files]
        samples = torch.empty(sum(map(len, views)), device=device)
        for target, view in zip(
            torch.split(samples, [len(view) for view in views]), views, strict=True
        ):
            target.copy_(torch.from_numpy(view))
        return cls(samples.view(int(counts.sum()), -1), counts)

    @property
    def first_rows(self) -> NDArray[np.int64]:
        """[views, clips]: the row of `blocks` at which each clip starts."""
        ends = self.block_counts.cumsum().reshape(self.block_counts.shape)
        return np.asarray(ends - self.block_counts)

    def find_rows(self, mask: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Return the rows of `blocks` where `mask`, which broadcasts to [views, clips], is true."""
        is_selected = np.broadcast_to(mask, self.block_counts.shape).ravel()
        return np.flatnonzero(np.repeat(is_selected, self.block_counts.ravel()))
