import pytest
from hypothesis import given
from hypothesis import strategies as st

import market
from market.experiments.tuning.space import ParameterRange, apply_setting, build_ranges
from strategies import Schedule, Scorer
from tests.support import load_small_scenario


class Unannotated(Scorer):
    def __init__(self, count=3, share=0.5):
        pass

    def score(self, history, consumers, rng):
        return rng.random(history.n_items)


def build_range(strategy, name, bounds, overrides=()):
    scenario = load_small_scenario()
    [entry] = build_ranges(scenario, Schedule.of(strategy), {name: bounds}, dict(overrides))
    return entry


@pytest.mark.parametrize(
    ("strategy", "name", "bounds", "is_integer", "is_logarithmic"),
    [
        ("user-cf", "neighbors", (5, 50), True, False),
        ("user-cf", "neighbors", (1, 500), True, True),
        ("item-cf", "neighbors", (5, 50), True, False),  # whose default is a word
        ("diverse", "weight", (0, 1), False, False),
        ("mf", "regularisation", (1, 1000), False, True),
        ("popular", "explore", (0, 1), False, False),
        ("popular+user-cf@3", "user-cf.neighbors", (5, 50), True, False),
        (Unannotated, "count", (1, 5), True, False),
        (Unannotated, "count", (1.0, 5), False, False),
        (Unannotated, "share", (-100, 1), False, False),
    ],
)
def test_range_has_the_type_of_its_parameter(strategy, name, bounds, is_integer, is_logarithmic):
    entry = build_range(strategy, name, bounds)
    assert (entry.is_integer, entry.is_logarithmic) == (is_integer, is_logarithmic)


@pytest.mark.parametrize(
    ("strategy", "name", "bounds", "message"),
    [
        ("user-cf", "neighbours", (5, 50), "did you mean 'neighbors'"),
        ("user-cf", "neighbors", (0, 50), "the range of neighbors: .*got 0"),
        ("user-cf", "neighbors", (1.5, 50), "must be an integer .*got 1.5"),
        ("user-cf", "neighbors", (50, 5), r"low < high, got \(50, 5\)"),
        ("user-cf", "neighbors", (1, 2, 3), "two bounds"),
        ("user-cf", "neighbors", ("a", 5), r"got \('a', 5\)"),
        ("diverse", "weight", (0, float("inf")), r"got \(0, inf\)"),
        ("user-cf", "site.slate", (1, 5), "cannot tune site.slate"),
        ("diverse,base=mf", "mf.factors", (1, 5), "cannot tune mf.factors"),
        (Unannotated(), "count", (1, 5), "pass its class"),
    ],
)
def test_invalid_range_is_rejected(strategy, name, bounds, message):
    with pytest.raises(market.InputError, match=message):
        build_range(strategy, name, bounds)


def test_parameter_that_is_also_set_is_rejected():
    with pytest.raises(market.InputError, match=r"user-cf\.neighbors is tuned, and is also set"):
        build_range("user-cf", "neighbors", (5, 50), {"user-cf.neighbors": 7})


@given(low=st.floats(-1e6, 1e6), width=st.floats(1e-6, 1e18), fraction=st.floats(0, 1))
def test_rounded_value_is_close_within_bounds_and_survives_a_spec(low, width, fraction):
    entry = ParameterRange("mf.alpha", low, low + width, is_integer=False)
    value = min(low + fraction * width, entry.high)
    rounded = entry.round_value(value)
    assert entry.low <= rounded <= entry.high
    assert entry.normalize_value(rounded) == pytest.approx(entry.normalize_value(value), abs=0.006)
    schedule = apply_setting(Schedule.of("mf"), {entry.key: rounded})
    assert Schedule.of(str(schedule)) == schedule
