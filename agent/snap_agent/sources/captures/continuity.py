"""Decides whether one capture file continues another, as after rotation by tcpdump or dumpcap."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from snap_agent.sources.captures.pcap import Record, RecordParser
from snap_agent.sources.captures.protocols import TCP
from snap_agent.sources.captures.sdp import parse_sdp
from snap_agent.sources.captures.sip import parse_message
from snap_agent.sources.captures.transport import Decapsulator
from snap_agent.sources.rtp.packets import parse_packet

READ_BYTES = 1 << 16
PORT_BYTES = 2
EDGE_RECORDS = 300  # inspected at the start and at the end of a file
MAX_OVERLAP_S = 0.01  # timestamps from several receive queues are slightly out of order
MAX_SEAMLESS_GAP_S = 1.0  # files this close together need not share a call
MAX_GAP_S = 1800.0  # the longest hold

Key = str | bytes  # a Call-ID, a packed port, or an RTP flow with its SSRC


@dataclass(frozen=True)
class CaptureStart:
    """The first records of a file."""

    time_s: float
    is_new_call: bool  # they start a call, and continue none
    continued_keys: set[Key]  # of the calls that started before the file


@dataclass(frozen=True)
class CaptureEnd:
    """What a following file could continue."""

    time_s: float
    keys: set[Key]

    def is_continued_by(self, start: CaptureStart) -> bool:
        gap_s = start.time_s - self.time_s
        shares_call = not self.keys.isdisjoint(start.continued_keys)
        return -MAX_OVERLAP_S <= gap_s <= (MAX_GAP_S if shares_call else MAX_SEAMLESS_GAP_S)


def read_start(read: Callable[[int], bytes]) -> CaptureStart | None:
    """Return the start of the capture that `read` supplies, or None if it has no record."""
    parser, records = RecordParser(), list[Record]()
    while len(records) < EDGE_RECORDS and not parser.error_message and (chunk := read(READ_BYTES)):
        records += parser.parse_chunk(chunk)
    if not records:
        return None
    started_keys, continued_keys = _collect_keys(records[:EDGE_RECORDS])
    return CaptureStart(records[0][0], bool(started_keys) and not continued_keys, continued_keys)


def read_end(read: Callable[[int], bytes]) -> CaptureEnd | None:
    """Read a whole capture. Return None if it is damaged, so that nothing can be appended to it."""
    parser, signalling = RecordParser(), list[Record]()
    last_records: deque[Record] = deque(maxlen=EDGE_RECORDS)
    while not parser.error_message and (chunk := read(READ_BYTES)):
        records = parser.parse_chunk(chunk)
        signalling += (record for record in records if b"m=audio " in record[2])
        last_records += records
    if parser.error_message or parser.is_inside_record or not last_records:
        return None
    started_keys, continued_keys = _collect_keys([*signalling, *last_records])
    # Unrelated streams reuse ports, so a port is evidence only if SDP announced it.
    keys = started_keys | {key for key in continued_keys if len(key) > PORT_BYTES}
    return CaptureEnd(last_records[-1][0], keys)


def _collect_keys(records: Iterable[Record]) -> tuple[set[Key], set[Key]]:
    """Return the keys that an INVITE or SDP in `records` introduces, and the other keys in use."""
    decapsulator, started_keys, continued_keys = Decapsulator(), set[Key](), set[Key]()
    for _, link_type, frame in records:
        if not (transport := decapsulator.decapsulate_frame(link_type, frame)):
            continue
        protocol, flow, payload, _ = transport
        if protocol == TCP:
            payload = payload[4 * (int.from_bytes(payload[12:13]) >> 4) :]
        if message := parse_message(payload):
            if (message.method, message.status, message.to_tag) == ("INVITE", 0, ""):
                started_keys.add(message.call_id)
            elif message.call_id not in started_keys and message.method != "OPTIONS":
                continued_keys.add(message.call_id)
            started_keys.update(line.port for line in parse_sdp(message.body))
        elif protocol != TCP and parse_packet(payload):
            ports = flow[-4:-2], flow[-2:]
            if started_keys.isdisjoint(ports):
                continued_keys.update([*ports, flow + payload[8:12]])
    return started_keys, continued_keys
