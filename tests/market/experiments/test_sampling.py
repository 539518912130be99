"""Each seed's draw of the keys in `[sensitivity]`, and the studies that use it."""

import numpy as np
import pytest
from scipy import stats

import market
from market.experiments.comparison.sampling import draw_assumptions
from tests.support import assert_same_events, load_small_scenario

INFLUENCE = "consumers.choice.influence"


def load_uncertain_scenario(sensitivity, **overrides):
    choice = {"kind": "logit", "influence": 0.9}
    return load_small_scenario(consumers__choice=choice, sensitivity=sensitivity, **overrides)


def draw_values(key, entry, **overrides):
    scenario = load_uncertain_scenario({key: entry}, **overrides)
    return [draw_assumptions(scenario, [key], seed)[key] for seed in range(256)]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ([0.1], stats.uniform(0.1, 0.8)),
        ([1, 0.5, 0], stats.uniform(0, 1)),
        ({"error": 0.2}, stats.truncnorm(-4.5, 0.5, loc=0.9, scale=0.2)),
    ],
)
def test_number_follows_its_distribution(entry, expected):
    assert stats.kstest(draw_values(INFLUENCE, entry), expected.cdf).statistic < 0.01


@pytest.mark.parametrize(
    ("key", "entry", "expected"),
    [
        ("site.slate", [4], [1, 2, 3, 4]),
        ("consumers.repeats", [True, False], [False, True]),
        ("random.explore_with", ["softmax", "little-seen"], [None, "softmax", "little-seen"]),
        ("items.stock", [5], [None, 5]),
    ],
)
def test_discrete_values_are_equally_probable(key, entry, expected):
    values = draw_values(key, entry)
    shares = [values.count(value) / len(values) for value in expected]
    assert shares == pytest.approx([1 / len(expected)] * len(expected), abs=0.01)


@pytest.mark.parametrize("key", ["random.explore", "dynamics.promotion.share"])
def test_unset_float_between_integers_is_continuous(key):
    assert len(set(draw_values(key, [0, 1], items__price=2))) == 256


def test_draw_does_not_depend_on_the_held_keys():
    scenario = load_uncertain_scenario({"site.slate": [9], INFLUENCE: [0.1]})
    for seed in 3, 2**63 - 1:
        expected = draw_assumptions(scenario, ["site.slate", INFLUENCE], seed)[INFLUENCE]
        assert draw_assumptions(scenario, [INFLUENCE], seed) == {INFLUENCE: expected}


@pytest.mark.slow
def test_strategies_share_a_draw_and_more_seeds_reuse_it(tmp_path):
    scenario = load_uncertain_scenario({INFLUENCE: [0.1]})
    options = {"out": tmp_path, "report": False, "jobs": 1}
    first = market.compare(scenario, ["random", "oracle"], seeds=2, **options)
    study = market.compare(scenario, ["random", "oracle"], seeds=3, **options)
    assert study.reused == 4
    assert market.read_study(tmp_path).assumptions[:2].equals(first.assumptions)
    assert study.assumptions[INFLUENCE].n_unique() == 3
    overrides = {INFLUENCE: study.assumptions[INFLUENCE][2]}
    for strategy in "random", "oracle":
        expected = market.run(scenario, strategy, 2, values=overrides)
        assert_same_events(study.log(strategy, 2), expected)

    other_range = load_uncertain_scenario({INFLUENCE: [0.2]})
    assert market.compare(other_range, "random", seeds=1, **options).reused == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"values": {INFLUENCE: 0.5}}, ["site.slate"]),
        ({"values": {"consumers.choice.kind": "first"}}, ["site.slate"]),
        ({"vary": {"site.slate": [2, 3]}}, [INFLUENCE]),
        ({"sensitivity": False}, []),
    ],
)
def test_key_that_the_user_sets_is_held(options, expected):
    scenario = load_uncertain_scenario({"site.slate": [9], INFLUENCE: [0.1], "mf.factors": [2]})
    study = market.compare(scenario, "random", seeds=1, jobs=1, **options)
    assert study.assumptions.columns == ["seed", *expected]


def test_parameter_in_a_spec_is_held():
    scenario = load_uncertain_scenario({"oracle.explore": [0.9, 1.0]})
    study = market.compare(scenario, ["oracle", "oracle,explore=0"], seeds=1, jobs=1)
    assert_same_events(study.log("oracle,explore=0"), market.run(scenario, "oracle,explore=0"))
    assert study.per_seed("oracle") < study.per_seed("oracle,explore=0")


@pytest.mark.parametrize(
    ("sensitivity", "message"),
    [
        ({"consumer.count": [5]}, "did you mean 'consumers'"),
        ({INFLUENCE: [1.01]}, "influence must be a number from 0 to 1, got 1.01"),
        ({INFLUENCE: {"error": -1}}, r"\.error must be a number from 0 .*, got -1"),
        ({INFLUENCE: {"sd": 1}}, r"needs the key error and no other, got \['sd'\]"),
        ({"consumers": {"basket": [1, 3]}}, "write a dotted key in quotes"),
        ({INFLUENCE: {}}, "needs the key error"),
        ({"items.stock": {"error": 1}}, "must set it to a number"),
        ({"steps": [3]}, "cannot draw steps"),
    ],
)
def test_invalid_entry_is_rejected_before_any_write(sensitivity, message, tmp_path):
    with pytest.raises(market.InputError, match=message):
        market.compare(load_uncertain_scenario(sensitivity), "random", out=tmp_path / "study")
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
def test_range_covers_the_gain_of_shops_with_independent_assumptions():
    bounds = {"consumers.choice.taste": [1.0, 8.0], "consumers.purchase_probability": [0.1, 1.0]}
    scenario = load_uncertain_scenario(bounds, consumers__choice__taste=4, items__price=2)
    rng = np.random.default_rng(0)
    true_gains = []
    for seed in range(10_000, 10_200):
        truth = {key: rng.uniform(*limits) for key, limits in bounds.items()}
        logs = (market.run(scenario, name, seed, values=truth) for name in ("none", "oracle"))
        true_gains += np.diff(
            [market.metrics(log, "revenue")["value"].mean() for log in logs]
        ).tolist()

    coverages = []
    for first_seed in range(0, 80, 10):
        seeds = range(first_seed, first_seed + 10)
        study = market.compare(scenario, ["none", "oracle"], seeds=seeds, objective="revenue")
        row = study.summary.filter(strategy="oracle", metric="revenue").row(0, named=True)
        assert row["gain_coverage"] == 0.8
        coverages.append(np.mean([row["gain_low"] <= x <= row["gain_high"] for x in true_gains]))
    # One study's coverage has a standard deviation of 0.11, and the 200 shops add 0.03.
    assert np.mean(coverages) == pytest.approx(0.8, abs=2.5 * np.hypot(0.11 / 8**0.5, 0.03))
