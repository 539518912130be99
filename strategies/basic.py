"""The non-personalized baselines: `random`, `popular` and `none`."""

from typing import Annotated, Literal

import attrs
import numpy as np

from strategies._utils.arrays import EMPTY, Floats, Ints
from strategies._utils.validation import Count, Range, Weight, strategy_class
from strategies.base import Scorer
from strategies.history import Cursor, History


class Random(Scorer):
    """Eligible items, sampled uniformly at random."""

    def score(self, history: History, consumers: Ints, rng: np.random.Generator) -> Floats:
        return np.zeros(history.n_items)  # all items tie, and ties are broken at random

    def propensities(self, history: History, consumers: Ints, slates: Ints) -> Floats:
        """Return the probability of each entry of `slates`, given the earlier positions."""
        remaining = history.eligibility.count(consumers)[:, None] - np.arange(slates.shape[1])
        return np.asarray(1 / np.maximum(remaining, 1))

    def marginal_propensities(self, history: History, consumers: Ints, slates: Ints) -> Floats:
        """Return the probability of each entry of `slates`, regardless of the other positions."""
        return self.propensities(history, consumers, slates[:, :1]).repeat(slates.shape[1], axis=1)


@strategy_class
class Popular(Scorer):
    """The same items for all consumers: the most purchased, or the best rated on average.

    Attributes:
        by: Rank by purchase "count" or by mean "rating". Without ratings, it is the count.
        shrinkage: The number of ratings at the overall mean that are added to each item's mean, so
            that one high rating does not put an item first.
        window: The number of steps whose purchases count.
        half_life: The number of steps in which a purchase's weight halves. Like `window`, it counts
            back from the latest purchase, so that a closed shop or `refresh` empties no slate.
    """

    by: Literal["count", "rating"] = "count"
    shrinkage: Weight = 50.0
    window: Count | Literal["all"] = "all"
    half_life: Annotated[float, Range(0.1, 10**9)] | Literal["none"] = "none"

    _cursor: Cursor = attrs.field(init=False, repr=False, factory=Cursor)
    _latest_step: int = attrs.field(init=False, repr=False, default=0)
    _counts: Floats = attrs.field(init=False, repr=False)  # weighted as of `_latest_step`
    _rating_sums: Floats = attrs.field(init=False, repr=False)

    def find_unused_parameters(self, history: History) -> dict[str, str]:
        """Return why each parameter that has no effect on `history` has none."""
        if self.by == "count":
            return {"shrinkage": "it applies only with by=rating"}
        if history.feedback == "purchases":
            return dict.fromkeys(["by", "shrinkage"], "the history has no ratings")
        return {}

    def score(self, history: History, consumers: Ints, rng: np.random.Generator) -> Floats:
        self._update_totals(history)
        counts = np.where(self._counts > 0, self._counts, np.nan)
        if self.by == "count" or history.feedback == "purchases" or not len(history):
            return counts
        prior_sum = self.shrinkage * self._rating_sums.sum() / self._counts.sum()
        return np.asarray((self._rating_sums + prior_sum) / (counts + self.shrinkage))

    def _update_totals(self, history: History) -> None:
        is_continuation = self._cursor.follows(history)
        new = self._cursor.advance(history)
        latest_step = int(history.steps[-1]) if len(history) else 0
        if self.window != "all" and len(new):
            # Subtracting the expired weights would leave rounding errors, which break ties.
            new = history.since(int(history.steps.searchsorted(latest_step - self.window, "right")))
            is_continuation = False
        if not is_continuation:
            self._counts = np.zeros(history.n_items)
            self._rating_sums = np.zeros(history.n_items)
        weights: Floats | float = 1.0
        if self.half_life != "none":
            weights = 0.5 ** ((latest_step - new.steps) / self.half_life)
            decay = 0.5 ** (max(0, latest_step - self._latest_step) / self.half_life)
            self._counts *= decay
            self._rating_sums *= decay
        self._latest_step = latest_step
        np.add.at(self._counts, new.items, weights)
        np.add.at(self._rating_sums, new.items, weights * new.ratings)


class NoSlate:
    """Empty slates: the market without a recommender."""

    fallback = False  # the site must not fill the empty positions

    def recommend(
        self, history: History, consumers: Ints, k: int, rng: np.random.Generator
    ) -> Ints:
        return np.full((len(consumers), k), EMPTY)
