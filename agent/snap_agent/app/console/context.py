"""What the console's pages share: the history, the running agents and the templates."""

from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from starlette.responses import HTMLResponse, RedirectResponse

from snap_agent.app.config.settings import Settings
from snap_agent.app.daemon.ipc import Message, list_running_agents, send_request
from snap_agent.errors import SnapError
from snap_agent.events import parse_origin
from snap_agent.formatting.times import format_local_time
from snap_agent.history.model_selection import (
    DetectorOptions,
    normalize_model,
    read_detector_options,
)
from snap_agent.history.records import Records, open_records
from snap_agent.sinks.report.html_report import create_environment

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"


@dataclass(frozen=True)
class ConsoleContext:
    history_file: Path  # resolved
    base_path: str  # "/SECRET/"; every link is relative to it
    settings: Settings
    model_override: str | None

    def open_records(self) -> AbstractContextManager[Records]:
        return open_records(self.history_file)

    def read_detector_options(self) -> DetectorOptions:
        """Return the options of the latest run on this history, or else those of the settings."""
        with self.open_records() as records:
            options = read_detector_options(records.database)
        options = options or msgspec.convert(self.settings, DetectorOptions, from_attributes=True)
        model = normalize_model(self.model_override or options.model)
        return msgspec.structs.replace(options, model=model)

    def query_agents(self) -> list[Message]:
        """Return the status of each running agent, with `is_own` if it writes this history."""
        statuses = []
        for agent in list_running_agents():
            with suppress(SnapError):  # it is exiting
                status = send_request(agent, {"command": "status"})
                statuses.append(
                    status | {"is_own": status.get("history") == str(self.history_file)}
                )
        return statuses

    def send_command(self, pid: int, command: str) -> None:
        """Raises SnapError if the agent does not respond."""
        if not (agents := [agent for agent in list_running_agents() if agent["pid"] == pid]):
            raise SnapError(f"The agent with pid {pid} has stopped.")
        send_request(agents[0], {"command": command})

    def render_template(self, name: str, status_code: int = 200, **values: Any) -> HTMLResponse:
        template = create_environment(TEMPLATE_DIRECTORY).get_template(name)
        page = template.render(
            base_path=self.base_path,
            history_file=str(self.history_file),
            format_local_time=format_local_time,
            parse_origin=parse_origin,
            **values,
        )
        return HTMLResponse(page.encode(errors="backslashreplace"), status_code)

    def redirect_to(self, path: str) -> RedirectResponse:
        return RedirectResponse(self.base_path + path, 303)
