"""Decodes the headerless audio payloads of RTP and other call feeds."""

from dataclasses import dataclass, replace
from typing import cast

import av
import numpy as np

from snap_agent.audio import depacketize
from snap_agent.audio.containers import RAW_FORMATS_BY_SUFFIX
from snap_agent.audio.decode import convert_to_float32, get_frame_samples
from snap_agent.audio.resample import check_format
from snap_agent.errors import InputError
from snap_agent.units import Float32Array

G729_SID_BYTES = 2  # Annex B's comfort noise frame, which is always the last in a packet


@dataclass(frozen=True, slots=True)
class _Codec:
    decoder: str
    sample_rate: int | None  # None where the codec does not fix it
    unit_bytes: int  # the smallest decodable size, per channel
    unit_samples: int = 1  # samples in that unit; 0 if variable
    split: depacketize.FrameSplitter | None = None  # for a decoder that takes one frame at a time
    option: tuple[str, int] | None = None


def _create_ilbc_codec(frame_bytes: int, frame_samples: int) -> _Codec:
    split = depacketize.create_fixed_splitter(frame_bytes)
    return _Codec("ilbc", 8000, frame_bytes, frame_samples, split, ("block_align", frame_bytes))


_CODECS = {
    **dict.fromkeys(["mulaw", "ulaw", "pcmu"], _Codec("pcm_mulaw", 8000, 1)),
    **dict.fromkeys(["alaw", "pcma"], _Codec("pcm_alaw", 8000, 1)),
    **dict.fromkeys(["l16", "s16be"], _Codec("pcm_s16be", None, 2)),
    "s16le": _Codec("pcm_s16le", None, 2),
    "g722": _Codec("g722", 16_000, 1, 2),
    "gsm": _Codec("gsm", 8000, 33, 160),
    "opus": _Codec("libopus", 48_000, 1, 0),
    **dict.fromkeys(["g729", "g729a", "g729b"], _Codec("g729", 8000, 10, 80)),
    **dict.fromkeys(
        ["g723", "g723.1"], _Codec("g723_1", 8000, 1, 0, depacketize.split_g723_frames)
    ),
    **{  # RFC 3551 packs from the lowest bit, and AAL2 from the highest
        name: _Codec(decoder, 8000, bits, 8, option=("bits_per_coded_sample", bits))
        for decoder, prefix, order in (("g726le", "", "le"), ("g726", "aal2-", "be"))
        for bits in (4, 2, 3, 5)
        for name in [f"{prefix}g726-{8 * bits}", *[f"{prefix}g726", f"g726{order}"] * (bits == 4)]
    },
    **dict.fromkeys(["ilbc", "ilbc30"], _create_ilbc_codec(50, 240)),
    "ilbc20": _create_ilbc_codec(38, 160),
    "speex": _Codec("speex", 8000, 1, 0),
    "amr": _Codec("amrnb", 8000, 1, 0, depacketize.create_amr_splitter(depacketize.AMR_BITS)),
    "amr-wb": _Codec(
        "amrwb", 16_000, 1, 0, depacketize.create_amr_splitter(depacketize.AMR_WB_BITS)
    ),
    "vox": _Codec("adpcm_ima_oki", 8000, 1, 2),
    **{  # Asterisk's slin, slin16 and so on
        suffix.replace(".sln", "slin"): _Codec("pcm_s16le", raw.sample_rate, 2)
        for suffix, raw in RAW_FORMATS_BY_SUFFIX.items()
        if suffix.startswith(".sln")
    },
}


@dataclass(frozen=True, slots=True)
class PayloadFormat:
    """A codec, with its sample rate in Hz and its channel count."""

    codec: _Codec
    sample_rate: int
    channels: int = 1

    @classmethod
    def from_name(
        cls, name: str, sample_rate: int | None = None, channels: int = 1
    ) -> "PayloadFormat":
        """Return the format of codec `name`. Raises InputError for an unsupported combination."""
        codec = _CODECS.get(name.lower())
        if codec is None:
            raise InputError(f"codec is {name[:40]!r}; use one of {', '.join(_CODECS)}")
        # G.722 and Opus decode at one rate whatever a session description calls them.
        has_variable_rate = codec.decoder.startswith(("pcm", "adpcm", "speex"))
        rate = (sample_rate if has_variable_rate else None) or codec.sample_rate
        if rate is None:
            raise InputError(f"codec {name} has no fixed sample rate; add one, as in &rate=16000")
        check_format(rate, channels)
        if channels > 1 + (codec.decoder == "libopus") and not codec.decoder.startswith("pcm"):
            raise InputError(f"codec {name} cannot carry {channels} channels")
        return cls(codec, rate, channels)

    @property
    def rtp_format(self) -> "PayloadFormat":
        """This format over RTP, where Asterisk's little-endian slin is big-endian L16."""
        is_slin = self.codec.decoder == "pcm_s16le" and self.codec.sample_rate
        return replace(self, codec=_CODECS["l16"]) if is_slin else self

    def resolve_frame_mode(self, payload: bytes) -> "PayloadFormat":
        """Return the iLBC mode, 20 or 30 ms, that fits the length of `payload`; else `self`."""
        if self.codec.decoder == "ilbc" and len(payload) % self.codec.unit_bytes:
            other = _CODECS["ilbc20" if self.codec is _CODECS["ilbc30"] else "ilbc30"]
            return self if len(payload) % other.unit_bytes else replace(self, codec=other)
        return self


class PayloadDecoder:
    """A stateful decoder for consecutive payloads of one stream."""

    def __init__(self, payload_format: PayloadFormat) -> None:
        self.format, codec = payload_format, payload_format.codec
        self._context = cast(av.AudioCodecContext, av.CodecContext.create(codec.decoder, "r"))
        self._context.sample_rate = payload_format.sample_rate
        self._context.layout = av.AudioLayout(f"{payload_format.channels}c")
        if codec.option:
            self._context.options = {codec.option[0]: str(codec.option[1])}
        self.codec_name = self._context.codec.canonical_name
        self.unit_bytes = codec.unit_bytes * (payload_format.channels if codec.unit_samples else 1)
        # If this is not 0, payloads can be concatenated and decoded together, which is faster.
        self.samples_per_byte = codec.unit_samples / self.unit_bytes
        self._remainder = b""

    def extract_speech_frames(self, payload: bytes) -> bytes:
        """Return the speech frames of one RTP payload. Raises InputError for a partial frame."""
        excess_bytes = len(payload) % self.unit_bytes
        if excess_bytes and (self.codec_name, excess_bytes) != ("g729", G729_SID_BYTES):
            raise InputError(f"the audio is not valid {self.codec_name}, or is encrypted")
        return payload[: len(payload) - excess_bytes]

    def decode(self, payload: bytes) -> Float32Array:
        """Return float32 [samples, channels]. A frame may span two payloads.

        Raises InputError if `payload` is not valid for the codec.
        """
        payload = self._remainder + payload
        if split := self.format.codec.split:
            packets, self._remainder = split(payload)
        else:
            size = len(payload) - len(payload) % self.unit_bytes
            packets, self._remainder = [payload[:size]], payload[size:]
        chunks = []
        try:
            for packet in packets:
                if packet is None:
                    chunks.append(np.zeros((self.format.sample_rate // 50, 1), np.float32))
                elif packet:  # an empty packet would signal end of stream to the decoder
                    chunks += map(get_frame_samples, self._context.decode(av.Packet(packet)))
        except av.FFmpegError as error:
            raise InputError(f"the audio is not valid {self.codec_name}") from error
        if not chunks:
            return np.empty((0, self.format.channels), np.float32)
        return convert_to_float32(np.concatenate(chunks))
