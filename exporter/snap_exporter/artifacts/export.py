"""Export of a fitted model's graph, verified against the fingerprint recorded at fitting."""

import logging
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import msgspec
import numpy as np
from onnx import helper

from snap_agent.errors import ConfigError
from snap_agent.model.catalog import GRAPH_FILE
from snap_agent.model.contract import METADATA_KEY, Contract, Effort
from snap_agent.model.inference import Model
from snap_agent.storage import write_atomically
from snap_agent.units import SAMPLE_RATE, Float32Array
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.backbones.encoder_graph import EncoderGraphBuilder
from snap_exporter.graph.head import normalize_rows

log = logging.getLogger(__name__)

FINGERPRINT_VALUES = 128
# In standard deviations of the training embeddings. Another CPU rounds differently and lands
# near 0.01; saturated int8 products land near 0.7.
FINGERPRINT_TOLERANCE = 0.3


def export_model(directory: Path, output_path: Path) -> None:
    """Write the graph of the model in `directory`; raises ConfigError on a fingerprint mismatch."""
    fitted = FittedModel.load(directory)
    with write_atomically(output_path) as partial:
        actual = write_graph(fitted, fitted.open_encoder(), partial)
        expected = fitted.metadata.fingerprint
        distance = np.sqrt(np.mean((actual - expected) ** 2)) if len(actual) == len(expected) else 9
        if not distance <= FINGERPRINT_TOLERANCE:
            raise ConfigError(
                f"{directory}: the graph's fingerprint differs from the fitted one by "
                f"{distance:.2f}; the tolerance is {FINGERPRINT_TOLERANCE}. Restore the recipe and "
                "its backbone, or fit again."
            )


def save_model(
    fitted: FittedModel, encoder_builder: EncoderGraphBuilder, output_directory: Path
) -> FittedModel:
    """Write the graph, head and recipe, and return `fitted` with its new fingerprint."""
    with write_atomically(output_directory / GRAPH_FILE) as partial:
        fingerprint = np.round(
            write_graph(fitted, encoder_builder, partial).astype(float), 3
        ).tolist()
        metadata = msgspec.structs.replace(fitted.metadata, fingerprint=tuple(fingerprint))
        fitted = replace(fitted, metadata=metadata)
        fitted.save(output_directory)
    log.info("wrote %s", output_directory / GRAPH_FILE)
    return fitted


def write_graph(
    fitted: FittedModel, encoder_builder: EncoderGraphBuilder, file: Path
) -> Float32Array:
    """Write the quantized graph to `file`, and return its fingerprint."""
    recipe, metadata = fitted.recipe, fitted.metadata
    if sum(encoder_builder.tap_widths) != len(fitted.head.weights):
        raise ConfigError(f"{metadata.name}: the head was fitted on another recipe. Fit again.")
    encoders = [
        # An absolute path could disclose the user's name to recipients of the graph.
        msgspec.structs.replace(encoder, backbone=Path(encoder.backbone).name)
        if Path(encoder.backbone).is_absolute()
        else encoder
        for encoder in recipe.encoders
    ]
    contract = Contract(
        name=metadata.name,
        block_samples=recipe.block_samples,
        window_blocks=recipe.window_blocks,
        pooled_width=len(fitted.head.weights),
        threshold=metadata.threshold,
        policy=metadata.policy,
        error_rates=metadata.error_rates,
        trade_off=metadata.trade_off,
        tracing=metadata.tracing,
        has_exits=bool(fitted.exits),
        speakers=metadata.speakers,
        recall_slope=metadata.recall_slope,
        provenance={
            "written_by": f"snap-model {version('snap-agent')}",
            "normalisation": "each block to zero mean and unit variance, inside the graph",
            "encoders": encoders,
            "float_parts": metadata.float_parts,
        },
    )
    graph = encoder_builder.build_quantized_graph(
        metadata.float_parts,
        fitted.head,
        fitted.source,
        fitted.exits,
        fitted.speakers,
        fitted.recall,
    )
    helper.set_model_props(graph, {METADATA_KEY: msgspec.json.encode(contract).decode()})
    file.write_bytes(graph.SerializeToString())
    del graph
    probe = generate_probe_blocks(recipe.block_samples)
    pooled = Model(file, "cpu").score_blocks(probe, [], [[0]], Effort.NO_EXITS).pooled
    z, embedding_stats = normalize_rows(pooled.sum(axis=0)), fitted.embedding_stats
    sampled = np.linspace(0, len(z) - 1, FINGERPRINT_VALUES).astype(int)
    return np.asarray(((z - embedding_stats.centre) / embedding_stats.scale)[sampled], np.float32)


def generate_probe_blocks(sample_count: int) -> list[Float32Array]:
    """Return fixed vowel-like blocks. No RNG is used: numpy's streams may change."""
    seconds = np.arange(sample_count) / SAMPLE_RATE
    hiss = 0.01 * np.sin(np.pi * np.arange(sample_count) ** 2 * (np.sqrt(5) - 1))
    blocks = []
    for pitch_hz in 95, 130, 180, 240:
        phase = 2 * np.pi * pitch_hz * (seconds + 0.02 * np.sin(7 * seconds))
        voice = sum(np.sin(k * phase) * np.cos(k * seconds) / k for k in range(1, 25))
        blocks.append((voice * np.sin(11 * seconds) ** 2 + hiss).astype(np.float32))
    return blocks
