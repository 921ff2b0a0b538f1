"""Builds packet captures of calls between addresses reserved for documentation.

A "packet list" is a list of (capture time in seconds, IP packet).
"""

import struct
from ipaddress import ip_address

from helpers.support import build_rtp_packet

CALLER, CALLEE = ("192.0.2.1", 4000), ("192.0.2.2", 5000)
EPOCH_S = 1_700_000_000
INVITE, OK = "INVITE sip:200@b.example SIP/2.0", "SIP/2.0 200 OK"
PCMU = "m=audio {port} RTP/AVP 0\r\n"
OPUS = "m=audio {port} RTP/AVP 111\r\na=rtpmap:111 opus/48000/2\r\n"


def get_ethertype(packet):
    return b"\x08\x00" if packet[0] >> 4 == 4 else b"\x86\xdd"


def build_ethernet_frame(ethertype, payload):
    return bytes.fromhex("020000000002 020000000001") + ethertype + payload


LINKS = {  # the link type, and a function from an IP packet to a frame
    "ethernet": (1, lambda packet: build_ethernet_frame(get_ethertype(packet), packet)),
    "vlan": (1, lambda p: build_ethernet_frame(b"\x88\xa8\0\1\x81\0\0\2" + get_ethertype(p), p)),
    "cooked": (113, lambda packet: bytes(14) + get_ethertype(packet) + packet),
    "cooked2": (276, lambda packet: get_ethertype(packet) + bytes(18) + packet),
    "raw": (101, bytes),
}
FRAMES = (1, bytes)  # the `link` for packet lists that already hold Ethernet frames


def build_ip_packet(source, target, protocol, body, fragment_field=0):
    addresses = ip_address(source).packed + ip_address(target).packed
    if ":" in source:
        return struct.pack("!IHBB", 6 << 28, len(body), protocol, 64) + addresses + body
    header = struct.pack("!BxHHHBBxx", 0x45, 20 + len(body), 7, fragment_field, 64, protocol)
    return header + addresses + body


def build_udp_packet(source, target, payload):
    header = struct.pack("!HHHxx", source[1], target[1], 8 + len(payload))
    return build_ip_packet(source[0], target[0], 17, header + payload)


def build_tcp_packet(source, target, sequence, payload):
    header = struct.pack("!HHI4xBB6x", source[1], target[1], sequence, 0x50, 0x18)
    return build_ip_packet(source[0], target[0], 6, header + payload)


def build_rtp_stream(
    payloads,
    endpoints=(CALLER, CALLEE),
    start_s=0.0,
    payload_type=0,
    ticks=160,
    ssrc=1,
    first_sequence=0,
):
    """Return a packet list with one packet every 20 ms. A payload of None is lost."""
    return [
        (
            start_s + (sequence - first_sequence) / 50,
            build_udp_packet(
                *endpoints,
                build_rtp_packet(sequence, ticks * sequence, payload, payload_type, ssrc),
            ),
        )
        for sequence, payload in enumerate(payloads, first_sequence)
        if payload is not None
    ]


def build_sdp(endpoint, media=PCMU):
    """In `media`, {port} is the endpoint's port and {next_port} the next even one."""
    host, port = endpoint
    connection = f"v=0\r\nc=IN IP{6 if ':' in host else 4} {host}\r\n"
    return connection + media.format(port=port, next_port=port + 2)


def build_sip_message(
    start_line,
    endpoint=None,
    encodings="",
    call_id="c1",
    profile="RTP/AVP",
    method="INVITE",
    *,
    body="",
    cseq=1,
    tags=("1", ""),
    branch="z9hG4bK1",
):
    """With `endpoint`, the body is SDP with `encodings` such as "96 opus/48000/2,8 PCMA/8000"."""
    if endpoint:
        rtpmaps = "".join(f"a=rtpmap:{entry}\r\n" for entry in filter(None, encodings.split(",")))
        body = build_sdp(endpoint, f"m=audio {{port}} {profile} 0\r\n{rtpmaps}")
    return (
        f"{start_line}\r\nVia: SIP/2.0/UDP a.example;branch={branch}\r\n"
        f'f: "Bank <sip:fake@x>" <sip:%2B1555@a.example>;tag={tags[0]}\r\n'
        f"To: <sip:200@b.example>{f';tag={tags[1]}' if tags[1] else ''}\r\n"
        f"Call-ID: {call_id}\r\nCSeq: {cseq} {method}\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


def build_sip_packet(message, time_s=0.0, hosts=(CALLER[0], CALLEE[0])):
    return time_s, build_udp_packet((hosts[0], 5060), (hosts[1], 5060), message)


def build_request(method, body="", time_s=0.0, hosts=(CALLER[0], CALLEE[0]), **fields):
    start_line = f"{method} sip:200@b.example SIP/2.0"
    message = build_sip_message(start_line, method=method, body=body, **fields)
    return build_sip_packet(message, time_s, hosts)


def build_response(status, body="", time_s=0.0, hosts=(CALLEE[0], CALLER[0]), **fields):
    message = build_sip_message(f"SIP/2.0 {status} Reason", body=body, **fields)
    return build_sip_packet(message, time_s, hosts)


def build_exchange(offer=PCMU, answer=None, endpoints=(CALLER, CALLEE), time_s=0.0, **fields):
    """Return an INVITE, or another `method`, and its 200 response, with these m-lines."""
    method, hosts = fields.pop("method", "INVITE"), (endpoints[0][0], endpoints[1][0])
    answer_body = build_sdp(endpoints[1], answer or offer)
    return [
        build_request(method, build_sdp(endpoints[0], offer), time_s, hosts, **fields),
        build_response(200, answer_body, time_s, hosts[::-1], method=method, **fields),
    ]


def build_call_setup(endpoints=(CALLER, CALLEE), time_s=0.0, **options):
    """Return an INVITE and its 200 response, with `options` as for `build_sip_message`."""
    return [
        build_sip_packet(build_sip_message(start_line, endpoint, **options), time_s)
        for start_line, endpoint in zip((INVITE, OK), endpoints, strict=True)
    ]


def build_bye(time_s, call_id="c1"):
    return [build_request("BYE", time_s=time_s, call_id=call_id)]


def build_pcap_header(link=LINKS["ethernet"], byte_order="<", magic=0xA1B2C3D4):
    return struct.pack(f"{byte_order}IHH8xII", magic, 2, 4, 65_535, link[0])


def build_pcap_record(
    time_s, packet, link=LINKS["ethernet"], byte_order="<", snapshot_bytes=65_535, extension=b""
):
    frame = link[1](packet)
    seconds, microseconds = divmod(round(time_s * 1e6), 10**6)
    sizes = min(snapshot_bytes, len(frame)), len(frame)
    header = struct.pack(f"{byte_order}IIII", EPOCH_S + seconds, microseconds, *sizes)
    return header + extension + frame[:snapshot_bytes]


def build_pcap(
    packets, link=LINKS["ethernet"], byte_order="<", snapshot_bytes=65_535, is_modified=False
):
    """Return a pcap file of a packet list. `is_modified` selects Kuznetzov's longer header."""
    magic, extension = (0xA1B2CD34, bytes(8)) if is_modified else (0xA1B2C3D4, b"")
    return build_pcap_header(link, byte_order, magic) + b"".join(
        build_pcap_record(*entry, link, byte_order, snapshot_bytes, extension)
        for entry in sorted(packets, key=lambda entry: entry[0])
    )
