"""The base class of every adapter, and the feedback that it gives to a library."""

from abc import abstractmethod
from collections.abc import Callable
from importlib.util import find_spec
from typing import ClassVar, TypeAlias

import numpy as np
from scipy import sparse

from strategies._utils.arrays import Ints
from strategies._utils.errors import InputError
from strategies.adapters.isolation import isolate_global_state
from strategies.base import Refitter, Scores
from strategies.gains import standardize_ratings
from strategies.history import History

FeedbackMatrix: TypeAlias = "sparse.csr_matrix[np.float64]"
Predictor = Callable[[Ints], Scores]

GAIN_DECIMALS = 9  # rounding error must not move a rating across a threshold


class Adapter(Refitter):
    """Base class for a library's model, which is seeded and refitted from scratch.

    Attributes:
        package: The name of the library's package, and of the extra that installs it.
    """

    package: ClassVar[str]

    def require_package(self) -> None:
        """Raise `InputError` with the install command if the library is not installed."""
        if not find_spec(self.package):
            raise InputError(
                f"the package {self.package!r} is not installed; run pip install {self.package}"
            )

    @abstractmethod
    def train(self, history: History, seed: int) -> Predictor:
        """Train a new model, and return the function that scores the items for some consumers.

        A fork shares that function with its parent, because `deepcopy` does not copy functions.
        Cornac's own `__deepcopy__` would drop the training set, which some models score with.
        """

    def fit(self, history: History, rng: np.random.Generator) -> None:
        self._seed = int(rng.integers(2**31))
        with isolate_global_state(self._seed):
            self._predictor = self.train(history, self._seed)

    def predict(self, history: History, consumers: Ints) -> Scores:
        with isolate_global_state(self._seed):
            return self._predictor(consumers)


def build_positive_feedback(history: History, min_gain: float) -> FeedbackMatrix:
    """Return each pair's number of purchases, or the gain of its rating if that is `>= min_gain`.

    Returns:
        A new matrix of shape `(n_consumers, n_items)`, with no entry for any other pair.
    """
    if history.feedback == "purchases":
        return sparse.csr_matrix(history.counts, copy=True)
    matrix = sparse.csr_matrix(history.matrix, copy=True)
    gains = np.round(1 + standardize_ratings(matrix.data), GAIN_DECIMALS)
    matrix.data = np.where(gains >= min_gain, gains, 0)
    matrix.eliminate_zeros()
    return matrix
