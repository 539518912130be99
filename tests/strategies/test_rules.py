"""The `rules` strategy, alone and on the slates that the site serves."""

import json
from collections import Counter
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

import market
from market.model.random_streams import Draws
from market.simulation.histories import HistoryReplay
from market.simulation.ranking import SlatePositions
from market.simulation.serving import StrategyRunner
from strategies import History, InputError, Rules, Schedule, Scorer, create
from strategies.testing import check_strategy
from tests.support import load_small_scenario, make_rng

CATEGORIES = ["Bags, large", "Men's 12\" + up", "SOFT DRINKS", None]
EXCLUDING_SPEC = f"rules,base=item-cf,exclude_categories={json.dumps(CATEGORIES[:2])}"


class LowestIds(Scorer):
    def score(self, history, consumers, rng):
        return -np.arange(history.n_items)


def recommend(history, k, **parameters):
    strategy = Rules(base=LowestIds(), **parameters)
    return strategy.recommend(history, np.array([0]), k, make_rng())[0].tolist()


def load_category_scenario(**overrides):
    return load_small_scenario("umeda2009-4", items__public_categories=True, **overrides)


def get_impressions(log):
    return log.impressions.join(log.items.select("item", "category"), "item")


@pytest.fixture(scope="module")
def shop_directory(tmp_path_factory):
    """A directory with `history` and its fit `shop.toml`. The category "Late" sells only once."""
    directory = tmp_path_factory.mktemp("rules")
    rng = make_rng()
    rows = [
        (f"c{consumer}", f"i{item}", datetime(2024, 1, 1) + timedelta(day), CATEGORIES[item % 4])
        for day in range(20)
        for consumer in rng.choice(30, 8, replace=False)
        for item in rng.choice(40, 3, replace=False)
    ]
    rows.append(("c0", "i40", rows[-1][2], "Late"))
    orders = pl.DataFrame(rows, ["user", "item", "date", "category"], orient="row")
    market.fit(market.import_history(orders, directory / "history"), directory / "shop.toml")
    return directory


@given(
    st.lists(st.sampled_from([0, 0, 0, 0, 0, 1, 2, 3]), min_size=1, max_size=60),
    st.integers(1, 2),
    st.integers(1, 5),
)
def test_slate_has_best_items_that_rules_allow(categories, limit, k):
    history = History.of(
        [],
        [],
        n_consumers=1,
        n_items=len(categories),
        attributes={"category": np.array(categories)},
        category_labels=CATEGORIES,
    )
    counts = Counter()
    expected = []
    for item, category in enumerate(categories):
        counts[category] += 1
        if category == 3 or (category != 2 and counts[category] <= limit):
            expected.append(item)
    actual = recommend(history, k, exclude_categories="soft drinks", max_per_category=limit)
    assert actual == (expected + [-1] * k)[:k]


@pytest.mark.parametrize(
    ("weight", "expected"), [(0, [0, 1, 2, 3]), (0.5, [1, 2, 3, 0]), (1, [2, 1, 3, 0])]
)
def test_margin_weight_trades_rank_for_margin(weight, expected):
    margin = np.array([-1.0, 4, 8, 1])
    history = History.of([], [], n_consumers=1, n_items=4, attributes={"margin": margin})
    assert recommend(history, 5, margin_weight=weight) == [*expected, -1]


@pytest.mark.parametrize(("steps", "expected"), [(3, [2, 4]), (4, [1, 2, 4]), (11, range(5))])
def test_idle_item_is_excluded_but_recent_launch_is_not(steps, expected):
    launched = np.array([0, 0, 0, 0, 9])
    history = History.of(
        [1] * 3,
        [0, 1, 2],
        steps=[1, 7, 10],
        n_consumers=2,
        n_items=5,
        attributes={"launched": launched},
    )
    slate = recommend(history, 5, max_idle_steps=steps)
    assert [item for item in slate if item >= 0] == list(expected)


@pytest.mark.parametrize(
    "spec",
    [
        "rules,exclude_categories=0,max_idle_steps=2,margin_weight=1",
        "rules,base=item-cf,max_per_category=1,margin_weight=1",
    ],
)
def test_rules_pass_conformance_checks(spec):
    check_strategy(spec, examples=15)


@pytest.mark.parametrize(
    ("spec", "source"),
    [
        ("rules,base=item-cf,exclude_categories=[0,1]", "fallback"),
        ("rules,exclude_categories=[0,1],explore=0.5", "explored"),
        ("rules,exclude_categories=[0,1],explore=0.5,explore_with=little-seen", "explored"),
        ('diverse,base="rules,exclude_categories=[0,1]",refresh=3', "fallback"),
    ],
)
def test_site_never_shows_excluded_category(spec, source):
    impressions = get_impressions(market.run(load_category_scenario(), spec))
    assert impressions[source].any()
    assert not impressions["category"].is_in(["0", "1"]).any()


def test_exploration_propensity_counts_only_allowed_items():
    log = market.run(load_category_scenario(steps=1), "rules,exclude_categories=0,explore=1")
    owned = log.purchases.filter(step=0).join(log.items, "item").filter(pl.col("category") != "0")
    allowed_count = (log.items["category"] != "0").sum()
    for consumer, propensity in log.impressions.filter(rank=1)["consumer", "propensity"].rows():
        eligible_count = allowed_count - len(owned.filter(consumer=consumer))
        assert propensity == pytest.approx(1 / eligible_count)


@pytest.mark.parametrize("fallback", ["random", "popular"])
@pytest.mark.parametrize(
    "spec",
    ["rules,base=item-cf,max_per_category=1", 'fair,base="rules,max_per_category=1",floor=1'],
)
def test_site_fills_slates_within_category_limit(spec, fallback):
    scenario = load_category_scenario(site__fallback=fallback, site__slate=4, sellers__count=20)
    log = market.run(scenario, spec)
    impressions = get_impressions(log)
    assert impressions["fallback"].any()
    assert len(impressions) == 4 * len(log.visits)
    assert not impressions.select("step", "consumer", "category").is_duplicated().any()


@pytest.mark.parametrize(
    ("rule", "logged", "expected"),
    [
        ("exclude_categories=1", [0, 2], [1, 0]),
        ("exclude_categories=1", [0, 1], [1, 1]),
        ("max_per_category=1", [0, 2], [1, 1]),
        ("max_per_category=1", [0, 1], [1, 0]),
    ],
)
def test_off_policy_target_gives_no_probability_to_forbidden_slate(rule, logged, expected):
    categories = np.array([0, 0, 1])
    history = History.of([1], [0], n_consumers=2, n_items=3, attributes={"category": categories})
    runner = StrategyRunner(Schedule.of(f"rules,{rule}").stages[0], {})
    entries = SlatePositions.from_slates(np.array([logged]))
    served, propensities = runner.evaluate_propensities(
        history, 1, np.array([0]), 2, np.zeros(3, int), Draws("test"), entries
    )
    assert served.fallback.tolist() == [[False, True]]
    assert propensities.conditional.tolist() == expected


@pytest.mark.slow
def test_category_names_from_command_line_and_toml_give_same_run(cli, tmp_path, shop_directory):
    shop = shop_directory / "shop.toml"
    result = cli("run", str(shop), "--strategy", EXCLUDING_SPEC, "--set", "steps=3", "--out", "log")
    assert result.code == 0
    log = market.read_log(tmp_path / "log")
    assert set(get_impressions(log)["category"]) - {"Late"} == {*CATEGORIES[2:]}
    assert cli("verify", "log").code == 0

    table = {"strategies": {"rules": {"base": "item-cf", "exclude_categories": CATEGORIES[:2]}}}
    edited = shop.with_name("edited.toml")
    edited.write_text(shop.read_text() + tomli_w.dumps(table))
    actual = market.run(edited, "rules", values={"steps": 3})
    assert actual.impressions.equals(log.impressions)


def test_replayed_history_has_category_names(shop_directory):
    run = market.run(shop_directory / "shop.toml", "popular", values={"steps": 2})
    for log in run, market.read_log(shop_directory / "history"):
        history = HistoryReplay(log).advance_to(2)
        is_excluded = create(EXCLUDING_SPEC).find_excluded_items(history)
        assert is_excluded.tolist() == [name in CATEGORIES[:2] for name in log.items["category"]]


@pytest.mark.parametrize("source", ["history", "shop.toml"])
def test_offline_evaluation_knows_category_that_sells_only_in_test_period(shop_directory, source):
    specs = ["item-cf", "rules,base=item-cf,exclude_categories=Late", EXCLUDING_SPEC]
    base, same, restricted = market.offline(shop_directory / source, specs, k=40)["recall"]
    assert same == base
    assert 0 < restricted < 0.7 * base


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("rules,exclude_categories=soft drink", "'soft drink'; did you mean 'SOFT DRINKS'"),
        ("rules,exclude_categories=Bags, large", 'a value with commas as name="a, b"'),
        ("rules,margin_weight=1", "margin_weight: the items have no margins"),
        ("rules,max_per_category=1,explore=0.1", "explore could exceed max_per_category"),
    ],
)
def test_invalid_rule_is_rejected_before_first_step(shop_directory, spec, message):
    with pytest.raises(InputError, match=message):
        market.Simulation(shop_directory / "shop.toml", spec)


def test_category_rule_needs_public_categories():
    with pytest.raises(InputError, match=r"max_per_category: .* items\.public_categories"):
        market.Simulation(load_small_scenario("umeda2009-4"), "rules,max_per_category=1")
