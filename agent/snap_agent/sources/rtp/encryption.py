"""Distinguishes SRTP from RTP by the payloads, because their headers are identical."""

from itertools import pairwise

import numpy as np

from snap_agent.audio.payload_decoder import PayloadDecoder
from snap_agent.sources.rtp.packets import Packet, subtract_wrapped

MIN_SAMPLE_BYTES = 1500
# Chi-squared over 256 byte values: 255 +- 23 for ciphertext, far more for these codecs' audio.
MAX_CIPHERTEXT_CHI_SQUARED, NON_UNIFORM_CODECS = 400, ("pcm", "adpcm_g722")
MAX_OPUS_TOC_VALUES = 12  # an Opus packet's first byte encodes its mode, which seldom changes
AUTHENTICATION_TAG_BYTES = (4, 10, 16)


def detect_encryption(packets: list[Packet], decoder: PayloadDecoder, clock_rate: int) -> bool:
    """Return whether `packets`, consecutive and with non-empty payloads, look like SRTP."""
    if decoder.codec_name == "opus":  # its bytes are uniformly distributed even in plaintext
        return len({packet.payload[0] for packet in packets}) > MAX_OPUS_TOC_VALUES
    if ticks_per_byte := decoder.samples_per_byte * clock_rate / decoder.format.sample_rate:
        excess_bytes = [
            round(len(a.payload) - subtract_wrapped(b.timestamp, a.timestamp, 32) / ticks_per_byte)
            for a, b in pairwise(packets)
        ]
        majority = len(excess_bytes) / 2 + 1
        if any(excess_bytes.count(size) > majority for size in AUTHENTICATION_TAG_BYTES):
            return True
    content = np.frombuffer(b"".join(packet.payload for packet in packets), np.uint8)
    if len(content) < MIN_SAMPLE_BYTES or not decoder.codec_name.startswith(NON_UNIFORM_CODECS):
        return False
    counts = np.bincount(content, minlength=256)
    return bool(256 * counts.var() / counts.mean() < MAX_CIPHERTEXT_CHI_SQUARED)
