"""The page that checks an uploaded file."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from snap_agent.app.console.context import ConsoleContext
from snap_agent.app.console.file_checker import FileChecker
from snap_agent.app.console.http_bodies import read_body

MAX_UPLOAD_BYTES = 500_000_000
MAX_NAME_LENGTH = 255


class CheckPages:
    def __init__(self, context: ConsoleContext, checker: FileChecker) -> None:
        self._context, self._checker = context, checker

    def list_routes(self) -> list[Route]:
        return [
            Route("/check", self._show_page),
            Route("/check", self._accept_upload, methods=["POST"]),
        ]

    def _show_page(self, request: Request) -> Response:
        return self._context.render_template(
            "check.html",
            checks=self._checker.list_checks(),
            keep_audio=self._context.settings.keep_audio,
            max_upload_bytes=MAX_UPLOAD_BYTES,
            size_message=_format_size_message(),
        )

    async def _accept_upload(self, request: Request) -> Response:
        """The body is the file, and the query has `name` and `keep`. Returns the check's id."""
        if self._checker.queued_bytes > MAX_UPLOAD_BYTES:
            raise HTTPException(429, "Too much audio is queued. Add it again when those are done.")
        file = await read_body(request, MAX_UPLOAD_BYTES, _format_size_message())
        name = request.query_params.get("name", "")[-MAX_NAME_LENGTH:].replace("\0", "") or "upload"
        check = self._checker.submit_file(name, file, request.query_params.get("keep") == "true")
        return PlainTextResponse(str(check.id), 202)


def _format_size_message() -> str:
    return (
        f"The file is larger than {MAX_UPLOAD_BYTES / 1e6:g} MB. Score it with "
        "snap-agent --input FILE --keep-audio, which has no limit."
    )
