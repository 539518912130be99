"""Top-k selection in each row of a sparse matrix, with random tie-breaking.

The method is threshold pruning. Partition a row into strided groups, and take the k-th largest
group maximum as the threshold. At least k candidates reach it, so any candidate below it is outside
the top k. Pruning repeats until few candidates remain, and those are sorted.

A heap would spend its time on mispredicted branches. These loops have almost no branches, so they
vectorize. For the same reason they add booleans: a filter writes every candidate, and advances its
output index only for one that passes.
"""

import numpy as np

from strategies._kernels import jit_cached, jit_inline
from strategies._kernels.keyed_random import Key, derive_key
from strategies._kernels.primitives import select_max
from strategies._kernels.sparse_rows import SparseRows, get_row_ids, get_row_values
from strategies._utils.arrays import Floats, Ints

# The low bits of a tie-breaking key hold the candidate's index in its row, so keys are distinct.
INDEX_MASK = 2**26 - 1
SIMD_LANES = 8  # loops are fastest when their length is a multiple of this
MAX_RANK_SORT_SIZE = 200  # up to this size, the quadratic rank sort is the fastest


def select_top_k(
    candidates: SparseRows, k: Ints, tie_key: Key, row_ids: Ints, ignored_value: float = np.nan
) -> SparseRows:
    """Select the `k` largest entries of each row.

    Args:
        candidates: The rows to select from.
        k: Shape `(n_rows,)`. The maximum number of entries to select in each row.
        tie_key: With the row's id and the candidates' ids, determines the order of equal values.
        row_ids: Shape `(n_rows,)`. The consumer or profile that each row belongs to.
        ignored_value: Entries that equal this are never selected, nor are those that are NaN.

    Returns:
        The selected entries of each row, in descending order of value.
    """
    selected = SparseRows.allocate(np.minimum(k, candidates.size))
    buffer_shape = 2, candidates.size.max(initial=0) + MAX_RANK_SORT_SIZE
    value_buffer = np.empty(buffer_shape)
    key_buffer = np.empty(buffer_shape, np.int64)
    _select_top_k(candidates, ignored_value, tie_key, row_ids, value_buffer, key_buffer, selected)
    return selected


@jit_cached
def _select_top_k(
    candidates: SparseRows,
    ignored_value: float,
    tie_key: Key,
    row_ids: Ints,
    value_buffer: Floats,
    key_buffer: Ints,
    selected: SparseRows,
) -> None:
    """Write each row's top k to `selected`, whose sizes hold k on entry and the counts on exit."""
    values = value_buffer[0]
    maxima = value_buffer[1]
    keys = key_buffer[0]
    maxima_keys = key_buffer[1]
    for row in range(len(row_ids)):
        candidate_ids = get_row_ids(candidates, row)
        candidate_values = get_row_values(candidates, row)
        k = selected.size[row]
        if not k:
            continue
        group_count = (3 * k // 2 + SIMD_LANES) // SIMD_LANES * SIMD_LANES

        # The first pass leaves indices in `keys`, whose high bits are then filled at random.
        count = _prune_by_value(candidate_values, ignored_value, k, group_count, maxima, keys)
        row_key = derive_key(tie_key, row_ids[row])
        for slot in range(count):
            index = np.uint64(keys[slot])
            values[slot] = candidate_values[index]
            keys[slot] |= np.int64(derive_key(row_key, candidate_ids[index])) & ~INDEX_MASK

        # Later passes compare (value, key) pairs, which are distinct, so they prune ties too.
        while count > group_count + k:
            _find_group_maxima(values, keys, count, group_count, maxima, maxima_keys)
            _sort_descending(
                maxima, maxima_keys, group_count, maxima[group_count:], maxima_keys[group_count:]
            )
            threshold = maxima[k - 1]
            threshold_key = maxima_keys[k - 1]
            kept_count = np.uint64(0)
            for slot in range(count):
                value = values[slot]
                key = keys[slot]
                values[kept_count] = value
                keys[kept_count] = key
                kept_count += np.uint64(not _is_greater(threshold, threshold_key, value, key))
            count = int(np.int64(kept_count))

        _sort_descending(values, keys, count, maxima, maxima_keys)
        selected.size[row] = k = count if count < k else k
        for slot in range(k):
            offset = np.uint64(selected.start[row] + slot)
            candidate_id = candidate_ids[keys[slot] & INDEX_MASK]
            value = values[slot]
            selected.ids[offset] = candidate_id
            selected.values[offset] = value


@jit_inline
def _prune_by_value(
    values: Floats, ignored_value: float, k: int, group_count: int, maxima: Floats, indices: Ints
) -> int:
    """Write the indices of the values that reach the threshold to `indices`, and count them.

    This pass keeps all ties, so that most candidates never need a tie-breaking key.
    """
    if group_count <= MAX_RANK_SORT_SIZE and len(values) > group_count + k:
        square_root = int(np.sqrt(len(values))) // SIMD_LANES * SIMD_LANES
        group_count = max(group_count, min(MAX_RANK_SORT_SIZE, square_root))
        threshold = _find_threshold(values, ignored_value, k, group_count, maxima)
    else:  # one group and no threshold, which drops only NaN and `ignored_value`
        group_count = 1
        threshold = -np.inf
        maxima[0] = np.inf
    kept_count = np.uint64(0)
    for group in range(group_count):
        if maxima[group] >= threshold:
            for index in range(np.uint64(group), np.uint64(len(values)), np.uint64(group_count)):
                indices[kept_count] = index
                kept_count += np.uint64(
                    (values[index] >= threshold) & (values[index] != ignored_value)
                )
    return int(np.int64(kept_count))


@jit_inline
def _find_threshold(
    values: Floats, ignored_value: float, k: int, group_count: int, maxima: Floats
) -> float:
    """Write each group's maximum value to `maxima`, and return the k-th largest."""
    for group in range(group_count):
        maxima[group] = -np.inf
    for start in range(0, len(values), group_count):
        for group in range(np.uint64(min(group_count, len(values) - start))):
            value = values[np.uint64(start) + group]
            maxima[group] = select_max(maxima[group], -np.inf if value == ignored_value else value)
    threshold = -np.inf
    for group in range(group_count):
        maximum = maxima[group]
        rank = 0
        for other_group in range(group_count):
            rank += maxima[other_group] >= maximum
        threshold = maximum if (rank >= k) & (maximum > threshold) else threshold
    return threshold


@jit_inline
def _find_group_maxima(
    values: Floats, keys: Ints, count: int, group_count: int, maxima: Floats, maxima_keys: Ints
) -> None:
    """Write each group's greatest (value, key) pair, among the first `count`, to the maxima."""
    for group in range(group_count):
        value = values[group]
        key = keys[group]
        maxima[group] = value
        maxima_keys[group] = key
    for start in range(group_count, count, group_count):
        for group in range(np.uint64(min(group_count, count - start))):
            value = values[np.uint64(start) + group]
            key = keys[np.uint64(start) + group]
            is_maximum = _is_greater(value, key, maxima[group], maxima_keys[group])
            maxima[group] = value if is_maximum else maxima[group]
            maxima_keys[group] = key if is_maximum else maxima_keys[group]


@jit_inline
def _is_greater(value: float, key: int, other_value: float, other_key: int) -> bool:
    return (value > other_value) | ((value == other_value) & (key > other_key))


@jit_inline
def _sort_descending(
    values: Floats, keys: Ints, count: int, value_buffer: Floats, key_buffer: Ints
) -> None:
    """Sort the first `count` (value, key) pairs in place, by rank sort or else by Shell sort."""
    if count <= MAX_RANK_SORT_SIZE:
        for index in range(count):
            value = values[index]
            key = keys[index]
            rank = 0
            for other_index in range(count):
                rank += _is_greater(values[other_index], keys[other_index], value, key)
            value_buffer[rank] = value
            key_buffer[rank] = key
        for index in range(count):
            value = value_buffer[index]
            key = key_buffer[index]
            values[index] = value
            keys[index] = key
        return
    gap = count
    while gap > 1:
        gap = max(1, int(gap / 2.25))
        for index in range(gap, count):
            value = values[index]
            key = keys[index]
            slot = index
            while slot >= gap and _is_greater(value, key, values[slot - gap], keys[slot - gap]):
                moved_value = values[slot - gap]
                moved_key = keys[slot - gap]
                values[slot] = moved_value
                keys[slot] = moved_key
                slot -= gap
            values[slot] = value
            keys[slot] = key
