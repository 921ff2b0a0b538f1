"""Receives on a UDP port without losing datagrams while the network thread is busy.

Linux caps SO_RCVBUF at `net.core.rmem_max`, commonly 212,992 bytes, which 128 RTP streams fill in
40 ms. No reader, whether thread or process, meets that deadline while the model occupies every
core. The cap is per socket, so the port is shared among several sockets with SO_REUSEPORT.
"""

import ctypes
import selectors
import socket
import struct
import sys
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from threading import Event, Lock, Thread
from typing import Any

RECEIVE_BUFFER_BYTES = 4 << 20
MAX_DATAGRAM_BYTES = 65_535
MAX_BUFFERED_BYTES = 32 << 20  # 12 s of 128 G.711 streams
DATAGRAM_OVERHEAD_BYTES = 256  # the Python objects, so that empty datagrams count too
DRAIN_INTERVAL_S = 0.15  # the fullest shard holds about 0.7 s of 128 streams
SHARD_COUNT = 61  # prime, so that SSRCs with a regular stride spread evenly

# From <asm-generic/socket.h> and <linux/filter.h>; Python's socket module lacks them.
SO_ATTACH_REUSEPORT_CBPF = 51
BPF_INSTRUCTION = struct.Struct("HBBI")  # opcode, jump if true, jump if false, operand
BPF_LOAD_WORD, BPF_COPY_TO_X, BPF_ADD_X, BPF_MODULO = 0x20, 0x07, 0x0C, 0x94
BPF_JUMP_IF_SET, BPF_RETURN_A = 0x45, 0x16
IP_HEADER_OFFSET = 0xFFF00000  # SKF_NET_OFF; other offsets are from the UDP payload
IPV6_VERSION_BIT = 1 << 29  # in the IP header's first word
RTP_SSRC_OFFSET = 8

Datagram = tuple[bytes, tuple[Any, ...]]  # payload, sender's address


class UdpListener:
    """A bound port. A background thread empties the kernel's buffers between reads."""

    def __init__(self, host: str, port: int) -> None:
        """Raises OSError if the port cannot be bound."""
        self._sockets = _bind_sockets(host, port)
        self._selector = selectors.DefaultSelector()
        for udp_socket in self._sockets:
            self._selector.register(udp_socket, selectors.EVENT_READ, udp_socket)
        self._datagrams: list[Datagram] = []
        self._buffered_bytes = 0
        self._lock, self._closed = Lock(), Event()
        self._thread = Thread(target=self._drain_periodically, daemon=True)
        self._thread.start()

    def read_datagrams(self) -> list[Datagram]:
        """Return the datagrams received since the last call, in order within each RTP stream."""
        with self._lock:
            self._drain_sockets()
            datagrams, self._datagrams, self._buffered_bytes = self._datagrams, [], 0
        return datagrams

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._selector.close()
        for udp_socket in self._sockets:
            udp_socket.close()

    def _drain_periodically(self) -> None:
        while not self._closed.wait(DRAIN_INTERVAL_S):
            with self._lock:
                self._drain_sockets()

    def _drain_sockets(self) -> None:
        """Past `MAX_BUFFERED_BYTES` the kernel drops packets, which become `packet loss` gaps."""
        for key, _ in self._selector.select(0):
            with suppress(BlockingIOError, ConnectionError):
                while self._buffered_bytes < MAX_BUFFERED_BYTES:
                    datagram = key.data.recvfrom(MAX_DATAGRAM_BYTES)
                    self._datagrams.append(datagram)
                    self._buffered_bytes += len(datagram[0]) + DATAGRAM_OVERHEAD_BYTES


def _bind_sockets(host: str, port: int) -> list[socket.socket]:
    """Return non-blocking sockets that together receive every datagram sent to `host` and `port`.

    All packets of one RTP stream reach the same socket, in order. Raises OSError if the port is in
    use, including by another agent.
    """
    exclusive_socket = _bind_socket(host, port, reuse_port=False)
    granted_bytes = exclusive_socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
    is_capped = sys.platform == "linux" and granted_bytes < RECEIVE_BUFFER_BYTES
    if not is_capped or ip_address(host).is_multicast:  # multicast is copied to every socket
        return [exclusive_socket]
    exclusive_socket.close()
    with ExitStack() as stack:
        shards = [
            stack.enter_context(_bind_socket(host, port, reuse_port=True))
            for _ in range(SHARD_COUNT)
        ]
        stack.pop_all()
    with suppress(OSError):  # without the program, the kernel shards by the sender's address
        _shard_by_stream(shards[0])
    return shards


def _bind_socket(host: str, port: int, reuse_port: bool) -> socket.socket:
    family = socket.AF_INET6 if ip_address(host).version == 6 else socket.AF_INET
    with ExitStack() as stack:
        udp_socket = stack.enter_context(socket.socket(family, socket.SOCK_DGRAM))
        udp_socket.setblocking(False)
        udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES)
        if reuse_port:
            udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        udp_socket.bind((host, port))
        stack.pop_all()
    return udp_socket


def _shard_by_stream(shard: socket.socket) -> None:
    """Attach a BPF program that selects the socket from the sender's address, port and SSRC.

    The kernel's default ignores the SSRC, and one sender may carry every call.
    """

    def build_addition(offset: int) -> list[tuple[int, int, int, int]]:
        return [(BPF_LOAD_WORD, 0, 0, offset), (BPF_ADD_X, 0, 0, 0), (BPF_COPY_TO_X, 0, 0, 0)]

    add_ipv6_ports = build_addition(IP_HEADER_OFFSET + 40)
    instructions = [
        (BPF_LOAD_WORD, 0, 0, IP_HEADER_OFFSET),
        (BPF_JUMP_IF_SET, 0, len(add_ipv6_ports), IPV6_VERSION_BIT),
        *add_ipv6_ports,
        *build_addition(IP_HEADER_OFFSET + 12),  # the source address, or part of it in IPv6
        *build_addition(IP_HEADER_OFFSET + 20),  # the ports, or the end of the address in IPv6
        *build_addition(RTP_SSRC_OFFSET),
        (BPF_MODULO, 0, 0, SHARD_COUNT),
        (BPF_RETURN_A, 0, 0, 0),
    ]
    program = ctypes.create_string_buffer(
        b"".join(BPF_INSTRUCTION.pack(*instruction) for instruction in instructions)
    )
    sock_fprog = struct.pack("HP", len(instructions), ctypes.addressof(program))
    shard.setsockopt(socket.SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, sock_fprog)
