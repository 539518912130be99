"""Exact top scores of item-CF on purchases, which reads only the heads of long neighbor lists.

A blockbuster is similar to nearly every item, but only slightly to most. The head of a list is its
largest similarities, and its cutoff is the smallest of those, or 0 if the head is the whole list.
Counting the cutoff for each similarity outside a head gives an upper bound on every score. Only the
items with the highest bounds are then scored from the whole lists.
"""

import numpy as np

from strategies._kernels import jit_cached
from strategies._kernels.keyed_random import Key
from strategies._kernels.sparse_rows import (
    SparseRows,
    get_row_ids,
    get_row_values,
    sum_column_weights,
    to_coordinates,
)
from strategies._kernels.top_k import select_top_k
from strategies._utils.arrays import BATCH_CELLS, Floats, Ints, split_ragged_batches
from strategies._utils.threads import map_in_threads
from strategies.knn.aggregation import ScoreAggregation, aggregate_sparse_scores

HEAD_SIZE = 32  # in addition to k
EXTRA_CANDIDATES = 8  # in addition to k and the consumer's own items
MAX_PROFILE_SIZE = 24  # the cutoffs of more items sum to a bound that prunes too little
MIN_SAVINGS = 4  # pruning is tried if it would read this many times fewer similarities


def score_by_heads(purchases: SparseRows, neighbors: SparseRows, k: int) -> SparseRows | None:
    """Return shortlists as `Scorer._score_shortlists` defines them, or None if they save nothing.

    Args:
        purchases: Each consumer's items, with values of 1.
        neighbors: For each of those items, its similarities, which must be >= 0 and fixed-point,
            so that their sums are exact in any order.
        k: The number of positions on a slate.
    """
    n_items = len(neighbors.size)
    head_size = HEAD_SIZE + k
    term_counts = sum_column_weights(purchases, neighbors.size)
    is_pruned = term_counts > MIN_SAVINGS * head_size * purchases.size
    is_pruned &= purchases.size <= MAX_PROFILE_SIZE
    purchases = purchases._replace(size=purchases.size * is_pruned)
    is_purchased = np.bincount(to_coordinates(purchases)[1], minlength=n_items) > 0
    neighbors = neighbors._replace(size=neighbors.size * is_purchased)
    if term_counts[is_pruned].sum() <= MIN_SAVINGS * neighbors.size.sum():
        return None
    heads, cutoffs = _select_largest(neighbors, np.full(n_items, head_size))
    heads.values[:] -= cutoffs.repeat(heads.size)

    def score_batch(batch: SparseRows) -> SparseRows:
        # The user-based product accepts entries of 0 in `heads`.
        aggregation = ScoreAggregation(normalize=False, is_user_based=True)
        excesses = aggregate_sparse_scores(batch, heads, n_items, aggregation)
        candidates, excess_cutoffs = _select_largest(excesses, k + EXTRA_CANDIDATES + batch.size)
        rows, items = to_coordinates(batch)
        bounds = np.bincount(rows, cutoffs[items], len(batch.size)) + excess_cutoffs
        buyers = batch.transpose(n_items)
        _score_candidates(buyers, neighbors, bounds, np.zeros(n_items), candidates)
        return candidates

    head_term_counts = head_size * purchases.size

    def score_part(part: slice) -> list[SparseRows]:
        batches = split_ragged_batches(head_term_counts[part], BATCH_CELLS)
        return [score_batch(purchases.take(part).take(batch)) for batch in batches]

    parts = map_in_threads(score_part, len(is_pruned), 2 * head_term_counts.sum())
    return SparseRows.concatenate([batch for part in parts for batch in part])


def _select_largest(matrix: SparseRows, counts: Ints) -> tuple[SparseRows, Floats]:
    """Return each row's `counts` largest entries, and a bound on its others, which are >= 0."""
    largest = select_top_k(matrix, counts, Key(0), np.arange(len(counts)))
    is_full = largest.size == counts
    cutoffs = np.zeros(len(counts))
    cutoffs[is_full] = largest.values[(largest.start + counts - 1)[is_full]]
    return largest, cutoffs


@jit_cached
def _score_candidates(
    buyers: SparseRows,
    neighbors: SparseRows,
    bounds: Floats,
    similarities: Floats,
    candidates: SparseRows,
) -> None:
    """Set the values of `candidates` to their scores, or to NaN where those are within `bounds`.

    Each item's neighbor list is expanded once into `similarities`, a buffer of zeros.
    """
    for row in range(len(bounds)):
        scores = get_row_values(candidates, row)
        for index in range(len(scores)):
            scores[index] = 0.0
    for item in range(len(buyers.size)):
        if not buyers.size[item]:
            continue
        neighbor_ids = get_row_ids(neighbors, item)
        neighbor_values = get_row_values(neighbors, item)
        for index in range(len(neighbor_ids)):
            similarities[neighbor_ids[index]] = neighbor_values[index]
        for buyer in get_row_ids(buyers, item):
            start = np.uint64(candidates.start[buyer])
            for offset in range(start, start + np.uint64(candidates.size[buyer])):
                candidates.values[offset] += similarities[candidates.ids[offset]]
        for neighbor in neighbor_ids:
            similarities[neighbor] = 0.0
    for row in range(len(bounds)):
        scores = get_row_values(candidates, row)
        for index in range(len(scores)):
            scores[index] = scores[index] if scores[index] > bounds[row] else np.nan
