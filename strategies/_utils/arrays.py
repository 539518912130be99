"""Array type aliases and small NumPy utilities."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Array = TypeVar("Array", bound=NDArray[Any])

EMPTY = -1  # the item id of an empty position in a slate or a basket
NO_IDS = np.empty(0, np.int64)
BATCH_CELLS = 1 << 21  # the maximum size of one batch of a consumers-by-items matrix
CACHE_CELLS = 1 << 18  # a matrix of this size stays in the CPU cache between passes


def make_read_only(array: Array) -> Array:
    """Return a read-only view of `array`, which stays writable itself."""
    view = array.view()
    view.flags.writeable = False
    return view


def split_batches(row_count: int, width: int) -> list[slice]:
    """Split `row_count` rows of `width` cells into slices of at most `BATCH_CELLS`, or one row."""
    batch_size = max(1, BATCH_CELLS // max(1, width))
    return [slice(start, start + batch_size) for start in range(0, row_count, batch_size)]


def split_ragged_batches(widths: Ints, batch_cells: int) -> list[slice]:
    """Split rows of different `widths` into slices of about `batch_cells` cells."""
    if widths.sum() <= batch_cells:
        return [slice(0, len(widths))]
    boundaries = np.flatnonzero(np.diff(widths.cumsum() // batch_cells)) + 1
    return [slice(start, stop) for start, stop in pairwise([0, *boundaries.tolist(), len(widths)])]


def is_outer_product(consumers: Ints, items: Ints) -> bool:
    """Return whether `consumers` has shape `(n, 1)` and `items` has shape `(1, m)`."""
    return np.shape(consumers)[1:] == (1,) == np.shape(items)[:-1]


def standardize_columns(matrix: Floats) -> Floats:
    """Scale each column to mean 0 and standard deviation 1. A constant column becomes 0."""
    scale = np.where(np.ptp(matrix, axis=0) > 0, matrix.std(axis=0), np.inf)
    return np.asarray((matrix - matrix.mean(axis=0)) / scale)


class AppendableColumns:
    """Named 1-D arrays of equal length, with appends in amortized constant time per row."""

    def __init__(self, dtypes: Mapping[str, type]) -> None:
        self._buffers: dict[str, Any] = {name: np.empty(0, dtype) for name, dtype in dtypes.items()}
        self._row_count = 0

    def append(self, columns: Mapping[str, Any]) -> None:
        """Append rows. The first column of `dtypes` must be an array; scalars are broadcast."""
        start = self._row_count
        stop = start + len(columns[next(iter(self._buffers))])
        for name, buffer in self._buffers.items():
            if stop > len(buffer):
                buffer = np.concatenate([buffer[:start], np.empty(stop, buffer.dtype)])
            buffer[start:stop] = columns[name]
            self._buffers[name] = buffer
        self._row_count = stop

    def get_views(self, row_count: int | None = None) -> dict[str, Any]:
        """Return read-only views of the first `row_count` rows, or of all rows."""
        stop = self._row_count if row_count is None else row_count
        return {name: make_read_only(buffer[:stop]) for name, buffer in self._buffers.items()}
