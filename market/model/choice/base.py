"""The interfaces of choice models, and the price response that they share."""

from typing import Annotated, NamedTuple, Protocol, runtime_checkable

import attrs
import numpy as np

from market.model.random_streams import Draws
from market.model.tables import ItemTable
from market.model.world import World
from strategies._utils.arrays import Bools, Floats, Ints
from strategies._utils.errors import InputError
from strategies._utils.validation import Range

PriceSensitivity = Annotated[float, Range(0, 20)]

DEFAULT_PRICE_SENSITIVITY = 1.0  # between items, so that revenue does not depend on the base price
# To a change in one item's price: the mean elasticity in the meta-analysis of Bijmolt, van Heerde
# and Pieters (2005). At 1 or less, a higher price would always earn more.
DEFAULT_CHANGE_SENSITIVITY = 2.62
MAX_PRICE_RATIO = 1000.0  # of a price to its reference, and of the reference to the price


@attrs.frozen(eq=False)
class Shoppers:
    """A batch of the step's visitors who came to buy.

    Attributes:
        consumers: Their ids, shape `(n_shoppers,)`.
        slates: Their slates, padded with -1, shape `(n_shoppers, k)`.
        wanted: Their basket sizes, shape `(n_shoppers,)`. All are 1 unless `basket` is set.
    """

    consumers: Ints
    slates: Ints
    wanted: Ints

    def take(self, which: slice | Ints) -> "Shoppers":
        """Return the shoppers in the rows `which`."""
        return Shoppers(self.consumers[which], self.slates[which], self.wanted[which])


class ChoiceResult(NamedTuple):
    """The result of a choice model that also computes the counterfactual without a slate.

    Attributes:
        items: A row of purchases for each shopper, padded with -1. It may exceed the basket size.
        without_slate: The same, had the shopper seen no slate.
        lost_sales: Each shopper's number of purchases that were lost to items off sale.
        clicks: Whether each position of each slate was clicked, if the choice has `records_clicks`.
        interest_scales: Each shopper's best utility and outside attraction, `(n_shoppers, 2)`.
            They need a pass over the catalog, so the visit's later pages reuse them.
    """

    items: Ints
    without_slate: Ints
    lost_sales: Ints
    clicks: Bools | None = None
    interest_scales: Floats | None = None


class Pages(NamedTuple):
    """A batch of pages of one kind, whose slates are offers. Each array has a row for each shopper.

    Attributes:
        consumers: The shoppers' ids.
        is_buying: Whether they came to buy.
        slates: Their slates, padded with -1.
        context: The item of a product page, or the basket in a cart, padded with -1.
        picks: The planned purchases that are not yet in the basket, padded with -1. On a product
            page, the first is the page's item.
        attention_shares: The attention that the page gets, relative to the home page.
        offer_limits: The number of offers that each shopper may still accept.
        interest_scales: As in `ChoiceResult`.
    """

    consumers: Ints
    is_buying: Bools
    slates: Ints
    context: Ints
    picks: Ints
    attention_shares: Floats
    offer_limits: Ints
    interest_scales: Floats


@runtime_checkable
class Choice(Protocol):
    """A model of what shoppers buy.

    It may also have `accept(world)`, which is called before step 1 and raises `InputError` to
    reject a market that it does not support. If it has a true `serves_browsers`, it also receives
    the visitors who came to browse, with a basket size of 0.
    """

    def choose(self, world: World, shoppers: Shoppers, draws: Draws) -> Ints | ChoiceResult:
        """Return an eligible item for each shopper, or a row of distinct ones. -1 means none."""


@runtime_checkable
class ClickModel(Choice, Protocol):
    """A choice model in which visitors buy on a product page, reached by a click or a search.

    Its `choose` returns the result of each shopper's searches, in order.
    """

    @property
    def displacement(self) -> float:
        """The share of a slate's revenue that is deducted from the visitor's searches."""

    def sample_clicks(
        self, world: World, consumers: Ints, slates: Ints, utility: Floats, draws: Draws
    ) -> Bools:
        """Sample a click for each position. `slates` and `utility` have shape `(n_visitors, k)`."""

    def sample_conversions(self, world: World, consumers: Ints, items: Ints, draws: Draws) -> Bools:
        """Sample whether each consumer would buy the paired item on its product page."""

    def sample_continuations(self, consumers: Ints, draws: Draws) -> Bools:
        """Sample whether each visitor to a product page examines its slate."""


class PriceResponse(NamedTuple):
    """The factor on the demand for an item, from its base price and its current price.

        (base price / median price) ** -sensitivity * (price / base price) ** -change_sensitivity

    Attributes:
        sensitivity: The elasticity between items, as a positive number.
        change_sensitivity: The elasticity to a change in an item's price.
        has_item_reference: Whether the first factor is omitted. That holds in a fitted market,
            whose sales already reflect the base prices.
    """

    sensitivity: float
    change_sensitivity: float
    has_item_reference: bool

    @classmethod
    def from_world(cls, world: World, sensitivity: float | None) -> "PriceResponse":
        """Resolve a choice's `price_sensitivity`, which is None if unset, for this market.

        Raises:
            InputError: If `sensitivity` is positive and the market has no prices.
        """
        if sensitivity is None:
            return cls(DEFAULT_PRICE_SENSITIVITY, DEFAULT_CHANGE_SENSITIVITY, world.fitted)
        if sensitivity and world.items.price is None:
            raise InputError(
                f"price_sensitivity is {sensitivity:g}, which needs prices; set items.price"
            )
        return cls(sensitivity, sensitivity, world.fitted)

    def compute_weights(
        self, catalog: ItemTable, items: Ints | slice = slice(None), *, at_base_price: bool = False
    ) -> Floats:
        """Return the factor for each of `items`, at its current price unless `at_base_price`."""
        if catalog.price is None or catalog.usual_price is None:
            return np.ones_like(catalog.appeal[items])
        base_price = catalog.usual_price[items]
        price = base_price if at_base_price else catalog.price[items]
        reference = base_price if self.has_item_reference else catalog.median_price
        weights = _compute_price_ratio(price, reference) ** -self.sensitivity
        excess_sensitivity = self.change_sensitivity - self.sensitivity
        if excess_sensitivity and not np.array_equal(price, base_price):
            weights *= _compute_price_ratio(price, base_price) ** -excess_sensitivity
        return weights


def _compute_price_ratio(price: Floats, reference: Floats | float) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = np.nan_to_num(price / reference, nan=1.0)
    return np.asarray(ratio.clip(1 / MAX_PRICE_RATIO, MAX_PRICE_RATIO))
