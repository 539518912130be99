"""Content-based recommendation from item features."""

import attrs
import numpy as np

from strategies._utils.arrays import EMPTY, Floats, Ints
from strategies._utils.threads import limit_blas_threads
from strategies._utils.validation import strategy_class
from strategies.base import Scorer, require_features
from strategies.history import Cursor, History

SCORE_DECIMALS = 9  # rounding makes mathematically equal scores tie


@strategy_class
class Content(Scorer):
    """Items whose features resemble those of the consumer's purchases, including new items.

    With z an item's features, centered and scaled to unit length, the score of item j is

        z(j) . sum(weight z(i))   over the consumer's items i

    The weight of a purchase is 1, and that of a rating is its difference from the mean of all
    ratings. On an item's page, that item's z replaces the sum.
    """

    _cursor: Cursor = attrs.field(init=False, repr=False, factory=Cursor)
    _item_vectors: Floats = attrs.field(init=False, repr=False)  # z
    _vector_sums: Floats = attrs.field(init=False, repr=False)  # by consumer, sum(z)
    _weighted_sums: Floats = attrs.field(init=False, repr=False)  # by consumer, sum(rating z)

    def accept(self, history: History) -> None:
        """Raise `InputError` if the market has no item features."""
        require_features(history.item_features, "item")

    def score(self, history: History, consumers: Ints, rng: np.random.Generator) -> Floats:
        if not self._cursor.follows(history):
            self._reset_state(history)
        new = self._cursor.advance(history)
        new_vectors = self._item_vectors[new.items]
        np.add.at(self._vector_sums, new.consumers, new_vectors)
        new_vectors *= new.ratings[:, None]
        np.add.at(self._weighted_sums, new.consumers, new_vectors)

        profiles = self._weighted_sums[consumers]
        if history.feedback == "ratings" and len(history):
            profiles -= history.ratings.mean() * self._vector_sums[consumers]
        context = history.context[consumers]
        has_context = context != EMPTY
        profiles[has_context] = self._item_vectors[context[has_context]]
        with limit_blas_threads():
            scores = (profiles @ self._item_vectors.T).round(SCORE_DECIMALS)
        scores[~scores.any(axis=1)] = np.nan
        return np.asarray(scores)

    def _reset_state(self, history: History) -> None:
        features = require_features(history.item_features, "item")
        centered = features - features.mean(axis=0)
        centered[:, np.ptp(features, axis=0) == 0] = 0  # a constant feature leaves rounding error
        norms = np.linalg.norm(centered, axis=1, keepdims=True)
        self._item_vectors = centered / np.where(norms > 0, norms, 1)
        self._vector_sums = np.zeros((history.n_consumers, features.shape[1]))
        self._weighted_sums = np.zeros((history.n_consumers, features.shape[1]))
