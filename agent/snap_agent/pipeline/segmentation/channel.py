"""Per-channel state of a segmenter."""

from snap_agent.events import Origin, Skipped, Start
from snap_agent.pipeline.items import Block, ScorerInput, Speech
from snap_agent.pipeline.segmentation.echo_prompt_filter import EchoPromptFilter
from snap_agent.pipeline.segmentation.gate import SpeechGate
from snap_agent.units import samples_to_seconds


class ChannelState:
    """Gates one channel's filtered audio, and buffers the resulting scorer items."""

    def __init__(
        self, start: Start, gate: SpeechGate, position: int, audio_filter: EchoPromptFilter
    ) -> None:
        self.origin: Origin = start.origin
        self._filter, self.gate = audio_filter, gate
        self.is_started = self.was_duplicate = False
        # Buffered until `is_started`, so that a duplicate channel emits nothing.
        self._items: list[ScorerInput] = [start]
        self._position = position
        self._prompt: tuple[str, int] | None = None  # (name, start sample) of the current prompt

    def emit_item(self, item: ScorerInput) -> None:
        self._items.append(item)

    def gate_filtered_audio(self, is_last: bool = False) -> None:
        """Pass the filter's output through the speech gate; `is_last` flushes both."""
        for chunk in self._filter.drain_output(is_last):
            if chunk.prompt != (self._prompt and self._prompt[0]):
                self._end_prompt()
                self._prompt = (chunk.prompt, self._position) if chunk.prompt else None
            if chunk.samples is None:
                self.gate.skip_samples(chunk.sample_count, ends_speech=chunk.is_excluded)
            else:
                self._emit_blocks(self.gate.push(chunk.samples))
            self._position += chunk.sample_count
        if is_last:
            self._end_prompt()
            self._emit_blocks(self.gate.close())

    def take_items(self) -> list[ScorerInput]:
        """Return and clear the buffered items, or return [] if the stream has not started."""
        if not self.is_started:
            return []
        items, self._items = self._items, []
        return items

    def _emit_blocks(self, blocks: list[Block]) -> None:
        self.is_started |= bool(blocks)
        self._items += [Speech(self.origin, block) for block in blocks]

    def _end_prompt(self) -> None:
        if self._prompt:
            (name, start), self._prompt = self._prompt, None
            span = samples_to_seconds(start), samples_to_seconds(self._position)
            self.emit_item(Skipped(self.origin, *span, "known prompt", name))
            self.is_started = True
