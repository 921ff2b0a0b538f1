"""The models that the console has adapted for a history, and the one that is in use."""

import json
import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec import Struct

from snap_agent.history.database import open_database, read_setting, write_setting
from snap_agent.model.catalog import DEFAULT_MODEL, GRAPH_FILE, list_shipped_models

ADAPTED_NAME = re.compile(r"adapted-\d{8}-\d{6}")


class DetectorOptions(Struct, frozen=True):
    """The settings of the latest run that affect scores. The field names are stored."""

    model: str = DEFAULT_MODEL
    threshold: float | None = None
    false_alarm_rate: float | None = None
    ignore: tuple[str, ...] = ()


class _Selection(Struct):
    """The field names are stored."""

    base_model: str
    name: str


def get_models_directory(history_file: Path) -> Path:
    return Path(f"{history_file.resolve()}.models")


def normalize_model(model: str) -> str:
    """Return `model` in a form that does not depend on the working directory."""
    return model if model in list_shipped_models() else os.path.abspath(model)  # noqa: PTH100


def read_detector_options(database: sqlite3.Connection) -> DetectorOptions | None:
    stored = read_setting(database, "detector_options")
    return msgspec.convert(json.loads(stored), DetectorOptions) if stored else None


def write_detector_options(database: sqlite3.Connection, options: DetectorOptions) -> None:
    absolute_options = msgspec.structs.replace(
        options,
        model=normalize_model(options.model),
        ignore=tuple(str(Path(name).absolute()) for name in options.ignore),
    )
    write_setting(database, "detector_options", json.dumps(msgspec.to_builtins(absolute_options)))


def select_adapted_model(database: sqlite3.Connection, base_model: str, name: str | None) -> None:
    """Make runs on this history use the model `name` instead of `base_model`; None reverts it."""
    selection = name and json.dumps(
        msgspec.to_builtins(_Selection(normalize_model(base_model), name))
    )
    write_setting(database, "adapted_model", selection)


def resolve_model(history_file: Path | None, model: str) -> str:
    """Return the directory of the model that replaces `model` for this history, or else `model`.

    Raises ConfigError if `history_file` exists and is not a history.
    """
    if not (history_file and (directory := get_models_directory(history_file)).is_dir()):
        return model
    with closing(open_database(history_file)) as database:
        stored = read_setting(database, "adapted_model")
    selection = stored and msgspec.convert(json.loads(stored), _Selection)
    if (
        selection
        and selection.base_model == normalize_model(model)
        and ADAPTED_NAME.fullmatch(selection.name)
        and (directory / selection.name / GRAPH_FILE).is_file()
    ):
        return str(directory / selection.name)
    return model
