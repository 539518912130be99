"""The product pages and carts of the visitors who respond to offers under logit choice.

Such a visitor plans a basket on the home page. Their picks then enter it page by page, and an offer
can displace only the picks that have not. A purchase is therefore final in the round that makes it.
"""

import numpy as np

from market.model.choice.base import Pages
from market.simulation.choices import ChoiceDispatcher
from market.simulation.visit_items import NO_PAIRS, VisitItems
from strategies._utils.arrays import EMPTY, Bools, Floats, Ints

MAX_PRODUCT_PAGES = 5  # in a visit. With more picks than this, each page stands for several.


class OfferPages:
    """The state of one step's visits between the home page and checkout.

    Attributes:
        interest_scales: For each visit, the row of `ChoiceResult.interest_scales`.
        picks: The planned purchases that are not yet in a basket, in order within each visit.
    """

    def __init__(
        self,
        choices: ChoiceDispatcher,
        visitors: Ints,
        basket_sizes: Ints,
        *,
        has_product_pages: bool,
    ) -> None:
        self._choices = choices
        self._visitors = visitors
        self._has_product_pages = has_product_pages
        self._is_buying = basket_sizes > 0
        self._offer_limits = np.maximum(1, basket_sizes)
        self.interest_scales = np.zeros((len(visitors), 2))
        self.picks = NO_PAIRS
        self._initial_pick_counts = np.zeros(len(visitors), np.int64)

    @property
    def requests(self) -> VisitItems:
        """The visits that have a pick left, each with the first such item."""
        return self.picks.take(self.picks.indices_in_visit == 0)

    def leave_home_page(self, chosen: VisitItems, planned: VisitItems) -> VisitItems:
        """Return the items of `chosen` that enter a basket now, and keep the others in `picks`."""
        is_pick = chosen.is_in(planned)
        self._count_offers(chosen.take(~is_pick))
        if not self._has_product_pages:
            return chosen
        is_pick &= self._choices.has_offer_model(self._visitors[chosen.visit])
        self.picks = chosen.take(is_pick)
        self._initial_pick_counts = np.bincount(self.picks.visit, minlength=len(self._visitors))
        return chosen.take(~is_pick)

    def view_product_pages(
        self, page_number: int, visit: Ints, slates: Ints
    ) -> tuple[VisitItems, VisitItems, Bools]:
        """Respond to the slate on the page of each visit's first pick, and update `picks`.

        Args:
            page_number: The number of the page within the visit, from 2.
            visit: The visits of `requests`.
            slates: Their slates, with -1 for an item that can no longer be clicked.

        Returns:
            The items that enter a basket now, those together with the remaining picks, and whether
            each position was clicked.
        """
        picks = self.picks.to_baskets(visit)
        pages_left = MAX_PRODUCT_PAGES + 2 - page_number
        page_sizes = -(-(picks != EMPTY).sum(axis=1) // pages_left)
        # Together, the product pages get as much attention as the home page.
        attention_shares = page_sizes / self._initial_pick_counts[visit]
        picks, offers, clicks = self._respond(visit, slates, picks, attention_shares)
        chosen = VisitItems.from_baskets(visit, np.hstack([picks, offers]))
        is_on_page = np.arange(picks.shape[1]) < page_sizes[:, None]
        self.picks = VisitItems.from_baskets(visit, np.where(is_on_page, EMPTY, picks))
        return chosen.take(~chosen.is_in(self.picks)), chosen, clicks

    def view_carts(self, visit: Ints, slates: Ints, baskets: Ints) -> tuple[VisitItems, Bools]:
        """Return the offers that the carts of `visit` add to `baskets`, and the clicks."""
        no_picks = np.empty((len(visit), 0), np.int64)
        _, offers, clicks = self._respond(visit, slates, no_picks, np.ones(len(visit)), baskets)
        return VisitItems.from_baskets(visit, offers), clicks

    def _respond(
        self,
        visit: Ints,
        slates: Ints,
        picks: Ints,
        attention_shares: Floats,
        baskets: Ints | None = None,
    ) -> tuple[Ints, Ints, Bools]:
        pages = Pages(
            consumers=self._visitors[visit],
            is_buying=self._is_buying[visit],
            slates=slates,
            context=picks[:, :1] if baskets is None else baskets,
            picks=picks,
            attention_shares=attention_shares,
            offer_limits=self._offer_limits[visit],
            interest_scales=self.interest_scales[visit],
        )
        picks, offers, clicks = self._choices.respond_to_pages(pages)
        self._count_offers(VisitItems.from_baskets(visit, offers))
        return picks, offers, clicks

    def _count_offers(self, offers: VisitItems) -> None:
        # Not in place, so that a shallow copy of this object can preview a page.
        counts = np.bincount(offers.visit, minlength=len(self._visitors))
        self._offer_limits = self._offer_limits - counts
