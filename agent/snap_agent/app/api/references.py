"""Loading of reference clips with known generators."""

import logging
from collections import defaultdict
from pathlib import Path

import numpy as np

from snap_agent.app.api.clip_scoring import score_clip_file
from snap_agent.audio.discovery import iter_audio_files
from snap_agent.errors import ConfigError, InputError
from snap_agent.events import UNKNOWN_GENERATOR
from snap_agent.model.contract import Tracing
from snap_agent.model.inference import Model
from snap_agent.pipeline.scoring.signatures import KnownGenerators
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.units import Float32Array

log = logging.getLogger(__name__)


def require_tracing(model: Model) -> Tracing:
    if model.contract.tracing is None:
        raise ConfigError(
            f"{model.contract.name}: has no source head, so it cannot tell generators apart. Use "
            "the starter, or fit on a manifest with a generator column."
        )
    return model.contract.tracing


def load_references(directory: Path, model: Model, factory: SegmenterFactory) -> KnownGenerators:
    """Return the generators in `directory`: one per subdirectory, and one per top-level clip.

    Raises ConfigError if there is no clip, a clip is unusable, or `model` has no source head.
    """
    tracing = require_tracing(model)
    signatures: dict[str, list[Float32Array]] = defaultdict(list)
    try:
        for file in iter_audio_files(directory):
            name = file.stem if file.parent == directory else file.relative_to(directory).parts[0]
            if name == UNKNOWN_GENERATOR:
                raise ConfigError(
                    f"{file}: alerts say {UNKNOWN_GENERATOR} for no match. Use another name."
                )
            result = score_clip_file(model, model.contract.threshold, str(file), factory)
            if result.signature is None:
                raise ConfigError(f"{file}: has too little speech for a reference. Remove it.")
            signatures[name].append(result.signature)
    except InputError as error:
        raise ConfigError(f"references: {error}") from error
    if not signatures:
        raise ConfigError(f"{directory}: holds no clips. Give a subfolder for each generator.")
    log.info("%d known generator(s)", len(signatures))
    means = np.stack([np.mean(group, axis=0) for group in signatures.values()])
    return KnownGenerators(list(signatures), means, tracing.named_above or tracing.same_above)
