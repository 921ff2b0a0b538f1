"""The docs agree with the code: samples, links, the API reference and the README's rates."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.support import ROOT


@pytest.mark.parametrize(
    ("page", "index", "expected"),
    [
        ("events.md", 0, "None synthetic"),
        ("softphones.md", 1, "sounds synthetic"),
        ("softphones.md", 2, "call-17 sounds synthetic"),
    ],
)
def test_python_sample(detector, synthetic_wav, mulaw, tmp_path, page, index, expected):
    shutil.copy(synthetic_wav, tmp_path / "voip.wav")
    (tmp_path / "voip.ulaw").write_bytes(b"".join(mulaw))
    samples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    sample = samples[index].replace('"loopback"', '"voip.wav"')  # loopback never ends
    environment = os.environ | {"PATH": str(Path(sys.executable).parent)}
    output = subprocess.check_output([sys.executable, "-c", sample], cwd=tmp_path, env=environment)
    assert expected in output.decode()


def test_readme_has_the_rates_that_the_model_carries(detector):
    rows = re.findall(
        r"^\| `(\w+)`.*\| ([\d.]+) % \| (\d+) % \|$", (ROOT / "README.md").read_text(), re.M
    )
    assert sorted(rows) == sorted(
        (view, f"{100 * rates.false_alarms:.1f}", f"{100 - 100 * rates.misses:.0f}")
        for view, rates in detector.model.contract.error_rates.items()
    )


def test_api_reference_is_current():
    render_reference = runpy.run_path(ROOT / "scripts/generate_api_reference.py")[
        "render_reference"
    ]
    actual = (ROOT / "docs/api.md").read_text("utf-8")
    assert actual == render_reference(), "run python scripts/generate_api_reference.py"


def test_relative_links_resolve():
    links = [
        (page, target)
        for pattern in ("*.md", "docs/*.md", "models/*/*.md")
        for page in ROOT.glob(pattern)
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8"))
    ]
    assert links
    assert [(page, target) for page, target in links if not (page.parent / target).exists()] == []
