"""Alerts on calls concatenated from labelled clips: genuine, takeovers and alternating turns."""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from harness import SAMPLE_RATE, create_parser, load_shuffled_clips, normalize_level
from snap_agent import Alert, Clear, Detector
from snap_agent.audio.reader import read_mono
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_exporter.parallel import map_clips

parser = create_parser(__doc__)
parser.add_argument("--model", default="starter")
parser.add_argument("--lead-s", type=int, default=120, help="genuine speech before a takeover")
arguments = parser.parse_args()
detector = Detector(arguments.model, threads=1)
genuine, by_generator = [], defaultdict(list)
for clip in load_shuffled_clips(arguments.manifest):
    samples = normalize_level(read_mono(clip.path))
    (by_generator[clip.get_tag("generator")] if clip.is_synthetic else genuine).append(samples)
genuine = np.concatenate(genuine)
clones = [np.concatenate(generator_clips) for generator_clips in by_generator.values()]
clones = [samples[: 30 * SAMPLE_RATE] for samples in clones if len(samples) >= 30 * SAMPLE_RATE]


def score_samples(samples):
    stream = detector.stream(SAMPLE_RATE)
    return [
        event for chunk in np.array_split(samples, 20) for event in stream.push(chunk)
    ] + stream.close()


def slice_genuine_speech(clone_index, seconds):
    return genuine.take(
        np.arange(seconds * SAMPLE_RATE) + clone_index * 97 * SAMPLE_RATE, mode="wrap"
    )


def measure_takeover_delay_s(clone_index):
    """Return the seconds of synthetic speech before the first alert, or None without an alert."""
    events = score_samples(
        np.append(slice_genuine_speech(clone_index, arguments.lead_s), clones[clone_index])
    )
    alerts = (
        event for event in events if isinstance(event, Alert) and event.end_s > arguments.lead_s
    )
    if alert := next(alerts, None):
        gate = SegmenterFactory(SAMPLE_RATE).create_gate()
        gate.push(clones[clone_index][: round((alert.end_s - arguments.lead_s) * SAMPLE_RATE)])
        return gate.speech_samples / SAMPLE_RATE
    return None


def is_final_segment_detected(clone_index):
    events = score_samples(
        np.append(slice_genuine_speech(clone_index, 30), clones[clone_index][: 4 * SAMPLE_RATE])
    )
    return any(isinstance(event, Alert) and event.end_s > 30 for event in events)


def score_mixed_turns(clone_index):
    edges = np.cumsum(
        [0, *np.random.default_rng(clone_index).integers(3 * SAMPLE_RATE, 5 * SAMPLE_RATE, 10)]
    )
    speaker_tracks = slice_genuine_speech(clone_index, 30), clones[clone_index]
    return score_samples(
        np.concatenate([speech[a:b] for a, b in pairwise(edges) for speech in speaker_tracks])
    ).pop()


alerts, alerting_s = 0, 0.0
for events in map_clips(score_samples, np.array_split(genuine, 2), "genuine calls"):
    alerts += events[-1].alerts
    edges = [
        *(event.end_s for event in events if isinstance(event, Alert | Clear)),
        events[-1].audio_s,
    ]
    alerting_s += sum(end - start for start, end in zip(edges[::2], edges[1::2], strict=False))
hours = len(genuine) / SAMPLE_RATE / 3600
print(
    f"{hours:.2f} h genuine: {alerts} alerts, alerting {alerting_s / hours / 36:.2f} % of the time"
)
delays = [
    samples
    for samples in map_clips(measure_takeover_delay_s, range(len(clones)), "takeovers")
    if samples is not None
]
print(
    f"takeover: {len(delays)} of {len(clones)} caught, median {np.median(delays):.1f} s of speech"
)
mixed = [
    bool(samples.alerts) for samples in map_clips(score_mixed_turns, range(len(clones)), "turns")
]
print(f"mixed turns: {sum(mixed)} of {len(mixed)} alerted")
final_detections = list(map_clips(is_final_segment_detected, range(len(clones)), "last words"))
print(f"a clone in the last 4 s of 34: {sum(final_detections)} of {len(final_detections)} caught")
