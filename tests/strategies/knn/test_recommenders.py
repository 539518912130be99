"""The scores of user-CF, item-CF and their blend."""

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strategies import Blend, ItemCF, UserCF
from strategies.knn import recommenders
from tests.strategies.knn.reference import score_item_cf, score_user_cf
from tests.strategies.knn.support import PARAMETERS, SEARCH_PATHS, generate_histories, patch_search
from tests.strategies.two_clusters import compute_scores, make_two_cluster_history
from tests.support import make_history, make_rng, to_dense

PLAIN_SUM = {"target": "gain", "shrinkage": 0}


def assert_scores_match_reference(strategy, history, score_reference):
    consumers = np.arange(history.n_consumers)
    scores = to_dense(strategy.score(history, consumers, make_rng()), len(consumers))
    for consumer in consumers:
        expected = score_reference(history, consumer, strategy)
        if expected is not None:
            np.testing.assert_allclose(scores[consumer], expected, atol=1e-6)


@pytest.mark.parametrize("search_path", SEARCH_PATHS)
@pytest.mark.parametrize(
    ("strategy_type", "score_reference"), [(UserCF, score_user_cf), (ItemCF, score_item_cf)]
)
@settings(max_examples=2 * settings.default.max_examples)
@given(history=generate_histories(), parameters=PARAMETERS)
def test_scores_match_reference_after_incremental_updates(
    search_path, strategy_type, score_reference, history, parameters
):
    strategy = strategy_type(**parameters)
    with patch_search(SEARCH_PATHS[search_path]):
        for count in range(0, len(history), 4):
            strategy.score(history.head(count), np.arange(0, history.n_consumers, 2), make_rng())
        assert_scores_match_reference(strategy, history, score_reference)


@given(history=generate_histories(), parameters=PARAMETERS | st.just(PLAIN_SUM))
def test_item_cf_matches_reference_when_two_hops_are_preferred(history, parameters):
    strategy = ItemCF(**parameters)
    first_half = history.head(len(history) // 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recommenders, "MIN_TWO_HOP_ITEMS", 0)
        patch.setattr(recommenders, "TWO_HOP_COST", 0)
        strategy.score(first_half, np.arange(0, history.n_consumers, 2), make_rng())
        assert_scores_match_reference(strategy, history, score_item_cf)
    if parameters == PLAIN_SUM and history.feedback == "purchases":
        assert strategy._two_hop_scorer is not None


@pytest.mark.parametrize("strategy_type", [UserCF, ItemCF])
def test_scores_on_purchases_increase_with_cooccurrence(strategy_type):
    history = make_history([{0}, {0, 1}, {0, 1}, {0, 2}])
    scores = to_dense(strategy_type().score(history, np.array([0]), make_rng()), 1)[0]
    assert scores[1] > scores[2] > 0


def test_item_cf_prefers_many_shared_buyers_to_one():
    # Items 0 and 1 share their one other buyer. Items 2 and 3 share 10 of their 20 buyers.
    history = make_history([{0, 2}, {0, 1}] + [{2, 3}] * 10 + [{2}] * 9 + [{3}] * 10)
    visitors = np.array([0])
    assert ItemCF().recommend(history, visitors, 1, make_rng()) == 3
    assert ItemCF(smoothing=0).recommend(history, visitors, 1, make_rng()) == 1


def test_user_cf_resets_state_on_unrelated_history():
    strategy = UserCF()
    consumers = np.array([0])
    strategy.score(make_history([{0}, {0, 1}], 3), consumers, make_rng())
    unrelated_history = make_history([{0}, {0, 2}], 3)
    np.testing.assert_array_equal(
        strategy.score(unrelated_history, consumers, make_rng()).toarray(),
        attrs.evolve(strategy).score(unrelated_history, consumers, make_rng()).toarray(),
    )


@pytest.mark.parametrize("has_ratings", [True, False])
@pytest.mark.parametrize(("weight", "component"), [(1, UserCF), (0, ItemCF)])
def test_blend_with_extreme_weight_ranks_like_one_component(weight, component, has_ratings):
    history = make_two_cluster_history(has_ratings)
    actual = compute_scores(Blend(weight=weight), history)
    expected = compute_scores(component, history)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    np.testing.assert_array_equal(actual.argsort(kind="stable"), expected.argsort(kind="stable"))


def test_blend_accepts_dense_scores_of_two_hops(monkeypatch):
    history = make_two_cluster_history(has_ratings=False)
    expected = compute_scores(Blend, history)
    monkeypatch.setattr(recommenders, "MIN_TWO_HOP_ITEMS", 0)
    monkeypatch.setattr(recommenders, "TWO_HOP_COST", 0)
    np.testing.assert_allclose(compute_scores(Blend, history), expected, atol=1e-6)


def test_blend_ramp_interpolates_from_item_cf_to_user_cf():
    history = make_two_cluster_history()
    weights = 0.8 * np.minimum(1, np.bincount(history.consumers) / 15)[:, None]
    user_cf = np.nan_to_num(compute_scores(Blend(weight=1), history))
    item_cf = np.nan_to_num(compute_scores(Blend(weight=0), history))
    actual = np.nan_to_num(compute_scores("blend,weight=0.8,ramp=15", history))
    np.testing.assert_allclose(actual, weights * user_cf + (1 - weights) * item_cf, atol=1e-9)
