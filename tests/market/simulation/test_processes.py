"""The pool of consumer processes."""

import gc

import pytest
import simpy

import market
from market.simulation import processes
from tests.support import assert_same_events, load_small_scenario


def count_processes():
    return sum(type(obj) is simpy.Process for obj in gc.get_objects())


@pytest.fixture
def disabled_collector():
    """Leave only reference counting, so that an object in a reference cycle stays alive."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def alternate_traffic(world, outcome, draws):
    world.set_traffic([1, 0.3, 0][outcome.step % 3])


@pytest.mark.parametrize("name", ["yamashita2009", "storefront"])
@pytest.mark.parametrize("group_size", [1, 7])
def test_events_do_not_depend_on_group_size(name, group_size, monkeypatch):
    scenario = load_small_scenario(name, steps=9, dynamics={"traffic": alternate_traffic})
    expected = market.run(scenario, "popular")
    assert expected.visits["step"].value_counts()["count"].max() > 7
    monkeypatch.setattr(processes, "GROUP_SIZE", group_size)
    assert_same_events(market.run(scenario, "popular"), expected)


@pytest.mark.parametrize("name", ["yamashita2009", "storefront"])
@pytest.mark.slow
def test_pool_has_one_process_per_visitor_until_run_ends(name, disabled_collector, monkeypatch):
    monkeypatch.setattr(processes, "GROUP_SIZE", 4)
    initial_count = count_processes()
    scenario = load_small_scenario(name, dynamics={"traffic": alternate_traffic})
    simulation = market.Simulation(scenario, "random")
    for step in range(1, 6):
        simulation.run(until=step)
        assert count_processes() - initial_count == len(simulation.outcome.visitors)
    assert count_processes() > initial_count
    simulation.run()
    assert count_processes() == initial_count
