"""Renders the audit report's figures as PNG."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from snap_agent.formatting.text import escape_control_characters
from snap_exporter.audit.evidence import Finding
from snap_exporter.audit.speakers import Diagnostics, Point

MAX_LABEL_LENGTH = 18


def plot_heat_map(findings: Sequence[Finding], groups: Sequence[str], max_excess: float) -> bytes:
    """Return a PNG of E per effective rank in percent, with the chance level in parentheses.

    Colour is the excess over chance, up to `max_excess`, because small sources have a high E by
    chance.
    """
    sources = list(dict.fromkeys(finding.source for finding in findings))
    figure = Figure(figsize=(10, 1.2 + 0.45 * len(groups)), layout="constrained")
    axes = figure.add_subplot(facecolor="#e6e8ec")
    values = np.full((len(groups), len(sources)), np.nan)
    decimals = 1 if max_excess > 0.02 else 2
    for finding in findings:
        row, column = groups.index(finding.group), sources.index(finding.source)
        values[row, column] = finding.excess
        axes.text(
            *(column, row),
            f"{100 * finding.e_per_rank:.{decimals}f}\n"
            f"({100 * finding.chance_e_per_rank:.{decimals}f})",
            color="white" if finding.excess > 0.6 * max_excess else "black",
            fontweight="bold" if finding.above_chance else "normal",
            ha="center",
            va="center",
            fontsize=8,
        )
    axes.imshow(values, cmap="OrRd", vmin=0, vmax=max_excess, aspect="auto")
    # Names come from the user's manifest, and matplotlib would read $...$ as a formula.
    columns = [_truncate_label(source) if source else "all sources" for source in sources]
    axes.set_xticks(range(len(sources)), columns, rotation=25, ha="right", parse_math=False)
    axes.set_yticks(range(len(groups)), map(_truncate_label, groups), parse_math=False)
    return _encode_png(figure)


def plot_speaker_diagnostics(diagnostics: Diagnostics) -> bytes:
    """Return a PNG of the scree plot and the two EER curves."""
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    scree, by_nulled, by_speakers = figure.subplots(1, 3)
    scree.plot(np.arange(len(diagnostics.scree)) + 1, 100 * np.array(diagnostics.scree), ".-")
    scree.set(xlabel="Direction", ylabel="Variance between speakers (%)", title="Scree plot")
    curves: list[tuple[str, Mapping[str, Sequence[Point]]]] = [
        ("Directions nulled, K", {"EER": diagnostics.eer_by_nulled}),
        ("Training speakers", diagnostics.eer_by_speakers),
    ]
    for axes, (xlabel, lines) in zip((by_nulled, by_speakers), curves, strict=True):
        for name, points in lines.items():
            axes.plot([p.count for p in points], [100 * p.eer for p in points], ".-", label=name)
        axes.set(xlabel=xlabel, ylabel="EER (%); chance is 50", title="Heads refitted here")
        if len(lines) > 1:
            axes.legend()
    for axes in scree, by_nulled:
        axes.axvline(diagnostics.nulled, color="grey", linestyle="--", label="the model's K")
    scree.legend()
    return _encode_png(figure)


def _truncate_label(name: str) -> str:
    text = escape_control_characters(name)
    return text if len(text) <= MAX_LABEL_LENGTH else f"{text[: MAX_LABEL_LENGTH - 1]}…"


def _encode_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=150)
    return content.getvalue()
