"""Generators and search overrides that the kNN tests share."""

from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import strategies as st

from strategies import History, UserCF
from strategies._kernels.sparse_rows import get_row_ids, get_row_values
from strategies.knn import search
from tests.support import make_rng

# The constants of `search` that force each search path on a small history.
SEARCH_PATHS = {
    "matrix": {},
    "inverted-index": {"MAX_MATRIX_BYTES": 0, "MAX_PREFIX_QUERY_SIZE": 0, "CACHE_CELLS": 10},
    "inverted-index-then-matrix": {"SMALL_MATRIX_PROFILES": 0},
    "prefix-and-inverted-index": {
        "MAX_MATRIX_BYTES": 0,
        "MAX_PREFIX_QUERY_SIZE": 4,
        "INDEX_ENTRY_COST": 0,
        "LOOKUP_COST": 0,
    },
}

PARAMETERS = st.fixed_dictionaries(
    {
        "neighbors": st.sampled_from([1, 2, 4, "all"]),
        "target": st.sampled_from(["gain", "rating"]),
        "similarity": st.sampled_from(["auto", "pearson", "cosine"]),
        "negative": st.booleans(),
        "shrinkage": st.sampled_from([0, 2.5]),
        "vote": st.sampled_from(["weighted", "equal"]),
    }
)


@st.composite
def generate_histories(draw):
    n_consumers = draw(st.integers(1, 7))
    n_items = draw(st.integers(1, 7))
    entry = st.tuples(
        st.integers(0, n_consumers - 1),
        st.integers(0, n_items - 1),
        st.sampled_from([0, 0.1, 1, 2, 3.5, 5]),
    )
    entries = draw(st.lists(entry, min_size=draw(st.sampled_from([0, 15])), max_size=40))
    consumers, items, ratings = np.reshape(entries, (-1, 3)).T
    ratings = ratings if draw(st.booleans()) else None
    return History.of(consumers, items, ratings, n_consumers=n_consumers, n_items=n_items)


def make_zipf_history(n_consumers=600, n_items=400, has_ratings=False, profile_size=6, **options):
    """Sample items from Zipf's law, with more rare items than a signature has bits."""
    weights = 1 / np.arange(1, n_items + 1)
    entry_count = profile_size * n_consumers
    consumers = (n_consumers * make_rng(1).random(entry_count) ** 2).astype(int)
    items = make_rng(2).choice(n_items, entry_count, p=weights / weights.sum())
    ratings = make_rng(3).integers(1, 6, entry_count) if has_ratings else None
    return History.of(
        consumers, items, ratings, n_consumers=n_consumers, n_items=n_items, **options
    )


@contextmanager
def patch_search(constants):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in constants.items():
            patch.setattr(search, name, value)
        yield


def compute_neighbor_weights(history, axis="consumers", **overrides):
    """Return the neighbors' weights as a square matrix: by default, all similarities."""
    strategy = UserCF(
        **{"neighbors": "all", "negative": True, "shrinkage": 0, "target": "rating"} | overrides
    )
    count = history.n_consumers if axis == "consumers" else history.n_items
    strategy._axis = axis
    neighbors = strategy._update_search(history).find_neighbors(np.arange(count), make_rng())
    weights = np.zeros((count, count))
    for row in range(count):
        weights[row, get_row_ids(neighbors, row)] = get_row_values(neighbors, row)
    return weights
