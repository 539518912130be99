"""The visits of the step in progress: their pending requests, impressions and purchases.

Throughout the engine, `visit` is an index, or an array of indices, into the step's visitors.
"""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from market.config.schema import Site
from market.model.choice.base import Shoppers
from market.model.outcome import Impressions, Outcome, Purchases
from market.simulation.choices import ChoiceDispatcher
from market.simulation.counterfactual import CounterfactualPurchases, find_restorable_purchases
from market.simulation.inventory import StockAllocator
from market.simulation.offer_pages import OfferPages
from market.simulation.pages import ClickSimulator, Page
from market.simulation.serving import ServedSlates
from market.simulation.visit_items import NO_PAIRS, VisitItems
from strategies._utils.arrays import EMPTY, Bools, Ints, make_read_only
from strategies.session import Placement, Session, SessionEvents

# The visit index, the basket size, and whether the visitor has a click model. It is a plain tuple,
# because a named one would add a Python call to every visit.
Arrival = tuple[int, int, bool]


@attrs.define
class Actions:
    """What the consumer processes did in one round.

    Attributes:
        choices: The visits whose choice selects a basket, given the home page's slate.
        clicks: Indices into the round's impressions.
        purchases: Pairs of a visit and the item that it bought on a product page.
        requests: Pairs of a visit and the item whose page it requests.
    """

    choices: list[int] = attrs.field(factory=list)
    clicks: list[int] = attrs.field(factory=list)
    purchases: list[tuple[int, int]] = attrs.field(factory=list)
    requests: list[tuple[int, int]] = attrs.field(factory=list)


@attrs.define(eq=False)
class Round:
    """One page for each pending request, and the resulting events."""

    page_number: int  # from 1. In the cart it is that of the longest visit.
    placement: Placement
    visit: Ints  # ascending
    slates: Ints  # (len(visit), k)
    impressions: Impressions
    purchases: Purchases = attrs.field(init=False)


class _Response(NamedTuple):
    """What the visitors of one batch did on a page."""

    added: VisitItems  # the items that enter a basket now
    chosen: VisitItems  # those, and the picks that remain for later pages
    clicks: Bools  # by position
    planned: VisitItems | None = None  # the picks before the page, or None for all of them


class Visits:
    """The visits of one step.

    Attributes:
        visitors: The consumer of each visit.
        buying: Whether each visitor intends to buy.
        basket_sizes: How many items each visitor intends to buy.
        pending: The visits that wait for a page, each with the item whose page it is, or -1 for
            the home page and the cart. None once every visitor has left.
        placement: The kind of page that they wait for, or else that of the last round.
        rounds: The completed rounds.
        counterfactual: The purchases that the visitors would have made without slates.
        home_purchases: Under logit choice, those that they would have made with the home page's
            slate alone. None if the site has no other slate.
        stock_allocator: None if stock is unlimited.
        has_cart: Whether the site has a slate in the cart.
        has_later_pages: Whether it has one there or on product pages.
    """

    def __init__(
        self, choices: ChoiceDispatcher, site: Site, visitors: Ints, buying: Bools
    ) -> None:
        world = choices.world
        self.step = world.step
        self.choices = choices
        self.visitors = visitors
        self.buying = buying
        self.basket_sizes = np.where(buying, choices.sample_basket_sizes(visitors), 0)
        self.pending: VisitItems | None = VisitItems(
            np.arange(len(visitors)), np.full(len(visitors), EMPTY)
        )
        self.placement: Placement = "home"
        self.rounds: list[Round] = []
        self.counterfactual = CounterfactualPurchases(visitors)
        self.home_purchases: VisitItems | None = None
        self.stock_allocator = None
        if world.items.stock is not None:
            draws = choices.get_draws("stock")
            self.stock_allocator = StockAllocator(world, visitors, self.basket_sizes, draws)
        self._click_simulator = None
        if choices.has_click_models:
            self._click_simulator = ClickSimulator(
                choices, visitors, self.basket_sizes, self.counterfactual
            )
        self.has_cart = site.cart is not None
        self.has_later_pages = self.has_cart or site.product is not None
        self._offer_pages = None
        if choices.has_offer_models and self.has_later_pages:
            self._offer_pages = OfferPages(
                choices, visitors, self.basket_sizes, has_product_pages=site.product is not None
            )

    def iter_arrivals(self) -> Iterator[Arrival]:
        """Return an iterator over the visitors, as the consumer processes receive them."""
        return zip(
            range(len(self.visitors)),
            self.basket_sizes.tolist(),
            self.choices.has_click_model(self.visitors).tolist(),
            strict=True,
        )

    def begin_round(self, slates: ServedSlates) -> Round:
        """Return the round that shows `slates`, which have a row for each pending request."""
        assert self.pending
        page_number = len(self.rounds) + 1
        is_filled = slates.items != EMPTY
        rows, positions = is_filled.nonzero()
        visit = self.pending.visit[rows]
        consumers = self.visitors[visit]
        items = slates.items[is_filled]
        utility, relevant = self.choices.evaluate_pairs(consumers, items)
        all_empty = _broadcast_scalar(EMPTY, len(items))
        if slates.propensities is None:
            conditional = marginal = _broadcast_scalar(np.nan, len(items))
        else:
            conditional, marginal = (table[is_filled] for table in slates.propensities)
        impressions = Impressions(
            visit=visit,
            consumers=consumers,
            items=items,
            utility=utility,
            relevant=relevant,
            ranks=positions + 1,
            pages=self._get_page_numbers(visit, page_number),
            context=self.pending.items[rows] if page_number > 1 else all_empty,
            clicked=np.zeros(len(items), bool),
            fallback=slates.fallback[is_filled],
            explored=slates.explored[is_filled],
            propensity=conditional,
            marginal_propensity=marginal,
            team=all_empty if slates.teams is None else slates.teams[is_filled].astype(int),
        )
        return Round(page_number, self.placement, self.pending.visit, slates.items, impressions)

    def build_pages(self, page_round: Round) -> dict[int, Page]:
        """Return the round's pages by visit, for the visitors who have a click model."""
        if self._click_simulator is None or page_round.placement == "cart":
            return {}
        return self._click_simulator.build_pages(
            page_round.page_number, page_round.visit, page_round.slates, page_round.impressions
        )

    def end_round(self, page_round: Round, actions: Actions) -> None:
        """Record the clicks and purchases of `page_round`, and update `pending`."""
        if actions.clicks:
            page_round.impressions.clicked[actions.clicks] = True
        visit = page_round.visit
        is_batched = self._is_batched(visit, actions)
        response = self._respond(
            visit[is_batched], page_round.slates[is_batched], self.counterfactual, self._offer_pages
        )
        if response.clicks.any():
            clicks = np.zeros(page_round.slates.shape, bool)
            clicks[is_batched] = response.clicks
            page_round.impressions.clicked[clicks[page_round.slates != EMPTY]] = True
        if self.placement == "home" and self._offer_pages:
            self.home_purchases = response.chosen
        self.rounds.append(page_round)

        requested = response.added
        if actions.purchases:
            requested = VisitItems.merge([requested, VisitItems.from_pairs(actions.purchases)])
        purchases = self._build_purchases(requested)
        if self.stock_allocator:
            sold = self.stock_allocator.sell_items(purchases)
            # Without this, showing an item that is about to sell out would cost a planned purchase.
            planned = response.planned or self.counterfactual.planned
            restorable = find_restorable_purchases(planned, response.chosen, sold)
            substitutes = self.stock_allocator.sell_substitutes(self._build_purchases(restorable))
            purchases = Purchases.concatenate([sold, substitutes])
        page_round.purchases = purchases
        self._update_pending(actions)

    def get_session_events(self) -> SessionEvents:
        """Return the events of the completed rounds, for `History.get_session`."""
        outcome = self.build_outcome(self.rounds)
        events = outcome.impressions, outcome.clicks, outcome.purchases
        return {
            name: (rows.consumers, rows.items)
            for name, rows in zip(Session._fields, events, strict=True)
        }

    def build_outcome(self, rounds: list[Round]) -> Outcome:
        """Return the events of `rounds`, grouped by visit."""
        impressions = Impressions.concatenate([page_round.impressions for page_round in rounds])
        purchases = Purchases.concatenate([page_round.purchases for page_round in rounds])
        return Outcome(self.step, self.visitors, self.buying, impressions, purchases)

    def count_pages(self, round_count: int | None = None) -> Ints:
        """Return each visit's number of pages in the first `round_count` rounds, or in all."""
        page_counts = np.zeros(len(self.visitors), np.int64)
        for page_round in self.rounds[:round_count]:
            page_counts[page_round.visit] += 1
        return page_counts

    def get_cart_flags(self) -> Bools:
        """Return whether each visit of a completed step saw the cart's slate."""
        flags = np.zeros(len(self.visitors), bool)
        flags[self.rounds[-1].visit] = self.placement == "cart"
        return flags

    def preview_page(self, visit: int, page_number: int, slate: Ints) -> Page:
        """Return the page that a later round will make of `slate`, under a click model."""
        assert self._click_simulator
        return self._click_simulator.build_page(visit, page_number, slate)

    def preview_choice(self, visit: int, slate: Ints) -> tuple[list[int], Ints]:
        """Return one visit's clicked positions and purchases, if the site computes them in a batch.

        That holds in the cart, and on any page for a visitor with no click model.
        """
        counterfactual = CounterfactualPurchases(self.visitors)  # discarded
        offer_pages = copy.copy(self._offer_pages)
        response = self._respond(np.array([visit]), slate[None], counterfactual, offer_pages)
        return np.flatnonzero(response.clicks).tolist(), response.added.items

    def replan_purchases(self, visit: Ints) -> VisitItems:
        """Return what the buyers `visit` would buy with no slate, among the items now on sale.

        Random draws are keyed, so the result changes only as far as those items have changed.
        """
        counterfactual = CounterfactualPurchases(self.visitors)
        if self._click_simulator:  # its constructor samples the searches
            ClickSimulator(self.choices, self.visitors, self.basket_sizes, counterfactual)
            visit = visit[~self.choices.has_click_model(self.visitors[visit])]
        empty_slates = np.full((len(visit), 1), EMPTY)
        shoppers = Shoppers(self.visitors[visit], empty_slates, self.basket_sizes[visit])
        self.choices.choose_items(shoppers, visit, counterfactual)
        return counterfactual.planned

    def _is_batched(self, visit: Ints, actions: Actions) -> Bools:
        """Return whether the site computes each visit's response, and not a consumer process."""
        if self.placement == "product":
            return ~self.choices.has_click_model(self.visitors[visit])
        is_batched = np.full(len(visit), self.placement == "cart")
        is_batched[actions.choices] = True
        return is_batched

    def _respond(
        self,
        visit: Ints,
        slates: Ints,
        counterfactual: CounterfactualPurchases,
        offer_pages: OfferPages | None,
    ) -> _Response:
        """Compute the response of `visit` to the pending round's `slates`."""
        clicks = np.zeros(slates.shape, bool)
        if not len(visit):
            return _Response(NO_PAIRS, NO_PAIRS, clicks)
        if self.placement == "home":
            shoppers = Shoppers(self.visitors[visit], slates, self.basket_sizes[visit])
            scales = offer_pages.interest_scales if offer_pages else None
            chosen = self.choices.choose_items(shoppers, visit, counterfactual, clicks, scales)
            if offer_pages is None:
                return _Response(chosen, chosen, clicks)
            added = offer_pages.leave_home_page(chosen, counterfactual.planned)
            return _Response(added, chosen, clicks)

        slates = self._hide_settled_items(visit, slates)
        if self.placement == "product":
            assert offer_pages
            planned = offer_pages.picks
            page_number = len(self.rounds) + 1
            return _Response(*offer_pages.view_product_pages(page_number, visit, slates), planned)

        parts = []
        has_click_model = self.choices.has_click_model(self.visitors[visit])
        if self._click_simulator and (rows := np.flatnonzero(has_click_model)).size:
            added, clicks[rows] = self._click_simulator.view_carts(
                visit[rows], slates[rows], self.basket_sizes
            )
            parts.append(added)
        if offer_pages and (rows := np.flatnonzero(~has_click_model)).size:
            baskets = self._get_baskets().to_baskets(visit[rows])
            added, clicks[rows] = offer_pages.view_carts(visit[rows], slates[rows], baskets)
            parts.append(added)
        added = VisitItems.merge(parts)
        return _Response(added, added, clicks, NO_PAIRS)

    def _hide_settled_items(self, visit: Ints, slates: Ints) -> Ints:
        """Return `slates` with -1 for the items that a visit has clicked, bought or given up."""
        planned = self.counterfactual.planned
        if self._offer_pages:
            planned = planned.take(~planned.is_in(self._offer_pages.picks))
        parts = [planned, self._get_baskets()]
        for page_round in self.rounds:
            impressions = page_round.impressions
            parts.append(VisitItems(impressions.visit, impressions.items).take(impressions.clicked))
        offered = VisitItems(visit.repeat(slates.shape[1]), slates.ravel())
        return np.where(offered.is_in(VisitItems.merge(parts)).reshape(slates.shape), EMPTY, slates)

    def _get_baskets(self) -> VisitItems:
        purchases = (page_round.purchases for page_round in self.rounds)
        return VisitItems.merge([VisitItems(rows.visit, rows.items) for rows in purchases])

    def _update_pending(self, actions: Actions) -> None:
        """Request the next product pages. The carts wait until there are none."""
        self.pending = None
        if self.placement == "cart":
            return
        requests = [VisitItems.from_pairs(actions.requests)] if actions.requests else []
        if self._offer_pages and len(self._offer_pages.picks.visit):
            requests.append(self._offer_pages.requests)
        if requests:
            self.placement = "product"
            self.pending = VisitItems.merge(requests)
        elif self.has_cart:
            visit = np.unique(self._get_baskets().visit)
            consumers = self.visitors[visit]
            choices = self.choices
            visit = visit[choices.has_click_model(consumers) | choices.has_offer_model(consumers)]
            if len(visit):
                self.placement = "cart"
                self.pending = VisitItems(visit, np.full(len(visit), EMPTY))

    def _get_page_numbers(self, visit: Ints, round_number: int) -> Ints:
        """Return the current round's page number for each of `visit`."""
        if self.placement != "cart":
            return _broadcast_scalar(round_number, len(visit))
        return 1 + self.count_pages(round_number - 1)[visit]

    def _build_purchases(self, requested: VisitItems) -> Purchases:
        visit, items = requested
        first_round, *later_rounds = self.rounds
        from_slate: Any = (first_round.slates[visit] == items[:, None]).any(axis=1)
        for page_round in later_rounds:
            rows = np.searchsorted(page_round.visit, visit).clip(max=len(page_round.visit) - 1)
            is_on_slate = (page_round.slates[rows] == items[:, None]).any(axis=1)
            from_slate |= is_on_slate & (page_round.visit[rows] == visit)
        consumers = self.visitors[visit]
        utility, relevant = self.choices.evaluate_pairs(consumers, items)
        pages = self._get_page_numbers(visit, len(self.rounds))
        return self.choices.build_purchases(
            visit, consumers, items, utility, relevant, from_slate, pages
        )


def _broadcast_scalar(value: float, length: int) -> NDArray[Any]:
    """Return `np.broadcast_to(value, length)`, with less overhead per call."""
    buffer = make_read_only(np.array([value]))
    return np.ndarray((length,), buffer.dtype, buffer, strides=(0,))
