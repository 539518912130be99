import numpy as np
import pytest
from scipy import sparse

from market.model.choice.linking import PickBatch, link_picks
from market.model.choice.sampling import compute_basket_sizes
from market.model.links import ItemLinks
from strategies._kernels.keyed_random import Key
from strategies._kernels.sparse_rows import SparseRows

N_ITEMS = 300
N_SHOPPERS = 40_000
ODDS = np.append([8.0, 4.0, 2.0, 4.0, 4.0], np.ones(N_ITEMS - 5))


def make_links(pairs):
    matrix = np.zeros((N_ITEMS, N_ITEMS))
    for pair, value in pairs.items():
        matrix[pair] = value
    return SparseRows.from_sparse(sparse.csr_array(matrix + matrix.T))


def sample_membership(basket_size, complements=None, substitutes=None, excluded=()):
    """Return whether each basket holds each item."""
    picks = np.random.default_rng(0).choice(N_ITEMS, (N_SHOPPERS, 20), p=ODDS / ODDS.sum())
    excluded_items = sparse.csr_array(np.isin(np.arange(N_ITEMS), excluded)[None].astype(float))
    batch = PickBatch(
        ids=np.arange(N_SHOPPERS),
        picks=picks,
        basket_sizes=np.full(N_SHOPPERS, basket_size),
        odds_rows=np.zeros(N_SHOPPERS, np.int64),
        consumer_odds=ODDS[None].copy(),
        item_odds=np.ones(N_ITEMS),
        excluded_items=SparseRows.from_sparse(excluded_items),
    )
    links = ItemLinks(make_links(complements or {}), make_links(substitutes or {}), make_links({}))
    baskets = link_picks(batch, links, Key(1))
    membership = np.zeros((N_SHOPPERS, N_ITEMS + 1), bool)
    np.put_along_axis(membership, baskets, True, axis=1)
    assert membership[:, :-1].sum() == (baskets >= 0).sum()  # no basket has a duplicate
    return membership[:, :-1]


@pytest.mark.parametrize("basket_size", [1, 2, 10])
def test_complements_keep_item_sales_and_mean_basket_size(basket_size):
    independent = sample_membership(basket_size)
    linked = sample_membership(basket_size, {(0, 1): 0.9, (1, 2): 0.5, (0, 2): 0.3, (3, 4): 1})
    assert linked.sum(axis=1).min() >= 1
    assert linked.mean() == pytest.approx(independent.mean(), rel=0.005)
    assert linked[:, :5].mean(axis=0) == pytest.approx(independent[:, :5].mean(axis=0), rel=0.08)
    if basket_size > 1:  # picks stay single only if they expect less than one bundle
        assert linked[linked[:, 3], 4].mean() > 0.95


def test_excluded_item_is_not_added_as_a_complement():
    assert not sample_membership(5, {(3, 4): 1}, excluded=[4])[:, 4].any()


def test_substitutes_share_no_basket_and_keep_its_size():
    membership = sample_membership(10, substitutes={(0, 1): 1})
    assert not (membership[:, 0] & membership[:, 1]).any()
    assert (membership.sum(axis=1) == 10).all()


@pytest.mark.parametrize("dispersion", [0.02, 0.4, 1])
@pytest.mark.parametrize("mean", [1, 1.5, 20])
def test_basket_sizes_have_negative_binomial_moments(mean, dispersion):
    uniform_samples = (np.arange(5000) + 0.5) / 5000
    sizes = compute_basket_sizes(np.full(5000, float(mean)), dispersion, uniform_samples)
    assert sizes.mean() == pytest.approx(mean, rel=0.01)
    assert sizes.var() == pytest.approx((mean - 1) + dispersion * (mean - 1) ** 2, rel=0.02)
