"""A log's visits split by placement, for the breakdown in which placement n is step n."""

import polars as pl

from market.log.reader import Log
from market.log.schema import PLACEMENTS, VISIT_ITEM_KEY, VISIT_KEY
from market.measures.aggregation import REVENUE, LogView, Window, match_impressions

# The prefix of the columns of `visits` that each metric reads, and the amount of a purchase.
CAUSED_METRICS = {
    "caused_revenue": ("revenue", REVENUE),
    "caused_purchases": ("purchases", pl.lit(1.0)),
}
PLACEMENT_STEP = pl.col("placement").replace_strict(PLACEMENTS, range(1, len(PLACEMENTS) + 1))


def scan_pages(log: Log, window: Window) -> pl.LazyFrame:
    """Return the visits in `window` once for each placement, with its number of `pages`."""
    carts = pl.col("reached_cart").fill_null(False).cast(pl.Int32)
    page_counts = [pl.lit(1, pl.Int32), pl.col("pages") - 1 - carts, carts]
    return _stack_placements(log.scan("visits").filter(window.predicate), "pages", page_counts)


def build_caused_view(log: Log, metric_name: str, window: Window) -> LogView:
    """Return a view on which a metric of `CAUSED_METRICS` gives each placement's part of it.

    A placement's part is what it adds to those before it in the visit, so the parts sum to the
    whole. Where the log cannot separate the home page from product pages, they share their part in
    proportion to the purchases that each prompted.
    """
    prefix, amount = CAUSED_METRICS[metric_name]
    visits = log.scan("visits").filter(window.predicate)
    impressions = match_impressions(
        log.scan("impressions").filter(window.predicate), log.scan("purchases").filter("prompted")
    )
    in_cart = (pl.col("reached_cart") & (pl.col("page") == pl.col("pages"))).fill_null(False)
    is_prompted = pl.col("placement").is_not_null() & ~in_cart
    totals = (
        log.scan("purchases")
        .join(visits.select(*VISIT_KEY, "reached_cart", "pages"), VISIT_KEY)
        .join(impressions.select(*VISIT_ITEM_KEY, "placement"), VISIT_ITEM_KEY, "left")
        .with_columns(amount=amount)
        .group_by(VISIT_KEY)
        .agg(
            total=pl.col("amount").sum(),
            cart=pl.col("amount").filter(in_cart).sum(),
            prompted=pl.col("amount").filter(is_prompted).sum(),
            product=pl.col("amount").filter(is_prompted, pl.col("placement") == "product").sum(),
        )
    )
    visits = visits.join(totals, VISIT_KEY, "left", maintain_order="left")
    visits = visits.with_columns(pl.col("total", "cart", "prompted", "product").fill_null(0))

    column = f"{prefix}_without_slate"
    without_slate = pl.col(column).cast(pl.Float64)
    before_cart = pl.col("total") - pl.col("cart") - without_slate
    product_share = (pl.col("product") / pl.col("prompted")).fill_nan(0)
    exact_home = pl.col(f"{prefix}_with_home_slate") - without_slate
    home = pl.coalesce(exact_home, before_cart * (1 - product_share))
    parts = [home, before_cart - home, pl.when(without_slate.is_not_null()).then("cart")]
    # With no purchases in the view, the metric is the negative of this column.
    tables = {
        "visits": _stack_placements(visits, column, [-part for part in parts]),
        "purchases": log.scan("purchases").clear(),
    }
    return LogView(log, tables, last_step=len(PLACEMENTS), original=log)


def _stack_placements(visits: pl.LazyFrame, column: str, values: list[pl.Expr]) -> pl.LazyFrame:
    return pl.concat(
        visits.with_columns(value.alias(column), step=pl.lit(step, pl.Int32))
        for step, value in enumerate(values, 1)
    )
