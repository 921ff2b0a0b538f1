"""The model that produced a result."""

from dataclasses import dataclass

from snap_agent.events import Ready
from snap_agent.model.contract import Contract


@dataclass(frozen=True)
class ModelInfo:
    """The `ready` event of a run, and the contract of its model."""

    ready: Ready
    contract: Contract
