"""Regression tests that pin the events of representative runs by their digests.

A refactoring must not change a digest. After a deliberate change to a model, run this file with
REWRITE_PINS=1 and review which digests moved.
"""

import hashlib
import json
import os
from pathlib import Path

import polars as pl
import pytest

import market
from market.log.schema import TABLES
from tests.support import SAVED_DIRECTORY

PINS_PATH = Path(__file__).with_name("pins.json")
SMALL_MARKET = {"steps": 12, "consumers.count": 200, "items.count": 120}
SMALL_LIVING_SHOP = {"steps": 12, "consumers.count": 300, "items.count": 150}
SMALL_MARKETPLACE = {"steps": 24, "consumers.count": 300, "items.count": 120, "sellers.count": 12}
TWO_ARMS = {"site.arms": {"A": {"strategy": "popular"}, "B": {"strategy": "user-cf"}}}
PROMOTION = {"dynamics.promotion": {"share": 0.3, "first": 3, "last": 6}}
SEASON = {"dynamics.season": {"visits": [1, 1.5], "category": 0, "appeal": [1, 3], "length": 2}}
CATEGORY_LOGIT = {"consumers.choice": {"kind": "logit", "taste": 3.0}, "consumers.basket": 2.5}

# Each case is a scenario, a strategy and overrides.
RUNS = {
    "logit-forced": ("feedback-loop", "item-cf", SMALL_MARKET),
    "logit-forced-priced": (
        "living-shop",
        "popular",
        SMALL_LIVING_SHOP | {"consumers.choice.forced": True},
    ),
    "logit-offers": ("living-shop", "user-cf", SMALL_LIVING_SHOP),
    "logit-offers-mf": ("living-shop", "mf", SMALL_LIVING_SHOP | {"consumers.basket": 2}),
    "logit-offers-unpriced": (
        "feedback-loop",
        "ease",
        SMALL_MARKET | {"consumers.choice.forced": False},
    ),
    "logit-categories": ("umeda2009-4", "blend", SMALL_MARKET | CATEGORY_LOGIT | SEASON),
    "logit-promotion": ("living-shop", "diverse", SMALL_LIVING_SHOP | PROMOTION),
    "clicks-position": ("storefront", "popular", SMALL_MARKET),
    "clicks-cascade": (
        "storefront",
        "item-cf",
        SMALL_MARKET | {"consumers.choice.examination": "cascade", "consumers.basket": 2},
    ),
    "clicks-oracle": ("storefront", "oracle", SMALL_MARKET),
    "clicks-no-slate": ("storefront", "none", SMALL_MARKET),
    "explore-random": ("storefront", "user-cf,explore=0.2,refresh=3", SMALL_MARKET),
    "explore-softmax": ("storefront", "content,explore=0.3,explore_with=softmax", SMALL_MARKET),
    "explore-little-seen": (
        "storefront",
        "popular+diverse,explore=0.3,explore_with=little-seen@own=1",
        SMALL_MARKET,
    ),
    "arms-separate": ("storefront", None, SMALL_MARKET | TWO_ARMS | {"site.history": "separate"}),
    "arms-interleaved": ("storefront", None, SMALL_MARKET | TWO_ARMS | {"site.interleaved": True}),
    "arms-switchback": ("storefront", None, SMALL_MARKET | TWO_ARMS | {"site.switchback": 2}),
    "stock-clicks": ("storefront", "oracle", SMALL_MARKET | {"items.stock": 2}),
    "stock-logit": ("marketplace", "popular", SMALL_MARKETPLACE | {"items.stock": 12}),
    "sellers-mf": ("marketplace", "mf", SMALL_MARKETPLACE),
    "sellers-fair": ("marketplace", "fair,base=user-cf", SMALL_MARKETPLACE),
    "bandit-thompson": ("storefront", "thompson", SMALL_MARKET),
    "bandit-linucb": ("storefront", "linucb", SMALL_MARKET),
    "fitted-format-1": (SAVED_DIRECTORY / "format-1/shop.toml", "user-cf", {}),
    "fitted-format-2": (SAVED_DIRECTORY / "format-2/shop.toml", "item-cf", {}),
    "fitted-neighbors": (
        SAVED_DIRECTORY / "format-2/shop.toml",
        "popular",
        PROMOTION | {"taste.model": "neighbors", "consumers.choice.search": 0.5},
    ),
    "fitted-forced": (
        SAVED_DIRECTORY / "format-2/shop.toml",
        "mf",
        {"consumers.choice.forced": True, "consumers.choice.nothing": 1.0},
    ),
}


def compute_digest(log):
    """Hash the events. Floats are rounded, because their last digit depends on the processor."""
    tables = (log.scan(table).select(pl.exclude("point", "values")).collect() for table in TABLES)
    text = "".join(table.write_csv(float_precision=6) for table in tables)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def assert_matches_pin(name, log):
    pins = json.loads(PINS_PATH.read_text())
    if os.environ.get("REWRITE_PINS") == "1":
        pins[name] = compute_digest(log)
        PINS_PATH.write_text(json.dumps(pins, indent=2) + "\n")
    assert compute_digest(log) == pins[name]


@pytest.mark.parametrize("name", RUNS)
def test_run_matches_pin(name):
    scenario, strategy, overrides = RUNS[name]
    log = market.run(scenario, strategy, values=overrides)
    assert log.purchases["step"].max() > 0
    assert_matches_pin(name, log)


def test_run_of_new_fit_matches_pin():
    scenario = market.fit(SAVED_DIRECTORY / "format-2/history")
    assert_matches_pin("new-fit", market.run(scenario, "user-cf"))
