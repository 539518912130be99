"""Follow-up purchases in a fitted market: a basket raises the odds of items in the next one."""

import attrs
import numpy as np
from scipy import sparse

from market.model.fitted.affinity import ItemWeights
from market.model.links import combine_links
from market.model.pairs import add_sparse_entries
from strategies._kernels.sparse_rows import SparseRowCache, SparseRows
from strategies._utils.arrays import Floats, Ints


@attrs.frozen(eq=False, kw_only=True)
class FollowUps:
    """The log odds that a consumer's last basket adds to each item.

    Attributes:
        links: A row for each item, with its positive effects on other items.
        offsets: Added to each item's log odds, so that it keeps its share of sales,
            `(n_items + 1,)`. The last is for the items that a run adds, which have no links.
    """

    links: ItemWeights
    offsets: Floats

    def is_valid(self, n_items: int) -> bool:
        """Return whether the arrays are consistent with `n_items`."""
        return self.offsets.shape == (n_items + 1,) and self.links.is_valid(n_items, n_items)


class LastBaskets:
    """Each consumer's last basket, and its follow-up effects through `links`."""

    def __init__(self, links: ItemWeights, n_consumers: int) -> None:
        self._links = links.rows
        self._baskets = SparseRowCache(n_consumers)

    def replace_baskets(self, consumers: Ints, items: Ints) -> None:
        """Replace the last basket of each of `consumers` with the items that are paired with it."""
        buyers, rows = np.unique(consumers, return_inverse=True)
        shape = len(buyers), items.max(initial=0) + 1
        baskets = sparse.csr_array((np.ones(len(items)), (rows, items)), shape)
        self._baskets.add(buyers, SparseRows.from_sparse(baskets))

    def get_effects(self, consumers: Ints) -> SparseRows:
        """Return a row of log odds for each of `consumers`."""
        return combine_links(self._links, self._baskets.rows.take(consumers))

    def add_effects(self, values: Floats, consumers: Ints, items: Ints) -> None:
        """Add the effect on each pair of broadcast ids to `values`, in place."""
        distinct_consumers, rows = np.unique(consumers, return_inverse=True)
        effects = self.get_effects(distinct_consumers)
        add_sparse_entries(values, rows.reshape(np.shape(consumers)), items, effects)
