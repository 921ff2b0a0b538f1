"""Detect a file's type from its first bytes and its suffix."""

import re
from typing import Literal

HEADER_BYTES = 512

FileType = Literal[
    "audio", "capture", "zip", "tar", "gzip", "bzip2", "xz", "mail", "mbox", "unreadable"
]

AUDIO_SIGNATURE = re.compile(
    rb"RIFF|RIFX|RF64|riff|FORM|caff|fLaC|OggS|ID3|#!AMR|#!iLBC|\.snd|\x1a\x45\xdf\xa3|....ftyp"
    rb"|\xff[\xfb\xfa\xf3\xf2\xe3\xf1\xf9]|[\x20\x21]\x6b\x50\x00",
    re.DOTALL,
)
# A CMS (RFC 5652) ContentInfo, up to the last byte of its content type's object identifier.
_CMS = rb"\x30[\x80-\x84].{0,4}\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07"
SIGNED_DATA_SIGNATURE = re.compile(_CMS + rb"\x02", re.DOTALL)
# The line before each message of an mbox. Thunderbird omits the sender and the date.
MBOX_SEPARATOR = re.compile(rb"From (\S+ .{0,80}\d\d:\d\d.*)?\r?\n")
# What may precede a mail's first header field: a UTF-8 BOM, blank lines, an .emlx's byte count.
MAIL_PREFIX = re.compile(rb"(\xef\xbb\xbf)?\s*(\d+ *\r?\n)?")

_SIGNATURES: dict[FileType, bytes] = {
    "capture": (
        rb"\xa1\xb2(\xc3\xd4|\x3c\x4d|\xcd\x34)|(\xd4\xc3|\x4d\x3c|\x34\xcd)\xb2\xa1|\n\r\r\n"
    ),
    "zip": rb"PK(\x03\x04|\x05\x06|\x07\x08)",
    "tar": rb".{257}ustar",
    "gzip": rb"\x1f\x8b\x08",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\x00",
    # A uuencoded file is read as the body of a mail without header fields.
    "mail": rb"begin(-base64)? [0-7]{3,4} ",
    "audio": rb"RIFF|OggS|fLaC|ID3",  # these override the suffix
}
# Mail has no magic number, and its fields come in any order. So require a block of header fields
# in which one name is hyphenated or is a common one of RFC 5322.
# The group is atomic, because a possessive group mismatches before Python 3.11.5 (gh-106052).
_FIELD_VALUE = rb":[^\0\r\n]*+(?>(?:(?:\r\n?|\n)[ \t][^\0\r\n]*+)*)(?:\r\n?|\n|\Z)"
_MAIL_HEADER = re.compile(
    rb"(?:[a-z]\w*%s)*?(?:[a-z]\w*-[\w.-]+|From|To|Date|Subject|Received)%s(?:[\w.-]+:|[\w.-]*\Z|\s)"
    % (_FIELD_VALUE, _FIELD_VALUE),
    re.IGNORECASE,
)

_EXTRACT_HINT = "extract it, and pass the directory"
# (signature, suffixes, description and remedy)
_UNSUPPORTED_FORMATS = [
    (
        rb"\x02?#!SILK",
        (".silk", ".slk"),
        "a SILK voice note; convert it to WAV with silk-v3-decoder",
    ),
    (rb"#!EVS", (".evs",), "EVS; convert it to WAV with 3GPP's reference decoder"),
    (None, (".msg",), "an Outlook message; save it as .eml, or save its attachments"),
    (rb"!BDN", (".pst", ".ost"), "an Outlook mailbox; export it to .eml files with readpst -e"),
    (rb"\x78\x9f\x3e\x22", (), "Outlook's winmail.dat; extract it with tnef"),
    (rb"7z\xbc\xaf\x27\x1c", (".7z",), f"a 7z archive; with 7z x, {_EXTRACT_HINT}"),
    (rb"Rar!\x1a\x07", (".rar",), f"a RAR archive; with unrar x, {_EXTRACT_HINT}"),
    (rb"\x28\xb5\x2f\xfd", (".zst",), "compressed with Zstandard; decompress it with zstd -d"),
    (rb"GMBU|snoop\0\0\0", (), "a NetMon or snoop capture; convert it with editcap -F pcapng"),
    (None, (".nmf",), "a NICE recording; export it from the recorder as WAV"),
    (
        SIGNED_DATA_SIGNATURE.pattern,
        (),
        "a signed CMS file; extract its content with openssl cms -verify -noverify -inform DER",
    ),
    (
        rb"-----BEGIN PGP MESSAGE|" + _CMS + rb"\x03",
        (".gpg", ".pgp", ".p7m"),
        "encrypted; decrypt it first",
    ),
]


def detect_file_type(head: bytes, suffix: str) -> FileType:
    """Return the type of a file from its first `HEADER_BYTES` and its lowercase `suffix`.

    A file of no other known type is "audio", which only decoding can confirm.
    """
    for file_type, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return file_type
    if suffix in (".eml", ".emlx"):
        return "mail"
    # Without its BOM and NUL bytes a UTF-16 mail matches too, and the mail parser reports it.
    text = MAIL_PREFIX.sub(b"", head.replace(b"\0", b"").lstrip(b"\xfe\xff"), count=1)
    if suffix == ".mbox" or MBOX_SEPARATOR.match(text):
        return "mbox"
    if _MAIL_HEADER.match(text):
        return "mail"
    return "unreadable" if describe_unsupported_format(head, suffix) else "audio"


def describe_unsupported_format(head: bytes, suffix: str) -> str | None:
    """Return an error message if the file is in a known but unsupported format, or else None."""
    for signature, suffixes, description in _UNSUPPORTED_FORMATS:
        if suffix in suffixes or (signature and re.match(signature, head, re.DOTALL)):
            return f"it is {description}"
    return None
