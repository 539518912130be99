"""The response to offers: its closed forms, reminders, browsers and the oracle."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit

import market
import strategies
from tests.market.model.choice.test_logit import load_priced_scenario, sum_metric
from tests.market.model.support import FixedUtility
from tests.support import get_metric_series


class FirstItems(strategies.Scorer):
    def score(self, history, consumers, rng):
        return -np.arange(history.n_items, dtype=float)


class BuyAgain(strategies.Scorer):
    fallback = False

    def score(self, history, consumers, rng):
        is_owned = history.matrix[consumers].toarray() > 0
        return np.where(is_owned, 1.0, np.nan)


def run_fixed_market(choice, **consumer_keys):
    """Show the items 0 to 2, with the interests 1.2, 0 and -2, to 40,000 consumers."""
    scenario = market.Scenario(
        steps=1,
        items=market.Items(count=500),
        taste=FixedUtility([1.0, 0.85, 0.6] + [0.0] * 497),
        consumers=market.Consumers(count=40_000, choice=choice, **consumer_keys),
        site=market.Site(slate=3),
    )
    return market.run(scenario, FirstItems)


def test_click_and_conversion_rates_match_closed_forms():
    choice = market.LogitChoice(
        forced=False,
        influence=0.5,
        attention=4,
        selectivity=0.8,
        position_bias=0.5,
        conversion=0.1,
        conversion_selectivity=0.5,
        displacement=0,
    )
    log = run_fixed_market(choice, basket=3)
    interest = np.array([1.2, 0, -2])
    click_rates = expit(np.log(0.5 * 3 / 4) + 0.8 * interest) / np.sqrt([1, 2, 3])
    actual = log.impressions.group_by("rank").agg(pl.mean("clicked")).sort("rank")["clicked"]
    assert actual.to_numpy() == pytest.approx(click_rates, abs=0.01)  # four standard deviations
    purchase_rates = click_rates * expit(logit(0.1) + 0.5 * interest)
    prompted = np.bincount(log.purchases.filter("prompted")["item"], minlength=3) / 40_000
    assert prompted == pytest.approx(purchase_rates, rel=0.03, abs=0.004)


def test_log_has_clicks_only_with_conversion():
    assert run_fixed_market(market.LogitChoice(forced=False)).impressions["clicked"].count() == 0


@pytest.mark.parametrize("browsing", [0, 0.5])
def test_slate_converts_browsers_at_relative_rate(browsing):
    choice = market.LogitChoice(forced=False, influence=0.2, browsing=browsing, displacement=1)
    log = run_fixed_market(choice, purchase_probability=0.5, browse_probability=1)
    prompted = log.purchases.filter("prompted").join(log.visits, ["step", "consumer"])
    ratio = len(prompted.filter(buying=False)) / len(prompted.filter(buying=True))
    assert ratio == pytest.approx(browsing, rel=0.2)
    # Each buyer's offer displaces a pick, and a browser has none.
    assert sum_metric(log, "caused_purchases") == len(prompted.filter(buying=False))


def test_shopper_accepts_at_most_basket_size():
    choice = market.LogitChoice(forced=False, influence=1, attention=0.001, displacement=0)
    log = run_fixed_market(choice)
    assert log.purchases.filter("prompted").group_by("consumer").len()["len"].max() == 1


@pytest.mark.parametrize(("discovery", "adds_sales"), [(0, True), (1, False)])
def test_reminders_add_nothing_at_discovery_1(discovery, adds_sales):
    choice = market.LogitChoice(influence=1, taste=10, discovery=discovery)
    scenario = load_priced_scenario(choice, steps=5, **{"consumers.repeats": True})
    assert market.run(scenario, BuyAgain).purchases["prompted"].any() == adds_sales
    first_step = get_metric_series(market.run(scenario, "oracle"), "caused_revenue")[0]
    assert (first_step > 1e-9) != adds_sales  # nothing is owned yet


@pytest.mark.parametrize("objective", ["revenue", "margin", "purchases"])
@pytest.mark.slow
def test_oracle_beats_oracles_of_other_objectives(objective):
    overrides = {"steps": 1, "consumers.count": 40_000, "items.margin_spread": 0.3}
    choice = market.LogitChoice(influence=1, taste=10, price_sensitivity=0.3, displacement=0.25)
    scenario = load_priced_scenario(choice, **overrides)
    totals = {
        name: sum_metric(market.run(scenario, "oracle", values={"objective": name}), objective)
        for name in ("revenue", "margin", "purchases", "precision")  # the last ranks by utility
    }
    assert max(totals, key=totals.get) == objective
