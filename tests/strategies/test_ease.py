"""The `ease` strategy, and the incremental update of its inverse."""

from unittest.mock import patch

import numpy as np
import pytest
from scipy import linalg

from strategies import Ease, History, ease
from tests.strategies.two_clusters import ALL_CONSUMERS, make_two_cluster_history
from tests.support import make_rng


def make_skewed_history():
    consumers = make_rng().integers(40, size=400)
    items = (80 * make_rng(1).random(400) ** 2).astype(int)
    return History.of(consumers, items, n_consumers=40, n_items=80)


@pytest.mark.parametrize("min_triangular_rank", [0, 100])
@pytest.mark.parametrize(
    ("regularization", "expects_reinversion"), [(500, False), (1, False), (0.001, True)]
)
def test_incremental_inverse_matches_full_inversion(
    regularization, expects_reinversion, min_triangular_rank, monkeypatch
):
    monkeypatch.setattr(ease, "MIN_TRIANGULAR_RANK", min_triangular_rank)
    monkeypatch.setattr(ease, "MIRROR_BLOCK_SIZE", 32)
    history = make_skewed_history()
    strategy = Ease(regularisation=regularization)
    with patch.object(linalg, "cho_factor", wraps=linalg.cho_factor) as invert:
        for count in range(40, 401, 2):
            actual = strategy.score(history.head(count), ALL_CONSUMERS, make_rng())
    assert (invert.call_count > 1) == expects_reinversion
    expected = Ease(regularisation=regularization).score(history, ALL_CONSUMERS, make_rng())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-9)


def test_scores_equal_ridge_regression_of_each_item_on_other_items():
    history = make_two_cluster_history(has_ratings=False)
    matrix = history.matrix.toarray()
    scores = Ease(regularisation=3).score(history, ALL_CONSUMERS, make_rng())
    for item in range(history.n_items):
        predictors = np.delete(matrix, item, axis=1)
        gram = predictors.T @ predictors + 3 * np.eye(29)
        coefficients = np.linalg.solve(gram, predictors.T @ matrix[:, item])
        np.testing.assert_allclose(scores[:, item], predictors @ coefficients, atol=1e-8)
