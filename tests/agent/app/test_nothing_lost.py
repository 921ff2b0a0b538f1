"""Unscored audio gets no clean verdict, and no output overwrites a user's file."""

import signal
from functools import partial

import numpy as np
import pytest

from helpers.in_process import InProcessAgent, run_batch
from helpers.support import Daemon, filter_by_type, find_free_port, read_csv_rows, write_wav
from snap_agent import Detector, Gap, Summary
from snap_agent.app.cli.main import main
from snap_agent.events import GapReason
from snap_agent.model.inference import Model
from snap_agent.pipeline.items import Speech, Unscored
from snap_exporter.data.clip_audio import segment_clip


@pytest.fixture
def loud_wav(loud, tmp_path):
    return write_wav(tmp_path / "loud.wav", loud[:100_000])


@pytest.mark.parametrize(("dropped_count", "verdict"), [(1, "not_detected"), (2, "incomplete")])
def test_over_a_tenth_unscored_is_incomplete(
    stub_model_path, quiet, tmp_path, dropped_count, verdict
):
    items = list(segment_clip(write_wav(tmp_path / "a.wav", quiet), 32_000))
    speech_indices = [index for index, item in enumerate(items) if isinstance(item, Speech)]
    for index in speech_indices[:dropped_count]:
        items[index] = Unscored.from_speech(items[index], GapReason.OVERLOADED)
    events = list(Detector(stub_model_path).create_scorer().score_items(items))
    [summary] = filter_by_type(events, Summary)
    assert (summary.verdict, len(filter_by_type(events, Gap))) == (verdict, dropped_count)
    assert summary.scored_s == pytest.approx(summary.speech_s - 2 * dropped_count - 0.25, abs=0.25)


def test_model_failure_gives_an_incomplete_summary(
    stub_model_path, loud_wav, tmp_path, monkeypatch
):
    monkeypatch.setattr(Model, "score_blocks", lambda *_: 1 / 0)
    assert run_batch(stub_model_path, loud_wav, csv=tmp_path / "a.csv").exit_status == 1
    last_row = read_csv_rows(tmp_path / "a.csv")[-1]
    assert (last_row["verdict"], last_row["scored_s"]) == ("incomplete", "0.0")


@pytest.mark.slow
def test_sighup_in_a_batch_leaves_a_row_for_every_input(stub_model_path, quiet, tmp_path):
    (tmp_path / "calls").mkdir()
    long_wav = write_wav(tmp_path / "calls/a.wav", np.tile(quiet, 120))
    (tmp_path / "calls/b.wav").symlink_to(long_wav)
    restore_sighup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # in case of nohup
    agent = Daemon(
        *("--model", stub_model_path, "--csv", tmp_path / "a.csv"),
        *("--input", tmp_path / "calls", long_wav),
        preexec_fn=restore_sighup,
    ).__enter__()
    agent.wait_for("score")
    assert agent.stop(signal.SIGHUP) == 1
    verdicts = [row["verdict"] for row in read_csv_rows(tmp_path / "a.csv")]
    assert verdicts == ["incomplete", "error", "error"]


@pytest.mark.parametrize(
    ("flag", "name"), [("--log-file", "a.wav"), ("--csv", "a.csv"), ("--report", "a.html")]
)
def test_output_never_replaces_another_type_of_file(
    stub_model_path, loud_wav, tmp_path, capfd, flag, name
):
    (tmp_path / name).write_text("user data")
    arguments = "--model", stub_model_path, "--input", loud_wav, flag, tmp_path / name
    assert main(list(map(str, arguments))) == 2
    assert name in capfd.readouterr().err
    assert (tmp_path / name).read_text() == "user data"


def test_previous_outputs_stay_until_there_are_new_results(stub_model_path, loud_wav, tmp_path):
    table, report, missing = tmp_path / "a.csv", tmp_path / "a.html", tmp_path / "missing.wav"
    outputs = {"csv": table, "report": report}
    assert run_batch(stub_model_path, loud_wav, **outputs).get_events("summary")
    assert report.stat().st_mode & 0o077 == 0
    contents = table.read_bytes(), report.read_bytes()
    assert run_batch(stub_model_path, missing, **outputs).exit_status == 1
    assert (table.read_bytes(), report.read_bytes()) == contents
    with InProcessAgent(stub_model_path, f"ws://:{find_free_port()}", loud_wav, **outputs) as agent:
        agent.wait_for("summary")
    assert len(read_csv_rows(table)) == 2
    run_batch(stub_model_path, missing, loud_wav, **outputs)
    assert [row["verdict"] for row in read_csv_rows(table)] == ["error", "synthetic"]
