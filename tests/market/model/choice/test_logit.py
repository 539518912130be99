"""Offers under logit choice: displacement, substitution, and no gain from degenerate slates."""

import numpy as np
import polars as pl
import pytest

import market
import strategies
from tests.degenerate_strategies import DEGENERATE_STRATEGIES, Cheapest
from tests.market.model.support import FixedUtility
from tests.support import get_metric_series


def load_priced_scenario(choice, **overrides):
    scenario = market.Scenario(
        steps=25,
        items=market.Items(count=400, price=20, price_spread=0.8),
        taste=market.VectorTaste(ratings=False),
        consumers=market.Consumers(count=1200, purchase_probability=0.5, choice=choice),
    )
    return market.load_scenario(scenario, overrides)


def sum_metric(log, metric):
    return sum(get_metric_series(log, metric))


SCENARIO_FACTORIES = {
    "storefront": lambda: market.load_scenario("storefront", {"steps": 30, "items.count": 400}),
    "marketplace": lambda: market.load_scenario("marketplace", {"steps": 40}),
    "logit": lambda: load_priced_scenario(market.LogitChoice(taste=10)),
    "clicks": lambda: load_priced_scenario(market.ClickChoice()),
}


@pytest.mark.parametrize("name", SCENARIO_FACTORIES)
@pytest.mark.slow
def test_degenerate_strategies_lose_and_most_credited_revenue_is_displaced(name):
    scenario = SCENARIO_FACTORIES[name]()
    log = market.run(scenario, "mf")
    assert 0 < sum_metric(log, "caused_revenue") < sum_metric(log, "credited_revenue") / 2
    mf_revenue = sum_metric(log, "revenue")
    for strategy in DEGENERATE_STRATEGIES:
        assert sum_metric(market.run(scenario, strategy), "revenue") < mf_revenue, strategy.__name__


@pytest.mark.slow
def test_under_churn_degenerate_strategies_lose_and_random_retains_like_no_slate():
    candidates = ["mf", "popular", "none", "random", *DEGENERATE_STRATEGIES]
    logs = {strategy: market.run("living-shop", strategy) for strategy in candidates}
    ranking = sorted(logs, key=lambda strategy: -sum_metric(logs[strategy], "revenue"))
    assert ranking[0] == "mf"
    assert set(ranking[1:3]) == {"popular", Cheapest}  # the best sellers here are the cheap items
    baseline = get_metric_series(logs["none"], "retention")[-1]
    assert get_metric_series(logs["random"], "retention")[-1] == pytest.approx(baseline, abs=0.02)


@pytest.mark.parametrize("choice", [market.LogitChoice(influence=1), market.ClickChoice()])
def test_logged_counterfactual_equals_run_without_slate(choice):
    overrides = {"steps": 3, "consumers.repeats": True, "consumers.basket": 3}
    scenario = load_priced_scenario(choice, **overrides)
    log = market.run(scenario, "oracle")
    baseline = market.run(scenario, "none")
    for metric in "purchases", "revenue":
        gain = np.subtract(get_metric_series(log, metric), get_metric_series(baseline, metric))
        assert get_metric_series(log, f"caused_{metric}") == pytest.approx(gain)
    assert gain.min() > 0
    join_keys = ["step", "consumer", "item"]
    additional = log.purchases.join(baseline.purchases, join_keys, "anti", maintain_order="left")
    assert log.purchases.filter("prompted").equals(additional)


def test_random_offers_sell_mostly_relevant_items():
    log = market.run(load_priced_scenario(market.LogitChoice(influence=1), steps=5), "random")
    sold = log.purchases.filter("prompted").join(log.impressions, ["step", "consumer", "item"])
    assert len(sold) > 50
    assert sold["relevant"].mean() > 1.5 * log.impressions["relevant"].mean()


@pytest.mark.parametrize("displacement", [0.25, 0.75])
@pytest.mark.slow
def test_offers_add_undisplaced_share_of_their_cost(displacement):
    def measure_caused_revenue(share):
        choice = market.LogitChoice(influence=1, displacement=share)
        overrides = {"steps": 2, "consumers.count": 20_000, "consumers.repeats": True}
        log = market.run(load_priced_scenario(choice, **overrides), "oracle")
        return sum_metric(log, "caused_revenue")

    ratio = measure_caused_revenue(displacement) / measure_caused_revenue(0)
    assert ratio == pytest.approx(1 - displacement, abs=0.04)


@pytest.mark.parametrize(("retired_item", "demand_share"), [(0, 0.8), (1, 0.05)])
def test_retirement_loses_unsubstituted_demand(retired_item, demand_share):
    scenario = market.Scenario(
        steps=2,
        items=market.Items(count=5, price=3),
        taste=FixedUtility([np.log(16), 0, 0, 0, 0]),  # item 0 has 16 / 20 of the demand
        consumers=market.Consumers(
            count=20_000, repeats=True, choice=market.LogitChoice(substitution=0.25)
        ),
        dynamics={"retire": lambda world, outcome, draws: world.retire([retired_item])},
    )
    log = market.run(scenario, strategies.create("none"))
    lost_sales = get_metric_series(log, "lost_sales")
    expected = [0, 20_000 * 0.75 * demand_share]
    assert lost_sales == pytest.approx(expected, abs=280)  # four standard deviations
    assert get_metric_series(log, "purchases") == [20_000 - count for count in lost_sales]
    assert log.purchases.filter(pl.col("step") == 2, item=retired_item).is_empty()


@pytest.mark.parametrize(("launch_rate", "n_on_sale"), [(5, 50), (3, 32)])
def test_launches_offset_demand_lost_to_retirements(launch_rate, n_on_sale):
    dynamics = {"launches": {"rate": launch_rate}, "retirements": {"rate": 5}}
    overrides = {"steps": 10, "items.count": 50 + 9 * launch_rate, "items.price_spread": 0}
    scenario = load_priced_scenario(market.LogitChoice(taste=0), dynamics=dynamics, **overrides)
    log = market.run(scenario, "none", values={"consumers.repeats": True})
    lost_share = get_metric_series(log, "lost_sales")[-1] / get_metric_series(log, "visits")[-1]
    assert lost_share == pytest.approx(0.5 * (1 - n_on_sale / 50), rel=0.25)
