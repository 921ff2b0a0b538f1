"""Assembly of the encoders and heads into one ONNX graph."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from snap_agent.model.contract import EFFORT_INPUT, RECALL_OUTPUT, SLICES_INPUT, Effort
from snap_agent.model.runtime import FLOAT16_ROUTE, ROUTE_INPUT
from snap_exporter.graph.builder import GraphBuilder, Value, declare_tensor
from snap_exporter.graph.exits import add_readout
from snap_exporter.graph.head import Head, Readout, SourceHead
from snap_exporter.graph.speakers import SLICE_SAMPLES, SpeakerNetwork, add_speaker_network

BLOCK_INPUTS = (
    declare_tensor("blocks", ["blocks", "samples"]),
    declare_tensor(ROUTE_INPUT, [ROUTE_INPUT]),
)


# Adds the nodes from the `blocks` input to [blocks, width] embeddings. Returns those to score and,
# with early exits, also those of the full encoder.
Encode = Callable[[GraphBuilder], list[Value]]


def build_float_graph(encode: Encode, width: int, head: Head | None) -> ModelProto:
    g = GraphBuilder("float32")
    return _add_outputs(g, encode(g), width, head)


def build_quantized_graph(
    encode: Encode,
    width: int,
    float_parts: Collection[str],
    head: Head | None,
    source: SourceHead | None,
    speakers: SpeakerNetwork | None = None,
    recall: Readout | None = None,
) -> ModelProto:
    """With `speakers`, the encoder is skipped when the `blocks` input has no rows."""
    g = GraphBuilder("int8", frozenset(float_parts))
    if speakers:
        encode = partial(_encode_unless_empty, encode=encode, width=width)
    route = g.add_node("Squeeze", g.add_node("Shape", ROUTE_INPUT), [0])
    is_half = g.add_node("Equal", route, FLOAT16_ROUTE)
    half, integer = g.build_branch("float16", encode), g.build_branch("int8", encode)
    taps = g.add_multi_output_node(
        "If", len(half.output), is_half, then_branch=half, else_branch=integer
    )
    return _add_outputs(g, taps, width, head, source, speakers, recall)


def _encode_unless_empty(g: GraphBuilder, encode: Encode, width: int) -> list[Value]:
    taps: list[Value] = []

    def add_encoder() -> list[Value]:
        taps.extend(encode(g))
        return taps

    def add_empty_taps() -> list[Value]:
        return [g.add_node("Reshape", "blocks", [0, width]) for _ in taps]

    has_blocks = g.add_node("Less", 0, g.add_node("Shape", "blocks", end=1))
    return g.add_conditional(has_blocks, add_encoder, add_empty_taps)


def _add_outputs(
    g: GraphBuilder,
    taps: list[Value],
    width: int,
    head: Head | None,
    source: SourceHead | None = None,
    speakers: SpeakerNetwork | None = None,
    recall: Readout | None = None,
) -> ModelProto:
    pooled, full_pooled = taps[0], taps[-1]
    inputs = list(BLOCK_INPUTS)
    outputs = [declare_tensor("pooled", ["blocks", width])]
    g.add_output(pooled, "pooled")
    if pooled != full_pooled:
        # An input with an initializer of the same name is optional.
        inputs.append(declare_tensor(EFFORT_INPUT, [], TensorProto.INT64))
        default = np.array(Effort.NO_EXITS, np.int64)
        g.constants[EFFORT_INPUT] = numpy_helper.from_array(default, EFFORT_INPUT)
    if head:
        inputs.append(declare_tensor("earlier", ["earlier", width]))
        inputs.append(declare_tensor("windows", ["windows", "members"], TensorProto.INT64))
        outputs.append(declare_tensor("logits", ["windows"]))
        g.add_output(add_window_logits(g, pooled, head), "logits")
    if source:
        outputs.append(declare_tensor("signatures", ["blocks", len(source.offset)]))
        z = g.add_node("Div", full_pooled, g.add_node("ReduceL2", full_pooled, [1]))
        projected = g.add_node("MatMul", z, source.projection)
        g.add_output(g.add_node("Add", projected, source.offset), "signatures")
    if recall:
        outputs.append(declare_tensor(RECALL_OUTPUT, ["blocks", 1]))
        z = g.add_node("Div", pooled, g.add_node("ReduceL2", pooled, [1]))
        g.add_output(add_readout(g, z, recall), RECALL_OUTPUT)
    if speakers:
        inputs.append(declare_tensor(SLICES_INPUT, [SLICES_INPUT, SLICE_SAMPLES]))
        silence = np.zeros((1, SLICE_SAMPLES), np.float32)
        g.constants[SLICES_INPUT] = numpy_helper.from_array(silence, SLICES_INPUT)
        outputs.append(declare_tensor("speakers", [SLICES_INPUT, len(speakers.biases[-1])]))
        g.add_output(add_speaker_network(g, SLICES_INPUT, speakers), "speakers")
    return g.build_model(inputs, outputs)


def add_window_logits(g: GraphBuilder, pooled: Value, head: Head) -> Value:
    """Add the head. Each row of `windows` indexes [earlier, pooled], padded with -1."""
    rows = g.add_node("Concat", "earlier", pooled, np.zeros((1, len(head.weights))), axis=0)
    total = g.add_node("ReduceSum", g.add_node("Gather", rows, "windows"), [1], keepdims=0)
    z = g.add_node("Div", total, g.add_node("ReduceL2", total, [1]))
    along_subspace = g.add_node("MatMul", g.add_node("MatMul", z, head.subspace), head.subspace.T)
    nulled = g.add_node("Sub", z, along_subspace)
    logit = g.add_node("ReduceSum", g.add_node("Mul", nulled, head.weights), [1], keepdims=0)
    return g.add_node("Add", logit, head.bias)
