"""Find files that are encoded inside text instead of being attached as MIME parts.

That covers uuencode, data URIs, pasted mail source, and the parts of a mail whose header or
boundary is malformed, which the MIME parser returns as text.
"""

import binascii
import re
from collections.abc import Iterator

from snap_agent.audio.file_types import AUDIO_SIGNATURE, HEADER_BYTES, detect_file_type
from snap_agent.sources.files.mail.attachment import Attachment

MIN_BASE64_BYTES = 1024  # shorter runs are tokens and signatures, and hold under 0.1 s of G.711
LABEL_SEARCH_BYTES = 512  # how far before a base64 run its name and media type are searched for

_UUENCODE_HEADER = re.compile(rb"(?:^|[\r\n])([> ]*+)begin [0-7]{3,4} ([^\r\n]+)")
_LINE = re.compile(rb"[^\r\n]+")
_BASE64_RUN = re.compile(
    rb"[A-Za-z0-9+/]{40,}+(?>(?:\s[\s>]*+[A-Za-z0-9+/]{40,}+)*)"
    rb"(?:(?:\r\n?|\n)[> ]*+[A-Za-z0-9+/]++(?=[=\r\n]|\Z))?"  # a shorter last line
)
_FILE_NAME = re.compile(rb'(?i)(?:filename="?|;\s*name="?|begin-base64 [0-7]{3,4} )([^"\r\n;]+)')
_MEDIA_TYPE = re.compile(rb"(?i)(?:Content-Type:\s*|data:)(?:audio|video|message)/")
_NON_BASE64_BYTES = bytes(
    byte for byte in range(256) if not (bytes([byte]).isalnum() or byte in b"+/=")
)
_UNSUPPORTED_ENCODINGS = {
    rb"=ybegin [^\r\n]{0,200}name=([^\r\n]+)": "it is encoded with yEnc; decode it with uudeview",
    rb"\(This file must be converted with BinHex()": "it is in BinHex; decode it with uudeview",
    rb"-----BEGIN PGP MESSAGE()": "it is encrypted with OpenPGP; decrypt it first",
}


def find_inline_files(text: bytes) -> Iterator[Attachment]:
    """Yield the files encoded in `text`. The name is empty where `text` gives none."""
    yield from _find_uuencoded_files(text)
    yield from _find_base64_files(text)
    for pattern, error_message in _UNSUPPORTED_ENCODINGS.items():
        for match in re.finditer(pattern, text):
            yield Attachment(match[1].decode(errors="replace"), error_message=error_message)


def decode_base64(text: bytes) -> bytes:
    """Decode `text`, ignoring other characters and an incomplete last byte.

    Unlike `base64.b64decode`, it continues after padding, which some mailers write mid-stream.
    """
    runs = re.findall(rb"[^=]+", text.translate(None, _NON_BASE64_BYTES))
    return b"".join(
        binascii.a2b_base64(run[: len(run) - (len(run) % 4 == 1)] + b"==") for run in runs
    )


def _find_uuencoded_files(text: bytes) -> Iterator[Attachment]:
    offset = 0
    while header := _UUENCODE_HEADER.search(text, offset):
        quote_prefix, name = header[1], header[2].decode(errors="replace").strip()
        content, offset = bytearray(), header.end()
        error_message: str | None = "its uuencoded content is damaged or truncated"
        for match in _LINE.finditer(text, offset):
            line = match[0].removeprefix(quote_prefix)
            if line.strip() == b"end":
                error_message = None
                break
            try:
                # The first character is the byte count; some encoders append a checksum.
                byte_count = (line[0] - 32) & 63 if line else 0
                content += binascii.a2b_uu(line[: (4 * byte_count + 5) // 3] or b"`")
            except binascii.Error:
                break
            offset = match.end()
        if content:  # or else it was a line of prose, such as "begin 1200 hours"
            yield Attachment(name, bytes(content), error_message)


def _find_base64_files(text: bytes) -> Iterator[Attachment]:
    previous_end = 0
    for match in _BASE64_RUN.finditer(text):
        if len(match[0]) < MIN_BASE64_BYTES:
            continue
        label = text[max(previous_end, match.start() - LABEL_SEARCH_BYTES) : match.start()]
        previous_end = match.end()
        name = b"".join(_FILE_NAME.findall(label)[-1:]).decode(errors="replace")
        is_media = bool(_MEDIA_TYPE.search(label))
        content = decode_base64(match[0])
        if name or is_media or has_known_signature(content):
            yield Attachment(name, content, is_media=is_media)


def has_known_signature(content: bytes) -> bool:
    """Return whether `content` begins like audio, or like a file that may contain audio."""
    head = content[:HEADER_BYTES]
    return bool(AUDIO_SIGNATURE.match(head)) or detect_file_type(head, "") != "audio"
