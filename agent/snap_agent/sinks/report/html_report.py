"""--report: one self-contained HTML page, to attach to a case."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from snap_agent.events import (
    Alert,
    Error,
    Event,
    Gap,
    Origin,
    Ready,
    Score,
    Skipped,
    Start,
    Summary,
)
from snap_agent.formatting import text
from snap_agent.history.audio.recording import StoredAudio
from snap_agent.history.model_info import ModelInfo
from snap_agent.history.records import Annotation, get_call_identity
from snap_agent.sinks.outbox import QueuedSink
from snap_agent.sinks.report.party import Party, create_party, create_stored_party
from snap_agent.sinks.report.spool import Handle, Spool
from snap_agent.sinks.report.waveform import WaveformSummary
from snap_agent.sinks.sink import SinkContext
from snap_agent.storage import check_overwrite, write_private_file
from snap_agent.units import Float32Array

log = logging.getLogger(__name__)

TEMPLATE_DIRECTORY = Path(__file__).parent


class _IndexEntry(NamedTuple):
    """All that stays in memory for a finished stream."""

    sort_key: tuple[int, float]
    outcome: str
    party_label: str
    handle: Handle


class HtmlReport:
    """Spools each stream to disk when it ends, and renders the page in `close`."""

    def __init__(
        self,
        file: Path,
        model_info: ModelInfo | None,
        embed_audio: bool = False,
        get_hints: Callable[[], list[str]] = list,
        switched_models: Mapping[str | None, ModelInfo] | None = None,
    ) -> None:
        """Raise ConfigError if `file` exists and is not a report.

        Without `model_info`, only `write_stored_summary` adds entries.
        """
        check_overwrite(file, b'name="generator" content="snap-agent', "a report")
        self._file, self._model_info = file, model_info
        self._embed_audio, self._get_hints = embed_audio, get_hints
        self._switched_models = {} if switched_models is None else switched_models
        self._spool = Spool(file.parent)
        self._waveforms: dict[Origin, WaveformSummary] = {}
        self._open_streams: dict[Origin, list[Event]] = {}
        self._models: dict[Ready, ModelInfo] = {}
        self._calls: list[list[_IndexEntry]] = []
        self._latest_calls: dict[bytes, list[_IndexEntry]] = {}  # by `_compute_call_key`
        self._error_handles: list[Handle] = []
        self._has_lanes = False

    def on_audio(self, origin: Origin, start_sample: int, samples: Float32Array) -> None:
        if origin not in self._waveforms:
            self._waveforms[origin] = WaveformSummary(self._embed_audio)
        self._waveforms[origin].add_samples(start_sample, samples)

    def write(self, event: Event) -> None:
        match event:
            case Start():
                self._open_streams[event.origin] = [event]
            case Score() | Alert() | Gap() | Skipped() if event.origin in self._open_streams:
                self._open_streams[event.origin].append(event)
            case Summary() if self._model_info:
                model_info = self._switched_models.get(event.model, self._model_info)
                self._add_party(self._finish_stream(event, model_info.ready), model_info)
            case Error():
                self._error_handles.append(self._spool.append(event))

    def write_stored_summary(
        self,
        summary: Summary,
        model_info: ModelInfo,
        time: str,
        annotation: Annotation | None = None,
        audio: StoredAudio | None = None,
    ) -> None:
        """Add a summary that `model_info` produced at `time` (RFC 3339)."""
        party = create_stored_party(summary, model_info.ready, audio, self._embed_audio)
        self._add_party(replace(party, stored_time=time, annotation=annotation), model_info)

    def close(self) -> None:
        """Write the page. Raises OSError, leaving an existing report unchanged."""
        try:
            if not self._calls and self._file.exists():
                log.warning("%s: is kept as it was, since no audio was read", self._file)
                return
            with write_private_file(self._file) as stream:
                stream.writelines(chunk.encode() for chunk in self._render_page())
        finally:
            self._spool.close()

    def _render_page(self) -> Iterator[str]:
        for call in self._calls:
            call.sort(key=lambda entry: entry.sort_key)
        self._calls.sort(key=lambda call: call[0].sort_key)
        if self._model_info and not self._models:
            self._models[self._model_info.ready] = self._model_info
        return render_report(
            self._read_calls,
            [call[0].outcome for call in self._calls],
            self._models,
            self._has_lanes,
            errors=self._spool.read_records(self._error_handles),
            error_count=len(self._error_handles),
            hints=self._get_hints(),
        )

    def _read_calls(self) -> Iterator[list[Party]]:
        for call in self._calls:
            yield list(self._spool.read_records(entry.handle for entry in call))

    def _add_party(self, party: Party, model_info: ModelInfo) -> None:
        """Group parties with one key into a call. A repeated party label starts a new call."""
        self._models.setdefault(party.ready, model_info)
        summary, key = party.summary, _compute_call_key(party.summary)
        self._has_lanes |= len(summary.speakers) > 1
        label = text.format_party_label(summary.origin)
        call = self._latest_calls.get(key)
        if call is None or any(entry.party_label == label for entry in call):
            call = self._latest_calls[key] = []
            self._calls.append(call)
        sort_key = text.get_sort_key(party.outcome, summary.p_synthetic)
        call.append(_IndexEntry(sort_key, party.outcome, label, self._spool.append(party)))

    def _finish_stream(self, summary: Summary, ready: Ready) -> Party:
        waveform = self._waveforms.pop(summary.origin, None) or WaveformSummary(encode_audio=False)
        if summary.origin not in self._open_streams:
            return create_stored_party(summary, ready, None)
        return create_party(summary, ready, self._open_streams.pop(summary.origin), waveform)


def render_report(
    read_calls: Callable[[], Iterable[list[Party]]],
    outcomes: list[str],
    models: Mapping[Ready, ModelInfo],
    has_lanes: bool,
    errors: Iterable[Error] = (),
    error_count: int = 0,
    hints: Iterable[str] = (),
) -> Iterator[str]:
    """Yield the page in chunks. `outcomes` has one entry for each call of `read_calls`."""
    template = create_environment().get_template("report.html")
    return template.generate(
        read_calls=read_calls,
        call_count=len(outcomes),
        outcome_counts=Counter(outcomes),
        errors=errors,
        error_count=error_count,
        has_lanes=has_lanes,
        models=models,
        hints=hints,
        version=version("snap-agent"),
        creation_time=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
    )


@cache
def create_environment(*directories: Path) -> Environment:
    """Return an environment for the shared views, and for the templates in `directories`."""
    environment = Environment(
        loader=FileSystemLoader([TEMPLATE_DIRECTORY, *directories]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["text"] = text
    environment.filters["printable"] = text.escape_control_characters
    return environment


def _compute_call_key(summary: Summary) -> bytes:
    """Return a fixed-size key that is equal for all the parties of one call."""
    return hashlib.sha256(ascii(get_call_identity(summary)).encode()).digest()


def open_sink(context: SinkContext) -> QueuedSink:
    options, name = context.options, str(context.options.report)
    report = HtmlReport(
        Path(name),
        context.model_info,
        options.report_audio,
        context.get_hints,
        context.switched_models,
    )
    return QueuedSink(name, report, context.inputs.is_live, is_required=True)
