"""WebSocket liveness, and the events sent back with `events=1`."""

import asyncio
import json
import socket
import time
from concurrent.futures import Future
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest
from websockets.client import ClientProtocol
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect
from websockets.uri import parse_uri

from helpers.live import InProcessAgent
from helpers.support import TIMEOUT_S, encode_pcm16, filter_by_name, find_free_port
from snap_agent import Alert, InputError, Origin, Score
from snap_agent.events import Summary
from snap_agent.pipeline.event_buffer import MAX_QUEUED_SCORES
from snap_agent.sources.network import websocket
from snap_agent.sources.run_state import EventBus

PCM_QUERY = "/?codec=s16le&rate=16000"
ORIGIN = Origin("ws", "1")


@pytest.fixture
def url():
    return f"ws://127.0.0.1:{find_free_port()}"


@pytest.fixture
def advance_clock(monkeypatch):
    """Returns a function that moves every event loop's clock forward by some seconds."""
    offsets_s = []
    monkeypatch.setattr(asyncio.BaseEventLoop, "time", lambda _: time.monotonic() + sum(offsets_s))
    return offsets_s.append


def test_client_that_pings_survives_a_long_pause(stub_model_path, url, loud, advance_clock):
    with InProcessAgent(stub_model_path, url) as agent:
        with connect(url + PCM_QUERY) as client:
            client.send(encode_pcm16(loud[:16_000]))
            agent.wait_for("start")
            for _ in range(5):
                advance_clock(websocket.CLIENT_IDLE_TIMEOUT_S / 2)
                assert client.ping().wait(TIMEOUT_S)
            client.send(encode_pcm16(loud[16_000:64_000]))
        [summary] = agent.wait_for("summary")
    assert (summary["verdict"], summary["audio_s"]) == ("synthetic", 4)
    assert not agent.get_events("error")


def test_client_that_sends_no_bytes_is_disconnected(stub_model_path, url, monkeypatch):
    monkeypatch.setattr(websocket, "CLIENT_IDLE_TIMEOUT_S", 0.05)
    uri = parse_uri(url + PCM_QUERY)
    with (
        InProcessAgent(stub_model_path, url) as agent,
        socket.create_connection((uri.host, uri.port)) as client,
    ):
        client.sendall(ClientProtocol(uri).connect().serialize())
        assert "no message, ping or pong" in agent.wait_for("error")[0]["message"]


def test_alert_is_sent_before_a_malformed_message_closes(stub_model_path, url, loud):
    events = []
    with InProcessAgent(stub_model_path, url), connect(f"{url}{PCM_QUERY}&events=1") as client:
        client.send(encode_pcm16(loud[:48_000]))
        client.send('{"event": "media", "media": {"payload": 1}}')
        with pytest.raises(ConnectionClosedError, match="malformed"):
            events.extend(map(json.loads, client))
    assert filter_by_name(events, "alert")
    assert events[-1]["event"] == "summary"


class StalledConnection:
    """Blocks every `send` until `resumed` is set."""

    def __init__(self):
        self.events, self.resumed = [], asyncio.Event()

    async def send(self, text):
        await self.resumed.wait()
        self.events.append(json.loads(text))


async def publish_to_stalled_client(events, resume):
    """Return the events that the client received."""
    event_bus, connection, drained = EventBus(), StalledConnection(), Future()
    drained.set_result(None)
    with closing(websocket.EventSender(event_bus, connection)) as sender:
        sender.subscribe_call(SimpleNamespace(origin=ORIGIN, get_drained_future=lambda: drained))
        for event in events:
            event_bus.publish(event)
            await asyncio.sleep(0)
        if resume:
            connection.resumed.set()
        await sender.flush()
    return connection.events


def test_stalled_client_loses_scores_but_no_alerts():
    event_count = 3 * MAX_QUEUED_SCORES
    events = [
        (Score if index % 100 else Alert)(ORIGIN, index, 0, 1) for index in range(event_count)
    ]
    events.append(Summary(ORIGIN, "synthetic", 1, 1, 1, 30))
    received = asyncio.run(publish_to_stalled_client(events, resume=True))
    alert_times = [alert["start_s"] for alert in filter_by_name(received, "alert")]
    assert alert_times == list(range(0, event_count, 100))
    assert received[-1]["event"] == "summary"
    dropped_count = sum(event["count"] for event in filter_by_name(received, "dropped"))
    assert 0 < dropped_count == event_count - 30 - len(filter_by_name(received, "score"))


def test_events_that_are_never_read_give_an_error(monkeypatch):
    monkeypatch.setattr(websocket, "FLUSH_TIMEOUT_S", 0.01)
    with pytest.raises(InputError, match="could not be sent"):
        asyncio.run(publish_to_stalled_client([Alert(ORIGIN, 0, 1, 1)], resume=False))


TOKEN = "0123456789abcdef"


def test_token_is_accepted_as_http_basic(stub_model_path, url):
    with InProcessAgent(stub_model_path, url, token=TOKEN):
        for credentials in f"pbx:{TOKEN}", f"{TOKEN}:":
            with connect(url.replace("//", f"//{credentials}@")) as client:
                assert client.ping().wait(TIMEOUT_S)
        for header in "Basic cGJ4Ondyb25n", "Basic !", "Basic a":
            with pytest.raises(InvalidStatus, match="401"):
                connect(url, additional_headers={"Authorization": header})


def test_health_needs_no_token_and_fails_at_max_streams(stub_model_path, url, loud):
    def get_status(path):
        with closing(HTTPConnection(url.removeprefix("ws://"), timeout=TIMEOUT_S)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status

    with InProcessAgent(stub_model_path, url, token=TOKEN, max_streams=1) as agent:
        assert get_status("/health") == 200
        with connect(f"{url}{PCM_QUERY}&token={TOKEN}") as client:
            client.send(encode_pcm16(loud[:16_000]))
            agent.wait_for("start")
            assert get_status("/health") == 503
        assert filter_by_name(agent.events, "error") == []
        assert get_status("/") == 401


@pytest.mark.parametrize("query", ["", PCM_QUERY])
def test_unknown_protocol_is_an_error(stub_model_path, url, query):
    with InProcessAgent(stub_model_path, url) as agent:
        with connect(url + query) as client:
            client.send('{"kind": "AudioMetadata"}')
        assert "no known protocol" in agent.wait_for("error")[0]["message"]


@pytest.mark.parametrize("key", ["customParameters", "custom_parameters"])
def test_custom_parameters_become_metadata(stub_model_path, url, key):
    parameters = {"account": "007", "blob": "x" * 5000, "attempt": 2}
    start = {"mediaFormat": {"encoding": "audio/x-mulaw", "sampleRate": 8000}, key: parameters}
    with InProcessAgent(stub_model_path, url) as agent:
        with connect(url) as client:
            client.send(json.dumps({"event": "start", "start": start}))
            client.send(json.dumps({"event": "media", "media": {"payload": "////" * 80}}))
        assert agent.wait_for("summary")[0]["metadata"] == {"account": "007", "attempt": "2"}
        assert "1 custom parameter(s) were left out" in agent.wait_for("error")[0]["message"]
