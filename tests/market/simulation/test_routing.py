"""Which strategy serves each request, and which history it receives."""

import numpy as np
import polars as pl
import pytest

import market
from strategies import Random, Schedule
from tests.support import load_small_scenario


def make_spy(calls):
    """Return a strategy class that appends its `(history, consumers)` arguments to `calls`."""

    class Spy(Random):
        def score(self, history, consumers, rng):
            calls.append((history, consumers))
            return super().score(history, consumers, rng)

    return Spy


def test_switch_on_total_rating_count():
    log = market.run(load_small_scenario(), "random+popular@ratings=61")
    assert log.switches.select("step", "strategy").rows() == [(1, "random"), (4, "popular")]


def test_switch_on_rating_count_per_consumer():
    scenario = load_small_scenario(consumers__purchase_probability=0.5)
    log = market.run(scenario, "random+popular@own=2")
    visits = log.visits.with_columns(rating_count=pl.int_range(pl.len()).over("consumer"))
    assert ((visits["rating_count"] >= 2) == (visits["strategy"] == "popular")).all()
    assert set(visits.filter(step=4)["strategy"]) == {"random", "popular"}


def test_refresh_delays_history_but_not_eligibility():
    calls = []
    log = market.run(load_small_scenario(steps=7), Schedule.of(make_spy(calls), refresh=3))
    assert [len(history) for history, _ in calls] == [0, 0, 0, 90, 90, 90, 180]
    assert log.purchases.select("consumer", "item").n_unique() == 210


@pytest.mark.parametrize(("history_mode", "expected_length"), [("shared", 60), ("separate", 39)])
def test_arms_receive_shared_or_separate_history(history_mode, expected_length):
    arms = {"A": {"strategy": "popular"}, "B": {"strategy": "random", "share": 0.3}}
    scenario = load_small_scenario(
        steps=2, consumers__prior_ratings=1, site__arms=arms, site__history=history_mode
    )
    calls = []
    log = market.run(scenario, {"B": make_spy(calls)})
    history, consumers = calls[-1]
    assert len(history) == expected_length
    assert consumers.tolist() == log.consumers.filter(arm="B")["consumer"].to_list()
    assert set(log.visits.select("arm", "strategy").rows()) == {("A", "popular"), ("B", "Spy")}


def test_history_has_categories_only_if_public():
    calls = []
    for is_public in False, True:
        scenario = load_small_scenario("umeda2009-1", steps=1, items__public_categories=is_public)
        market.run(scenario, make_spy(calls))
    assert [set(history.attributes) - {"launched"} for history, _ in calls] == [set(), {"category"}]


def test_history_has_only_past_launches():
    calls = []
    scenario = load_small_scenario(steps=4, dynamics={"launches": {"at": [2, 4], "count": 3}})
    launched = market.run(scenario, make_spy(calls)).items["launched"].to_numpy()
    assert len(calls) == 4
    for step, (history, _) in enumerate(calls, 1):
        expected = np.where(launched <= step, launched, np.nan)
        np.testing.assert_array_equal(history.attributes["launched"], expected)
