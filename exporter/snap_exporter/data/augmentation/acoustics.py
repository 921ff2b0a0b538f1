"""Augmentations other than codecs: reverberation, noise, gain, speed and packet loss."""

from typing import cast

import numpy as np
import soxr
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import fft, signal

from snap_agent.units import SAMPLE_RATE, Float32Array, seconds_to_samples

PACKET_SAMPLES = seconds_to_samples(0.02)


def apply_handset_filter(samples: Float32Array, rng: Generator) -> Float32Array:
    band_hz = [rng.uniform(100, 350), rng.uniform(3200, 3800)]
    sections = signal.butter(3, band_hz, "bandpass", fs=SAMPLE_RATE, output="sos")
    return cast(Float32Array, signal.sosfilt(sections, samples).astype(np.float32))


def simulate_packet_loss(samples: Float32Array, rng: Generator) -> Float32Array:
    """Replace 1 to 6 % of 20 ms packets with silence or an attenuated previous packet."""
    output, fade = samples.copy(), rng.choice([0.0, 0.7])
    starts = np.arange(PACKET_SAMPLES, len(samples) - PACKET_SAMPLES, PACKET_SAMPLES)
    for start in starts[rng.random(len(starts)) < rng.uniform(0.01, 0.06)]:
        output[start : start + PACKET_SAMPLES] = fade * output[start - PACKET_SAMPLES : start]
    return output


def add_stationary_noise(
    samples: Float32Array, rng: Generator, snr_db: tuple[float, float]
) -> Float32Array:
    """Add noise with a spectral slope between white and brown, at an SNR within `snr_db`."""
    spectrum = np.fft.rfft(rng.standard_normal(len(samples)))
    frequencies_hz = np.maximum(np.fft.rfftfreq(len(samples), 1 / SAMPLE_RATE), 80)
    noise = np.fft.irfft(spectrum * frequencies_hz ** -rng.uniform(0, 1), len(samples))
    return mix_at_snr(samples, noise, rng.uniform(*snr_db))


def add_background(
    samples: Float32Array, rng: Generator, snr_db: tuple[float, float]
) -> Float32Array:
    """Add stationary noise with probability 0.5; otherwise modulated noise, babble or music."""
    if rng.random() < 0.5:
        return add_stationary_noise(samples, rng, snr_db)
    generate = (_generate_modulated_noise, _generate_babble, _generate_music)[rng.integers(3)]
    return mix_at_snr(samples, generate(samples, rng), rng.uniform(*snr_db))


def add_reverb(samples: Float32Array, rng: Generator) -> Float32Array:
    return _convolve_response(samples, _generate_reverb_tail(rng), rng)


def add_damped_reverb(samples: Float32Array, rng: Generator) -> Float32Array:
    """Add reverberation with distinct early reflections and faster high-frequency decay."""
    tail = _generate_reverb_tail(rng)
    lowpassed = signal.lfilter([0.3], [1, -0.7], tail)
    brightness = np.logspace(0, -rng.uniform(0, 3), len(tail))
    tail = brightness * tail + (1 - brightness) * lowpassed
    tail[rng.integers(seconds_to_samples(0.002), seconds_to_samples(0.06), 6)] += rng.normal(
        0, 6, 6
    )
    return _convolve_response(samples, tail, rng, direct_db=(-5, 15))


def apply_agc(samples: Float32Array, rng: Generator) -> Float32Array:
    decay = np.exp(-1 / seconds_to_samples(rng.uniform(0.03, 0.4)))
    power = signal.lfilter([1 - decay], [1, -decay], samples**2) + 0.02 * samples.var() + 1e-12
    normalized = samples / power ** rng.uniform(0.15, 0.45)
    return cast(
        Float32Array, np.tanh(normalized / (normalized.std() + 1e-12) * 0.15).astype(np.float32)
    )


def apply_clipping(samples: Float32Array, rng: Generator) -> Float32Array:
    limit = np.float32(np.quantile(np.abs(samples), rng.uniform(0.9, 0.995)))
    return samples.clip(-limit, limit)


def randomize_level(samples: Float32Array, rng: Generator) -> Float32Array:
    """Scale to a peak of -20 to -1 dBFS, so that codec noise does not reveal the corpus."""
    peak = 10 ** (-rng.uniform(1, 20) / 20)
    return samples * np.float32(peak / (np.abs(samples).max() + 1e-9))


def perturb_speed(samples: Float32Array, rng: Generator) -> Float32Array:
    """Resample by 5 to 14 %, which changes the apparent speaker but not the label."""
    return stretch_samples(samples, 1 + rng.choice([-1, 1]) * rng.uniform(0.05, 0.14))


def stretch_samples(samples: Float32Array, stretch: float) -> Float32Array:
    return cast(Float32Array, soxr.resample(samples, SAMPLE_RATE, SAMPLE_RATE * stretch))


def mix_at_snr(samples: Float32Array, added: NDArray[np.floating], snr_db: float) -> Float32Array:
    gain = samples.std() / (added.std() + 1e-12) * 10 ** (-snr_db / 20)
    return cast(Float32Array, (samples + gain * added).astype(np.float32))


def _generate_reverb_tail(rng: Generator) -> NDArray[np.floating]:
    decay_samples = seconds_to_samples(rng.uniform(0.15, 0.7))  # to -60 dB
    return rng.standard_normal(decay_samples) * np.logspace(0, -3, decay_samples)


def _convolve_response(
    samples: Float32Array,
    response: NDArray[np.floating],
    rng: Generator,
    direct_db: tuple[float, float] = (0, 15),
) -> Float32Array:
    delay_samples = seconds_to_samples(rng.uniform(0.002, 0.015))
    return convolve_tail(samples, response, delay_samples, rng.uniform(*direct_db))


def convolve_tail(
    samples: Float32Array, tail: NDArray[np.floating], delay_samples: int, direct_db: float
) -> Float32Array:
    """Add reverberation: `tail` from `delay_samples` on, at `direct_db` below the direct path."""
    response = np.concatenate([np.zeros(delay_samples, tail.dtype), tail[delay_samples:]])
    response *= 10 ** (-direct_db / 20) / (np.linalg.norm(response) + 1e-12)
    response[0] = 1
    return cast(
        Float32Array, signal.fftconvolve(samples, response)[: len(samples)].astype(np.float32)
    )


def _generate_modulated_noise(samples: Float32Array, rng: Generator) -> NDArray[np.floating]:
    """Return noise with a random spectral envelope and a random amplitude envelope."""

    def generate_envelope(length: int, knot_count: int, spread_db: float) -> NDArray[np.floating]:
        levels_db = np.interp(
            np.linspace(0, knot_count, length),
            np.arange(knot_count + 1),
            rng.normal(0, spread_db, knot_count + 1),
        )
        return np.asarray(10 ** (levels_db / 20))

    spectrum = fft.rfft(rng.standard_normal(fft.next_fast_len(len(samples), real=True) * 2))
    tilt = np.linspace(1, 30, len(spectrum)) ** -rng.uniform(0, 1)
    noise = fft.irfft(spectrum * tilt * generate_envelope(len(spectrum), 16, 6))[: len(samples)]
    knot_count = 1 + int(rng.uniform(1, 20) * len(samples) / SAMPLE_RATE)
    return np.asarray(noise * generate_envelope(len(samples), knot_count, rng.uniform(2, 9)))


def _generate_babble(samples: Float32Array, rng: Generator) -> NDArray[np.floating]:
    """Return babble made from the clip itself, so that no speech of the other class is added."""
    copies = (
        stretch_samples(samples, rng.uniform(0.7, 1.4)) for _ in range(rng.choice([1, 1, 3, 6]))
    )
    shifted = [np.resize(np.roll(copy, rng.integers(len(copy))), len(samples)) for copy in copies]
    return np.asarray(np.sum(shifted, axis=0))


def _generate_music(samples: Float32Array, rng: Generator) -> NDArray[np.floating]:
    """Return a sequence of decaying harmonic chords."""
    seconds = np.arange(seconds_to_samples(rng.uniform(0.15, 0.8)), dtype=np.float32) / SAMPLE_RATE
    harmonics, fade = np.arange(1, 9), np.exp(-rng.uniform(0, 8) * seconds)
    timbre, chords = harmonics ** -rng.uniform(0.5, 2), []
    for _ in range(1 + len(samples) // len(seconds)):
        partials_hz = np.outer(110 * 2 ** (rng.integers(0, 37, 3) / 12), harmonics)
        waves = np.sin(np.float32(2 * np.pi) * partials_hz.astype(np.float32)[..., None] * seconds)
        chords.append(fade * np.einsum("h,nht->t", timbre, waves))
    return np.concatenate(chords)[: len(samples)]
