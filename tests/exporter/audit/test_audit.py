"""snap-model audit."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st

from helpers.support import run_snap_model, write_manifest
from snap_exporter.artifacts.overwrite import check_audit_output
from snap_exporter.audit.activations import ActivationProbe, LayerActivations
from snap_exporter.audit.advice import format_advice, rank_findings
from snap_exporter.audit.evidence import find_evidence
from snap_exporter.audit.projection import (
    compute_contrasts,
    compute_coverage,
    project_decision,
    project_standardised,
)
from snap_exporter.audit.signal_labels import NAMES, compute_power_spectra, label_frames
from snap_exporter.backbones.encoder_graph import EncoderGraphBuilder
from snap_exporter.data.datasets import read_datasets


def test_coverage_matches_a_worked_example():
    # Label 0 has token 0 on 100 frames and token 1 on one. Label 1 has only token 0.
    active_neurons = [0] * 97 + [1, 1, 2] + [0] + [2, 3] + [1]
    tokens = [0] * 100 + [1] + [0, 0] + [1]
    labels = [0] * 101 + [1, 1] + [-1]
    layer = LayerActivations(4, np.array(active_neurons, np.uint16)[:, None])
    actual = compute_coverage([layer], np.array(tokens), np.array(labels))
    # Neuron 1 fires on 2 % of token 0's frames and counts; neuron 2, on exactly 1 %, does not.
    assert actual.by_token.tolist() == [[1, 0.5, 0, 0], [0, 0, 1, 1]]
    np.testing.assert_allclose(actual.by_time, [[1, 100 / 101, 0, 0], [0, 0, 1, 1]], rtol=1e-6)


def test_projection_matches_a_worked_example():
    group = compute_contrasts(np.array([[2.0, 0, 5], [0, 2, 5], [0, 0, 5]]))
    assert group.tolist() == [[2, -1, 0], [-1, 2, 0], [-1, -1, 0]]
    # Over these and the decision's two rows, the columns' sums of squares are 8, 8 and 2. So the
    # decision becomes (1, 1, 2), of which 2 / 6 lies in the group's plane.
    [actual] = project_standardised(np.ones(3), [group])
    assert actual.e == pytest.approx(1 / 3)
    # The unit rows have squared singular values 1.8, along (1, -1), and 1.2, along (1, 1).
    fractions = np.sqrt([1.8, 1.2]) / np.sqrt([1.8, 1.2]).sum()
    assert actual.effective_rank == pytest.approx(np.exp(-fractions @ np.log(fractions)))
    assert actual.per_rank == pytest.approx(0.1675, abs=1e-4)


@given(st.integers(0, 2**32), st.integers(2, 12))
def test_projection_is_the_least_squares_fit(seed, labels):
    rows = np.random.default_rng(seed).standard_normal((labels + 1, 40)).astype(np.float32)
    decision, group = rows[0], compute_contrasts(rows[1:])
    fit = group[1:].T @ np.linalg.lstsq(group[1:].T, decision)[0]
    actual = project_decision(decision, group)
    assert actual.e == pytest.approx(fit @ fit / (decision @ decision), abs=1e-4)
    assert actual.effective_rank <= labels - 1 + 1e-6


def test_signal_labels_separate_silence_tone_and_noise():
    quiet, noise = np.zeros(3200), np.random.default_rng(0).normal(0, 0.3, 3200)
    tone = np.sin(2 * np.pi * 500 * np.arange(3200) / 16_000)
    samples = np.concatenate([quiet, tone, quiet, noise, quiet]).astype(np.float32)
    labels = label_frames(compute_power_spectra(samples[None], 50), np.zeros(200))
    label_names = {
        group: [NAMES[group][label] if label >= 0 else None for label in labels[group][5::10]]
        for group in NAMES
    }
    assert label_names["silence"] == ["silence", "speech", "speech", "speech", "silence"]
    assert (label_names["frequency"][1], label_names["frequency"][3]) == ("1000", "1111")
    assert [label_names["harmonicity"][index] for index in (0, 1, 3)] == [None, "harmonic", "noisy"]


def add_silence(samples, rng):
    before, after = rng.normal(0, 1e-4, (2, 10_000))
    return np.concatenate([before, samples, after])


def limit_bandwidth(samples, rng):
    return soxr.resample(soxr.resample(samples, 16_000, 8000), 8000, 16_000)


@pytest.fixture(scope="module")
def probe(starter):
    graph_builder = EncoderGraphBuilder.from_recipe(starter.recipe)
    return ActivationProbe(graph_builder, starter.metadata.float_parts)


@pytest.mark.parametrize(
    ("group", "inject_shortcut"), [("silence", add_silence), ("frequency", limit_bandwidth)]
)
def test_injected_shortcut_ranks_first_only_when_one_class_has_it(
    probe, starter, genuine, voices, group, inject_shortcut, tmp_path
):
    def audit_encoder(clips, is_gated):
        findings = find_evidence(probe.collect_activations(clips, is_gated), starter, is_gated)
        summary = format_advice(findings, SimpleNamespace(speaker_probe=None))
        return rank_findings(findings, "encoder", is_gated)[0].group, summary[is_gated]

    # Both classes use the same voices, because flite against a person is itself a frequency
    # shortcut. benchmarks/shortcuts.py injects the shortcuts into real clones.
    chunks = np.array_split(np.concatenate([genuine, voices["flite-slt"], voices["flite-rms"]]), 20)
    for affected_labels in ["spoof"], ["spoof", "bonafide"]:
        rows, rng = [], np.random.default_rng(0)
        for label, speech in ("bonafide", chunks[::2]), ("spoof", chunks[1::2]):
            for index, chunk in enumerate(speech):
                samples = inject_shortcut(chunk, rng) if label in affected_labels else chunk
                # A competing group, which agrees with the class on 4 clips in 5.
                line = "new" if (index % 5 < 4) == (label == "spoof") else "old"
                rows.append({"samples": samples, "label": label, "line": line})
        clips = read_datasets([write_manifest(tmp_path / "-".join(affected_labels), rows)], "eval")
        clips = [clips[index] for index in np.random.default_rng(0).permutation(len(clips))]
        top_group, sentence = audit_encoder(clips, is_gated=False)
        is_shortcut = affected_labels == ["spoof"]
        assert (top_group == group) == is_shortcut
        assert (f"worst shortcut is {group}" in sentence) == is_shortcut
        if group == "silence" and is_shortcut:  # the speech gate removes it
            assert "worst shortcut is silence" not in audit_encoder(clips, is_gated=True)[1]


def test_wavlm_audit_escapes_manifest_names(fitted_directory, genuine, synthetic, tmp_path):
    column, sources = "<script>x</script>", ["$\\frac{$", "<img src=x>"]
    rows = [
        {"samples": speech[8000 * index :][:48_000], "label": label}
        | {"speaker": f"{label}{index % 3}", "source": sources[index % 2], column: "ab"[index // 6]}
        for label, speech in (("bonafide", genuine), ("spoof", synthetic))
        for index in range(12)
    ]
    arguments = "--data", write_manifest(tmp_path, rows), "--out", tmp_path
    assert run_snap_model("audit", fitted_directory, *arguments) == 0
    check_audit_output(tmp_path)  # a second run may replace these files
    document = json.loads((tmp_path / "audit.json").read_text())
    cells = {
        (finding["subject"], finding["gated"], finding["source"])
        for finding in document["evidence"]
    }
    assert len(cells) == 3 * 2 * 3
    assert all(
        0 <= finding["e_per_rank"] <= finding["e"] + 1e-9 <= 1 + 1e-6
        for finding in document["evidence"]
    )
    assert column in document["ranking"]["encoder, gated"]
    page = (tmp_path / "audit.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert page.count('src="data:image/png') == 7
    speakers = document["speakers"]
    assert (sum(speakers["scree"]), speakers["probed_speakers"]) == (pytest.approx(1), 6)
    assert speakers["class_silhouette"]["before"] > speakers["class_silhouette"]["chance"]
    assert speakers["eer_by_nulled"][0] == {"count": 0, "eer": 0}


def test_audit_needs_both_classes(fitted_directory, clips, tmp_path, capsys):
    shutil.copytree(clips / "real", tmp_path / "data/real")
    assert (
        run_snap_model(
            "audit", fitted_directory, "--data", tmp_path / "data", "--out", tmp_path / "out"
        )
        == 2
    )
    assert "8 genuine and 0 synthetic" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
