"""The vector and category tastes, against values derived from their equations."""

import numpy as np
import pytest

import market
from market.model.preferences.category import CategoryPreferences
from market.model.preferences.vector import PAPER_CUTS, estimate_quintiles
from tests.support import get_metric_series, load_small_scenario


def test_estimated_quintiles_match_paper_cuts():
    assert estimate_quintiles(5, 0.5) == pytest.approx(PAPER_CUTS, abs=0.003)


@pytest.mark.parametrize("overrides", [{}, {"taste__dimensions": 2}, {"taste__decay": 1.5}])
def test_ratings_of_random_items_are_uniform(overrides):
    scenario = load_small_scenario(consumers__count=3000, items__count=3000, **overrides)
    log = market.run(scenario, "random")
    shares = np.bincount(log.purchases["rating"].cast(int))[1:] / len(log.purchases)
    assert shares == pytest.approx([0.2] * 5, abs=0.02)
    assert (log.impressions["relevant"] == (log.purchases["rating"] >= 4)).all()


def test_vector_utility_decays_with_distance_and_cut_gets_lower_rating():
    preferences = market.VectorTaste().draw(1, 1, market.Draws("test"))
    preferences.consumer_points[:] = 0
    preferences.item_points[:] = [0.6, 0.8, 0, 0, 0]
    ids = np.array([0])
    assert preferences.utility(ids, ids) == pytest.approx([np.exp(-0.5)])
    utility = np.array([0.3358, 0.3359, 0.516, 0.6])
    assert preferences.rating(ids, ids, utility, None).tolist() == [1, 2, 4, 5]


def test_consumer_points_follow_their_distribution():
    def sample_points(distribution):
        taste = market.VectorTaste(preferences=distribution)
        return taste.draw(4000, 1, market.Draws("test")).consumer_points

    assert sample_points("uniform").var() == pytest.approx(1 / 3, abs=0.01)
    assert sample_points("normal").var() == pytest.approx(0.1, abs=0.005)
    points = sample_points("two-peak")
    upper = points[points.mean(axis=1) > 0]
    assert (len(upper), upper.mean(), upper.var()) == pytest.approx((2000, 0.5, 0.04), abs=0.005)
    assert np.abs(points).max() == 1


def test_category_move_preserves_total_utility():
    preferences = CategoryPreferences(np.array([[1.0, 1, 0], [1, 0, 0]]), np.arange(3))
    preferences.move(np.array([0, 1]), np.array([2, 0]), 0.5)
    assert preferences.category_utility.tolist() == [[0.75, 0.75, 0.5], [1, 0, 0]]


@pytest.mark.slow
def test_collaborative_filtering_learns_both_tastes():
    assert np.mean(get_metric_series(market.run("yamashita2009", "user-cf"), "utility")[50:]) > 0.53
    assert get_metric_series(market.run("umeda2009-1", "item-cf"), "precision")[-1] > 0.95
