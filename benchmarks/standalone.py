"""The standalone graph against the agent's window logits, from Python and from Node.js."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from scipy.special import logit

from harness import SAMPLE_RATE, concatenate_speech, create_parser
from snap_agent import Detector
from snap_agent.model.catalog import find_model_directory
from snap_agent.model.contract import Effort
from snap_exporter.standalone.command import export_standalone

NODE_SCRIPT = """
const [runtime, graph, file, rows] = process.argv.slice(1);
const ort = require(runtime), read = (name) => new Uint8Array(require("fs").readFileSync(name));
ort.InferenceSession.create(read(graph)).then(async (session) => {
  const samples = new Float32Array(read(file).buffer), started = Date.now();
  const waveform = new ort.Tensor("float32", samples, [+rows, samples.length / rows]);
  const { p_synthetic } = await session.run({ waveform });
  console.log(JSON.stringify([[...p_synthetic.data], (Date.now() - started) / 1000]));
});
"""


def print_comparison(title, probabilities, elapsed_s):
    errors = np.abs(logit(np.array(probabilities, float)) - expected)
    print(
        f"{title}: logit differences average {errors.mean():.4f}, maximum {errors.max():.4f}, "
        f"over {len(errors)} windows; {speech.size / SAMPLE_RATE / elapsed_s:.0f}x real time"
    )


parser = create_parser(__doc__)
parser.add_argument("--windows", type=int, default=24)
parser.add_argument(
    "--node-directory", help="where `npm install onnxruntime-node onnxruntime-web` has run"
)
arguments = parser.parse_args()
model = Detector(provider="cpu").model
block_samples, window_blocks = model.contract.block_samples, model.contract.window_blocks
window_s = -(-window_blocks * block_samples // SAMPLE_RATE)
speech = np.resize(
    concatenate_speech(arguments.manifest, arguments.windows * window_s),
    (arguments.windows, window_blocks * block_samples),
)
windows = np.arange(arguments.windows * window_blocks).reshape(-1, window_blocks).tolist()
expected = model.score_blocks(speech.reshape(-1, block_samples), [], windows, Effort.MINIMAL).logits
with tempfile.TemporaryDirectory() as directory:
    graph, samples_file = Path(directory, "standalone.onnx"), Path(directory, "speech.f32")
    export_standalone(find_model_directory("starter"), graph)
    session = InferenceSession(graph)
    started = time.perf_counter()
    [actual] = session.run(None, {"waveform": speech})
    print_comparison("Python", actual, time.perf_counter() - started)
    speech.tofile(samples_file)
    for runtime in ("onnxruntime-node", "onnxruntime-web") if arguments.node_directory else ():
        command = ["node", "-e", NODE_SCRIPT, runtime, graph, samples_file, str(len(speech))]
        output = subprocess.check_output(command, cwd=arguments.node_directory)
        print_comparison(runtime, *json.loads(output))
