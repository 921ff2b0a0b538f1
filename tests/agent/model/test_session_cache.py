"""Optimized copies of cached graphs."""

import numpy as np
import pytest

from snap_agent.model import session_cache
from snap_agent.model.runtime import ROUTE_INPUT, Runtime
from snap_exporter.graph.builder import GraphBuilder, declare_tensor

WEIGHT = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)


@pytest.fixture
def graph(tmp_path, monkeypatch):
    monkeypatch.setenv("SNAP_AGENT_CACHE", str(tmp_path))
    builder = GraphBuilder("float32")
    builder.add_output(builder.add_node("MatMul", "x", WEIGHT), "y")
    inputs = [declare_tensor("x"), declare_tensor(ROUTE_INPUT, [ROUTE_INPUT])]
    file = tmp_path / "graphs/model-0123456789abcdef.onnx"
    file.parent.mkdir()
    file.write_bytes(builder.build_model(inputs, [declare_tensor("y")]).SerializeToString())
    return file


def assert_output_is_correct(graph):
    [actual] = Runtime(graph, "cpu").run({"x": np.eye(64, dtype=np.float32)})
    np.testing.assert_array_equal(actual, WEIGHT)


def test_second_load_reads_only_the_copy(graph):
    assert_output_is_correct(graph)
    graph.write_bytes(b"")
    assert_output_is_correct(graph)


@pytest.mark.parametrize("name", ["graph.onnx", "weights.bin", "crc32"])
@pytest.mark.parametrize("corrupt", [lambda data: b"", lambda data: data[:-4] + b"ZZZZ"])
def test_corrupt_copy_is_rewritten(graph, name, corrupt):
    assert_output_is_correct(graph)
    [file] = graph.parent.glob(f"*.optimized/{name}")
    file.write_bytes(corrupt(original := file.read_bytes()))
    assert_output_is_correct(graph)
    assert file.read_bytes() == original


def test_graph_is_loaded_directly_if_the_copy_cannot_be_written(graph):
    version = session_cache.ort.__version__
    graph.with_suffix(f".onnxruntime-{version}.optimized").write_text("not a directory")
    assert_output_is_correct(graph)


def test_graph_is_loaded_directly_if_the_runtime_rejects_the_copy(graph):
    assert_output_is_correct(graph)
    [directory] = graph.parent.glob("*.optimized")
    (directory / "graph.onnx").write_text("not a graph")
    (directory / "crc32").write_bytes(session_cache._compute_checksum(directory))
    assert_output_is_correct(graph)


def test_graph_outside_the_cache_gets_no_copy(graph, tmp_path):
    assert_output_is_correct(graph.rename(tmp_path / "model.onnx"))
    assert not list(tmp_path.rglob("*.optimized"))
