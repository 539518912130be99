"""The minimum share of impressions that the strategy `fair` gives each seller in a market."""

import polars as pl
import pytest

import market
from tests.support import load_small_scenario


def count_seller_impressions(strategy, n_consumers, window=None):
    scenario = load_small_scenario(
        "marketplace",
        steps=60,
        consumers__count=n_consumers,
        items__count=300,
        items__stock=None,
        dynamics={},
    )
    log = market.run(scenario, strategy)
    impressions = market.metrics(log, "impressions", by="seller", window=window)
    return impressions.group_by("seller").agg(pl.col("value").sum())["value"]


@pytest.mark.parametrize(("base", "n_consumers"), [("popular", 200), ("mf", 200), ("popular", 6)])
def test_fair_gives_every_seller_the_floor(base, n_consumers):
    def measure_min_share(strategy):
        counts = count_seller_impressions(strategy, n_consumers, window=(5, None))
        return (counts.min() + 2) / counts.mean()  # a deficit of two impressions may remain

    assert measure_min_share(base) < 0.8 <= measure_min_share(f"fair,base={base},floor=0.8")


def test_fair_compensates_for_positions_lost_to_exploration():
    counts = count_seller_impressions("fair,base=popular,floor=0.8,explore=0.1", n_consumers=300)
    assert counts.min() / counts.mean() > 0.78


def test_fair_with_zero_floor_equals_base():
    scenario = load_small_scenario("marketplace")
    fair_log = market.run(scenario, "fair,floor=0")
    assert fair_log.impressions.equals(market.run(scenario, "mf").impressions)
