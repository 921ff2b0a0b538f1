"""The transformer block shared by WavLM, wav2vec 2.0 and Whisper."""

from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np

from snap_exporter.backbones.checkpoint import Tensors
from snap_exporter.graph.builder import GraphBuilder, Value
from snap_exporter.graph.matmul import GELU_MINIMUM, add_linear
from snap_exporter.recipe import Tap


@dataclass(frozen=True)
class BlockStyle:
    """A family's submodule names and layer normalization position."""

    attention: str
    attention_norm: str
    up_projection: str
    down_projection: str
    head_count: int
    norm_first: bool
    epsilon: float = 1e-5


def add_layer_norm(builder: GraphBuilder, x: Value, norm: Tensors, epsilon: float = 1e-5) -> Value:
    return builder.add_node("LayerNormalization", x, norm["weight"], norm["bias"], epsilon=epsilon)


def add_dense(
    builder: GraphBuilder,
    x: Value,
    layer: Tensors,
    part: str,
    *,
    min_activation: float | None = None,
) -> Value:
    return builder.add_node(
        "Add",
        add_linear(builder, x, layer["weight"], part, min_activation=min_activation),
        layer.get_bias(),
    )


def add_transformer_block(
    builder: GraphBuilder,
    x: Value,
    block: Tensors,
    style: BlockStyle,
    depth: int,
    encoder: str,
    attention_bias: Callable[[Value], Value] | None = None,
) -> Generator[tuple[Tap, Value], None, Value]:
    """Add one block to the graph. Yields its taps in order, and returns its output.

    `attention_bias` maps the attention input to a [blocks, heads, frames, frames] bias.
    """
    part = f"{encoder}.block{depth}"

    def apply_pre_norm(x: Value, norm: str) -> Value:
        return (
            add_layer_norm(builder, x, block.select_prefix(norm), style.epsilon)
            if style.norm_first
            else x
        )

    def add_residual(x: Value, residual: Value, norm: str) -> Value:
        x = builder.add_node("Add", x, residual)
        return (
            x
            if style.norm_first
            else add_layer_norm(builder, x, block.select_prefix(norm), style.epsilon)
        )

    attention_input = apply_pre_norm(x, style.attention_norm)
    projections = [block.select_prefix(f"{style.attention}.{name}_proj") for name in "qkv"]
    fused = add_linear(
        builder,
        attention_input,
        np.vstack([projection["weight"] for projection in projections]),
        f"{part}.qkv",
    )
    context = builder.add_node(
        "MultiHeadAttention",
        *builder.add_multi_output_node("Split", 3, fused, axis=2, num_outputs=3),
        np.concatenate([projection.get_bias() for projection in projections]),
        "",
        attention_bias(attention_input) if attention_bias else "",
        num_heads=style.head_count,
    )
    attended = add_dense(
        builder, context, block.select_prefix(f"{style.attention}.out_proj"), f"{part}.out"
    )
    x = add_residual(x, attended, style.attention_norm)

    up_projection = block.select_prefix(style.up_projection)
    pre_activation = add_linear(
        builder, apply_pre_norm(x, "final_layer_norm"), up_projection["weight"], f"{part}.expand"
    )
    neurons = builder.add_node("BiasGelu", pre_activation, up_projection.get_bias())
    yield ("neurons", depth), neurons
    projected = add_dense(
        builder,
        neurons,
        block.select_prefix(style.down_projection),
        f"{part}.contract",
        min_activation=GELU_MINIMUM,
    )
    x = add_residual(x, projected, "final_layer_norm")
    yield ("layers", depth), x
    return x
