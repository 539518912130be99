"""Periodic factors on the traffic and on the demand for a category."""

from typing import Annotated

import attrs
import numpy as np

from market.model.dynamics.base import (
    ReportsPreferenceChanges,
    find_category_items,
    set_state,
    state_field,
)
from market.model.outcome import Outcome
from market.model.random_streams import Draws
from market.model.world import World
from strategies._utils.arrays import Floats, Ints
from strategies._utils.errors import InputError
from strategies._utils.validation import Count, Range, config_class

Factors = tuple[Annotated[float, Range(0, 1000)], ...]

MIN_FACTOR = 1e-9  # replaces 0, which could not be divided out again


@attrs.define(eq=False)
class SeasonalEffect:
    """One season's contribution to the world, which is tracked so that seasons can combine.

    Attributes:
        traffic: Its current factor in `world.traffic`.
        appeal: Its current term in `world.items.appeal`.
    """

    traffic: float = 1.0
    appeal: Floats | float = 0.0

    def set_traffic(self, world: World, factor: float) -> None:
        """Replace this season's factor on the traffic."""
        factor = max(factor, MIN_FACTOR)
        if factor != self.traffic:
            world.set_traffic(world.traffic / self.traffic * factor)
            self.traffic = factor

    def set_demand(self, world: World, items: Ints, factors: Floats | float) -> None:
        """Replace this season's factors on the odds of `items`, the same ids in every call."""
        appeal = np.log(np.maximum(factors, MIN_FACTOR))
        if np.any(appeal != self.appeal):
            world.set_appeal(items, world.items.appeal[items] - self.appeal + appeal)
            self.appeal = appeal


@config_class
class Season(ReportsPreferenceChanges):
    """Applies lists of factors, which repeat from step 1.

    Attributes:
        visits: The factors on every consumer's visit probability.
        length: The number of steps for which each factor applies.
        category: The category to which `appeal` applies, by label in a fitted market, and
            otherwise by number.
        appeal: The factors on the odds of the items in `category`, under logit or click choice.
    """

    visits: Factors = ()
    length: Count = 1
    category: str | int | None = None
    appeal: Factors = ()
    _effect: SeasonalEffect = state_field()
    _items: Ints = state_field()

    def __attrs_post_init__(self) -> None:
        if bool(self.appeal) != (self.category is not None):
            unset_key = "category" if self.appeal else "appeal"
            raise InputError(
                f"category and appeal must be set together, but {unset_key} is unset; "
                "category selects the items, and appeal lists their factors"
            )
        if not self.visits and not self.appeal:
            raise InputError("a season needs visits or appeal: a list of factors, such as [1, 1.5]")

    def start(self, world: World, draws: Draws) -> None:
        """Find the items of `category`, and apply the factors of step 1."""
        set_state(self, _effect=SeasonalEffect())
        if self.category is not None:
            set_state(self, _items=find_category_items(world, "category", [self.category]))
        self._apply_factors(world, step=1)

    def __call__(self, world: World, outcome: Outcome, draws: Draws) -> None:
        if outcome.step < world.steps:
            self._apply_factors(world, outcome.step + 1)

    def _apply_factors(self, world: World, step: int) -> None:
        period = (step - 1) // self.length
        if self.visits:
            self._effect.set_traffic(world, self.visits[period % len(self.visits)])
        if self.appeal:
            self._effect.set_demand(world, self._items, self.appeal[period % len(self.appeal)])
