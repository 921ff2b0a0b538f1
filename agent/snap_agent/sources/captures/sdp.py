"""Session descriptions (RFC 8866), and the pairing of an offer's m-lines with an answer's."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address

MAX_MEDIA_LINES, MAX_CANDIDATES = 32, 16
_MEDIA = re.compile(r"m=(\w+) +(\d{1,5})\S* +(\S+)(.*)")
_CONNECTION = re.compile(r"c=IN +IP[46] +\[?([^\s/\]]+)", re.IGNORECASE)
_RTPMAP = re.compile(r"a=rtpmap: *(\d{1,3}) +(\S{1,60})", re.IGNORECASE)
_LABEL = re.compile(r"a=label: *(\S{1,200})", re.IGNORECASE)
_CANDIDATE = re.compile(r"a=candidate:\S+ 1 \S+ \d+ (\S+) (\d{1,5})")


@dataclass
class MediaLine:
    """One m-line and its attributes."""

    media_type: str  # such as "audio"
    port: bytes  # big-endian; two zero bytes decline the stream
    profile: str
    payload_types: frozenset[int]
    address: bytes = b""  # packed; empty for a host name
    encodings: dict[int, str] = field(default_factory=dict)  # such as {111: "opus/48000/2"}
    label: str | None = None
    has_crypto: bool = False
    candidates: list[bytes] = field(default_factory=list)  # ICE: packed address and port

    @property
    def endpoints(self) -> list[bytes]:
        """The packed addresses and ports on which the author of the line receives."""
        return [self.address + self.port, *self.candidates]


@dataclass(frozen=True)
class MediaStream:
    """An offered m-line and its answer, if the capture holds one."""

    index: int  # among the offer's m-lines of the same media type
    offer: MediaLine
    answer: MediaLine | None

    @property
    def lines(self) -> list[MediaLine]:
        return [self.offer, self.answer] if self.answer else [self.offer]

    @property
    def is_audio(self) -> bool:
        return self.offer.media_type == "audio"

    @property
    def is_declined(self) -> bool:
        return any(line.port == b"\0\0" for line in self.lines)

    @property
    def is_encrypted(self) -> bool:
        """The answer decides. Best-effort SRTP keeps RTP/AVP, and has keys in both lines."""
        has_keys = bool(self.answer and self.answer.has_crypto and self.offer.has_crypto)
        return has_keys or "SAVP" in self.lines[-1].profile

    @property
    def label(self) -> str | None:
        return next((line.label for line in self.lines if line.label), None)


def parse_sdp(body: str) -> list[MediaLine]:
    """Return the m-lines in `body`, which may be a multipart message, declined ones included."""
    lines: list[MediaLine] = []
    session_address = b""
    for text in body.splitlines():
        if match := _MEDIA.match(text):
            if len(lines) == MAX_MEDIA_LINES:
                break
            types = frozenset(map(int, re.findall(r"\b\d{1,3}\b", match[4])))
            port = _pack_port(match[2])
            lines.append(
                MediaLine(match[1].lower(), port, match[3].upper(), types, session_address)
            )
        elif match := _CONNECTION.match(text):
            if lines:
                lines[-1].address = _pack_address(match[1])
            else:
                session_address = _pack_address(match[1])
        elif lines:
            _parse_attribute(text, lines[-1])
    return lines


def pair_media_lines(offer: list[MediaLine], answer: list[MediaLine]) -> list[MediaStream]:
    """Return one stream for each line of `offer`.

    RFC 3264 pairs lines by position, but some answers omit the lines that they decline.
    """
    remaining, streams = list(answer), []
    for position, offered in enumerate(offer):
        similar = [line for line in remaining if line.media_type == offered.media_type]
        same_type = [line.media_type == offered.media_type for line in offer]
        if len(similar) < sum(same_type[position:]):
            similar = [line for line in similar if line.profile == offered.profile]
        if similar:
            remaining.remove(similar[0])
        index = sum(same_type[:position])
        streams.append(MediaStream(index, offered, similar[0] if similar else None))
    return streams


def _parse_attribute(text: str, line: MediaLine) -> None:
    if match := _RTPMAP.match(text):
        line.encodings[int(match[1])] = match[2]
    elif match := _LABEL.match(text):
        line.label = match[1]
    elif (match := _CANDIDATE.match(text)) and len(line.candidates) < MAX_CANDIDATES:
        line.candidates.append(_pack_address(match[1]) + _pack_port(match[2]))
    elif text.startswith("a=crypto:"):
        line.has_crypto = True


def _pack_address(text: str) -> bytes:
    with suppress(ValueError):
        return ip_address(text).packed
    return b""


def _pack_port(digits: str) -> bytes:
    return (int(digits) & 0xFFFF).to_bytes(2)
