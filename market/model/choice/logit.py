"""Logit choice: its configuration, and the forced-slate and offer models that it selects."""

from typing import Annotated, NamedTuple

import attrs
import numpy as np

from market.model.choice.base import ChoiceResult, Pages, PriceResponse, PriceSensitivity, Shoppers
from market.model.choice.demand import Demand, ItemOdds
from market.model.choice.linking import PickBatch, count_required_picks, link_picks
from market.model.choice.offers import (
    UNRELATED,
    OfferResponse,
    Offers,
    add_context,
    apply_offers,
    classify_relations,
    get_purchase_values,
)
from market.model.choice.sampling import (
    BasketBatch,
    CatalogOdds,
    SamplingParameters,
    fill_baskets,
    stack_baskets,
)
from market.model.random_streams import Draws
from market.model.world import World
from strategies._utils.arrays import EMPTY, Bools, Floats, Ints
from strategies._utils.validation import Probability, Range, config_class


@config_class
class LogitChoice:
    """Shoppers pick each item with a probability proportional to `exp(value)`.

        value = taste * utility + appeal - price_sensitivity * ln(price / median price)

    A slate either adds offers, which mostly displace other picks, or is forced, and replaces the
    catalog for some picks. An offer at rank r is clicked, and then bought, with the probabilities

        r ** -position_bias * logistic(ln(influence * basket / attention) + selectivity * interest)
        logistic(logit(conversion) + conversion_selectivity * interest)

    The manual has the rest of the equations.

    Attributes:
        influence: The scale of the odds of clicking an offer. If the slate is forced, the
            probability that a pick is restricted to the slate.
        taste: The weight of the utility in the value.
        position_bias: The item at rank r has the weight `r ** -position_bias`.
        price_sensitivity: The price elasticity. By default it is 1 between items, and 2.62 for a
            change in an item's price.
        search: The probability that a search of the catalog succeeds.
        nothing: The value of buying nothing, or None if that is not an option.
        attention: The number of items that the catalog counts as, against the offers and against
            buying nothing.
        selectivity: The slope of the log odds of a click in the shopper's interest.
        conversion: The probability of buying a clicked offer at an interest of 0. If it is None,
            every click is a purchase, and the log records no clicks.
        conversion_selectivity: The slope of the log odds of that purchase in the interest.
        browsing: The conversion of a visitor who came to browse, relative to that of a buyer.
        discovery: Below 0.5, offers of new items convert less, and at 0 the slate only reminds.
            Above it, offers of earlier purchases do, and at 1 reminders add nothing.
        displacement: The expected share of the spending on offers that other purchases lose.
        complementarity: The share of `displacement` that a complement of the page's item, or of
            the basket in the cart, avoids.
        substitution: Of the demand that an item loses by a higher price or by going off sale, the
            share that moves to other items. A forced slate ignores it.
        forced: Whether the slate is forced. By default it is, unless the market has prices or is
            fitted.
    """

    influence: Probability = 0.2
    taste: Annotated[float, Range(0, 1000)] = 1.0
    position_bias: Annotated[float, Range(0, 20)] = 0.0
    price_sensitivity: PriceSensitivity | None = None
    search: Probability = 1.0
    nothing: Annotated[float, Range(-1000, 1000)] | None = None
    attention: Annotated[float, Range(0.001, 10**9)] = 10.0
    discovery: Probability = 0.5
    displacement: Probability = 0.75
    substitution: Probability = 0.5
    forced: bool | None = None
    selectivity: Annotated[float, Range(0, 100)] = 1.0
    conversion: Annotated[float, Range(1e-9, 1 - 1e-9)] | None = None
    conversion_selectivity: Annotated[float, Range(-100, 100)] = 0.0
    browsing: Probability = 0.0
    complementarity: Probability = 0.5

    @property
    def records_clicks(self) -> bool:
        """Whether `choose` returns clicks."""
        return self.conversion is not None and not self.forced

    @property
    def serves_browsers(self) -> bool:
        """Whether `choose` must also receive the visitors who came to browse."""
        return self.records_clicks or (self.browsing > 0 and not self.forced)

    @property
    def response(self) -> OfferResponse:
        """The model of the response to an offer."""
        return OfferResponse(*(getattr(self, name) for name in OfferResponse._fields))

    def accept(self, world: World) -> None:
        """Raise `InputError` if `price_sensitivity` is set and the market has no prices."""
        PriceResponse.from_world(world, self.price_sensitivity)

    def choose(self, world: World, shoppers: Shoppers, draws: Draws) -> Ints | ChoiceResult:
        """Sample a row of purchases for each shopper, with the counterfactual unless forced."""
        return self._select_model(world).choose(shoppers, draws)

    def is_forced(self, *, has_prices: bool, is_fitted: bool) -> bool:
        """Return `forced`, or its default in such a market."""
        return not (has_prices or is_fitted) if self.forced is None else self.forced

    def has_offers(self, world: World) -> bool:
        """Return whether the slate is not forced in `world`."""
        return not self.is_forced(has_prices=world.items.price is not None, is_fitted=world.fitted)

    def respond(self, world: World, pages: Pages, draws: Draws) -> tuple[Ints, Ints, Bools]:
        """Sample the response to product pages or carts, as `apply_offers` returns it."""
        model = self._select_model(world)
        assert isinstance(model, OfferModel)
        return model.respond(pages, draws)

    def compute_expected_gains(self, world: World, consumers: Ints, metric: str) -> Floats | None:
        """Return what an offer of each item adds to `metric`, shape `(len(consumers), n_items)`.

        Returns None if the slate is forced, or if `metric` is not a total over purchases or clicks.
        """
        model = self._select_model(world)
        if not isinstance(model, OfferModel):
            return None
        return model.compute_expected_gains(consumers, metric)

    def _select_model(self, world: World) -> "ForcedSlateModel | OfferModel":
        """Resolve everything that depends on whether the market has prices or is fitted."""
        price_response = PriceResponse.from_world(world, self.price_sensitivity)
        if world.fitted:
            parameters = MarketParameters.from_fitted_market(self, price_response)
        else:
            parameters = MarketParameters.from_synthetic_market(self, price_response)
        model_class = OfferModel if self.has_offers(world) else ForcedSlateModel
        return model_class(self, parameters, world)


class MarketParameters(NamedTuple):
    """The logit parameters that differ between a synthetic and a fitted market.

    Attributes:
        price_response: The effect of prices on the odds.
        search_probability: The probability that a pick from the catalog succeeds.
        has_outside_option: Whether buying nothing competes with a pick.
        displacement: The expected share of the spending on offers that picks lose.
    """

    price_response: PriceResponse
    search_probability: float
    has_outside_option: bool
    displacement: float

    @classmethod
    def from_synthetic_market(
        cls, choice: LogitChoice, price_response: PriceResponse
    ) -> "MarketParameters":
        """Use the values of `choice` unchanged."""
        return cls(
            price_response,
            search_probability=choice.search,
            has_outside_option=True,
            displacement=choice.displacement,
        )

    @classmethod
    def from_fitted_market(
        cls, choice: LogitChoice, price_response: PriceResponse
    ) -> "MarketParameters":
        """Apply `search` and `nothing` to the offers only.

        The dataset omits visits without a purchase, so the fitted visit rates already include
        failed searches and the outside option.
        """
        return cls(
            price_response,
            search_probability=1.0,
            has_outside_option=False,
            displacement=choice.displacement * choice.search,
        )


class LogitModel:
    """The sampling of logit picks in the current state of a world, which both models share."""

    def __init__(self, choice: LogitChoice, parameters: MarketParameters, world: World) -> None:
        self._choice = choice
        self._parameters = parameters
        self._world = world
        self._item_odds = ItemOdds.from_world(world, parameters.price_response)
        self._catalog_odds = CatalogOdds.from_groups(world.groups, self._item_odds.current.by_item)

    def _compute_demand(self, shoppers: Shoppers) -> Demand:
        choice = self._choice
        return Demand(self._world, shoppers, self._item_odds, choice.taste, choice.nothing)

    def _compute_position_weights(self, shoppers: Shoppers) -> Floats:
        return np.arange(1.0, shoppers.slates.shape[1] + 1) ** -self._choice.position_bias

    def _sample_baskets(
        self, demand: Demand, shoppers: Shoppers, draws: Draws, *, slate_probability: float
    ) -> Ints:
        sampling = SamplingParameters(
            slate_probability=slate_probability,
            search_probability=self._parameters.search_probability,
            attention=self._choice.attention,
            position_weights=self._compute_position_weights(shoppers),
        )
        outside_odds = demand.outside_odds
        if not self._parameters.has_outside_option:
            outside_odds = np.zeros_like(outside_odds)
        batch = BasketBatch.from_shoppers(self._world, shoppers)
        fill_baskets(
            batch, sampling, demand.group_odds, outside_odds, self._catalog_odds, draws.key
        )
        return batch.baskets


class ForcedSlateModel(LogitModel):
    """Each pick is restricted to the slate with probability `influence`."""

    def choose(self, shoppers: Shoppers, draws: Draws) -> Ints:
        """Sample a row of purchases for each shopper, padded with -1."""

        def sample_batch(rows: slice) -> Ints:
            batch = shoppers.take(rows)
            return self._sample_baskets(
                self._compute_demand(batch), batch, draws, slate_probability=self._choice.influence
            )

        return stack_baskets(self._world.groups.map_batches(len(shoppers.consumers), sample_batch))


class OfferModel(LogitModel):
    """Shoppers plan their baskets without the slate, whose offers then add or displace picks."""

    def choose(self, shoppers: Shoppers, draws: Draws) -> ChoiceResult:
        """Sample each shopper's purchases with and without the home page's slate."""

        def plan_batch(rows: slice) -> tuple[Ints, Ints, Floats, Floats]:
            batch = shoppers.take(rows)
            demand = self._compute_demand(batch)
            basket_sizes, lost_sales = demand.sample_basket_sizes(
                self._choice.substitution, draws.of("demand")
            )
            baskets = self._plan_baskets(demand, attrs.evolve(batch, wanted=basket_sizes), draws)
            utility = demand.get_utility(batch.slates)
            return baskets, lost_sales, utility, demand.compute_interest_scales()

        results = self._world.groups.map_batches(len(shoppers.consumers), plan_batch)
        baskets, lost_sales, utility, interest_scales = zip(*results, strict=True)
        planned = stack_baskets(baskets)
        pages = _make_home_pages(shoppers, planned, np.vstack(interest_scales))
        picks, offers, clicks = self._sample_response(pages, np.vstack(utility), draws)
        return ChoiceResult(
            items=np.hstack([picks, offers]),
            without_slate=planned,
            lost_sales=np.concatenate(lost_sales),
            clicks=clicks if self._choice.records_clicks else None,
            interest_scales=pages.interest_scales,
        )

    def respond(self, pages: Pages, draws: Draws) -> tuple[Ints, Ints, Bools]:
        """Implement `LogitChoice.respond`."""
        items = np.maximum(pages.slates, 0)
        utility = self._world.preferences.utility(pages.consumers[:, None], items)
        return self._sample_response(pages, utility, draws)

    def compute_expected_gains(self, consumers: Ints, metric: str) -> Floats | None:
        """Implement `LogitChoice.compute_expected_gains`, for a buyer and the first position."""
        world = self._world
        items = np.arange(world.n_items)[None, :]
        costs = get_purchase_values(world, world.items.price)
        match metric.removeprefix("caused_"):
            case "revenue":
                amounts = costs
            case "margin":
                amounts = get_purchase_values(world, world.items.margin)
            case "units":
                amounts = get_purchase_values(world, np.ones(world.n_items))
            case "purchases" | "conversion" | "clicks" | "ctr":
                amounts = np.ones(world.n_items)
            case "utility_per_visit" | "total_utility":
                amounts = world.preferences.utility(consumers[:, None], items)
            case _:
                return None
        empty_slates = np.empty((len(consumers), 0), np.int64)
        shoppers = Shoppers(consumers, empty_slates, np.ones(len(consumers), np.int64))
        demand = self._compute_demand(shoppers)
        pages = _make_home_pages(shoppers, empty_slates, demand.compute_interest_scales())
        pages = pages._replace(slates=items, context=world.eligibility.get_context(consumers))
        click_probability, conversion, displacement = self._compute_response(
            pages, demand.get_utility(items), ranks=1
        )
        if metric in ("clicks", "ctr"):
            return click_probability

        pick_probability = demand.compute_pick_probability()
        pick_amounts = (pick_probability * amounts).sum(axis=1)
        amount_per_cost = (pick_amounts / (pick_probability @ costs + 1e-300))[:, None]
        net_amounts = amounts - displacement * costs * amount_per_cost
        # An offer adds nothing if the basket, whose size is geometric, already holds its item.
        planned_odds = world.consumers.basket[consumers, None] * pick_probability
        return np.asarray(click_probability * conversion * net_amounts / (1 + planned_odds))

    def _plan_baskets(self, demand: Demand, shoppers: Shoppers, draws: Draws) -> Ints:
        """Sample each shopper's picks from the catalog, with their complements."""
        links = self._world.links
        if links is None:
            return self._sample_baskets(demand, shoppers, draws, slate_probability=0.0)
        enlarged = attrs.evolve(shoppers, wanted=count_required_picks(links, shoppers.wanted))
        batch = PickBatch(
            ids=np.array(shoppers.consumers),
            picks=self._sample_baskets(demand, enlarged, draws, slate_probability=0.0),
            basket_sizes=np.array(shoppers.wanted),
            odds_rows=np.arange(len(shoppers.consumers)),
            consumer_odds=demand.group_odds,  # a fitted market has a group for each item
            item_odds=self._catalog_odds.by_item,
            excluded_items=self._world.eligibility.barred(shoppers.consumers),
        )
        return link_picks(batch, links, draws.of("links").key)

    def _sample_response(
        self, pages: Pages, utility: Floats, draws: Draws
    ) -> tuple[Ints, Ints, Bools]:
        """Return the result of `apply_offers`, given the `utility` of each position."""
        slates = pages.slates
        if (slates == EMPTY).all():
            return pages.picks, slates, np.zeros(slates.shape, bool)
        ranks = 1 + np.arange(slates.shape[1])
        relations = np.full(slates.shape, UNRELATED)
        if pages.context.size and pages.picks.size:  # a product page
            relations = classify_relations(self._world, pages.context, np.maximum(slates, 0))
        click_probability, conversion, displacement = self._compute_response(pages, utility, ranks)
        offers = Offers(
            consumers=pages.consumers,
            slates=slates,
            click_probability=click_probability,
            conversion_probability=conversion,
            displacement=displacement * np.ones(slates.shape),
            relations=relations,
            limits=pages.offer_limits,
        )
        return apply_offers(self._world, offers, pages.picks, draws)

    def _compute_response(
        self, pages: Pages, utility: Floats, ranks: Ints | int
    ) -> tuple[Floats, Floats, Floats]:
        """Return each offer's probabilities of a click and of conversion, and its displacement."""
        world = self._world
        choice = self._choice
        consumers = pages.consumers[:, None]
        items = np.maximum(pages.slates, 0)
        best_utility, outside_attraction = np.hsplit(pages.interest_scales, 2)
        interest = world.preferences.interest(consumers, items, utility, best_utility)
        context_shares: Floats | float = 0.0
        if world.links and pages.context.size:
            interest, context_shares = add_context(world.links, pages.context, items, interest)
        item_factor = np.where(pages.slates == EMPTY, 0.0, self._item_odds.current.by_item[items])
        item_factor = item_factor * pages.attention_shares[:, None]
        click_probability, conversion = choice.response.compute_probabilities(
            world, consumers, items, interest, ranks, item_factor, outside_attraction
        )
        is_buying = pages.is_buying[:, None]
        displacement = self._parameters.displacement * (1 - choice.complementarity * context_shares)
        return (
            click_probability,
            conversion * np.where(is_buying, 1, choice.browsing),
            np.where(is_buying, displacement, 0.0),
        )


def _make_home_pages(shoppers: Shoppers, planned: Ints, interest_scales: Floats) -> Pages:
    n_shoppers = len(shoppers.consumers)
    return Pages(
        consumers=shoppers.consumers,
        is_buying=shoppers.wanted > 0,
        slates=shoppers.slates,
        context=np.empty((n_shoppers, 0), np.int64),
        picks=planned,
        attention_shares=np.ones(n_shoppers),
        offer_limits=np.maximum(1, shoppers.wanted),
        interest_scales=interest_scales,
    )
