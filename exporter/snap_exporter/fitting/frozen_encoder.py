"""Fits a model on the cached embeddings of an encoder whose weights stay as published."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace as replace_fields
from itertools import compress, islice, repeat

import numpy as np
from msgspec.structs import replace

from snap_agent.errors import SnapError
from snap_agent.model.runtime import Provider
from snap_exporter.artifacts.model_card import FitRecord
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.artifacts.training_stats import TrainingStats
from snap_exporter.backbones.encoder_graph import EncoderGraphBuilder
from snap_exporter.data.augmentation.recorded import AcousticLibrary
from snap_exporter.data.datasets import Clip
from snap_exporter.data.embeddings import Embedder, Example
from snap_exporter.data.view_sampling import assign_views
from snap_exporter.fitting.early_exits import fit_exits
from snap_exporter.fitting.head.cross_validation import cross_validate_recipe
from snap_exporter.fitting.head.grid_search import choose_taps
from snap_exporter.fitting.head.line_calibration import fit_line_measures
from snap_exporter.fitting.head.training import (
    HeadFitter,
    assign_folds,
    compute_embedding_stats,
    fit_speaker_subspace,
)
from snap_exporter.fitting.head.training_set import TrainingSet
from snap_exporter.fitting.quantization_check import MIN_CORRELATION, QuantizationCheck
from snap_exporter.graph.head import Readout
from snap_exporter.recipe import Recipe, View

log = logging.getLogger(__name__)

PILOT_CLIPS = 400  # of each class
MAX_EER = 0.4  # above it, a head is of no more use than chance


def fit_frozen_model(
    encoder_builder: EncoderGraphBuilder,
    clips: Sequence[Clip],
    library: AcousticLibrary | None,
    provider: Provider,
    choose_layers: bool,
    name: str,
) -> tuple[FittedModel, FitRecord, list[Clip]]:
    """Return the model, the record of its fit, and those of `clips` that have enough speech."""
    recipe = encoder_builder.recipe
    float_parts = set(recipe.float_parts)
    quantization_check = QuantizationCheck(encoder_builder, clips)
    if len(clips) > 4 * PILOT_CLIPS:
        # A pilot fit detects quantization error before the whole corpus is embedded.
        pilot = embed_examples(
            encoder_builder, float_parts, _sample_pilot_clips(clips), ["clean"], provider
        )
        rows = TrainingSet.from_examples(pilot, recipe.window_blocks)
        subspace = fit_speaker_subspace(rows, recipe.nulled[0])
        head = HeadFitter(rows).fit(subspace, max(recipe.regularisation))
        if quantization_check.measure_correlation(head, float_parts) < MIN_CORRELATION:
            float_parts = quantization_check.select_float_parts(head, float_parts)
    if choose_layers:
        clean = embed_examples(encoder_builder, float_parts, clips, ["clean"], provider)
        encoder_builder = _prune_taps(encoder_builder, clean)
        quantization_check = QuantizationCheck(encoder_builder, clips)
    while True:
        examples = embed_examples(
            encoder_builder, float_parts, clips, recipe.views, provider, library
        )
        fitted, record = _fit_embedded(encoder_builder.recipe, examples, name, float_parts)
        correlation = quantization_check.measure_correlation(fitted.head, float_parts)
        if correlation >= MIN_CORRELATION:
            break
        float_parts = quantization_check.extend_float_parts(fitted.head, float_parts, correlation)
    clips = list({example.clip.path: example.clip for example in examples}.values())
    record = replace_fields(record, int8_correlation=correlation)
    return fit_exits(fitted, examples), record, clips


def embed_examples(
    encoder_builder: EncoderGraphBuilder,
    float_parts: Collection[str],
    clips: Sequence[Clip],
    views: Sequence[View],
    provider: Provider,
    library: AcousticLibrary | None = None,
) -> list[Example]:
    """Embed `clips` in those of the recipe's `views` that they get, with the exits' taps."""
    recipe = encoder_builder.recipe
    embedder = Embedder(
        encoder_builder.build_exit_feature_graph(float_parts),
        recipe.block_samples,
        provider,
        library,
    )
    masks = dict(zip(recipe.views, assign_views(clips, recipe).tolist(), strict=True))
    examples = [
        replace_fields(example, exit_width=encoder_builder.exit_width * len(recipe.exits))
        for view in views
        for example in embedder.embed_clips(
            list(compress(clips, masks.get(view, repeat(True)))), view
        )
        if example.block_count
    ]
    if silent_count := len(clips) - len({example.clip.path for example in examples}):
        log.info("%d clip(s) have too little speech and are excluded", silent_count)
    return examples


def _fit_embedded(
    recipe: Recipe, examples: Sequence[Example], name: str, float_parts: Collection[str]
) -> tuple[FittedModel, FitRecord]:
    # Only now, so that torch's memory does not add to the float graph's.
    from snap_exporter.fitting.calibrated_model import UncalibratedModel, calibrate_model
    from snap_exporter.fitting.embedding_summary import EmbeddingSummary
    from snap_exporter.fitting.source_head.selection import fit_source_head

    folds, held_out = assign_folds([example.clip for example in examples])
    if held_out != "source":
        log.info(
            "too few sources to hold out, so folds go by %s; error rates will be optimistic",
            held_out,
        )
    rows = TrainingSet.from_examples(examples, recipe.window_blocks, recipe.emphasis)
    # K = 0 is for the card's ablation.
    validation = cross_validate_recipe(recipe, examples, rows, folds, [*recipe.nulled, 0])
    best, calibration, content = validation.best, validation.calibration, validation.content
    log.info("K = %d, C = %g: %.1f %% EER on held-out windows", best.nulled, best.c, 100 * best.eer)
    if best.eer > MAX_EER:
        raise SnapError(
            f"the held-out EER is {100 * best.eer:.1f} %, and chance is 50 %, so no model was "
            "written. Check the labels in --data and the backbone, or add clips."
        )
    head = HeadFitter(rows, content).fit(fit_speaker_subspace(rows, best.nulled), best.c)
    line_readout, measures = fit_line_measures(
        rows, examples, folds, head.subspace, recipe.window_blocks
    )
    readout = Readout.concatenate([head.to_readout(), line_readout])
    embedding_stats, basis = compute_embedding_stats(rows), rows.basis
    del rows
    is_flagged = np.array([calibration.is_flagged(logits) for logits in validation.window_logits])
    source = fit_source_head(examples, validation.blocks, basis, folds, is_flagged, content)
    indices = [index for index, example in enumerate(examples) if example.view != "revoiced"]
    calls = [examples[index] for index in indices]
    values = [
        np.column_stack([validation.window_logits[index], measures[index]]) for index in indices
    ]
    training_stats = TrainingStats.from_examples(calls, head, embedding_stats, recipe.window_blocks)
    summary = EmbeddingSummary(embedding_stats, training_stats, source)
    model = UncalibratedModel(head.subspace, readout, summary, calls, values)
    fitted, _ = calibrate_model(recipe, model, name, float_parts)
    trials = {(candidate.nulled, candidate.c): candidate.eer for candidate in validation.candidates}
    return fitted, FitRecord(
        held_out, (best.nulled, best.c), trials, source.eer_by_method if source else {}
    )


def _prune_taps(
    encoder_builder: EncoderGraphBuilder, examples: Sequence[Example]
) -> EncoderGraphBuilder:
    recipe, z = (
        encoder_builder.recipe,
        np.stack([example.load_pooled().sum(axis=0) for example in examples]),
    )
    mask = choose_taps(
        [example.clip for example in examples], z, recipe, encoder_builder.tap_widths
    )
    remaining: Iterator[bool] = iter(mask)
    encoders = []
    for encoder in recipe.encoders:
        taps = list(compress(encoder.taps, list(islice(remaining, len(encoder.taps)))))
        layers, neurons = (
            [depth for tap_type, depth in taps if tap_type == k] for k in ("layers", "neurons")
        )
        log.info("%s: keeping layers %s and neurons %s", encoder.backbone, layers, neurons)
        encoders.append(replace(encoder, layers=tuple(layers), neurons=tuple(neurons), sha256=None))
    shallower = EncoderGraphBuilder(
        replace(recipe, encoders=tuple(encoders)), encoder_builder.backbones
    )
    exits = tuple(depth for depth in shallower.possible_exits() if depth in recipe.exits)
    return EncoderGraphBuilder(replace(shallower.recipe, exits=exits), encoder_builder.backbones)


def _sample_pilot_clips(clips: Sequence[Clip]) -> list[Clip]:
    shuffled = [clips[index] for index in np.random.default_rng(1).permutation(len(clips))]
    by_class = (
        [clip for clip in shuffled if clip.is_synthetic == label] for label in (False, True)
    )
    return [clip for members in by_class for clip in members[:PILOT_CLIPS]]
