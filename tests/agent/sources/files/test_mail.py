"""Every attachment of a mail is scored, or is named in an error."""

import base64
import binascii
import random
import subprocess
from email.message import EmailMessage

import numpy as np
import pytest

from helpers.support import (
    concatenate_speech,
    filter_by_type,
    find_executable,
    get_error_messages,
    segment_files,
    split_chunks,
    write_wav,
)
from snap_agent import Error
from snap_agent.audio.file_types import HEADER_BYTES, detect_file_type
from snap_agent.pipeline.items import Ended
from snap_agent.sources.files.mail import mime

MAILDIR_NAME = "1790000000.M4P2.mail.example.com:2,S"
MBOX_SEPARATOR = b"From pbx@example.org Thu Jan  7 10:00:00 2027\n"
ENCODERS = {
    "base64": base64.encodebytes,
    "quoted-printable": lambda content: binascii.b2a_qp(content, istext=False),
    "binary": bytes,
}


def build_part(media_type, content, encoding="binary", name=None):
    header = f"Content-Type: {media_type}\nContent-Transfer-Encoding: {encoding}\n"
    if name:
        header += f'Content-Disposition: attachment; filename="{name}"\n'
    return f"{header}\n".encode() + ENCODERS.get(encoding, bytes)(content)


def build_mail(*parts):
    boundary = b"b%d" % sum(map(len, parts))  # differs from that of any nested mail
    header = b'From: pbx@example.org\nContent-Type: multipart/mixed; boundary="%s"\n' % boundary
    body = b"".join(b"\n--%s\n%s" % (boundary, part) for part in parts)
    return header + body + b"\n--%s--\n" % boundary


def build_text_mail(text):
    return build_mail(build_part("text/plain", b"A new message:\n\n" + text + b"\nRegards\n"))


def build_voicemail(wav, encoding="base64"):
    return build_mail(
        build_part("text/plain", b"A new message."), build_part("audio/wav", wav, encoding, "a.wav")
    )


def build_forward(mail, encoding):
    return build_mail(build_part("message/rfc822", mail, encoding))


def uuencode(content):
    lines = b"".join(map(binascii.b2a_uu, split_chunks(content, 45)))
    return b"begin 644 a.wav\n" + lines + b"`\nend\n"


def quote_reply(text):
    return b"".join(b"> " + line for line in text.splitlines(keepends=True))


@pytest.fixture(scope="module")
def wav_path(synthetic, tmp_path_factory):
    return write_wav(tmp_path_factory.mktemp("mail") / "a.wav", synthetic[:32_001])


@pytest.fixture(scope="module")
def wav(wav_path):
    return wav_path.read_bytes()


@pytest.fixture(scope="module")
def assert_scored(wav_path):
    """Assert that `items` hold exactly the speech of `count` copies of `wav`, and no error."""
    expected = concatenate_speech(segment_files(wav_path))
    assert len(expected)

    def compare_speech(items, count=1):
        assert get_error_messages(items) == []
        np.testing.assert_array_equal(concatenate_speech(items), np.tile(expected, count))
        assert [item.lost_samples for item in filter_by_type(items, Ended)] == [0] * count

    return compare_speech


@pytest.fixture
def segment_directory(tmp_path, monkeypatch):
    """Segment a directory that holds one file, where a file that is not audio is skipped."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()

    def write_and_segment(content, name="x.eml"):
        (tmp_path / "in" / name).write_bytes(content)
        return segment_files("in")

    return write_and_segment


@pytest.fixture(scope="module")
def run_smime(tmp_path_factory):
    directory, openssl = tmp_path_factory.mktemp("smime"), find_executable("openssl")
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    subprocess.run([openssl, *request.split()], cwd=directory, check=True, capture_output=True)
    return lambda options, content: subprocess.check_output(
        [openssl, "cms", *options.split()], input=content, cwd=directory
    )


SIGN = "-sign -signer cert.pem -inkey key.pem"
MAIL_VARIANTS = {
    "base64": build_voicemail,
    "quoted-printable": lambda wav: build_voicemail(wav, "quoted-printable"),
    "binary": lambda wav: build_voicemail(wav, "binary"),
    "crlf": lambda wav: build_voicemail(wav).replace(b"\n", b"\r\n"),
    "cr": lambda wav: build_voicemail(wav).replace(b"\n", b"\r"),
    "utf-8 bom": lambda wav: b"\xef\xbb\xbf" + build_voicemail(wav),
    "blank first line": lambda wav: b"\r\n" + build_voicemail(wav),
    "emlx": lambda wav: b"86000     \n" + build_voicemail(wav) + b"<plist></plist>\n",
    "mbox separator": lambda wav: MBOX_SEPARATOR + build_voicemail(wav),
    "encoding with a comment": lambda wav: build_voicemail(wav).replace(b"base64", b"Base64 (x)"),
    "padding in mid-stream": lambda wav: build_mail(
        build_part("audio/wav", b"", "base64")
        + b"".join(map(base64.encodebytes, split_chunks(wav, 1000)))
    ),
    "labelled as text": lambda wav: build_mail(build_part("text/plain", wav, "base64")),
    "named as a document": lambda wav: build_mail(build_part("audio/wav", wav, "base64", "a.txt")),
    "forward": lambda wav: build_forward(build_voicemail(wav), "7bit"),
    "base64 forward": lambda wav: build_forward(build_voicemail(wav), "base64"),
    "uuencoded body": lambda wav: build_text_mail(uuencode(wav)),
    "uuencoded without trailing spaces": lambda wav: build_text_mail(
        b"\n".join(line.rstrip() for line in uuencode(wav).split(b"\n"))
    ),
    "uuencoded part": lambda wav: build_mail(build_part("audio/wav", uuencode(wav), "x-uuencode")),
    "uuencoded in a reply": lambda wav: build_text_mail(quote_reply(uuencode(wav))),
    "begin-base64": lambda wav: build_text_mail(
        b"begin-base64 644 a.wav\n" + base64.encodebytes(wav) + b"====\n"
    ),
    "data uri": lambda wav: build_mail(
        build_part(
            "text/html",
            b'<audio src="data:audio/wav;base64,%s">' % base64.b64encode(wav),
            "quoted-printable",
        )
    ),
    "pasted source": lambda wav: build_text_mail(quote_reply(build_voicemail(wav))),
    "wrong boundary": lambda wav: build_voicemail(wav).replace(b'boundary="b', b'boundary="x'),
    "malformed header": lambda wav: build_voicemail(wav).replace(b"\n", b"\nTo: a\n\n", 1),
    "after the last boundary": lambda wav: build_text_mail(b"") + build_voicemail(wav),
}


@pytest.mark.parametrize("name", ["x.eml", MAILDIR_NAME])
@pytest.mark.parametrize("variant", MAIL_VARIANTS)
def test_audio_in_a_mail_is_scored(segment_directory, assert_scored, wav, variant, name):
    assert_scored(segment_directory(MAIL_VARIANTS[variant](wav), name))


@pytest.mark.parametrize(
    "first_field",
    [
        b"Return-Path: <pbx@example.org>",
        b"Status: RO",
        b"Date: Thu, 7 Jan 2027 10:00:00 +0000",
        b"Authentication-Results: mx.example.org; spf=pass",
        b"subject:caf\xc3\xa9",
        b"DKIM-Signature: v=1;" + b"\n\tb=0123456789" * 100,
    ],
)
@pytest.mark.parametrize("name", [MAILDIR_NAME, "saved.txt"])
def test_mail_is_detected_by_any_first_field(
    segment_directory, assert_scored, wav, first_field, name
):
    assert_scored(segment_directory(first_field + b"\n" + build_voicemail(wav), name))


def test_audio_and_prose_are_not_detected_as_mail(mulaw):
    content = b"".join(mulaw)
    heads = [content[offset : offset + HEADER_BYTES] for offset in range(0, len(content), 3)]
    heads += [b"From here on: notes\n", b"model: starter\nthreshold: 0.9\n", b"Note: x\n\ntext"]
    assert {detect_file_type(head, "") for head in heads} == {"audio"}


@pytest.mark.parametrize("seed", range(10))
def test_randomly_nested_mail_loses_no_attachment(segment_directory, assert_scored, wav, seed):
    rng = random.Random(seed)
    mail, count = rng.choice([build_voicemail(wav), build_text_mail(uuencode(wav))]), 1
    for _ in range(rng.randint(1, 4)):
        media_type = rng.choice(["message/rfc822", "message/global", "application/octet-stream"])
        name = rng.choice([None, "fwd.eml", "Fwd: a message"])
        parts = [build_part(media_type, mail, rng.choice(list(ENCODERS)), name)]
        parts += [build_part("audio/wav", wav, "base64", "a.wav")] * rng.randint(0, 2)
        mail, count = build_mail(*rng.sample(parts, len(parts))), count + len(parts) - 1
    items = segment_directory(mail)
    assert_scored(items, count)
    assert len({item.origin.input for item in filter_by_type(items, Ended)}) == count


@pytest.mark.parametrize("name", ["Inbox", "export.mbox"])
def test_each_message_of_an_mbox_is_read(segment_directory, assert_scored, wav, name):
    mails = [build_voicemail(wav), build_text_mail(b"From now on"), build_text_mail(uuencode(wav))]
    items = segment_directory(b"".join(MBOX_SEPARATOR + mail + b"\n" for mail in mails), name)
    assert_scored(items, 2)
    assert [item.origin.input for item in filter_by_type(items, Ended)] == [
        f"in/{name}/1.eml/a.wav",
        f"in/{name}/3.eml/a.wav",
    ]


def test_oversized_message_does_not_end_an_mbox(segment_directory, wav, monkeypatch):
    monkeypatch.setattr(mime, "MAX_MAIL_BYTES", 2 * len(wav))
    mails = [build_voicemail(2 * wav), build_voicemail(wav)]
    items = segment_directory(b"".join(MBOX_SEPARATOR + mail for mail in mails), "Inbox")
    assert [item.input for item in filter_by_type(items, Error)] == ["in/Inbox/1.eml"]
    assert [item.origin.input for item in filter_by_type(items, Ended)] == ["in/Inbox/2.eml/a.wav"]


@pytest.mark.parametrize("options", ["", "-nodetach", "-nodetach -stream", "-nodetach -nocerts"])
def test_signed_mail_is_scored(segment_directory, assert_scored, run_smime, wav, options):
    assert_scored(segment_directory(run_smime(f"{SIGN} {options}", build_voicemail(wav))))


def test_signed_attachment_is_scored(segment_directory, assert_scored, run_smime, wav):
    signed = run_smime(f"{SIGN} -nodetach -binary -outform DER", wav)
    part = build_part("application/octet-stream", signed, "base64", "a.wav.p7m")
    assert_scored(segment_directory(build_mail(part)))


def test_encrypted_and_signed_are_told_apart(segment_directory, run_smime, wav):
    encrypted = run_smime("-encrypt -aes128 cert.pem", build_voicemail(wav))
    [message] = get_error_messages(segment_directory(encrypted))
    assert "encrypted" in message
    truncated = run_smime(f"{SIGN} -nodetach", build_voicemail(wav))[:20_000]
    [message] = get_error_messages(segment_directory(truncated))
    assert "signed" in message and "encrypted" not in message


@pytest.mark.parametrize(
    ("part", "expected_message"),
    [
        (build_part("audio/basic", b"abcd" * 99, "x-gzip64", "a.ulaw"), "Transfer-Encoding"),
        (build_part("audio/wav", b"not audio", name="note.txt"), "not audio"),
        (build_part("audio/wav", b"", name=".a"), "empty"),
        (build_part("message/partial; id=1; number=1", b"Subject: a\n\nb"), "message/partial"),
        (build_part("message/external-body", b"Content-Type: audio/wav\n\n"), "external-body"),
        (build_part("multipart/encrypted; boundary=x", b"--x\n\n--x--"), "encrypted"),
        (build_part("text/plain", b"Hello\n-----BEGIN PGP MESSAGE-----\n"), "encrypted"),
        (build_part("text/plain", b"=ybegin line=128 size=9 name=b.wav\n"), "yEnc"),
        (build_part("text/plain", b"(This file must be converted with BinHex 4.0)"), "BinHex"),
        (build_part("text/plain", uuencode(bytes(range(200)))[:150]), "uuencoded"),
        (build_part("message/rfc822", b"no header", "base64"), "no mail header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_part_is_named_and_the_rest_is_scored(
    segment_directory, wav, part, expected_message
):
    items = segment_directory(build_mail(part, build_part("audio/wav", wav, "base64", "good.wav")))
    [error] = filter_by_type(items, Error)
    assert error.input.startswith("in/x.eml/") and expected_message in error.message
    assert [item.origin.input for item in filter_by_type(items, Ended)] == ["in/x.eml/good.wav"]


@pytest.mark.parametrize("name", ["x.eml", "x.txt"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_wide_character_mail_is_named(segment_directory, wav, encoding, name):
    [error] = segment_directory(build_voicemail(wav).decode().encode(encoding), name)
    assert (error.input, "UTF-16" in error.message) == (f"in/{name}", True)


@pytest.mark.parametrize("length", [140, 50_000])
def test_truncated_mail_is_named(segment_directory, wav, length):
    error = segment_directory(build_voicemail(wav)[:length])[-1]
    assert (error.input, "truncated" in error.message) == ("in/x.eml", True)


def test_mail_without_audio_is_skipped(segment_directory):
    image = b"\x89PNG" + random.Random(0).randbytes(3000)
    mail = EmailMessage()
    mail["Subject"] = "Minutes"
    mail.set_content("We will\nbegin 1200 hours on Monday.\nPlease be there.\n")
    html = f'<img src="data:image/png;base64,{base64.b64encode(image).decode()}">'
    mail.add_alternative(html, subtype="html")
    mail.add_attachment(image, "image", "png", filename="logo.png")
    mail.add_attachment("a,b\n", subtype="csv", filename="table.csv")
    [error] = segment_directory(bytes(mail))
    assert (error.input, "no audio files" in error.message) == ("in", True)
