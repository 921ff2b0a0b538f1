"""Maps input names to sources. A source's module is imported on first use, for a fast start."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from snap_agent.errors import ConfigError
from snap_agent.sources.context import SourceContext, SourceOptions
from snap_agent.sources.source import Source, redact_url

SourceFactory = Callable[[str, SourceOptions], Source]


def _open_stdin(name: str, options: SourceOptions) -> Source:
    from snap_agent.sources.stdin import open_source

    return open_source(name, options)


def _open_device(name: str, options: SourceOptions) -> Source:
    from snap_agent.sources.devices.listener import open_source

    return open_source(name, options)


def _open_application(name: str, options: SourceOptions) -> Source:
    from snap_agent.sources.devices.applications import open_source

    return open_source(name, options)


def _open_rtp(name: str, options: SourceOptions) -> Source:
    from snap_agent.sources.network.rtp import open_source

    return open_source(name, options)


def _open_audiosocket(name: str, options: SourceOptions) -> Source:
    from snap_agent.sources.network.audiosocket import open_source

    return open_source(name, options)


def _open_websocket(name: str, options: SourceOptions) -> Source:
    from snap_agent.sources.network.websocket import open_source

    return open_source(name, options)


def _open_followed_path(name: str, options: SourceOptions) -> Source:
    from snap_agent.sources.files.follow import open_source

    return open_source(name, options)


def _open_path(name: str, options: SourceOptions) -> Source:
    from snap_agent.sources.files.batch import open_source

    return open_source(name, options)


SCHEMES: dict[str, SourceFactory] = {
    "-": _open_stdin,
    "mic": _open_device,
    "loopback": _open_device,
    "app:": _open_application,
    "rtp://": _open_rtp,
    "audiosocket://": _open_audiosocket,
    "ws://": _open_websocket,
}


class Inputs:
    """The sources of one run."""

    def __init__(self, names: Sequence[str], options: SourceOptions) -> None:
        """Raises ConfigError for a malformed name. Opens no file, device or socket."""
        self._sources = [_find_factory(name, options)(name, options) for name in names]
        self.has_devices = any(source.is_device for source in self._sources)
        self.live_names = {
            name for name, source in zip(names, self._sources, strict=True) if source.mode == "live"
        }
        modes = {source.mode for source in self._sources}
        self.is_live = "live" in modes
        self.is_unbounded = self.is_live or "growing" in modes
        self.is_streaming = modes != {"stored"}

    def count_files(self) -> int:
        """Return the estimated number of stored recordings, for a progress bar."""
        return sum(source.count_files() for source in self._sources)

    def start_sources(self, context: SourceContext) -> None:
        """Start every source, and return once all can receive audio."""
        for source_type in dict.fromkeys(type(source) for source in self._sources):
            source_type.start(
                [source for source in self._sources if type(source) is source_type], context
            )


def _find_factory(name: str, options: SourceOptions) -> SourceFactory:
    url_prefix = re.match(r"\w{2,}://", name)
    if factory := SCHEMES.get(url_prefix[0] if url_prefix else name):
        return factory
    if not Path(name).exists():
        if url_prefix:
            supported = ", ".join(scheme for scheme in SCHEMES if scheme.endswith("://"))
            raise ConfigError(
                f"{redact_url(name)}: the URL scheme is not supported. Use one of {supported}."
            )
        if name.startswith("app:"):
            return SCHEMES["app:"]
        if (device_type := name.partition(":")[0]).isalpha() and device_type in SCHEMES:
            return SCHEMES[device_type]
    return _open_followed_path if options.follow else _open_path
