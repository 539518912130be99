"""Sets of items by visit, such as the baskets of a step."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from market.model.outcome import Events
from strategies._utils.arrays import EMPTY, NO_IDS, Bools, Ints


class VisitItems(NamedTuple):
    """Pairs of a visit and an item, as two arrays of equal length."""

    visit: Ints  # indices into the step's visitors
    items: Ints

    @classmethod
    def from_baskets(cls, visit: Ints, baskets: Ints) -> Self:
        """Flatten `baskets`, which has shape `(len(visit), width)` and is padded with -1."""
        rows, columns = (baskets != EMPTY).nonzero()
        return cls(visit[rows], baskets[rows, columns])

    @classmethod
    def from_pairs(cls, pairs: Sequence[tuple[int, int]]) -> Self:
        """Convert a sequence of `(visit, item)` tuples."""
        return cls(*np.array(pairs, np.int64).reshape(-1, 2).T)

    @classmethod
    def merge(cls, parts: Sequence["VisitItems"]) -> Self:
        """Concatenate `parts`, and sort the result stably by visit."""
        visit = np.concatenate([NO_IDS, *(part.visit for part in parts)])
        items = np.concatenate([NO_IDS, *(part.items for part in parts)])
        order = visit.argsort(kind="stable")
        return cls(visit[order], items[order])

    @property
    def indices_in_visit(self) -> Ints:
        """For each pair, the number of earlier pairs of its visit. The pairs must be sorted."""
        return np.arange(len(self.visit)) - np.searchsorted(self.visit, self.visit)

    def take(self, which: Bools) -> "VisitItems":
        """Return the pairs that the mask `which` selects."""
        return VisitItems(self.visit[which], self.items[which])

    def is_in(self, others: "VisitItems | Events") -> Bools:
        """Return whether `others` has each pair."""
        return np.isin(self.visit << 32 | self.items, others.visit << 32 | others.items)

    def to_baskets(self, visit: Ints) -> Ints:
        """Return a row of items for each of `visit`, padded with -1. Both must be sorted."""
        pairs = self.take(np.isin(self.visit, visit))
        columns = pairs.indices_in_visit
        baskets = np.full((len(visit), columns.max(initial=-1) + 1), EMPTY)
        baskets[np.searchsorted(visit, pairs.visit), columns] = pairs.items
        return baskets


NO_PAIRS = VisitItems(NO_IDS, NO_IDS)
