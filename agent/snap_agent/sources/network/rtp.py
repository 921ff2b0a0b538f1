"""rtp://: one stream for each sender address and SSRC."""

import time
from collections.abc import Callable
from typing import Any

from snap_agent.audio.payload_decoder import PayloadFormat
from snap_agent.errors import InputError
from snap_agent.sources.context import SourceOptions
from snap_agent.sources.live_call import LiveCall
from snap_agent.sources.network.call_registry import CallRegistry, format_stream_limit_error
from snap_agent.sources.network.endpoint import NOT_ALLOWED_REASON, Endpoint
from snap_agent.sources.network.server import NetworkSource
from snap_agent.sources.network.udp_listener import UdpListener
from snap_agent.sources.rtp.formats import FIRST_DYNAMIC_TYPE, STATIC_PAYLOAD_FORMATS
from snap_agent.sources.rtp.packets import Packet, SourceProbation, parse_packet
from snap_agent.sources.rtp.stream import RtpStream
from snap_agent.sources.source import Source

L16_TYPES, G726_TYPE = (10, 11), 2
ASTERISK_L16_BYTES = 320  # 20 ms at 8 kHz; at the RFC's 44.1 kHz it would be under 4 ms
MIN_SEQUENTIAL_PACKETS = 2  # RFC 3550, A.1
MIN_ESTABLISHED_PACKETS = 25
REORDER_TIMEOUT_S = 0.2
REJECTION_REPORT_INTERVAL_S = 5.0  # a rejected sender keeps sending

SenderKey = tuple[str, int, int]  # host, port, SSRC


class _Sender:
    """Implements `RtpStreamHandler` for a live stream."""

    start_time_s: float | None = None

    def __init__(self, registry: CallRegistry, endpoint: Endpoint, key: SenderKey) -> None:
        self.stream = RtpStream(self)
        self.last_packet_time, self.last_packet_count = time.monotonic(), 0
        self._registry, self._endpoint = registry, endpoint
        host, port, ssrc = key
        self._call_id = f"{host}:{port}/{ssrc:08x}"
        self._call: LiveCall | None = None

    def get_payload_format(self, packet: Packet) -> PayloadFormat:
        payload_type, options = packet.payload_type, self._endpoint.format_options
        url_format = options.resolve_format().rtp_format if options else None
        if payload_type in L16_TYPES:
            if url_format and url_format.codec == STATIC_PAYLOAD_FORMATS[payload_type].codec:
                return url_format
            if len(packet.payload) <= ASTERISK_L16_BYTES:
                raise InputError(
                    f"{len(packet.payload)}-byte L16 packets are too short for 44100 Hz; give the "
                    "sender's rate, as in ?codec=l16&rate=8000 for Asterisk's slin"
                )
        if url_format and (
            payload_type >= FIRST_DYNAMIC_TYPE
            or (payload_type == G726_TYPE and "g726" in url_format.codec.decoder)
        ):
            return url_format
        if payload_type in STATIC_PAYLOAD_FORMATS:
            return STATIC_PAYLOAD_FORMATS[payload_type]
        raise InputError(
            f"payload type {payload_type} is unknown; if it is dynamic, name its codec, as in "
            "?codec=opus"
        )

    def open_input_buffer(self, codec: str) -> LiveCall:
        self._call = self._registry.open_call(self._endpoint.name, codec, self._call_id)
        return self._call

    def report_error(self, message: str) -> None:
        self._registry.report_warning(self._endpoint.name, f"{self._call_id}: {message}")

    def close(self) -> None:
        self.stream.close()
        if self._call:
            self._registry.close_call(self._call)


class RtpReceiver:
    """Demultiplexes one port's datagrams into streams, without I/O."""

    def __init__(self, registry: CallRegistry, endpoint: Endpoint) -> None:
        self._registry, self._endpoint = registry, endpoint
        self._senders: dict[SenderKey, _Sender] = {}
        self._probation = SourceProbation(MIN_SEQUENTIAL_PACKETS)
        self._last_rejection_time = -REJECTION_REPORT_INTERVAL_S

    def datagram_received(self, data: bytes, addr: tuple[Any, ...]) -> None:
        """Has the signature of `asyncio.DatagramProtocol.datagram_received`."""
        packet = parse_packet(data)
        if packet is None:
            return
        key = (addr[0], addr[1], packet.ssrc)
        if sender := self._senders.get(key):
            sender.stream.receive_packet(packet)
        elif not self._endpoint.is_allowed(addr[0]):
            self._report_rejection(f"{addr[0]} was refused: {NOT_ALLOWED_REASON}")
        elif (packets := self._probation.validate_source(key, packet)) and self._reserve_slot():
            sender = self._senders[key] = _Sender(self._registry, self._endpoint, key)
            for validated_packet in packets:
                sender.stream.receive_packet(validated_packet)

    def handle_tick(self) -> None:
        """Flush the jitter buffers of stalled streams, and close those idle for `idle_s`."""
        now = time.monotonic()
        for key, sender in list(self._senders.items()):
            if sender.stream.packet_count > sender.last_packet_count:
                sender.last_packet_time, sender.last_packet_count = now, sender.stream.packet_count
            elif now - sender.last_packet_time > self._registry.context.options.idle_s:
                self._senders.pop(key).close()
            elif now - sender.last_packet_time > REORDER_TIMEOUT_S:
                sender.stream.flush()

    def close(self) -> None:
        while self._senders:
            self._senders.popitem()[1].close()

    def _reserve_slot(self) -> bool:
        """Return whether a stream may be added. At the limit, evicts one with few packets."""
        max_streams = self._registry.context.options.max_streams
        if len(self._senders) < max_streams:
            return True
        shortest_key = min(self._senders, key=lambda key: self._senders[key].stream.packet_count)
        if self._senders[shortest_key].stream.packet_count < MIN_ESTABLISHED_PACKETS:
            self._senders.pop(shortest_key).close()
            return True
        self._report_rejection(format_stream_limit_error(max_streams))
        return False

    def _report_rejection(self, message: str) -> None:
        if time.monotonic() >= self._last_rejection_time + REJECTION_REPORT_INTERVAL_S:
            self._last_rejection_time = time.monotonic()
            self._registry.report_warning(self._endpoint.name, message)


def open_source(name: str, options: SourceOptions) -> Source:
    return NetworkSource(Endpoint.parse_url(name, options), start_server)


async def start_server(registry: CallRegistry, endpoint: Endpoint) -> Callable[[], None]:
    """Poll on each tick: asyncio's datagram transport runs one loop iteration per packet."""
    listener, receiver = UdpListener(endpoint.host, endpoint.port), RtpReceiver(registry, endpoint)

    def process_datagrams() -> None:
        for data, address in listener.read_datagrams():
            receiver.datagram_received(data, address)

    def close_server() -> None:
        process_datagrams()
        listener.close()
        receiver.close()

    registry.tick_callbacks += [process_datagrams, receiver.handle_tick]
    return close_server
