"""The interface of an augmentation."""

from collections.abc import Callable

from numpy.random import Generator

from snap_agent.units import Float32Array

# Maps 16 kHz mono samples to 16 kHz mono samples. All randomness comes from the generator.
Effect = Callable[[Float32Array, Generator], Float32Array]
