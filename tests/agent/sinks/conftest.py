import resource
from contextlib import contextmanager

import numpy as np
import pytest

from helpers.support import run_ffmpeg, write_wav


@pytest.fixture(scope="session")
def calls_directory(loud, quiet, tmp_path_factory):
    """A narrowband clean call, an empty file, and an alerting call with markup in its name."""
    directory = tmp_path_factory.mktemp("calls")
    wideband = write_wav(tmp_path_factory.mktemp("wideband") / "a.wav", quiet[:96_000])
    run_ffmpeg(wideband, directory / "a.wav", "-ar 8000")
    name = "<img src=x onerror=alert(1)>[red]\x1b]0;x\x07.wav"
    write_wav(directory / name, np.concatenate([quiet[:80_000], loud[:96_000]]))
    (directory / "broken.wav").touch()
    return directory


@pytest.fixture
def limit_file_size():
    """A context manager inside which writes past `max_bytes` fail, as on a full disk."""

    @contextmanager
    def apply_limit(max_bytes):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return apply_limit
