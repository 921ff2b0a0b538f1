"""A captured call: its RTP flows, and the track into which each is decoded."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from snap_agent.audio.payload_decoder import PayloadFormat
from snap_agent.errors import InputError
from snap_agent.events import Error, GapReason, format_timestamp
from snap_agent.pipeline.items import ScorerInput
from snap_agent.pipeline.segmentation.echo_prompt_filter import EchoGroup
from snap_agent.pipeline.segmentation.input_buffer import InputBuffer
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.sources.captures.dialogs import Dialog, Match
from snap_agent.sources.captures.transport import format_endpoint, split_endpoints
from snap_agent.sources.rtp.formats import (
    REDUNDANCY_ENCODING,
    STATIC_PAYLOAD_FORMATS,
    UnknownPayloadTypeError,
    get_encoding_name,
    parse_encoding,
)
from snap_agent.sources.rtp.packets import Packet
from snap_agent.sources.rtp.stream import RtpStream

STATIC_VIDEO_TYPES = frozenset([25, 26, 28, 31, 32, 34])  # RFC 3551
MAX_HANDOVER_OVERLAP_S = 0.1  # flows of one party that overlap for longer get separate tracks
MIN_UNREADABLE_PACKETS = 50  # an undecoded flow of this size leaves its party's track incomplete
SSRC_BYTES = 4

Party = tuple[str, int]  # the sender's name, and the index of its audio m-line


@dataclass(frozen=True)
class CaptureContext:
    """What the calls of one capture share."""

    factory: SegmenterFactory
    emit: Callable[[list[ScorerInput]], None]
    is_paused: Callable[[], bool]
    user_encodings: Mapping[int, str]  # from the `rtp_codec` setting
    flows: dict[bytes, "Flow"] = field(default_factory=dict)  # the open ones, by key


@dataclass
class _Track:
    party: Party
    buffer: InputBuffer
    flow: "Flow"  # the latest to be decoded into it


@dataclass(eq=False)
class Call:
    context: CaptureContext
    input_name: str
    call_id: str
    last_message_time_s: float
    dialog: Dialog | None = None  # None without SIP
    start_time_s: float | None = None  # of its first RTP packet
    index_keys: set[bytes] = field(default_factory=set)
    flows: list["Flow"] = field(default_factory=list)  # the open ones, oldest first
    _tracks: dict[str, _Track] = field(default_factory=dict)  # by name
    _undecoded_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    _unreadable_parties: set[Party] = field(default_factory=set)
    _echo_group: EchoGroup = field(default_factory=lambda: EchoGroup(has_tracks=True))

    @property
    def has_audio(self) -> bool:
        """Whether any audio packet was decoded or reported in an error."""
        return bool(self._tracks or self._undecoded_counts)

    @property
    def last_time_s(self) -> float:
        return max([self.last_message_time_s, *(flow.last_time_s for flow in self.flows)])

    def open_track(self, flow: "Flow", codec: str) -> InputBuffer:
        """Return the buffer for `flow`. A party keeps its track across ports and SSRCs.

        A party that is in the capture twice at once, as on both sides of a relay, gets two.
        """
        for other in self.flows[: self.flows.index(flow)] if flow in self.flows else []:
            if other.party == flow.party and flow.is_successor(other):
                self.close_flow(other)
        for track in self._tracks.values():
            if track.party == flow.party and flow.is_successor(track.flow):
                self.close_flow(track.flow)
                track.flow = flow
                return track.buffer
        name, number = flow.party[0], 1
        while name in self._tracks:
            number += 1
            name = f"{flow.party[0]} {number}"
        context = self.context
        caller, callee = self.dialog.parties if self.dialog else (None, None)
        origin = context.factory.create_origin(self.input_name, self.call_id, name)
        began = format_timestamp(self.start_time_s)
        origin = replace(origin, caller=caller, callee=callee, began=began)
        # A second copy of a party would be cancelled as the echo of the first.
        echo_group = self._echo_group if number == 1 else None
        segmenter = context.factory.create_segmenter(origin, codec, echo_group)
        buffer = InputBuffer(origin, segmenter, context.emit, context.is_paused)
        self._tracks[name] = _Track(flow.party, buffer, flow)
        return buffer

    def close_flow(self, flow: "Flow") -> None:
        """Decode what `flow` has buffered, and remove it. A later packet starts a new flow."""
        if self.context.flows.get(flow.key) is not flow:
            return
        del self.context.flows[flow.key]
        flow.stream.close()
        self.flows.remove(flow)
        counts = flow.stream.undecoded_counts
        self._undecoded_counts.update({(flow.party[0], key): n for key, n in counts.items()})
        if flow.stream.input_buffer is None and counts.total() >= MIN_UNREADABLE_PACKETS:
            self._unreadable_parties.add(flow.party)

    def close(self, gap_reason: GapReason | None = None) -> None:
        """End every track, and report the undecoded packets. `gap_reason` marks a cut-off call."""
        for flow in list(self.flows):
            self.close_flow(flow)
        for track in self._tracks.values():
            if gap_reason or track.party in self._unreadable_parties:
                track.buffer.skip_audio(0, gap_reason or GapReason.UNREADABLE_FROM_HERE)
            track.buffer.close()
        for (sender, reason), count in self._undecoded_counts.items():
            message = f"call {self.call_id}, {sender}: {count} RTP packet(s) not scored: {reason}"
            self.context.emit([Error(self.input_name, message)])


class Flow:
    """One SSRC from one port to another. Implements `RtpStreamHandler`."""

    def __init__(self, key: bytes, call: Call, match: Match | None, time_s: float) -> None:
        """`key` is the transport flow followed by the SSRC."""
        self.key, self.call, self.match = key, call, match
        self.endpoints = split_endpoints(key[:-SSRC_BYTES])
        self.first_time_s = self.last_time_s = time_s
        if call.start_time_s is None:
            call.start_time_s = time_s
        self.start_time_s: float | None = call.start_time_s
        self.stream = RtpStream(self)
        self.party = self._identify_party()
        self._encodings: dict[int, str | None] = {}  # by payload type; None is not audio
        self._is_encrypted = False
        self._update_encodings()

    def receive_packet(self, packet: Packet) -> None:
        self.last_time_s = packet.capture_time_s
        self.stream.receive_packet(packet)

    def is_successor(self, other: "Flow") -> bool:
        """Return whether `other` had stopped when this flow started."""
        return other.last_time_s <= self.first_time_s + MAX_HANDOVER_OVERLAP_S

    def apply_signalling(self, dialog: Dialog) -> None:
        """Follow a change in `dialog`. Closes the flow if its stream now has another sender."""
        direction = self.match.is_from_caller if self.match else None
        self.match = dialog.match_flow(*self.endpoints, direction) or self.match
        party = self._identify_party()
        if self.stream.input_buffer is None:
            self.party = party
        if party[0] != self.party[0]:
            self.call.close_flow(self)
        else:
            self._update_encodings()

    def get_payload_format(self, packet: Packet) -> PayloadFormat | None:
        payload_type = packet.payload_type
        encoding = self._encodings.get(payload_type, "")
        if encoding is None or (not encoding and payload_type in STATIC_VIDEO_TYPES):
            return None
        try:
            payload_format = parse_encoding(encoding) if encoding else None
        except InputError as error:
            if not self._is_encrypted:
                raise InputError(f"the codec {encoding} cannot be decoded") from error
        else:
            if encoding and payload_format is None:
                return None
        if self._is_encrypted:
            raise InputError("SDP negotiated encrypted media (SRTP)")
        if payload_format := payload_format or STATIC_PAYLOAD_FORMATS.get(payload_type):
            return payload_format
        raise UnknownPayloadTypeError(
            f"no SDP names payload type {payload_type}; capture the call's SIP too, "
            f"or name the codec, as in --rtp-codec {payload_type}=ilbc"
        )

    def open_input_buffer(self, codec: str) -> InputBuffer:
        return self.call.open_track(self, codec)

    def report_error(self, message: str) -> None:
        """Do nothing: `Call.close` reports each message with its final packet count."""

    def _identify_party(self) -> Party:
        if not (self.match and self.call.dialog):
            return format_endpoint(self.endpoints[0]), 0
        stream = self.match.streams[0]
        if user := self.call.dialog.metadata.get_sender(stream.label):
            return user, stream.index
        return "caller" if self.match.is_from_caller else "callee", stream.index

    def _update_encodings(self) -> None:
        encodings = self._collect_encodings()
        is_encrypted = bool(self.match and self.match.streams[0].is_encrypted)
        self.stream.reset_payload_format(
            is_redefined=is_encrypted != self._is_encrypted
            or any(encodings.get(key, value) != value for key, value in self._encodings.items())
        )
        self._encodings, self._is_encrypted = encodings, is_encrypted
        self.stream.redundancy_types = {
            payload_type
            for payload_type, encoding in encodings.items()
            if get_encoding_name(encoding or "") == REDUNDANCY_ENCODING and not is_encrypted
        }

    def _collect_encodings(self) -> dict[int, str | None]:
        """Return the meaning of each payload type. The first of these to define it decides:

        the flow's own m-lines, any other m-line of the call, and the `rtp_codec` setting. A type is
        non-audio only if an m-line of other media lists it, and never if it is a static audio type.
        """
        encodings: dict[int, str | None] = {}
        if self.match and self.call.dialog:
            for stream in *self.match.streams, *self.call.dialog.list_streams():
                # The receiver chooses the numbers, but some senders use their own.
                for line in stream.lines[:: -1 if self.match.is_from_offerer else 1]:
                    if stream.is_audio:
                        encodings = {**line.encodings, **encodings}
                    else:
                        other_types = line.payload_types - STATIC_PAYLOAD_FORMATS.keys()
                        encodings = dict.fromkeys(other_types) | encodings
        return {**self.call.context.user_encodings, **encodings}
