"""Decodes the packets of one SSRC into an input buffer, and accounts for the rest."""

import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple, Protocol

from snap_agent.audio.payload_decoder import PayloadDecoder, PayloadFormat
from snap_agent.errors import InputError
from snap_agent.events import GapReason
from snap_agent.pipeline.segmentation.input_buffer import InputBuffer
from snap_agent.sources.rtp.encryption import detect_encryption
from snap_agent.sources.rtp.formats import (
    FIRST_DYNAMIC_TYPE,
    UnknownPayloadTypeError,
    detect_payload_format,
)
from snap_agent.sources.rtp.packets import (
    JITTER_BUFFER_PACKETS,
    MAX_DROPOUT,
    SEQUENCE_MASK,
    JitterBuffer,
    Packet,
    subtract_wrapped,
)
from snap_agent.sources.rtp.redundancy import split_redundant_packet

COMFORT_NOISE_TYPES = (13, 19)
DTMF_EVENT_BYTES, MAX_DTMF_EVENTS, MAX_DTMF_CODE = 4, 4, 16  # RFC 4733
MAX_KEEPALIVE_BYTES = 4
MIN_AUDIO_RUN_PACKETS = 3  # of an unknown type; fewer in a row are keep-alives (RFC 6263)
SAMPLE_PACKETS = 25  # inspected for encryption and codec before a payload type is decoded
DEFAULT_PACKET_S = 0.02
CLOCK_JITTER_S = 0.005  # real senders' timestamps are off by a tick or more
MAX_TIMESTAMP_JUMP_S = 600  # a larger jump is a new timestamp base, as after a transfer
MAX_CLOCK_SKEW_S = 0.5  # beyond this, the capture's clock overrides the RTP timestamps
NO_PAYLOAD_TYPE = -1
ENCRYPTED_MESSAGE = "the payload looks encrypted (SRTP); only plain RTP can be scored"
TRUNCATED_MESSAGE = "the snapshot length cut off the payload; capture again with tcpdump -s 0"


class RtpStreamHandler(Protocol):
    """Supplies the formats of a stream, and receives its audio and errors."""

    start_time_s: float | None  # capture time of the call's position 0; None for a socket

    def get_payload_format(self, packet: Packet) -> PayloadFormat | None:
        """Return None if `packet` is not audio. Raises InputError if it cannot be decoded."""

    def open_input_buffer(self, codec: str) -> InputBuffer:
        """Return the destination of the audio. Called before the first payload is decoded."""

    def report_error(self, message: str) -> None:
        """Called once for each distinct reason for which packets are not decoded."""


class StreamPosition(NamedTuple):
    """The last decoded packet of a stream, and its timing."""

    packet: Packet
    packet_s: float
    clock_rate: int

    def count_lost_packets(self, later: Packet) -> int:
        """Return how many packets were lost before `later`, however long the loss.

        Returns 0 unless the sequence number, the timestamp and the capture time all advanced
        consistently, which distinguishes a loss from a sender that restarted its numbering.
        """
        elapsed_s = subtract_wrapped(later.timestamp, self.packet.timestamp, 32) / self.clock_rate
        captured_s = later.capture_time_s - self.packet.capture_time_s
        if not math.isclose(elapsed_s, captured_s, rel_tol=0.5, abs_tol=MAX_CLOCK_SKEW_S):
            return 0
        expected_count = round(elapsed_s / self.packet_s) - 1
        lost_count = (later.sequence - self.packet.sequence - 1) & SEQUENCE_MASK
        if lost_count and lost_count == expected_count & SEQUENCE_MASK:
            return max(0, expected_count)  # the sequence number may have wrapped more than once
        return lost_count if lost_count <= 2 * expected_count else 0


class RtpStream:
    """Every packet is decoded, is not audio, is a duplicate, or is counted in a gap or an error."""

    def __init__(self, handler: RtpStreamHandler) -> None:
        self.packet_count = 0
        self.input_buffer: InputBuffer | None = None
        self.undecoded_counts: Counter[str] = Counter()  # packets, by error message
        self.redundancy_types: Collection[int] = ()  # payload types that carry RFC 2198
        self._handler, self._jitter_buffer = handler, JitterBuffer()
        self._sample: list[tuple[Packet, int]] = []
        self._sampled_types: set[int] = set()
        self._detected_formats: dict[int, PayloadFormat] = {}
        self._is_encrypted = False
        self._decoder: PayloadDecoder | None = None
        self._payload_type, self._clock_rate, self._ticks_per_sample = NO_PAYLOAD_TYPE, 8000, 1.0
        self._last_packet: Packet | None = None
        self._next_timestamp: int | None = None
        self._packet_s = DEFAULT_PACKET_S
        self._deadline_s = math.inf  # a packet captured later than this needs resynchronization
        self._lost_count = self._damaged_count = 0  # since the last decoded packet
        self._unknown_run: tuple[Packet, int] | None = None  # its last packet, and its length

    @property
    def position(self) -> StreamPosition | None:
        """None until a packet has been decoded."""
        packet = self._last_packet
        return StreamPosition(packet, self._packet_s, self._clock_rate) if packet else None

    def receive_packet(self, packet: Packet) -> None:
        """Accept the next packet in arrival order."""
        self.packet_count += 1
        for released, lost_count in self._jitter_buffer.push(packet):
            self._process_packet(released, lost_count)

    def record_loss(self, lost_count: int, packet_s: float) -> None:
        """Declare `lost_count` packets of `packet_s` seconds lost before the first packet."""
        self._lost_count, self._packet_s = lost_count, packet_s

    def flush(self) -> None:
        """Stop waiting for missing packets."""
        for released, lost_count in self._jitter_buffer.flush():
            self._process_packet(released, lost_count)

    def reset_payload_format(self, is_redefined: bool) -> None:
        """Call before the handler's formats change.

        With `is_redefined`, a payload type in use changes its codec or its encryption, so the
        buffered packets are decoded first.
        """
        if is_redefined:
            self._drain_packets()
            self._sampled_types.clear()
            self._is_encrypted = False
        self._payload_type = NO_PAYLOAD_TYPE

    def close(self) -> None:
        """Decode the buffered packets, and report trailing undecoded ones as a gap."""
        self._drain_packets()
        if self.input_buffer:
            self._skip_missing_audio(self.input_buffer, self._damaged_count * self._packet_s)

    def _drain_packets(self) -> None:
        self.flush()
        while self._sample:
            self._inspect_sample()

    def _expand_redundancy(self, packet: Packet, lost_count: int) -> list[tuple[Packet, int]]:
        """Return the primary block, preceded by the redundant blocks that replace lost packets."""
        *redundant, primary = split_redundant_packet(packet)
        if not (lost_count and redundant):
            return [(primary, lost_count)]
        # Only a contiguous run before the primary, so that the remaining loss is a single gap.
        recovered = [primary]
        packet_ticks = round(self._packet_s * self._clock_rate) if self._last_packet else None
        for block in reversed(redundant[-lost_count:]):
            step = recovered[0].timestamp - block.timestamp
            if not block.payload or step != (packet_ticks or step):
                break
            recovered.insert(0, block)
        first, *rest = recovered
        return [(first, lost_count - len(rest)), *((block, 0) for block in rest)]

    def _process_packet(self, packet: Packet, lost_count: int, is_expanded: bool = False) -> None:
        is_current_type = packet.payload_type == self._payload_type
        if not (is_current_type or is_expanded) and packet.payload_type in self.redundancy_types:
            for block, missing_count in self._expand_redundancy(packet, lost_count):
                self._process_packet(block, missing_count, is_expanded=True)
            return
        if self._sample or not (
            is_current_type
            or packet.payload_type in self._sampled_types
            or self._is_non_audio(packet)
        ):
            self._sample.append((packet, lost_count))
            if len(self._sample) == SAMPLE_PACKETS:
                self._inspect_sample()
            return
        self._lost_count += lost_count
        try:
            if is_current_type or self._select_format(packet):
                self._decode_packet(packet)
        except InputError as error:
            self._count_undecoded(str(error), 1)

    def _inspect_sample(self) -> None:
        """Detect the codec and the encryption of the sample's first type, then process it."""
        sample, self._sample = self._sample, []
        payload_type = sample[0][0].payload_type
        self._sampled_types.add(payload_type)
        packets = [
            packet
            for packet, _ in sample
            if packet.payload_type == payload_type and packet.payload and not packet.is_truncated
        ]
        payload_format = None
        try:
            payload_format = self._handler.get_payload_format(packets[0]) if packets else None
        except UnknownPayloadTypeError:
            if detected := detect_payload_format(packets):
                self._detected_formats[payload_type] = detected
        except InputError:
            pass  # _select_format counts it for each packet
        if payload_format:
            payload_format = payload_format.resolve_frame_mode(packets[0].payload)
            decoder = PayloadDecoder(payload_format)
            clock_rate = round(payload_format.sample_rate * _get_ticks_per_sample(decoder))
            if detect_encryption(packets, decoder, clock_rate):
                self._is_encrypted, self._payload_type = True, NO_PAYLOAD_TYPE
        for packet, lost_count in sample:
            self._process_packet(packet, lost_count, is_expanded=True)

    def _is_non_audio(self, packet: Packet) -> bool:
        """Return whether `packet` is comfort noise, DTMF or empty, whatever SDP says."""
        if packet.payload_type in COMFORT_NOISE_TYPES:
            return True
        if packet.is_truncated:
            return False
        event_count, remainder = divmod(len(packet.payload), DTMF_EVENT_BYTES)
        if remainder or event_count > MAX_DTMF_EVENTS:
            return False
        return not event_count or (
            packet.payload_type >= FIRST_DYNAMIC_TYPE
            and (event_count == 1 or max(packet.payload[::DTMF_EVENT_BYTES]) <= MAX_DTMF_CODE)
        )

    def _select_format(self, packet: Packet) -> bool:
        """Switch the decoder to the type of `packet`. Return whether `packet` is to be decoded."""
        if self._is_non_audio(packet):
            return False
        try:
            payload_format = self._handler.get_payload_format(packet)
        except InputError as error:
            payload_format = self._detected_formats.get(packet.payload_type)
            if payload_format is None:
                self._count_undecoded(str(error), self._extend_unknown_run(packet))
        if payload_format is None:
            return False
        if self._is_encrypted:
            raise InputError(ENCRYPTED_MESSAGE)
        payload_format = payload_format.resolve_frame_mode(packet.payload)
        if self._decoder is None or self._decoder.format != payload_format:
            self._decoder = PayloadDecoder(payload_format)
            self._ticks_per_sample = _get_ticks_per_sample(self._decoder)
            clock_rate = round(payload_format.sample_rate * self._ticks_per_sample)
            if clock_rate != self._clock_rate:
                self._clock_rate, self._next_timestamp = clock_rate, None
        self._payload_type = packet.payload_type
        return True

    def _extend_unknown_run(self, packet: Packet) -> int:
        """Return how many packets without a format `packet` shows to be audio, not keep-alives."""
        if len(packet.payload) <= MAX_KEEPALIVE_BYTES and not packet.is_truncated:
            return 0
        previous, length = self._unknown_run or (packet, 0)
        is_adjacent = (
            abs(subtract_wrapped(packet.sequence, previous.sequence, 16)) <= JITTER_BUFFER_PACKETS
            and packet.capture_time_s - previous.capture_time_s <= MAX_CLOCK_SKEW_S
        )
        length = length + 1 if is_adjacent or length >= MIN_AUDIO_RUN_PACKETS else 1
        self._unknown_run = packet, length
        return length if length == MIN_AUDIO_RUN_PACKETS else int(length > MIN_AUDIO_RUN_PACKETS)

    def _count_undecoded(self, message: str, packet_count: int) -> None:
        if packet_count:
            if message not in self.undecoded_counts:
                self._handler.report_error(message)
            self.undecoded_counts[message] += packet_count
            self._damaged_count += packet_count

    def _decode_packet(self, packet: Packet) -> None:
        decoder, payload, buffer = self._decoder, packet.payload, self.input_buffer
        if packet.is_truncated:
            raise InputError(TRUNCATED_MESSAGE)
        if not (payload and decoder):
            return
        if len(payload) % decoder.unit_bytes:
            if len(payload) == 1:  # a keep-alive; no codec with larger units has such a frame
                return
            payload = decoder.extract_speech_frames(payload)
        if buffer is None:
            buffer = self.input_buffer = self._handler.open_input_buffer(decoder.codec_name)
        if (
            packet.timestamp != self._next_timestamp
            or packet.capture_time_s > self._deadline_s
            or self._lost_count
            or self._damaged_count
        ):
            self._resynchronize_position(buffer, packet)
        ticks = round(buffer.push_payload(decoder, payload) * self._ticks_per_sample)
        self._next_timestamp, self._last_packet = packet.timestamp + ticks, packet
        if ticks:
            self._packet_s = ticks / self._clock_rate
            self._deadline_s += self._packet_s

    def _resynchronize_position(self, buffer: InputBuffer, packet: Packet) -> None:
        """Advance `buffer` to the start of `packet`, through gaps and then silence."""
        skipped_s, start_time_s = 0.0, self._handler.start_time_s
        if self._next_timestamp is not None:
            ticks = subtract_wrapped(packet.timestamp, self._next_timestamp, 32)
            if CLOCK_JITTER_S < ticks / self._clock_rate <= MAX_TIMESTAMP_JUMP_S:
                skipped_s = ticks / self._clock_rate
        if start_time_s is not None:
            position = self.position
            if position and (dropout := position.count_lost_packets(packet)) >= MAX_DROPOUT:
                self._lost_count = max(self._lost_count, dropout - self._damaged_count)
            lag_s = packet.capture_time_s - start_time_s - buffer.position_s
            if self._next_timestamp is None or abs(lag_s - skipped_s) > MAX_CLOCK_SKEW_S:
                # Missing audio is a gap even if the capture's clock did not advance.
                missing_s = (self._lost_count + self._damaged_count) * self._packet_s
                skipped_s = max(lag_s, min(skipped_s, missing_s))
        # The time that missing packets do not account for is silence suppression.
        silence_s = skipped_s - self._skip_missing_audio(buffer, skipped_s)
        if silence_s > CLOCK_JITTER_S:
            buffer.skip_audio(silence_s, None)
        if start_time_s is not None:
            self._deadline_s = start_time_s + buffer.position_s + MAX_CLOCK_SKEW_S

    def _skip_missing_audio(self, buffer: InputBuffer, max_duration_s: float) -> float:
        """Report the damaged and the lost packets as gaps. Return their total duration."""
        damaged_s = min(max_duration_s, self._damaged_count * self._packet_s)
        lost_s = min(max_duration_s - damaged_s, self._lost_count * self._packet_s)
        for duration_s, reason in (
            (damaged_s, GapReason.DAMAGED_AUDIO),
            (lost_s, GapReason.PACKET_LOSS),
        ):
            if duration_s > CLOCK_JITTER_S:
                buffer.skip_audio(duration_s, reason)
        buffer.lost_packets = (buffer.lost_packets or 0) + self._lost_count
        self._lost_count = self._damaged_count = 0
        self._unknown_run = None
        return damaged_s + lost_s


def _get_ticks_per_sample(decoder: PayloadDecoder) -> float:
    """Return 0.5 for G.722, whose RTP clock is half its sample rate (RFC 3551, 4.5.2), else 1."""
    return 0.5 if decoder.codec_name.endswith("g722") else 1.0
