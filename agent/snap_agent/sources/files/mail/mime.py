"""Extract the attachments of a MIME message, and the messages of an mbox."""

import copy
import email
import email.policy
import mimetypes
import quopri
import re
from collections.abc import Iterator
from dataclasses import replace
from email.errors import CloseBoundaryNotFoundDefect
from email.message import EmailMessage
from typing import BinaryIO, cast

from snap_agent.audio.file_types import (
    HEADER_BYTES,
    MAIL_PREFIX,
    MBOX_SEPARATOR,
    SIGNED_DATA_SIGNATURE,
    detect_file_type,
)
from snap_agent.errors import InputError
from snap_agent.sources.files.mail.attachment import Attachment
from snap_agent.sources.files.mail.inline_files import (
    decode_base64,
    find_inline_files,
    has_known_signature,
)
from snap_agent.sources.files.mail.signed_data import extract_signed_content

MAX_MAIL_BYTES = 150 << 20
MAX_MAIL_PARTS = 2000
MAX_LINE_BYTES = 1 << 16  # longer lines of an mbox are read in chunks

_IDENTITY_ENCODINGS = ("", "7bit", "8bit", "binary")
_UNSUPPORTED_TYPES = {
    "multipart/encrypted": "it is an encrypted mail; decrypt it, and save its attachments",
    "message/partial": "it is one fragment of a message/partial; join the fragments with munpack",
    "message/external-body": "it is a message/external-body, whose content is stored elsewhere",
}


class _Part(EmailMessage):
    """A MIME part whose payload stays unparsed where the parser would corrupt it.

    The parser ignores the transfer encoding of message/* and multipart/* parts, so it would
    take the base64 text of a forwarded mail for that mail's body.
    """

    @property
    def declared_type(self) -> str:
        return super().get_content_type()

    @property
    def transfer_encoding(self) -> str:
        """The Content-Transfer-Encoding, in lowercase, without comments or punctuation."""
        return re.sub(r"[(;].*|\W", "", str(self.get("Content-Transfer-Encoding", ""))).lower()

    def get_content_type(self) -> str:
        media_type = self.declared_type
        is_encoded_message = (
            media_type.startswith("message/") and self.transfer_encoding not in _IDENTITY_ENCODINGS
        )
        is_opaque = is_encoded_message or media_type in _UNSUPPORTED_TYPES
        return "application/octet-stream" if is_opaque else media_type


def iterate_attachments(file: BinaryIO) -> Iterator[Attachment]:
    """Yield each attachment of the mail in `file`, including those of forwarded mail.

    Names are unique. Raises `InputError` if the mail exceeds a limit or cannot be parsed, and,
    after the last attachment, if it is truncated.
    """
    parts = _parse_parts(file.read(MAX_MAIL_BYTES + 1))
    names: set[str] = set()
    for part_index, (part, file_name) in enumerate(parts):
        for attachment in _extract_attachments(part, file_name, part_index):
            base_name = name = attachment.name or f"part{part_index}"
            while name in names:  # forwarded mails repeat names
                name = f"{part_index}/{base_name}" if name == base_name else f"{len(names)}/{name}"
            names.add(name)
            yield replace(attachment, name=name)
    if not (names or parts[0][0].keys()):
        raise InputError(
            "it has no mail header fields; if it is UTF-16, convert it with "
            "iconv -f UTF-16 -t UTF-8"
        )
    defects = (defect for part, _ in parts for defect in part.defects)
    if any(isinstance(defect, CloseBoundaryNotFoundDefect) for defect in defects):
        raise InputError("it is truncated: a closing MIME boundary is missing")


def iterate_mbox_messages(file: BinaryIO) -> Iterator[Attachment]:
    """Yield each message of the mbox in `file`, named 1.eml, 2.eml and so on."""
    content, message_number = bytearray(), 1
    while True:
        line = file.readline(MAX_LINE_BYTES)
        if line and not MBOX_SEPARATOR.match(line):
            if len(content) <= MAX_MAIL_BYTES:  # enough for `_parse_parts` to reject it
                content += line
            continue
        if content.strip():
            yield Attachment(f"{message_number}.eml", bytes(content))
            message_number += 1
        if not line:
            return
        content.clear()


def _parse_parts(content: bytes) -> list[tuple[_Part, str]]:
    """Return every part of the mail in `content` with its file name, depth first."""
    # Checked before parsing, because the parser is slow and keeps several copies of its input.
    if len(content) > MAX_MAIL_BYTES or content.count(b"\n--") > 10 * MAX_MAIL_PARTS:
        raise InputError(
            f"it is a mail of over {MAX_MAIL_BYTES >> 20} MiB or {MAX_MAIL_PARTS:,} parts; "
            "save its attachments"
        )
    content = MAIL_PREFIX.sub(b"", content, count=1)
    try:
        message = email.message_from_bytes(content, _Part, policy=email.policy.default)
        return [(cast(_Part, part), part.get_filename() or "") for part in message.walk()]
    except RecursionError as error:
        raise InputError("its MIME parts are nested too deeply; save its attachments") from error
    except (ValueError, LookupError) as error:  # from `email`, for some malformed header fields
        raise InputError(f"it has a malformed header field ({error})") from error


def _extract_attachments(part: _Part, file_name: str, part_index: int) -> Iterator[Attachment]:
    media_type = part.declared_type
    if part.is_multipart():
        for text in (part.preamble, part.epilogue):
            yield from find_inline_files((text or "").encode("ascii", "surrogateescape"))
        return
    if media_type in _UNSUPPORTED_TYPES:
        yield Attachment(file_name, error_message=_UNSUPPORTED_TYPES[media_type], is_media=True)
        return
    if media_type.endswith("-signature") or media_type == "application/applefile":
        return
    content = _decode_payload(part)
    if SIGNED_DATA_SIGNATURE.match(content):
        yield from _extract_signed_attachment(content, file_name)
        return
    is_text = media_type.startswith(("text/", "multipart/"))
    is_message = media_type.startswith("message/")
    file_type = detect_file_type(content[:HEADER_BYTES], "")
    is_mail = file_type in ("mail", "mbox") and not content.startswith(b"begin")
    # Content with a signature is a file of its own, even if it is labelled as text. A part
    # without header fields is the whole input again, which must not be opened recursively.
    is_file = is_message or (
        bool(part.keys()) and (is_mail or (has_known_signature(content) and b"\0" in content))
    )
    if not is_file and (is_text or content.isascii() or b"=ybegin " in content[:HEADER_BYTES]):
        inline_files = list(find_inline_files(content))
        if inline_files or (is_text and not file_name):
            yield from inline_files
            return
    extension = ".eml" if is_message or is_mail else mimetypes.guess_extension(media_type) or ""
    name = file_name or f"part{part_index}{'' if is_text and not is_mail else extension}"
    if is_message and not is_mail:  # so that the reader reports it as a malformed mail
        name = name.removesuffix(".eml") + ".eml"
    error_message = None
    if part.transfer_encoding not in (*_IDENTITY_ENCODINGS, "base64", "quotedprintable"):
        error_message = f"its Content-Transfer-Encoding {part.transfer_encoding!r} is not supported"
    is_media = is_message or is_mail or media_type.startswith(("audio/", "video/"))
    yield Attachment(name, content, error_message, is_media)


def _decode_payload(part: _Part) -> bytes:
    """Return the payload of a leaf `part`, with base64 or quoted-printable decoded."""
    # Without that field, `get_payload` returns the bytes unchanged.
    raw_part = copy.copy(part)
    del raw_part["Content-Transfer-Encoding"]
    payload = cast(bytes, raw_part.get_payload(decode=True) or b"")
    if part.transfer_encoding == "base64":
        return decode_base64(payload)
    return quopri.decodestring(payload) if part.transfer_encoding == "quotedprintable" else payload


def _extract_signed_attachment(signed_data: bytes, file_name: str) -> Iterator[Attachment]:
    is_mail = file_name.lower() in ("", "smime.p7m")
    name = "signed.eml" if is_mail else file_name.removesuffix(".p7m")
    try:
        content = extract_signed_content(signed_data)
    except InputError as error:
        yield Attachment(name, error_message=str(error))
    else:
        if content is not None:
            yield Attachment(name, content)
