"""The consumer and item columns, which are read-only during a run so that no change is unlogged."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from strategies._utils.arrays import Array, Bools, Floats, Ints


class ColumnTable:
    """A set of NumPy columns that can be made read-only."""

    _is_frozen = False

    def freeze(self) -> None:
        """Reject any later assignment to an attribute or to an element of a column."""
        for column in vars(self).values():
            if isinstance(column, np.ndarray):
                column.flags.writeable = False
        vars(self)["_is_frozen"] = True

    def __setstate__(self, fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            # An unpickled array may be a view of immutable bytes, which cannot be made writable.
            is_view = isinstance(value, np.ndarray) and not value.flags.owndata
            vars(self)[name] = value.copy() if is_view else value
        if self._is_frozen:
            self.freeze()

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_frozen:
            raise ValueError(f"{name} is read-only during a run")
        super().__setattr__(name, value)


@attrs.define(eq=False, kw_only=True, slots=False)
class ConsumerTable(ColumnTable):
    """Columns of shape `(n_consumers,)`, which include the consumers who have not yet joined.

    Attributes:
        segment: The segment's index.
        joined: The first step on which the consumer may visit.
        active: False once the consumer has left.
        purchase_probability: The probability of a visit to buy, in each step.
        browse_probability: The probability of otherwise visiting to browse.
        basket: The mean basket size.
        labels: The ids in a fitted market's dataset. They are private, and are never logged.
        history_ids: For the leading consumers who are real, their indices in that dataset.
        history_segments: The segment of each consumer's template in that dataset, if it has any.
        interest: The ratio of both probabilities to their baseline values.
        buys_on_joining: Whether the consumer always visits to buy on the step `joined`, regardless
            of `purchase_probability` and the traffic.
    """

    segment: Ints
    joined: Ints
    active: Bools
    purchase_probability: Floats
    browse_probability: Floats
    basket: Floats
    labels: Sequence[str] | None = None
    history_ids: Ints | None = None
    history_segments: Sequence[str | None] | None = None
    interest: Floats = attrs.field(init=False)
    buys_on_joining: Bools = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.interest = np.ones(len(self.joined))
        self.buys_on_joining = np.zeros(len(self.joined), bool)


@attrs.define(eq=False, kw_only=True, slots=False)
class ItemTable(ColumnTable):
    """Columns of shape `(n_items,)`, which include the items that have not yet launched.

    Attributes:
        launched: The first step on sale, or 0 for an item that predates the run.
        on_sale: Whether the item is launched, not retired, and in stock.
        sold: The number of purchases so far.
        price: The current price, or None if the market has no prices.
        usual_price: The base price, from before step 1.
        median_price: The median of the positive base prices, a scalar.
        margin: The margin at the current price, in money and not as a share.
        stock: The remaining units, or None if stock is unlimited.
        seller: An index into `seller_labels`, or -1 for an item without a seller.
        seller_labels: The name of each seller.
        labels: The ids in a fitted market's dataset.
        titles: The titles in a fitted market's dataset.
        category_labels: The name of each category in a fitted market's dataset.
        retired: Whether the item is retired.
        appeal: A term that is added to every consumer's value of the item, as by a season.
    """

    launched: Ints
    on_sale: Bools
    sold: Ints
    price: Floats | None = None
    usual_price: Floats | None = None
    median_price: float = np.nan
    margin: Floats | None = None
    stock: Floats | None = None
    seller: Ints | None = None
    seller_labels: Sequence[str] = ()
    labels: Sequence[str] | None = None
    titles: Sequence[str] | None = None
    category_labels: Sequence[str] | None = None
    retired: Bools = attrs.field(init=False)
    appeal: Floats = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.retired = np.zeros(len(self.launched), bool)
        self.appeal = np.zeros(len(self.launched))

    @property
    def in_stock(self) -> Bools:
        """Whether each item has units left."""
        return np.ones(len(self.launched), bool) if self.stock is None else self.stock > 0

    def reset_base_prices(self, excluded_items: ArrayLike = ()) -> None:
        """Make the current prices the base prices, before step 1.

        Args:
            excluded_items: The ids of items that keep their existing base price.
        """
        if self.price is None:
            return
        base_price = self.price.astype(float)
        if self.usual_price is not None:
            unchanged = np.asarray(excluded_items, np.int64)
            base_price[unchanged] = self.usual_price[unchanged]
        self.usual_price = base_price
        positive_prices = base_price[base_price > 0]
        if len(positive_prices):
            self.median_price = float(np.median(positive_prices))


@contextmanager
def make_writable(column: Array) -> Iterator[Array]:
    """Make a frozen column writable inside the block. The caller must log its changes."""
    was_writable = column.flags.writeable
    column.flags.writeable = True
    try:
        yield column
    finally:
        column.flags.writeable = was_writable


def write_column(column: Array, indices: Ints, values: ArrayLike) -> None:
    """Assign `column[indices] = values` in a frozen column. The caller must log the change."""
    with make_writable(column):
        column[indices] = values
