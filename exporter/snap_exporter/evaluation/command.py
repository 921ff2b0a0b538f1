"""snap-model eval: scores labelled clips, and prints and writes the metrics."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from snap_agent.app.api.detector import Detector
from snap_agent.errors import ConfigError
from snap_agent.model.contract import Contract
from snap_agent.model.runtime import Provider
from snap_exporter.artifacts.overwrite import check_evaluation_output
from snap_exporter.data.augmentation.presets import CHANNEL_CONDITIONS, create_recorded_conditions
from snap_exporter.data.augmentation.recorded import AcousticLibrary
from snap_exporter.data.datasets import read_datasets
from snap_exporter.evaluation import calibration, detection, tracing
from snap_exporter.recipe import Recipe


def evaluate_model(
    model: str,
    datasets: Sequence[Path],
    conditions: Sequence[str],
    provider: Provider,
    output_directory: Path | None,
    acoustics_directory: Path | None = None,
) -> None:
    """Evaluate `model` on `datasets` under each of `conditions`, or under every one for ["all"].

    Raises ConfigError if a condition is unknown, or needs `acoustics_directory`.
    """
    effects = dict(CHANNEL_CONDITIONS)
    if acoustics_directory:
        effects |= create_recorded_conditions(AcousticLibrary.from_directory(acoustics_directory))
    if list(conditions) == ["all"]:
        conditions = list(effects)
    if unknown := set(conditions) - set(effects):
        raise ConfigError(
            f"--channel is {min(unknown)}; expected all, or {', '.join(effects)}."
            + " --acoustics adds more." * (not acoustics_directory)
        )
    if output_directory:
        check_evaluation_output(output_directory, conditions)
    clips = read_datasets(datasets, "eval")
    detector = Detector(model, provider=provider, threads=1)
    runs = [
        detection.evaluate_detector(detector, clips, name, effects[name]) for name in conditions
    ]
    _report_results(runs, detector.model.contract, output_directory)


def evaluate_paper_protocol(
    recipe: Recipe,
    training_dataset: Path,
    datasets: Sequence[Path],
    provider: Provider,
    output_directory: Path | None,
) -> None:
    """Fit `recipe` on `training_dataset` as in the SNAP paper, and evaluate each of `datasets`."""
    # Imported here because it requires the train extra, and `evaluate_model` does not.
    from snap_exporter.evaluation.paper import reproduce_paper

    test_sets = {
        re.sub(r"[^\w.]+", "-", str(dataset)).strip("-."): read_datasets([dataset], "eval")
        for dataset in datasets
    }
    if output_directory:
        check_evaluation_output(output_directory, test_sets)
    training_clips = read_datasets([training_dataset], "train")
    runs = list(reproduce_paper(recipe, training_clips, test_sets, provider))
    _report_results(runs, None, output_directory)


def _report_results(
    runs: Sequence[detection.EvaluationRun],
    contract: Contract | None,
    output_directory: Path | None,
) -> None:
    results = {run.name: detection.compute_metrics(run) for run in runs}
    print(detection.format_table(results))
    protocol_rows: dict[str, dict[str, Any]] = {}
    for run in runs:
        if contract is None:
            continue
        results[run.name]["calibration"] = calibration.measure_calibration(run, contract.trade_off)
        if contract.tracing and (metrics := tracing.measure_tracing(run, contract.tracing)):
            results[run.name]["tracing"] = metrics
            for protocol, row in metrics["protocols"].items():
                protocol_rows[f"{run.name}: {protocol}"] = row
    if protocol_rows:
        print("", tracing.format_table(protocol_rows), sep="\n")
    if output_directory:
        detection.write_results(runs, results, output_directory)
