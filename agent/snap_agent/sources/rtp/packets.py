"""RTP (RFC 3550) without I/O: header parsing, reordering and source validation."""

import struct
from collections import deque

from msgspec import Struct

HEADER = struct.Struct("!BBHII")
RTCP_TYPES = range(192, 224)  # second byte of RTCP that shares the RTP port (RFC 5761)
SEQUENCE_MASK = 0xFFFF
JITTER_BUFFER_PACKETS = 10  # 200 ms of 20 ms packets
MAX_DROPOUT = 3000  # RFC 3550, A.1: a larger sequence jump is a discontinuity
MAX_MISORDER = 100
MAX_LATE_TICKS = 200_000  # MAX_MISORDER packets of 40 ms at 48 kHz
MAX_PROBATION_SOURCES = 4096
MAX_PROBATION_PACKETS = 16  # retained for each source


class Packet(Struct, frozen=True, gc=False):  # a dataclass is ten times slower to construct
    payload_type: int
    sequence: int
    timestamp: int
    ssrc: int
    payload: bytes
    capture_time_s: float = 0.0
    is_truncated: bool = False  # by a capture's snapshot length


def parse_packet(
    datagram: bytes, capture_time_s: float = 0.0, is_truncated: bool = False
) -> Packet | None:
    """Return the RTP packet in `datagram`, or None for RTCP and any other protocol."""
    if len(datagram) < HEADER.size:
        return None
    flags, payload_type, sequence, timestamp, ssrc = HEADER.unpack_from(datagram)
    if flags >> 6 != 2 or payload_type in RTCP_TYPES:
        return None
    if flags == 0x80:
        payload = datagram[12:]
    else:
        start = HEADER.size + 4 * (flags & 0x0F)
        if flags & 0x10:  # a header extension, with its length in 32-bit words
            start += 4 + 4 * int.from_bytes(datagram[start + 2 : start + 4], "big")
        if start > len(datagram) and not is_truncated:
            return None
        end = len(datagram) - (datagram[-1] if flags & 0x20 else 0)
        # SRTP encrypts the padding count, and the stream must still be reported.
        payload = datagram[start : end if end >= start else None]
    return Packet(
        payload_type & 0x7F, sequence, timestamp, ssrc, payload, capture_time_s, is_truncated
    )


def subtract_wrapped(value: int, reference: int, bits: int) -> int:
    """Return the signed difference `value - reference` of two `bits`-wide counters that wrap."""
    half_range = 1 << (bits - 1)
    return (value - reference + half_range) % (2 * half_range) - half_range


class JitterBuffer:
    """Outputs packets in sequence order, each with the count of packets lost just before it."""

    def __init__(self) -> None:
        self._buffered: dict[int, Packet] = {}
        self._next_sequence: int | None = None
        self._released: deque[Packet] = deque(maxlen=MAX_MISORDER)

    def push(self, packet: Packet) -> list[tuple[Packet, int]]:
        """Add `packet`, and return the packets that are now in order. Drops duplicates."""
        if packet.sequence == self._next_sequence and not self._buffered:
            self._next_sequence = (packet.sequence + 1) & SEQUENCE_MASK
            self._released.append(packet)
            return [(packet, 0)]
        released = []
        if self._next_sequence is not None:
            distance = subtract_wrapped(packet.sequence, self._next_sequence, 16)
            if -MAX_MISORDER <= distance < 0 and self._is_late(packet):
                return []
            if not 0 <= distance < MAX_DROPOUT:
                released, self._next_sequence = self.flush(), None
                self._released.clear()
        self._buffered[packet.sequence] = packet
        return released + self._release_packets(JITTER_BUFFER_PACKETS)

    def flush(self) -> list[tuple[Packet, int]]:
        """Return every buffered packet, counting the missing ones as lost."""
        return self._release_packets(0)

    def _is_late(self, packet: Packet) -> bool:
        """Return False if the sender restarted at a slightly lower sequence number instead."""
        if previous := [other for other in self._released if other.sequence == packet.sequence]:
            return any(
                (other.timestamp, other.payload) == (packet.timestamp, packet.payload)
                for other in previous
            )
        age_ticks = subtract_wrapped(self._released[-1].timestamp, packet.timestamp, 32)
        return 0 <= age_ticks <= MAX_LATE_TICKS

    def _release_packets(self, max_buffered: int) -> list[tuple[Packet, int]]:
        released = []
        while self._next_sequence in self._buffered or len(self._buffered) > max_buffered:
            expected = self._next_sequence
            base = next(iter(self._buffered)) if expected is None else expected
            distance, sequence = min(
                (subtract_wrapped(sequence, base, 16), sequence) for sequence in self._buffered
            )
            self._released.append(packet := self._buffered.pop(sequence))
            # A distance outside this range is a discontinuity, whose loss count is unknown here.
            is_loss = expected is not None and 0 < distance < MAX_DROPOUT
            released.append((packet, distance if is_loss else 0))
            self._next_sequence = (sequence + 1) & SEQUENCE_MASK
        return released


class SourceProbation:
    """RFC 3550, A.1. A quarter of random datagrams parse as RTP, so one packet proves nothing."""

    def __init__(self, min_sequential: int) -> None:
        self._min_sequential = min_sequential
        # By source: its packets, and the length of the latest run of close sequence numbers.
        self._sources: dict[object, tuple[list[Packet], int]] = {}

    def validate_source(self, source: object, packet: Packet) -> list[Packet]:
        """Return the packets of `source` once `min_sequential` are in sequence, and [] before."""
        packets, run_length = self._sources.pop(source, ([], 1))
        if packets:
            distance = abs(subtract_wrapped(packet.sequence, packets[-1].sequence, 16))
            # A distance of 0 is a duplicate from a mirror port.
            run_length = 1 if distance > JITTER_BUFFER_PACKETS else run_length + bool(distance)
        packets = [*packets[1 - MAX_PROBATION_PACKETS :], packet]
        if run_length >= self._min_sequential:
            return packets
        self._sources[source] = packets, run_length
        if len(self._sources) > MAX_PROBATION_SOURCES:
            del self._sources[next(iter(self._sources))]
        return []
