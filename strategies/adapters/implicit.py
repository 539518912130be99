"""The adapter for the `implicit` library."""

from typing import Annotated, Any, Literal

import attrs
import numpy as np

from strategies._utils.validation import Count, Range, strategy_class
from strategies.adapters.base import Adapter, Predictor, build_positive_feedback
from strategies.history import History
from strategies.memory import MemoryRequirements, RunSize

DEFAULT_REGULARIZATION = {"als": 10.0, "bpr": 0.01}
UNUSED_PARAMETERS = {
    "als": ["neighbors"],
    "bpr": ["neighbors", "alpha"],
    "bm25": ["factors", "regularisation", "iterations", "alpha"],
}
BM25_LENGTH_WEIGHT = 0.2  # the library's default of 0.75 ranks the rarest items first


@strategy_class
class Implicit(Adapter):
    """ALS, BPR or BM25 from the `implicit` library, refitted from scratch to each new history.

    These models take only positive feedback. Its strength r is a pair's number of purchases, or the
    gain of its rating. A rating counts if its gain is positive. It must be at least the mean rating
    for BPR, which ignores r, and where consumers take whatever they are shown. ALS is the method of
    Hu, Koren and Volinsky (2008): it fits 1 to such a pair with the confidence `1 + alpha * r`, and
    0 to any other with the confidence 1.

    Attributes:
        model: "als" (alternating least squares), "bpr" (Bayesian personalized ranking), or "bm25"
            (item neighbors with BM25 weights).
        factors: The number of latent factors of ALS and BPR.
        regularisation: The L2 penalty. "auto" is 10 for ALS and 0.01 for BPR.
        iterations: The number of training iterations of ALS and BPR. "auto" is the library's
            default.
        neighbors: The number of neighbors of each item in BM25.
        alpha: The increase in the confidence of ALS for each unit of r.
    """

    model: Literal["als", "bpr", "bm25"] = "als"
    factors: Annotated[int, Range(1, 1000)] = 16
    regularisation: Annotated[float, Range(0.001, 10**9)] | Literal["auto"] = "auto"
    iterations: Annotated[int, Range(1, 10_000)] | Literal["auto"] = "auto"
    neighbors: Count = 20
    alpha: Annotated[float, Range(0, 10**6)] = 1.0

    _estimator: Any = attrs.field(init=False, repr=False)

    package = "implicit"

    def __attrs_post_init__(self) -> None:
        self.require_package()

    def find_unused_parameters(self, history: History) -> dict[str, str]:
        """Return why each parameter that has no effect on `history` has none."""
        return dict.fromkeys(UNUSED_PARAMETERS[self.model], f"model={self.model} does not use it")

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Estimate the bytes of the factor matrices, or of the neighbor lists of BM25."""
        if self.model == "bm25":
            pair_count = size.items * min(self.neighbors, size.items)
            return {"implicit.neighbors or items.count": 28 * pair_count}
        return {
            "implicit.factors or consumers.count": 8 * self.factors * size.consumers,
            "implicit.factors or items.count": 12 * self.factors * size.items,
        }

    def train(self, history: History, seed: int) -> Predictor:
        min_gain = 1 if history.is_assigned or self.model == "bpr" else 0
        positives = build_positive_feedback(history, min_gain)
        if self.model == "als":
            # The library takes confidences, which its own `alpha` would scale without adding 1.
            positives.data = 1 + self.alpha * positives.data
        self._estimator = estimator = self._create_estimator(history, seed)
        estimator.fit(positives, show_progress=False)
        if self.model == "bm25":
            return lambda consumers: positives[consumers] @ estimator.similarity
        has_feedback = np.diff(positives.indptr) > 0
        return lambda consumers: np.where(
            has_feedback[consumers, None],
            estimator.user_factors[consumers].astype(float) @ estimator.item_factors.T,
            np.nan,
        )

    def _create_estimator(self, history: History, seed: int) -> Any:
        """Create a single-threaded model, since BPR's threads race and are not reproducible."""
        from implicit.cpu.als import AlternatingLeastSquares
        from implicit.cpu.bpr import BayesianPersonalizedRanking
        from implicit.nearest_neighbours import BM25Recommender

        if self.model == "bm25":
            return BM25Recommender(
                K=min(self.neighbors, history.n_items), B=BM25_LENGTH_WEIGHT, num_threads=1
            )
        factory = AlternatingLeastSquares if self.model == "als" else BayesianPersonalizedRanking
        regularization = self.regularisation
        if regularization == "auto":
            regularization = DEFAULT_REGULARIZATION[self.model]
        overrides = {} if self.iterations == "auto" else {"iterations": self.iterations}
        return factory(
            factors=self.factors,
            regularization=regularization,
            num_threads=1,
            random_state=seed,
            **overrides,
        )
