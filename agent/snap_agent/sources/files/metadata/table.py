"""Reads the CSV file of --metadata."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from snap_agent.errors import ConfigError
from snap_agent.sources.files.metadata.dates import DateParser

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 30  # above the header
# In order of preference. Names are compared without underscores.
FILE_COLUMNS = (
    *("file", "filename", "filepath", "recordingfile", "audiofile", "path", "recording", "input"),
)
ID_COLUMNS = ("call_id", "caller", "callee")
_ALIASES = {"callid": "call_id", "left": "channel_0", "right": "channel_1"}


class Row(NamedTuple):
    line_number: int
    file: str
    began: datetime | None
    cells: list[str]


@dataclass(frozen=True)
class MetadataTable:
    columns: dict[str, int]  # the index of each column but the file's and `began`, by its name
    rows: list[Row]

    def get_values(self, row: Row) -> dict[str, str]:
        """Return the non-empty cells of `row` by column name."""
        values = {name: _clean_cell(row.cells[index]) for name, index in self.columns.items()}
        return {name: value for name, value in values.items() if value}


def read_table(file: Path) -> MetadataTable:
    """Return the content of `file`. Raises ConfigError, which names the line and the value."""
    try:
        return _parse_table(file.read_bytes().decode("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise ConfigError(f'{file}: is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except ValueError as error:
        raise ConfigError(f"{file}: {error}") from None


def _parse_table(text: str) -> MetadataTable:
    lines = io.StringIO(text, newline=None).readlines()
    header_index, delimiter = _find_header(lines)
    (_, header), *records = _read_records(lines, header_index, delimiter)
    columns = _index_columns(header)
    width, file_index = len(header), columns.pop(_find_file_column(list(columns)) or "")
    began_index = columns.pop("began", None)
    id_indices = [columns[name] for name in ID_COLUMNS if name in columns]
    has_exponents = "E+" in text
    date_parser = DateParser(
        _clean_cell(cells[began_index or 0]) for _, cells in records if cells[began_index:]
    )
    rows = []
    for line_number, cells in records:
        if cells == header:  # exports that were concatenated
            continue
        if len(cells) != width:
            if "".join(cells[width:]).strip():
                raise ValueError(
                    f"line {line_number} has more cells than the header's {width}. "
                    f"Quote a value that contains {delimiter!r}."
                )
            cells += [""] * (width - len(cells))
        for index in id_indices if has_exponents else ():
            if re.fullmatch(r"\d([.,]\d+)?E\+\d+", cells[index].strip()):
                raise ValueError(
                    f"line {line_number}: {header[index]} is {cells[index]!r}, a number that a "
                    "spreadsheet has rounded. Export that column as text."
                )
        name, began = _clean_cell(cells[file_index]), None
        if name and began_index is not None and (date := _clean_cell(cells[began_index])):
            try:
                began = date_parser.parse_date(date)
            except ValueError as error:
                raise ValueError(
                    f"line {line_number}: began {date[:60]!r} {error}. "
                    "Write dates as 2027-01-31 14:30:00."
                ) from None
        rows.append(Row(line_number, name, began, cells))
    return MetadataTable(columns, rows)


def _read_records(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each record that is not blank, from `lines[start]`."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = start + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line_number, cells
            line_number = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line_number} is not valid CSV: {error}. Check its quotes."
        ) from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Return the index and the delimiter of the widest early line that has a file column."""
    best_width, best = 0, None
    for index, line in enumerate(islice(lines, MAX_TITLE_LINES)):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter), [])
            names = list(filter(None, map(_normalize_name, cells)))
            if len(names) > best_width and _find_file_column(names):
                best_width, best = len(names), (index, delimiter)
    if best is None:
        raise ValueError("has no header with a column named file. Name the recordings' column so.")
    return best


def _find_file_column(names: list[str]) -> str | None:
    names_by_key = {name.replace("_", ""): name for name in names}
    return next((names_by_key[key] for key in FILE_COLUMNS if key in names_by_key), None)


def _index_columns(header: list[str]) -> dict[str, int]:
    columns: dict[str, int] = {}
    for index, cell in enumerate(header):
        name = _normalize_name(cell) or f"column_{index + 1}"
        if name in columns:
            raise ValueError(f"the header has two columns named {name}. Rename one.")
        columns[name] = index
    if {"channel_1", "channel_2"} <= columns.keys() and "channel_0" not in columns:
        raise ValueError(
            "has channel_1 and channel_2, but channels count from 0. "
            "Name the first two channel_0 and channel_1."
        )
    return columns


def _normalize_name(cell: str) -> str:
    """Return "call_id" for "Call ID", and "channel_0" for "Channel0 name"."""
    name = re.sub(r"[\s_\-\"]+", "_", unicodedata.normalize("NFKC", cell).lower()).strip("_")
    name = re.sub(r"^channel_?(\d+)(_?name)?$", r"channel_\1", name)
    return _ALIASES.get(name, name)


def _clean_cell(cell: str) -> str:
    """Remove padding, and the ="..." with which exports keep a number's leading zeros."""
    cell = cell.strip()
    return cell[2:-1] if cell[:2] == '="' and cell[-1] == '"' else cell
