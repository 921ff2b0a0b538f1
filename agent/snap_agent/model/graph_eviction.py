"""Removes cached graphs that no installation and no running process uses.

Each installation writes a reference file beside every graph that it loads, and empties that file
once it has a newer graph for the same model. Each process holds a shared lock on its graphs.
"""

import hashlib
import json
import os
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from snap_agent.model.session_cache import remove_optimized_graphs
from snap_agent.storage import write_atomically

INSTALLATION_DIRECTORY = Path(__file__).resolve().parent.parent
GRAPH_PATTERN = f"*-{'[0-9a-f]' * 16}.onnx"
# Applies to graphs without references: the VAD's, and those of releases up to 0.5.0. Every start
# reads the graph to verify its checksum, which updates its access time.
MAX_IDLE_S = 30 * 24 * 3600

_locked_descriptors: dict[Path, int] = {}


@dataclass(frozen=True)
class Reference:
    """Records that an installation uses a graph for the model in `model_directory`."""

    installation_directory: str
    model_directory: str
    code_digest: str


def lock_graph(graph: Path) -> None:
    """Protect `graph` from eviction until this process exits. Does nothing if it is missing."""
    with suppress(OSError):
        descriptor = os.open(graph, os.O_RDONLY)
        try:
            _lock_file(descriptor, is_exclusive=False)
        finally:
            unlock_graph(graph)
            _locked_descriptors[graph] = descriptor


def unlock_graph(graph: Path) -> None:
    """Release the lock on `graph`, if any. Windows cannot replace a file that is open."""
    if (descriptor := _locked_descriptors.pop(graph, None)) is not None:
        os.close(descriptor)


def add_reference(graph: Path, model_directory: Path, code_digest: str) -> Reference:
    """Record that this installation uses `graph`, unless the cache is read-only."""
    reference = Reference(str(INSTALLATION_DIRECTORY), str(model_directory.resolve()), code_digest)
    content = json.dumps(asdict(reference)).encode()
    file = graph.with_suffix(f".{hashlib.sha256(content).hexdigest()[:16]}.ref")
    with suppress(OSError):
        if not (file.is_file() and file.read_bytes() == content):
            with write_atomically(file) as temporary_file:
                temporary_file.write_bytes(content)
    return reference


def evict_graphs(current_graph: Path, current_reference: Reference) -> None:
    """Remove the unused graphs beside `current_graph`. A graph that raises an error is kept."""
    for graph in set(current_graph.parent.glob(GRAPH_PATTERN)) - {current_graph}:
        with suppress(OSError, ValueError, TypeError):
            reference_files = [
                file for file in graph.parent.glob("*.ref") if Path(file.stem).stem == graph.stem
            ]
            if _is_unused(graph, reference_files, current_reference):
                _remove_unless_locked(graph)
                remove_optimized_graphs(graph)
                for file in *reference_files, *map(graph.with_suffix, (".sha256", ".lock")):
                    file.unlink(missing_ok=True)


def _is_unused(graph: Path, reference_files: list[Path], current: Reference) -> bool:
    """Empty the obsolete files in `reference_files`, and return whether all are now empty."""
    if not reference_files:
        status = graph.stat()
        return time.time() - max(status.st_atime, status.st_mtime) > MAX_IDLE_S
    for file in reference_files:
        content = file.read_bytes()
        if content and _is_obsolete(Reference(**json.loads(content)), current):
            file.write_bytes(b"")
    return not any(file.stat().st_size for file in reference_files)


def _is_obsolete(reference: Reference, current: Reference) -> bool:
    if reference.installation_directory != current.installation_directory:
        return not Path(reference.installation_directory).is_dir()
    return (
        reference.code_digest != current.code_digest
        or reference.model_directory == current.model_directory
        or not Path(reference.model_directory).is_dir()
    )


def _remove_unless_locked(graph: Path) -> None:
    """Raises OSError if any process has called `lock_graph` on `graph`."""
    if sys.platform == "win32":
        graph.unlink()
    else:
        with graph.open("r+b") as file:  # NFS grants an exclusive lock only to a writer
            _lock_file(file.fileno(), is_exclusive=True)
            graph.unlink()


def _lock_file(descriptor: int, is_exclusive: bool) -> None:
    """On Windows no lock is needed, because an open file cannot be deleted."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if is_exclusive else fcntl.LOCK_SH)
