"""The pairs of items that real baskets hold more often, or less often, than chance."""

import numpy as np
import scipy  # which loads a submodule when it is first used
from scipy import sparse

from market.fitting.dataset import Baskets, build_baskets, count_baskets
from market.fitting.preferences import find_similar_columns
from market.fitting.splitting import TrainTestSplit
from market.model.fitted.dataset import InteractionDataset
from strategies._kernels import jit_cached
from strategies._kernels.sparse_rows import SparseRows, get_row_ids
from strategies._utils.arrays import EMPTY, Floats, Ints
from strategies.history import CsrArray

MAX_PAIRS = 100_000_000  # in the latest baskets, which are the only ones that are counted
MAX_ITEMS = 10_000  # only the best sellers have complements
MIN_BASKETS = 5  # and only items that are in this many baskets
N_COMPLEMENTS = 10  # candidates for each item

MAX_SUBSTITUTE_ITEMS = 1000  # an absence is evident only among frequent purchases
MAX_SUBSTITUTE_RATIO = 0.5  # of the real number of shared baskets to the expected one
SUBSTITUTE_SIGNIFICANCE = 0.05  # before the correction for the number of pairs
N_PERIODS = 8


def get_baskets(dataset: InteractionDataset) -> Baskets:
    """Return the baskets of `dataset` in chronological order, up to `MAX_PAIRS` from the end."""
    matrix, consumers = build_baskets(dataset)
    later_pairs = (np.diff(matrix.indptr).astype(np.int64)[::-1] ** 2).cumsum()
    n_baskets = max(1, int(np.searchsorted(later_pairs, MAX_PAIRS)))
    return Baskets(matrix[-n_baskets:], consumers[-n_baskets:])


def find_nearest_copurchases(baskets: Baskets, count: int) -> CsrArray:
    """Return the cosine of each item with the `count` items whose baskets are most similar.

    Only the items that pass `MIN_BASKETS` and `MAX_ITEMS` have entries.
    """
    counts = count_baskets(baskets.matrix)
    is_frequent = np.zeros(len(counts), bool)
    is_frequent[_select_best_sellers(counts, MAX_ITEMS)] = True
    normalized = sparse.csr_array(baskets.matrix * (is_frequent / np.sqrt(counts.clip(1))))
    normalized.eliminate_zeros()
    ids, cosines = find_similar_columns(normalized, count)
    rows, columns = np.nonzero(ids != EMPTY)
    entries = cosines[rows, columns], (rows, ids[rows, columns])
    return sparse.csr_array(entries, (len(counts), len(counts)))


def forecast_cosines(baskets: Baskets, split: TrainTestSplit) -> CsrArray:
    """Forecast the cosines of the likely complements in future baskets, as a symmetric matrix.

    The highest cosines are partly luck, and real ones fade. So the forecast is a regression of the
    cosines in `split.test` on those that were selected in `split.train`.
    """
    train_links, train_features = _select_candidates(get_baskets(split.train))
    links, features = _select_candidates(baskets)
    test = split.test.select_rows(split.test.items < split.train.n_items)
    if not len(test) or not train_links.nnz:
        return sparse.csr_array(links.shape)
    test_baskets = get_baskets(test)
    exposure = get_geometric_means(train_links, count_baskets(test_baskets.matrix))
    shared_counts = count_shared_baskets(test_baskets.matrix, train_links)
    # The counts are roughly Poisson, so their variance is proportional to the exposure.
    weights = np.sqrt(exposure)
    coefficients = np.linalg.lstsq(
        train_features * weights[:, None], shared_counts / weights.clip(1e-9)
    )[0]
    links.data = (features @ coefficients).clip(0, links.data)
    links.eliminate_zeros()
    return links


def find_substitutes(baskets: Baskets) -> CsrArray:
    """Return the share of their expected common baskets that substitutes lack, symmetrically.

    Substitutes have the same buyers in the same periods, but are seldom in one basket.
    """
    counts = count_baskets(baskets.matrix)
    items = _select_best_sellers(counts, MAX_SUBSTITUTE_ITEMS)
    matrix = baskets.matrix[:, items]
    n_baskets = len(baskets.consumers)

    def sum_rows(groups: Ints) -> CsrArray:
        membership = sparse.csr_array((np.ones(n_baskets), (groups, np.arange(n_baskets))))
        return sparse.csr_array(membership @ matrix)

    # The probability that two purchases of a consumer share a basket. Unequal sizes raise it, but
    # not for an item that is in nearly every basket, so it is capped at that of equal sizes.
    sizes = np.diff(baskets.matrix.indptr)
    n_visits, n_purchases, n_pairs = (
        np.bincount(baskets.consumers, weights) for weights in (None, sizes, sizes * (sizes - 1))
    )
    probability = np.minimum(1 / n_visits.clip(1), n_pairs / n_purchases.clip(1) ** 2)
    by_consumer = sum_rows(baskets.consumers)
    expected = (by_consumer.T @ (by_consumer * probability[:, None])).toarray()
    # Items of different seasons would otherwise look like substitutes.
    period_shares = sum_rows(np.arange(n_baskets) * N_PERIODS // n_baskets) / counts[items]
    expected *= np.minimum(1, N_PERIODS * (period_shares.T @ period_shares).toarray())

    observed = (matrix.T @ matrix).toarray()
    is_tested = expected > MIN_BASKETS
    threshold = SUBSTITUTE_SIGNIFICANCE / max(1, int(is_tested.sum()))
    rows, columns = np.nonzero(is_tested & (observed < MAX_SUBSTITUTE_RATIO * expected))
    observed = observed[rows, columns]
    expected = expected[rows, columns]
    is_significant = scipy.special.pdtr(observed, expected) < threshold
    coordinates = items[rows[is_significant]], items[columns[is_significant]]
    strengths = (1 - observed / expected)[is_significant]
    return sparse.csr_array((strengths, coordinates), (len(counts), len(counts)))


def count_shared_baskets(baskets: CsrArray, links: CsrArray) -> Floats:
    """Count the rows of `baskets` that hold both items of each entry of `links`."""
    counts = np.zeros(links.nnz)
    _count_links(SparseRows.from_sparse(baskets), SparseRows.from_sparse(links), counts)
    return counts


def get_geometric_means(links: CsrArray, item_counts: Ints) -> Floats:
    """Return the denominator of the cosine for each entry of `links`."""
    rows, columns = links.tocoo().coords
    return np.asarray(np.sqrt(item_counts[rows] * item_counts[columns].astype(float)))


def _select_best_sellers(counts: Ints, max_count: int) -> Ints:
    items = np.argsort(-counts, kind="stable")[:max_count]
    return np.sort(items[counts[items] >= MIN_BASKETS])


def _select_candidates(baskets: Baskets) -> tuple[CsrArray, Floats]:
    """Return the symmetric cosines, and for each the features of `forecast_cosines`."""
    nearest = find_nearest_copurchases(baskets, N_COMPLEMENTS)
    links = sparse.csr_array(nearest.maximum(nearest.T))
    # The cosine that one shared basket gives, which is the scale of the luck.
    resolution = 1 / get_geometric_means(links, count_baskets(baskets.matrix))
    return links, np.column_stack([links.data, np.sqrt(links.data * resolution)])


@jit_cached
def _count_links(baskets: SparseRows, links: SparseRows, counts: Floats) -> None:
    last_baskets = np.full(len(links.size), EMPTY)
    for basket in range(len(baskets.size)):
        items = get_row_ids(baskets, basket)
        for item in items:
            last_baskets[item] = basket
        for item in items:
            for entry, linked_item in enumerate(get_row_ids(links, item)):
                if last_baskets[linked_item] == basket:
                    counts[links.start[item] + entry] += 1
