"""Assembles the console's pages into a Starlette application, and serves it with uvicorn."""

import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from snap_agent.app.config.settings import Settings
from snap_agent.app.console.access import AccessControl
from snap_agent.app.console.calls import CallPages
from snap_agent.app.console.checks import CheckPages
from snap_agent.app.console.context import TEMPLATE_DIRECTORY, ConsoleContext
from snap_agent.app.console.file_checker import FileChecker
from snap_agent.app.console.learning import LearnPages
from snap_agent.app.console.live import LivePages
from snap_agent.errors import SnapError, report_internal_error
from snap_agent.history.audio.directory import AudioDirectory
from snap_agent.history.store import PRUNE_INTERVAL_S
from snap_agent.sinks.report import html_report

log = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_S = 2


def serve_console(
    listener: socket.socket, secret: str, file: Path, settings: Settings, model: str | None
) -> None:
    """Serve on `listener` until SIGINT or SIGTERM. Call from the main thread."""
    with open_server(listener, secret, file, settings, model) as server:
        # uvicorn raises the signal again after it stops, which would skip the clean-up.
        for signal_number in signal.SIGINT, signal.SIGTERM:
            signal.signal(signal_number, lambda *_: setattr(server, "should_exit", True))
        server.run([listener])


@contextmanager
def open_server(
    listener: socket.socket, secret: str, file: Path, settings: Settings, model: str | None
) -> Iterator[uvicorn.Server]:
    """Yield a server that is not yet running. Its background jobs end with the block."""
    context, is_stopped = ConsoleContext(file, f"/{secret}/", settings, model), Event()
    with (
        context.open_records(),  # or SQLite would checkpoint after every request
        closing(FileChecker(context)) as checker,
        closing(LearnPages(context)) as learn_pages,
    ):
        pages = LivePages(context), CallPages(context, checker), CheckPages(context, checker)
        routes = [route for page in (*pages, learn_pages) for route in page.list_routes()]
        static_routes = [
            Mount("/static", StaticFiles(directory=TEMPLATE_DIRECTORY)),
            Mount("/views", StaticFiles(directory=html_report.TEMPLATE_DIRECTORY)),
        ]

        def handle_error(request: Request, error: Exception) -> Response:
            status_code, message = _describe_error(error)
            if "text/html" in request.headers.get("accept", ""):
                return context.render_template("error.html", status_code, message=message)
            return PlainTextResponse(message.encode(errors="backslashreplace"), status_code)

        app = Starlette(
            routes=[Mount(f"/{secret}", routes=[*routes, *static_routes])],
            exception_handlers=dict.fromkeys(
                [HTTPException, SnapError, OSError, Exception], handle_error
            ),
        )
        config = uvicorn.Config(
            AccessControl(app, secret, listener.getsockname()[1]),
            ws="none",
            lifespan="off",
            proxy_headers=False,  # X-Forwarded-For must not replace the peer's address
            server_header=False,
            log_config=None,
            log_level="critical",  # `_describe_error` logs, and a logged path has the secret
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_S,
        )
        Thread(target=_prune_periodically, args=[context, is_stopped], daemon=True).start()
        try:
            yield uvicorn.Server(config)
        finally:
            is_stopped.set()


def _describe_error(error: Exception) -> tuple[int, str]:
    """Return the HTTP status and the message for `error`."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, SnapError):
        return 409, str(error)
    if isinstance(error, OSError):
        return 500, f"{error.filename or 'error'}: {error.strerror or error}"
    log.error("%s", message := report_internal_error(error))
    return 500, message


def _prune_periodically(context: ConsoleContext, is_stopped: Event) -> None:
    """Apply the audio's retention even while no agent runs."""
    while not is_stopped.is_set():
        with suppress(SnapError, OSError), context.open_records() as records:
            AudioDirectory(context.history_file, records.open_transaction).prune_files()
        is_stopped.wait(PRUNE_INTERVAL_S)
