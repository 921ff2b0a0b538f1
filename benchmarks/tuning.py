"""Measures `snap-model adapt`."""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
from msgspec import structs

from harness import SAMPLE_RATE, load_shuffled_clips
from rotating_views import embed_rotating_views
from snap_agent.audio.reader import read_mono
from snap_agent.model.catalog import find_model_directory
from snap_agent.pipeline.scoring.policy import compute_logit, compute_peak_logit
from snap_exporter.adaptation.channels import EmbeddedChannel
from snap_exporter.adaptation.command import fine_tune_and_validate
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.artifacts.training_stats import TrainingStats
from snap_exporter.backbones.encoder_graph import EncoderGraphBuilder
from snap_exporter.data.datasets import read_datasets
from snap_exporter.data.embeddings import Embedder
from snap_exporter.fitting.fit import select_clips
from snap_exporter.fitting.head.cross_validation import cross_validate_recipe
from snap_exporter.fitting.head.training import assign_folds, compute_embedding_stats
from snap_exporter.fitting.head.training_set import TrainingSet
from snap_exporter.graph.head import pool_sliding_windows

ADAPTATION_CLIP_COUNT, MIN_EVALUATION_CLIP_COUNT = 20, 20
CODEC2 = "-ar 8000 -c:a libcodec2 -mode 3200 -f codec2 -"


def compute_margins(model, examples):
    """Return each example's peak evidence minus the threshold, in logits."""
    metadata, peak_logits = model.metadata, np.full(len(examples), -np.inf)
    for index, example in enumerate(examples):
        if example.block_count:
            logits = model.head.compute_logits(
                pool_sliding_windows(example.load_pooled(), recipe.window_blocks)
            )
            peak_logits[index] = compute_peak_logit(logits, metadata.policy)
    return peak_logits - compute_logit(metadata.threshold)


def get_labels(examples):
    return np.array([example.clip.is_synthetic for example in examples])


def measure_new_generators():
    """Adapt to generators held out of a trial fit; the test sets have too few clips of each."""
    examples = embed_rotating_views(
        embedder, select_clips(recipe, read_datasets(arguments.train, "train"))
    )
    folds, _ = assign_folds([example.clip for example in examples])
    rows = TrainingSet.from_examples(examples, recipe.window_blocks, recipe.emphasis)
    cross_validation = cross_validate_recipe(
        recipe, examples, rows, folds, [starter.head.subspace.shape[1]]
    )
    calibration = cross_validation.calibration
    is_missed = np.array(
        [not calibration.is_flagged(logits) for logits in cross_validation.window_logits]
    )
    generators = np.array(
        [
            example.clip.get_tag("generator") if example.clip.is_synthetic else ""
            for example in examples
        ]
    )
    # A generator's clips in one fold come from sources that the fold's head was not trained on.
    sizes = Counter(zip(generators.tolist(), folds.tolist(), strict=True))
    groups = {
        name: (fold, np.flatnonzero((generators == name) & (folds == fold)))
        for (name, fold), count in reversed(sizes.most_common())
        if name and count >= ADAPTATION_CLIP_COUNT + MIN_EVALUATION_CLIP_COUNT
    }
    held_out_tests, rng = embedder.embed_clips(tests), np.random.default_rng(0)
    for name in sorted(groups, key=lambda name: -is_missed[groups[name][1]].mean())[:5]:
        fold, indices = groups[name]
        members = [examples[index] for index in rng.permutation(indices)]
        head, gain = cross_validation.best.fold_heads[fold], calibration.gain
        head = replace(
            head, weights=gain * head.weights, bias=gain * head.bias + calibration.offset
        )
        embedding_stats = compute_embedding_stats(rows.select_rows(folds[rows.example] != fold))
        others = list(compress(examples, folds != fold))
        training_stats = TrainingStats.from_examples(
            others, head, embedding_stats, recipe.window_blocks
        ).apply_calibration(calibration.peaks, 1)
        metadata = structs.replace(
            starter.metadata, policy=calibration.policy, threshold=calibration.threshold
        )
        before = replace(
            starter,
            head=head,
            embedding_stats=embedding_stats,
            training_stats=training_stats,
            metadata=metadata,
        )
        after, _ = fine_tune_and_validate(
            before,
            [EmbeddedChannel(e.clip, e.load_pooled()) for e in members[:ADAPTATION_CLIP_COUNT]],
        )
        misses = [
            (compute_margins(model, members[ADAPTATION_CLIP_COUNT:]) <= 0).sum()
            for model in (before, after)
        ]
        flagged, is_clone = (
            [compute_margins(model, held_out_tests) > 0 for model in (before, after)],
            get_labels(held_out_tests),
        )
        changes = (
            100 * (flagged[1][mask].mean() - flagged[0][mask].mean())
            for mask in (~is_clone, is_clone)
        )
        print(
            f"{name}: misses {misses[0]} to {misses[1]} of {len(members) - ADAPTATION_CLIP_COUNT}; "
            "on the test sets, false alarms {:+.2f} and catches {:+.1f} points".format(*changes),
            flush=True,
        )


def transcode_codec2(clips, directory):
    directory.mkdir(parents=True)
    for clip_index, clip in enumerate(clips):
        encoded = subprocess.check_output(
            ["ffmpeg", "-v", "quiet", "-i", clip.path, *CODEC2.split()]
        )
        decode = ["ffmpeg", "-v", "quiet", "-i", "-", directory / f"{clip_index}.wav"]
        subprocess.run(decode, input=encoded, check=True)
    return read_datasets([directory.parent], "eval")


def measure_unseen_codec():
    """Adapt on 30 minutes of genuine speech through Codec 2, a low-bitrate vocoder."""
    genuine_clips = [
        clip
        for clip in select_clips(recipe, load_shuffled_clips(*arguments.train))
        if not clip.is_synthetic
    ]
    lengths_s = np.cumsum([len(read_mono(clip.path)) / SAMPLE_RATE for clip in genuine_clips[:600]])
    first_set = load_shuffled_clips(arguments.test[0])
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        transcode_codec2(
            genuine_clips[: np.searchsorted(lengths_s, 1800) + 1], directory / "calls/real"
        )
        others = transcode_codec2(
            [e for e in first_set if not e.is_synthetic][:100], directory / "others/real"
        )
        adapt_command = [
            Path(sys.executable).with_name("snap-model"),
            "adapt",
            "starter",
            "--data",
            "calls",
            "--out",
            "tuned",
        ]
        subprocess.run(
            ["/usr/bin/time", "-f", "%e s, %M kB", *adapt_command], cwd=directory, check=True
        )
        for model in starter, FittedModel.load(directory / "tuned"):
            examples = embedder.embed_clips(first_set)
            flagged, is_clone = compute_margins(model, examples) > 0, get_labels(examples)
            codec_false_alarm_count = (
                compute_margins(model, embedder.embed_clips(others)) > 0
            ).sum()
            print(
                f"{model.metadata.name}: {codec_false_alarm_count} of 100 "
                f"other Codec 2 clips flagged;",
                end=" ",
            )
            genuine, clones = (flagged[mask].mean() for mask in (~is_clone, is_clone))
            print(f"as recorded, {genuine:.1%} flagged and {clones:.1%} caught")


PARTS = {
    part.__name__.removeprefix("measure_"): part
    for part in (measure_new_generators, measure_unseen_codec)
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("test", type=Path, nargs="+")
parser.add_argument("--train", type=Path, nargs="+", required=True)
parser.add_argument("--part", choices=PARTS, required=True)
arguments = parser.parse_args()
starter = FittedModel.load(find_model_directory("starter"))
recipe, tests = starter.recipe, read_datasets(arguments.test, "eval")
embedder = Embedder(
    EncoderGraphBuilder.from_recipe(recipe).build_quantized_graph(starter.metadata.float_parts),
    recipe.block_samples,
)
PARTS[arguments.part]()
