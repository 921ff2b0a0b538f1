"""WavLM-Large: snap-agent against transformers and the stock int8 export, on 2 threads.

The weights are random, which does not affect timing. Each baseline scores a 4 s window every
second, so one window is its cost per second of speech.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from baselines import format_peak_fraction, measure_baselines
from harness import (
    SAMPLE_RATE,
    concatenate_speech,
    create_parser,
    measure_median_ms,
    run_agent,
    write_wav,
)
from snap_agent.model.contract import PolicySettings
from snap_agent.model.inference import Model
from snap_exporter.artifacts.export import write_graph
from snap_exporter.artifacts.model_directory import FittedModel, HeadMetadata
from snap_exporter.backbones.encoder_graph import EncoderGraphBuilder
from snap_exporter.graph.head import EmbeddingStats, Head
from snap_exporter.recipe import Encoder, Recipe

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from helpers.backbones import save_random_wavlm

LAYERS, WIDTH = (8, 22), 2048
# Multiplications and additions in int8 for a 1 s block: 22 blocks, then the strided convolutions.
INT8_OPERATIONS = 2 * (49 * 22 * 12 * 1024**2 + (3 * (1599 + 799 + 399 + 199) + 2 * 148) * 512**2)


class Taps(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, audio):
        states = self.model(audio, output_hidden_states=True).hidden_states
        return torch.cat([states[layer].mean(dim=1) for layer in LAYERS], dim=1)


def write_snap_graph(file):
    graph_builder = EncoderGraphBuilder.from_recipe(
        Recipe(encoders=(Encoder(str(directory), LAYERS),))
    )
    ones, subspace = np.ones(WIDTH, np.float32), np.eye(WIDTH, 5, dtype=np.float32)
    metadata = HeadMetadata(
        name="random-wavlm-large",
        float_parts=(),
        threshold=0.9,
        policy=PolicySettings(),
        error_rates={},
    )
    embedding_stats = EmbeddingStats(ones, ones, subspace, ones[:5])
    untrained = FittedModel(
        graph_builder.recipe, Head(subspace, ones, 0.0), embedding_stats, metadata
    )
    write_graph(untrained, graph_builder, file)


parser = create_parser(__doc__)
parser.add_argument("directory", type=Path, help="for the checkpoint and graphs (3 GB); reused")
arguments = parser.parse_args()
directory = arguments.directory.resolve()
directory.mkdir(parents=True, exist_ok=True)
taps = Taps(save_random_wavlm(directory)).eval()
torch.nn.utils.parametrize.remove_parametrizations(taps.model.encoder.pos_conv_embed.conv, "weight")
speech = concatenate_speech(arguments.manifest, 120)
window = speech[None, : 4 * SAMPLE_RATE]
write_snap_graph(directory / "snap.onnx")
baselines = measure_baselines(taps, lambda: window, directory)
for title, ms in baselines.items():
    print(f"{title}: {ms:.0f} ms")


def print_timing(title, ms):
    print(
        f"{title}: {ms:.1f} ms;",
        ", ".join(f"{baseline_ms / ms:.2f}x" for baseline_ms in baselines.values()),
    )


model = Model(directory / "snap.onnx", "cpu", 2)
print_timing(
    "our graph, one whole 4 s window",
    measure_median_ms(lambda: model.score_blocks(window, [], [[0]]), 5),
)
wav = write_wav(directory / "speech.wav", speech)
run = run_agent("--model", directory / "snap.onnx", "--provider", "cpu", "--input", wav)
ms = 1000 * (run.total_s - run.first_event_s) / run.sum_field("speech_s")
print_timing("snap-agent, a second of speech", ms)
print(f"  {run}; {format_peak_fraction(INT8_OPERATIONS / ms)}")
