"""Model files, and the cache of built graphs."""

import os
import subprocess
import sys

import onnx
import pytest

from helpers.support import AGENT_COMMAND, run_agent
from snap_agent import ConfigError, Detector
from snap_agent.model.graph_cache import find_graph


def test_invalid_model_file_error_names_the_file(stub_model_path, tmp_path):
    (tmp_path / "truncated.onnx").write_bytes(stub_model_path.read_bytes()[:300])
    graph = onnx.load(stub_model_path)
    graph.metadata_props[0].value = '{"format_version": 99}'
    onnx.save(graph, tmp_path / "newer.onnx")
    del graph.metadata_props[:]
    onnx.save(graph, tmp_path / "foreign.onnx")
    for name, expected_message in (
        ("truncated", "damaged"),
        ("foreign", "not a snap"),
        ("newer", "Upgrade"),
    ):
        with pytest.raises(ConfigError, match=f"{name}.onnx.*{expected_message}"):
            Detector(tmp_path / f"{name}.onnx")


def test_concurrent_first_runs_build_once_and_corrupt_cache_is_rebuilt(
    detector, synthetic_wav, tmp_path, monkeypatch
):
    monkeypatch.setenv("SNAP_AGENT_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # the backbone is cached, so nothing needs the hub
    command = [*AGENT_COMMAND, "--input", synthetic_wav]
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in "ab"
    ]
    outputs = [process.communicate() for process in processes]
    assert [b'"verdict": "synthetic"' in stdout for stdout, _ in outputs] == [True, True]
    assert sorted(b"building" in err for _, err in outputs) == [False, True]
    graph = find_graph("starter")
    original = graph.read_bytes()
    graph.write_bytes(original[:1_000_000] + bytes(100) + original[1_000_100:])
    assert find_graph("starter").read_bytes() == original


def test_offline_first_run_reports_revision_and_target_directory(starter, synthetic_wav, tmp_path):
    directories = {"SNAP_AGENT_CACHE": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    environment = {**os.environ, **directories, "HF_HUB_OFFLINE": "1"}
    result, [encoder] = (
        run_agent("--input", synthetic_wav, env=environment),
        starter.recipe.encoders,
    )
    assert (result.returncode, encoder.revision in result.stderr) == (2, True)
    assert result.stderr.strip().endswith(f"into {tmp_path}/backbones/{encoder.backbone}")


def test_cached_run_imports_no_training_or_network_code(detector, synthetic_wav):
    script = (
        "import sys; from snap_agent.app.cli.main import main; main(sys.argv[1:]);"
        "sys.exit({'torch', 'transformers', 'huggingface_hub', 'onnx'} & set(sys.modules) or None)"
    )
    subprocess.run([sys.executable, "-c", script, "--input", synthetic_wav], check=True)
