"""Formats events as text for the terminal, the CSV, the report and notifications."""

from collections.abc import Sequence
from pathlib import PurePath

from snap_agent.events import UNKNOWN_GENERATOR, Alert, Origin, Span, SpeakerSummary, Summary
from snap_agent.model.contract import JudgementRates, TradeOff

EXAMPLE_CALL_COUNT, EXAMPLE_FRAUD_RATE = 1000, 0.01  # for expressing rates as alert counts
MAX_LISTED_SPANS = 4
MIN_USEFUL_RECALL = 0.5  # below this, `not_detected` comes with a warning

# An outcome is a verdict, "review" or "error". The labels are in the report's menu order.
OUTCOME_LABELS = {
    "synthetic": "Sounds synthetic",
    "review": "Worth a listen",
    "not_detected": "Not detected",
    "too_little_speech": "Too little speech",
    "incomplete": "Not heard in full",
    "error": "Could not be read",
}
OUTCOME_DESCRIPTIONS = {
    "synthetic": "This is evidence, not proof. Confirm who is calling in another way.",
    "review": "It raised no alert, but came close. A person should listen to it.",
    "not_detected": "This does not prove that the voice is genuine. Good clones can pass.",
    "too_little_speech": "There was not enough speech to judge, so nothing is known.",
    "incomplete": "Part of it was not judged, and a synthetic voice may be in that part.",
    "error": "Nothing in it was heard, so nothing is known.",
}
_OUTCOME_ORDER = ("synthetic", "review", "incomplete", "not_detected", "too_little_speech", "error")
_FINDING_TEMPLATES = {
    "synthetic": "{} sounds synthetic",
    "review": "{} came close to an alert, and is worth a listen",
    "not_detected": "nothing synthetic was detected in {}",
    "too_little_speech": "there is too little speech to judge {}",
    "incomplete": "{} was not heard in full",
}


def escape_control_characters(text: str) -> str:
    """Return `text` with control codes, direction overrides and surrogates as backslash escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def get_outcome(summary: Summary) -> str:
    """Return the key of OUTCOME_LABELS for `summary`."""
    return "review" if summary.review else summary.verdict


def get_sort_key(outcome: str, p_synthetic: float | None) -> tuple[int, float]:
    """Return a key that sorts the most suspicious outcome first, and errors last."""
    return _OUTCOME_ORDER.index(outcome), -(p_synthetic or 0)


def find_most_suspicious_speaker(summary: Summary) -> SpeakerSummary | None:
    """Return the speaker behind the stream's outcome, or None if it lists no speakers."""
    return min(
        summary.speakers,
        key=lambda speaker: (speaker.verdict != "synthetic", -(speaker.p_synthetic or 0)),
        default=None,
    )


def get_speaker_outcome(summary: Summary, speaker: SpeakerSummary) -> str:
    """Return the key of OUTCOME_LABELS for one of `summary.speakers`."""
    needs_review = summary.review and speaker == find_most_suspicious_speaker(summary)
    return "review" if needs_review else speaker.verdict


def get_review_spans(summary: Summary) -> Sequence[Span]:
    """Return where to listen if `summary.review` is set, and otherwise nothing."""
    if not summary.review:
        return ()
    if summary.review_span:
        return (summary.review_span,)
    speaker = find_most_suspicious_speaker(summary)
    return speaker.spans if speaker and len(summary.speakers) > 1 else ()


def has_low_recall(summary: Summary) -> bool:
    """Return whether most clones would be missed on this stream's line."""
    return summary.expected_recall is not None and summary.expected_recall < MIN_USEFUL_RECALL


def has_details(summary: Summary) -> bool:
    """Return whether `format_summary` says more than the outcome's label does."""
    has_spans = bool(summary.spans or get_review_spans(summary))
    return has_spans or len(summary.speakers) > 1 or has_low_recall(summary)


def format_call_label(origin: Origin) -> str:
    """Return the input's name, then the application, caller, callee and call id where known."""
    details = [
        "standard input" if origin.input == "-" else origin.input,
        origin.application,
        (origin.caller or origin.callee) and f"{origin.caller or '?'} to {origin.callee or '?'}",
        origin.call_id and f"call {origin.call_id}",
    ]
    return escape_control_characters(", ".join(filter(None, details)))


def format_source_name(origin: Origin) -> str:
    """Return the application, or else the input without its directory."""
    name = "standard input" if origin.input == "-" else origin.input
    is_path = not (origin.device or "://" in name)
    return escape_control_characters(
        origin.application or (is_path and PurePath(name).name) or name
    )


def format_party_label(origin: Origin) -> str:
    """Return the party's name, track and channel, or "" for a call with a single stream."""
    details = [
        origin.track and f"track {origin.track}",
        origin.channel is not None and f"channel {origin.channel}",
    ]
    label = ", ".join(detail for detail in details if detail)
    if origin.party:
        label = f"{origin.party} ({label})" if label else origin.party
    return escape_control_characters(label)


def format_stream_label(origin: Origin) -> str:
    """Return the call's label followed by the party's."""
    return ", ".join(filter(None, [format_call_label(origin), format_party_label(origin)]))


def format_speakers(speakers: Sequence[int]) -> str:
    """Return "speaker 2" for [1] and "speakers 1 and 3" for [0, 2]: text counts from 1."""
    numbers = _join_with_and([str(speaker + 1) for speaker in speakers])
    return f"speaker{'s' * (len(speakers) > 1)} {numbers}"


def format_alert_label(alert: Alert, has_other_speakers: bool = False) -> str:
    """Return the stream's label, the speaker if it is one of several, and the generator."""
    label = format_stream_label(alert.origin)
    if has_other_speakers or alert.speaker:
        label += f", {format_speakers([alert.speaker])}"
    if alert.generator is None:
        return label
    return f"{label} ({format_generator(alert.generator)})"


def format_generator(generator: str) -> str:
    """Return what an alert's `generator` says about the voice."""
    if generator == UNKNOWN_GENERATOR:
        return "like no known generator"
    return f"most like {escape_control_characters(generator)}"


def format_summary(summary: Summary) -> str:
    """Return the stream's finding as a sentence, and a second one if its recall is low."""
    outcome, party = get_outcome(summary), format_party_label(summary.origin)
    template = _FINDING_TEMPLATES[outcome]
    if len(summary.speakers) < 2:
        subject = party or ("a voice" if outcome == "synthetic" else "the voice")
    else:
        flagged = [
            speaker.speaker
            for speaker in summary.speakers
            if get_speaker_outcome(summary, speaker) in ("synthetic", "review")
        ]
        if flagged:
            subject = _format_subject(summary, flagged) + (party and f" in {party}")
            template = "{} sound synthetic" if len(flagged) > 1 else template
        elif outcome == "not_detected":
            subject = f"the {len(summary.speakers)} speakers" + (party and f" in {party}")
        else:
            subject = party or "the call"
    finding = template.format(subject)
    if spans := summary.spans or get_review_spans(summary):
        finding += f" from {format_spans(spans)}"
    return " ".join(filter(None, [_to_sentence(finding), format_recall_warning(summary)]))


def format_reason(summary: Summary, threshold: float) -> str:
    """Return why the stream has its outcome, as a sentence."""
    if summary.p_synthetic is None:
        amount = f"Only {summary.scored_s:.1f} s of" if summary.scored_s else "No"
        return f"{amount} speech was scored, so there is no evidence."
    peak = f"The evidence peaked at {format_probability(summary.p_synthetic)}"
    limit = f"the threshold of {format_probability(threshold)}"
    if summary.alerts:
        alert_time = f" at {format_time(summary.first_alert_s)}" if summary.first_alert_s else ""
        return f"{peak}, and first rose above {limit}{alert_time}."
    if summary.verdict == "incomplete":
        return f"{peak}, below {limit}, but part of the audio was lost or not scored."
    return f"{peak}, {'near' if summary.review else 'below'} {limit}."


def format_speaker_summary(summary: Summary, speaker: SpeakerSummary) -> str:
    """Return a sentence such as "Speaker 2 of 3 sounds synthetic."."""
    template = _FINDING_TEMPLATES[get_speaker_outcome(summary, speaker)]
    return _to_sentence(template.format(_format_subject(summary, [speaker.speaker])))


def format_recall_warning(summary: Summary) -> str:
    """Return a sentence if `summary.expected_recall` is below MIN_USEFUL_RECALL, else ""."""
    if not has_low_recall(summary):
        return ""
    percentage = min(round(100 * (summary.expected_recall or 0)), 49)  # 0.499 is not "50 %"
    return (
        f"The line is too rough to judge: only about {percentage} % of clones are caught on "
        "such a line."
    )


def format_spans(spans: Sequence[Span]) -> str:
    """Return the first MAX_LISTED_SPANS of `spans` as a list in words, and a count of the rest."""
    parts = [format_span(*span) for span in spans[:MAX_LISTED_SPANS]]
    if (unlisted_count := len(spans) - MAX_LISTED_SPANS) > 0:
        parts.append(f"in {unlisted_count} more place{'s' * (unlisted_count > 1)}")
    return _join_with_and(parts)


def format_span(start_s: float, end_s: float) -> str:
    """Return "0:41 to 1:12", at least one second long."""
    return f"{format_time(start_s)} to {format_time(max(end_s + 0.5, int(start_s) + 1))}"


def format_time(seconds: float) -> str:
    """Return "M:SS", or "H:MM:SS" from one hour."""
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def format_probability(p_synthetic: float | None) -> str:
    """Return two decimals, or "" for None. Never 0.00 or 1.00, which would imply certainty."""
    return "" if p_synthetic is None else f"{min(max(p_synthetic, 0.01), 0.99):.2f}"


def format_operating_points(trade_off: TradeOff) -> list[list[str]]:
    """Return a table's rows: the header, then one for each operating point and bandwidth."""
    rows = [["False-alarm rate", "Threshold", "Line", "Flagged", "Caught", "Alerts", "True"]]
    for point in trade_off.points:
        for band, rates in point.bands.items():
            true_alerts = EXAMPLE_CALL_COUNT * EXAMPLE_FRAUD_RATE * rates.caught
            false_alerts = EXAMPLE_CALL_COUNT * (1 - EXAMPLE_FRAUD_RATE) * rates.false_alarms
            setting = f"{point.false_alarm_rate:g}", f"{point.threshold:.3f}", band
            percentages = f"{100 * rates.false_alarms:.1f} %", f"{100 * rates.caught:.0f} %"
            counts = f"{true_alerts + false_alerts:.0f}", f"{true_alerts:.0f}"
            rows.append([*setting, *percentages, *counts])
    return rows


def format_operating_points_legend(trade_off: TradeOff) -> str:
    """Return the caption for the table of `format_operating_points`."""
    return (
        "Flagged is of genuine clips, and caught of synthetic ones. Alerts, and how many of them "
        f"are true, are for {EXAMPLE_CALL_COUNT:,} calls of which "
        f"{EXAMPLE_CALL_COUNT * EXAMPLE_FRAUD_RATE:.0f} are clones. "
        f"{escape_control_characters(trade_off.method)}"
    )


def format_error_rates(rates: JudgementRates) -> str:
    """Return the held-out error rates of `snap-model trace` as a sentence."""
    return (
        f'On held-out pairs, half of them from one generator, "same" was wrong '
        f'{rates.wrong_when_same:.0%} of the time and "different" '
        f"{rates.wrong_when_different:.0%}, and {rates.unsure:.0%} were unsure."
    )


def _format_subject(summary: Summary, speakers: Sequence[int]) -> str:
    # Indices may skip values, and "speaker 4 of 3" would be nonsense.
    count = len(summary.speakers)
    is_contiguous = all(speaker.speaker < count for speaker in summary.speakers)
    return format_speakers(speakers) + f" of {count}" * is_contiguous


def _to_sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _join_with_and(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
