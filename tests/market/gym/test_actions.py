"""Actions become slates of distinct, eligible items."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import market
from market.gym.actions import decode_actions
from strategies import History
from tests.generators import seeds


def make_market(rng, n_items):
    """Return a history with 3 item features, and the eligibility of 4 consumers."""
    features = rng.normal(size=(n_items, 3))
    history = History.of([], [], n_consumers=4, n_items=n_items, item_features=features)
    return history, rng.random((4, n_items)) < 0.7


@given(seeds, st.integers(1, 12), st.integers(1, 6))
def test_query_selects_nearest_eligible_items(seed, n_items, k):
    rng = np.random.default_rng(seed)
    history, eligible = make_market(rng, n_items)
    queries = rng.normal(size=(4, 3))
    slates = decode_actions("query", queries, history, k, eligible)
    for query, mask, slate in zip(queries, eligible, slates, strict=True):
        distances = [math.dist(query, features) for features in history.item_features]
        expected = sorted(np.flatnonzero(mask), key=distances.__getitem__) + [-1] * k
        assert slate.tolist() == expected[:k]


@given(seeds, st.integers(1, 12), st.integers(1, 6))
def test_slate_keeps_first_occurrence_of_each_eligible_item(seed, n_items, k):
    rng = np.random.default_rng(seed)
    history, eligible = make_market(rng, n_items)
    actions = rng.integers(-1, n_items, (4, 6))
    slates = decode_actions("slate", actions, history, k, eligible)
    for action, mask, slate in zip(actions.tolist(), eligible, slates, strict=True):
        expected = [
            item if mask[item] and action.index(item) == position else -1
            for position, item in enumerate(action)
        ]
        assert slate.tolist() == expected[:k]


@pytest.mark.parametrize(
    ("query", "message"),
    [([0.5, 0.5], "3 item features"), (0.5, "3 item features"), ([0, np.nan, 0], "finite")],
)
def test_invalid_query_is_rejected(query, message):
    history, eligible = make_market(np.random.default_rng(0), 5)
    with pytest.raises(market.InputError, match=message):
        decode_actions("query", [query] * 4, history, 2, eligible)
