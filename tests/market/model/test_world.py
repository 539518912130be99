"""The log and the engine's state stay consistent with a user-defined dynamic's changes."""

from functools import partial

import numpy as np
import polars as pl
import pytest

import market
from market.log.schema import ChangeType
from tests.support import assert_same_events, get_metric_series, load_small_scenario

CHANGE_NAMES = [change.value for change in ChangeType]


def test_unreported_taste_change_updates_best_utility():
    def negate_points(world, outcome, draws):
        world.preferences.consumer_points *= -1
        world.note("season", consumers=outcome.visitors)

    log = market.run(load_small_scenario(dynamics={"season": negate_points}), "oracle")
    assert get_metric_series(log, "regret") == pytest.approx([0] * 6)


def test_changing_item_points_stops_run():
    def move_item(world, outcome, draws):
        world.preferences.item_points[0] += 0.1

    with pytest.raises(market.RunError, match=r"changed preferences\.item_points"):
        market.run(load_small_scenario(), values={"dynamics": {"move": move_item}})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda world: world.items.on_sale.fill(False), "read-only"),
        (lambda world: setattr(world.items, "price", np.ones(40)), "price"),
        (lambda world: world.retire(np.arange(40) % 2), r"astype\(bool\)"),
        (lambda world: world.leave(np.ones(40, bool)), "needs 30 entries"),
        *[
            (partial(market.World.note, change=name, items=[1]), f"'{name}'")
            for name in CHANGE_NAMES
        ],
    ],
)
def test_change_that_would_corrupt_log_stops_run(change, message):
    with pytest.raises(market.RunError, match=message):
        market.run(load_small_scenario(dynamics={"custom": lambda world, *_: change(world)}))


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("set_price", ([3, 7], [1, -2]), r"price must be .*, got -2\.0 for item 7"),
        ("set_price", ([3, 7, 7], 1), "got item 7 repeatedly"),
        ("add_stock", ([3], np.inf), "units must be .*, got inf for item 3"),
        ("set_appeal", ([3], 51), r"appeal must be .*, got 51\.0 for item 3"),
        ("set_purchase_probability", ([4], 2), r"got 2\.0 for consumer 4"),
        ("set_interest", ([4], 0), r"got 0\.0 for consumer 4"),
        ("set_traffic", (-1,), "factor must be .*, got -1"),
        ("retire", ([3, 40],), "from 0 to 39, got 40"),
        ("retire", ([0.5],), "got dtype float64"),
        ("hold_back", ([3],), "call it in start"),
    ],
)
def test_world_error_names_invalid_value(method, arguments, message):
    world = market.Simulation(load_small_scenario(items__price=10, items__stock=5)).world
    with pytest.raises(ValueError, match=message):
        getattr(world, method)(*arguments)


class LaunchOnDemand:
    def start(self, world, draws):
        world.hold_back(np.arange(20, 40))

    def __call__(self, world, outcome, draws):
        if outcome.step == 3:
            world.launch([5, 20, 21])


def test_launch_on_demand_is_logged_with_its_step(tmp_path):
    scenario = load_small_scenario(site__slate=30, dynamics={"new": LaunchOnDemand()})
    simulation = market.Simulation(scenario, "oracle")
    simulation.run(until=4)
    simulation.fork(out=tmp_path).run()
    for log in simulation.run(), market.read_log(tmp_path):
        assert log.items["launched"].to_list() == [0] * 20 + [4, 4] + [None] * 18
        assert log.impressions.filter(pl.col("item") >= 20)["step"].min() == 4
        assert get_metric_series(log, "coverage") == [1] * 6


def test_public_categories_require_categories():
    with pytest.raises(market.InputError, match="this taste has no categories"):
        market.run(load_small_scenario(items__public_categories=True))


def test_run_does_not_mutate_preferences_cached_by_taste():
    class CachingTaste:
        def __init__(self):
            self.preferences = market.VectorTaste().draw(30, 40, market.Draws("mine"))

        def draw(self, n_consumers, n_items, draws):
            return self.preferences

    scenario = load_small_scenario(taste=CachingTaste(), dynamics={"drift": market.Drift(rate=0.5)})
    assert_same_events(market.run(scenario), market.run(scenario))


def test_traffic_scales_visit_probability():
    def set_weekend_traffic(world, outcome, draws):
        world.set_traffic([0.5, 2, 0][outcome.step - 1])

    scenario = load_small_scenario(
        steps=3, consumers__count=20_000, consumers__purchase_probability=0.3
    )
    log = market.run(scenario, "none", values={"dynamics": {"weekend": set_weekend_traffic}})
    assert get_metric_series(log, "visits") == pytest.approx([6000, 3000, 12_000], rel=0.04)


@pytest.mark.parametrize("repeats", [False, True])
def test_incremental_catalog_updates_equal_full_recomputation(repeats):
    def rotate_catalog(world, outcome, draws):
        items = draws.generator().choice(world.n_items, 60)
        world.retire([*items[:30], *outcome.purchases.items[:5]])
        world.restock(items[30:])

    def run_market(*, reports_tastes):
        rotate_catalog.reports_tastes = reports_tastes
        overrides = {
            "steps": 10,
            "items.count": 900,
            "consumers.count": 400,
            "consumers.purchase_probability": 0.4,
            "consumers.repeats": repeats,
            "dynamics": {"new": market.Launches(rate=10), "others": rotate_catalog},
        }
        return market.run("yamashita2009", "popular", values=overrides)

    assert_same_events(run_market(reports_tastes=True), run_market(reports_tastes=False))
