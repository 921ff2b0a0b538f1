"""Whisper's encoder and spectrogram, computed on the block's length without padding to 30 s."""

import numpy as np

from snap_agent.units import SAMPLE_RATE, Float32Array
from snap_exporter.backbones.checkpoint import Checkpoint
from snap_exporter.backbones.family import Family, Taps
from snap_exporter.backbones.transformer import BlockStyle, add_transformer_block
from snap_exporter.graph.builder import GraphBuilder, Value
from snap_exporter.graph.matmul import GELU_MINIMUM, add_convolution, unfold_samples
from snap_exporter.recipe import Encoder, Spectrogram

MEL_FFT_SAMPLES, HOP_SAMPLES = 400, 160
# The FFT size resolves individual harmonics, and the band is within telephone bandwidth.
HARMONICS_FFT_SAMPLES, HARMONICS_TOP_HZ = 1024, 1400
SPEECH_RMS = 0.1  # Whisper is sensitive to gain, so blocks are scaled to a typical level


def build_taps(
    builder: GraphBuilder, audio: Value, checkpoint: Checkpoint, encoder: Encoder, part: str
) -> Taps:
    tensors = checkpoint.tensors.select_prefix("encoder")
    x = _add_log_spectrogram(
        builder, audio, _compute_filters(encoder.spectrogram, checkpoint.config["num_mel_bins"])
    )
    for name, stride, min_activation in ("conv1", 1, None), ("conv2", 2, GELU_MINIMUM):
        x = builder.add_node("Pad", x, [0, 1, 0, 0, 1, 0])
        weight = tensors[f"{name}.weight"]
        x = add_convolution(
            builder, x, weight, stride, f"{part}.{name}", min_activation=min_activation
        )
        x = builder.add_node("BiasGelu", x, tensors[f"{name}.bias"])
    frames = builder.add_node("Range", 0, builder.get_frame_count(x), 1)
    x = builder.add_node(
        "Add", x, builder.add_node("Gather", tensors["embed_positions.weight"], frames)
    )
    yield ("layers", 0), x
    style = BlockStyle(
        attention="self_attn",
        attention_norm="self_attn_layer_norm",
        up_projection="fc1",
        down_projection="fc2",
        head_count=checkpoint.config["encoder_attention_heads"],
        norm_first=True,
    )
    for index in range(checkpoint.config["encoder_layers"]):
        block = tensors.select_prefix(f"layers.{index}")
        x = yield from add_transformer_block(builder, x, block, style, index + 1, part)


WHISPER = Family(
    build_taps,
    task_prefix="model.",
    depth_key="encoder_layers",
    width_key="d_model",
    neurons_key="encoder_ffn_dim",
    specific_recipe_keys=("spectrogram",),
)


def _add_log_spectrogram(builder: GraphBuilder, audio: Value, filters: Float32Array) -> Value:
    half_fft_samples = len(filters) - 1
    fft_samples, bins = 2 * half_fft_samples, np.flatnonzero(filters.any(axis=1))
    # One sample short on the right, which drops the last frame as Whisper does.
    padded = builder.add_node(
        "Pad", audio, [0, half_fft_samples, 0, 0, half_fft_samples - 1, 0], mode="reflect"
    )
    angles = np.outer(np.arange(fft_samples), bins) * (np.pi / half_fft_samples)
    gain = SPEECH_RMS * np.sqrt(MEL_FFT_SAMPLES / fft_samples)
    window = gain * np.hanning(fft_samples + 1)[:-1, None]
    fourier = window * np.hstack([np.cos(angles), np.sin(angles)])
    spectrum = builder.add_node(
        "MatMul", unfold_samples(builder, padded, fft_samples, HOP_SAMPLES), fourier
    )
    power = builder.add_node(
        "MatMul", builder.add_node("Mul", spectrum, spectrum), np.tile(filters[bins], (2, 1))
    )
    log_power = builder.add_node(
        "Mul", builder.add_node("Log", builder.add_node("Max", power, 1e-10)), 1 / np.log(10)
    )
    log_power = builder.add_node(
        "Max",
        log_power,
        builder.add_node("Sub", builder.add_node("ReduceMax", log_power, [1, 2]), 8.0),
    )
    return builder.add_node("Add", builder.add_node("Mul", log_power, 0.25), 1.0)


def _compute_filters(spectrogram: Spectrogram, band_count: int) -> Float32Array:
    """Return [frequency, band] triangular filters of equal area."""
    if spectrogram == "harmonics":
        fft_samples, edges_hz = (
            HARMONICS_FFT_SAMPLES,
            np.linspace(0, HARMONICS_TOP_HZ, band_count + 2),
        )
    else:
        fft_samples, edges_hz = MEL_FFT_SAMPLES, _compute_mel_edges_hz(band_count + 2)
    bins_hz = np.fft.rfftfreq(fft_samples, 1 / SAMPLE_RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges_hz, 3)
    triangles = [np.interp(bins_hz, hz, [0, 2 / (hz[2] - hz[0]), 0]) for hz in corners]
    return np.array(triangles, np.float32).T


def _compute_mel_edges_hz(count: int) -> np.ndarray:
    """Return `count` band edges on Slaney's mel scale: linear to 1 kHz, then logarithmic."""
    knee_mel, growth = 15.0, np.log(6.4) / 27
    mels = np.linspace(0, knee_mel + np.log(SAMPLE_RATE / 2000) / growth, count)
    return 1000 * np.where(mels < knee_mel, mels / knee_mel, np.exp(growth * (mels - knee_mel)))
