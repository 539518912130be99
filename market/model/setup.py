"""The initial state that a market supplies to a run, beyond its scenario's counts and rates."""

from collections.abc import Callable
from typing import NamedTuple

from market.model.dynamics.base import Dynamic
from market.model.links import ItemLinks
from market.model.preferences.base import Preferences
from market.model.world import World
from strategies._utils.arrays import Floats, Ints


class PriorPurchases(NamedTuple):
    """The purchases before step 1, as arrays of shape `(n_purchases,)`.

    Attributes:
        consumers: The consumer's id.
        items: The item's id.
        ratings: The rating. If None, rated preferences supply it.
        steps: The step that strategies see: at most 0, in ascending order.
        quantity: The number of units.
        price: The price paid for one unit.
    """

    consumers: Ints
    items: Ints
    ratings: Floats | None = None
    steps: Ints | None = None
    quantity: Floats | None = None
    price: Floats | None = None


class MarketSetup(NamedTuple):
    """The market-specific parts of a new run.

    Attributes:
        preferences: The true preferences.
        dynamics: The market's built-in dynamics by name, which run after the scenario's.
        get_prior_purchases: Called after the dynamics have started, because they decide which
            consumers and items are delayed.
        links: The complements and substitutes, if the market has any.
    """

    preferences: Preferences
    dynamics: dict[str, Dynamic]
    get_prior_purchases: Callable[[World], PriorPurchases]
    links: ItemLinks | None = None
