"""Dataset readers: manifests, real/ and fake/ directories, ASVspoof and In-the-Wild."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from snap_agent.audio.discovery import iter_audio_files
from snap_agent.errors import ConfigError

Purpose = Literal["train", "eval"]

IS_SYNTHETIC = {
    **dict.fromkeys(["bonafide", "bona-fide", "real", "genuine", "human"], False),
    **dict.fromkeys(["spoof", "fake", "synthetic"], True),
}
PATH_COLUMNS = ("path", "file")  # In-the-Wild says "file"
PROTOCOL_NAME = re.compile(
    r"ASVspoof2019\.LA\.cm\..*\.txt|trial_metadata\.txt|ASVspoof5\.(train|\w+\.track_1)\.tsv"
)


@dataclass(frozen=True)
class Clip:
    path: Path
    is_synthetic: bool
    # Other columns, by lowercase name. Fitting and evaluation read speaker, generator, kind and
    # source.
    tags: dict[str, str] = field(default_factory=dict)
    # False for subsets that published ASVspoof 2021 results exclude; its scorer requires every row.
    is_counted: bool = True

    def get_tag(self, column: str) -> str:
        return self.tags.get(column, "")


def read_datasets(locations: Iterable[Path], purpose: Purpose) -> list[Clip]:
    """Return the clips of `locations`, deduplicated by path.

    `purpose` selects the partition of a complete ASVspoof release. Raises ConfigError if a dataset
    is unreadable, malformed or empty, or if a path has conflicting labels.
    """
    clips: dict[Path, Clip] = {}
    for location in locations:
        try:
            dataset = list(_read_dataset(location, purpose))
        except OSError as error:
            raise ConfigError(f"{error.filename}: {error.strerror}.") from error
        if not dataset:
            raise ConfigError(f"{location}: lists no clips.")
        for clip in dataset:
            clip.tags["source"] = clip.get_tag("source") or location.resolve().stem
            if clips.setdefault(clip.path, clip).is_synthetic != clip.is_synthetic:
                raise ConfigError(f"{clip.path}: has conflicting labels. Remove one of its rows.")
    return list(clips.values())


def _read_dataset(location: Path, purpose: Purpose) -> Iterator[Clip]:
    if not location.is_dir():
        is_protocol = PROTOCOL_NAME.fullmatch(location.name)
        return _read_protocol(location) if is_protocol else _read_manifest(location)
    if (location / "meta.csv").is_file():
        return _read_manifest(location / "meta.csv")
    classes = [entry for entry in sorted(location.iterdir()) if entry.name.lower() in IS_SYNTHETIC]
    if classes:
        return (clip for directory in classes for clip in _read_class_directory(directory))
    return _read_protocol(_find_protocol(location, purpose))


def _read_manifest(manifest: Path) -> Iterator[Clip]:
    try:
        text = manifest.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{manifest}: is not UTF-8 text. Save it as CSV UTF-8.") from error
    for delimiter in "\t,;":
        table = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in table if "".join(row).strip())
        try:
            header = next((row for row in rows if _is_header(row)), None)
            if header:
                for row in rows:
                    yield _parse_manifest_row(manifest, table.line_num, header, row)
                return
        except csv.Error as error:
            raise ConfigError(f"{manifest}, line {table.line_num}: {error}.") from error
    raise ConfigError(
        f"{manifest}: has no header row. Name the columns path and label, separated by tabs, "
        "commas or semicolons."
    )


def _is_header(row: list[str]) -> bool:
    names = {cell.lower() for cell in row}
    return "label" in names and not names.isdisjoint(PATH_COLUMNS)


def _parse_manifest_row(
    manifest: Path, line_number: int, header: list[str], row: list[str]
) -> Clip:
    location = f"{manifest}, line {line_number}"
    # A quoted cell may span lines; a label on a continuation line indicates an unclosed quote.
    later_lines = "\n".join(cell.partition("\n")[2] for cell in row).lower()
    if IS_SYNTHETIC.keys() & {token.strip(' "') for token in re.split(r"[\t,;\n]", later_lines)}:
        raise ConfigError(f"{location}: unclosed quote from a previous line. Close the quote.")
    if any(row[len(header) :]):
        raise ConfigError(
            f"{location}: has more cells than the header. Quote cells with separators."
        )
    tags = {name.lower(): cell for name, cell in zip(header, row, strict=False) if name and cell}
    label = tags.pop("label", "")
    if label.lower() not in IS_SYNTHETIC:
        raise ConfigError(
            f"{location}: label is {label!r}. Use bonafide or spoof (or real or fake)."
        )
    name = next((tags.pop(column) for column in PATH_COLUMNS if column in tags), "")
    path = manifest.parent / name.replace("\\", "/")
    if not path.is_file():
        raise ConfigError(f"{location}: no file {name!r}. Paths are relative to the manifest.")
    return Clip(path, IS_SYNTHETIC[label.lower()], tags)


def _read_class_directory(directory: Path) -> Iterator[Clip]:
    """Yield clips, tagged with their subdirectory as speaker (genuine) or generator."""
    is_synthetic = IS_SYNTHETIC[directory.name.lower()]
    for path in iter_audio_files(directory):
        subdirectory = "".join(path.relative_to(directory).parts[:-1][:1])
        yield Clip(path, is_synthetic, {"generator" if is_synthetic else "speaker": subdirectory})


def _find_protocol(directory: Path, purpose: Purpose) -> Path:
    def list_protocols(root: Path, max_depth: int) -> list[Path]:
        patterns = (f"{'*/' * depth}*.t[xs][tv]" for depth in range(max_depth))
        candidates = (path for pattern in patterns for path in root.glob(pattern))
        return sorted(
            path
            for path in candidates
            if PROTOCOL_NAME.fullmatch(path.name)
            and path.parent.name != "ASV"
            and (audio_directory := _find_audio_directory(path))
            and audio_directory.is_relative_to(directory.resolve())
        )

    # The protocol of a partition directory is located under its parent.
    is_partition = directory.name.startswith(("ASVspoof", "flac"))
    candidates = list_protocols(directory, 5) or (
        list_protocols(directory.resolve().parent, 4) if is_partition else []
    )
    if len(candidates) > 1:
        candidates = [path for path in candidates if f".{purpose}." in path.name] or candidates
    if len(candidates) > 1:
        raise ConfigError(
            f"{directory}: contains multiple ASVspoof protocols. Pass one to --data, such as "
            f" {candidates[0]}."
        )
    if not candidates:
        raise ConfigError(
            f"{directory}: contains no real/ and fake/ directories, meta.csv or ASVspoof protocol "
            "with audio. Use one of these layouts, or pass a manifest to --data."
        )
    return candidates[0]


def _find_audio_directory(protocol: Path) -> Path | None:
    with protocol.open(errors="replace") as lines:
        first_id = "".join(lines.readline().split()[1:2])
    for ancestor in protocol.resolve().parents[:4] if re.fullmatch(r"\w+", first_id) else []:
        for pattern in "flac*", "ASVspoof*/flac*":
            if clip := next(ancestor.glob(f"{pattern}/{first_id}.flac"), None):
                return clip.parent
    return None


def _read_protocol(protocol: Path) -> Iterator[Clip]:
    """Yield the clips of `protocol`. Only its speaker and clip columns have fixed indices."""
    audio_directory = _find_audio_directory(protocol)
    if audio_directory is None:
        raise ConfigError(
            f"{protocol}: no flac directory with its clips was found. Extract the protocol and "
            "the audio into one directory."
        )
    for line_number, text in enumerate(protocol.read_text(errors="replace").splitlines(), 1):
        cells = text.split()
        if not cells:
            continue
        if not {"spoof", "bonafide"} & {*cells[2:]}:
            raise ConfigError(f"{protocol}, line {line_number}: has no label. Use the CM keys.")
        is_synthetic = "spoof" in cells[2:]
        attack = cells[cells.index("spoof", 2) - 1] if is_synthetic else ""
        tags = {"speaker": cells[0], "generator": attack if attack != "-" else ""}
        is_counted = not any(cell.startswith(("progress", "hidden")) for cell in cells[2:])
        yield Clip(audio_directory / f"{cells[1]}.flac", is_synthetic, tags, is_counted)
