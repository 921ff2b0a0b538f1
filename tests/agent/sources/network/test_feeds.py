"""Irregular but real sender behaviour, fed to the protocol parsers without sockets."""

import base64
import json
import struct
from contextlib import closing
from http import HTTPStatus
from urllib.parse import parse_qsl

import numpy as np
import pytest
from websockets.datastructures import Headers
from websockets.http11 import Request

from helpers.support import (
    AUDIOSOCKET_ID,
    build_rtp_packet,
    concatenate_speech,
    create_call_registry,
    drain_queue,
    encode_pcm16,
    filter_by_type,
    get_error_messages,
    split_chunks,
)
from snap_agent import ConfigError, Error, Gap, InputError, Start
from snap_agent.app.config.settings import Settings
from snap_agent.pipeline.items import Ended
from snap_agent.sources.network.audiosocket import AudioSocketSession
from snap_agent.sources.network.endpoint import Endpoint
from snap_agent.sources.network.format_options import FormatOptions
from snap_agent.sources.network.rtp import RtpReceiver
from snap_agent.sources.network.websocket_auth import check_authorization
from snap_agent.sources.network.websocket_protocol import WebSocketSession
from snap_agent.sources.schemes import Inputs

OPTIONS = Settings().source_options
SILENCE = b"\xff" * 160  # 20 ms of mu-law


def receive_rtp(datagrams, query="", options=OPTIONS):
    registry, endpoint = create_call_registry(), Endpoint.parse_url(f"rtp://:1{query}", options)
    with closing(RtpReceiver(registry, endpoint)) as receiver:
        for datagram in datagrams:
            receiver.datagram_received(datagram, ("127.0.0.1", 2))
    return drain_queue(registry.context.work_queue)


def build_regular_packets(payloads, payload_type=0, ticks_per_packet=160):
    return [
        build_rtp_packet(index, ticks_per_packet * index, payload, payload_type)
        for index, payload in enumerate(payloads)
    ]


def restart_at_90(index):
    return index - 90 * (index >= 90)


# Each maps a packet's index and payload to the arguments of the packets that are sent for it.
IRREGULAR_SENDERS = {
    "timestamp jitter": lambda index, payload: [(index, 160 * index + index % 2 * 8, payload)],
    "sequence reset": lambda index, payload: [(restart_at_90(index), 160 * index, payload)],
    "sequence and timestamp reset": lambda index, payload: [
        (restart_at_90(index), 160 * restart_at_90(index), payload)
    ],
    "interleaved DTMF": lambda index, payload: [
        (2 * index, 160 * index, payload),
        (2 * index + 1, 0, bytes(8), 101),
    ],
}


@pytest.mark.parametrize("name", IRREGULAR_SENDERS)
def test_rtp_timestamp_jitter_and_sequence_reset_preserve_audio(mulaw, name):
    items = receive_rtp(
        build_rtp_packet(*arguments)
        for index, payload in enumerate(mulaw)
        for arguments in IRREGULAR_SENDERS[name](index, payload)
    )
    assert not filter_by_type(items, Gap | Error)
    expected_items = receive_rtp(build_regular_packets(mulaw))
    np.testing.assert_array_equal(concatenate_speech(items), concatenate_speech(expected_items))


def test_slin_over_rtp_is_big_endian(synthetic):
    pcm = np.frombuffer(encode_pcm16(synthetic[:64_000]), "<i2").astype(">i2").tobytes()
    packets = build_regular_packets(split_chunks(pcm, 640), 118, 320)
    actual, expected = (
        concatenate_speech(receive_rtp(packets, f"?codec={codec}"))
        for codec in ("slin16", "l16&rate=16000")
    )
    assert len(expected)
    np.testing.assert_array_equal(actual, expected)


def test_rtp_url_must_give_the_rate_of_l16():
    with pytest.raises(ConfigError, match="rate="):
        Endpoint.parse_url("rtp://:1?codec=l16", OPTIONS)


def test_spurious_ssrcs_do_not_evict_a_call(mulaw):
    def build_spurious_packets(first_ssrc):
        return [
            build_rtp_packet(sequence, 0, bytes(160), 0, ssrc)
            for ssrc in range(first_ssrc, first_ssrc + 300)
            for sequence in (1, 2)
        ]

    call = build_regular_packets(mulaw)
    items = receive_rtp(
        [*build_spurious_packets(10), *call[:5], *build_spurious_packets(400), *call[5:]]
    )
    np.testing.assert_array_equal(concatenate_speech(items), concatenate_speech(receive_rtp(call)))


def test_call_beyond_max_streams_gives_an_error():
    packets = [
        build_rtp_packet(index, 160 * index, SILENCE, 0, ssrc)
        for ssrc in range(OPTIONS.max_streams + 1)
        for index in range(30)
    ]
    [message] = get_error_messages(receive_rtp(packets))
    assert "max_streams" in message


def test_encrypted_stream_gives_an_error_and_no_verdict():
    rng = np.random.default_rng(0)
    [error] = receive_rtp(build_regular_packets([rng.bytes(170) for _ in range(250)]))
    assert "encrypted" in error.message


def test_sender_outside_allow_list_is_reported_once(mulaw):
    options = Settings(allow=("127.0.0.2",)).source_options
    items = receive_rtp(build_regular_packets(mulaw), options=options)
    assert get_error_messages(items) == [
        "127.0.0.1 was refused: its address is not on the allow list"
    ]


def test_silence_after_a_lost_packet_is_not_a_gap(mulaw):
    items = receive_rtp(
        build_rtp_packet(index + (index >= 100), 160 * index + 80_000 * (index >= 100), payload)
        for index, payload in enumerate(mulaw)
    )
    assert get_gap_spans(items) == [(2, 2.02)]
    assert filter_by_type(items, Ended)[0].lost_packets == 1


def get_gap_spans(items):
    return [(gap.start_s, gap.end_s) for gap in filter_by_type(items, Gap)]


def receive_websocket(messages, query="", call_id=None):
    registry, options = create_call_registry(), FormatOptions.parse_query(dict(parse_qsl(query)))
    with closing(WebSocketSession(registry, "ws", options, call_id, lambda call: None)) as session:
        for message in messages:
            session.receive_message(message if isinstance(message, bytes) else json.dumps(message))
    return drain_queue(registry.context.work_queue)


def build_media(payload=SILENCE, **fields):
    return {"event": "media", "media": {"payload": base64.b64encode(payload).decode(), **fields}}


def test_out_of_order_chunks_are_reordered(mulaw):
    def receive_in_order(indices):
        messages = [
            build_media(mulaw[index], chunk=str(index + 1), timestamp=str(20 * index))
            for index in indices
        ]
        return receive_websocket(messages, "codec=mulaw")

    items = receive_in_order(
        [0, *(index + 1 if index % 2 else index - 1 for index in range(1, 249))]
    )
    assert not filter_by_type(items, Gap)
    expected_items = receive_in_order(range(249))
    np.testing.assert_array_equal(concatenate_speech(items), concatenate_speech(expected_items))


TIMESTAMP_STYLES = {
    "absent": lambda index: None,
    "from the start": lambda index: 20 * index,
    "always zero": lambda index: 0,
    "in seconds": lambda index: index / 50,
    "from the epoch": lambda index: 1_800_000_000_000 + 20 * index,
}


@pytest.mark.parametrize("first_chunk", [0, 1, 500])
@pytest.mark.parametrize("style", TIMESTAMP_STYLES)
def test_lost_chunks_give_a_gap(style, first_chunk):
    messages = [
        build_media(chunk=first_chunk + index, timestamp=TIMESTAMP_STYLES[style](index))
        for index in [*range(50), *range(100, 200), 210]
    ]
    items = receive_websocket(messages, "codec=mulaw")
    assert get_gap_spans(items) == [(1, 2), (4, 4.2)]
    assert filter_by_type(items, Ended)[0].lost_samples == 19_200


def test_implausible_chunk_jump_is_a_loss_of_unknown_length():
    items = receive_websocket([build_media(chunk=1), build_media(chunk=2**62)], "codec=mulaw")
    assert get_gap_spans(items) == [(0.02, 0.02)]


@pytest.mark.parametrize(
    "chunks",
    [
        pytest.param([2, 1, *range(3, 40)], id="swapped at the start"),
        pytest.param([*range(1, 30), 5, *range(30, 60)], id="late duplicate"),
        pytest.param([*range(1, 30), *range(1, 30)], id="counter reset"),
        pytest.param([1] * 30, id="constant"),
    ],
)
def test_irregular_chunk_numbers_lose_no_audio(chunks):
    items = receive_websocket([build_media(chunk=chunk) for chunk in chunks], "codec=mulaw")
    assert not filter_by_type(items, Gap)
    assert filter_by_type(items, Ended)[0].audio_samples == 320 * len(chunks)


def test_tracks_that_share_a_chunk_counter_have_no_gap():
    tracks = ["inbound", "outbound"] * 50
    messages = [build_media(chunk=chunk, track=track) for chunk, track in enumerate(tracks, 1)]
    items = receive_websocket(messages, "codec=mulaw")
    assert not filter_by_type(items, Gap)
    assert [end.audio_samples for end in filter_by_type(items, Ended)] == [16_000] * 2


def receive_start_message(start, query=""):
    """Return the `Start` event of a connection that sends `start` and one chunk."""
    items = receive_websocket([{"event": "start", "start": start}, build_media(bytes(320))], query)
    return filter_by_type(items, Start)[0]


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (
            {"call_control_id": "c", "media_format": {"encoding": "PCMA", "sample_rate": 8000}},
            ("pcm_alaw", 8000),
        ),
        (
            {"call_sid": "c", "media_format": {"encoding": "raw", "sample_rate": "16000"}},
            ("pcm_s16le", 16_000),
        ),
        (
            {"call_sid": "c", "media_format": {"encoding": "audio/x-mulaw;rate=8000"}},
            ("pcm_mulaw", 8000),
        ),
        (
            {"callId": "c", "mediaFormat": {"encoding": "audio/x-mulaw", "sampleRate": 8000}},
            ("pcm_mulaw", 8000),
        ),
    ],
)
def test_start_message_of_each_vendor(start, expected):
    actual = receive_start_message(start)
    assert (actual.origin.call_id, actual.codec, actual.sample_rate) == ("c", *expected)


L16_FORMATS = [
    {"encoding": "audio/x-l16", "sampleRate": 16_000},
    {"encoding": "L16", "sample_rate": "16000"},
    {"encoding": "audio/x-l16;rate=16000"},
    {"encoding": "audio/L16; channels=1; rate=16000"},
]


@pytest.mark.parametrize("media_format", [*L16_FORMATS, {"sampleRate": 16_000}])
@pytest.mark.parametrize(
    ("query", "codec"),
    [
        ("codec=s16le", "pcm_s16le"),
        ("codec=l16", "pcm_s16be"),
        ("codec=slin", "pcm_s16le"),
        ("codec=s16be&rate=8000", "pcm_s16be"),
    ],
)
def test_url_gives_byte_order_and_start_message_gives_rate(media_format, query, codec):
    actual = receive_start_message({"mediaFormat": media_format}, query)
    assert (actual.codec, actual.sample_rate) == (codec, 16_000)


@pytest.mark.parametrize("media_format", L16_FORMATS)
@pytest.mark.parametrize("query", ["", "codec=mulaw"])
def test_l16_without_byte_order_gives_an_error_with_its_rate(media_format, query):
    with pytest.raises(InputError, match=r"16000 Hz.*\?codec=s16le") as error:
        receive_start_message({"mediaFormat": media_format}, query)
    assert "8000" not in str(error.value)


@pytest.mark.parametrize("encoding", ["", "audio/x-l16", "slin"])
def test_format_is_never_assumed(encoding):
    start = {"mediaFormat": {"encoding": encoding}}
    with pytest.raises(InputError, match=r"codec=|rate="):
        receive_start_message(start)
    with pytest.raises(InputError, match="rate="):
        receive_start_message(start, "codec=s16le")
    actual = receive_start_message(start, "codec=s16le&rate=24000")
    assert (actual.codec, actual.sample_rate) == ("pcm_s16le", 24_000)


def test_second_start_message_changes_the_rate():
    messages = [
        {"event": "MEDIA_START", "format": "slin"},
        bytes(16_000),
        {"event": "MEDIA_START", "format": "slin16"},
        bytes(32_000),
    ]
    assert filter_by_type(receive_websocket(messages), Ended)[0].audio_samples == 32_000


@pytest.mark.parametrize(
    ("query", "message_type", "expected"),
    [
        ("", 0x10, ("pcm_s16le", 8000)),
        ("?codec=s16be", 0x12, ("pcm_s16be", 16_000)),
        ("?codec=s16le&rate=8000", 0x12, ("pcm_s16le", 16_000)),
        ("?codec=s16le&rate=16000", 0x10, ("pcm_s16le", 16_000)),
        ("?codec=slin16", 0x10, ("pcm_s16le", 16_000)),
        ("?codec=alaw", 0x10, ("pcm_alaw", 8000)),
    ],
)
def test_audiosocket_rate_comes_from_message_type_unless_generic(query, message_type, expected):
    registry = create_call_registry()
    endpoint = Endpoint.parse_url(f"audiosocket://:1{query}", OPTIONS)
    with closing(AudioSocketSession(registry, endpoint)) as session:
        session.receive_bytes(AUDIOSOCKET_ID + struct.pack("!BH", message_type, 320) + bytes(320))
    [start] = filter_by_type(drain_queue(registry.context.work_queue), Start)
    assert (start.codec, start.sample_rate) == expected


def test_call_id_in_url_overrides_the_feed():
    start_message = {"event": "MEDIA_START", "channel_id": "from-feed", "format": "ulaw"}
    items = receive_websocket([start_message, bytes(160)], call_id="from-url")
    assert filter_by_type(items, Start)[0].origin.call_id == "from-url"


@pytest.mark.parametrize(
    ("headers", "is_allowed"),
    [
        ({"Host": "127.0.0.1:80", "Origin": "ws://127.0.0.1:80"}, True),
        ({"Host": "127.0.0.1:80", "Origin": "http://127.0.0.1:80"}, True),
        ({"Host": "127.0.0.1:80", "Origin": "http://127.0.0.1:81"}, False),
        ({"Host": "127.0.0.1:80", "Origin": "null"}, False),
        ({"Host": "rebound.example:80", "Origin": "http://rebound.example:80"}, False),
        ({"Host": "127.0.0.1:80", "X-Forwarded-For": "192.0.2.1"}, False),
    ],
)
def test_pbx_is_allowed_but_not_a_web_page_or_proxy(headers, is_allowed):
    rejection = check_authorization(Request("/", Headers(headers)), None)
    assert rejection is None if is_allowed else rejection[0] == HTTPStatus.FORBIDDEN


def test_proxy_is_allowed_with_the_token():
    assert check_authorization(Request("/secret", Headers({"Via": "1.1 caddy"})), "secret") is None


@pytest.mark.parametrize("source", ["ws://:1/hunter2", "ws://a:hunter2@:1", "wss://:1/hunter2"])
def test_secret_in_source_url_is_rejected_and_redacted(source):
    with pytest.raises(ConfigError) as error:
        Inputs([source], OPTIONS)
    assert "hunter2" not in str(error.value)
