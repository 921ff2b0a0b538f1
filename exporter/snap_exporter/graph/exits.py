"""Early exits: blocks that a shallow tap scores with confidence skip the deeper layers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from snap_agent.model.contract import EFFORT_INPUT, Effort
from snap_agent.units import Float32Array
from snap_exporter.graph.builder import GraphBuilder, Value
from snap_exporter.graph.head import Readout


@dataclass(frozen=True)
class EarlyExit:
    """A linear predictor of the head's logit. Blocks exit below `bar` or above `upper_threshold`.

    An exited block is still pooled into windows, so it gets a typical embedding for that logit.
    """

    weights: Float32Array  # on the tap at unit length
    bias: float
    bar: float
    typical: Float32Array  # embedding at logit `bar`, per unit of this tap's norm
    slope: Float32Array  # derivative of `typical` with respect to the logit
    # If the model estimates recall: a predictor of its logit, which is 0 at `typical`, and the
    # derivative of `typical` with respect to that.
    recall: Readout | None = None
    recall_slope: Float32Array | None = None
    upper_threshold: float = np.inf


def add_readout(g: GraphBuilder, z: Value, readout: Readout) -> Value:
    return g.add_node("Add", g.add_node("MatMul", z, readout.weights), readout.bias)


def add_early_exits(
    g: GraphBuilder, exits: Iterator[tuple[EarlyExit, Value]], finish_encoder: Callable[[], Value]
) -> list[Value]:
    """Return the embeddings to score, and the full encoder's (invalid for a skipped block).

    Each item of `exits` adds the encoder's nodes up to its tap; `finish_encoder` adds the rest.
    """
    if not (next_exit := next(exits, None)):
        pooled = finish_encoder()
        return [pooled, g.add_node("Identity", pooled)]
    early_exit, tap = next_exit
    norm = g.add_node("ReduceL2", tap, [1])
    predicted_logit = g.add_node(
        "Div", g.add_node("ReduceSum", g.add_node("Mul", tap, early_exit.weights), [1]), norm
    )
    excess = g.add_node("Add", predicted_logit, early_exit.bias - early_exit.bar)
    typical = g.add_node("Add", g.add_node("Mul", excess, early_exit.slope), early_exit.typical)
    if early_exit.recall and early_exit.recall_slope is not None:
        recall_logit = add_readout(g, g.add_node("Div", tap, norm), early_exit.recall)
        typical = g.add_node(
            "Add", typical, g.add_node("Mul", recall_logit, early_exit.recall_slope)
        )
    substitute = g.add_node("Mul", typical, norm)
    upper_excess = early_exit.upper_threshold - early_exit.bar

    def add_overshoot(lower_efforts: set[Effort], upper_efforts: set[Effort]) -> Value:
        """Return each block's distance beyond the thresholds that apply at this `effort`."""
        bounds = [
            [0.0 if effort in lower_efforts else -np.inf for effort in Effort],
            [upper_excess if effort in upper_efforts else np.inf for effort in Effort],
        ]
        lower, upper = (g.add_node("Gather", row, EFFORT_INPUT) for row in bounds)
        return g.add_node("Max", g.add_node("Sub", lower, excess), g.add_node("Sub", excess, upper))

    def add_remaining_layers() -> list[Value]:
        scored, full_pooled = add_early_exits(g, exits, finish_encoder)
        # Selected per block, so that a score does not depend on the rest of the batch.
        efforts = set(Effort) - {Effort.NO_EXITS}
        has_exited = g.add_node("Less", 0.0, add_overshoot(efforts, efforts))
        return [g.add_node("Where", has_exited, substitute, scored), full_pooled]

    if g.route != "int8":  # GPU batches are too large for all blocks to exit
        return add_remaining_layers()
    overshoot = add_overshoot({Effort.MINIMAL, Effort.SYNTHETIC_SIGNATURES}, {Effort.MINIMAL})
    return g.add_conditional(
        g.add_node("Less", 0.0, g.add_node("ReduceMin", overshoot, keepdims=0)),
        lambda: [g.add_node("Identity", substitute) for _ in range(2)],
        add_remaining_layers,
    )
