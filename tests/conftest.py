"""Fixtures shared by all tests."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import settings

from helpers.stub_model import write_stub_model
from helpers.support import (
    find_executable,
    require_dependency,
    run_ffmpeg,
    run_snap_model,
    split_chunks,
    write_wav,
)
from snap_agent import ConfigError, Detector
from snap_agent.audio.reader import read_mono
from snap_agent.model import runtime
from snap_agent.model.catalog import find_model_directory
from snap_exporter.artifacts.model_directory import FittedModel

collect_ignore = ["windows"]  # .ci/check-windows runs them

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

LIBRIVOX_DIRECTORY = Path("/usr/share/pocketsphinx/test/data/librivox")
SCRIPT = (
    "Hello, this is the fraud team at your bank. We have seen an unusual payment on your account "
    "this morning. To keep your savings safe, please read me the six digit code that we just sent."
)
# These load the real model, or import torch and fit one.
SLOW_FIXTURES = {"detector", "recipe"}


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A temporary directory that all xdist workers of this run share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session")
def build_once(shared_directory):
    """`build_once(name, build)` returns a directory that `build(directory)` filled once per run.

    Other xdist workers wait for the first. Tests must not modify the directory.
    """

    def build_directory(name, build):
        directory = shared_directory / f"shared-{name}"
        complete_marker = shared_directory / f"{name}.complete"
        with FileLock(shared_directory / f"{name}.lock"):
            if not complete_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                build(directory)
                complete_marker.touch()
        return directory

    return build_directory


@pytest.fixture(scope="session", autouse=True)
def isolated_directories(shared_directory, tmp_path_factory):
    """Redirect the user's directories. Workers share the cache, so each graph is built once."""
    with pytest.MonkeyPatch.context() as patch:
        cache_directory = os.environ.get("SNAP_TESTS_CACHE") or shared_directory / "shared-cache"
        patch.setenv("SNAP_AGENT_CACHE", str(cache_directory))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_CONFIG_DIRS", str(tmp_path_factory.mktemp("machine")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("run")))
        yield


@pytest.fixture(scope="session", autouse=True)
def single_threaded_inference():
    """ONNX Runtime's threads spin while they wait, which wastes the other workers' CPU time.

    Subprocesses, and tests that pass `threads`, still use several.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "MAX_DEFAULT_THREADS", 1)
        yield


@pytest.fixture(scope="session")
def detector(isolated_directories):
    """The real default model. Tests that run the command on it request this to build it."""
    try:
        return Detector(provider="cpu")
    except ConfigError as error:
        if "could not be downloaded" not in str(error):
            raise
        require_dependency(False, "the starter's backbone from huggingface.co")


@pytest.fixture(scope="session")
def genuine():
    """25 s of a person reading."""
    require_dependency(
        LIBRIVOX_DIRECTORY.is_dir(), "real speech from Debian's pocketsphinx-testdata"
    )
    return np.concatenate([read_mono(path) for path in sorted(LIBRIVOX_DIRECTORY.glob("*.wav"))])


@pytest.fixture(scope="session")
def synthetic(synthesize_speech):
    """11 s of a flite voice that is not in the starter's training set."""
    return synthesize_speech(SCRIPT)


@pytest.fixture(scope="session")
def genuine_wav(genuine, tmp_path_factory):
    return write_wav(tmp_path_factory.mktemp("speech") / "genuine.wav", genuine)


@pytest.fixture(scope="session")
def synthetic_wav(synthetic, tmp_path_factory):
    return write_wav(tmp_path_factory.mktemp("speech") / "synthetic.wav", synthetic)


@pytest.fixture(scope="session")
def mulaw(synthetic_wav, tmp_path_factory):
    """5 s of `synthetic` as mu-law payloads of 20 ms."""
    file = tmp_path_factory.mktemp("feeds") / "a.ulaw"
    return split_chunks(run_ffmpeg(synthetic_wav, file, "-f mulaw -ar 8000 -t 5").read_bytes(), 160)


@pytest.fixture(scope="session")
def synthesize_speech(tmp_path_factory):
    def run_flite(text, voice="slt"):
        wav = tmp_path_factory.mktemp("flite") / "a.wav"
        subprocess.run(
            [find_executable("flite"), "-voice", voice, "-t", text, "-o", wav], check=True
        )
        return read_mono(wav)

    return run_flite


@pytest.fixture(scope="session")
def voices(synthetic, tmp_path_factory):
    """Two generators, each in several voices."""
    wav = tmp_path_factory.mktemp("voices") / "voice.wav"
    commands = {
        **{f"flite-{v}": ["flite", "-voice", v, "-o", wav, "-t"] for v in ("rms", "awb")},
        **{f"espeak-{v}": ["espeak-ng", "-v", v, "-w", wav] for v in ("en-us", "en-gb+f3")},
    }
    samples_by_voice = {"flite-slt": synthetic}
    for name, (executable, *options) in commands.items():
        subprocess.run([find_executable(executable), *options, SCRIPT], check=True)
        samples_by_voice[name] = read_mono(wav)
    return samples_by_voice


@pytest.fixture(scope="session")
def clips(genuine, synthetic, build_once):
    """A dataset directory with eight 3 s clips in each of real/ and fake/."""

    def write_clips(directory):
        for name, samples in ("real", genuine), ("fake", synthetic):
            (directory / name).mkdir()
            for index, start in enumerate(np.linspace(0, len(samples) - 48_000, 8).astype(int)):
                write_wav(directory / name / f"{name}{index}.wav", samples[start : start + 48_000])

    return build_once("clips", write_clips)


@pytest.fixture(scope="session")
def recipe(build_once):
    """The path of a recipe for a tiny WavLM with random weights."""

    def write_recipe(directory):
        from helpers import backbones  # imports torch, which the wheel's tests run without

        backbones.save_random_wavlm(directory, **backbones.TINY)
        text = f"encoders: [{{backbone: {directory}, layers: [1, 2]}}]\n"
        (directory / "recipe.yaml").write_text(text)

    return build_once("tiny", write_recipe) / "recipe.yaml"


@pytest.fixture(scope="session")
def fitted_directory(recipe, clips, build_once):
    """The model directory of `recipe` fitted on `clips`."""

    def fit_model(directory):
        assert run_snap_model("fit", recipe, "--data", clips, "--out", directory) == 0

    return build_once("fitted", fit_model)


@pytest.fixture(scope="session")
def starter(detector):
    return FittedModel.load(find_model_directory("starter"))


@pytest.fixture(scope="session")
def speech(genuine, synthetic):
    """Eight blocks of 2 s: four genuine, then four synthetic."""
    return np.concatenate([genuine[:128_000], synthetic[:128_000]]).reshape(-1, 32_000)


@pytest.fixture(scope="session")
def stub_model_path(tmp_path_factory):
    """A stub graph that scores by peak amplitude: `loud` raises an alert and `quiet` does not."""
    return write_stub_model(tmp_path_factory.mktemp("model") / "loud.onnx")


@pytest.fixture(scope="session")
def loud(genuine):
    return np.tanh(30 * genuine) * 0.9


@pytest.fixture(scope="session")
def quiet(genuine):
    return genuine * (0.05 / np.abs(genuine).max())
