"""Revenue in a fitted market: its baseline, the gains of strategies, and studies of them."""

import re
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import market
from market.log.schema import ALL_SEGMENTS
from tests.degenerate_strategies import DEGENERATE_STRATEGIES, MostExpensive
from tests.market.fitting.histories import START
from tests.support import get_metric_series

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Five groups of consumers with different bestsellers. Ten expensive items seldom sell."""
    rng = np.random.default_rng(0)
    items = np.arange(300)
    is_expensive = items >= 290
    price = np.round(rng.lognormal(1.5, 0.5, 300) * np.where(is_expensive, 40, 1), 2)
    rows = []
    for day in range(70):
        for customer in rng.choice(400, 40, replace=False):
            group_odds = np.where(items % 5 == customer % 5, 10, 1)
            odds = group_odds / (items + 10) / np.where(is_expensive, 10, 1)
            for item in rng.choice(300, 6, replace=False, p=odds / odds.sum()):
                rows.append((customer, item, START + timedelta(day), price[item]))
    orders = pl.DataFrame(rows, ["customer", "item", "date", "price"], orient="row")
    return market.import_history(orders, tmp_path_factory.mktemp("revenue") / "history")


@pytest.fixture(scope="module")
def scenario(history):
    return market.fit(history)


@pytest.fixture(scope="module")
def influence_scenario(scenario):
    """A short run whose only uncertain parameter is `influence`."""
    sensitivity = {"consumers.choice.influence": [0.1, 1.0]}
    return market.load_scenario(scenario, {"steps": 3, "sensitivity": sensitivity})


def simulate_revenue(scenario, strategy, seeds=(0, 1), overrides=None):
    logs = (market.run(scenario, strategy, seed, values=overrides) for seed in seeds)
    return sum(sum(get_metric_series(log, "revenue")) for log in logs)


def test_degenerate_strategies_gain_under_half_as_much_as_popular(scenario):
    baseline = simulate_revenue(scenario, "none")
    gains = [simulate_revenue(scenario, strategy) / baseline - 1 for strategy in ("popular", "mf")]
    assert min(gains) > 0.005
    assert max(gains) < 0.1
    for strategy in DEGENERATE_STRATEGIES:
        gain = simulate_revenue(scenario, strategy) / baseline - 1
        assert gain < min(gains) / 2, strategy.__name__


def test_assumed_parameters_do_not_change_revenue_without_slate(scenario):
    choice = {"price_sensitivity": 4, "nothing": 0, "search": 0.3, "influence": 1, "attention": 1}
    choice |= {"discovery": 1, "displacement": 0, "substitution": 0, "position_bias": 3}
    overrides = {f"consumers.choice.{key}": value for key, value in choice.items()}
    overrides["taste.relevant_share"] = 0.5
    expected = simulate_revenue(scenario, "none")
    assert simulate_revenue(scenario, "none", overrides=overrides) == pytest.approx(expected)


def test_retiring_bestsellers_loses_sales(scenario):
    def retire_bestsellers(world, outcome, draws):
        if outcome.step == 1:
            world.retire(world.items.sold > np.median(world.items.sold))

    log = market.run(scenario, "none", values={"dynamics": {"cut": retire_bestsellers}})
    purchases = sum(get_metric_series(log, "purchases"))
    lost_sales = sum(get_metric_series(log, "lost_sales"))
    baseline = sum(get_metric_series(market.run(scenario, "none"), "purchases"))
    assert 0.5 < purchases / baseline < 0.7
    assert purchases + lost_sales == pytest.approx(baseline, rel=0.01)


def test_lift_is_reproduced_on_other_seeds(history):
    scenario = market.fit(history, lift="popular=6%")
    baseline = simulate_revenue(scenario, "none", seeds=range(6))
    gain = simulate_revenue(scenario, "popular", seeds=range(6)) / baseline - 1
    assert gain == pytest.approx(0.06, rel=0.2)
    assert "consumers.choice.influence" not in scenario.sensitivity


@pytest.mark.parametrize(
    "lift",
    ["popular", "popular=2", "popular=-0.1", "=0.1", "populr=0.1", {"popular": 0.1, "mf": 0.1}],
)
def test_invalid_lift_is_rejected_before_reading_history(lift):
    with pytest.raises(market.InputError, match="lift"):
        market.fit("no such history", lift=lift)


def test_study_reports_revenue_and_dates_but_not_assumed_margin(scenario):
    study = market.compare(
        scenario, ["random", "mf"], seeds=3, sensitivity=False, jobs=1, values={"steps": 14}
    )
    gain_line, assumptions_line, *_ = study.verdict.splitlines()
    assert "From 11 March 2024 to 24 March 2024, mf brings" in gain_line
    assert "than no slate" in gain_line
    assert "influence = 0.4" in assumptions_line
    assert "discovery = 0.5" in assumptions_line
    assert "caused_revenue" in study.summary["metric"]
    assert "margin" not in study.summary["metric"]


def test_study_of_one_strategy_varies_assumptions(influence_scenario, tmp_path):
    study = market.compare(influence_scenario, "popular", seeds=2, jobs=1, out=tmp_path)
    assert "over no slate" in study.verdict.splitlines()[0]
    assert "draws these assumptions: influence (0.1 to 1)" in study.verdict
    assert study.summary.filter(metric="revenue", segment=ALL_SEGMENTS).height == 2
    assert "by assumption" in (tmp_path / "report.html").read_text()


def test_study_of_promotion_varies_assumptions(influence_scenario):
    study = market.compare(
        influence_scenario,
        "none",
        values={"dynamics.promotion.share": 0.5},
        vary={"dynamics.promotion.discount": [0, 0.5]},
        seeds=3,
        jobs=1,
    )
    assert re.search(r"being best is \d+% for \S+discount=", study.verdict)


def test_revenue_study_warns_first_if_consumers_cannot_decline():
    overrides = {"steps": 3, "items.price": 5, "items.price_spread": 1, "objective": "revenue"}
    study = market.compare(
        "yamashita2009", ["random", MostExpensive], seeds=2, jobs=1, values=overrides
    )
    assert study.verdict.startswith("The choice model forces a purchase from the slate and")
