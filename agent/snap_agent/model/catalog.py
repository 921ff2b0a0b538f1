"""The shipped models, and the file names in a model directory."""

from importlib.resources import files
from pathlib import Path

from snap_agent.errors import ConfigError

DEFAULT_MODEL = "starter"
RECIPE_FILE, HEAD_FILE, GRAPH_FILE = "recipe.yaml", "head.safetensors", "model.onnx"


def list_shipped_models() -> dict[str, Path]:
    recipes = Path(str(files("snap_models"))).glob(f"*/{RECIPE_FILE}")
    return {recipe.parent.name: recipe.parent for recipe in sorted(recipes)}


def find_model_directory(model: str) -> Path:
    """Return the directory of `model`: a shipped name, or the output of `snap-model fit`.

    Raises ConfigError if it has no recipe or no head.
    """
    directory = list_shipped_models().get(model, Path(model))
    if not (directory / RECIPE_FILE).is_file():
        raise ConfigError(
            f"{model}: no such model. Expected {', '.join(list_shipped_models())}, or a directory "
            "written by `snap-model fit`."
        )
    if not (directory / HEAD_FILE).is_file():
        raise ConfigError(
            f"{model}: is a recipe with no fitted head. Run `snap-model fit {model} --data "
            f"MANIFEST --out DIRECTORY`, then use DIRECTORY/{GRAPH_FILE}."
        )
    return directory
