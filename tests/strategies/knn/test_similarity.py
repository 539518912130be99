"""The cosine and Pearson similarities."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.strategies.knn.support import PARAMETERS, compute_neighbor_weights, generate_histories
from tests.support import make_history


@given(generate_histories(), PARAMETERS, st.sampled_from(["consumers", "items"]))
def test_similarities_are_symmetric_and_bounded(history, parameters, axis):
    similarities = compute_neighbor_weights(
        history, axis, similarity=parameters["similarity"], shrinkage=parameters["shrinkage"]
    )
    np.testing.assert_allclose(similarities, similarities.T, atol=2e-9)
    assert np.abs(similarities).max() <= 1


def test_pearson_is_zero_at_zero_variance():
    history = make_history([{0: 0.1, 1: 0.1, 2: 0.1}, {0: 1, 1: 2, 2: 3}])
    assert compute_neighbor_weights(history)[0, 1] == 0


def test_pearson_uses_whole_profile_means():
    history = make_history([{0: 1, 1: 2, 2: 5}, {0: 1, 1: 2}])
    assert compute_neighbor_weights(history)[0, 1] == pytest.approx(0.394, abs=5e-4)


def test_cosine_uses_whole_profile_norms():
    assert compute_neighbor_weights(make_history([{0, 1}, {0, 2}]))[0, 1] == 0.5
