"""Runs the audit, and writes audit.html and audit.json."""

import base64
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader

from snap_agent.errors import ConfigError
from snap_agent.storage import write_atomically
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.artifacts.overwrite import check_audit_output
from snap_exporter.audit import plots
from snap_exporter.audit.activations import ActivationProbe, FrameActivations
from snap_exporter.audit.advice import format_advice, rank_findings
from snap_exporter.audit.evidence import (
    MIN_CLIP_COUNT,
    PERMUTATION_COUNT,
    SUBJECTS,
    Finding,
    find_evidence,
)
from snap_exporter.audit.speakers import Diagnostics, compute_diagnostics
from snap_exporter.data.datasets import Clip

log = logging.getLogger(__name__)

AUDIT_FORMAT = 1


def run_audit(
    fitted: FittedModel, clips: Sequence[Clip], output_directory: Path, max_clip_count: int
) -> list[str]:
    """Write audit.json and audit.html to `output_directory`, and return the summary sentences.

    Raises ConfigError if either class has too few clips, or an output would overwrite a file that
    snap-model did not write.
    """
    sample = [
        clips[index] for index in np.random.default_rng(0).permutation(len(clips))[:max_clip_count]
    ]
    if len(sample) < len(clips):
        log.info("auditing a random %d of %d clips; --clips changes that", len(sample), len(clips))
    _require_both_classes(sample)
    check_audit_output(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    probe = ActivationProbe(fitted.open_encoder(), fitted.metadata.float_parts)
    findings: list[Finding] = []
    input_counts = {}
    for is_gated in False, True:
        activations = probe.collect_activations(sample, is_gated)
        _require_both_classes(activations.clips)
        findings += find_evidence(activations, fitted, is_gated)
        input_counts["gated" if is_gated else "ungated"] = _count_inputs(activations)
        activations.layers.clear()  # most of the memory
    diagnostics = compute_diagnostics(activations, fitted)
    summary = format_advice(findings, diagnostics)
    document = {
        "format_version": AUDIT_FORMAT,
        "written_by": f"snap-model {version('snap-agent')}",
        "model": fitted.metadata.name,
        "summary": summary,
        "ranking": {
            f"{subject}, {name}": [
                f.group for f in rank_findings(findings, subject, name == "gated")
            ]
            for subject in SUBJECTS
            for name in input_counts
        },
        "heard": input_counts,
        "token_layer": probe.token_layer,
        "shuffles": PERMUTATION_COUNT,
        "evidence": [asdict(finding) for finding in findings],
        "speakers": asdict(diagnostics),
    }
    texts = {
        "json": json.dumps(document, indent=1),
        "html": _render_page(document, findings, diagnostics),
    }
    for suffix, text in texts.items():
        with write_atomically(output_directory / f"audit.{suffix}") as partial:
            partial.write_text(text, "utf-8", errors="backslashreplace")
    return summary


def _require_both_classes(clips: Sequence[Clip]) -> None:
    synthetic = sum(clip.is_synthetic for clip in clips)
    if min(synthetic, len(clips) - synthetic) < MIN_CLIP_COUNT:
        raise ConfigError(
            f"there are {len(clips) - synthetic} genuine and {synthetic} synthetic clips with "
            f"speech. Each class requires at least {MIN_CLIP_COUNT}."
        )


def _count_inputs(activations: FrameActivations) -> dict[str, int]:
    synthetic = sum(clip.is_synthetic for clip in activations.clips)
    return {
        "genuine": len(activations.clips) - synthetic,
        "synthetic": synthetic,
        "frames": len(activations.tokens),
        "tokens": len(np.unique(activations.tokens)),
        "neurons": sum(layer.neuron_count for layer in activations.layers),
    }


def _render_page(
    document: dict[str, Any], findings: Sequence[Finding], diagnostics: Diagnostics
) -> str:
    groups = list(dict.fromkeys(finding.group for finding in findings))
    maps = {}
    for subject in SUBJECTS:
        subject_findings = [finding for finding in findings if finding.subject == subject]
        for is_gated in False, True:
            if cells := [finding for finding in subject_findings if finding.gated == is_gated]:
                image = plots.plot_heat_map(
                    cells, groups, max(1e-4, *(finding.excess for finding in subject_findings))
                )
                maps[subject, is_gated] = image, rank_findings(findings, subject, is_gated)
    templates = Environment(loader=PackageLoader("snap_exporter", "audit"), autoescape=True)
    templates.filters["png"] = lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}"
    templates.filters["percent"] = lambda fraction: f"{100 * fraction:.2f}"
    page = templates.get_template("report.html")
    return page.render(
        document, maps=maps, speaker_plots=plots.plot_speaker_diagnostics(diagnostics)
    )
