"""The item and consumer features that a simulation gives to strategies."""

import numpy as np
import pytest

import market
from strategies import InputError
from tests.support import load_small_scenario


def test_features_are_true_points_plus_noise_and_change_no_event():
    scenario = load_small_scenario(items__count=2000, consumers__count=2000, steps=1)
    overrides = {"items.feature_noise": 0.5, "consumers.feature_noise": 2}
    simulation = market.Simulation(scenario, "random", values=overrides)
    history = simulation.history
    preferences = simulation.world.preferences
    for features, points, noise in (
        (history.item_features, preferences.item_points, 0.5),
        (history.consumer_features, preferences.consumer_points, 2),
    ):
        assert (features - points).std() / points.std() == pytest.approx(noise, rel=0.03)
    baseline = market.Simulation(scenario, "random")
    assert baseline.history.item_features is baseline.history.consumer_features is None
    assert baseline.run().purchases.equals(simulation.run().purchases)


def test_noiseless_category_features_multiply_to_utility():
    scenario = load_small_scenario(
        "umeda2009-2", items__feature_noise=0, consumers__feature_noise=0
    )
    simulation = market.Simulation(scenario)
    history = simulation.history
    utility = simulation.world.preferences.utility(np.arange(30)[:, None], np.arange(40))
    assert np.array_equal(history.consumer_features @ history.item_features.T, utility)


def test_custom_taste_supplies_features():
    class SizeTaste(market.Preferences):
        item_features = np.arange(40.0)[:, None]

        def draw(self, n_consumers, n_items, draws):
            return self

        def utility(self, consumers, items):
            return np.cos(consumers - items)

    history = market.Simulation(load_small_scenario(taste=SizeTaste())).history
    assert np.array_equal(history.item_features, SizeTaste.item_features)
    with pytest.raises(InputError, match="has no consumer features"):
        market.Simulation(load_small_scenario(taste=SizeTaste(), consumers__feature_noise=1))
    with pytest.raises(InputError, match="with 9 rows"):
        market.Simulation(load_small_scenario(taste=SizeTaste(), items__count=9))


@pytest.mark.parametrize(("name", "key"), [("content", "items"), ("linucb", "consumers")])
def test_feature_based_strategy_rejects_market_without_features(name, key):
    with pytest.raises(InputError, match=f"{key}.feature_noise"):
        market.Simulation(load_small_scenario(), name)
