"""--webhook, against a receiver on loopback that verifies with the reference library."""

import base64
import json
import signal
import threading
import time
from dataclasses import replace
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from standardwebhooks import Webhook

from helpers.events import ORIGIN
from helpers.in_process import InProcessAgent, run_batch
from helpers.support import (
    Daemon,
    filter_by_name,
    find_free_port,
    wait_until,
    write_wav,
)
from snap_agent import Alert, ConfigError
from snap_agent.app.cli.main import main
from snap_agent.app.config.settings import load_settings
from snap_agent.history import scan_rows
from snap_agent.sinks.forwarding import forwarder
from snap_agent.sinks.forwarding.webhook import WebhookTransport, parse_retry_after

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()
CALL_COUNT = 20


class Receiver(HTTPServer):
    """Refuses connections until `start`. `choose_response` returns a status and headers."""

    def __init__(self):
        super().__init__(("127.0.0.1", find_free_port()), RequestHandler, bind_and_activate=False)
        self.server_bind()
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        self.requests, self.accepted = [], []
        self.choose_response = lambda event: (204, {})
        self.thread = threading.Thread(target=self.serve_forever, args=[0.01])

    def start(self):
        self.server_activate()
        self.thread.start()


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        event = Webhook(SECRET).verify(body, dict(self.headers))
        assert event["event_id"] == self.headers["webhook-id"]
        self.server.requests.append((time.monotonic(), self.path, self.headers))
        status, headers = self.server.choose_response(event)
        if status == 204:
            self.server.accepted.append(event)
        self.send_response_only(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setattr(forwarder, "INITIAL_BACKOFF_S", 0.01)
    with Receiver() as server:
        yield server
        if server.thread.is_alive():
            server.shutdown()


@pytest.fixture
def wav(loud, tmp_path):
    return write_wav(tmp_path / "a.wav", loud[:48_000])


def deliver_alerts(receiver, *event_ids):
    sink = forwarder.Forwarder(WebhookTransport(receiver.url, SECRET), None, bool)
    for event_id in event_ids:
        sink.write(replace(Alert(ORIGIN, 0, 2, 0.99), event_id=event_id))
    return sink


@pytest.mark.slow
def test_alerts_survive_an_outage_and_a_kill(receiver, stub_model_path, loud, tmp_path):
    calls, config = tmp_path / "calls", tmp_path / "config.yaml"
    calls.mkdir()
    for index in range(CALL_COUNT):
        write_wav(calls / f"{index}.wav", np.append(loud[8000:40_000], np.zeros(index)))
    settings = {"webhook": receiver.url, "webhook_secret": SECRET, "history": f"{tmp_path}/h.db"}
    config.write_text(json.dumps(settings))
    agent = Daemon("--input", calls, "--model", stub_model_path, "--config", config).__enter__()
    try:
        agent.wait_for("alert", CALL_COUNT // 2)
    finally:
        agent.stop(signal.SIGKILL)
    receiver.choose_response = lambda event: (503 if len(receiver.requests) <= 3 else 204, {})
    receiver.start()
    assert run_batch(stub_model_path, calls, **settings).exit_status == 0
    alerts = filter_by_name(receiver.accepted, "alert")
    assert len({alert["input"] for alert in alerts}) == CALL_COUNT
    first_run_ids = {alert["event_id"] for alert in filter_by_name(agent.events, "alert")}
    assert first_run_ids <= {alert["event_id"] for alert in alerts}
    assert len({alert["event_id"] for alert in alerts}) == CALL_COUNT
    receiver.accepted.clear()
    run_batch(stub_model_path, calls / "0.wav", **settings)
    assert receiver.accepted == []


def test_alert_keeps_its_id_when_its_scan_is_repeated(stub_model_path, wav, tmp_path, monkeypatch):
    monkeypatch.setattr(scan_rows, "insert_scan", lambda *_: False)  # as after a kill
    first, repeated, other = (
        run_batch(stub_model_path, wav, history=tmp_path / name).get_events("alert")[0]["event_id"]
        for name in ("a.db", "a.db", "b.db")
    )
    assert first == repeated != other


def test_retry_after_is_honoured_and_order_is_kept(receiver):
    responses = iter([(429, {"Retry-After": "1"})])
    receiver.choose_response = lambda event: next(responses, (204, {}))
    receiver.start()
    deliver_alerts(receiver, "a", "b").close()
    assert [event["event_id"] for event in receiver.accepted] == ["a", "b"]
    assert receiver.requests[1][0] - receiver.requests[0][0] >= 1


def test_retry_after_is_parsed_and_bounded():
    assert 0 < parse_retry_after(formatdate(time.time() + 600, usegmt=True)) <= 600
    assert list(map(parse_retry_after, ["7", "", "-1", "nan", "9" * 400])) == [7, 0, 0, 0, 86_400]


@pytest.mark.parametrize("status", [307, 400, 500])
def test_rejected_event_blocks_no_other_and_is_retried(receiver, status):
    def choose_response(event):
        is_rejected = event["event_id"] == "a" and not receiver.accepted
        return (status, {"Location": "/other"}) if is_rejected else (204, {})

    receiver.choose_response = choose_response
    receiver.start()
    deliver_alerts(receiver, "a", "b").close()
    assert [event["event_id"] for event in receiver.accepted] == ["b", "a"]
    assert {path for _, path, _ in receiver.requests} == {"/hook"}


def test_stalled_receiver_delays_no_event(receiver, stub_model_path, wav):
    is_released = threading.Event()
    receiver.choose_response = lambda event: is_released.wait() and (204, {})
    receiver.start()
    with InProcessAgent(stub_model_path, wav, webhook=receiver.url, webhook_secret=SECRET) as agent:
        try:
            agent.wait_for("summary")
        finally:
            is_released.set()
        wait_until(lambda: filter_by_name(receiver.accepted, "summary"), "the summary")


@pytest.mark.parametrize("has_history", [False, True])
def test_outage_is_reported_without_credentials(
    receiver, stub_model_path, wav, tmp_path, monkeypatch, caplog, has_history
):
    url = receiver.url.replace("//", "//user:hunter%402@") + "/hunter3?key=hunter4"
    history = tmp_path / "h.db" if has_history else None
    settings = {"webhook": url, "webhook_secret": SECRET, "history": history}
    with monkeypatch.context() as patch:
        patch.setattr(forwarder, "CLOSE_TIMEOUT_S", 0.1)
        assert run_batch(stub_model_path, wav, **settings).exit_status == (not has_history)
    assert "2 event(s) were not delivered" in caplog.text
    outputs = caplog.text.encode() + (history.read_bytes() if history else b"")
    assert b"hunter" not in outputs and SECRET[6:].encode() not in outputs
    receiver.start()
    assert run_batch(stub_model_path, wav, **settings).exit_status == 0
    assert [event["event"] for event in receiver.accepted] == ["alert", "summary"]
    _, path, headers = receiver.requests[0]
    assert path == "/hook/hunter3?key=hunter4"
    assert base64.b64decode(headers["Authorization"].removeprefix("Basic ")) == b"user:hunter@2"


def test_outage_and_recovery_are_posted_as_health(
    receiver, stub_model_path, wav, tmp_path, monkeypatch
):
    monkeypatch.setattr("snap_agent.app.daemon.health.DEBOUNCE_S", 0.001)
    monkeypatch.setattr(forwarder, "MAX_BACKOFF_S", 0.05)
    settings = {"webhook": receiver.url, "webhook_secret": SECRET, "history": tmp_path / "h.db"}
    with InProcessAgent(
        stub_model_path, wav, f"ws://127.0.0.1:{find_free_port()}", **settings
    ) as agent:
        agent.wait_for("health")
        receiver.start()
        wait_until(lambda: len(filter_by_name(receiver.accepted, "health")) == 2, "two changes")
    actual = [event["healthy"] for event in filter_by_name(receiver.accepted, "health")]
    assert actual == [False, True]


def test_failure_is_visible_until_the_receiver_recovers(receiver):
    sink = deliver_alerts(receiver, "a")
    wait_until(lambda: sink.failure, "a failure")
    receiver.start()
    sink.close()
    assert sink.failure is None


@pytest.mark.parametrize(
    ("url", "secret", "expected"),
    [
        ("http://hunter@soc.invalid/", SECRET, "loopback only"),
        ("http://localhost.invalid/hunter", SECRET, "loopback only"),
        ("ftp://localhost/hunter", SECRET, "not a valid URL"),
        ("https://user:hunter/2@localhost/", SECRET, "not a valid URL"),
        ("https:///hunter", SECRET, "not a valid URL"),
        ("https://localhost/", "whsec_hunter22", "webhook_secret is not"),
        ("https://localhost/", "hunter 2!" * 9, "webhook_secret is not"),
    ],
)
def test_invalid_setting_is_rejected_without_being_quoted(url, secret, expected):
    with pytest.raises(ConfigError, match=expected) as error:
        WebhookTransport(url, secret)
    assert "hunter" not in str(error.value)


def test_credential_is_in_no_config_error_or_service_definition(tmp_path, capsys):
    (config := tmp_path / "config.yaml").write_text("webhook_secret: [hunter2]")
    with pytest.raises(ConfigError, match="webhook_secret is not a string"):
        load_settings(config, {})
    flags = "--input", "mic", "--webhook", "https://user:hunter2@localhost/"
    assert main(["--print-service", "systemd", *flags]) == 2
    assert "hunter2" not in "".join(capsys.readouterr())
