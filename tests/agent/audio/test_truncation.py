"""An input that is shorter than its header declares ends with a gap, as a file and on a pipe."""

import io
import subprocess

import pytest
import soundfile

from helpers.support import filter_by_type, find_executable, run_ffmpeg, write_wav
from snap_agent.audio.decode import AudioChunk, AudioGap
from snap_agent.audio.reader import read_recording, read_stream
from snap_agent.events import GapReason

DURATION_S = 6


@pytest.fixture(scope="module")
def source_wav(genuine, tmp_path_factory):
    return write_wav(tmp_path_factory.mktemp("source") / "a.wav", genuine[: DURATION_S * 16_000])


def decode_as_file_and_stream(content):
    """Yield the decoded seconds and the reasons of the gaps, for each of the two."""
    for items in (
        read_recording(io.BytesIO(content), "", None),
        read_stream(io.BytesIO(content), None),
    ):
        items = list(items)
        reasons = [gap.reason for gap in filter_by_type(items, AudioGap) if gap.reason]
        yield sum(chunk.duration_s for chunk in filter_by_type(items, AudioChunk)), reasons


def check_intact(content):
    expected = (pytest.approx(DURATION_S, abs=0.3), [])
    assert list(decode_as_file_and_stream(content)) == [expected, expected]


def check_truncation_is_detected(content):
    check_intact(content)
    for size in len(content) * 2 // 3 + 1, len(content) * 2 // 3 // 4096 * 4096:
        for decoded_s, reasons in decode_as_file_and_stream(content[:size]):
            assert 1 < decoded_s < 4.5
            assert reasons[-1:] == [GapReason.TRUNCATED_FILE]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            (f"a.{suffix}", "")
            for suffix in ["mp3", "caf", "w64", "au", "aiff", "avi", "wma", "sox", "voc", "tta"]
        ),
        ("mpeg1.mp3", "-ar 44100 -ac 2"),
        ("mpeg25.mp3", "-ar 8000 -b:a 32k -id3v2_version 0"),
        ("vbr.mp3", "-q:a 5"),
        ("gsm.w64", "-ar 8000 -c:a gsm_ms"),
        ("a.flv", "-ar 22050"),
    ],
)
def test_truncated_ffmpeg_output(source_wav, tmp_path, name, options):
    check_truncation_is_detected(run_ffmpeg(source_wav, tmp_path / name, options).read_bytes())


@pytest.mark.parametrize("container", ["CAF", "W64", "AU", "NIST", "MP3"])
def test_truncated_libsndfile_output(source_wav, container):
    soundfile.write(file := io.BytesIO(), *soundfile.read(source_wav), format=container)
    check_truncation_is_detected(file.getvalue())


@pytest.mark.parametrize("container", ["mp3", "caf", "au", "avi", "asf", "sox"])
def test_placeholder_length_is_not_a_truncation(source_wav, container):
    command = [find_executable("ffmpeg"), "-v", "error", "-i", source_wav, "-f", container, "-"]
    check_intact(subprocess.check_output(command, stdin=subprocess.DEVNULL))
