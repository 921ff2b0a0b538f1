"""Source verification on test clips: each training method, and identification from references."""

import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from harness import create_parser, load_shuffled_clips
from snap_agent import Alert, Detector
from snap_agent.model.catalog import find_model_directory
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.data.datasets import read_datasets
from snap_exporter.evaluation.tracing import format_table
from snap_exporter.fitting.fit import select_clips
from snap_exporter.fitting.frozen_encoder import embed_examples
from snap_exporter.fitting.head.training_set import TrainingSet
from snap_exporter.fitting.head.whitening import Scatter
from snap_exporter.fitting.source_head.projection import SourceTrainingSet, fit_projections
from snap_exporter.fitting.source_head.trials import build_protocols, measure_trials
from snap_exporter.graph.head import normalize_rows
from snap_exporter.parallel import map_clips

REFERENCE_CLIP_COUNT = 3


def compare_methods(fitted, train, clips):
    recipe, graph_builder = fitted.recipe, fitted.open_encoder()
    parts = fitted.metadata.float_parts
    train = embed_examples(graph_builder, parts, select_clips(recipe, train), recipe.views, "auto")
    test = embed_examples(graph_builder, parts, clips, ["clean"], "cpu")
    basis = TrainingSet.from_examples(train, recipe.window_blocks).basis
    blocks = list(
        basis.transform_arrays(normalize_rows(example.load_pooled()) for example in train)
    )
    content = Scatter.from_groups(blocks, basis.axes.shape[1])
    heads = fit_projections(SourceTrainingSet.from_examples(train, blocks, basis), content)
    z = np.stack([normalize_rows(example.load_pooled()).mean(axis=0) for example in test])
    signatures = {"plain cosine": z} | {
        name: head.compute_signatures(z) for name, head in heads.items()
    }
    test_clips = [example.clip for example in test]
    rows = {
        f"{protocol}: {method}": measure_trials(trials, embeddings)
        for protocol, trials in build_protocols(
            test_clips, fitted.metadata.tracing.generators
        ).items()
        for method, embeddings in signatures.items()
    }
    print(format_table(rows))


def name_generators(model, clips, known_count):
    """Use a few clips of the `known_count` largest generators as references; score the rest."""
    by_generator = defaultdict(list)
    for clip in clips:
        by_generator[clip.get_tag("generator")].append(clip)
    known = sorted(by_generator, key=lambda name: -len(by_generator[name]))[:known_count]
    with tempfile.TemporaryDirectory() as directory:
        for name in known:
            Path(directory, name).mkdir()
            for clip_index in range(REFERENCE_CLIP_COUNT):
                Path(directory, name, f"{clip_index}.opus").symlink_to(
                    by_generator[name].pop().path
                )
        detector = Detector(model, references=directory, provider="cpu", threads=1)

    def classify_alert(clip):
        alert = next(
            (event for event in detector.scan(clip.path) if isinstance(event, Alert)), None
        )
        outcome = alert and {"unknown": "unknown", clip.get_tag("generator"): "right"}.get(
            alert.generator, "wrong"
        )
        return "referenced" if clip.get_tag("generator") in known else "not referenced", outcome

    calls = [clip for generator_clips in by_generator.values() for clip in generator_clips]
    counts = Counter(result for result in map_clips(classify_alert, calls, "naming") if result[1])
    print(f"{known_count} known generators, first alerts:", sorted(counts.items()))


parser = create_parser(__doc__)
parser.add_argument("--model", default="starter")
parser.add_argument("--train", type=Path, nargs="+", help="compare the methods, fitted on these")
arguments = parser.parse_args()
synthetic = [
    clip for clip in load_shuffled_clips(arguments.manifest.resolve()) if clip.is_synthetic
]
if arguments.train:
    model = FittedModel.load(find_model_directory(arguments.model))
    compare_methods(model, read_datasets(arguments.train, "train"), synthetic)
else:
    detector = Detector(arguments.model, provider="cpu", threads=1)
    verdicts = map_clips(lambda clip: detector.score_file(clip.path)[0], synthetic, "scoring")
    scored = [
        clip for clip, summary in zip(synthetic, verdicts, strict=True) if summary.p_synthetic
    ]
    for count in 4, 16:
        name_generators(arguments.model, scored, count)
