"""CUDA: agreement with the CPU, node placement, a directory's speed, and live calls.

Each part runs in its own process with a timeout, so that one failure does not hide the others.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import numpy as np
import onnxruntime

from calls import load_phone_speech, measure_load
from harness import (
    ALL_CORES_AGENT_COMMAND,
    SAMPLE_RATE,
    concatenate_speech,
    create_parser,
    describe_machine,
    measure_median_ms,
    run_agent,
    write_call_directory,
)
from snap_agent.model.contract import Effort
from snap_agent.model.graph_cache import find_graph
from snap_agent.model.inference import Model
from snap_agent.model.runtime import CPU, CUDA, FLOAT16_ROUTE, open_session

AGREEMENT_BLOCK_COUNT = 24
MAX_SHAPE_VALUES = 256  # a node whose outputs are no larger, and not floats, is shape arithmetic


def load_blocks(model, count):
    length = model.contract.block_samples
    speech = concatenate_speech(arguments.manifest, count * length // SAMPLE_RATE + 1)
    return speech[: count * length].reshape(count, length)


def measure_agreement():
    started = time.perf_counter()
    model = Model(graph, arguments.provider)
    print(f"loaded on {model.provider} in {time.perf_counter() - started:.1f} s")
    cpu_model = Model(graph, "cpu", in_bulk=True)
    blocks = load_blocks(model, AGREEMENT_BLOCK_COUNT)
    windows = [[index] for index in range(len(blocks))]
    actual, expected = (
        candidate.score_blocks(blocks, [], windows, Effort.NO_EXITS).logits
        for candidate in (model, cpu_model)
    )
    errors = np.abs(actual - expected)
    print(
        f"{len(blocks)} logits against the CPU's int8 route: mean difference {errors.mean():.3f}, "
        f"maximum {errors.max():.3f}, correlation {np.corrcoef(actual, expected)[0, 1]:.5f}"
    )
    if model.contract.speakers:
        errors = np.abs(model.embed_speakers(blocks) - cpu_model.embed_speakers(blocks))
        print(f"speaker embeddings: maximum difference {errors.max():.4f}")
    if model.provider == "cuda":
        for sizes in [1], [8], [128], range(1, 17):
            batches = cycle([np.resize(blocks, (size, blocks.shape[1])) for size in sizes])
            ms = measure_median_ms(
                lambda batches=batches: model.score_blocks(next(batches), [], [[0]]), 16
            )
            print(f"batches of {min(sizes)} to {max(sizes)} blocks: {ms:.1f} ms")
    print(f"the provider is now {model.provider}")


def list_cpu_nodes():
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, f"{directory}/profile"
    if arguments.provider == "cuda":
        onnxruntime.preload_dlls()
    device = CUDA if arguments.provider == "cuda" else CPU
    session = open_session(graph, device, FLOAT16_ROUTE, 0, options)
    model = Model(graph, "cpu")
    inputs = {
        "blocks": load_blocks(model, 2),
        "earlier": np.empty((0, model.contract.pooled_width), np.float32),
        "windows": np.array([[0, 1]]),
        "route": np.zeros(FLOAT16_ROUTE, np.float32),
    }
    session.run(None, inputs)
    profile = json.loads(Path(session.end_profiling()).read_text())
    nodes = [record["args"] for record in profile if record["cat"] == "Node"]
    counts = {True: Counter(), False: Counter()}
    for node in nodes:
        if node["provider"] != CUDA:
            is_shape_arithmetic = all(
                "float" not in dtype and np.prod(shape) <= MAX_SHAPE_VALUES
                for output in node["output_type_shape"]
                for dtype, shape in output.items()
            )
            counts[is_shape_arithmetic][node["op_name"]] += 1
    op_counts = Counter(node["op_name"] for node in nodes)
    print(f"{len(nodes)} nodes ran on {session.get_providers()}")
    print(f"on the CPU, shape arithmetic: {dict(counts[True])}")
    print(f"on the CPU, other: {dict(counts[False])}")
    for op_name in "DequantizeLinear", "Conv", "MemcpyToHost", "MemcpyFromHost":
        print(f"{op_name} nodes per run: {op_counts[op_name]}")


def measure_directory():
    calls = write_call_directory(arguments.manifest, arguments.files, Path(directory, "calls"))
    run = run_agent("--input", calls, agent=agent_command)
    speed = run.sum_field("audio_s") / (run.total_s - run.first_event_s)
    print(f"{len(run.summaries)} files: {run}; {speed:.0f}x real time after the first event")


def measure_calls():
    speech = load_phone_speech(arguments.manifest, is_synthetic=None)
    print(measure_load(agent_command, speech, arguments.calls, arguments.seconds))


# Each part's function and timeout in seconds. The first two run at the same time.
PARTS = {
    "agreement": (measure_agreement, 25),
    "placement": (list_cpu_nodes, 25),
    "directory": (measure_directory, 30),
    "calls": (measure_calls, 33),
}


def run_parts(*names):
    """Run the parts concurrently, print their output, and return whether all succeeded."""
    command = [sys.executable, "-u", *sys.argv, "--directory", directory, "--part"]
    started = time.monotonic()
    processes = {
        name: subprocess.Popen(
            [*command, name],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        for name in names
    }
    for name, process in processes.items():
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=started + PARTS[name][1] - time.monotonic())
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        output, _ = process.communicate()
        elapsed_s = time.monotonic() - started
        print(f"== {name}: status {process.returncode}, {elapsed_s:.0f} s\n{output}", flush=True)
    return not any(process.returncode for process in processes.values())


parser = create_parser(__doc__)
parser.add_argument("--model", default="starter", help="a graph file, or a shipped model")
parser.add_argument("--provider", choices=["cuda", "cpu"], default="cuda")
parser.add_argument("--files", type=int, default=300, help="number of 60 s files in the directory")
parser.add_argument("--calls", type=int, default=500, help="number of concurrent live calls")
parser.add_argument("--seconds", type=int, default=15, help="duration of each live call")
parser.add_argument("--part", choices=PARTS, help="run only this part, with no timeout")
parser.add_argument("--directory", help="where to create the temporary directory")
# torch looks for a package named cuda, so the other benchmarks import this file.
if __name__ == "__main__":
    arguments = parser.parse_args()
    graph = find_graph(arguments.model)
    agent_command = [
        *ALL_CORES_AGENT_COMMAND,
        "--model",
        str(graph),
        "--provider",
        arguments.provider,
    ]
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        if arguments.part:
            PARTS[arguments.part][0]()
        else:
            print(describe_machine(), flush=True)
            groups = ["agreement", "placement"], ["directory"], ["calls"]
            results = [run_parts(*group) for group in groups]
            sys.exit(0 if all(results) else 1)
