"""Score a recording while it is being written.

Streaming gives early alerts, but decides no verdict by itself. Once the file is idle, it is decoded
again as a batch would decode it. If that audio starts with what was streamed, the stream continues
with the remainder. Otherwise the stream ends with a gap, and the follower scores the file again.
"""

import io
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import BinaryIO

from snap_agent.audio.containers import RAW_FORMATS_BY_SUFFIX, RawFormat
from snap_agent.audio.decode import AudioChunk, AudioGap
from snap_agent.audio.demux.wav import WAV_SIGNATURE
from snap_agent.audio.discovery import get_content_signature, is_document_suffix
from snap_agent.audio.file_types import HEADER_BYTES, detect_file_type
from snap_agent.audio.reader import READ_ERRORS, read_recording, read_stream
from snap_agent.events import GapReason
from snap_agent.history.checksums import AudioMismatchError
from snap_agent.history.scan import RecordingScan
from snap_agent.pipeline.items import ScorerInput
from snap_agent.pipeline.segmentation.tracks import segment_tracks
from snap_agent.sources.context import POLL_INTERVAL_S
from snap_agent.sources.files.reader import FileReader, InputFile
from snap_agent.storage import open_shared

# Other formats, such as M4A, cannot be decoded until they are finalized.
STREAMABLE_SUFFIXES = {
    *(".wav", ".mp3", ".ogg", ".opus", ".flac", ".mkv", ".webm"),
    *RAW_FORMATS_BY_SUFFIX,
}


def is_streamable(path: Path, raw: RawFormat | None) -> bool:
    """Return whether `path` is a recording that can be decoded before it is complete."""
    suffix = path.suffix.lower()
    # Hidden files are mostly temporary copies, which are renamed once they are complete.
    if path.name.startswith(".") or is_document_suffix(suffix):
        return False
    try:
        with open_shared(path) as file:
            head = file.read(HEADER_BYTES)
    except OSError:
        return False
    has_streamable_format = suffix in STREAMABLE_SUFFIXES or raw or WAV_SIGNATURE.match(head)
    return bool(has_streamable_format) and detect_file_type(head, suffix) == "audio"


def tail_file(path: Path, reader: FileReader, changed_time: float) -> Iterator[ScorerInput]:
    """Yield the items of `path` until it has been unchanged for `reader.idle_s`.

    `changed_time` is the monotonic time of its last change. Raises OSError.
    """
    suffix = path.suffix.lower()
    # Unbuffered, so that a second pass never sees bytes from before an overwrite.
    with open_shared(path, buffering=0) as file:
        input_file = InputFile.from_open_file(str(path), file, is_explicit_input=True)
        scan, recalled_items = reader.start_scan(input_file, suffix)
        if recalled_items:
            yield from recalled_items
            return
        growing_file = GrowingFile(file, reader.stop, reader.idle_s, changed_time)
        chunks = scan.track_chunks(_decode_and_verify(growing_file, scan, suffix, reader.raw))
        items = segment_tracks(chunks, str(path), reader.factory, read_to_end=True)
        yield from scan.annotate_audio(items, reader.factory.selection.start_s, is_growing=True)


class GrowingFile:
    """A stream that ends when its file is idle or truncated, or at a stop request."""

    def __init__(self, file: BinaryIO, stop: Event, idle_s: float, changed_time: float) -> None:
        self.file, self.stop, self.has_ended = file, stop, False
        self._idle_s, self._changed_time = idle_s, changed_time
        self._signature = get_content_signature(os.fstat(file.fileno()))

    def read(self, size: int) -> bytes:
        """Return 1 to `size` bytes, or b"" at the end."""
        while not self.has_ended:
            if not self.stop.is_set() and (data := self.file.read(size)):
                return data
            self._wait_for_change()
        return b""

    def wait_until_ended(self) -> None:
        while not self.has_ended:
            self._wait_for_change()

    def _wait_for_change(self) -> None:
        status = os.fstat(self.file.fileno())
        if (signature := get_content_signature(status)) != self._signature:
            self._signature, self._changed_time = signature, time.monotonic()
        remaining_s = self._changed_time + self._idle_s - time.monotonic()
        is_truncated = status.st_size < self.file.tell()
        self.has_ended = (
            is_truncated or remaining_s <= 0 or self.stop.wait(min(POLL_INTERVAL_S, remaining_s))
        )


def _decode_and_verify(
    growing_file: GrowingFile, scan: RecordingScan, suffix: str, raw: RawFormat | None
) -> Iterator[AudioChunk | AudioGap]:
    """Yield the streamed audio, then the rest of the batch decoding, or abort `scan`."""
    file, stop = growing_file.file, growing_file.stop
    with suppress(*READ_ERRORS):  # the second pass reports any error that persists
        for chunk in read_stream(growing_file, raw, suffix):
            # The last packets may hold padding or metadata that only the final header describes.
            if growing_file.has_ended:
                break
            yield chunk
    growing_file.wait_until_ended()
    has_unread_data = file.tell() < file.seek(0, io.SEEK_END)
    if has_unread_data and stop.is_set():
        scan.abort(GapReason.INTERRUPTED)
        return
    scan.take_snapshot()
    try:
        for chunk in scan.state.checksums.skip_prefix(read_recording(file, suffix, raw)):
            yield chunk
            if has_unread_data and stop.is_set():
                scan.abort(GapReason.INTERRUPTED)
                return
    except AudioMismatchError:
        scan.abort(GapReason.FILE_CHANGED)
