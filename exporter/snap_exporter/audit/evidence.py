"""Projects the encoder's and the head's decision vectors onto each evidence group, per source."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.audit.activations import FrameActivations
from snap_exporter.audit.projection import (
    Coverage,
    Projection,
    compute_contrasts,
    compute_coverage,
    project_decision,
    project_standardised,
)
from snap_exporter.audit.signal_labels import NAMES, Labels
from snap_exporter.data.datasets import Clip
from snap_exporter.metrics import BoolArray
from snap_exporter.parallel import map_clips

SUBJECTS = ("encoder", "encoder by token", "head")
PERMUTATION_COUNT = 20
MIN_CLIP_COUNT = 5  # per label, and per class of a source
MIN_FRAME_COUNT = 250
MAX_LABEL_COUNT, MAX_SOURCE_COUNT = 48, 10
# These columns describe an attack. On genuine clips they would only duplicate the class label.
SPOOF_COLUMNS = ("generator", "kind", "vocoder", "attack")


@dataclass(frozen=True)
class Finding:
    """One cell of a heat map."""

    subject: str
    gated: bool
    source: str | None  # None for all sources together
    group: str
    kind: str  # signal, column or spoof column
    labels: int
    e: float
    effective_rank: float
    e_per_rank: float
    chance_e: float  # the mean with shuffled labels
    chance_e_per_rank: float
    above_chance: bool  # E is higher than in every shuffle

    @property
    def excess(self) -> float:
        return self.e_per_rank - self.chance_e_per_rank


@dataclass(frozen=True)
class _Group:
    name: str
    kind: str
    labels: Labels  # per frame


def find_evidence(
    activations: FrameActivations, fitted: FittedModel, is_gated: bool
) -> list[Finding]:
    """Return one finding per subject, group and source, including all sources combined."""
    is_synthetic = np.array([clip.is_synthetic for clip in activations.clips])
    sources = np.array([clip.get_tag("source") for clip in activations.clips])

    def project_source(source: str | None) -> list[Finding]:
        clip_mask = sources == source if source else np.ones(len(sources), bool)
        groups = list(_iter_groups(activations, clip_mask))
        by_subject = [
            *_project_encoder(activations, groups, is_synthetic, clip_mask),
            _project_head(activations, groups, fitted, clip_mask),
        ]
        return [
            _create_finding(subject, is_gated, source, group, projections)
            for subject, by_group in zip(SUBJECTS, by_subject, strict=True)
            for group, projections in zip(groups, by_group, strict=True)
        ]

    by_source = map_clips(
        project_source, [None, *_select_largest_sources(activations.clips)], "projecting"
    )
    return [finding for findings in by_source for finding in findings]


def _create_finding(
    subject: str,
    is_gated: bool,
    source: str | None,
    group: _Group,
    projections: Sequence[Projection],
) -> Finding:
    observed, *permuted = projections
    return Finding(
        *(subject, is_gated, source, group.name, group.kind, int(group.labels.max()) + 1),
        *(observed.e, observed.effective_rank, observed.per_rank),
        chance_e=float(np.mean([projection.e for projection in permuted])),
        chance_e_per_rank=float(np.mean([projection.per_rank for projection in permuted])),
        above_chance=observed.e > max(projection.e for projection in permuted),
    )


def _project_encoder(
    activations: FrameActivations,
    groups: Sequence[_Group],
    is_synthetic: BoolArray,
    clip_mask: BoolArray,
) -> Iterator[Iterable[Sequence[Projection]]]:
    """Yield, per coverage type and group, the observed projection followed by the permuted ones."""

    def compute_label_coverage(labels: Labels) -> Coverage:
        return compute_coverage(activations.layers, activations.tokens, labels)

    by_group = [compute_label_coverage(group.labels) for group in groups]
    classes = (
        np.where(clip_mask, is_synthetic[order], -1) for order in _iter_permutations(clip_mask)
    )
    by_order = [
        compute_label_coverage(class_labels[activations.clip_indices]) for class_labels in classes
    ]
    for coverage_index in range(len(Coverage._fields)):
        evidence = [compute_contrasts(coverage[coverage_index]) for coverage in by_group]
        projections = [
            project_standardised(compute_contrasts(coverage[coverage_index])[1], evidence)
            for coverage in by_order
        ]
        yield zip(*projections, strict=True)


def _project_head(
    activations: FrameActivations,
    groups: Sequence[_Group],
    fitted: FittedModel,
    clip_mask: BoolArray,
) -> Iterator[list[Projection]]:
    """Yield, per group, the observed projection of the head's weights and the permuted ones.

    The head's input is pooled, so a clip is weighted by its fraction of frames with each label. The
    weights are fixed, so the permutations reassign evidence labels among clips.
    """
    head, embedding_stats = fitted.head, fitted.embedding_stats
    weights = (
        head.weights - head.subspace @ (head.subspace.T @ head.weights)
    ) * embedding_stats.scale
    x = (activations.z[clip_mask] - embedding_stats.centre) / embedding_stats.scale
    for group in groups:
        label_fractions = _count_frames_by_label(group.labels, activations) / np.bincount(
            activations.clip_indices
        )
        label_fractions = (label_fractions / label_fractions.sum(axis=1, keepdims=True)).astype(
            np.float32
        )
        means = (
            label_fractions[:, order[clip_mask]] @ x for order in _iter_permutations(clip_mask)
        )
        yield [project_decision(weights, compute_contrasts(label_means)) for label_means in means]


def _iter_permutations(clip_mask: BoolArray) -> Iterator[Labels]:
    """Yield the identity order of the clips, then random permutations within `clip_mask`."""
    rng, order = np.random.default_rng(0), np.arange(len(clip_mask))
    for _ in range(1 + PERMUTATION_COUNT):
        yield order.copy()
        order[clip_mask] = rng.permutation(order[clip_mask])


def _iter_groups(activations: FrameActivations, clip_mask: BoolArray) -> Iterator[_Group]:
    candidates = [_Group(name, "signal", activations.signal_labels[name]) for name in NAMES]
    for column in sorted({name for clip in activations.clips for name in clip.tags}):
        spoof_only = column in SPOOF_COLUMNS
        values = [
            c.get_tag(column) if c.is_synthetic or not spoof_only else "" for c in activations.clips
        ]
        labels = np.unique(["", *values], return_inverse=True)[1][1:] - 1
        group_type = "spoof column" if spoof_only else "column"
        candidates.append(_Group(column, group_type, labels[activations.clip_indices]))
    for group in candidates:
        labels = np.where(clip_mask[activations.clip_indices], group.labels, -1)
        counts = _count_frames_by_label(labels, activations)
        frame_counts, clip_counts = counts.sum(axis=1), (counts > 0).sum(axis=1)
        by_frequency = np.argsort(-frame_counts, kind="stable")
        retained_labels = by_frequency[
            ((frame_counts >= MIN_FRAME_COUNT) & (clip_counts >= MIN_CLIP_COUNT))[by_frequency]
        ][:MAX_LABEL_COUNT]
        if len(retained_labels) > 1:
            renumbered = np.full(len(counts) + 1, -1)  # the last entry maps -1 to -1
            renumbered[retained_labels] = np.arange(len(retained_labels))
            yield _Group(group.name, group.kind, renumbered[labels])


def _count_frames_by_label(labels: Labels, activations: FrameActivations) -> Labels:
    """Return frame counts, [labels, clips]."""
    counts = np.zeros((labels.max() + 2, len(activations.clips)), np.intp)
    np.add.at(counts, (labels, activations.clip_indices), 1)
    return counts[:-1]


def _select_largest_sources(clips: Sequence[Clip]) -> list[str]:
    """Return up to MAX_SOURCE_COUNT sources that have MIN_CLIP_COUNT clips of each class."""
    sizes = Counter((clip.get_tag("source"), clip.is_synthetic) for clip in clips)
    smaller_class = {source: min(sizes[source, False], sizes[source, True]) for source, _ in sizes}
    ranked = sorted(smaller_class, key=lambda source: (-smaller_class[source], source))
    usable = [source for source in ranked if smaller_class[source] >= MIN_CLIP_COUNT]
    return usable[:MAX_SOURCE_COUNT] if len(smaller_class) > 1 else []
