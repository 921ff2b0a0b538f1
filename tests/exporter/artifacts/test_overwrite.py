"""No snap-model command overwrites a file that it did not write."""

import shutil

import pytest

from helpers.support import run_snap_model
from snap_agent import ConfigError
from snap_exporter.artifacts.overwrite import check_evaluation_output, check_model_output

MODEL_FILES = ["recipe.yaml", "MODEL_CARD.md", "head.safetensors", "model.onnx"]
OUTPUT_FILES = {
    "fit": MODEL_FILES,
    "adapt": MODEL_FILES,
    "eval": ["metrics.json", "scores-clean.txt", "scores-clean.tsv", "keys-clean.tsv", "det.png"],
    "audit": ["audit.json", "audit.html"],
}
USER_TEXT = "# my notes on snap-model\nencoders: [{backbone: mine, layers: [1]}]\n"


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.fixture
def run_action(clips):
    def run_with_output(action, directory, model="starter", dataset=clips):
        return run_snap_model(action, model, "--data", dataset, "--out", directory)

    return run_with_output


@pytest.mark.parametrize(
    ("action", "name"), [(action, name) for action, names in OUTPUT_FILES.items() for name in names]
)
def test_user_file_is_not_overwritten(action, name, run_action, tmp_path, capsys):
    (tmp_path / name).write_text(USER_TEXT)
    assert run_action(action, tmp_path) == 2
    assert f"{tmp_path / name}: exists" in capsys.readouterr().err
    assert read_files(tmp_path) == {name: USER_TEXT.encode()}


@pytest.mark.parametrize("action", OUTPUT_FILES)
def test_file_as_output_directory_is_rejected(action, run_action, tmp_path, capsys):
    (tmp_path / "output").write_text(USER_TEXT)
    assert run_action(action, tmp_path / "output") == 2
    assert "must be a directory" in capsys.readouterr().err


def test_user_file_among_earlier_outputs_is_detected(
    run_action, fitted_directory, stub_model_path, tmp_path
):
    shutil.copytree(fitted_directory, tmp_path / "fit")
    assert run_action("eval", tmp_path / "eval", stub_model_path) == 0
    for action, check_output in (
        ("fit", lambda: check_model_output(tmp_path / "fit", None)),
        ("eval", lambda: check_evaluation_output(tmp_path / "eval", ["clean"])),
    ):
        assert set(read_files(tmp_path / action)) == set(OUTPUT_FILES[action])
        for name, content in read_files(tmp_path / action).items():
            check_output()
            (tmp_path / action / name).write_text(USER_TEXT)
            with pytest.raises(ConfigError, match=name):
                check_output()
            (tmp_path / action / name).write_bytes(content)


def test_recipe_is_kept_if_equal_and_replaced_if_generated(
    run_action, fitted_directory, clips, tmp_path
):
    (tmp_path / "data/real").mkdir(parents=True)
    shutil.copy(clips / "real/real0.wav", tmp_path / "data/real")
    recipe_file = tmp_path / "recipe.yaml"
    generated_text = (fitted_directory / "recipe.yaml").read_text()
    for existing_text, expected_text in (
        (f"# my notes\n{generated_text}", f"# my notes\n{generated_text}"),
        (generated_text.replace("backbone: ", "backbone: other"), generated_text),
    ):
        recipe_file.write_text(existing_text)
        assert run_action("adapt", tmp_path, fitted_directory, tmp_path / "data") == 0
        assert recipe_file.read_text() == expected_text
