"""The default graph against NumPy, on each route and on a CPU without VNNI."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from threadpoolctl import threadpool_limits

from helpers.backbones import TINY, save_random_wavlm
from helpers.support import ROOT, find_executable, require_dependency
from snap_agent.model.contract import Effort
from snap_agent.model.graph_cache import find_graph
from snap_agent.model.runtime import CPU, FLOAT16_ROUTE, Runtime, open_session
from snap_exporter.backbones.encoder_graph import EncoderGraphBuilder
from snap_exporter.recipe import Encoder, Recipe


def test_head_matches_plain_numpy(detector, starter, speech):
    windows = [[0], [1, 2], [4, 5, 6, 7]]
    pooled, logits, *_ = detector.model.score_blocks(speech, [], windows)
    u, w = starter.head.subspace.astype(float), starter.head.weights.astype(float)
    for window, logit in zip(windows, logits, strict=True):
        z = pooled[window].astype(float).mean(axis=0)
        z /= np.linalg.norm(z)
        assert logit == pytest.approx((z - u @ (u.T @ z)) @ w + starter.head.bias, abs=1e-4)


def test_score_is_invariant_within_speaker_subspace(detector, starter, speech):
    [pooled] = detector.model.score_blocks(speech[:1], [], [[0]]).pooled
    u = starter.head.subspace
    mirrored = pooled - 2 * u @ (u.T @ pooled)  # a move along U that keeps the length
    _, logits, *_ = detector.model.score_blocks(speech[:1], [pooled, mirrored], [[0], [1]])
    assert np.linalg.norm(mirrored - pooled) > 0.01 * np.linalg.norm(pooled)
    assert logits[1] == pytest.approx(logits[0], abs=1e-3)


def test_int8_and_float16_routes_agree_with_float(detector, starter, speech):
    inputs = {
        "blocks": speech,
        "earlier": np.empty((0, len(starter.head.weights)), np.float32),
        "windows": np.arange(len(speech)).reshape(-1, 2),
    }
    float_graph = (
        EncoderGraphBuilder.from_recipe(starter.recipe)
        .build_float_graph(starter.head)
        .SerializeToString()
    )
    _, exact = Runtime(float_graph, "cpu").run(inputs)
    _, integer, *_ = Runtime(find_graph("starter"), "cpu").run(inputs)
    session = open_session(find_graph("starter"), CPU, FLOAT16_ROUTE, 0)
    _, half, *_ = session.run(None, inputs | {"route": np.zeros(FLOAT16_ROUTE, np.float32)})
    assert not np.array_equal(half, integer)
    np.testing.assert_allclose(half, integer, atol=0.5)
    np.testing.assert_allclose(integer, exact, atol=0.7)


def list_nodes(graph):
    """Return the nodes of `graph`, each preceded by those of its subgraphs."""
    nodes = []
    for node in graph.node:
        for attribute in node.attribute:
            nodes += list_nodes(attribute.g)
        nodes.append(node)
    return nodes


def test_every_operator_on_the_cuda_route_has_a_cuda_kernel(detector, tmp_path):
    catalog = json.loads((ROOT / "tests/data/cuda_kernels.json").read_text())
    kernels = catalog["kernels"]
    save_random_wavlm(tmp_path, **TINY)
    wavlm = EncoderGraphBuilder.from_recipe(
        Recipe(encoders=(Encoder(str(tmp_path), (2,)),))
    ).build_quantized_graph([])
    for model in onnx.load(find_graph("starter")), wavlm:
        [route_node] = [node for node in model.graph.node if node.op_type == "If"]
        route_nodes = list_nodes(onnx.helper.get_node_attr_value(route_node, "then_branch"))
        types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
        for node in [*route_nodes, *model.graph.node]:
            if node.op_type == "Cast":
                types[node.output[0]] = onnx.helper.get_node_attr_value(node, "to")
            elif node.op_type in ("Shape", "Equal", "DequantizeLinear", "If"):
                types[node.output[0]] = onnx.TensorProto.INT64 if node.op_type == "Shape" else 1
            else:
                types[node.output[0]] = types.get(node.input[0], onnx.TensorProto.FLOAT)
            dtype = onnx.TensorProto.DataType.Name(types.get(node.input[0], 1)).lower()
            assert node.op_type == "If" or dtype in kernels[node.op_type], (node.op_type, dtype)
        assert model.opset_import[0].version == catalog["opset"]
        matmul_dtypes = [types[node.output[0]] for node in route_nodes if node.op_type == "MatMul"]
        assert matmul_dtypes.count(onnx.TensorProto.FLOAT16) > len(matmul_dtypes) / 2


def test_cuda_route_runs_no_dequantization_and_no_convolution(detector, speech, tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = open_session(find_graph("starter"), CPU, FLOAT16_ROUTE, 0, options)
    inputs = {
        "blocks": speech[:1, :4000],
        "earlier": np.empty((0, detector.model.contract.pooled_width), np.float32),
        "windows": np.array([[0]]),
        "route": np.zeros(FLOAT16_ROUTE, np.float32),
    }
    session.run(None, inputs)
    profile = json.loads(Path(session.end_profiling()).read_text())
    op_types = {event["args"].get("op_name") for event in profile}
    assert "MultiHeadAttention" in op_types
    assert not op_types & {"DequantizeLinear", "Conv"}


def test_scores_match_on_cpu_without_vnni(detector, speech, tmp_path):
    require_dependency(
        sys.platform == "linux" and os.uname().machine == "x86_64", "an x86-64 Linux machine"
    )
    np.save(tmp_path / "blocks.npy", speech[4:5])
    script = (
        "import sys, pathlib, numpy; from snap_agent.model.inference import Model;"
        "from snap_agent.model.contract import Effort;"
        "model = Model(pathlib.Path(sys.argv[1]), 'cpu');"
        "print(model.score_blocks(numpy.load(sys.argv[2]), [], [[0]], Effort.NO_EXITS)"
        ".logits.tolist())"
    )
    command = [find_executable("qemu-x86_64"), "-cpu", "Haswell", sys.executable, "-c", script]
    emulated = subprocess.check_output([*command, find_graph("starter"), tmp_path / "blocks.npy"])
    _, native, *_ = detector.model.score_blocks(speech[4:5], [], [[0]], Effort.NO_EXITS)
    np.testing.assert_allclose(json.loads(emulated), native, atol=0.15)


def test_graph_does_not_depend_on_the_blas_thread_count(starter):
    def list_constants(thread_count):
        with threadpool_limits(thread_count):
            graph = starter.open_encoder().build_quantized_graph(())
        return [tensor.name for tensor in graph.graph.initializer]  # digests of their values

    assert list_constants(1) == list_constants(2)
