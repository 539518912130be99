"""The adapter for the `implicit` library."""

import numpy as np
import pytest
from scipy import sparse

from strategies import History, create
from tests.strategies.two_clusters import ALL_CONSUMERS, make_two_cluster_history
from tests.support import make_rng, to_dense


@pytest.mark.parametrize("model", ["als", "bpr", "bm25"])
def test_implicit_scores_match_library(model):
    history = make_two_cluster_history(has_ratings=False)
    adapter = create(f"implicit,model={model}")
    scores = to_dense(adapter.score(history, ALL_CONSUMERS, make_rng()), len(ALL_CONSUMERS))
    items, expected = adapter._estimator.recommend(3, sparse.csr_matrix(history.matrix)[3], N=3)
    np.testing.assert_allclose(scores[3, items], expected, atol=1e-5)


@pytest.mark.parametrize("alpha", [1, 40])
def test_als_item_factors_solve_equation_of_hu_koren_and_volinsky(alpha):
    consumers, items = make_rng().integers(12, size=(2, 150))
    history = History.of(consumers, items, n_consumers=12, n_items=12)
    adapter = create("implicit", alpha=alpha, factors=2, regularisation=1, iterations=50)
    adapter.fit(history, make_rng())
    x = adapter._estimator.user_factors
    for item, counts in enumerate(history.counts.toarray().T):
        weighted = x.T * (1 + alpha * counts)
        expected = np.linalg.solve(weighted @ x + np.eye(2), weighted @ (counts > 0))
        np.testing.assert_allclose(adapter._estimator.item_factors[item], expected, atol=1e-3)
