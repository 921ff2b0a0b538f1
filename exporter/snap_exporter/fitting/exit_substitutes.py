"""The embeddings that stand in for blocks that exit early. Needs no train extra."""

from dataclasses import replace

import numpy as np

from snap_agent.units import Float32Array
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.graph.exits import EarlyExit
from snap_exporter.graph.head import Readout, normalize_rows, project_out


def create_exit(
    readout: Readout,
    bar: float,
    typical: Float32Array,
    fitted: FittedModel,
    upper_threshold: float = np.inf,
) -> EarlyExit:
    """Return an exit whose substitute embedding has the values that `readout` predicts.

    Those are the logit and, if `fitted` estimates recall, the logit of that.
    """
    target = get_readout(fitted)
    # Each slope changes one value, and is orthogonal to `typical`, so it preserves the norm.
    directions = project_out(target.weights.T, np.column_stack([fitted.head.subspace, typical]))
    slopes = np.linalg.norm(typical) * np.linalg.pinv(directions).T
    expected = bar * np.eye(1, len(slopes), dtype=np.float32)[0]
    typical = typical + (expected - target.compute_values(normalize_rows(typical))) @ slopes
    early_exit = EarlyExit(
        readout.weights[:, 0],
        float(readout.bias[0]),
        bar,
        typical,
        slopes[0],
        upper_threshold=upper_threshold,
    )
    if fitted.recall:
        return replace(early_exit, recall=readout.select_value(1), recall_slope=slopes[1])
    return early_exit


def get_readout(fitted: FittedModel) -> Readout:
    return Readout.concatenate([fitted.head.to_readout(), *filter(None, [fitted.recall])])
