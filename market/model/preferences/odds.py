"""The consumer factor of the logit odds, and a cache of it for preferences that seldom change."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from strategies._kernels import jit_cached
from strategies._kernels.primitives import exp, find_max
from strategies._kernels.sparse_rows import SparseRows, get_row_ids, get_row_values
from strategies._utils.arrays import EMPTY, Floats, Ints

MAX_LOG_ODDS = 600.0  # this difference already makes a choice certain, and keeps `exp` finite
MAX_CACHED_CELLS = 1 << 27  # 0.5 GB
MIN_CACHED_ODDS = 1e-30  # far enough from underflow in single precision for `add_effects`


class ConsumerOdds(NamedTuple):
    """The factor `exp(taste * utility + appeal)` of several consumers.

    Attributes:
        odds: The factor divided by `exp(log_scale)`, shape `(n_consumers, n_groups)`. It may
            be in single precision.
        log_scale: Shape `(n_consumers,)`.
        max_utility: The highest utility in each row, shape `(n_consumers,)`.
    """

    odds: NDArray[Any]
    log_scale: Floats
    max_utility: Floats

    @classmethod
    def from_values(cls, taste: float, utility: Floats, appeal: Floats | float) -> Self:
        """Compute the odds, with a maximum of 1 in each row. `appeal` broadcasts to `utility`."""
        if np.shape(appeal) != utility.shape:
            appeal = appeal + np.zeros((1, utility.shape[1]))
        utility, appeal = (np.require(table, float, ["C", "W"]) for table in (utility, appeal))
        result = cls(np.empty_like(utility), *np.empty((2, len(utility))))
        _compute_odds(float(taste), utility, appeal, *result)
        return result

    def add_effects(self, effects: SparseRows) -> None:
        """Add each row of `effects` to its log odds. Of a repeated item, the first entry counts."""
        _multiply_entries(self.odds, effects)


class OddsCache:
    """Keeps the odds of the lowest consumer ids, up to `MAX_CACHED_CELLS` in all.

    Odds are rounded to single precision whether or not they are kept, so that no result depends on
    the cache. A row with odds below `MIN_CACHED_ODDS` is neither rounded nor kept.
    Threads may access different consumers concurrently.
    """

    def __init__(self, n_consumers: int, n_items: int) -> None:
        capacity = min(n_consumers, MAX_CACHED_CELLS // n_items)
        # Rows that are never written take no physical memory.
        odds = np.empty((capacity, n_items), np.float32)
        self._rows = ConsumerOdds(odds, *np.empty((2, capacity)))
        self._tastes = np.full(n_consumers, np.nan)  # that of each cached row, or else NaN

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a copy or a pickle empty, because recomputing a row is about as fast as copying."""
        return type(self), (len(self._tastes), self._rows.odds.shape[1])

    def get_odds(
        self, consumers: Ints, taste: float, compute_odds: Callable[[Ints, float], ConsumerOdds]
    ) -> ConsumerOdds:
        """Return a copy of the rows of `consumers`, and call `compute_odds` for those missing."""
        rows = self._rows
        is_cached = self._tastes[consumers] == taste
        if is_cached.all():
            return ConsumerOdds._make(column[consumers] for column in rows)

        computed = compute_odds(consumers[~is_cached], taste)
        is_in_range = np.ones(len(consumers), bool)
        is_in_range[~is_cached] = computed.odds.min(axis=1) >= MIN_CACHED_ODDS
        is_stored = ~is_cached & is_in_range & (consumers < len(rows.odds))
        result = []
        for column, new_values in zip(rows, computed, strict=True):
            values = np.empty((len(consumers), *column.shape[1:]), column.dtype)
            values[is_cached] = column[consumers[is_cached]]
            values[~is_cached] = new_values
            column[consumers[is_stored]] = values[is_stored]
            if not is_in_range.all():
                values = values.astype(float)
                values[~is_in_range] = new_values[~is_in_range[~is_cached]]
            result.append(values)
        self._tastes[consumers[is_stored]] = taste
        return ConsumerOdds._make(result)

    def invalidate(self, consumers: Ints) -> None:
        """Discard the rows of `consumers`."""
        self._tastes[consumers] = np.nan


@jit_cached
def _compute_odds(
    taste: float,
    utility: Floats,
    appeal: Floats,
    odds: Floats,
    max_value: Floats,
    max_utility: Floats,
) -> None:
    """Write each row's `max_value` and `max_utility`, and `exp(value - max_value)` to `odds`."""
    buffer = np.empty(min(odds.shape[1], 128))
    for row in range(len(odds)):
        values = odds[row]
        row_utility = utility[row]
        row_appeal = appeal[row % len(appeal)]  # a single row is broadcast
        for group in range(len(values)):
            values[group] = taste * row_utility[group] + row_appeal[group]
        row_max = find_max(values, buffer)
        max_value[row] = row_max
        max_utility[row] = find_max(row_utility, buffer)
        for group in range(len(values)):
            values[group] = exp(max(values[group] - row_max, -MAX_LOG_ODDS))


@jit_cached
def _multiply_entries(odds: Floats, effects: SparseRows) -> None:
    last_rows = np.full(odds.shape[1], EMPTY)
    for row in range(len(odds)):
        values = get_row_values(effects, row)
        for entry, item in enumerate(get_row_ids(effects, row)):
            if last_rows[item] < row:
                last_rows[item] = row
                odds[row, item] *= np.exp(values[entry])
