"""Lays out one stream as SVG paths, whose size is bounded regardless of its duration."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from snap_agent.events import Event, Gap, Score, Skipped, Span, Summary
from snap_agent.formatting.text import format_time, get_review_spans
from snap_agent.sinks.report.waveform import WaveformSummary
from snap_agent.units import SAMPLE_RATE

WIDTH = 1000  # in SVG units; the waveform and the score plot are each 100 high
COLUMN_WIDTH = 2
MIN_UNSCORED_S = 0.5
TICK_STEPS_S = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)
MAX_TICKS = 10
MAX_LEAD_IN_S = 60  # a device may be silent for hours before a call


@dataclass(frozen=True)
class SpeakerLane:
    """SVG path data for one speaker."""

    speech: str
    scores: str


@dataclass(frozen=True)
class Timeline:
    """Each string is SVG path data."""

    start_s: float
    duration_s: float
    waveform: str
    scores: str  # empty if there are several `lanes`, which then hold the scores
    lanes: dict[int, SpeakerLane]  # by speaker; empty for a single speaker
    spans: str
    review: str
    gaps: str
    skipped: str
    unscored: str
    ticks: list[tuple[float, str]]  # (percentage from the left, label)


@dataclass(frozen=True)
class _Axis:
    start_s: float
    scale: float  # SVG units per second

    def locate_time(self, time_s: float) -> int:
        return round((time_s - self.start_s) * self.scale)


def build_timeline(
    summary: Summary, events: Sequence[Event], waveform: WaveformSummary
) -> Timeline:
    """Return the timeline of a stream. Its `events` may be in any order, and may overlap."""
    scores = [event for event in events if isinstance(event, Score)]
    gaps = [(event.start_s, event.end_s) for event in events if isinstance(event, Gap)]
    skipped = [(event.start_s, event.end_s) for event in events if isinstance(event, Skipped)]
    windows = [(score.start_s, score.end_s) for score in scores]
    turns = [span for speaker in summary.speakers for span in speaker.spans]
    ends_s = (end_s for _, end_s in [*gaps, *skipped, *windows, *summary.spans, *turns])
    end_s = max(waveform.end_sample / SAMPLE_RATE or summary.audio_s, 0.1, *ends_s)
    starts_s = [start_s for start_s, _ in [*gaps, *skipped, *windows, *summary.spans, *turns]]
    starts_s += (
        np.flatnonzero(waveform.peaks)[:1] * waveform.samples_per_peak / SAMPLE_RATE
    ).tolist()
    start_s = min(starts_s, default=0.0)
    start_s = float(int(start_s)) if start_s > MAX_LEAD_IN_S else 0.0
    duration_s = max(end_s - start_s, 0.1)
    axis = _Axis(start_s, WIDTH / duration_s)
    lanes = {
        speaker.speaker: SpeakerLane(
            _draw_spans(speaker.spans, axis),
            _draw_scores([score for score in scores if score.speaker == speaker.speaker], axis),
        )
        for speaker in summary.speakers
        if len(summary.speakers) > 1
    }
    step_s = next((s for s in TICK_STEPS_S if duration_s / s <= MAX_TICKS), duration_s / 8)
    ticks_s = np.arange(0, 0.96 * duration_s, step_s).tolist()
    return Timeline(
        start_s=start_s,
        duration_s=duration_s,
        waveform=_draw_waveform(waveform, axis),
        scores="" if lanes else _draw_scores(scores, axis),
        lanes=lanes,
        spans=_draw_spans(summary.spans, axis),
        review=_draw_spans(get_review_spans(summary), axis),
        gaps=_draw_spans(gaps, axis),
        skipped=_draw_spans(skipped, axis),
        unscored=_draw_spans(_find_unscored_spans(windows, start_s, end_s), axis),
        ticks=[(100 * tick_s / duration_s, format_time(start_s + tick_s)) for tick_s in ticks_s],
    )


def _find_unscored_spans(windows: Iterable[Span], first_s: float, last_s: float) -> Iterator[Span]:
    covered_until_s = first_s
    for start_s, end_s in [*sorted(windows), (last_s, last_s)]:
        if start_s - covered_until_s >= MIN_UNSCORED_S:
            yield covered_until_s, start_s
        covered_until_s = max(covered_until_s, end_s)


def _draw_waveform(waveform: WaveformSummary, axis: _Axis) -> str:
    peaks = waveform.peaks
    if not peaks.any():
        return ""
    times_s = np.arange(len(peaks)) * waveform.samples_per_peak / SAMPLE_RATE - axis.start_s
    peak_columns = (times_s.clip(0) * axis.scale / COLUMN_WIDTH).astype(int)
    columns, starts = np.unique(peak_columns, return_index=True)
    heights = np.rint(48 * np.maximum.reduceat(peaks, starts) / peaks.max()).astype(int).tolist()
    xs = (COLUMN_WIDTH * columns).tolist()
    upper = [f"{x} {50 - height}" for x, height in zip(xs, heights, strict=True)]
    lower = [f"{x} {51 + height}" for x, height in zip(xs, heights, strict=True)]
    return f"M{' '.join(upper + lower[::-1])}Z"


def _draw_scores(scores: Iterable[Score], axis: _Axis) -> str:
    # Each column shows its maximum, so that a short clone stays visible.
    maxima: dict[int, float] = {}
    for score in scores:
        x = axis.locate_time(score.end_s)
        maxima[x] = max(maxima.get(x, 0), score.p_synthetic)
    points = [f"{x} {100 - round(100 * p)}" for x, p in sorted(maxima.items())]
    return f"M{points[0]} {' '.join(points)}" if points else ""


def _draw_spans(spans: Iterable[Span], axis: _Axis) -> str:
    """Draw full-height rectangles, at least 2 wide so that one lost packet is visible."""
    edges = {
        (min(axis.locate_time(start), WIDTH - 2), axis.locate_time(end)) for start, end in spans
    }
    return "".join(f"M{left} 0H{max(right, left + 2)}V210H{left}Z" for left, right in sorted(edges))
