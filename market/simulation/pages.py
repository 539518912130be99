"""The conversion of slates into pages, with every click and conversion sampled in advance.

Sampling is done in arrays for a whole round, so a consumer process only follows the results.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from market.model.choice.base import Shoppers
from market.model.choice.offers import accept_offer
from market.model.outcome import Impressions
from market.simulation.choices import ChoiceDispatcher
from market.simulation.counterfactual import CounterfactualPurchases
from market.simulation.visit_items import VisitItems
from strategies._utils.arrays import EMPTY, Bools, Floats, Ints

Entry = TypeVar("Entry")


class Link(NamedTuple):
    """An item on a slate that the visitor clicks, unless it was opened or the basket is full."""

    item: int
    converts: bool  # whether the visitor buys it on its page, if the basket is not full
    cost: float
    impression: int  # an index into the round's impressions


class Search(NamedTuple):
    """A search that the visitor planned before seeing any slate."""

    item: int  # the result
    converts: bool
    spending_limit: float  # the search is dropped once the spending on slates exceeds this


class Page(NamedTuple):
    """One visitor's page."""

    links: Sequence[Link] = ()
    searches: Sequence[Search] = ()  # only on the home page


EMPTY_PAGE = Page()


class ClickSimulator:
    """Samples the searches, clicks and conversions of one step's visitors who have a click model.

    Args:
        choices: The consumers' choices.
        visitors: All of the step's visitors.
        basket_sizes: The basket size of each visitor.
        counterfactual: Receives the purchases that the searches alone would lead to.
    """

    def __init__(
        self,
        choices: ChoiceDispatcher,
        visitors: Ints,
        basket_sizes: Ints,
        counterfactual: CounterfactualPurchases,
    ) -> None:
        self._choices = choices
        self._world = choices.world
        self._visitors = visitors
        buyers = np.flatnonzero(choices.has_click_model(visitors) & (basket_sizes > 0))
        empty_slates = np.full((len(buyers), 1), EMPTY)
        shoppers = Shoppers(visitors[buyers], empty_slates, basket_sizes[buyers])
        self._search_results = choices.choose_items(shoppers, buyers, counterfactual)

        # With no slate, each visitor would buy every search result that converts.
        visit, items = self._search_results
        converts = self._sample_conversions(visitors[visit], items)
        self._search_converts = converts
        planned = VisitItems(visit[converts], items[converts])
        counterfactual.add_purchases(buyers, planned, lost_sales=0)
        planned_costs = np.where(converts, self._world.cost(visitors[visit], items), 0)
        self._budgets = np.bincount(visit, planned_costs, len(visitors)).astype(float)
        self._displacement = np.zeros(len(visitors))
        for model, rows in choices.iter_click_models(visitors):
            self._displacement[rows] = model.displacement

    def build_pages(
        self, page_number: int, visit: Ints, slates: Ints, impressions: Impressions
    ) -> dict[int, Page]:
        """Return one round's pages by visit, for the visitors who have a click model.

        Args:
            page_number: The number of the page within the visit, from 1.
            visit: The round's visits.
            slates: Item ids of shape `(len(visit), k)`.
            impressions: The filled positions of `slates`, in row-major order.
        """
        consumers = self._visitors[visit]
        is_filled = slates != EMPTY
        utility = np.zeros(slates.shape)
        utility[is_filled] = impressions.utility
        is_clicked = self._sample_clicks(page_number, consumers, slates, utility)
        clicks = np.flatnonzero(is_clicked[is_filled])
        links = self._build_links(impressions.visit[clicks], impressions.items[clicks], clicks)
        searches = self._searches if page_number == 1 else {}
        pages = dict.fromkeys(visit[self._choices.has_click_model(consumers)].tolist(), EMPTY_PAGE)
        for index in links.keys() | searches.keys():
            pages[index] = Page(links.get(index, ()), searches.get(index, ()))
        return pages

    def build_page(self, visit: int, page_number: int, slate: Ints) -> Page:
        """Return one visitor's entry of `build_pages`, at a far lower cost than a round of one.

        Returns:
            The page, in which `Link.impression` is a position on `slate`.
        """
        consumer = self._visitors[visit : visit + 1]
        model = self._choices.get_click_model(consumer.item())
        assert model
        if page_number > 1:
            draws = self._choices.get_draws("go on").of(page_number)
            if not model.sample_continuations(consumer, draws):
                return EMPTY_PAGE
        slates = slate[None]
        utility = self._world.preferences.utility(consumer[:, None], slates)
        draws = self._choices.get_draws("click").of(page_number)
        clicks = model.sample_clicks(self._world, consumer, slates, utility, draws)[0].nonzero()[0]
        links: Sequence[Link] = ()
        if len(clicks):
            links = self._build_links(np.full_like(clicks, visit), slate[clicks], clicks)[visit]
        return Page(links, self._searches.get(visit, ()) if page_number == 1 else ())

    def view_carts(self, visit: Ints, slates: Ints, basket_sizes: Ints) -> tuple[VisitItems, Bools]:
        """Return the items that the carts of `visit` add, and whether each position was clicked."""
        consumers = self._visitors[visit]
        utility = self._world.preferences.utility(consumers[:, None], np.maximum(slates, 0))
        is_clicked = self._sample_clicks("cart", consumers, slates, utility)
        clicked = VisitItems.from_baskets(visit, np.where(is_clicked, slates, EMPTY))
        consumers = self._visitors[clicked.visit]
        # No search is left to skip, so the displaced share of the offers is declined instead.
        uniform_samples = self._sample_uniform("swap", consumers, clicked.items)
        is_accepted = uniform_samples < 1 - self._displacement[clicked.visit]
        added = clicked.take(is_accepted & self._sample_conversions(consumers, clicked.items))
        return added.take(added.indices_in_visit < basket_sizes[added.visit]), is_clicked

    @cached_property
    def _searches(self) -> dict[int, list[Search]]:
        visit, items = self._search_results
        uniform_sample = self._sample_uniform("displace", self._visitors[visit], items)
        displacement = self._displacement[visit]
        spending_limits = np.divide(
            uniform_sample * self._budgets[visit],
            displacement,
            out=np.full(len(visit), np.inf),
            where=displacement > 0,
        )
        return _group_by_visit(visit, Search, [items, self._search_converts, spending_limits])

    def _sample_clicks(
        self, page: int | Literal["cart"], consumers: Ints, slates: Ints, utility: Floats
    ) -> Bools:
        """Return whether the visitors would click each position of `slates`."""
        is_clicked = np.zeros(slates.shape, bool)
        for model, rows in self._choices.iter_click_models(consumers):
            if page != 1:
                draws = self._choices.get_draws("go on").of(page)
                rows = rows[model.sample_continuations(consumers[rows], draws)]
            draws = self._choices.get_draws("click").of(page)
            is_clicked[rows] = model.sample_clicks(
                self._world, consumers[rows], slates[rows], utility[rows], draws
            )
        return is_clicked

    def _build_links(self, visit: Ints, items: Ints, impressions: Ints) -> dict[int, list[Link]]:
        consumers = self._visitors[visit]
        costs = self._world.cost(consumers, items)
        uniform_sample = self._sample_uniform("swap", consumers, items)
        converts = self._sample_conversions(consumers, items)
        converts &= accept_offer(
            costs, self._budgets[visit], self._displacement[visit], uniform_sample
        )
        return _group_by_visit(visit, Link, [items, converts, costs, impressions])

    def _sample_conversions(self, consumers: Ints, items: Ints) -> Bools:
        converts = np.zeros(len(items), bool)
        draws = self._choices.get_draws("convince")
        for model, rows in self._choices.iter_click_models(consumers):
            converts[rows] = model.sample_conversions(
                self._world, consumers[rows], items[rows], draws
            )
        return converts

    def _sample_uniform(self, purpose: str, consumers: Ints, items: Ints) -> Floats:
        return self._choices.get_draws(purpose).uniform(consumers * self._world.n_items + items)


def _group_by_visit(
    visit: Ints, entry_type: Callable[..., Entry], columns: list[Any]
) -> dict[int, list[Entry]]:
    """Construct an `entry_type` from each row of `columns`, and group the entries by `visit`."""
    groups: dict[int, list[Entry]] = {}
    entries = map(entry_type, *(column.tolist() for column in columns))
    for index, entry in zip(visit.tolist(), entries, strict=True):
        groups.setdefault(index, []).append(entry)
    return groups
