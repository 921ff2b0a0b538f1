"""The adapted encoder with its linear readouts: one at each early exit, and the head."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from snap_exporter.backbones.checkpoint import Checkpoint
from snap_exporter.fitting.adapters.encoder import AdaptedEncoder
from snap_exporter.graph.head import Readout
from snap_exporter.recipe import Recipe

DROPOUT = 0.1
MIN_RELATIVE_SCALE = 0.2  # of the median, so that an inactive neuron's noise is not amplified


class TrainableReadout(nn.Module):
    """Outputs a logit, then the line measures, whose loss does not reach the encoder.

    It works on standardized features, so that one learning rate suits any width.
    """

    def __init__(self, width: int, measure_count: int) -> None:
        super().__init__()
        self.centre, self.scale = (nn.Buffer(torch.ones(width)) for _ in range(2))
        self.weight = nn.Parameter(torch.zeros(width, 1 + measure_count))
        self.bias = nn.Parameter(torch.zeros(1 + measure_count))

    def fit_standardization(self, features: Tensor) -> None:
        deviations, means = torch.std_mean(features, 0)
        floor = MIN_RELATIVE_SCALE * deviations.median() + 1e-12
        self.centre.copy_(means)
        self.scale.copy_(deviations.clamp(min=floor) * len(deviations) ** 0.5)

    def forward(self, features: Tensor) -> Tensor:
        standardized, weights = (features - self.centre) / self.scale, self._compute_weights()
        logits = functional.dropout(standardized, DROPOUT, self.training) @ weights[:, :1]
        return torch.cat([logits, standardized.detach() @ weights[:, 1:]], 1) + self.bias

    def fold_standardization(self) -> Tensor:
        """Return the weights on raw features. `bias` is unchanged, as they null `centre`."""
        return self._compute_weights() / self.scale[:, None]

    def _compute_weights(self) -> Tensor:
        """The weights null `centre`, so a window's logit is about the mean of its blocks'."""
        direction = functional.normalize(self.centre / self.scale, dim=0)[:, None]
        return self.weight - direction @ (direction.T @ self.weight)


class NetworkOutputs(NamedTuple):
    values: Tensor  # [blocks, exits + 1, 1 + line measures]; the head is the last readout
    pooled: Tensor  # [blocks, width]
    exit_norms: Tensor  # [blocks, exits]: the length of each exit's tap


class Network(nn.Module):
    def __init__(
        self, checkpoint: Checkpoint, recipe: Recipe, rank: int, measure_count: int
    ) -> None:
        super().__init__()
        self._recipe, self._depths = recipe, recipe.encoders[0].neurons
        tap_width = checkpoint.config["intermediate_size"]
        widths = [tap_width] * len(recipe.exits) + [tap_width * len(self._depths)]
        self.encoder = AdaptedEncoder(checkpoint, max(self._depths), rank)
        self.subspace = nn.Buffer(torch.zeros(widths[-1], 0))
        self._readouts = [TrainableReadout(width, measure_count) for width in widths]
        self.readouts = nn.ModuleList(self._readouts)

    def forward(self, blocks: Tensor) -> NetworkOutputs:
        taps = self._encode_blocks(blocks)
        pairs = zip(self._readouts, self._compute_features(taps), strict=True)
        values = torch.stack([readout(features) for readout, features in pairs], 1)
        norms = torch.stack([tap.norm(dim=1) for tap in taps], 1)
        return NetworkOutputs(values, taps[-1], norms[:, :-1])

    @torch.no_grad()
    def initialize_readouts(self, batches: list[Tensor], speakers: Tensor) -> None:
        """Fit SNAP's speaker subspace and the standardizations, on the unadapted encoder.

        `speakers` has an index for each block of `batches`, or -1 for a synthetic one.
        """
        taps = [torch.cat(parts) for parts in zip(*map(self._encode_blocks, batches), strict=True)]
        z = functional.normalize(taps[-1])
        indices = sorted(set(speakers.tolist()) - {-1})
        centroids = torch.stack([z[speakers == index].mean(0) for index in indices])
        axes = torch.linalg.svd(centroids - centroids.mean(0), full_matrices=False).Vh
        self.subspace = axes[: self._recipe.nulled[0]].T.contiguous()
        for readout, features in zip(self._readouts, self._compute_features(taps), strict=True):
            readout.fit_standardization(features)

    @torch.no_grad()
    def export_readouts(self) -> list[Readout]:
        """Return the readouts for unit-length taps, with the projection folded into the head's."""
        weights = [readout.fold_standardization() for readout in self._readouts]
        weights[-1] = self._null_speakers(weights[-1].T).T
        return [
            Readout(matrix.numpy(force=True), readout.bias.numpy(force=True))
            for matrix, readout in zip(weights, self._readouts, strict=True)
        ]

    def _encode_blocks(self, blocks: Tensor) -> list[Tensor]:
        """Return each exit's pooled tap, and then the head's."""
        taps = self.encoder(blocks)
        pooled = torch.cat([taps[depth - 1] for depth in self._depths], 1)
        return [*(taps[depth - 1] for depth in self._recipe.exits), pooled]

    def _compute_features(self, taps: list[Tensor]) -> list[Tensor]:
        *exit_features, z = map(functional.normalize, taps)
        return [*exit_features, self._null_speakers(z)]

    def _null_speakers(self, rows: Tensor) -> Tensor:
        return rows - rows @ self.subspace @ self.subspace.T
