"""Counter-based random numbers: each is a function of a key and an index, and of no other draw."""

from typing import Any

import numpy as np

from strategies._kernels import jit_cached, jit_inline
from strategies._utils.arrays import Floats, Ints

Key = np.uint64


def draw_key(rng: np.random.Generator) -> Key:
    """Draw a random 64-bit key from `rng`."""
    return Key(rng.bit_generator.random_raw())


@jit_inline
def derive_key(key: Key, index: Any) -> Key:
    """Return output number `index` of the SplitMix64 generator seeded with `key`."""
    z = key + (np.uint64(index) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@jit_inline
def sample_uniform(key: Key, index: int) -> float:
    """Return sample number `index` of the stream `key`, uniform on the open interval (0, 1)."""
    return (np.int64(derive_key(key, index) >> np.uint64(12)) + 0.5) / 2.0**52


@jit_cached
def sample_uniforms(key: Key, ids: Ints, width: int) -> Floats:
    """Return uniform samples of shape `(len(ids), width)`, from a separate stream for each id."""
    samples = np.empty((len(ids), width))
    for row in range(len(ids)):
        row_key = derive_key(key, ids[row])
        for column in range(width):
            samples[row, column] = sample_uniform(row_key, column)
    return samples
