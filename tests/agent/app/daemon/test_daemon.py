"""The snap-agent process, as a softphone or a service manager runs it."""

import csv
import errno
import json
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from helpers.live import InProcessAgent
from helpers.support import (
    AGENT_COMMAND,
    TIMEOUT_S,
    Daemon,
    compute_logit,
    encode_pcm16,
    filter_by_name,
    filter_by_type,
    find_free_port,
    read_csv_rows,
    require_dependency,
    run_agent,
    run_ffmpeg,
    split_chunks,
    write_wav,
)
from snap_agent import Alert, Detector, Origin, Score
from snap_agent.events import Dropped, Ready
from snap_agent.pipeline.event_buffer import MAX_QUEUED_SCORES
from snap_agent.sinks.event_log import EventLog
from snap_agent.sinks.outbox import QueuedSink
from snap_agent.sinks.stdout import StdoutSink

RAW_FLAGS = ("--raw-format", "s16le", "--raw-rate", "16000")


@pytest.fixture(scope="module")
def loud_wav(loud, tmp_path_factory):
    """6 s of speech on which the stub model alerts once."""
    return write_wav(tmp_path_factory.mktemp("daemon") / "loud.wav", loud[:96_000])


@pytest.fixture
def run_stub_agent(stub_model_path):
    return partial(run_agent, "--model", stub_model_path)


@pytest.mark.usefixtures("detector")
def test_default_model_separates_synthetic_from_genuine(synthetic_wav, genuine_wav):
    result = run_agent("--input", synthetic_wav, "--input", genuine_wav, "--provider", "cpu")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.events[0] | {"event": "ready", "schema": 1, "provider": "cpu"} == result.events[0]
    common_fields = {"event", "time", "input", "stream"}
    identity_fields = {"event_id", "host", "user", "model", "threshold"}
    expected_fields = {
        "start": {"codec", "sample_rate"},
        "score": {"start_s", "end_s", "p_synthetic", "speaker"},
        "alert": {"start_s", "end_s", "p_synthetic", "speaker"} | identity_fields,
        "summary": {"verdict", "p_synthetic", "audio_s", "speech_s", "alerts", "scored_s"}
        | {"spans", "review", "first_alert_s", "speakers"}
        | identity_fields,
    }
    for event in result.events[1:]:
        recall_fields = {"expected_recall"} if event.get("verdict") == "not_detected" else set()
        assert set(event) == common_fields | expected_fields[event["event"]] | recall_fields
        assert datetime.fromisoformat(event["time"]).utcoffset() == timedelta(0)
    summaries = filter_by_name(result.events, "summary")
    verdicts = [(summary["stream"], summary["verdict"]) for summary in summaries]
    assert verdicts == [("1", "synthetic"), ("2", "not_detected")]


@pytest.mark.slow
def test_flags_override_the_config_file(run_stub_agent, loud_wav, tmp_path):
    config_path = tmp_path / "config.yaml"
    config_path.write_text(f"threshold: 0.25\nfail_on_alert: true\ninputs: [{loud_wav}]\n")
    result = run_stub_agent("--config", config_path)
    assert (result.events[0]["threshold"], result.returncode) == (0.25, 3)
    result = run_stub_agent("--config", config_path, "--threshold", "0.9999999999")
    assert (result.events[-1]["verdict"], result.returncode) == ("not_detected", 0)


@pytest.mark.parametrize(
    ("name", "options", "settings"),
    [
        ("a.wav", "", {}),
        ("a.wav", "-c:a libgsm_ms -ar 8000", {}),
        ("a.opus", "", {}),
        ("a.mp3", "", {}),
        ("a.flac", "", {}),
        ("a.sln16", "-f s16le", {"raw_format": "s16le", "raw_rate": 16_000}),
    ],
)
def test_stdin_matches_file(
    stub_model_path, loud_wav, tmp_path, monkeypatch, name, options, settings
):
    file = run_ffmpeg(loud_wav, tmp_path / name, options)
    with subprocess.Popen(["cat", file], stdout=subprocess.PIPE, text=True) as writer:
        monkeypatch.setattr(sys, "stdin", writer.stdout)
        with InProcessAgent(stub_model_path, "-", **settings) as agent:
            [summary] = agent.wait_for("summary")
    [expected] = Detector(stub_model_path, provider="cpu").score_file(file)
    assert not agent.get_events("gap")
    assert summary["audio_s"] == pytest.approx(expected.audio_s, abs=0.1)
    assert summary["scored_s"] == pytest.approx(expected.scored_s, abs=0.1)
    expected_logit = compute_logit(expected.p_synthetic)
    assert compute_logit(summary["p_synthetic"]) == pytest.approx(expected_logit, abs=0.1)


def test_raw_stdin_without_flags_is_rejected(run_stub_agent, synthetic):
    result = run_stub_agent("--input", "-", input=encode_pcm16(synthetic))
    assert result.returncode == 1
    assert "--raw-format" in result.events[-1]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("flags", [RAW_FLAGS, ()])
def test_open_pipe_is_scored_incrementally_until_a_signal(
    stub_model_path, synthetic_wav, signal_number, flags
):
    with (
        Daemon("--model", stub_model_path, "--input", "-", *flags, stdin=subprocess.PIPE) as agent,
        agent.process.stdin as pipe,
    ):
        pipe.write(synthetic_wav.read_bytes()[: 6 * 32_000])
        pipe.flush()
        agent.wait_for("score", 2)
        assert agent.stop(signal_number) == 0
    assert agent.events[-1]["event"] == "summary"


def test_signal_during_exit_keeps_the_exit_status(stub_model_path, loud_wav):
    """A softphone may close the pipe and then signal the agent."""
    script = """
import os
from snap_agent.app.cli import main
class SignalOnShutdown:
    def __del__(self, kill=os.kill, pid=os.getpid()):
        kill(pid, 15)
trigger = SignalOnShutdown()
raise SystemExit(main())
"""
    arguments = "--model", stub_model_path, "--input", loud_wav, "--fail-on-alert"
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode == 3


@pytest.mark.slow
def test_interrupted_file_reports_a_gap(stub_model_path, genuine, tmp_path):
    """The recording is 50 minutes long, and the signal follows the first score."""
    wav = write_wav(tmp_path / "long.wav", np.tile(genuine, 120)[::2], 8000)
    command = [*AGENT_COMMAND, "--model", stub_model_path, "--input", wav]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while json.loads(process.stdout.readline())["event"] != "score":
            pass
        process.terminate()
        events = list(map(json.loads, process.stdout))
    assert process.returncode == 0
    assert [event["event"] for event in events[-2:]] == ["gap", "summary"]
    assert events[-2]["reason"] == "interrupted"


def test_closed_stdout_stops_the_agent_without_an_error(stub_model_path, tmp_path):
    config_path = tmp_path / "config.yaml"
    config_path.write_text(f"heartbeat_s: 0.1\nmodel: {stub_model_path}\n")
    command = [*AGENT_COMMAND, "--input", f"ws://:{find_free_port()}", "--config", config_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        event_names = [json.loads(process.stdout.readline())["event"] for _ in range(2)]
        process.stdout.close()
        assert (process.wait(TIMEOUT_S), process.stderr.read()) == (0, b"")
    assert event_names == ["ready", "heartbeat"]


def test_runs_without_a_stdout_descriptor(stub_model_path, loud_wav, tmp_path):
    csv_path = tmp_path / "a.csv"
    command = [*AGENT_COMMAND, "--model", stub_model_path, "--input", loud_wav, "--csv", csv_path]
    result = subprocess.run(["sh", "-c", '"$@" >&-', "sh", *command], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    assert [row["verdict"] for row in read_csv_rows(csv_path)] == ["synthetic"]


def test_windows_einval_counts_as_a_closed_pipe(monkeypatch):
    def raise_einval(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    closed = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", raise_einval)
        StdoutSink(closed.set).write(Dropped(1))
    assert closed.is_set()


@pytest.mark.slow
def test_follow_reads_finished_and_growing_recordings(stub_model_path, loud_wav, quiet, tmp_path):
    directory = tmp_path / "calls"
    directory.mkdir()
    quiet_wav = write_wav(tmp_path / "quiet.wav", quiet[:80_000])
    os.utime(run_ffmpeg(quiet_wav, directory / "old.m4a"), (0, 0))
    streaming_wav = bytearray(loud_wav.read_bytes())
    streaming_wav[4:8] = streaming_wav[40:44] = bytes(4)  # the sizes, which are not known yet
    with InProcessAgent(stub_model_path, directory, follow=True, idle_s=2.0) as agent:
        agent.wait_for("summary")
        with (directory / "new.wav").open("wb", buffering=0) as recording:
            for chunk in split_chunks(streaming_wav, 10_001):
                recording.write(chunk)
                time.sleep(0.05)
        old_summary, new_summary = agent.wait_for("summary", 2)
    assert (old_summary["verdict"], new_summary["verdict"]) == ("not_detected", "synthetic")
    assert new_summary["audio_s"] == pytest.approx(6, abs=0.01)
    assert len(agent.get_events("start")) == 2


def test_hook_receives_the_alert_and_cannot_write_to_stdout(run_stub_agent, loud_wav, tmp_path):
    result = run_stub_agent("--input", loud_wav, "--hook", f"tee '{tmp_path}/a; b'")
    assert json.loads((tmp_path / "a; b").read_text())["event"] == "alert"
    assert len(filter_by_name(result.events, "alert")) == 1


def test_hanging_hook_and_full_disk_do_not_affect_other_sinks(run_stub_agent, loud_wav, tmp_path):
    require_dependency(Path("/dev/full").exists(), "/dev/full")
    (tmp_path / "config.yaml").write_text("hook: [sleep, '600']\nhook_timeout_s: 0.2\n")
    (tmp_path / "events.log").symlink_to("/dev/full")
    flags = "--config", "config.yaml", "--log-file", "events.log"
    result = run_stub_agent("--input", loud_wav, *flags, cwd=tmp_path)
    assert (result.returncode, result.events[-1]["verdict"]) == (0, "synthetic")
    assert result.stderr.count("No space left") == result.stderr.count("was stopped after") == 1


def test_log_rotates_and_every_file_starts_with_the_schema(tmp_path):
    event_log = EventLog(tmp_path / "events.log", max_bytes=1000, backup_count=2)
    event_log.write(Ready(1, "starter", "cpu", 0.5))
    for second in range(100):
        event_log.write(Score(Origin("a", "1"), second, second, 0.5))
    files = sorted(tmp_path.iterdir(), reverse=True)
    logs = [[json.loads(line) for line in file.read_text().splitlines()] for file in files]
    assert [events[0]["schema"] for events in logs] == [1] * len(files)
    assert files[0].name == "events.log.2"
    seconds = [event["start_s"] for events in logs for event in events[1:]]
    assert seconds == list(range(seconds[0], 100))


def test_stalled_reader_loses_scores_but_no_alerts():
    class StalledSink(list):
        resumed = threading.Event()

        def write(self, event):
            self.resumed.wait()
            self.append(event)

        def close(self):
            pass

    queued_sink = QueuedSink("reader", written := StalledSink(), is_live=True)
    for index in range(3 * MAX_QUEUED_SCORES):
        queued_sink.put((Score if index % 100 else Alert)(Origin("a", "1"), 0, 1, 0.5))
    written.resumed.set()
    queued_sink.close(None)
    dropped_count = sum(event.count for event in filter_by_type(written, Dropped))
    assert len(filter_by_type(written, Alert)) == 30
    assert 0 < dropped_count == 3 * MAX_QUEUED_SCORES - 30 - len(filter_by_type(written, Score))


def test_file_names_are_escaped_in_csv(run_stub_agent, loud_wav, tmp_path):
    name = "=SUM(1,2) <b>\x1b[31m.wav"
    (tmp_path / name).symlink_to(loud_wav)
    run_stub_agent("--input", name, "@missing", "--csv", "out.csv", cwd=tmp_path)
    rows = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert [(row["input"], row["verdict"]) for row in rows] == [
        ("'=SUM(1,2) <b>\\x1b[31m.wav", "synthetic"),
        ("'@missing", "error"),
    ]
