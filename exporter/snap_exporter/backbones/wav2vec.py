"""wav2vec 2.0, and WavLM, which adds a gated relative-position bias to it."""

from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from snap_agent.units import Float32Array
from snap_exporter.backbones.checkpoint import Checkpoint, Tensors
from snap_exporter.backbones.family import Family, Taps
from snap_exporter.backbones.transformer import (
    BlockStyle,
    add_dense,
    add_layer_norm,
    add_transformer_block,
)
from snap_exporter.graph.builder import GraphBuilder, Value
from snap_exporter.graph.matmul import GELU_MINIMUM, add_convolution, unfold_samples
from snap_exporter.recipe import Encoder


def build_taps(
    builder: GraphBuilder, audio: Value, checkpoint: Checkpoint, encoder: Encoder, part: str
) -> Taps:
    config, tensors = checkpoint.config, checkpoint.tensors
    style = BlockStyle(
        attention="attention",
        attention_norm="layer_norm",
        up_projection="feed_forward.intermediate_dense",
        down_projection="feed_forward.output_dense",
        head_count=config["num_attention_heads"],
        norm_first=config["do_stable_layer_norm"],
        epsilon=config["layer_norm_eps"],
    )
    x = builder.map_blocks(audio, partial(_add_feature_extractor, checkpoint=checkpoint, part=part))
    x = add_layer_norm(
        builder, x, tensors.select_prefix("feature_projection.layer_norm"), style.epsilon
    )
    x = add_dense(
        builder, x, tensors.select_prefix("feature_projection.projection"), f"{part}.projection"
    )
    x = builder.add_node(
        "Add",
        x,
        _add_position_embedding(builder, x, tensors.select_prefix("encoder.pos_conv_embed.conv")),
    )
    if not style.norm_first:
        x = add_layer_norm(builder, x, tensors.select_prefix("encoder.layer_norm"), style.epsilon)
    yield ("layers", 0), x
    positions = (
        _add_relative_positions(builder, x, config, tensors)
        if config["model_type"] == "wavlm"
        else None
    )
    for index in range(config["num_hidden_layers"]):
        block = tensors.select_prefix(f"encoder.layers.{index}")
        bias = (
            partial(_gate_position_bias, builder, positions, block.select_prefix("attention"))
            if positions
            else None
        )
        x = yield from add_transformer_block(builder, x, block, style, index + 1, part, bias)


WAV2VEC2, WAVLM = (
    Family(build_taps, task_prefix="wav2vec2."),
    Family(build_taps, task_prefix="wavlm."),
)


def _add_feature_extractor(
    builder: GraphBuilder, x: Value, checkpoint: Checkpoint, part: str
) -> Value:
    has_layer_norms = checkpoint.config["feat_extract_norm"] == "layer"
    strides, convolutions = checkpoint.config["conv_stride"], "feature_extractor.conv_layers"
    layers = [
        checkpoint.tensors.select_prefix(f"{convolutions}.{index}") for index in range(len(strides))
    ]
    for index, (layer, stride) in enumerate(zip(layers, strides, strict=True)):
        weight = layer["conv.weight"]
        if index == 0:
            # This layer has one input channel: int8 would save little time and lose the most
            # precision.
            x = unfold_samples(builder, x, weight.shape[2], stride)
            if not has_layer_norms:
                x = _add_group_normed_layer(builder, x, layer)
                continue
            x = builder.add_node("MatMul", x, weight[:, 0].T)
        else:
            name = f"{part}.conv{index + 1}"
            if index == 1 and not has_layer_norms and builder.should_quantize(name):
                x, weight = _balance_channels(
                    builder, x, weight, layers[0].select_prefix("layer_norm")
                )
            # Without a preceding norm, GELU's output can be very small and is often negative.
            min_activation = GELU_MINIMUM if has_layer_norms else None
            x = add_convolution(builder, x, weight, stride, name, min_activation=min_activation)
        if "conv.bias" in layer:
            x = builder.add_node("Add", x, layer["conv.bias"])
        if has_layer_norms:
            x = add_layer_norm(builder, x, layer.select_prefix("layer_norm"))
        x = builder.add_node("Gelu", x)
    return x


def _add_group_normed_layer(builder: GraphBuilder, frames: Value, layer: Tensors) -> Value:
    # Each channel's variance over time follows from the frames' 10 x 10 covariance, so the norm
    # folds into the weights and the graph's largest tensor is written only once.
    weight = layer["conv.weight"][:, 0].T
    centred = builder.add_node("Sub", frames, builder.add_node("ReduceMean", frames, [1]))
    scatter = builder.add_node(
        "MatMul", builder.add_node("Transpose", centred, perm=[0, 2, 1]), centred
    )
    covariance = builder.add_node(
        "Div",
        scatter,
        builder.add_node("Cast", builder.get_frame_count(frames), to=TensorProto.FLOAT),
    )
    variance = builder.add_node(
        "ReduceSum",
        builder.add_node("Mul", builder.add_node("MatMul", covariance, weight), weight),
        [1],
    )
    deviation = builder.add_node(
        "Sqrt", builder.add_node("Add", builder.add_node("Relu", variance), 1e-5)
    )
    folded = builder.add_node("Div", weight * layer["layer_norm.weight"], deviation)
    return builder.add_node(
        "BiasGelu", builder.add_node("MatMul", centred, folded), layer["layer_norm.bias"]
    )


def _balance_channels(
    builder: GraphBuilder, x: Value, weight: Float32Array, norm: Tensors
) -> tuple[Value, Float32Array]:
    """Rescale each input channel between `x` and `weight`, leaving their product unchanged.

    The group norm's gains span three orders of magnitude, which exceeds the range of int8.
    """
    activation_range = 5 * np.abs(norm["weight"]) + np.abs(norm["bias"]) + 1e-3
    factor = np.sqrt((np.abs(weight).max(axis=(0, 2)) + 1e-6) / activation_range)
    return builder.add_node("Mul", x, factor), weight / factor[:, None]


def _add_position_embedding(builder: GraphBuilder, x: Value, conv: Tensors) -> Value:
    if "weight_g" in conv:
        gain, direction = conv["weight_g"], conv["weight_v"]
    else:
        gain, direction = (conv[f"parametrizations.weight.original{i}"] for i in (0, 1))
    weight = gain * direction / np.sqrt(np.square(direction).sum(axis=(0, 1), keepdims=True))
    channels, group_channels, kernel = weight.shape
    weight = weight[..., None]
    if builder.route == "float32":
        stored = builder.add_constant(weight)
    else:
        stored = builder.add_node("Cast", weight.astype(np.float16), to=TensorProto.FLOAT)
    # A 2-D convolution over [frames, blocks] uses ONNX Runtime's direct kernel, which skips padding
    # rows. The kernel is longer than a block, so most rows are padding.
    image = builder.add_node("Unsqueeze", builder.add_node("Transpose", x, perm=[2, 1, 0]), [0])
    pads = [kernel // 2, 0, (kernel - 1) // 2, 0]
    y = builder.add_node("Conv", image, stored, group=channels // group_channels, pads=pads)
    return builder.add_node(
        "BiasGelu",
        builder.add_node("Transpose", builder.add_node("Squeeze", y, [0]), perm=[2, 1, 0]),
        conv["bias"],
    )


def _add_relative_positions(
    builder: GraphBuilder, x: Value, config: dict[str, Any], tensors: Tensors
) -> Value:
    """Return the [heads, frames, frames] position bias, from the first block's embedding table."""
    max_distance, buckets_per_side = config["max_bucket_distance"], config["num_buckets"] // 2
    exact_bucket_count = buckets_per_side // 2
    offsets = np.arange(-max_distance, max_distance + 1)
    distance = np.abs(offsets)
    log_distance = np.log(np.maximum(distance, exact_bucket_count) / exact_bucket_count) / np.log(
        max_distance / exact_bucket_count
    )
    log_buckets = np.minimum(
        exact_bucket_count + (log_distance * (buckets_per_side - exact_bucket_count)).astype(int),
        buckets_per_side - 1,
    )
    buckets = buckets_per_side * (offsets > 0) + np.where(
        distance < exact_bucket_count, distance, log_buckets
    )
    by_offset = tensors["encoder.layers.0.attention.rel_attn_embed.weight"][buckets].T
    frames = builder.add_node("Range", 0, builder.get_frame_count(x), 1)
    key_minus_query = builder.add_node("Sub", frames, builder.add_node("Unsqueeze", frames, [1]))
    index = builder.add_node(
        "Add", builder.add_node("Clip", key_minus_query, -max_distance, max_distance), max_distance
    )
    return builder.add_node("Gather", by_offset, index, axis=1)


def _gate_position_bias(
    builder: GraphBuilder, positions: Value, attention: Tensors, x: Value
) -> Value:
    constant = attention["gru_rel_pos_const"]
    gate = attention.select_prefix("gru_rel_pos_linear")
    # The model sums its 8 outputs in groups of 4; summing the weights is equivalent.
    weight = gate["weight"].reshape(2, 4, -1).sum(axis=1).T
    by_head = builder.add_node("Reshape", x, [0, 0, constant.size, -1])
    gates = builder.add_node(
        "Add", builder.add_node("MatMul", by_head, weight), gate["bias"].reshape(2, 4).sum(axis=1)
    )
    gates = builder.add_node("Transpose", builder.add_node("Sigmoid", gates), perm=[0, 2, 1, 3])
    first, second = builder.add_multi_output_node("Split", 2, gates, axis=3, num_outputs=2)
    scale = builder.add_node(
        "Mul", first, builder.add_node("Sub", builder.add_node("Mul", second, constant), 1.0)
    )
    return builder.add_node("Mul", builder.add_node("Add", scale, 2.0), positions)
