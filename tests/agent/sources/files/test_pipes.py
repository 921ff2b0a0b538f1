"""A pipe yields the same audio, gaps and errors as a file with the same bytes."""

import errno
import gzip
import io
import os
import struct
import subprocess
import sys
from pathlib import Path
from threading import Thread

import numpy as np
import pytest

from helpers.in_process import run_batch
from helpers.support import (
    concatenate_speech,
    encode_pcm16,
    filter_by_type,
    find_executable,
    get_error_messages,
    run_ffmpeg,
    write_wav,
)
from snap_agent import Gap, RawFormat
from snap_agent.pipeline.items import Ended
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.sources.files.reader import FileReader, InputFile

MULAW = RawFormat("mulaw", 8000)


@pytest.fixture(scope="module")
def contents(genuine, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pipes")
    file = write_wav(directory / "a.wav", genuine[:80_000])
    wav = file.read_bytes()
    rifx = subprocess.check_output([find_executable("sox"), "-V1", file, "-B", "-twav", "-"])
    rf64 = run_ffmpeg(file, directory / "rf64.wav", "-rf64 always").read_bytes()
    return {
        "wav": wav,
        "concatenated rf64": rf64 + rf64,
        "truncated rf64": rf64[:100_000],
        "truncated opus": run_ffmpeg(file, directory / "a.opus").read_bytes()[:-5000],
        "rifx": rifx,
        "truncated wav": wav[:100_044],
        "truncated rifx": rifx[:100_044],
        "concatenated": wav + rifx + wav,
        "stale size": wav + encode_pcm16(genuine[80_000:120_000]),
        "stale rifx size": rifx + bytes(8000),
        "trailing chunk": wav + b"LIST" + struct.pack("<I", 40_000) + b"text" * 10_000,
        "trailing tag": wav + b"TAG" + bytes(125),
        "gzip": gzip.compress(wav),
        "flac": run_ffmpeg(file, directory / "a.flac").read_bytes(),
        "raw with an mp3 signature": b"\xff\xfb"
        + run_ffmpeg(file, directory / "a.ulaw", "-f mulaw -ar 8000").read_bytes(),
    }


def open_pipe(content):
    """Return the read end of a pipe that receives `content`."""
    read_descriptor, write_descriptor = os.pipe()

    def write_content():
        with os.fdopen(write_descriptor, "wb") as pipe:
            pipe.write(content)

    Thread(target=write_content, daemon=True).start()
    return os.fdopen(read_descriptor, "rb")


def summarize_items(items):
    gaps = [(gap.start_s, gap.end_s, gap.reason) for gap in filter_by_type(items, Gap)]
    lengths = [(end.audio_samples, end.lost_samples) for end in filter_by_type(items, Ended)]
    return lengths, gaps, get_error_messages(items)


@pytest.mark.parametrize(("suffix", "raw"), [("", None), (".ulaw", None), ("", MULAW)])
def test_pipe_and_file_yield_the_same_items(contents, suffix, raw):
    reader = FileReader(SegmenterFactory(32_000), raw)
    for name, content in contents.items():
        if name.startswith("raw") and not (suffix or raw):
            continue
        expected = list(reader.read_input(InputFile(f"a{suffix}", io.BytesIO(content), True)))
        with open_pipe(content) as pipe:
            actual = list(reader.read_pipe(f"a{suffix}", pipe.fileno(), suffix))
        _, gaps, errors = summarize_items(expected)
        assert (bool(gaps), errors) == ("truncated" in name, []), name
        assert summarize_items(actual) == summarize_items(expected), name
        np.testing.assert_allclose(
            concatenate_speech(actual), concatenate_speech(expected), atol=1e-6, err_msg=name
        )


@pytest.mark.parametrize("readable_bytes", [0, 100_000])
def test_read_error_on_stdin_is_reported(stub_model_path, quiet, monkeypatch, readable_bytes):
    read, lengths = os.read, []

    def fail_at_end(descriptor, size):
        if os.fstat(descriptor).st_ino != inode:
            return read(descriptor, size)
        if not (data := read(descriptor, size)):
            raise OSError(errno.EIO, "Input/output error")
        lengths.append(len(data))
        return data

    with open_pipe(encode_pcm16(quiet)[:readable_bytes]) as pipe:
        inode = os.fstat(pipe.fileno()).st_ino
        monkeypatch.setattr(sys, "stdin", pipe)
        monkeypatch.setattr(os, "read", fail_at_end)
        run = run_batch(stub_model_path, "-", raw_format="s16le", raw_rate=16_000)
    assert (sum(lengths), run.exit_status) == (readable_bytes, 1)
    assert [error["message"] for error in run.get_events("error")] == ["Input/output error"]
    assert [r["verdict"] for r in run.get_results()] == ["incomplete"] * bool(readable_bytes)


def test_redirected_stdin_is_read_as_a_file(stub_model_path, loud, tmp_path, monkeypatch):
    """An M4A has its index at the end, so decoding it requires seeking."""
    file = run_ffmpeg(write_wav(tmp_path / "a.wav", loud), tmp_path / "a.m4a")
    with Path(file).open("rb") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        [summary] = run_batch(stub_model_path, "-").get_results()
    assert (summary["input"], summary["verdict"]) == ("-", "synthetic")
    assert summary["audio_s"] == pytest.approx(len(loud) / 16_000, abs=0.1)
