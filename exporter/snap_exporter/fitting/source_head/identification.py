"""Selection of the similarity threshold above which an alert reports a generator."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from snap_agent.units import Float32Array
from snap_exporter.data.datasets import Clip
from snap_exporter.graph.head import normalize_rows
from snap_exporter.metrics import BoolArray, ScoreArray

TARGET_PRECISION = 0.95  # on held-out clips; a margin over the documented 0.9
KNOWN_GENERATORS, REFERENCE_CLIPS, DRAW_COUNT = 16, 3, 20


def compute_identification_threshold(
    clips: Sequence[Clip],
    folds: NDArray[np.intp],
    is_flagged: BoolArray,
    clip_signatures: Float32Array,
    first_signatures: Float32Array,
) -> float:
    """Return the lowest similarity that achieves `TARGET_PRECISION` on simulated references.

    Returns 1.0, which disables identification, if none does. `clip_signatures` and
    `first_signatures` are the held-out signatures of each clip and of its first block.
    """
    outcomes = [
        outcome
        for fold in np.unique(folds)
        for outcome in _simulate_identification(
            clips, np.flatnonzero(is_flagged & (folds == fold)), clip_signatures, first_signatures
        )
    ]
    if not outcomes:
        return 1.0
    similarities, is_correct, generators = map(np.concatenate, zip(*outcomes, strict=True))
    order = np.argsort(-similarities)
    # Generators count equally. Otherwise a few crude ones, which are easy to name, would hide the
    # errors on the rest.
    _, generator_indices, query_counts = np.unique(
        generators, return_inverse=True, return_counts=True
    )
    weights = (query_counts.mean() / query_counts)[generator_indices[order]]
    # One pseudo-error per draw prevents a small sample from setting the threshold.
    precisions = np.cumsum(weights * is_correct[order]) / (np.cumsum(weights) + DRAW_COUNT)
    return float(similarities[order][precisions >= TARGET_PRECISION].min(initial=1.0))


def _simulate_identification(
    clips: Sequence[Clip],
    members: NDArray[np.intp],
    clip_signatures: Float32Array,
    first_signatures: Float32Array,
) -> Iterator[tuple[ScoreArray, BoolArray, NDArray[np.str_]]]:
    """Yield, per draw, each query's top similarity, whether it is correct, and its generator."""
    members = members[[clips[index].is_synthetic for index in members]] if len(members) else members
    generator = np.array([clips[index].get_tag("generator") for index in members])
    path = np.array([str(clips[index].path) for index in members])
    paths = {name: np.unique(path[generator == name]) for name in np.unique(generator)}
    names = [name for name in paths if len(paths[name]) > REFERENCE_CLIPS]
    references, queries = (
        normalize_rows(clip_signatures[members]),
        normalize_rows(first_signatures[members]),
    )
    rng = np.random.default_rng(0)
    for _ in range(DRAW_COUNT if names else 0):
        known = rng.permutation(names)[:KNOWN_GENERATORS]
        reference_paths = [rng.permutation(paths[name])[:REFERENCE_CLIPS] for name in known]
        # A clip's first row is its first flagged view, usually the clean one.
        means = [
            references[(path == group[:, None]).argmax(axis=1)].mean(axis=0)
            for group in reference_paths
        ]
        is_query = ~np.isin(path, reference_paths)
        similarities = queries[is_query] @ np.stack(means).T
        expected = generator[is_query]
        yield similarities.max(axis=1), known[similarities.argmax(axis=1)] == expected, expected
