"""The `content` strategy."""

import numpy as np
import polars as pl
import pytest

import market
import strategies
from tests.support import make_history, make_rng


def test_content_scores_by_ratings_or_by_page_item():
    features = [[1, 0], [2, 0], [-1, 0], [-2, 0], [0, 1], [0, -1]]
    history = make_history([{0: 5, 4: 3}, {0: 1}, {}], 6, item_features=features)
    strategy = strategies.create("content")
    assert strategy.recommend(history, [0, 2], 1, make_rng()).tolist() == [[1], [-1]]
    assert set(strategy.recommend(history, [1], 2, make_rng())[0]) == {2, 3}
    history.eligibility.set_context(np.array([0]), np.array([2]))
    assert strategy.recommend(history, [0], 1, make_rng()).tolist() == [[3]]


@pytest.mark.slow
def test_content_recommends_more_relevant_new_items_than_item_cf():
    def count_relevant_new_impressions(spec):
        overrides = {"steps": 20, "dynamics.launches": {"at": [18], "count": 100}}
        log = market.run("storefront", spec, values=overrides)
        impressions = log.impressions.filter(placement="home").join(log.items, "item")
        return impressions.filter(pl.col("launched") > 0, "relevant").height

    baseline = max(map(count_relevant_new_impressions, ["item-cf", "random"]))
    assert count_relevant_new_impressions("content") > baseline
