"""Injects a shortcut into one class and then into both, and prints the audit's ranking."""

import json
import tempfile
from pathlib import Path

import numpy as np
import soxr

from harness import SAMPLE_RATE, create_parser, load_shuffled_clips, write_wav
from snap_agent.audio.reader import read_mono
from snap_agent.model.catalog import find_model_directory
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.audit.report import run_audit
from snap_exporter.data.datasets import Clip


def add_silence(samples, rng):
    before, after = (
        rng.normal(0, 3e-4 * samples.max(), rng.integers(SAMPLE_RATE // 2, SAMPLE_RATE))
        for _ in "ab"
    )
    return np.concatenate([before, samples, after])


def limit_bandwidth(samples, rng):
    return soxr.resample(soxr.resample(samples, SAMPLE_RATE, 8000), 8000, SAMPLE_RATE)


parser = create_parser(__doc__)
parser.add_argument("--model", default="starter")
parser.add_argument("--clips", type=int, default=120)
arguments = parser.parse_args()
fitted = FittedModel.load(find_model_directory(arguments.model))
originals = load_shuffled_clips(arguments.manifest)[: arguments.clips]
for group, inject_shortcut in ("silence", add_silence), ("frequency", limit_bandwidth):
    for classes, name in ({True}, "synthetic clips only"), ({False, True}, "both classes"):
        with tempfile.TemporaryDirectory() as directory:
            clips, rng = [], np.random.default_rng(0)
            for clip_index, clip in enumerate(originals):
                samples = read_mono(clip.path)
                samples = inject_shortcut(samples, rng) if clip.is_synthetic in classes else samples
                file = write_wav(Path(directory, f"{clip_index}.wav"), samples)
                clips.append(Clip(file, clip.is_synthetic, clip.tags))
            run_audit(fitted, clips, Path(directory), len(clips))
            document = json.loads(Path(directory, "audit.json").read_text())
        cells = {
            finding[
                "group"
            ]: f"{100 * finding['e_per_rank']:.1f} ({100 * finding['chance_e_per_rank']:.1f})"
            for finding in document["evidence"]
            if (finding["subject"], finding["gated"], finding["source"]) == ("encoder", False, None)
        }
        ranking = document["ranking"]["encoder, ungated"]
        print(
            f"{group}, {name}:", ", ".join(f"{name} {cells[name]}" for name in ranking), flush=True
        )
