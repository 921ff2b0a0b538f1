"""snap-model trace, reference directories, and fitting and evaluating a source head."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.support import (
    ROOT,
    filter_by_name,
    filter_by_type,
    run_agent,
    run_snap_model,
    write_manifest,
    write_wav,
)
from snap_agent import Alert, ConfigError, Detector, to_json
from snap_agent.app.api.clip_scoring import score_clip_file
from snap_agent.model.catalog import find_model_directory
from snap_agent.model.contract import Effort
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.data.datasets import Clip
from snap_exporter.fitting.source_head.trials import build_protocols
from snap_exporter.graph.head import normalize_rows
from snap_exporter.recipe import load_recipe
from snap_exporter.trace.command import cluster_clips


@pytest.fixture(scope="module")
def calls(voices, genuine, tmp_path_factory):
    directory = tmp_path_factory.mktemp("calls")
    for name, samples in {**voices, "person": genuine[:160_000], "click": genuine[:8000]}.items():
        write_wav(directory / f"{name}.wav", samples)
    return directory


@pytest.fixture(scope="module")
def clip_results():
    return {}


@pytest.fixture
def shared_scores(detector, clip_results, monkeypatch):
    """Make `trace` use the session's detector, and score each file once per module."""

    def score_once(model, threshold, name, factory):
        if name not in clip_results:
            clip_results[name] = score_clip_file(model, threshold, name, factory)
        return clip_results[name]

    monkeypatch.setattr("snap_agent.app.api.detector.Detector", lambda *_, **__: detector)
    monkeypatch.setattr("snap_exporter.trace.command.score_clip_file", score_once)


def run_trace(capsys, *arguments, expected_status=0):
    assert run_snap_model("trace", *arguments) == expected_status
    stdout, stderr = capsys.readouterr()
    pairs = map(json.loads, stdout.splitlines())
    return {(Path(pair["a"]).stem, Path(pair["b"]).stem): pair for pair in pairs}, stderr


def test_one_generator_in_two_voices_is_closer_than_two_generators(shared_scores, calls, capsys):
    names = "espeak-en-us", "espeak-en-gb+f3", "flite-slt", "person", "click"
    pairs, stderr = run_trace(capsys, *(calls / f"{name}.wav" for name in names))
    assert len(pairs) == 10
    same, other = pairs["espeak-en-us", "espeak-en-gb+f3"], pairs["espeak-en-us", "flite-slt"]
    assert same["similarity"] > other["similarity"]
    assert (same["judgement"], 0 < same["error_rate"] < 0.5) == ("same", True)
    assert "was wrong" in stderr
    human, short = pairs["flite-slt", "person"], pairs["flite-slt", "click"]
    assert (human["judgement"], human["b_verdict"]) == ("unsure", "not_detected")
    assert (short["similarity"], short["b_verdict"]) == (None, "too_little_speech")


def test_genuine_calls_are_never_attributed_to_a_generator(shared_scores, calls, capsys):
    [pair] = run_trace(capsys, calls / "person.wav", calls / "person.wav")[0].values()
    assert (pair["similarity"], pair["judgement"]) == (pytest.approx(1), "unsure")


def test_the_clone_is_traced_and_not_the_person(
    shared_scores, calls, genuine, voices, tmp_path, capsys
):
    clone = voices["espeak-en-us"]
    write_wav(tmp_path / "takeover.wav", np.concatenate([genuine, clone]))
    write_wav(tmp_path / "stereo.wav", np.stack([genuine[: len(clone)], clone], axis=1))
    pairs, _ = run_trace(capsys, calls / "espeak-en-us.wav", tmp_path)
    assert min(pair["similarity"] for pair in pairs.values()) > 0.85


def test_unreadable_clip_does_not_stop_the_others(shared_scores, calls, capsys):
    pairs, stderr = run_trace(
        capsys, calls / "person.wav", calls / "gone.wav", calls / "click.wav", expected_status=1
    )
    assert (list(pairs), "gone.wav" in stderr) == ([("person", "click")], True)
    assert "requires at least 2" in run_trace(capsys, calls / "person.wav", expected_status=2)[1]


def test_terminal_shows_groups(shared_scores, calls, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run_snap_model("trace", calls) == 0
    sections = capsys.readouterr().out.split("\n\n")
    assert any(section.startswith("Group") and section.count("espeak") == 2 for section in sections)
    assert any(
        "do not sound synthetic" in section and "person.wav" in section for section in sections
    )
    assert "was wrong" in sections[-1]


@given(st.integers(0, 2**32), st.integers(1, 25))
def test_clusters_have_only_similar_pairs_and_cannot_be_merged(seed, count):
    signatures = normalize_rows(np.random.default_rng(seed).standard_normal((count, 3)))
    similarities = signatures @ signatures.T
    groups = cluster_clips(similarities, 0.5)
    assert sorted(index for members in groups for index in members) == list(range(count))
    for first in groups:
        for second in groups:
            assert (similarities[np.ix_(first, second)].min() > 0.5) == (first is second)


def test_tracing_imports_nothing_from_the_train_extra(detector, calls):
    script = (
        "import sys; from snap_exporter.cli import main; assert not main(sys.argv[1:]);"
        "sys.exit({'torch', 'sklearn', 'scipy', 'matplotlib'} & set(sys.modules) or None)"
    )
    subprocess.run([sys.executable, "-c", script, "trace", *[calls / "click.wav"] * 2], check=True)


def test_graph_signatures_match_the_fitted_head(detector, genuine):
    blocks = genuine[:64_000].reshape(2, -1)
    pooled = detector.model.score_blocks(blocks, [], [[0]], Effort.NO_EXITS).pooled
    signatures = detector.model.score_blocks(blocks, [], [[0]]).signatures
    expected = FittedModel.load(find_model_directory("starter")).source.compute_signatures(
        normalize_rows(pooled)
    )
    np.testing.assert_allclose(normalize_rows(signatures), normalize_rows(expected), atol=1e-3)


def test_alert_names_the_closest_reference_or_unknown(detector, calls, voices, tmp_path):
    (tmp_path / "robot").mkdir()
    (tmp_path / "notes.txt").write_text("not a clip")
    write_wav(tmp_path / "robot/a.wav", voices["espeak-en-gb+f3"])
    inputs = [calls / "espeak-en-us.wav", calls / "flite-slt.wav"]
    report = tmp_path / "report.html"
    result = run_agent("--references", tmp_path, "--input", *inputs, "--report", report)
    assert "<dt>Most like</dt><dd>robot." in report.read_text()
    alerts = filter_by_name(result.events, "alert")
    assert [alert["generator"] for alert in alerts] == ["robot", "unknown"]
    write_wav(tmp_path / "lady.wav", voices["flite-slt"][80_000:])
    alerts = filter_by_type(Detector(references=tmp_path).scan(*inputs), Alert)
    assert [alert.generator for alert in alerts] == ["robot", "lady"]
    [alert] = filter_by_type(detector.scan(inputs[0]), Alert)
    assert "generator" not in json.loads(to_json(alert))


def test_invalid_reference_directories_are_rejected(detector, genuine, tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        Detector(references=tmp_path / "gone")
    with pytest.raises(ConfigError, match="holds no clips"):
        Detector(references=tmp_path)
    file = write_wav(tmp_path / "a.wav", genuine[:8000])
    with pytest.raises(ConfigError, match="too little speech"):
        Detector(references=tmp_path)
    file.write_bytes(bytes(100))
    with pytest.raises(ConfigError, match=r"references: .*a\.wav"):
        Detector(references=tmp_path)
    file.rename(tmp_path / "unknown.wav")
    with pytest.raises(ConfigError, match="another name"):
        Detector(references=tmp_path)


def test_model_without_a_source_head_detects_but_cannot_trace(fitted_directory, calls, capsys):
    assert Detector(fitted_directory).score_file(calls / "flite-slt.wav")[0].p_synthetic > 0.5
    assert (
        "no source head"
        in run_trace(capsys, calls, "--model", fitted_directory, expected_status=2)[1]
    )
    assert (
        run_agent("--model", fitted_directory, "--references", calls, "--input", calls).returncode
        == 2
    )


def test_source_head_survives_export_and_adapt(detector, genuine, voices, tmp_path, capsys):
    whisper = load_recipe(ROOT / "tests/data/release-0.2.0/recipe.yaml").encoders[1]
    encoder = {"backbone": whisper.backbone, "revision": whisper.revision, "layers": [1]}
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(json.dumps({"encoders": [encoder], "views": ["clean", "revoiced"]}))
    rows = [
        {"samples": speech[start:][:48_000], "label": "spoof" if name else "bonafide"}
        | {"generator": name.partition("-")[0], "speaker": f"{name}{start}"}
        for name, speech in {**voices, "": genuine}.items()
        for start in np.linspace(0, len(speech) - 48_000, 14 if name else 20).astype(int)
    ]
    data, model, adapted = write_manifest(tmp_path, rows), tmp_path / "m", tmp_path / "adapted"
    assert run_snap_model("fit", recipe, "--data", data, "--out", model) == 0
    assert "RiemannSD-AAM" in (model / "MODEL_CARD.md").read_text()
    assert run_snap_model("export", model, "--out", tmp_path / "a.onnx") == 0
    assert (tmp_path / "a.onnx").read_bytes() == (model / "model.onnx").read_bytes()
    assert run_snap_model("adapt", model, "--data", data, "--out", adapted) == 0
    assert run_snap_model("eval", adapted, "--data", data, "--out", tmp_path) == 0
    assert "unseen generators, same speaker | 0 | too few" in capsys.readouterr().out
    tracing = json.loads((tmp_path / "metrics.json").read_text())["sets"]["clean"]["tracing"]
    metrics = tracing["protocols"]["seen generators, different speakers"]
    assert metrics["eer_interval"][0] <= metrics["eer"] <= metrics["eer_interval"][1] < 0.25


@pytest.mark.parametrize("seed", range(5))
def test_protocols_are_balanced_within_each_source(seed):
    names = np.random.default_rng(seed).choice(["a", "b", "c", "d", ""], (300, 3)).tolist()
    columns = "source", "generator", "speaker"
    clips = [
        Clip(Path(str(index)), index % 5 > 0, dict(zip(columns, tag_values, strict=True)))
        for index, tag_values in enumerate(names)
    ]
    for name, trials in build_protocols(clips, ["a", "b"]).items():
        pairs = [(clips[a], clips[b]) for a, b in zip(trials.a, trials.b, strict=True)]
        balance = Counter()
        for (a, b), is_same in zip(pairs, trials.is_same, strict=True):
            generators = {a.get_tag("generator"), b.get_tag("generator")}
            assert (a.is_synthetic, b.is_synthetic, a.get_tag("source")) == (
                1,
                1,
                b.get_tag("source"),
            )
            assert (len(generators) == 1) == is_same
            allowed = {"seen": "ab", "unseen": "cd"}.get(name.split()[0], "abcd")
            assert generators <= set(allowed)
            if "speaker" in name:
                assert "" not in (a.get_tag("speaker"), b.get_tag("speaker"))
                assert (a.get_tag("speaker") == b.get_tag("speaker")) == ("same" in name)
            balance[a.get_tag("source")] += 1 if is_same else -1
        assert set(balance.values()) == {0}
