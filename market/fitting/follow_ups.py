"""Fitting how a basket raises the odds of other items in the consumer's next basket.

The null model has a fixed effect for each visit, and for each item by consumer (taste), by period
(season) and by basket size. A link is an excess of transitions over that model. Its noise is
measured by contrasts between halves of the consumers, in which any real excess cancels.
"""

import math
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import scipy  # which loads a submodule when it is first used
from scipy import sparse

from market.model.fitted.affinity import ItemWeights
from market.model.fitted.dataset import InteractionDataset
from market.model.fitted.follow_ups import FollowUps
from market.model.links import combine_links
from market.model.pairs import add_sparse_entries
from strategies._kernels.sparse_rows import SparseRows, to_coordinates
from strategies._utils.arrays import Floats, Ints
from strategies.history import CsrArray

MAX_ITEMS = 1000  # the best sellers; the others have too few transitions to show a link
MAX_PURCHASES = 400_000  # beyond which consumers are sampled
MAX_SPAN_VISITS = 20  # that share one taste, which bounds the cells for each purchase
MIN_PERIOD_VISITS = 50  # with fewer, the seasonal effects would absorb a real link
MIN_TRANSITIONS = 200  # with fewer, the contrasts are too erratic to measure the noise
NOISE_MARGIN = 1.25  # by which a pattern must exceed the strongest one in any contrast
MIN_LIFT = 1.5
MAX_LINKS = 50  # from one item
MAX_SCALE = 3.0  # of the log lifts; the likelihood has no maximum if a follow-up is certain
N_ITERATIONS = 6  # of iterative proportional fitting

# The rows of a Hadamard matrix that split four groups of consumers into halves.
CONTRASTS = np.array([[1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]], np.float32)


def fit_follow_ups(dataset: InteractionDataset) -> FollowUps | None:
    """Return the follow-up effects in `dataset`, or None if it shows none."""
    visits = _Visits.from_dataset(dataset)
    sales: Floats = visits.baskets.sum(axis=0)
    items = np.sort(np.argsort(-sales, kind="stable")[: min(MAX_ITEMS, np.count_nonzero(sales))])
    if np.count_nonzero(visits.previous.sum(axis=1)) < MIN_TRANSITIONS or len(items) < 2:
        return None
    null_model = _NullModel(visits, items)
    lifts = _estimate_lifts(visits, items, null_model.get_residuals())
    sources, targets = np.nonzero(lifts >= MIN_LIFT)
    if not len(sources):
        return None
    entries = np.log(lifts[sources, targets]), (items[sources], items[targets])
    links = ItemWeights.from_matrix(sparse.csr_array(entries, (dataset.n_items,) * 2))
    scale = null_model.fit_scale(combine_links(links.rows, SparseRows.from_sparse(visits.previous)))
    if not scale:
        return None
    links = links.scale(scale)
    return FollowUps(links=links, offsets=_fit_offsets(visits, links))


class _Visits(NamedTuple):
    """The visits with a purchase, sorted by consumer and then by step.

    Attributes:
        consumers: Numbered from 0 without gaps, `(n_visits,)`.
        steps: The step of each visit.
        baskets: 1 for each purchase, `(n_visits, n_items)`.
        previous: The basket of the consumer's previous visit, which is empty at the first.
    """

    consumers: Ints
    steps: Ints
    baskets: CsrArray
    previous: CsrArray

    @classmethod
    def from_dataset(cls, dataset: InteractionDataset) -> Self:
        stride = math.ceil(len(dataset) / MAX_PURCHASES)
        sample = dataset.select_rows(dataset.consumers % stride == 0)
        n_steps = dataset.last_step + 1
        keys, rows = np.unique(sample.consumers * n_steps + sample.steps, return_inverse=True)
        consumers = np.unique(keys // n_steps, return_inverse=True)[1]
        entries = np.ones(len(sample)), (rows, sample.items)
        baskets = sparse.csr_array(entries, (len(keys), dataset.n_items))
        returns = np.flatnonzero(np.diff(consumers) == 0) + 1
        shift = sparse.csr_array((np.ones(len(returns)), (returns, returns - 1)), (len(keys),) * 2)
        return cls(consumers, keys % n_steps, baskets, shift @ baskets)


class _NullModel:
    """A Poisson model of the purchases of `items`, with fixed effects and without order.

    It has a cell for each visit and item whose fixed effects are not 0.
    """

    def __init__(self, visits: _Visits, items: Ints) -> None:
        baskets = visits.baskets[:, items]
        visit_ids = np.arange(len(visits.steps))
        visit_numbers = visit_ids - np.searchsorted(visits.consumers, visits.consumers)
        spans = np.cumsum(visit_numbers % MAX_SPAN_VISITS == 0) - 1
        earlier_counts = np.searchsorted(np.sort(visits.steps), visits.steps)
        periods = np.unique(earlier_counts // MIN_PERIOD_VISITS, return_inverse=True)[1]

        span_items = sparse.csr_array((np.ones(len(spans)), (spans, visit_ids))) @ baskets
        span_items.data = np.arange(1.0, span_items.nnz + 1)  # numbers the taste effects
        cells = span_items[spans].tocoo()
        rows, columns = (ids.astype(np.int64) for ids in cells.coords)
        season_ids = periods[rows] * len(items) + columns
        purchases = np.zeros(len(rows))
        add_sparse_entries(purchases, rows, columns, SparseRows.from_sparse(baskets))
        is_possible = np.bincount(season_ids, purchases)[season_ids] > 0
        sizes = np.diff(baskets.indptr)
        is_possible &= sizes[rows] > 0
        # An item that is often bought alone, such as fuel, would otherwise follow every item,
        # because `_estimate_lifts` gives small baskets more weight.
        size_ids = np.log2(sizes.clip(1)).astype(np.int64)[rows] * len(items) + columns

        self._items = items
        self._shape = baskets.shape
        self._rows = rows[is_possible]
        self._columns = columns[is_possible]
        self._purchases = purchases[is_possible]
        taste_ids = cells.data.astype(np.int64)
        effect_ids = (ids[is_possible] for ids in (rows, size_ids, season_ids, taste_ids))
        self._margins = [(ids, np.bincount(ids, self._purchases)) for ids in effect_ids]
        self._residuals = self._purchases - self._predict(np.ones(len(self._rows)))

    def get_residuals(self) -> CsrArray:
        """Return the purchases minus their expected values, `(n_visits, len(items))`."""
        return sparse.csr_array((self._residuals, (self._rows, self._columns)), self._shape)

    def fit_scale(self, effects: SparseRows) -> float:
        """Return the maximum-likelihood factor on `effects`, which has log odds for each visit."""
        feature = np.zeros(len(self._rows))
        add_sparse_entries(feature, self._rows, self._items[self._columns], effects)

        @cache
        def compute_gradient(scale: float) -> float:
            if not scale:
                return float(feature @ self._residuals)
            return float(feature @ (self._purchases - self._predict(np.exp(scale * feature))))

        if compute_gradient(0.0) <= 0:
            return 0.0
        if compute_gradient(MAX_SCALE) >= 0:
            return MAX_SCALE
        return float(scipy.optimize.brentq(compute_gradient, 0.0, MAX_SCALE, xtol=0.02))

    def _predict(self, odds: Floats) -> Floats:
        """Scale `odds` in place, to match the purchases within every fixed effect."""
        for _ in range(N_ITERATIONS):
            for ids, totals in self._margins:
                odds *= (totals / np.maximum(np.bincount(ids, odds), 1e-300))[ids]
        return odds


def _estimate_lifts(visits: _Visits, items: Ints, residuals: CsrArray) -> Floats:
    """Return the factor by which each of `items` raises the sales of each in the next basket.

    It is 1 except for patterns that exceed the noise. A pattern is either one pair, or a singular
    vector, which pools the pairs between two groups of items.
    """
    baskets = visits.baskets[:, items]
    previous = visits.previous[:, items]
    # These weights give every transition the same noise, so large baskets do not dominate.
    weights = np.maximum(1, previous.sum(axis=1) * baskets.sum(axis=1)) ** -0.5
    previous = sparse.csr_array(previous * weights[:, None])
    n_groups = CONTRASTS.shape[1]
    group_masks = (visits.consumers % n_groups == group for group in range(n_groups))
    group_excess = np.array(
        [(previous[mask].T @ residuals[mask]).toarray() for mask in group_masks], np.float32
    )
    group_excess[:, np.arange(len(items)), np.arange(len(items))] = 0  # repeats have their own fit
    excess = group_excess.sum(axis=0)
    contrasts = np.tensordot(CONTRASTS, group_excess, 1)

    counts = (previous.T @ baskets).toarray()
    # The pseudo-counts keep one transition between two rare items from dominating.
    source_totals, target_totals = (
        totals + 0.1 * totals.mean() + 1e-9 for totals in (counts.sum(axis=1), counts.sum(axis=0))
    )
    baseline = np.outer(source_totals, target_totals / target_totals.sum())

    pair_noise = np.sqrt(np.maximum(2 * counts - excess, 0) + 1)  # observed plus expected
    threshold = NOISE_MARGIN * np.abs(contrasts / pair_noise).max()
    pair_excess = np.where(excess > threshold * pair_noise, excess, 0)
    noise = np.sqrt(baseline, dtype=np.float32)
    pooled_excess = noise * _shrink_singular_values(excess / noise, contrasts / noise)
    lifts = 1 + np.maximum(pair_excess, pooled_excess) / baseline
    np.fill_diagonal(lifts, 1)
    np.put_along_axis(lifts, lifts.argsort(axis=1)[:, :-MAX_LINKS], 1, axis=1)
    return np.asarray(lifts)


def _shrink_singular_values(matrix: Floats, noise_matrices: Floats) -> Floats:
    """Denoise a square `matrix` by the shrinker of Gavish and Donoho (2017) for squared error."""
    edge = max(map(_compute_spectral_norm, noise_matrices))
    if _compute_spectral_norm(matrix) <= NOISE_MARGIN * edge:
        return np.zeros_like(matrix)
    # Only the few singular vectors above the edge are needed, which the Gram matrix gives sooner.
    gram = np.matmul(matrix.T, matrix, dtype=float)
    squares, vectors = scipy.linalg.eigh(gram, subset_by_value=(edge**2, np.inf))
    return np.asarray(matrix @ vectors * np.sqrt(1 - edge**2 / squares) @ vectors.T)


def _compute_spectral_norm(matrix: Floats) -> float:
    if not matrix.any():  # ARPACK rejects it
        return 0.0
    start = np.random.default_rng(0).random(len(matrix), np.float32)
    return float(scipy.sparse.linalg.svds(matrix, 1, tol=0.1, v0=start)[1][0])


def _fit_offsets(visits: _Visits, links: ItemWeights) -> Floats:
    """Return the `FollowUps.offsets` that keep the items' shares in the later half of `visits`."""
    is_recent = visits.steps >= np.median(visits.steps)
    sizes: Floats = visits.baskets[is_recent].sum(axis=1)
    shares = np.append(visits.baskets[is_recent].sum(axis=0), 0) + 0.5
    shares /= shares.sum()
    effects = combine_links(links.rows, SparseRows.from_sparse(visits.previous[is_recent]))
    rows, items = to_coordinates(effects)
    factors = np.exp(effects.values)

    def compute_inclusion(pick_probability: Floats) -> Floats:  # a basket holds an item once
        return np.asarray(1 - (1 - pick_probability) ** sizes[rows])

    odds = shares.copy()
    for _ in range(2 * N_ITERATIONS):
        totals = odds.sum() + np.bincount(rows, odds[items] * (factors - 1), len(sizes))
        unlinked = odds[items] / totals[rows]
        gains = compute_inclusion(unlinked * factors) - compute_inclusion(unlinked)
        sales = odds * (sizes / totals).sum() + np.bincount(items, gains, len(shares))
        # Dividing by the mean total keeps the average interest in an offer unchanged.
        odds *= shares * sales.sum() / sales / np.average(totals, weights=sizes)
    return np.asarray(np.log(odds / shares))
