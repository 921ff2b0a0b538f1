"""Network feeds, sent by real peers on loopback."""

import base64
import json
import socket
import struct
import subprocess
import threading
import uuid
from contextlib import ExitStack

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from helpers.live import InProcessAgent
from helpers.support import (
    AUDIOSOCKET_ID,
    TIMEOUT_S,
    Daemon,
    build_audiosocket_audio,
    build_rtp_packet,
    create_call_registry,
    drain_queue,
    encode_pcm16,
    filter_by_type,
    find_executable,
    find_free_port,
    run_ffmpeg,
    split_chunks,
    wait_until,
    write_wav,
)
from snap_agent import Detector
from snap_agent.audio.reader import read_mono
from snap_agent.pipeline import work_queue
from snap_agent.pipeline.items import Ended, Speech, Unscored
from snap_agent.sources import live_call
from snap_agent.sources.schemes import Inputs

CALL_ID = uuid.UUID(int=7)
TOKEN = "a-long-enough-secret"


@pytest.fixture(scope="module")
def clip(loud):
    """4 s of speech on which the stub model alerts."""
    return loud[:64_000]


@pytest.fixture(scope="module")
def clip_wav(clip, tmp_path_factory):
    return write_wav(tmp_path_factory.mktemp("network") / "clip.wav", clip)


@pytest.fixture(scope="module")
def assert_matches_file(stub_model_path):
    """Checks that a live stream delivered a file's samples, and got the file's result."""
    file_detector = Detector(stub_model_path, provider="cpu")

    def assert_stream_matches(agent, summary, file):
        [expected] = file_detector.score_file(file)
        assert summary["verdict"] == expected.verdict
        assert summary["audio_s"] == pytest.approx(expected.audio_s, abs=0.1)
        assert summary["scored_s"] == pytest.approx(expected.scored_s, abs=0.1)
        actual_samples, expected_samples = agent.get_audio(summary["stream"]), read_mono(file)
        compared = slice(min(len(actual_samples), len(expected_samples)) - 1600)
        np.testing.assert_allclose(actual_samples[compared], expected_samples[compared], atol=1e-3)

    return assert_stream_matches


def build_audiosocket_call(samples):
    dtmf, hang_up = b"\x03\x00\x015", b"\x00\x00\x00"
    return AUDIOSOCKET_ID + dtmf + build_audiosocket_audio(samples) + hang_up


@pytest.mark.parametrize(
    ("name", "options", "query"),
    [
        ("a.wav", "-c:a pcm_mulaw -ar 8000", ""),
        ("a.wav", "-c:a pcm_alaw -ar 8000", ""),
        ("a.wav", "-c:a g722", ""),
        ("a.aiff", "-ar 44100", ""),
        ("a.aiff", "", "?codec=l16&rate=16000"),
        ("a.opus", "-b:a 24k", "?codec=opus&rate=48000"),
    ],
)
def test_rtp_from_ffmpeg_matches_file(
    stub_model_path, assert_matches_file, clip_wav, tmp_path, name, options, query
):
    file, port = run_ffmpeg(clip_wav, tmp_path / name, options), find_free_port(socket.SOCK_DGRAM)
    with InProcessAgent(stub_model_path, f"rtp://:{port}{query}") as agent:
        target = f"rtp://127.0.0.1:{port}?rtcpport={port}"
        arguments = ["-readrate", "8", "-i", file, "-c", "copy", "-f", "rtp", target]
        command = [find_executable("ffmpeg"), *arguments]
        subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    if name == "a.opus":  # a file has the encoder delay trimmed, and RTP does not
        decode = ["ffmpeg", "-c:a", "libopus", "-flags2", "+skip_manual", "-i", file]
        subprocess.run([*decode, file := tmp_path / "b.wav"], check=True, capture_output=True)
    [summary] = agent.get_events("summary")
    assert_matches_file(agent, summary, file)
    assert not agent.get_events("gap") + agent.get_events("error")


def test_gsm_rtp_matches_file(stub_model_path, assert_matches_file, clip_wav, tmp_path):
    """ffmpeg encodes GSM but cannot send it over RTP, so the packets are built here."""
    file = run_ffmpeg(clip_wav, tmp_path / "a.gsm", "-ar 8000")
    port = find_free_port(socket.SOCK_DGRAM)
    with (
        InProcessAgent(stub_model_path, f"rtp://:{port}") as agent,
        socket.socket(type=socket.SOCK_DGRAM) as sender,
    ):
        for index, payload in enumerate(split_chunks(file.read_bytes(), 66)):
            sender.sendto(build_rtp_packet(index, 320 * index, payload, 3), ("127.0.0.1", port))
    assert_matches_file(agent, agent.get_events("summary")[0], file)


def test_rtp_with_loss_reordering_dtmf_and_garbage(stub_model_path, clip_wav, tmp_path):
    mulaw_file = run_ffmpeg(clip_wav, tmp_path / "a.ulaw", "-f mulaw -ar 8000")
    packets, sequence, timestamp = [], 2**16 - 100, 2**32 - 20_000  # both wrap around
    for index, payload in enumerate(split_chunks(mulaw_file.read_bytes(), 160)[:180]):
        if index == 100:  # DTMF and comfort noise, then 2 s of suppressed silence
            packets += [
                build_rtp_packet(sequence, timestamp, bytes(4), 101),
                build_rtp_packet(sequence + 1, timestamp, b"@", 13),
            ]
            sequence, timestamp = sequence + 2, timestamp + 16_000
        if not 150 <= index < 160:
            packets.append(build_rtp_packet(sequence, timestamp, payload))
        sequence, timestamp = sequence + 1, timestamp + 160
    for index in range(0, len(packets) - 3, 7):
        packets[index], packets[index + 2] = packets[index + 2], packets[index]
    packets[50:50] = [packets[49], b"\x80\xc8" + bytes(26), b"", np.random.default_rng(0).bytes(99)]
    packets[:0] = [
        build_rtp_packet(index, 160 * index, b"\xff" * 160, payload_type, ssrc)
        for index in range(20)
        for ssrc, payload_type in [(2, 0), (3, 107)]
    ]
    port = find_free_port(socket.SOCK_DGRAM)
    with (
        InProcessAgent(stub_model_path, f"rtp://127.0.0.1:{port}", idle_s=1.0) as agent,
        socket.socket(type=socket.SOCK_DGRAM) as sender,
    ):
        for packet in packets:
            sender.sendto(packet, ("127.0.0.1", port))
        summaries = agent.wait_for("summary", 2)  # which `idle_s` triggers
    verdicts = {summary["call_id"][-1]: summary["verdict"] for summary in summaries}
    assert verdicts == {"1": "synthetic", "2": "too_little_speech"}
    gaps = [(gap["start_s"], gap["end_s"], gap["reason"]) for gap in agent.get_events("gap")]
    assert gaps == [(5.0, 5.2, "packet loss")]
    [error] = agent.get_events("error")
    assert "payload type 107" in error["message"]


def test_audiosocket_survives_garbage_and_stalled_clients(
    stub_model_path, assert_matches_file, clip, clip_wav
):
    address = ("127.0.0.1", find_free_port())
    with (
        ExitStack() as stack,
        InProcessAgent(stub_model_path, f"audiosocket://:{address[1]}") as agent,
    ):
        garbage_client, stalled_client, reset_client, valid_client = (
            stack.enter_context(socket.create_connection(address)) for _ in range(4)
        )
        garbage_client.sendall(b"GET / HTTP/1.1\r\n\r\n")
        stalled_client.sendall(build_audiosocket_call(clip)[:10_001])
        reset_client.sendall(b"\x01\x00")
        reset_client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        reset_client.close()
        valid_client.sendall(build_audiosocket_call(clip))
        [summary] = agent.wait_for("summary")
        assert valid_client.recv(1) == b""
    assert_matches_file(agent, summary, clip_wav)
    assert agent.get_events("alert")[0]["call_id"] == str(CALL_ID)
    assert len(agent.get_events("summary")) == 2  # the stalled call's is written at the stop
    assert any("not AudioSocket" in error["message"] for error in agent.get_events("error"))


def test_twilio_tracks_with_events_sent_back(
    stub_model_path, assert_matches_file, clip_wav, quiet, tmp_path
):
    quiet_wav = write_wav(tmp_path / "quiet.wav", quiet[160_000:224_000])
    files = {
        "inbound": run_ffmpeg(clip_wav, tmp_path / "a.ulaw", "-f mulaw -ar 8000"),
        "outbound": run_ffmpeg(quiet_wav, tmp_path / "b.ulaw", "-f mulaw -ar 8000"),
    }
    media_format = {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1}
    chunks = [
        {
            "track": track,
            "chunk": str(index + 1),
            "timestamp": str(20 * index),
            "payload": base64.b64encode(payload).decode(),
        }
        for track, file in files.items()
        for index, payload in enumerate(split_chunks(file.read_bytes(), 160))
    ]
    chunks.sort(key=lambda media: int(media["chunk"]))
    messages = [
        {"event": "connected", "protocol": "Call"},
        {"event": "start", "start": {"callSid": "CA1", "mediaFormat": media_format}},
        *({"event": "media", "media": media} for media in chunks),
        {"event": "dtmf", "dtmf": {"digit": "1"}},
        {"event": "stop"},
    ]
    url = f"ws://127.0.0.1:{find_free_port()}"
    with InProcessAgent(stub_model_path, url) as agent, connect(f"{url}/?events=1") as client:
        for message in messages:
            client.send(json.dumps(message))
        received_names = [json.loads(line)["event"] for line in client]
        summaries = agent.wait_for("summary", 2)
    for summary in summaries:
        assert summary["call_id"] == "CA1"
        assert_matches_file(agent, summary, files[summary["track"]])
    names = [event["event"] for event in agent.events[1:] if event["event"] != "heartbeat"]
    assert received_names == names


@pytest.mark.parametrize(
    ("query", "first_message"),
    [
        ("?codec=s16le&rate=16000&call_id=c9", "any text from FreeSWITCH"),
        ("", "MEDIA_START connection_id:x channel_id:c9 format:slin16 optimal_frame_size:640"),
        ("", '{"event": "MEDIA_START", "channel_id": "c9", "format": "slin16"}'),
        (
            "?codec=s16le",
            '{"event": "start", "start": {"callId": "c9", '
            '"mediaFormat": {"encoding": "audio/x-l16", "sampleRate": 16000}}}',
        ),
    ],
)
def test_binary_websocket_matches_file(
    stub_model_path, assert_matches_file, clip, clip_wav, query, first_message
):
    url = f"ws://127.0.0.1:{find_free_port()}"
    with InProcessAgent(stub_model_path, url) as agent:
        with connect(f"{url}/{query}") as client:
            for message in first_message, *split_chunks(encode_pcm16(clip), 641):
                client.send(message)
        [summary] = agent.wait_for("summary")
    assert summary["call_id"] == "c9"
    assert_matches_file(agent, summary, clip_wav)


@pytest.mark.slow
def test_websocket_rejections_do_not_print_the_token(stub_model_path, tmp_path):
    config_path = tmp_path / "config.yaml"
    config_path.write_text(f"token: {TOKEN}\nmax_streams: 1\n")
    url = f"ws://127.0.0.1:{find_free_port()}"
    pcm_url = f"{url}/{TOKEN}?codec=s16le&rate=8000"

    def get_rejection(target, message=b"", **options):
        with (
            pytest.raises((InvalidStatus, ConnectionClosed)) as rejection,
            connect(target, **options) as client,
        ):
            client.send(message)
            client.recv(TIMEOUT_S)
        return str(rejection.value)

    with Daemon("--model", stub_model_path, "--input", url, "--config", config_path) as agent:
        assert "401" in get_rejection(url)
        assert "401" in get_rejection(f"{url}/?token=wrong")
        assert "403" in get_rejection(pcm_url, origin="http://127.0.0.1")
        bearer = {"Authorization": f"Bearer {TOKEN}"}
        assert "format is unknown" in get_rejection(url, b"ab", additional_headers=bearer)
        assert "too big" in get_rejection(pcm_url, bytes(2**20 + 1))
        with connect(pcm_url) as first_client:
            first_client.send(bytes(320))
            agent.wait_for("start")
            assert "max_streams" in get_rejection(pcm_url, bytes(320))
    assert TOKEN not in json.dumps([agent.events, agent.stderr])


def test_audiosocket_enforces_allow_list(stub_model_path, clip):
    address = ("127.0.0.1", find_free_port())
    url = f"audiosocket://:{address[1]}"
    with InProcessAgent(stub_model_path, url, allow=["127.0.0.2"]) as agent:
        with socket.create_connection(address) as rejected_client:
            assert rejected_client.recv(1) == b""
        with socket.create_connection(address, source_address=("127.0.0.2", 0)) as allowed_client:
            allowed_client.sendall(build_audiosocket_call(clip))
            agent.wait_for("alert")


def test_port_in_use_fails_only_that_input(stub_model_path, clip_wav):
    with socket.create_server(("127.0.0.1", 0)) as other_server:
        url = f"ws://:{other_server.getsockname()[1]}"
        with InProcessAgent(stub_model_path, url, clip_wav, expected_status=1) as agent:
            assert agent.wait_for("summary")[0]["verdict"] == "synthetic"
    assert agent.events[0]["event"] == "ready"
    assert "in use" in agent.get_events("error")[0]["message"]


def send_audiosocket_call(port, samples):
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(build_audiosocket_call(samples))


def send_websocket_call(port, samples):
    url = f"ws://127.0.0.1:{port}/?codec=s16le&rate=16000"
    with connect(url, close_timeout=TIMEOUT_S) as client:
        for message in split_chunks(encode_pcm16(samples), 64_000):
            client.send(message)


@pytest.mark.parametrize(
    ("scheme", "send_call"), [("audiosocket", send_audiosocket_call), ("ws", send_websocket_call)]
)
def test_client_faster_than_real_time_is_throttled_without_loss(
    genuine, monkeypatch, scheme, send_call
):
    monkeypatch.setattr(
        work_queue, "MAX_QUEUE_DELAY_S", 0
    )  # every block that can be dropped is dropped
    is_queue_full, full_results = live_call.LiveCall.is_queue_full, []

    def record_queue_full(call):
        full_results.append(is_queue_full(call))
        return full_results[-1]

    monkeypatch.setattr(live_call.LiveCall, "is_queue_full", record_queue_full)
    context, port = create_call_registry().context, find_free_port()
    Inputs([f"{scheme}://:{port}"], context.options).start_sources(context)
    client = threading.Thread(target=send_call, args=(port, np.tile(genuine, 3)))
    client.start()
    try:
        wait_until(lambda: sum(full_results) >= 10, "backpressure")
        context.work_queue.batch_blocks = 1000
        items = context.work_queue.take_batch(0)
        queued_block_count = len(filter_by_type(items, Speech))

        def collect_until_end():
            items.extend(drain_queue(context.work_queue))
            return filter_by_type(items, Ended)

        wait_until(collect_until_end, "the end of the call")
    finally:
        context.stop.set()
    client.join()
    assert not filter_by_type(items, Unscored)
    assert queued_block_count < 30 < 60 < len(filter_by_type(items, Speech))
