"""Assigns the frames of a capture to calls. The capture's timestamps are the only clock."""

import time
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from threading import Event

from snap_agent.errors import InputError
from snap_agent.events import Error, GapReason
from snap_agent.pipeline.items import ScorerInput
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.sources.captures.dialogs import OFFER_ANSWER_METHODS, Dialog, Match, MatchScore
from snap_agent.sources.captures.flows import SSRC_BYTES, Call, CaptureContext, Flow
from snap_agent.sources.captures.pcap import Record, RecordParser
from snap_agent.sources.captures.protocols import NAME_SERVICE_PORTS, TCP
from snap_agent.sources.captures.sip import TcpReassembler, parse_message
from snap_agent.sources.captures.transport import (
    TRUNCATED_HEADERS,
    Decapsulator,
    format_endpoint,
    split_endpoints,
    split_framed_packets,
)
from snap_agent.sources.rtp.formats import parse_codec_option
from snap_agent.sources.rtp.packets import HEADER, Packet, SourceProbation, parse_packet
from snap_agent.sources.rtp.stream import StreamPosition

READ_BYTES = 1 << 18
SWEEP_INTERVAL_S = 1.0
REPORT_INTERVAL_S = 60.0  # between the errors for undecoded frames of a live capture
BYE_TIMEOUT_S = 1.0  # media trails a BYE
FORK_TIMEOUT_S = 180.0  # RFC 3261, timer C: after a failure, another fork may still answer
HOLD_TIMEOUT_S = 1800.0
MAX_CALLS, MAX_FLOWS, MAX_FLOWS_PER_CALL = 50_000, 8192, 32
MAX_CANDIDATE_CALLS = 64  # compared with a flow for each index key, the newest first
PROBATION_PACKETS = 3


def read_capture(
    read: Callable[[int], bytes | None],
    name: str,
    factory: SegmenterFactory,
    idle_s: float,
    stop: Event | None = None,
    is_paused: Callable[[], bool] = bool,
    rtp_codec: str | None = None,
) -> Iterator[ScorerInput]:
    """Yield the scorer's items for every call in a pcap or pcapng stream.

    `read` returns b"" at the end, and None when a live capture has no new data. `idle_s` ends a
    call that has no SIP. `rtp_codec` is as for `parse_codec_option`. A read failure, and each
    protocol whose frames are not decoded, yields an `Error`.
    """
    items: list[ScorerInput] = []
    context = CaptureContext(factory, items.extend, is_paused, parse_codec_option(rtp_codec))
    parser, tracker = RecordParser(), _CallTracker(context, name, idle_s)
    error_message, gap_reason = None, None
    read_time = report_time = time.monotonic()
    try:
        while (chunk := read(READ_BYTES)) != b"":
            if chunk:
                tracker.receive_records(parser.parse_chunk(chunk))
                read_time = time.monotonic()
            if chunk is None or len(chunk) < READ_BYTES:
                tracker.advance_clock(time.monotonic() - read_time)
                if time.monotonic() - report_time > REPORT_INTERVAL_S:
                    report_time = time.monotonic()
                    tracker.report_undecoded_frames()
            yield from items
            items.clear()
            if parser.error_message:
                error_message, gap_reason = parser.error_message, GapReason.UNREADABLE_FROM_HERE
                break
            if stop and stop.is_set():
                error_message = "not read to its end, as the run was interrupted"
                gap_reason = GapReason.INTERRUPTED
                break
        else:
            if parser.is_inside_record:
                gap_reason = GapReason.TRUNCATED_FILE
    except (InputError, OSError, EOFError, zlib.error) as error:
        error_message = f"it could not be read to its end: {error}"
        gap_reason = GapReason.UNREADABLE_FROM_HERE
    tracker.close(gap_reason)
    yield from items
    if error_message or not tracker.has_output:
        yield Error(name, error_message or "the capture holds no RTP audio")


class _CallTracker:
    """Routes each UDP or TCP payload to its RTP flow or its SIP dialog.

    The rest is not media: other protocols, and datagrams that parse as RTP but neither use an
    endpoint from SDP nor pass probation.
    """

    def __init__(self, context: CaptureContext, name: str, idle_s: float) -> None:
        self.has_output = False  # a track or an error
        self._context, self._name, self._idle_s = context, name, idle_s
        self._decapsulator, self._tcp = Decapsulator(), TcpReassembler()
        self._probation = SourceProbation(PROBATION_PACKETS)
        self._calls: dict[str, Call] = {}
        # By endpoint, address or port from SIP: the calls that use it, as an ordered set.
        self._index: dict[bytes, dict[Call, None]] = {}
        self._expired_positions: dict[bytes, StreamPosition] = {}  # by flow key
        self._time_s = self._sweep_time_s = 0.0

    def receive_records(self, records: list[Record]) -> None:
        decapsulate_frame, flows = self._decapsulator.decapsulate_frame, self._context.flows
        for time_s, link_type, frame in records:
            if not -SWEEP_INTERVAL_S < time_s - self._sweep_time_s < SWEEP_INTERVAL_S:
                self._expire_calls(time_s)
            if (transport := decapsulate_frame(link_type, frame)) is None:
                continue
            protocol, transport_flow, payload, is_truncated = transport
            if protocol == TCP:
                self._receive_segment(transport_flow, payload, time_s)
            elif packet := parse_packet(payload, time_s, is_truncated):
                if flow := flows.get(key := transport_flow + payload[8:12]):
                    flow.last_time_s = time_s
                    flow.stream.receive_packet(packet)
                else:
                    self._open_flow(key, packet)
            elif payload[:1].isupper() or payload.startswith(b"\r\n"):
                self._receive_message(transport_flow, payload, time_s)
            elif is_truncated and len(payload) < HEADER.size:
                self._decapsulator.count_undecoded(TRUNCATED_HEADERS)
        if records:
            self._time_s = records[-1][0]

    def advance_clock(self, elapsed_s: float) -> None:
        """For a live capture whose last record was read `elapsed_s` ago."""
        if self._time_s + elapsed_s - self._sweep_time_s >= SWEEP_INTERVAL_S:
            self._expire_calls(self._time_s + elapsed_s)
        for flow in self._context.flows.values():
            if flow.stream.input_buffer:
                flow.stream.input_buffer.flush_if_due()

    def report_undecoded_frames(self) -> None:
        counts = self._decapsulator.undecoded_counts
        for protocol_name, count in counts.items():
            message = f"{count} frame(s) not decoded, so any audio in them is not scored: "
            self._context.emit([Error(self._name, message + protocol_name)])
            self.has_output = True
        counts.clear()

    def close(self, gap_reason: GapReason | None) -> None:
        """End every call. Those still in progress get a gap with `gap_reason`, if it is given."""
        for call in list(self._calls.values()):
            self._end_call(call, None if _is_over(call) else gap_reason)
        self._decapsulator.close()
        self.report_undecoded_frames()

    def _receive_segment(self, transport_flow: bytes, segment: bytes, time_s: float) -> None:
        for content in self._tcp.receive_segment(transport_flow, segment):
            self._receive_message(transport_flow, content, time_s)
        for datagram in split_framed_packets(segment):
            if packet := parse_packet(datagram, time_s):
                if flow := self._context.flows.get(key := transport_flow + datagram[8:12]):
                    flow.receive_packet(packet)
                else:
                    self._open_flow(key, packet)

    def _receive_message(self, transport_flow: bytes, content: bytes, time_s: float) -> None:
        if (message := parse_message(content)) is None:
            return
        call = self._calls.get(message.call_id)
        if call is None:
            is_invite = (message.method, message.status) == ("INVITE", 0)
            has_sdp = message.method in OFFER_ANSWER_METHODS and "\nm=" in message.body
            if not (is_invite or has_sdp):
                return
            call = self._add_call(message.call_id, time_s, Dialog(message))
        if (dialog := call.dialog) is None:
            return
        call.last_message_time_s = time_s
        source, target = split_endpoints(transport_flow)
        if dialog.receive_message(message, source[:-2], target[:-2]):
            self._update_index(call, dialog.list_index_keys())
            for flow in list(call.flows):
                flow.apply_signalling(dialog)
            self._release_endpoints(call, dialog)

    def _release_endpoints(self, call: Call, dialog: Dialog) -> None:
        """Close the flows of ended calls whose ports `call` reuses, as the SSRC may be the same."""
        lines = [line for stream in dialog.list_streams() for line in stream.lines]
        for endpoint in {endpoint for line in lines for endpoint in line.endpoints}:
            for other in self._list_candidates(endpoint):
                if other is not call and other.flows and _is_over(other):
                    self._end_call(other)

    def _update_index(self, call: Call, keys: set[bytes]) -> None:
        for key in call.index_keys - keys:
            del self._index[key][call]
            if not self._index[key]:
                del self._index[key]
        for key in keys - call.index_keys:
            self._index.setdefault(key, {})[call] = None
        call.index_keys = keys

    def _list_candidates(self, *keys: bytes) -> list[Call]:
        newest = (islice(reversed(self._index.get(key, {})), MAX_CANDIDATE_CALLS) for key in keys)
        return list(dict.fromkeys(call for calls in newest for call in calls))

    def _match_flow(self, source: bytes, target: bytes) -> tuple[Call, Match] | None:
        """Return the call whose SDP best describes the flow between these endpoints."""
        candidates = self._list_candidates(target, source) or self._list_candidates(
            target[-2:], source[-2:], target[:-2], source[:-2]
        )
        ranked = []
        for call in candidates:
            if not (call.dialog and (match := call.dialog.match_flow(source, target))):
                continue
            is_related = any({source, target} == set(flow.endpoints) for flow in call.flows)
            is_vacant = not any(
                flow.match and flow.match.is_from_caller == match.is_from_caller
                for flow in call.flows
            )
            if is_related or is_vacant or match.score >= MatchScore.HOST_AND_PORT:
                rank = match.score, not _is_over(call), is_related, is_vacant
                ranked.append(((*rank, call.last_message_time_s), call, match))
        return max(ranked, key=lambda entry: entry[0])[1:] if ranked else None

    def _open_flow(self, key: bytes, packet: Packet) -> None:
        """Start a flow with `packet`, if SDP announced an endpoint of it or it passes probation."""
        source, target = split_endpoints(key[:-SSRC_BYTES])
        is_announced = target in self._index or source in self._index
        packets = [packet] if is_announced else self._probation.validate_source(key, packet)
        if not packets:
            return
        ports = (int.from_bytes(endpoint[-2:]) for endpoint in (source, target))
        if not (is_announced or NAME_SERVICE_PORTS.isdisjoint(ports)):
            return
        if len(self._context.flows) >= MAX_FLOWS:
            name = f"RTP beyond the limit of {MAX_FLOWS:,} concurrent streams"
            self._decapsulator.count_undecoded(name, len(packets))
            return
        time_s = packets[0].capture_time_s
        call, match = self._match_flow(source, target) or (None, None)
        if call is None:
            call_id = "-".join(map(format_endpoint, sorted([source, target])))
            call = self._calls.get(call_id) or self._add_call(call_id, time_s)
        if len(call.flows) >= MAX_FLOWS_PER_CALL:
            call.close_flow(min(call.flows, key=lambda flow: flow.last_time_s))
        # A loss that outlasted the previous call of this flow is a gap at the start of this one.
        position = self._expired_positions.pop(key, None)
        lost_count = position.count_lost_packets(packets[0]) if position else 0
        lost_s = lost_count * position.packet_s if position else 0.0
        flow = self._context.flows[key] = Flow(key, call, match, time_s - lost_s)
        call.flows.append(flow)
        if position and lost_count:
            flow.stream.record_loss(lost_count, position.packet_s)
        for buffered in packets:
            flow.receive_packet(buffered)

    def _add_call(self, call_id: str, time_s: float, dialog: Dialog | None = None) -> Call:
        if len(self._calls) >= MAX_CALLS:  # a scanner's INVITEs, which never have media
            self._end_call(next(call for call in self._calls.values() if not call.flows))
        call = self._calls[call_id] = Call(self._context, self._name, call_id, time_s, dialog)
        return call

    def _expire_calls(self, time_s: float) -> None:
        self._sweep_time_s = time_s
        for call in list(self._calls.values()):
            if abs(time_s - call.last_time_s) > self._get_timeout(call):
                flows = [] if _is_over(call) else list(call.flows)
                self._end_call(call)
                self._save_positions(flows)
            elif call.dialog is None:
                for flow in list(call.flows):
                    # SDP that came after the flow started may name its codec.
                    is_undecoded = flow.stream.undecoded_counts and not flow.stream.input_buffer
                    if is_undecoded and self._match_flow(*flow.endpoints):
                        call.close_flow(flow)

    def _get_timeout(self, call: Call) -> float:
        if call.dialog is None or (call.dialog.is_rejected and call.flows):
            return self._idle_s
        if call.dialog.is_terminated:
            return BYE_TIMEOUT_S
        return FORK_TIMEOUT_S if call.dialog.is_rejected else HOLD_TIMEOUT_S

    def _save_positions(self, flows: list[Flow]) -> None:
        for flow in flows:
            if position := flow.stream.position:
                self._expired_positions[flow.key] = position
        while len(self._expired_positions) > MAX_FLOWS:
            del self._expired_positions[next(iter(self._expired_positions))]

    def _end_call(self, call: Call, gap_reason: GapReason | None = None) -> None:
        call.close(gap_reason)
        self.has_output |= call.has_audio
        del self._calls[call.call_id]
        self._update_index(call, set())


def _is_over(call: Call) -> bool:
    return call.dialog is not None and (call.dialog.is_terminated or call.dialog.is_rejected)
