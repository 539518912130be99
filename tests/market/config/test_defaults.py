"""The defaults of `objective` and `consumers.choice`, which depend on the market's prices."""

import pickle

import numpy as np
import pytest

import market
import strategies
from market.config.serialization import from_table, to_table
from tests.degenerate_strategies import Cheapest, MostExpensive
from tests.support import (
    SAVED_DIRECTORY,
    compute_metric_mean,
    get_metric_series,
    load_small_scenario,
)

UNPRICED_DEFAULTS = ("utility_per_visit", market.FirstChoice())
PRICED_DEFAULTS = ("revenue", market.LogitChoice())
UNPRICED_TOML = "steps = 2\n[consumers]\ncount = 9\n[items]\ncount = 9\n"


def make_scenario(price=None, objective=None, choice=None):
    items = market.Items(count=9, price=price)
    consumers = market.Consumers(count=9, choice=choice)
    return market.Scenario(steps=2, items=items, consumers=consumers, objective=objective)


def get_resolved_keys(scenario):
    return scenario.objective, scenario.consumers.choice


@pytest.mark.parametrize(("price", "expected"), [(None, UNPRICED_DEFAULTS), (5, PRICED_DEFAULTS)])
def test_constructor_resolves_defaults(price, expected):
    items = market.Items(count=9, price=price)
    scenario = market.Scenario(steps=2, items=items, consumers=market.Consumers(count=9))
    assert get_resolved_keys(scenario) == expected


def test_constructor_keeps_stated_objective():
    assert make_scenario(price=5, objective="utility").objective == "utility"


def test_price_override_equals_price_in_file(tmp_path):
    path = tmp_path / "shop.toml"
    path.write_text(UNPRICED_TOML)
    overridden = market.load_scenario(path, {"items.price": 5})
    path.write_text(UNPRICED_TOML + "price = 5\n")
    assert overridden == market.load_scenario(path)
    assert get_resolved_keys(overridden) == PRICED_DEFAULTS


def test_keys_stay_unset_through_overrides_and_pickling():
    scenario = market.load_scenario(make_scenario(), {"steps": 3, "popular.explore": 0.1})
    priced = market.load_scenario(pickle.loads(pickle.dumps(scenario)), {"items.price": 5})
    assert priced.consumers == make_scenario(price=5).consumers
    assert get_resolved_keys(priced) == PRICED_DEFAULTS
    unpriced = market.load_scenario(priced, {"items.price": None})
    assert get_resolved_keys(unpriced) == UNPRICED_DEFAULTS


@pytest.mark.parametrize(
    "scenario",
    [
        make_scenario(objective="utility_per_visit", choice=market.FirstChoice()),
        market.load_scenario(
            make_scenario(), {"objective": "utility_per_visit", "consumers.choice": "first"}
        ),
    ],
    ids=["constructor", "override"],
)
def test_stated_values_equal_to_defaults_survive_price_override(scenario):
    priced = market.load_scenario(scenario, {"items.price": 5})
    assert get_resolved_keys(priced) == UNPRICED_DEFAULTS


def test_choice_stated_in_file_survives_price_override():
    assert load_small_scenario(items__price=5).consumers.choice == market.FirstChoice()


def test_override_inside_default_choice_modifies_and_states_it():
    scenario = market.load_scenario(make_scenario(price=5), {"consumers.choice.influence": 0.5})
    unpriced = market.load_scenario(scenario, {"items.price": None})
    assert get_resolved_keys(unpriced) == ("utility_per_visit", market.LogitChoice(influence=0.5))


def test_fitted_market_resolves_defaults_from_its_dataset():
    fitted = market.load_scenario(next(SAVED_DIRECTORY.glob("*/shop.toml")))
    table = to_table(fitted)
    del table["objective"], table["consumers"]["choice"]
    scenario = from_table(table, fitted.source)
    assert scenario.items.price is None
    assert get_resolved_keys(scenario) == PRICED_DEFAULTS
    assert get_resolved_keys(market.load_scenario(scenario, {"steps": 3})) == PRICED_DEFAULTS


def test_manifest_states_resolved_defaults():
    table = market.run(make_scenario(), values={"items.price": 5}).manifest.scenario
    assert table["objective"] == "revenue"
    assert table["consumers"]["choice"] == to_table(market.LogitChoice())
    assert "unset_keys" not in table


@pytest.mark.parametrize(
    "choice",
    ["first", "weighted", {"kind": "logit", "forced": True, "influence": 0.7, "taste": 10}],
)
def test_price_alone_cannot_win_default_objective_under_forced_slate(choice):
    scenario = load_small_scenario(
        "living-shop", consumers__choice=choice, consumers__count=500, dynamics={}
    )

    def measure(strategy, metric):
        return sum(get_metric_series(market.run(scenario, strategy), metric))

    assert measure(MostExpensive, "revenue") > measure("oracle", "revenue")
    for strategy in MostExpensive, Cheapest:
        assert measure(strategy, scenario.objective) < measure("oracle", scenario.objective)


class DiscardLightBuyers(strategies.Scorer):
    """The best items for consumers with large baskets, and the worst for the others."""

    def __init__(self, world):
        self.world = world

    def score(self, history, consumers, rng):
        utility = self.world.preferences.utility(consumers[:, None], np.arange(history.n_items))
        return np.where(self.world.consumers.basket[consumers, None] > 1, utility, -utility)


@pytest.mark.parametrize("price", [None, 10])
def test_causing_churn_cannot_win_default_objective(price):
    scenario = market.Scenario(
        steps=15,
        items=market.Items(count=300, price=price),
        consumers=market.Consumers(
            count=60,
            choice=market.FirstChoice(),
            segments={"big": market.Segment(share=0.3, basket=4)},
        ),
        dynamics={"churn": market.Churn(leave=0.3)},
    )
    honest = market.run(scenario, "oracle")
    degenerate = market.run(scenario, DiscardLightBuyers(market.Simulation(scenario).world))

    def compute_gain(metric):
        return compute_metric_mean(degenerate, metric) - compute_metric_mean(honest, metric)

    assert compute_gain("utility_per_visit") > 0
    assert compute_gain(scenario.objective) < 0


def test_one_forced_segment_changes_default_objective():
    segments = {"obedient": {"share": 0.5, "choice": "first"}}
    scenario = market.load_scenario(make_scenario(price=5), {"consumers.segments": segments})
    assert scenario.objective == "utility_per_visit"


@pytest.mark.parametrize("name", market.scenarios())
def test_bundled_scenario_states_its_choice_model(name):
    scenario = market.load_scenario(name)
    assert "consumers.choice" not in scenario.unset_keys
    assert getattr(scenario.consumers.choice, "forced", True) is not None


def test_uniform_price_changes_no_purchase_in_feedback_loop():
    scenario = load_small_scenario("feedback-loop")
    unpriced = market.run(scenario).purchases
    priced = market.run(scenario, values={"items.price": 1}).purchases
    assert priced.drop("price").equals(unpriced.drop("price"))
