"""Delay a channel's audio until its echo and known prompts have been identified."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from snap_agent.dsp.echo import DELAY_COUNT, LOOKAHEAD_FRAMES, EchoPath
from snap_agent.dsp.fingerprints import FingerprintIndex
from snap_agent.dsp.prompt_matcher import DELAY_FRAMES, PromptMatcher
from snap_agent.dsp.spectrogram import HOP_SAMPLES, Spectrogram, compute_energy
from snap_agent.units import Float32Array

STEP_FRAMES = 16  # aligned to position 0, so that the output is independent of chunking
MAX_WAIT_FRAMES = 96  # a peer that lags by more than this is assumed to be silent
MAX_GAP_SAMPLES = 256 * HOP_SAMPLES  # a longer gap resets the spectrogram
MAX_ECHO_SOURCES = 2


@dataclass(frozen=True, slots=True)
class FilterChunk:
    """A run of samples. `samples` is None where the audio is missing or excluded."""

    sample_count: int
    samples: Float32Array | None = None
    is_excluded: bool = False
    prompt: str | None = None


@dataclass
class EchoGroup:
    """The channels and tracks of one call, each of which may contain another's echo."""

    has_tracks: bool = False  # True if further tracks may join after the first chunk
    filters: list["EchoPromptFilter"] = field(default_factory=list)


class EchoPromptFilter:
    """Excludes echo and prompts from one channel. With no peers or prompts it adds no delay."""

    def __init__(self, position: int, group: EchoGroup, prompts: FingerprintIndex | None) -> None:
        self._group, self._matcher = group, PromptMatcher(prompts) if prompts else None
        self._echo_paths: dict[EchoPromptFilter, EchoPath] = defaultdict(EchoPath)
        self._spectrogram: Spectrogram | None = None
        self._buffer: deque[FilterChunk] = deque()
        self._output: list[FilterChunk] = []
        self._position = self._buffer_start = position
        self._first_frame = self._analyzed_frames = 0
        self._is_echo: deque[bool] = (
            deque()
        )  # per frame, from `_buffer_start` to `_analyzed_frames`
        group.filters.append(self)

    def push_samples(self, samples: Float32Array) -> None:
        self._buffer_chunk(FilterChunk(len(samples), samples))

    def skip_samples(self, sample_count: int) -> None:
        if sample_count > MAX_GAP_SAMPLES:
            self._flush()
            self._emit_chunk(FilterChunk(sample_count))
        else:
            self._buffer_chunk(FilterChunk(sample_count))

    def drain_output(self, is_last: bool = False) -> list[FilterChunk]:
        """Return the chunks whose analysis is complete; `is_last` flushes the buffer first."""
        if is_last:
            self._flush()
        while self._spectrogram and self._can_analyze(self._spectrogram):
            self._analyze_step(self._spectrogram)
        output, self._output = self._output, []
        return output

    def leave_group(self) -> None:
        self._group.filters.remove(self)

    def _buffer_chunk(self, chunk: FilterChunk) -> None:
        if not (self._spectrogram or self._matcher or self._group.has_tracks or self._peers):
            self._emit_chunk(chunk)
            return
        if self._spectrogram is None:
            self._spectrogram = Spectrogram(self._position)
            self._first_frame = self._spectrogram.end_frame
            self._analyzed_frames = self._first_frame - self._first_frame % STEP_FRAMES
            self._is_echo.clear()
        samples = chunk.samples
        self._spectrogram.push_samples(
            np.zeros(chunk.sample_count, np.float32) if samples is None else samples
        )
        self._buffer.append(chunk)
        self._position += chunk.sample_count

    def _emit_chunk(self, chunk: FilterChunk) -> None:
        self._output.append(chunk)
        self._position = self._buffer_start = self._position + chunk.sample_count

    def _flush(self) -> None:
        while self._spectrogram and self._buffer:
            self._analyze_step(self._spectrogram)
        self._spectrogram = None

    @property
    def _peers(self) -> list["EchoPromptFilter"]:
        return [peer for peer in self._group.filters if peer is not self]

    def _can_analyze(self, spectrogram: Spectrogram) -> bool:
        required_frames = self._analyzed_frames + STEP_FRAMES + LOOKAHEAD_FRAMES
        peer_end_frames = [peer._spectrogram.end_frame for peer in self._peers if peer._spectrogram]
        if self._group.has_tracks and not peer_end_frames:
            peer_end_frames = [self._first_frame]
        return spectrogram.end_frame >= required_frames and all(
            end >= required_frames or spectrogram.end_frame - end > MAX_WAIT_FRAMES
            for end in peer_end_frames
        )

    def _analyze_step(self, spectrogram: Spectrogram) -> None:
        first_frame, end = self._analyzed_frames, self._analyzed_frames + STEP_FRAMES
        self._analyzed_frames = end
        is_echo = np.zeros(STEP_FRAMES, bool)
        peers = [(peer, peer._spectrogram) for peer in self._peers if peer._spectrogram]
        if len(peers) > MAX_ECHO_SOURCES:
            peers.sort(
                key=lambda pair: (
                    -compute_energy(pair[1].get_frames(first_frame - DELAY_COUNT, end)).sum()
                )
            )
        for peer, peer_spectrogram in peers[:MAX_ECHO_SOURCES]:
            is_echo |= self._echo_paths[peer].detect_echo(
                spectrogram, peer_spectrogram, first_frame, end
            )
        self._is_echo += is_echo.tolist()
        if self._matcher:
            self._matcher.update_matches(spectrogram, first_frame, end)
        if len(self._is_echo) > (DELAY_FRAMES if self._matcher else 0):
            first_frame = end - len(self._is_echo)
            echoes = [self._is_echo.popleft() for _ in range(STEP_FRAMES)]
            prompts: list[str | None] = [None] * STEP_FRAMES
            if self._matcher:
                prompts = self._matcher.label_frames(
                    spectrogram, first_frame, first_frame + STEP_FRAMES
                )
            for (is_echo_run, prompt), run in groupby(zip(echoes, prompts, strict=True)):
                first_frame += len(list(run))
                for chunk in self._take_until(first_frame * HOP_SAMPLES):
                    is_retained = not (is_echo_run or prompt)
                    self._output.append(
                        chunk
                        if is_retained
                        else FilterChunk(chunk.sample_count, None, True, prompt)
                    )

    def _take_until(self, end: int) -> Iterator[FilterChunk]:
        while self._buffer and self._buffer_start < end:
            chunk, remaining_samples = self._buffer.popleft(), end - self._buffer_start
            if chunk.sample_count > remaining_samples:
                parts = (
                    (None, None)
                    if chunk.samples is None
                    else np.split(chunk.samples, [remaining_samples])
                )
                self._buffer.appendleft(
                    FilterChunk(chunk.sample_count - remaining_samples, parts[1])
                )
                chunk = FilterChunk(remaining_samples, parts[0])
            self._buffer_start += chunk.sample_count
            yield chunk
