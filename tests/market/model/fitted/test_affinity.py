"""The neighborhood affinity, against its matrix product."""

import numpy as np
import pytest
from scipy import sparse

from market.model.fitted.affinity import ItemWeights, NeighborAffinity

N_CONSUMERS = 8
N_ITEMS = 40


# Few pairs are gathered, and many are scattered.
@pytest.mark.parametrize("item_count", [0, 1, 3, N_ITEMS, 5 * N_ITEMS])
def test_neighbor_scores_equal_matrix_product(item_count):
    rng = np.random.default_rng(0)
    profiles = rng.random((N_CONSUMERS, N_ITEMS)) * (rng.random((N_CONSUMERS, N_ITEMS)) < 0.4)
    neighbor_ids = rng.random((N_ITEMS, N_ITEMS)).argsort()[:, :5]
    neighbor_ids[::3, 3:] = -1
    similarity = rng.random(neighbor_ids.shape) * (neighbor_ids >= 0)
    affinity = NeighborAffinity(
        consumer_bias=np.zeros(N_CONSUMERS),
        item_bias=np.zeros(N_ITEMS),
        profiles=ItemWeights.from_matrix(sparse.csr_array(profiles)),
        neighbor_ids=neighbor_ids,
        similarity=similarity,
    )
    weights = np.zeros((N_ITEMS, N_ITEMS + 1))  # the last column is that of -1
    np.put_along_axis(weights, neighbor_ids, similarity, axis=1)
    expected = profiles @ weights

    consumers = rng.integers(N_CONSUMERS, size=(12, 1))
    items = rng.integers(-1, N_ITEMS, (12, item_count))
    for pair_items in items, items[:1]:
        actual = affinity.compute_personal_term(consumers, pair_items)
        np.testing.assert_allclose(actual, expected[consumers, pair_items])
