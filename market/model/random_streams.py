"""Keyed random streams, which pair runs by making each sample independent of the call order."""

from hashlib import blake2b

import attrs
import numpy as np

from strategies._kernels.keyed_random import Key, sample_uniforms
from strategies._utils.arrays import Floats, Ints


@attrs.frozen
class Draws:
    """A stateless random stream, keyed by seed, purpose and step.

    The same call always returns the same values, so derive a stream with `of` for each purpose.
    """

    path: str

    def of(self, *purpose: str | int) -> "Draws":
        """Derive an independent stream for a purpose, a step, or both."""
        return Draws(self.path + "/%s" * len(purpose) % purpose)

    @property
    def key(self) -> Key:
        """The 64-bit hash of `path`, from which kernels sample."""
        return Key(int.from_bytes(blake2b(self.path.encode(), digest_size=8).digest()))

    def uniform(self, ids: Ints) -> Floats:
        """Sample a number between 0 and 1 for each id, independently of the other `ids`."""
        return self.uniforms(ids, 1)[:, 0]

    def uniforms(self, ids: Ints, width: int) -> Floats:
        """Sample numbers between 0 and 1, in an array of shape `(len(ids), width)`."""
        return sample_uniforms(self.key, np.array(ids, np.int64), width)

    def waits(self, ids: Ints, chance: Floats | float) -> Floats:
        """Sample, for each id, the geometric number of failures before its first success.

        Args:
            ids: Consumer or item ids.
            chance: The success probability, for all ids or for each. 0 gives infinity.
        """
        with np.errstate(divide="ignore", over="ignore"):
            return np.asarray(np.floor(np.log(self.uniform(ids)) / -np.abs(np.log1p(-chance))))

    def shuffled(self, count: int) -> Ints:
        """Sample a permutation of `range(count)`, so that an id reveals no attribute."""
        return self.generator().permutation(count)

    def generator(self) -> np.random.Generator:
        """Create a NumPy generator, for samples that are not keyed by a consumer or an item."""
        return np.random.default_rng(int(self.key))
