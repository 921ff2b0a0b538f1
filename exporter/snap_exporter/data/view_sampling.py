"""Chooses the clips that get each training view."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from snap_agent.storage import compute_file_digest
from snap_exporter.data.datasets import Clip
from snap_exporter.recipe import Recipe


def assign_views(clips: Sequence[Clip], recipe: Recipe) -> NDArray[np.bool_]:
    """Return a [views, clips] mask that follows `recipe.view_fractions`.

    This is systematic sampling, so each clip gets about the same number of views. It ignores the
    other clips, so cached views stay in use when clips are added or a fraction is raised.
    """
    phases = np.array([int(compute_file_digest(clip.path)[:8], 16) / 2**32 for clip in clips])
    return np.array(
        [
            (phases + index / len(recipe.views)) % 1 < recipe.view_fractions.get(view, 1)
            for index, view in enumerate(recipe.views)
        ]
    )
