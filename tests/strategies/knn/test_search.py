"""Neighbor search on each path: exactness, tie-breaking, and independence of scheduling."""

from collections import Counter

import numpy as np
import pytest

from strategies import History, ItemCF, UserCF, base
from strategies._utils import threads
from strategies.knn import search
from tests.strategies.knn.support import (
    SEARCH_PATHS,
    compute_neighbor_weights,
    make_zipf_history,
    patch_search,
)
from tests.support import make_history, make_rng, to_dense

PREFIX_INDEX_ONLY = SEARCH_PATHS["prefix-and-inverted-index"] | {"MAX_PREFIX_QUERY_SIZE": 1000}


@pytest.mark.parametrize(
    "overrides",
    [{}, {"neighbors": 1}, {"shrinkage": 3}, {"similarity": "pearson"}, {"neighbors": 200}],
    ids=str,
)
@pytest.mark.parametrize("axis", ["consumers", "items"])
def test_prefix_index_finds_exact_top_k(overrides, axis, monkeypatch):
    history = make_zipf_history()
    parameters = {"neighbors": 10, "negative": False} | overrides
    expected = compute_neighbor_weights(history, axis, **parameters | {"neighbors": "all"})
    # Disable the exhaustive search's selection, so that only the prefix index can drop candidates.
    monkeypatch.setattr(
        search.NeighborSearch, "_select_neighbors", lambda self, similarities, rows: similarities
    )
    with patch_search(PREFIX_INDEX_ONLY):
        actual = compute_neighbor_weights(history, axis, **parameters)
    np.testing.assert_array_equal(actual[actual > 0], expected[actual > 0])
    expected.sort()
    expected[:, : -parameters["neighbors"]] = 0
    np.testing.assert_array_equal(np.sort(actual), expected)


def test_prefix_index_breaks_ties_uniformly_across_columns_and_sizes():
    # Every candidate is at similarity 1/2, and has one identifying item from 10 to 13.
    candidates = [{0, 10}, {1, 11}, {1, 12}, {0, 1, 13, 2, 3, 4, 5, 6}]
    history = make_history([{0, 1}, *candidates])
    strategy = UserCF(neighbors=2, shrinkage=0)
    with patch_search(PREFIX_INDEX_ONLY):
        samples = [strategy.score(history, np.array([0]), make_rng(seed)) for seed in range(600)]
    pair_counts = Counter(tuple(to_dense(scores, 1)[0, 10:] > 0) for scores in samples)
    assert list(pair_counts.values()) == pytest.approx([100] * 6, abs=35)


def test_neighbor_ties_break_uniformly():
    history = make_history([{0}, {0, 1}, {0, 2}, {0, 3}, {0, 4}])
    strategy = UserCF(neighbors=1)
    items = [
        strategy.recommend(history, np.array([0]), 1, make_rng(seed))[0, 0] for seed in range(1000)
    ]
    assert np.bincount(items)[1:] == pytest.approx([250] * 4, abs=55)


def test_neighbors_exclude_query_profile():
    weights = compute_neighbor_weights(make_history([{0, 1}, {0, 1}]), neighbors=1)
    np.testing.assert_array_equal(weights, [[0, 1], [1, 0]])


def test_equal_weights_include_unrelated_profiles():
    history = make_history([{0}, {1}, {1}, {2}])
    scores = UserCF(neighbors=3, vote="equal").score(history, np.array([0]), make_rng())
    np.testing.assert_array_equal(to_dense(scores, 1), [[np.nan, 2, 1]])


@pytest.mark.parametrize("search_path", SEARCH_PATHS)
@pytest.mark.parametrize("has_ratings", [False, True])
@pytest.mark.parametrize("strategy_type", [UserCF, ItemCF])
def test_slates_are_independent_of_thread_count(
    search_path, has_ratings, strategy_type, monkeypatch
):
    history = make_zipf_history(200, 100, has_ratings=has_ratings)
    visitors = np.arange(300) % 200
    monkeypatch.setattr(threads, "MIN_CELLS_PER_THREAD", 1)
    slates = []
    for thread_count in 1, 3:
        monkeypatch.setattr(threads, "get_thread_limit", lambda count=thread_count: count)
        with patch_search(SEARCH_PATHS[search_path]):
            slates.append(strategy_type().recommend(history, visitors, 5, make_rng()))
    np.testing.assert_array_equal(*slates)


@pytest.mark.parametrize("search_path", ["matrix", "inverted-index"])
@pytest.mark.parametrize("strategy_type", [UserCF, ItemCF])
def test_slates_are_independent_of_batch_size(search_path, strategy_type, monkeypatch):
    history = make_zipf_history(200, 100)
    consumers = np.arange(200)
    with patch_search(SEARCH_PATHS[search_path]):
        expected = strategy_type().recommend(history, consumers, 5, make_rng())
        monkeypatch.setattr(base, "BATCH_CELLS", 1000)
        monkeypatch.setattr(search, "BATCH_CELLS", 100)
        actual = strategy_type().recommend(history, consumers, 5, make_rng())
    np.testing.assert_array_equal(actual, expected)


def test_large_population_needs_no_cooccurrence_matrix():
    n_consumers = 150_000  # the matrix would take 180 GB
    consumers = np.arange(2 * n_consumers) % n_consumers
    items = make_rng().integers(0, 20_000, 2 * n_consumers)
    history = History.of(consumers, items, n_consumers=n_consumers, n_items=20_000)
    slates = UserCF().recommend(history, np.arange(n_consumers), 5, make_rng())
    assert (slates >= 0).mean() > 0.99
