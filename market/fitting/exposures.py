"""Reading a log of exposures, the items that consumers were shown, with a history's ids."""

import hashlib
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from market.fitting.dataset import get_labels, get_purchases
from market.log.reader import Log
from market.log.schema import BY_POSITION, VISIT_ITEM_KEY
from market.model.fitted.dataset import InteractionDataset
from strategies._utils.errors import InputError

Outcome = Literal["rating", "click", "purchase"]


class Exposures(NamedTuple):
    """The exposures of one log.

    Attributes:
        rows: The exposures on first pages, with these columns:
            `step`, `consumer`, `item` and `rank`. An id that the history lacks is negative.
            `outcome`, and the marginal `propensity`, which is null if it is unknown.
            `has_purchases`: whether `purchases` has all those of the visit.
            `bought`: whether a response was followed by a purchase in the same visit.
            `owned`: whether the item was bought before the visit.
        outcome: What the column `outcome` measures.
        purchases: The `step`, `consumer` and `item` of the known purchases.
        is_timed: Whether the steps are real. If not, all are 1.
        is_randomized: Whether every item was assigned uniformly at random.
    """

    rows: pl.DataFrame
    outcome: Outcome
    purchases: pl.DataFrame
    is_timed: bool
    is_randomized: bool

    @property
    def known_rows(self) -> pl.DataFrame:
        """The rows whose consumer and item are both in the history."""
        return self.rows.filter(pl.col("consumer") >= 0, pl.col("item") >= 0)

    def compute_digest(self) -> str:
        """Hash the exposures, so that a log can be recognized under any name."""
        columns = self.known_rows.select("consumer", "item", "outcome").sort(pl.all())
        return hashlib.sha256(columns.to_numpy().tobytes()).hexdigest()[:16]


def read_exposures(log: Log, dataset: InteractionDataset) -> Exposures:
    """Read randomized ratings, imported impressions or a run, and match their ids by label.

    Raises:
        InputError: If `log` is none of those, or shares no consumer or no item with `dataset`.
    """
    is_randomized = bool(log.manifest.details.get("randomized"))
    rows, outcome = _select_rows(log, is_randomized=is_randomized)
    purchases = get_purchases(dataset)
    has_purchases = pl.lit(value=True)
    is_timed = True
    if log.manifest.kind == "run":
        purchases = _match_ids(log.purchases.select(VISIT_ITEM_KEY), log, dataset)
    elif dataset.start and log.manifest.details.get("start"):
        starts = dataset.get_start_times(np.append(dataset.run_steps, 1))
        rows = rows.with_columns(step=np.searchsorted(starts, rows["time"].to_numpy(), "right"))
        has_purchases = pl.col("step").is_between(1, dataset.last_step)
    else:
        is_timed = False
        rows = rows.with_columns(step=1)
        purchases = purchases.with_columns(step=pl.lit(1, pl.Int64))
    rows = rows.select(
        *VISIT_ITEM_KEY,
        "rank",
        pl.col("outcome").cast(float),
        "propensity",
        has_purchases=has_purchases,
    )
    rows = _label_purchases(_match_ids(rows, log, dataset), purchases)
    exposures = Exposures(rows, outcome, purchases, is_timed, is_randomized)
    if exposures.known_rows.is_empty():
        raise InputError(
            "none of its exposures has both a consumer and an item of the history; the two must "
            f"use the same ids, such as {dataset.consumer_labels[0]!r} for a consumer and "
            f"{dataset.item_labels[0]!r} for an item"
        )
    return exposures


def _select_rows(log: Log, *, is_randomized: bool) -> tuple[pl.DataFrame, Outcome]:
    """Return the rows with the log's own ids, and the meaning of their `outcome`."""
    if is_randomized and log.manifest.feedback == "ratings":
        return log.purchases.with_columns(rank=1, outcome="rating", propensity=1.0), "rating"
    rows = log.scan("impressions").filter(page=1).collect()
    if rows.is_empty():
        raise InputError(
            "it holds no exposures; import them with --impressions, or with --randomized if they "
            "are ratings of items that were assigned at random"
        )
    if log.manifest.details.get("propensity") != BY_POSITION:
        rows = rows.with_columns(propensity="marginal_propensity")
    if not rows["clicked"].has_nulls():
        return rows.with_columns(outcome="clicked"), "click"
    # A purchase that the visitor would have made anyway is no response to the slate.
    responses = log.purchases.select(*VISIT_ITEM_KEY, outcome=pl.col("prompted").fill_null(True))
    rows = rows.join(responses, VISIT_ITEM_KEY, "left", maintain_order="left")
    return rows.with_columns(pl.col("outcome").fill_null(False)), "purchase"


def _match_ids(rows: pl.DataFrame, log: Log, dataset: InteractionDataset) -> pl.DataFrame:
    """Replace the log's ids by those of `dataset`, or by distinct negative numbers."""
    for column, labels in ("consumer", dataset.consumer_labels), ("item", dataset.item_labels):
        log_labels = get_labels(log, column)
        matches = log_labels.replace_strict(labels, range(len(labels)), default=None)
        ids = pl.select(matches.cast(pl.Int64).fill_null(-1 - pl.int_range(len(matches))))
        rows = rows.with_columns(ids.to_series().gather(rows[column]).alias(column))
    return rows.with_columns(pl.col("step").cast(pl.Int64))


def _label_purchases(rows: pl.DataFrame, purchases: pl.DataFrame) -> pl.DataFrame:
    """Add the columns `bought` and `owned`."""
    pair = ["consumer", "item"]
    first_steps = purchases.group_by(pair).agg(owned=pl.min("step"))
    rows = rows.join(first_steps, pair, "left", maintain_order="left")
    purchases = purchases.unique().with_columns(bought=True)
    return rows.join(purchases, VISIT_ITEM_KEY, "left", maintain_order="left").with_columns(
        bought=pl.col("bought").fill_null(False) & (pl.col("outcome") > 0),
        owned=(pl.col("owned") < pl.col("step")).fill_null(False),
    )
