"""Splits RTP payloads into the codec frames that FFmpeg decodes."""

from collections.abc import Callable, Sequence

from snap_agent.errors import InputError

# Takes a payload. Returns its frames, with None for a silent one, and the remaining bytes.
FrameSplitter = Callable[[bytes], tuple[list[bytes | None], bytes]]

G723_FRAME_BYTES = (24, 20, 4, 1)  # by the two lowest bits of the first byte
# By frame type (RFC 4867). The last is comfort noise, and types 14 and 15 have no bits.
AMR_BITS = (95, 103, 118, 134, 148, 159, 204, 244, 39)
AMR_WB_BITS = (132, 177, 253, 285, 317, 365, 397, 461, 477, 40)
FIRST_EMPTY_AMR_TYPE = 14
MAX_AMR_FRAMES = 50


def create_fixed_splitter(frame_bytes: int) -> FrameSplitter:
    """Return a splitter for frames of `frame_bytes` bytes."""

    def split_frames(payload: bytes) -> tuple[list[bytes | None], bytes]:
        end = len(payload) - len(payload) % frame_bytes
        offsets = range(0, end, frame_bytes)
        return [payload[offset : offset + frame_bytes] for offset in offsets], payload[end:]

    return split_frames


def split_g723_frames(payload: bytes) -> tuple[list[bytes | None], bytes]:
    """Return the complete G.723.1 frames of `payload`, and the remaining bytes."""
    frames: list[bytes | None] = []
    offset = 0
    while offset < len(payload):
        if (end := offset + G723_FRAME_BYTES[payload[offset] & 3]) > len(payload):
            break
        frames.append(payload[offset:end])
        offset = end
    return frames, payload[offset:]


def create_amr_splitter(frame_bits: Sequence[int]) -> FrameSplitter:
    """Return a splitter for AMR, which raises InputError for an invalid payload.

    It accepts octet-aligned and bandwidth-efficient mode: only one fits a payload's length.
    """

    def split_frames(payload: bytes) -> tuple[list[bytes | None], bytes]:
        bits = f"{int.from_bytes(payload):0{8 * len(payload)}b}"
        for is_aligned in True, False:
            if frames := _parse_amr_frames(bits, frame_bits, is_aligned):
                return frames, b""
        raise InputError("the audio is not valid AMR, or is encrypted")

    return split_frames


def _parse_amr_frames(bits: str, frame_bits: Sequence[int], is_aligned: bool) -> list[bytes | None]:
    """Return the frames in storage format, or [] if `bits` is not valid in this mode."""
    frame_types: list[int] = []
    offset, has_more = 4, True
    while has_more:
        if is_aligned and "1" in bits[offset : (offset := offset + -offset % 8)]:
            return []
        entry, offset = bits[offset : offset + 6], offset + 6
        if len(entry) < 6 or len(frame_types) == MAX_AMR_FRAMES:
            return []
        has_more = entry[0] == "1"
        frame_types.append(int(entry[1:5], 2))
    frames: list[bytes | None] = []
    for frame_type in frame_types:
        if len(frame_bits) <= frame_type < FIRST_EMPTY_AMR_TYPE:
            return []
        length = frame_bits[frame_type] if frame_type < FIRST_EMPTY_AMR_TYPE else 0
        offset += is_aligned * (-offset % 8)
        size = (length + 7) // 8
        body = int(bits[offset : offset + length].ljust(8 * size, "0") or "0", 2).to_bytes(size)
        is_speech = frame_type < len(frame_bits) - 1  # FFmpeg does not decode comfort noise
        frames.append(bytes([frame_type << 3 | 4]) + body if is_speech else None)
        offset += length
    return frames if 0 <= len(bits) - offset < 8 else []
