"""The Live page, and the status bar of every page."""

import shlex

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from snap_agent.app.console.context import ConsoleContext
from snap_agent.history.records import RecordFilter

MAX_QUEUE_ROWS = 8


class LivePages:
    def __init__(self, context: ConsoleContext) -> None:
        self._context = context

    def list_routes(self) -> list[Route]:
        return [
            Route("/", self._show_page),
            Route("/status-bar", self._show_status_bar),
            Route("/agents/{pid:int}/{command}", self._send_command, methods=["POST"]),
        ]

    def _show_page(self, request: Request) -> Response:
        agents = self._context.query_agents()
        with self._context.open_records() as records:
            queue = records.list_records(RecordFilter(label="unreviewed"), MAX_QUEUE_ROWS)
            unreviewed_count = records.count_unreviewed()
        return self._context.render_template(
            "live.html",
            history_argument=shlex.quote(str(self._context.history_file)),
            agents=agents,
            queue=queue,
            unreviewed_count=unreviewed_count,
        )

    def _show_status_bar(self, request: Request) -> Response:
        with self._context.open_records() as records:
            unreviewed_count = records.count_unreviewed()
        return self._context.render_template(
            "status_bar.html",
            agents=self._context.query_agents(),
            unreviewed_count=unreviewed_count,
        )

    def _send_command(self, request: Request) -> Response:
        if (command := request.path_params["command"]) not in ("pause", "resume"):
            raise HTTPException(404, f"The command is {command!r}; expected pause or resume.")
        self._context.send_command(request.path_params["pid"], command)
        return Response(status_code=204)
