"""The sampled choice shares, against the probabilities that the models define."""

import numpy as np
import pytest

import market
from market.simulation.world_builder import build_world
from tests.market.model.support import FixedUtility

UTILITY = np.array([1, 1, 0.5, 0.5, 0, 0])
CATEGORIES = np.array([0, 0, 1, 1, 2, 2])
SOLD = np.array([8, 0, 2, 0, 4, 0])
PRICE = np.array([1.0, 2, 1, 4, 2, 2])
IS_ELIGIBLE = np.arange(6) != 0
N_CONSUMERS = 60_000

pytestmark = pytest.mark.parametrize("by_category", [True, False], ids=["categories", "items"])


def measure_shares(choice, by_category, slate=(5, 2)):
    """Return the share of consumers who own item 0 that choose each item, and lastly nothing."""
    taste = FixedUtility(UTILITY)
    taste.categories = CATEGORIES
    taste.by_category = by_category
    scenario = market.Scenario(
        steps=1,
        items=market.Items(count=6),
        taste=taste,
        consumers=market.Consumers(count=N_CONSUMERS),
    )
    world = build_world(scenario, market.Draws("test"))[0]
    consumers = np.arange(N_CONSUMERS)
    world.eligibility.record_purchases(consumers, np.zeros_like(consumers))
    world.items.sold = SOLD
    world.items.median_price = 2.0
    world.items.price = world.items.usual_price = PRICE
    slates = np.tile(slate, (N_CONSUMERS, 1))
    shoppers = market.Shoppers(consumers, slates, np.ones_like(consumers))
    chosen = choice.choose(world, shoppers, market.Draws("test"))[:, 0]
    return np.bincount(chosen % 7, minlength=7) / N_CONSUMERS


def normalize_odds(item_odds, outside_odds=0.0):
    return np.append(item_odds, outside_odds) / (item_odds.sum() + outside_odds)


def test_weighted_choice_shares_are_proportional_to_appeal(by_category):
    appeal = 0.5 * UTILITY + 0.1 * np.array([0, 0, 1, 0, 0, 1]) + 0.4 * SOLD / 8
    expected = normalize_odds(np.where(IS_ELIGIBLE, appeal, 0))
    choice = market.WeightedChoice(taste=0.5, recommended=0.1, popularity=0.4)
    assert measure_shares(choice, by_category) == pytest.approx(expected, abs=0.007)


def test_forced_logit_shares_mix_slate_and_catalog(by_category):
    choice = market.LogitChoice(
        influence=0.3,
        taste=2,
        position_bias=1,
        price_sensitivity=1,
        search=0.8,
        nothing=0.5,
        attention=2,
        forced=True,
    )
    odds = np.where(IS_ELIGIBLE, np.exp(2 * UTILITY) / (PRICE / 2), 0)
    slate = normalize_odds(odds * [0, 0, 1 / 2, 0, 0, 1], np.exp(0.5))
    catalog = 0.8 * normalize_odds(odds * 2 / 5, np.exp(0.5)) + 0.2 * np.eye(7)[6]
    expected = 0.3 * slate + 0.7 * catalog
    assert measure_shares(choice, by_category) == pytest.approx(expected, abs=0.007)
    assert measure_shares(choice, by_category, slate=(-1, -1)) == pytest.approx(catalog, abs=0.007)
