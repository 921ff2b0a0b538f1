"""The Calls page, and one call's page with its label, note, audio and export."""

from dataclasses import replace
from typing import cast
from urllib.parse import urlencode

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from snap_agent.app.console.context import ConsoleContext
from snap_agent.app.console.file_checker import FileChecker
from snap_agent.app.console.http_bodies import create_audio_response, read_body
from snap_agent.events import format_timestamp
from snap_agent.formatting.text import get_sort_key
from snap_agent.formatting.times import parse_time
from snap_agent.history.audio.directory import AudioDirectory
from snap_agent.history.audio.recording import StoredAudio
from snap_agent.history.database import read_model_infos
from snap_agent.history.model_info import ModelInfo
from snap_agent.history.records import (
    LABELS,
    MAX_NOTE_LENGTH,
    Label,
    Record,
    RecordFilter,
    Records,
)
from snap_agent.sinks.report.html_report import render_report
from snap_agent.sinks.report.party import Party, create_stored_party

PAGE_SIZE = 50
MAX_METADATA_COLUMNS = 3  # the call's page shows all of them
MAX_FIELD_BYTES = 4 * MAX_NOTE_LENGTH
FILTER_NAMES = ("q", "verdict", "label", "since")
NOT_FOUND = (
    "This call is not in the history. It may have been deleted, or have passed its retention."
)


class CallPages:
    def __init__(self, context: ConsoleContext, checker: FileChecker) -> None:
        self._context, self._checker = context, checker

    def list_routes(self) -> list[Route]:
        return [
            Route("/calls", self._show_list),
            Route("/review", self._open_next_unreviewed),
            Route("/alerts/{event_id}", self._open_alert),
            Route("/calls/{id}", self._show_call),
            Route("/calls/{id}", self._delete_call, methods=["DELETE"]),
            Route("/calls/{id}/audio.wav", self._send_audio),
            Route("/calls/{id}/report.html", self._export_report),
            Route("/calls/{id}/{field}", self._update_field, methods=["PUT"]),
        ]

    def _show_list(self, request: Request) -> Response:
        filters = {name: request.query_params.get(name, "") for name in FILTER_NAMES}
        record_filter = RecordFilter(
            *(filters["q"], filters["verdict"], filters["label"]),
            since=parse_time(filters["since"]) if filters["since"] else None,
            before_summary_id=_parse_position(request),
        )
        with self._context.open_records() as records:
            rows = records.list_records(record_filter, PAGE_SIZE + 1)
        rows, has_more = rows[:PAGE_SIZE], len(rows) > PAGE_SIZE
        names = (name for row in rows for name in row.summary.origin.metadata or ())
        return self._context.render_template(
            "calls.html",
            rows=rows,
            filters=filters,
            metadata_columns=list(dict.fromkeys(names))[:MAX_METADATA_COLUMNS],
            newest_query=urlencode(filters) if record_filter.before_summary_id else None,
            older_query=urlencode(filters | {"before": rows[-1].summary_id}) if has_more else None,
        )

    def _open_next_unreviewed(self, request: Request) -> Response:
        """Go to the next older call in the queue, and from the oldest to the newest."""
        queue = RecordFilter(label="unreviewed", before_summary_id=_parse_position(request))
        with self._context.open_records() as records:
            rows = records.list_records(queue, 1)
            rows = rows or records.list_records(replace(queue, before_summary_id=None), 1)
        return self._context.redirect_to(
            f"calls/{rows[0].id}" if rows else "calls?label=unreviewed"
        )

    def _open_alert(self, request: Request) -> Response:
        with self._context.open_records() as records:
            if not (record := records.find_alert_record(request.path_params["event_id"])):
                raise HTTPException(404, NOT_FOUND)
        return self._context.redirect_to(f"calls/{record.id}")

    def _show_call(self, request: Request) -> Response:
        rows, parties, model_info = self._load_call(request, embed_audio=False)
        is_open = parties[0].is_provisional and any(
            stream.get("record_id") == str(rows[0].id)
            for agent in self._context.query_agents()
            for stream in agent["streams"]
            if agent["is_own"]
        )
        return self._context.render_template(
            "call.html",
            rows=rows,
            parties=parties,
            contract=model_info.contract,
            is_open=is_open,
            max_note_length=MAX_NOTE_LENGTH,
        )

    def _export_report(self, request: Request) -> Response:
        rows, parties, model_info = self._load_call(request, embed_audio=True)
        parties.sort(key=lambda party: get_sort_key(party.outcome, party.summary.p_synthetic))
        has_lanes = any(len(party.summary.speakers) > 1 for party in parties)
        models = {model_info.ready: model_info}
        page = "".join(render_report(lambda: [parties], [parties[0].outcome], models, has_lanes))
        headers = {"Content-Disposition": f'attachment; filename="call-{rows[0].id}.html"'}
        return Response(page.encode(), 200, headers, "text/html")

    def _send_audio(self, request: Request) -> Response:
        with self._context.open_records() as records:
            if not (audio := self._find_audio(records, _find_record(records, request))):
                raise HTTPException(404, "This call has no stored audio.")
        return create_audio_response(request, audio.map_samples())

    async def _update_field(self, request: Request) -> Response:
        """The body is the new label or note. An empty one removes it."""
        message = f"The note is longer than {MAX_NOTE_LENGTH:,} characters. Shorten it."
        body = await read_body(request, MAX_FIELD_BYTES, message)
        field, value = request.path_params["field"], body.read().decode(errors="replace")
        if field != "note" and (field != "label" or value not in (*LABELS, "")):
            raise HTTPException(400, f"Expected a note, or a label: {' or '.join(LABELS)}.")

        def write_field() -> None:
            with self._context.open_records() as records:
                record = _find_record(records, request)
                if field == "note":
                    records.set_note(record, value)
                else:
                    records.set_label(record, cast(Label, value) or None)

        await run_in_threadpool(write_field)
        return Response(status_code=204)

    def _delete_call(self, request: Request) -> Response:
        with self._context.open_records() as records:
            rows = records.list_parties(_find_record(records, request))
            self._open_audio_directory(records).delete_files(records.delete_records(rows))
        self._checker.forget_records([row.id for row in rows])
        return Response(status_code=204)

    def _load_call(
        self, request: Request, embed_audio: bool
    ) -> tuple[list[Record], list[Party], ModelInfo]:
        """Return the requested record, then those of the other parties, and the view of each."""
        with self._context.open_records() as records:
            rows = records.list_parties(_find_record(records, request))
            model_info = read_model_infos(records.database)[rows[0].model_id]
            audios = [self._find_audio(records, row) for row in rows]
        parties = [
            replace(
                create_stored_party(row.summary, model_info.ready, audio, embed_audio),
                stored_time=format_timestamp(row.time),
                annotation=row.annotation,
            )
            for row, audio in zip(rows, audios, strict=True)
        ]
        return rows, parties, model_info

    def _find_audio(self, records: Records, record: Record) -> StoredAudio | None:
        stored_audio = self._open_audio_directory(records).read_audio(record.id)
        return stored_audio or self._checker.find_audio(record.id)

    def _open_audio_directory(self, records: Records) -> AudioDirectory:
        return AudioDirectory(self._context.history_file, records.open_transaction)


def _find_record(records: Records, request: Request) -> Record:
    if not (record := records.find_record(request.path_params["id"])):
        raise HTTPException(404, NOT_FOUND)
    return record


def _parse_position(request: Request) -> int | None:
    """Return the `before` parameter, a summary id, or None if it is absent or malformed."""
    text = request.query_params.get("before", "")
    return int(text) if text.isdecimal() and len(text) < 19 else None
