"""The interface that every input implements."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

from snap_agent.sources.context import SourceContext

# "stored" and "piped" audio is finite. Only "live" audio is dropped if the model falls behind.
SourceMode = Literal["stored", "piped", "growing", "live"]


class Source(Protocol):
    """One of the user's inputs, validated but not yet opened."""

    @property
    def mode(self) -> SourceMode: ...

    @property
    def is_device(self) -> bool:
        """Whether `call start` and `call end` apply to it."""

    def count_files(self) -> int:
        """Return the estimated number of stored recordings, or 0 for a streaming source."""

    @classmethod
    def start(cls, sources: Sequence[Any], context: SourceContext) -> None:
        """Start all of a run's `sources` of this class, which may share a thread.

        Returns once they can receive audio.
        """


@dataclass(frozen=True)
class ThreadSource:
    """A source that runs `listen(context, name)` on its own thread."""

    name: str
    mode: SourceMode
    listen: Callable[[SourceContext, str], None]
    is_device: bool = False

    def count_files(self) -> int:
        return 0

    @classmethod
    def start(cls, sources: Sequence["ThreadSource"], context: SourceContext) -> None:
        for source in sources:
            context.spawn_thread(source.name, partial(source.listen, context, source.name))


def redact_url(url: str) -> str:
    """Return only the scheme, host and port of `url`: the rest may contain a secret."""
    return re.sub(r"://(?:[^/?#]*@)?([^/?#]*).*", r"://\1", url, flags=re.DOTALL)
