"""Runs a capture that follows the sound server's state, and reconnects when the server restarts."""

from typing import Protocol

from snap_agent.errors import InputError
from snap_agent.sources.context import POLL_INTERVAL_S, SourceContext
from snap_agent.sources.devices.servers.connection import connect_to_server
from snap_agent.sources.devices.servers.state import Scope, ServerState, SoundServer

RECONNECT_INTERVAL_S = 0.25


class ServerCapture(Protocol):
    @property
    def poll_interval_s(self) -> float:
        """The longest time until the next `update_capture`."""

    @property
    def scope(self) -> Scope: ...

    @property
    def is_failing(self) -> bool: ...

    def update_capture(self, server: SoundServer, state: ServerState) -> None:
        """Read the recorders, and start and stop them to match `state` and the pause flag."""

    def handle_server_loss(self) -> None:
        """Called after every failed attempt to reach the server."""

    def close(self) -> None: ...


def run_server_capture(context: SourceContext, name: str, capture: ServerCapture) -> None:
    """Drive `capture` until the run stops.

    The input `name` fails if there is no server at first, unless the options wait for devices.
    """
    has_connected = is_outage_reported = False
    try:
        while not context.stop.is_set():
            try:
                with connect_to_server() as server:
                    while not context.stop.is_set():
                        state = server.poll_state(capture.poll_interval_s, capture.scope)
                        has_connected, is_outage_reported = True, False
                        capture.update_capture(server, state)
                        context.status.set_failing(name, capture.is_failing)
            except InputError as error:
                context.status.set_failing(name, True)
                if not (has_connected or context.options.waits_for_devices):
                    context.report_failure(name, str(error))
                    return
                if context.stop.wait(POLL_INTERVAL_S):  # at logout, the server can stop first
                    return
                capture.handle_server_loss()
                if not is_outage_reported:
                    context.report_outage(name, str(error))
                is_outage_reported = True
                context.stop.wait(RECONNECT_INTERVAL_S)
    finally:
        capture.close()
