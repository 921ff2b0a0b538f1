"""Matrix products on each route. Tensors are [blocks, frames, channels] throughout.

No quantization range spans two blocks, so a stream's scores do not depend on its batch.
"""

import math

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from snap_agent.units import Float32Array
from snap_exporter.graph.builder import GraphBuilder, Value

GELU_MINIMUM, SWISH_MINIMUM = -0.17, -0.279
# GELU and Swish outputs are rarely negative, so most of the uint8 range is positive.
ONE_SIDED_ZERO_POINT = 16
# Without VNNI, x86 sums the products of two adjacent inputs in a saturating int16 (VPMADDUBSW).
# Inputs reach 255, so it cannot saturate while each pair of weights sums to at most this.
MAX_PAIR_SUM = 128


def add_linear(
    g: GraphBuilder,
    x: Value,
    weight: Float32Array,
    part: str,
    *,
    min_activation: float | None = None,
) -> Value:
    """Add `x @ weight.T`, with a quantization range per frame. The caller adds the bias.

    `min_activation` is the lower bound of the activation that produced `x`, if it has one.
    """
    if not (g.should_quantize(part) and g.route == "int8"):
        return _add_float_matmul(g, x, weight, part)
    zero_point = ONE_SIDED_ZERO_POINT if min_activation else 128
    unit_scale = 1 / (255 - zero_point)
    min_peak = -min_activation / (zero_point * unit_scale) if min_activation else 1e-12
    bounds = [g.add_node("ReduceMax", x, [-1]), g.add_constant(min_peak)]
    if not min_activation:
        bounds.append(g.add_node("Neg", g.add_node("ReduceMin", x, [-1])))
    peak = g.add_node("Max", *bounds)
    zero = np.uint8(zero_point)
    scales = g.add_node("Mul", peak, unit_scale)
    row_scales = g.add_node("Reshape", scales, [-1])
    zeros = g.add_node("Expand", zero, g.add_node("Shape", row_scales))
    rows = g.add_node("QuantizeLinear", g.add_node("Flatten", x, axis=2), row_scales, zeros, axis=0)
    quantized = g.add_node("Reshape", rows, g.add_node("Shape", x))
    quantized_weight, weight_scales = quantize_weight(weight)
    return g.add_node(
        "MatMulIntegerToFloat", quantized, quantized_weight, scales, weight_scales, zero
    )


def add_convolution(
    g: GraphBuilder,
    x: Value,
    weight: Float32Array,
    stride: int,
    part: str,
    *,
    min_activation: float | None = None,
) -> Value:
    """An unpadded convolution with torch's [out, in, kernel] weight. The caller adds the bias."""
    matrix = weight.transpose(0, 2, 1).reshape(len(weight), -1)
    return add_linear(
        g, unfold_frames(g, x, weight.shape[2], stride), matrix, part, min_activation=min_activation
    )


def unfold_frames(g: GraphBuilder, x: Value, kernel: int, stride: int) -> Value:
    """Concatenate each run of `kernel` frames (im2col), so that a convolution is a matmul."""
    starts = g.add_node("Range", 0, g.add_node("Sub", g.get_frame_count(x), kernel - 1), stride)
    frames = g.add_node("Add", g.add_node("Unsqueeze", starts, [1]), np.arange(kernel))
    return g.add_node("Reshape", g.add_node("Gather", x, frames, axis=1), [0, 0, -1])


def unfold_samples(g: GraphBuilder, audio: Value, frame_samples: int, hop_samples: int) -> Value:
    """As `unfold_frames`, for [blocks, samples, 1]. Gather's cost is per index, so it gets runs."""
    run_samples = math.gcd(frame_samples, hop_samples)
    run_count = g.add_node("Div", g.add_node("Shape", audio, start=1, end=2), run_samples)
    whole_runs = g.add_node("Slice", audio, [0], g.add_node("Mul", run_count, run_samples), [1])
    shape = g.add_node("Concat", [0], run_count, [run_samples], axis=0)
    runs = g.add_node("Reshape", whole_runs, shape)
    return unfold_frames(g, runs, frame_samples // run_samples, hop_samples // run_samples)


def _add_float_matmul(g: GraphBuilder, x: Value, weight: Float32Array, part: str) -> Value:
    if not g.should_quantize(part):
        return g.add_node("MatMul", x, weight.T)
    quantized_weight, weight_scales = quantize_weight(weight)
    # Only the product is float16. Norms, softmax and the residual sum could overflow it.
    half_weight = g.add_node("DequantizeLinear", quantized_weight, weight_scales, axis=1)
    half_weight = g.add_node("Cast", half_weight, to=TensorProto.FLOAT16)
    product = g.add_node("MatMul", g.add_node("Cast", x, to=TensorProto.FLOAT16), half_weight)
    return g.add_node("Cast", product, to=TensorProto.FLOAT)


def quantize_weight(weight: Float32Array) -> tuple[NDArray[np.int8], Float32Array]:
    """Return `weight` ([out, in]) as an int8 [in, out] matrix, and a scale per output.

    Weights have 7 bits on average: the limit applies to each pair, which is all that
    `MAX_PAIR_SUM` needs, and rounds more finely than a limit of 64 on each weight.
    """
    pair_sums = weight[:, :-1:2] + weight[:, 1::2]
    peaks = [np.abs(values).max(axis=1, initial=1e-12) for values in (weight, pair_sums)]
    scales = np.maximum(*peaks) / (MAX_PAIR_SUM - 1)  # rounding adds at most 1 to a pair
    return np.rint(weight / scales[:, None]).astype(np.int8).T, scales
