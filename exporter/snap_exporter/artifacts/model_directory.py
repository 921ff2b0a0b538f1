"""Loading and saving of a model directory: the recipe and the head file."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import yaml
from msgspec import Struct
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from snap_agent.errors import ConfigError
from snap_agent.model.catalog import HEAD_FILE, RECIPE_FILE
from snap_agent.model.contract import (
    METADATA_KEY,
    ErrorRates,
    PolicySettings,
    SpeakerSettings,
    Threshold,
    Tracing,
    TradeOff,
)
from snap_agent.pipeline.scoring.policy import compute_logit
from snap_agent.storage import write_atomically
from snap_agent.validation import convert_document
from snap_exporter.artifacts.training_stats import TrainingStats
from snap_exporter.backbones.adapters import LowRankUpdate
from snap_exporter.backbones.encoder_graph import EncoderGraphBuilder
from snap_exporter.graph.exits import EarlyExit
from snap_exporter.graph.head import EmbeddingStats, Head, Readout, SourceHead
from snap_exporter.graph.speakers import LAYER_COUNT, SpeakerNetwork
from snap_exporter.recipe import RECIPE_FORMAT, Recipe, load_recipe

# 2 had no trade-off or training statistics, 3 no exits, 4 no speakers, 5 no adapters or recall,
# and 6 no exits for synthetic blocks.
HEAD_FORMAT = 7
CARD_FILE = "MODEL_CARD.md"


class HeadMetadata(Struct, frozen=True, kw_only=True):
    format_version: int = HEAD_FORMAT
    name: str
    float_parts: tuple[str, ...]
    threshold: Threshold
    policy: PolicySettings
    error_rates: dict[str, ErrorRates]
    trade_off: TradeOff | None = None
    tracing: Tracing | None = None
    speakers: SpeakerSettings | None = None
    recall_slope: float | None = None
    fingerprint: tuple[float, ...] = ()

    @property
    def alerting_logit(self) -> float:
        """The window logit that raises an alert if it is sustained."""
        return (compute_logit(self.threshold) - self.policy.offset) / self.policy.gain


@dataclass(frozen=True)
class FittedModel:
    recipe: Recipe
    head: Head
    embedding_stats: EmbeddingStats
    metadata: HeadMetadata
    source: SourceHead | None = None
    training_stats: TrainingStats | None = None
    exits: tuple[EarlyExit, ...] = ()
    speakers: SpeakerNetwork | None = None  # present if and only if `metadata.speakers` is
    recall: Readout | None = None  # present if and only if `metadata.recall_slope` is
    adapters: Mapping[str, LowRankUpdate] = field(default_factory=dict)  # by backbone tensor

    @classmethod
    def load(cls, directory: Path) -> "FittedModel":
        file, recipe = directory / HEAD_FILE, load_recipe(directory / RECIPE_FILE)
        try:
            with safe_open(file, framework="numpy") as stored:
                header = json.loads(stored.metadata()[METADATA_KEY])
                metadata = convert_document(header, HeadMetadata, HEAD_FORMAT, str(file))

                def read(name: str) -> np.ndarray:
                    return np.asarray(stored.get_tensor(name), np.float32)

                def read_recall(prefix: str) -> Readout | None:
                    if metadata.recall_slope is None:
                        return None
                    return Readout(read(f"{prefix}recall.weights"), read(f"{prefix}recall.bias"))

                head = Head(read("subspace"), read("weights"), read("bias").item())
                embedding_stats = EmbeddingStats(
                    *map(read, ("centre", "scale", "directions", "variances"))
                )
                source = training_stats = speakers = None
                if "mixtures" in stored.keys():  # noqa: SIM118 (it is no dict)
                    training_stats = TrainingStats(
                        *map(read, ("peaks", "means", "slopes", "mixtures"))
                    )
                if metadata.tracing:
                    source = SourceHead(read("projection"), read("offset"))
                if metadata.speakers:
                    speakers = SpeakerNetwork(
                        tuple(read(f"speaker{n}.weights") for n in range(LAYER_COUNT)),
                        tuple(read(f"speaker{n}.bias") for n in range(LAYER_COUNT)),
                    )
                if any(f"exit{n}.bar" not in stored.keys() for n in recipe.exits):  # noqa: SIM118
                    raise ConfigError(f"{file}: lacks one of the recipe's exits. Fit again.")
                exits = tuple(
                    EarlyExit(
                        read(f"exit{n}.weights"),
                        read(f"exit{n}.bias").item(),
                        read(f"exit{n}.bar").item(),
                        read(f"exit{n}.typical"),
                        read(f"exit{n}.slope"),
                        read_recall(f"exit{n}."),
                        None if metadata.recall_slope is None else read(f"exit{n}.recall_slope"),
                        read(f"exit{n}.upper_threshold").item()
                        if metadata.format_version > 6
                        else np.inf,
                    )
                    for n in recipe.exits
                )
                recall = read_recall("")
                adapters = {
                    name: LowRankUpdate(*(stored.get_tensor(f"{name}.{k}") for k in ("up", "down")))
                    for key in stored.keys()  # noqa: SIM118
                    if (name := key.removesuffix(".up")) != key
                }
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"{file}: is damaged or is not a head file. Fit it again.") from error
        return cls(
            recipe,
            head,
            embedding_stats,
            metadata,
            source,
            training_stats,
            exits,
            speakers,
            recall,
            adapters,
        )

    def open_encoder(self) -> EncoderGraphBuilder:
        """Load the recipe's backbones, and merge the adapters. Raises ConfigError."""
        return EncoderGraphBuilder.from_recipe(self.recipe).merge_adapters(self.adapters)

    def remove_exits(self) -> "FittedModel":
        return replace(self, recipe=msgspec.structs.replace(self.recipe, exits=()), exits=())

    def save(self, directory: Path) -> None:
        parts = (
            part
            for part in (self.head, self.embedding_stats, self.source, self.training_stats)
            if part
        )
        arrays = {name: array for part in parts for name, array in asdict(part).items()}
        for n, early_exit in zip(self.recipe.exits, self.exits, strict=True):
            arrays |= _flatten_fields(f"exit{n}", early_exit)
        arrays |= _flatten_fields("recall", self.recall)
        half_precision = {"directions", "projection", "mixtures"}  # the bulk of the file
        for name, update in self.adapters.items():
            arrays |= (factors := _flatten_fields(name, update))
            half_precision |= factors.keys()
        if self.speakers:
            for n in range(LAYER_COUNT):
                arrays[f"speaker{n}.weights"] = self.speakers.weights[n]
                arrays[f"speaker{n}.bias"] = self.speakers.biases[n]
                half_precision.add(f"speaker{n}.weights")
        tensors = {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}
        for name in tensors.keys() & half_precision:
            tensors[name] = tensors[name].astype(np.float16)
        stamped = msgspec.structs.replace(self.metadata, format_version=HEAD_FORMAT)
        header = {METADATA_KEY: msgspec.json.encode(stamped).decode()}
        with write_atomically(directory / HEAD_FILE) as partial:
            partial.write_bytes(save(tensors, header))
        recipe_file = directory / RECIPE_FILE
        # An equal recipe is left as it is, with its comments.
        if not recipe_file.is_file() or load_recipe(recipe_file) != self.recipe:
            with write_atomically(recipe_file) as partial:
                content = msgspec.to_builtins(self.recipe) | {"format_version": RECIPE_FORMAT}
                partial.write_text(yaml.safe_dump(content, sort_keys=False), "utf-8")


def _flatten_fields(name: str, value: Any) -> dict[str, Any]:
    """Return the leaves of the nested dataclass `value` that are not None, by dotted name."""
    if not is_dataclass(value):
        return {} if value is None else {name: value}
    return {
        key: leaf
        for child_name, child in vars(value).items()
        for key, leaf in _flatten_fields(f"{name}.{child_name}", child).items()
    }
