import polars as pl

import market


@market.metric(lower_is_better=True)
def top_seller_share(log):
    """The share of a step's purchases that went to its best-selling item."""
    share = pl.col("item").unique_counts().max() / pl.len()
    return market.by_step(log, log.scan("purchases"), share)
