"""Exact nearest-neighbor search on demand, by the cheapest of three methods.

- `CooccurrenceMatrix`, if it fits in memory and the profiles are few or most pairs overlap.
- `PrefixIndex`, for short profiles of purchases when the matrix does not fit.
- `InvertedIndexSearch` otherwise.

A profile at similarity 0 is called unrelated. It is nearer than one at a negative similarity, but
it contributes to a score only under equal weights.
"""

import attrs
import numpy as np

from strategies._kernels import jit_cached
from strategies._kernels.keyed_random import Key, derive_key, draw_key, sample_uniform
from strategies._kernels.sparse_rows import SparseRowCache, SparseRows, get_row_ids, get_row_values
from strategies._kernels.top_k import select_top_k
from strategies._utils.arrays import BATCH_CELLS, CACHE_CELLS, Bools, Ints, split_ragged_batches
from strategies._utils.threads import map_in_threads
from strategies.history import History
from strategies.knn.prefix_index import PrefixIndex
from strategies.knn.similarity import (
    CooccurrenceMatrix,
    InvertedIndexSearch,
    NeighborConfig,
    ProfileStore,
)

MAX_MATRIX_BYTES = 1 << 28
SMALL_MATRIX_PROFILES = 512  # a matrix row this short is as fast as any inverted index search
MAX_PREFIX_QUERY_SIZE = 24  # prefix filtering prunes too few candidates of a longer profile
# Costs of the prefix index, in units of one posting that `InvertedIndexSearch` scans.
INDEX_ENTRY_COST = 6  # to build one posting
LOOKUP_COST = 20  # to search one posting list for one neighbor


@attrs.define
class RequestState:
    """The state that the batches of one request share. The identity of `rng` identifies it."""

    rng: np.random.Generator | None = None
    tie_key: Key = attrs.field(factory=Key)
    prefix_index: PrefixIndex | None = None


class NeighborSearch:
    """Finds nearest neighbors among profiles that grow over time.

    Attributes:
        profiles: The current profiles. Every update replaces this object.
    """

    def __init__(self, profile_count: int, column_count: int, config: NeighborConfig) -> None:
        self._store = ProfileStore(profile_count, column_count, config)
        self._profile_count = profile_count
        self._config = config
        self._matrix_fits = 8 * config.sum_count * profile_count**2 <= MAX_MATRIX_BYTES
        self._cooccurrences: CooccurrenceMatrix | None = None
        self._cache: SparseRowCache | None = None
        self._request = RequestState()
        self.profiles = self._store.matrix
        self._update_cooccurrences()

    def update(self, new: History, *, by_consumer: bool) -> None:
        """Add the entries of `new` to the profiles: consumers if `by_consumer`, or else items."""
        if not len(new):
            return
        has_changed_ratings = self._store.update(new, by_consumer=by_consumer)
        if has_changed_ratings:
            self._cooccurrences = None  # its sums contain the previous ratings
        self.profiles = self._store.matrix
        self._request = RequestState()
        self._update_cooccurrences()

    def split_batches(self, rows: Ints) -> list[slice]:
        """Split `rows` into slices whose neighbor lists take bounded memory."""
        return split_ragged_batches(self._count_max_neighbors(rows), BATCH_CELLS)

    def find_neighbors(self, rows: Ints, rng: np.random.Generator) -> SparseRows:
        """Return the neighbors and their weights, with one row for each entry of `rows`."""
        self._start_request(rng)
        unique_rows, inverse = np.unique(rows, return_inverse=True)
        return self._search(unique_rows).take(inverse)

    def find_neighbors_cached(self, rows: Ints, rng: np.random.Generator) -> SparseRows:
        """Find the neighbors of the distinct profiles `rows`, reusing those of the same request.

        Returns:
            The neighbors and their weights, indexed by profile, and valid for at least `rows`.
        """
        self._start_request(rng)
        cache = self._cache = self._cache or SparseRowCache(self._profile_count)
        rows = rows[~cache.is_cached[rows]]
        if len(rows):
            max_neighbors = self._count_max_neighbors(rows)
            if max_neighbors.sum() > BATCH_CELLS:
                cache.reserve(max_neighbors.sum())
            for batch in split_ragged_batches(max_neighbors, BATCH_CELLS):
                cache.add(rows[batch], self._search(rows[batch]))
        return cache.rows

    def _start_request(self, rng: np.random.Generator) -> None:
        if rng is not self._request.rng:
            self._request = RequestState(rng, draw_key(rng))
            if self._cache:
                self._cache.clear()

    def _search(self, rows: Ints) -> SparseRows:
        use_index = self._should_use_prefix_index(rows)
        if not use_index.any():
            return self._search_exhaustively(rows)
        parts = self._search_prefix_index(rows[use_index])
        parts.append(self._search_exhaustively(rows[~use_index]))
        original_order = np.argsort(np.argsort(~use_index, kind="stable"))
        return SparseRows.concatenate(parts).take(original_order)

    def _should_use_prefix_index(self, rows: Ints) -> Bools:
        """Mark the rows for which the index is faster, if their savings exceed its build cost."""
        config = self._config
        has_negative_weights = config.use_pearson and config.allow_negative
        if self._matrix_fits or config.has_ratings or config.equal_weights or has_negative_weights:
            return np.zeros(len(rows), bool)
        sizes = self.profiles.rows.size[rows]
        savings = self.profiles.count_postings(rows) - LOOKUP_COST * config.k * sizes
        is_faster: Bools = (savings > 0) & (sizes <= MAX_PREFIX_QUERY_SIZE)
        build_cost = 0 if self._request.prefix_index else INDEX_ENTRY_COST * self._store.entry_count
        return is_faster & bool(savings[is_faster].sum() > build_cost)

    def _search_prefix_index(self, rows: Ints) -> list[SparseRows]:
        tie_key = self._request.tie_key
        index = self._request.prefix_index or PrefixIndex.from_profiles(self.profiles, tie_key)
        self._request.prefix_index = index

        def search_part(part: slice) -> SparseRows:
            return index.find_neighbors(self.profiles, self._config, rows[part], tie_key)

        return map_in_threads(search_part, len(rows), 100 * self._config.k * len(rows))

    def _search_exhaustively(self, rows: Ints) -> SparseRows:
        """Compute the similarity to every overlapping profile, and select the nearest."""
        max_candidates = self._count_max_candidates(rows)

        def search_part(part: slice) -> list[SparseRows]:
            method = self._cooccurrences or InvertedIndexSearch(self._profile_count, self._config)
            results = []
            for batch in split_ragged_batches(max_candidates[part], CACHE_CELLS):
                batch_rows = rows[part][batch]
                similarities = method.compute_similarities(self.profiles, batch_rows)
                results.append(self._select_neighbors(similarities, batch_rows))
            return results

        parts = map_in_threads(search_part, len(rows), 4 * max_candidates.sum())
        return SparseRows.concatenate([batch for part in parts for batch in part])

    def _select_neighbors(self, similarities: SparseRows, rows: Ints) -> SparseRows:
        """Select and weight the k nearest. A profile absent from `similarities` is unrelated."""
        config = self._config
        tie_key = self._request.tie_key
        if config.k == self._profile_count - 1 and not config.equal_weights:
            return similarities
        unrelated_counts = np.zeros(len(rows), np.int64)
        if config.allow_negative or config.equal_weights:
            _count_unrelated(similarities, self._profile_count, config.k, unrelated_counts)
        nearest = select_top_k(
            similarities, config.k - unrelated_counts, tie_key, rows, ignored_value=0.0
        )
        if not config.equal_weights:
            return nearest
        neighbors = SparseRows.allocate(np.full(len(rows), config.k))
        is_excluded = np.zeros(self._profile_count, bool)
        _assign_equal_weights(similarities, nearest, rows, tie_key, is_excluded, neighbors)
        return neighbors

    def _count_max_neighbors(self, rows: Ints) -> Ints:
        # A row of the co-occurrence matrix also has an entry for the profile itself.
        counts = np.full(len(rows), self._config.k + 1)
        if counts.sum() > BATCH_CELLS and not self._config.equal_weights:
            np.minimum(counts, self._count_max_candidates(rows), out=counts)
        return counts

    def _count_max_candidates(self, rows: Ints) -> Ints:
        if self._cooccurrences:
            return np.full(len(rows), self._profile_count)
        return np.minimum(self.profiles.count_postings(rows), self._profile_count)

    def _update_cooccurrences(self) -> None:
        """Maintain the matrix if it fits and is faster."""
        sizes = self.profiles.columns.size
        count = self._profile_count
        if self._matrix_fits and is_matrix_faster(count, float(sizes @ sizes)):
            self._cooccurrences = self._cooccurrences or CooccurrenceMatrix(count, self._config)
            self._cooccurrences.add_cursors(self.profiles)


def is_matrix_faster(profile_count: int, total_postings: float) -> bool:
    """Return whether a matrix row is short, or shorter than the mean scan of the inverted index."""
    return profile_count <= SMALL_MATRIX_PROFILES or total_postings > profile_count**2


@jit_cached
def _count_unrelated(similarities: SparseRows, profile_count: int, k: int, out: Ints) -> None:
    """Write the number of unrelated profiles among each row's `k` nearest to `out`."""
    for row in range(len(out)):
        values = get_row_values(similarities, row)
        nonzero_count = 0
        positive_count = 0
        for index in range(len(values)):
            nonzero_count += values[index] != 0
            positive_count += values[index] > 0
        out[row] = min(profile_count - 1 - nonzero_count, max(0, k - positive_count))


@jit_cached
def _assign_equal_weights(
    similarities: SparseRows,
    nearest: SparseRows,
    rows: Ints,
    tie_key: Key,
    is_excluded: Bools,
    out: SparseRows,
) -> None:
    """Write `nearest` to `out` with weights of 1 or -1, padded with random unrelated profiles."""
    for index, row in enumerate(rows):
        ids = get_row_ids(out, index)
        weights = get_row_values(out, index)
        nearest_ids = get_row_ids(nearest, index)
        nearest_similarities = get_row_values(nearest, index)
        for slot in range(len(nearest_ids)):
            neighbor = nearest_ids[slot]
            sign = np.sign(nearest_similarities[slot])
            ids[slot] = neighbor
            weights[slot] = sign
        if len(nearest_ids) == len(ids):
            continue

        candidates = get_row_ids(similarities, index)
        candidate_similarities = get_row_values(similarities, index)
        for slot in range(len(candidates)):
            is_excluded[candidates[slot]] = candidate_similarities[slot] != 0
        is_excluded[row] = True
        sample_index = len(is_excluded)  # `select_top_k` uses the lower indices of this stream
        for slot in range(len(nearest_ids), len(ids)):
            sampled = row
            while is_excluded[sampled]:
                uniform_sample = sample_uniform(derive_key(tie_key, row), sample_index)
                sampled = int(uniform_sample * len(is_excluded))
                sample_index += 1
            is_excluded[sampled] = True
            ids[slot] = sampled
            weights[slot] = 1.0

        is_excluded[row] = False
        for profile in candidates:
            is_excluded[profile] = False
        for profile in ids:
            is_excluded[profile] = False
