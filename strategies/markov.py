"""`markov`: a first-order Markov chain over items, counted incrementally."""

from typing import Annotated

import attrs
import numpy as np
from scipy import sparse

from strategies._utils.arrays import EMPTY, Floats, Ints, split_batches
from strategies._utils.validation import Probability, Range, Weight, strategy_class
from strategies.base import Scorer, Scores
from strategies.history import CsrArray, Cursor, History
from strategies.memory import MemoryRequirements, RunSize, estimate_distinct_count
from strategies.purchase_index import PurchaseIndex


@strategy_class
class Markov(Scorer):
    """Items that tend to follow those of the visit so far, or else the latest purchases.

    A basket is a consumer's purchases in one step. An item has two rows of counts: the items of
    the next basket, and the other items of the same basket. The score of item j is

        sum(weight[row] * count[row, j] / (sum(count[row]) + shrinkage))

    The page's item and the session's clicks and basket give both of their rows the weight 1. If
    there are none, the latest purchases give their first row the weight `decay ** age`, where the
    age is 0 for the last basket, and 1 for the one before. Ratings are ignored.

    Attributes:
        window: The number of latest purchases that are scored from, and the most items of a basket
            that are counted as preceding a purchase. It keeps the cost linear in the basket size.
        decay: The weight of a basket relative to the next one.
        shrinkage: Added to each row's total, so that a rarely bought item has less weight.
    """

    window: Annotated[int, Range(1, 1000)] = 20
    decay: Probability = 0.5
    shrinkage: Weight = 10.0

    _cursor: Cursor = attrs.field(init=False, repr=False, factory=Cursor)
    _index: PurchaseIndex = attrs.field(init=False, repr=False)
    # Row i is for the next basket, and row n_items + i for the same basket.
    _counts: CsrArray = attrs.field(init=False, repr=False)
    _row_totals: Floats = attrs.field(init=False, repr=False)

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Estimate the bytes of the counts, which an update copies."""
        pair_count = min(size.item_pairs, 3 * self.window * size.purchases)
        entry_count = estimate_distinct_count(pair_count, 2 * size.items_bought**2)
        return {"markov.window or items.count": 24 * entry_count}

    def score(self, history: History, consumers: Ints, rng: np.random.Generator) -> Scores:
        self._update_counts(history)
        sources, weights = self._select_sources(history, consumers)
        rows, columns = np.nonzero((sources != EMPTY) & (weights > 0))
        sources = sources[rows, columns]
        # A row without counts adds nothing, whatever its divisor.
        weights = weights[rows, columns] / np.maximum(self._row_totals[sources] + self.shrinkage, 1)
        coordinates = rows.astype(np.int32), sources.astype(np.int32)
        queries = sparse.csr_array((weights, coordinates), (len(consumers), 2 * history.n_items))
        return queries @ self._counts

    def _update_counts(self, history: History) -> None:
        shape = 2 * history.n_items, history.n_items
        if not self._cursor.follows(history):
            self._index = PurchaseIndex(history.n_consumers)
            self._counts = sparse.csr_array(shape)
            self._row_totals = np.zeros(shape[0])
        new_count = len(self._cursor.advance(history))
        new_offsets = np.arange(len(history) - new_count, len(history))
        for batch in split_batches(new_count, self.window):
            sources, targets = self._find_pairs(history, new_offsets[batch])
            coordinates = sources.astype(np.int32), targets.astype(np.int32)
            new_counts = sparse.csr_array((np.ones(len(sources)), coordinates), shape)
            self._counts = self._counts + new_counts
            self._row_totals += np.bincount(sources, minlength=shape[0])

    def _find_pairs(self, history: History, offsets: Ints) -> tuple[Ints, Ints]:
        """Return the row and the column of each count that the purchases at `offsets` add."""
        consumers = history.consumers[offsets]
        steps = history.steps[offsets]

        def pair_items(earlier: Ints, basket_steps: Ints) -> tuple[Ints, Ints]:
            is_in_basket = (earlier != EMPTY) & (history.steps[earlier] == basket_steps[:, None])
            rows, columns = np.nonzero(is_in_basket)
            return history.items[earlier[rows, columns]], history.items[offsets[rows]]

        step_starts = np.searchsorted(history.steps, steps)
        previous = self._index.find_latest(history.consumers, consumers, self.window, step_starts)
        sources, targets = pair_items(previous, history.steps[previous[:, -1]])
        preceding = self._index.find_latest(history.consumers, consumers, self.window, offsets)
        first, second = pair_items(preceding, steps)
        return (
            np.concatenate([sources, history.n_items + first, history.n_items + second]),
            np.concatenate([targets, second, first]),
        )

    def _select_sources(self, history: History, consumers: Ints) -> tuple[Ints, Floats]:
        """Return a padded table of rows of the counts for each consumer, and their weights."""
        session = history.get_session(consumers)
        items = np.hstack([history.context[consumers, None], session.clicks, session.basket])
        sources = np.hstack([items, np.where(items == EMPTY, EMPTY, history.n_items + items)])
        weights = np.ones(sources.shape)
        if not len(history):
            return sources, weights
        latest = self._index.find_latest(history.consumers, consumers, self.window)
        latest[(items != EMPTY).any(axis=1)] = EMPTY
        steps = history.steps[latest]
        basket_numbers = (np.diff(steps, prepend=steps[:, :1]) != 0).cumsum(axis=1)
        ages = basket_numbers[:, -1:] - basket_numbers
        latest_items = np.where(latest == EMPTY, EMPTY, history.items[latest])
        return np.hstack([sources, latest_items]), np.hstack([weights, self.decay**ages])
