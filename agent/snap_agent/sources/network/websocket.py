"""ws://: connection handling, and the events that `events=1` sends back to a client."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing, suppress
from http import HTTPStatus
from typing import cast

from websockets.asyncio import server
from websockets.exceptions import ConnectionClosed, ConnectionClosedOK
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from snap_agent.errors import InputError
from snap_agent.events import Event, to_json
from snap_agent.pipeline.event_buffer import EventBuffer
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
from snap_agent.sources.network.websocket_auth import check_authorization, split_target
from snap_agent.sources.network.websocket_protocol import WebSocketSession
from snap_agent.sources.run_state import EventBus
from snap_agent.sources.source import Source

MAX_MESSAGE_BYTES = 1 << 20
MAX_CLOSE_REASON_BYTES = 120  # a close frame holds 123
PING_INTERVAL_S = 20.0
FLUSH_TIMEOUT_S = 60.0

_library_log = logging.getLogger("websockets")
_library_log.disabled = True  # it logs a traceback for every client that is not a WebSocket


class _Connection(server.ServerConnection):
    """Counts any incoming bytes as activity, so pings and pongs keep a call on hold open."""

    _idle_deadline = 0.0

    def data_received(self, data: bytes) -> None:
        self._idle_deadline = self.loop.time() + CLIENT_IDLE_TIMEOUT_S
        super().data_received(data)

    async def receive_message(self) -> str | bytes:
        """Return the next message. Raises InputError after `CLIENT_IDLE_TIMEOUT_S` of silence."""
        self._idle_deadline = self.loop.time() + CLIENT_IDLE_TIMEOUT_S
        while self.loop.time() < self._idle_deadline:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._idle_deadline):
                    return await self.recv()
        raise InputError(f"no message, ping or pong arrived for {CLIENT_IDLE_TIMEOUT_S:g} s")


class EventSender:
    """Sends a client its calls' events. A slow reader loses scores, and delays no other client."""

    def __init__(self, event_bus: EventBus, connection: server.ServerConnection) -> None:
        self._event_bus, self._connection = event_bus, connection
        self._loop = asyncio.get_running_loop()
        self._buffer, self._has_work = EventBuffer(), asyncio.Event()
        self._is_flushing = False
        self._calls: list[LiveCall] = []
        self._task = asyncio.create_task(self._send_events())

    def subscribe_call(self, call: LiveCall) -> None:
        self._calls.append(call)
        self._event_bus.subscribe(call.origin, self._on_event)

    async def flush(self) -> None:
        """Wait until the closed calls are scored and their last events are sent.

        Raises InputError after `FLUSH_TIMEOUT_S`.
        """
        try:
            async with asyncio.timeout(FLUSH_TIMEOUT_S):
                for call in self._calls:
                    await asyncio.wrap_future(call.get_drained_future())
                self._is_flushing = True
                self._has_work.set()
                await self._task
        except TimeoutError as error:
            raise InputError(
                f"its last events could not be sent within {FLUSH_TIMEOUT_S:g} s"
            ) from error

    def close(self) -> None:
        self._task.cancel()
        for call in self._calls:
            self._event_bus.unsubscribe(call.origin)

    def _on_event(self, event: Event) -> None:
        with suppress(RuntimeError):  # the event loop is closed
            self._loop.call_soon_threadsafe(self._enqueue_event, event)

    def _enqueue_event(self, event: Event) -> None:
        self._buffer.put(event)
        self._has_work.set()

    async def _send_events(self) -> None:
        with suppress(ConnectionClosed):
            while self._buffer or not self._is_flushing:
                if self._buffer:
                    await self._connection.send(to_json(self._buffer.pop()))
                else:
                    self._has_work.clear()
                    await self._has_work.wait()


def open_source(name: str, options: SourceOptions) -> Source:
    return NetworkSource(Endpoint.parse_url(name, options), start_server)


async def start_server(registry: CallRegistry, endpoint: Endpoint) -> Callable[[], None]:
    def authorize_request(connection: server.ServerConnection, request: Request) -> Response | None:
        sender = connection.remote_address[0]
        is_probe = split_target(request)[0] == "/health" and "Upgrade" not in request.headers
        if is_probe and endpoint.is_allowed(sender):  # a load balancer has no token
            if registry.is_accepting_calls:
                return connection.respond(HTTPStatus.OK, "ok\n")
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "unavailable\n")
        rejection = check_authorization(request, registry.context.options.token)
        if not endpoint.is_allowed(sender):
            rejection = HTTPStatus.FORBIDDEN, NOT_ALLOWED_REASON
        if rejection is None:
            return None
        status, reason = rejection
        registry.report_warning(endpoint.name, f"{sender} was refused: {reason}")
        return connection.respond(status, f"Refused: {reason}.\n")

    async def handle_connection(connection: server.ServerConnection) -> None:
        try:
            with registry.track_connection():
                await _serve_client(registry, endpoint, cast(_Connection, connection))
        except (InputError, ConnectionClosed) as error:
            registry.report_warning(endpoint.name, f"a client: {error}")
            reason = str(error).encode("ascii", "replace")[:MAX_CLOSE_REASON_BYTES].decode()
            await connection.close(CloseCode.POLICY_VIOLATION, reason)

    websocket_server = await server.serve(
        handle_connection,
        endpoint.host,
        endpoint.port,
        create_connection=_Connection,
        process_request=authorize_request,
        compression=None,
        max_size=MAX_MESSAGE_BYTES,
        max_queue=4,
        open_timeout=HANDSHAKE_TIMEOUT_S,
        close_timeout=1,
        ping_interval=PING_INTERVAL_S,
        ping_timeout=None,  # a throttled client's pong is queued behind its audio
        logger=_library_log,
    )
    return websocket_server.close


async def _serve_client(
    registry: CallRegistry, endpoint: Endpoint, connection: _Connection
) -> None:
    _, query = split_target(connection.request) if connection.request else ("", {})
    with closing(EventSender(registry.context.event_bus, connection)) as event_sender:
        session = WebSocketSession(
            registry,
            endpoint.name,
            FormatOptions.parse_query(query) or endpoint.format_options,
            query.get("call_id"),
            event_sender.subscribe_call if query.get("events") == "1" else lambda call: None,
        )
        try:
            with closing(session), suppress(ConnectionClosedOK):
                while not session.has_stopped:
                    session.receive_message(await connection.receive_message())
                    await apply_backpressure(session.calls)
            session.check_protocol()
        except InputError:
            with suppress(InputError):  # the audio before a bad message may have alerted
                await event_sender.flush()
            raise
        await event_sender.flush()
