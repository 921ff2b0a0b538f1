"""Segment each audio track of a recording."""

from collections.abc import Iterable, Iterator
from threading import Event

from snap_agent.audio.decode import UNKNOWN_CODEC, AudioChunk, AudioGap
from snap_agent.audio.reader import NO_AUDIO, READ_ERRORS, describe_read_error
from snap_agent.audio.resample import check_format
from snap_agent.errors import InputError, report_internal_error
from snap_agent.events import Error, GapReason
from snap_agent.pipeline.items import ScorerInput
from snap_agent.pipeline.segmentation.echo_prompt_filter import EchoGroup
from snap_agent.pipeline.segmentation.segmenter import Segmenter, SegmenterFactory


def segment_tracks(
    chunks: Iterable[AudioChunk | AudioGap],
    name: str,
    factory: SegmenterFactory,
    stop: Event | None = None,
    read_to_end: bool = False,
) -> Iterator[ScorerInput]:
    """Yield the scorer items of every track in `chunks`, which come from the input `name`.

    Each track ends in `Ended` items, or is named in an `Error` item. A read failure ends all
    tracks as truncated, and becomes an `Error` item. Reading stops when `stop` is set and,
    unless `read_to_end`, at the end of the factory's selection.
    """
    segmenters: dict[int, Segmenter] = {}
    echo_group = EchoGroup()
    tracks_with_audio: set[int] = set()
    track_errors: dict[int, str] = {}
    read_error: str | None = None
    truncation_reason: GapReason | None = None
    try:
        for chunk in chunks:
            if chunk.track not in segmenters:
                origin = factory.create_origin(
                    name, track=str(chunk.track) if chunk.track else None
                )
                segmenters[chunk.track] = factory.create_segmenter(origin, chunk.codec, echo_group)
            segmenter = segmenters[chunk.track]
            if isinstance(chunk, AudioGap):
                if chunk.codec == UNKNOWN_CODEC:
                    track_errors[chunk.track] = "FFmpeg has no decoder for its codec"
                yield from segmenter.skip_audio(chunk.duration_s, chunk.reason)
                continue
            try:
                check_format(chunk.sample_rate, chunk.samples.shape[1])
            except InputError as error:
                if chunk.track_count == 1:
                    raise
                track_errors[chunk.track] = str(error)
                yield from segmenter.skip_audio(chunk.duration_s, GapReason.UNREADABLE_FROM_HERE)
                continue
            echo_group.has_tracks = chunk.track_count > 1
            tracks_with_audio.add(chunk.track)
            yield from segmenter.push_samples(chunk.samples, chunk.sample_rate)
            finished_count = sum(segmenters[track].is_past_selection for track in tracks_with_audio)
            if finished_count == chunk.track_count and not read_to_end:
                break
            if stop and stop.is_set():
                truncation_reason = GapReason.INTERRUPTED
                break
    except READ_ERRORS as error:
        read_error = describe_read_error(error)
    except Exception as error:  # a bug that one file triggers must not end a batch
        read_error = report_internal_error(error)
    if read_error:
        truncation_reason = GapReason.UNREADABLE_FROM_HERE
    for track, segmenter in segmenters.items():
        if truncation_reason:
            yield from segmenter.skip_audio(0, truncation_reason)
        elif track not in tracks_with_audio:
            track_errors.setdefault(track, NO_AUDIO)
        yield from segmenter.close()
    for track, error_message in sorted(track_errors.items()):
        prefix = f"audio track {track} is not scored: " if len(segmenters) > 1 else ""
        yield Error(name, prefix + error_message)
    if read_error or not segmenters:
        yield Error(name, read_error or NO_AUDIO)
