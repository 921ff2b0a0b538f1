"""A stub graph that scores by peak amplitude, and alerts above about 0.36."""

import msgspec
import onnx

from snap_agent.model.contract import Contract, PolicySettings

LOUDNESS_GRAPH = """
<ir_version: 10, opset_import: ["" : 21]>
snap (float[blocks, samples] blocks, float[route] route, float[earlier, 1] earlier,
      int64[windows, members] windows) => (float[blocks, 1] pooled, float[windows] logits)
<int64[1] time = {1}, int64[2] members = {1, 2}, float[1, 1] padding = {0},
 float gain = {20}, float offset = {-5}> {
    pooled = ReduceMax(blocks, time)
    rows = Concat <axis = 0> (earlier, pooled, padding)
    gathered = Gather(rows, windows)
    peaks = ReduceMax <keepdims = 0> (gathered, members)
    scaled = Mul(peaks, gain)
    logits = Add(scaled, offset)
}
"""


def write_stub_model(path):
    policy = PolicySettings(memory=0, min_blocks=1)
    shape = {"block_samples": 32_000, "window_blocks": 1, "pooled_width": 1}
    contract = Contract(
        name="loud", **shape, threshold=0.9, policy=policy, error_rates={}, provenance={}
    )
    graph = onnx.parser.parse_model(LOUDNESS_GRAPH)
    onnx.helper.set_model_props(graph, {"snap": msgspec.json.encode(contract).decode()})
    onnx.save(graph, path)
    return path
