"""The number of relevant items and the best utility among each visitor's eligible items.

Recall and regret need both. They are computed once for a consumer, and then updated from the
consumer's purchases and from the items that go on or off sale. They are recomputed only when the
best item is no longer eligible, or the consumer's taste has changed.
"""

from typing import Any, NamedTuple

import numpy as np

from market.model.outcome import Purchases
from market.model.world import Change, Effect, World
from strategies._kernels import jit_cached
from strategies._kernels.sparse_rows import SparseRows, get_row_ids, to_coordinates
from strategies._utils.arrays import AppendableColumns, Bools, Floats, Ints, split_batches

STALE = -1  # the version of an entry that must be recomputed
UTILITY_TOLERANCE = 1e-6  # a taste may round a table and a single pair differently
MIN_INCREMENTAL_CELLS = 20_000  # for fewer consumer-group pairs, recomputing is as fast


class CandidateStatistics(NamedTuple):
    """The statistics of each visitor's eligible items."""

    relevant_count: Ints
    best_utility: Floats  # NaN if no item is eligible


class CandidateStatisticsCache:
    """Caches the `CandidateStatistics` of every consumer.

    A journal has a row for each time that an item went on sale (sign 1) or off sale (sign -1). The
    version of a consumer's entry is the number of journal rows that it reflects.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._on_sale = world.items.on_sale.copy()
        self._relevant_count = np.zeros(world.n_consumers, np.int64)
        self._best_utility = np.zeros(world.n_consumers)
        self._journal = AppendableColumns({"item": np.int64, "sign": np.int64})
        self._current_version = 0
        self._versions = np.full(world.n_consumers, STALE)

    def get_statistics(self, visitors: Ints) -> CandidateStatistics:
        """Refresh the entries of `visitors`, and return them."""
        self._update_journal()
        if self._current_version:
            self._update_incrementally(visitors)
        stale = visitors[self._versions[visitors] != self._current_version]
        if len(stale):
            groups = self._world.groups
            groups.map_batches(len(stale), lambda batch: self._compute_entries(stale[batch]))
        return CandidateStatistics(self._relevant_count[visitors], self._best_utility[visitors])

    def record_purchases(self, purchases: Purchases) -> None:
        """Remove the purchased items from their buyers' candidates, unless repeats are allowed."""
        if self._world.eligibility.repeats:
            return
        consumers = purchases.consumers
        np.subtract.at(self._relevant_count, consumers[purchases.relevant], 1)
        is_best = purchases.utility >= self._best_utility[consumers] - UTILITY_TOLERANCE
        self._versions[consumers[is_best]] = STALE

    def invalidate_changed_tastes(self, changes: list[Change]) -> None:
        """Invalidate the entries of the consumers whose tastes `changes` affect."""
        for change in changes:
            if Effect.TASTES in change.effect:
                self._versions[change.consumers] = STALE

    def invalidate_all(self) -> None:
        """Invalidate every entry."""
        self._versions[:] = STALE

    def _update_journal(self) -> None:
        on_sale = self._world.items.on_sale
        changed_items = (on_sale != self._on_sale).nonzero()[0]
        if len(changed_items):
            signs = np.where(on_sale[changed_items], 1, -1)
            self._journal.append({"item": changed_items, "sign": signs})
            self._on_sale = on_sale.copy()
            self._current_version += len(changed_items)

    def _compute_entries(self, consumers: Ints) -> None:
        groups = self._world.groups
        eligibility = self._world.eligibility
        utility = groups.get_utility(consumers)
        relevant = groups.get_relevance(consumers, utility)
        self._relevant_count[consumers], self._best_utility[consumers] = _reduce_eligible_groups(
            np.require(utility, float, ["C", "W"]),
            np.require(relevant, bool, ["C", "W"]),
            groups.sizes.copy(),
            eligibility.barred(consumers),
            eligibility.on_sale,
            groups.group_of_item,
        )
        self._versions[consumers] = self._current_version

    def _update_incrementally(self, visitors: Ints) -> None:
        """Apply the journal to those entries for which that is cheaper than recomputing."""
        versions = self._versions[visitors]
        journal = self._journal.get_views()
        group_count = self._world.groups.count
        lags = self._current_version - versions
        is_recent = (versions != STALE) & (lags > 0) & (lags < group_count / 2)
        recent_versions, consumer_counts = np.unique(versions[is_recent], return_counts=True)
        for version, consumer_count in zip(recent_versions, consumer_counts, strict=True):
            if consumer_count * group_count > MIN_INCREMENTAL_CELLS:
                items, item_indices = np.unique(journal["item"][version:], return_inverse=True)
                net_signs = np.bincount(item_indices, journal["sign"][version:])
                consumers = visitors[versions == version]
                for batch in split_batches(consumer_count, 8 * len(items)):
                    self._apply_sale_changes(consumers[batch], items, net_signs)

    def _apply_sale_changes(self, consumers: Ints, items: Ints, net_signs: Any) -> None:
        preferences = self._world.preferences
        pairs = consumers[:, None], items[None, :]
        utility = preferences.utility(*pairs)
        signs = np.tile(net_signs, (len(consumers), 1))
        rows, excluded_items = to_coordinates(self._world.eligibility.barred(consumers))
        is_changed = np.isin(excluded_items, items)
        signs[rows[is_changed], np.searchsorted(items, excluded_items[is_changed])] = 0

        count_changes = np.where(preferences.relevant(*pairs, utility), signs, 0).sum(axis=1)
        self._relevant_count[consumers] += count_changes.astype(np.int64)
        best_added = np.where(signs == 1, utility, -np.inf).max(axis=1)
        best_removed = np.where(signs == -1, utility, -np.inf).max(axis=1)
        previous_best = self._best_utility[consumers]
        self._best_utility[consumers] = np.maximum(previous_best, best_added)
        is_valid = best_removed < previous_best - UTILITY_TOLERANCE
        self._versions[consumers] = np.where(is_valid, self._current_version, STALE)


@jit_cached
def _reduce_eligible_groups(
    utility: Floats,
    relevant: Bools,
    group_sizes: Ints,
    excluded_items: SparseRows,
    on_sale: Bools,
    group_of_item: Ints,
) -> tuple[Ints, Floats]:
    """Return each row's relevant count and best utility.

    `utility` and `relevant` have shape `(n_consumers, n_groups)`. `group_sizes` counts the items on
    sale, and is modified and restored for each row. Booleans are used as numbers to avoid branches.
    """
    relevant_counts = np.empty(len(utility), np.int64)
    best_utilities = np.empty(len(utility))
    for row in range(len(utility)):
        for item in get_row_ids(excluded_items, row):
            group_sizes[group_of_item[item]] -= on_sale[item]
        relevant_count = 0
        for group in range(len(group_sizes)):
            relevant_count += group_sizes[group] * relevant[row, group]
        best_utility = -np.inf
        for group in range(len(group_sizes)):
            if utility[row, group] > best_utility and group_sizes[group]:
                best_utility = utility[row, group]
        relevant_counts[row] = relevant_count
        best_utilities[row] = best_utility if best_utility > -np.inf else np.nan
        for item in get_row_ids(excluded_items, row):
            group_sizes[group_of_item[item]] += on_sale[item]
    return relevant_counts, best_utilities
