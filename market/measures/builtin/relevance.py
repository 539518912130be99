"""Metrics of the relevance of slates and the utility of purchases."""

import polars as pl

from market.log.reader import Log
from market.log.schema import VISIT_KEY
from market.measures.aggregation import (
    aggregate_in_memory,
    aggregate_streaming,
    by_step,
    divide_values,
    scan_sales,
)
from market.measures.base import LogRequirement, is_simulated, metric
from market.measures.formulas import compute_ndcg, compute_rank_discounts

TRUE_TASTES = LogRequirement("true tastes", is_simulated)
RATINGS = LogRequirement("ratings", lambda log: log.manifest.feedback == "ratings")


@metric(requirement=TRUE_TASTES)
def precision(log: Log) -> pl.DataFrame:
    """The share of the first page's positions that hold a relevant item. An empty one is a miss."""
    first_pages = log.scan("impressions").filter(page=1)
    hit_counts = aggregate_streaming(log, first_pages, pl.col("relevant").sum())
    position_count = pl.len().cast(pl.Int64) * log.manifest.slate
    return divide_values(hit_counts, aggregate_in_memory(log, log.scan("visits"), position_count))


@metric(requirement=TRUE_TASTES)
def recall(log: Log) -> pl.DataFrame:
    """The share of the relevant eligible items that were on the slate."""
    visits = _scan_visit_gains(log, pl.lit(1.0))
    return by_step(log, visits, (pl.col("gain") / pl.col("relevant_on_offer")).mean())


@metric(requirement=TRUE_TASTES)
def ndcg(log: Log) -> pl.DataFrame:
    """The hits discounted by rank, as a share of those of the best possible slate."""
    k = log.manifest.slate
    discount = pl.lit(pl.Series(compute_rank_discounts(k))).gather(pl.col("rank") - 1)
    visits = _scan_visit_gains(log, discount).collect()
    scores = compute_ndcg(visits["gain"].to_numpy(), visits["relevant_on_offer"].to_numpy(), k)
    return by_step(log, visits.with_columns(score=scores), pl.col("score").mean())


@metric(requirement=TRUE_TASTES, of_items=True)
def utility(log: Log) -> pl.DataFrame:
    """The mean true utility of the step's purchases."""
    return by_step(log, scan_sales(log), pl.col("utility").mean())


@metric(requirement=TRUE_TASTES, of_items=True)
def total_utility(log: Log) -> pl.DataFrame:
    """The sum of the true utility of the step's purchases."""
    return by_step(log, scan_sales(log), pl.col("utility").sum())


@metric(requirement=TRUE_TASTES)
def utility_per_visit(log: Log) -> pl.DataFrame:
    """The true utility of the step's purchases per visit. A visit without one counts as 0."""
    utility_sums = aggregate_in_memory(log, scan_sales(log), pl.col("utility").sum())
    return divide_values(utility_sums, aggregate_in_memory(log, log.scan("visits"), pl.len()))


@metric(requirement=TRUE_TASTES, lower_is_better=True)
def regret(log: Log) -> pl.DataFrame:
    """The utility of the best eligible item, minus that of the visitor's best purchase."""
    best_purchases = scan_sales(log).group_by(VISIT_KEY).agg(pl.col("utility").max())
    visits = log.scan("visits").join(best_purchases, VISIT_KEY, maintain_order="left")
    return by_step(log, visits, (pl.col("best_utility") - pl.col("utility")).mean())


@metric(requirement=RATINGS, of_items=True)
def mean_rating(log: Log) -> pl.DataFrame:
    """The mean of the step's ratings."""
    return by_step(log, scan_sales(log), pl.col("rating").mean())


def _scan_visit_gains(log: Log, gain: pl.Expr) -> pl.LazyFrame:
    """Scan the visits that had a relevant eligible item, with `gain` summed over page 1's hits."""
    hits = log.scan("impressions").filter("relevant", page=1).with_columns(gain=gain)
    gains = hits.group_by(VISIT_KEY).agg(pl.col("gain").sum())
    visits = log.scan("visits").filter(pl.col("relevant_on_offer") > 0)
    visits = visits.join(gains, VISIT_KEY, "left", maintain_order="left")
    return visits.with_columns(pl.col("gain").fill_null(0))
