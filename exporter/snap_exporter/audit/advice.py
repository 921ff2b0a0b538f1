"""Ranks evidence groups, and summarizes the worst shortcut and its remedy."""

from collections.abc import Sequence

from snap_exporter.audit.evidence import Finding
from snap_exporter.audit.speakers import Diagnostics

# The paper finds silence explaining over 10 % where it is a known shortcut, and under 0.5 % where
# it is not; groups with no pattern across data sets reach 4 to 6 %.
NOTABLE_EXCESS = 0.06
REMEDIES = {
    "silence": "Trim or pad both classes equally, and distrust figures measured without a gate.",
    "frequency": "Put both classes through the same band limits and codecs, and fit again.",
    "harmonicity": "Check that both classes have the same noise and reverberation, and fit again.",
}


def rank_findings(findings: Sequence[Finding], subject: str, is_gated: bool) -> list[Finding]:
    """Return the all-source findings of `subject`, by descending excess E per effective rank.

    Signal shortcuts rank first, because any column correlated with the class inherits them.
    """
    overall = [f for f in findings if (f.subject, f.gated, f.source) == (subject, is_gated, None)]
    return sorted(
        overall,
        key=lambda f: (_is_shortcut(f) and f.kind == "signal", f.above_chance, f.excess),
        reverse=True,
    )


def _is_shortcut(finding: Finding) -> bool:
    return finding.above_chance and finding.excess >= NOTABLE_EXCESS


def format_advice(findings: Sequence[Finding], diagnostics: Diagnostics) -> list[str]:
    """Return the sentences of the report's summary."""
    sentences = [
        f"{setting}, {_format_worst_shortcut(rank_findings(findings, 'encoder', is_gated))}"
        for is_gated, setting in (
            (False, "Without the speech gate"),
            (True, "With the speech gate"),
        )
    ]
    top_head_finding = next(iter(rank_findings(findings, "head", True)), None)
    if top_head_finding and top_head_finding.above_chance:
        sentences.append(
            f"The head's weights depend most on {_format_name(top_head_finding)}: "
            f"{_format_magnitude(top_head_finding)}."
        )
    elif top_head_finding:
        sentences.append("The head's weights depend on no group more than by chance.")
    if probe := diagnostics.speaker_probe:
        sentences.append(
            f"A probe identifies the speaker of {probe.before:.0%} of clips before nulling and "
            f"{probe.after:.0%} after (chance: {probe.chance:.0%})."
        )
    return sentences


def _format_worst_shortcut(ranking: Sequence[Finding]) -> str:
    if not ranking:
        return "there is too little audio to measure any group."
    worst, *others = ranking
    if not _is_shortcut(worst):
        top_description = f"{_format_name(worst)}, at {_format_magnitude(worst)}"
        return f"no group stands out in the encoder. The largest is {top_description}."
    other_names = ", ".join(_format_name(finding) for finding in others if _is_shortcut(finding))
    return (
        f"the worst shortcut is {_format_name(worst)}: it explains "
        f"{_format_magnitude(worst)} of how the encoder "
        f"separates these classes. {_get_remedy(worst)}"
    ) + (f" Also well above chance: {other_names}." if other_names else "")


def _format_name(finding: Finding) -> str:
    return finding.group if finding.kind == "signal" else f'the column "{finding.group}"'


def _format_magnitude(finding: Finding) -> str:
    observed, chance = (
        f"{100 * fraction:.2f} %" for fraction in (finding.e_per_rank, finding.chance_e_per_rank)
    )
    return f"{observed} per effective rank (chance: {chance})"


def _get_remedy(finding: Finding) -> str:
    if finding.kind == "signal":
        return REMEDIES[finding.group]
    if finding.kind == "spoof column":
        return "Some of its values sound nearly genuine. Add more clips of those."
    return "Give each of its values both classes in equal proportions, and fit again."
