"""`markov`, against values derived by hand and against a direct count."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strategies import History, Markov
from tests.support import make_rng

baskets = st.lists(st.integers(0, 4), min_size=1, max_size=4, unique=True)
visit_lists = st.lists(st.lists(baskets, max_size=5), min_size=1, max_size=3)


def make_visit_history(visits_by_consumer, n_items=5, **options):
    rows = [
        (step, consumer, item)
        for consumer, visits in enumerate(visits_by_consumer)
        for step, basket in enumerate(visits)
        for item in basket
    ]
    rows.sort(key=lambda row: row[0])
    steps, consumers, items = np.array(rows, np.int64).reshape(-1, 3).T
    n_consumers = len(visits_by_consumer)
    return History.of(
        consumers, items, steps=steps, n_consumers=n_consumers, n_items=n_items, **options
    )


def compute_scores(strategy, history):
    return strategy.score(history, np.arange(history.n_consumers), make_rng()).toarray()


def test_scores_follow_direction_of_transitions():
    history = make_visit_history([[[0], [1], [2]], [[1], [2]], [[1], [3]], [[1]], [[0], [1]], []])
    scores = compute_scores(Markov(decay=0.5, shrinkage=1), history)
    assert scores[3] == pytest.approx([0, 0, 2 / 4, 1 / 4, 0])
    assert scores[4] == pytest.approx([0, 0.5 * 2 / 3, 2 / 4, 1 / 4, 0])
    assert not scores[5].any()


@pytest.mark.parametrize(
    "page",
    [
        {"context": {2: 0}},
        {"context": {2: 4}, "sessions": {2: {"clicks": [0]}}},
        {"placement": "cart", "sessions": {2: {"basket": [0], "impressions": [1]}}},
    ],
)
def test_session_replaces_latest_purchases(page):
    history = make_visit_history([[[0, 1], [2]], [[2], [3]], [[2]]], **page)
    scores = compute_scores(Markov(shrinkage=0), history)
    assert scores[2].tolist() == [0, 1, 1, 0, 0]
    assert scores[0, 3] == 1  # a consumer without a session is scored from their purchases


@given(visit_lists, st.integers(1, 5), st.lists(st.integers(0, 30), max_size=3))
def test_incremental_scores_equal_direct_count(visits_by_consumer, window, prefix_lengths):
    counts = np.zeros((5, 5))
    for visits in visits_by_consumer:
        for previous, basket in itertools.pairwise(visits):
            counts[np.ix_(previous[-window:], basket)] += 1
    transitions = counts / (counts.sum(axis=1, keepdims=True) + 2)
    expected = np.zeros((len(visits_by_consumer), 5))
    for consumer, visits in enumerate(visits_by_consumer):
        latest = [(age, item) for age, basket in enumerate(visits[::-1]) for item in basket[::-1]]
        for age, item in latest[:window]:
            expected[consumer] += 0.3**age * transitions[item]

    history = make_visit_history(visits_by_consumer)
    strategy = Markov(window=window, decay=0.3, shrinkage=2)
    for length in prefix_lengths:  # which may end within a basket, or be shorter than the last
        compute_scores(strategy, history.head(length))
    assert compute_scores(strategy, history) == pytest.approx(expected)


def test_counts_grow_linearly_with_basket_size():
    items = list(range(3000))
    strategy = Markov(window=5)
    strategy.recommend(make_visit_history([[items, items]], n_items=3000), [0], 1, make_rng())
    assert 3000 * 5 < strategy._counts.nnz <= 3000 * 5 * 3
