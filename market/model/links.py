"""Complements and substitutes: how an item in a basket or on a page affects the other items."""

from typing import NamedTuple

import numpy as np

from market.model.pairs import add_sparse_entries
from market.model.preferences.base import Preferences
from strategies._kernels import jit_cached
from strategies._kernels.sparse_rows import SparseRows, get_row_ids, get_row_values
from strategies._utils.arrays import EMPTY, Bools, Floats, Ints

MAX_SUBSTITUTE_PRICE_RATIO = 2.0
MAX_SUBSTITUTE_DISTANCE = 0.5  # relative to the root mean square distance between items


class ItemLinks(NamedTuple):
    """The relations that a fit found between items. Each field has a row for each item.

    Attributes:
        complements: The probability that a pick brings each complement with it. It is symmetric.
        substitutes: The probability that a pick rules out each substitute. It is symmetric.
        attraction: What the row's item adds to `exp(interest)` in each complement.
    """

    complements: SparseRows
    substitutes: SparseRows
    attraction: SparseRows


def get_strongest_links(links: SparseRows, context: Ints, items: Ints) -> Floats:
    """Return the greatest value of `links` from any of a row's `context` to each of its `items`.

    Args:
        links: A field of `ItemLinks`.
        context: Item ids of shape `(n_rows, width)`, padded with -1.
        items: Item ids of shape `(n_rows, k)`, or `(1, k)` for all rows.
    """
    is_filled = context != EMPTY
    baskets = SparseRows.allocate(is_filled.sum(axis=1))
    baskets.ids[:] = context[is_filled]
    values = np.zeros((len(context), items.shape[1]))
    rows = np.arange(len(context))[:, None]
    add_sparse_entries(values, rows, items, combine_links(links, baskets))
    return values


def find_similar_items(
    preferences: Preferences, base_price: Floats | None, context: Ints, items: Ints, *, fitted: bool
) -> Bools:
    """Return whether each of `items` resembles the item of `context` that it broadcasts against.

    Similar items have comparable prices, and the same category or else nearby latent points. The
    points of a fitted market do not count, because all of its unpopular items are near the origin.
    """
    points = preferences.item_points
    if preferences.categories is not None:
        is_similar = preferences.categories[items] == preferences.categories[context]
    elif points is not None and not fitted:
        squared_distance = np.square(points[items] - points[context]).sum(axis=-1)
        is_similar = squared_distance < MAX_SUBSTITUTE_DISTANCE**2 * 2 * points.var(axis=0).sum()
    else:
        is_similar = np.zeros(np.broadcast(context, items).shape, bool)
    if base_price is not None:
        prices = base_price[context], base_price[items]
        is_similar &= np.maximum(*prices) <= MAX_SUBSTITUTE_PRICE_RATIO * np.minimum(*prices)
    return np.asarray(is_similar)


@jit_cached
def combine_links(links: SparseRows, baskets: SparseRows) -> SparseRows:
    """Return, for each basket, the greatest value of `links` from its items to each linked item.

    A sum would count one cause twice wherever two items are usually bought together.
    """
    n_items = len(links.size)  # an item with a higher id has no links
    capacity = 0
    for row in range(len(baskets.size)):
        for item in get_row_ids(baskets, row):
            if item < n_items:
                capacity += links.size[item]
    start = np.empty(len(baskets.size), np.int64)
    size = np.empty(len(baskets.size), np.int64)
    ids = np.empty(capacity, np.uint32)
    values = np.empty(capacity)
    entry_of_item = np.full(n_items, -1)
    count = 0
    for row in range(len(start)):
        start[row] = count
        for item in get_row_ids(baskets, row):
            if item >= n_items:
                continue
            effects = get_row_values(links, item)
            for index, target in enumerate(get_row_ids(links, item)):
                if entry_of_item[target] < start[row]:
                    entry_of_item[target] = count
                    ids[count] = target
                    values[count] = 0
                    count += 1
                entry = entry_of_item[target]
                values[entry] = max(values[entry], effects[index])
        size[row] = count - start[row]
    return SparseRows(start, size, ids[:count], values[:count])
