"""The graph cache's key changes with the model and the exporter's code, and nothing else."""

import ast
import shutil
from importlib import import_module
from pathlib import Path

import pytest

from helpers.support import ROOT
from snap_agent.model import graph_cache
from snap_agent.model.catalog import find_model_directory

# Imported by the graph's sources, but with no effect on the exported bytes.
UNRELATED_MODULES = [
    "snap_agent.errors",
    "snap_agent.model.catalog",
    "snap_agent.model.inference",
    "snap_agent.model.session_cache",
    "snap_agent.pipeline.scoring.policy",
    "snap_agent.storage",
    "snap_exporter.artifacts.training_stats",
]


@pytest.mark.parametrize(
    ("edited_file", "changes_key"),
    [
        ("model/recipe.yaml", True),
        ("model/head.safetensors", True),
        ("snap_agent/model/contract.py", True),
        ("snap_exporter/backbones/w2v_bert.py", True),
        ("snap_exporter/graph/matmul.py", True),
        ("model/MODEL_CARD.md", False),
        ("snap_agent/pipeline/segmentation/gate.py", False),
        ("snap_exporter/data/augmentation/codecs.py", False),
    ],
)
def test_key_changes_only_with_graph_inputs(tmp_path, monkeypatch, edited_file, changes_key):
    for package in ROOT / "agent/snap_agent", ROOT / "exporter/snap_exporter":
        shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("*.pyc"))
    model = str(shutil.copytree(find_model_directory("starter"), tmp_path / "model"))
    monkeypatch.setattr(graph_cache, "files", tmp_path.joinpath)
    monkeypatch.setattr(graph_cache, "_build_graph", lambda *_: None)
    original_graph = graph_cache.find_graph(model)
    file = tmp_path / edited_file
    file.write_bytes(file.read_bytes() + b"# edited\n")
    assert (graph_cache.find_graph(model) != original_graph) == changes_key


def test_graph_sources_include_their_imports():
    sources = set(graph_cache.list_graph_sources())
    imported_names = {"snap_exporter.artifacts.export"}
    for source in sources:
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                imported_names.add(node.module)
            elif isinstance(node, ast.Import):
                imported_names.update(alias.name for alias in node.names)
    unlisted_names = {
        name
        for name in imported_names
        if name.startswith("snap_") and Path(import_module(name).__file__) not in sources
    }
    assert unlisted_names <= set(UNRELATED_MODULES)
