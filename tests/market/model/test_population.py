"""The consumers' segments, visit rates and basket sizes, against their scenario keys."""

import numpy as np
import polars as pl
import pytest

import market
from tests.support import get_metric_series, load_small_scenario


def test_visit_rates_follow_segment_probabilities():
    scenario = load_small_scenario(
        "umeda2009-4", consumers__count=2000, consumers__browse_probability=0.5
    )
    log = market.run(scenario, "random")
    segment_sizes = dict(log.consumers["segment"].value_counts().rows())
    assert segment_sizes == {"frequent": 400, "occasional": 1600}
    visits = log.visits.join(log.consumers, "consumer")
    counts = visits.group_by("segment").agg(pl.len(), pl.col("buying").sum()).sort("segment")
    frequent, occasional = counts.drop("segment").to_numpy() / scenario.steps
    assert frequent / 400 == pytest.approx([0.9, 0.8], abs=0.025)
    assert occasional / 1600 == pytest.approx([0.6, 0.2], abs=0.015)


def test_ids_are_uncorrelated_with_segment_and_category():
    log = market.run("umeda2009-4", "random", values={"steps": 1})
    assert log.items["category"].value_counts()["count"].to_list() == [200] * 10
    assert abs(np.corrcoef(log.items["item"], log.items["category"].cast(int))[0, 1]) < 0.1
    is_frequent = log.consumers["segment"] == "frequent"
    assert abs(np.corrcoef(log.consumers["consumer"], is_frequent)[0, 1]) < 0.1


def test_only_newcomers_add_ratings_in_newcomers_scenario():
    log = market.run(load_small_scenario("yamashita2009-newcomers"))
    assert get_metric_series(log, "ratings", "other") == [10 * 8] * 6
    assert get_metric_series(log, "ratings", "newcomers") == [20, 40, 60, 80, 100, 120]


def test_segment_visits_from_its_joining_step():
    log = market.run(load_small_scenario(consumers__segments__late={"count": 10, "joins": 4}))
    assert log.visits.group_by("step").len().sort("step")["len"].to_list() == [20] * 3 + [30] * 3


def test_mean_basket_size_equals_basket():
    scenario = load_small_scenario(
        "umeda2009-2", consumers__count=2000, items__count=500, consumers__basket=3
    )
    log = market.run(scenario)
    assert len(log.purchases) / len(log.visits) == pytest.approx(3, abs=0.1)
