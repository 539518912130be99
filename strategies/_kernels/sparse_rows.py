"""Sparse matrices in row format that kernels can read, and that grow without being rebuilt."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from strategies._kernels import jit_cached, jit_inline
from strategies._utils.arrays import Floats, Ints

Ids = NDArray[np.uint32]  # unsigned, so that kernels skip the check for a negative index

# The status of an entry after `AppendableSparseRows.insert`.
ADDED, UNCHANGED, CHANGED = range(3)


class SparseRows(NamedTuple):
    """A sparse matrix like CSR, whose rows may be stored in any order and with gaps.

    Attributes:
        start: Shape `(n_rows,)`. Each row's offset in `ids` and `values`.
        size: Shape `(n_rows,)`. Each row's number of entries.
        ids: The column id of each stored entry.
        values: The value of each stored entry.
    """

    start: Ints
    size: Ints
    ids: Ids
    values: Floats

    @classmethod
    def create_empty(cls, row_count: int, capacity: int = 0) -> Self:
        """Create empty rows, with uninitialized storage for `capacity` entries."""
        start, size = np.zeros((2, row_count), np.int64)
        return cls(start, size, np.empty(capacity, np.uint32), np.empty(capacity))

    @classmethod
    def allocate(cls, size: Ints) -> Self:
        """Allocate contiguous, uninitialized rows of the sizes in `size`, which is not copied."""
        ends = size.cumsum()
        capacity = ends[-1] if len(ends) else 0
        return cls(ends - size, size, np.empty(capacity, np.uint32), np.empty(capacity))

    @classmethod
    def from_dense(cls, matrix: Floats) -> Self:
        """Wrap a 2-D array, with an entry for every cell. It is copied only if necessary."""
        row_count, width = matrix.shape
        values = np.require(matrix, np.float64, ["C", "W"]).ravel()
        ids = _get_dense_ids(width, 1 << (row_count - 1).bit_length())[: matrix.size]
        return cls(np.arange(row_count) * width, np.full(row_count, width), ids, values)

    @classmethod
    def from_sparse(cls, matrix: Any) -> Self:
        """Wrap a SciPy sparse array or matrix, sharing its storage where possible."""
        matrix = matrix.tocsr()
        offsets = matrix.indptr.astype(np.int64)
        ids = np.require(matrix.indices, np.int32, ["C", "W"]).view(np.uint32)
        values = np.require(matrix.data, np.float64, ["C", "W"])
        return cls(offsets[:-1], np.diff(offsets), ids, values)

    @staticmethod
    def concatenate(parts: Sequence["SparseRows"]) -> "SparseRows":
        """Return the rows of all `parts`, in order."""
        if len(parts) == 1:
            return parts[0]
        _, size, ids, values = map(np.concatenate, zip(*parts, strict=True))
        offsets = accumulate((len(part.ids) for part in parts), initial=0)
        starts = [part.start + offset for part, offset in zip(parts, offsets, strict=False)]
        return SparseRows(np.concatenate(starts), size, ids, values)

    def take(self, rows: Ints | slice) -> "SparseRows":
        """Select `rows`, without copying their entries."""
        return SparseRows(self.start[rows], self.size[rows], self.ids, self.values)

    def transpose(self, width: int) -> "SparseRows":
        """Return the transpose, which has a row for each id below `width`."""
        _, ids = to_coordinates(self)
        columns = SparseRows.allocate(np.bincount(ids, minlength=width))
        _fill_transpose(self, columns, columns.start.copy())
        return columns

    def truncate_storage(self, used: int) -> "SparseRows":
        """Return the same rows, over only the first `used` entries of the storage."""
        return SparseRows(self.start, self.size, self.ids[:used], self.values[:used])

    def ensure_capacity(self, used: int, extra: int) -> "SparseRows":
        """Return the same rows, over storage with `extra` free entries after the first `used`."""
        if used + extra <= len(self.ids):
            return self
        ids = np.empty(2 * used + extra, np.uint32)
        values = np.empty(2 * used + extra)
        ids[:used] = self.ids[:used]
        values[:used] = self.values[:used]
        return SparseRows(self.start, self.size, ids, values)


class AppendableSparseRows:
    """Sparse rows with amortized constant-time appends: a full row moves to twice its capacity.

    Attributes:
        rows: The current contents. `insert` may replace this object.
    """

    def __init__(self, row_count: int) -> None:
        self.rows = SparseRows.create_empty(row_count)
        self._capacity = np.zeros(row_count, np.int64)
        self._used = 0

    def insert(self, rows: Ints, ids: Ints, values: Floats, *, replace: bool = False) -> Ints:
        """Insert the entries `(rows[i], ids[i], values[i])` in order.

        Args:
            replace: Overwrite an existing entry with the same row and id, which takes a linear
                search of the row. Otherwise every entry is appended.

        Returns:
            The status of each entry: `ADDED`, `UNCHANGED` or `CHANGED`.
        """
        # Numba would compile the kernel again for read-only or strided arrays, so copy them.
        entries = np.array(rows), np.array(ids), np.array(values)
        status = np.empty(len(rows), np.int64)
        inserted = 0
        while inserted < len(rows):
            extra = 2 * self._capacity[rows[inserted]] + 4 * len(rows)
            self.rows = self.rows.ensure_capacity(self._used, extra)
            inserted, self._used = _insert_entries(
                self.rows, self._capacity, self._used, *entries, replace, status, inserted
            )
        return status


class SparseRowCache:
    """A cache of sparse rows by row index, which reuses its storage after `clear`.

    Attributes:
        rows: One row for each index. Only those that are cached are valid.
        is_cached: Shape `(row_count,)`.
    """

    def __init__(self, row_count: int) -> None:
        self.rows = self._storage = SparseRows.create_empty(row_count)
        self.is_cached = np.zeros(row_count, bool)
        self._used = 0

    def clear(self) -> None:
        """Invalidate every row."""
        self.rows = self._storage
        self.is_cached[:] = False
        self._used = 0

    def reserve(self, entry_count: int) -> None:
        """Ensure that `entry_count` more entries fit without reallocation."""
        self.rows = self._storage = self.rows.ensure_capacity(self._used, entry_count)

    def add(self, indices: Ints, new_rows: SparseRows) -> None:
        """Cache row `i` of `new_rows` under `indices[i]`."""
        start = self._used
        end = start + len(new_rows.ids)
        if not len(self.rows.ids):  # with no storage yet, the first rows need no copy
            self.rows = self.rows._replace(ids=new_rows.ids, values=new_rows.values)
        elif end > start:
            self.reserve(end - start)
            self.rows.ids[start:end] = new_rows.ids
            self.rows.values[start:end] = new_rows.values
        self.rows.start[indices] = start + new_rows.start
        self.rows.size[indices] = new_rows.size
        self.is_cached[indices] = True
        self._used = end


@jit_inline
def get_row_ids(rows: SparseRows, row: int) -> Ids:
    """Return a view of the ids in `row`."""
    return rows.ids[rows.start[row] : rows.start[row] + rows.size[row]]


@jit_inline
def get_row_values(rows: SparseRows, row: int) -> Floats:
    """Return a view of the values in `row`."""
    return rows.values[rows.start[row] : rows.start[row] + rows.size[row]]


@jit_cached
def to_coordinates(rows: SparseRows) -> tuple[Ints, Ints]:
    """Return the row index and the id of every entry, in row order."""
    row_indices = np.empty(rows.size.sum(), np.int64)
    ids = np.empty(rows.size.sum(), np.int64)
    count = 0
    for row in range(len(rows.size)):
        for column in get_row_ids(rows, row):
            row_indices[count] = row
            ids[count] = column
            count += 1
    return row_indices, ids


def sum_column_weights(rows: SparseRows, weights: Ints) -> Ints:
    """Return `weights[ids].sum()` for the ids of each row.

    With the row sizes of a second matrix as `weights`, that is the number of terms in each row of
    the matrix product.
    """
    totals = np.empty(len(rows.size), np.int64)
    _sum_column_weights(rows, weights, totals)
    return totals


@jit_cached
def _sum_column_weights(rows: SparseRows, weights: Ints, totals: Ints) -> None:
    for row in range(len(totals)):
        total = 0
        for column in get_row_ids(rows, row):
            total += weights[column]
        totals[row] = total


@lru_cache(4)
def _get_dense_ids(width: int, row_count: int) -> Ids:
    """Return the ids of a dense matrix, cached because they cost as much as reading the matrix."""
    return np.tile(np.arange(width, dtype=np.uint32), row_count)


@jit_cached
def _fill_transpose(rows: SparseRows, columns: SparseRows, write_offsets: Ints) -> None:
    for row in range(len(rows.size)):
        values = get_row_values(rows, row)
        for index, column in enumerate(get_row_ids(rows, row)):
            value = values[index]
            columns.ids[write_offsets[column]] = row
            columns.values[write_offsets[column]] = value
            write_offsets[column] += 1


@jit_cached
def _insert_entries(
    target: SparseRows,
    capacity: Ints,
    used: int,
    rows: Ints,
    ids: Ints,
    values: Floats,
    replace: bool,
    status: Ints,
    first_entry: int,
) -> tuple[int, int]:
    """Insert entries from `first_entry` on, until all are stored or the storage is full.

    Returns:
        The index of the first entry that is not stored, and the new value of `used`.
    """
    start, size, stored_ids, stored_values = target
    for entry in range(first_entry, len(rows)):
        row = rows[entry]
        end = start[row] + size[row]
        offset = end
        if replace:  # a search with no early exit vectorizes
            entry_id = np.uint32(ids[entry])
            for stored in range(np.uint64(start[row]), np.uint64(end)):
                offset = min(offset, np.int64(stored) if stored_ids[stored] == entry_id else end)
        if offset < end:
            status[entry] = UNCHANGED if stored_values[offset] == values[entry] else CHANGED
        else:
            if size[row] == capacity[row]:
                new_capacity = max(2, 2 * capacity[row])
                if used + new_capacity > len(stored_ids):
                    return entry, used
                for index in range(size[row]):
                    stored_ids[used + index] = stored_ids[start[row] + index]
                    stored_values[used + index] = stored_values[start[row] + index]
                offset = used + size[row]
                start[row] = used
                capacity[row] = new_capacity
                used += new_capacity
            size[row] += 1
            status[entry] = ADDED
        column = ids[entry]
        value = values[entry]
        stored_ids[offset] = column
        stored_values[offset] = value
    return len(rows), used
