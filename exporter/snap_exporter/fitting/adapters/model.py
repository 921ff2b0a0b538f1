"""Fits a model whose encoder is adapted, from training to its calibrated exits."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from snap_agent.errors import ConfigError
from snap_agent.model.runtime import Provider
from snap_agent.units import Float32Array
from snap_exporter.artifacts.model_card import FitRecord
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.backbones.encoder_graph import EncoderGraphBuilder
from snap_exporter.backbones.w2v_bert import W2V_BERT
from snap_exporter.data.augmentation.recorded import AcousticLibrary
from snap_exporter.data.datasets import Clip
from snap_exporter.data.embeddings import Example
from snap_exporter.fitting.adapters.cross_validation import (
    AdapterTrainingResult,
    is_training_cached,
    train_adapters,
)
from snap_exporter.fitting.calibrated_model import UncalibratedModel, calibrate_model
from snap_exporter.fitting.early_exits import compute_exit_thresholds
from snap_exporter.fitting.exit_substitutes import create_exit
from snap_exporter.recipe import AdapterSettings, Recipe

log = logging.getLogger(__name__)

MIN_CLIPS = 2000  # adapters would memorize fewer
MAX_CPU_BLOCKS = 10_000  # steps times batch_blocks: some hours for the default encoder


def choose_training_device(
    recipe: Recipe,
    settings: AdapterSettings,
    clips: Sequence[Clip],
    library: AcousticLibrary | None,
    provider: Provider,
) -> torch.device | None:
    """Return the device to train adapters on, or None, with the reason logged, to train none."""
    if len(clips) < MIN_CLIPS:
        log.info("under %d clips, so the head is fitted without adapters", MIN_CLIPS)
        return None
    if provider != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    is_short = settings.steps * settings.batch_blocks <= MAX_CPU_BLOCKS
    if is_short or is_training_cached(recipe, settings, clips, library):
        return torch.device("cpu")
    log.info("adapters need a CUDA device in torch, so the head is fitted without them")
    return None


def fit_adapted_model(
    encoder_builder: EncoderGraphBuilder,
    settings: AdapterSettings,
    clips: Sequence[Clip],
    library: AcousticLibrary | None,
    device: torch.device,
    name: str,
) -> tuple[FittedModel, FitRecord]:
    """Raises ConfigError if the recipe's encoder cannot be adapted."""
    recipe, [backbone] = encoder_builder.recipe, encoder_builder.backbones
    if backbone.family is not W2V_BERT:
        raise ConfigError(
            f"{recipe.encoders[0].backbone}: adapters need a w2v-BERT 2.0 backbone. Remove "
            "adapters from the recipe."
        )
    result = train_adapters(backbone.checkpoint, recipe, settings, clips, library, device)
    network, source = result.network, result.summary.source
    examples, values = _split_held_out_values(recipe, clips, result)
    fitted, value_map = calibrate_model(
        recipe,
        UncalibratedModel(network.subspace, network.readouts[-1], result.summary, examples, values),
        name,
        recipe.float_parts,
    )
    *exit_logits, logits = value_map.compute_values(result.held_out_values)[..., 0].T
    exits = []
    for readout, predictions, typical in zip(
        network.readouts[:-1], exit_logits, network.typical, strict=True
    ):
        bar, upper_threshold = compute_exit_thresholds(
            predictions, logits, fitted.metadata.alerting_logit
        )
        exits.append(
            create_exit(readout.append_map(value_map), bar, typical, fitted, upper_threshold)
        )
    record = FitRecord(result.held_out_column, None, {}, source.eer_by_method if source else {})
    return replace(fitted, exits=tuple(exits), adapters=network.adapters), record


def _split_held_out_values(
    recipe: Recipe, clips: Sequence[Clip], result: AdapterTrainingResult
) -> tuple[list[Example], list[Float32Array]]:
    """Return each clip's views, without embeddings, and the head's values for their windows."""
    counts = result.network.block_counts
    examples = [
        Example(clips[clip], recipe.views[view], int(counts[view, clip]), {}, "")
        for view, clip in np.argwhere(counts)
    ]
    values = [
        np.stack(
            [blocks[:end][-recipe.window_blocks :].mean(0) for end in range(1, len(blocks) + 1)]
        )
        for blocks in np.split(result.held_out_values[:, -1], counts[counts > 0].cumsum()[:-1])
    ]
    return examples, values
