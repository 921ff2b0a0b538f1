"""What the report and the console show for one party of a call."""

import base64
import hashlib
from dataclasses import dataclass, replace

from snap_agent.events import Alert, Event, Gap, Ready, Skipped, Start, Summary
from snap_agent.formatting.text import get_outcome
from snap_agent.history.audio.recording import StoredAudio, build_wav_header
from snap_agent.history.records import Annotation
from snap_agent.sinks.report.timeline import Timeline, build_timeline
from snap_agent.sinks.report.waveform import WaveformSummary, encode_opus
from snap_agent.units import samples_to_seconds

MAX_NARROWBAND_HZ = 4400  # a telephone channel ends at 4 kHz, and resampling smears the edge


@dataclass(frozen=True)
class StreamDetails:
    """What is known only about a stream that was scored in this run, or whose audio was kept."""

    start: Start
    gaps: list[Gap]
    skipped: list[Skipped]
    alerts: list[Alert]
    bandwidth_hz: float | None
    jumps_s: list[tuple[float, float]]  # as in WaveformSummary
    audio: bytes | None  # Ogg Opus

    @property
    def generators(self) -> list[str]:
        return sorted({alert.generator for alert in self.alerts if alert.generator})

    @property
    def band(self) -> str:
        is_narrow = min(self.bandwidth_hz or 0, self.start.sample_rate / 2) <= MAX_NARROWBAND_HZ
        return "narrowband" if is_narrow else "wideband"

    @property
    def audio_sha256(self) -> str:
        return hashlib.sha256(self.audio or b"").hexdigest()


@dataclass(frozen=True)
class Party:
    """One stream of a call."""

    summary: Summary
    ready: Ready  # identifies the model
    timeline: Timeline | None  # None if there is nothing to draw
    details: StreamDetails | None = None
    stored_time: str | None = None  # when it was scored, if it comes from the history
    annotation: Annotation | None = None
    stored_audio_sha256: str | None = None  # of the WAV file beside the history

    @property
    def outcome(self) -> str:
        return get_outcome(self.summary)

    @property
    def is_provisional(self) -> bool:
        """Whether the summary stands in for a call that is still open, or was cut off."""
        return bool(self.summary.alerts and not self.summary.speech_s)

    @property
    def embedded_audio_url(self) -> str | None:
        audio = self.details and self.details.audio
        return f"data:audio/ogg;base64,{base64.b64encode(audio).decode()}" if audio else None


def create_party(
    summary: Summary, ready: Ready, events: list[Event], waveform: WaveformSummary
) -> Party:
    """Return the party for a stream's `events`, the first of which is its Start."""
    start = events[0]
    assert isinstance(start, Start)
    details = StreamDetails(
        start=start,
        gaps=[event for event in events if isinstance(event, Gap)],
        skipped=[event for event in events if isinstance(event, Skipped)],
        alerts=[event for event in events if isinstance(event, Alert)],
        bandwidth_hz=waveform.bandwidth_hz,
        jumps_s=waveform.jumps_s,
        audio=waveform.finish_audio(),
    )
    return Party(summary, ready, build_timeline(summary, events, waveform), details)


def create_stored_party(
    summary: Summary, ready: Ready, audio: StoredAudio | None, embed_audio: bool = False
) -> Party:
    """Return the party for a stored summary. Raises OSError if `audio` cannot be read.

    Without `embed_audio`, the time taken does not depend on the call's duration.
    """
    waveform = WaveformSummary(encode_audio=False)
    if not audio:  # only the speakers' turns can be drawn
        timeline = build_timeline(summary, [], waveform) if len(summary.speakers) > 1 else None
        return Party(summary, ready, timeline)
    samples = audio.map_samples()
    waveform.add_excerpts(audio.list_segments(samples))
    waveform.jumps_s = [
        (samples_to_seconds(stream_sample), samples_to_seconds(file_sample))
        for stream_sample, file_sample in audio.trace.jumps
    ]
    party = create_party(summary, ready, audio.trace.create_events(summary.origin), waveform)
    if not embed_audio:
        return party
    assert party.details
    digest = hashlib.sha256(build_wav_header(samples.nbytes))
    digest.update(samples.data)
    details = replace(party.details, audio=encode_opus(samples))
    return replace(party, details=details, stored_audio_sha256=digest.hexdigest())
