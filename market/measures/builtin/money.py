"""Metrics of sales and revenue, and of their attribution to the slate."""

import polars as pl

from market.log.reader import Log
from market.log.schema import VISIT_KEY
from market.measures.aggregation import REVENUE, by_step, scan_sales
from market.measures.base import SLATES, LogRequirement, has_values, is_simulated, metric

PRICES = LogRequirement(
    "prices", lambda log: has_values(log, "items", "price") or has_values(log, "purchases", "price")
)
PRICES_AND_SLATES = LogRequirement(
    "prices and slates", lambda log: SLATES.is_met(log) and PRICES.is_met(log)
)
MARGINS = LogRequirement.from_column("margins", "items", "margin")
LOST_SALES = LogRequirement.from_column("record of lost sales", "visits", "lost_sales")
COUNTERFACTUAL_PURCHASES = LogRequirement.from_column(
    "record of demand without the slate", "visits", "purchases_without_slate"
)
COUNTERFACTUAL_REVENUE = LogRequirement.from_column(
    "record of revenue without the slate", "visits", "revenue_without_slate"
)

_IS_CREDITED = pl.col("source") == "recommended"


@metric(requirement=PRICES, of_items=True)
def revenue(log: Log) -> pl.DataFrame:
    """The revenue of the step's purchases."""
    return _sum_by_step(log, scan_sales(log), REVENUE)


@metric(requirement=MARGINS, of_items=True)
def margin(log: Log) -> pl.DataFrame:
    """The margin on the step's purchases."""
    unit_margin = pl.lit(log.items["margin"]).gather(pl.col("item"))
    # A discount reduces the margin. An imported history has no list price to measure one from.
    if is_simulated(log):
        list_price = pl.lit(log.items["price"]).gather(pl.col("item"))
        unit_margin -= (list_price - pl.col("price")).fill_null(0)
    return _sum_by_step(log, scan_sales(log), unit_margin * pl.col("quantity"))


@metric(of_items=True)
def units(log: Log) -> pl.DataFrame:
    """The number of units sold in the step."""
    return _sum_by_step(log, scan_sales(log), pl.col("quantity"))


@metric(requirement=LOST_SALES, lower_is_better=True)
def lost_sales(log: Log) -> pl.DataFrame:
    """The number of purchases lost in the step because the item was sold out or retired."""
    return _sum_by_step(log, log.scan("visits"), pl.col("lost_sales"))


@metric(requirement=SLATES, of_items=True)
def credited_purchases(log: Log) -> pl.DataFrame:
    """The step's purchases of items that were on a slate, whether or not it caused them."""
    return _sum_by_step(log, scan_sales(log), _IS_CREDITED)


@metric(requirement=PRICES_AND_SLATES, of_items=True)
def credited_revenue(log: Log) -> pl.DataFrame:
    """The step's revenue from items that were on a slate, whether or not it caused the sale."""
    return _sum_by_step(log, scan_sales(log), pl.when(_IS_CREDITED).then(REVENUE).otherwise(0))


@metric(requirement=COUNTERFACTUAL_PURCHASES)
def caused_purchases(log: Log) -> pl.DataFrame:
    """The step's purchases, minus those that the same visits would have made with no slate."""
    return _subtract_counterfactual(log, pl.lit(1.0), "purchases_without_slate")


@metric(requirement=COUNTERFACTUAL_REVENUE)
def caused_revenue(log: Log) -> pl.DataFrame:
    """The step's revenue, minus that of the same visits with no slate."""
    return _subtract_counterfactual(log, REVENUE, "revenue_without_slate")


def _sum_by_step(log: Log, rows: pl.LazyFrame, amount: pl.Expr) -> pl.DataFrame:
    return by_step(log, rows.with_columns(amount=amount), pl.col("amount").sum())


def _subtract_counterfactual(log: Log, amount: pl.Expr, visit_column: str) -> pl.DataFrame:
    """Sum `amount` over the purchases that have a counterfactual, minus the visits' column."""
    purchases = scan_sales(log).filter(pl.col("prompted").is_not_null())
    actual = purchases.select(*VISIT_KEY, amount=amount)
    counterfactual = log.scan("visits").select(
        *VISIT_KEY, amount=-pl.col(visit_column).cast(pl.Float64)
    )
    return by_step(log, pl.concat([actual, counterfactual]), pl.col("amount").sum())
