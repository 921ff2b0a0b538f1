"""w2v-BERT 2.0 in torch, frozen, with a trainable low-rank adapter on each matrix product."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from snap_exporter.backbones import w2v_bert
from snap_exporter.backbones.checkpoint import Checkpoint, Tensors

MAX_MASKED_BANDS = 12


class AdaptedLinear(nn.Module):
    """Computes `x @ (weight + up @ down).T + bias`. `up` starts at zero."""

    def __init__(self, layer: Tensors, rank: int) -> None:
        super().__init__()
        self.tensor_name = f"{layer.prefix}weight"
        weight = torch.tensor(layer["weight"]).flatten(1)
        self.weight, self.bias = nn.Buffer(weight), nn.Buffer(torch.tensor(layer.get_bias()))
        self.down = nn.Parameter(torch.randn(rank, weight.shape[1]) / weight.shape[1] ** 0.5)
        self.up = nn.Parameter(torch.zeros(len(weight), rank))

    def forward(self, x: Tensor) -> Tensor:
        update = functional.linear(functional.linear(x, self.down), self.up)
        return functional.linear(x, self.weight, self.bias) + update


class FrozenLayerNorm(nn.Module):
    def __init__(self, norm: Tensors, config: dict[str, Any]) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Buffer(torch.tensor(norm[key])) for key in ("weight", "bias"))
        self.epsilon = config["layer_norm_eps"]

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.epsilon)


class Expansion(nn.Module):
    """The first half of a feed-forward, whose activations are the `neurons` tap."""

    def __init__(self, block: Tensors, number: int, config: dict[str, Any], rank: int) -> None:
        super().__init__()
        self.norm = FrozenLayerNorm(block.select_prefix(f"ffn{number}_layer_norm"), config)
        self.linear = AdaptedLinear(block.select_prefix(f"ffn{number}.intermediate_dense"), rank)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the [blocks, frames, width] activations, and their `root_rms` pooling."""
        neurons = functional.silu(self.linear(self.norm(x)))
        return neurons, (neurons.float().square().mean(1) + 1e-14) ** 0.25


class AttentionAndConvolution(nn.Module):
    """From a block's first `neurons` tap to the input of its second feed-forward."""

    def __init__(self, block: Tensors, config: dict[str, Any], rank: int) -> None:
        super().__init__()
        attention, conv = block.select_prefix("self_attn"), block.select_prefix("conv_module")
        self.down_projection = AdaptedLinear(block.select_prefix("ffn1.output_dense"), rank)
        self.attention_norm = FrozenLayerNorm(block.select_prefix("self_attn_layer_norm"), config)
        self.query, self.key, self.value, self.output = (
            AdaptedLinear(attention.select_prefix(f"linear_{name}"), rank)
            for name in (*"qkv", "out")
        )
        self.distance_table = nn.Buffer(torch.tensor(attention["distance_embedding.weight"]))
        self.max_left = config["left_max_position_embeddings"]
        self.conv_norm = FrozenLayerNorm(conv.select_prefix("layer_norm"), config)
        self.gate = AdaptedLinear(conv.select_prefix("pointwise_conv1"), rank)
        self.kernel = nn.Buffer(torch.tensor(conv["depthwise_conv.weight"]))
        self.depthwise_norm = FrozenLayerNorm(conv.select_prefix("depthwise_layer_norm"), config)
        self.mix = AdaptedLinear(conv.select_prefix("pointwise_conv2"), rank)

    def forward(self, x: Tensor, neurons: Tensor) -> Tensor:
        x = x + self.down_projection(neurons) / 2
        x = x + self._compute_attention(self.attention_norm(x))
        gated = functional.glu(self.gate(self.conv_norm(x))).transpose(1, 2)
        padded = functional.pad(gated, (self.kernel.shape[2] - 1, 0))
        mixed = functional.conv1d(padded, self.kernel, groups=len(self.kernel)).transpose(1, 2)
        return torch.add(x, self.mix(functional.silu(self.depthwise_norm(mixed))))

    def _compute_attention(self, x: Tensor) -> Tensor:
        row_count, head_width = self.distance_table.shape
        query, key, value = (
            linear(x).unflatten(2, (-1, head_width)).transpose(1, 2)
            for linear in (self.query, self.key, self.value)
        )
        frames = torch.arange(x.shape[1], device=x.device)
        rows = (frames - frames[:, None] + self.max_left).clamp(0, row_count - 1)
        bias = torch.einsum("bhqw,qkw->bhqk", query, self.distance_table[rows])
        weights = ((query @ key.mT + bias) / head_width**0.5).softmax(-1)
        return cast(Tensor, self.output((weights @ value).transpose(1, 2).flatten(2)))


class BlockOutput(nn.Module):
    """From a block's second `neurons` tap to its output."""

    def __init__(self, block: Tensors, config: dict[str, Any], rank: int) -> None:
        super().__init__()
        self.down_projection = AdaptedLinear(block.select_prefix("ffn2.output_dense"), rank)
        self.norm = FrozenLayerNorm(block.select_prefix("final_layer_norm"), config)

    def forward(self, x: Tensor, neurons: Tensor) -> Tensor:
        return cast(Tensor, self.norm(x + self.down_projection(neurons) / 2))


class AdaptedEncoder(nn.Module):
    """The encoder up to feed-forward `depth`. A test compares it with the ONNX graph."""

    def __init__(self, checkpoint: Checkpoint, depth: int, rank: int) -> None:
        super().__init__()
        config, tensors = checkpoint.config, checkpoint.tensors
        self.fourier = nn.Buffer(torch.tensor(w2v_bert.compute_fourier_basis()))
        self.mel_filters = nn.Buffer(torch.tensor(w2v_bert.compute_mel_filters()).repeat(2, 1))
        self.norm = FrozenLayerNorm(tensors.select_prefix("feature_projection.layer_norm"), config)
        self.projection = AdaptedLinear(
            tensors.select_prefix("feature_projection.projection"), rank
        )
        blocks = [tensors.select_prefix(f"encoder.layers.{index // 2}") for index in range(depth)]
        self.expansions = nn.ModuleList(
            Expansion(block, 1 + index % 2, config, rank) for index, block in enumerate(blocks)
        )
        self.connections = nn.ModuleList(
            (BlockOutput if index % 2 else AttentionAndConvolution)(block, config, rank)
            for index, block in enumerate(blocks[:-1])
        )

    def forward(self, blocks: Tensor) -> list[Tensor]:
        """Return the pooled activations of each feed-forward, for [blocks, samples] of audio."""
        features = self._compute_features(blocks)
        with torch.autocast(blocks.device.type, torch.bfloat16, enabled=blocks.is_cuda):
            x = self.projection(self.norm(features)).float()
            neurons, tap = self.expansions[0](x)
            taps = [tap]
            for connection, expansion in zip(self.connections, self.expansions[1:], strict=True):
                x = connection(x, neurons)
                neurons, tap = expansion(x)
                taps.append(tap)
        return taps

    def iterate_adapters(self) -> Iterator[AdaptedLinear]:
        return (module for module in self.modules() if isinstance(module, AdaptedLinear))

    def _compute_features(self, blocks: Tensor) -> Tensor:
        audio = (blocks - blocks.mean(1, keepdim=True)) / (blocks.std(1, keepdim=True) + 1e-7)
        spectrum = audio.unfold(1, w2v_bert.FRAME_SAMPLES, w2v_bert.HOP_SAMPLES) @ self.fourier
        levels = (spectrum**2 @ self.mel_filters).clamp(min=w2v_bert.MIN_POWER).log()
        variance, mean = torch.var_mean(levels, 1, keepdim=True)
        features = (levels - mean) / (variance + 1e-7).sqrt()
        if self.training:  # SpecAugment's frequency mask, on half of the blocks
            start, width = torch.rand(2, len(blocks), 1, 1, device=blocks.device)
            bands = torch.arange(w2v_bert.MEL_BAND_COUNT, device=blocks.device)
            offsets = bands - start * w2v_bert.MEL_BAND_COUNT
            features = features * ((offsets < 0) | (offsets > (2 * width - 1) * MAX_MASKED_BANDS))
        stacked = features.unfold(1, w2v_bert.STACKED_FRAMES, w2v_bert.STACKED_FRAMES)
        return stacked.mT.flatten(2)
