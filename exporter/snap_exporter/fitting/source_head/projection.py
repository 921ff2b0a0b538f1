"""Training of the source head: a projection that clusters clips by generator."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy, normalize, one_hot

from snap_agent.units import Float32Array
from snap_exporter.data.datasets import Clip
from snap_exporter.data.embeddings import Example
from snap_exporter.fitting.head.pca import PcaProjection
from snap_exporter.fitting.head.training import compute_label_means, compute_principal_components
from snap_exporter.fitting.head.whitening import Scatter, Whitener
from snap_exporter.fitting.source_head.losses import LOSSES, Loss
from snap_exporter.graph.head import SourceHead
from snap_exporter.metrics import BoolArray

DISCRIMINANT = "discriminant analysis"
SIGNATURE_WIDTH, DISCRIMINANT_WIDTH = 32, 128
# Chosen on the starter's training folds, as are the steps and their size.
WITHIN_CLASS_PENALTY, CONTENT_PENALTY, AUGMENTED_WEIGHT = 1.0, 0.6, 0.1
MAX_CLASS_WEIGHT = 40  # caps the weight of a class, in clean clips
STEP_COUNT, BATCH_ROWS, LEARNING_RATE = 150, 512, 0.002


@dataclass(frozen=True)
class SourceTrainingSet:
    """Training clips. Each class is one generator, or the genuine clips, within one source."""

    basis: PcaProjection
    x: Float32Array  # [clips, rank]: mean block coordinates, as at inference
    clips: Sequence[Clip]
    weight: Float32Array

    @classmethod
    def from_examples(
        cls, examples: Sequence[Example], blocks: Sequence[Float32Array], basis: PcaProjection
    ) -> "SourceTrainingSet":
        # Augmentation masks many generator artifacts, so augmented views are down-weighted.
        weight = np.where([example.view == "clean" for example in examples], 1, AUGMENTED_WEIGHT)
        x = np.stack([coordinates.mean(axis=0) for coordinates in blocks])
        return cls(basis, x, [example.clip for example in examples], weight.astype(np.float32))

    def select_rows(self, mask: BoolArray) -> "SourceTrainingSet":
        clips = list(compress(self.clips, mask))
        return SourceTrainingSet(self.basis, self.x[mask], clips, self.weight[mask])


def fit_projections(rows: SourceTrainingSet, content: Scatter) -> dict[str, SourceHead]:
    """Return a head per method: discriminant analysis, and its refinement by each loss.

    With thousands of features and few clips per generator, a random initialization overfits.
    """
    sources = _encode_labels(clip.get_tag("source") for clip in rows.clips)
    classes = _encode_labels(
        repr([clip.get_tag("source"), clip.is_synthetic and clip.get_tag("generator")])
        for clip in rows.clips
    )
    source_of_class = np.zeros(classes.max() + 1, np.intp)
    source_of_class[classes] = sources
    axes = _fit_discriminants(rows, classes, source_of_class, content)
    centre = rows.x[[clip.is_synthetic for clip in rows.clips]].mean(axis=0)
    features = rows.x @ axes - centre @ axes
    initial = np.eye(axes.shape[1], min(SIGNATURE_WIDTH, axes.shape[1]), dtype=np.float32)
    speakers = _compute_speaker_embeddings(rows, initial.shape[1])
    projections = {DISCRIMINANT: initial} | {
        name: _refine_projection(
            loss, initial, features, rows.weight, speakers, classes, source_of_class
        )
        for name, loss in LOSSES.items()
    }
    origin = rows.basis.centre + rows.basis.inverse_transform_offsets(centre)
    return {
        name: SourceHead.from_projection(
            origin, rows.basis.inverse_transform_weights(axes @ projection)
        )
        for name, projection in projections.items()
    }


def _fit_discriminants(
    rows: SourceTrainingSet,
    classes: NDArray[np.intp],
    source_of_class: NDArray[np.intp],
    content: Scatter,
) -> Float32Array:
    """Return the directions that separate classes within a source, rather than sources."""
    weight = rows.weight[:, None]
    means = compute_label_means(rows.x * weight, classes) / compute_label_means(weight, classes)
    within = Scatter.from_weighted_rows(rows.x - means[classes], rows.weight)
    whitener = Whitener(
        rows.x.shape[1], [(WITHIN_CLASS_PENALTY, within), (CONTENT_PENALTY, content)]
    )
    sizes = np.bincount(classes, rows.weight)
    class_weight = np.minimum(sizes, MAX_CLASS_WEIGHT).astype(np.float32)[:, None]
    source_means = compute_label_means(means * class_weight, source_of_class) / compute_label_means(
        class_weight, source_of_class
    )
    between = whitener.whiten_columns(
        ((means - source_means[source_of_class]) * np.sqrt(class_weight)).T
    ).T
    axes, variances = compute_principal_components(
        between, min(DISCRIMINANT_WIDTH, len(means) - len(source_means))
    )
    return whitener.unwhiten_coefficients(axes * (variances / variances[0]) ** 0.25)


def _compute_speaker_embeddings(rows: SourceTrainingSet, width: int) -> Float32Array:
    """Return speaker-subspace coordinates, replacing the paper's speaker verification model."""
    centroids = compute_label_means(
        rows.x, _encode_labels(clip.get_tag("speaker") or str(clip.path) for clip in rows.clips)
    )
    centre = centroids.mean(axis=0)
    axes, _ = compute_principal_components(centroids - centre, width)
    return np.pad(rows.x @ axes - centre @ axes, [(0, 0), (0, width - axes.shape[1])])


def _refine_projection(
    loss: Loss,
    initial: Float32Array,
    features: Float32Array,
    weight: Float32Array,
    speakers: Float32Array,
    classes: NDArray[np.intp],
    source_of_class: NDArray[np.intp],
) -> Float32Array:
    x, speaker = torch.tensor(features), normalize(torch.tensor(speakers))
    target, source = torch.tensor(classes), torch.tensor(source_of_class)
    projection = torch.tensor(initial, requires_grad=True)
    centres = normalize(
        torch.tensor(compute_label_means(features @ initial, classes))
    ).requires_grad_()
    optimiser, rng = (
        torch.optim.Adam([projection, centres], LEARNING_RATE),
        np.random.default_rng(0),
    )
    probabilities = weight.astype(float) / weight.sum(dtype=float)
    for _ in range(STEP_COUNT):
        batch = torch.tensor(rng.choice(len(x), BATCH_ROWS, p=probabilities))
        is_target = one_hot(target[batch], len(centres)).bool()
        logits = loss(
            normalize(x[batch] @ projection), speaker[batch], normalize(centres), is_target
        )
        # Classes of other sources are masked: recording conditions alone would separate them.
        is_same_source = source[target[batch], None] == source
        optimiser.zero_grad()
        torch.autograd.backward(cross_entropy(logits.where(is_same_source, -1e4), target[batch]))
        optimiser.step()
    return projection.detach().numpy()


def _encode_labels(names: Iterable[str]) -> NDArray[np.intp]:
    return np.unique(list(names), return_inverse=True)[1]
