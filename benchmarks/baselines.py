"""What the agent's speed is compared with: a stock int8 export, and the cores' int8 peak."""

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic

from harness import measure_median_ms
from snap_exporter.graph.builder import GraphBuilder, declare_tensor

THREAD_COUNT = 2

torch.set_num_threads(THREAD_COUNT)
torch.set_grad_enabled(False)


def create_cpu_session(graph):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREAD_COUNT
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def measure_baselines(model, compute_input, directory):
    """Return the milliseconds for one input, by baseline. `directory` caches the stock export."""
    float_graph, stock_graph = directory / "float.onnx", directory / "stock.onnx"
    if not stock_graph.exists():
        example = (torch.tensor(compute_input()),)
        torch.onnx.export(model, example, float_graph, input_names=["x"], dynamo=False)
        quantize_dynamic(float_graph, stock_graph, op_types_to_quantize=["MatMul"])
        float_graph.unlink()
    session = create_cpu_session(stock_graph)
    return {
        "transformers": measure_median_ms(lambda: model(torch.tensor(compute_input())), 3),
        "stock int8": measure_median_ms(lambda: session.run(None, {"x": compute_input()}), 9),
    }


def format_peak_fraction(operations_per_ms):
    """Compare with the throughput of one large int8 product, on all the threads."""
    rows, inner, columns = 1024, 1024, 4096
    builder = GraphBuilder("int8")
    weight = np.ones((inner, columns), np.int8)
    builder.add_output(builder.add_node("MatMulInteger", "x", weight), "y")
    model = builder.build_model([declare_tensor("x", dtype=2)], [declare_tensor("y", dtype=6)])
    session = create_cpu_session(model.SerializeToString())
    inputs = {"x": np.ones((rows, inner), np.uint8)}
    peak = 2 * rows * inner * columns / measure_median_ms(lambda: session.run(None, inputs), 50)
    return f"{operations_per_ms / peak:.0%} of the int8 peak of {peak / 1e9:.2f} TOP/s"
