"""The source head's part of snap-model eval."""

from itertools import compress
from typing import Any

import msgspec
import numpy as np

from snap_agent.model.contract import Tracing
from snap_exporter.evaluation.detection import EvaluationRun
from snap_exporter.fitting.source_head.trials import (
    PairSampler,
    build_protocols,
    compute_judgement_rates,
    measure_trials,
)


def measure_tracing(run: EvaluationRun, tracing: Tracing) -> dict[str, Any] | None:
    """Return source verification metrics, or None if the clips with speech give too few pairs."""
    has_signature = [result.signature is not None for result in run.results]
    clips = list(compress(run.clips, has_signature))
    signatures = np.array([result.signature for result in compress(run.results, has_signature)])
    if not (clips and (sampler := PairSampler(clips)).sample_trials()):
        return None
    protocols = build_protocols(clips, tracing.generators)
    results: dict[str, Any] = {
        "protocols": {
            name: measure_trials(trials, signatures) for name, trials in protocols.items()
        }
    }
    if flagged_trials := sampler.sample_trials(run.is_flagged[has_signature]):
        rates = compute_judgement_rates(
            flagged_trials, signatures, tracing.different_below, tracing.same_above
        )
        results["judgements"] = {"trials": len(flagged_trials.a), **msgspec.structs.asdict(rates)}
    return results


def format_table(rows: dict[str, dict[str, Any]]) -> str:
    """Return a Markdown table of `rows`, whose values are results of `measure_trials`."""
    lines = ["| Same generator or not | Trials | EER (95 %) | AUC (95 %) |", "|---|---|---|---|"]
    for name, values in rows.items():
        cells = [
            "{:.1f} ({:.1f} to {:.1f})".format(
                *np.multiply(100, [values[key], *values[f"{key}_interval"]])
            )
            if key in values
            else "too few"
            for key in ("eer", "auc")
        ]
        lines.append(f"| {name} | {values['trials']} | {' | '.join(cells)} |")
    return "\n".join(lines)
