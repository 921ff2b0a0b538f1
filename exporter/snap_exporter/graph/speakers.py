"""The speaker network: one embedding for each short slice of speech.

It is separate from the encoder, so that speech can be sorted by speaker before it is encoded, once.
"""

from dataclasses import dataclass

import numpy as np
from onnxruntime import InferenceSession

from snap_agent.units import Float32Array
from snap_exporter.graph.builder import GraphBuilder, Value, declare_tensor
from snap_exporter.graph.matmul import unfold_frames, unfold_samples

SLICE_SAMPLES, FRAME_SAMPLES, HOP_SAMPLES = 4000, 512, 160
# 60 to 3,780 Hz, which every telephone line carries, so one network serves all sample rates.
FREQUENCY_BINS = range(2, 122)
POWER_FLOOR = 1e-5  # relative to a slice's mean power
# The kernel and stride of each convolution, in frames. A mean and a projection follow them.
CONVOLUTIONS = ((2, 2), (3, 2), (1, 1))
MAX_BATCH_SLICES = 256
LAYER_COUNT = len(CONVOLUTIONS) + 2


@dataclass(frozen=True)
class SpeakerNetwork:
    """[input, output] matrices: one for each of `CONVOLUTIONS`, the projection, and PLDA's.

    The last maps a unit vector to the space in which one speaker's slices have unit covariance.
    """

    weights: tuple[Float32Array, ...]
    biases: tuple[Float32Array, ...]


def create_fourier_basis() -> Float32Array:
    """Return [FRAME_SAMPLES, 2 * bins]: the real, then imaginary parts of a Hann-windowed DFT."""
    centring = np.eye(FRAME_SAMPLES) - 1 / FRAME_SAMPLES
    spectra = np.fft.rfft(centring * np.hanning(FRAME_SAMPLES))[:, FREQUENCY_BINS]
    return np.hstack([spectra.real, spectra.imag]).astype(np.float32)


def add_speaker_network(builder: GraphBuilder, slices: Value, network: SpeakerNetwork) -> Value:
    """Add the nodes from [slices, SLICE_SAMPLES] to [slices, width]. Gain does not affect them."""
    add_node = builder.add_node
    frames = unfold_samples(builder, add_node("Unsqueeze", slices, [2]), FRAME_SAMPLES, HOP_SAMPLES)
    spectra = add_node("MatMul", frames, create_fourier_basis())
    power = add_node(
        "Add",
        *builder.add_multi_output_node(
            "Split", 2, add_node("Mul", spectra, spectra), axis=2, num_outputs=2
        ),
    )
    mean_power = add_node("Add", add_node("ReduceMean", power, [1, 2]), 1e-20)
    x = add_node("Log", add_node("Add", add_node("Div", power, mean_power), POWER_FLOOR))
    for shape, weight, bias in zip(CONVOLUTIONS, network.weights, network.biases, strict=False):
        x = add_node(
            "Relu",
            add_node("Add", add_node("MatMul", unfold_frames(builder, x, *shape), weight), bias),
        )
    pooled = add_node("ReduceMean", x, [1], keepdims=0)
    x = add_node("Add", add_node("MatMul", pooled, network.weights[-2]), network.biases[-2])
    unit = add_node("Div", x, add_node("ReduceL2", x, [1]))
    return add_node("Add", add_node("MatMul", unit, network.weights[-1]), network.biases[-1])


def embed_slices(network: SpeakerNetwork, speech: Float32Array) -> Float32Array:
    """Return [..., slices, width] for the whole slices of [..., samples], without an encoder."""
    builder = GraphBuilder("float32")
    builder.add_output(add_speaker_network(builder, "slices", network), "speakers")
    graph = builder.build_model([declare_tensor("slices")], [declare_tensor("speakers")])
    session = InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    slice_count = speech.shape[-1] // SLICE_SAMPLES
    slices = speech[..., : slice_count * SLICE_SAMPLES].reshape(-1, SLICE_SAMPLES)
    batches = np.array_split(slices, -(-len(slices) // MAX_BATCH_SLICES))
    embeddings = np.vstack([session.run(None, {"slices": batch})[0] for batch in batches])
    return embeddings.reshape(*speech.shape[:-1], slice_count, -1)
