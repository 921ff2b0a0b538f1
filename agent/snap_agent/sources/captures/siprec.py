"""SIPREC recording metadata (RFC 7865): which participant sends each labelled stream."""

import re
from collections.abc import Iterator
from contextlib import suppress
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from snap_agent.sources.captures.sip import MAX_NAME_LENGTH, parse_user

MAX_ENTRIES = 256  # participants, and streams, of one recording session
_ROOT = re.compile(r"<([\w.-]{1,40}:)?recording[\w-]{0,20}[\s>]", re.IGNORECASE)


class RecordingMetadata:
    """The accumulated metadata of one session. A later document may be a partial update."""

    def __init__(self) -> None:
        self._users: dict[str, str] = {}  # by participant id, the calling party first
        self._stream_ids: dict[str, str] = {}  # by label
        self._senders: dict[str, list[str]] = {}  # participant ids, by stream id

    @property
    def users(self) -> list[str]:
        """The participants, with the calling party first if the metadata marks one."""
        return list(self._users.values())

    def get_sender(self, label: str | None) -> str | None:
        """Return the user who sends the stream with `label`; "a+b" for a mix; None if unknown."""
        participant_ids = self._senders.get(self._stream_ids.get(label or "", label or ""), [])
        return "+".join(filter(None, map(self._users.get, participant_ids))) or None

    def merge_document(self, body: str) -> bool:
        """Merge the metadata in the SIP message `body`. Return whether it has any."""
        if (root := _parse_document(body)) is None:
            return False
        senders: dict[str, list[str]] = {}
        for element in root.iter():
            if max(len(self._users), len(self._stream_ids), len(self._senders)) > MAX_ENTRIES:
                break
            if element.tag == "stream":
                label = next(_find_values(element, "label"), "")
                self._stream_ids[label] = _get_id(element, "streamid") or label
            elif element.tag in ("participant", "participantstreamassoc"):
                participant_id = _get_id(element, "participantid")
                self._add_user(participant_id, element)
                # Drafts before RFC 7865 put `send` inside `participant`.
                for stream_id in _find_values(element, "send"):
                    senders.setdefault(stream_id, []).append(participant_id)
        self._senders |= {key: list(dict.fromkeys(ids)) for key, ids in senders.items()}
        return True

    def _add_user(self, participant_id: str, element: Element) -> None:
        if address := next(_find_values(element, "aor"), None):
            user = parse_user(address) or address.partition("@")[0][:MAX_NAME_LENGTH]
            self._users[participant_id] = user
            if "true" in _find_values(element, "callingparty"):  # Oracle's extension
                self._users = {participant_id: user} | self._users


def _normalize_name(name: str) -> str:
    """Drop the prefix, the letter case and the separators, all of which vendors vary."""
    return re.sub("[-_]", "", name.rpartition(":")[2].lower())


def _parse_document(body: str) -> Element | None:
    """Return the tree of the `recording` element in `body`, with normalized names.

    Parsing starts at that element, so no DTD or entity declaration is ever processed.
    """
    if not (match := _ROOT.search(body)):
        return None
    builder, parser = TreeBuilder(), expat.ParserCreate()
    root = builder.start("document", {})
    parser.StartElementHandler = lambda name, attributes: builder.start(
        _normalize_name(name), {_normalize_name(key): value for key, value in attributes.items()}
    )
    parser.EndElementHandler = lambda name: builder.end(_normalize_name(name))
    parser.CharacterDataHandler = builder.data
    with suppress(expat.ExpatError):  # the multipart boundary that follows is not XML
        parser.Parse(body[match.start() :], True)
    return root


def _get_id(element: Element, name: str) -> str:
    return (element.get(name) or element.get("id") or "").strip()


def _find_values(element: Element, name: str) -> Iterator[str]:
    """Yield the non-empty values of the attributes and elements called `name`, 3 levels deep."""
    children = list(element)
    for node in element, *children, *(grandchild for child in children for grandchild in child):
        if value := (node.get(name) or (node.tag == name and node.text) or "").strip():
            yield value
