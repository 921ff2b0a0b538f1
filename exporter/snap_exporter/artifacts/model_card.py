"""Generation of MODEL_CARD.md from the results of fitting or adaptation."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import fill

from snap_agent.formatting.text import (
    escape_control_characters,
    format_error_rates,
    format_operating_points,
    format_operating_points_legend,
)
from snap_agent.model.contract import Tracing, TradeOff
from snap_agent.storage import write_atomically
from snap_exporter.artifacts.model_directory import CARD_FILE, FittedModel
from snap_exporter.data.datasets import Clip

BEGIN_MARKER, END_MARKER = (
    "<!-- written by snap-model -->",
    "<!-- end of what snap-model writes -->",
)


@dataclass(frozen=True)
class FitRecord:
    held_out: str  # source, speaker or clip
    best_parameters: tuple[int, float] | None  # K and C, if they were searched
    trials: dict[tuple[int, float], float]  # EER by K and C
    source_trials: dict[str, float]  # the source head's EER by method
    int8_correlation: float = 0.0


def write_model_card(
    directory: Path, fitted: FittedModel, clips: Sequence[Clip], origin: FitRecord | list[str]
) -> None:
    """Write the card in `directory`, preserving any text outside the markers.

    `origin` is the record of a fit, or the report lines of an adaptation.
    """
    lines = [*_describe_model(fitted, clips), ""]
    if isinstance(origin, list):
        lines += [f"    {escape_control_characters(line)}".rstrip() for line in origin]
    else:
        lines += _format_measurements(fitted, origin)
        if origin.trials:
            lines += _format_trials(origin)
        if tracing := fitted.metadata.tracing:
            lines += _format_source_head(tracing, origin)
    if trade_off := fitted.metadata.trade_off:
        lines += _format_trade_off(trade_off)
    lines += [
        "",
        "A score is evidence, not proof. Generators, languages and lines unlike the training",
        "clips can do much worse, and simulated lines are kinder than real calls.",
    ]
    file = directory / CARD_FILE
    previous_text = (
        file.read_text("utf-8")
        if file.is_file()
        else f"# {_escape_markdown(fitted.metadata.name)}\n\n"
    )
    before, _, rest = previous_text.partition(BEGIN_MARKER)
    with write_atomically(file) as partial:
        after = rest.partition(END_MARKER)[2] or "\n"
        partial.write_text("\n".join([before + BEGIN_MARKER, *lines, END_MARKER + after]), "utf-8")


def _format_trade_off(trade_off: TradeOff) -> list[str]:
    heading, *rows = (f"| {' | '.join(cells)} |" for cells in format_operating_points(trade_off))
    rule = "|---" * (heading.count("|") - 1) + "|"
    legend = fill(format_operating_points_legend(trade_off), 100)
    return ["", "What `--false-alarm-rate` gives:", "", heading, rule, *rows, "", legend]


def _describe_model(fitted: FittedModel, all_clips: Sequence[Clip]) -> list[str]:
    recipe, clips = fitted.recipe, {clip.path: clip for clip in all_clips}.values()
    classes = Counter(clip.is_synthetic for clip in clips)
    distinct = {
        column: len({clip.get_tag(column) for clip in clips} - {""})
        for column in ("source", "generator")
    }
    return [
        "## How it was fitted",
        "",
        *(
            f"- Encoder: {_escape_markdown(Path(encoder.backbone).name)}"
            + (f" on the {encoder.spectrogram}" if encoder.spectrogram != "mel" else "")
            + (f", layers {list(encoder.layers)}" if encoder.layers else "")
            + (f", feed-forward neurons of {list(encoder.neurons)}" if encoder.neurons else "")
            for encoder in recipe.encoders
        ),
        *(
            f"- Adapters: rank {settings.rank}, {settings.steps} steps"
            for settings in filter(None, [recipe.adapters])
        ),
        f"- Blocks of {recipe.block_s:g} s, {recipe.window_blocks} to a window, pooled by "
        f"{' and '.join(recipe.pooling)}",
        f"- Clips: {classes[False]} genuine and {classes[True]} synthetic, from "
        f"{distinct['source']} source(s) and {distinct['generator']} named generator(s)",
        f"- The recipe's views: {', '.join(recipe.views)}",
        f"- Early exits: {f'after feed-forwards {list(recipe.exits)}' if recipe.exits else 'none'}",
        f"- Left in float: {', '.join(fitted.metadata.float_parts) or 'no matrix product'}",
        f"- Threshold: {fitted.metadata.threshold:.3f}",
    ]


def _format_measurements(fitted: FittedModel, record: FitRecord) -> list[str]:
    return [
        f"Int8 against float, on training clips: logit correlation {record.int8_correlation:.4f}.",
        "",
        f"Cross-validated with each {record.held_out} held out in turn, in per cent of clips. The",
        "settings and the threshold were chosen on these same folds.",
        "",
        "| View | EER | False alarms | Caught |",
        "|---|---|---|---|",
        *(
            f"| {view} | {100 * rates.eer:.1f} | {100 * rates.false_alarms:.1f} "
            f"| {100 - 100 * rates.misses:.1f} |"
            for view, rates in fitted.metadata.error_rates.items()
        ),
    ]


def _format_trials(record: FitRecord) -> list[str]:
    return [
        "",
        "Settings tried, by EER over held-out windows of all views. K = 0 is without nulling.",
        "",
        "| K | C | EER |",
        "|---|---|---|",
        *(
            f"| {k} | {c:g} | {100 * eer:.2f}{' (chosen)' * ((k, c) == record.best_parameters)} |"
            for (k, c), eer in sorted(record.trials.items())
        ),
    ]


def _format_source_head(tracing: Tracing, record: FitRecord) -> list[str]:
    return [
        "",
        "The source head, by EER over held-out pairs that share a source, in all views:",
        "",
        "| Method | EER |",
        "|---|---|",
        *(
            f"| {method} | {100 * eer:.1f}{' (chosen)' * (method == tracing.method)} |"
            for method, eer in record.source_trials.items()
        ),
        "",
        f"A pair is the same above {tracing.same_above:.2f}, and different below "
        f"{tracing.different_below:.2f}.",
        f"An alert names a generator above {tracing.named_above:.2f}.",
        format_error_rates(tracing.rates),
    ]


def _escape_markdown(name: str) -> str:
    return re.sub(r"[^\w .-]", lambda match: f"&#{ord(match[0])};", name)
