"""Collects per-frame neuron activations, tokens and signal labels from clips."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto
from sklearn.cluster import KMeans

from snap_agent.errors import ConfigError
from snap_agent.model.runtime import Runtime
from snap_agent.units import Float32Array
from snap_exporter.audit.signal_labels import NAMES, Labels, compute_power_spectra, label_frames
from snap_exporter.backbones.encoder_graph import EncoderGraphBuilder, pool_frames
from snap_exporter.data.datasets import Clip
from snap_exporter.data.embeddings import read_clip_blocks
from snap_exporter.graph.assembly import BLOCK_INPUTS
from snap_exporter.graph.builder import DryRunBuilder, GraphBuilder, declare_tensor
from snap_exporter.graph.head import normalize_rows
from snap_exporter.parallel import map_clips

ACTIVE_NEURON_FRACTION = 0.01
MAX_TOKEN_COUNT, KMEANS_ITERATIONS = 500, 10
# Small data sets get fewer tokens. With few frames per token a single activation exceeds 1 %, and
# coverage then mostly measures a label's frame count.
MIN_FRAMES_PER_TOKEN = 400
PILOT_CLIP_COUNT = 120  # used to fit the tokens and the mean spectrum
MAX_BLOCKS_PER_CLIP = 30  # so that a long recording does not dominate


@dataclass(frozen=True)
class LayerActivations:
    neuron_count: int
    active_neurons: NDArray[np.uint16]  # [frames, 1 % of the neurons]


@dataclass(frozen=True)
class FrameActivations:
    """Per-frame data of all clips, concatenated along the frame axis."""

    clips: list[Clip]
    z: Float32Array  # [clips, width]: the head's input
    clip_indices: Labels
    tokens: Labels
    layers: list[LayerActivations]
    signal_labels: dict[str, Labels]


@dataclass(frozen=True)
class _ClipFrames:
    z: Float32Array
    token_features: Float32Array
    power: Float32Array
    active_neurons: list[NDArray[np.uint16]]


class ActivationProbe:
    def __init__(self, graph_builder: EncoderGraphBuilder, float_parts: Collection[str]) -> None:
        self.token_layer = _select_token_layer(graph_builder)
        graph, self._widths = _build_probe_graph(graph_builder, float_parts, self.token_layer)
        self._runtime = Runtime(graph.SerializeToString(), "cpu", threads=1)
        self._block_samples = graph_builder.recipe.block_samples

    def collect_activations(self, clips: Sequence[Clip], is_gated: bool) -> FrameActivations:
        """Return the activations of `clips`, which must be shuffled.

        Clips that yield no block are excluded. Raises ConfigError if no pilot clip has speech.
        """
        title = "with the gate" if is_gated else "without the gate"

        def encode_clip(clip: Clip) -> _ClipFrames | None:
            return self._encode_clip(clip, self._block_samples if is_gated else None)

        pilot = list(map_clips(encode_clip, clips[:PILOT_CLIP_COUNT], f"learning tokens, {title}"))
        if not any(pilot):
            raise ConfigError("--data contains no clip with speech.")
        token_features = np.vstack([frames.token_features for frames in pilot if frames])
        expected_frames = len(token_features) * len(clips) // len(pilot)
        token_count = min(
            MAX_TOKEN_COUNT, len(token_features), max(1, expected_frames // MIN_FRAMES_PER_TOKEN)
        )
        # Random initialization allocates centres in proportion to frame density. k-means++ would
        # assign all silence to one or two tokens, which hides it from coverage.
        kmeans = KMeans(
            token_count, init="random", n_init=1, max_iter=KMEANS_ITERATIONS, random_state=0
        )
        centres = kmeans.fit(token_features).cluster_centers_
        mean_log_power = np.log(np.vstack([frames.power for frames in pilot if frames])).mean(
            axis=0
        )
        half_squares = (centres**2).sum(axis=1) / 2

        def label_clip(
            clip_index: int,
        ) -> tuple[Float32Array, list[NDArray[np.uint16]], dict[str, Labels]] | None:
            frames = (
                pilot[clip_index] if clip_index < len(pilot) else encode_clip(clips[clip_index])
            )
            if frames is None:
                return None
            nearest = (frames.token_features @ centres.T - half_squares).argmax(axis=1)
            return (
                frames.z,
                frames.active_neurons,
                {"token": nearest, **label_frames(frames.power, mean_log_power)},
            )

        results = list(map_clips(label_clip, range(len(clips)), f"encoding, {title}"))
        z, active_neurons, labels = zip(*filter(None, results), strict=True)
        joined = {
            name: np.concatenate([clip_labels[name] for clip_labels in labels])
            for name in labels[0]
        }
        return FrameActivations(
            clips=[clip for clip, result in zip(clips, results, strict=True) if result],
            z=np.stack(z),
            clip_indices=np.repeat(
                np.arange(len(z)), [len(clip_labels["token"]) for clip_labels in labels]
            ),
            tokens=joined["token"],
            layers=[
                LayerActivations(width, np.vstack(clip_arrays))
                for width, *clip_arrays in zip(self._widths, *active_neurons, strict=True)
            ],
            signal_labels={name: joined[name] for name in NAMES},
        )

    def _encode_clip(self, clip: Clip, block_samples: int | None) -> _ClipFrames | None:
        block_list = read_clip_blocks(clip.path, block_samples)[:MAX_BLOCKS_PER_CLIP]
        if not block_list:
            return None
        blocks = np.stack(block_list)
        pooled, *by_frame = self._runtime.run({"blocks": blocks})
        # Whisper has one frame more than wav2vec 2.0.
        frame_count = min(output.shape[1] for output in by_frame)
        token_features, *active_neurons = (
            output[:, :frame_count].reshape(-1, output.shape[2]) for output in by_frame
        )
        indices = [neurons.astype(np.uint16) for neurons in active_neurons]
        return _ClipFrames(
            normalize_rows(pooled.sum(0)),
            token_features,
            compute_power_spectra(blocks, frame_count),
            indices,
        )


def _select_token_layer(graph_builder: EncoderGraphBuilder) -> int:
    """Return the first backbone's middle layer, or the last one that the model runs if lower."""
    taps = graph_builder.build_frame_taps(DryRunBuilder("float32"))[0]
    last_depth = max(depth for tap_type, depth in taps if tap_type == "layers")
    return min(graph_builder.backbones[0].get_max_depth("layers") // 2, last_depth)


def _build_probe_graph(
    graph_builder: EncoderGraphBuilder, float_parts: Collection[str], token_layer: int
) -> tuple[ModelProto, list[int]]:
    """Return the int8 probe graph, and the neuron count of each feed-forward layer.

    Its outputs are the pooled taps, layer `token_layer`, and each layer's top-k neuron indices.
    """
    recipe, builder = graph_builder.recipe, GraphBuilder("int8", frozenset(float_parts))
    frames = graph_builder.build_frame_taps(builder)
    outputs = [
        declare_tensor(pool_frames(builder, frames, recipe)),
        declare_tensor(frames[0]["layers", token_layer]),
    ]
    widths = []
    for backbone, taps in zip(graph_builder.backbones, frames, strict=True):
        top_k = [max(1, round(ACTIVE_NEURON_FRACTION * backbone.get_width("neurons")))]
        for tap in (key for key in taps if key[0] == "neurons"):
            _, active_neurons = builder.add_multi_output_node("TopK", 2, taps[tap], top_k, sorted=0)
            outputs.append(declare_tensor(active_neurons, dtype=TensorProto.INT64))
            widths.append(backbone.get_width("neurons"))
    if not widths:
        raise ConfigError("the model taps no transformer block, so it has no neurons to audit.")
    return builder.build_model(list(BLOCK_INPUTS), outputs), widths
