"""audiosocket://: Asterisk's TCP feed. Read-only: anything written would reach the call."""

import asyncio
import struct
from collections.abc import Callable
from contextlib import closing
from uuid import UUID

from snap_agent.audio.payload_decoder import PayloadDecoder, PayloadFormat
from snap_agent.errors import InputError
from snap_agent.sources.context import SourceOptions
from snap_agent.sources.live_call import LiveCall
from snap_agent.sources.network.call_registry import (
    CLIENT_IDLE_TIMEOUT_S,
    HANDSHAKE_TIMEOUT_S,
    CallRegistry,
    apply_backpressure,
)
from snap_agent.sources.network.endpoint import NOT_ALLOWED_REASON, Endpoint
from snap_agent.sources.network.format_options import FormatOptions
from snap_agent.sources.network.server import NetworkSource
from snap_agent.sources.source import Source

HEADER = struct.Struct("!BH")
HANG_UP, UUID_MESSAGE, DTMF, ERROR = 0x00, 0x01, 0x03, 0xFF
GENERIC_AUDIO = 0x10
AUDIO_RATES = dict(
    enumerate(
        [8000, 12_000, 16_000, 24_000, 32_000, 44_100, 48_000, 96_000, 192_000], GENERIC_AUDIO
    )
)
READ_BYTES = 1 << 16


class AudioSocketSession:
    """One connection, without I/O. Raises InputError at the first invalid header."""

    def __init__(self, registry: CallRegistry, endpoint: Endpoint) -> None:
        self.call_id: str | None = None
        self.has_hung_up = False
        self._registry, self._endpoint = registry, endpoint
        self._buffer = bytearray()
        self._decoders: dict[int, PayloadDecoder] = {}
        self._call: LiveCall | None = None

    @property
    def calls(self) -> list[LiveCall]:
        return [self._call] if self._call else []

    def receive_bytes(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= HEADER.size and not self.has_hung_up:
            message_type, size = HEADER.unpack_from(self._buffer)
            if self.call_id is None and (message_type, size) != (UUID_MESSAGE, 16):
                raise InputError(
                    "the first message is not a UUID, so the client is not AudioSocket"
                )
            if message_type not in (HANG_UP, UUID_MESSAGE, DTMF, ERROR, *AUDIO_RATES):
                raise InputError(f"message type {message_type:#04x} is not defined in AudioSocket")
            if len(self._buffer) < HEADER.size + size:
                return
            payload = bytes(self._buffer[HEADER.size : HEADER.size + size])
            del self._buffer[: HEADER.size + size]
            self._handle_message(message_type, payload)

    def close(self) -> None:
        if self._call:
            self._registry.close_call(self._call)

    def _handle_message(self, message_type: int, payload: bytes) -> None:
        if self.call_id is None:
            self.call_id = str(UUID(bytes=payload))
        elif message_type == HANG_UP:
            self.has_hung_up = True
        elif message_type == ERROR:
            raise InputError(f"Asterisk reported error {payload[:4].hex()}")
        elif message_type in AUDIO_RATES:
            if message_type not in self._decoders:
                self._decoders[message_type] = PayloadDecoder(self._resolve_format(message_type))
            decoder, name = self._decoders[message_type], self._endpoint.name
            self._call = self._call or self._registry.open_call(
                name, decoder.codec_name, self.call_id
            )
            self._call.push_payload(decoder, payload)

    def _resolve_format(self, message_type: int) -> PayloadFormat:
        options = self._endpoint.format_options or FormatOptions("s16le")
        # Other codecs, and every rate from older Asterisk releases, also arrive as GENERIC_AUDIO.
        if not options.is_pcm16 or (message_type == GENERIC_AUDIO and options.has_sample_rate):
            return options.resolve_format()
        return options.resolve_format(AUDIO_RATES[message_type])


def open_source(name: str, options: SourceOptions) -> Source:
    return NetworkSource(Endpoint.parse_url(name, options), start_server)


async def start_server(registry: CallRegistry, endpoint: Endpoint) -> Callable[[], None]:
    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        session = AudioSocketSession(registry, endpoint)
        try:
            with closing(writer), registry.track_connection(), closing(session):
                peer = writer.get_extra_info("peername")
                if peer and not endpoint.is_allowed(peer[0]):
                    raise InputError(f"{peer[0]} was refused: {NOT_ALLOWED_REASON}")
                while peer and not session.has_hung_up:
                    async with asyncio.timeout(
                        CLIENT_IDLE_TIMEOUT_S if session.call_id else HANDSHAKE_TIMEOUT_S
                    ):
                        data = await reader.read(READ_BYTES)
                    if not data:
                        break
                    session.receive_bytes(data)
                    await apply_backpressure(session.calls)
        except asyncio.CancelledError:
            pass  # the agent is stopping; Python 3.11 would print a traceback for it
        except (InputError, OSError) as error:
            message = "timed out waiting for data" if isinstance(error, TimeoutError) else error
            registry.report_warning(endpoint.name, f"{session.call_id or 'a client'}: {message}")

    return (await asyncio.start_server(handle_connection, endpoint.host, endpoint.port)).close
