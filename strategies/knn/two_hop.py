"""Item-CF's default scores on purchases, without computing any similarity.

Let R be the consumer-item matrix with each column divided by its norm, so that the cosines are R'R.
The scores of a consumer with the row x are x (R'R) = (x R') R: one hop from their items to all
buyers of those, and one from the buyers to all their items. That is far less work when there are
few consumers, each with many purchases. An entry of x R' is called the affinity with that buyer.
"""

from functools import cached_property
from itertools import chain

import numpy as np
from scipy import sparse

from strategies._kernels import jit_cached
from strategies._kernels.sparse_rows import SparseRows, get_row_ids, to_coordinates
from strategies._utils.arrays import EMPTY, Floats, Ints
from strategies._utils.threads import map_in_threads
from strategies.history import CsrArray
from strategies.knn.similarity import FIXED_POINT_SCALE, ProfileMatrix, round_fixed_point

POPULAR_ITEM_COUNT = 384  # the candidates for a shortlist
BLOCK_SIZE = 32  # the affinities of this many consumers stay in the CPU cache
TRANSPOSE_BLOCK_SIZE = 256  # this many items stay in the CPU cache during a transpose


class TwoHopScorer:
    """Sums each item's cosines with a consumer's other items.

    Attributes:
        profiles: The item profiles from which it was built.
    """

    def __init__(self, profiles: ProfileMatrix) -> None:
        self.profiles = profiles
        items, buyers = to_coordinates(profiles.rows)
        offsets = np.append(0, profiles.rows.size.cumsum())
        shape = len(profiles.rows.size), len(profiles.columns.size)
        self._item_vectors = sparse.csr_array((1 / profiles.norm[items], buyers, offsets), shape)
        # An item is not its own neighbor, so this is subtracted from its score.
        self._self_cosines = profiles.rows.size / np.maximum(1, profiles.norm) ** 2

    def compute_scores(self, consumers: Ints) -> Floats:
        """Return scores of shape `(len(consumers), n_items)`, with NaN where the sum is 0."""
        scores = np.empty((len(consumers), len(self.profiles.rows.size)))

        def score_part(part: slice) -> None:
            purchases = self.profiles.columns.take(consumers[part])
            sums = self._item_vectors @ self._compute_affinities(purchases).T
            rows, items = to_coordinates(purchases)
            sums[items, rows] -= self._self_cosines[items]
            _transpose_scores(sums, scores[part])

        map_in_threads(score_part, len(consumers), 2 * scores.size)
        return scores

    def score_shortlists(self, consumers: Ints, k: int) -> SparseRows | None:
        """Score popular items and a consumer's own, and keep those that no other could reach.

        Returns:
            Shortlists as `Scorer._score_shortlists` defines them, or None if most in the first
            block have fewer than `k` items, as they do when sales are spread evenly.
        """
        popular = self._popular_items
        first, *others = np.split(consumers, range(BLOCK_SIZE, len(consumers), BLOCK_SIZE))
        shortlists = self._score_block(first, popular)
        if np.median(shortlists.size) < k:
            return None

        def score_part(part: slice) -> list[SparseRows]:
            return [self._score_block(block, popular) for block in others[part]]

        parts = map_in_threads(score_part, len(others), len(consumers) * popular.vectors.nnz / 4)
        return SparseRows.concatenate([shortlists, *chain.from_iterable(parts)])

    @cached_property
    def _popular_items(self) -> "PopularItems":
        return PopularItems(self.profiles, self._item_vectors)

    def _compute_affinities(self, purchases: SparseRows) -> Floats:
        """Make the first hop, and return shape `(n_rows, n_consumers)`."""
        affinities = np.zeros((len(purchases.size), len(self.profiles.columns.size)))
        _add_affinities(self.profiles, purchases, affinities)
        return affinities

    def _score_block(self, consumers: Ints, popular: "PopularItems") -> SparseRows:
        purchases = self.profiles.columns.take(consumers)
        affinities = self._compute_affinities(purchases)
        rows, items = to_coordinates(purchases)
        indices = popular.indices[items]
        is_popular = indices != EMPTY
        sums = np.asarray(popular.vectors @ affinities.T)
        sums[indices[is_popular], rows[is_popular]] -= self._self_cosines[items[is_popular]]
        scores = np.empty(sums.shape[::-1])
        _transpose_scores(sums, scores)

        # A consumer's affinity with themselves is large, but adds only to their own items.
        is_self = np.arange(affinities.shape[1]) == consumers[:, None]
        bounds_by_count = popular.compute_tail_bounds(np.where(is_self, 0, affinities))
        bounds = bounds_by_count.max(axis=1)
        rows = rows[~is_popular]
        items = items[~is_popular]
        own_bounds = bounds_by_count[rows, self.profiles.rows.size[items] - 1]
        own_bounds += affinities[is_self][rows] / self.profiles.norm[items]
        is_candidate = own_bounds > bounds[rows]
        rows = rows[is_candidate]
        items = items[is_candidate]
        own_scores = _score_own_items(self.profiles, affinities, self._self_cosines, rows, items)

        popular_rows, indices = np.nonzero(scores > bounds[:, None])
        is_kept = own_scores > bounds[rows]
        values = np.append(scores[popular_rows, indices], own_scores[is_kept])
        rows = np.append(popular_rows, rows[is_kept])
        items = np.append(popular.items[indices], items[is_kept])
        order = np.argsort(rows, kind="stable")
        shortlists = SparseRows.allocate(np.bincount(rows, minlength=len(consumers)))
        return shortlists._replace(ids=items[order].astype(np.uint32), values=values[order])


class PopularItems:
    """The items with the most buyers, and an upper bound on the scores of the others, the tail.

    An item's score is at most the sum of its n buyers' affinities, over its norm. Affinities are
    nearly proportional to the buyers' mean affinities, so each is split into a multiple of the mean
    and a residual. The means' sum is known for every item, and the residuals' sum is at most that
    of the n largest.

    Attributes:
        items: The popular items.
        indices: Shape `(n_items,)`. Each item's index in `items`, or `EMPTY`.
        vectors: Their rows of R'.
    """

    def __init__(self, profiles: ProfileMatrix, item_vectors: CsrArray) -> None:
        buyer_counts = profiles.rows.size
        self.items = np.argsort(-buyer_counts, kind="stable")[:POPULAR_ITEM_COUNT]
        self.indices = np.full(len(buyer_counts), EMPTY)
        self.indices[self.items] = np.arange(len(self.items))
        self.vectors = item_vectors[self.items]

        self._means = item_vectors.T @ (buyer_counts / len(profiles.columns.size))
        is_tail = (self.indices == EMPTY) & (buyer_counts > 0)
        # Both are indexed by the number of buyers minus 1, which determines the norm.
        groups = buyer_counts[is_tail] - 1
        self._max_mean_scores, self._inverse_norms = np.zeros((2, groups.max(initial=0) + 1))
        mean_scores = np.asarray(item_vectors @ self._means)
        np.maximum.at(self._max_mean_scores, groups, mean_scores[is_tail])
        self._inverse_norms[groups] = 1 / profiles.norm[is_tail]

    def compute_tail_bounds(self, affinities: Floats) -> Floats:
        """Return, at `[row, n - 1]`, a bound on the rounded score of a tail item with n buyers."""
        multiples = affinities.sum(axis=1, keepdims=True) / (self._means.sum() or 1)
        residuals = np.sort(affinities - multiples * self._means)[:, ::-1]
        max_sums = residuals[:, : len(self._inverse_norms)].cumsum(axis=1)
        bounds = multiples * self._max_mean_scores + max_sums * self._inverse_norms
        return np.asarray(bounds * (1 + 1 / FIXED_POINT_SCALE) + 1 / FIXED_POINT_SCALE)


@jit_cached
def _add_affinities(profiles: ProfileMatrix, purchases: SparseRows, affinities: Floats) -> None:
    for row in range(len(affinities)):
        for item in get_row_ids(purchases, row):
            weight = 1 / profiles.norm[item]
            for buyer in get_row_ids(profiles.rows, item):
                affinities[row, buyer] += weight


@jit_cached
def _score_own_items(
    profiles: ProfileMatrix, affinities: Floats, self_cosines: Floats, rows: Ints, items: Ints
) -> Floats:
    """Make the second hop from each of `rows` to the corresponding one of its `items`."""
    scores = np.empty(len(rows))
    for index, item in enumerate(items):
        weight = 1 / profiles.norm[item]
        row = np.uint64(rows[index])
        total = 0.0
        for buyer in get_row_ids(profiles.rows, item):
            total += weight * affinities[row, buyer]
        scores[index] = round_fixed_point(total - self_cosines[item])
    return scores


@jit_cached
def _transpose_scores(sums: Floats, scores: Floats) -> None:
    """Write the rounded transpose of `sums` to `scores`, with NaN where it is not positive."""
    for start in range(0, len(sums), TRANSPOSE_BLOCK_SIZE):
        for row in range(len(scores)):
            end = min(start + TRANSPOSE_BLOCK_SIZE, len(sums))
            for item in range(np.uint64(start), np.uint64(end)):
                total = round_fixed_point(sums[item, row])
                scores[row, item] = total if total > 0 else np.nan
