"""A result describes exactly the bytes that were read, and a rescan repeats no alert."""

import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.support import filter_by_type, write_wav
from snap_agent import Alert, Detector, Gap, Origin, Summary
from snap_agent.audio.decode import AudioChunk
from snap_agent.history.checksums import AudioChecksums, AudioMismatchError
from snap_agent.history.model_info import ModelInfo
from snap_agent.history.scan import ScanFinished, ScanState, StreamScanned
from snap_agent.history.store import HistoryStore
from snap_agent.pipeline.items import Ended
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.sources.files.reader import FileReader, segment_file

SAMPLE_RATE = 100
SAMPLES = np.random.default_rng(0).normal(size=(1000, 2)).astype(np.float32)
split_indices = st.lists(st.integers(0, len(SAMPLES)), max_size=8).map(sorted)


def create_chunks(samples, indices=()):
    return [AudioChunk(0, "pcm", part, SAMPLE_RATE) for part in np.split(samples, list(indices))]


def compute_checksums(samples, indices=()):
    checksums = AudioChecksums()
    for chunk in create_chunks(samples, indices):
        checksums.add_chunk(chunk)
    return checksums


@given(st.integers(1, len(SAMPLES)), split_indices, split_indices)
def test_skip_prefix_yields_the_remainder_for_any_chunking(length, first_indices, second_indices):
    checksums = compute_checksums(SAMPLES[:length], first_indices)
    remainder = checksums.skip_prefix(create_chunks(SAMPLES, second_indices))
    actual = np.concatenate([SAMPLES[:0], *(chunk.samples for chunk in remainder)])
    np.testing.assert_array_equal(actual, SAMPLES[length:])


@given(st.integers(0, 549), split_indices, st.booleans())
def test_skip_prefix_rejects_changed_or_shorter_audio(index, indices, is_truncated):
    changed = SAMPLES.copy()
    changed[index, 1] += 1
    chunks = create_chunks(changed[:index] if is_truncated else changed, indices)
    with pytest.raises(AudioMismatchError):
        list(compute_checksums(SAMPLES[:550]).skip_prefix(chunks))


@pytest.mark.parametrize(
    ("compute_hashes", "restores_mtime"), [(False, False), (True, False), (True, True)]
)
def test_file_overwritten_during_a_batch_is_incomplete(
    loud, quiet, tmp_path, compute_hashes, restores_mtime
):
    file = write_wav(tmp_path / "a.wav", quiet)
    os.utime(file, (0, 0))
    reader = FileReader(SegmenterFactory(32_000), compute_hashes=compute_hashes)
    items = segment_file(str(file), reader, is_explicit_input=True)
    next(items)
    write_wav(file, np.concatenate([loud[:16_000], quiet[16_000:]]))
    if restores_mtime:
        os.utime(file, (0, 0))
    items = list(items)
    [ended], [gap] = filter_by_type(items, Ended), filter_by_type(items, Gap)
    assert (ended.is_truncated, ended.sha256, gap.reason) == (True, None, "file changed")


def test_decoding_error_gives_one_gap_and_no_reusable_result(quiet, tmp_path):
    file = write_wav(tmp_path / "a.wav", quiet[:80_000])
    file.write_bytes(file.read_bytes() + b"RIFF\0\0\0\0WAVEfmt " + bytes(40))
    reader = FileReader(SegmenterFactory(32_000), compute_hashes=True)
    items = list(segment_file(str(file), reader, is_explicit_input=True))
    assert [gap.reason for gap in filter_by_type(items, Gap)] == ["unreadable from here"]
    assert not items[-1].scan.is_complete


@pytest.fixture
def store(stub_model_path):
    detector = Detector(stub_model_path)
    store = HistoryStore(None, ModelInfo(detector.ready, detector.model.contract), "", None)
    yield store
    store.close()


def run_scan(store, alerts, verdict="synthetic", is_complete=True):
    """Write one scan of SAMPLES to `store`, and return the alerts that are not repeats."""
    scan = ScanState(b"a.wav", "", "1:1", "hash", 1, is_complete, 1)
    scan.checksums = compute_checksums(SAMPLES)
    scan.previous_scans = store.find_previous_scans(scan.file_id, scan.path)
    store.write(StreamScanned(origin := Origin("a.wav", "1"), scan))
    new_alerts = [alert for alert in alerts if not store.is_repeated_alert(alert)]
    store.write(Summary(origin, verdict, 0.5, 10, 10, len(alerts), sha256="hash"))
    store.write(ScanFinished(scan))
    return new_alerts


def test_rescan_reports_a_second_speaker_in_an_overlapping_window(store):
    first_speaker = Alert(Origin("a.wav", "1"), 2, 6, 0.99)
    second_speaker = replace(first_speaker, speaker=1)
    assert run_scan(store, [first_speaker]) == [first_speaker]
    assert run_scan(store, [second_speaker, replace(first_speaker, end_s=7)]) == [second_speaker]


def test_interrupted_rescan_is_not_reused_and_keeps_the_detection(store):
    run_scan(store, [Alert(Origin("a.wav", "1"), 2, 6, 0.99)])
    run_scan(store, [], "incomplete", is_complete=False)
    assert [summary.verdict for summary in store.find_result("hash", "").summaries] == ["synthetic"]
    assert store.find_result("hash", "another format") is None
