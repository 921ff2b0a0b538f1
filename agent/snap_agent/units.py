"""Internal audio units: float32 samples at `SAMPLE_RATE`, and time as a sample count."""

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 16_000

Float32Array = NDArray[np.float32]
Span = tuple[int, int]  # half-open sample range: (start, end)


def seconds_to_samples(seconds: float) -> int:
    return round(seconds * SAMPLE_RATE)


def samples_to_seconds(samples: int) -> float:
    return round(samples / SAMPLE_RATE, 3)
