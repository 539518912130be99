"""Intents and follow-up purchases, against values derived by hand."""

import pickle

import numpy as np
import polars as pl
import pytest

import market
from tests.market.fitting.histories import fit_loyal_shop
from tests.market.model.support import ScriptedSlates, load_fixed_scenario
from tests.support import assert_same_events, load_small_scenario

CHOICES = {
    "offers": {"kind": "logit", "taste": 10.0},
    "forced": {"kind": "logit", "taste": 10.0, "forced": True},
    "clicks": {"kind": "clicks"},
}


def record_intents(scenario, strategy=None):
    """Return the intents of shape `(steps + 1, n_consumers)`, and the finished simulation."""
    simulation = market.Simulation(scenario, strategy)
    intents = [simulation.world.preferences.intents.copy()]
    for step in range(1, scenario.steps + 1):
        simulation.run(until=step)
        intents.append(simulation.world.preferences.intents.copy())
    return np.array(intents), simulation


def test_utility_is_mixture_of_taste_and_intent():
    scenario = load_fixed_scenario([0.2, 0.6], dynamics__intent={"strength": 0.25})
    preferences = market.Simulation(scenario).world.preferences
    preferences.intents[:2] = [0, 1]
    utility = preferences.utility(np.arange(2)[:, None], np.arange(2)[None, :])
    assert utility == pytest.approx(np.array([[0.4, 0.45], [0.15, 0.7]]))


def test_sampled_intent_is_favorite_of_five_items():
    scenario = load_fixed_scenario([0, 1, 0, 0], consumers__count=4000, dynamics__intent={})
    intents = market.Simulation(scenario).world.preferences.intents
    assert np.mean(intents == 1) == pytest.approx(1 - 0.75**5, abs=0.025)


@pytest.mark.parametrize("duration", [1, 4])
def test_intent_expires_by_visits_and_not_by_steps(duration):
    scenario = load_fixed_scenario(
        np.ones(100),
        steps=10,
        consumers__count=600,
        consumers__purchase_probability=0.5,
        dynamics__intent={"duration": duration, "follow_up": 0},
    )
    intents, simulation = record_intents(scenario)
    has_changed = intents[1:] != intents[:-1]
    visits = simulation.log.visits
    changes_at_visits = has_changed[visits["step"] - 1, visits["consumer"]]
    assert changes_at_visits.sum() == has_changed.sum()
    assert changes_at_visits.mean() == pytest.approx(0.99 / duration, abs=0.025)


def test_follow_ups_form_one_cycle_that_all_consumers_share():
    scenario = load_fixed_scenario(np.ones(6), dynamics__intent={"follow_up": 1})
    intents, _ = record_intents(scenario, ScriptedSlates(*[[item] for item in range(6)]))
    successors = intents[1:, 0]
    assert (intents[1:] == successors[:, None]).all()
    cycle = [0]
    for _ in range(5):
        cycle.append(successors[cycle[-1]])
    assert sorted(cycle) == list(range(6))


@pytest.mark.parametrize("choice", CHOICES.values(), ids=CHOICES)
def test_follow_ups_order_purchases_under_each_choice(choice):
    def compute_modal_successor_share(follow_up):
        scenario = load_small_scenario(
            "living-shop",
            steps=12,
            consumers={"count": 300, "repeats": True, "choice": choice},
            taste={"kind": "category", "categories": 5, "liked": 5},
            dynamics={"intent": {"strength": 0.6, "duration": 1, "follow_up": follow_up}},
        )
        log = market.run(scenario, "random")
        purchases = log.purchases.join(log.items, "item", maintain_order="left")
        pairs = purchases.select("category", next=pl.col("category").shift(-1).over("consumer"))
        counts = pairs.drop_nulls().group_by("category", "next").len()
        return counts.group_by("category").max()["len"].sum() / counts["len"].sum()

    assert compute_modal_successor_share(0) < 0.3  # 0.2 if they are independent
    assert compute_modal_successor_share(1) > 0.6


def test_intents_without_follow_ups_are_paired_between_strategies():
    scenario = load_small_scenario("sessions", dynamics__intent__follow_up=0)
    first, _ = record_intents(scenario, "random")
    second, _ = record_intents(scenario, "oracle")
    assert (first[0] != first[-1]).any()
    np.testing.assert_array_equal(first, second)


def test_intents_survive_fork_and_pickle():
    scenario = load_small_scenario("sessions", steps=10, consumers__count=200)
    simulation = market.Simulation(scenario)
    simulation.run(until=5)
    for copy in simulation.fork(), pickle.loads(pickle.dumps(simulation)), simulation:
        assert_same_events(copy.run(), market.run(scenario))


def test_best_utility_follows_intent():
    scenario = load_small_scenario("sessions", consumers__count=200, consumers__repeats=True)
    log = market.run(scenario, "oracle")
    rescanned = market.run(scenario, "oracle", values={"dynamics.rescan": lambda *_: None})
    assert log.visits.equals(rescanned.visits)


@pytest.mark.slow
def test_fitted_market_rejects_intent():
    with pytest.raises(market.InputError, match=r"dynamics\.intent: it would change the item shar"):
        market.Simulation(fit_loyal_shop().scenario, values={"dynamics.intent": {}})
