"""Decode and gate upcoming files in worker processes, since one thread cannot saturate a GPU."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING

from snap_agent.audio.discovery import get_file_id, is_candidate_file
from snap_agent.events import Error, Origin
from snap_agent.history.result_cache import encode_path
from snap_agent.history.scan import ScanFinished, StreamScanned
from snap_agent.pipeline.items import HistoryRecord, ScorerInput, Unscored
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.sources.files.reader import FileReader, segment_file
from snap_agent.units import SAMPLE_RATE, Float32Array

if TYPE_CHECKING:
    from snap_agent.sources.files.worker_pool import WorkerPool

log = logging.getLogger(__name__)

MIN_FILE_COUNT = 16  # fewer files are read before the workers could start
MAX_BUFFERED_SAMPLES = 900 * SAMPLE_RATE  # of one file, over all its channels: about 100 MB


@dataclass(frozen=True)
class _AudioCallbackArguments:
    origin: Origin
    start_sample: int
    samples: Float32Array


@dataclass(frozen=True)
class _PrefetchResult:
    items: list[ScorerInput | _AudioCallbackArguments]
    stream_count: int  # the stream ids in `items` start at 1
    skipped_file_count: int


class Prefetcher:
    """Yields exactly what `reader` would, and uses `reader` for files that no worker can read."""

    def __init__(self, reader: FileReader, process_count: int) -> None:
        self._reader, self._process_count = reader, process_count
        self._pool: WorkerPool[_PrefetchResult | None] | None = None

    def segment_files(self, names: Iterable[str], is_explicit_input: bool) -> Iterator[ScorerInput]:
        """Yield the items of the files in `names`, in order."""
        names = iter(names)
        first_names = list(islice(names, MIN_FILE_COUNT))
        if self._process_count > 1 and len(first_names) == MIN_FILE_COUNT:
            self._pool = self._pool or self._create_pool()
        jobs = (
            (name, self._submit_file(name, is_explicit_input)) for name in chain(first_names, names)
        )
        pending_jobs = deque(islice(jobs, self._process_count + 1))
        while pending_jobs:
            name, future = pending_jobs.popleft()
            pending_jobs += islice(jobs, 1)
            if result := self._get_result(name, future):
                yield from self._replay_result(result)
            else:
                yield from segment_file(name, self._reader, is_explicit_input)

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _create_pool(self) -> "WorkerPool[_PrefetchResult | None]":
        from snap_agent.sources.files.worker_pool import WorkerPool

        reader, factory = self._reader, self._reader.factory
        create_factory = partial(
            SegmenterFactory,
            factory.block_samples,
            selection=factory.selection,
            prompts=factory.prompts,
        )
        create_reader = partial(
            FileReader,
            raw=reader.raw,
            compute_hashes=reader.compute_hashes,
            idle_s=reader.idle_s,
            rtp_codec=reader.rtp_codec,
        )
        prefetch_file = partial(_prefetch_file, create_factory, create_reader)
        return WorkerPool(prefetch_file, self._process_count)

    def _submit_file(
        self, name: str, is_explicit_input: bool
    ) -> Future[_PrefetchResult | None] | None:
        """Return None for a file that must be read in this process, which has the history."""
        result_cache = self._reader.result_cache
        if self._pool and not self._reader.stop.is_set():
            with suppress(OSError):
                file_id = _get_regular_file_id(name)
                if file_id and not (
                    result_cache and result_cache.find_previous_scans(file_id, encode_path(name))
                ):
                    return self._pool.submit_job(name, file_id, is_explicit_input)
        return None

    def _get_result(
        self, name: str, future: Future[_PrefetchResult | None] | None
    ) -> _PrefetchResult | None:
        """Return None if the worker failed, or if the history has a result for the content."""
        if future is None or self._reader.stop.is_set():
            return None
        if error := future.exception():
            log.warning("%s: prefetch failed, so it is read in the main process: %s", name, error)
            return None
        result_cache, result = self._reader.result_cache, future.result()
        if result_cache and result:
            scans = (item.scan for item in result.items if isinstance(item, ScanFinished))
            if any(result_cache.find_result(scan.sha256 or "", scan.read_as) for scan in scans):
                return None
        return result

    def _replay_result(self, result: _PrefetchResult) -> Iterator[ScorerInput]:
        audio_callback = self._reader.factory.audio_callback
        stream_ids = [self._reader.create_stream_id() for _ in range(result.stream_count)]

        @cache
        def renumber_origin(origin: Origin) -> Origin:
            return origin.replace_base_stream(stream_ids[int(origin.base_stream) - 1])

        self._reader.skipped_file_count += result.skipped_file_count
        for item in result.items:
            if isinstance(item, _AudioCallbackArguments):
                if audio_callback:
                    audio_callback(renumber_origin(item.origin), item.start_sample, item.samples)
            elif isinstance(item, StreamScanned):
                yield replace(item, origin=renumber_origin(item.origin))
            elif isinstance(item, Error | HistoryRecord | Unscored):
                yield item
            else:
                yield replace(item, origin=renumber_origin(item.origin))


def _get_regular_file_id(name: str) -> str | None:
    """Return None for a file that cannot be read twice, such as a pipe. Raises OSError."""
    status = Path(name).stat()
    return get_file_id(status) if is_candidate_file(status) else None


def _prefetch_file(
    create_factory: Callable[..., SegmenterFactory],
    create_reader: Callable[..., FileReader],
    name: str,
    file_id: str,
    is_explicit_input: bool,
) -> _PrefetchResult | None:
    """Return None if the file exceeds MAX_BUFFERED_SAMPLES, or `name` is another file here."""
    try:
        if _get_regular_file_id(name) != file_id:  # such as /dev/stdin
            return None
    except OSError:  # /dev/fd/N, or a deleted file, which the main process reports
        return None
    items: list[ScorerInput | _AudioCallbackArguments] = []
    buffered_samples, is_too_long = 0, Event()

    def on_audio(origin: Origin, start_sample: int, samples: Float32Array) -> None:
        nonlocal buffered_samples
        items.append(_AudioCallbackArguments(origin, start_sample, samples))
        if (buffered_samples := buffered_samples + len(samples)) > MAX_BUFFERED_SAMPLES:
            is_too_long.set()

    reader = create_reader(create_factory(audio_callback=on_audio), stop=is_too_long)
    for item in segment_file(name, reader, is_explicit_input):
        items.append(item)
        if is_too_long.is_set():
            return None
    return _PrefetchResult(items, int(reader.create_stream_id()) - 1, reader.skipped_file_count)
