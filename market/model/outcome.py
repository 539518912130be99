"""The events of a step, or of one of its rounds, as parallel arrays."""

from collections.abc import Sequence
from typing import Any, Self

import attrs
import numpy as np

from strategies._utils.arrays import Bools, Floats, Ints


@attrs.frozen(eq=False)
class Events:
    """Arrays of shape `(n_events,)`, sorted by visit.

    Attributes:
        visit: An index into the outcome's `visitors`.
        consumers: The consumer's id.
        items: The item's id.
        utility: The item's true utility to the consumer.
        relevant: Whether the item is relevant to the consumer.
    """

    visit: Ints
    consumers: Ints
    items: Ints
    utility: Floats
    relevant: Bools

    def __len__(self) -> int:
        return len(self.items)

    def take(self, which: Any) -> Self:
        """Return the events that `which` selects, as a mask, a slice or indices."""
        columns = self._get_columns()
        return attrs.evolve(self, **{name: column[which] for name, column in columns.items()})

    @classmethod
    def concatenate(cls, rounds: Sequence[Self]) -> Self:
        """Concatenate the events of several rounds, and sort them stably by visit."""
        first = rounds[0]
        if len(rounds) == 1:
            return first
        columns = {
            name: np.concatenate([getattr(events, name) for events in rounds])
            for name in first._get_columns()
        }
        return attrs.evolve(first, **columns).take(np.argsort(columns["visit"], kind="stable"))

    def _get_columns(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False, filter=lambda _, column: column is not None)


@attrs.frozen(eq=False)
class Impressions(Events):
    """An entry for each item on a slate.

    Attributes:
        ranks: The rank on the slate, from 1.
        pages: The page's number within the visit, from 1.
        context: The item whose page held the slate, or -1 on the home page and in the cart.
        clicked: Whether the visitor clicked the item.
        fallback: Whether the site filled a position that the strategy left empty.
        explored: Whether exploration selected the item.
        propensity: The item's probability given the earlier positions, or NaN if unknown.
        marginal_propensity: Its probability regardless of the other positions, or NaN.
        team: The arm that filled the position on an interleaved slate, or -1.
    """

    ranks: Ints
    pages: Ints
    context: Ints
    clicked: Bools
    fallback: Bools
    explored: Bools
    propensity: Floats
    marginal_propensity: Floats
    team: Ints


@attrs.frozen(eq=False)
class Purchases(Events):
    """An entry for each purchased item.

    Attributes:
        ratings: The rating, or None if the market has no ratings.
        from_slate: Whether a slate of the visit had shown the item.
        quantity: The number of units.
        price: The price paid for one unit, or None if the market has no prices.
        pages: The number of the visit's page on which the item entered the basket.
    """

    ratings: Floats | None
    from_slate: Bools
    quantity: Floats
    price: Floats | None
    pages: Ints

    @property
    def revenue(self) -> Floats | None:
        """The price times the quantity, or None if the market has no prices."""
        return None if self.price is None else self.price * self.quantity


@attrs.frozen(eq=False)
class Outcome:
    """The events of one step, or of one of its rounds.

    Attributes:
        step: The step's number.
        visitors: The ids of the consumers who visited, shape `(n_visitors,)`.
        buying: For each visitor, true if they came to buy, and false if they came to browse.
        impressions: The items on their slates.
        purchases: The items that they purchased.
    """

    step: int
    visitors: Ints
    buying: Bools
    impressions: Impressions
    purchases: Purchases

    @property
    def clicks(self) -> Impressions:
        """The impressions that were clicked."""
        return self.impressions.take(self.impressions.clicked)
