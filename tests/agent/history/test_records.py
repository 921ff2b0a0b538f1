"""Records: their ids, labels, search and deletion, and the migration to format 3."""

import json
import sqlite3
import time
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from helpers.events import MODEL_INFO, ORIGIN, build_summary
from helpers.in_process import run_batch
from helpers.support import ROOT, read_csv_rows, write_wav
from snap_agent import Alert, Origin
from snap_agent.app.cli.main import main
from snap_agent.formatting.times import format_local_time, parse_time
from snap_agent.history.records import RecordFilter, open_records
from snap_agent.history.store import HistoryStore

HISTORY = Path("h.db")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def store():
    with closing(HistoryStore(HISTORY, MODEL_INFO, "")) as store:
        yield store


@pytest.fixture
def list_rows(capfd):
    def list_json_rows(*options):
        capfd.readouterr()
        assert main(["history", "--history", "h.db", *options]) == 0
        return list(map(json.loads, capfd.readouterr().out.splitlines()))

    return list_json_rows


def run_label(*arguments):
    return main(["label", *arguments, "--history", "h.db"])


def test_label_given_during_a_call_survives_its_summary(store, list_rows):
    store.write(Alert(ORIGIN, 0, 2, 0.99, event_id="first"))
    [provisional] = list_rows()
    assert run_label(provisional["record_id"], "genuine", "--note", "=1+1\nZoë") == 0
    store.write(build_summary(0.1, origin=Origin("other.wav", "2")))
    store.write(build_summary(0.99))
    [final] = list_rows("--label", "genuine")
    expected = {"record_id": "1", "label": "genuine", "note": "=1+1\nZoë", "audio_s": 24}
    assert final.items() >= expected.items()
    assert [row["record_id"] for row in list_rows("--alerts")] == ["1"]
    list_rows("--csv", "a.csv", "--report", "a.html")
    assert [row["note"] for row in read_csv_rows(Path("a.csv"))] == ["", "'=1+1\\nZoë"]
    assert "labelled <b>genuine</b>" in Path("a.html").read_text()
    assert run_label("1", "none") == 0
    assert [(row["label"], row["note"]) for row in list_rows()] == [
        (None, None),
        (None, "=1+1\nZoë"),
    ]


@pytest.mark.parametrize(
    "arguments",
    [("2", "genuine"), ("x' OR 1", "genuine"), ("1", "genuine", "--note", "x" * 10_001)],
)
def test_invalid_label_command_changes_nothing(store, list_rows, arguments):
    store.write(build_summary(0.99))
    assert run_label(*arguments) == 2
    assert list_rows()[0]["label"] is None


def test_labelled_result_outlives_the_growth_of_its_file(stub_model_path, list_rows, loud):
    for length in 80_000, 160_000, 240_000:
        run_batch(stub_model_path, write_wav("a.wav", loud[:length]), history=HISTORY)
        if length == 160_000:
            [row] = list_rows()
            assert list_rows("--alerts")[0]["record_id"] == row["record_id"]
            run_label(row["record_id"], "synthetic")
    assert [(row["audio_s"], row["label"]) for row in list_rows()] == [
        (10, "synthetic"),
        (15, None),
    ]


@pytest.mark.parametrize(
    ("record_filter", "expected_ids"),
    [
        (RecordFilter(), [3, 2, 1]),
        (RecordFilter("ZOË cards"), [1]),
        (RecordFilter("zoë loans"), []),
        (RecordFilter("%"), [2]),
        (RecordFilter("GRÜN"), [2]),
        (RecordFilter("abcdef"), [3]),
        (RecordFilter("abc"), []),
        (RecordFilter("verdict"), []),
        (RecordFilter(label="unreviewed"), [3, 1]),
        (RecordFilter(label="genuine"), [2]),
        (RecordFilter(outcome="review"), [3]),
        (RecordFilter(before_summary_id=3), [2, 1]),
        (RecordFilter(since=time.time() + 86_400), []),
    ],
)
def test_filter(store, record_filter, expected_ids):
    origin = Origin("app:auto", "1", caller="Zoë", metadata={"queue": "Cards"})
    store.write(build_summary(0.99, origin=origin))
    store.write(build_summary(0.99, origin=Origin("100%\udcff.wav", "2")))
    store.write(build_summary(0.8, review=True, sha256="abcdef" * 10))
    run_label("2", "genuine", "--note", "Frau Grün")
    with open_records(HISTORY) as records:
        assert [row.id for row in records.list_records(record_filter, 10)] == expected_ids


def test_deletion_removes_every_party_and_alert_from_the_files(store, list_rows):
    for stream, name in ("1", "secret.wav"), ("2", "other.wav"):
        for channel, peak in enumerate((0.1, 0.99)):
            origin = Origin(name, stream).select_channel(channel)
            if channel:
                store.write(Alert(origin, 0, 2, peak))
            store.write(build_summary(peak, origin=origin))
    with open_records(HISTORY) as records:
        records.delete_records(records.list_parties(records.find_record(2)))
    assert [row["input"] for row in list_rows() + list_rows("--alerts")] == ["other.wav"] * 3
    assert [file for file in Path().iterdir() if b"secret.wav" in file.read_bytes()] == []


@pytest.mark.parametrize("release", ["0.5.0", "0.6.0"])
def test_earlier_format_opens_whole_with_stable_ids(list_rows, release):
    with closing(sqlite3.connect(HISTORY)) as database:
        database.executescript(
            (ROOT / f"tests/data/release-{release}/history.sql").read_text("utf-8")
        )
        stored = [json.loads(line) for [line] in database.execute("SELECT json FROM summaries")]
    content, rows = HISTORY.read_bytes(), list_rows()
    assert HISTORY.read_bytes() == content
    assert [row | fields for row, fields in zip(rows, stored, strict=True)] == rows
    [flagged] = [row for row in rows if row["verdict"] == "synthetic"]
    assert run_label(flagged["record_id"], "synthetic") == 0
    flagged["label"] = "synthetic"
    assert list_rows() == rows
    assert [alert["record_id"] for alert in list_rows("--alerts")] == [flagged["record_id"]]
    with closing(sqlite3.connect(HISTORY)) as database, database:  # as that release's agent writes
        database.execute(
            "REPLACE INTO summaries VALUES (NULL, 0, 1, NULL, '', '', 0, ?)",
            [json.dumps(stored[0])],
        )
    with open_records(HISTORY) as records:
        ids = [str(row.id) for row in records.list_records(RecordFilter(), 10)]
    assert ids[::-1] == [row["record_id"] for row in list_rows()]
    assert len(ids) == len(rows) + 1


def test_yesterday_begins_at_local_midnight():
    midnight = datetime.now().replace(hour=0, minute=0, second=0, microsecond=0)
    assert parse_time("yesterday") == (midnight - timedelta(1)).timestamp()
    assert format_local_time(parse_time("today") - 60) == "Yesterday 23:59"
    assert format_local_time(parse_time("2020-01-31 14:05")) == "2020-01-31 14:05"
