"""snap-model fit: trains a model on labelled clips and writes its directory."""

import logging
from collections.abc import Sequence
from dataclasses import replace as replace_fields
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec.structs import replace

from snap_agent.errors import ConfigError
from snap_agent.model.catalog import DEFAULT_MODEL, find_model_directory
from snap_agent.model.contract import SpeakerSettings
from snap_agent.model.runtime import Provider
from snap_exporter.artifacts.export import save_model
from snap_exporter.artifacts.model_card import write_model_card
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.backbones.encoder_graph import EncoderGraphBuilder
from snap_exporter.data.augmentation.codecs import require_amr
from snap_exporter.data.augmentation.recorded import AcousticLibrary
from snap_exporter.data.datasets import Clip
from snap_exporter.fitting.frozen_encoder import fit_frozen_model
from snap_exporter.fitting.quantization_check import MIN_CORRELATION, QuantizationCheck
from snap_exporter.graph.speakers import SpeakerNetwork
from snap_exporter.recipe import Recipe

log = logging.getLogger(__name__)

MIN_SPEAKER_CLIPS = 2000  # a speaker network trained on fewer voices would not generalize


def fit_model(
    recipe: Recipe,
    clips: Sequence[Clip],
    output_directory: Path,
    provider: Provider,
    choose_layers: bool,
    library: AcousticLibrary | None = None,
) -> None:
    clips = select_clips(recipe, clips)
    if {"mobile", "compressed"} & set(recipe.views):
        require_amr()
    if len({clip.is_synthetic for clip in clips}) < 2:
        raise ConfigError(
            "the clips are all of one class. Add the other class, or use `snap-model adapt`."
        )
    if unnamed_count := sum(not (clip.is_synthetic or clip.get_tag("speaker")) for clip in clips):
        log.info(
            "%d genuine clip(s) have no speaker id, so each counts as a speaker", unnamed_count
        )
    encoder_builder = EncoderGraphBuilder.from_recipe(recipe)
    if unknown := set(recipe.float_parts) - set(parts := encoder_builder.parts()):
        raise ConfigError(f"float_parts has {min(unknown)}. Use names such as {parts[0]}.")
    if invalid_exits := set(recipe.exits) - set(encoder_builder.possible_exits()):
        raise ConfigError(
            f"exits has {min(invalid_exits)}, which is not before the last tap. Remove it."
        )
    speakers, speaker_settings = _obtain_speaker_network(recipe, clips)
    name, device = output_directory.resolve().name, None
    if (settings := recipe.adapters) and not choose_layers:
        from snap_exporter.fitting.adapters import model as adapted

        device = adapted.choose_training_device(recipe, settings, clips, library, provider)
    if settings and device:
        fitted, record = adapted.fit_adapted_model(
            encoder_builder, settings, clips, library, device, name
        )
        encoder_builder = encoder_builder.merge_adapters(fitted.adapters)
        fitted, correlation = _choose_float_parts(fitted, encoder_builder, clips)
        record = replace_fields(record, int8_correlation=correlation)
    else:
        encoder_builder = replace_fields(encoder_builder, recipe=replace(recipe, adapters=None))
        fitted, record, clips = fit_frozen_model(
            encoder_builder, clips, library, provider, choose_layers, name
        )
        encoder_builder = replace_fields(encoder_builder, recipe=fitted.recipe)
    metadata = replace(fitted.metadata, speakers=speaker_settings)
    fitted = replace_fields(fitted, metadata=metadata, speakers=speakers)
    fitted = save_model(fitted, encoder_builder, output_directory)
    write_model_card(output_directory, fitted, clips, record)


def _choose_float_parts(
    fitted: FittedModel, encoder_builder: EncoderGraphBuilder, clips: Sequence[Clip]
) -> tuple[FittedModel, float]:
    """Return `fitted`, which was trained in float, with the parts that must stay so.

    The second value is the correlation of its quantized logits with the float ones.
    """
    check, float_parts = QuantizationCheck(encoder_builder, clips), set(fitted.metadata.float_parts)
    while (correlation := check.measure_correlation(fitted.head, float_parts)) < MIN_CORRELATION:
        float_parts = check.extend_float_parts(fitted.head, float_parts, correlation)
    metadata = replace(fitted.metadata, float_parts=tuple(sorted(float_parts)))
    return replace_fields(fitted, metadata=metadata), correlation


def _obtain_speaker_network(
    recipe: Recipe, clips: Sequence[Clip]
) -> tuple[SpeakerNetwork | None, SpeakerSettings | None]:
    """The network does not depend on the encoder, so the default model's suits any recipe."""
    if recipe.speaker_steps and len(clips) >= MIN_SPEAKER_CLIPS:
        from snap_exporter.fitting.speakers.training import fit_speaker_network

        return fit_speaker_network(clips, recipe.speaker_steps)
    if recipe.speaker_steps:
        log.info("under %d clips, so the default speaker network is kept", MIN_SPEAKER_CLIPS)
    default = FittedModel.load(find_model_directory(DEFAULT_MODEL))
    return default.speakers, default.metadata.speakers


def select_clips(recipe: Recipe, clips: Sequence[Clip]) -> list[Clip]:
    """Return `clips` without those in `recipe.skip`, with `recipe.same_source` applied."""

    def merge_source(clip: Clip) -> Clip:
        patterns = (
            pattern
            for pattern in recipe.same_source
            if fnmatchcase(clip.get_tag("source"), pattern)
        )
        return replace_fields(
            clip, tags=clip.tags | {"source": next(patterns, clip.get_tag("source"))}
        )

    skip = recipe.skip.items()
    return [
        merge_source(clip)
        for clip in clips
        if not any(clip.get_tag(key) in names for key, names in skip)
    ]
