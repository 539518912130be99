"""An index from each consumer to their purchases in an append-only history."""

import numpy as np

from strategies._kernels import jit_cached
from strategies._kernels.sparse_rows import AppendableSparseRows, SparseRows, get_row_ids
from strategies._utils.arrays import EMPTY, Ints


class PurchaseIndex:
    """Each consumer's offsets in a history, shared by all of the history's prefixes.

    A purchase is indexed once, at the first lookup that covers it, so an unused index is free.
    """

    def __init__(self, n_consumers: int) -> None:
        self._n_consumers = n_consumers
        self._offsets: AppendableSparseRows | None = None
        self._indexed_count = 0

    def find_latest(
        self, purchase_consumers: Ints, consumers: Ints, length: int, ends: Ints | None = None
    ) -> Ints:
        """Return the offsets of each consumer's latest purchases, padded on the left with -1.

        Args:
            purchase_consumers: The consumer of each purchase in a prefix of the history.
            consumers: The consumers to look up, of shape `(n,)`.
            length: The number of columns of the result.
            ends: For each row, the first offset to omit. By default, the end of the prefix.
        """
        if self._offsets is None:
            self._offsets = AppendableSparseRows(self._n_consumers)
        purchase_count = len(purchase_consumers)
        new_offsets = np.arange(self._indexed_count, purchase_count)
        self._offsets.insert(
            purchase_consumers[new_offsets], new_offsets, np.zeros(len(new_offsets))
        )
        self._indexed_count += len(new_offsets)
        if ends is None:
            ends = np.full(len(consumers), purchase_count)
        latest = np.full((len(consumers), length), EMPTY)
        _copy_last_ids(self._offsets.rows.take(consumers), ends, latest)
        return latest


@jit_cached
def _copy_last_ids(rows: SparseRows, ends: Ints, output: Ints) -> None:
    """Copy the last ids below `ends[row]` of each ascending row to the right end of `output`."""
    width = output.shape[1]
    for row in range(len(output)):
        ids = get_row_ids(rows, row)
        count = np.searchsorted(ids, ends[row])
        for age in range(1, min(count, width) + 1):
            output[row, width - age] = ids[count - age]
