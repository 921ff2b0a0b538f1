"""Compares a fitted model's int8 graph with its float graph on labelled clips."""

import numpy as np

from harness import create_parser, load_shuffled_clips
from snap_agent.model.catalog import find_model_directory
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.data.embeddings import Embedder
from snap_exporter.fitting.head.calibration import compute_peak_logit
from snap_exporter.graph.head import pool_sliding_windows
from snap_exporter.metrics import compute_eer

parser = create_parser(__doc__)
parser.add_argument("--model", default="starter", metavar="NAME|DIRECTORY")
parser.add_argument("--clips", type=int, default=300)
arguments = parser.parse_args()
fitted = FittedModel.load(find_model_directory(arguments.model))
recipe, graph_builder = fitted.recipe, fitted.open_encoder()
clips = load_shuffled_clips(arguments.manifest)[: arguments.clips]
windows = []
graphs = {
    "int8": graph_builder.build_quantized_graph(fitted.metadata.float_parts),
    "float": graph_builder.build_float_graph(),
}
for name, graph in graphs.items():
    logits = [
        fitted.head.compute_logits(
            pool_sliding_windows(example.load_pooled(), recipe.window_blocks)
        )
        if example.block_count
        else np.empty(0)
        for example in Embedder(graph, recipe.block_samples, "cpu").embed_clips(clips)
    ]
    peaks = np.array(
        [compute_peak_logit(clip_logits, fitted.metadata.policy) for clip_logits in logits]
    )
    print(
        f"{name}: EER {100 * compute_eer(peaks, np.array([c.is_synthetic for c in clips])):.2f} %"
    )
    windows.append(np.concatenate(logits))
print(f"correlation of {len(windows[0])} window logits: {np.corrcoef(windows)[0, 1]:.4f}")
