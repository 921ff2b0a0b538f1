"""The WebSocket media protocols of telephony services and PBXs, without I/O."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct, field

from snap_agent.audio.payload_decoder import PayloadDecoder, PayloadFormat
from snap_agent.errors import InputError
from snap_agent.events import GapReason
from snap_agent.pipeline.segmentation.echo_prompt_filter import EchoGroup
from snap_agent.sources.live_call import LiveCall
from snap_agent.sources.network.call_registry import CallRegistry
from snap_agent.sources.network.format_options import FormatOptions

MAX_TRACKS = 2
MAX_ID_LENGTH = 200
MAX_METADATA_LENGTH = 4096  # characters; every event of the call repeats them
TIMESTAMP_JITTER_S = 0.1
TIMESTAMP_RESOLUTION_S = 0.001
MAX_MISORDER = 10  # chunks; Telnyx does not guarantee their order
MAX_PAUSE_S = 3600

KNOWN_EVENTS = ("connected", "start", "media", "mark", "dtmf", "stop", "MEDIA_START")
UNKNOWN_PROTOCOL_MESSAGE = (
    "its first message is in no known protocol; binary audio after it needs ?codec=NAME in the URL"
)
EXOTEL_PCM16_NAMES = ("raw", "base64", "slin", "raw/slin")
ASTERISK_SLIN_RATE = 8000  # Exotel's slin has no fixed rate


class _MediaFormat(Struct):
    encoding: str = ""
    sample_rate: int | None = None
    camel_sample_rate: int | None = field(default=None, name="sampleRate")
    channels: int | None = None
    bit_rate: int | str = ""  # Exotel

    def resolve_format(self, options: FormatOptions | None) -> PayloadFormat:
        """Return this format, completed from the URL's `options`. Raises InputError if unknown."""
        media_type, _, parameters = self.encoding.lower().partition(";")
        codec = media_type.strip().removeprefix("audio/").removeprefix("x-")
        rate = _find_parameter(parameters, "rate") or self.sample_rate or self.camel_sample_rate
        channels = _find_parameter(parameters, "channels") or self.channels
        if codec == "base64" and str(self.bit_rate).startswith("64"):
            codec = ""  # too few bits for PCM16, and it does not say which G.711 law
        if codec == "l16" and not (options and options.is_pcm16):
            # L16 should be big-endian, but these feeds do not all comply.
            raise InputError(
                f"L16{f' at {rate} Hz' if rate else ''} has an unknown byte order; "
                "add ?codec=s16le (little-endian) or ?codec=s16be to the URL"
            )
        if codec not in ("", "l16"):
            url_rate = options.sample_rate if options else None
            options = FormatOptions("s16le" if codec in EXOTEL_PCM16_NAMES else codec)
            rate = rate or (None if options.has_sample_rate else url_rate)
        if options is None:
            raise InputError(
                "the audio format is unknown; add ?codec=NAME to the URL"
                + ("" if rate else ", and &rate=HZ for PCM")
            )
        return options.resolve_format(rate, channels)


class _Start(Struct):
    """Twilio and Plivo use camelCase; Telnyx and Exotel use snake_case."""

    media_format: _MediaFormat | None = None
    camel_media_format: _MediaFormat | None = field(default=None, name="mediaFormat")
    call_sid: str = ""
    call_control_id: str = ""
    twilio_call_id: str = field(default="", name="callSid")
    plivo_call_id: str = field(default="", name="callId")
    stream_id: str = field(default="", name="streamSid")
    custom_parameters: Any = None
    camel_custom_parameters: Any = field(default=None, name="customParameters")

    @property
    def call_id(self) -> str:
        call_ids = self.twilio_call_id, self.plivo_call_id, self.call_sid, self.call_control_id
        return next(filter(None, call_ids), self.stream_id)


class _Media(Struct):
    payload: bytes  # base64 on the wire
    track: str = "inbound"
    chunk: int | None = None  # sequence number
    timestamp: float | None = None  # milliseconds


class _Message(Struct):
    event: str = ""
    start: _Start | None = None
    media: _Media | None = None
    format: str = ""  # Asterisk
    channel_id: str = ""
    connection_id: str = ""


class _ChunkSequencer:
    """Yields media in `chunk` order, each with the number of chunks lost just before it."""

    def __init__(self) -> None:
        self.next_chunk: int | None = None
        self._pending: dict[int, _Media] = {}

    def push_media(self, media: _Media) -> Iterator[tuple[_Media, int]]:
        chunk = media.chunk
        if chunk is not None and chunk <= 1 and (self.next_chunk or 0) > chunk + MAX_MISORDER:
            yield from self.release_media(0)
            self.next_chunk = None  # the sender restarted its numbering
        if self.next_chunk is None:
            self.next_chunk = chunk
        if chunk is None or chunk < (self.next_chunk or 0) or chunk in self._pending:
            yield media, 0  # it has no position in the sequence, but its audio is still scored
        else:
            self._pending[chunk] = media
            yield from self.release_media(MAX_MISORDER)

    def release_media(self, max_pending: int) -> Iterator[tuple[_Media, int]]:
        while self.next_chunk in self._pending or len(self._pending) > max_pending:
            chunk = min(self._pending)
            lost_count, self.next_chunk = chunk - (self.next_chunk or 0), chunk + 1
            yield self._pending.pop(chunk), lost_count


@dataclasses.dataclass
class _Track:
    call: LiveCall
    decoder: PayloadDecoder
    sequencer: _ChunkSequencer
    chunk_s: float = 0.0  # duration of the latest chunk


class WebSocketSession:
    """The state of one connection."""

    def __init__(
        self,
        registry: CallRegistry,
        name: str,
        format_options: FormatOptions | None,
        call_id: str | None,
        on_call: Callable[[LiveCall], None],
    ) -> None:
        self.call_id = call_id
        self.has_stopped = False
        self._registry, self._name, self._on_call = registry, name, on_call
        self._format_options, self._announced_format = format_options, _MediaFormat()
        self._tracks: dict[str | None, _Track] = {}
        self._echo_group = EchoGroup()
        self._metadata: dict[str, str] = {}
        self._is_protocol_known: bool | None = None  # None until the first text message

    @property
    def calls(self) -> list[LiveCall]:
        return [track.call for track in self._tracks.values()]

    def receive_message(self, message: str | bytes) -> None:
        """Raises InputError for a message that must end the connection."""
        if isinstance(message, bytes):
            track = self._tracks.get(None) or self._open_track(None)
            track.call.push_payload(track.decoder, message)
            return
        parsed = _parse_message(message)
        self._is_protocol_known = self._is_protocol_known or parsed.event in KNOWN_EVENTS
        if not self._format_options:  # with one, binary audio may follow any text
            self.check_protocol()
        if parsed.event == "MEDIA_START":
            rate = ASTERISK_SLIN_RATE if parsed.format == "slin" else None
            self._set_format(_MediaFormat(parsed.format, rate))
            self.call_id = self.call_id or parsed.channel_id or parsed.connection_id or None
        elif parsed.event == "start" and parsed.start:
            if announced := parsed.start.media_format or parsed.start.camel_media_format:
                self._set_format(announced)
            self.call_id = self.call_id or parsed.start.call_id or None
            self._add_metadata(
                parsed.start.custom_parameters or parsed.start.camel_custom_parameters
            )
        elif parsed.event == "media" and (media := parsed.media):
            track = self._tracks.get(media.track) or self._open_track(media.track, media.chunk)
            self._push_chunks(track.sequencer.push_media(media))
        elif parsed.event == "stop":
            self.has_stopped = True

    def check_protocol(self) -> None:
        """Raise InputError if the client has sent only text in no known protocol."""
        if self._is_protocol_known is False and not self._tracks:
            raise InputError(UNKNOWN_PROTOCOL_MESSAGE)

    def close(self) -> None:
        for track in self._tracks.values():
            with suppress(InputError):
                self._push_chunks(track.sequencer.release_media(0))
        for call in self.calls:
            self._registry.close_call(call)

    def _add_metadata(self, parameters: object) -> None:
        """Keep the custom `parameters` that fit. Too many must not cost the call its score."""
        self._metadata, length = {}, 0
        if not isinstance(parameters, dict):
            return
        for name, value in parameters.items():
            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            if length + len(name) + len(text) <= MAX_METADATA_LENGTH:
                length += len(name) + len(text)
                self._metadata[name] = text
        if omitted_count := len(parameters) - len(self._metadata):
            self._registry.report_warning(
                self._name,
                f"{omitted_count} custom parameter(s) were left out of metadata, which holds at "
                f"most {MAX_METADATA_LENGTH} characters",
            )

    def _set_format(self, announced: _MediaFormat) -> None:
        self._announced_format = announced
        for track in self._tracks.values():
            payload_format = announced.resolve_format(self._format_options)
            if payload_format != track.decoder.format:
                self._push_chunks(track.sequencer.release_media(0))
                track.decoder = PayloadDecoder(payload_format)

    def _open_track(self, name: str | None, first_chunk: int | None = None) -> _Track:
        decoder = PayloadDecoder(self._announced_format.resolve_format(self._format_options))
        if len(self._tracks) == MAX_TRACKS:
            raise InputError(f"a connection may carry at most {MAX_TRACKS} tracks")
        if max(len(name or ""), len(self.call_id or "")) > MAX_ID_LENGTH:
            raise InputError(f"call ids and track names may be at most {MAX_ID_LENGTH} characters")
        self._echo_group.has_tracks = name is not None
        call = self._registry.open_call(
            self._name,
            decoder.codec_name,
            self.call_id,
            name,
            self._echo_group,
            self._metadata or None,
        )
        self._on_call(call)
        sequencer = _ChunkSequencer()
        for other in self._tracks.values():
            # A track that continues the other's numbering shares its counter.
            if first_chunk and first_chunk > 1 and first_chunk == other.sequencer.next_chunk:
                sequencer = other.sequencer
        self._tracks[name] = _Track(call, decoder, sequencer)
        return self._tracks[name]

    def _push_chunks(self, chunks: Iterator[tuple[_Media, int]]) -> None:
        for media, lost_count in chunks:
            track = self._tracks[media.track]
            _skip_missing_audio(track, media.timestamp, lost_count)
            sample_count = track.call.push_payload(track.decoder, media.payload)
            track.chunk_s = sample_count / track.decoder.format.sample_rate or track.chunk_s


def _skip_missing_audio(track: _Track, timestamp_ms: float | None, lost_count: int) -> None:
    """Account for the time before a chunk: as a gap if chunks were lost, or else as silence."""
    skipped_s = timestamp_ms / 1000 - track.call.position_s if timestamp_ms else 0.0
    if not lost_count:
        if TIMESTAMP_JITTER_S < skipped_s < MAX_PAUSE_S:
            track.call.skip_audio(skipped_s, None)
        return
    if not TIMESTAMP_RESOLUTION_S < skipped_s < MAX_PAUSE_S:  # absent, or on another clock
        is_plausible = track.chunk_s and lost_count < MAX_PAUSE_S / track.chunk_s
        skipped_s = lost_count * track.chunk_s if is_plausible else 0.0  # 0 means unknown
    track.call.skip_audio(skipped_s, GapReason.PACKET_LOSS)


def _find_parameter(parameters: str, name: str) -> int | None:
    """Return the integer parameter `name` of a media type such as `audio/x-l16;rate=16000`."""
    match = re.search(rf"\b{name}\s*=\s*([0-9]{{1,6}})\b", parameters)
    return int(match[1]) if match else None


def _parse_message(text: str) -> _Message:
    if text.startswith("MEDIA_START"):
        fields = dict(word.partition(":")[::2] for word in text.split()[1:])
        known = {key: fields.get(key, "") for key in ("format", "channel_id", "connection_id")}
        return msgspec.convert({"event": "MEDIA_START", **known}, _Message)
    try:
        # Not strict, because Twilio sends numbers as strings.
        return msgspec.json.decode(text, type=_Message, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        if '"payload"' in text or re.search('"media_?format"', text, re.IGNORECASE):
            raise InputError(f"a media message is malformed: {error}") from error
        return _Message()  # FreeSWITCH may begin with arbitrary text
