"""Item-CF's shortlists, from list heads and from two hops, against scoring every item."""

import numpy as np
import pytest

from strategies import ItemCF
from strategies._kernels.sparse_rows import get_row_ids, get_row_values
from strategies._utils import threads
from strategies.knn import pruning, recommenders, two_hop
from tests.strategies.knn.support import SEARCH_PATHS, make_zipf_history, patch_search
from tests.support import make_rng, to_dense

SLATE_SIZE = 3
VISITORS = np.arange(700) % 600
CASES = [
    ("matrix", {}),
    ("inverted-index", {}),
    ("inverted-index", {"smoothing": 0}),
    ("inverted-index", {"shrinkage": 2}),
    ("two-hops", {}),
    ("two-hops", {"smoothing": 0}),
]


class UnprunedItemCF(ItemCF):
    def _score_shortlists(self, *arguments):
        return None


@pytest.fixture
def method(request, monkeypatch):
    """Enable shortlists in a small market, by two hops or from the heads of a search path."""
    monkeypatch.setattr(recommenders, "MIN_SHORTLIST_ITEMS", 0)
    monkeypatch.setattr(pruning, "HEAD_SIZE", 12)
    monkeypatch.setattr(pruning, "MIN_SAVINGS", 1)
    monkeypatch.setattr(pruning, "BATCH_CELLS", 10_000)
    monkeypatch.setattr(two_hop, "POPULAR_ITEM_COUNT", 20)
    if request.param == "two-hops":
        monkeypatch.setattr(recommenders, "MIN_TWO_HOP_ITEMS", 0)
        monkeypatch.setattr(recommenders, "TWO_HOP_COST", 0)
    with patch_search(SEARCH_PATHS.get(request.param, {})):
        yield request.param


def make_history(method, **options):
    """Return a history with the long profiles that two hops are for, or else with short ones."""
    return make_zipf_history(profile_size=40 if method == "two-hops" else 6, **options)


@pytest.mark.parametrize(("method", "parameters"), CASES, indirect=["method"], ids=str)
def test_shortlists_hold_exactly_the_highest_scores(method, parameters):
    history = make_history(method)
    strategy = ItemCF(**parameters)
    shortlists = strategy._score_shortlists(history, VISITORS, SLATE_SIZE, make_rng())
    all_scores = to_dense(strategy.score(history, VISITORS, make_rng()), len(VISITORS))
    sizes = []
    for row, scores in enumerate(all_scores):
        values = get_row_values(shortlists, row)
        items = get_row_ids(shortlists, row)[~np.isnan(values)]
        np.testing.assert_array_equal(values[~np.isnan(values)], scores[items])
        assert not (np.delete(scores, items) >= scores[items].min(initial=np.inf)).any()
        sizes.append(len(items))
    assert np.mean(np.array(sizes) >= SLATE_SIZE) > 0.25


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize(("method", "parameters"), CASES, indirect=["method"], ids=str)
def test_shortlists_do_not_change_slates(method, parameters, repeats, thread_count, monkeypatch):
    history = make_history(method, repeats=repeats, on_sale=np.arange(400) % 5 != 1)
    expected = UnprunedItemCF(**parameters).recommend(history, VISITORS, SLATE_SIZE, make_rng())
    monkeypatch.setattr(threads, "MIN_CELLS_PER_THREAD", 1)
    monkeypatch.setattr(threads, "get_thread_limit", lambda: thread_count)
    actual = ItemCF(**parameters).recommend(history, VISITORS, SLATE_SIZE, make_rng())
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("method", ["two-hops"], indirect=True)
def test_two_hops_skip_shortlists_if_bound_is_loose(method):
    assert ItemCF()._score_shortlists(make_zipf_history(), VISITORS, SLATE_SIZE, make_rng()) is None


@pytest.mark.parametrize("method", ["matrix", "two-hops"], indirect=True)
def test_empty_history_gives_empty_slates(method):
    slates = ItemCF().recommend(make_zipf_history().head(0), VISITORS, SLATE_SIZE, make_rng())
    assert (slates == -1).all()


@pytest.mark.parametrize("method", ["matrix", "two-hops"], indirect=True)
def test_subclass_is_ranked_by_its_own_scores(method):
    class ByItemId(ItemCF):
        def score(self, history, consumers, rng):
            return np.arange(history.n_items)

    slates = ByItemId().recommend(make_zipf_history(repeats=True), VISITORS, 1, make_rng())
    assert (slates == 399).all()
