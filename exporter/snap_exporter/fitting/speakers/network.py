"""The speaker network of `graph.speakers` in torch, with batch normalisation for training."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from snap_agent.units import Float32Array
from snap_exporter.graph.speakers import CONVOLUTIONS, FREQUENCY_BINS, POWER_FLOOR, SpeakerNetwork

HIDDEN_WIDTHS, EMBEDDING_WIDTH = (256, 256, 384), 64


class TrainableSpeakerNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        kernels = [*(kernel for kernel, _ in CONVOLUTIONS), 1]
        inputs, outputs = (len(FREQUENCY_BINS), *HIDDEN_WIDTHS), (*HIDDEN_WIDTHS, EMBEDDING_WIDTH)
        self.linears = nn.ModuleList(
            nn.Linear(kernel * input_width, output_width, bias=False)
            for kernel, input_width, output_width in zip(kernels, inputs, outputs, strict=True)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in outputs)

    def forward(self, power: Tensor) -> Tensor:
        """Map [slices, frames, bins] of power spectra to [slices, EMBEDDING_WIDTH] unit vectors."""
        x = (power / (power.mean((1, 2), keepdim=True) + 1e-20) + POWER_FLOOR).log()
        for shape, linear, norm in zip(CONVOLUTIONS, self.linears, self.norms, strict=False):
            frames = x.unfold(1, *shape).mT.flatten(2)
            x = norm(linear(frames).flatten(0, 1)).relu().unflatten(0, frames.shape[:2])
        return functional.normalize(self.norms[-1](self.linears[-1](x.mean(1))), dim=1)

    @torch.no_grad()
    def export_weights(self, transform: Float32Array, offset: Float32Array) -> SpeakerNetwork:
        """Return the weights, with batch normalisation folded in and PLDA's layer appended."""
        weights, biases = [], []
        for linear, norm in zip(self.linears, self.norms, strict=True):
            assert isinstance(linear, nn.Linear) and isinstance(norm, nn.BatchNorm1d)
            fused = nn.utils.fuse_linear_bn_eval(linear, norm)
            weights.append(fused.weight.T.numpy())
            biases.append(fused.bias.numpy())
        return SpeakerNetwork(
            tuple(weight.astype(np.float16).astype(np.float32) for weight in [*weights, transform]),
            (*biases, offset),
        )
