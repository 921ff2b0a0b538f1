"""snap-model adapt: fine-tunes a head on the user's recordings, and reports the effect."""

import json
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from msgspec import structs

from snap_agent.errors import ConfigError, SnapError
from snap_agent.formatting.text import escape_control_characters
from snap_agent.model.catalog import HEAD_FILE
from snap_agent.model.runtime import Provider
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_exporter.adaptation.channels import (
    EmbeddedChannel,
    embed_clips,
    is_alerting,
    is_suspected_mislabel,
    select_training_windows,
)
from snap_exporter.adaptation.exits import adapt_exits
from snap_exporter.adaptation.fine_tuning import (
    AdaptationSet,
    HeadFineTuner,
    estimate_training_rates,
)
from snap_exporter.artifacts.export import save_model
from snap_exporter.artifacts.model_card import write_model_card
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.artifacts.overwrite import check_model_output
from snap_exporter.data.datasets import Clip
from snap_exporter.data.embeddings import Embedder

FOLD_COUNT = 5
MAX_WINDOW_COUNT = 3000


@dataclass(frozen=True)
class AlertCounts:
    """How many of `total` recordings alert, before and after adaptation."""

    before: int
    after: int
    total: int


def adapt_model(
    fitted: FittedModel,
    clips: Sequence[Clip],
    output_directory: Path,
    provider: Provider,
    factory: SegmenterFactory,
    trust_labels: bool,
    reviewed_paths: Collection[Path] = (),
    as_json: bool = False,
) -> None:
    """Fine-tune `fitted` on `clips`, print a comparison, and save it to `output_directory`.

    Suspected mislabels, other than `reviewed_paths`, are listed, and are excluded unless
    `trust_labels` is set. With `as_json`, the comparison is an object with `rows` and `notes`.
    Raises ConfigError if no clip is usable or a file of the user's would be overwritten, InputError
    if a clip is unreadable, and SnapError if cross-validation shows only additional errors.
    """
    check_model_output(output_directory, fitted.recipe)
    has_head = (output_directory / HEAD_FILE).exists()
    # Only a model from `fit` has measured error rates.
    if has_head and FittedModel.load(output_directory).metadata.error_rates:
        raise ConfigError(f"{output_directory}: contains a fitted model. Pass another --out.")
    graph_builder = fitted.open_encoder()
    graph = graph_builder.build_exit_feature_graph(fitted.metadata.float_parts)
    channels = embed_clips(fitted, clips, Embedder(graph, factory.block_samples, provider), factory)
    del graph
    if not channels:
        raise ConfigError(
            f"no recording has {fitted.recipe.block_s:g} s of speech. Add longer recordings."
        )
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        channels, excluded = _exclude_mislabels(fitted, channels, trust_labels, reviewed_paths)
    adapted, held_out = fine_tune_and_validate(fitted, channels)
    validated = [
        channel
        for channel in channels
        if channel.clip.path in held_out and not channel.is_augmented
    ]
    genuine, synthetic = (
        _count_alerts(
            fitted, held_out, [row for row in validated if row.clip.is_synthetic == label]
        )
        for label in (False, True)
    )
    final_models = {channel.clip.path: adapted for channel in excluded}
    alert_counts = {
        "Your genuine recordings flagged": genuine,
        "Your clones caught": synthetic,
        "Excluded recordings flagged": _count_alerts(fitted, final_models, excluded),
    }
    rows, notes = _compare_models(fitted, adapted, alert_counts, is_validated=bool(held_out))
    table = [("", "Before", "After"), *rows]
    report = [
        *(f"{title:<36}{before:>10} {after:>10}" for title, before, after in table),
        "",
        notes,
    ]
    print(json.dumps({"rows": rows, "notes": notes}) if as_json else "\n".join(report))
    error_deltas = genuine.after - genuine.before, synthetic.before - synthetic.after
    if any(error_deltas) and min(error_deltas) >= 0:
        raise SnapError(
            f"adaptation changed held-out false alarms by {error_deltas[0]:+} and misses by "
            f"{error_deltas[1]:+}; no model was written to {output_directory}. Check the labels, "
            "or add recordings."
        )
    adapted = adapt_exits(adapted, channels)
    metadata = structs.replace(adapted.metadata, name=output_directory.resolve().name)
    adapted = save_model(replace(adapted, metadata=metadata), graph_builder, output_directory)
    provenance = [f"Adapted from {fitted.metadata.name} with those recordings.", "", *report]
    write_model_card(output_directory, adapted, [channel.clip for channel in channels], provenance)


def fine_tune_and_validate(
    fitted: FittedModel, channels: Sequence[EmbeddedChannel]
) -> tuple[FittedModel, dict[Path, FittedModel]]:
    """Return the model fine-tuned on all `channels`, and per recording one that excluded its fold.

    The mapping is empty if there is only one recording.
    """
    windows = [select_training_windows(fitted, channel) for channel in channels]
    stride = max(1, round(sum(map(len, windows)) / MAX_WINDOW_COUNT))
    windows = [channel_windows[::stride] for channel_windows in windows]
    window_counts = np.array(list(map(len, windows)))
    labels = np.repeat([channel.clip.is_synthetic for channel in channels], window_counts)
    # A channel's total weight grows with the square root of its length.
    weights = np.repeat(window_counts**-0.5, window_counts)
    fine_tuner = HeadFineTuner(fitted, AdaptationSet(np.vstack(windows), labels, weights))
    paths = dict.fromkeys(channel.clip.path for channel in channels)
    folds = {path: index % FOLD_COUNT for index, path in enumerate(paths)}
    row_folds = np.repeat([folds[channel.clip.path] for channel in channels], window_counts)
    adapted = fine_tuner.fine_tune_head(row_folds >= 0)
    if len(paths) == 1:
        return adapted, {}
    models = {fold: fine_tuner.fine_tune_head(row_folds != fold) for fold in set(folds.values())}
    return adapted, {path: models[fold] for path, fold in folds.items()}


def _exclude_mislabels(
    fitted: FittedModel,
    channels: list[EmbeddedChannel],
    trust_labels: bool,
    reviewed_paths: Collection[Path],
) -> tuple[list[EmbeddedChannel], list[EmbeddedChannel]]:
    """Print the suspected mislabels, and return the retained channels and the excluded ones."""
    paths = dict.fromkeys(
        channel.clip.path
        for channel in channels
        if channel.clip.path not in reviewed_paths and is_suspected_mislabel(fitted, channel)
    )
    if paths:
        action = "They are used" if trust_labels else "They are excluded; --trust-labels keeps them"
        print(f"These are labelled genuine, but score as synthetic. Listen to them. {action}.")
        print(*(f"  {escape_control_characters(str(path))}" for path in paths), "", sep="\n")
    if trust_labels:
        return channels, []
    retained = [channel for channel in channels if channel.clip.path not in paths]
    if not retained:
        raise ConfigError(
            f"all {len(paths)} recording(s) with speech are labelled genuine but score as "
            "synthetic. If the labels are correct, add --trust-labels."
        )
    return retained, [channel for channel in channels if channel.clip.path in paths]


def _count_alerts(
    original: FittedModel, adapted: Mapping[Path, FittedModel], channels: Sequence[EmbeddedChannel]
) -> AlertCounts:
    """Count the recordings with an alerting channel. `adapted` has the new model per recording."""
    paths, alerts_before, alerts_after = set(), set(), set()
    for channel in channels:
        paths.add(path := channel.clip.path)
        if is_alerting(original, channel):
            alerts_before.add(path)
        if is_alerting(adapted[path], channel):
            alerts_after.add(path)
    return AlertCounts(len(alerts_before), len(alerts_after), len(paths))


def _compare_models(
    original: FittedModel,
    adapted: FittedModel,
    alert_counts: Mapping[str, AlertCounts],
    is_validated: bool,
) -> tuple[list[tuple[str, ...]], str]:
    """Return the rows (title, before, after) of the comparison, and its notes."""
    rows: list[tuple[str, ...]] = [
        (title, f"{counts.before} of {counts.total}", f"{counts.after} of {counts.total}")
        for title, counts in alert_counts.items()
        if counts.total
    ]
    rates_before, rates_after = map(estimate_training_rates, (original, adapted))
    for band in rates_before:
        band_rates = rates_before[band], rates_after[band]
        false_alarms = (f"{100 * rates.false_alarms:.1f} %" for rates in band_rates)
        recalls = (f"{100 * rates.caught:.0f} %" for rates in band_rates)
        rows += [
            (f"Training set, {band}: flagged", *false_alarms),
            (f"Training set, {band}: caught", *recalls),
        ]
    rows.append(
        ("Threshold", *(f"{model.metadata.threshold:.3f}" for model in (original, adapted)))
    )
    notes = [
        "Each of your recordings was scored by a head that was not trained on it."
        if is_validated
        else "One recording is too few to measure the gain on your audio.",
        "The training set's figures are estimates."
        if rates_before
        else "This head has no training statistics to estimate the cost from.",
    ]
    return rows, " ".join(notes)
