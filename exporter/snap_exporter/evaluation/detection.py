"""Measures what the agent outputs on labelled clips."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from snap_agent.app.api.clip_scoring import ClipResult, score_clip
from snap_agent.app.api.detector import Detector
from snap_agent.pipeline.scoring.policy import compute_logit
from snap_agent.storage import write_atomically
from snap_exporter import metrics
from snap_exporter.data.augmentation.effect import Effect
from snap_exporter.data.clip_audio import segment_clip
from snap_exporter.data.datasets import Clip
from snap_exporter.metrics import BoolArray, ScoreArray
from snap_exporter.parallel import map_clips

log = logging.getLogger(__name__)

RESULTS_FORMAT = 1
RATE_COLUMNS = ("eer", "false_alarm_rate", "recall", "precision", "f1", "accuracy")


@dataclass(frozen=True)
class EvaluationRun:
    """Scores of a set of clips. A clip with too little speech has logit 0 and is not flagged."""

    name: str
    clips: Sequence[Clip]
    logits: ScoreArray
    is_flagged: BoolArray
    results: Sequence[ClipResult] = ()  # per clip, if the agent scored them

    @property
    def is_synthetic(self) -> BoolArray:
        return np.array([clip.is_synthetic for clip in self.clips])


def evaluate_detector(
    detector: Detector, clips: Sequence[Clip], condition: str, effect: Effect | None
) -> EvaluationRun:
    """Score `clips` after `effect`, by each one's highest-scoring party, as the run `condition`."""
    model, threshold = detector.model, detector.threshold

    def score_augmented(clip: Clip) -> ClipResult:
        items = segment_clip(clip.path, model.contract.block_samples, effect)
        return score_clip(model, threshold, items, needs_signature=clip.is_synthetic)

    results = list(map_clips(score_augmented, clips, f"scoring, {condition}"))
    logits = np.array([compute_logit(result.p_synthetic or 0.5) for result in results])
    is_flagged = np.array([result.verdict == "synthetic" for result in results])
    return EvaluationRun(condition, clips, logits, is_flagged, results)


def compute_metrics(run: EvaluationRun) -> dict[str, Any]:
    """Return the metrics of `run`, overall and grouped by manifest column."""
    is_synthetic = run.is_synthetic
    is_counted = np.array([clip.is_counted for clip in run.clips])

    def measure_subset(mask: BoolArray) -> dict[str, Any]:
        mask = mask & is_counted
        logits, labels = run.logits[mask], is_synthetic[mask]
        subset_metrics: dict[str, Any] = {
            "genuine": int((~labels).sum()),
            "synthetic": int(labels.sum()),
        }
        if labels.any() and not labels.all():
            subset_metrics["eer"] = metrics.compute_eer(logits, labels)
            subset_metrics["eer_interval"] = metrics.compute_eer_interval(logits, labels)
            subset_metrics["min_dcf"] = metrics.compute_min_dcf(logits, labels)
            subset_metrics["cllr"] = metrics.compute_cllr(logits, labels)
        return subset_metrics | metrics.compute_classification_metrics(run.is_flagged[mask], labels)

    results = measure_subset(np.ones(len(is_synthetic), bool))
    results["too_little_speech"] = int((run.logits == 0).sum())
    for column in "generator", "source", "paired", "line":
        values = np.array([clip.get_tag(column) for clip in run.clips])
        # A generator has no genuine clips, so it is compared with all genuine clips.
        shared = ~is_synthetic & (column == "generator")
        names = sorted(set(values.tolist()) - {""})
        results[f"by_{column}"] = {
            name: measure_subset((values == name) | shared) for name in names
        }
    return results


def format_table(results: dict[str, dict[str, Any]]) -> str:
    """Return `results` as a Markdown table, with rates in percent."""

    def format_row(name: str, values: dict[str, Any]) -> str:
        rates = [
            "" if values.get(key) is None else f"{100 * values[key]:.1f}" for key in RATE_COLUMNS
        ]
        if "eer" in values:
            rates[0] += " ({:.1f} to {:.1f})".format(
                *(100 * bound for bound in values["eer_interval"])
            )
        costs = [f"{values[key]:.3f}" if key in values else "" for key in ("min_dcf", "cllr")]
        cells = [name, str(values["genuine"]), str(values["synthetic"]), *rates, *costs]
        return f"| {' | '.join(cells)} |"

    lines = [
        "| Set | Genuine | Synthetic | EER (95 %) | False alarms | Caught | Precision | F1 "
        "| Accuracy | minDCF | Cllr |",
        "|---" * 11 + "|",
    ]
    for name, values in results.items():
        lines.append(format_row(name, values))
        if "yes" in values["by_paired"]:
            lines.append(format_row(f"{name}, paired", values["by_paired"]["yes"]))
    return "\n".join(lines)


def write_results(
    runs: Sequence[EvaluationRun], results: dict[str, Any], output_directory: Path
) -> None:
    """Write metrics.json, the score files and, if matplotlib is installed, det.png."""
    output_directory.mkdir(parents=True, exist_ok=True)
    document = {"format_version": RESULTS_FORMAT, "sets": results}
    with write_atomically(output_directory / "metrics.json") as temporary_file:
        temporary_file.write_text(json.dumps(document, indent=1))
    for run in runs:
        _write_scores(run, output_directory)
    if find_spec("matplotlib"):
        _plot_det(runs, output_directory / "det.png")
    else:
        log.info("det.png needs matplotlib. For it, run: pip install matplotlib")


def _write_scores(run: EvaluationRun, output_directory: Path) -> None:
    """Write score and key files for the ASVspoof tools, where a higher score means genuine."""
    names = [clip.path.stem for clip in run.clips]
    if len(set(names)) < len(names):
        names = [str(clip.path) for clip in run.clips]
    # Those tools split on white space, and a spreadsheet runs what starts with = + - or @.
    names = [quote(name).replace("-", "%2D", name.startswith("-")) for name in names]
    scores = [f"{-logit:.6f}" for logit in run.logits]
    labels = ["spoof" if clip.is_synthetic else "bonafide" for clip in run.clips]
    for file, header, separator, cells in [
        (f"scores-{run.name}.txt", "", " ", scores),
        (f"scores-{run.name}.tsv", "filename\tcm-score\n", "\t", scores),
        (f"keys-{run.name}.tsv", "filename\tcm-label\n", "\t", labels),
    ]:
        rows = (f"{name}{separator}{cell}\n" for name, cell in zip(names, cells, strict=True))
        with write_atomically(output_directory / file) as temporary_file:
            temporary_file.write_text(header + "".join(rows))


def _plot_det(runs: Sequence[EvaluationRun], file: Path) -> None:
    from matplotlib.figure import Figure
    from scipy.special import ndtri

    figure = Figure(figsize=(6, 6), layout="constrained")
    axes = figure.add_subplot(
        xlabel="Genuine clips flagged (%)", ylabel="Synthetic clips missed (%)"
    )
    for run in runs:
        if len(set(run.is_synthetic)) == 2:
            curve = np.clip(
                metrics.compute_error_curve(run.logits, run.is_synthetic), 1e-5, 1 - 1e-5
            )
            axes.plot(*ndtri(curve), label=run.name)
            axes.legend()
    percentages = np.array([0.1, 0.5, 1, 2, 5, 10, 20, 40, 60, 80])
    ticks, labels = ndtri(percentages / 100), [f"{percentage:g}" for percentage in percentages]
    axes.set(xticks=ticks, yticks=ticks, xticklabels=labels, yticklabels=labels)
    axes.set(xlim=ticks[[0, -1]], ylim=ticks[[0, -1]])
    axes.grid(alpha=0.3)
    with write_atomically(file) as temporary_file:
        figure.savefig(temporary_file, format="png", dpi=120)
