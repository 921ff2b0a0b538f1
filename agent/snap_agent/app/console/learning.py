"""The Learn page: runs `snap-model adapt` on the labels, and switches the agents' model."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock, Thread
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from snap_agent.app.console.context import ConsoleContext
from snap_agent.errors import ConfigError
from snap_agent.history.database import read_model_infos
from snap_agent.history.model_selection import (
    ADAPTED_NAME,
    get_models_directory,
    resolve_model,
    select_adapted_model,
)
from snap_agent.model.catalog import GRAPH_FILE, HEAD_FILE, list_shipped_models
from snap_agent.storage import compute_file_digest, write_private_file

COMPARISON_FILE = "comparison.json"
BASE_NAME = "original"  # in URLs, the model that the others were adapted from
# A process of its own: the memory is returned afterwards, and it can be stopped.
ADAPT_COMMAND = [sys.executable, "-P", "-m", "snap_exporter.cli", "adapt"]


@dataclass
class _Job:
    process: "subprocess.Popen[str]"
    last_message: str = ""  # from its standard error
    comparison: dict[str, Any] | None = None  # set only if no model was written
    is_running: bool = True
    has_failed: bool = False


class LearnPages:
    def __init__(self, context: ConsoleContext) -> None:
        self._context, self._lock = context, Lock()
        self._directory = get_models_directory(context.history_file)
        self._job: _Job | None = None
        self._thread: Thread | None = None

    def list_routes(self) -> list[Route]:
        return [
            Route("/learn", self._show_page),
            Route("/learn", self._start_job, methods=["POST"]),
            Route("/models/{name}/select", self._select_model, methods=["POST"]),
            Route("/models/{name}", self._delete_model, methods=["DELETE"]),
        ]

    def close(self) -> None:
        if self._job and self._thread:
            self._job.process.kill()
            self._thread.join()

    def _show_page(self, request: Request) -> Response:
        base_model = self._context.read_detector_options().model
        with self._context.open_records() as records:
            label_counts = records.count_labels()
        job = self._job and replace(self._job)  # before the listing, which a finished job adds to
        return self._context.render_template(
            "learn.html",
            job=job,
            label_counts=label_counts,
            base_name=Path(base_model).name,
            active_name=self._get_active_name(base_model),
            models=self._list_models(base_model),
            agents=[agent for agent in self._context.query_agents() if agent["is_own"]],
        )

    def _start_job(self, request: Request) -> Response:
        options = self._context.read_detector_options()
        with self._lock:
            if self._job and self._job.is_running:
                raise HTTPException(409, "Learning is already in progress. Wait for its result.")
            self._directory.mkdir(0o700, exist_ok=True)
            output_directory = self._directory / time.strftime("adapted-%Y%m%d-%H%M%S")
            command = [
                *(*ADAPT_COMMAND, self._find_fitted_model(options.model), "--json"),
                *("--history", str(self._context.history_file), "--out", str(output_directory)),
                *("--provider", self._context.settings.provider),
                *(["--ignore", *options.ignore] if options.ignore else []),
            ]
            output_directory.mkdir(0o700)
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
                env=os.environ | {"PYTHONIOENCODING": "utf-8"},
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
            self._job = _Job(process)
            arguments = self._job, output_directory, options.model
            self._thread = Thread(target=_monitor_job, args=arguments, daemon=True)
            self._thread.start()
        return Response(status_code=202)

    def _select_model(self, request: Request) -> Response:
        name, base_model = request.path_params["name"], self._context.read_detector_options().model
        if name != BASE_NAME:
            self._check_model_exists(name, base_model)
        with self._context.open_records() as records, records.open_transaction() as database:
            select_adapted_model(database, base_model, None if name == BASE_NAME else name)
        for agent in self._context.query_agents():
            if agent["is_own"]:
                self._context.send_command(agent["pid"], "reload model")
        return Response(status_code=204)

    def _delete_model(self, request: Request) -> Response:
        name, base_model = request.path_params["name"], self._context.read_detector_options().model
        self._check_model_exists(name, base_model)
        if name == self._get_active_name(base_model):
            raise HTTPException(409, "This model is in use. Switch to another one first.")
        shutil.rmtree(self._directory / name)
        return Response(status_code=204)

    def _get_active_name(self, base_model: str) -> str:
        model = resolve_model(self._context.history_file, base_model)
        return BASE_NAME if model == base_model else Path(model).name

    def _list_models(self, base_model: str) -> dict[str, dict[str, Any]]:
        """Return the comparison of each model adapted from `base_model`, by name, newest first."""
        models = {}
        for file in sorted(self._directory.glob(f"*/{COMPARISON_FILE}"), reverse=True):
            with suppress(OSError, ValueError):
                comparison = json.loads(file.read_bytes())
                is_usable = (
                    ADAPTED_NAME.fullmatch(file.parent.name)
                    and file.with_name(GRAPH_FILE).is_file()
                )
                if is_usable and comparison.get("base_model") == base_model:
                    models[file.parent.name] = comparison
        return models

    def _check_model_exists(self, name: str, base_model: str) -> None:
        if name not in self._list_models(base_model):
            raise HTTPException(404, f"There is no model {name!r}. Reload the page.")

    def _find_fitted_model(self, model: str) -> str:
        """Return the name or directory that has the head of `model`. Raises ConfigError."""
        if model in list_shipped_models() or not (file := Path(model)).is_file():
            return model
        if file.name == GRAPH_FILE and file.with_name(HEAD_FILE).is_file():
            return str(file.parent)
        digest = compute_file_digest(file)
        with self._context.open_records() as records:
            for info in read_model_infos(records.database).values():
                if info.ready.model_sha256 == digest and info.ready.model in list_shipped_models():
                    return info.ready.model
        raise ConfigError(
            f"{model} is only a graph, and learning needs the directory that it was exported "
            "from. Run the agent with --model DIRECTORY."
        )


def _monitor_job(job: _Job, output_directory: Path, base_model: str) -> None:
    """Follow the progress of `job`, then store its comparison or remove its directory."""
    with job.process as process:
        assert process.stdout and process.stderr
        for line in process.stderr:  # stdout is one short line, which its pipe can hold
            job.last_message = line.strip().removeprefix("snap-model: ") or job.last_message
        output = process.stdout.read()
    try:
        comparison = json.loads(output) if output else None
        if process.returncode or not comparison:
            job.has_failed, job.comparison = True, comparison
        else:
            comparison |= {"base_model": base_model, "time": time.time()}
            with write_private_file(output_directory / COMPARISON_FILE) as stream:
                stream.write(json.dumps(comparison).encode())
    except (OSError, ValueError) as error:
        job.has_failed, job.last_message = True, str(error)
    if job.has_failed:
        shutil.rmtree(output_directory, ignore_errors=True)
    job.is_running = False
