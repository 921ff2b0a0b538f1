"""Turns a trained readout and its held-out values into a calibrated model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from snap_agent.units import Float32Array
from snap_exporter.artifacts.model_directory import FittedModel, HeadMetadata
from snap_exporter.data.embeddings import Example
from snap_exporter.fitting.embedding_summary import EmbeddingSummary
from snap_exporter.fitting.head import line_calibration
from snap_exporter.fitting.head.calibration import calibrate_scores
from snap_exporter.graph.head import Head, Readout
from snap_exporter.recipe import Recipe


@dataclass(frozen=True)
class UncalibratedModel:
    subspace: Float32Array
    readout: Readout  # to a logit and then any line measures; it nulls `subspace`
    summary: EmbeddingSummary
    examples: Sequence[Example]
    # Per example, [windows, values]. Each logit is from a head fitted without the example's fold.
    held_out_values: Sequence[Float32Array]


def calibrate_model(
    recipe: Recipe, model: UncalibratedModel, name: str, float_parts: Collection[str]
) -> tuple[FittedModel, Readout]:
    """Return the model, without exits or a speaker network, and the map that calibrated it.

    The map takes the readout's values to the calibrated logit, and then to the logit of recall if
    the model estimates that.
    """
    values, value_count = model.held_out_values, len(model.readout.bias)
    is_synthetic = np.array([example.clip.is_synthetic for example in model.examples])
    is_by_line = (
        value_count > 1 and np.bincount(is_synthetic).min() >= line_calibration.MIN_EXAMPLES
    )
    measures = np.stack([windows[:, 1:].mean(axis=0) for windows in values]).astype(float)
    value_map = Readout(np.eye(value_count, 1, dtype=np.float32), np.zeros(1, np.float32))
    if is_by_line:
        uncorrected = calibrate_scores(model.examples, [v[:, 0] for v in values], recipe)
        peaks = np.array([uncorrected.compute_peak(windows[:, 0]) for windows in values])
        peaks /= uncorrected.gain * uncorrected.policy.gain
        value_map = line_calibration.fit_line_offset(measures[~is_synthetic], peaks[~is_synthetic])
    logits = [value_map.compute_values(windows)[:, 0] for windows in values]
    calibration = calibrate_scores(model.examples, logits, recipe)
    value_map = Readout(
        value_map.weights * calibration.gain, value_map.bias * calibration.gain + calibration.offset
    )
    recall_slope = None
    if is_by_line:
        peaks = np.array([calibration.compute_peak(window_logits) for window_logits in logits])
        if recall := line_calibration.fit_recall(
            model.examples, measures, peaks, calibration.threshold
        ):
            value_map, recall_slope = Readout.concatenate([value_map, recall[0]]), recall[1]
    readout, summary = model.readout.append_map(value_map), model.summary
    metadata = HeadMetadata(
        name=name,
        float_parts=tuple(sorted(float_parts)),
        threshold=calibration.threshold,
        policy=calibration.policy,
        error_rates=calibration.error_rates,
        trade_off=calibration.trade_off,
        tracing=summary.source.tracing if summary.source else None,
        recall_slope=recall_slope,
    )
    fitted = FittedModel(
        recipe,
        Head(model.subspace, readout.weights[:, 0], float(readout.bias[0])),
        summary.embedding_stats,
        metadata,
        summary.source.head if summary.source else None,
        summary.training_stats.apply_calibration(calibration.peaks, calibration.gain),
        recall=None if recall_slope is None else readout.select_value(1),
    )
    return fitted, value_map
