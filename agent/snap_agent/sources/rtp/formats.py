"""Maps RTP payload types to codecs: static types, encoding names, and detection from payloads."""

from collections.abc import Callable
from itertools import pairwise

from snap_agent.audio.depacketize import AMR_BITS, AMR_WB_BITS, create_amr_splitter
from snap_agent.audio.payload_decoder import PayloadFormat
from snap_agent.errors import ConfigError, InputError
from snap_agent.sources.rtp.packets import Packet, subtract_wrapped

STATIC_PAYLOAD_FORMATS = {  # RFC 3551, and RFC 1890's G.721
    0: PayloadFormat.from_name("mulaw"),
    2: PayloadFormat.from_name("g726-32"),
    3: PayloadFormat.from_name("gsm"),
    4: PayloadFormat.from_name("g723"),
    8: PayloadFormat.from_name("alaw"),
    9: PayloadFormat.from_name("g722"),
    10: PayloadFormat.from_name("l16", 44_100, 2),
    11: PayloadFormat.from_name("l16", 44_100),
    18: PayloadFormat.from_name("g729"),
}
FIRST_DYNAMIC_TYPE, MAX_PAYLOAD_TYPE = 96, 127
REDUNDANCY_ENCODING = "red"  # RFC 2198
NON_AUDIO_ENCODINGS = ("telephone-event", "tone", "cn", "rtx", "ulpfec", "flexfec", "parityfec")
MIN_DETECTION_PACKETS = 10
MIN_CONSISTENT_FRACTION = 0.9  # of timestamp steps; random Opus TOC bytes give under 0.6
# RFC 6716, 3.1: ticks of one frame at 48 kHz, by the configuration number in the TOC byte.
OPUS_FRAME_TICKS = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4
OPUS_PACKET_TICKS = range(480, 5761)  # 10 to 120 ms


class UnknownPayloadTypeError(InputError):
    """Neither SDP nor the user names the payload type, so its codec may be detected."""


def get_encoding_name(encoding: str) -> str:
    """Return the lowercase name in an rtpmap value: "opus" for "OPUS/48000/2"."""
    return encoding.partition("/")[0].lower()


def parse_encoding(encoding: str) -> PayloadFormat | None:
    """Return the format of `encoding`, NAME[/RATE[/CHANNELS]], or None if it is not audio.

    Raises InputError if there is no decoder for it.
    """
    name, parameters = get_encoding_name(encoding), encoding.split("/")[1:]
    if name in NON_AUDIO_ENCODINGS:
        return None
    numbers = [int(parameter) for parameter in parameters if parameter.isdecimal()]
    sample_rate = numbers[0] if numbers else None
    # RFC 7587 describes all Opus as stereo, but a call's stream holds one party.
    channel_count = numbers[1] if len(numbers) > 1 and name != "opus" else 1
    return PayloadFormat.from_name(name, sample_rate, channel_count).rtp_format


def parse_codec_option(text: str | None) -> dict[int, str]:
    """Return the encodings, by payload type, that the `rtp_codec` setting names.

    `text` is a comma-separated list of [TYPE=]NAME[/RATE[/CHANNELS]]. An entry without TYPE
    applies to every dynamic type that no other entry names. Raises ConfigError for a bad entry.
    """
    defaults: dict[int, str] = {}
    encodings: dict[int, str] = {}
    for entry in text.split(",") if text else []:
        number, has_number, encoding = (part.strip() for part in entry.rpartition("="))
        try:
            if has_number and not (number.isdecimal() and int(number) <= MAX_PAYLOAD_TYPE):
                raise InputError(f"the payload type must be from 0 to {MAX_PAYLOAD_TYPE}")
            if not all(part.isdecimal() for part in encoding.split("/")[1:]):
                raise InputError("the rate and the channel count must be integers")
            if get_encoding_name(encoding) != REDUNDANCY_ENCODING:
                parse_encoding(encoding)
        except (InputError, ValueError) as error:
            raise ConfigError(
                f"rtp_codec has the entry {entry!r}; expected [TYPE=]NAME[/RATE[/CHANNELS]], "
                f"as in opus or 97=l16/16000: {error}."
            ) from error
        if has_number:
            encodings[int(number)] = encoding
        else:
            defaults = dict.fromkeys(range(FIRST_DYNAMIC_TYPE, MAX_PAYLOAD_TYPE + 1), encoding)
    return defaults | encodings


def detect_payload_format(packets: list[Packet]) -> PayloadFormat | None:
    """Return the codec whose framing explains the timestamps of `packets`, or None.

    Opus, AMR and AMR-WB payloads state their own duration, which the timestamps must match.
    """
    if len(packets) < MIN_DETECTION_PACKETS:
        return None
    steps = [subtract_wrapped(b.timestamp, a.timestamp, 32) for a, b in pairwise(packets)]
    for name, count_ticks in _TICK_COUNTERS.items():
        durations = (count_ticks(packet.payload) for packet in packets)
        # Loss and discontinuous transmission make a step a multiple of the duration.
        consistent_count = sum(
            0 < duration <= step and step % duration == 0
            for duration, step in zip(durations, steps, strict=False)
        )
        if consistent_count >= MIN_CONSISTENT_FRACTION * len(steps):
            return PayloadFormat.from_name(name)
    return None


def _count_opus_ticks(payload: bytes) -> int:
    """Return the duration that the TOC byte states, or 0 if `payload` is not plausible Opus."""
    frame_count = (1, 2, 2, int.from_bytes(payload[1:2]) & 0x3F)[payload[0] & 3]
    ticks = frame_count * OPUS_FRAME_TICKS[payload[0] >> 3]
    # Linear PCM has at least one byte per tick, and its silence is a valid TOC byte.
    return ticks if ticks in OPUS_PACKET_TICKS and len(payload) < ticks else 0


def _create_amr_tick_counter(
    frame_bits: tuple[int, ...], frame_ticks: int
) -> Callable[[bytes], int]:
    split_frames = create_amr_splitter(frame_bits)

    def count_ticks(payload: bytes) -> int:
        try:
            return frame_ticks * len(split_frames(payload)[0])
        except InputError:
            return 0

    return count_ticks


_TICK_COUNTERS = {  # AMR first: its lengths are a stricter check than Opus's TOC byte
    "amr": _create_amr_tick_counter(AMR_BITS, 160),
    "amr-wb": _create_amr_tick_counter(AMR_WB_BITS, 320),
    "opus": _count_opus_ticks,
}
