"""The Python API: one loaded model, any number of files and streams."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from snap_agent.app.api.event_processor import EventProcessor, build_settings_key
from snap_agent.app.api.identity import IdentifyingScorer
from snap_agent.app.api.prompts import load_prompts
from snap_agent.app.api.references import load_references
from snap_agent.audio.containers import RawFormat
from snap_agent.audio.payload_decoder import PayloadDecoder, PayloadFormat
from snap_agent.audio.resample import check_format
from snap_agent.errors import ConfigError, InputError
from snap_agent.events import SCHEMA_VERSION, Error, Event, Ready, Summary
from snap_agent.history.database import open_database
from snap_agent.history.model_info import ModelInfo
from snap_agent.history.store import HistoryStore
from snap_agent.model.catalog import DEFAULT_MODEL
from snap_agent.model.graph_cache import find_graph, get_graph_digest
from snap_agent.model.inference import Model
from snap_agent.model.runtime import Provider
from snap_agent.pipeline.items import ScorerInput
from snap_agent.pipeline.scoring.policy import compute_threshold
from snap_agent.pipeline.scoring.scorer import Scorer
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory, Selection
from snap_agent.sources.files.batch import segment_paths
from snap_agent.sources.files.metadata.join import MetadataJoin
from snap_agent.sources.files.reader import FileReader, InputFile
from snap_agent.sources.rtp.formats import parse_codec_option

if TYPE_CHECKING:  # asyncio is slow to import, and the command may not need it
    from snap_agent.app.api.streams import AsyncStream, Stream

PathName = str | os.PathLike[str]
Recording = PathName | bytes | bytearray | memoryview | BinaryIO


class Detector:
    """A loaded model, which any number of files, streams and threads can share."""

    def __init__(
        self,
        model: PathName = DEFAULT_MODEL,
        *,
        threshold: float | None = None,
        false_alarm_rate: float | None = None,
        provider: Provider = "auto",
        threads: int = 0,
        references: PathName | None = None,
        ignore: PathName | Iterable[PathName] = (),
        in_bulk: bool = False,
        history: PathName | None = None,
        keep_audio: bool = False,
    ) -> None:
        """Load `model`, the name of a shipped model or the path of an .onnx file.

        Give `threshold` or `false_alarm_rate` to override the model's threshold. With a directory
        of `references`, alerts name the closest generator in it. Audio that matches a prompt in
        `ignore` is skipped. `in_bulk` is faster for files, and slower for one live call.
        With `history`, results are stored in that file, for `snap-agent console`; `keep_audio` adds
        the audio of calls that alert or need review. Stored results are never reused.
        Raises ConfigError for an invalid argument or model.
        """
        if threshold is not None and not 0 < threshold < 1:
            raise ConfigError(f"threshold is {threshold}. Give a number between 0 and 1.")
        if None not in (threshold, false_alarm_rate):
            raise ConfigError("threshold and false_alarm_rate set the same thing. Give just one.")
        if keep_audio and not history:
            raise ConfigError("keep_audio stores audio beside a history. Give history= too.")
        self._history_file = Path(history).absolute() if history else None
        self._keep_audio = keep_audio
        if self._history_file:
            open_database(self._history_file).close()
        ignored = [ignore] if isinstance(ignore, str | os.PathLike) else list(ignore)
        prompts = load_prompts(map(Path, ignored)) if ignored else None
        self.model = Model(find_graph(os.fspath(model)), provider, threads, in_bulk)
        if false_alarm_rate is not None:
            threshold = compute_threshold(self.model.contract, false_alarm_rate)
        self.threshold = threshold or self.model.contract.threshold
        self.factory = SegmenterFactory(self.model.contract.block_samples, prompts=prompts)
        self._references = None
        if references:
            self._references = load_references(Path(references), self.model, self.factory)

    @property
    def ready(self) -> Ready:
        """The event that describes this detector."""
        model = self.model
        return Ready(
            SCHEMA_VERSION,
            model.contract.name,
            model.provider,
            self.threshold,
            self._graph_digest,
            version("snap-agent"),
        )

    @cached_property
    def _graph_digest(self) -> str:
        return get_graph_digest(self.model.file)

    def scan(
        self,
        *paths: Recording,
        raw: RawFormat | None = None,
        channel: int | Iterable[int] = (),
        start: float = 0.0,
        end: float | None = None,
        rtp_codec: str | None = None,
        metadata: PathName | None = None,
    ) -> Iterator[Event]:
        """Return an iterator over the events of files, directories, bytes and file objects.

        `raw` describes headerless audio. `channel` (zero-based), `start` and `end` (seconds)
        select what to score, and raise ConfigError if invalid. An unreadable input yields an Error.
        `rtp_codec` names the codec of captured RTP without SDP, as the setting does. `metadata` is
        a recorder's CSV export, joined by file name; it raises ConfigError if it cannot be read.
        """
        selection = Selection.from_options(channel, start, end)
        parse_codec_option(rtp_codec)
        metadata_join = MetadataJoin(Path(metadata)) if metadata else None

        def generate_events() -> Iterator[Event]:
            factory = replace(self.factory, selection=selection)
            with closing(self._open_processor(factory, raw, rtp_codec, metadata_join)) as processor:
                factory = replace(factory, audio_callback=processor.on_audio)
                reader = FileReader(
                    factory, raw, compute_hashes=bool(processor.history), rtp_codec=rtp_codec
                )
                items = (item for path in paths for item in _read_recording(path, reader))
                yield from processor.process_events(self.create_scorer().process_items(items))

        return generate_events()

    def score_file(
        self,
        path: Recording,
        raw: RawFormat | None = None,
        *,
        channel: int | Iterable[int] = (),
        start: float = 0.0,
        end: float | None = None,
        rtp_codec: str | None = None,
        metadata: PathName | None = None,
    ) -> list[Summary]:
        """Return one Summary per channel or track. Raises InputError if `path` is unreadable."""
        summaries = []
        for event in self.scan(
            path,
            raw=raw,
            channel=channel,
            start=start,
            end=end,
            rtp_codec=rtp_codec,
            metadata=metadata,
        ):
            if isinstance(event, Error):
                raise InputError(f"{event.input}: {event.message}")
            if isinstance(event, Summary):
                summaries.append(event)
        return summaries

    async def score_file_async(
        self,
        path: Recording,
        raw: RawFormat | None = None,
        *,
        channel: int | Iterable[int] = (),
        start: float = 0.0,
        end: float | None = None,
        rtp_codec: str | None = None,
        metadata: PathName | None = None,
    ) -> list[Summary]:
        """Like `score_file`, on a worker thread."""
        from asyncio import to_thread

        return await to_thread(
            self.score_file,
            path,
            raw,
            channel=channel,
            start=start,
            end=end,
            rtp_codec=rtp_codec,
            metadata=metadata,
        )

    def stream(
        self,
        sample_rate: int | None = None,
        channels: int = 1,
        *,
        codec: str | None = None,
        name: str = "api",
        call_id: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> "Stream":
        """Return a Stream for one live call, whose events have `name` as their `input`.

        With a `codec`, the stream takes its payloads, and `sample_rate` defaults to the codec's.
        Its events carry the fields of `metadata`. Raises InputError for an unsupported format.
        """
        return self._prepare_stream(sample_rate, channels, codec, name, call_id, metadata)()

    def stream_async(
        self,
        sample_rate: int | None = None,
        channels: int = 1,
        *,
        codec: str | None = None,
        name: str = "api",
        call_id: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> "AsyncStream":
        """Like `stream`, for asyncio."""
        from snap_agent.app.api.streams import AsyncStream

        return AsyncStream(
            self._prepare_stream(sample_rate, channels, codec, name, call_id, metadata)
        )

    def create_scorer(self, on_failure: Callable[[Exception], None] | None = None) -> Scorer:
        # Internal: for the run loop. `on_failure` receives the model's exceptions.
        return IdentifyingScorer(
            self.model, self.threshold, self._references, on_failure=on_failure
        )

    def _open_processor(
        self,
        factory: SegmenterFactory,
        raw: RawFormat | None = None,
        rtp_codec: str | None = None,
        metadata: MetadataJoin | None = None,
    ) -> EventProcessor:
        history = None
        if self._history_file:
            key = build_settings_key(self.ready, factory, raw, rtp_codec)
            history = HistoryStore(
                self._history_file, ModelInfo(self.ready, self.model.contract), key
            )
            if self._keep_audio:
                history.keep_audio()
        return EventProcessor(history, metadata)

    def _prepare_stream(
        self,
        rate: int | None,
        channels: int,
        codec: str | None,
        name: str,
        call_id: str | None,
        metadata: Mapping[str, str] | None,
    ) -> Callable[[], "Stream"]:
        from snap_agent.app.api.streams import Stream

        decoder = PayloadDecoder(PayloadFormat.from_name(codec, rate, channels)) if codec else None
        rate = decoder.format.sample_rate if decoder else rate or 0
        check_format(rate, channels)
        fields = {str(key): str(value) for key, value in (metadata or {}).items()}
        origin = replace(self.factory.create_origin(name, call_id), metadata=fields or None)
        layout = rate, channels

        def open_stream() -> Stream:
            processor = self._open_processor(self.factory)
            factory = replace(self.factory, audio_callback=processor.on_audio)
            segmenter = factory.create_segmenter(origin, decoder.codec_name if decoder else "pcm")
            return Stream(origin, segmenter, self.create_scorer(), processor, layout, decoder)

        return open_stream


def _read_recording(recording: Recording, reader: FileReader) -> Iterator[ScorerInput]:
    if isinstance(recording, str | os.PathLike):
        return segment_paths([os.fspath(recording)], reader)
    if isinstance(recording, bytes | bytearray | memoryview):
        return reader.read_input(InputFile("bytes", io.BytesIO(recording), is_explicit_input=True))
    if isinstance(recording, io.TextIOBase):
        raise InputError('the file is open as text; open it with "rb"')
    name = getattr(recording, "name", None)
    is_at_start = hasattr(recording, "seekable") and recording.seekable() and not recording.tell()
    file = recording if is_at_start else io.BytesIO(recording.read())
    return reader.read_input(
        InputFile(name if isinstance(name, str) else "file", file, is_explicit_input=True)
    )
