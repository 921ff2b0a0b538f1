"""The console's pages and actions, over HTTP."""

import hashlib
import io
import json
import re
import shutil
import socket
from contextlib import closing
from html import unescape

import msgspec
import numpy as np
import onnx
import pytest
import soundfile

from helpers.events import MODEL_INFO, build_summary
from helpers.in_process import InProcessAgent, run_batch
from helpers.support import (
    AUDIOSOCKET_ID,
    build_audiosocket_audio,
    find_free_port,
    read_csv_rows,
    send_audiosocket_call,
    write_wav,
)
from snap_agent import Origin
from snap_agent.app.console import calls, checks
from snap_agent.history.model_selection import get_models_directory
from snap_agent.history.store import HistoryStore

ADAPTED_NAME = "adapted-20270131-120000"


def list_call_ids(page):
    return [int(record_id) for record_id in re.findall(r'id="row-(\d+)"', page)]


def upload_file(console, query, content):
    check_id = console.send_request(f"check?{query}", "POST", content).text
    return console.wait_for_text("check", f'id="check-{check_id}" class="card" data-state="done"')


def test_empty_and_error_states_say_what_to_do(console):
    for path, expected in {
        "": "install-service",
        "calls": "The history is empty",
        "calls?q=a": "clear the filters",
        "calls?label=unreviewed": "Nothing is left to review",
        "calls?since=soon": "Give today, yesterday",
        "calls/1": "may have been deleted",
        "alerts/unknown": "may have been deleted",
        "learn": "reviewing the calls that alerted",
    }.items():
        assert expected in console.send_request(path, headers={"Accept": "text/html"}).text, path
    assert "has stopped" in console.send_request("agents/1/pause", "POST").text


def test_pages_cover_the_list_and_the_queue_wraps_around(console, monkeypatch):
    monkeypatch.setattr(calls, "PAGE_SIZE", 2)
    with closing(HistoryStore(console.history, MODEL_INFO, "")) as store:
        for index in range(7):
            origin = Origin("loopback", str(index), application="Zoom", metadata={"queue": "Cards"})
            store.write(build_summary(0.1 if index % 3 == 1 else 0.99, origin=origin))
    pages, paths = [], ["calls?verdict=synthetic"]
    while paths:
        page = console.send_request(unescape(paths[0])).text
        pages.append(list_call_ids(page))
        paths = re.findall(r'id="older" class="button" href="(.*?)"', page)
    assert pages == [[7, 6], [4, 3], [1]]
    assert all(f">{text}<" in page for text in ("Zoom", "queue", "Cards"))
    console.send_request("calls/6/label", "PUT", "genuine")
    for position, expected in ("", 7), (7, 4), (1, 7):
        location = console.send_request(f"review?before={position}").headers["Location"]
        assert location.endswith(f"/calls/{expected}")
    for field, body, status in (
        ("label", "maybe", 400),
        ("json", "", 400),
        ("note", "x" * 50_000, 413),
    ):
        assert console.send_request(f"calls/1/{field}", "PUT", body).status == status


def test_audio_ranges_export_hashes_and_deletion(console, stub_model_path, loud, tmp_path):
    wav = write_wav(tmp_path / "a.wav", loud[:80_000])
    run = run_batch(stub_model_path, wav, history=console.history, keep_audio=True)
    location = console.send_request(f"alerts/{run.get_events('alert')[0]['event_id']}").headers
    assert location["Location"].endswith("/calls/1")
    [file] = tmp_path.glob("h.db.audio/*.wav")
    content = file.read_bytes()
    for byte_range, expected in {
        "": content,
        "0-": content,
        "10-20": content[10:21],
        "41-46": content[41:47],
        "300001-999999": content[300_001:],
        f"{len(content)}-": b"",
    }.items():
        headers = {"Range": f"bytes={byte_range}"}
        assert console.send_request("calls/1/audio.wav", headers=headers).content == expected
    report = console.send_request("calls/1/report.html").text
    for data in content, wav.read_bytes(), stub_model_path.read_bytes():
        assert hashlib.sha256(data).hexdigest() in report
    assert console.send_request("calls/1", "DELETE").status == 204
    assert (console.send_request("calls/1").status, file.exists()) == (404, False)


@pytest.mark.parametrize("keep", ["false", "true"])
def test_checked_file_is_playable_and_stored_only_on_request(console, quiet, tmp_path, keep):
    wav = write_wav(tmp_path / "a.wav", quiet)
    assert "Not detected" in upload_file(console, f"name=a.wav&keep={keep}", wav.read_bytes())
    served = console.send_request("calls/1/audio.wav").content
    np.testing.assert_array_equal(soundfile.read(io.BytesIO(served))[0], soundfile.read(wav)[0])
    stored_bytes = sum(file.stat().st_size for file in tmp_path.glob("h.db*/**/*"))
    assert stored_bytes == (len(served) if keep == "true" else 0)


def test_unreadable_or_oversized_upload_is_refused(console, monkeypatch):
    assert "empty.wav: " in upload_file(console, "name=empty.wav", b"")
    assert "notes.txt: " in upload_file(console, "name=notes.txt", b"not audio")
    headers = {"Content-Length": str(checks.MAX_UPLOAD_BYTES + 1)}  # no body follows
    response = console.send_request("check", "POST", headers=headers)
    assert (response.status, "larger than 500 MB" in response.text) == (413, True)
    monkeypatch.setattr(checks, "MAX_UPLOAD_BYTES", 10)
    assert console.send_request("check", "POST", iter([b"x" * 11])).status == 413
    assert list_call_ids(console.send_request("calls").text) == []


@pytest.fixture
def adapted_directory(console, stub_model_path):
    """Holds the stub model with a threshold that nothing reaches."""
    directory = get_models_directory(console.history) / ADAPTED_NAME
    directory.mkdir(parents=True)
    graph = onnx.load(stub_model_path)
    contract = json.loads(graph.metadata_props[0].value)
    contract |= {"name": ADAPTED_NAME, "threshold": 1 - 1e-9}
    onnx.helper.set_model_props(graph, {"snap": msgspec.json.encode(contract).decode()})
    onnx.save(graph, directory / "model.onnx")
    comparison = {"base_model": str(stub_model_path), "time": 0, "rows": [], "notes": ""}
    (directory / "comparison.json").write_text(json.dumps(comparison))
    return directory


def test_switch_changes_new_calls_only_and_persists(
    console, stub_model_path, adapted_directory, loud, tmp_path
):
    port, samples = find_free_port(), loud[:80_000]
    settings = {"history": console.history, "csv": tmp_path / "a.csv"}
    with InProcessAgent(stub_model_path, f"audiosocket://:{port}", **settings) as agent:
        with socket.create_connection(("127.0.0.1", port)) as open_call:
            open_call.sendall(AUDIOSOCKET_ID + build_audiosocket_audio(samples))
            agent.wait_for("alert")
            assert console.send_request(f"models/{ADAPTED_NAME}/select", "POST").status == 204
            agent.wait_for("ready", 2)
            send_audiosocket_call(port, samples)
            agent.wait_for("summary")
            assert "Sounds synthetic" in console.send_request("").text
            open_call.sendall(build_audiosocket_audio(samples))
        agent.wait_for("summary", 2)
        batch = run_batch(
            stub_model_path, write_wav(tmp_path / "a.wav", samples), history=console.history
        )
        assert console.send_request(f"models/{ADAPTED_NAME}", "DELETE").status == 409
        console.send_request("models/original/select", "POST")
        agent.wait_for("ready", 3)
        send_audiosocket_call(port, samples)
        agent.wait_for("summary", 3)
    assert batch.get_events("ready")[0]["model"] == ADAPTED_NAME
    expected = [(ADAPTED_NAME, "not_detected"), ("loud", "synthetic"), ("loud", "synthetic")]
    assert [(event["model"], event["verdict"]) for event in agent.get_results()] == expected
    digests = {event["model"]: event["model_sha256"] for event in agent.get_events("ready")}
    rows = read_csv_rows(tmp_path / "a.csv")
    assert [row["model_sha256"] for row in rows] == [digests[name] for name, _ in expected]
    assert digests["loud"][:12] in console.send_request("calls/1").text


def test_damaged_model_leaves_the_agent_on_its_own(console, stub_model_path, adapted_directory):
    (adapted_directory / "model.onnx").write_text("damaged")
    with InProcessAgent(stub_model_path, f"ws://:{find_free_port()}", history=console.history):
        assert console.send_request("models/..%2F../select", "POST").status in (404, 405)
        console.send_request(f"models/{ADAPTED_NAME}/select", "POST")
        console.wait_for_text("learn", "could not switch, and still uses loud")
    with InProcessAgent(
        stub_model_path, f"ws://:{find_free_port()}", history=console.history
    ) as agent:
        assert agent.get_events("ready")[0]["model"] == "loud"


def test_selection_applies_only_to_its_base_model(
    console, stub_model_path, adapted_directory, quiet, tmp_path
):
    console.send_request(f"models/{ADAPTED_NAME}/select", "POST")
    other_model = shutil.copy(stub_model_path, tmp_path / "other.onnx")
    run = run_batch(
        other_model, write_wav(tmp_path / "a.wav", quiet[:16_000]), history=console.history
    )
    assert run.get_events("ready")[0]["model"] == "loud"


def test_learning_adapts_on_the_labels(console, fitted_directory, clips):
    run_batch(fitted_directory, clips / "fake/fake0.wav", history=console.history)
    console.send_request("learn", "POST")
    assert "none with audio" in console.wait_for_text("learn", "No model was made")
    upload_file(console, "name=a.wav&keep=true", (clips / "fake/fake7.wav").read_bytes())
    record_id = list_call_ids(console.send_request("calls").text)[0]
    assert console.send_request(f"calls/{record_id}/label", "PUT", "genuine").status == 204
    assert console.send_request("learn", "POST").status == 202
    assert "<td>Threshold</td>" in console.wait_for_text("learn", "Use this model")
    [directory] = get_models_directory(console.history).iterdir()
    console.send_request(f"models/{directory.name}/select", "POST")
    peaks = [
        run_batch(fitted_directory, clips / "fake/fake7.wav", **settings).get_results()[0][
            "p_synthetic"
        ]
        for settings in ({}, {"history": console.history})
    ]
    assert peaks[1] < peaks[0]
