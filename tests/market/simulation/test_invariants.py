"""Invariants that hold in any scenario, under any strategy."""

import tempfile

import numpy as np
import polars as pl
from hypothesis import example, given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import market
from tests.generators import FITTED_PATH, scenarios, seeds, static_scenarios, strategy_specs
from tests.support import assert_same_events, get_metric_series, load_small_scenario

VISIT_KEY = ["step", "consumer"]
# So few items go on or off sale in a step that the candidate statistics are updated incrementally.
LOW_STOCK_SCENARIO = load_small_scenario(
    "marketplace",
    steps=20,
    items__count=200,
    items__stock=1,
    consumers__repeats=False,
    dynamics={"restocking": {"lead_time": 2}},
)
# Its consumers bought some items several times before the run, and cannot buy them again.
REPEATED_HISTORY_SCENARIO = market.load_scenario(
    FITTED_PATH, {"steps": 2, "consumers.repeats": False}
)


@given(scenarios, seeds)
def test_items_are_not_duplicated_or_offered_to_their_owners(scenario, seed):
    log = market.run(scenario, seed=seed)
    pair_key = ["consumer", "item"]
    assert not log.purchases.select("step", "prior_step", *pair_key).is_duplicated().any()
    assert not log.impressions.select("step", "page", *pair_key).is_duplicated().any()
    assert log.impressions.filter(pl.col("item") == pl.col("context")).is_empty()
    if not scenario.consumers.repeats:
        # A real history may have repeats, but the run adds none.
        is_repeat = ~pl.struct(pair_key).is_first_distinct()
        assert log.purchases.filter(is_repeat, pl.col("prior_step").is_null()).is_empty()
        joined = log.impressions.join(log.purchases, pair_key, suffix="_of_purchase")
        assert (joined["step"] <= joined["step_of_purchase"]).all()


@given(scenarios, seeds)
def test_counts_reconcile_across_tables(scenario, seed):
    log = market.run(scenario, seed=seed)
    visits = log.visits
    impressions = log.impressions
    home_impressions = impressions.filter(page=1)
    purchases = log.purchases.filter(pl.col("step") > 0)
    recommended = purchases.filter(source="recommended")
    item_key = [*VISIT_KEY, "item"]
    assert len(log.consumers) == scenario.consumers.include_arrivals(scenario.steps).count
    assert len(log.items) == scenario.n_items
    assert not visits.select(VISIT_KEY).is_duplicated().any()
    assert impressions.join(visits, VISIT_KEY, "anti").is_empty()
    assert purchases.join(visits.filter("buying"), VISIT_KEY, "anti").is_empty()
    assert home_impressions["rank"].is_between(1, scenario.site.slate).all()
    assert recommended.join(impressions, item_key, "anti").is_empty()
    assert purchases.join(home_impressions, item_key).join(recommended, item_key, "anti").is_empty()
    assert purchases.filter("prompted").join(recommended, item_key, "anti").is_empty()
    assert impressions.join(visits, VISIT_KEY).filter(pl.col("page") > pl.col("pages")).is_empty()
    is_before_joining = pl.col("step") < pl.col("joined")
    assert visits.join(log.consumers, "consumer").filter(is_before_joining).is_empty()
    assert get_metric_series(log, "ratings")[-1] == len(log.purchases)
    assert len(get_metric_series(log, "utility")) == scenario.steps


@given(scenarios, seeds)
@example(LOW_STOCK_SCENARIO, 0)
@example(REPEATED_HISTORY_SCENARIO, 0)
def test_candidate_statistics_match_brute_force(scenario, seed):
    simulation = market.Simulation(scenario, seed=seed)
    world = simulation.world
    all_consumers = np.arange(world.n_consumers)
    pairs = all_consumers[:, None], np.arange(world.n_items)[None, :]
    expected = {}
    for step in range(1, scenario.steps + 1):
        is_new = (world.items.launched == step) & ~world.items.retired & world.items.in_stock
        eligible = world.eligibility.mask(all_consumers) | is_new
        utility = world.preferences.utility(*pairs)
        relevant = world.preferences.relevant(*pairs, utility)
        for consumer, mask in enumerate(eligible):
            best_utility = utility[consumer, mask].max() if mask.any() else None
            expected[step, consumer] = relevant[consumer, mask].sum(), best_utility
        log = simulation.run(until=step)
    for visit in log.visits.iter_rows(named=True):
        logged = visit["relevant_on_offer"], visit["best_utility"]
        assert logged == expected[visit["step"], visit["consumer"]]


@given(scenarios, seeds)
def test_saved_log_equals_in_memory_log(scenario, seed):
    with tempfile.TemporaryDirectory() as output_directory:
        market.run(scenario, seed=seed, out=output_directory)
        saved_log = market.read_log(output_directory)
        memory_log = market.run(scenario, seed=seed)
        assert_same_events(saved_log, memory_log)
        assert_frame_equal(market.metrics(saved_log), market.metrics(memory_log))


@given(scenarios, seeds, strategy_specs, st.data())
def test_scripted_switch_equals_scheduled_switch_and_keeps_earlier_steps(
    scenario, seed, second_spec, data
):
    first_spec = scenario.site.strategy
    step = data.draw(st.integers(2, scenario.steps))
    scheduled = market.run(scenario, f"{first_spec}+{second_spec}@{step}", seed)
    assert_same_events(scheduled, market.run(scenario, first_spec, seed), through=step - 1)

    simulation = market.Simulation(scenario, first_spec, seed)
    simulation.run(until=step - 1)
    simulation.switch(second_spec)
    scripted = simulation.run()
    assert_same_events(scripted, scheduled)
    assert scripted.manifest.strategy == scheduled.manifest.strategy
    switches = scheduled.switches.select("step", "strategy").rows()
    assert switches == [(1, first_spec), (step, second_spec)]


@given(scenarios, seeds, strategy_specs)
def test_visits_do_not_depend_on_strategy(scenario, seed, second_spec):
    first = market.run(scenario, seed=seed)
    second = market.run(scenario, second_spec, seed)
    assert_frame_equal(first.consumers.drop("arm"), second.consumers.drop("arm"))
    assert_frame_equal(first.items.drop("launched"), second.items.drop("launched"))
    if not {"seller_exit", "seller_launches"} & {*scenario.dynamics}:  # these depend on sales
        assert_frame_equal(first.items, second.items)
        assert_frame_equal(*(log.changes.filter(change="retired") for log in (first, second)))
    # With churn, the visits of the consumers whom it affects do depend on the strategy.
    changes = pl.concat([first.changes, second.changes])
    churn_changes = changes.filter(pl.col("change").is_in(["left", "interest"]))
    assert churn_changes.is_empty() or "churn" in scenario.dynamics
    unaffected_visits = (
        log.visits.join(churn_changes, "consumer", "anti", maintain_order="left")
        for log in (first, second)
    )
    assert_frame_equal(*(visits.select(*VISIT_KEY, "buying") for visits in unaffected_visits))


@given(scenarios, seeds)
def test_impressions_and_purchases_are_of_items_on_sale(scenario, seed):
    log = market.run(scenario, seed=seed)
    retirements = log.changes.filter(change="retired").select("item", last="step")
    sale_periods = log.items.join(retirements, "item", "left").select(
        "item", first="launched", last=pl.col("last").fill_null(scenario.steps)
    )
    is_on_sale = pl.col("step").is_between("first", "last")
    for table in log.impressions, log.purchases:
        assert len(table.join(sale_periods, "item").filter(is_on_sale)) == len(table)


@given(scenarios, seeds)
def test_consumers_leave_on_step_of_their_last_visit(scenario, seed):
    log = market.run(scenario, seed=seed)
    departures = log.changes.filter(change="left")
    last_visits = log.visits.unique("consumer", keep="last")
    assert departures.join(last_visits, VISIT_KEY, "anti").is_empty()
    active_count = log.consumers["joined"].count() - (departures["step"] < scenario.steps).sum()
    assert get_metric_series(log, "active_consumers")[-1] == active_count


@given(static_scenarios, seeds)
def test_no_op_dynamics_change_no_event(scenario, seed):
    no_op_dynamics = {
        "launches": {},
        "retirements": {},
        "arrivals": {},
        "churn": {"leave": 0},
        "drift": {"rate": 0},
        "boredom": {"strength": 0},
    }
    if not scenario.fitted:
        no_op_dynamics["intent"] = {"strength": 0}
    if scenario.has_prices:
        no_op_dynamics["promotion"] = {"discount": 0}
    log = market.run(scenario, seed=seed, values={"dynamics": no_op_dynamics})
    assert_same_events(log, market.run(scenario, seed=seed))
