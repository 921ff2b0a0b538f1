"""Detects one recording, such as a greeting, that causes many of a batch's alerts."""

import os
import shlex
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from threading import Lock

from snap_agent.dsp.recurrence import RecurrenceFinder, concatenate_chunks
from snap_agent.dsp.spectrogram import FRAMES_PER_SECOND, HOP_SAMPLES, compute_spectrogram
from snap_agent.events import Event, Origin, Summary
from snap_agent.formatting import text
from snap_agent.units import Float32Array

MAX_ANALYZED_FRAMES = round(120 * FRAMES_PER_SECOND)  # from the start of each stream
MAX_BUFFERED_SAMPLES = 16_000_000  # 64 MB; a capture has many concurrent calls
MIN_CALL_COUNT, MIN_CALL_FRACTION = 3, 0.15
MIN_SPAN_OVERLAP = 0.4  # fraction of a span, which extends slightly beyond the voice


class PromptHints:
    """Buffers the audio of stored recordings, and fingerprints those that alerted."""

    def __init__(self) -> None:
        self._buffers: dict[Origin, list[tuple[int, Float32Array]]] = {}
        self._lock, self._buffered_samples = Lock(), 0
        self._finder: RecurrenceFinder | None = None
        self._summaries_by_call: dict[str, list[Summary]] = defaultdict(list)

    def on_audio(self, origin: Origin, start_sample: int, samples: Float32Array) -> None:
        if start_sample >= MAX_ANALYZED_FRAMES * HOP_SAMPLES:
            return
        with self._lock:
            self._buffers.setdefault(origin, []).append((start_sample, samples))
            self._buffered_samples += len(samples)
            # Evict the oldest stream: a duplicate channel never gets a summary.
            while self._buffered_samples > MAX_BUFFERED_SAMPLES:
                self._pop_chunks(next(iter(self._buffers)))

    def on_event(self, event: Event) -> None:
        if not isinstance(event, Summary):
            return
        with self._lock:
            chunks = self._pop_chunks(event.origin)
        if chunks and event.spans:
            call = text.format_call_label(event.origin)
            self._summaries_by_call[call].append(event)
            self._finder = self._finder or RecurrenceFinder()
            self._finder.add_call(call, compute_spectrogram(concatenate_chunks(chunks)))

    def get_hints(self) -> list[str]:
        """Return one message for each recording that explains many of the alerts."""
        hints = []
        for segment in self._finder.list_repeated_segments() if self._finder else []:
            frames_by_call = {
                match.call: match.frames
                for match in segment.occurrences
                if self._overlaps_span(
                    match.call, *(frame / FRAMES_PER_SECOND for frame in match.frames)
                )
            }
            if len(frames_by_call) >= max(
                MIN_CALL_COUNT, MIN_CALL_FRACTION * len(self._summaries_by_call)
            ):
                call, frames = next(iter(frames_by_call.items()))
                span = text.format_span(*(frame / FRAMES_PER_SECOND for frame in frames))
                hints.append(
                    f"The same recording sounds synthetic in {len(frames_by_call)} of the "
                    f"{len(self._summaries_by_call)} flagged calls, such as {span} in {call}. "
                    "It may be a robocall, or your own greeting. To write it out for --ignore, "
                    "run: "
                    f"snap-model prompts {shlex.quote(self._common_directory)} --out prompts"
                )
        return hints

    def _pop_chunks(self, origin: Origin) -> list[tuple[int, Float32Array]]:
        chunks = self._buffers.pop(origin, [])
        self._buffered_samples -= sum(len(samples) for _, samples in chunks)
        return chunks

    def _overlaps_span(self, call: str, start_s: float, end_s: float) -> bool:
        spans = (span for summary in self._summaries_by_call[call] for span in summary.spans)
        return any(
            min(span_end_s, end_s) - max(span_start_s, start_s)
            > MIN_SPAN_OVERLAP * (span_end_s - span_start_s)
            for span_start_s, span_end_s in spans
        )

    @cached_property
    def _common_directory(self) -> str:
        inputs = [
            Path(summaries[0].origin.input).absolute()
            for summaries in self._summaries_by_call.values()
        ]
        return os.path.relpath(os.path.commonpath(inputs))
