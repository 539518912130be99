import sys

import pytest

import market
import strategies
from strategies import InputError, Schedule
from tests.support import load_small_scenario

PLUGIN_SOURCE = """
import numpy as np
from strategies import Scorer

class Bestsellers(Scorer):
    "The most purchased items."
    def __init__(self, power: float = 1.0):
        self.power = power
    def score(self, history, consumers, rng):
        return np.bincount(history.items, minlength=history.n_items) ** self.power
"""


def format_entry_point(name, target):
    return f"[recmarket.strategies]\n{name} = {target}\n"


def test_plugin_is_imported_only_when_used(install):
    entry_point = format_entry_point("bestsellers", "lazy_plugin:Bestsellers")
    install("lazy_plugin", PLUGIN_SOURCE, entry_point)
    strategies.create("popular")
    assert "lazy_plugin" not in sys.modules
    assert strategies.create("bestsellers,power=2").power == 2.0


def test_duplicate_name_error_lists_both_distributions(install):
    install("first_shop", PLUGIN_SOURCE, format_entry_point("best", "first_shop:Bestsellers"))
    install("second_shop", PLUGIN_SOURCE, format_entry_point("best", "second_shop:Bestsellers"))
    with pytest.raises(InputError, match=r"first_shop 1\.0 and second_shop 1\.0"):
        strategies.create("best")


def test_broken_plugin_does_not_affect_other_strategies(install):
    entry_point = format_entry_point("broken", "broken_plugin:X")
    install("broken_plugin", "import nothing_by_this_name", entry_point)
    errors = {info.name: info.problem for info in strategies.available()}
    assert "nothing_by_this_name" in errors.pop("broken")
    assert not errors["user-cf"]


def test_plugin_file_is_reloaded_after_edit(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(PLUGIN_SOURCE)
    assert strategies.create(f"{path}:Bestsellers").power == 1
    path.write_text(PLUGIN_SOURCE.replace("1.0", "3.0"))
    assert strategies.create(f"{path}:Bestsellers").power == 3


def test_parameter_named_after_site_setting_is_rejected():
    class EpsilonGreedy(strategies.Scorer):
        def __init__(self, explore: float = 0.1):
            self.explore = explore

        def score(self, history, consumers, rng):
            return rng.random(history.n_items)

    with pytest.raises(InputError, match="parameter explore is a site setting"):
        market.run(load_small_scenario(), Schedule.of(EpsilonGreedy, explore=0.3))


@pytest.mark.parametrize(
    "spec",
    [
        "user-cf",
        "user-cf,neighbors=15,negative=true",
        "item-cf+user-cf,neighbors=50@30+popular@60",
        "item-cf+user-cf@ratings=5000+popular@own=10",
        "user-cf,shrinkage=1e+20",
        "my_file.py:Bestsellers",
    ],
)
def test_spec_round_trips_through_schedule(spec):
    assert str(Schedule.of(spec)) == spec


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("usercf", "did you mean 'user-cf'"),
        ("user-cf,neighbours=3", "did you mean 'neighbors'"),
        ("user-cf,neighbors=2.9", "neighbors must be an integer"),
        ("user-cf,negative=1", "negative must be true or false"),
        ("user-cf,shrinkage=nan", "shrinkage must be a number"),
        ("user-cf,neighbors", "name=value"),
        ("user-cf,neighbors=1,neighbors=2", "neighbors is set twice"),
        ("user-cf@3", "first strategy starts at step 1"),
        ("random+popular", "'popular' has no condition"),
        ("random+popular@0", "an integer from 1"),
        ("random+popular@5+random@5", "increasing order, got step=5 after step=5"),
        ("random+popular@rating=5", "did you mean 'ratings'"),
        ("missing.py:X", "no file missing.py"),
        ("math:pi", "not a strategy"),
    ],
)
def test_create_rejects_invalid_spec(spec, message):
    with pytest.raises(InputError, match=message):
        strategies.create(spec)
