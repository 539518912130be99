"""The assignment of items to sellers, and sellers who leave or launch items."""

import numpy as np
import polars as pl
import pytest

import market
from market.measures.formulas import compute_gini
from tests.support import get_metric_series, load_small_scenario


@pytest.mark.parametrize("taste", ["vector", "category"])
def test_specialized_sellers_have_similar_items(taste):
    def measure_dispersion(*, is_specialized):
        sellers = {"count": 10, "specialised": is_specialized}
        scenario = load_small_scenario(items__count=400, taste__kind=taste, sellers=sellers)
        items = market.run(scenario).items
        assert items["seller"].n_unique() == 10
        if taste == "category":
            return items.n_unique(["seller", "category"])
        groups = items.partition_by("seller")
        return sum(np.var(group["point"].to_list(), axis=0).sum() for group in groups)

    assert measure_dispersion(is_specialized=True) < 0.7 * measure_dispersion(is_specialized=False)


def test_seller_exit_retires_items_of_sellers_below_minimum():
    dynamics = {"seller_exit": {"minimum": 10, "period": 3}}
    scenario = load_small_scenario(
        "marketplace", consumers__count=100, sellers__count=12, dynamics=dynamics
    )
    log = market.run(scenario)
    margins = market.metrics(log, "margin", by="seller", window=(1, 3))
    leaving = margins.group_by("seller").agg(pl.col("value").mean()).filter(pl.col("value") <= 10)
    assert 0 < len(leaving) < 12
    assert get_metric_series(log, "active_sellers") == [12] * 3 + [12 - len(leaving)] * 3
    expected_items = log.items.join(leaving, "seller")["item"]
    assert set(log.changes.filter(change="retired", step=3)["item"]) == set(expected_items)
    sellers = log.purchases.join(log.items, "item")["seller"].cast(int)
    expected_gini = compute_gini(np.bincount(sellers, minlength=12))
    assert get_metric_series(log, "seller_gini")[-1] == pytest.approx(expected_gini)


def test_seller_launches_select_reserved_item_nearest_to_a_purchase():
    dynamics = {"seller_launches": {"rate": 1, "reserve": 0.5}}
    scenario = load_small_scenario("marketplace", items__count=400, dynamics=dynamics)
    log = market.run(scenario, "none")
    points = np.array(log.items["point"].to_list())
    launched = log.items["launched"].fill_null(99)
    for step in range(1, 6):
        reserved = np.flatnonzero(launched > step)
        purchased = log.purchases.filter(step=step)["item"]
        distances = np.linalg.norm(points[purchased][:, None] - points[reserved], axis=2)
        assert len(reserved) == 201 - step > 10 * len(purchased)
        assert launched.index_of(step + 1) in reserved[distances.argmin(axis=1)]
    assert log.items.filter(launched=0)["seller"].n_unique() == 40


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sellers.count": 41}, "each seller needs one"),
        ({"items.stock": -1}, "items.stock must be an integer"),
        ({"dynamics.restocking": {}}, "set items.stock"),
        ({"items.stock": 5, "dynamics.restocking.threshold": 5}, "the threshold of 5, got 5"),
        ({"dynamics.seller_exit": {}}, "set sellers.count"),
        ({"dynamics.seller_launches": {}}, "set sellers.count"),
        ({"site.strategy": "fair"}, "set sellers.count"),
    ],
)
def test_invalid_supply_settings_are_rejected_before_step_1(overrides, message):
    with pytest.raises(market.InputError, match=message):
        market.Simulation(load_small_scenario(), values=overrides)
