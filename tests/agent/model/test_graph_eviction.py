"""Unused graphs leave the cache, and graphs in use stay."""

import os
import random
import shutil
import subprocess
import sys
import time

import pytest

from snap_agent.model import graph_cache, graph_eviction

HOLD_GRAPH = """
import sys
from pathlib import Path
from snap_agent.model.graph_eviction import lock_graph
lock_graph(Path(sys.argv[1]))
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def start_agent(tmp_path, monkeypatch):
    """Return a function that loads a model as one short run of an installation would."""
    monkeypatch.setenv("SNAP_AGENT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        "snap_exporter.artifacts.export.export_model", lambda _, graph: graph.write_text("graph")
    )
    monkeypatch.setattr(graph_cache, "list_graph_sources", lambda: [tmp_path / "code.py"])

    def load_graph(installation="venv", release=1, model="mine", head=1, keeps_running=False):
        for name in installation, model:
            (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / "code.py").write_text(str(release))
        for name in "recipe.yaml", "head.safetensors":
            (tmp_path / model / name).write_text(str(head))
        monkeypatch.setattr(graph_eviction, "INSTALLATION_DIRECTORY", tmp_path / installation)
        graph = graph_cache.find_graph(str(tmp_path / model))
        if not keeps_running:
            graph_eviction.unlock_graph(graph)
        return graph

    return load_graph


@pytest.mark.parametrize("change", [{"release": 2}, {"head": 2}, {"release": 2, "model": "other"}])
def test_superseded_graph_is_removed_with_its_sidecar_files(start_agent, change):
    old_graph = start_agent()
    old_graph.with_suffix(".onnxruntime-1.23.2.optimized").mkdir()
    new_graph = start_agent(**change)
    assert old_graph != new_graph
    assert {file.name.split(".")[0] for file in new_graph.parent.iterdir()} == {new_graph.stem}


@pytest.mark.parametrize(
    "owner", [{"installation": "other", "release": 2}, {"model": "other"}], ids=str
)
def test_graph_is_kept_until_its_installation_or_model_is_deleted(start_agent, tmp_path, owner):
    graph = start_agent(**owner)
    os.utime(graph, (0, 0))
    start_agent()
    assert graph.exists()
    shutil.rmtree(tmp_path / "other")
    start_agent()
    assert not graph.exists()


def test_loaded_graph_is_locked_whether_built_or_cached(start_agent):
    for release in 2, 3:
        graph = start_agent(keeps_running=True)
        start_agent(release=release)
        assert graph.exists()
    graph_eviction.unlock_graph(graph)


def test_graph_of_a_running_process_is_kept_until_it_exits(start_agent):
    graph = start_agent()
    command = [sys.executable, "-c", HOLD_GRAPH, graph]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        start_agent(release=2)
        assert graph.exists()
    start_agent(release=2)
    assert not graph.exists()


def test_graph_without_references_is_removed_only_when_long_unread(start_agent):
    directory = start_agent().parent
    old_time = time.time() - 2 * graph_eviction.MAX_IDLE_S
    access_times = {
        (unread := directory / f"starter-{'0' * 16}.onnx"): old_time,
        directory / f"starter-{'1' * 16}.onnx": time.time(),
        directory / "my-own.onnx": old_time,
    }
    for file, access_time in access_times.items():
        file.touch()
        os.utime(file, (access_time, old_time))
    start_agent()
    assert [file for file in access_times if not file.exists()] == [unread]


def test_graph_with_a_corrupt_reference_is_kept(start_agent):
    graph = start_agent()
    [reference_file] = graph.parent.glob("*.ref")
    reference_file.write_text("{")
    start_agent(release=2)
    assert graph.exists()


@pytest.mark.parametrize("seed", range(3))
def test_cache_holds_exactly_each_installations_latest_graph(start_agent, seed):
    rng, latest_graphs = random.Random(seed), {}
    for _ in range(30):
        installation = rng.choice("abc")
        graph = start_agent(installation, release=rng.randrange(3), head=rng.randrange(2))
        latest_graphs[installation] = graph
        assert set(graph.parent.glob("*.onnx")) == set(latest_graphs.values())
