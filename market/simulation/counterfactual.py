"""The purchases that a step's visitors would have made without slates."""

import numpy as np
from numpy.typing import ArrayLike

from market.model.outcome import Purchases
from market.simulation.visit_items import VisitItems
from strategies._utils.arrays import EMPTY, Ints


class CounterfactualPurchases:
    """One step's purchases without slates, for the visitors whose choice reports them.

    Attributes:
        lost_sales: For each visit, how many planned purchases were not on sale, or -1 if the
            visit's counterfactual is unknown.
    """

    def __init__(self, visitors: Ints) -> None:
        self._visitors = visitors
        self._parts: list[VisitItems] = []
        self.lost_sales = np.full(len(visitors), EMPTY)

    @property
    def is_reported(self) -> bool:
        """Whether any choice has reported a counterfactual in this step."""
        return bool(self._parts)

    @property
    def planned(self) -> VisitItems:
        """The purchases that have been reported, sorted by visit."""
        return VisitItems.merge(self._parts)

    def add_purchases(self, visit: Ints, planned: VisitItems, lost_sales: ArrayLike) -> None:
        """Record that the visits `visit` would have bought `planned`, and lost `lost_sales`."""
        self._parts.append(planned)
        self.lost_sales[visit] = lost_sales

    def get_prompted_flags(self, purchases: Purchases) -> Ints:
        """Return for each purchase 1 if a slate caused it, 0 if not, and -1 if that is unknown."""
        is_planned = VisitItems(purchases.visit, purchases.items).is_in(self.planned)
        return np.where(self.lost_sales[purchases.visit] == EMPTY, EMPTY, ~is_planned)


def find_restorable_purchases(
    planned: VisitItems, chosen: VisitItems, sold: Purchases
) -> VisitItems:
    """Return one displaced planned purchase for each accepted offer that had sold out.

    Args:
        planned: The purchases that the offers could displace.
        chosen: Those that remain, and the accepted offers.
        sold: The purchases that the stock allowed.
    """
    unsold_offers = chosen.take(~chosen.is_in(sold) & ~chosen.is_in(planned))
    displaced = planned.take(~planned.is_in(chosen))
    unsold_counts = np.bincount(unsold_offers.visit, minlength=displaced.visit.max(initial=0) + 1)
    return displaced.take(displaced.indices_in_visit < unsold_counts[displaced.visit])
