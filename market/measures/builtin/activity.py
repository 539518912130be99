"""Metrics of site activity: counts and shares of visits, impressions, clicks and purchases."""

import polars as pl

from market.log.reader import Log
from market.measures.aggregation import (
    accumulate_values,
    aggregate_streaming,
    by_step,
    count_rows,
    scan_sales,
)
from market.measures.base import SLATES, LogRequirement, has_values, metric

CLICKS = LogRequirement(
    "clicks", lambda log: log.manifest.has_clicks or has_values(log, "impressions", "clicked")
)


@metric()
def visits(log: Log) -> pl.DataFrame:
    """The number of visits in the step."""
    return count_rows(log, log.scan("visits"))


@metric(requirement=SLATES)
def pages(log: Log) -> pl.DataFrame:
    """The number of page views in the step."""
    return by_step(log, log.scan("visits"), pl.col("pages").sum())


@metric(requirement=SLATES, of_items=True)
def impressions(log: Log) -> pl.DataFrame:
    """The number of items shown in the step."""
    return count_rows(log, log.scan("impressions"))


@metric(requirement=SLATES, lower_is_better=True, of_items=True)
def fallback_share(log: Log) -> pl.DataFrame:
    """The share of the step's impressions that the site's fallback filled."""
    return aggregate_streaming(log, log.scan("impressions"), pl.col("fallback").mean())


@metric(requirement=CLICKS, of_items=True)
def clicks(log: Log) -> pl.DataFrame:
    """The number of items clicked in the step."""
    return count_rows(log, log.scan("impressions").filter("clicked"))


@metric(requirement=CLICKS, of_items=True)
def ctr(log: Log) -> pl.DataFrame:
    """The click-through rate: the share of the step's impressions that were clicked."""
    return aggregate_streaming(log, log.scan("impressions"), pl.col("clicked").mean())


@metric(of_items=True)
def purchases(log: Log) -> pl.DataFrame:
    """The number of items purchased in the step."""
    return count_rows(log, scan_sales(log))


@metric(requirement=SLATES, of_items=True)
def slate_share(log: Log) -> pl.DataFrame:
    """The share of the step's purchases that were on the buyer's slate."""
    return by_step(log, scan_sales(log), (pl.col("source") == "recommended").mean())


@metric(running=True)
def ratings(log: Log) -> pl.DataFrame:
    """The number of ratings or purchases so far, including those from before step 1."""
    return accumulate_values(log, count_rows(log, log.scan("purchases")))
