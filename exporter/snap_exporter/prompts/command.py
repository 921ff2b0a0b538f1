"""snap-model prompts: extracts audio that repeats across calls, as files for --ignore."""

import hashlib
import logging
import math
import shlex
import wave
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from snap_agent.dsp.recurrence import RecurrenceFinder, RepeatedSegment, concatenate_chunks
from snap_agent.dsp.spectrogram import FRAMES_PER_SECOND, HOP_SAMPLES, compute_spectrogram
from snap_agent.errors import ConfigError
from snap_agent.events import Error, Origin
from snap_agent.formatting import text
from snap_agent.pipeline.items import Ended
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.sources.files.batch import segment_paths
from snap_agent.sources.files.reader import FileReader
from snap_agent.storage import write_atomically
from snap_agent.units import SAMPLE_RATE, Float32Array

log = logging.getLogger(__name__)

MIN_CALL_COUNT, MIN_CALL_FRACTION = 3, 0.01
MAX_CHANNEL_SAMPLES = 1200 * SAMPLE_RATE  # from the start of each channel


def write_prompts(inputs: Sequence[str], output_directory: Path, min_call_count: int | None) -> int:
    """Write each segment that occurs in `min_call_count` or more calls as a WAV file.

    Returns the exit status: 1 if an input was unreadable. Raises ConfigError if `output_directory`
    is a file.
    """
    if any(output_directory.resolve().is_relative_to(Path(name).resolve()) for name in inputs):
        log.info(
            "%s: is inside an input directory, so later runs will read the prompts as calls",
            output_directory,
        )
    if output_directory.exists() and not output_directory.is_dir():
        raise ConfigError(f"{output_directory}: is a file; --out must be a directory.")
    finder, calls, errors = RecurrenceFinder(), set(), list[Error]()
    segment_audio: dict[RepeatedSegment, tuple[Float32Array, int]] = {}
    seen_digests: set[bytes] = set()
    for origin, samples in tqdm(
        _decode_channels(inputs, errors.append), "decoding", unit="call", delay=1
    ):
        # A duplicate recording would otherwise be detected as one long prompt.
        if (digest := hashlib.sha256(samples.data).digest()) not in seen_digests:
            seen_digests.add(digest)
            calls.add(call := text.format_call_label(origin))
            for segment, occurrence in finder.add_call(call, compute_spectrogram(samples)):
                first, end = occurrence.frames
                excerpt = samples[first * HOP_SAMPLES : end * HOP_SAMPLES].copy()
                segment_audio[segment] = excerpt, first + occurrence.frame_offset
    for error in errors:
        log.error("%s: %s", error.input, error.message)
    min_call_count = min_call_count or max(
        MIN_CALL_COUNT, math.ceil(MIN_CALL_FRACTION * len(calls))
    )
    repeated_segments = [
        segment
        for segment in finder.list_repeated_segments()
        if len(segment.calls) >= min_call_count
    ]
    for segment in repeated_segments:
        (samples, first_buffered_frame), (first, end) = (
            segment_audio[segment],
            segment.median_occurrence.frames,
        )
        prompt_samples = samples[
            max(first - first_buffered_frame, 0) * HOP_SAMPLES : (end - first_buffered_frame)
            * HOP_SAMPLES
        ]
        example = text.format_span(first / FRAMES_PER_SECOND, end / FRAMES_PER_SECOND)
        file = _write_prompt(prompt_samples, output_directory)
        print(
            f"{text.escape_control_characters(str(file))}: "
            f"{len(prompt_samples) / SAMPLE_RATE:.1f} s, in {len(segment.calls)} of {len(calls)} "
            f"calls, such as {example} in {segment.median_occurrence.call}"
        )
    if repeated_segments:
        log.info(
            "listen to each, and delete any that is not yours: a robocall recurs too. Then run "
            "snap-agent with --ignore %s",
            shlex.quote(str(output_directory)),
        )
    else:
        log.info("nothing recurs in %d or more of the %d call(s)", min_call_count, len(calls))
    return int(bool(errors))


def _decode_channels(
    inputs: Sequence[str], on_error: Callable[[Error], None]
) -> Iterator[tuple[Origin, Float32Array]]:
    chunks_by_origin: dict[Origin, list[tuple[int, Float32Array]]] = {}

    def on_audio(origin: Origin, start_sample: int, samples: Float32Array) -> None:
        if start_sample < MAX_CHANNEL_SAMPLES:
            chunks_by_origin.setdefault(origin, []).append((start_sample, samples))

    for item in segment_paths(inputs, FileReader(SegmenterFactory(SAMPLE_RATE, on_audio))):
        if isinstance(item, Error):
            on_error(item)
        elif isinstance(item, Ended) and (chunks := chunks_by_origin.pop(item.origin, None)):
            yield item.origin, concatenate_chunks(chunks)


def _write_prompt(samples: Float32Array, directory: Path) -> Path:
    """Write `samples` to a file named by their hash, unless it exists, and return its path."""
    pcm = np.rint(samples * (30_000 / np.abs(samples).max())).astype("<i2").tobytes()
    file = directory / f"prompt-{hashlib.sha256(pcm).hexdigest()[:8]}.wav"
    if file.exists():  # from an earlier run; the user may have trimmed it since
        return file
    with write_atomically(file) as partial:
        partial.touch(0o600)  # call audio is private
        with wave.open(str(partial), "wb") as wav:
            wav.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            wav.writeframes(pcm)
    return file
