"""--keep-audio: what is stored, what is deleted, and what survives a failure."""

import signal
import socket
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from helpers.events import MODEL_INFO, build_summary
from helpers.in_process import InProcessAgent, run_batch
from helpers.support import (
    AUDIOSOCKET_ID,
    Daemon,
    build_audiosocket_audio,
    find_free_port,
    run_ffmpeg,
    send_audiosocket_call,
    wait_until,
    write_wav,
)
from snap_agent import Alert, ConfigError, Detector, Origin, Score, Start
from snap_agent.app.cli.main import main
from snap_agent.app.config.settings import load_settings
from snap_agent.audio.reader import read_mono
from snap_agent.history.audio import recorder, recording
from snap_agent.history.audio.directory import AudioDirectory
from snap_agent.history.records import RecordFilter, open_records
from snap_agent.history.store import HistoryStore

HISTORY, AUDIO_DIRECTORY = Path("h.db"), Path("h.db.audio")
SECOND = np.full(16_000, 0.5, np.float32)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("calls").mkdir()


@pytest.fixture
def score_calls(stub_model_path):
    defaults = {"history": HISTORY, "keep_audio": True}
    return lambda **settings: run_batch(stub_model_path, "calls", **defaults | settings)


def read_stored_audio():
    """Return the StoredAudio by (input's stem, channel), having checked for unlisted files."""
    with open_records(HISTORY) as records:
        directory = AudioDirectory(HISTORY, records.open_transaction)
        stored = {
            (Path(row.summary.origin.input).stem, row.summary.origin.channel): audio
            for row in records.list_records(RecordFilter(), 100)
            if (audio := directory.read_audio(row.id))
        }
    assert {file.resolve() for file in AUDIO_DIRECTORY.glob("*.wav")} == {
        audio.content for audio in stored.values()
    }
    return stored


def list_stored_names():
    return sorted({name for name, _ in read_stored_audio()})


def label_call(name):
    with open_records(HISTORY) as records:
        records.set_label(*records.list_records(RecordFilter(name), 1), "genuine")


def test_flagged_calls_are_stored_whole_exactly_and_privately(score_calls, loud, quiet):
    late_clone = write_wav("late.wav", np.concatenate([quiet, loud[:80_000]]))
    run_ffmpeg(late_clone, "calls/late.wav", "-ar 8000")
    write_wav("calls/stereo.wav", np.stack([quiet[:80_000], loud[-80_000:]], 1))
    write_wav("calls/close.wav", loud[:64_000] / 3)
    write_wav("calls/genuine.wav", quiet)
    assert score_calls().exit_status == 0
    stored = read_stored_audio()
    assert stored.keys() == {("late", None), ("stereo", 0), ("stereo", 1), ("close", None)}
    file = stored["late", None].content
    for samples in read_mono(file), soundfile.read(file, dtype="float32")[0]:
        np.testing.assert_allclose(samples, read_mono(Path("calls/late.wav")), atol=1e-6)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in AUDIO_DIRECTORY.iterdir()}
    assert (modes, stat.S_IMODE(AUDIO_DIRECTORY.stat().st_mode)) == ({0o600}, 0o700)


def test_no_audio_is_stored_by_default_and_a_later_run_adds_it(score_calls, loud, quiet):
    write_wav("calls/a.wav", loud)
    write_wav("calls/b.wav", quiet[:80_000])
    score_calls(keep_audio=False)
    assert sorted(path.name for path in Path().iterdir()) == ["calls", "h.db"]
    assert HISTORY.stat().st_size < loud.size / 2
    label_call("a.wav")
    run = score_calls()
    assert [event["event"] for event in run.get_results()] == ["summary", "recalled"]
    assert (run.get_events("alert"), list_stored_names()) == ([], ["a"])
    assert score_calls().get_events("summary") == []
    with open_records(HISTORY) as records:
        assert [row.id for row in records.list_labelled()] == [1]


def test_keep_audio_implies_the_default_history():
    assert load_settings(None, {"keep_audio": True}).history.endswith("history.db")


@pytest.mark.parametrize("follow", [False, True])
def test_stored_audio_is_not_read_as_an_input(stub_model_path, loud, follow):
    write_wav("calls/a.wav", loud[:80_000])
    settings = {"history": "calls/h.db", "keep_audio": True, "idle_s": 0.1}
    run_batch(stub_model_path, "calls", **settings)
    with InProcessAgent(stub_model_path, "calls", follow=follow, **settings) as agent:
        agent.wait_for("recalled")
        if follow:
            write_wav("calls/z.wav", loud[-80_000:])
            agent.wait_for("summary")
    assert {event.get("input") for event in agent.events} <= {None, "calls/a.wav", "calls/z.wav"}


def test_retention_spares_labelled_calls(score_calls, loud):
    for index, name in enumerate(["labelled", "old", "recent"]):
        write_wav(f"calls/{name}.wav", loud[index:80_000])
    score_calls()
    label_call("labelled")
    with closing(sqlite3.connect(HISTORY)) as database, database:
        newest_row = database.execute("SELECT max(rowid) FROM audio").fetchone()
        database.execute(
            "UPDATE audio SET time = time - iif(rowid = ?, 29, 31) * 86400", newest_row
        )
    assert score_calls(keep_audio=False).get_events("summary") == []
    assert list_stored_names() == ["labelled", "recent"]
    assert score_calls(audio_days=7).get_events("summary") == []
    assert list_stored_names() == ["labelled"]
    with closing(sqlite3.connect(HISTORY)) as database, database:
        for table in "summaries", "alerts":
            database.execute(f"UPDATE {table} SET time = 0")
        database.commit()
        HistoryStore(HISTORY, MODEL_INFO, "").close()
        counts = "SELECT count(*), (SELECT count(*) FROM alerts) FROM summaries"
        assert (database.execute(counts).fetchone(), list_stored_names()) == ((1, 1), ["labelled"])


def test_size_limit_evicts_the_oldest_unlabelled_audio(score_calls, loud, quiet):
    def add_call(name, samples):  # 0.32 MB for each 80,000 samples
        write_wav(f"calls/{name}.wav", samples)
        return score_calls(audio_max_mb=0.7).exit_status, list_stored_names()

    add_call("a", loud[:80_000])
    label_call("a.wav")
    assert add_call("b", loud[1:80_001]) == (0, ["a", "b"])
    assert add_call("c", loud[2:80_002]) == (0, ["a", "c"])
    assert add_call("genuine", quiet[:170_000]) == (0, ["a", "c"])
    label_call("c.wav")
    assert add_call("d", loud[3:80_003]) == (1, ["a", "c"])


def test_full_disk_stops_no_alert(stub_model_path, loud, monkeypatch):
    port, settings = find_free_port(), {"history": HISTORY, "keep_audio": True}
    with InProcessAgent(stub_model_path, f"audiosocket://:{port}", **settings) as agent:
        with monkeypatch.context() as patch:
            patch.setattr(recording, "MIN_FREE_BYTES", 1 << 62)
            send_audiosocket_call(port, loud[:80_000])
            agent.wait_for("summary")
            assert "MB free" in agent._run._status.get_failures()["audio"]
            assert read_stored_audio() == {}
        send_audiosocket_call(port, loud[:80_000])
        agent.wait_for("summary", 2)
        assert agent._run._status.get_failures() == {}
    assert (len(agent.get_events("alert")), len(read_stored_audio())) == (2, 1)


@pytest.mark.slow
def test_kill_keeps_the_audio_up_to_the_alert_and_deletes_the_rest(stub_model_path, loud, quiet):
    port, samples = find_free_port(), np.concatenate([quiet[:200_000], loud[:80_000]])
    flags = "--input", f"audiosocket://:{port}", "--history", HISTORY, "--keep-audio"
    agent = Daemon("--model", stub_model_path, *flags).__enter__()
    with socket.socket() as genuine_call, socket.socket() as flagged_call:
        try:
            genuine_call.connect(("127.0.0.1", port))
            genuine_call.sendall(AUDIOSOCKET_ID + build_audiosocket_audio(quiet))
            wait_until(lambda: list(AUDIO_DIRECTORY.glob("*.wav")), "the open call's file")
            HistoryStore(HISTORY, MODEL_INFO, "").close()
            assert len(list(AUDIO_DIRECTORY.glob("*.wav"))) == 1  # its writer is alive
            flagged_call.connect(("127.0.0.1", port))
            flagged_call.sendall(AUDIOSOCKET_ID + build_audiosocket_audio(samples))
            [alert] = agent.wait_for("alert")
        finally:
            agent.stop(signal.SIGKILL)
    assert main(["history", "--history", "h.db", "--report", "a.html", "--report-audio"]) == 0
    assert Path("a.html").read_text().count("data:audio/ogg") == 1
    HistoryStore(HISTORY, MODEL_INFO, "").close()
    [audio] = read_stored_audio().values()
    alert_sample = round(16_000 * alert["end_s"])
    actual = soundfile.read(audio.content)[0][:alert_sample]
    np.testing.assert_allclose(actual, samples[:alert_sample], atol=1e-4)


@given(st.lists(st.tuples(st.integers(0, 200_000), st.integers(1, 9), st.booleans()), min_size=1))
def test_every_sample_keeps_its_position_across_gaps(chunks):
    stored, expected, position = recording.Recording(bytearray(), 10**9), [], 0
    for gap, length, should_flush in chunks:
        stored.add_samples(position + gap, SECOND[:length])
        expected += range(position + gap, position := position + gap + length)
        if should_flush:
            stored.flush()
    stored.flush()
    segments = stored.audio.list_segments(stored.audio.map_samples())
    assert [start + index for start, part in segments for index in np.flatnonzero(part)] == expected


def test_silence_on_a_device_before_the_call_is_not_stored():
    origin = Origin("loopback", "1", device="headset")
    with closing(HistoryStore(HISTORY, MODEL_INFO, "")) as store:
        audio_recorder = store.keep_audio()
        store.write(Start(origin, "pcm", 16_000))
        for second in range(600):
            audio_recorder.on_audio(origin, 16_000 * second, SECOND)
        assert list(AUDIO_DIRECTORY.glob("*.wav")) == []
        for event_type in Score, Alert:
            store.write(event_type(origin, 598, 600, 0.99))
    [audio] = read_stored_audio().values()
    assert (audio.trace.jumps, len(audio.map_samples())) == ([(569 * 16_000, 0)], 31 * 16_000)


def test_channel_that_never_starts_leaves_no_file(monkeypatch):
    monkeypatch.setattr(recorder, "START_TIMEOUT_S", -1)
    started, duplicate = map(Origin("a.wav", "1").select_channel, (0, 1))
    with closing(HistoryStore(HISTORY, MODEL_INFO, "")) as store:
        audio_recorder = store.keep_audio()
        for second in range(12):
            audio_recorder.on_audio(duplicate, 16_000 * second, SECOND)
        assert len(list(AUDIO_DIRECTORY.glob("*.wav"))) == 1
        store.write(build_summary(0.1, origin=started))
        assert read_stored_audio() == {}


def test_api_stores_results_audio_and_metadata(stub_model_path, loud):
    with pytest.raises(ConfigError, match="history="):
        Detector(stub_model_path, keep_audio=True)
    detector = Detector(stub_model_path, history=HISTORY, keep_audio=True)
    Path("m.csv").write_text("file,caller,queue\na.wav,+15550100,cards\n")
    [summary] = detector.score_file(write_wav("a.wav", loud[:80_000]), metadata="m.csv")
    assert (summary.origin.caller, summary.origin.metadata) == ("+15550100", {"queue": "cards"})
    stream = detector.stream(16_000, name="feed", metadata={"queue": "loans"})
    events = stream.push(loud[:80_000]) + stream.close() + stream.close()
    assert [event.origin.metadata for event in events] == [{"queue": "loans"}] * len(events)
    assert list_stored_names() == ["a", "feed"]
    with open_records(HISTORY) as records:
        assert [len(records.list_records(RecordFilter(q), 9)) for q in ("cards", "loans")] == [1, 1]
