"""The terminal view: a live row for each stream, then a table of summaries."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from snap_agent.events import (
    Alert,
    Clear,
    Error,
    Event,
    Gap,
    Origin,
    Paused,
    Ready,
    Resumed,
    Score,
    Start,
    Summary,
)
from snap_agent.formatting import text
from snap_agent.sinks.outbox import QueuedSink
from snap_agent.sinks.sink import SinkContext
from snap_agent.units import Float32Array

SPARKLINE_LEVELS = "▁▂▃▄▅▆▇█"
SPARKLINE_LENGTH = 24
METER_CELL_COUNT, METER_RANGE_DB = 8, 60
METER_HOLD_S = 1.5
MIN_WIDE_COLUMNS = 70
MAX_STREAMING_SUMMARIES = 200
STYLES = {
    "synthetic": "bold red",
    "review": "yellow",
    "not_detected": "",
    "too_little_speech": "dim",
    "incomplete": "yellow",
    "error": "yellow",
}


@dataclass
class _StreamRow:
    """Rich reads this on its own thread, so the sets are replaced and never mutated."""

    scores: deque[float] = field(default_factory=lambda: deque(maxlen=SPARKLINE_LENGTH))
    rms: float = 0.0
    last_audio_time: float = 0.0
    speakers: frozenset[int] = frozenset()
    alerting_speakers: frozenset[int] = frozenset()
    alert_count: int = 0
    gap_count: int = 0


class TerminalView:
    def __init__(
        self,
        console: Console,
        file_count: int,
        is_streaming: bool,
        get_hints: Callable[[], list[str]],
    ) -> None:
        self._console, self._is_streaming, self._get_hints = console, is_streaming, get_hints
        self._rows: dict[Origin, _StreamRow] = {}
        self._results: deque[tuple[Summary | Error, int]] = deque(  # each with its gap count
            maxlen=MAX_STREAMING_SUMMARIES if is_streaming else None
        )
        self._finished_inputs: set[str] = set()
        self._progress = Progress(BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "left")
        self._progress_task = self._progress.add_task("", total=file_count, visible=file_count > 1)
        self._live = Live(console=console, get_renderable=self.render_streams, transient=True)

    def on_audio(self, origin: Origin, start_sample: int, samples: Float32Array) -> None:
        if row := self._rows.get(origin):
            row.rms, row.last_audio_time = float(samples.std()), time.monotonic()

    def write(self, event: Event) -> None:
        match event:
            case Ready():
                model = text.escape_control_characters(event.model)
                banner = f"{model} on {event.provider}, alerting above {event.threshold:.2f}"
                self._console.print(Text(f"snap-agent: {banner}", "dim"))
                self._live.start()
            case Start():
                self._rows[event.origin] = _StreamRow()
            case Score():
                row = self._rows[event.origin]
                row.scores.append(event.p_synthetic)
                row.speakers |= {event.speaker}
            case Alert():
                row = self._rows[event.origin]
                row.speakers |= {event.speaker}
                row.alerting_speakers |= {event.speaker}
                row.alert_count += 1
                self._print_alert(event, has_other_speakers=len(row.speakers) > 1)
            case Clear():
                self._rows[event.origin].alerting_speakers -= {event.speaker}
            case Gap():
                self._rows[event.origin].gap_count += 1
            case Summary():
                gap_count = self._rows.pop(event.origin, _StreamRow()).gap_count
                self._add_result(event, event.origin.input, gap_count)
            case Paused() | Resumed():
                self._console.print(Text(type(event).__name__, "yellow"))
            case Error():
                self._add_result(event, event.input, 0)

    def close(self) -> None:
        self._live.stop()
        if not self._results:
            return
        is_wide = self._console.width >= MIN_WIDE_COLUMNS
        number_columns = ["Evidence", "Speech", "Alerts", "Gaps"][: 4 if is_wide else 1]
        table = Table(
            Column("Verdict", overflow="fold", no_wrap=is_wide),
            *(Column(name, justify="right", no_wrap=True) for name in number_columns),
            Column("Stream", overflow="fold"),
            box=None,
            pad_edge=False,
        )
        results = sorted(self._results, key=lambda row: text.get_sort_key(*_get_outcome(row[0])))
        for event, gap_count in results:
            outcome, p_synthetic = _get_outcome(event)
            numbers = [text.format_probability(p_synthetic), "", "", ""]
            if isinstance(event, Summary):
                label = text.format_stream_label(event.origin) + _format_details(event)
                counts = (str(count or "") for count in (event.alerts, gap_count))
                numbers[1:] = text.format_time(event.speech_s), *counts
            else:
                label = text.escape_control_characters(event.input)
            cells = text.OUTCOME_LABELS[outcome], *numbers[: len(number_columns)]
            table.add_row(*cells, Text(label), style=STYLES[outcome])
        self._console.print("", table, "")
        for outcome in dict.fromkeys(_get_outcome(event)[0] for event, _ in results):
            legend = f"{text.OUTCOME_LABELS[outcome]}: {text.OUTCOME_DESCRIPTIONS[outcome]}"
            self._console.print(Text(legend, "dim"))
        for hint in map(text.escape_control_characters, self._get_hints()):
            self._console.print(Text(f"\n{hint}", "yellow"), soft_wrap=True)

    def render_streams(self) -> RenderableType:
        """Return the live table of open streams. Called on Rich's refresh thread."""
        is_wide = self._console.width >= MIN_WIDE_COLUMNS
        length = SPARKLINE_LENGTH if is_wide else SPARKLINE_LENGTH // 4
        table = Table(
            *(Column(name, no_wrap=True) for name in ("State", "Level", "Scores")),
            Column("Stream", no_wrap=True, ratio=1),
            box=None,
            pad_edge=False,
            expand=True,
        )
        # Alerting streams go first, so that they stay on the screen.
        rows = sorted(self._rows.copy().items(), key=lambda item: not item[1].alerting_speakers)
        for origin, row in rows:
            sparkline = _format_sparkline(list(row.scores)[-length:]).ljust(length)
            label = Text(_format_live_speakers(row) + text.format_stream_label(origin))
            table.add_row(_format_state(row), _format_meter(row), sparkline, label)
        return Group(table if rows else Text("Waiting for audio", "dim"), self._progress)

    def _add_result(self, event: Summary | Error, input_name: str, gap_count: int) -> None:
        self._results.append((event, gap_count))
        if not self._is_streaming:
            self._finished_inputs.add(input_name)
            self._progress.update(self._progress_task, completed=len(self._finished_inputs))
        elif isinstance(event, Summary):
            outcome, label = text.get_outcome(event), text.format_stream_label(event.origin)
            line = f"Ended: {label}: {text.OUTCOME_LABELS[outcome]}{_format_details(event)}"
            self._console.print(Text(line, STYLES[outcome]))

    def _print_alert(self, alert: Alert, has_other_speakers: bool) -> None:
        line = Text.assemble(
            (" ALERT ", "bold reverse red"),
            f" Sounds synthetic at {text.format_time(alert.end_s)}: ",
            text.format_alert_label(alert, has_other_speakers),
        )
        if self._is_streaming:
            self._console.bell()
        self._console.print(Panel(line, border_style="red") if self._is_streaming else line)


def _get_outcome(event: Summary | Error) -> tuple[str, float | None]:
    if isinstance(event, Error):
        return "error", None
    return text.get_outcome(event), event.p_synthetic


def _format_details(summary: Summary) -> str:
    return f"\n{text.format_summary(summary)}" if text.has_details(summary) else ""


def _format_live_speakers(row: _StreamRow) -> str:
    """Return a prefix for the stream's label: the end of a long label is cut off."""
    if len(row.speakers) < 2:
        return ""
    if alerting := sorted(row.alerting_speakers):
        return f"{text.format_speakers(alerting)}: "
    return f"{len(row.speakers)} speakers: "


def _format_state(row: _StreamRow) -> Text:
    if row.alerting_speakers:
        return Text("SYNTHETIC   ", "bold reverse red")
    if row.alert_count:
        return Text("alerted     ", "red")
    return Text("not detected") if row.scores else Text("listening   ", "dim")


def _format_sparkline(scores: list[float]) -> str:
    level_count = len(SPARKLINE_LEVELS)
    return "".join(SPARKLINE_LEVELS[min(int(p * level_count), level_count - 1)] for p in scores)


def _format_meter(row: _StreamRow) -> str:
    is_recent = time.monotonic() - row.last_audio_time < METER_HOLD_S
    fraction = 1 + 20 * math.log10(row.rms) / METER_RANGE_DB if is_recent and row.rms else 0
    return ("#" * round(METER_CELL_COUNT * min(fraction, 1))).ljust(METER_CELL_COUNT, "·")


def open_sink(context: SinkContext) -> QueuedSink:
    inputs = context.inputs
    view = TerminalView(Console(), inputs.file_count, inputs.is_streaming, context.get_hints)
    return QueuedSink("terminal", view, inputs.is_live)
