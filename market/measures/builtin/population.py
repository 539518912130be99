"""Metrics of the market's participants: its consumers, items and sellers."""

import polars as pl

from market.log.reader import Log
from market.log.schema import ChangeType
from market.measures.aggregation import (
    LogView,
    accumulate_values,
    aggregate_in_memory,
    by_step,
    count_rows,
    divide_values,
    list_segments,
    scan_sales,
)
from market.measures.base import SLATES, LogRequirement, is_simulated, metric
from market.measures.builtin.diversity import gini

DEPARTURES = LogRequirement("record of who has left", is_simulated)
VISITS_WITHOUT_PURCHASE = LogRequirement("visits without a purchase", is_simulated)
SELLERS = LogRequirement.from_column("sellers", "items", "seller")
LISTINGS = LogRequirement(
    "record of sellers' listings", lambda log: is_simulated(log) and SELLERS.is_met(log)
)


@metric(requirement=DEPARTURES, running=True)
def active_consumers(log: Log) -> pl.DataFrame:
    """The number of consumers who have joined and have not left."""
    entries = log.consumers.lazy().select("consumer", entry_step="joined")
    deltas = _scan_count_deltas(log, entries, "consumer", ChangeType.LEFT, ChangeType.CAME_BACK)
    return accumulate_values(log, by_step(log, deltas, pl.col("delta").sum()))


@metric(requirement=DEPARTURES, running=True)
def retention(log: Log) -> pl.DataFrame:
    """The share of the consumers who have joined that have not left."""
    return divide_values(active_consumers(log), _count_joined(log, lag=0))


@metric(of_market=True)
def return_rate(log: Log) -> pl.DataFrame:
    """The share of the consumers who joined before the step that visit in it."""
    join_step = pl.lit(log.consumers["joined"]).gather(pl.col("consumer"))
    return_counts = count_rows(log, log.scan("visits").filter(pl.col("step") > join_step))
    return divide_values(return_counts, _count_joined(log, lag=1))


@metric(requirement=VISITS_WITHOUT_PURCHASE)
def conversion(log: Log) -> pl.DataFrame:
    """The share of the step's visits that had a purchase."""
    buyer_counts = aggregate_in_memory(log, scan_sales(log), pl.col("consumer").n_unique())
    return divide_values(buyer_counts, aggregate_in_memory(log, log.scan("visits"), pl.len()))


@metric(requirement=SLATES, of_items=True, of_market=True)
def impressions_per_item(log: Log) -> pl.DataFrame:
    """The step's impressions per item on sale."""
    return _count_per_item(log, log.scan("impressions"))


@metric(of_items=True, of_market=True)
def purchases_per_item(log: Log) -> pl.DataFrame:
    """The step's purchases per item on sale."""
    return _count_per_item(log, scan_sales(log))


@metric(requirement=LISTINGS, running=True)
def active_sellers(log: Log) -> pl.DataFrame:
    """The number of sellers with an item that has launched and is not retired."""
    item_sellers = log.items.lazy().select("item", "seller").drop_nulls()
    item_count = pl.col("delta").cum_sum().over("seller")
    is_active = item_count > 0
    was_active = item_count > pl.col("delta")
    seller_deltas = (
        _scan_item_deltas(log)
        .join(item_sellers, "item")
        .group_by("seller", "step")
        .agg(pl.col("delta").sum())
        .sort("step")
        .with_columns(value=is_active.cast(pl.Int32) - was_active.cast(pl.Int32))
        .group_by("step")
        .agg(pl.col("value").sum())
    )
    segments = pl.LazyFrame({"segment": list_segments(log)})  # all have the same sellers
    return accumulate_values(log, seller_deltas.join(segments, how="cross").collect())


@metric(requirement=SELLERS, running=True, lower_is_better=True)
def seller_gini(log: Log) -> pl.DataFrame:
    """The Gini coefficient of the sales so far over the sellers: 0 is even, 1 is one seller."""
    # In the view, each seller is one item, which launches with the seller's first.
    items = log.items.with_columns(item=pl.col("seller").rank("dense").cast(pl.Int32) - 1)
    sellers = items.drop_nulls("item").group_by("item").agg(pl.col("launched").min())
    purchases = log.scan("purchases").with_columns(
        item=pl.lit(items["item"]).gather(pl.col("item"))
    )
    return gini(LogView(log, {"items": sellers.lazy(), "purchases": purchases.drop_nulls("item")}))


def _count_joined(log: Log, lag: int) -> pl.DataFrame:
    """Count, for each step, the consumers who joined at least `lag` steps before it."""
    rows = log.consumers.lazy().select("consumer", step=pl.col("joined") + lag)
    return accumulate_values(log, count_rows(log, rows))


def _count_per_item(log: Log, rows: pl.LazyFrame) -> pl.DataFrame:
    """Divide each step's count of `rows` by the number of items on sale."""
    deltas = _scan_item_deltas(log).group_by("step").agg(pl.col("delta").sum()).collect()
    item_counts = deltas.sort("step").select("step", item_count=pl.col("delta").cum_sum())
    counts = count_rows(log, rows).join_asof(item_counts, on="step")
    return counts.select("step", "segment", pl.col("value") / pl.col("item_count").replace(0, None))


def _scan_item_deltas(log: Log) -> pl.LazyFrame:
    entries = log.items.lazy().select("item", entry_step="launched")
    return _scan_count_deltas(log, entries, "item", ChangeType.RETIRED, ChangeType.RESTOCKED)


def _scan_count_deltas(
    log: Log, entries: pl.LazyFrame, key: str, exit_change: ChangeType, reentry_change: ChangeType
) -> pl.LazyFrame:
    """Scan the changes to the number of active consumers or items.

    Args:
        log: The log.
        entries: The columns `key` and `entry_step`, the first step on which each is active.
        key: "consumer" or "item".
        exit_change: The change that deactivates one, from the next step on.
        reentry_change: The change that reactivates one, from the next step on.

    Returns:
        The columns `key`, `step` and `delta`, which is 1 or -1.
    """
    entries = entries.drop_nulls()
    changes = log.scan("changes").filter(pl.col("change").is_in([exit_change, reentry_change]))
    change_deltas = changes.join(entries, key).select(
        key,
        step=pl.max_horizontal(pl.col("step") + 1, "entry_step"),
        delta=pl.when(change=exit_change).then(-1).otherwise(1),
    )
    return pl.concat([entries.select(key, step="entry_step", delta=1), change_deltas])
