"""Running, forking and answering a `Simulation`."""

import copy
import logging
import pickle
import threading

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import market
import strategies
from market import progress
from tests.generators import scenarios, seeds, strategy_specs
from tests.support import (
    SLOW_STRATEGIES,
    assert_same_events,
    get_metric_series,
    load_small_scenario,
)


def load_medium_scenario(name):
    return load_small_scenario(name, consumers__count=80, items__count=60)


def copy_by_pickling(simulation):
    return pickle.loads(pickle.dumps(simulation, protocol=5))


def test_run_continues_after_catalog_is_exhausted():
    log = market.run(load_small_scenario(steps=3, items__count=2, consumers__count=1))
    assert log.complete
    assert log.visits["step"].to_list() == [1, 2, 3]
    assert log.impressions["step"].to_list() == [1, 2]
    assert get_metric_series(log, "utility")[2] is None
    assert get_metric_series(log, "precision")[2] == 0


def test_run_logs_start_progress_and_finish(caplog, monkeypatch):
    monkeypatch.setattr(progress, "PROGRESS_INTERVAL_SECONDS", 0)
    simulation = market.Simulation(load_small_scenario(), "random", seed=3)
    simulation.run(until=4)
    caplog.clear()
    with caplog.at_level(logging.INFO, "recmarket"):
        simulation.run()
    events = [dict(field.split("=") for field in line.split()) for line in caplog.messages]
    assert [(event["event"], event.get("completed"), event.get("total")) for event in events] == [
        ("run_started", None, "2"),
        ("run_progress", "1", "2"),
        ("run_progress", "2", "2"),
        ("run_finished", None, None),
    ]
    assert {(event["scenario"], event["seed"]) for event in events} == {("yamashita2009", "3")}


def test_run_error_has_original_exception_as_cause():
    class KeywordOnlyError(Exception):
        def __init__(self, *, reason):
            super().__init__(reason)

    class Failing(strategies.Random):
        def score(self, history, consumers, rng):
            raise KeywordOnlyError(reason="no model")

    schedule = strategies.Schedule.of("random").then(Failing, step=4)
    simulation = market.Simulation(load_small_scenario(), schedule)
    message = "step 4: strategy Failing: KeywordOnlyError: no model"
    with pytest.raises(market.RunError, match=message) as error_info:
        simulation.run()
    assert isinstance(error_info.value.__cause__, KeywordOnlyError)
    assert simulation.log.last_step == 3
    with pytest.raises(market.RunError, match="cannot continue"):
        simulation.run()


@pytest.mark.slow
def test_log_read_after_every_step_has_few_chunks():
    simulation = market.Simulation(load_small_scenario(steps=300, items__count=400), "random")
    for step in range(1, 301):
        purchases = simulation.run(until=step).purchases
    assert len(purchases) == 9000
    assert purchases.n_chunks() <= 12


@pytest.mark.parametrize("name", list(market.scenarios()))
@pytest.mark.slow
def test_fork_reproduces_events_without_affecting_parent(name):
    scenario = load_medium_scenario(name)
    for listing in strategies.available():
        if listing.name in SLOW_STRATEGIES:
            continue
        try:
            parent = market.Simulation(scenario, listing.name, seed=3)
        except market.InputError:  # such as a strategy that needs features, in a market with none
            continue
        parent.run(until=3)
        fork_log = parent.fork().run()
        assert parent.step == parent.log.last_step == 3
        assert_same_events(fork_log, market.run(scenario, listing.name, seed=3))
        assert_same_events(fork_log, parent.run())


@given(scenarios, seeds, st.integers(0, 12), st.sampled_from([copy.deepcopy, copy_by_pickling]))
def test_copy_between_rounds_reproduces_events(scenario, seed, round_count, copy_simulation):
    parent = market.Simulation(scenario, seed=seed)
    for _ in range(round_count):
        if parent.requests() is not None:
            parent.answer()
    fork = copy_simulation(parent)
    expected = market.run(scenario, seed=seed)
    assert_same_events(fork.run(), expected)
    assert_same_events(parent.run(), expected)


@given(scenarios, seeds, strategy_specs)
def test_switch_in_fork_equals_scheduled_switch(scenario, seed, second_spec):
    parent = market.Simulation(scenario, seed=seed)
    parent.run(until=1)
    fork = parent.fork()
    fork.switch(second_spec)
    site = scenario.site
    default_spec = site.placements[site.placement].strategy or site.strategy
    first_specs = {name: arm.strategy for name, arm in site.arms.items()} or {None: default_spec}
    schedules = {arm: f"{spec}+{second_spec}@2" for arm, spec in first_specs.items()}
    assert_same_events(fork.run(), market.run(scenario, schedules, seed))
    expected = market.run(scenario, seed=seed)
    assert_same_events(parent.run(), expected)
    assert parent.log.manifest.strategy == expected.manifest.strategy


WORLD_CHANGES = {
    "set_price": lambda world: world.set_price(np.arange(20), 1.0),
    "set_traffic": lambda world: world.set_traffic(3),
    "retire": lambda world: world.retire(np.arange(20)),
    "launch": lambda world: world.launch(np.arange(60)),
    "add_stock": lambda world: world.add_stock(np.arange(20), 5),
    "leave": lambda world: world.leave(np.arange(40)),
    "set_purchase_probability": lambda world: world.set_purchase_probability(np.arange(40), 1),
}


@pytest.mark.parametrize("change_world", WORLD_CHANGES.values(), ids=WORLD_CHANGES)
def test_world_change_between_steps_equals_dynamic(change_world, tmp_path):
    def change_after_step_2(world, outcome, draws):
        if world.step == 2:
            change_world(world)

    scenario = load_small_scenario("marketplace", steps=4, consumers__count=80, items__count=60)
    warm_up = market.Simulation(scenario, "popular")
    warm_up.run(until=2)
    fork = warm_up.fork(out=tmp_path / "fork")
    change_world(fork.world)
    expected = market.run(scenario, "popular", values={"dynamics.change": change_after_step_2})
    assert_same_events(fork.run(), expected)


def test_switch_rejects_later_stage_that_starts_too_early():
    simulation = market.Simulation(load_small_scenario())
    simulation.run(until=3)
    with pytest.raises(market.InputError, match="popular at step 4 must come after step 4"):
        simulation.switch("random+popular@4")


@pytest.mark.parametrize("is_parent_saved", [False, True])
def test_fork_to_directory_writes_verifiable_log(tmp_path, is_parent_saved):
    parent_directory = tmp_path / "parent" if is_parent_saved else None
    scenario = load_medium_scenario("storefront")
    parent = market.Simulation(scenario, "popular", seed=1, out=parent_directory)
    parent.run(until=3)
    fork = parent.fork(out=tmp_path / "fork")
    fork.switch("mf")
    fork.run()
    assert isinstance(fork.strategy, strategies.MatrixFactorisation)
    assert isinstance(parent.strategy, strategies.Popular)
    assert market.read_log(tmp_path / "fork").manifest.strategy == "popular+mf@4"
    assert market.verify(tmp_path / "fork")
    with pytest.raises(market.InputError, match="is not an empty directory"):
        parent.fork(out=tmp_path / "fork")


def test_fork_copies_closure_of_dynamic():
    def make_dynamic():
        next_item = 0

        def retire_next_item(world, outcome, draws):
            nonlocal next_item
            world.retire([next_item])
            next_item += 1

        return retire_next_item

    overrides = {"dynamics": {"retire": make_dynamic()}}
    parent = market.Simulation(load_small_scenario(), values=overrides)
    parent.run(until=2)
    for log in parent.fork().run(), parent.run():
        assert log.changes["item"].to_list() == list(range(6))


def test_fork_reports_uncopyable_object_and_parent_continues():
    class Locking(strategies.Popular):
        def accept(self, history):
            self.lock = threading.Lock()

    simulation = market.Simulation(load_small_scenario(), Locking)
    with pytest.raises(market.RunError, match=r"cannot be copied.*lock"):
        simulation.fork()
    assert simulation.run().complete


@given(scenarios, seeds)
def test_answer_with_strategy_slates_reproduces_its_events(scenario, seed):
    overrides = {f"site.{name}": {"slate": 2} for name in list(scenario.site.placements)[1:]}
    overrides["site.placement"] = "home"
    simulation = market.Simulation(scenario, "none", seed, values=overrides)
    model = strategies.Popular()
    purchase_count = 0
    click_count = 0
    while (requests := simulation.requests()) is not None:
        slates = model.recommend(requests.history, requests.consumers, requests.k, requests.rng)
        outcome = simulation.answer(slates)
        purchase_count += len(outcome.purchases)
        click_count += len(outcome.clicks)
    log = simulation.log
    expected = market.run(scenario, "popular", seed, values=overrides)
    assert log.complete
    assert log.impressions.equals(expected.impressions)
    assert log.purchases.equals(expected.purchases)
    assert log.visits.drop("strategy").equals(expected.visits.drop("strategy"))
    assert set(log.visits["strategy"]) <= {"caller"}
    assert purchase_count == len(expected.purchases.filter(pl.col("step") > 0))
    assert click_count == expected.impressions["clicked"].sum()


def test_answer_rejects_invalid_slates_and_keeps_requests_pending():
    simulation = market.Simulation(load_small_scenario(site__slate=2))
    requests = simulation.requests()
    with pytest.raises(market.InputError, match="item 7 for consumer 0, twice"):
        simulation.answer(np.full((len(requests), 2), 7))
    assert simulation.requests().consumers.tolist() == requests.consumers.tolist()
    outcome = simulation.answer(np.tile([7, -1], (len(requests), 1)), fallback=False)
    assert outcome.purchases.items.tolist() == [7] * 30
    assert simulation.outcome.impressions.items.tolist() == [7] * 30
    log = simulation.run()
    assert log.switches["strategy"].to_list() == ["caller", simulation.scenario.site.strategy]
    with pytest.raises(market.InputError, match="no requests to answer"):
        simulation.answer()
    with pytest.raises(market.InputError, match="a script answered"):
        market.verify(log)
