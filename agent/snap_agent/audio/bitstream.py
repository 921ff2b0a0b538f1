"""Decodes headerless files of a telephony codec's frames."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from snap_agent.audio.containers import RawFormat
from snap_agent.audio.decode import AudioChunk
from snap_agent.audio.payload_decoder import PayloadDecoder, PayloadFormat

BITSTREAM_ENCODINGS = ("g723", "g726", "g726be", "g726le", "g729", "ilbc", "vox")
READ_BYTES = 2000
PROBE_BYTES, MAX_SILENT_BYTES = 15_000, 1 << 22
G726_UNIT_BYTES = 15  # whole samples at every bit rate
_G726_PREFIXES = {"g726": ("", "aal2-"), "g726le": ("",), "g726be": ("aal2-",)}


@dataclass(frozen=True, slots=True)
class RawBitstream:
    read: Callable[[int], bytes]
    raw: RawFormat


def decode_bitstream(bitstream: RawBitstream) -> Iterator[AudioChunk]:
    """Yield the audio of `bitstream`. Raises InputError if it is not valid for its codec."""
    chunks: Iterator[bytes] = iter(partial(bitstream.read, READ_BYTES), b"")
    name: str = bitstream.raw.encoding
    if name in _G726_PREFIXES:
        leading_chunks, probe = _read_past_silence(chunks)
        names = [
            f"{prefix}g726-{kbps}" for prefix in _G726_PREFIXES[name] for kbps in (32, 16, 24, 40)
        ]
        name, chunks = min(names, key=partial(_measure_noise, probe)), chain(leading_chunks, chunks)
    decoder = PayloadDecoder(
        PayloadFormat.from_name(name, bitstream.raw.sample_rate, bitstream.raw.channels)
    )
    for chunk in chunks:
        if len(samples := decoder.decode(chunk)):
            yield AudioChunk(0, decoder.codec_name, samples, decoder.format.sample_rate)


def _read_past_silence(chunks: Iterator[bytes]) -> tuple[list[bytes], bytes]:
    """Return the chunks read, and their last PROBE_BYTES, which are not all silence."""
    leading_chunks, non_silent_bytes = [], 0
    for chunk in chunks:
        leading_chunks.append(chunk)
        non_silent_bytes += len(chunk) * (len(set(chunk)) > 2)
        if non_silent_bytes >= PROBE_BYTES or len(leading_chunks) * READ_BYTES > MAX_SILENT_BYTES:
            break
    content = b"".join(leading_chunks)
    offset = max(0, len(content) - PROBE_BYTES)
    return leading_chunks, content[offset - offset % G726_UNIT_BYTES :]


def _measure_noise(content: bytes, name: str) -> float:
    """Return the mean log magnitude of `content` decoded as codec `name`.

    A G.726 file states neither its bit rate nor its bit order, and a wrong one adds noise.
    """
    samples = PayloadDecoder(PayloadFormat.from_name(name)).decode(content)[:, 0]
    frames = np.pad(samples, (0, 256 - len(samples) % 256)).reshape(-1, 256)
    return float(np.log(np.abs(np.fft.rfft(frames * np.hanning(256))) + 1e-3).mean())
