"""Quantized matrix multiplication, under default session options."""

import numpy as np
import onnx
import onnxruntime
import pytest

from snap_agent.model.runtime import ROUTE_INPUT, Runtime
from snap_exporter.graph.builder import GraphBuilder, declare_tensor
from snap_exporter.graph.matmul import MAX_PAIR_SUM, add_linear, quantize_weight

WEIGHT_GENERATORS = {
    "constant": lambda rng, shape: np.ones(shape),
    "signs": lambda rng, shape: rng.choice([-1.0, 1.0], shape),
    "normal": lambda rng, shape: rng.normal(size=shape),
    "outliers": lambda rng, shape: rng.standard_t(2, shape),
    "zero": lambda rng, shape: np.zeros(shape),
}


def build_model(builder, output):
    builder.add_output(output, "y")
    inputs = [declare_tensor("x"), declare_tensor(ROUTE_INPUT, [ROUTE_INPUT])]
    return builder.build_model(inputs, [declare_tensor("y")])


@pytest.mark.parametrize("distribution", WEIGHT_GENERATORS)
@pytest.mark.parametrize(("frame_count", "input_width"), [(1, 64), (7, 1), (9, 1027)])
def test_products_do_not_saturate_at_maximum_input(distribution, frame_count, input_width):
    weight = WEIGHT_GENERATORS[distribution](np.random.default_rng(0), (40, input_width))
    quantized, scales = quantize_weight(weight := weight.astype(np.float32))
    assert np.abs(quantized[:-1:2].astype(int) + quantized[1::2]).max(initial=0) <= MAX_PAIR_SUM
    assert (np.abs(quantized * scales - weight.T) <= 0.501 * scales).all()
    builder = GraphBuilder("int8")
    model = build_model(builder, add_linear(builder, "x", weight, "part"))
    inputs = {"x": np.ones((2, frame_count, input_width), np.float32), ROUTE_INPUT: np.ones(1, "f")}
    [actual] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    np.testing.assert_allclose(actual, inputs["x"] @ (quantized * scales), rtol=1e-4, atol=1e-3)


def test_stored_graph_with_full_range_weights_does_not_saturate():
    builder = GraphBuilder("int8")
    weight, zeros = np.full((64, 16), 127, np.int8), (np.uint8(0), np.int8(0))
    quantized = builder.add_node("Cast", "x", to=onnx.TensorProto.UINT8)
    product = builder.add_node("MatMulIntegerToFloat", quantized, weight, 1.0, 1.0, *zeros)
    model = build_model(builder, product)
    model.ClearField("model_version")
    [actual] = Runtime(model.SerializeToString(), "cpu").run({"x": np.full((4, 64), 255, "f")})
    assert (actual == 64 * 255 * 127).all()
