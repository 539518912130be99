"""A partition of the catalog into groups of items that every consumer values equally."""

from collections.abc import Callable
from itertools import chain
from typing import TypeVar

import numpy as np

from market.model.preferences.base import Preferences
from strategies._kernels import jit_cached
from strategies._kernels.sparse_rows import SparseRows, get_row_ids
from strategies._utils.arrays import Bools, Floats, Ints
from strategies._utils.threads import map_in_threads
from strategies.eligibility import Eligibility

Result = TypeVar("Result")

TARGET_BATCH_CELLS = 1 << 16  # fits in the processor's cache
MAX_BATCH_CELLS = 1 << 20
MIN_BATCH_ROWS = 16  # each batch reads every item, so several consumers should share that cost


class ItemGroups:
    """The categories if `preferences.by_category` is true, and otherwise one group for each item.

    One evaluation covers a whole group, so a category market never scans its catalog.

    Attributes:
        count: The number of groups.
        representatives: One item of each group, shape `(count,)`.
        group_of_item: Each item's group, shape `(n_items,)`.
        items: The items on sale, sorted by group.
        offsets: Group `g` is `items[offsets[g] : offsets[g + 1]]`.
        sizes: The number of items on sale in each group, shape `(count,)`.
    """

    def __init__(self, preferences: Preferences, eligibility: Eligibility) -> None:
        self._preferences = preferences
        self._eligibility = eligibility
        groups = np.arange(len(eligibility.on_sale))
        if preferences.by_category and preferences.categories is not None:
            groups = preferences.categories
        _, self.representatives, self.group_of_item = np.unique(
            groups, return_index=True, return_inverse=True
        )
        self.count = len(self.representatives)
        self.refresh()

    def refresh(self) -> None:
        """Recompute `items`, `sizes` and `offsets` from the items that are on sale."""
        on_sale = np.flatnonzero(self._eligibility.on_sale)
        self.items = on_sale[np.argsort(self.group_of_item[on_sale], kind="stable")]
        self.sizes = np.bincount(self.group_of_item[on_sale], minlength=self.count)
        self.offsets = np.append(0, self.sizes.cumsum())

    def map_batches(self, n_rows: int, function: Callable[[slice], Result]) -> list[Result]:
        """Call `function` on consecutive slices of `n_rows` consumers, and return its results.

        A slice is small enough that its consumers-by-groups matrix stays in the cache. Large
        workloads use threads if `preferences.thread_safe` is true.
        """
        min_rows = min(MIN_BATCH_ROWS, MAX_BATCH_CELLS // self.count)
        batch_size = max(TARGET_BATCH_CELLS // self.count, min_rows, 1)
        if n_rows <= batch_size:
            return [function(slice(n_rows))]
        batches = [slice(start, start + batch_size) for start in range(0, n_rows, batch_size)]
        parallel_cells = n_rows * self.count if self._preferences.thread_safe else 0
        results = map_in_threads(
            lambda chunk: list(map(function, batches[chunk])), len(batches), parallel_cells
        )
        return list(chain.from_iterable(results))

    def sum_by_group(self, item_values: Floats) -> Floats:
        """Sum values of shape `(n_items,)` into shape `(count,)`."""
        return np.bincount(self.group_of_item, item_values, self.count).astype(float)

    def get_utility(self, consumers: Ints) -> Floats:
        """Return the utility of each group's items, shape `(len(consumers), count)`."""
        return self._preferences.utility(consumers[:, None], self.representatives[None, :])

    def get_relevance(self, consumers: Ints, utility: Floats) -> Bools:
        """Return whether each group's items are relevant, given the result of `get_utility`."""
        items = self.representatives[None, :]
        return self._preferences.relevant(consumers[:, None], items, utility)

    def count_eligible(self, consumers: Ints) -> Ints:
        """Count the items that each consumer may buy, shape `(len(consumers), count)`."""
        excluded_items = self._eligibility.barred(consumers)
        on_sale = self._eligibility.on_sale
        return _count_eligible(excluded_items, on_sale, self.group_of_item, self.sizes)


@jit_cached
def _count_eligible(
    excluded_items: SparseRows, on_sale: Bools, group_of_item: Ints, sizes: Ints
) -> Ints:
    counts = np.empty((len(excluded_items.size), len(sizes)), np.int64)
    for row in range(len(counts)):
        for group in range(len(sizes)):
            counts[row, group] = sizes[group]
        for item in get_row_ids(excluded_items, row):
            counts[row, group_of_item[item]] -= on_sale[item]  # a boolean, to avoid a branch
    return counts
