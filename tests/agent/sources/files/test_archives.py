"""Every member of an archive is scored, or is named in an error."""

import bz2
import gzip
import io
import lzma
import subprocess
import tarfile
import zipfile
from email.message import EmailMessage

import numpy as np
import pytest

from helpers.captures import build_pcap, build_rtp_stream
from helpers.support import (
    concatenate_speech,
    filter_by_type,
    find_executable,
    get_error_messages,
    run_ffmpeg,
    segment_files,
)
from snap_agent import Error
from snap_agent.pipeline.items import Ended
from snap_agent.sources.files import archives


def build_zip(members, method=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", method) as archive:
        for name, member_content in members.items():
            archive.writestr(name, member_content)
    return content.getvalue()


def build_tar(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, member_content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(member_content)
            archive.addfile(entry, io.BytesIO(member_content))
    return content.getvalue()


def build_mail(members):
    mail, forwarded = EmailMessage(), EmailMessage()
    mail.set_content("See below.")
    forwarded.set_content("You have a new message.")
    for name, member_content in members.items():
        forwarded.add_attachment(member_content, "application", "octet-stream", filename=name)
    mail.add_attachment(forwarded)
    return bytes(mail)


@pytest.fixture
def segment_directory(tmp_path, monkeypatch):
    """Segment a directory after writing one file to it."""
    monkeypatch.chdir(tmp_path)

    def write_and_segment(name, content):
        (tmp_path / "in").mkdir(exist_ok=True)
        (tmp_path / "in" / name).write_bytes(content)
        return segment_files("in")

    return write_and_segment


@pytest.fixture(scope="module")
def members(synthetic_wav, mulaw, tmp_path_factory):
    m4a = run_ffmpeg(synthetic_wav, tmp_path_factory.mktemp("members") / "a.m4a").read_bytes()
    return {
        "a.wav": synthetic_wav.read_bytes(),
        "notes.txt": b"not audio",
        "__MACOSX/._a.wav": bytes(range(200)),
        "b.m4a": m4a,
        "inner.zip": build_zip(
            {"c.ulaw": b"".join(mulaw), "d.pcap": build_pcap(build_rtp_stream(mulaw))}
        ),
    }


ARCHIVE_BUILDERS = {
    "x.zip": build_zip,
    "bzip2.zip": lambda members: build_zip(members, zipfile.ZIP_BZIP2),
    "lzma.zip": lambda members: build_zip(members, zipfile.ZIP_LZMA),
    "x.tar": build_tar,
    "x.tgz": lambda members: gzip.compress(build_tar(members)),
    "x.tar.bz2": lambda members: bz2.compress(build_tar(members)),
    "x.tar.xz": lambda members: lzma.compress(build_tar(members), preset=0),
    "x.eml": build_mail,
    "misnamed.bin": build_zip,
}


@pytest.mark.parametrize("name", ARCHIVE_BUILDERS)
@pytest.mark.parametrize("max_buffered_bytes", [archives.MAX_BUFFERED_BYTES, 1000])
def test_each_audio_member_is_a_stream(
    segment_directory, members, synthetic_wav, monkeypatch, name, max_buffered_bytes
):
    monkeypatch.setattr(archives, "MAX_BUFFERED_BYTES", max_buffered_bytes)
    items = segment_directory(name, ARCHIVE_BUILDERS[name](members))
    assert not get_error_messages(items)
    assert [item.origin.input for item in filter_by_type(items, Ended)] == [
        f"in/{name}/{member_name}"
        for member_name in ("a.wav", "b.m4a", "inner.zip/c.ulaw", "inner.zip/d.pcap")
    ]
    first_items = [item for item in items if item.origin.input.endswith("a.wav")]
    np.testing.assert_array_equal(
        concatenate_speech(first_items), concatenate_speech(segment_files(synthetic_wav))
    )


def test_corrupt_and_encrypted_members_get_separate_errors(
    segment_directory, synthetic_wav, tmp_path
):
    wav = synthetic_wav.read_bytes()
    content = bytearray(build_zip({"damaged.wav": wav, "good.wav": wav}))
    content[5000:5100] = bytes(100)
    (tmp_path / "x.zip").write_bytes(content)
    subprocess.run([find_executable("zip"), "-qjP", "secret", "x.zip", synthetic_wav], check=True)
    items = segment_directory("x.zip", (tmp_path / "x.zip").read_bytes())
    errors = {item.input: item.message for item in filter_by_type(items, Error)}
    assert errors.keys() == {"in/x.zip/damaged.wav", "in/x.zip/synthetic.wav"}
    assert "encrypted" in errors["in/x.zip/synthetic.wav"]
    assert [item.origin.input for item in filter_by_type(items, Ended)] == ["in/x.zip/good.wav"]


@pytest.mark.parametrize("name", ["x.zip", "x.tar", "x.tgz"])
@pytest.mark.parametrize("retained_fraction", [0.5, 0.9])
def test_truncated_archive_gives_an_error(segment_directory, members, name, retained_fraction):
    content = ARCHIVE_BUILDERS[name](members)
    assert get_error_messages(
        segment_directory(name, content[: int(retained_fraction * len(content)) // 512 * 512])
    )


def test_tar_with_a_damaged_header_in_the_middle(segment_directory, members):
    content = bytearray(build_tar(members))
    content[content.index(b"b.m4a")] ^= 1
    assert "damaged" in get_error_messages(segment_directory("x.tar", content))[0]


def build_nested_zip(depth):
    return build_zip({"inner.zip": build_nested_zip(depth - 1)}) if depth else b"RIFF"


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("x.zip", lambda: build_zip({"a.sln": bytes(3 << 20)}), "expands"),
        (
            "x.zip",
            lambda: build_zip({f"{n}.zip": build_zip({"a": bytes(1 << 19)}) for n in range(9)}),
            "expands",
        ),
        (
            "x.pcap.gz",
            lambda: gzip.compress(build_pcap([(0, b"E" + bytes(1400))] * 9000)),
            "expands",
        ),
        ("x.sln.bz2", lambda: bz2.compress(bytes(3 << 20)), "expands"),
        ("x.zip", lambda: build_nested_zip(20), "deep"),
        ("x.tar", lambda: build_tar({str(n): b"" for n in range(101)}), "members"),
    ],
)
def test_exceeded_limit_is_reported_once(
    segment_directory, monkeypatch, name, content, expected_message
):
    monkeypatch.setattr(archives, "BASE_BUDGET_BYTES", 1 << 20)
    monkeypatch.setattr(archives, "MAX_MEMBERS", 100)
    *other_items, error = segment_directory(name, content())
    assert not any(expected_message in message for message in get_error_messages(other_items))
    assert (error.input, expected_message in error.message) == (f"in/{name}", True)


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("note.txt", b"\x02#!SILK_V3" + bytes(99), "SILK"),
        ("mail.msg", b"\xd0\xcf\x11\xe0" + bytes(99), ".eml"),
        ("export", b"7z\xbc\xaf\x27\x1c" + bytes(99), "7z x"),
        ("x.zip", build_zip({"a.amr": b"\x02#!SILK_V3" + bytes(99)}), "SILK"),
    ],
)
def test_unsupported_format_is_never_skipped(segment_directory, name, content, expected_message):
    [error] = segment_directory(name, content)
    assert expected_message in error.message


def test_archive_without_audio_is_an_error_only_as_explicit_input(segment_directory, synthetic_wav):
    segment_directory("a.wav", synthetic_wav.read_bytes())
    assert not get_error_messages(segment_directory("notes.zip", build_zip({"a.txt": b"text"})))
    assert get_error_messages(segment_files("in/notes.zip")) == ["it holds no audio files"]


def test_bug_is_reported_as_an_internal_error(segment_directory, monkeypatch):
    def raise_bug(*arguments):
        raise ValueError("a bug")

    monkeypatch.setattr(archives.ExtractionBudget, "consume_bytes", raise_bug)
    [error] = segment_directory("x.zip", build_zip({"a.wav": b"RIFF"}))
    assert error.message.startswith("internal error: ValueError: a bug")
