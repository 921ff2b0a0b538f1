"""Reads a backbone's config.json, and its tensors as float32 arrays."""

import json
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from snap_agent.errors import ConfigError
from snap_agent.units import Float32Array

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Tensors:
    """Lazily loaded tensors whose names start with `prefix`."""

    file: Path
    stored_names: dict[str, str]
    read: Callable[[str], Any]
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.stored_names

    def __getitem__(self, name: str) -> Float32Array:
        if name not in self:
            raise ConfigError(f"{self.file}: has no tensor {self.prefix}{name}. Download it again.")
        return np.asarray(self.read(self.stored_names[self.prefix + name]), np.float32)

    def select_prefix(self, name: str) -> "Tensors":
        """Return a view of the tensors of submodule `name`."""
        return replace(self, prefix=f"{self.prefix}{name}.")

    def get_bias(self) -> Float32Array:
        """Return the layer's bias, or zeros if it has none."""
        return self["bias"] if "bias" in self else np.zeros(len(self["weight"]), np.float32)


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    tensors: Tensors


def read_checkpoint(directory: Path) -> Checkpoint:
    """Open the checkpoint in `directory`. Raises ConfigError if it is missing or unreadable."""
    file = next((directory / name for name in WEIGHT_FILES if (directory / name).is_file()), None)
    if file is None:
        raise ConfigError(f"{directory}: contains no {' or '.join(WEIGHT_FILES)}. Copy one there.")
    try:
        config = json.loads((directory / "config.json").read_bytes())
        names, read = (
            _open_safetensors(file) if file.suffix == ".safetensors" else _open_torch(file)
        )
    except (OSError, ValueError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        raise ConfigError(
            f"{directory}: the checkpoint is unreadable ({error}). Delete it and download it again."
        ) from error
    return Checkpoint(config, Tensors(file, {name: name for name in names}, read))


def _open_safetensors(file: Path) -> tuple[Iterable[str], Callable[[str], Any]]:
    weights_file: Any = safe_open(file, framework="numpy")
    return weights_file.keys(), weights_file.get_tensor


def _open_torch(file: Path) -> tuple[Iterable[str], Callable[[str], Any]]:
    try:
        import torch
    except ImportError as error:
        raise ConfigError(
            f"{file}: needs torch. In the checkout: pip install '.[train]'"
        ) from error

    weights_file = torch.load(file, map_location="cpu", weights_only=True)
    return weights_file, lambda name: weights_file[name].float().numpy()
