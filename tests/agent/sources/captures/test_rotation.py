"""The files of a rotated capture are one input; unrelated captures stay separate."""

import gzip
import hashlib
import subprocess

import pytest

from helpers.captures import OPUS, build_bye, build_exchange, build_pcap, build_rtp_stream
from helpers.support import filter_by_type, find_executable, get_error_messages
from snap_agent import Gap, Summary
from snap_agent.pipeline.items import Ended
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.sources.files.batch import segment_paths
from snap_agent.sources.files.reader import FileReader


@pytest.fixture
def call_packets(loud_opus):
    return build_exchange(OPUS) + build_rtp_stream(loud_opus, payload_type=111, ticks=960)


def write_rotation(directory, names, packets):
    size = -(-len(packets) // len(names))
    for index, name in enumerate(names):
        content = build_pcap(packets[index * size : (index + 1) * size])
        (directory / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)


def describe_calls(detector, *paths):
    """Return the file name, call id, verdict and duration of each summary."""
    events = list(detector.scan(*paths))
    assert (get_error_messages(events), filter_by_type(events, Gap)) == ([], [])
    return [
        (s.origin.input.rpartition("/")[2], s.origin.call_id, s.verdict, round(s.audio_s, 1))
        for s in filter_by_type(events, Summary)
    ]


@pytest.mark.parametrize(
    "names",
    [
        ["trace.pcap0", "trace.pcap1"],
        ["trace.pcap", *(f"trace.pcap{number}" for number in range(1, 12))],
        ["ring2", "ring0", "ring1"],
        ["eth_00001_20270131235959.pcapng", "eth_00002_20270201000001.pcapng"],
        ["voip-31Jan.cap", "voip-01Feb.cap"],
        ["trace.pcap.2.gz", "trace.pcap.1.gz", "trace.pcap"],
    ],
    ids=lambda names: names[0],
)
def test_rotated_files_are_one_call(capture_detector, call_packets, tmp_path, names):
    write_rotation(tmp_path, names, call_packets)
    assert describe_calls(capture_detector, tmp_path) == [(names[0], "c1", "synthetic", 4)]


def test_pcapng_files_from_editcap_are_one_call(capture_detector, call_packets, tmp_path):
    (tmp_path / "a.pcap").write_bytes(build_pcap(call_packets))
    (directory := tmp_path / "parts").mkdir()
    command = [find_executable("editcap"), "-c", "60", tmp_path / "a.pcap", directory / "a.pcapng"]
    subprocess.run([command[0], "-F", "pcapng", *command[1:]], check=True)
    assert len(list(directory.iterdir())) == 4
    [call] = describe_calls(capture_detector, directory)
    assert call[1:] == ("c1", "synthetic", 4)


@pytest.mark.parametrize("split_index", [1, 2], ids=["while ringing", "before the media"])
def test_rotation_during_a_silent_interval(capture_detector, call_packets, tmp_path, split_index):
    later = [(time_s + 20, packet) for time_s, packet in call_packets[split_index:]]
    (tmp_path / "a0.pcap").write_bytes(build_pcap(call_packets[:split_index]))
    (tmp_path / "a1.pcap").write_bytes(build_pcap(later))
    assert describe_calls(capture_detector, tmp_path) == [("a0.pcap", "c1", "synthetic", 4)]


@pytest.mark.parametrize(
    ("has_sip", "interval_s"), [(True, 0), (True, 4.1), (False, 0), (False, 9)]
)
def test_unrelated_captures_keep_their_names(
    capture_detector, loud_pcmu, tmp_path, has_sip, interval_s
):
    for index in range(3):
        start_s, call_id = index * interval_s, f"c{index}"
        signalling = build_exchange(time_s=start_s, call_id=call_id) + build_bye(
            start_s + 4, call_id
        )
        media = build_rtp_stream(loud_pcmu, start_s=start_s, ssrc=index)
        (tmp_path / f"call{index}.pcap").write_bytes(build_pcap(signalling * has_sip + media))
    names = [call[0] for call in describe_calls(capture_detector, tmp_path)]
    assert names == ["call0.pcap", "call1.pcap", "call2.pcap"]


def test_truncated_file_does_not_hide_the_next(capture_detector, call_packets, tmp_path):
    write_rotation(tmp_path, ["a0.pcap", "a1.pcap"], call_packets)
    (tmp_path / "a0.pcap").write_bytes((tmp_path / "a0.pcap").read_bytes()[:-5])
    summaries = filter_by_type(list(capture_detector.scan(tmp_path)), Summary)
    assert [summary.audio_s for summary in summaries] == pytest.approx([2, 2], abs=0.05)


def test_hash_of_explicit_inputs_is_that_of_their_concatenation(call_packets, tmp_path):
    write_rotation(tmp_path, ["a0.pcap", "a1.pcap"], call_packets)
    paths = sorted(tmp_path.iterdir())
    reader = FileReader(SegmenterFactory(32_000), compute_hashes=True)
    [ended] = filter_by_type(list(segment_paths(map(str, paths), reader)), Ended)
    assert ended.sha256 == hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
