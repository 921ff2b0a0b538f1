"""Noise suppressors, which softphones apply and which can cause false alarms."""

from typing import cast

import numpy as np
from numpy.random import Generator
from scipy import ndimage, signal

from snap_agent.units import SAMPLE_RATE, Float32Array
from snap_exporter.data.augmentation.codecs import convert_from_pcm16, convert_to_pcm16

WEBRTC_FRAME_SAMPLES, WEBRTC_LEVEL = 160, 3  # of 4


def apply_spectral_suppressor(samples: Float32Array, rng: Generator) -> Float32Array:
    """Apply a Wiener filter, spectral subtraction or a spectral gate of random strength."""
    frame = int(rng.choice([256, 512, 1024]))
    padded = np.pad(samples, (0, max(0, frame - len(samples))))
    spectra = signal.stft(padded, nperseg=frame, noverlap=frame * 3 // 4)[2]
    power = np.abs(spectra) ** 2
    # Noise power in a bin is exponentially distributed, so its mean is 4.5 times this quantile.
    noise = 4.5 * np.quantile(power, 0.2, axis=1, keepdims=True) * rng.uniform(0.5, 2.5) + 1e-20
    ratio = ndimage.uniform_filter(power / noise, (rng.integers(1, 4), rng.integers(1, 7)))
    excess = np.maximum(ratio - 1, 0)
    gain = (excess / (excess + 1)) ** rng.choice([0.5, 1, 2])
    if rng.random() < 0.3:
        gain = ndimage.uniform_filter((ratio > 3).astype(np.float32), rng.integers(2, 8, 2))
    gain = np.maximum(gain, 10 ** (-rng.uniform(10, 40) / 20))
    cleaned = signal.istft(spectra * gain, nperseg=frame, noverlap=frame * 3 // 4)[1]
    return cast(Float32Array, cleaned[: len(samples)].astype(np.float32))


def apply_rnnoise(samples: Float32Array, rng: Generator) -> Float32Array:
    """Apply Xiph's RNNoise."""
    from pyrnnoise import rnnoise as library

    pcm, state = convert_to_pcm16(samples, library.SAMPLE_RATE), library.create()
    try:
        frames = np.split(pcm, range(library.FRAME_SIZE, len(pcm), library.FRAME_SIZE))
        cleaned = [library.process_mono_frame(state, frame)[0] for frame in frames]
    finally:
        library.destroy(state)
    return convert_from_pcm16(np.concatenate(cleaned), library.SAMPLE_RATE)


def apply_webrtc_suppressor(samples: Float32Array, rng: Generator) -> Float32Array:
    from webrtc_noise_gain import AudioProcessor

    processor, pcm = AudioProcessor(0, WEBRTC_LEVEL), convert_to_pcm16(samples, SAMPLE_RATE)
    frames = np.pad(pcm, (0, -len(pcm) % WEBRTC_FRAME_SAMPLES)).reshape(-1, WEBRTC_FRAME_SAMPLES)
    cleaned = b"".join(processor.Process10ms(frame.tobytes()).audio for frame in frames)
    return convert_from_pcm16(np.frombuffer(cleaned, np.int16), SAMPLE_RATE)
