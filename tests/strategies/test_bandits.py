"""The `thompson` and `linucb` strategies."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import market
import strategies
from strategies import History
from tests.support import make_rng

ALL_CONSUMERS = np.arange(2)


def make_impression_history(impressions, **options):
    return History.of([], [], n_consumers=2, n_items=3, impressions=impressions, **options)


@pytest.mark.parametrize("name", ["thompson", "linucb"])
@pytest.mark.parametrize(("position_bias", "expected_item"), [(1, 1), (0, 0)])
def test_bandit_corrects_for_position_bias(name, position_bias, expected_item):
    # Item 0 has a click rate of 20% at rank 1, and item 1 has a click rate of 10% at rank 5.
    items = np.repeat([0, 1], 5000)
    clicked = np.arange(10_000) % np.where(items, 10, 5) == 0
    history = make_impression_history(
        {"consumers": 0, "items": items, "ranks": 1 + 4 * items, "clicked": clicked},
        consumer_features=[[0], [0]],
        on_sale=[True, True, False],
    )
    bandit = strategies.create(name, position_bias=position_bias)
    slates = bandit.recommend(history, ALL_CONSUMERS, 1, make_rng())
    assert slates.tolist() == [[expected_item], [expected_item]]


@pytest.mark.parametrize("name", ["thompson", "linucb"])
@given(
    rows=st.lists(
        st.tuples(*(st.integers(0, high) for high in (4, 1, 2, 3, 1, 1))), min_size=1, max_size=30
    ),
    position_bias=st.sampled_from([0, 1, 20]),
)
def test_incremental_scores_equal_those_of_new_bandit(name, rows, position_bias):
    steps, consumers, items, positions, clicked, bought = np.transpose(sorted(rows))
    columns = {"steps": steps, "consumers": consumers, "items": items, "ranks": positions + 1}
    columns |= {"clicked": clicked == 1, "bought": bought == 1}
    history = make_impression_history(columns, consumer_features=[[3], [7]])
    bandit = strategies.create(name, position_bias=position_bias)
    for step in range(history.step + 1):
        actual = bandit.score(history.before(step), ALL_CONSUMERS, make_rng())
    new_bandit = strategies.create(name, position_bias=position_bias)
    expected = new_bandit.score(history, ALL_CONSUMERS, make_rng())
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


def test_linucb_scores_match_formula():
    rng = make_rng()
    consumers, items, positions = rng.integers([[2], [3], [4]], size=(3, 50))
    clicked = rng.random(50) < 0.3
    history = make_impression_history(
        {"consumers": consumers, "items": items, "ranks": positions + 1, "clicked": clicked},
        consumer_features=[[3], [7]],
    )
    scores = strategies.LinUCB(alpha=0.7, regularisation=2).score(history, ALL_CONSUMERS, rng)

    x = np.array([[1.0, -1], [1, 1]])
    examination = 1 / (positions + 1)
    mean_rate = (clicked.sum() + 1) / (examination.sum() + 2)
    for item in range(3):
        rows = items == item
        features = x[consumers[rows]]
        inverse = np.linalg.inv(2 * np.eye(2) + (features.T * examination[rows]) @ features)
        b = clicked[rows] @ features + [2 * mean_rate, 0]
        bonus = 0.7 * np.sqrt(mean_rate * np.diag(x @ inverse @ x.T))
        assert scores[:, item] == pytest.approx(x @ inverse @ b + bonus)


def test_thompson_samples_from_gamma_posterior():
    history = make_impression_history(
        {"consumers": 0, "items": 0, "ranks": 2, "clicked": np.arange(36) < 4}
    )
    samples = strategies.Thompson(prior=2).score(history, np.zeros(20_000, int), make_rng())
    shape = np.array([6, 2, 2])
    rate = 2 / (5 / 20) + np.array([18, 0, 0])
    assert samples.mean(axis=0) == pytest.approx(shape / rate, rel=0.03)
    assert samples.var(axis=0) == pytest.approx(shape / rate**2, rel=0.06)


@pytest.mark.slow
def test_linucb_outperforms_popular_only_with_informative_features():
    def count_clicks(spec, noise=0.5):
        overrides = {"steps": 30, "items.count": 200, "consumers.feature_noise": noise}
        return market.run("storefront", spec, values=overrides).impressions["clicked"].sum()

    baseline = max(count_clicks("popular"), count_clicks("linucb", noise=1000))
    assert count_clicks("linucb") > 1.5 * baseline
