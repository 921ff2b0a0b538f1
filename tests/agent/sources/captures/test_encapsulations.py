"""Every frame is decoded, classified as not media, or counted in an error."""

import struct
import subprocess

import numpy as np
import pytest

from helpers.captures import (
    CALLEE,
    CALLER,
    FRAMES,
    build_ethernet_frame,
    build_exchange,
    build_ip_packet,
    build_pcap,
    build_rtp_stream,
    build_tcp_packet,
    build_udp_packet,
)
from helpers.encapsulations import (
    IPV4_HOSTS,
    IPV6_HOSTS,
    LINK_ENCAPSULATIONS,
    TUNNELS,
    encapsulate_packet,
    frame_packet,
)
from helpers.support import build_rtp_packet, find_executable, get_error_messages
from snap_agent.sources.captures.transport import Decapsulator

ENDPOINTS = [(CALLER, CALLEE), (("2001:db8::1", 4000), ("2001:db8::2", 5000))]
STACKS = {
    **{name: (name, []) for name in LINK_ENCAPSULATIONS},
    **{name: ("ethernet", [(name, IPV4_HOSTS)]) for name in TUNNELS},
    "stacked": (
        "pppoe in vlan",
        [("vxlan on 8472", IPV6_HOSTS), ("gre", IPV4_HOSTS), ("erspan 1", IPV6_HOSTS)] * 2,
    ),
}
CALLER_SYNTHETIC = {("c1", "caller"): "synthetic"}
RANDOM_BYTES = np.random.default_rng(0).bytes(192)


@pytest.mark.slow
def test_rtp_payloads_agree_with_tshark(tmp_path):
    """An independent check of both the decapsulator and the test builders."""
    datagrams, frames = [], []
    for stack in STACKS.values():
        for endpoints in ENDPOINTS:
            datagrams.append(build_rtp_packet(len(frames), 0, bytes([len(frames)]) * 160))
            frames.append(encapsulate_packet(build_udp_packet(*endpoints, datagrams[-1]), *stack))
    (tmp_path / "a.pcap").write_bytes(build_pcap(enumerate(frames), FRAMES))
    options = "-n -T fields -e rtp.payload -d udp.port==5000,rtp -d udp.port==8472,vxlan"
    options += " -d mpls.label==102,pwethcw"
    command = [find_executable("tshark"), "-r", tmp_path / "a.pcap", *options.split()]
    lines = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).splitlines()
    assert lines == [datagram[12:].hex() for datagram in datagrams]
    assert [Decapsulator().decapsulate_frame(1, frame)[2] for frame in frames] == datagrams


@pytest.mark.parametrize("name", STACKS)
def test_encapsulated_call_is_scored(get_verdicts, loud_pcmu, name):
    packets = build_exchange() + build_rtp_stream(loud_pcmu)
    frames = [(time_s, encapsulate_packet(packet, *STACKS[name])) for time_s, packet in packets]
    assert get_verdicts(frames, link=FRAMES) == CALLER_SYNTHETIC


@pytest.mark.parametrize("link_name", ["mpls", "vn-tag"])
def test_one_encapsulated_direction_is_scored(get_verdicts, loud_pcmu, quiet_pcmu, link_name):
    plain = build_exchange() + build_rtp_stream(quiet_pcmu, (CALLEE, CALLER), ssrc=2)
    frames = [(time_s, frame_packet(packet)) for time_s, packet in plain] + [
        (time_s, encapsulate_packet(packet, link_name))
        for time_s, packet in build_rtp_stream(loud_pcmu)
    ]
    expected = CALLER_SYNTHETIC | {("c1", "callee"): "not_detected"}
    assert get_verdicts(frames, link=FRAMES) == expected


@pytest.mark.parametrize(
    "link",
    [
        (1, lambda packet: build_ethernet_frame(b"\x88\xb5", bytes(5) + packet)),
        (1, lambda packet: build_ethernet_frame(b"\x88\x47\0\6\x41\x40", frame_packet(packet))),
        (1, lambda p: frame_packet(build_udp_packet(CALLER, CALLEE, bytes(9) + frame_packet(p)))),
        (239, lambda packet: bytes(44) + packet),
        (9, lambda packet: b"\xff\x03\0\x21" + packet),
    ],
    ids=["ethertype", "pseudowire without control word", "udp port", "link type", "ppp"],
)
def test_ip_packet_inside_an_unlisted_header_is_scored(get_verdicts, loud_pcmu, link):
    packets = build_exchange() + build_rtp_stream(loud_pcmu)
    assert get_verdicts(packets, link=link) == CALLER_SYNTHETIC


@pytest.mark.parametrize("port", [1194, 2152, 4500, 4789, 6081, 6635, 8472, 37_008])
def test_rtp_on_a_tunnel_port_is_scored(get_verdicts, loud_pcmu, port):
    endpoints = CALLER, (CALLEE[0], port)
    packets = build_exchange(endpoints=endpoints) + build_rtp_stream(loud_pcmu, endpoints)
    assert get_verdicts(packets) == CALLER_SYNTHETIC


def build_turn_indication(datagram):
    attribute = struct.pack("!HH", 0x13, len(datagram)) + datagram
    return struct.pack("!HHI12x", 0x17, len(attribute), 0x2112A442) + attribute


@pytest.mark.parametrize(
    "build_packet",
    [
        lambda rtp: build_udp_packet(CALLER, CALLEE, struct.pack("!HH", 0x4000, len(rtp)) + rtp),
        lambda rtp: build_udp_packet(CALLER, CALLEE, build_turn_indication(rtp)),
        lambda rtp: build_tcp_packet(CALLER, CALLEE, 0, len(rtp).to_bytes(2) + rtp),
        lambda rtp: build_tcp_packet(CALLER, CALLEE, 0, b"$\0" + len(rtp).to_bytes(2) + rtp),
    ],
    ids=["turn channel", "turn indication", "rfc 4571", "rtsp"],
)
def test_framed_rtp_is_scored(get_verdicts, loud_pcmu, build_packet):
    media = [(time_s, build_packet(packet[28:])) for time_s, packet in build_rtp_stream(loud_pcmu)]
    assert get_verdicts(build_exchange() + media) == CALLER_SYNTHETIC


def frame_ip(protocol, body, fragment_field=0):
    return frame_packet(build_ip_packet(*IPV4_HOSTS, protocol, body, fragment_field))


def frame_udp(port, payload):
    return frame_packet(build_udp_packet((IPV4_HOSTS[0], 999), (IPV4_HOSTS[1], port), payload))


UNDECODED_FRAMES = {
    "MACsec": build_ethernet_frame(b"\x88\xe5", RANDOM_BYTES),
    "EtherType 0x88b5": build_ethernet_frame(b"\x88\xb5", RANDOM_BYTES),
    "MPLS": build_ethernet_frame(b"\x88\x47\0\6\x41\x40\xff", RANDOM_BYTES),
    "PPP protocol 0x003d": build_ethernet_frame(b"\x88\x64" + bytes(7) + b"\x3d", RANDOM_BYTES),
    "IPsec ESP": frame_ip(50, RANDOM_BYTES),
    "IP protocol 253": frame_ip(253, RANDOM_BYTES),
    "ESP (encrypted)": frame_udp(4500, RANDOM_BYTES),
    "WireGuard": frame_udp(51_820, b"\4\0\0\0" + RANDOM_BYTES[4:]),
    "IAX2": frame_udp(4569, RANDOM_BYTES),
    "TZSP with encapsulation 18": frame_udp(37_008, b"\1\0\0\x12\1" + RANDOM_BYTES),
    "truncated": frame_udp(5000, RANDOM_BYTES)[:38],
    "nested over": build_ethernet_frame(b"\x81\0\0\1" * 40, RANDOM_BYTES),
}


@pytest.mark.parametrize("name", UNDECODED_FRAMES)
def test_undecoded_frames_are_counted_beside_a_call(segment_capture, loud_pcmu, name):
    frames = [(time_s, frame_packet(packet)) for time_s, packet in build_rtp_stream(loud_pcmu[:9])]
    items = segment_capture(frames + [(0.1, UNDECODED_FRAMES[name])] * 7, link=FRAMES)
    [message] = get_error_messages(items)
    assert message.startswith("7 frame(s) not decoded")
    assert name in message


def test_unknown_link_type_is_named(segment_capture):
    [error] = segment_capture([(0, RANDOM_BYTES)] * 3, link=(127, bytes))
    assert error.message.startswith("3 frame(s)")
    assert "link type 127 (IEEE 802.11 radiotap)" in error.message


def test_fragment_is_an_error_only_if_its_datagram_is_incomplete(segment_capture, loud_pcmu):
    call = [(time_s, frame_packet(packet)) for time_s, packet in build_rtp_stream(loud_pcmu[:9])]
    first, last = (0, frame_ip(17, RANDOM_BYTES, 0x2000)), (0, frame_ip(17, RANDOM_BYTES, 24))
    assert get_error_messages(segment_capture([first, first, last, last, *call], link=FRAMES)) == []
    [message] = get_error_messages(segment_capture([last, *call], link=FRAMES))
    assert message.startswith("1 frame(s)")
    assert "IP fragments" in message


def test_control_traffic_is_not_an_error(get_verdicts, loud_pcmu):
    packets = build_exchange() + build_rtp_stream(loud_pcmu)
    control_frames = [
        build_ethernet_frame(b"\x08\x06", bytes(28)),  # ARP
        build_ethernet_frame(b"\x88\xcc", bytes(46)),  # LLDP
        build_ethernet_frame(b"\0\x26", b"\x42\x42\x03" + bytes(43)),  # STP
        build_ethernet_frame(b"\x88\x64", bytes(6) + b"\xc0\x21" + bytes(8)),  # LCP
        frame_ip(1, b"\3\3" + bytes(6) + packets[9][1]),  # ICMP that quotes an RTP packet
        frame_udp(4500, b"\xff"),  # NAT keep-alive
        frame_udp(4500, bytes(4) + RANDOM_BYTES),  # IKE
        frame_udp(5000, b""),
        frame_packet(build_udp_packet(CALLER, CALLEE, b"\x80\xc8\0\6" + bytes(24))),  # RTCP
        frame_packet(build_tcp_packet(CALLER, CALLEE, 0, RANDOM_BYTES)),
        *(frame_udp(53, b"\x80\x00\x81" + bytes([flags]) + bytes(30)) for flags in range(128, 134)),
    ]
    frames = [(time_s, frame_packet(packet)) for time_s, packet in packets]
    frames += [(1, frame) for frame in control_frames]
    assert get_verdicts(frames, link=FRAMES) == CALLER_SYNTHETIC
