"""Decapsulates a captured frame, through link layers, IP and tunnels, to its UDP or TCP payload."""

import re
import struct
from collections import Counter
from ipaddress import ip_address

from snap_agent.sources.captures import protocols
from snap_agent.sources.captures.protocols import (
    BRIDGED_ETHERNET,
    IPV4,
    IPV6,
    LINK_ETHERNET,
    TCP,
    UDP,
)

MAX_LAYERS = 32
MAX_FRAGMENTED_DATAGRAMS, MAX_FRAGMENTS = 256, 64
MAX_UNKNOWN_HEADER_BYTES = 128  # searched for an IP header after an unknown encapsulation
MAX_TRAILER_BYTES = 24  # Ethernet padding and frame check sequence after an inner IP packet
MAX_PROTOCOL_NAMES = 32
INCOMPLETE_DATAGRAM = "IP fragments of incomplete datagrams"
TRUNCATED_HEADERS = "truncated or malformed headers (capture with tcpdump -s 0)"
STUN_COOKIE, STUN_DATA_ATTRIBUTE = b"\x21\x12\xa4\x42", 0x13
SNAP_HEADER = b"\xaa\xaa\x03\0\0\0"
_RTP_OR_RTCP = re.compile(rb"[\x80\x81\x90\x91\xa0\xb0]|[\x80-\xbf][\xc0-\xdf]")
# The protocol field, TCP or UDP, of an IPv4 or an IPv6 header.
_IP_PROTOCOL_FIELD = re.compile(rb"[\x06\x11](?:(?<=\x45.{9})|(?<=[\x60-\x6f].{6}))", re.DOTALL)
# Of an untagged Ethernet frame: the EtherType and the first byte of IPv4, the total length, the
# fragment field, the protocol, the addresses and ports, and the first byte of a UDP payload.
_COMMON_HEADERS = struct.Struct("!12x3sxH2xHxB2x12s4xB")

# UDP or TCP; the flow (both addresses, then both ports); the UDP payload or the whole TCP
# segment; and whether the snapshot length truncated it.
TransportPayload = tuple[int, bytes, bytes, bool]


class _UndecodedError(Exception):
    """The frame may hold media in a protocol that is not decoded. The argument names it."""


def split_endpoints(flow: bytes) -> tuple[bytes, bytes]:
    """Return the source and the destination of `flow`, each a packed address and port."""
    size = (len(flow) - 4) // 2
    return flow[:size] + flow[-4:-2], flow[size:-4] + flow[-2:]


def format_endpoint(endpoint: bytes) -> str:
    """Return a packed address and port as text, such as "[2001:db8::1]:5004"."""
    address, port = ip_address(endpoint[:-2]), int.from_bytes(endpoint[-2:])
    return f"[{address}]:{port}" if address.version == 6 else f"{address}:{port}"


class Decapsulator:
    """Each frame yields a payload, matches a non-media protocol, or is in `undecoded_counts`.

    The private methods return None only for a protocol that is known to carry no media, or for
    a fragment that is buffered. Every other frame raises `_UndecodedError`.
    """

    def __init__(self) -> None:
        self.undecoded_counts: Counter[str] = Counter()  # frames, by protocol name
        self._fragments: dict[bytes, dict[int, tuple[bytes, bool]]] = {}
        self._reassembled: dict[bytes, dict[int, tuple[bytes, bool]]] = {}

    def decapsulate_frame(self, link_type: int, frame: bytes) -> TransportPayload | None:
        """Return the innermost UDP or TCP payload of `frame`, or None if it has none."""
        try:
            if link_type == LINK_ETHERNET and (size := len(frame)) > 42:
                prefix, length, fragment, protocol, flow, first = _COMMON_HEADERS.unpack_from(frame)
                if prefix == b"\x08\x00\x45" and not fragment & 0x3FFF and length > 28:
                    end = 14 + length
                    if protocol == UDP and first == 0x80:
                        return UDP, flow, frame[42:end], end > size
                    if protocol == UDP:
                        return self._decode_udp(flow, frame[42:end], end > size, 0)
                    if protocol == TCP:
                        return TCP, flow, frame[34:end], end > size
            return self._decode_link(link_type, frame)
        except _UndecodedError as error:
            self.count_undecoded(str(error))
        except (IndexError, struct.error):
            self.count_undecoded(TRUNCATED_HEADERS)
        return None

    def count_undecoded(self, protocol_name: str, frame_count: int = 1) -> None:
        """Add to `undecoded_counts`, which holds at most MAX_PROTOCOL_NAMES distinct names."""
        counts = self.undecoded_counts
        is_full = protocol_name not in counts and len(counts) >= MAX_PROTOCOL_NAMES
        counts["other protocols" if is_full else protocol_name] += frame_count

    def close(self) -> None:
        """Count the fragments that are still buffered as undecoded."""
        for key in list(self._fragments):
            self._discard_fragments(key)

    def _decode_link(self, link_type: int, frame: bytes) -> TransportPayload | None:
        if offsets := protocols.ETHERTYPE_LINKS.get(link_type):
            return self._decode_ethertype(_read_uint16(frame, offsets[0]), frame, offsets[1], 0)
        if link_type in protocols.IP_LINKS:
            return self._decode_ip(frame, protocols.IP_LINKS[link_type], 0)
        if link_type in protocols.PPP_LINKS:
            return self._decode_ppp(frame, 0, 0)
        name = protocols.LINK_NAMES.get(link_type, "unknown")
        return self._decode_unknown(f"link type {link_type} ({name})", frame, 0, 0)

    def _decode_ethertype(
        self, ethertype: int, frame: bytes, offset: int, depth: int
    ) -> TransportPayload | None:
        """Decode the layer of type `ethertype` at `offset`, which is inside `depth` others."""
        if (depth := depth + 1) > MAX_LAYERS:
            raise _UndecodedError(f"encapsulations nested over {MAX_LAYERS} deep")
        if ethertype in (IPV4, IPV6):
            return self._decode_ip(frame, offset, depth)
        if tag_bytes := 12 if ethertype == BRIDGED_ETHERNET else protocols.TAG_BYTES.get(ethertype):
            offset += tag_bytes
            return self._decode_ethertype(_read_uint16(frame, offset), frame, offset + 2, depth)
        if ethertype in protocols.NON_MEDIA_ETHERTYPES:
            return None
        if ethertype <= protocols.MAX_LLC_LENGTH:
            if not frame.startswith(SNAP_HEADER, offset):
                return None  # STP, CDP, IS-IS and other control protocols
            return self._decode_ethertype(_read_uint16(frame, offset + 6), frame, offset + 8, depth)
        if ethertype in protocols.MPLS_TYPES:
            return self._decode_mpls(frame, offset, depth)
        if ethertype in (protocols.PPPOE, protocols.PPP):
            return self._decode_ppp(frame, offset + 6 * (ethertype == protocols.PPPOE), depth)
        name = protocols.ETHERTYPE_NAMES.get(ethertype, "unknown")
        return self._decode_unknown(f"EtherType 0x{ethertype:04x} ({name})", frame, offset, depth)

    def _decode_unknown(
        self, name: str, frame: bytes, offset: int, depth: int
    ) -> TransportPayload | None:
        """Decode an IP packet that follows the header of protocol `name`, whatever its layout."""
        if (ip_offset := _find_ip_header(frame, offset, len(frame))) is None:
            raise _UndecodedError(name)
        return self._decode_ethertype(IPV4, frame, ip_offset, depth)

    def _decode_mpls(self, frame: bytes, offset: int, depth: int) -> TransportPayload | None:
        """MPLS does not name its payload: IP, or Ethernet with or without a control word."""
        while not frame[offset + 2] & 1:  # the bottom-of-stack bit
            offset += 4
        offset += 4
        version = frame[offset] >> 4
        if not _is_ip_packet(frame, offset, len(frame)):
            for start in (offset + 4, offset) if version == 0 else (offset,):
                ethertype = int.from_bytes(frame[start + 12 : start + 14])
                if ethertype in _PSEUDOWIRE_ETHERTYPES:
                    return self._decode_ethertype(BRIDGED_ETHERNET, frame, start, depth)
        if version in (4, 6):
            return self._decode_ip(frame, offset, depth)
        if version == 1:  # the associated channel, for OAM (RFC 4385)
            return None
        return self._decode_unknown("MPLS with an unknown payload", frame, offset, depth)

    def _decode_ppp(self, frame: bytes, offset: int, depth: int) -> TransportPayload | None:
        offset += 2 * frame.startswith(b"\xff\x03", offset)
        size = 1 if frame[offset] & 1 else 2  # the protocol field may be compressed
        protocol = int.from_bytes(frame[offset : offset + size])
        if protocol >= protocols.PPP_FIRST_CONTROL:
            return None
        if ethertype := protocols.PPP_PROTOCOLS.get(protocol):
            return self._decode_ethertype(ethertype, frame, offset + size, depth)
        return self._decode_unknown(f"PPP protocol 0x{protocol:04x}", frame, offset, depth)

    def _decode_ip(self, frame: bytes, offset: int, depth: int) -> TransportPayload | None:
        fragment = None  # identification, offset in bytes, and whether more follow
        if (version := frame[offset] >> 4) == 4:
            protocol, addresses = frame[offset + 9], frame[offset + 12 : offset + 20]
            start = offset + 4 * (frame[offset] & 15)
            # With segmentation offload, the total length is 0.
            end = offset + ((frame[offset + 2] << 8 | frame[offset + 3]) or len(frame) - offset)
            if field := (frame[offset + 6] & 0x3F) << 8 | frame[offset + 7]:
                fragment = frame[offset + 4 : offset + 6], 8 * (field & 0x1FFF), field > 0x1FFF
        elif version == 6:
            protocol, addresses = frame[offset + 6], frame[offset + 8 : offset + 40]
            start = offset + 40
            end = start + (_read_uint16(frame, offset + 4) or len(frame) - start)
            while protocol in protocols.IPV6_OPTION_HEADERS:
                protocol, start = frame[start], start + 8 + 8 * frame[start + 1]
            if protocol == protocols.IPV6_FRAGMENT:
                protocol, field, identification = struct.unpack_from("!BxH4s", frame, start)
                fragment, start = (identification, field & ~7, bool(field & 1)), start + 8
        else:
            raise _UndecodedError(f"IP version {version}")
        if fragment and protocol not in protocols.NON_MEDIA_IP_PROTOCOLS:
            if end > len(frame):
                raise _UndecodedError(TRUNCATED_HEADERS)
            key = addresses + fragment[0] + bytes([protocol])
            if not (frame := self._reassemble_datagram(key, frame[start:end], *fragment[1:])):
                return None
            start, end = 0, len(frame)
        while protocol == protocols.AUTHENTICATION_HEADER:
            protocol, start = frame[start], start + 8 + 4 * frame[start + 1]
        if protocol == UDP:
            flow, payload = addresses + frame[start : start + 4], frame[start + 8 : end]
            if payload and payload[0] == 0x80:  # RTP, the common case
                return UDP, flow, payload, end > len(frame)
            if not payload and end != start + 8:
                raise _UndecodedError(TRUNCATED_HEADERS)
            return self._decode_udp(flow, payload, end > len(frame), depth)
        if protocol == TCP:
            return TCP, addresses + frame[start : start + 4], frame[start:end], end > len(frame)
        return self._decode_ip_tunnel(protocol, frame[start:end], depth)

    def _decode_ip_tunnel(self, protocol: int, body: bytes, depth: int) -> TransportPayload | None:
        if protocol in protocols.NON_MEDIA_IP_PROTOCOLS:
            return None
        if protocol == protocols.GRE:
            return self._decode_gre(body, depth)
        if protocol == protocols.ETHERIP:
            return self._decode_ethertype(BRIDGED_ETHERNET, body, 2, depth)
        if ethertype := protocols.IP_TUNNELS.get(protocol):
            return self._decode_ethertype(ethertype, body, 0, depth)
        name = protocols.IP_PROTOCOL_NAMES.get(protocol, f"IP protocol {protocol}")
        return self._decode_unknown(name, body, 0, depth)

    def _decode_gre(self, body: bytes, depth: int) -> TransportPayload | None:
        """GRE (RFC 2890), PPTP's version 1 (RFC 2637), and ERSPAN (draft-foschiano-erspan)."""
        flags, ethertype = struct.unpack_from("!HH", body)
        # The checksum, key, sequence number and acknowledgment number take 4 bytes each.
        offset = 4 + 4 * (flags & 0xB080).bit_count()
        if offset == len(body) and ethertype in (0, protocols.PPP):
            return None  # a keep-alive or an acknowledgment
        if ethertype == protocols.ERSPAN_1_OR_2:  # only type II has a sequence number and a header
            ethertype, offset = BRIDGED_ETHERNET, offset + 8 * bool(flags & 0x1000)
        elif ethertype == protocols.ERSPAN_3:
            field = _read_uint16(body, offset + 10)
            frame_type, has_subheader = field >> 10 & 0x1F, field & 1
            ethertype = IPV4 if frame_type == 2 else BRIDGED_ETHERNET
            offset += 12 + 8 * has_subheader
        elif ethertype <= protocols.MAX_LLC_LENGTH:
            return self._decode_unknown(f"GRE protocol 0x{ethertype:04x}", body, offset, depth)
        return self._decode_ethertype(ethertype, body, offset, depth)

    def _decode_udp(
        self, flow: bytes, payload: bytes, is_truncated: bool, depth: int
    ) -> TransportPayload | None:
        """Decode a tunnel. Its header must match too, because RTP may use a tunnel's port."""
        if len(payload) < 8 or _RTP_OR_RTCP.match(payload):
            return UDP, flow, payload, is_truncated
        ports = struct.unpack_from("!HH", flow, len(flow) - 4)
        if (relayed := _unwrap_turn(payload)) is not None:
            return UDP, flow, relayed, is_truncated
        if ports[1] in protocols.TUNNEL_PORTS:
            if ports[1] == protocols.GRE_PORT and not payload[1]:
                return self._decode_gre(payload, depth)
            if tunnel := _parse_tunnel_header(ports[1], payload):
                return self._decode_ethertype(tunnel[0], payload, tunnel[1], depth)
        # L2TP, CAPWAP, VXLAN on another port, and vendors' mirroring formats.
        if (ip_offset := _find_ip_header(payload, 0, len(payload))) is not None:
            return self._decode_ethertype(IPV4, payload, ip_offset, depth)
        if payload[:4] == b"\x04\0\0\0" and len(payload) > 32 and not len(payload) % 16:
            raise _UndecodedError("WireGuard (encrypted)")
        for port in ports:
            # IKE starts with 4 zero bytes (RFC 3948), and SIP may come from any port.
            if (name := protocols.UNDECODED_PORT_NAMES.get(port)) and not (
                payload.startswith(b"\0\0\0\0") or b"SIP/2.0" in payload
            ):
                raise _UndecodedError(name)
        return UDP, flow, payload, is_truncated

    def _reassemble_datagram(self, key: bytes, data: bytes, offset: int, has_more: bool) -> bytes:
        """Buffer one fragment. Return the datagram once it is complete, and b"" before."""
        is_duplicate = self._reassembled.get(key, {}).get(offset) == (data, has_more)
        if is_duplicate and key not in self._fragments:
            return b""  # from a mirror port
        fragments = self._fragments.setdefault(key, {})
        fragments[offset] = data, has_more
        datagram = b""
        while len(datagram) in fragments and fragments[len(datagram)][0]:
            data, has_more = fragments[len(datagram)]
            datagram += data
            if not has_more:
                self._reassembled[key] = self._fragments.pop(key)
                if len(self._reassembled) > MAX_FRAGMENTED_DATAGRAMS:
                    del self._reassembled[next(iter(self._reassembled))]
                return datagram
        if len(fragments) > MAX_FRAGMENTS:
            self._discard_fragments(key)
        elif len(self._fragments) > MAX_FRAGMENTED_DATAGRAMS:
            self._discard_fragments(next(iter(self._fragments)))
        return b""

    def _discard_fragments(self, key: bytes) -> None:
        self.count_undecoded(INCOMPLETE_DATAGRAM, len(self._fragments.pop(key)))


_PSEUDOWIRE_ETHERTYPES = protocols.NON_MEDIA_ETHERTYPES.union(
    [IPV4, IPV6, protocols.PPPOE], protocols.TAG_BYTES, protocols.MPLS_TYPES
)


def _read_uint16(data: bytes, offset: int) -> int:
    return data[offset] << 8 | data[offset + 1]


def _is_ip_packet(data: bytes, offset: int, end: int) -> bool:
    """Return whether an IP header at `offset` states a length that reaches `end`."""
    if offset + 28 > end or (version := data[offset] >> 4) not in (4, 6):
        return False
    size = _read_uint16(data, offset + 2) if version == 4 else 40 + _read_uint16(data, offset + 4)
    return 0 <= end - offset - size <= MAX_TRAILER_BYTES


def _find_ip_header(data: bytes, start: int, end: int) -> int | None:
    """Return the offset of a UDP or TCP IP packet that starts near `start` and ends at `end`."""
    position, limit = start, start + MAX_UNKNOWN_HEADER_BYTES
    while match := _IP_PROTOCOL_FIELD.search(data, position, limit):
        position = match.end()
        for offset in position - 10, position - 7:
            if offset >= start and _is_ip_packet(data, offset, end):
                return offset
    return None


def _parse_tunnel_header(port: int, payload: bytes) -> tuple[int, int] | None:
    """Return the EtherType and the offset of what a UDP tunnel to `port` carries, or None."""
    flags = payload[0]
    if port in protocols.VXLAN_PORTS and flags & 0x7F == 0x08:  # RFC 7348
        return BRIDGED_ETHERNET, 8
    if port == protocols.GENEVE_PORT and flags < 0x40:  # RFC 8926
        return _read_uint16(payload, 2), 8 + 4 * flags
    if port == protocols.MPLS_PORT:  # RFC 7510
        return protocols.MPLS_TYPES[0], 0
    if port == protocols.GTP_U_PORT and flags >> 4 == 3 and payload[1] == 0xFF:  # TS 29.281
        offset = 12 if flags & 7 else 8
        while flags & 4 and payload[offset - 1] and payload[offset]:  # extension headers
            offset += 4 * payload[offset]
        return IPV4, offset
    if port == protocols.TZSP_PORT and flags == 1 and payload[1] <= 1:
        if (encapsulation := _read_uint16(payload, 2)) != 1:
            raise _UndecodedError(f"TZSP with encapsulation {encapsulation}")
        offset = 4
        while payload[offset] != 1:  # tags: 0 is padding, 1 ends the list, others have a length
            offset += 2 + payload[offset + 1] if payload[offset] else 1
        return BRIDGED_ETHERNET, offset + 1
    return None


def _unwrap_turn(payload: bytes) -> bytes | None:
    """Return the data in a TURN message (RFC 8656), b"" for other STUN, and None for the rest."""
    if payload[0] >> 4 == 4 and 0 <= len(payload) - 4 - (size := _read_uint16(payload, 2)) < 4:
        return payload[4 : 4 + size] if _RTP_OR_RTCP.match(payload, 4) else None
    if payload[4:8] != STUN_COOKIE:
        return None
    offset = 20
    while offset + 4 <= len(payload):
        attribute, size = struct.unpack_from("!HH", payload, offset)
        if attribute == STUN_DATA_ATTRIBUTE:
            return payload[offset + 4 : offset + 4 + size]
        offset += 4 + size + -size % 4
    return b""


def split_framed_packets(segment: bytes) -> list[bytes]:
    """Return the RTP packets in a TCP segment with RFC 4571 or RTSP interleaved framing.

    Returns [] unless whole frames fill the segment exactly.
    """
    packets = []
    offset = 4 * (segment[12] >> 4) if len(segment) > 20 else len(segment)
    while offset + 4 < len(segment):
        offset += 2 if segment[offset] == 0x24 else 0  # "$" and a channel number
        if segment[offset + 2] >> 6 != 2:
            return []
        start, offset = offset + 2, offset + 2 + _read_uint16(segment, offset)
        packets.append(segment[start:offset])
    return packets if offset == len(segment) else []
