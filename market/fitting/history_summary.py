"""What a fitted market records about its history, for readers of a study who have neither."""

from typing import TypedDict

from market.log.details import MoneyDetails
from market.log.reader import Log
from market.model.fitted.parameters import FittedParameters


class HistorySummary(TypedDict):
    """The entry `history` of a saved fit check. It is absent before format 3."""

    purchase_count: int
    consumer_count: int
    arrival_rate: float  # new consumers per step
    money: MoneyDetails | None  # the import's reconciliation


def summarize_history(history: Log, parameters: FittedParameters) -> HistorySummary:
    """Return the size of the shop that `parameters` describes, and what its import dropped."""
    return HistorySummary(
        purchase_count=len(parameters.dataset),
        consumer_count=parameters.dataset.n_consumers,
        arrival_rate=float(parameters.activity.arrival_rate),
        money=history.manifest.details.get("money"),
    )
