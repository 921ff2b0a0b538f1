"""Link-layer encapsulations and tunnels for test captures."""

import struct

from helpers.captures import (
    LINKS,
    build_ethernet_frame,
    build_ip_packet,
    build_udp_packet,
    get_ethertype,
)

IPV4_HOSTS, IPV6_HOSTS = ("198.51.100.1", "198.51.100.2"), ("2001:db8:f::1", "2001:db8:f::2")
frame_packet = LINKS["ethernet"][1]


def _add_header(header_hex, build_payload=bytes):
    """`header_hex` starts with an EtherType."""
    return lambda packet: build_ethernet_frame(bytes.fromhex(header_hex), build_payload(packet))


def _prepend_ethertype(packet):
    return get_ethertype(packet) + packet


def _build_ppp(packet):
    return (b"\0\x21" if packet[0] >> 4 == 4 else b"\0\x57") + packet


def _build_pppoe(packet):
    return struct.pack("!HHH", 0x1100, 1, len(packet) + 2) + _build_ppp(packet)


# Each turns an IP packet into an Ethernet frame.
LINK_ENCAPSULATIONS = {
    "ethernet": frame_packet,
    "qinq": LINKS["vlan"][1],
    "vn-tag": _add_header("8926 00010002", _prepend_ethertype),
    "e-tag": _add_header("893f 000000010000", _prepend_ethertype),
    "llc snap": lambda packet: build_ethernet_frame(
        (len(packet) + 8).to_bytes(2), b"\xaa\xaa\x03\0\0\0" + _prepend_ethertype(packet)
    ),
    "pbb": _add_header("88e7 00000001", frame_packet),
    "mpls": _add_header("8847 00064140"),
    "mpls stack in vlan": _add_header("8100 0007 8847 00064040 00065140"),
    "mpls pseudowire": _add_header("8847 00066140 00000001", frame_packet),
    "pppoe": _add_header("8864", _build_pppoe),
    "pppoe in vlan": _add_header("8100 0007 8864", _build_pppoe),
}


def _create_ip_tunnel(protocol, header_hex, select_payload=lambda frame, packet: frame):
    return lambda frame, packet, hosts: build_ip_packet(
        *hosts, protocol, bytes.fromhex(header_hex) + select_payload(frame, packet)
    )


def _create_udp_tunnel(port, header_hex, select_payload=lambda frame, packet: frame):
    return lambda frame, packet, hosts: build_udp_packet(
        (hosts[0], 33_333),
        (hosts[1], port),
        bytes.fromhex(header_hex) + select_payload(frame, packet),
    )


def _build_gtp(frame, packet):
    return struct.pack("!HI", len(packet) + 8, 1) + bytes.fromhex("00000085 01100100") + packet


# Each takes an Ethernet frame, the IP packet in it and two hosts, and returns an IP packet.
TUNNELS = {
    "ip in ip": lambda frame, packet, hosts: build_ip_packet(
        *hosts, 4 if packet[0] >> 4 == 4 else 41, packet
    ),
    "gre": _create_ip_tunnel(47, "0000", lambda frame, packet: _prepend_ethertype(packet)),
    "gre bridge with key": _create_ip_tunnel(47, "2000 6558 00000100"),
    "erspan 1": _create_ip_tunnel(47, "0000 88be"),
    "erspan 2": _create_ip_tunnel(47, "1000 88be 00000001 1000000100000000"),
    "erspan 3": _create_ip_tunnel(47, "1000 22eb 00000001 200000010000000000000000"),
    "erspan 3 with subheader": _create_ip_tunnel(
        47, "1000 22eb 00000001 200000010000000000000001 0c00000000000000"
    ),
    "etherip": _create_ip_tunnel(97, "3000"),
    "vxlan": _create_udp_tunnel(4789, "0800000000000100"),
    "vxlan on 8472": _create_udp_tunnel(8472, "0800000000000100"),
    "vxlan with group policy": _create_udp_tunnel(4789, "8800000100000100"),
    "geneve": _create_udp_tunnel(6081, "0000655800000100"),
    "geneve with option": _create_udp_tunnel(6081, "0200655800000100 ffff0101 00000000"),
    "tzsp": _create_udp_tunnel(37_008, "01000001 01"),
    "tzsp with tags": _create_udp_tunnel(37_008, "01000001 00 2804 00000001 01"),
    "gtp-u": _create_udp_tunnel(2152, "34ff", _build_gtp),
    "l2tp": _create_udp_tunnel(1701, "0002 0001 0001 ff03", lambda _, packet: _build_ppp(packet)),
}


def encapsulate_packet(packet, link_name="ethernet", tunnels=()):
    """Return the Ethernet frame of `packet` in `tunnels`, which are (name, hosts), inner first."""
    frame = LINK_ENCAPSULATIONS[link_name](packet)
    for name, hosts in tunnels:
        packet = TUNNELS[name](frame, packet, hosts)
        frame = frame_packet(packet)
    return frame
