"""w2v-BERT 2.0: Kaldi's filterbank, then conformer blocks with two feed-forwards each."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from snap_agent.units import SAMPLE_RATE, Float32Array
from snap_exporter.backbones.checkpoint import Checkpoint, Tensors
from snap_exporter.backbones.family import Family, Taps
from snap_exporter.backbones.transformer import add_dense, add_layer_norm
from snap_exporter.graph.builder import GraphBuilder, Value
from snap_exporter.graph.matmul import SWISH_MINIMUM, add_linear, unfold_frames, unfold_samples
from snap_exporter.recipe import Encoder, Tap

FRAME_SAMPLES, HOP_SAMPLES, FFT_SAMPLES = 400, 160, 512
MEL_BAND_COUNT, MIN_FREQUENCY_HZ, PRE_EMPHASIS = 80, 20, 0.97
STACKED_FRAMES = 2
PROJECTION = "feature_projection.projection"
MIN_POWER = 1e-14  # Kaldi's floor, rescaled for unit-variance input


def build_taps(
    builder: GraphBuilder, audio: Value, checkpoint: Checkpoint, encoder: Encoder, part: str
) -> Taps:
    config, tensors = checkpoint.config, checkpoint.tensors
    norm = tensors.select_prefix("feature_projection.layer_norm")
    features = add_layer_norm(
        builder, _add_filterbank(builder, audio), norm, config["layer_norm_eps"]
    )
    x = add_dense(builder, features, tensors.select_prefix(PROJECTION), f"{part}.projection")
    yield ("layers", 0), x
    expansion: Value | None = _add_first_expansion(builder, features, x, checkpoint, part)
    distances = _add_relative_distances(builder, x, config)
    for index in range(config["num_hidden_layers"]):
        block = tensors.select_prefix(f"encoder.layers.{index}")
        x = yield from _add_conformer_block(
            builder, x, block, config, distances, index + 1, part, expansion
        )
        expansion = None


W2V_BERT = Family(build_taps, task_prefix="wav2vec2_bert.", feed_forward_count=2)


def _add_first_expansion(
    builder: GraphBuilder, features: Value, x: Value, checkpoint: Checkpoint, encoder: str
) -> Value:
    """Return the first feed-forward's pre-activation for `x`, the projection of `features`.

    Apart from a scale per frame, the layer norm between them is linear. So the two matrices fold
    into one with 160 inputs instead of 1,024, which is faster in float32 than they are in int8.
    """
    projection, norm, expansion = map(
        checkpoint.tensors.select_prefix,
        (
            PROJECTION,
            "encoder.layers.0.ffn1_layer_norm",
            "encoder.layers.0.ffn1.intermediate_dense",
        ),
    )
    # In float32 the products would depend on the BLAS thread count, and so would every score.
    weight = expansion["weight"].astype(np.float64)
    affine = np.column_stack([projection["weight"], projection.get_bias()])
    folded = (weight * norm["weight"]) @ (affine - affine.mean(axis=0))
    centred = builder.add_node("Sub", x, builder.add_node("ReduceMean", x, [2]))
    variance = builder.add_node("ReduceMean", builder.add_node("Mul", centred, centred), [2])
    epsilon = checkpoint.config["layer_norm_eps"]
    deviation = builder.add_node("Sqrt", builder.add_node("Add", variance, epsilon))
    homogeneous = builder.add_node("Pad", features, [0, 0, 0, 0, 0, 1], 1.0)
    product = add_linear(
        replace(builder, route="float32"),
        builder.add_node("Div", homogeneous, deviation),
        folded.astype(np.float32),
        f"{encoder}.block1.expand1",
    )
    bias = weight @ norm["bias"] + expansion.get_bias()
    return builder.add_node("Add", product, bias)


def _add_conformer_block(
    builder: GraphBuilder,
    x: Value,
    block: Tensors,
    config: dict[str, Any],
    distances: Value,
    depth: int,
    encoder: str,
    first_expansion: Value | None,
) -> Generator[tuple[Tap, Value], None, Value]:
    """`first_expansion` is the first feed-forward's pre-activation, if the caller has added it."""
    part = f"{encoder}.block{depth}"

    def normalize(x: Value, norm: str) -> Value:
        return add_layer_norm(builder, x, block.select_prefix(norm), config["layer_norm_eps"])

    def add_feed_forward(
        x: Value, number: int, expansion: Value | None = None
    ) -> Generator[tuple[Tap, Value], None, Value]:
        up_projection = block.select_prefix(f"ffn{number}.intermediate_dense")
        pre_activation = expansion or add_dense(
            builder,
            normalize(x, f"ffn{number}_layer_norm"),
            up_projection,
            f"{part}.expand{number}",
        )
        neurons = _add_swish(builder, pre_activation)
        yield ("neurons", 2 * (depth - 1) + number), neurons
        down_projection, name = (
            block.select_prefix(f"ffn{number}.output_dense"),
            f"{part}.contract{number}",
        )
        half_step = add_linear(
            builder,
            neurons,
            down_projection["weight"] * np.float32(0.5),
            name,
            min_activation=SWISH_MINIMUM,
        )
        return builder.add_node(
            "Add", x, builder.add_node("Add", half_step, down_projection.get_bias() / 2)
        )

    x = yield from add_feed_forward(x, 1, first_expansion)
    attention_input = normalize(x, "self_attn_layer_norm")
    x = builder.add_node(
        "Add",
        x,
        _add_attention(builder, attention_input, block.select_prefix("self_attn"), distances, part),
    )

    conv = block.select_prefix("conv_module")
    weight = conv["pointwise_conv1.weight"][..., 0]
    glu_input = add_linear(builder, normalize(x, "conv_module.layer_norm"), weight, f"{part}.gate")
    values, gates = builder.add_multi_output_node("Split", 2, glu_input, axis=2, num_outputs=2)
    mixed = _add_depthwise_conv(
        builder, builder.add_node("Mul", values, builder.add_node("Sigmoid", gates)), conv
    )
    mixed = _add_swish(builder, normalize(mixed, "conv_module.depthwise_layer_norm"))
    weight = conv["pointwise_conv2.weight"][..., 0]
    x = builder.add_node(
        "Add", x, add_linear(builder, mixed, weight, f"{part}.mix", min_activation=SWISH_MINIMUM)
    )

    x = normalize((yield from add_feed_forward(x, 2)), "final_layer_norm")
    yield ("layers", depth), x
    return x


def _add_swish(builder: GraphBuilder, x: Value) -> Value:
    return builder.add_node("QuickGelu", x, alpha=1.0)


def _add_attention(
    builder: GraphBuilder, x: Value, attention: Tensors, distances: Value, part: str
) -> Value:
    projections = [attention.select_prefix(f"linear_{name}") for name in "qkv"]
    fused = add_linear(
        builder, x, np.vstack([projection["weight"] for projection in projections]), f"{part}.qkv"
    )
    fused = builder.add_node(
        "Add", fused, np.concatenate([projection.get_bias() for projection in projections])
    )
    query, key, value = builder.add_multi_output_node("Split", 3, fused, axis=2, num_outputs=3)
    table = attention["distance_embedding.weight"]
    head_width = table.shape[1]
    head_count = len(projections[0].get_bias()) // head_width
    by_head = builder.add_node(
        "Transpose", builder.add_node("Reshape", query, [0, 0, head_count, -1]), perm=[0, 2, 1, 3]
    )
    by_distance = builder.add_node("MatMul", by_head, table.T / np.sqrt(head_width))
    bias = builder.add_node("GatherElements", by_distance, distances, axis=3)
    context = builder.add_node(
        "MultiHeadAttention", query, key, value, "", "", bias, num_heads=head_count
    )
    return add_dense(builder, context, attention.select_prefix("linear_out"), f"{part}.out")


def _add_relative_distances(builder: GraphBuilder, x: Value, config: dict[str, Any]) -> Value:
    """Return [blocks, heads, queries, keys] indices into the distance embedding table."""
    left, right = (config[f"{side}_max_position_embeddings"] for side in ("left", "right"))
    frames = builder.add_node("Range", 0, builder.get_frame_count(x), 1)
    key_minus_query = builder.add_node("Sub", frames, builder.add_node("Unsqueeze", frames, [1]))
    row_indices = builder.add_node(
        "Add", builder.add_node("Clip", key_minus_query, -left, right), left
    )
    head_shape = [config["num_attention_heads"], 1, 1]
    return builder.add_node(
        "Expand",
        row_indices,
        builder.add_node("Concat", builder.add_node("Shape", x, end=1), head_shape, axis=0),
    )


def _add_depthwise_conv(builder: GraphBuilder, x: Value, conv: Tensors) -> Value:
    """Add a causal convolution over frames, with one kernel for each channel."""
    weight = conv["depthwise_conv.weight"]
    if builder.route == "float16":
        return _add_toeplitz_matmul(builder, x, weight)
    # A 2-D convolution of height 1 uses ONNX Runtime's vectorized NCHWc kernel, but only if the
    # weight belongs to the node's own subgraph. Constant folding of this Unsqueeze puts it there.
    kernels = builder.add_node("Unsqueeze", weight, [1])
    image = builder.add_node("Transpose", builder.add_node("Unsqueeze", x, [1]), perm=[0, 3, 1, 2])
    y = builder.add_node(
        "Conv", image, kernels, group=len(weight), pads=[0, weight.shape[2] - 1, 0, 0]
    )
    return builder.add_node("Squeeze", builder.add_node("Transpose", y, perm=[0, 2, 3, 1]), [1])


def _add_toeplitz_matmul(builder: GraphBuilder, x: Value, weight: Float32Array) -> Value:
    """Convolve by a [frames, frames] matrix per channel; cuDNN replans Conv for each batch size."""
    frames = builder.add_node("Range", 0, builder.get_frame_count(x), 1)
    lags = builder.add_node("Sub", frames, builder.add_node("Unsqueeze", frames, [1]))
    # Lags of -1 and of the kernel's size both index the zero that is appended to each kernel.
    by_lag = np.pad(weight[:, 0, ::-1], [(0, 0), (0, 1)])
    indices = builder.add_node("Clip", lags, -1, weight.shape[2])
    matrices = builder.add_node("Gather", by_lag, indices, axis=1)
    y = builder.add_node("MatMul", builder.add_node("Transpose", x, perm=[2, 0, 1]), matrices)
    return builder.add_node("Transpose", y, perm=[1, 2, 0])


def _add_filterbank(builder: GraphBuilder, audio: Value) -> Value:
    """Return log mel energies, standardized per band over the block, in stacked frames."""
    fourier, filters = compute_fourier_basis(), np.tile(compute_mel_filters(), (2, 1))
    spectrum = builder.add_node(
        "MatMul", unfold_samples(builder, audio, FRAME_SAMPLES, HOP_SAMPLES), fourier
    )
    power = builder.add_node("MatMul", builder.add_node("Mul", spectrum, spectrum), filters)
    log_power = builder.add_node("Log", builder.add_node("Max", power, MIN_POWER))
    centred = builder.add_node("Sub", log_power, builder.add_node("ReduceMean", log_power, [1]))
    frames = builder.get_frame_count(log_power)
    degrees_of_freedom = builder.add_node(
        "Cast", builder.add_node("Sub", frames, 1), to=TensorProto.FLOAT
    )
    variance = builder.add_node(
        "Div",
        builder.add_node("ReduceSum", builder.add_node("Mul", centred, centred), [1]),
        degrees_of_freedom,
    )
    standardized = builder.add_node(
        "Div", centred, builder.add_node("Sqrt", builder.add_node("Add", variance, 1e-7))
    )
    return unfold_frames(builder, standardized, STACKED_FRAMES, STACKED_FRAMES)


def compute_fourier_basis() -> Float32Array:
    """Return a [sample, 2 * bins] DFT matrix: real parts, then imaginary parts.

    It includes DC removal, pre-emphasis and the Povey window.
    """
    centring = np.eye(FRAME_SAMPLES) - 1 / FRAME_SAMPLES
    emphasis = np.eye(FRAME_SAMPLES) - PRE_EMPHASIS * np.eye(FRAME_SAMPLES, k=1)
    povey_window = np.hanning(FRAME_SAMPLES) ** 0.85
    spectra = np.fft.rfft(centring @ emphasis * povey_window, FFT_SAMPLES)[:, :-1]
    return np.hstack([spectra.real, spectra.imag]).astype(np.float32)


def compute_mel_filters() -> Float32Array:
    """Return [frequency, band] filters that are triangular on the mel scale, as in Kaldi."""
    bins = np.log1p(np.fft.rfftfreq(FFT_SAMPLES, 1 / SAMPLE_RATE) / 700)
    edges = np.linspace(np.log1p(MIN_FREQUENCY_HZ / 700), bins[-1], MEL_BAND_COUNT + 2)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array(
        [np.interp(bins[:-1], corner_mels, [0, 1, 0]) for corner_mels in corners], np.float32
    ).T
