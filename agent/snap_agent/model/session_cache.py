"""Optimized copies of cached graphs, which load in a third of the time and with less memory.

A copy holds only the CPU's route, and its weights are in a separate file that ONNX Runtime maps
instead of parsing. It is stored beside its graph, and evicted with it.
"""

import logging
import mmap
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import onnxruntime as ort

from snap_agent.storage import get_cache_directory

log = logging.getLogger(__name__)

OPTIMIZED_GRAPH_FILE, WEIGHTS_FILE, CHECKSUM_FILE = "graph.onnx", "weights.bin", "crc32"

OpenSession = Callable[[Path, ort.SessionOptions], ort.InferenceSession]


def open_optimized_graph(graph: Path, open_session: OpenSession) -> ort.InferenceSession:
    """Open the optimized copy of `graph`, writing it first if it is missing or corrupt.

    Opens `graph` itself if it is outside the cache, or if the copy cannot be written or loaded.
    """
    directory = graph.with_suffix(f".onnxruntime-{ort.__version__}.optimized")
    if graph.parent == get_cache_directory() / "graphs":
        try:
            if not _verify_copy(directory):
                _write_copy(graph, directory, open_session)
            # ONNX Runtime 1.23 rejects its own copy of a graph with constants in a subgraph.
            return open_session(directory / OPTIMIZED_GRAPH_FILE, ort.SessionOptions())
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            log.debug("%s: cannot be used: %s", directory, error)
    return open_session(graph, ort.SessionOptions())


def remove_optimized_graphs(graph: Path) -> None:
    """Remove the copies of `graph` for every version of ONNX Runtime."""
    for directory in graph.parent.glob("*.optimized"):
        if directory.name.startswith(f"{graph.stem}."):
            shutil.rmtree(directory, ignore_errors=True)


def _write_copy(graph: Path, directory: Path, open_session: OpenSession) -> None:
    from filelock import FileLock

    directory.mkdir(exist_ok=True)
    with FileLock(directory / "lock"):
        if _verify_copy(directory):  # another process wrote it while this one waited for the lock
            return
        with TemporaryDirectory(dir=directory) as temporary_directory:
            options = ort.SessionOptions()
            # Layout optimizations depend on the CPU, so they are applied when the copy is loaded.
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            options.optimized_model_filepath = str(Path(temporary_directory, OPTIMIZED_GRAPH_FILE))
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", WEIGHTS_FILE
            )
            open_session(graph, options)
            checksum = _compute_checksum(Path(temporary_directory))
            for name in OPTIMIZED_GRAPH_FILE, WEIGHTS_FILE:
                Path(temporary_directory, name).replace(directory / name)
        (directory / CHECKSUM_FILE).write_bytes(checksum)


def _verify_copy(directory: Path) -> bool:
    with suppress(OSError, ValueError):  # mmap raises ValueError for an empty file
        return (directory / CHECKSUM_FILE).read_bytes() == _compute_checksum(directory)
    return False


def _compute_checksum(directory: Path) -> bytes:
    """Return a CRC-32 of the copy. SHA-256 would take longer than the copy saves on many CPUs."""
    checksum = 0
    for name in OPTIMIZED_GRAPH_FILE, WEIGHTS_FILE:
        with (
            (directory / name).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            checksum = zlib.crc32(content, checksum)
    return f"{checksum:08x}".encode()
