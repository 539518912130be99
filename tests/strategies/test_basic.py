"""The `window` and `half_life` of `popular`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strategies import History, Popular
from strategies.testing import check_strategy
from tests.support import make_rng

# Each purchase is a step, an item and a rating.
purchase_lists = st.lists(
    st.tuples(st.integers(-6, 6), st.integers(0, 3), st.integers(1, 5)), min_size=1, max_size=15
).map(sorted)


@given(
    purchase_lists,
    st.sampled_from(["all", 1, 4]),
    st.sampled_from(["none", 0.5, 3.0]),
    st.sampled_from(["count", "rating"]),
)
def test_incremental_scores_match_definition(purchases, window, half_life, by):
    steps, items, ratings = map(np.array, zip(*purchases, strict=True))
    history = History.of(0 * items, items, ratings, n_consumers=1, n_items=4, steps=steps)
    strategy = Popular(by=by, shrinkage=2, window=window, half_life=half_life)
    for count in range(len(history) + 1):
        actual = strategy.score(history.head(count), np.array([0]), make_rng())

    ages = steps.max() - steps
    weights = np.ones(len(ages)) if half_life == "none" else 2 ** (-ages / half_life)
    if window != "all":
        weights[ages >= window] = 0
    expected = counts = np.bincount(items, weights, 4)
    if by == "rating":
        prior_sum = 2 * np.average(ratings, weights=weights)
        expected = (np.bincount(items, weights * ratings, 4) + prior_sum) / (counts + 2)
    np.testing.assert_allclose(actual, np.where(counts > 0, expected, np.nan))


@pytest.mark.parametrize("spec", ["popular,window=2", "popular,by=rating,half_life=1.5"])
def test_recent_popular_passes_conformance_checks(spec):
    check_strategy(spec, examples=15)
