"""Round trips through the codecs that calls and recorders use."""

import ctypes
import io
import shutil
import subprocess
from ctypes.util import find_library
from functools import cache
from typing import cast

import av
import numpy as np
import soundfile
import soxr
from numpy.random import Generator
from numpy.typing import NDArray

from snap_agent.audio.containers import ContainerSegment, open_container
from snap_agent.audio.decode import AudioChunk, convert_to_float32, decode_segment
from snap_agent.audio.payload_decoder import PayloadDecoder, PayloadFormat
from snap_agent.errors import ConfigError
from snap_agent.units import SAMPLE_RATE, Float32Array
from snap_exporter.data.augmentation.effect import Effect

PHONE_RATE = 8000


def encode_audio(
    samples: Float32Array, container: str, codec: str, rate: int, bit_rate: int = 0, **options: str
) -> bytes:
    encoded = io.BytesIO()
    with av.open(encoded, "w", container) as output:
        stream = cast(av.AudioStream, output.add_stream(codec, rate, options, layout="mono"))
        stream.codec_context.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(convert_to_pcm16(samples, rate)[None], "s16", "mono")
        frame.sample_rate = rate
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return encoded.getvalue()


def convert_to_pcm16(samples: Float32Array, rate: int) -> NDArray[np.int16]:
    resampled = soxr.resample(samples, SAMPLE_RATE, rate)
    scaled = np.rint(resampled / max(1.0, np.abs(resampled).max()) * 32767)
    return np.asarray(scaled, np.int16)


def convert_from_pcm16(pcm: NDArray[np.int16], rate: int) -> Float32Array:
    return cast(Float32Array, soxr.resample(convert_to_float32(pcm), rate, SAMPLE_RATE))


def create_codec_effect(
    container: str, name: str, rate: int, *bit_rates: int, **options: str
) -> Effect:
    """Return a round trip through the PyAV encoder `name`, at a random one of `bit_rates`."""

    def round_trip(samples: Float32Array, rng: Generator) -> Float32Array:
        bit_rate = int(rng.choice(bit_rates or [0]))
        return _decode_audio(encode_audio(samples, container, name, rate, bit_rate, **options))

    return round_trip


def apply_gsm(samples: Float32Array, rng: Generator) -> Float32Array:
    encoded = io.BytesIO()
    soundfile.write(
        encoded, convert_to_pcm16(samples, PHONE_RATE), PHONE_RATE, "GSM610", format="WAV"
    )
    return _decode_audio(encoded.getvalue())


def create_amr_effect(*modes: int) -> Effect:
    """Return an AMR-NB round trip at a random one of `modes`: 0 (4.75 kb/s) to 7 (12.2 kb/s).

    It runs sox, because no Python package has an encoder.
    """

    def round_trip(samples: Float32Array, rng: Generator) -> Float32Array:
        raw = f"-t s16 -r {PHONE_RATE} -c 1 -"
        pcm = convert_to_pcm16(samples, PHONE_RATE).tobytes()
        # sox decodes too, because FFmpeg leaves out the comfort noise in the pauses.
        decoded = _run_sox(
            f"-t amr-nb - {raw}", _run_sox(f"{raw} -t amr-nb -C {rng.choice(modes)} -", pcm)
        )
        return convert_from_pcm16(np.frombuffer(decoded, np.int16), PHONE_RATE)

    return round_trip


def apply_g729(samples: Float32Array, rng: Generator) -> Float32Array:
    decoder = PayloadDecoder(PayloadFormat.from_name("g729"))
    decoded = decoder.decode(b"".join(encode_g729_frames(convert_to_pcm16(samples, PHONE_RATE))))
    return cast(Float32Array, soxr.resample(decoded[:, 0], PHONE_RATE, SAMPLE_RATE))


def encode_g729_frames(pcm: NDArray[np.int16], enable_dtx: bool = False) -> list[bytes]:
    """Return one G.729 frame per 10 ms of `pcm`. Uses bcg729, as FFmpeg has no encoder."""
    library = _load_bcg729()
    encoder = ctypes.c_void_p(library.initBcg729EncoderChannel(enable_dtx))
    frame, length, frames = ctypes.create_string_buffer(10), ctypes.c_uint8(), []
    for pcm_frame in np.pad(pcm, (0, -len(pcm) % 80)).reshape(-1, 80):
        library.bcg729Encoder(encoder, pcm_frame.tobytes(), frame, ctypes.byref(length))
        frames.append(frame.raw[: length.value])
    library.closeBcg729EncoderChannel(encoder)
    return frames


@cache
def _load_bcg729() -> ctypes.CDLL:
    if not (name := find_library("bcg729")):
        raise ConfigError("G.729 needs the bcg729 library. Run: apt install libbcg729-0")
    library = ctypes.CDLL(name)
    library.initBcg729EncoderChannel.restype = ctypes.c_void_p
    return library


def require_amr() -> None:
    """Raise ConfigError if AMR encoding is unavailable, before any view is embedded."""
    create_amr_effect(7)(np.zeros(SAMPLE_RATE, np.float32), np.random.default_rng(0))


def _run_sox(arguments: str, content: bytes) -> bytes:
    if shutil.which("sox"):
        process = subprocess.run(
            ["sox", "-R", *arguments.split()], input=content, capture_output=True
        )
        if not process.returncode:
            return process.stdout
    raise ConfigError("AMR encoding requires sox with AMR-NB support. Run: apt install sox")


def _decode_audio(encoded: bytes) -> Float32Array:
    part = ContainerSegment(open_container(io.BytesIO(encoded), None))
    chunks = [chunk for chunk in decode_segment(part) if isinstance(chunk, AudioChunk)]
    samples = np.concatenate([chunk.samples[:, 0] for chunk in chunks])
    return cast(Float32Array, soxr.resample(samples, chunks[0].sample_rate, SAMPLE_RATE))
