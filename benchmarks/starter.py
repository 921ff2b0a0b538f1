"""The default model's speed, against transformers, a stock int8 export and another install."""

from pathlib import Path

from transformers import SeamlessM4TFeatureExtractor, Wav2Vec2BertConfig, Wav2Vec2BertModel

from baselines import format_peak_fraction, measure_baselines
from harness import (
    AGENT_COMMAND,
    SAMPLE_RATE,
    concatenate_speech,
    create_parser,
    measure_median_ms,
    run_agent,
    write_wav,
)
from snap_agent import Detector
from snap_agent.model.contract import Effort

WINDOW_S, HOP_S, LAYER_COUNT = 4, 2, 5
# Multiplications and additions in int8 for 99 frames: 4 conformer blocks. The fifth block's
# up-projection counts in place of the first's, which is folded into a float32 product.
BLOCK_OPERATIONS = 2 * 99 * 4 * 23 * 1024**2


def compare_installations(title, speech):
    """Alternate between the installations, and return this one's median run."""
    flags = "--provider", "cpu", "--input", write_wav(directory / f"{title}.wav", speech)
    commands = {"this": AGENT_COMMAND}
    if arguments.baseline:
        commands["baseline"] = [arguments.baseline, "--threads", "2"]
    for command in commands.values():
        run_agent(*flags, "--end", 3, agent=command)  # which builds the graph
    runs = {name: [] for name in commands}
    for _ in range(arguments.runs):
        for name, command in commands.items():
            runs[name].append(run_agent(*flags, agent=command))
            print(f"{title}, {name}: {runs[name][-1]}", flush=True)
    current, *baselines = (
        sorted(group, key=lambda run: run.total_s)[len(group) // 2] for group in runs.values()
    )
    print(f"{title}: {current.sum_field('speech_s') / current.sum_field('audio_s'):.0%} speech")
    for baseline in baselines:
        print(f"{title}: {baseline.total_s / current.total_s:.2f} times as fast as the baseline")
    return current


def print_baselines(speech, run):
    """Weights do not affect timing, so the baselines' are random."""
    config = Wav2Vec2BertConfig(num_hidden_layers=LAYER_COUNT, return_dict=False)
    extractor, window = SeamlessM4TFeatureExtractor(), speech[: WINDOW_S * SAMPLE_RATE]
    baselines = measure_baselines(
        Wav2Vec2BertModel(config).eval(),
        lambda: extractor(window, sampling_rate=SAMPLE_RATE, return_tensors="np").input_features,
        directory,
    )
    ms = 1000 * run.total_s / run.sum_field("speech_s")
    for title, window_ms in baselines.items():
        baseline_ms = window_ms / HOP_S
        print(f"{title}: {baseline_ms:.0f} ms/s against {ms:.1f}, {baseline_ms / ms:.1f} times")


def print_peak_fraction(speech):
    model = Detector(provider="cpu", threads=2, in_bulk=True).model
    blocks = speech[: 16 * model.contract.block_samples].reshape(16, -1)
    ms = measure_median_ms(lambda: model.score_blocks(blocks, [], [[0]], Effort.NO_EXITS), 3)
    print("without exits:", format_peak_fraction(len(blocks) * BLOCK_OPERATIONS / ms))


parser = create_parser(__doc__)
parser.add_argument("directory", type=Path, help="for the audio and the stock export; reused")
parser.add_argument("--baseline", help="another release's snap-agent command, to run beside this")
parser.add_argument("--seconds", type=int, default=600)
parser.add_argument("--runs", type=int, default=3)
arguments = parser.parse_args()
directory = arguments.directory
directory.mkdir(parents=True, exist_ok=True)
genuine, synthetic = (
    concatenate_speech(arguments.manifest, arguments.seconds, is_synthetic)
    for is_synthetic in (False, True)
)
print_baselines(genuine, compare_installations("genuine", genuine))
compare_installations("synthetic", synthetic)
print_peak_fraction(genuine)
