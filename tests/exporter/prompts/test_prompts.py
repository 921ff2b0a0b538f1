"""snap-model prompts: finds audio that repeats across calls."""

import numpy as np
import pytest

from helpers.support import filter_by_type, run_agent, run_snap_model, segment_files, write_wav
from snap_agent import Skipped
from snap_agent.app.api.prompts import load_prompts
from snap_agent.audio.reader import read_mono
from snap_exporter.data.augmentation.presets import CHANNEL_CONDITIONS

pytestmark = pytest.mark.slow

GREETINGS = ["Thank you for calling the bank today.", "Please have your card number ready for us."]


@pytest.fixture(scope="module")
def calls(synthesize_speech, quiet, tmp_path_factory):
    """Eight calls with one of two loud greetings inside distinct speech, and one duplicate."""
    directory, rng = tmp_path_factory.mktemp("calls"), np.random.default_rng(0)
    greetings = [0.9 * samples / samples.max() for samples in map(synthesize_speech, GREETINGS)]
    for index, speech in enumerate(np.array_split(quiet, 8)):
        call = np.insert(speech, rng.integers(len(speech)), greetings[index % 2])
        augment = CHANNEL_CONDITIONS[["g711", "gsm", "opus"][index % 3]]
        write_wav(directory / f"{index}.wav", augment(call, rng))
    (directory / "copy.wav").write_bytes((directory / "0.wav").read_bytes())
    return directory


def test_each_prompt_is_written_once_and_then_recognised(calls, tmp_path, capsys):
    assert run_snap_model("prompts", calls, "--out", tmp_path) == 0
    assert capsys.readouterr().out.count("in 4 of 8 calls") == 2
    assert [1.6 < len(read_mono(file)) / 16_000 < 3 for file in tmp_path.iterdir()] == [True] * 2
    skipped = filter_by_type(segment_files(calls, prompts=load_prompts([tmp_path])), Skipped)
    assert len({event.origin.input for event in skipped}) == 9
    edited_file = next(tmp_path.iterdir())
    edited_file.write_bytes(b"trimmed by the user")
    assert run_snap_model("prompts", calls, "--out", tmp_path) == 0
    assert edited_file.read_bytes() == b"trimmed by the user"


def test_batch_attributes_its_alerts_to_a_repeated_prompt(calls, stub_model_path, tmp_path):
    result = run_agent(
        "--model", stub_model_path, "--input", calls, "--report", tmp_path / "a.html"
    )
    for text in result.stderr, (tmp_path / "a.html").read_text():
        assert "of the 9 flagged calls" in text
        assert "snap-model prompts" in text
