"""`snap-agent schema`, and the fields that identify an alert or a summary."""

import getpass
import json
import socket

import pytest
from jsonschema import Draft202012Validator

from helpers.events import build_summary
from helpers.in_process import run_batch
from helpers.support import write_wav
from snap_agent import Alert, Detector, Summary, to_json
from snap_agent.app.cli.main import main


@pytest.fixture
def validator(capsys):
    assert main(["schema"]) == 0
    schema = json.loads(capsys.readouterr().out)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize(
    "change",
    [{"event": "other"}, {"verdict": "fine"}, {"sha256": None}, {"spans": [[1]]}, {"stream": 1}],
)
def test_schema_rejects_an_invalid_summary(validator, change):
    fields = json.loads(to_json(build_summary(0.1, 0.99)))
    assert validator.is_valid(fields)
    assert not validator.is_valid(fields | change)


def test_alerts_and_summaries_are_identified_alike_in_every_output(stub_model_path, loud, tmp_path):
    wav = write_wav(tmp_path / "a.wav", loud[:64_000])
    log_file, table = tmp_path / "a.log", tmp_path / "a.csv"
    agent = run_batch(stub_model_path, wav, log_file=log_file, csv=table, threshold=0.8)
    alert, summary = agent.get_events("alert") + agent.get_events("summary")
    expected = {"host": socket.gethostname(), "user": getpass.getuser(), "model": "loud"}
    for event in alert, summary:
        assert event.items() >= (expected | {"threshold": 0.8}).items()
        assert log_file.read_text().count(event["event_id"]) == 1
    assert summary["event_id"] in table.read_text()
    api_events = Detector(stub_model_path).scan(wav)
    api_ids = {event.event_id for event in api_events if isinstance(event, Alert | Summary)}
    assert len(api_ids - {None, alert["event_id"], summary["event_id"]}) == 2
