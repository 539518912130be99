"""Dynamics that change prices. Each multiplies the current price, so that they compose."""

from typing import Annotated

import numpy as np

from market.model.dynamics.base import (
    ReportsPreferenceChanges,
    find_category_items,
    require_sellers,
    resolve_ids,
    sample_ids,
    set_state,
    state_field,
    validate_step,
)
from market.model.outcome import Outcome
from market.model.random_streams import Draws
from market.model.world import World
from strategies._utils.arrays import EMPTY, Bools, Floats, Ints
from strategies._utils.errors import InputError
from strategies._utils.validation import Count, Probability, Range, config_class


@config_class
class Promotion(ReportsPreferenceChanges):
    """Discounts some items for a range of steps.

    Attributes:
        discount: The share that is taken off the price.
        items: The selected items, by label in a fitted market, and otherwise by number.
        categories: Categories whose items are selected too. If neither is set, all items are.
        share: The random share of the selected items that is discounted.
        first: The first step of the discount.
        last: The last step of the discount. By default it lasts to the end of the run.
    """

    discount: Annotated[float, Range(0, 0.99)] = 0.2
    items: tuple[int | str, ...] = ()
    categories: tuple[int | str, ...] = ()
    share: Probability = 1.0
    first: Count = 1
    last: Count | None = None
    _promoted_items: Ints = state_field()
    _full_prices: Floats = state_field()

    def __attrs_post_init__(self) -> None:
        if self.last is not None and self.last < self.first:
            raise InputError(f"last is step {self.last}, which is before first, step {self.first}")

    def start(self, world: World, draws: Draws) -> None:
        """Sample the promoted items, and discount them if `first` is 1."""
        validate_step("first", self.first, world.steps)
        validate_step("last", self.last or 0, world.steps)
        is_candidate = self._select_items(world) & (_require_prices(world) > 0)
        if not is_candidate.any():
            raise InputError("no item that items and categories select has a price above 0")
        count = round(self.share * is_candidate.sum())
        set_state(self, _promoted_items=np.sort(sample_ids(is_candidate, count, draws)))
        self._update_prices(world)

    def __call__(self, world: World, outcome: Outcome, draws: Draws) -> None:
        self._update_prices(world)

    def _select_items(self, world: World) -> Bools:
        is_selected = np.full(world.n_items, not self.items and not self.categories)
        is_selected[resolve_ids("item", self.items, world.items.labels, world.n_items)] = True
        if self.categories:
            is_selected[find_category_items(world, "categories", self.categories)] = True
        return is_selected

    def _update_prices(self, world: World) -> None:
        items = self._promoted_items
        factor = 1 - self.discount
        if world.step == self.first - 1:
            set_state(self, _full_prices=_require_prices(world)[items])
            world.set_price(items, self._full_prices * factor)
        elif world.step == self.last:
            # Division has rounding error, so use it only where another dynamic changed the price.
            prices = _require_prices(world)[items]
            is_unchanged = prices == self._full_prices * factor
            world.set_price(items, np.where(is_unchanged, self._full_prices, prices / factor))


@config_class
class Pricing(ReportsPreferenceChanges):
    """Lets each seller optimize their prices by finite-difference experiments.

    In a trial, a seller charges a higher and a lower price, in a random order, and earns `high`
    and `low`. They then multiply all their prices by `exp(rate * (high - low) / (|high| + |low|))`.

    Attributes:
        period: The number of steps at each of the two prices.
        trial: The two prices are the seller's multiplied and divided by `1 + trial`.
        rate: The learning rate.
        limit: The maximum factor by which prices move from their initial values, in either
            direction and apart from the trials.
    """

    period: Count = 5
    trial: Annotated[float, Range(0.001, 1)] = 0.05
    rate: Probability = 0.25
    limit: Annotated[float, Range(1, 1000)] = 2.0
    # By seller: the logarithm of the factor on their prices, without and with the trial's offset.
    _log_factor: Floats = state_field()
    _applied_log_factor: Floats = state_field()
    _is_high_first: Bools = state_field()
    _earnings: Floats = state_field()  # by period of the trial, shape (2, n_sellers)

    def start(self, world: World, draws: Draws) -> None:
        """Start the first trial. The market must have sellers and prices."""
        set_state(self, _log_factor=np.zeros(world.n_sellers))
        set_state(self, _applied_log_factor=np.zeros(world.n_sellers))
        self._start_trial(world, draws)

    def __call__(self, world: World, outcome: Outcome, draws: Draws) -> None:
        self._earnings[(world.step - 1) // self.period % 2] += world.earnings(outcome.purchases)
        if world.step % (2 * self.period) == 0:
            first, second = self._earnings
            gain = np.where(self._is_high_first, first - second, second - first)
            scale = np.abs(self._earnings).sum(axis=0)
            log_factor = self._log_factor + self.rate * gain / np.where(scale > 0, scale, 1)
            set_state(self, _log_factor=log_factor.clip(-np.log(self.limit), np.log(self.limit)))
            self._start_trial(world, draws)
        elif world.step % self.period == 0:
            self._set_trial_prices(world, is_high=~self._is_high_first)

    def _start_trial(self, world: World, draws: Draws) -> None:
        is_high_first = draws.uniform(np.arange(world.n_sellers)) < 0.5
        set_state(self, _is_high_first=is_high_first, _earnings=np.zeros((2, world.n_sellers)))
        self._set_trial_prices(world, is_high=is_high_first)

    def _set_trial_prices(self, world: World, is_high: Bools) -> None:
        sellers = require_sellers(world)
        prices = _require_prices(world)
        log_factor = self._log_factor + np.where(is_high, 1, -1) * np.log1p(self.trial)
        adjustment = np.exp(log_factor - self._applied_log_factor)
        items = np.flatnonzero((sellers != EMPTY) & (prices > 0) & ~world.items.retired)
        world.set_price(items, prices[items] * adjustment[sellers[items]])
        set_state(self, _applied_log_factor=log_factor)


def _require_prices(world: World) -> Floats:
    if world.items.price is None:
        raise InputError("this market has no prices; set items.price")
    return world.items.price
