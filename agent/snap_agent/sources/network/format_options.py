"""Combines the audio format in a URL's query with the one that a feed announces."""

from collections.abc import Mapping
from dataclasses import dataclass

from snap_agent.audio.payload_decoder import PayloadFormat
from snap_agent.errors import InputError

QUERY_KEYS = ("codec", "rate", "channels")
PLACEHOLDER_RATE = 8000  # to look up a codec whose rate is not known yet


@dataclass(frozen=True, slots=True)
class FormatOptions:
    """A URL's `codec`, `rate` and `channels`. The last two may be left to the feed."""

    codec: str
    sample_rate: int | None = None
    channels: int | None = None

    @classmethod
    def parse_query(cls, query: Mapping[str, str]) -> "FormatOptions | None":
        """Return None if `query` names no codec. Raises InputError for an invalid value."""
        if "codec" not in query:
            if "rate" in query or "channels" in query:
                raise InputError("rate and channels require a codec; add one, as in ?codec=s16le")
            return None
        try:
            sample_rate, channels = (
                int(query[key]) if key in query else None for key in ("rate", "channels")
            )
        except ValueError as error:
            raise InputError("rate and channels must be integers") from error
        options = cls(query["codec"], sample_rate, channels)
        options.resolve_format(sample_rate or PLACEHOLDER_RATE)  # validates every field
        return options

    @property
    def is_pcm16(self) -> bool:
        return self.resolve_format(PLACEHOLDER_RATE).codec.decoder.startswith("pcm_s16")

    @property
    def has_sample_rate(self) -> bool:
        """Whether the URL gives a rate, or its codec implies one."""
        return bool(self.sample_rate or self.resolve_format(PLACEHOLDER_RATE).codec.sample_rate)

    def resolve_format(
        self, announced_rate: int | None = None, announced_channels: int | None = None
    ) -> PayloadFormat:
        """Return the payload format. What the feed announced overrides the URL.

        Raises InputError if the codec has no default rate and neither gives one.
        """
        channels = self.channels if announced_channels is None else announced_channels
        return PayloadFormat.from_name(
            self.codec, announced_rate or self.sample_rate, 1 if channels is None else channels
        )
