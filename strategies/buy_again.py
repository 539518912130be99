"""The strategy `buy-again`, which recommends a consumer's own past purchases."""

import attrs
import numpy as np
from scipy import sparse

from strategies._utils.arrays import Floats, Ints
from strategies._utils.errors import InputError
from strategies._utils.validation import strategy_class
from strategies.base import Scorer, Scores
from strategies.history import Cursor, History

PRIOR_COUNT = 5  # the observations at the overall mean that are added to each item's own

_PAIR_DTYPE = np.dtype([("count", np.float64), ("last_step", np.float64)])


@strategy_class
class BuyAgain(Scorer):
    """The consumer's own past purchases, ranked highest when they are due again.

        score = count * repeat_share * 2 * sqrt(due) / (1 + due)

    `count` is the number of steps in which the consumer bought the item, and `repeat_share` is the
    share of the item's sales that were repeats. `due` is the time since the consumer last bought
    it, over the item's repurchase interval: the mean time between two purchases by one consumer.
    The last factor peaks when `due` is 1, and then falls, as the consumer may have lost interest.
    """

    _cursor: Cursor = attrs.field(init=False, repr=False, factory=Cursor)
    _pair_keys: Ints = attrs.field(init=False, repr=False)  # `consumer * n_items + item`, sorted
    _pairs: np.ndarray = attrs.field(init=False, repr=False)  # of `_PAIR_DTYPE`, for each key
    _sale_counts: Floats = attrs.field(init=False, repr=False)  # by item, like the next two
    _repeat_counts: Floats = attrs.field(init=False, repr=False)
    _interval_sums: Floats = attrs.field(init=False, repr=False)

    def accept(self, history: History) -> None:
        """Raise `InputError` if consumers cannot buy an item twice."""
        if not history.eligibility.repeats:
            raise InputError("it needs repeat purchases, but consumers.repeats is false")

    def score(self, history: History, consumers: Ints, rng: np.random.Generator) -> Scores:
        if not self._cursor.follows(history):
            self._pair_keys = np.empty(0, np.int64)
            self._pairs = np.empty(0, _PAIR_DTYPE)
            self._sale_counts = np.zeros(history.n_items)
            self._repeat_counts = np.zeros(history.n_items)
            self._interval_sums = np.zeros(history.n_items)
        if len(new := self._cursor.advance(history)):
            self._add_purchases(new)

        first_keys = np.asarray(consumers) * history.n_items
        starts = self._pair_keys.searchsorted(first_keys)
        sizes = self._pair_keys.searchsorted(first_keys + history.n_items) - starts
        offsets = np.append(0, sizes.cumsum())
        indices = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], sizes)
        pairs = self._pairs[indices]
        items = self._pair_keys[indices] % history.n_items

        repeat_shares = _compute_shrunk_means(self._repeat_counts, self._sale_counts, items)
        intervals = _compute_shrunk_means(self._interval_sums, self._repeat_counts, items)
        due = (history.step - pairs["last_step"]) / intervals
        scores = pairs["count"] * repeat_shares * 2 * np.sqrt(due) / (1 + due)
        return sparse.csr_array((scores, items, offsets), (len(consumers), history.n_items))

    def _add_purchases(self, new: History) -> None:
        keys = new.consumers * new.n_items + new.items
        order = keys.argsort(stable=True)  # each pair's purchases stay in chronological order
        keys = keys[order]
        items = new.items[order]
        steps = new.steps[order]

        distinct_keys = np.unique(keys)
        slots = self._pair_keys.searchsorted(distinct_keys)
        is_unseen = slots == self._pair_keys.searchsorted(distinct_keys, "right")
        blank_pair = np.array((0, -np.inf), _PAIR_DTYPE)
        self._pairs = np.insert(self._pairs, slots[is_unseen], blank_pair)
        self._pair_keys = np.insert(self._pair_keys, slots[is_unseen], distinct_keys[is_unseen])

        indices = self._pair_keys.searchsorted(keys)
        starts_pair = np.diff(keys, prepend=-1) != 0
        last_steps = self._pairs["last_step"]
        intervals = steps - np.where(starts_pair, last_steps[indices], np.roll(steps, 1))
        is_sale = intervals > 0  # two orders in one step count as one
        is_repeat = is_sale & np.isfinite(intervals)
        np.maximum.at(last_steps, indices, steps)
        np.add.at(self._pairs["count"], indices[is_sale], 1.0)
        np.add.at(self._sale_counts, items[is_sale], 1.0)
        np.add.at(self._repeat_counts, items[is_repeat], 1.0)
        np.add.at(self._interval_sums, items[is_repeat], intervals[is_repeat])


def _compute_shrunk_means(sums: Floats, counts: Floats, items: Ints) -> Floats:
    """Return `sums / counts` for `items`, shrunk to the overall mean, or 1 before any repeat."""
    overall_mean = sums.sum() / counts.sum() if sums.any() else 1.0
    return np.asarray((sums[items] + PRIOR_COUNT * overall_mean) / (counts[items] + PRIOR_COUNT))
