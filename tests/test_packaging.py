"""Package sizes, and the contents of the wheel."""

import shutil
import subprocess
import sys
import zipfile
from collections import Counter

import pytest

from helpers.support import ROOT

MAX_MODULES_PER_PACKAGE = 12  # not counting __init__.py
PACKAGE_DIRECTORIES = {
    "snap_agent": "agent/snap_agent",
    "snap_exporter": "exporter/snap_exporter",
    "snap_models": "models",
}


def list_package_files():
    """Return every source and data file, by its path within the wheel."""
    return {
        f"{package}/{path.relative_to(ROOT / directory).as_posix()}"
        for package, directory in PACKAGE_DIRECTORIES.items()
        for path in (ROOT / directory).rglob("[!.]*")
        if path.is_file() and path.suffix not in (".pyc", ".onnx")
    }


def test_no_package_exceeds_the_module_limit():
    module_counts = Counter(
        path.rpartition("/")[0]
        for path in list_package_files()
        if path.endswith(".py") and not path.endswith("/__init__.py")
    )
    package, module_count = module_counts.most_common(1)[0]
    assert module_count <= MAX_MODULES_PER_PACKAGE, f"{package} has {module_count} modules"


@pytest.mark.slow
def test_wheel_contains_every_module_and_data_file(tmp_path):
    for directory in PACKAGE_DIRECTORIES.values():
        shutil.copytree(ROOT / directory, tmp_path / directory)
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, tmp_path)
    build_code = "from setuptools.build_meta import build_wheel; build_wheel('.')"
    subprocess.run([sys.executable, "-c", build_code], cwd=tmp_path, check=True)
    [wheel_path] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        actual = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert actual == list_package_files()
