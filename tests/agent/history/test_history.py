"""--history, the history command, retention and the migration from format 1."""

import hashlib
import json
import sqlite3
import subprocess
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from helpers.captures import build_pcap, build_rtp_stream
from helpers.in_process import run_batch
from helpers.support import AGENT_COMMAND, filter_by_name, read_csv_rows, run_ffmpeg, write_wav
from snap_agent.app.cli.main import main
from snap_agent.history.database import HISTORY_FORMAT
from snap_agent.model.inference import Model

FORMAT_1_DUMP = Path(__file__).parents[2] / "data/release-0.5.0/history.sql"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "calls").mkdir()


@pytest.fixture
def score_calls(stub_model_path):
    return lambda **settings: run_batch(stub_model_path, "calls", history="h.db", **settings)


@pytest.fixture
def two_calls(loud, quiet, working_directory):
    write_wav("calls/a.wav", np.stack([quiet[:80_000], loud[-80_000:]], 1))
    write_wav("calls/b.wav", quiet[:80_000])


@pytest.fixture
def list_history(capfd):
    def run_history_command(*arguments):
        capfd.readouterr()
        assert main(["history", "--history", "h.db", *arguments]) == 0
        stdout, stderr = capfd.readouterr()
        assert stderr == ""
        return [json.loads(line) for line in stdout.splitlines()]

    return run_history_command


def execute_sql(script):
    with closing(sqlite3.connect("h.db")) as database:
        database.executescript(script)


def get_verdicts(events):
    return [event["verdict"] for event in events]


def test_stored_results_are_recalled_after_a_rename(two_calls, score_calls, list_history):
    first_run = score_calls()
    Path("calls/a.wav").rename("calls/z.wav")
    second_run = score_calls(csv="a.csv", report="a.html", fail_on_alert=True)
    assert {event["event"] for event in second_run.events} == {"ready", "recalled"}
    assert second_run.exit_status == 3
    assert [(r["input"], r["channel"], r["verdict"]) for r in read_csv_rows(Path("a.csv"))] == [
        ("calls/b.wav", "", "not_detected"),
        ("calls/z.wav", "0", "not_detected"),
        ("calls/z.wav", "1", "synthetic"),
    ]
    assert "Channel 1 sounds synthetic from 0:00 to 0:04" in Path("a.html").read_text()

    def drop_fields(events, *names):
        return [json.loads(json.dumps(event | dict.fromkeys(names))) for event in events]

    summaries = first_run.get_events("summary")
    names = "time", "record_id", "label", "note"
    assert drop_fields(list_history(), *names) == drop_fields(summaries, *names)
    names = "time", "event", "input", "stream"
    assert drop_fields(second_run.get_results()[1:], *names) == drop_fields(summaries[:2], *names)
    assert Path("h.db").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("settings", [{"threshold": 0.5}, {"start": 1}, {"channel": (0,)}])
def test_other_settings_do_not_reuse_results(two_calls, score_calls, settings):
    score_calls()
    assert score_calls(**settings).get_events("recalled") == []


@pytest.mark.parametrize("is_replaced", [False, True])
def test_partial_copy_is_scored_again_when_complete(
    score_calls, list_history, loud, quiet, is_replaced
):
    samples = np.concatenate([quiet[:80_000], np.zeros(800_000), loud[:80_000]])
    complete = Path(write_wav("complete.wav", samples))
    Path("calls/call.wav").write_bytes(complete.read_bytes()[:-160_000])
    assert [gap["reason"] for gap in score_calls().get_events("gap")] == ["truncated file"]
    if is_replaced:
        complete.replace("calls/call.wav")
    else:
        Path("calls/call.wav").write_bytes(complete.read_bytes())
    [summary] = score_calls().get_events("summary")
    assert (summary["verdict"], summary["audio_s"]) == ("synthetic", 60)
    assert (
        get_verdicts(list_history()) == get_verdicts(score_calls().get_results()) == ["synthetic"]
    )


def test_rescan_reports_only_new_alerts(score_calls, list_history, loud, quiet):
    samples = np.concatenate([loud[:100_000], quiet[:200_000], loud[-100_000:]])
    write_wav("calls/a.wav", samples[:250_000])
    [first_alert] = score_calls().get_events("alert")
    write_wav("calls/a.wav", samples)
    rescan = score_calls()
    [second_alert] = rescan.get_events("alert")
    assert second_alert["end_s"] > 300_000 / 16_000 > first_alert["end_s"]
    assert rescan.get_events("clear") == []
    assert [row["alerts"] for row in list_history()] == [2]
    assert len(list_history("--alerts")) == 2


def test_another_call_under_the_same_name_alerts_and_keeps_both_rows(
    score_calls, list_history, loud
):
    for gain in 1.0, 0.99:
        write_wav("calls/last.wav", gain * loud[:100_000])
        assert len(score_calls().get_events("alert")) == 1
    assert get_verdicts(list_history()) == ["synthetic"] * 2


def test_grown_capture_does_not_repeat_its_alert(score_calls, list_history, loud):
    wav = write_wav("a.wav", loud[:160_000])
    audio = Path(run_ffmpeg(wav, "a.ulaw", "-f mulaw -ar 8000")).read_bytes()
    packets = build_rtp_stream([audio[i : i + 160] for i in range(0, len(audio), 160)])
    alert_counts = []
    for packet_count in 300, 500:
        Path("calls/a.pcap").write_bytes(build_pcap(packets[:packet_count]))
        alert_counts.append(len(score_calls().get_events("alert")))
    assert alert_counts == [1, 0]
    assert [(row["verdict"], row["audio_s"]) for row in list_history()] == [("synthetic", 10)]


def test_result_of_a_failed_model_is_not_reused(two_calls, score_calls, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Model, "score_blocks", lambda *_: 1 / 0)
        assert set(get_verdicts(score_calls().get_results())) == {"incomplete"}
    assert "synthetic" in get_verdicts(score_calls().get_events("summary"))


def test_report_audio_reads_stored_recordings_again_without_alerts(two_calls, score_calls):
    score_calls()
    rescan = score_calls(report="a.html", report_audio=True)
    assert (len(rescan.get_events("summary")), rescan.get_events("alert")) == (3, [])
    assert Path("a.html").read_text().count("data:audio/ogg") == 3


def test_filters_and_output_files(two_calls, score_calls, list_history):
    score_calls()
    execute_sql("UPDATE summaries SET time = time - 3 * 86400 WHERE json LIKE '%b.wav%'")
    filters = ["--since 1d", "--until 2d", "--since 2020-01-01", "--verdict synthetic"]
    assert [len(list_history(*options.split())) for options in filters] == [2, 1, 3, 1]
    assert [event["event"] for event in list_history("--alerts")] == ["alert"]
    assert list_history("--since", "1d", "--csv", "a.csv", "--report", "a.html") == []
    assert [row["model"] for row in read_csv_rows(Path("a.csv"))] == ["loud"] * 2
    assert "1 of 1</b> call(s)" in Path("a.html").read_text()


def test_match_searches_names_and_hashes_only(two_calls, score_calls, list_history):
    Path("calls/b.wav").rename('calls/"Zoë" 100%.wav')
    summary = score_calls().get_results()[0]
    for text in '"Zoë" 100%', summary["sha256"][20:28]:
        assert [row["input"] for row in list_history("--match", text)] == [summary["input"]]
    score_digits = str(summary["p_synthetic"])[2:9]
    for text in "verdict", "synthetic", score_digits, summary["time"][:10], summary["sha256"][:5]:
        assert list_history("--match", text) == []
    assert len(list_history("--alerts", "--match", "a.wav")) == 1


def test_retention_is_stored_in_the_file(two_calls, score_calls, list_history):
    score_calls(history_days=3650)
    execute_sql("UPDATE summaries SET time = time - 400 * 86400 WHERE json LIKE '%b.wav%'")
    assert score_calls().get_events("summary") == []
    assert len(list_history("--until", "365d")) == 1
    assert len(score_calls(history_days=2).get_events("summary")) == 1
    assert list_history("--until", "2d") == []
    execute_sql("UPDATE summaries SET time = time - 3 * 86400")
    assert len(score_calls().get_events("summary")) == 3


def test_new_history_keeps_365_days(two_calls, score_calls):
    score_calls()
    execute_sql("UPDATE summaries SET time = time - iif(json LIKE '%b.wav%', 366, 364) * 86400")
    assert [event["input"] for event in score_calls().get_events("summary")] == ["calls/b.wav"]


def test_format_1_opens_whole_and_reuses_no_clean_verdict(
    stub_model_path, score_calls, list_history, loud, quiet
):
    """The dump is of release 0.5.0, with placeholders for the hashes and ten-year-old times."""
    script = FORMAT_1_DUMP.read_text()
    for placeholder, file in {
        "MODEL_SHA256": stub_model_path,
        "SYNTHETIC_SHA256": write_wav(Path("calls/synthetic.wav"), loud[:80_000]),
        "GENUINE_SHA256": write_wav(Path("calls/genuine.wav"), quiet[:80_000]),
    }.items():
        script = script.replace(placeholder, hashlib.sha256(file.read_bytes()).hexdigest())
    execute_sql(script)
    content = Path("h.db").read_bytes()
    rows, alerts = list_history(), list_history("--alerts")
    assert (len(rows), len(alerts)) == (3, 1)
    assert list_history("--csv", "a.csv", "--report", "a.html") == []
    assert Path("h.db").read_bytes() == content

    run = score_calls()
    assert [(event["event"], event["verdict"]) for event in run.get_results()] == [
        ("summary", "not_detected"),
        ("recalled", "synthetic"),
    ]
    assert list_history()[:2] == [row for row in rows if row["input"] != "calls/genuine.wav"]
    [record_id] = [row["record_id"] for row in rows if row["verdict"] == "synthetic"]
    assert list_history("--alerts") == [alerts[0] | {"record_id": record_id}]
    assert len(list_history()) == 3
    with closing(sqlite3.connect("h.db")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (HISTORY_FORMAT,)


@pytest.mark.parametrize(
    ("script", "expected_message"),
    [
        (None, "is not a history"),
        ("CREATE TABLE other (a)", "is not a history"),
        (f"PRAGMA user_version = {HISTORY_FORMAT + 1}", "Upgrade snap-agent"),
    ],
)
def test_other_file_or_newer_format_is_not_modified(
    two_calls, score_calls, stub_model_path, capfd, script, expected_message
):
    if script is None:
        Path("h.db").write_text("user data")
    else:
        if "version" in script:
            score_calls()
        execute_sql(script)
    content = Path("h.db").read_bytes()
    assert main(["--model", str(stub_model_path), "--input", "calls", "--history", "h.db"]) == 2
    assert main(["history", "--history", "h.db"]) == 2
    assert capfd.readouterr().err.count(expected_message) == 2
    assert Path("h.db").read_bytes() == content


@pytest.mark.slow
def test_batch_killed_twenty_times_loses_nothing(stub_model_path, list_history, loud, quiet):
    rng = np.random.default_rng(0)
    names = [f"calls/{index:03}.wav" for index in range(200)]
    for index, name in enumerate(names):
        write_wav(name, (quiet if index % 2 else loud)[100 * index :][:100_000])
    command = [*AGENT_COMMAND, "--model", stub_model_path, "--input", "calls", "--history", "h.db"]
    events = []
    for _ in range(20):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as agent:
            event_count = len(events) + rng.integers(1, 25)
            while len(events) < event_count and (line := agent.stdout.readline()):
                events += [json.loads(line)] * (b'"recalled"' not in line)
            time.sleep(rng.uniform(0, 0.01))
            agent.kill()
            events += map(json.loads, agent.stdout)
    assert len(list_history()) > 20
    subprocess.run(command, check=True, capture_output=True)
    assert sorted(row["input"] for row in list_history() if row["speech_s"]) == names
    assert len(list_history()) == 200
    reported_alerts, stored_alerts = (
        Counter((alert["input"], alert["end_s"]) for alert in alerts)
        for alerts in (filter_by_name(events, "alert"), list_history("--alerts"))
    )
    assert reported_alerts and reported_alerts <= stored_alerts
