"""Settings: flags override the user's config.yaml, then the machine's, then these defaults."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from snap_agent.app.config.paths import (
    CONFIG_FORMAT,
    expand_paths,
    find_config_files,
    get_default_history_path,
)
from snap_agent.audio.containers import RawEncoding, RawFormat
from snap_agent.audio.resample import MAX_CHANNELS, MAX_RATE, MIN_RATE
from snap_agent.errors import ConfigError
from snap_agent.model.catalog import DEFAULT_MODEL
from snap_agent.model.contract import Threshold
from snap_agent.model.runtime import Provider
from snap_agent.sinks.sink import SinkOptions
from snap_agent.sources.context import SourceOptions
from snap_agent.sources.rtp.formats import parse_codec_option
from snap_agent.validation import convert_document, load_yaml

MUTUALLY_EXCLUSIVE = {"threshold", "false_alarm_rate"}
PATH_SETTINGS = (
    "inputs",
    "model",
    "references",
    "ignore",
    "metadata",
    "log_file",
    "hook",
    "csv",
    "report",
    "history",
)

Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Position = Annotated[float, Meta(ge=0, le=1e9)]


class Settings(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The field names are the keys of config.yaml, which documents each one."""

    format_version: int = CONFIG_FORMAT
    inputs: tuple[str, ...] = ()
    model: str = DEFAULT_MODEL
    threshold: Threshold | None = None
    false_alarm_rate: Threshold | None = None
    provider: Provider = "auto"
    threads: Annotated[int, Meta(ge=0, le=256)] = 0
    references: str | None = None
    ignore: tuple[str, ...] = ()
    metadata: str | None = None
    channel: tuple[Annotated[int, Meta(ge=0, lt=MAX_CHANNELS)], ...] = ()
    start: Position = 0.0
    end: Position | None = None
    raw_format: RawEncoding | None = None
    raw_rate: Annotated[int, Meta(ge=MIN_RATE, le=MAX_RATE)] | None = None
    raw_channels: Annotated[int, Meta(ge=1, le=MAX_CHANNELS)] = 1
    rtp_codec: str | None = None
    follow: bool = False
    idle_s: Seconds = 15.0
    max_streams: Annotated[int, Meta(ge=1)] = 128
    allow: tuple[str, ...] = ()
    token: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{16,}$")] | None = None
    json: bool = False
    heartbeat_s: Seconds = 15.0
    log_file: str | None = None
    log_max_mb: Annotated[float, Meta(gt=0, le=1e12)] = 10.0
    log_backups: Annotated[int, Meta(ge=1, le=1_000_000)] = 5
    notify: bool = False
    hook: tuple[str, ...] = ()
    hook_timeout_s: Seconds = 10.0
    webhook: str | None = None
    webhook_secret: str | None = None
    syslog: str | None = None
    csv: str | None = None
    report: str | None = None
    report_audio: bool = False
    history: str | None = None
    history_days: Annotated[float, Meta(gt=0)] | None = None
    keep_audio: bool = False
    audio_days: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    audio_max_mb: Annotated[float, Meta(gt=0, le=1e12)] | None = None
    fail_on_alert: bool = False
    verbose: bool = False

    @property
    def compute_hashes(self) -> bool:
        return bool(self.csv or self.report or self.history or self.follow)

    @property
    def requires_audio(self) -> bool:
        return bool(self.report and self.report_audio)

    @property
    def raw(self) -> RawFormat | None:
        if self.raw_format and self.raw_rate:
            return RawFormat(self.raw_format, self.raw_rate, self.raw_channels)
        return None

    @property
    def source_options(self) -> SourceOptions:
        return msgspec.convert(self, SourceOptions, from_attributes=True)

    @property
    def sink_options(self) -> SinkOptions:
        return msgspec.convert(self, SinkOptions, from_attributes=True)


# Tells a key that a file omits from one that it sets to the default.
_FileContent = msgspec.defstruct(
    "_FileContent",
    [(name, Any, msgspec.UNSET) for name in Settings.__struct_fields__],
    forbid_unknown_fields=True,
)


def load_settings(file: Path | None, flags: dict[str, Any]) -> Settings:
    """Return the settings of `resolve_settings`."""
    return resolve_settings(file, flags)[0]


def resolve_settings(file: Path | None, flags: dict[str, Any]) -> tuple[Settings, dict[str, str]]:
    """Return the settings, and for each one that is not a default, where it was set.

    `flags` that are not None override `file`, which overrides the machine-wide config.yaml.
    `file` defaults to the user's config.yaml, if it exists. Raises ConfigError for a bad value.
    """
    layers = [(str(path), _read_config_file(path)) for path in find_config_files(file)]
    layers.append(("command line", {k: v for k, v in flags.items() if v is not None}))
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, layer in layers:
        if any(layer.get(key) is not None for key in MUTUALLY_EXCLUSIVE):  # one overrides both
            values = {key: value for key, value in values.items() if key not in MUTUALLY_EXCLUSIVE}
        values |= layer
        origins |= dict.fromkeys(layer, origin)
    settings = _validate_settings(convert_document(values, Settings, CONFIG_FORMAT, "options"))
    return settings, {key: origins[key] for key in values}


def _read_config_file(file: Path) -> dict[str, Any]:
    content = msgspec.structs.asdict(load_yaml(file, _FileContent, CONFIG_FORMAT))
    values = {key: value for key, value in content.items() if value is not msgspec.UNSET}
    convert_document(values, Settings, CONFIG_FORMAT, str(file))
    return values


def _validate_settings(settings: Settings) -> Settings:
    """Return `settings` with their paths expanded. Raises ConfigError."""
    if bool(settings.raw_format) != bool(settings.raw_rate):
        raise ConfigError("raw audio needs both --raw-format and --raw-rate. Give the other too.")
    parse_codec_option(settings.rtp_codec)
    paths = {key: expand_paths(key, getattr(settings, key)) for key in PATH_SETTINGS}
    if settings.keep_audio and not settings.history:
        paths["history"] = str(get_default_history_path())
    return msgspec.structs.replace(settings, **paths)
