"""Payloads for captures. The stub model calls the loud ones synthetic, and the quiet ones not."""

import av
import pytest

from helpers.captures import build_pcap
from helpers.support import run_ffmpeg, segment_files, split_chunks, write_wav
from snap_agent import Detector, Error, Summary

PAYLOAD_SAMPLES = 64_000  # 4 s, or 200 packets


def encode_pcmu(samples, directory):
    wav = write_wav(directory / "a.wav", samples[:PAYLOAD_SAMPLES])
    return split_chunks(run_ffmpeg(wav, directory / "a.ul", "-f mulaw -ar 8000").read_bytes(), 160)


@pytest.fixture(scope="package")
def loud_pcmu(loud, tmp_path_factory):
    return encode_pcmu(loud, tmp_path_factory.mktemp("loud"))


@pytest.fixture(scope="package")
def quiet_pcmu(quiet, tmp_path_factory):
    return encode_pcmu(quiet[2 * PAYLOAD_SAMPLES :], tmp_path_factory.mktemp("quiet"))


@pytest.fixture(scope="package")
def loud_opus(loud, tmp_path_factory):
    directory = tmp_path_factory.mktemp("opus")
    wav = write_wav(directory / "a.wav", loud[:PAYLOAD_SAMPLES])
    with av.open(run_ffmpeg(wav, directory / "a.opus", "-b:a 32k")) as container:
        return [bytes(packet) for packet in container.demux() if packet.size][:200]


@pytest.fixture
def segment_capture(tmp_path):
    """Writes a packet list to tmp_path / "a.pcap", and returns the scorer's items for it."""

    def segment_packets(packets, **options):
        (tmp_path / "a.pcap").write_bytes(build_pcap(packets, **options))
        return segment_files(tmp_path / "a.pcap")

    return segment_packets


@pytest.fixture(scope="package")
def capture_detector(stub_model_path):
    return Detector(stub_model_path)


@pytest.fixture(scope="package")
def get_verdicts(capture_detector):
    """Returns the verdicts of a packet list by (call id, track), and fails on an error."""

    def score_packets(packets, **options):
        events = list(capture_detector.scan(build_pcap(packets, **options)))
        assert [event for event in events if isinstance(event, Error)] == []
        summaries = [event for event in events if isinstance(event, Summary)]
        verdicts = {(s.origin.call_id, s.origin.track): s.verdict for s in summaries}
        assert len(verdicts) == len(summaries)
        return verdicts

    return score_packets
