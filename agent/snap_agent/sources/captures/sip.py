"""SIP messages (RFC 3261): the headers that identify a dialog, and framing over TCP."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from snap_agent.sources.rtp.packets import subtract_wrapped

START_LINE = re.compile(rb"(\r\n)*(SIP/2\.0 \d{3}\b|[A-Z]{3,12} \S{1,2000} SIP/2\.0\r?\n)")
_HEADERS_END = re.compile(rb"\r?\n\r?\n")
_LENGTH = re.compile(rb"^(?:content-length|l)[ \t]*:[ \t]*(\d{1,9})", re.IGNORECASE | re.MULTILINE)
_COMPACT_HEADERS = {"i": "call-id", "f": "from", "t": "to", "v": "via"}
MAX_NAME_LENGTH = 200
MAX_MESSAGE_BYTES = 1 << 17
MAX_CONNECTIONS, MAX_OUT_OF_ORDER_SEGMENTS = 1024, 8


@dataclass(frozen=True)
class Message:
    method: str  # for a response, that of its request
    status: int  # 0 for a request
    call_id: str
    cseq: str  # the number only
    branch: str  # of the top Via
    from_user: str
    from_tag: str
    to_user: str
    to_tag: str
    body: str


def parse_message(content: bytes) -> Message | None:
    """Return the SIP message in `content`, or None if it is not SIP or has no Call-ID."""
    if not START_LINE.match(content):
        return None
    head, body = [*_HEADERS_END.split(content.lstrip(), 1), b""][:2]
    start_line, *lines = re.sub(r"\r?\n[ \t]+", " ", head.decode(errors="replace")).split("\n")
    headers: dict[str, str] = {}
    for name, _, value in (line.partition(":") for line in lines):
        headers.setdefault(_COMPACT_HEADERS.get(name := name.strip().lower(), name), value.strip())
    if not headers.get("call-id"):
        return None
    cseq = headers.get("cseq", "").split() or ["", start_line.split()[0]]
    from_header, to_header = headers.get("from", ""), headers.get("to", "")
    return Message(
        method=cseq[-1].upper(),
        status=int(start_line[8:11]) if start_line.startswith("SIP/2.0") else 0,
        call_id=headers["call-id"][:MAX_NAME_LENGTH],
        cseq=cseq[0],
        branch=_get_parameter(headers.get("via", ""), "branch"),
        from_user=parse_user(from_header),
        from_tag=_get_parameter(from_header, "tag"),
        to_user=parse_user(to_header),
        to_tag=_get_parameter(to_header, "tag"),
        body=body.decode(errors="replace"),
    )


def parse_user(address: str) -> str:
    """Return the user part of the URI in `address`, never the display name; "" if none."""
    target = address[address.rfind("<") + 1 :]
    uri = re.match(r"\s*(?:sips?|tel):([^@;>:\s]*)", target, re.IGNORECASE)
    return unquote(uri[1])[:MAX_NAME_LENGTH] if uri else ""


def _get_parameter(header: str, name: str) -> str:
    match = re.search(rf";\s*{name}\s*=\s*([^;,>\s]+)", header, re.IGNORECASE)
    return match[1] if match else ""


@dataclass
class _Connection:
    next_sequence: int
    buffer: bytes = b""
    out_of_order: dict[int, bytes] = field(default_factory=dict)

    def get_distance(self, sequence: int) -> int:
        return subtract_wrapped(sequence, self.next_sequence, 32)

    def add_segment(self, sequence: int, data: bytes) -> None:
        self.out_of_order[sequence] = data
        for pending in sorted(self.out_of_order, key=self.get_distance):
            is_full = len(self.out_of_order) > MAX_OUT_OF_ORDER_SEGMENTS
            if is_full and self.get_distance(pending) > 0:
                self.next_sequence, self.buffer = pending, b""
            if (distance := self.get_distance(pending)) <= 0:
                new_data = self.out_of_order.pop(pending)[-distance:]
                self.buffer += new_data
                self.next_sequence += len(new_data)

    def take_messages(self) -> list[bytes]:
        messages = []
        while end := _HEADERS_END.search(buffer := self.buffer.lstrip(b"\r\n")):
            length = _LENGTH.search(buffer, 0, end.start())
            size = end.end() + (int(length[1]) if length else 0)
            if size > len(buffer):
                break
            messages.append(buffer[:size])
            self.buffer = buffer[size:]
        self.buffer = buffer if len(buffer) <= MAX_MESSAGE_BYTES else b""
        return messages


class TcpReassembler:
    """Reassembles only the connections in which a SIP message has started."""

    def __init__(self) -> None:
        self._connections: dict[bytes, _Connection] = {}

    def receive_segment(self, flow: bytes, segment: bytes) -> list[bytes]:
        """Return the messages that `segment`, with its TCP header, completes."""
        if len(segment) < 20 or len(segment) <= (start := 4 * (segment[12] >> 4)):
            return []
        connection, starts_message = self._connections.get(flow), START_LINE.match(segment, start)
        if not (connection or starts_message):
            return []
        sequence = int.from_bytes(segment[4:8])
        is_distant = connection and abs(connection.get_distance(sequence)) > MAX_MESSAGE_BYTES
        # With no partial message buffered, one that follows a lost segment need not wait for it.
        if not connection or (starts_message and (is_distant or not connection.buffer)):
            out_of_order = connection.out_of_order if connection else {}
            connection = self._connections[flow] = _Connection(sequence, out_of_order=out_of_order)
            if len(self._connections) > MAX_CONNECTIONS:
                del self._connections[next(iter(self._connections))]
        connection.add_segment(sequence, segment[start:])
        return connection.take_messages()
