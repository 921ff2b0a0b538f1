"""The standalone interface: `waveform` in, `p_synthetic` out, with the int8 route only."""

from collections.abc import Collection

import numpy as np
from onnx import ModelProto, numpy_helper

from snap_agent.model.contract import EFFORT_INPUT, Effort
from snap_agent.pipeline.segmentation.gate import MIN_TAIL_FRACTION
from snap_exporter.graph.assembly import Encode, add_window_logits
from snap_exporter.graph.builder import GraphBuilder, Value, declare_tensor
from snap_exporter.graph.head import Head
from snap_exporter.recipe import Recipe

WAVEFORM_INPUT, PROBABILITY_OUTPUT = "waveform", "p_synthetic"


def build_standalone_graph(
    encode: Encode, recipe: Recipe, float_parts: Collection[str], head: Head
) -> ModelProto:
    """Return a graph from [batch, samples] of speech to the sigmoid of each row's mean logit."""
    g = GraphBuilder("int8", frozenset(float_parts))
    if recipe.exits:
        effort = np.array(Effort.MINIMAL, np.int64)
        g.constants[EFFORT_INPUT] = numpy_helper.from_array(effort, EFFORT_INPUT)
    g.add_output(g.add_constant(np.empty((0, len(head.weights)))), "earlier")

    def encode_block(g: GraphBuilder, block: Value) -> Value:
        g.add_output(block, "blocks")
        return encode(g)[0]

    blocks = _add_blocks(g, recipe.block_samples)
    # One block at a time, as in the agent: rounding and early exits then ignore the batch.
    pooled = g.map_blocks(g.add_node("Flatten", blocks, axis=2), encode_block)
    windows = _add_windows(g, blocks, recipe.window_blocks)
    g.add_output(g.add_node("Flatten", windows, axis=2), "windows")
    logits = g.add_node(
        "Reshape", add_window_logits(g, pooled, head), g.add_node("Shape", windows, end=2)
    )
    mean_logit = g.add_node("ReduceMean", logits, [1], keepdims=0)
    # ONNX Runtime's Sigmoid has an absolute error of 1e-7, which distorts small probabilities.
    odds_against = g.add_node("Exp", g.add_node("Neg", mean_logit))
    g.add_output(g.add_node("Div", 1.0, g.add_node("Add", odds_against, 1.0)), PROBABILITY_OUTPUT)
    return g.build_model(
        [declare_tensor(WAVEFORM_INPUT, ["batch", "samples"])],
        [declare_tensor(PROBABILITY_OUTPUT, ["batch"])],
    )


def _add_blocks(g: GraphBuilder, block_samples: int) -> Value:
    """Return [batch, blocks, block_samples], cut as `SpeechGate` cuts a channel's speech."""
    # At least 1, so that an empty waveform fails in Gather instead of dividing by zero.
    sample_count = g.add_node("Max", g.get_frame_count(WAVEFORM_INPUT), 1)
    min_tail_samples = round(MIN_TAIL_FRACTION * block_samples)
    start_limit = g.add_node("Max", g.add_node("Sub", sample_count, min_tail_samples - 1), 1)
    last_start = g.add_node("Max", g.add_node("Sub", sample_count, block_samples), 0)
    starts = g.add_node("Min", g.add_node("Range", 0, start_limit, block_samples), last_start)
    # Hidden from shape inference, as in the agent's graph. A static length enables other fusions,
    # whose rounding moves logits by up to 0.2.
    block_length = g.add_node("Add", g.add_node("Mul", sample_count, 0), block_samples)
    offsets = g.add_node("Mod", g.add_node("Range", 0, block_length, 1), sample_count)
    indices = g.add_node("Add", g.add_node("Unsqueeze", starts, [1]), offsets)
    return g.add_node("Gather", WAVEFORM_INPUT, indices, axis=1)


def _add_windows(g: GraphBuilder, blocks: Value, window_blocks: int) -> Value:
    """Return [batch, windows, members] indices into the flattened `blocks`: every full window."""
    block_count = g.get_frame_count(blocks)
    member_count = g.add_node("Min", block_count, window_blocks)
    window_count = g.add_node("Add", g.add_node("Sub", block_count, member_count), 1)
    row_count = g.add_node("Squeeze", g.add_node("Shape", blocks, end=1), [0])
    row_starts = g.add_node("Mul", g.add_node("Range", 0, row_count, 1), block_count)
    windows = g.add_node(
        "Add",
        g.add_node("Unsqueeze", g.add_node("Range", 0, window_count, 1), [1]),
        g.add_node("Range", 0, member_count, 1),
    )
    return g.add_node("Add", g.add_node("Unsqueeze", row_starts, [1, 2]), windows)
