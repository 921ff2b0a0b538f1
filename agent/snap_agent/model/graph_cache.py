"""The user's cache of built graphs."""

import hashlib
import logging
from importlib.resources import files
from pathlib import Path

from snap_agent.model.catalog import (
    GRAPH_FILE,
    HEAD_FILE,
    RECIPE_FILE,
    find_model_directory,
    list_shipped_models,
)
from snap_agent.model.graph_eviction import add_reference, evict_graphs, lock_graph, unlock_graph
from snap_agent.storage import (
    compute_file_digest,
    get_cache_directory,
    verify_checksum,
    write_checksum,
)

log = logging.getLogger(__name__)

# The modules that determine an exported graph's bytes, by package. A change to one of them
# invalidates the cache. A test checks this list against their imports.
GRAPH_SOURCES = {
    "snap_agent": ("units.py", "validation.py", "model/contract.py", "model/runtime.py"),
    "snap_exporter": (
        "recipe.py",
        "artifacts/export.py",
        "artifacts/model_directory.py",
        "backbones/**/*.py",
        "graph/**/*.py",
    ),
}


def find_graph(model: str) -> Path:
    """Return the ONNX file of `model`, building it if the cached copy is missing or corrupt.

    Cached graphs that are no longer in use are removed.
    """
    if model not in list_shipped_models():
        for file in Path(model), Path(model, GRAPH_FILE):
            if file.is_file():
                return file
    directory = find_model_directory(model)
    code_digest = _combine_digests(list_graph_sources())
    cache_key = _combine_digests([directory / RECIPE_FILE, directory / HEAD_FILE], code_digest)
    graph = get_cache_directory() / "graphs" / f"{directory.name}-{cache_key}.onnx"
    # Both precede the checksum, so that no other process can evict a graph that passed it.
    reference = add_reference(graph, directory, code_digest)
    lock_graph(graph)
    if not verify_checksum(graph):
        unlock_graph(graph)
        _build_graph(directory, graph)
        lock_graph(graph)
    evict_graphs(graph, reference)
    return graph


def get_graph_digest(graph: Path) -> str:
    """Return the SHA-256 of `graph`, reusing the checksum that `find_graph` just verified."""
    if graph.parent == get_cache_directory() / "graphs" and graph.with_suffix(".sha256").is_file():
        return graph.with_suffix(".sha256").read_text()
    return compute_file_digest(graph)


def list_graph_sources() -> list[Path]:
    """Return the files that match `GRAPH_SOURCES`, in a stable order."""
    return [
        source
        for package, patterns in GRAPH_SOURCES.items()
        for pattern in patterns
        for source in sorted(Path(str(files(package))).glob(pattern))
    ]


def _combine_digests(paths: list[Path], prefix: str = "") -> str:
    digests = [prefix, *map(compute_file_digest, paths)]
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


def _build_graph(directory: Path, graph: Path) -> None:
    from filelock import FileLock

    graph.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(graph.with_suffix(".lock")):
        if verify_checksum(graph):  # another process built it while this one waited for the lock
            return
        from snap_exporter.artifacts.export import export_model

        log.info("building the %s model; this happens once", directory.name)
        export_model(directory, graph)
        write_checksum(graph)
