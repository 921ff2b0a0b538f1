"""Worker processes yield the same items as a single thread."""

import multiprocessing
import os
import subprocess
import sys
import zipfile
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from helpers.captures import build_pcap, build_rtp_stream
from helpers.support import encode_pcm16, filter_by_type, wait_until, write_wav
from snap_agent import Error, Origin, Skipped, Summary
from snap_agent.app.api.prompts import load_prompts
from snap_agent.audio.containers import RawFormat
from snap_agent.events import Recalled
from snap_agent.history.result_cache import CachedResult, ScanRecord
from snap_agent.pipeline.items import Ended, Speech
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory, Selection
from snap_agent.sources.files import prefetch
from snap_agent.sources.files.batch import segment_paths
from snap_agent.sources.files.reader import INTERRUPTED, FileReader
from snap_agent.storage import compute_file_digest

CLIP_COUNT = prefetch.MIN_FILE_COUNT + 4

pytestmark = pytest.mark.slow


@pytest.fixture
def directory(genuine, tmp_path):
    for index in range(CLIP_COUNT):
        write_wav(tmp_path / f"{index:02}.wav", genuine[16_000 * index :][:48_000])
    return tmp_path


@pytest.fixture
def locally_read_names(monkeypatch):
    """The names of the files that were read in this process."""
    names, segment_file = [], prefetch.segment_file

    def record_name(name, *arguments):
        names.append(os.path.basename(name))  # noqa: PTH119
        return segment_file(name, *arguments)

    monkeypatch.setattr(prefetch, "segment_file", record_name)
    return names


def create_reader(**options):
    return FileReader(SegmenterFactory(32_000), **options)


def make_comparable(item):
    if isinstance(item, Speech):
        return item.origin, replace(item.block, samples=item.block.samples.tobytes())
    return item


@pytest.mark.parametrize("has_options", [False, True])
def test_same_items_audio_and_stream_ids(
    directory, genuine, synthetic, mulaw, locally_read_names, has_options
):
    write_wav(directory / "03-two.wav", np.stack([genuine[:96_000], synthetic[:96_000]], axis=1))
    (directory / "05.pcap").write_bytes(build_pcap(build_rtp_stream(mulaw)))
    (directory / "07-damaged.wav").write_bytes(b"RIFF" + bytes(range(200)))
    (directory / "09-notes.txt").write_text("Call back on Monday.")
    (directory / "11.raw").write_bytes(encode_pcm16(genuine[:48_000]))
    with zipfile.ZipFile(directory / "13.zip", "w") as archive:
        for name in "00.wav", "01.wav":
            archive.write(directory / name, name)
    options, selection, prompts = {}, Selection(), None
    if has_options:
        options = {"raw": RawFormat("s16le", 16_000, 1), "compute_hashes": True}
        selection, prompts = Selection(start_s=0.25), load_prompts([directory / "00.wav"])

    def read_directory(process_count):
        callback_calls = []
        factory = SegmenterFactory(
            32_000,
            lambda origin, start, samples: callback_calls.append(
                (origin, start, samples.tobytes())
            ),
            selection,
            prompts,
        )
        reader = FileReader(factory, **options)
        items = segment_paths(
            [str(directory / "missing.wav"), str(directory)], reader, process_count
        )
        return list(map(make_comparable, items)), callback_calls, reader.skipped_file_count

    prefetched = read_directory(2)
    assert locally_read_names == ["missing.wav"]
    assert prefetched == read_directory(0)
    assert len(filter_by_type(prefetched[0], Ended)) > CLIP_COUNT + 4
    assert bool(filter_by_type(prefetched[0], Skipped)) == has_options
    assert not multiprocessing.active_children()


def test_file_over_the_buffer_limit_is_read_locally(directory, locally_read_names):
    samples = prefetch.MAX_BUFFERED_SAMPLES + 160_000
    write_wav(directory / "00.wav", np.zeros(samples))
    ended = filter_by_type(segment_paths([str(directory)], create_reader(), 2), Ended)
    assert locally_read_names == ["00.wav"]
    assert (ended[0].audio_samples, ended[0].is_truncated, len(ended)) == (
        samples,
        False,
        CLIP_COUNT,
    )


def test_descriptor_path_is_read_locally(directory, caplog):
    names = sorted(map(str, directory.iterdir()))
    with (directory / "00.wav").open("rb") as file:
        items = list(segment_paths([*names, f"/dev/fd/{file.fileno()}"], create_reader(), 2))
    assert [item.audio_samples for item in filter_by_type(items, Ended)] == [48_000] * (
        CLIP_COUNT + 1
    )
    assert not caplog.text


@pytest.mark.parametrize("item_count", [1, 30])
def test_killed_workers_lose_no_items(directory, locally_read_names, caplog, item_count):
    items = segment_paths([str(directory)], create_reader(), 2)
    first_items = list(islice(items, item_count))
    for child in multiprocessing.active_children():
        child.kill()
    actual = list(map(make_comparable, [*first_items, *items]))
    assert 0 < len(locally_read_names) <= 2
    assert caplog.text.count("the worker process ended (exit code -9)") == len(locally_read_names)
    assert actual == list(map(make_comparable, segment_paths([str(directory)], create_reader())))


def raise_memory_error(*arguments):
    raise MemoryError("no buffer")


def test_worker_exception_is_logged_and_loses_no_items(directory, monkeypatch, caplog):
    monkeypatch.setattr(prefetch, "_prefetch_file", raise_memory_error)
    ended = filter_by_type(segment_paths([str(directory)], create_reader(), 2), Ended)
    assert caplog.text.count("internal error: MemoryError: no buffer") == CLIP_COUNT
    assert len(ended) == CLIP_COUNT


def test_stop_reports_every_remaining_file(directory):
    items = segment_paths([str(directory)], reader := create_reader(), 2)
    next(items)
    reader.stop.set()
    assert [item.message for item in filter_by_type(items, Error)] == [INTERRUPTED] * (
        CLIP_COUNT - 1
    )


def test_cached_content_is_recalled(directory):
    sha256 = compute_file_digest(directory / "05.wav")
    summary = Recalled(Origin("previous.wav", "1"), "not_detected", 0.1, 3, 3, 0)
    result = CachedResult(ScanRecord(sha256, 0, "", (1,)), [summary])
    cache = SimpleNamespace(
        find_result=lambda digest, read_as: result if digest == sha256 else None,
        find_previous_scans=lambda file_id, path: {},
    )
    reader = create_reader(compute_hashes=True, result_cache=cache)
    items = list(segment_paths([str(directory)], reader, 2))
    assert [item.origin.stream for item in filter_by_type(items, Summary)] == ["6"]
    assert len(filter_by_type(items, Ended)) == CLIP_COUNT - 1


def test_workers_exit_with_a_killed_agent(directory):
    script = f"""
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.sources.files.batch import FileReader, segment_paths
items = segment_paths([{str(directory)!r}], FileReader(SegmenterFactory(32_000)), 2)
print(next(items), flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1) as agent:
        agent.stdout.readline()
        children = psutil.Process(agent.pid).children()
        agent.kill()
    assert len(children) >= 2

    def has_ended(child):
        return not child.is_running() or child.status() == psutil.STATUS_ZOMBIE

    wait_until(lambda: all(map(has_ended, children)), "the workers to exit")
