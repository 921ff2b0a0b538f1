"""--follow gives the verdicts of a batch, however a file is written."""

import errno
import hashlib
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from helpers.in_process import InProcessAgent, run_batch
from helpers.support import encode_pcm16, read_csv_rows, run_ffmpeg, wait_until, write_wav
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.sources.files import watcher
from snap_agent.sources.files.reader import FileReader
from snap_agent.sources.files.tail import tail_file
from snap_agent.sources.files.watcher import DirectoryWatcher

IDLE_S = 0.15
LONG_IDLE_S = 3600  # so that a tail ends only at a stop
WAV_HEADER_BYTES = 44


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "calls").mkdir()


@pytest.fixture
def follow_calls(stub_model_path):
    def create_agent(**settings):
        return InProcessAgent(
            stub_model_path, "calls", follow=True, **{"idle_s": IDLE_S} | settings
        )

    return create_agent


def encode_wav(samples, is_finalized=True):
    content = bytearray(write_wav(Path("scratch.wav"), samples).read_bytes())
    if not is_finalized:
        content[4:8] = content[40:44] = bytes(4)
    return bytes(content)


def write_at(file, offset, data):
    with Path(file).open("r+b", buffering=0) as output:
        output.seek(offset)
        output.write(data)


def append_bytes(file, data):
    write_at(file, Path(file).stat().st_size, data)


def hash_file(file):
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


def wait_for_result(agent, file):
    """Return the latest result once it is for the current content of `file`."""
    sha256 = hash_file(file)

    def get_current_result():
        return next((r for r in agent.get_results()[-1:] if r.get("sha256") == sha256), None)

    return wait_until(get_current_result, f"a result for {file}")


def read_stored_verdicts(history="h.db"):
    with closing(sqlite3.connect(history)) as database:
        return database.execute("SELECT sha256, verdict FROM summaries ORDER BY id").fetchall()


def test_grown_file_is_scored_again_without_repeating_its_alert(follow_calls, loud):
    file = Path("calls/a.wav")
    file.write_bytes(encode_wav(loud[:0], is_finalized=False))
    with follow_calls() as agent:
        time.sleep(3 * IDLE_S)  # a header without audio is not an error
        for index, samples in enumerate([loud[:100_000], loud[100_000:200_000]]):
            append_bytes(file, encode_pcm16(samples))
            wait_for_result(agent, file)
            file = file.rename(f"calls/{index}.wav")
        wait_for_result(agent, write_wav("calls/last.wav", 0.01 * loud[:50_000]))
    complete_results = [result for result in agent.get_results() if "sha256" in result]
    assert [(r["audio_s"], r["alerts"]) for r in complete_results] == [
        (6.25, 1),
        (12.5, 1),
        (3.125, 0),
    ]
    assert (len(agent.get_events("alert")), agent.get_events("error")) == (1, [])


def test_restart_recalls_unchanged_files_and_scores_grown_ones(follow_calls, loud, quiet):
    Path("calls/a.wav").write_bytes(encode_wav(loud[:100_000], is_finalized=False))
    Path("calls/b.wav").write_bytes(encode_wav(quiet[:100_000], is_finalized=False))
    with follow_calls(history="h.db", csv="a.csv") as agent:
        agent.wait_for("summary", 2)
    shutil.move("calls/a.wav", "calls/renamed.wav")
    append_bytes("calls/b.wav", encode_pcm16(loud[-100_000:]))
    with follow_calls(history="h.db", csv="a.csv") as agent:
        agent.wait_for("summary")
        agent.wait_for("recalled")
    assert [alert["input"] for alert in agent.get_events("alert")] == ["calls/b.wav"]
    assert read_stored_verdicts() == [
        (hash_file(name), "synthetic") for name in ("calls/renamed.wav", "calls/b.wav")
    ]
    assert len(read_csv_rows(Path("a.csv"))) == 3


def test_selection_end_gives_one_summary(follow_calls, loud):
    with follow_calls(end=3) as agent:
        Path("scratch").write_bytes(encode_wav(loud, is_finalized=False))
        Path("scratch").rename("calls/a.wav")
        agent.wait_for("summary")
        time.sleep(3 * IDLE_S)
    assert [result["audio_s"] for result in agent.get_results()] == [3]


@pytest.mark.parametrize("is_preallocated", [False, True])
def test_file_overwritten_while_tailed_gets_no_clean_verdict(
    follow_calls, loud, quiet, is_preallocated
):
    samples = np.concatenate([quiet[:100_000], quiet[:100_000] * (not is_preallocated)])
    write_wav("calls/a.wav", samples)
    with follow_calls(history="h.db", idle_s=LONG_IDLE_S) as agent:
        agent.wait_for("score")
        write_at("calls/a.wav", WAV_HEADER_BYTES, encode_pcm16(loud[:150_000]))
    [summary] = agent.get_results()
    assert summary["verdict"] != "not_detected" and "sha256" not in summary
    with follow_calls(history="h.db") as agent:
        assert wait_for_result(agent, "calls/a.wav")["verdict"] == "synthetic"


def test_tail_ends_with_a_gap_if_streamed_audio_was_overwritten(loud, quiet):
    file = write_wav(Path("calls/a.wav"), quiet[:100_000])
    reader = FileReader(SegmenterFactory(32_000), compute_hashes=True, idle_s=IDLE_S)
    items = tail_file(file, reader, time.monotonic())
    next(items)
    write_at(file, WAV_HEADER_BYTES, encode_pcm16(loud[:1000]))
    *_, gap, ended, _ = items
    assert (gap.reason, ended.is_truncated, ended.sha256) == ("file changed", True, None)


def test_content_that_is_already_stored_is_reported_after_an_overwrite(follow_calls, loud, quiet):
    with follow_calls() as agent:
        for samples, verdict in [(loud, "synthetic"), (quiet, "not_detected")] * 2:
            file = write_wav("calls/a.wav", samples[:80_000])
            assert wait_for_result(agent, file)["verdict"] == verdict


def test_audio_written_during_a_pause_is_scored_after_it(follow_calls, loud, quiet):
    Path("calls/a.wav").write_bytes(encode_wav(quiet[:100_000], is_finalized=False))
    with follow_calls(idle_s=LONG_IDLE_S) as agent:
        agent.wait_for("score")
        agent.send_command("pause")
        append_bytes("calls/a.wav", encode_pcm16(loud[:100_000]))
        time.sleep(0.3)
        assert agent.get_events("alert") == []
        agent.send_command("resume")
        agent.wait_for("alert")
    assert agent.get_events("skipped") == []


def test_file_that_grows_in_steps_shorter_than_a_block(follow_calls, loud, quiet):
    Path("calls/a.wav").write_bytes(encode_wav(quiet[:80_000], is_finalized=False))
    with follow_calls(history="h.db") as agent:
        wait_for_result(agent, "calls/a.wav")
        for samples in np.split(loud[16_000:64_000], 3):
            append_bytes("calls/a.wav", encode_pcm16(samples))
            result = wait_for_result(agent, "calls/a.wav")
    assert (result["verdict"], result["audio_s"]) == ("synthetic", 8)
    assert read_stored_verdicts() == [(hash_file("calls/a.wav"), "synthetic")]


@pytest.mark.parametrize(
    "name", ["a.wav", "a.mp3", "a.opus", "a.flac", "a.mkv", "a.webm", "a.m4a", "a.gsm"]
)
def test_tailed_file_gives_the_summary_of_a_batch(follow_calls, stub_model_path, loud, name):
    wav = write_wav("scratch.wav", loud[:100_000])
    file = run_ffmpeg(wav, Path("calls", name), "-ar 8000" if name == "a.gsm" else "")
    [expected] = run_batch(stub_model_path, "calls", csv="a.csv").get_results()
    os.utime(file, (time.time() + 86_400,) * 2)  # always tailed first, on any machine
    with follow_calls() as agent:
        actual = wait_for_result(agent, file)
    assert agent.get_results() == [actual]
    assert actual | {"time": 0, "event_id": 0} == expected | {"time": 0, "event_id": 0}


def test_truncated_file_gives_a_gap(follow_calls, quiet):
    Path("calls/a.wav").write_bytes(encode_wav(quiet[:160_000])[:-160_000])
    with follow_calls() as agent:
        assert wait_for_result(agent, "calls/a.wav")["verdict"] == "incomplete"
    [gap] = agent.get_events("gap")
    assert (gap["start_s"], gap["end_s"], gap["reason"]) == (5, 10, "truncated file")


def test_unreadable_directory_is_reported_once_and_retried(follow_calls, quiet, monkeypatch):
    Path("calls/private").mkdir()
    file = write_wav("calls/private/a.wav", quiet[:50_000])
    scandir, denied_listings = os.scandir, []

    def deny_three_listings(path):  # root ignores permission bits
        if str(path).endswith("private") and len(denied_listings) < 3:
            denied_listings.append(path)
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_three_listings)
    with follow_calls() as agent:
        wait_for_result(agent, file)
    errors = [(error["input"], error["message"]) for error in agent.get_events("error")]
    assert (errors, agent.exit_status) == ([("calls/private", "Permission denied")], 1)


def test_history_and_log_inside_the_directory_are_not_read(follow_calls, quiet):
    """If the agent lost its locks, a reader that closes the database would delete the WAL."""
    script = """
import sqlite3
database = sqlite3.connect("calls/h")
print(*database.execute("SELECT count(*) FROM summaries"))
database.close()
"""
    raw = {"raw_format": "s16le", "raw_rate": 8000}
    with follow_calls(history="calls/h", log_file="calls/events.log", **raw) as agent:
        for count in 1, 2:
            write_wav("scratch.wav", quiet[: 50_000 * count] / count)
            wait_for_result(agent, Path("scratch.wav").rename(f"calls/{count}.wav"))
            time.sleep(3 * IDLE_S)
            output = subprocess.check_output([sys.executable, "-c", script], text=True)
            assert output.strip() == f"({count},)"
    assert (len(agent.get_results()), agent.get_events("error")) == (2, [])


def test_watcher_reports_every_type_of_change():
    Path("calls/old").mkdir()
    Path("calls/old/a").write_text("a")
    Path("calls/loop").symlink_to(".")
    errors = []
    directory_watcher = DirectoryWatcher("calls", lambda path, error: errors.append(path))
    sizes = {}

    def wait_for_sizes(expected):
        def apply_changes():
            sizes.update({p: s and s.st_size for p, s in directory_watcher.poll_changes(0).items()})
            return {path: size for path, size in sizes.items() if size} == expected

        wait_until(apply_changes, expected)

    wait_for_sizes({"calls/old/a": 1})
    Path("calls/old").rename("calls/new")
    wait_for_sizes({"calls/new/a": 1})
    append_bytes("calls/new/a", b"b")
    wait_for_sizes({"calls/new/a": 2})
    shutil.rmtree("calls/new")
    Path("calls/new").write_text("abc")
    wait_for_sizes({"calls/new": 3})
    assert errors == []
    Path("calls").rename("elsewhere")
    wait_for_sizes({})
    Path("elsewhere").rename("calls")
    wait_for_sizes({"calls/new": 3})
    assert errors == ["calls"]


def test_watcher_checks_a_bounded_number_of_files_and_reaches_all(monkeypatch):
    for index in range(1000):
        Path(f"calls/{index}").touch()
    directory_watcher = DirectoryWatcher("calls", lambda path, error: pytest.fail(path))
    assert len(directory_watcher.poll_changes(0)) == 1000
    checked_paths, read_status = [], watcher.read_status
    monkeypatch.setattr(
        watcher, "read_status", lambda path: checked_paths.append(path) or read_status(path)
    )
    assert directory_watcher.poll_changes(0) == {}
    assert len(checked_paths) < 100
    for index in range(1000):
        Path(f"calls/{index}").write_text("changed")
    assert len({path for _ in range(32) for path in directory_watcher.poll_changes(0)}) == 1000


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_write_schedule_ends_with_the_batch_verdict(
    follow_calls, stub_model_path, loud, quiet, seed
):
    """Also, every result that carries the hash of some version has that version's verdict."""
    rng = np.random.default_rng(seed)

    def draw_audio():
        samples = [quiet, quiet, quiet, loud, 0 * quiet][rng.integers(5)]
        return samples[rng.integers(200_000) :][: rng.integers(2000, 70_000)]

    file = Path("calls/0.wav")
    file.write_bytes(encode_wav(draw_audio(), is_finalized=seed % 2))
    Path("versions").mkdir()
    results = []
    for _ in range(3):  # each iteration is a restart
        with follow_calls(history="h.db") as agent:
            for _ in range(rng.integers(2, 8)):
                shutil.copy(file, f"versions/{hash_file(file)}.wav")
                time.sleep(IDLE_S * rng.choice([0, 0.2, 0.9, 1.5, 3]))
                sample_count = (file.stat().st_size - WAV_HEADER_BYTES) // 2
                offset = WAV_HEADER_BYTES + 2 * int(rng.integers(1000, sample_count + 1))
                match rng.choice(
                    ["append"] * 3
                    + ["overwrite", "replace", "truncate", "rename", "pause", "resume"]
                ):
                    case "append":
                        append_bytes(file, encode_pcm16(draw_audio()))
                    case "overwrite":
                        write_at(file, offset, encode_pcm16(draw_audio()))
                    case "replace":
                        file.write_bytes(encode_wav(draw_audio()))
                    case "truncate":
                        os.truncate(file, offset)
                    case "rename":
                        file = file.rename(f"calls/{int(file.stem) + 1}.wav")
                    case command:
                        agent.send_command(str(command))
            if is_final := len(results) == 2:
                agent.send_command("resume")
                wait_for_result(agent, file)
        results.append(agent.get_results())
    assert is_final and agent.exit_status == 0

    shutil.copy(file, f"versions/{hash_file(file)}.wav")
    batch_results = run_batch(stub_model_path, "versions", csv="a.csv").get_results()
    expected = {result["sha256"]: result["verdict"] for result in batch_results}
    assert results[-1][-1]["verdict"] == expected[hash_file(file)]
    reported = [(result.get("sha256"), result["verdict"]) for run in results for result in run]
    for sha256, verdict in reported + read_stored_verdicts():
        allowed = [expected.get(sha256, verdict)] if sha256 else ["synthetic"]
        assert verdict in [*allowed, "incomplete"]
    [result] = run_batch(stub_model_path, "calls", history="h.db").get_results()
    assert result["verdict"] == expected[hash_file(file)]
