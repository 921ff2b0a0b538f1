"""The network parsers accept arbitrary input, and end every stream that they start."""

import json
import struct
from contextlib import closing, suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.support import create_call_registry, drain_queue, filter_by_type
from snap_agent import ConfigError, Gap, InputError, Start
from snap_agent.app.config.settings import Settings
from snap_agent.pipeline.items import Ended, Speech
from snap_agent.sources.network.audiosocket import AudioSocketSession
from snap_agent.sources.network.endpoint import Endpoint
from snap_agent.sources.network.rtp import RtpReceiver
from snap_agent.sources.network.websocket_protocol import WebSocketSession
from snap_agent.sources.rtp.packets import JitterBuffer, Packet, parse_packet

fuzz = settings(max_examples=300)
codecs = st.sampled_from(
    [
        "opus",
        "gsm",
        "g722",
        "mulaw",
        "amr",
        "amr-wb",
        "g723",
        "ilbc",
        "speex",
        "l16&rate=8000&channels=2",
    ]
)
payloads = st.binary(max_size=400)


def assert_every_stream_ended(registry):
    items = drain_queue(registry.context.work_queue)
    started = [start.origin for start in filter_by_type(items, Start)]
    assert sorted(started, key=str) == sorted(
        (ended.origin for ended in filter_by_type(items, Ended)), key=str
    )
    assert all(item.origin in started for item in filter_by_type(items, Gap | Speech))


rtp_headers = st.builds(
    lambda *fields: struct.pack("!BBHII", *fields),
    st.sampled_from([0x80, 0x80, 0x80, 0x81, 0x90, 0xA0, 0xBF]),
    st.sampled_from([0, 3, 8, 9, 10, 11, 13, 18, 96, 101, 200]),
    st.integers(0, 12) | st.integers(0, 2**16 - 1),
    st.integers(0, 2**32 - 1),
    st.integers(0, 1),
)


@pytest.mark.slow
@fuzz
@given(codecs, st.lists(payloads | st.builds(bytes.__add__, rtp_headers, payloads), max_size=40))
def test_rtp_accepts_any_datagrams(codec, datagrams):
    registry = create_call_registry()
    with closing(
        RtpReceiver(
            registry, Endpoint.parse_url(f"rtp://:1?codec={codec}", Settings().source_options)
        )
    ) as receiver:
        for datagram in datagrams:
            receiver.datagram_received(datagram, ("127.0.0.1", 2))
    assert_every_stream_ended(registry)


frames = st.builds(
    lambda frame_type, payload: struct.pack("!BH", frame_type, len(payload)) + payload,
    st.sampled_from([0, 1, 3, 0x10, 0x10, 0x12, 0x15, 0x18, 0xFF]),
    payloads,
)


@pytest.mark.slow
@fuzz
@given(st.none() | codecs, st.lists(frames | st.binary(max_size=4), max_size=20))
def test_audiosocket_accepts_any_bytes(codec, chunks):
    registry = create_call_registry()
    endpoint = Endpoint.parse_url(
        f"audiosocket://:1{f'?codec={codec}' if codec else ''}", Settings().source_options
    )
    with closing(AudioSocketSession(registry, endpoint)) as session, suppress(InputError):
        for chunk in b"\x01\x00\x10" + bytes(16), *chunks:
            session.receive_bytes(chunk)
    assert_every_stream_ended(registry)


scalars = st.none() | st.integers() | st.floats() | st.floats().map(str) | st.text(max_size=5)
media = st.fixed_dictionaries(
    {"payload": st.sampled_from(["", "AAAA", "/w==", "?"])},
    optional={"track": st.sampled_from("abc"), "chunk": scalars, "timestamp": scalars},
)
media_formats = st.fixed_dictionaries({}, optional={"sampleRate": scalars, "channels": scalars})
messages = st.one_of(
    payloads,
    st.text(max_size=20),
    st.sampled_from(["ulaw", "opus", "slin44", "?"]).map("MEDIA_START format:{}".format),
    media.map(lambda fields: json.dumps({"event": "media", "media": fields})),
    media_formats.map(
        lambda fields: json.dumps({"event": "start", "start": {"mediaFormat": fields}})
    ),
)


@pytest.mark.slow
@fuzz
@given(st.lists(messages, max_size=20))
def test_websocket_accepts_any_messages(sent_messages):
    registry = create_call_registry()
    with closing(WebSocketSession(registry, "ws", None, None, lambda call: None)) as session:
        for message in "MEDIA_START format:ulaw", *sent_messages:
            with suppress(InputError):
                session.receive_message(message)
    assert_every_stream_ended(registry)


def test_rtp_header_extension_and_padding():
    datagram = bytes.fromhex("b1 88 0001 00000002 00000003 aaaaaaaa bede0001 bbbbbbbb 4142 0002")
    assert parse_packet(datagram) == Packet(8, 1, 2, 3, b"AB")


@given(st.integers(0, 2**16 - 1), st.lists(st.floats(0, 8), min_size=60, max_size=60), st.data())
def test_jitter_buffer_restores_order_and_marks_losses(first_sequence, delays, data):
    lost = data.draw(st.sets(st.integers(1, 58), max_size=10))
    received = [index for index in range(60) if index not in lost]
    jitter_buffer, released = JitterBuffer(), []
    for number in sorted(received, key=lambda index: index + delays[index]):
        released += jitter_buffer.push(Packet(0, (first_sequence + number) % 2**16, number, 0, b""))
    actual = [(packet.timestamp, missing) for packet, missing in released + jitter_buffer.flush()]
    assert actual == [
        (number, number - previous - 1) for previous, number in pairwise([-1, *received])
    ]


@pytest.mark.parametrize(
    ("source", "options", "expected_message"),
    [
        ("rtp://0.0.0.0:5004", {}, "--allow"),
        ("rtp://0.0.0.0:5004", {"token": "x" * 16}, "--allow"),
        ("ws://[::]:8080", {}, "set a token"),
        ("rtp://:5004?codec=silk", {}, "use one of"),
        ("rtp://:5004?codec=l16", {}, "rate"),
        ("rtp://:5004?codek=opus", {}, "unknown option codek"),
        ("rtp://127.0.0.1", {}, "no port"),
        ("rtp://:5004", {"allow": ("office",)}, "allow"),
    ],
)
def test_unsafe_or_ambiguous_endpoint_is_rejected(source, options, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        Endpoint.parse_url(source, Settings(**options).source_options)


def test_endpoint_without_a_host_is_loopback():
    assert Endpoint.parse_url("ws://:8080", Settings().source_options).host == "127.0.0.1"
