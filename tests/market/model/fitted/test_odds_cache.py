"""A fitted market's cached odds, against those that its utility and appeal define."""

import pickle

import numpy as np
import pytest
from scipy import special

import market
from market.model.preferences import odds
from tests.market.fitting.histories import fit_loyal_shop, fit_simulated_market
from tests.market.fitting.test_follow_ups import fit_planted_history
from tests.support import assert_same_events

SCENARIOS = {
    "repeats": lambda: fit_loyal_shop().scenario,
    "follow-ups": lambda: fit_planted_history()[1],
    "ratings": lambda: fit_simulated_market(rated=True).scenario,
}
DRIFT = {"dynamics": {"drift": {"kind": "drift"}}}


@pytest.mark.parametrize("overrides", [{}, {"taste.model": "neighbors"}, DRIFT])
@pytest.mark.parametrize("name", SCENARIOS)
def test_cached_odds_give_logit_probabilities_at_every_step(name, overrides):
    simulation = market.Simulation(SCENARIOS[name](), "popular", values={"steps": 5} | overrides)
    world = simulation.world
    consumers = np.arange(world.n_consumers)
    pairs = consumers[:, None], np.arange(world.n_items)[None, :]
    stated_taste = simulation.scenario.consumers.choice.taste
    for step, taste in enumerate([stated_taste] * 4 + [1.5], start=1):
        simulation.run(until=step)
        utility = world.preferences.utility(*pairs)
        values = taste * utility + world.preferences.appeal(*pairs)
        cached = world.preferences.get_cached_odds(consumers, taste)
        probabilities = cached.odds / cached.odds.sum(axis=1, keepdims=True)
        np.testing.assert_allclose(probabilities, special.softmax(values, axis=1), rtol=1e-5)
        np.testing.assert_allclose(
            np.log(cached.odds) + cached.log_scale[:, None], values, atol=1e-5
        )
        np.testing.assert_allclose(cached.max_utility, utility.max(axis=1))


@pytest.mark.parametrize("max_cells", [0, 2000])
def test_events_do_not_depend_on_cache_capacity(monkeypatch, max_cells):
    scenario = SCENARIOS["follow-ups"]()
    expected = market.run(scenario, "popular")
    monkeypatch.setattr(odds, "MAX_CACHED_CELLS", max_cells)
    assert_same_events(market.run(scenario, "popular"), expected)


def test_odds_beyond_single_precision_stay_exact():
    utility = np.array([[0.0, 0.01], [0.0, 0.5], [0.02, 0.0]])

    def compute_odds(consumers, taste):
        return odds.ConsumerOdds.from_values(taste, utility[consumers], 0.0)

    cache = odds.OddsCache(n_consumers=3, n_items=2)
    cache.get_odds(np.array([0, 1]), 1000.0, compute_odds)
    actual = cache.get_odds(np.arange(3), 1000.0, compute_odds)
    np.testing.assert_allclose(np.log(actual.odds), [[-10, 0], [-500, 0], [0, -20]], atol=1e-6)


def test_cache_computes_each_row_once_and_is_pickled_empty():
    computed = []

    def compute_odds(consumers, taste):
        computed.extend(consumers)
        return odds.ConsumerOdds.from_values(taste, np.ones((len(consumers), 1000)), 0.0)

    cache = odds.OddsCache(n_consumers=4, n_items=1000)
    cache.get_odds(np.array([0, 2]), 1.0, compute_odds)
    cache.invalidate(np.array([2]))
    cache.get_odds(np.array([0, 2, 3]), 1.0, compute_odds)
    cache.get_odds(np.array([3, 0]), 1.0, compute_odds)
    assert computed == [0, 2, 2, 3]
    assert len(pickle.dumps(cache)) < 1000
