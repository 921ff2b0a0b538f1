"""The recipe schema: encoder configuration and training hyperparameters."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from snap_agent.units import seconds_to_samples
from snap_agent.validation import load_yaml

RECIPE_FORMAT = 8

TapType = Literal["layers", "neurons"]
Tap = tuple[TapType, int]
Spectrogram = Literal["mel", "harmonics"]
Pooling = Literal["mean", "std", "root_rms"]
View = Literal[
    "clean",
    "telephone",
    "compressed",
    "narrowband",
    "mobile",
    "wideband",
    "suppressed",
    "noisy",
    "reverberant",
    "stretched",
    "revoiced",
]
# Sample weight, by manifest column and value.
Emphasis = dict[str, dict[str, Annotated[float, Meta(gt=0)]]]
NonEmpty = Meta(min_length=1)


class Encoder(Struct, frozen=True, forbid_unknown_fields=True):
    backbone: str
    # Counted as transformers counts hidden states: k is the raw output of block k.
    layers: tuple[Annotated[int, Meta(ge=0)], ...] = ()
    # Feed-forwards whose activations are tapped, counted from 1 through all blocks.
    neurons: tuple[Annotated[int, Meta(ge=1)], ...] = ()
    revision: str | None = None
    sha256: str | None = None  # of the tensors that these taps need
    spectrogram: Spectrogram = "mel"  # input features of a Whisper encoder

    def __post_init__(self) -> None:
        if not self.taps:
            raise ValueError("layers and neurons are both empty. Set one of them")

    @property
    def taps(self) -> list[Tap]:
        depths_by_type: dict[TapType, tuple[int, ...]] = {
            "layers": self.layers,
            "neurons": self.neurons,
        }
        return [
            (tap_type, depth) for tap_type, depths in depths_by_type.items() for depth in depths
        ]


class AdapterSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """Low-rank updates of the encoder's weights, which are trained together with the head."""

    rank: Annotated[int, Meta(ge=1, le=256)] = 16
    steps: Annotated[int, Meta(ge=2)] = 2000
    batch_blocks: Annotated[int, Meta(ge=8)] = 256
    learning_rate: Annotated[float, Meta(gt=0)] = 0.001
    label_smoothing: Annotated[float, Meta(ge=0, lt=0.5)] = 0.0


class Recipe(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    format_version: int = RECIPE_FORMAT
    encoders: Annotated[tuple[Encoder, ...], NonEmpty]
    pooling: Annotated[tuple[Pooling, ...], NonEmpty] = ("mean",)
    lowpass_hz: Annotated[int, Meta(ge=1000, le=7600)] | None = None
    block_s: Annotated[float, Meta(ge=0.25, le=30)] = 1.0
    window_blocks: Annotated[int, Meta(ge=1, le=64)] = 4
    # Parts excluded from int8 quantization. Fitting adds others whose error is too large.
    float_parts: tuple[str, ...] = ()
    # Feed-forwards of the first encoder that are followed by an early exit.
    exits: tuple[Annotated[int, Meta(ge=1)], ...] = ()
    views: Annotated[tuple[View, ...], NonEmpty] = ("clean", "narrowband", "wideband")
    # The fraction of the clips that get a view. A view that is not listed gets them all.
    view_fractions: dict[View, Annotated[float, Meta(gt=0, le=1)]] = field(default_factory=dict)
    skip: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by manifest column
    emphasis: Emphasis = field(default_factory=dict)
    same_source: tuple[str, ...] = ()  # patterns; the sources that match one count as one source
    # Cross-validation chooses one of each: K, and scikit-learn's C.
    nulled: Annotated[tuple[Annotated[int, Meta(ge=1)], ...], NonEmpty] = (5, 1, 20)
    regularisation: Annotated[tuple[Annotated[float, Meta(gt=0)], ...], NonEmpty] = (
        0.0003,
        0.003,
        0.03,
    )
    false_alarm_rate: Annotated[float, Meta(gt=0, lt=1)] = 0.01
    # Alert policy parameters; see PolicySettings.
    memory: Annotated[float, Meta(ge=0, lt=1)] = 0.3
    opening_logit: Annotated[float, Meta(ge=-20, le=20)] = 0.0
    long_call_margin: Annotated[float, Meta(ge=0)] = 0.0
    long_term_offset: Annotated[float, Meta(ge=-20, le=20)] | None = None
    # Training steps for the speaker network. With 0, the default model's network is copied.
    speaker_steps: Annotated[int, Meta(ge=0)] = 0
    adapters: AdapterSettings | None = None

    def __post_init__(self) -> None:
        if set(self.views) == {"revoiced"}:
            raise ValueError("views has no channel to set the threshold on. Add clean")
        if invalid_views := set(self.view_fractions) - (set(self.views) - {"clean"}):
            raise ValueError(
                f"view_fractions has {min(invalid_views)}; expected one of views, other than clean"
            )
        if list(self.exits) != sorted(set(self.exits)):
            raise ValueError("exits is out of order. List each once, the shallowest first")
        if self.adapters and not (
            [encoder.layers for encoder in self.encoders] == [()]
            and self.pooling == ("root_rms",)
            and not self.lowpass_hz
            and "clean" in self.views
        ):
            raise ValueError(
                "adapters need one encoder with only neurons tapped, root_rms pooling, no "
                "lowpass_hz, and the clean view. Change those, or remove adapters"
            )

    @property
    def block_samples(self) -> int:
        return seconds_to_samples(self.block_s)


def load_recipe(file: Path) -> Recipe:
    return load_yaml(file, Recipe, RECIPE_FORMAT)
