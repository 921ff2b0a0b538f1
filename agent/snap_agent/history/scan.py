"""Binds the result of a scan to the bytes that were read.

A result gets the file's SHA-256 only if the file was unchanged from before decoding until after
it. A file that changes is scored again from its start; no scan resumes another.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import BinaryIO

from snap_agent.audio.containers import RAW_FORMATS_BY_SUFFIX
from snap_agent.audio.decode import AudioChunk, AudioGap
from snap_agent.audio.discovery import get_content_signature, get_file_id
from snap_agent.events import Error, Gap, GapReason, Origin, Start
from snap_agent.history.checksums import AudioChecksums
from snap_agent.history.result_cache import (
    CachedResult,
    ReportedAlert,
    ResultCache,
    ScanRecord,
    encode_path,
)
from snap_agent.pipeline.items import Ended, HistoryRecord, ScorerInput
from snap_agent.units import samples_to_seconds

READ_BYTES = 1 << 20


@dataclass(eq=False)
class ScanState:
    """What the source's thread learns during a scan. The history reads it, in event order."""

    path: bytes
    read_as: str
    file_id: str | None = None
    sha256: str | None = None
    size: int = 0
    is_complete: bool = True
    stream_count: int = 0
    errors: list[str] = field(default_factory=list)
    checksums: AudioChecksums = field(default_factory=AudioChecksums)
    previous_scans: dict[int, ScanRecord] = field(default_factory=dict)
    prefix_scans: list[ScanRecord] = field(default_factory=list)  # of a prefix of these bytes
    # Written by the history.
    summary_ids: list[int] = field(default_factory=list)
    alerts: list[ReportedAlert] = field(default_factory=list)
    repeated_alerts: list[ReportedAlert] = field(default_factory=list)


@dataclass(frozen=True)
class StreamScanned(HistoryRecord):
    """Follows the Start event of each stream that belongs to `scan`."""

    origin: Origin
    scan: ScanState = field(compare=False)


@dataclass(frozen=True)
class ScanFinished(HistoryRecord):
    """Follows the last summary of `scan`."""

    scan: ScanState = field(compare=False)


class RecordingScan:
    """One pass over one recording or capture."""

    def __init__(
        self,
        name: str,
        suffix: str,
        file: BinaryIO,
        status: os.stat_result | None,
        compute_hashes: bool,
        is_archive_member: bool = False,
    ) -> None:
        """`status` is that of `file` when it was opened, or None if it has no descriptor."""
        self._name, self._file, self._status = name, file, status
        self._compute_hashes, self._is_archive_member = compute_hashes, is_archive_member
        self._abort_reason: GapReason | None = None
        read_as = str(RAW_FORMATS_BY_SUFFIX.get(suffix, ""))
        self.state = ScanState(encode_path(name), read_as, status and get_file_id(status))
        self.take_snapshot()

    def take_snapshot(self) -> None:
        """Record the file's current content as the content that the result must describe."""
        if self._status:
            self._status = os.fstat(self._file.fileno())
        if self._compute_hashes:
            self.state.sha256, self.state.size = compute_sha256(self._file)

    def find_cached_result(self, cache: ResultCache) -> CachedResult | None:
        """Return the stored result for the snapshot's content, if any."""
        if self.state.sha256 is None:
            return None
        return cache.find_result(self.state.sha256, self.state.read_as)

    def recall_result(
        self, result: CachedResult, create_stream_id: Callable[[], str]
    ) -> list[ScorerInput]:
        """Return the events of `result`, under this file's name and with new stream ids."""
        stream_ids: dict[str, str] = {}
        items: list[ScorerInput] = []
        for summary in result.summaries:
            if (stored_id := summary.origin.base_stream) not in stream_ids:
                stream_ids[stored_id] = create_stream_id()
            origin = summary.origin.replace_base_stream(stream_ids[stored_id])
            items.append(replace(summary, origin=replace(origin, input=self._name)))
        return items + [Error(self._name, message) for message in result.record.errors]

    def load_previous_scans(self, cache: ResultCache, result: CachedResult | None) -> None:
        """Load the scans whose alerts must not be repeated: this file's, and that of `result`."""
        state = self.state
        if state.file_id:
            state.previous_scans = cache.find_previous_scans(state.file_id, state.path)
        state.prefix_scans = [result.record] if result else []
        # A capture has no audio checksums, so it is compared by its bytes.
        state.prefix_scans += [
            record
            for record in state.previous_scans.values()
            if not record.checkpoint
            and record.size <= state.size
            and compute_sha256(self._file, record.size)[0] == record.sha256
        ]

    def abort(self, reason: GapReason) -> None:
        """End every stream with a gap, so that none gets a clean verdict."""
        self._abort_reason = self._abort_reason or reason

    def track_chunks(
        self, chunks: Iterable[AudioChunk | AudioGap]
    ) -> Iterator[AudioChunk | AudioGap]:
        """Yield `chunks` and record their checksums. An exception aborts the scan."""
        try:
            for chunk in chunks:
                if self._compute_hashes:
                    self.state.checksums.add_chunk(chunk)
                yield chunk
        except Exception:
            self.abort(GapReason.UNREADABLE_FROM_HERE)
            raise

    def annotate_audio(
        self, items: Iterable[ScorerInput], start_s: float, is_growing: bool = False
    ) -> Iterator[ScorerInput]:
        """Yield a recording's `items` with its hash, or with a gap if the scan was aborted.

        `start_s` is the start of the selection. The Start events of a growing file get no hash.
        """

        def verify_items() -> Iterator[ScorerInput]:
            is_verified = False
            for item in items:
                if isinstance(item, Ended) and not is_verified:  # decoding has finished
                    is_verified = True
                    if self._has_status_changed() or self._has_content_changed():
                        self._abort_reason = GapReason.FILE_CHANGED
                    # An aborted growing file was not read up to its last snapshot.
                    if self._abort_reason == GapReason.FILE_CHANGED or (
                        self._abort_reason and is_growing
                    ):
                        self.state.sha256 = None
                if isinstance(item, Ended) and self._abort_reason:
                    self.state.is_complete = False
                    yield from mark_incomplete(item, self._abort_reason, start_s)
                else:
                    yield item

        return self._record_items(verify_items(), is_growing)

    def annotate_capture(self, items: Iterable[ScorerInput]) -> Iterator[ScorerInput]:
        """Yield a capture's `items` with its hash. They must come from `state.size` bytes."""

        def verify_items() -> Iterator[ScorerInput]:
            yield from items
            if self._has_content_changed():
                self.state.sha256, self.state.is_complete = None, False
                yield Error(self._name, "it was overwritten while it was read; score it again")

        return self._record_items(verify_items(), is_growing=False)

    def _record_items(
        self, items: Iterable[ScorerInput], is_growing: bool
    ) -> Iterator[ScorerInput]:
        if not self._compute_hashes:
            yield from items
            return
        state = self.state
        for item in items:
            if isinstance(item, Start):
                yield item if is_growing else replace(item, sha256=state.sha256)
                yield StreamScanned(item.origin, state)
            elif isinstance(item, Ended):
                state.stream_count += 1
                yield replace(item, sha256=state.sha256)
            else:
                if isinstance(item, Error):
                    state.errors.append(item.message)
                elif isinstance(item, Gap) and item.reason == GapReason.INTERRUPTED:
                    state.is_complete = False
                yield item
        if state.stream_count:
            yield ScanFinished(state)

    def _has_status_changed(self) -> bool:
        if self._status is None:
            return False
        current_status = os.fstat(self._file.fileno())
        return get_content_signature(current_status) != get_content_signature(self._status)

    def _has_content_changed(self) -> bool:
        """Timestamps are too coarse to show every write, so the file is hashed again."""
        if self._is_archive_member or not self._compute_hashes:
            return False
        try:
            return compute_sha256(self._file, self.state.size)[0] != self.state.sha256
        except OSError:
            return True


def mark_incomplete(ended: Ended, reason: GapReason, start_s: float) -> list[ScorerInput]:
    """Return a gap of unknown duration at the end of the stream, and `ended` marked truncated."""
    if ended.is_truncated and reason == GapReason.UNREADABLE_FROM_HERE:
        return [ended]  # the segmenter has reported this gap
    position_s = start_s + samples_to_seconds(ended.audio_samples + ended.lost_samples)
    return [Gap(ended.origin, position_s, position_s, reason), replace(ended, is_truncated=True)]


def compute_sha256(file: BinaryIO, max_size: int = 2**62) -> tuple[str, int]:
    """Return the SHA-256 and size of the first `max_size` bytes of `file`, and rewind it."""
    digest, size = hashlib.sha256(), 0
    file.seek(0)
    while size < max_size and (data := file.read(min(READ_BYTES, max_size - size))):
        digest.update(data)
        size += len(data)
    file.seek(0)
    return digest.hexdigest(), size
