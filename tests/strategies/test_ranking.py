"""Ranking rows of scores, with and without preselection."""

import numpy as np
import pytest
from scipy import sparse

from strategies import History, ranking
from strategies._kernels.keyed_random import Key
from strategies._kernels.sparse_rows import SparseRows
from tests.support import make_rng


@pytest.mark.parametrize("on_sale_share", [1, 0.5, 0.02])
@pytest.mark.parametrize("is_dense", [False, True])
def test_preselection_does_not_change_slates(is_dense, on_sale_share, monkeypatch):
    scores = make_rng().integers(0, 40, (50, 300)).astype(float)
    on_sale = make_rng(1).random(300) < on_sale_share
    history = History.of(*np.nonzero(scores > 38), n_consumers=50, n_items=300, on_sale=on_sale)
    rows = (
        SparseRows.from_dense(scores)
        if is_dense
        else SparseRows.from_sparse(sparse.csr_array(scores))
    )
    consumers = np.arange(50)
    preselected, direct = np.full((2, 50, 2), -1)
    for slates, ratio in (preselected, 1), (direct, np.inf):
        monkeypatch.setattr(ranking, "MIN_PRESELECTION_RATIO", ratio)
        ranking.rank_rows(slates, consumers, history.eligibility, Key(0), rows)
    np.testing.assert_array_equal(preselected, direct)
    eligible_scores = np.where(history.eligibility.mask(consumers), scores, -1)
    expected = -np.sort(-eligible_scores)[:, :2]
    np.testing.assert_array_equal(np.take_along_axis(eligible_scores, direct, 1), expected)
