"""Backbone downloads, against a mock hub on loopback."""

import shutil
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import formatdate
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from helpers.support import run_snap_model
from snap_agent import ConfigError
from snap_agent.app.cli import main as run_agent_main
from snap_agent.errors import TransientError
from snap_exporter.backbones import retry
from snap_exporter.backbones.download import find_backbone
from snap_exporter.backbones.registry import compute_weights_digest, open_backbone
from snap_exporter.recipe import Encoder

HUB_ID, COMMIT = "test/tiny", "a" * 40
TENSORS = {name: np.arange(6, dtype=np.float32) + index for index, name in enumerate("abc")}
ATTEMPT_COUNT = len(retry.BACKOFF_DELAYS_S) + 1


@dataclass
class MockHub:
    """Serves the files in `directory`, and records the client's delays instead of sleeping."""

    directory: Path
    # By file name, one entry per request: None, "disconnect", "truncate", "corrupt", or
    # (status, Retry-After).
    faults: dict = field(default_factory=lambda: defaultdict(list))
    served_ranges: list = field(default_factory=list)
    delays_s: list = field(default_factory=list)
    supports_ranges: bool = True


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server.hub, self.path.rpartition("/")[2]
        if not (hub.directory / name).exists():
            return self.send_reply(404, {"X-Error-Code": "EntryNotFound"})
        if name.endswith("safetensors") and not self.path.startswith("/cdn/"):
            return self.send_reply(302, {"Location": f"/cdn/{name}"})
        fault = hub.faults[name].pop(0) if hub.faults[name] else None
        if fault == "disconnect":
            return None
        if isinstance(fault, tuple):
            return self.send_reply(fault[0], {"Retry-After": fault[1]} if fault[1] else {})
        content = (hub.directory / name).read_bytes()
        if not (hub.supports_ranges and self.headers["Range"]):
            return self.send_reply(200, {"ETag": sha256(content).hexdigest()}, content)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = bytes(last + 1 - first) if fault == "corrupt" else content[first : last + 1]
        if fault != "truncate":
            hub.served_ranges.append((first, last))
        headers = {"Content-Range": f"bytes {first}-{last}/{len(content)}"}
        return self.send_reply(206, headers, body, is_truncated=fault == "truncate")

    do_HEAD = do_GET

    def send_reply(self, status, headers, body=b"", is_truncated=False):
        self.send_response(status)
        for name, value in {
            "Content-Length": len(body),
            "X-Repo-Commit": COMMIT,
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[:-1] if is_truncated else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = MockHub(tmp_path / "repository")
    hub.directory.mkdir()
    (hub.directory / "config.json").write_text("{}")
    save_file(TENSORS, hub.directory / "model.safetensors")
    monkeypatch.setattr(retry, "sleep", hub.delays_s.append)
    monkeypatch.setenv("SNAP_AGENT_CACHE", str(tmp_path / "cache"))
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.hub = hub
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for name in "HF_HUB_CACHE", "HF_ASSETS_CACHE":
            monkeypatch.setattr(constants, name, str(tmp_path / name))
        yield hub
        server.shutdown()


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    from helpers.backbones import save_random_w2v_bert  # imports torch, which is slow

    save_random_w2v_bert(directory := tmp_path_factory.mktemp("checkpoint"))
    return directory


@pytest.fixture
def encoder(hub, checkpoint_directory):
    """An encoder whose backbone, a tiny w2v-BERT, is on the mock hub."""
    shutil.copytree(checkpoint_directory, hub.directory, dirs_exist_ok=True)
    local_encoder = Encoder(str(checkpoint_directory), neurons=(3,))
    sha256 = compute_weights_digest(open_backbone(local_encoder), local_encoder)
    return Encoder(HUB_ID, neurons=(3,), revision=COMMIT, sha256=sha256)


def download_and_verify():
    tensors = find_backbone(HUB_ID, COMMIT).checkpoint.tensors
    for name, expected in TENSORS.items():
        np.testing.assert_array_equal(tensors[name], expected)


@pytest.mark.slow
def test_only_required_tensors_are_downloaded_once(hub, encoder, capsys):
    tensors = open_backbone(encoder).checkpoint.tensors
    assert "100%" in capsys.readouterr().err
    file_names = [file.name for file in tensors.file.glob("encoder.layers.[12].*")]
    assert {name.split(".")[3] for name in file_names} == {"ffn1_layer_norm", "ffn1"}
    assert len(file_names) == 4
    hub.served_ranges.clear()
    open_backbone(encoder)
    assert not hub.served_ranges
    name = "encoder.layers.2.ffn2.output_dense.bias"
    expected = open_backbone(Encoder(str(hub.directory), (1,))).checkpoint.tensors[name]
    np.testing.assert_array_equal(tensors[name], expected)


@pytest.mark.slow
def test_corrupt_download_is_rejected_and_downloaded_again(hub, encoder):
    hub.faults["model.safetensors"] = [None] * 8 + ["corrupt"]
    with pytest.raises(ConfigError, match="SHA-256"):
        open_backbone(encoder)
    open_backbone(encoder)


@pytest.mark.parametrize(
    "fault", [(429, None), (503, None), (408, None), "disconnect", "truncate"], ids=str
)
def test_transient_failure_of_every_range_request_is_retried(hub, fault):
    request_count = 2 + len(TENSORS)  # the header's length, the header, and each tensor
    hub.faults["model.safetensors"] = [fault, None] * request_count
    download_and_verify()
    assert len(hub.delays_s) == len(hub.served_ranges) == request_count
    assert max(hub.delays_s) < retry.BACKOFF_DELAYS_S[1]


@pytest.mark.parametrize("name", ["config.json", "pytorch_model.bin"])
def test_whole_file_download_is_retried(hub, name):
    (hub.directory / "model.safetensors").unlink()
    (hub.directory / "pytorch_model.bin").write_bytes(b"weights")
    hub.faults[name] = [(429, "7"), (502, None)]
    assert (find_backbone(HUB_ID, COMMIT) / "pytorch_model.bin").read_bytes() == b"weights"
    assert hub.delays_s == [7, pytest.approx(2.25, abs=0.25)]


def test_retry_after_sets_the_minimum_delay(hub, monkeypatch):
    now = int(time.time())
    monkeypatch.setattr(retry, "time", lambda: now)
    values = ["30", formatdate(now + 90, usegmt=True), "soon", "-5", formatdate(0, usegmt=True)]
    hub.faults["model.safetensors"] = [(429, value) for value in values]
    download_and_verify()
    assert hub.delays_s[:2] == [30, 90]
    for delay_s, backoff_s in zip(hub.delays_s[2:], (4, 8, 16), strict=True):
        assert backoff_s <= delay_s <= 1.25 * backoff_s


def test_excessive_retry_after_fails_without_waiting(hub):
    hub.faults["model.safetensors"] = [(429, "86400")]
    with pytest.raises(TransientError, match="HTTP status 429"):
        download_and_verify()
    assert not hub.delays_s


def test_download_resumes_after_retries_are_exhausted(hub):
    hub.faults["model.safetensors"] = [None] * 3 + ["truncate"] * ATTEMPT_COUNT
    with pytest.raises(TransientError, match="Run again to resume"):
        download_and_verify()
    assert len(hub.served_ranges) == 3
    download_and_verify()
    assert len(set(hub.served_ranges)) == len(hub.served_ranges) == 2 + len(TENSORS)


@pytest.mark.parametrize(
    ("fault", "exit_status", "retry_count"),
    [((429, None), 75, 5), ("disconnect", 75, 5), ((403, None), 2, 0), ((404, None), 2, 0)],
    ids=str,
)
def test_exit_status_separates_transient_from_permanent_failures(
    hub, tmp_path, capsys, fault, exit_status, retry_count
):
    hub.faults["model.safetensors"] = [fault] * 2 * ATTEMPT_COUNT
    assert run_agent_main(["--input", str(tmp_path)]) == exit_status
    *retry_lines, error_line = capsys.readouterr().err.splitlines()
    assert sum("retry" in line for line in retry_lines) == len(hub.delays_s) == retry_count
    assert "could not be downloaded" in error_line
    assert run_snap_model("export", "starter", "--out", tmp_path / "a.onnx") == exit_status


def test_server_without_range_support_is_rejected(hub):
    hub.supports_ranges = False
    with pytest.raises(ConfigError, match="does not support range requests"):
        download_and_verify()
    assert not hub.delays_s


def test_directory_named_in_the_error_is_used(hub):
    hub.faults["config.json"] = [(403, None)]
    with pytest.raises(ConfigError) as error:
        find_backbone(HUB_ID, COMMIT)
    manual_directory = Path(str(error.value).split(" into ")[-1])
    shutil.copytree(hub.directory, manual_directory)
    assert find_backbone(HUB_ID, COMMIT) == manual_directory


def test_timeouts_of_years_do_not_overflow(hub, monkeypatch):
    for name in "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT":
        monkeypatch.setattr(constants, name, 10**12)
    tensors = find_backbone(HUB_ID, COMMIT).checkpoint.tensors
    np.testing.assert_array_equal(tensors["a"], TENSORS["a"])
