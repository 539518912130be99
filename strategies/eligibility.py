"""Which items may be recommended to which consumers, tracked apart from the history."""

import numpy as np
from numpy.typing import ArrayLike

from strategies._kernels import jit_cached, jit_inline
from strategies._kernels.sparse_rows import (
    AppendableSparseRows,
    SparseRows,
    get_row_ids,
    to_coordinates,
)
from strategies._utils.arrays import EMPTY, Bools, Ints, make_read_only
from strategies.session import OpenSessions

OFF_SALE = np.iinfo(np.int64).max  # the exclusion mark that excludes an item from every row


class Eligibility:
    """The items that each consumer may be recommended.

    An item is eligible if it is on sale, it is not the page's context, and either the consumer
    does not own it or `repeats` is true. The context is the item of a product page, or the whole
    basket in the cart. Only the site calls the methods that change this.

    Args:
        n_consumers: The number of consumers.
        on_sale: Whether each item is on sale, of shape `(n_items,)`.
        repeats: Whether a consumer may purchase an item again.

    Attributes:
        repeats: Whether owned items stay eligible.
        sessions: The visits that are being served.
    """

    def __init__(self, n_consumers: int, on_sale: Bools, repeats: bool = False) -> None:
        self.repeats: bool = repeats
        self._owned_items = AppendableSparseRows(n_consumers)
        self._context = np.full(n_consumers, EMPTY)
        self._consumers_with_context = np.empty(0, np.int64)
        self.sessions = OpenSessions()
        self.set_on_sale(on_sale)

    @property
    def on_sale(self) -> Bools:
        """Whether each item is on sale."""
        return make_read_only(self._on_sale)

    @property
    def context(self) -> Ints:
        """For each consumer, the item whose product page they are on, or -1."""
        return make_read_only(self._context)

    def mask(self, consumers: ArrayLike) -> Bools:
        """Return an array of shape `(len(consumers), n_items)` that is true for eligible items."""
        excluded_items = self.barred(np.asarray(consumers, np.int64))
        eligible = np.tile(self.on_sale, (len(excluded_items.size), 1))
        eligible[to_coordinates(excluded_items)] = False
        return eligible

    def count(self, consumers: Ints) -> Ints:
        """Count the eligible items of each of `consumers`."""
        excluded_counts = _count_on_sale(self.barred(consumers), self.create_exclusion_marks())
        return self._on_sale_count - excluded_counts

    def barred(self, consumers: Ints) -> SparseRows:
        """Return a row for each of `consumers`, with their owned items and their context."""
        owned_items = self._owned_items.rows.take(consumers)
        if len(self._consumers_with_context) or self.sessions.placement == "cart":
            return _append_to_rows(owned_items, self.get_context(consumers))
        return owned_items

    def get_context(self, consumers: Ints) -> Ints:
        """Return a row of context items for each of `consumers`, padded with -1."""
        if self.sessions.placement == "cart":
            return self.sessions.get_items("basket", consumers)
        return self._context[consumers][:, None]

    def create_exclusion_marks(self) -> Ints:
        """Create the buffer for `mark_excluded`: -1 for an item on sale, and else `OFF_SALE`."""
        return self._initial_marks.copy()

    def set_on_sale(self, on_sale: Bools) -> None:
        """Replace the mask of the items on sale, of shape `(n_items,)`."""
        self._on_sale = on_sale.copy()
        self._initial_marks = np.where(on_sale, -1, OFF_SALE)
        self._on_sale_count = int(np.count_nonzero(on_sale))

    def set_context(
        self, consumers: Ints, items: Ints, sessions: OpenSessions | None = None
    ) -> None:
        """Put `consumers` on the pages of `items`, which may be -1, and clear all other context."""
        self.sessions = sessions or OpenSessions()
        self._context[self._consumers_with_context] = EMPTY
        self._context[consumers] = items
        self._consumers_with_context = consumers

    def record_purchases(self, consumers: Ints, items: Ints) -> None:
        """Exclude each of `items` for the consumer who purchased it, unless `repeats` is true."""
        if not self.repeats:
            self._owned_items.insert(consumers, items, np.ones(len(items)))


@jit_inline
def mark_excluded(exclusion_marks: Ints, excluded_items: SparseRows, row: int) -> None:
    """Mark a row's excluded items, so that `exclusion_marks[item] < row` means eligible.

    Rows must be visited in increasing order, which makes it unnecessary to clear the marks.
    """
    for item in get_row_ids(excluded_items, row):
        exclusion_marks[item] = max(exclusion_marks[item], row)


@jit_cached
def _count_on_sale(excluded_items: SparseRows, exclusion_marks: Ints) -> Ints:
    """Count the distinct items of each row that are on sale."""
    counts = np.zeros(len(excluded_items.size), np.int64)
    for row in range(len(counts)):
        for item in get_row_ids(excluded_items, row):
            counts[row] += exclusion_marks[item] < row  # adding the boolean avoids a branch
            exclusion_marks[item] = max(exclusion_marks[item], row)
    return counts


@jit_cached
def _append_to_rows(rows: SparseRows, extra_ids: Ints) -> SparseRows:
    """Copy the ids of `rows` without values, and append each row of the padded `extra_ids`."""
    start = np.empty_like(rows.start)
    size = rows.size.copy()
    ids = np.empty(rows.size.sum() + extra_ids.size, np.uint32)
    count = 0
    for row in range(len(extra_ids)):
        start[row] = count
        for item in get_row_ids(rows, row):
            ids[count] = item
            count += 1
        for item in extra_ids[row]:
            if item != EMPTY:
                ids[count] = item
                size[row] += 1
                count += 1
    return SparseRows(start, size, ids, np.empty(0))
