"""Batched, validated calls to the consumers' choices and preferences."""

import copy
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from market.config.schema import Consumers
from market.model.choice.base import Choice, ChoiceResult, ClickModel, Pages, Shoppers
from market.model.choice.logit import LogitChoice
from market.model.choice.sampling import compute_basket_sizes
from market.model.outcome import Purchases
from market.model.preferences.base import validate_pair_values
from market.model.random_streams import Draws
from market.model.world import World
from market.simulation.counterfactual import CounterfactualPurchases
from market.simulation.visit_items import VisitItems
from strategies._utils.arrays import EMPTY, Bools, Floats, Ints, split_batches
from strategies._utils.errors import wrap_errors
from strategies.ranking import InvalidSlateError, validate_slates

ChoiceType = TypeVar("ChoiceType", bound=Choice)


class ChoiceDispatcher:
    """Calls each distinct choice once for all the consumers who share it.

    Attributes:
        has_click_models: Whether any consumer's choice is a click model.
        has_offer_models: Whether any is logit choice with a slate that is not forced.
        has_clicks: Whether any is a click model, or records clicks.
    """

    def __init__(
        self, world: World, all_consumers: Consumers, objective: str, draws: Draws
    ) -> None:
        self.world = world
        self._objective = objective
        self._draws = draws
        choices = [segment.choice for segment in all_consumers.split_by_segment().values()]
        # Segments with equal choices share the id of the first.
        segment_choice_ids = np.array([choices.index(choice) for choice in choices])
        self._choice_ids = segment_choice_ids[world.consumers.segment]
        self._choices: dict[int, Choice] = {
            choice_id: copy.deepcopy(choices[choice_id])
            for choice_id in np.unique(self._choice_ids).tolist()
        }
        for choice in self._choices.values():
            if accept := getattr(choice, "accept", None):
                accept(world)
        self._click_models = {
            choice_id: choice
            for choice_id, choice in self._choices.items()
            if isinstance(choice, ClickModel)
        }
        self._has_click_model = np.isin(self._choice_ids, list(self._click_models))
        self._offer_models = {
            choice_id: choice
            for choice_id, choice in self._choices.items()
            if isinstance(choice, LogitChoice) and choice.has_offers(world)
        }
        self.has_offer_models = bool(self._offer_models)
        self._has_baskets = bool((world.consumers.basket > 1).any())
        self.has_click_models = bool(self._click_models)
        self._clicking_choice_ids = [
            choice_id
            for choice_id, choice in self._choices.items()
            if choice_id in self._click_models or getattr(choice, "records_clicks", False)
        ]
        self.has_clicks = bool(self._clicking_choice_ids)

    def can_click(self, consumers: Ints) -> Bools:
        """Return whether the log records the clicks of each of `consumers`."""
        return np.isin(self._choice_ids[consumers], self._clicking_choice_ids)

    def has_click_model(self, consumers: Ints) -> Bools:
        """Return whether the choice of each of `consumers` is a click model."""
        return self._has_click_model[consumers]

    def has_offer_model(self, consumers: Ints) -> Bools:
        """Return whether each of `consumers` responds to offers under logit choice."""
        return np.isin(self._choice_ids[consumers], list(self._offer_models))

    def get_click_model(self, consumer: int) -> ClickModel | None:
        """Return the choice of `consumer` if it is a click model, and otherwise None."""
        return self._click_models.get(self._choice_ids.item(consumer))

    def iter_click_models(self, consumers: Ints) -> Iterator[tuple[ClickModel, Ints]]:
        """Yield each click model in use, with the indices of its users in `consumers`."""
        return self._group_by_choice(self._click_models, consumers)

    def get_draws(self, purpose: str) -> Draws:
        """Return the current step's random stream for `purpose`."""
        return self._draws.of(purpose, self.world.step)

    def sample_basket_sizes(self, visitors: Ints) -> Ints:
        """Sample a basket size for each visitor, of at most `n_items`."""
        if not self._has_baskets:
            return np.ones(len(visitors), np.int64)
        world = self.world
        uniform_samples = self.get_draws("basket").uniform(visitors)
        mean_sizes = world.consumers.basket[visitors]
        sizes = compute_basket_sizes(mean_sizes, world.basket_dispersion, uniform_samples)
        return np.minimum(sizes, world.n_items).astype(np.int64)

    def choose_items(
        self,
        shoppers: Shoppers,
        visit: Ints,
        counterfactual: CounterfactualPurchases,
        clicks: Bools | None = None,
        interest_scales: Floats | None = None,
    ) -> VisitItems:
        """Return the items that `shoppers` choose, sorted by visit.

        Args:
            shoppers: The consumers, with their slates and basket sizes.
            visit: The visit index of each shopper, ascending.
            counterfactual: Receives the purchases without a slate, if a choice reports them.
            clicks: Receives the clicks that a choice reports, with a row for each shopper.
            interest_scales: Receives those that a choice reports, with a row for each visit index.

        Raises:
            RunError: If a choice fails, or returns an invalid basket.
        """
        parts = []
        for choice, rows in self._group_by_choice(self._choices, shoppers.consumers):
            if not getattr(choice, "serves_browsers", False):
                rows = rows[shoppers.wanted[rows] > 0]
            width = max(1, shoppers.wanted.max()) if self._has_baskets else 1
            for batch in split_batches(len(rows), width):
                batch_visit = visit[rows[batch]]
                is_whole = len(batch_visit) == len(visit)
                batch_shoppers = shoppers if is_whole else shoppers.take(rows[batch])
                baskets = self._call_choice(choice, batch_shoppers)
                if isinstance(baskets, ChoiceResult):
                    planned = VisitItems.from_baskets(batch_visit, baskets.without_slate)
                    counterfactual.add_purchases(batch_visit, planned, baskets.lost_sales)
                    if clicks is not None and baskets.clicks is not None:
                        clicks[rows[batch]] = baskets.clicks
                    if interest_scales is not None and baskets.interest_scales is not None:
                        interest_scales[batch_visit] = baskets.interest_scales
                    baskets = baskets.items
                parts.append(VisitItems.from_baskets(batch_visit, baskets))
        return parts[0] if len(parts) == 1 else VisitItems.merge(parts)

    def respond_to_pages(self, pages: Pages) -> tuple[Ints, Ints, Bools]:
        """Call `LogitChoice.respond` for product pages or carts. Unrecorded clicks are false."""
        picks = pages.picks.copy()
        offers = np.full(pages.slates.shape, EMPTY)
        clicks = np.zeros(pages.slates.shape, bool)
        for choice, rows in self._group_by_choice(self._offer_models, pages.consumers):
            batch = Pages._make(column[rows] for column in pages)
            response = choice.respond(self.world, batch, self.get_draws("choice"))
            picks[rows], offers[rows], is_clicked = response
            clicks[rows] = is_clicked & choice.records_clicks
        return picks, offers, clicks

    def compute_oracle_scores(self, consumers: Ints) -> Floats:
        """Score every item by its expected gain in the objective, or else by its utility.

        Returns:
            Shape `(len(consumers), n_items)`.
        """
        world = self.world
        parts = []
        for choice, rows in self._group_by_choice(self._choices, consumers):
            scores = None
            if compute_expected_gains := getattr(choice, "compute_expected_gains", None):
                scores = compute_expected_gains(world, consumers[rows], self._objective)
            if scores is None:
                items = np.arange(world.n_items)
                scores = world.preferences.utility(consumers[rows, None], items[None, :])
            parts.append((rows, scores))
        if len(parts) == 1:
            return parts[0][1]
        table = np.empty((len(consumers), world.n_items))
        for rows, scores in parts:
            table[rows] = scores
        return table

    def evaluate_pairs(self, consumers: Ints, items: Ints) -> tuple[Floats, Bools]:
        """Return the utility and the relevance of each pair of a consumer and an item."""
        preferences = self.world.preferences
        utility = validate_pair_values("utility", preferences.utility(consumers, items), items)
        return utility, np.asarray(preferences.relevant(consumers, items, utility), bool)

    def build_purchases(
        self,
        visit: Ints,
        consumers: Ints,
        items: Ints,
        utility: Floats,
        relevant: Bools,
        from_slate: Bools,
        pages: Ints,
    ) -> Purchases:
        """Complete these columns of `Purchases` with ratings, quantities and current prices."""
        world = self.world
        ratings = None
        if world.preferences.rated:
            noise = self.get_draws("rating").uniform(consumers * world.n_items + items)
            ratings = world.preferences.rating(consumers, items, utility, noise)
            ratings = validate_pair_values("rating", ratings, items)
        quantity = world.quantity(consumers, items)
        price = None if world.items.price is None else world.items.price[items]
        return Purchases(
            visit, consumers, items, utility, relevant, ratings, from_slate, quantity, price, pages
        )

    def _group_by_choice(
        self, choices: dict[int, ChoiceType], consumers: Ints
    ) -> Iterator[tuple[ChoiceType, Ints]]:
        choice_ids = self._choice_ids[consumers]
        for choice_id, choice in choices.items():
            rows = (choice_ids == choice_id).nonzero()[0]
            if len(rows):
                yield choice, rows

    def _call_choice(self, choice: Choice, shoppers: Shoppers) -> Ints | ChoiceResult:
        with wrap_errors(f"choice {type(choice).__name__}"):
            result = choice.choose(self.world, shoppers, self.get_draws("choice"))
            if isinstance(result, ChoiceResult):
                return result._replace(items=self._validate_baskets(result.items, shoppers))
            baskets = self._validate_baskets(np.asarray(result), shoppers)
            if baskets.shape[1] > 1:
                item_counts = (baskets != EMPTY).sum(axis=1)
                is_oversized = item_counts > shoppers.wanted
                if is_oversized.any():
                    row = is_oversized.argmax()
                    raise InvalidSlateError(
                        f"returned {item_counts[row]} items for consumer "
                        f"{shoppers.consumers[row]}, but shoppers.wanted is "
                        f"{shoppers.wanted[row]}; raise consumers.basket"
                    )
            return baskets

    def _validate_baskets(self, chosen: Ints, shoppers: Shoppers) -> Ints:
        """Return `chosen` with a row of distinct, eligible items for each shopper."""
        if not chosen.ndim:
            raise InvalidSlateError(f"returned {chosen}, not an item for each shopper")
        baskets = chosen[:, None] if chosen.ndim == 1 else chosen
        width = baskets.shape[-1]
        return validate_slates(baskets, shoppers.consumers, width, self.world.eligibility)
