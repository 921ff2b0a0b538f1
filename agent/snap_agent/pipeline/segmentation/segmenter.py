"""Segment one call's audio into speech blocks for each channel. Performs no I/O."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Final, Literal, Self

import numpy as np
from onnxruntime import InferenceSession

from snap_agent.audio.resample import Resampler
from snap_agent.dsp.duplicate_channels import ChannelSeparator
from snap_agent.dsp.fingerprints import FingerprintIndex
from snap_agent.errors import ConfigError
from snap_agent.events import Error, Gap, GapReason, Origin, Skipped, Start
from snap_agent.model.vad_graph import get_vad_session
from snap_agent.pipeline.items import Ended, ScorerInput
from snap_agent.pipeline.segmentation.channel import ChannelState
from snap_agent.pipeline.segmentation.echo_prompt_filter import EchoGroup, EchoPromptFilter
from snap_agent.pipeline.segmentation.gate import SpeechGate, contains_speech
from snap_agent.pipeline.segmentation.vad import SileroVad
from snap_agent.units import SAMPLE_RATE, Float32Array, samples_to_seconds, seconds_to_samples

COMPARISON_WINDOW_SAMPLES = SAMPLE_RATE // 4  # duplicate channels are detected per window
MAX_SAMPLE_VALUE = 1e10  # exceeds float audio scaled like int32; its square is finite
GAP_MERGE_S = 1.0
PAUSED: Final = "paused"  # audio that the user excluded; not counted as lost
SkipReason = GapReason | Literal["paused"]

# Receives (origin, start sample, mono samples) on the source's thread, for meters and reports.
AudioCallback = Callable[[Origin, int, Float32Array], None]


@dataclass(frozen=True)
class Selection:
    """The channels and the time range to score in each call."""

    channels: tuple[int, ...] = ()  # zero-based indices; empty selects all
    start_s: float = 0.0
    end_s: float = math.inf

    @classmethod
    def from_options(cls, channel: int | Iterable[int], start: float, end: float | None) -> Self:
        """Return the selection for the `channel`, `start` and `end` options (times in seconds).

        Raises `ConfigError` for a negative channel, or unless 0 <= `start` < `end`.
        """
        channels = (channel,) if isinstance(channel, int) else tuple(sorted(set(channel)))
        end_s = math.inf if end is None else end
        if min(channels, default=0) < 0:
            raise ConfigError(f"channel is {min(channels)}. Channels are counted from 0.")
        if not 0 <= start < end_s:
            raise ConfigError(
                f"start is {start:g} and end is {end}. Give seconds, with 0 <= start < end."
            )
        return cls(channels, start, end_s)


@dataclass(frozen=True)
class SegmenterFactory:
    """Creates the origins and segmenters of one run. Stream ids are unique per factory."""

    block_samples: int
    audio_callback: AudioCallback | None = None
    selection: Selection = Selection()
    prompts: FingerprintIndex | None = None
    vad_session: InferenceSession = field(default_factory=get_vad_session)
    _stream_numbers: Iterator[int] = field(default_factory=lambda: count(1))

    def create_origin(
        self, name: str, call_id: str | None = None, track: str | None = None
    ) -> Origin:
        """Return the origin of a new stream of the input `name`."""
        return Origin(name, str(next(self._stream_numbers)), call_id, track=track)

    def create_gate(self, position: int = 0) -> SpeechGate:
        return SpeechGate(self.block_samples, SileroVad(self.vad_session), position)

    def create_segmenter(
        self, origin: Origin, codec: str, echo_group: EchoGroup | None = None
    ) -> "Segmenter":
        """Return a segmenter for one track. The tracks of a call share an `echo_group`."""
        return Segmenter(origin, codec, self, echo_group or EchoGroup())


class Segmenter:
    """Resamples one track, removes duplicates, echo and prompts, and gates each channel.

    Each method returns the scorer items that became available, in order.
    """

    def __init__(
        self, origin: Origin, codec: str, factory: SegmenterFactory, echo_group: EchoGroup
    ) -> None:
        self.position_s = 0.0  # offset in the call, including gaps and unselected audio
        self._origin, self._codec = origin, codec
        self._factory, self._echo_group = factory, echo_group
        self._selection = factory.selection
        self._resampler = Resampler()
        self._separator = ChannelSeparator(partial(contains_speech, factory.vad_session))
        # One per channel, because an unselected channel can still be the source of an echo.
        self._filters: list[EchoPromptFilter] = []
        self._channels: dict[int, ChannelState] = {}
        self._pending_samples: Float32Array = np.empty((0, 1), np.float32)
        self._position = self._audio_samples = self._lost_samples = 0
        self._is_truncated = False
        self._pending_gap: tuple[float, float, SkipReason] | None = None
        self._items: list[ScorerInput] = []

    @property
    def speech_samples(self) -> int:
        """The number of speech samples so far, summed over the channels."""
        return sum(channel.gate.speech_samples for channel in self._channels.values())

    @property
    def seconds_until_block(self) -> float:
        """A lower bound on the audio duration that can complete the next block."""
        gates = (channel.gate for channel in self._channels.values())
        return min((gate.samples_until_block for gate in gates), default=0) / SAMPLE_RATE

    @property
    def is_past_selection(self) -> bool:
        return self.position_s >= self._selection.end_s

    def push_samples(self, samples: Float32Array, sample_rate: int) -> list[ScorerInput]:
        """Process `samples` ([samples, channels]) at `sample_rate` Hz.

        Raises `InputError` if the sample rate or the channel count is out of range.
        """
        self._process_chunks(self._resampler.push_samples(samples[:0], sample_rate))
        self._add_channels(samples.shape[1], sample_rate)
        duration_s = len(samples) / sample_rate
        before_s, inside_s = self._split_by_selection(duration_s)
        if before_s:
            self._skip_samples(before_s, counts_as_audio=False)
        start_index = round(before_s * sample_rate)
        if len(samples := samples[start_index : start_index + round(inside_s * sample_rate)]):
            self._is_truncated = False
            samples = self._zero_invalid_samples(samples, sample_rate, self.position_s + before_s)
            self._process_chunks(self._resampler.push_samples(samples, sample_rate))
        self.position_s += duration_s
        if self._pending_gap and self.position_s > self._pending_gap[1] + GAP_MERGE_S:
            self._emit_gap()
        return self._take_items()

    def skip_audio(self, duration_s: float, reason: SkipReason | None = None) -> list[ScorerInput]:
        """Advance by `duration_s` without audio; `reason` is None if the sender was silent.

        A zero `duration_s` with a `reason` is a loss of unknown length. Losses within
        `GAP_MERGE_S` of each other are reported as one gap.
        """
        before_s, inside_s = self._split_by_selection(duration_s)
        is_loss = reason not in (None, PAUSED)
        is_unknown_loss = is_loss and not duration_s and not self.is_past_selection
        if reason and (inside_s or is_unknown_loss):
            start_s = self.position_s + before_s
            self._record_gap(start_s, start_s + inside_s, reason)
            self._lost_samples += is_loss * seconds_to_samples(inside_s)
            self._is_truncated |= is_unknown_loss and reason != GapReason.DAMAGED_AUDIO
        self._skip_samples(before_s, counts_as_audio=False)
        self._skip_samples(inside_s, counts_as_audio=reason is None)
        self.position_s += duration_s
        return self._take_items()

    def emit_start(self) -> list[ScorerInput]:
        """Emit the first channel's `Start` now instead of at its first speech block."""
        for channel in list(self._channels.values())[:1]:
            channel.is_started = True
        return self._take_items()

    def close(self) -> list[ScorerInput]:
        """Flush all buffers and end each channel that was not a duplicate."""
        self._flush()
        for channel in self._channels.values():
            channel.gate_filtered_audio(is_last=True)
        for audio_filter in self._filters:
            audio_filter.leave_group()
        self._emit_gap()
        channels = list(self._channels.values())
        reported_channels = [
            channel for channel in channels if channel.is_started or not channel.was_duplicate
        ] or channels[:1]
        for channel in reported_channels:
            channel.is_started = True
            sample_counts = self._audio_samples, channel.gate.speech_samples, self._lost_samples
            channel.emit_item(Ended(channel.origin, *sample_counts, self._is_truncated))
        items = self._take_items()
        if error_message := self._filters and self._validate_selection():
            items.append(Error(self._origin.input, error_message))
        self._channels, self._filters = {}, []
        return items

    def _validate_selection(self) -> str | None:
        if (max_channel := max(self._selection.channels, default=0)) >= len(self._filters):
            return f"it has no channel {max_channel}, but only {len(self._filters)}, counted from 0"
        if self.position_s < self._selection.start_s:
            return f"it ends at {self.position_s:.1f} s, before the start that was asked for"
        return None

    def _split_by_selection(self, duration_s: float) -> tuple[float, float]:
        """Return the seconds of the next `duration_s` before, and inside, the selection."""
        before_s = min(max(self._selection.start_s - self.position_s, 0), duration_s)
        until_s = min(self._selection.end_s - self.position_s, duration_s)
        return before_s, max(until_s - before_s, 0)

    def _zero_invalid_samples(
        self, samples: Float32Array, sample_rate: int, start_s: float
    ) -> Float32Array:
        if samples.min() > -MAX_SAMPLE_VALUE and samples.max() < MAX_SAMPLE_VALUE:
            return samples
        is_valid = np.abs(samples) < MAX_SAMPLE_VALUE
        times_s = start_s + np.flatnonzero(~is_valid.all(axis=1)) / sample_rate
        self._lost_samples += seconds_to_samples(len(times_s) / sample_rate)
        for run in np.split(times_s, np.flatnonzero(np.diff(times_s) > GAP_MERGE_S) + 1):
            self._record_gap(run[0], run[-1] + 1 / sample_rate, GapReason.INVALID_SAMPLES)
        return np.where(is_valid, samples, 0)

    def _add_channels(self, channel_count: int, sample_rate: int) -> None:
        for index in range(len(self._filters), channel_count):
            is_selected = index in (self._selection.channels or [index])
            audio_filter = EchoPromptFilter(
                self._position, self._echo_group, self._factory.prompts if is_selected else None
            )
            self._filters.append(audio_filter)
            if is_selected:
                origin = self._origin
                if channel_count > 1:
                    origin = origin.select_channel(index)
                start = Start(origin, self._codec, sample_rate)
                gate = self._factory.create_gate(self._position)
                channel = ChannelState(start, gate, self._position, audio_filter)
                self._channels[index], channel.is_started = channel, channel_count == 1

    def _process_chunks(self, chunks: list[Float32Array]) -> None:
        for samples in chunks:
            if samples.shape[1] != self._pending_samples.shape[1]:
                self._process_window(self._pending_samples)
                self._pending_samples = samples[:0]
            if samples.shape[1] == 1:
                self._process_window(samples)
                continue
            samples = np.concatenate([self._pending_samples, samples])
            complete_length = len(samples) - len(samples) % COMPARISON_WINDOW_SAMPLES
            for start in range(0, complete_length, COMPARISON_WINDOW_SAMPLES):
                self._process_window(samples[start : start + COMPARISON_WINDOW_SAMPLES])
            self._pending_samples = samples[complete_length:]

    def _process_window(self, window: Float32Array) -> None:
        if not len(window):
            return
        channel_samples: dict[int, Float32Array | None] = dict(enumerate(window.T))
        selected_indices = [index for index in self._channels if index in channel_samples]
        if len(selected_indices) > 1:
            remainders = self._separator.separate_channels(window[:, selected_indices])
            for column, remainder in remainders.items():
                channel_samples[selected_indices[column]] = remainder
                self._channels[selected_indices[column]].was_duplicate = True
        for index, audio_filter in enumerate(self._filters):
            channel, samples = self._channels.get(index), channel_samples.get(index)
            if samples is None:
                audio_filter.skip_samples(len(window))
                if channel:
                    channel.was_duplicate = True
            else:
                audio_filter.push_samples(samples)
                if channel and self._factory.audio_callback:
                    self._factory.audio_callback(channel.origin, self._position, samples)
        self._advance_position(len(window), counts_as_audio=True)

    def _skip_samples(self, duration_s: float, counts_as_audio: bool) -> None:
        if sample_count := seconds_to_samples(duration_s):
            self._flush()
            for audio_filter in self._filters:
                audio_filter.skip_samples(sample_count)
            self._advance_position(sample_count, counts_as_audio)

    def _advance_position(self, sample_count: int, counts_as_audio: bool) -> None:
        self._position += sample_count
        self._audio_samples += counts_as_audio * sample_count
        for index, audio_filter in enumerate(self._filters):
            if channel := self._channels.get(index):
                channel.gate_filtered_audio()
                self._items += channel.take_items()
            else:
                audio_filter.drain_output()

    def _flush(self) -> None:
        self._process_chunks(self._resampler.flush())
        self._process_window(self._pending_samples)
        self._pending_samples = self._pending_samples[:0]

    def _record_gap(self, start_s: float, end_s: float, reason: SkipReason) -> None:
        previous = self._pending_gap
        if previous and reason == previous[2] and start_s <= previous[1] + GAP_MERGE_S:
            start_s = previous[0]
        else:
            self._emit_gap()
        self._pending_gap = (start_s, end_s, reason)

    def _emit_gap(self) -> None:
        if not (self._pending_gap and self._channels):
            return
        start_s, end_s = (
            samples_to_seconds(seconds_to_samples(time_s)) for time_s in self._pending_gap[:2]
        )
        reason, self._pending_gap = self._pending_gap[2], None
        for channel in self._channels.values():
            if reason == PAUSED:
                channel.emit_item(Skipped(channel.origin, start_s, end_s, reason))
            else:
                channel.emit_item(Gap(channel.origin, start_s, end_s, reason))

    def _take_items(self) -> list[ScorerInput]:
        items, self._items = self._items, []
        return items + [
            item for channel in self._channels.values() for item in channel.take_items()
        ]
