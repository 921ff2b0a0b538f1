"""Builds ONNX graphs that map audio blocks to the pooled taps of a recipe's encoders."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from onnx import ModelProto, TensorProto

from snap_agent.units import SAMPLE_RATE
from snap_exporter.backbones.adapters import LowRankUpdate, merge_adapters
from snap_exporter.backbones.family import LazyTaps
from snap_exporter.backbones.registry import Backbone, open_backbone
from snap_exporter.graph import assembly
from snap_exporter.graph.builder import DryRunBuilder, GraphBuilder, Value
from snap_exporter.graph.exits import EarlyExit, add_early_exits
from snap_exporter.graph.head import Head, Readout, SourceHead
from snap_exporter.graph.speakers import SpeakerNetwork
from snap_exporter.recipe import Pooling, Recipe, Tap

LOWPASS_TAPS = 63


@dataclass(frozen=True)
class EncoderGraphBuilder:
    """A recipe and its loaded backbones, one per encoder."""

    recipe: Recipe
    backbones: Sequence[Backbone]

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> "EncoderGraphBuilder":
        """Load the backbones of `recipe`, downloading them if necessary. Raises ConfigError."""
        return cls(recipe, [open_backbone(encoder) for encoder in recipe.encoders])

    def merge_adapters(self, adapters: Mapping[str, LowRankUpdate]) -> "EncoderGraphBuilder":
        """Return a builder whose first backbone has the weight updates `adapters`."""
        first, *others = self.backbones
        adapted = replace(first, checkpoint=merge_adapters(first.checkpoint, adapters))
        return replace(self, backbones=[adapted, *others])

    @property
    def tap_widths(self) -> list[int]:
        """The pooled width of each tap, in graph order."""
        return [
            backbone.get_width(tap_type) * len(self.recipe.pooling)
            for encoder, backbone in zip(self.recipe.encoders, self.backbones, strict=True)
            for tap_type, _ in encoder.taps
        ]

    @property
    def exit_width(self) -> int:
        return self.backbones[0].get_width("neurons") * len(self.recipe.pooling)

    def parts(self) -> list[str]:
        """Return the names of the matmuls that can run in either int8 or float."""
        builder = DryRunBuilder("float32")
        self.build_frame_taps(builder)
        return sorted(builder.parts)

    def possible_exits(self) -> list[int]:
        """Return the depths of the first encoder's feed-forward layers before its last tap."""
        *preceding_taps, _ = self.build_frame_taps(DryRunBuilder("float32"))[0]
        return [depth for tap_type, depth in preceding_taps if tap_type == "neurons"]

    def build_float_graph(self, head: Head | None = None) -> ModelProto:
        """Return a float32 graph that outputs pooled taps, and logits if `head` is given."""
        return assembly.build_float_graph(self.encode_blocks, sum(self.tap_widths), head)

    def build_quantized_graph(
        self,
        float_parts: Collection[str],
        head: Head | None = None,
        source: SourceHead | None = None,
        exits: Sequence[EarlyExit] = (),
        speakers: SpeakerNetwork | None = None,
        recall: Readout | None = None,
    ) -> ModelProto:
        """Return a graph with int8 weights, except for the matmuls named in `float_parts`.

        `exits` holds one fitted classifier per entry of `recipe.exits`.
        """
        encode = partial(self.encode_blocks, exits=exits)
        return assembly.build_quantized_graph(
            encode, sum(self.tap_widths), float_parts, head, source, speakers, recall
        )

    def build_exit_feature_graph(self, float_parts: Collection[str]) -> ModelProto:
        """Return a graph that outputs the early exits' pooled taps followed by the head's."""

        def encode_blocks(builder: GraphBuilder) -> list[Value]:
            frames = self._start_encoders(builder)
            return [
                builder.add_node(
                    "Concat",
                    *self._iter_exit_taps(builder, frames),
                    pool_frames(builder, frames, self.recipe),
                    axis=1,
                )
            ]

        width = len(self.recipe.exits) * self.exit_width + sum(self.tap_widths)
        return assembly.build_quantized_graph(encode_blocks, width, float_parts, None, None)

    def build_frame_taps(self, builder: GraphBuilder) -> list[dict[Tap, Value]]:
        """Return, per encoder, the [blocks, frames, width] value of each tap up to the last."""
        pairs = zip(self.recipe.encoders, self._start_encoders(builder), strict=True)
        return [taps.build_taps(encoder.taps) for encoder, taps in pairs]

    def _start_encoders(self, builder: GraphBuilder) -> list[LazyTaps]:
        audio = builder.add_node("Sub", "blocks", builder.add_node("ReduceMean", "blocks", [1]))
        if self.recipe.lowpass_hz:
            audio = _apply_lowpass(builder, audio, self.recipe.lowpass_hz)
        # transformers adds an epsilon of 1e-7 here, which would make scores depend on gain for very
        # quiet input.
        rms = _add_sqrt(builder, builder.add_node("ReduceMean", _add_square(builder, audio), [1]))
        audio = builder.add_node("Unsqueeze", builder.add_node("Div", audio, rms), [2])
        pairs = zip(self.recipe.encoders, self.backbones, strict=True)
        return [
            backbone.encode_audio(builder, audio, encoder, f"encoder{encoder_number}")
            for encoder_number, (encoder, backbone) in enumerate(pairs, 1)
        ]

    def encode_blocks(self, builder: GraphBuilder, exits: Sequence[EarlyExit] = ()) -> list[Value]:
        if not exits:
            return [pool_frames(builder, self.build_frame_taps(builder), self.recipe)]
        frames = self._start_encoders(builder)
        exit_taps = zip(exits, self._iter_exit_taps(builder, frames), strict=True)
        return add_early_exits(
            builder, exit_taps, lambda: pool_frames(builder, frames, self.recipe)
        )

    def _iter_exit_taps(self, builder: GraphBuilder, frames: Sequence[LazyTaps]) -> Iterator[Value]:
        for depth in self.recipe.exits:
            yield _pool_taps(builder, [frames[0]["neurons", depth]], self.recipe)


def pool_frames(builder: GraphBuilder, frames: Sequence[dict[Tap, Value]], recipe: Recipe) -> Value:
    """Return the pooled taps, [blocks, width], ordered by encoder, then tap, then pooling."""
    pairs = zip(recipe.encoders, frames, strict=True)
    return _pool_taps(
        builder, [values[tap] for encoder, values in pairs for tap in encoder.taps], recipe
    )


def _pool_taps(builder: GraphBuilder, taps: Sequence[Value], recipe: Recipe) -> Value:
    pooled = [_pool_tap(builder, tap, pooling) for tap in taps for pooling in recipe.pooling]
    return builder.add_node("Squeeze", builder.add_node("Concat", *pooled, axis=2), [1])


def _pool_tap(builder: GraphBuilder, x: Value, pooling: Pooling) -> Value:
    if pooling == "root_rms":
        # Sparse, large activations are more informative than the mean. The square root compresses
        # their range.
        return builder.add_node(
            "Sqrt", _add_sqrt(builder, _average_frames(builder, _add_square(builder, x)))
        )
    mean = _average_frames(builder, x)
    return (
        mean
        if pooling == "mean"
        else _add_sqrt(
            builder,
            _average_frames(builder, _add_square(builder, builder.add_node("Sub", x, mean))),
        )
    )


def _average_frames(builder: GraphBuilder, x: Value) -> Value:
    """Average over axis 1 with MatMul, which is 10 times faster than ReduceMean on that axis."""
    frame_count = builder.add_node("Shape", x, start=1, end=2)
    frame_weight = builder.add_node(
        "Div", 1.0, builder.add_node("Cast", frame_count, to=TensorProto.FLOAT)
    )
    return builder.add_node(
        "MatMul",
        builder.add_node(
            "Expand", frame_weight, builder.add_node("Concat", [1, 1], frame_count, axis=0)
        ),
        x,
    )


def _add_square(builder: GraphBuilder, x: Value) -> Value:
    return builder.add_node("Mul", x, x)


def _add_sqrt(builder: GraphBuilder, x: Value) -> Value:
    return builder.add_node("Sqrt", builder.add_node("Add", x, 1e-14))


def _apply_lowpass(builder: GraphBuilder, audio: Value, cutoff_hz: int) -> Value:
    radius = LOWPASS_TAPS // 2
    taps = np.sinc(np.arange(-radius, radius + 1) * 2 * cutoff_hz / SAMPLE_RATE)
    taps *= np.kaiser(LOWPASS_TAPS, 6.0)
    kernel = (taps / taps.sum()).reshape(1, 1, -1)
    filtered = builder.add_node(
        "Conv", builder.add_node("Unsqueeze", audio, [1]), kernel, pads=[radius, radius]
    )
    return builder.add_node("Squeeze", filtered, [1])
