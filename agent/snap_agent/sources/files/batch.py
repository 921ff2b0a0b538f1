"""Read finished files and directories."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from io import BufferedReader
from itertools import groupby
from pathlib import Path

from snap_agent.audio.discovery import is_non_audio_file, walk_files
from snap_agent.audio.reader import describe_read_error
from snap_agent.events import Error
from snap_agent.pipeline.items import ScorerInput
from snap_agent.sources.context import SourceContext, SourceOptions
from snap_agent.sources.files.prefetch import Prefetcher
from snap_agent.sources.files.reader import FileReader, InputFile, create_reader
from snap_agent.sources.files.rotation import ConcatenatedFile, group_rotated_files
from snap_agent.sources.source import Source, SourceMode

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FileSource:
    name: str
    mode: SourceMode = "stored"
    is_device: bool = False

    @classmethod
    def start(cls, sources: Sequence["FileSource"], context: SourceContext) -> None:
        """Read all `sources` on one thread, so that events follow the order of the inputs."""
        names = [source.name for source in sources]
        items = segment_paths(names, create_reader(context), context.reader_process_count)
        context.spawn_thread(
            names[0], lambda: context.enqueue_items(context.iterate_pausable(items))
        )

    def count_files(self) -> int:
        """Return an estimate for the progress bar, without decoding."""
        if not Path(self.name).is_dir():
            return 1
        paths = walk_files(self.name, lambda error: None)
        return sum(not is_non_audio_file(path) for path in paths)


def open_source(name: str, options: SourceOptions) -> Source:
    return FileSource(name)


def segment_paths(
    paths: Iterable[str], reader: FileReader, process_count: int = 0
) -> Iterator[ScorerInput]:
    """Yield the items of files and directories in order. Failures become `Error` items."""
    with closing(Prefetcher(reader, process_count)) as prefetcher:
        for is_directory, names in groupby(paths, lambda name: bool(name) and Path(name).is_dir()):
            if is_directory:
                for name in names:
                    yield from _segment_directory(name, reader, prefetcher)
            else:
                yield from _segment_files(names, reader, prefetcher, is_explicit_input=True)


def _segment_files(
    names: Iterable[str], reader: FileReader, prefetcher: Prefetcher, is_explicit_input: bool
) -> Iterator[ScorerInput]:
    """The files of a rotated capture are one input, which has the name of the first."""
    for is_rotated, groups in groupby(group_rotated_files(names), lambda group: len(group) > 1):
        if not is_rotated:
            yield from prefetcher.segment_files((name for [name] in groups), is_explicit_input)
            continue
        for group in groups:
            log.info("%s: read as one capture with %d later file(s)", group[0], len(group) - 1)
            with BufferedReader(ConcatenatedFile(group)) as file:
                yield from reader.read_input(InputFile(group[0], file, is_explicit_input=True))


def _segment_directory(
    directory: str, reader: FileReader, prefetcher: Prefetcher
) -> Iterator[ScorerInput]:
    listing_errors: list[OSError] = []
    is_empty, reader.skipped_file_count = True, 0
    names = map(str, walk_files(directory, listing_errors.append))
    for item in _segment_files(names, reader, prefetcher, is_explicit_input=False):
        is_empty = False
        yield item
    for error in listing_errors:
        yield Error(error.filename, describe_read_error(error))
    if reader.skipped_file_count:
        log.info("%s: skipped %d file(s) that are not audio", directory, reader.skipped_file_count)
    if is_empty and not listing_errors:
        yield Error(directory, "the directory holds no audio files")
