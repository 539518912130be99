"""An imported history as arrays, with the mapping from its steps to dates."""

from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from market.log.time_steps import split_step_length
from strategies._utils.arrays import Floats, Ints

HOURS_PER_UNIT = {"h": 1, "d": 24, "w": 168, "mo": 730.5}
_PURCHASE_COLUMNS = "consumers", "items", "steps", "ratings", "quantities", "paid"


@attrs.frozen(eq=False, kw_only=True)
class InteractionDataset:
    """Purchases in chronological order, with at most one for each consumer, item and step.

    Attributes:
        consumers: The consumer of each purchase, `(n_purchases,)`.
        items: The item of each purchase.
        steps: The step of each purchase, from 1.
        ratings: The rating of each purchase, or None for orders.
        quantities: The units of each purchase, or None if all are 1.
        paid: The unit price of each purchase, or None if there are no prices.
        step: The step length, such as `1d`. None if the steps are synthetic, for lack of times.
        start: The start of step 1, in ISO format.
        last_step_fraction: The fraction of a typical step's purchases that the last step covers,
            since the history may end within it.
        consumer_labels: The imported id of each consumer.
        item_labels: The imported id of each item.
        titles: The title of each item.
        categories: The category of each item.
        price: The base unit price of each item, `(n_items,)`.
        margin: The unit margin of each item, `(n_items,)`.
        sellers: The seller of each item, or empty if no item has one.
        segments: The segment of each consumer, or empty if the history has none.
    """

    consumers: Ints
    items: Ints
    steps: Ints
    ratings: Floats | None
    quantities: Floats | None
    paid: Floats | None
    step: str | None
    start: str | None
    last_step_fraction: float
    consumer_labels: list[str | None]
    item_labels: list[str | None]
    titles: list[str | None]
    categories: list[str | None]
    price: Floats | None
    margin: Floats | None
    sellers: list[str | None] = attrs.field(factory=list)
    segments: list[str | None] = attrs.field(factory=list)

    def __len__(self) -> int:
        return len(self.items)

    @property
    def n_consumers(self) -> int:
        return len(self.consumer_labels)

    @property
    def n_items(self) -> int:
        return len(self.item_labels)

    @property
    def last_step(self) -> int:
        """The step of the last purchase, which is step 0 of a run."""
        return int(self.steps[-1])

    @property
    def run_steps(self) -> Ints:
        """All steps of the history in a run's numbering, which ends at 0."""
        return np.arange(1 - self.last_step, 1)

    @property
    def pair_keys(self) -> Ints:
        """One integer for each purchase that identifies its consumer and item."""
        return self.consumers * self.n_items + self.items

    @property
    def units(self) -> Floats:
        """`quantities`, with None expanded to ones."""
        return np.ones(len(self)) if self.quantities is None else self.quantities

    @property
    def step_hours(self) -> float:
        """The step length in hours. A synthetic step counts as a day."""
        length, unit = split_step_length(self.step or "1d")
        return length * HOURS_PER_UNIT[unit]

    def select_rows(self, rows: Any) -> "InteractionDataset":
        """Return the purchases at `rows`, a mask or indices, without renumbering any id."""
        columns = {name: getattr(self, name) for name in _PURCHASE_COLUMNS}
        selected = {name: column[rows] for name, column in columns.items() if column is not None}
        return attrs.evolve(self, **selected)

    def get_start_times(self, run_steps: Ints) -> NDArray[np.datetime64]:
        """Return the start time of each step of a run. Steps up to 0 are in the history."""
        assert self.start and self.step
        length, unit = split_step_length(self.step)
        elapsed_steps = self.last_step + run_steps - 1
        if unit == "mo":
            months = np.datetime64(self.start, "M") + elapsed_steps * length
            return months.astype("datetime64[h]")
        return np.asarray(np.datetime64(self.start, "h") + elapsed_steps * int(self.step_hours))

    def get_year_bins(self, run_steps: Ints, n_bins: int) -> Ints:
        """Return which of `n_bins` equal parts of the year contains the midpoint of each step."""
        if n_bins == 1:
            return np.zeros(len(run_steps), np.int64)
        midpoints = self.get_start_times(run_steps) + int(self.step_hours / 2)
        hours = (midpoints - midpoints.astype("datetime64[Y]")).astype(np.int64)
        return np.asarray(np.minimum(hours * n_bins // (365 * 24), n_bins - 1))
