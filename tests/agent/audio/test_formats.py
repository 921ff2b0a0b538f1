"""Every recording format is decoded in full, or gives a one-line error."""

import io
import os
import shutil
import socket
import subprocess
from itertools import cycle, groupby
from types import SimpleNamespace

import numpy as np
import pytest

from helpers.support import (
    filter_by_name,
    filter_by_type,
    find_executable,
    get_error_messages,
    run_agent,
    run_ffmpeg,
    segment_files,
    write_wav,
)
from snap_agent import Detector, Error, Gap, InputError, RawFormat, Score, Summary
from snap_agent.audio.decode import AudioChunk, AudioGap
from snap_agent.audio.reader import read_file, read_stream
from snap_agent.events import GapReason
from snap_agent.pipeline.items import Ended, Speech
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.pipeline.segmentation.tracks import segment_tracks

FORMATS = {
    "u8.wav": "-c:a pcm_u8",
    "s24.wav": "-c:a pcm_s24le -ar 48000",
    "s32.wav": "-c:a pcm_s32le -ar 96000",
    "s64.wav": "-c:a pcm_s64le",
    "f32.wav": "-c:a pcm_f32le",
    "f64.wav": "-c:a pcm_f64le",
    "rf64.wav": "-rf64 always",
    "mulaw.wav": "-c:a pcm_mulaw -ar 8000",
    "alaw.wav": "-c:a pcm_alaw -ar 8000",
    "gsm.WAV": "-c:a libgsm_ms -ar 8000",
    "ima.wav": "-c:a adpcm_ima_wav",
    "ms.wav": "-c:a adpcm_ms",
    "sixteen.wav": "-af pan=hexadecagonal|c9=c0",
    "a.flac": "",
    "a.aiff": "",
    "a.mp3": "-ar 44100 -ac 2",
    "no-header.mp3": "-q:a 4 -write_xing 0",
    "a.ogg": "-c:a libvorbis",
    "a.opus": "-b:a 24k",
    "a.m4a": "",
    "a.aac": "",
    "a.caf": "",
    "a.wma": "-b:a 64k",
    "a.webm": "",
    "a.mkv": "-c:a flac",
    "a.mp4": "-f lavfi -i color=s=32x32:r=2:d=20",
    "a.sln": "-f s16le -ar 8000",
    "a.sln16": "-f s16le",
    "a.ULAW": "-f mulaw -ar 8000",
    "a.alaw": "-f alaw -ar 8000",
    "a.g722": "-f g722",
    "a.gsm": "-f gsm -ar 8000",
}


@pytest.fixture(scope="module")
def stub_detector(stub_model_path):
    return Detector(stub_model_path, provider="cpu")


@pytest.fixture(scope="module")
def quiet_wav(quiet, tmp_path_factory):
    """Speech on which the stub model raises no alert."""
    return write_wav(tmp_path_factory.mktemp("formats") / "quiet.wav", quiet)


def assert_fully_scored(events, samples):
    summaries = [item for item in filter_by_type(events, Summary) if item.speech_s]
    assert not filter_by_type(events, Gap | Error)
    assert [item.audio_s for item in summaries] == [pytest.approx(len(samples) / 16_000, abs=0.3)]
    assert summaries[0].speech_s > 0.7 * summaries[0].audio_s
    assert summaries[0].p_synthetic is not None


@pytest.mark.parametrize("name", FORMATS)
def test_format_is_decoded_in_full(stub_detector, synthetic, synthetic_wav, tmp_path, name):
    file = run_ffmpeg(synthetic_wav, tmp_path / name, FORMATS[name])
    assert_fully_scored(list(stub_detector.scan(file)), synthetic)


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".ogg", ".mka"])
def test_tags_that_are_not_utf8(stub_detector, synthetic, synthetic_wav, tmp_path, suffix):
    latin1 = os.fsdecode("title=café".encode("latin-1"))
    tags = f"-metadata {latin1} -metadata:s:a {latin1}"
    file = run_ffmpeg(synthetic_wav, tmp_path / f"a{suffix}", tags)
    assert b"caf\xe9" in file.read_bytes()
    assert_fully_scored(list(stub_detector.scan(file)), synthetic)


@pytest.mark.parametrize("options", ["-b16", "-b24", "-b32 -efloat", "-b8", "-emu-law"])
def test_big_endian_wav(stub_detector, synthetic, synthetic_wav, tmp_path, options):
    file = tmp_path / "a.wav"
    subprocess.run(
        [find_executable("sox"), synthetic_wav, "-B", *options.split(), file], check=True
    )
    assert_fully_scored(list(stub_detector.scan(file)), synthetic)


@pytest.mark.parametrize("size", [None, 0xFFFFFFFF])
@pytest.mark.parametrize("read_bytes", [None, 7, 5000])
def test_wav_header_on_every_chunk(synthetic, tmp_path, size, read_bytes):
    """As a file, and as a pipe that gives `read_bytes` at a time."""
    chunks, content = np.array_split(synthetic[:32_000], 9), b""
    for chunk, rate in zip(chunks, cycle([16_000, 8000])):
        wav = write_wav(tmp_path / "a.wav", chunk, rate).read_bytes()
        content += wav[:40] + (size or len(wav) - 44).to_bytes(4, "little") + wav[44:]
    (tmp_path / "a.wav").write_bytes(content)
    pipe = io.BytesIO(content)
    reader = SimpleNamespace(read=lambda max_bytes: pipe.read(min(max_bytes, read_bytes)))
    decoded_chunks = list(
        read_stream(reader, None) if read_bytes else read_file(tmp_path / "a.wav")
    )
    actual = np.concatenate([item.samples[:, 0] for item in decoded_chunks])
    np.testing.assert_allclose(actual, synthetic[:32_000], atol=1e-4)
    assert [rate for rate, _ in groupby(item.sample_rate for item in decoded_chunks)] == [
        16_000,
        8000,
    ] * 4 + [16_000]


@pytest.mark.parametrize("seconds", [9.95, 10])
def test_gsm_wav_from_sox(stub_detector, synthetic, synthetic_wav, tmp_path, seconds):
    options = "-r8000", "-egsm-full-rate", tmp_path / "a.wav", "trim", "0", str(seconds)
    subprocess.run([find_executable("sox"), synthetic_wav, *options], check=True)
    assert_fully_scored(list(stub_detector.scan(tmp_path / "a.wav")), synthetic[:160_000])


def test_amr(stub_detector, synthetic, synthetic_wav, tmp_path):
    file = tmp_path / "note.amr"
    subprocess.run(
        [find_executable("sox"), synthetic_wav, "-r8000", "-tamr-nb", "-C7", file], check=True
    )
    assert_fully_scored(list(stub_detector.scan(file)), synthetic)


@pytest.mark.parametrize(
    "name",
    ["x.mp3", "x.ulaw", "x.raw", "X.WAV", "a b", "通話 №1.wav", "10:30.wav", "concat:x", "%d.png"],
)
def test_name_makes_no_difference(stub_detector, synthetic_wav, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copy(synthetic_wav, name)
    [renamed], [original] = stub_detector.score_file(name), stub_detector.score_file(synthetic_wav)
    assert (renamed.origin.input, renamed.p_synthetic) == (name, original.p_synthetic)


def test_ambiguous_raw_file_names_the_flags(stub_detector, synthetic, synthetic_wav, tmp_path):
    file = run_ffmpeg(synthetic_wav, tmp_path / "call.raw", "-f s16le")
    with pytest.raises(InputError, match="--raw-format, --raw-rate"):
        stub_detector.score_file(file)
    assert_fully_scored(list(stub_detector.scan(file, raw=RawFormat("s16le", 16_000))), synthetic)


def test_playlists_open_nothing(stub_detector, synthetic_wav, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(synthetic_wav, "inner.wav")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{}\n#EXT-X-ENDLIST\n"
        for text in (
            "ffconcat version 1.0\nfile inner.wav\n",
            hls.format("inner.wav"),
            hls.format(url),
        ):
            (tmp_path / "list.m3u8").write_text(text)
            assert [type(item) for item in stub_detector.scan("list.m3u8")] == [Error]
        assert [type(item) for item in stub_detector.scan(url)] == [Error]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF, 2_000_000_000, 32_000])
def test_wav_with_wrong_sizes_is_read_to_its_end(
    stub_detector, synthetic, synthetic_wav, tmp_path, size
):
    content = bytearray(synthetic_wav.read_bytes())
    content[4:8] = content[40:44] = size.to_bytes(4, "little")
    (tmp_path / "a.wav").write_bytes(content)
    assert_fully_scored(list(stub_detector.scan(tmp_path / "a.wav")), synthetic)


@pytest.mark.parametrize("suffix", [".wav", ".mp3", ".ogg", ".aac", ".m4a"])
def test_change_of_rate_in_mid_file(stub_detector, synthetic, synthetic_wav, tmp_path, suffix):
    halves = [
        run_ffmpeg(synthetic_wav, tmp_path / f"{hz}{suffix}", f"-ar {hz}") for hz in (16e3, 48e3)
    ]
    (tmp_path / "joined").write_bytes(b"".join(half.read_bytes() for half in halves))
    events = list(stub_detector.scan(tmp_path / "joined"))
    [summary] = filter_by_type(events, Summary)
    assert summary.audio_s == pytest.approx(2 * len(synthetic) / 16_000, abs=0.5)
    assert sum(gap.end_s - gap.start_s for gap in filter_by_type(events, Gap)) < 0.5


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"a.{suffix}", "") for suffix in ("wav", "flac", "mp3", "webm", "opus", "ogg", "caf")),
        ("a.m4a", "-movflags faststart"),
        ("rf64.wav", "-rf64 always"),
    ],
)
def test_truncated_file_keeps_its_start(stub_detector, quiet_wav, tmp_path, name, options):
    file = run_ffmpeg(quiet_wav, tmp_path / name, options)
    os.truncate(file, file.stat().st_size // 2 + 1)
    events = list(stub_detector.scan(file))
    [summary] = filter_by_type(events, Summary)
    assert (10 < summary.audio_s < 14, summary.verdict) == (True, "incomplete")
    assert filter_by_type(events, Gap)[-1].start_s == pytest.approx(summary.audio_s, abs=0.3)
    assert not filter_by_type(events, Error)


@pytest.mark.parametrize("suffix", ["flac", "mp3", "opus", "m4a", "aac"])
def test_corruption_loses_only_the_corrupt_range(stub_detector, genuine_wav, tmp_path, suffix):
    file = run_ffmpeg(genuine_wav, tmp_path / f"a.{suffix}")
    content = bytearray(file.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 2000] = np.random.default_rng(0).bytes(2000)
    file.write_bytes(content)
    events = list(stub_detector.scan(file))
    assert 10 < filter_by_type(events, Gap)[0].start_s < 14
    assert filter_by_type(events, Summary)[0].audio_s > 22
    assert filter_by_type(events, Score)[-1].end_s > 23


def test_every_audio_track_is_scored(detector, genuine_wav, synthetic_wav, tmp_path):
    file = run_ffmpeg(
        genuine_wav, tmp_path / "a.mkv", f"-i {synthetic_wav} -map 0 -map 1 -c:a flac"
    )
    events = list(detector.scan(file))
    verdicts = {item.origin.track: item.verdict for item in filter_by_type(events, Summary)}
    assert verdicts == {None: "not_detected", "1": "synthetic"}
    assert not filter_by_type(events, Gap)


@pytest.mark.slow
def test_bad_inputs_give_one_line_each_and_the_rest_runs(stub_model_path, synthetic_wav, tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.mp3").write_text("not audio\n" * 500)
    (tmp_path / "noise.wav").write_bytes(np.random.default_rng(0).bytes(200_000))
    write_wav(tmp_path / "header.wav", np.zeros(0))
    write_wav(tmp_path / "slow.wav", np.zeros(100), rate=1)
    write_wav(tmp_path / "crowd.wav", np.zeros((100, 64)))
    run_ffmpeg(synthetic_wav, tmp_path / "mute.mp4", "-f lavfi -i color=s=32x32:d=1 -an")
    bad_paths = sorted(map(str, [*tmp_path.iterdir(), tmp_path / "missing.wav"]))
    result = run_agent("--model", stub_model_path, "--input", *bad_paths, "--input", synthetic_wav)
    assert result.returncode == 1
    assert [item["input"] for item in filter_by_name(result.events, "error")] == bad_paths
    assert [line.split(": ")[1] for line in result.stderr.splitlines()] == bad_paths
    assert [
        (item["input"], item["p_synthetic"] is None)
        for item in filter_by_name(result.events, "summary")
    ] == [(str(synthetic_wav), False)]


@pytest.mark.slow
def test_directory_skips_and_counts_non_audio_files(
    stub_detector, stub_model_path, synthetic_wav, tmp_path
):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.wav")
    shutil.copy(synthetic_wav, tmp_path / "inner/misnamed.txt")
    for name in "notes.txt", "._call.wav", "README":
        (tmp_path / name).write_text("not audio")
    result = run_agent("--model", stub_model_path, "--input", tmp_path)
    assert (result.returncode, len(filter_by_name(result.events, "summary"))) == (0, 1)
    assert "skipped 3 file(s)" in result.stderr
    (tmp_path / "broken.flac").write_text("not audio")
    assert len(filter_by_type(stub_detector.scan(tmp_path), Error)) == 1


@pytest.mark.parametrize("name", ["a.mka", "a.webm"])
def test_muted_interval_is_not_a_gap(synthetic, synthetic_wav, tmp_path, name):
    muted = r"-af asetpts=PTS+gte(T\,4)*20/TB -c:a libopus"
    items = segment_files(run_ffmpeg(synthetic_wav, tmp_path / name, muted))
    assert not filter_by_type(items, Gap | Error)
    assert filter_by_type(items, Speech)[-1].block.end_sample > len(synthetic) + 19 * 16_000


@pytest.mark.parametrize("tracks", ["-map 1", "-map 0 -map 1"])
def test_track_that_starts_late_is_no_gap(genuine_wav, synthetic_wav, tmp_path, tracks):
    late = f"-itsoffset 15 -i {synthetic_wav} {tracks} -c:a flac"
    items = segment_files(run_ffmpeg(genuine_wav, tmp_path / "a.mka", late))
    assert not filter_by_type(items, Gap | Error)
    second = [
        item.block.start_sample
        for item in filter_by_type(items, Speech)
        if item.origin.track == "1"
    ]
    assert tracks == "-map 1" or 15 <= second[0] / 16_000 < 15.5


@pytest.mark.parametrize("undecodable_track", [0, 1])
def test_undecodable_track_is_named_and_the_other_is_scored(
    synthetic_wav, tmp_path, undecodable_track
):
    """As in an iPhone voice memo, which has an APAC track beside the AAC one."""
    options = f"-map 0 -map 0 -c:a aac -c:a:{undecodable_track} alac -f mov"
    file = run_ffmpeg(synthetic_wav, tmp_path / "memo.qta", options)
    media, _, index = file.read_bytes().rpartition(b"moov")
    file.write_bytes(media + b"moov" + index.replace(b"alac", b"apac"))
    items = segment_files(file)
    [ended], [error_message] = filter_by_type(items, Ended), get_error_messages(items)
    assert ended.origin.track == (None if undecodable_track else "1")
    assert (ended.speech_samples > 9 * 16_000, ended.lost_samples) == (True, 0)
    assert error_message.startswith(f"audio track {undecodable_track} is not scored")


@pytest.mark.parametrize(
    ("bad_chunk", "expected_message"),
    [
        (AudioGap(1, "aac", 5.0, GapReason.DAMAGED_AUDIO), "no audio"),
        (AudioChunk(1, "pcm", np.zeros((4000, 1), np.float32), 4000, 2), "4000 Hz"),
        (AudioChunk(1, "pcm", np.zeros((4000, 64), np.float32), 8000, 2), "64 channels"),
    ],
)
def test_unusable_track_is_named_and_the_other_is_scored(synthetic, bad_chunk, expected_message):
    chunks = [bad_chunk, AudioChunk(0, "pcm", synthetic[:, None], 16_000, 2)]
    items = list(segment_tracks(chunks, "a.mkv", SegmenterFactory(32_000)))
    [ended], [error_message] = filter_by_type(items, Ended), get_error_messages(items)
    assert (ended.origin.track, ended.speech_samples > 9 * 16_000) == (None, True)
    assert "audio track 1" in error_message and expected_message in error_message


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [(OSError(5, "Input/output error"), "Input/output error"), (KeyError("x"), "internal error")],
)
def test_failure_in_mid_file_marks_the_stream_truncated(synthetic, error, expected_message):
    def generate_chunks():
        yield AudioChunk(0, "pcm", synthetic[:, None], 16_000)
        raise error

    *_, ended, error_item = segment_tracks(generate_chunks(), "a.wav", SegmenterFactory(32_000))
    assert ended.is_truncated
    assert error_item.message.startswith(expected_message)


def test_synthetic_speech_under_shared_hum_alerts(detector, synthetic, tmp_path):
    hum = 0.25 * np.sin(2 * np.pi * 50 * np.arange(80_000) / 16_000)
    call = np.stack([hum, hum + 0.1 * synthetic[:80_000]], axis=1)
    summaries = detector.score_file(write_wav(tmp_path / "a.wav", call))
    assert [summary.origin.channel for summary in summaries if summary.verdict == "synthetic"] == [
        1
    ]
