"""Measuring how much of a strategy's slates the site's fallback made."""

import polars as pl

from market.log.reader import Log
from market.measures.aggregation import aggregate_streaming
from market.measures.base import SLATES, metric


@metric(requirement=SLATES, lower_is_better=True, of_items=True)
def placement_fallback_share(log: Log) -> pl.DataFrame:
    """The share of the step's impressions at `site.placement` that the site's fallback filled."""
    placement = log.manifest.scenario["site"].get("placement", "home")
    impressions = log.scan("impressions").filter(placement=placement)
    return aggregate_streaming(log, impressions, pl.col("fallback").mean())
