"""Convert one input to scorer items: a recording, a capture, or an archive of them.

A batch, --follow, standard input and the Python API all read through `FileReader`.
"""

import gzip
import io
import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from threading import Event
from typing import Any, BinaryIO, cast

from snap_agent.audio.containers import FileSlice, RawFormat
from snap_agent.audio.decode import AudioChunk, AudioGap
from snap_agent.audio.discovery import (
    is_document,
    is_document_suffix,
    is_excluded_file,
    is_non_audio_file,
)
from snap_agent.audio.file_types import (
    HEADER_BYTES,
    FileType,
    describe_unsupported_format,
    detect_file_type,
)
from snap_agent.audio.reader import READ_ERRORS, describe_read_error, read_recording, read_stream
from snap_agent.errors import InputError, report_internal_error
from snap_agent.events import Error, GapReason
from snap_agent.history.result_cache import ResultCache
from snap_agent.history.scan import RecordingScan, mark_incomplete
from snap_agent.pipeline.items import Ended, ScorerInput
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.pipeline.segmentation.tracks import segment_tracks
from snap_agent.sources.context import SourceContext
from snap_agent.sources.files import archives
from snap_agent.sources.files.archives import MAX_NESTING_DEPTH, ExtractionBudget, LimitError
from snap_agent.sources.streaming import GuardedStream, PipeReader, replace_paused_audio
from snap_agent.storage import open_shared

INTERRUPTED = "not read, as the run was interrupted"


@dataclass(frozen=True)
class InputFile:
    name: str  # of an archive member: "ARCHIVE/MEMBER"
    file: BinaryIO  # seekable
    is_explicit_input: bool  # False if found in a directory or an archive: it may not be audio
    status: os.stat_result | None = None  # only if `file` has its own descriptor
    budget: ExtractionBudget | None = None
    depth: int = 0  # the number of enclosing archives
    suffix: str | None = None  # overrides the suffix of `name`
    is_media: bool = False  # see `archives.Member`

    @classmethod
    def from_open_file(cls, name: str, file: BinaryIO, is_explicit_input: bool) -> "InputFile":
        return cls(name, file, is_explicit_input, os.fstat(file.fileno()))

    @property
    def is_regular_file(self) -> bool:
        return self.status is not None and stat.S_ISREG(self.status.st_mode)


@dataclass
class FileReader:
    factory: SegmenterFactory
    raw: RawFormat | None = None
    stop: Event = field(default_factory=Event)
    compute_hashes: bool = False
    result_cache: ResultCache | None = None
    idle_s: float = 15.0  # ends a call in a capture
    rtp_codec: str | None = None
    # An output needs the samples, so a stored result is used only if its hash is listed next.
    requires_audio: bool = False
    reported_hashes: Collection[str] = ()
    skipped_file_count: int = 0

    def read_input(self, input_file: InputFile) -> Iterator[ScorerInput]:
        """Yield the items of a seekable file; a failure becomes an `Error` item.

        Yields nothing for a file that is neither an explicit input nor audio.
        """
        try:
            yield from self._read_by_type(input_file)
        except LimitError as error:
            if input_file.depth:
                raise
            yield Error(input_file.name, str(error))
        except (*READ_ERRORS, *archives.CORRUPTION_ERRORS) as error:
            yield Error(input_file.name, _describe_error(error))
        except Exception as error:  # one file must not end a batch
            yield Error(input_file.name, report_internal_error(error))

    def read_pipe(
        self, name: str, descriptor: int, suffix: str, is_paused: Callable[[], bool] = bool
    ) -> Iterator[ScorerInput]:
        """Like `read_input`, for a `descriptor` that cannot seek. Paused audio is skipped."""
        with closing(PipeReader(descriptor, self.stop)) as pipe:
            stream = GuardedStream(pipe.poll, (OSError,))
            yield from self._read_stream(name, stream, suffix, is_paused)

    def start_scan(
        self, input_file: InputFile, suffix: str
    ) -> tuple[RecordingScan, list[ScorerInput]]:
        """Return a new scan, and the items of a stored result if that can replace the scan."""
        scan = RecordingScan(
            *(input_file.name, suffix, input_file.file, input_file.status, self.compute_hashes),
            is_archive_member=input_file.depth > 0,
        )
        if self.result_cache and self.compute_hashes:
            result = scan.find_cached_result(self.result_cache)
            if result and (not self.requires_audio or scan.state.sha256 in self.reported_hashes):
                return scan, scan.recall_result(result, self.create_stream_id)
            scan.load_previous_scans(self.result_cache, result)
        return scan, []

    def create_stream_id(self) -> str:
        return self.factory.create_origin("").stream

    def _read_by_type(self, input_file: InputFile) -> Iterator[ScorerInput]:
        path, file = PurePosixPath(input_file.name.replace("\\", "/")), input_file.file
        suffix = path.suffix.lower() if input_file.suffix is None else input_file.suffix
        head = file.read(HEADER_BYTES)
        file.seek(0)
        file_type = detect_file_type(head, suffix)
        is_skippable = not (input_file.is_explicit_input or input_file.is_media) and is_document(
            PurePosixPath(path.stem + suffix), head
        )
        if is_skippable and file_type != "audio":
            self.skipped_file_count += 1
        elif file_type == "unreadable":
            raise InputError(describe_unsupported_format(head, suffix))
        elif file_type in ("audio", "capture"):
            # Any bytes decode as raw audio, including those of a log or a metadata file.
            raw = None if is_skippable and is_document_suffix(suffix) else self.raw
            items = self._scan_file(input_file, file_type, suffix, raw)
            first_item = next(items)
            if is_skippable and isinstance(first_item, Error):
                self.skipped_file_count += 1
            else:
                yield first_item
                yield from items
        else:
            is_empty = True
            inner_suffix = PurePosixPath(path.stem).suffix.lower()
            for item in self._read_archive(input_file, file_type, inner_suffix):
                is_empty = False
                yield item
            if is_empty and input_file.is_explicit_input:
                raise InputError("it holds no audio files")

    def _scan_file(
        self, input_file: InputFile, file_type: FileType, suffix: str, raw: RawFormat | None
    ) -> Iterator[ScorerInput]:
        name, file = input_file.name, input_file.file
        scan, recalled_items = self.start_scan(input_file, suffix)
        if recalled_items:
            return iter(recalled_items)
        if file_type == "capture":
            # Packets appended after hashing are left for the next scan.
            read = FileSlice(file, 0, scan.state.size).read if self.compute_hashes else file.read
            return scan.annotate_capture(self._read_capture(read, name, stop=self.stop))
        chunks = scan.track_chunks(_decode_file(file, suffix, raw))
        items = segment_tracks(chunks, name, self.factory, self.stop)
        return scan.annotate_audio(items, self.factory.selection.start_s)

    def _read_stream(
        self,
        name: str,
        stream: GuardedStream,
        suffix: str,
        is_paused: Callable[[], bool],
        depth: int = 0,
    ) -> Iterator[ScorerInput]:
        head = stream.peek_head(HEADER_BYTES)
        file_type = detect_file_type(head, suffix)
        items: Iterable[ScorerInput]
        if file_type == "audio":
            chunks = replace_paused_audio(read_stream(stream, self.raw, suffix), is_paused)
            items = segment_tracks(chunks, name, self.factory)
        elif file_type == "capture":
            items = self._read_capture(stream.poll, name, is_paused=is_paused)
        elif file_type == "gzip" and depth < MAX_NESTING_DEPTH:
            read = gzip.GzipFile(fileobj=cast(Any, stream)).read1
            inner_stream = GuardedStream(read, (OSError, *archives.CORRUPTION_ERRORS))
            items = self._read_stream(name, inner_stream, "", is_paused, depth + 1)
        else:
            message = f"give a {file_type} file by name, not through a pipe"
            items = [Error(name, describe_unsupported_format(head, suffix) or message)]
        for item in items:
            if stream.error and isinstance(item, Ended):
                start_s = self.factory.selection.start_s
                yield from mark_incomplete(item, GapReason.UNREADABLE_FROM_HERE, start_s)
            elif not (stream.error and isinstance(item, Error) and not head):
                yield item
        if stream.error:
            yield Error(name, _describe_error(stream.error))

    def _read_capture(
        self, read: Callable[[int], bytes | None], name: str, **options: Any
    ) -> Iterator[ScorerInput]:
        from snap_agent.sources.captures.calls import read_capture

        return read_capture(
            read, name, self.factory, self.idle_s, rtp_codec=self.rtp_codec, **options
        )

    def _read_archive(
        self, archive: InputFile, file_type: FileType, inner_suffix: str
    ) -> Iterator[ScorerInput]:
        if archive.depth >= MAX_NESTING_DEPTH:
            raise LimitError(f"it is packed over {MAX_NESTING_DEPTH} deep; unpack it")
        budget = archive.budget or ExtractionBudget(archive.file.seek(0, io.SEEK_END))
        archive.file.seek(0)
        inner = replace(archive, status=None, budget=budget, depth=archive.depth + 1)
        if file_type in archives.DECOMPRESSORS:
            stream = io.BufferedReader(
                archives.DecompressingReader(file_type, archive.file, budget)
            )
            inner_type = detect_file_type(stream.read(HEADER_BYTES), inner_suffix)
            stream.seek(0)
            is_sequential = inner_type in ("tar", "capture")
            file = stream if is_sequential else archives.buffer_if_small(stream)
            yield from self.read_input(replace(inner, file=file, suffix=inner_suffix))
            return
        for member in archives.iterate_members(file_type, archive.file, budget):
            name = f"{archive.name}/{member.name}"
            try:
                if self.stop.is_set():
                    raise InputError(INTERRUPTED)
                file = member.open()
            except LimitError:
                raise
            except (*READ_ERRORS, *archives.CORRUPTION_ERRORS) as error:
                if member.is_media or not is_document(PurePosixPath(member.name), None):
                    yield Error(name, _describe_error(error))
            else:
                yield from self.read_input(
                    replace(
                        inner,
                        name=name,
                        file=file,
                        is_explicit_input=False,
                        suffix=None,
                        is_media=member.is_media,
                    )
                )


def create_reader(context: SourceContext) -> FileReader:
    """Return a reader with the options and the result cache of a run."""
    options = context.options
    return FileReader(
        context.factory,
        options.raw,
        context.stop,
        options.compute_hashes,
        context.result_cache,
        options.idle_s,
        options.rtp_codec,
        requires_audio=options.requires_audio,
    )


def segment_file(name: str, reader: FileReader, is_explicit_input: bool) -> Iterator[ScorerInput]:
    """Yield the items of the file at `name`; a failure becomes an `Error` item."""
    path, error_message = Path(name), INTERRUPTED
    try:
        if is_excluded_file(path.stat()):
            return
        if not reader.stop.is_set():
            with open_shared(path) as file:
                if file.seekable():
                    input_file = InputFile.from_open_file(name, file, is_explicit_input)
                    yield from reader.read_input(input_file)
                else:
                    yield from reader.read_pipe(name, file.fileno(), path.suffix.lower())
            return
    except OSError as error:
        error_message = describe_read_error(error)
    if is_explicit_input or not is_non_audio_file(path):
        yield Error(name, error_message)


def _describe_error(error: Exception) -> str:
    if isinstance(error, archives.CORRUPTION_ERRORS):
        return f"it is damaged or cut short ({error})"
    return describe_read_error(error)


def _decode_file(
    file: BinaryIO, suffix: str, raw: RawFormat | None
) -> Iterator[AudioChunk | AudioGap]:
    try:
        yield from read_recording(file, suffix, raw)
    except archives.CORRUPTION_ERRORS as error:
        raise InputError(_describe_error(error)) from error
