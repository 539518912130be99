"""The live history agrees with the log, and with the history that is replayed from the log."""

import copy
import pickle

import numpy as np
import polars as pl
import pytest
from hypothesis import given

import market
import strategies
from market.log.schema import ChangeType
from market.simulation.histories import HistoryReplay
from tests.generators import scenarios, seeds
from tests.market.fitting.histories import generate_small_orders
from tests.support import load_small_scenario

JOIN_KEYS = ["step", "consumer", "item"]


class ImpressionRecorder(strategies.Random):
    """Reads impressions incrementally, as a bandit would, and stores them as rows."""

    def __init__(self):
        self.cursor = strategies.Cursor()
        self.rows = []
        self.step = 0

    def score(self, history, consumers, rng):
        impressions = self.cursor.advance(history.impressions)
        self.step = history.step
        names = "steps", "consumers", "items", "ranks", "context", "clicked", "bought"
        self.rows += zip(*(getattr(impressions, name).tolist() for name in names), strict=True)
        return np.zeros(history.n_items)


def read_logged_impressions(log, cutoff, arm=None):
    purchases = log.purchases.select(*JOIN_KEYS, bought=True)
    impressions = log.impressions.join(purchases, JOIN_KEYS, "left", maintain_order="left")
    impressions = impressions.filter(pl.col("step") < cutoff)
    if arm:
        arm_consumers = log.consumers.filter(arm=arm)["consumer"]
        impressions = impressions.filter(pl.col("consumer").is_in(arm_consumers.implode()))
    flags = pl.col("clicked", "bought").fill_null(False)
    return impressions.select(*JOIN_KEYS, "rank", pl.col("context").fill_null(-1), flags).rows()


@pytest.mark.parametrize("history_mode", ["shared", "separate"])
@pytest.mark.parametrize("first_read_step", [1, 4])
@pytest.mark.parametrize(("refresh", "cutoff"), [(1, 6), (4, 5)])
def test_history_impressions_match_log(tmp_path, history_mode, first_read_step, refresh, cutoff):
    arms = {"a": {"strategy": "popular,explore=0.3"}, "b": {"strategy": "item-cf"}}
    scenario = load_small_scenario(
        "storefront", consumers__count=200, site__arms=arms, site__history=history_mode
    )
    parent = market.Simulation(scenario, out=tmp_path)
    parent.run(until=first_read_step - 1)
    parent.switch(strategies.Schedule.of(ImpressionRecorder, explore=0.3, refresh=refresh), arm="a")
    fork = parent.fork()
    arm = "a" if history_mode == "separate" else None
    for simulation in fork, parent:
        log = simulation.run()
        recorder = simulation.strategy["a"]
        assert recorder.step == 6
        assert recorder.rows == read_logged_impressions(log, cutoff, arm)
        assert any(row[-1] for row in recorder.rows)


@pytest.mark.parametrize(("strategy", "is_stored"), [("popular", False), ("thompson", True)])
def test_history_stores_impressions_only_if_read(strategy, is_stored):
    scenario = load_small_scenario("storefront", consumers__count=600)
    simulation = market.Simulation(scenario, strategy)
    impression_count = len(simulation.run().impressions)
    assert (len(pickle.dumps(simulation.history)) > 8 * impression_count) == is_stored


def get_public_members(value):
    names = [name for name in dir(value) if not name.startswith("_") and name != "lineage"]
    members = {name: getattr(value, name) for name in names}
    return {name: member for name, member in members.items() if not callable(member)}


def copy_members(history):
    """Copy every public member of `history` as plain data."""
    members = get_public_members(history)
    for name in "matrix", "counts":
        members[name] = members[name].toarray()
    members["attributes"] = dict(history.attributes)
    members["impressions"] = get_public_members(history.impressions)
    mask = history.eligibility.mask(np.arange(history.n_consumers))
    members["eligibility"] = get_public_members(history.eligibility) | {"mask": mask}
    members["eligibility"]["sessions"] = history.get_session(np.arange(history.n_consumers))
    return copy.deepcopy(members)


def assert_replay_equals_live_history(scenario, seed=0):
    simulation = market.Simulation(scenario, seed=seed)
    live_members = {}
    while requests := simulation.requests():
        live_members[requests.step] = copy_members(requests.history)
        simulation.run(until=requests.step)
    log = market.restore_labels(simulation.log) if scenario.fitted else simulation.log
    replay = HistoryReplay(log)
    for step, expected in live_members.items():
        actual = copy_members(replay.advance_to(step))
        for name in {"margin", "stock"} & expected["attributes"].keys():
            # These accumulate each change in a run, so they round differently.
            values = (members["attributes"].pop(name) for members in (actual, expected))
            np.testing.assert_allclose(*values, atol=1e-9)
        np.testing.assert_equal(actual, expected)
    return live_members


@given(scenarios, seeds)
def test_replayed_history_equals_live_history(scenario, seed):
    assert_replay_equals_live_history(scenario, seed)


@pytest.mark.slow
def test_replay_numbers_numeric_labels_as_fitted_market_does(tmp_path):
    orders = generate_small_orders()
    catalog = {
        "item": [f"i{item}" for item in range(12)],
        "vendor": ["900", "1000", None] * 4,
        "category": ["70", "8", None, "-5"] * 3,
    }
    pl.DataFrame(catalog).write_csv(tmp_path / "items.csv")
    log = market.import_history(orders, tmp_path / "history", items=tmp_path / "items.csv")
    attributes = HistoryReplay(log).advance_to(1).attributes
    assert set(attributes["seller"]) == {-1, 0, 1}
    assert set(attributes["category"]) == {-1, 0, 1, 2}

    market.fit(log, tmp_path / "shop.toml")
    scenario = market.load_scenario(tmp_path / "shop.toml", {"steps": 3})
    members = assert_replay_equals_live_history(scenario)[1]
    assert set(members["attributes"]["seller"]) == {-1, 0, 1}
    assert set(members["steps"]) == set(range(-19, 1))


def launch_one_item_early(world, outcome, draws):
    if outcome.step == 2:
        world.launch([world.items.launched.argmax()])


@pytest.mark.parametrize("stride", [1, 7])
def test_replayed_attributes_match_live_attributes(stride):
    scenario = load_small_scenario(
        "marketplace",
        steps=25,
        consumers__count=600,
        items__stock=11,
        dynamics__launches={"at": [4, 12], "count": 3},
        dynamics__early_launch=launch_one_item_early,
    )
    simulation = market.Simulation(scenario)
    live_attributes = {}
    while requests := simulation.requests():
        live_attributes[requests.step] = requests.history.attributes
        simulation.run(until=requests.step)
    change_types = ChangeType.LAUNCHED, ChangeType.PRICE, ChangeType.STOCK, ChangeType.SOLD_OUT
    assert set(change_types) <= set(simulation.log.changes["change"])
    assert set(live_attributes[1]) >= {"price", "margin", "seller", "stock", "launched"}
    assert np.isnan(live_attributes[1]["launched"]).any()

    replay = HistoryReplay(simulation.log)
    for step in range(1, 26, stride):
        actual = dict(replay.advance_to(step).attributes)
        expected = dict(live_attributes[step])
        # A live margin accumulates each price change, so it rounds differently.
        np.testing.assert_allclose(actual.pop("margin"), expected.pop("margin"), atol=1e-9)
        np.testing.assert_equal(actual, expected)


def test_replay_has_no_item_on_sale_if_initial_stock_is_zero():
    simulation = market.Simulation(load_small_scenario("storefront", steps=1, items__stock=0))
    assert not simulation.history.eligibility.on_sale.any()
    history = HistoryReplay(simulation.run()).advance_to(1)
    assert not history.eligibility.on_sale.any()
    assert not history.attributes["stock"].any()


@pytest.mark.parametrize(
    ("default_kind", "segment", "expected"),
    [
        ("first", {"per_step": 1, "choice": {"kind": "logit"}}, False),
        ("logit", {"share": 0.5, "choice": {"kind": "first"}}, False),
        ("logit", {"share": 1.0, "choice": {"kind": "first"}}, True),
        ("first", {"share": 0.5}, True),
    ],
)
def test_items_are_assigned_only_if_every_consumer_takes_the_first(default_kind, segment, expected):
    scenario = load_small_scenario(
        consumers__choice={"kind": default_kind}, consumers__segments={"some": segment}
    )
    simulation = market.Simulation(scenario, "random")
    assert simulation.history.is_assigned == expected
    assert HistoryReplay(simulation.run()).advance_to(1).is_assigned == expected
