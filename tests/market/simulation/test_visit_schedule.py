"""The rescheduling of visits after a dynamic's changes."""

import numpy as np
import polars as pl

import market
from tests.support import get_metric_series, load_small_scenario


def test_dynamic_changes_visits_only_of_affected_consumers():
    def change_world(world, outcome, draws):
        if outcome.step == 2:
            world.leave([0, 1, 2, 3])
            world.retire(np.arange(20))
        if outcome.step == 4:
            world.come_back([0, 1])
            world.set_purchase_probability([0, 1], 1)

    scenario = load_small_scenario(consumers__purchase_probability=0.5)
    log = market.run(scenario, values={"dynamics.events": change_world})
    visits = log.visits.select("step", "consumer")
    is_affected = pl.col("consumer") < 4
    assert visits.filter(pl.col("step") > 2, is_affected).rows() == [(5, 0), (5, 1), (6, 0), (6, 1)]
    assert log.impressions.filter(pl.col("step") > 2)["item"].min() >= 20
    assert log.changes.group_by("change").len().sort("change")["len"].to_list() == [2, 4, 2, 20]
    baseline_visits = market.run(scenario).visits.select("step", "consumer")
    assert visits.filter(~is_affected).equals(baseline_visits.filter(~is_affected))


def test_dynamic_reschedules_consumers_who_did_not_visit():
    def alternate_probability(world, outcome, draws):
        world.set_purchase_probability(np.arange(world.n_consumers), outcome.step % 2)

    overrides = {"dynamics": {"ration": alternate_probability}}
    log = market.run(load_small_scenario(steps=5), values=overrides)
    assert get_metric_series(log, "visits") == [30, 30, 0, 30, 0]
