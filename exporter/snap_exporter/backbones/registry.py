"""Maps config.json's `model_type` to an encoder family, and loads a recipe's backbones."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from snap_agent.errors import ConfigError
from snap_agent.units import Float32Array
from snap_exporter.backbones import w2v_bert, wav2vec, whisper
from snap_exporter.backbones.checkpoint import Checkpoint, read_checkpoint
from snap_exporter.backbones.download import HubTensors, find_backbone
from snap_exporter.backbones.family import Family, LazyTaps
from snap_exporter.graph.builder import DryRunBuilder, GraphBuilder, Value
from snap_exporter.recipe import Encoder, TapType

FAMILIES: dict[str, Family] = {
    "wav2vec2": wav2vec.WAV2VEC2,
    "wav2vec2-bert": w2v_bert.W2V_BERT,
    "wavlm": wav2vec.WAVLM,
    "whisper": whisper.WHISPER,
}


@dataclass(frozen=True)
class Backbone:
    family: Family
    checkpoint: Checkpoint

    def get_max_depth(self, tap_type: TapType) -> int:
        """Return the largest valid depth for `tap_type`."""
        blocks = int(self.checkpoint.config[self.family.depth_key])
        return blocks if tap_type == "layers" else blocks * self.family.feed_forward_count

    def get_width(self, tap_type: TapType) -> int:
        """Return the feature dimension of a tap of `tap_type`."""
        key = self.family.width_key if tap_type == "layers" else self.family.neurons_key
        return int(self.checkpoint.config[key])

    def encode_audio(
        self, builder: GraphBuilder, audio: Value, encoder: Encoder, part: str
    ) -> LazyTaps:
        """Return the lazily built taps of `audio`. `part` prefixes the matmul names."""
        return LazyTaps(self.family.taps(builder, audio, self.checkpoint, encoder, part))


def open_backbone(encoder: Encoder) -> Backbone:
    """Return the backbone of `encoder`, downloading only the tensors that its taps need.

    Raises ConfigError if the checkpoint is unavailable, lacks a tap, or does not match
    `encoder.sha256`.
    """
    directory = Path(encoder.backbone)
    location = (
        directory if directory.is_dir() else find_backbone(encoder.backbone, encoder.revision)
    )
    checkpoint = read_checkpoint(location) if isinstance(location, Path) else location.checkpoint
    backbone = _resolve_family(checkpoint, encoder)
    _check_taps(backbone, encoder)
    tensors = backbone.checkpoint.tensors
    if isinstance(location, HubTensors):
        location.fetch_tensors(_list_required_tensors(backbone, encoder, location))
    if encoder.sha256 and encoder.sha256 != (
        actual_digest := compute_weights_digest(backbone, encoder)
    ):
        if isinstance(location, HubTensors):
            location.remove_tensors()
        raise ConfigError(
            f"{tensors.file}: the tensors have SHA-256 {actual_digest}, not the recipe's. Download "
            "them again, or correct the recipe's sha256."
        )
    return backbone


def compute_weights_digest(backbone: Backbone, encoder: Encoder) -> str:
    """Return a SHA-256 over the tensors that `encoder.taps` need, sorted by name."""
    tensors = backbone.checkpoint.tensors
    digests = {}

    def read_and_hash(name: str) -> Float32Array:
        tensor = np.ascontiguousarray(tensors.read(name), np.float32)
        digests[name] = hashlib.sha256(tensor.data).hexdigest()
        return tensor

    _trace_tensor_reads(backbone, encoder, read_and_hash)
    return hashlib.sha256("".join(digests[name] for name in sorted(digests)).encode()).hexdigest()


def _list_required_tensors(
    backbone: Backbone, encoder: Encoder, hub_tensors: HubTensors
) -> Iterable[str]:
    names = set()

    def record_name(name: str) -> Float32Array:
        names.add(name)
        return np.ones(hub_tensors.get_shape(name), np.float32)

    _trace_tensor_reads(backbone, encoder, record_name)
    return sorted(names)


def _trace_tensor_reads(
    backbone: Backbone, encoder: Encoder, read: Callable[[str], Float32Array]
) -> None:
    """Dry-run the family's graph code with `read` as the tensor loader."""
    checkpoint = backbone.checkpoint
    traced_checkpoint = replace(checkpoint, tensors=replace(checkpoint.tensors, read=read))
    builder = DryRunBuilder("float32")
    replace(backbone, checkpoint=traced_checkpoint).encode_audio(
        builder, "audio", encoder, ""
    ).build_taps(encoder.taps)


def _resolve_family(checkpoint: Checkpoint, encoder: Encoder) -> Backbone:
    model_type = checkpoint.config.get("model_type")
    if model_type not in FAMILIES:
        raise ConfigError(
            f"{encoder.backbone}: model_type is {model_type!r}. Use one of {', '.join(FAMILIES)}."
        )
    family, tensors = FAMILIES[model_type], checkpoint.tensors
    names = {name.removeprefix(family.task_prefix): name for name in tensors.stored_names}
    return Backbone(family, replace(checkpoint, tensors=replace(tensors, stored_names=names)))


def _check_taps(backbone: Backbone, encoder: Encoder) -> None:
    for tap_type, depth in encoder.taps:
        if depth > backbone.get_max_depth(tap_type):
            raise ConfigError(
                f"{tap_type} names {depth}, but {encoder.backbone} has only "
                f"{backbone.get_max_depth(tap_type)}. "
                "Use that depth or a lower one."
            )
    default_encoder = Encoder(encoder.backbone, layers=(0,))
    for key in {key for family in FAMILIES.values() for key in family.specific_recipe_keys}:
        if key not in backbone.family.specific_recipe_keys and getattr(encoder, key) != getattr(
            default_encoder, key
        ):
            raise ConfigError(f"{encoder.backbone}: does not support {key}. Remove that key.")
