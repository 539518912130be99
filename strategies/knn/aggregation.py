"""Aggregation of neighbors into item scores, as a sparse product of similarities and ratings."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from strategies._kernels import jit_cached, jit_inline
from strategies._kernels.primitives import prefetch
from strategies._kernels.sparse_rows import (
    Ids,
    SparseRows,
    get_row_ids,
    get_row_values,
    sum_column_weights,
)
from strategies._utils.arrays import Floats
from strategies._utils.threads import map_in_threads
from strategies.history import CsrArray
from strategies.knn.similarity import round_fixed_point


class ScoreAggregation(NamedTuple):
    """How the product `left @ right` of similarities and ratings is converted to scores.

    Attributes:
        normalize: Divide each sum by the sum of its absolute similarities.
        is_user_based: `left` holds the similarities and `right` the ratings, not the reverse.
        origin: Subtracted from every rating.
        left_means: If user-based and normalized, added to the scores of each row of `left`.
        right_means: If user-based and normalized, subtracted from each row of `right` instead of
            `origin`.
    """

    normalize: bool
    is_user_based: bool
    origin: float = 0.0
    left_means: Floats = np.empty(0)
    right_means: Floats = np.empty(0)


def aggregate_scores(
    left: SparseRows, right: SparseRows, n_items: int, aggregation: ScoreAggregation
) -> CsrArray:
    """Compute item scores from the product `left @ right`.

    Args:
        left: For each consumer, their neighbors (user-based) or their ratings (item-based).
        right: Indexed by the ids in `left`: each neighbor's ratings, or each item's neighbors.

    Returns:
        Shape `(n_consumers, n_items)`. An item to which no neighbor contributes has no entry.
    """
    total_terms = sum_column_weights(left, right.size).sum()
    # No item is its own neighbor, so only rows that store their zeros can have `n_items` entries.
    is_dense = not aggregation.is_user_based and 0 < total_terms == n_items * left.size.sum()

    def score_part(part: slice) -> SparseRows:
        rows = left.take(part)
        if not is_dense:
            part_aggregation = aggregation._replace(left_means=aggregation.left_means[part])
            return aggregate_sparse_scores(rows, right, n_items, part_aggregation)
        scores = _allocate_scores(rows, right, n_items)
        totals, weights = np.zeros((2, n_items))
        used = _aggregate_dense(rows, right, aggregation, totals, weights, scores)
        return scores.truncate_storage(used)

    cell_count = total_terms / 8 if is_dense else total_terms + 4 * left.size.sum()
    scores = SparseRows.concatenate(map_in_threads(score_part, len(left.size), cell_count))
    offsets = np.append(scores.start, len(scores.ids)).astype(np.int32)
    return sparse.csr_array(
        (scores.values, scores.ids.view(np.int32), offsets), shape=(len(left.size), n_items)
    )


def aggregate_sparse_scores(
    left: SparseRows, right: SparseRows, n_items: int, aggregation: ScoreAggregation
) -> SparseRows:
    """Compute the scores of `aggregate_scores` as sparse rows, on one thread."""
    scores = _allocate_scores(left, right, n_items)
    used = _aggregate_sparse(left, right, aggregation, np.zeros(n_items, complex), scores)
    return scores.truncate_storage(used)


def _allocate_scores(left: SparseRows, right: SparseRows, n_items: int) -> SparseRows:
    capacity = np.minimum(sum_column_weights(left, right.size), n_items).sum() + 1
    return SparseRows.create_empty(len(left.size), capacity)


@jit_cached
def _aggregate_sparse(
    left: SparseRows,
    right: SparseRows,
    aggregation: ScoreAggregation,
    sums: NDArray[np.complex128],
    scores: SparseRows,
) -> int:
    """Write the scores to `scores`, and return their count.

    An item's total and weight are the parts of one complex number, so one addition updates both.
    `count` advances by a boolean to avoid a branch.
    """
    used = 0
    for row in range(len(left.size)):
        items = scores.ids[used:]
        values = scores.values[used:]
        count = np.uint64(0)
        right_rows = get_row_ids(left, row)
        left_values = get_row_values(left, row)
        _prefetch_rows(right, right_rows)
        for index, right_row in enumerate(right_rows):
            start = np.uint64(right.start[right_row])
            left_value = left_values[index]
            if left_value == 0 and aggregation.is_user_based:
                continue
            if not aggregation.is_user_based:
                left_value -= aggregation.origin
                mean = 0.0
            elif aggregation.normalize:
                mean = aggregation.right_means[right_row]
            else:
                mean = aggregation.origin
            for offset in range(start, start + np.uint64(right.size[right_row])):
                item = right.ids[offset]
                right_value = right.values[offset]
                similarity = left_value if aggregation.is_user_based else right_value
                previous = sums[item]
                items[count] = item
                count += np.uint64(previous.imag == 0)
                sums[item] = previous + complex(left_value * (right_value - mean), abs(similarity))
        has_baseline = aggregation.is_user_based and aggregation.normalize
        baseline = aggregation.left_means[row] if has_baseline else 0.0
        for index in range(count):
            total = sums[items[index]].real
            weight = sums[items[index]].imag
            values[index] = (
                round_fixed_point(baseline + total / weight) if aggregation.normalize else total
            )
            sums[items[index]] = 0
        scores.start[row] = used
        scores.size[row] = count
        used += scores.size[row]
    return used


@jit_inline
def _prefetch_rows(matrix: SparseRows, rows: Ids) -> None:
    """Overlap the cache misses for `rows`, which are far apart in a large market."""
    for row in rows:
        prefetch(matrix.size, row)
        prefetch(matrix.ids, matrix.start[row])
        prefetch(matrix.values, matrix.start[row])


@jit_cached
def _aggregate_dense(
    ratings: SparseRows,
    similarities: SparseRows,
    aggregation: ScoreAggregation,
    totals: Floats,
    weights: Floats,
    scores: SparseRows,
) -> int:
    """Aggregate like `_aggregate_sparse`, for `similarities` that store every item in order."""
    used = 0
    for row in range(len(ratings.size)):
        items = scores.ids[used:]
        values = scores.values[used:]
        count = np.uint64(0)
        row_ratings = get_row_values(ratings, row) - aggregation.origin
        _add_dense_rows(get_row_ids(ratings, row), row_ratings, similarities, totals, weights)
        for item in range(len(totals)):
            totals[item] = round_fixed_point(
                totals[item] / weights[item] if aggregation.normalize else totals[item]
            )
        for item in range(len(totals)):
            total = totals[item]
            items[count] = item
            values[count] = total
            count += np.uint64(weights[item] > 0)
            totals[item] = weights[item] = 0.0
        scores.start[row] = used
        scores.size[row] = count
        used += scores.size[row]
    return used


@jit_inline
def _add_dense_rows(
    rated_items: Ids, ratings: Floats, similarities: SparseRows, totals: Floats, weights: Floats
) -> None:
    """Accumulate four rows per pass, since loading and storing the sums dominates the cost."""
    unrolled_count = len(rated_items) // 4 * 4
    start = similarities.start
    values = similarities.values
    for i in range(0, unrolled_count, 4):
        start0 = np.uint64(start[rated_items[i]])
        start1 = np.uint64(start[rated_items[i + 1]])
        start2 = np.uint64(start[rated_items[i + 2]])
        start3 = np.uint64(start[rated_items[i + 3]])
        rating0 = ratings[i]
        rating1 = ratings[i + 1]
        rating2 = ratings[i + 2]
        rating3 = ratings[i + 3]
        for item in range(np.uint64(len(totals))):
            sim0 = values[start0 + item]
            sim1 = values[start1 + item]
            sim2 = values[start2 + item]
            sim3 = values[start3 + item]
            totals[item] += (rating0 * sim0 + rating1 * sim1) + (rating2 * sim2 + rating3 * sim3)
            weights[item] += (abs(sim0) + abs(sim1)) + (abs(sim2) + abs(sim3))
    for i in range(unrolled_count, len(rated_items)):
        start0 = np.uint64(start[rated_items[i]])
        rating0 = ratings[i]
        for item in range(np.uint64(len(totals))):
            totals[item] += rating0 * values[start0 + item]
            weights[item] += abs(values[start0 + item])
