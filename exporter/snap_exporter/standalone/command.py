"""Export of a standalone graph, verified against the agent's graph of the same model."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from onnx import helper
from onnxruntime import InferenceSession

from snap_agent.errors import ConfigError
from snap_agent.model.catalog import GRAPH_FILE
from snap_agent.model.contract import Effort
from snap_agent.model.inference import Model
from snap_agent.model.runtime import CPU
from snap_agent.pipeline.scoring.policy import sigmoid
from snap_agent.storage import write_atomically
from snap_agent.units import SAMPLE_RATE, Float32Array
from snap_exporter.artifacts.export import export_model, generate_probe_blocks
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.standalone.graph import WAVEFORM_INPUT, build_standalone_graph

# In logit. The two graphs agree exactly unless ONNX Runtime optimizes them differently, which
# redraws the activations' rounding.
MAX_LOGIT_ERROR = 0.5


def export_standalone(directory: Path, output_path: Path) -> None:
    """Write the standalone graph of the model in `directory`.

    Raises ConfigError if the model fails `export_model`'s check, or the two graphs disagree.
    """
    fitted = FittedModel.load(directory)
    recipe = fitted.recipe
    probe = generate_probe_blocks(recipe.block_samples)[: recipe.window_blocks]
    expected_logit = _score_with_agent_graph(directory, probe)
    encode = partial(fitted.open_encoder().encode_blocks, exits=fitted.exits)
    graph = build_standalone_graph(encode, recipe, fitted.metadata.float_parts, fitted.head)
    properties = {
        "model": fitted.metadata.name,
        "sample_rate": SAMPLE_RATE,
        "block_samples": recipe.block_samples,
        "window_blocks": recipe.window_blocks,
    }
    helper.set_model_props(graph, {key: str(value) for key, value in properties.items()})
    with write_atomically(output_path) as temporary_file:
        temporary_file.write_bytes(graph.SerializeToString())
        del graph
        [[actual]] = InferenceSession(temporary_file, providers=[CPU]).run(
            None, {WAVEFORM_INPUT: np.concatenate(probe)[None]}
        )
        low, high = (sigmoid(expected_logit + sign * MAX_LOGIT_ERROR) for sign in (-1, 1))
        if not low - 1e-6 <= actual <= high + 1e-6:
            raise ConfigError(
                f"{directory}: the standalone graph's p_synthetic is {actual:.6f} on the probe; "
                f"expected {low:.6f} to {high:.6f}. Export without --standalone."
            )


def _score_with_agent_graph(directory: Path, blocks: list[Float32Array]) -> float:
    with TemporaryDirectory() as temporary_directory:
        export_model(directory, graph := Path(temporary_directory, GRAPH_FILE))
        window = range(len(blocks))
        return float(Model(graph, "cpu").score_blocks(blocks, [], [window], Effort.MINIMAL)[1][0])
