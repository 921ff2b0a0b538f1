"""The hook, the notification and the event log, and the queue in front of a sink."""

import json
import logging
import stat
from types import SimpleNamespace

import pytest

from helpers.events import READY, build_stream_events, build_summary, write_events
from snap_agent.sinks.event_log import EventLog
from snap_agent.sinks.hook import Hook
from snap_agent.sinks.outbox import QueuedSink

EVENTS = build_stream_events(build_summary(0.1, 0.95, 0.99))


def read_json_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_hook_runs_once_for_each_synthetic_speaker(tmp_path):
    write_events(Hook(["tee", "-a", str(tmp_path / "alerts")], timeout_s=60), EVENTS)
    assert [alert["speaker"] for alert in read_json_lines(tmp_path / "alerts")] == [1, 2]


def test_world_readable_log_becomes_private(tmp_path):
    (file := tmp_path / "events.log").touch()
    file.chmod(0o644)
    write_events(EventLog(file, max_bytes=10**6, backup_count=1), EVENTS)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert read_json_lines(file)[-1]["speakers"][1]["spans"] == [[4, 8], [16, 20]]


@pytest.mark.parametrize(
    ("error", "expected"),
    [(OSError(28, "No space"), "sink: No space"), (KeyError("x"), "sink: internal error: KeyErr")],
)
def test_sink_failure_is_logged_once(caplog, monkeypatch, error, expected):
    def raise_error(*arguments):
        raise error

    monkeypatch.setattr(logging.getLogger("snap_agent.sinks"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("snap_agent.sinks"), "propagate", False)
    queue = QueuedSink("sink", SimpleNamespace(write=raise_error, close=raise_error), False)
    queue.put(READY)
    queue.close(None)
    [message] = caplog.messages
    assert queue.has_failed
    assert message.startswith(expected)
