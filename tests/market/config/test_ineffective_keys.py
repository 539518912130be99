"""A key takes effect or is rejected."""

import re

import pytest
from hypothesis import given

import market
from market.config.ineffective_keys import reject_ineffective_keys
from market.config.serialization import from_table
from market.simulation.run_config import build_run_config
from tests.generators import generate_table, remove_ineffective_keys, seeds
from tests.support import SMALL_OVERRIDES


@pytest.mark.parametrize(
    ("name", "key", "value", "other_overrides"),
    [
        ("umeda2009-4", "dynamics.season.appeal", [1, 3], {"dynamics.season.category": 0}),
        ("yamashita2009", "dynamics.season.visits", [1, 2], {}),
        ("umeda2009-4", "dynamics.boredom.kinds", 3, {}),
        ("feedback-loop", "dynamics.churn.recover", 0.9, {}),
        ("feedback-loop", "items.price_spread", 0.5, {}),
        ("feedback-loop", "items.margin", 0.5, {}),
        ("feedback-loop", "consumers.choice.displacement", 0.1, {}),
        ("feedback-loop", "taste.peak_share", 0.9, {}),
        ("feedback-loop", "site.history", "separate", {}),
        ("feedback-loop", "site.separate_from", 3, {}),
        (
            "feedback-loop",
            "consumers.basket",
            2,
            {"consumers.segments.a": {"share": 1, "basket": 3}},
        ),
        ("yamashita2009", "consumers.browse_probability", 0.5, {}),
        ("storefront", "consumers.choice.perseverance", 0.5, {}),
        ("storefront", "consumers.choice.go_on", 0.1, {"site.product": None}),
    ],
)
def test_ineffective_key_is_rejected(name, key, value, other_overrides):
    overrides = SMALL_OVERRIDES | other_overrides | {key: value}
    for start in market.run, market.Simulation:
        with pytest.raises(market.InputError, match=rf"{re.escape(key)} is .* no effect without"):
            start(name, values=overrides)


@pytest.mark.parametrize("name", market.scenarios())
def test_bundled_scenario_has_no_ineffective_key(name):
    assert reject_ineffective_keys([market.load_scenario(name)]) is None


def test_error_gives_override_for_key_that_scenario_file_sets():
    overrides = {"consumers.purchase_probability": 1}
    with pytest.raises(market.InputError, match=r"browse_probability .* set it to its default, 0"):
        market.Simulation("storefront", values=overrides)
    market.Simulation("storefront", values=overrides | {"consumers.browse_probability": 0})


def test_study_accepts_key_that_affects_one_of_its_markets():
    options = {"values": SMALL_OVERRIDES, "seeds": 1, "jobs": 1}
    vary = {"taste.peak": [0.5, 0.9]}
    with pytest.raises(market.InputError, match=r"taste\.peak is 0\.9"):
        market.compare("shared-history", "random", vary=vary, **options)
    vary["taste.preferences"] = ["uniform", "two-peak"]
    study = market.compare("shared-history", "random", vary=vary, **options)
    assert study.summary.filter(metric="utility")["mean"].n_unique() == 3


@given(generate_table(), seeds)
def test_rejected_keys_change_no_event(table, seed):
    # A `RunConfig` is not checked for them.
    config = build_run_config(from_table(table))
    expected = market.run(from_table(remove_ineffective_keys(table)), seed=seed)
    actual = market.Simulation(config, seed=seed).run()
    assert actual.impressions.equals(expected.impressions)
    assert actual.purchases.equals(expected.purchases)
