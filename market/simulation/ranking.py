"""A strategy's ranking of each consumer's eligible items, with its ties."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import attrs
import numpy as np

from strategies._kernels import jit_cached
from strategies._kernels.keyed_random import Key, draw_key
from strategies._kernels.sparse_rows import SparseRows, get_row_ids, get_row_values
from strategies._utils.arrays import EMPTY, Floats, Ints
from strategies.base import is_score_ranked, iter_score_batches, request_slates
from strategies.eligibility import Eligibility, mark_excluded
from strategies.history import History
from strategies.ranking import fill_slates, rank_rows


class SlatePositions(NamedTuple):
    """The filled positions of some slates, sorted by row and then by position."""

    rows: Ints  # the index of the slate
    positions: Ints  # from 0
    items: Ints

    @classmethod
    def from_slates(cls, slates: Ints) -> Self:
        """List the filled positions of `slates`, which has shape `(n_consumers, k)`."""
        rows, positions = np.nonzero(slates != EMPTY)
        # Contiguous copies, so that the kernels are compiled for one array layout.
        return cls(rows.copy(), positions.copy(), slates[rows, positions])

    def select_rows(self, rows: slice) -> tuple[slice, "SlatePositions"]:
        """Return the slice of the entries in `rows`, and those entries with rows from 0."""
        entries = slice(*np.searchsorted(self.rows, [rows.start, rows.stop]))
        return entries, SlatePositions(
            self.rows[entries] - rows.start, self.positions[entries], self.items[entries]
        )


class TieRanges(NamedTuple):
    """For each of some items, the positions `start` to `stop - 1` that it shares with its ties."""

    start: Ints
    stop: Ints


@attrs.frozen(eq=False)
class Ranking:
    """Eligible items by descending score. Unscored items come last, and all tie."""

    consumers: Ints
    eligibility: Eligibility
    scores: SparseRows | Floats  # a row for each consumer, or shape `(n_items,)` if shared
    key: Key  # seeds the tie-breaking

    @property
    def is_uniform(self) -> bool:
        """Whether all items share one score."""
        scores = self.scores
        return not isinstance(scores, SparseRows) and bool((scores == scores[0]).all())

    def select_rows(self, rows: slice) -> Self:
        """Return the ranking of `consumers[rows]`."""
        scores = self.scores
        if isinstance(scores, SparseRows):
            scores = scores._replace(start=scores.start[rows], size=scores.size[rows])
        return attrs.evolve(self, consumers=self.consumers[rows], scores=scores)

    def select_top_items(self, k: int) -> Ints:
        """Return the best scored items, with shape `(n_consumers, k)` and padded with -1."""
        slates = np.full((len(self.consumers), k), EMPTY)
        if isinstance(self.scores, SparseRows):
            rank_rows(slates, self.consumers, self.eligibility, self.key, self.scores)
        else:
            self.fill_empty_positions(slates)
        return slates

    def fill_empty_positions(self, slates: Ints) -> None:
        """Fill `slates` in place with the best items that they lack. The scores must be shared."""
        assert not isinstance(self.scores, SparseRows)
        fill_slates(slates, self.consumers, self.eligibility, self.key, self.scores)

    def to_dense(self) -> Floats:
        """Return the scores with shape `(n_consumers, n_items)`, and NaN for no score."""
        shape = len(self.consumers), len(self.eligibility.on_sale)
        if isinstance(self.scores, SparseRows):
            return _scatter_scores(self.scores, np.full(shape, np.nan))
        return np.broadcast_to(self.scores, shape)

    def find_tie_ranges(self, entries: SlatePositions) -> TieRanges:
        """Return the tie range of each entry's item. That of an ineligible item is empty."""
        eligibility = self.eligibility
        excluded_items = eligibility.barred(self.consumers)
        exclusion_marks = eligibility.create_exclusion_marks()
        if isinstance(self.scores, SparseRows):
            eligible_counts = eligibility.count(self.consumers)
            return _find_sparse_tie_ranges(
                entries, excluded_items, exclusion_marks, self.scores, eligible_counts
            )
        sort_keys = -self.scores
        sorted_keys = np.sort(sort_keys[eligibility.on_sale])  # NaN last, as `searchsorted` expects
        item_ranges = TieRanges(
            sorted_keys.searchsorted(sort_keys, "left"),
            sorted_keys.searchsorted(sort_keys, "right"),
        )
        return _find_shared_tie_ranges(entries, excluded_items, exclusion_marks, item_ranges)

    def find_tie_ranges_after(self, leading_items: Ints, entries: SlatePositions) -> TieRanges:
        """Return the tie ranges if each row's `leading_items` are moved ahead of all others.

        Args:
            leading_items: Eligible items of shape `(n_consumers, k)`, padded with -1.
            entries: Entries whose items are eligible, and not among their row's `leading_items`.
                The scores must be shared, and none may be NaN.
        """
        scores = self.scores
        assert not isinstance(scores, SparseRows)
        if self.is_uniform:  # this avoids sorting the catalog
            leading_counts = (leading_items != EMPTY).sum(axis=1)
            eligible_counts = self.eligibility.count(self.consumers)
            return TieRanges(leading_counts[entries.rows], eligible_counts[entries.rows])
        return _shift_tie_ranges(entries, self.find_tie_ranges(entries), leading_items, scores)


def iter_rankings(
    strategy: Any, history: History, consumers: Ints, k: int, rng: np.random.Generator
) -> Iterator[tuple[slice, Ranking]]:
    """Yield batches of `consumers` as slices, each with its ranking by `strategy`.

    If the strategy returns only slates, their `k` items are scored by position.
    """
    if is_score_ranked(strategy):
        key = draw_key(rng)
        for rows, scores in iter_score_batches(strategy, history, consumers, rng):
            yield rows, Ranking(consumers[rows], history.eligibility, scores, key)
        return
    slates = request_slates(strategy, history, consumers, k, rng)
    yield slice(0, len(consumers)), rank_by_position(slates, consumers, history.eligibility)


def rank_by_position(slates: Ints, consumers: Ints, eligibility: Eligibility) -> Ranking:
    """Return the ranking that has only the items of `slates`, in their order."""
    row_count, k = slates.shape
    position_scores = np.where(slates == EMPTY, np.nan, -np.arange(k)).ravel()
    item_ids = np.maximum(slates, 0).astype(np.uint32).ravel()
    scores = SparseRows(np.arange(row_count) * k, np.full(row_count, k), item_ids, position_scores)
    return Ranking(consumers, eligibility, scores, Key(0))


@jit_cached
def _scatter_scores(scores: SparseRows, table: Floats) -> Floats:
    for row in range(len(table)):
        for item, score in zip(get_row_ids(scores, row), get_row_values(scores, row)):  # noqa: B905
            table[row, item] = score
    return table


@jit_cached
def _find_sparse_tie_ranges(
    entries: SlatePositions,
    excluded_items: SparseRows,
    exclusion_marks: Ints,
    scores: SparseRows,
    eligible_counts: Ints,
) -> TieRanges:
    """Count, for each entry, the eligible items of its row with a higher or an equal score."""
    starts = np.zeros_like(entries.rows)
    stops = np.zeros_like(entries.rows)
    item_scores = np.empty(len(exclusion_marks))
    last_scored_row = np.full(len(exclusion_marks), EMPTY)
    row_scores = np.empty(len(exclusion_marks))
    scored_count = 0
    for entry, row in enumerate(entries.rows):
        if not entry or row != entries.rows[entry - 1]:
            mark_excluded(exclusion_marks, excluded_items, row)
            scored_count = 0
            row_items = get_row_ids(scores, row)
            for item, score in zip(row_items, get_row_values(scores, row)):  # noqa: B905
                is_eligible = exclusion_marks[item] < row
                if is_eligible and not np.isnan(score) and last_scored_row[item] != row:
                    item_scores[item] = score
                    last_scored_row[item] = row
                    row_scores[scored_count] = score
                    scored_count += 1
        item = entries.items[entry]
        if last_scored_row[item] == row:
            item_score = item_scores[item]
            higher_count = 0
            not_lower_count = 0
            for index in range(scored_count):  # adding booleans avoids branches
                higher_count += row_scores[index] > item_score
                not_lower_count += row_scores[index] >= item_score
            starts[entry] = higher_count
            stops[entry] = not_lower_count
        elif exclusion_marks[item] < row:
            starts[entry] = scored_count
            stops[entry] = eligible_counts[row]
    return TieRanges(starts, stops)


@jit_cached
def _find_shared_tie_ranges(
    entries: SlatePositions,
    excluded_items: SparseRows,
    exclusion_marks: Ints,
    item_ranges: TieRanges,
) -> TieRanges:
    """Adjust `item_ranges`, which count all items on sale, for each row's excluded items."""
    starts = np.zeros_like(entries.rows)
    stops = np.zeros_like(entries.rows)
    excluded_starts = np.empty(len(exclusion_marks), np.int64)
    excluded_count = 0
    for entry, row in enumerate(entries.rows):
        if not entry or row != entries.rows[entry - 1]:
            excluded_count = 0
            for excluded_item in get_row_ids(excluded_items, row):
                if exclusion_marks[excluded_item] < row:
                    exclusion_marks[excluded_item] = row
                    excluded_starts[excluded_count] = item_ranges.start[excluded_item]
                    excluded_count += 1
        item = entries.items[entry]
        if exclusion_marks[item] < row:
            starts[entry] = item_ranges.start[item]
            stops[entry] = item_ranges.stop[item]
            for index in range(excluded_count):  # subtracting booleans avoids branches
                starts[entry] -= excluded_starts[index] < item_ranges.start[item]
                stops[entry] -= excluded_starts[index] <= item_ranges.start[item]
    return TieRanges(starts, stops)


@jit_cached
def _shift_tie_ranges(
    entries: SlatePositions, tie_ranges: TieRanges, leading_items: Ints, scores: Floats
) -> TieRanges:
    """Shift `tie_ranges` in place by the leading items that they did not already count."""
    for entry, row in enumerate(entries.rows):
        score = scores[entries.items[entry]]
        for item in leading_items[row]:
            if item != EMPTY:  # adding booleans avoids branches
                tie_ranges.start[entry] += scores[item] <= score
                tie_ranges.stop[entry] += scores[item] < score
    return tie_ranges
