"""Carries a model's early exits over to its adapted head."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from snap_exporter.adaptation.channels import EmbeddedChannel
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.fitting.exit_substitutes import create_exit
from snap_exporter.graph.head import Readout, normalize_rows

# In predicted logit, below the lowest of the user's clones. It allows for their generators' other
# clips.
CLONE_MARGIN = 1.0


def adapt_exits(adapted: FittedModel, channels: Sequence[EmbeddedChannel]) -> FittedModel:
    """Return `adapted` with exits that take no block of a clone in `channels`.

    The exits still predict the original head's logit, so they would take the clones that it missed.
    Each threshold is lowered below those, and each substitute is rebuilt for the new head.
    No block exits as synthetic, because that would repeat the original head's false alarms.
    """
    clone_taps = [
        channel.exit_taps[adapted.head.compute_logits(normalize_rows(channel.pooled)) > 0]
        for channel in channels
        if channel.clip.is_synthetic and channel.exit_taps is not None
    ]
    exits = []
    for index, early_exit in enumerate(adapted.exits):
        readout = Readout(early_exit.weights[:, None], np.array([early_exit.bias], np.float32))
        predictions = (
            readout.compute_values(normalize_rows(np.hsplit(taps, len(adapted.exits))[index]))
            for taps in clone_taps
        )
        lowest = min((values.min(initial=np.inf) for values in predictions), default=np.inf)
        bar = min(early_exit.bar, float(lowest) - CLONE_MARGIN)
        readout = Readout.concatenate([readout, *filter(None, [early_exit.recall])])
        exits.append(create_exit(readout, bar, early_exit.typical, adapted))
    return replace(adapted, exits=tuple(exits))
