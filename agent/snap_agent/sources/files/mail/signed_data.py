"""Extract the content of a CMS SignedData (RFC 5652), as in opaque-signed S/MIME mail.

The signature is not verified.
"""

from snap_agent.errors import InputError

_OCTET_STRING, _CONSTRUCTED_OCTET_STRING, _EXPLICIT_TAG_0 = 0x04, 0x24, 0xA0
_CORRUPT_MESSAGE = "it is signed with S/MIME, and its signed content is damaged or truncated"


def extract_signed_content(signed_data: bytes) -> bytes | None:
    """Return the content of the BER-encoded `signed_data`, or None for a detached signature.

    Raises `InputError` if the encoding is corrupt or truncated.
    """
    offset = 0
    # Enter ContentInfo, skip contentType, enter [0] and SignedData, skip version and
    # digestAlgorithms, enter encapContentInfo, skip eContentType.
    for should_skip in (False, True, False, False, True, True, False, True):
        _, offset, length = _read_header(signed_data, offset)
        offset += length if should_skip else 0
    tag, offset, _ = _read_header(signed_data, offset)
    if tag != _EXPLICIT_TAG_0:
        return None
    tag, offset, length = _read_header(signed_data, offset)
    if tag == _OCTET_STRING:
        return signed_data[offset : offset + length]
    if tag != _CONSTRUCTED_OCTET_STRING:
        raise InputError(_CORRUPT_MESSAGE)
    # Streaming encoders split the content. End-of-contents, or the next field, follows the chunks.
    content = bytearray()
    tag, offset, length = _read_header(signed_data, offset)
    while tag == _OCTET_STRING:
        content += signed_data[offset : offset + length]
        tag, offset, length = _read_header(signed_data, offset + length)
    if not content:
        raise InputError(_CORRUPT_MESSAGE)
    return bytes(content)


def _read_header(encoded: bytes, offset: int) -> tuple[int, int, int]:
    """Return the tag, value offset and length (0 if indefinite) of the element at `offset`."""
    if offset + 2 > len(encoded):
        raise InputError(_CORRUPT_MESSAGE)
    tag, length = encoded[offset : offset + 2]
    value_offset = offset + 2
    if length & 0x80:
        value_offset += length & 0x7F
        length = int.from_bytes(encoded[offset + 2 : value_offset])
    if value_offset + length > len(encoded):
        raise InputError(_CORRUPT_MESSAGE)
    return tag, value_offset, length
