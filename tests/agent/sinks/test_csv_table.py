"""The CSV: its columns, its permissions, and what survives a failed write."""

import json
import stat
from contextlib import suppress
from dataclasses import replace

import pytest

from helpers.events import ORIGIN, build_summary, write_events
from helpers.support import read_csv_rows
from snap_agent import Error
from snap_agent.sinks.csv_table import SummaryTable

RELEASE_0_5_COLUMNS = (
    "input stream call_id channel track verdict p_synthetic audio_s speech_s alerts message "
    "scored_s review finding first_alert_s spans caller callee began sha256 model model_sha256 "
    "threshold version time"
)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a.csv"


def write_table(file, *events, append=False):
    write_events(SummaryTable(file, append), events)
    return read_csv_rows(file)


def test_speakers_share_the_row_of_their_stream(file):
    row, error_row = write_table(file, build_summary(0.1, 0.99, 0.2), Error("b.wav", "empty"))
    assert " ".join(row).startswith(RELEASE_0_5_COLUMNS)
    assert (row["speaker_count"], row["speaker"], row["verdict"]) == ("3", "1", "synthetic")
    assert row["finding"].startswith("Speaker 2 of 3 sounds synthetic")
    assert row["spans"] == "4.0 to 8.0; 16.0 to 20.0"
    expected = {"speaker": 1, "verdict": "synthetic", "p_synthetic": 0.99, "speech_s": 8.0}
    assert json.loads(row["speakers"])[1] == expected
    assert (error_row["verdict"], error_row["speakers"]) == ("error", "")


def test_low_recall_is_stated_in_words(file):
    summaries = (build_summary(0.1, expected_recall=recall) for recall in (0.3, 0.8))
    rough, clean = write_table(file, *summaries)
    assert (rough["expected_recall"], rough["speaker"]) == ("0.3", "0")
    assert "too rough to judge" in rough["finding"]
    assert clean["finding"] == "Nothing synthetic was detected in the voice."


@pytest.mark.parametrize("terminator", ["\r\n", ""])
def test_append_adds_columns_to_an_older_table(file, terminator):
    header = ",".join(f'"{column}"' for column in RELEASE_0_5_COLUMNS.split())
    long_name = "x" * 200_000
    file.write_text(f'{header}\r\n"{long_name}","7"{terminator}', "utf-8-sig")
    old_row, new_row = write_table(file, build_summary(0.1, 0.99), append=True)
    assert (old_row["input"], old_row["stream"]) == (long_name, "7")
    assert (new_row["input"], new_row["speaker"]) == ("call.wav", "1")


@pytest.mark.parametrize(
    ("existing_mode", "append", "expected_mode"),
    [(None, False, 0o600), (0o644, False, 0o600), (0o644, True, 0o600), (0o640, True, 0o640)],
)
def test_table_is_never_world_readable(file, existing_mode, append, expected_mode):
    if existing_mode:
        write_table(file, build_summary(0.1))
        file.chmod(existing_mode)
    write_table(file, build_summary(0.1), append=append)
    assert stat.S_IMODE(file.stat().st_mode) == expected_mode


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("max_bytes", [0, 100, 500, 600])
def test_failed_write_keeps_the_existing_table(file, limit_file_size, append, max_bytes):
    write_table(file, build_summary(0.1))
    content, table = file.read_bytes(), SummaryTable(file, append)
    with limit_file_size(max_bytes):
        with suppress(OSError):  # the sink's queue logs this, and carries on
            table.write(build_summary(0.1, 0.99, 0.2))
        with pytest.raises(OSError, match=r"too large|is full"):
            table.close()
    assert (file.read_bytes(), list(file.parent.iterdir())) == (content, [file])


@pytest.mark.parametrize("append", [False, True])
def test_row_is_retried_once_the_disk_has_space(file, limit_file_size, append):
    write_table(file, build_summary(0.1, origin=replace(ORIGIN, input="old")))
    table = SummaryTable(file, append)
    with limit_file_size(50), pytest.raises(OSError, match="too large"):
        table.write(build_summary(0.1, origin=replace(ORIGIN, input="first")))
    write_events(table, [build_summary(0.1, origin=replace(ORIGIN, input="second"))])
    assert [row["input"] for row in read_csv_rows(file)] == ["old"] * append + ["first", "second"]


def test_existing_table_is_replaced_only_on_close(file):
    write_table(file, build_summary(0.1))
    link = file.with_name("link.csv")
    link.symlink_to(file)
    table = SummaryTable(link, append=False)
    table.write(build_summary(0.99))
    assert [row["verdict"] for row in read_csv_rows(file)] == ["not_detected"]
    table.close()
    assert [row["verdict"] for row in read_csv_rows(file)] == ["synthetic"]
    assert link.is_symlink()
