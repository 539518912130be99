"""Dynamics of supply: deliveries of stock, and sellers who leave or launch items."""

from typing import Annotated, NamedTuple

import numpy as np

from market.model.dynamics.base import (
    EventSchedule,
    ReportsPreferenceChanges,
    require_sellers,
    sample_ids,
    set_state,
    state_field,
    validate_step,
)
from market.model.outcome import Outcome
from market.model.random_streams import Draws
from market.model.world import NEVER, STOCK_TOLERANCE, World
from strategies._utils.arrays import EMPTY, Bools, Floats, Ints
from strategies._utils.errors import InputError
from strategies._utils.validation import Count, Probability, Range, Weight, config_class


class _OpenOrders(NamedTuple):
    """The orders that have not been delivered."""

    units: Floats  # by item
    deliveries: dict[int, tuple[Ints, Floats]]  # items and units, by the step of their arrival


@config_class
class Restocking(ReportsPreferenceChanges):
    """Reviews each item's inventory, which is its stock plus its open orders, and orders more.

    Attributes:
        every: The number of steps between reviews.
        at: Steps after which there is a review too. If neither is set, every step has one.
        threshold: If set, only an item whose inventory is at most this is ordered.
        level: The inventory to order up to. By default, the item's initial stock.
        lead_time: The number of steps that a delivery takes. With 0, it is there for the next step.
    """

    every: Count | None = None
    at: tuple[Count, ...] = ()
    threshold: Weight | None = None
    level: Count | None = None
    lead_time: Annotated[int, Range(0, 1_000_000)] = 0
    _levels: Floats = state_field()
    _orders: _OpenOrders = state_field()
    _counterfactual_orders: _OpenOrders = state_field()

    def start(self, world: World, draws: Draws) -> None:
        """Set each item's order-up-to level. The market must have limited stock."""
        stock = world.items.stock
        if stock is None:
            raise InputError("stock is unlimited, so there is nothing to restock; set items.stock")
        validate_step("at", max(self.at, default=0), world.steps)
        levels = stock.copy() if self.level is None else np.full(len(stock), float(self.level))
        threshold = self.threshold or 0
        if levels.max() <= threshold:
            raise InputError(
                f"level, by default items.stock, must be above the threshold of {threshold:g}, "
                f"got {levels.max():g}"
            )
        set_state(
            self,
            _levels=levels,
            _orders=_OpenOrders(np.zeros(len(stock)), {}),
            _counterfactual_orders=_OpenOrders(np.zeros(len(stock)), {}),
        )

    def __call__(self, world: World, outcome: Outcome, draws: Draws) -> None:
        assert world.items.stock is not None and world.counterfactual_stock is not None
        # Without slates the shop would have placed other orders, which replace the actual ones.
        stock = world.counterfactual_stock.copy()
        items, units = self._advance_orders(world, stock, self._counterfactual_orders)
        stock[items] += units
        world.add_stock(*self._advance_orders(world, world.items.stock, self._orders))
        world.counterfactual_stock = stock

    def _advance_orders(
        self, world: World, stock: Floats, orders: _OpenOrders
    ) -> tuple[Ints, Floats]:
        """Place the step's orders for `stock`, and return the items and the units that arrive."""
        if self._is_review_step(world.step):
            inventory = stock + orders.units
            shortfall = self._levels - inventory
            is_low = inventory <= (np.inf if self.threshold is None else self.threshold)
            items = np.flatnonzero(world.listed & is_low & (shortfall > STOCK_TOLERANCE))
            orders.units[items] += shortfall[items]
            orders.deliveries[world.step + self.lead_time] = (items, shortfall[items])
        items, units = orders.deliveries.pop(world.step, (np.empty(0, np.int64), np.empty(0)))
        orders.units[items] -= units
        return items, units

    def _is_review_step(self, step: int) -> bool:
        return step in self.at or (step % self.every == 0 if self.every else not self.at)


@config_class
class SellerExit(ReportsPreferenceChanges):
    """Makes sellers who earn too little leave, which retires their items.

    Attributes:
        minimum: A seller leaves if their mean earnings per step in a period are at most this.
        period: The number of steps between evaluations. Only sellers who had an item listed
            throughout the period are evaluated.
    """

    minimum: Weight = 0.0
    period: Count = 10
    _earnings: Floats = state_field()
    _is_evaluated: Bools = state_field()

    def start(self, world: World, draws: Draws) -> None:
        """Start the first period. The market must have sellers."""
        require_sellers(world)
        self._start_period(world)

    def __call__(self, world: World, outcome: Outcome, draws: Draws) -> None:
        self._earnings[:] += world.earnings(outcome.purchases)
        self._is_evaluated[:] &= world.by_seller(world.listed) > 0
        if world.step % self.period == 0:
            is_unprofitable = self._earnings <= self.minimum * self.period
            world.remove_sellers(self._is_evaluated & is_unprofitable)
            self._start_period(world)

    def _start_period(self, world: World) -> None:
        count = world.n_sellers
        set_state(self, _earnings=np.zeros(count), _is_evaluated=np.ones(count, bool))


@config_class
class SellerLaunches(ReportsPreferenceChanges):
    """Lets sellers launch reserved items that resemble what is selling.

    Each launch samples one of the step's purchases, and selects the nearest reserved item.

    Attributes:
        rate: The launches per step, which may be a fraction.
        reserve: The share of the sellers' items that starts off sale.
    """

    rate: Weight = 1.0
    reserve: Probability = 0.3
    _reserved_items: Ints = state_field()

    def start(self, world: World, draws: Draws) -> None:
        """Sample the reserved items, and keep them off sale. The market must have sellers."""
        sellers = require_sellers(world)
        items = sample_ids((world.items.launched == 0) & (sellers != EMPTY), world.n_items, draws)
        # Each seller's first item stays on sale, so that every seller is active from the start.
        candidates = np.delete(items, np.unique(sellers[items], return_index=True)[1])
        candidates = candidates[np.argsort(draws.of("held").uniform(candidates))]
        set_state(self, _reserved_items=candidates[: round(self.reserve * len(items))])
        world.hold_back(self._reserved_items)

    def __call__(self, world: World, outcome: Outcome, draws: Draws) -> None:
        purchased = outcome.purchases.items
        if not len(purchased):
            return
        reserved = self._reserved_items
        is_pending = (world.items.launched[reserved] == NEVER) & ~world.items.retired[reserved]
        candidates = reserved[is_pending]
        count = min(EventSchedule(rate=self.rate).count_events(world.step), len(candidates))
        templates = purchased[(draws.uniform(np.arange(count)) * len(purchased)).astype(np.int64)]
        is_chosen = np.zeros(len(candidates), bool)
        for template in templates:
            distances = _compute_distances(world, candidates, template)
            is_chosen[np.where(is_chosen, np.inf, distances).argmin()] = True
        world.launch(candidates[is_chosen])


def _compute_distances(world: World, items: Ints, template: int) -> Floats:
    """Compare `items` with `template` by point, or else by category, or else by seller."""
    points = world.preferences.item_points
    if points is not None:
        return np.asarray(((points[items] - points[template]) ** 2).sum(axis=1))
    categories = world.preferences.categories
    groups = require_sellers(world) if categories is None else categories
    return np.asarray(groups[items] != groups[template], float)
