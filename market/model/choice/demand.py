"""Logit demand: each shopper's odds for every item, and the quantities derived from their sums.

The odds of an item are a consumer factor, by item group, times an item factor that is the same
for all consumers.
"""

from typing import NamedTuple

import numpy as np

from market.model.choice.base import PriceResponse, Shoppers
from market.model.preferences.odds import MAX_LOG_ODDS, ConsumerOdds
from market.model.random_streams import Draws
from market.model.world import World
from strategies._kernels import jit_cached
from strategies._kernels.primitives import dot
from strategies._kernels.sparse_rows import SparseRows, get_row_ids
from strategies._utils.arrays import Floats, Ints

MAX_DEMAND_RATIO = 20.0  # bounds the growth of a basket under deep discounts
CANCELLATION_TOLERANCE = 1e-9  # a smaller share of a sum is rounding error


class ItemFactor(NamedTuple):
    """A factor of shape `(n_items,)`, with its sum over each item group."""

    by_item: Floats
    by_group: Floats


class ItemOdds(NamedTuple):
    """The item factor of the odds, under several conditions.

    Attributes:
        baseline: At base prices, as if no launched item had gone off sale.
        baseline_squared: The square of `baseline`.
        available: At base prices, for the items on sale.
        current: At current prices, for the items on sale.
        is_at_baseline: Whether `current` equals `baseline`.
    """

    baseline: ItemFactor
    baseline_squared: ItemFactor
    available: ItemFactor
    current: ItemFactor
    is_at_baseline: bool

    @classmethod
    def from_world(cls, world: World, price_response: PriceResponse) -> "ItemOdds":
        """Compute the factors from the items' appeal, prices and availability."""

        def make_factor(by_item: Floats) -> ItemFactor:
            return ItemFactor(by_item, world.groups.sum_by_group(by_item))

        items = world.items
        appeal = np.exp(items.appeal)
        at_base_price = appeal * price_response.compute_weights(items, at_base_price=True)
        baseline = at_base_price * (world.listed + world.unreplaced_share)
        current = np.where(items.on_sale, appeal * price_response.compute_weights(items), 0.0)
        return cls(
            baseline=make_factor(baseline),
            baseline_squared=make_factor(baseline**2),
            available=make_factor(np.where(items.on_sale, at_base_price, 0.0)),
            current=make_factor(current),
            is_at_baseline=np.array_equal(current, baseline),
        )


class Demand:
    """The logit demand of a batch of shoppers.

    Args:
        world: The market.
        shoppers: The batch.
        item_odds: The item factor of the odds.
        taste: The weight of the utility in an item's value.
        outside_value: The value of buying nothing, or None if that is not an option.

    Attributes:
        group_odds: The consumer factor, up to a scale for each row, shape `(n_shoppers, n_groups)`.
        outside_odds: The odds of buying nothing on the same scale, shape `(n_shoppers,)`.
    """

    def __init__(
        self,
        world: World,
        shoppers: Shoppers,
        item_odds: ItemOdds,
        taste: float,
        outside_value: float | None,
    ) -> None:
        self._world = world
        self._shoppers = shoppers
        self._item_odds = item_odds
        groups = world.groups
        consumers = shoppers.consumers
        self._utility = None
        # Preferences that know when they change can avoid evaluating the catalog on every visit.
        # The class is tested, because a user's wrapper may forward unknown attributes.
        if get_odds := getattr(type(world.preferences), "get_cached_odds", None):
            odds = get_odds(world.preferences, consumers, taste)
        else:
            self._utility = np.asarray(groups.get_utility(consumers), float)
            appeal = world.preferences.appeal(consumers[:, None], groups.representatives[None, :])
            odds = ConsumerOdds.from_values(taste, self._utility, appeal)
        self.group_odds, log_scale, self._max_utility = odds
        self.outside_odds = np.zeros(len(consumers))
        if outside_value is not None:
            self.outside_odds = np.exp(np.minimum(outside_value - log_scale, MAX_LOG_ODDS))

    def sample_basket_sizes(self, substitution: float, draws: Draws) -> tuple[Ints, Ints]:
        """Adjust the basket sizes for the current prices and availability.

        Args:
            substitution: Of the demand that an item loses by a higher price or by going off sale,
                the share that moves to other items. A discount has the reverse effect.
            draws: The random stream for the stochastic rounding.

        Returns:
            Each shopper's basket size, and number of purchases lost to items off sale.
        """
        item_odds = self._item_odds
        basket_sizes = self._shoppers.wanted
        if item_odds.is_at_baseline:
            return basket_sizes, np.zeros_like(basket_sizes)
        baseline_total = self._sum_odds(item_odds.baseline)
        uniform_samples = draws.uniform(self._shoppers.consumers)

        def scale_sizes(factor: ItemFactor) -> Ints:
            ratio = _divide(self._sum_odds(factor), baseline_total, default=1.0)
            scale = substitution + (1 - substitution) * ratio.clip(0, MAX_DEMAND_RATIO)
            return np.asarray(basket_sizes * scale + uniform_samples, np.int64)

        lost_sales = np.maximum(0, basket_sizes - scale_sizes(item_odds.available))
        return scale_sizes(item_odds.current), lost_sales

    def get_utility(self, items: Ints) -> Floats:
        """Return each shopper's utility of `items`, whose rows broadcast against the shoppers."""
        if self._utility is None:
            return self._world.preferences.utility(self._shoppers.consumers[:, None], items)
        rows = np.arange(len(self._utility))[:, None]
        return self._utility[rows, self._world.groups.group_of_item[items]]

    def compute_interest_scales(self) -> Floats:
        """Return each shopper's best utility and outside attraction, shape `(n_shoppers, 2)`.

        The latter is the odds of buying nothing, relative to the expected odds of a pick.
        """
        outside_attraction = self.outside_odds
        if outside_attraction.any():
            squares = self._sum_odds(self._item_odds.baseline_squared, squared=True)
            mean_odds = _divide(squares, self._sum_odds(self._item_odds.baseline), default=np.inf)
            outside_attraction = _divide(self.outside_odds, mean_odds, default=0.0)
        return np.column_stack([self._max_utility, outside_attraction])

    def compute_pick_probability(self) -> Floats:
        """Return each item's probability of being a pick, shape `(n_shoppers, n_items)`."""
        world = self._world
        odds = self.group_odds[:, world.groups.group_of_item] * self._item_odds.current.by_item
        odds[~world.eligibility.mask(self._shoppers.consumers)] = 0
        return _divide(odds, odds.sum(axis=1, keepdims=True), default=0.0)

    def _sum_odds(self, factor: ItemFactor, *, squared: bool = False) -> Floats:
        """Sum `group_odds`, or its square, times `factor` over each shopper's unexcluded items."""
        excluded_items = self._world.eligibility.barred(self._shoppers.consumers)
        group_of_item = self._world.groups.group_of_item
        totals = np.empty(len(self.group_odds))
        _sum_eligible_odds(self.group_odds, squared, factor, excluded_items, group_of_item, totals)
        return totals


@jit_cached
def _sum_eligible_odds(
    group_odds: Floats,
    squared: bool,
    factor: ItemFactor,
    excluded_items: SparseRows,
    group_of_item: Ints,
    totals: Floats,
) -> None:
    for row in range(len(group_odds)):
        odds = group_odds[row]
        total = dot(odds, factor.by_group, squared)
        eligible_total = total
        for item in get_row_ids(excluded_items, row):
            # The boolean is part of the exponent, to avoid a branch.
            eligible_total -= odds[group_of_item[item]] ** (1 + squared) * factor.by_item[item]
        totals[row] = eligible_total if eligible_total > CANCELLATION_TOLERANCE * total else 0.0


def _divide(numerator: Floats, denominator: Floats, *, default: float) -> Floats:
    """Divide with a finite result, which is `default` where `denominator` is not positive."""
    quotient = np.full(np.broadcast(numerator, denominator).shape, default)
    with np.errstate(over="ignore"):
        np.divide(numerator, denominator, out=quotient, where=denominator > 0)
    return np.asarray(np.minimum(quotient, 1e300))
