"""SIP dialog state, offer/answer exchanges (RFC 3264), and matching RTP flows to their m-lines."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from snap_agent.sources.captures.sdp import MediaLine, MediaStream, pair_media_lines, parse_sdp
from snap_agent.sources.captures.sip import Message
from snap_agent.sources.captures.siprec import RecordingMetadata

OFFER_ANSWER_METHODS = ("INVITE", "UPDATE", "PRACK", "ACK")
MAX_EXCHANGES = 32  # retained for each dialog, and also the limit on its forks


class MatchScore(IntEnum):
    """How well one endpoint of a flow matches one side of an m-line. A flow scores the sum."""

    NONE = 0
    HOST = 1  # NAT changed the port
    PORT = 2  # NAT changed the address
    HOST_AND_PORT = 4  # the address is the one that the side's SIP uses, not the one in its SDP
    EXACT = 8


class Transaction(NamedTuple):
    is_from_caller: bool
    cseq: str
    method: str


@dataclass(frozen=True)
class Exchange:
    """An offer and one answer to it. A forked offer has one exchange for each answer."""

    transaction: Transaction
    branch: str
    is_callers_offer: bool
    is_offer_in_response: bool  # a late offer, which ACK or PRACK answers
    offer: list[MediaLine]
    offerer_host: bytes  # the packed addresses between which the SIP messages travelled
    answerer_host: bytes
    answer: list[MediaLine] = field(default_factory=list)

    @cached_property
    def offered_streams(self) -> list[MediaStream]:
        return pair_media_lines(self.offer, self.answer)

    @cached_property
    def streams(self) -> list[MediaStream]:
        """The streams that neither side declined."""
        return [stream for stream in self.offered_streams if not stream.is_declined]

    def score_flow(self, stream: MediaStream, offerer: bytes, answerer: bytes) -> int:
        """Return the evidence that these endpoints are the offerer's and the answerer's."""
        scores = (
            _score_endpoint(offerer, stream.offer, self.offerer_host),
            _score_endpoint(answerer, stream.answer, self.answerer_host),
        )
        # Without an exact endpoint, require signs of NAT, and more than one weak match.
        is_translated = stream.offer.address != self.offerer_host or (
            stream.answer is not None and stream.answer.address != self.answerer_host
        )
        is_plausible = is_translated and (all(scores) or MatchScore.HOST_AND_PORT in scores)
        return sum(scores) if is_plausible or MatchScore.EXACT in scores else 0


class Match(NamedTuple):
    """The m-lines that describe a flow: several if they share a port."""

    score: int
    is_from_caller: bool
    streams: list[MediaStream]  # audio before other media, and plain before encrypted
    is_from_offerer: bool


class Dialog:
    """The signalling of one Call-ID, with all of its forks and proxy hops."""

    def __init__(self, first_message: Message) -> None:
        self.is_answered = self.is_rejected = self.is_terminated = False
        self.metadata = RecordingMetadata()
        self.exchanges: list[Exchange] = []  # the oldest first
        self._caller_tag = first_message.from_tag
        self._users = [first_message.from_user, first_message.to_user]
        self._forks: dict[str, bool] = {}  # by the tag of each callee that answered: is it active?

    @property
    def parties(self) -> tuple[str | None, str | None]:
        """The caller and the callee: from SIPREC metadata if there is any, else From and To."""
        caller, callee, *_ = *(self.metadata.users or self._users), None
        return caller or None, callee or None

    def receive_message(self, message: Message, source_host: bytes, target_host: bytes) -> bool:
        """Update the state with `message`. Return whether the exchanges or the metadata changed."""
        is_from_caller = message.from_tag == self._caller_tag
        transaction = Transaction(is_from_caller, message.cseq, message.method)
        was_answered = self.is_answered
        self._update_state(message, message.to_tag if is_from_caller else message.from_tag)
        has_metadata = self.metadata.merge_document(message.body)
        previous = list(self.exchanges)
        if message.status >= 300:
            # A refused offer leaves the session unchanged (RFC 3261, 14.1). The initial offer
            # stays, because another fork may answer it, as does any offer that was answered.
            if was_answered or message.method != "INVITE":
                self.exchanges = [
                    exchange
                    for exchange in previous
                    if exchange.transaction != transaction or exchange.answer
                ]
        elif message.method in OFFER_ANSWER_METHODS and (lines := parse_sdp(message.body)):
            self._add_description(message, transaction, lines, source_host, target_host)
        return has_metadata or self.exchanges != previous

    def match_flow(
        self, source: bytes, target: bytes, is_from_caller: bool | None = None
    ) -> Match | None:
        """Return the best description of the flow between these endpoints, or None.

        A pending offer may yet be refused, so it applies only if no answered one matches. Among
        equal scores, the newest exchange wins.
        `is_from_caller` restricts the direction.
        """
        best = None
        for exchange in self._rank_exchanges():
            if best and best.streams[0].answer and not exchange.answer:
                break
            for is_from_offerer in True, False:
                direction = is_from_offerer == exchange.is_callers_offer
                if is_from_caller not in (None, direction):
                    continue
                endpoints = (source, target) if is_from_offerer else (target, source)
                scores = [exchange.score_flow(stream, *endpoints) for stream in exchange.streams]
                if (top_score := max(scores, default=0)) > (best.score if best else 0):
                    scored = zip(exchange.streams, scores, strict=True)
                    streams = [stream for stream, score in scored if score == top_score]
                    streams.sort(key=lambda stream: (not stream.is_audio, stream.is_encrypted))
                    best = Match(top_score, direction, streams, is_from_offerer)
        return best

    def list_streams(self) -> list[MediaStream]:
        """Return the streams of every exchange, audio first, in order of precedence.

        Declined streams are included, because a bundled one may have port 0 (RFC 8843).
        """
        exchanges = self._rank_exchanges()
        streams = [stream for exchange in exchanges for stream in exchange.streams]
        streams += [stream for exchange in exchanges for stream in exchange.offered_streams]
        return sorted(streams, key=lambda stream: not stream.is_audio)

    def list_index_keys(self) -> set[bytes]:
        """Return each endpoint, address and port by which a flow could match this dialog."""
        keys = set()
        for exchange in self.exchanges:
            keys |= {exchange.offerer_host, exchange.answerer_host}
            for line in (line for stream in exchange.streams for line in stream.lines):
                keys |= {*line.endpoints, line.address, line.port}
        return keys - {b""}

    def _rank_exchanges(self) -> list[Exchange]:
        return sorted(self.exchanges, key=lambda exchange: bool(exchange.answer))[::-1]

    def _update_state(self, message: Message, callee_tag: str) -> None:
        if message.method == "BYE":
            # If several forks answer, the caller hangs up all but one, and the call goes on.
            if callee_tag in self._forks:
                self._forks[callee_tag] = False
            self.is_terminated = callee_tag not in self._forks or not any(self._forks.values())
        elif message.method == "INVITE":
            if message.status // 100 == 2:
                self.is_answered = True
                if len(self._forks) < MAX_EXCHANGES:
                    self._forks.setdefault(callee_tag, True)
            # After a challenge, a redirection or one fork's failure, the call may still go on.
            self.is_rejected = message.status >= 300 and not self.is_answered

    def _add_description(
        self,
        message: Message,
        transaction: Transaction,
        lines: list[MediaLine],
        source_host: bytes,
        target_host: bytes,
    ) -> None:
        """Record `lines` as the answer to an earlier offer, or else as a new offer."""
        is_response = bool(message.status)
        is_callers = transaction.is_from_caller != is_response
        offers = [
            exchange
            for exchange in reversed(self.exchanges)
            if exchange.is_callers_offer != is_callers
            and exchange.is_offer_in_response != is_response
            and (
                exchange.transaction == transaction
                if is_response
                else message.method == "ACK" or (message.method == "PRACK" and not exchange.answer)
            )
        ]
        if offers:
            # Behind a proxy, the capture holds one copy of the offer for each hop.
            offer = max(
                offers,
                key=lambda offer: (
                    offer.branch == message.branch,
                    offer.offerer_host == target_host,
                ),
            )
            exchange = replace(offer, answer=lines, answerer_host=source_host)
            if not offer.answer:
                self.exchanges.remove(offer)
        else:
            exchange = Exchange(
                transaction,
                message.branch,
                is_callers,
                is_response,
                lines,
                source_host,
                target_host,
            )
        is_retransmission = any(
            exchange in (other, replace(other, answer=[], answerer_host=exchange.answerer_host))
            for other in self.exchanges
        )
        if not is_retransmission:
            self.exchanges = [*self.exchanges[1 - MAX_EXCHANGES :], exchange]


def _score_endpoint(endpoint: bytes, line: MediaLine | None, signalling_host: bytes) -> MatchScore:
    host, port = endpoint[:-2], endpoint[-2:]
    if line is None:
        return MatchScore.HOST if host == signalling_host else MatchScore.NONE
    if endpoint in line.endpoints:
        return MatchScore.EXACT
    if host in (signalling_host, line.address):
        return MatchScore.HOST_AND_PORT if port == line.port else MatchScore.HOST
    return MatchScore.PORT if port == line.port else MatchScore.NONE
