"""Hand-built events, for testing the views without a model."""

from dataclasses import replace

from snap_agent import Alert, Origin, Score, SpeakerSummary, Start, Summary
from snap_agent.events import Ready
from snap_agent.history.model_info import ModelInfo
from snap_agent.model.contract import Contract, PolicySettings

ORIGIN = Origin("call.wav", "1")
READY = Ready(1, "stub", "cpu", 0.9, "0" * 64, "0.0.0")
MODEL_INFO = ModelInfo(
    READY,
    Contract(
        name="stub",
        block_samples=32_000,
        window_blocks=1,
        pooled_width=1,
        threshold=0.9,
        policy=PolicySettings(memory=0, min_blocks=1),
        error_rates={},
        provenance={},
    ),
)
TURNS = (((0, 4), (12, 16)), ((4, 8), (16, 20)), ((8, 12), (20, 24)))  # by speaker


def build_summary(*peaks, **fields):
    """Return the summary of 24 s with one speaker for each of `peaks`, taking TURNS."""
    speakers = tuple(
        SpeakerSummary(index, "synthetic" if peak > 0.9 else "not_detected", peak, 8.0, turns)
        for index, (peak, turns) in enumerate(zip(peaks, TURNS, strict=False))
    )
    synthetic = [speaker for speaker in speakers if speaker.verdict == "synthetic"]
    summary = Summary(
        ORIGIN,
        "synthetic" if synthetic else "not_detected",
        max(peaks),
        audio_s=24.0,
        speech_s=8.0 * len(speakers),
        alerts=len(synthetic),
        spans=tuple(sorted(span for speaker in synthetic for span in speaker.spans)),
        speakers=speakers,
    )
    return replace(summary, **fields)


def build_stream_events(summary):
    """Return the events up to `summary`. Scores are grouped by speaker, so out of time order."""
    origin = summary.origin
    events = [Start(origin, "pcm", 16_000)]
    for speaker in summary.speakers:
        p_synthetic, index = speaker.p_synthetic, speaker.speaker
        events += [Score(origin, *span, p_synthetic, speaker=index) for span in speaker.spans]
        if speaker.verdict == "synthetic":
            events.append(Alert(origin, *speaker.spans[0], p_synthetic, speaker=index))
    return [*events, summary]


def write_events(sink, events):
    """Write a `ready` event and `events` to `sink`, and close it."""
    for event in [READY, *events]:
        sink.write(event)
    sink.close()
