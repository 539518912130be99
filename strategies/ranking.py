"""Building and validating slates, without a pass over all items for each visitor."""

from typing import Any

import numpy as np

from strategies._kernels import jit_cached
from strategies._kernels.keyed_random import Key, derive_key, sample_uniform
from strategies._kernels.sparse_rows import SparseRows, get_row_ids, get_row_values
from strategies._kernels.top_k import select_top_k
from strategies._utils.arrays import CACHE_CELLS, EMPTY, Floats, Ints, split_ragged_batches
from strategies._utils.threads import map_in_threads
from strategies.eligibility import OFF_SALE, Eligibility, mark_excluded

MIN_PRESELECTION_RATIO = 100  # of a row's scores to those selected before checking eligibility
ELIGIBILITY_OFFSETS = np.array([np.nan, 0.0])  # added to an ineligible score, and an eligible one


class InvalidSlateError(ValueError):
    """A slate or a basket has the wrong shape or dtype, or a duplicate or ineligible item."""


def rank_rows(
    slates: Ints, consumers: Ints, eligibility: Eligibility, key: Key, scores: SparseRows
) -> None:
    """Write each consumer's top-scoring eligible items to their slate.

    Args:
        slates: The output, of shape `(len(consumers), k)`, filled with `EMPTY`.
        consumers: The consumer of each row.
        eligibility: Which items each consumer may be recommended.
        key: The random key that breaks ties.
        scores: A sparse row of item scores for each consumer.
    """
    excluded_items = eligibility.barred(consumers)
    k = np.full(len(consumers), slates.shape[1])
    max_total_depth = len(scores.values) / MIN_PRESELECTION_RATIO
    has_long_rows = 2 * slates.size + excluded_items.size.sum() < max_total_depth

    def rank_eligible(rows: Ints, row_scores: SparseRows) -> None:
        for batch in split_ragged_batches(row_scores.size, CACHE_CELLS):
            batch_rows = rows[batch]
            candidates = SparseRows.allocate(row_scores.size[batch])
            marks = eligibility.create_exclusion_marks()
            _mask_ineligible(
                row_scores.take(batch), excluded_items.take(batch_rows), marks, candidates
            )
            top_items = select_top_k(candidates, k[batch_rows], key, consumers[batch_rows])
            _write_slates(top_items, batch_rows, slates)

    def rank_slice(part: slice) -> None:
        rows = np.arange(part.start, part.stop)
        if has_long_rows:
            # These are read only once, unless too many of their top items are off sale.
            depths = 2 * k[part] + excluded_items.size[part]
            top_items = select_top_k(scores.take(part), depths, key, consumers[part])
            rank_eligible(rows, top_items)
            rows = rows[(top_items.size == depths) & (slates[part] == EMPTY).any(axis=1)]
        rank_eligible(rows, scores.take(rows))

    map_in_threads(rank_slice, len(consumers), len(scores.values))


def fill_slates(
    slates: Ints, consumers: Ints, eligibility: Eligibility, key: Key, scores: Floats | None = None
) -> None:
    """Fill the empty positions of `slates` with eligible items, in descending order of score.

    Args:
        slates: Item ids of shape `(len(consumers), k)`, modified in place.
        consumers: The consumer of each row.
        eligibility: Which items each consumer may be recommended.
        key: The random key that breaks ties.
        scores: Scores of shape `(n_items,)` that all consumers share, where NaN excludes an item.
            By default all items tie, so they are sampled uniformly.
    """
    # Comparing two scores first usually avoids the pass over all of them.
    if scores is None or (scores[0] == scores[-1] and (scores == scores[0]).all()):
        order = eligibility.on_sale.nonzero()[0]
        tie_ends = np.array([len(order)])
    else:
        order = np.flatnonzero(eligibility.on_sale & ~np.isnan(scores))
        order = order[np.argsort(-scores[order], kind="stable")]
        sorted_scores = scores[order]
        tie_starts = np.flatnonzero(sorted_scores[1:] != sorted_scores[:-1]) + 1
        tie_ends = np.append(tie_starts, len(order))
    marks = eligibility.create_exclusion_marks()
    _fill_in_order(slates, consumers, eligibility.barred(consumers), marks, key, order, tie_ends)


def validate_slates(slates: Any, consumers: Ints, k: int, eligibility: Eligibility) -> Ints:
    """Return a copy of `slates` as an int64 array of shape `(len(consumers), k)`.

    Raises:
        InvalidSlateError: If the shape or dtype is wrong, or an item is out of range, duplicated
            or ineligible. The message has no subject, so the caller prefixes the component's name.
    """
    try:
        slates = np.asarray(slates)
    except ValueError:
        raise InvalidSlateError("returned rows of different lengths; pad them with -1") from None
    if slates.shape != (len(consumers), k):
        raise InvalidSlateError(f"returned shape {slates.shape}, expected {(len(consumers), k)}")
    if slates.dtype.kind not in "iu":
        raise InvalidSlateError(f"returned {slates.dtype} values, expected integer item ids")
    slates = np.array(slates, np.int64, order="C")
    marks = eligibility.create_exclusion_marks()
    row, position = _find_invalid_item(slates, eligibility.barred(consumers), marks)
    if row == EMPTY:
        return np.asarray(slates)
    item = slates[row, position]
    if not 0 <= item < len(marks):
        reason = f"but item ids run from 0 to {len(marks) - 1}"
    elif item in slates[row, :position]:
        reason = "twice"
    elif marks[item] == OFF_SALE:
        reason = "but it is not on sale"
    elif item == eligibility.context[consumers[row]]:
        reason = "but it is the item on that consumer's page (history.context)"
    elif item in eligibility.get_context(consumers[[row]]):
        reason = "but it is already in that consumer's cart"
    else:
        reason = "who already owns it"
    raise InvalidSlateError(f"returned item {item} for consumer {consumers[row]}, {reason}")


@jit_cached
def _mask_ineligible(
    scores: SparseRows, excluded_items: SparseRows, exclusion_marks: Ints, output: SparseRows
) -> None:
    """Copy `scores` to `output`, with NaN for the ineligible items."""
    for row in range(len(scores.size)):
        mark_excluded(exclusion_marks, excluded_items, row)
        items = get_row_ids(scores, row)
        values = get_row_values(scores, row)
        output_items = get_row_ids(output, row)
        output_values = get_row_values(output, row)
        is_dense = True
        for index in range(len(items)):
            item = items[index]
            output_items[index] = item
            is_dense &= item == index
        if is_dense:  # this loop vectorizes
            for item in range(len(items)):
                output_values[item] = values[item] + (
                    0.0 if exclusion_marks[item] < row else np.nan
                )
        else:
            for index in range(len(items)):  # indexing by the boolean avoids a branch
                is_eligible = np.uint64(exclusion_marks[items[index]] < row)
                output_values[index] = values[index] + ELIGIBILITY_OFFSETS[is_eligible]


@jit_cached
def _write_slates(top_items: SparseRows, rows: Ints, slates: Ints) -> None:
    for index, row in enumerate(rows):
        for position in range(top_items.size[index]):
            slates[row, position] = top_items.ids[top_items.start[index] + position]


@jit_cached
def _fill_in_order(
    slates: Ints,
    consumers: Ints,
    excluded_items: SparseRows,
    exclusion_marks: Ints,
    key: Key,
    order: Ints,
    tie_ends: Ints,
) -> None:
    """Fill empty positions from `order`, whose groups of tied items end at `tie_ends`.

    Each group gets a partial Fisher-Yates shuffle, which stops when the slate is full.
    """
    swap_indices = np.empty(len(order), np.int64)
    for row in range(len(consumers)):
        mark_excluded(exclusion_marks, excluded_items, row)
        for item in slates[row]:
            if item != EMPTY:
                exclusion_marks[item] = row
        consumer_key = derive_key(key, consumers[row])
        cursor = 0
        group = 0
        for position in range(slates.shape[1]):
            while slates[row, position] == EMPTY and cursor < len(order):
                group += cursor == tie_ends[group]  # adding the boolean avoids a branch
                remaining = tie_ends[group] - cursor
                swap_index = cursor + int(sample_uniform(consumer_key, cursor) * remaining)
                swap_indices[cursor] = swap_index
                order[cursor], order[swap_index] = order[swap_index], order[cursor]
                if exclusion_marks[order[cursor]] < row:
                    slates[row, position] = order[cursor]
                cursor += 1
        # Undo the shuffle, so that a slate does not depend on the preceding rows.
        for index in range(cursor - 1, -1, -1):
            order[index], order[swap_indices[index]] = order[swap_indices[index]], order[index]


@jit_cached
def _find_invalid_item(
    slates: Ints, excluded_items: SparseRows, exclusion_marks: Ints
) -> tuple[int, int]:
    """Return the row and position of the first invalid item, or `(EMPTY, EMPTY)`."""
    for row in range(len(slates)):
        mark_excluded(exclusion_marks, excluded_items, row)
        for position in range(slates.shape[1]):
            item = slates[row, position]
            if item != EMPTY:
                if not 0 <= item < len(exclusion_marks) or exclusion_marks[item] >= row:
                    return row, position
                exclusion_marks[item] = row
    return EMPTY, EMPTY
