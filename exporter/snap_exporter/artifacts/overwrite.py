"""Checks, before a command starts its work, that it will replace only files from snap-model."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import yaml

from snap_agent.errors import ConfigError
from snap_agent.model.catalog import GRAPH_FILE, HEAD_FILE, RECIPE_FILE
from snap_agent.model.contract import METADATA_KEY
from snap_exporter.artifacts.model_card import BEGIN_MARKER, END_MARKER
from snap_exporter.artifacts.model_directory import CARD_FILE
from snap_exporter.graph.builder import PRODUCER
from snap_exporter.recipe import Recipe, load_recipe

MAX_INSPECTED_BYTES = 1 << 20
# Each pattern matches the start of a file that any release of snap-model wrote.
GRAPH_PATTERN = rf"\x08.\x12.{PRODUCER}"
HEAD_PATTERN = rf'.{{8}}\{{"__metadata__":\{{"{METADATA_KEY}":'
CARD_PATTERN = f".*{BEGIN_MARKER}.*{END_MARKER}"  # only the text between the markers is replaced
AUDIT_PATTERNS = {
    "audit.json": r'\{\s*"format_version": \d+,\s*"written_by": "snap-model ',
    "audit.html": r"<!doctype html>.*<title>Audit of .*>Written by snap-model ",
}
METRICS_PATTERN = r'\{\s*"format_version": \d+,\s*"sets": \{'
# These have a third party's format, so they count as snap-model's only beside its metrics.json.
EVALUATION_PATTERNS = {
    "scores-{}.txt": r"\S+ -?(\d+\.\d{6}|inf)\r?\n",
    "scores-{}.tsv": r"filename\tcm-score\r?\n",
    "keys-{}.tsv": r"filename\tcm-label\r?\n",
    "det.png": r"\x89PNG.{0,100}Software\x00Matplotlib",
}


def check_model_output(directory: Path, recipe: Recipe | None) -> None:
    """Raise ConfigError if saving a model to `directory` would change a file of the user's.

    `recipe` is the recipe to be saved, or None if it is not known yet. An existing recipe file
    that equals it is left untouched, and so is allowed.
    """
    patterns = {GRAPH_FILE: GRAPH_PATTERN, HEAD_FILE: HEAD_PATTERN, CARD_FILE: CARD_PATTERN}
    for name, pattern in patterns.items():
        _check_file(directory / name, _matches_pattern(directory / name, pattern))
    recipe_file, is_replaceable = directory / RECIPE_FILE, False
    with suppress(ConfigError, OSError):
        is_replaceable = load_recipe(recipe_file) == recipe or _is_generated_recipe(recipe_file)
    _check_file(recipe_file, is_replaceable)


def check_audit_output(directory: Path) -> None:
    """Raise ConfigError if an audit's files would replace files of the user's in `directory`."""
    for name, pattern in AUDIT_PATTERNS.items():
        _check_file(directory / name, _matches_pattern(directory / name, pattern))


def check_evaluation_output(directory: Path, set_names: Iterable[str]) -> None:
    """Raise ConfigError if the results for `set_names` would replace files of the user's."""
    has_results = _matches_pattern(directory / "metrics.json", METRICS_PATTERN)
    _check_file(directory / "metrics.json", has_results)
    for set_name in set_names:
        for template, pattern in EVALUATION_PATTERNS.items():
            file = directory / template.format(set_name)
            _check_file(file, has_results and _matches_pattern(file, pattern))


def _is_generated_recipe(file: Path) -> bool:
    """Return whether `file` is beside a head, and is byte for byte what the YAML dumper emits."""
    text = file.read_text("utf-8")
    is_canonical = text == yaml.safe_dump(yaml.safe_load(text), sort_keys=False)
    return is_canonical and file.with_name(HEAD_FILE).is_file()


def _matches_pattern(file: Path, pattern: str) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return bool(re.match(pattern.encode(), stream.read(MAX_INSPECTED_BYTES), re.DOTALL))


def _check_file(file: Path, is_replaceable: bool) -> None:
    if file.parent.exists() and not file.parent.is_dir():
        raise ConfigError(f"{file.parent}: is a file; --out must be a directory.")
    if os.path.lexists(file) and not is_replaceable:
        raise ConfigError(
            f"{file}: exists, and was not written by snap-model, so it will not be "
            "overwritten. Move it, or give another --out."
        )
