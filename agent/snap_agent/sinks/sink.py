"""The interface of a sink, and what it is given when it is opened."""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from snap_agent.events import Event, Origin
from snap_agent.history.journal import Journal
from snap_agent.history.model_info import ModelInfo
from snap_agent.units import Float32Array


class Sink(Protocol):
    """An output for events. Both methods are called on the sink's own thread."""

    def write(self, event: Event) -> None: ...

    def close(self) -> None: ...


@runtime_checkable
class AudioSink(Protocol):
    """A sink that also receives each stream's 16 kHz audio, on the source's thread."""

    def on_audio(self, origin: Origin, start_sample: int, samples: Float32Array) -> None: ...


@runtime_checkable
class RetryingSink(Protocol):
    """A sink that delivers in the background, so that `write` does not raise its failures."""

    failure: str | None  # why the latest attempt failed; None if it succeeded


@dataclass(frozen=True)
class SinkOptions:
    """The subset of the settings that sinks read, copied by attribute name."""

    json: bool
    log_file: str | None
    log_max_mb: float
    log_backups: int
    notify: bool
    hook: tuple[str, ...]
    hook_timeout_s: float
    csv: str | None
    report: str | None
    report_audio: bool
    webhook: str | None = field(default=None, repr=False)
    webhook_secret: str | None = field(default=None, repr=False)
    syslog: str | None = None
    history: str | None = None

    @property
    def is_interactive(self) -> bool:
        """Whether standard output shows the terminal view instead of JSON Lines."""
        return sys.stdout.isatty() and not self.json


@dataclass(frozen=True)
class InputInfo:
    """What sinks need to know about a run's inputs."""

    is_live: bool  # audio is lost if a sink blocks
    is_unbounded: bool  # the run ends only on a signal
    is_streaming: bool  # audio arrives during the run
    file_count: int  # for a progress bar; 0 if there is none
    names: Collection[str] = ()
    live_names: Collection[str] = ()


@dataclass(frozen=True)
class SinkContext:
    """The argument of every `open_sink`."""

    options: SinkOptions
    inputs: InputInfo
    model_info: ModelInfo
    stop_run: Callable[[], None]
    get_hints: Callable[[], list[str]] = list  # about the whole run; call it after the last event
    is_stopping: Callable[[], bool] = bool  # whether a signal or `stop_run` is ending the run
    open_journal: Callable[[str], Journal] | None = None  # by destination; None without a history
    # By name, the models that a running agent has switched to. Only the run loop adds to it.
    switched_models: dict[str | None, ModelInfo] = field(default_factory=dict)
