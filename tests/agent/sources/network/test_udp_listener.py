"""RTP reception where the kernel caps each socket's receive buffer."""

import socket
import sys
from contextlib import ExitStack, closing

import numpy as np
import pytest

from helpers.live import InProcessAgent
from helpers.support import build_rtp_packet, find_free_port, wait_until
from snap_agent.sources.network import udp_listener
from snap_agent.sources.network.udp_listener import UdpListener

LINUX_DEFAULT_BUFFER_BYTES = 212_992
STREAM_COUNT = 128
SILENCE = b"\xff" * 160

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")


@pytest.fixture(autouse=True)
def capped_receive_buffer(monkeypatch):
    """Has the effect of a low `net.core.rmem_max`, in this process only."""
    set_option = socket.socket.setsockopt

    def set_capped_option(self, level, option, value):
        if (level, option) == (socket.SOL_SOCKET, socket.SO_RCVBUF):
            value = min(value, LINUX_DEFAULT_BUFFER_BYTES // 2)  # the kernel doubles it
        set_option(self, level, option, value)

    monkeypatch.setattr(socket.socket, "setsockopt", set_capped_option)


def find_loopback_addresses():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return ["127.0.0.1"]
    return ["127.0.0.1", "::1"]


@pytest.mark.parametrize("host", find_loopback_addresses())
@pytest.mark.parametrize("layout", ["one sender", "one SSRC", "random"])
def test_128_streams_survive_300_ms_without_a_read(monkeypatch, layout, host):
    """That is 1,920 packets, and one capped socket holds 256."""
    monkeypatch.setattr(udp_listener, "DRAIN_INTERVAL_S", 3600)
    port, packets_per_stream = find_free_port(socket.SOCK_DGRAM), 15
    ssrcs = {
        "one sender": range(STREAM_COUNT),
        "one SSRC": [1] * STREAM_COUNT,
        "random": np.random.default_rng(0).integers(2**32, size=STREAM_COUNT).tolist(),
    }[layout]
    with closing(UdpListener(host, port)) as listener, ExitStack() as stack:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        senders = [stack.enter_context(socket.socket(family, socket.SOCK_DGRAM)) for _ in ssrcs]
        if layout == "one sender":
            senders = senders[:1] * STREAM_COUNT
        for sequence in range(packets_per_stream):
            for sender, ssrc in zip(senders, ssrcs, strict=True):
                payload = bytes([sequence]) * 160
                sender.sendto(build_rtp_packet(sequence, 0, payload, 0, ssrc), (host, port))
        sequences_by_stream = {}
        for data, address in listener.read_datagrams():
            sequences_by_stream.setdefault((address, data[8:12]), []).append(data[3])
    assert list(sequences_by_stream.values()) == [list(range(packets_per_stream))] * STREAM_COUNT


def test_kernel_buffer_is_drained_between_reads(monkeypatch):
    monkeypatch.setattr(udp_listener, "DRAIN_INTERVAL_S", 0.001)
    port = find_free_port(socket.SOCK_DGRAM)
    packets = [build_rtp_packet(sequence, 0, SILENCE) for sequence in range(1000)]
    with (
        closing(UdpListener("127.0.0.1", port)) as listener,
        socket.socket(type=socket.SOCK_DGRAM) as sender,
    ):
        for count, packet in enumerate(packets, 1):
            sender.sendto(packet, ("127.0.0.1", port))
            if count % 100 == 0:
                wait_until(lambda count=count: len(listener._datagrams) == count, "the drain")
        assert [data for data, _ in listener.read_datagrams()] == packets


def test_second_listener_cannot_share_the_port():
    port = find_free_port(socket.SOCK_DGRAM)
    with closing(UdpListener("127.0.0.1", port)), pytest.raises(OSError, match="in use"):
        UdpListener("127.0.0.1", port)


@pytest.mark.slow
def test_agent_loses_no_packet_of_128_streams(stub_model_path):
    port, packets_per_stream = find_free_port(socket.SOCK_DGRAM), 30
    with (
        InProcessAgent(stub_model_path, f"rtp://:{port}") as agent,
        socket.socket(type=socket.SOCK_DGRAM) as sender,
    ):
        for sequence in range(packets_per_stream):
            for ssrc in range(STREAM_COUNT):
                packet = build_rtp_packet(sequence, 160 * sequence, SILENCE, 0, ssrc)
                sender.sendto(packet, ("127.0.0.1", port))
    summaries = agent.get_events("summary")
    results = [(summary["audio_s"], summary["lost_packets"]) for summary in summaries]
    assert results == [(0.6, 0)] * STREAM_COUNT
