"""--metadata: spreadsheet variants, matching, and the outputs that the values reach."""

import json
from dataclasses import asdict

import numpy as np
import pytest

from helpers.in_process import run_batch
from helpers.support import read_csv_rows, write_wav
from snap_agent import ConfigError, Origin
from snap_agent.app.cli.main import main
from snap_agent.sources.files.metadata.dates import DateParser
from snap_agent.sources.files.metadata.join import MetadataJoin

CLEAN = (
    "file,call_id,caller,began,channel_0,channel_1,account_id\n"
    "a.wav,C-1,+4420,2027-01-31T14:30:00Z,agent,Zoë,007\n"
)
EXPECTED = {
    "call_id": "C-1",
    "caller": "+4420",
    "began": "2027-01-31T14:30:00.000Z",
    "party": "Zoë",
    "metadata": {"account_id": "007"},
}


@pytest.fixture
def create_join(tmp_path):
    def write_and_load(content):
        (tmp_path / "m.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return MetadataJoin(tmp_path / "m.csv")

    return write_and_load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", delimiter) for delimiter in (";", "\t", "|", " , ")),
        *(CLEAN.replace("\n", terminator) for terminator in ("\r\n", "\r", ",,\n", "\n\n,,,\n")),
        *(prefix + CLEAN for prefix in ("\ufeff", "sep=,\n", "Recording,March\n\n", CLEAN)),
        CLEAN.replace("file,call_id", "File Name,CALL ID").replace("account_id", "Account ID"),
        CLEAN.replace("channel_0,channel_1", "Left,Right"),
        CLEAN.replace("007", '="007"'),
        *(CLEAN.replace("a.wav", name) for name in ("A.WAV", "a", "calls/a.wav", r"D:\x\a.wav")),
    ],
)
def test_variant_gives_the_clean_result(create_join, content):
    origin = create_join(content).describe_origin(Origin("calls/a.wav", "1").select_channel(1))
    assert asdict(origin).items() >= EXPECTED.items()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "no header with a column named file"),
        (CLEAN.encode("cp1252"), "CSV UTF-8"),
        ("file,began\n\na,01/02/2027", "line 3: began '01/02/2027' is ambiguous"),
        ("file,began\na,01/02/2027\nb,13/01/2027\nc,01/13/2027", "'01/02/2027' is ambiguous"),
        ("file,began\na,46418.6", "'46418.6' is not a date"),
        ("file,began\na,31/02/2027", "'31/02/2027' is not a date"),
        ("file,caller\na,4.42079E+11", "line 2: caller is '4.42079E"),
        ('file,caller\na,"Doe\nb,Roe', "line 2 is not valid CSV"),
        ("file,caller\na,Doe, J", "line 2 has more cells"),
        ("file,Caller,caller\n", "two columns named caller"),
        ("file,channel 1,channel 2\n", "channels count from 0"),
    ],
)
def test_unusable_file_is_rejected_with_its_cause(create_join, content, expected):
    with pytest.raises(ConfigError, match=expected):
        create_join(content)


@pytest.mark.parametrize(
    "column",
    [
        ["01/02/2027 14:30", "31/01/2027"],
        ["2/1/27 2:30 PM", "1/31/27"],
        ["01.02.2027 14:30:00"],
        ["2027/2/1 14:30"],
        ["Mon, 1 Feb 2027 14:30"],
        ["February 1st, 2027 2:30 p.m."],
    ],
)
def test_regional_date_is_parsed(column):
    assert DateParser(column).parse_date(column[0]).isoformat() == "2027-02-01T14:30:00"


def test_recording_never_gets_the_row_of_another(create_join, caplog):
    join = create_join("file,call_id\nmon/a.wav,1\ntue/a.wav,2\nb.wav,3\nb.wav,4\n")
    names = "x/mon/a.wav", "tue/a.wav", "wed/a.wav", "b.wav"
    actual = [join.describe_origin(Origin(name, "1")).call_id for name in names]
    assert actual == ["1", "2", None, None]
    join.log_unmatched_counts()
    for message in "lines 4 and 5 both match", "2 of 4 rows matched no", "2 input(s) have no row":
        assert message in caplog.text


def test_appended_row_applies_from_the_next_stream(create_join):
    join, origin = create_join(CLEAN), Origin("b.wav", "1")
    join.describe_origin(origin)
    create_join(CLEAN + "b.wav,C-2,,,agent,customer\n")
    assert join.describe_origin(origin, is_last_use=True).call_id is None
    described = join.describe_origin(origin)
    assert (described.call_id, described.party) == ("C-2", None)  # mono holds both parties


def test_values_reach_every_output_and_follow_the_current_file(
    stub_model_path, loud, quiet, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    samples = np.stack([quiet[100_000:148_000], loud[:48_000]], axis=1)
    for name in "a.wav", "copy.wav":
        write_wav(name, samples)
    (table := tmp_path / "m.csv").write_text(CLEAN, "utf-8")
    settings = {"metadata": table, "history": "h.db"}
    agent = run_batch(stub_model_path, "a.wav", csv="a.csv", report="a.html", **settings)
    events = [event for event in agent.events if event.get("channel") == 1]
    assert {"start", "alert", "summary"} <= {event["event"] for event in events}
    assert all(event.items() >= EXPECTED.items() for event in events)
    row = read_csv_rows(tmp_path / "a.csv")[1]
    assert (row["party"], json.loads(row["metadata"])) == ("Zoë", EXPECTED["metadata"])
    report = (tmp_path / "a.html").read_text("utf-8")
    assert "Zoë (channel 1) sounds synthetic" in report and "<dd>007</dd>" in report

    table.write_text(CLEAN.replace("007", "008"), "utf-8")
    recalled = run_batch(stub_model_path, "a.wav", "copy.wav", **settings).get_events("recalled")
    actual = {(event["input"], event.get("call_id"), event.get("party")) for event in recalled}
    assert actual == {("a.wav", "C-1", "agent"), ("a.wav", "C-1", "Zoë"), ("copy.wav", None, None)}
    capfd.readouterr()
    assert main(["history", "--history", "h.db", "--json", "--match", "008"]) == 0
    stored = map(json.loads, capfd.readouterr().out.splitlines())
    assert [event["metadata"] for event in stored] == [{"account_id": "008"}] * 2
