"""The change in a clip's summary logit under transformations that should not affect it."""

import numpy as np
import soxr

from harness import SAMPLE_RATE, create_parser, load_shuffled_clips
from snap_agent import Detector
from snap_agent.audio.reader import read_mono
from snap_agent.pipeline.scoring.policy import compute_logit
from snap_exporter.parallel import map_clips

CLIP_COUNT = 50
CHANGES = {
    "44.1 kHz": lambda x: (soxr.resample(x, SAMPLE_RATE, 44_100), 44_100),
    "24 dB quieter": lambda x: (x / 16, SAMPLE_RATE),
    "24 dB quieter in 16 bits": lambda x: (np.rint(x * 2048).astype(np.int16), SAMPLE_RATE),
    "DC offset": lambda x: (x + 0.1, SAMPLE_RATE),
    "leading silence": lambda x: (np.pad(x, (12_345, 0)), SAMPLE_RATE),
    "leading hiss": lambda x: (
        np.append(np.random.default_rng(0).normal(0, 1e-4, 12_345), x),
        SAMPLE_RATE,
    ),
}
detector = Detector(threads=1)


def compute_summary_logit(samples, rate):
    stream = detector.stream(rate)
    p_synthetic = (stream.push(samples) + stream.close())[-1].p_synthetic
    return compute_logit(p_synthetic) if p_synthetic else np.nan


def compute_logit_deltas(clip):
    original = np.rint(read_mono(clip.path) * 32768) / 32768
    before = compute_summary_logit(original, SAMPLE_RATE)
    return [abs(compute_summary_logit(*change(original)) - before) for change in CHANGES.values()]


clips = load_shuffled_clips(create_parser(__doc__).parse_args().manifest)[:CLIP_COUNT]
for name, deltas in zip(
    CHANGES, np.array(list(map_clips(compute_logit_deltas, clips, "clips"))).T, strict=True
):
    deltas = deltas[np.isfinite(deltas)]
    fraction, median = np.mean(deltas <= 0.5), np.median(deltas)
    print(f"{name}: {fraction:.0%} within 0.5, median {median:.2f}, max {deltas.max():.2f}")
