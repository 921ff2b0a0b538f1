"""snap-model eval."""

import json
import shutil

import numpy as np
import pytest

from helpers.support import run_snap_model, write_wav


def test_eval_scores_match_detector(detector, clips, tmp_path):
    clips = shutil.copytree(clips, tmp_path / "clips", ignore=shutil.ignore_patterns("*[1357].wav"))
    channels = ["--channel", "clean", "--channel", "g711"]
    assert run_snap_model("eval", "starter", "--data", clips, *channels, "--out", tmp_path) == 0
    summaries = {file.stem: detector.score_file(file)[0] for file in clips.glob("*/*.wav")}
    for line in (tmp_path / "scores-clean.txt").read_text().splitlines():
        name, genuineness = line.split()
        assert 1 / (1 + np.exp(float(genuineness))) == pytest.approx(
            summaries[name].p_synthetic, abs=0.01
        )
    results = json.loads((tmp_path / "metrics.json").read_text())["sets"]
    is_detected = [
        summary.verdict == "synthetic" for name, summary in summaries.items() if "fake" in name
    ]
    assert results["clean"]["recall"] == np.mean(is_detected)
    assert results["g711"]["cllr"] != results["clean"]["cllr"]
    assert 0.5 < results["clean"]["calibration"]["expected_recall"] < 1
    assert (tmp_path / "det.png").read_bytes().startswith(b"\x89PNG")


def test_paper_mode_fits_on_one_set_and_scores_another_without_the_gate(
    recipe, clips, genuine, tmp_path
):
    swapped = tmp_path / "swapped"
    for label, opposite_label in ("real", "fake"), ("fake", "real"):
        shutil.copytree(clips / label, swapped / opposite_label)
    write_wav(swapped / "fake/brief.wav", genuine[16_000:32_000])  # too brief for the gate
    arguments = "--paper", clips, "--data", clips, swapped, "--out", tmp_path
    assert run_snap_model("eval", recipe, *arguments) == 0
    same, opposite = json.loads((tmp_path / "metrics.json").read_text())["sets"].values()
    assert (same["genuine"], same["synthetic"], same["eer"]) == (8, 8, 0)
    assert (opposite["eer"] > 0.8, opposite["too_little_speech"]) == (True, 0)
