"""Batches of small least-squares problems, laid out so that the loops vectorize across problems.

A batch is an array `sums` of shape `(n_cells, n_problems)`. Let `z` be a feature vector followed by
its target. A problem's column holds the lower triangle of the sum of `z z'`, packed by row. Those
are its normal equations, whose right-hand side is the last row of the triangle.
"""

from functools import cache

import numpy as np

from strategies._kernels import jit_cached, jit_inline
from strategies._kernels.sparse_rows import SparseRows
from strategies._utils.arrays import CACHE_CELLS, Floats, Ints

UNROLL_FACTOR = 4  # entries added per pass, since loading and storing the sums dominates the cost


@cache
def get_packed_indices(width: int) -> Ints:
    """Map each cell of `z z'`, of shape `(width + 1, width + 1)`, to its row in `sums`."""
    indices = np.arange(width + 1)
    row = np.maximum.outer(indices, indices)
    column = np.minimum.outer(indices, indices)
    return np.asarray(row * (row + 1) // 2 + column)


def split_blocks(entries: SparseRows, width: int) -> list[Ints]:
    """Split the row indices of `entries`, longest row first, into blocks that fit the CPU cache."""
    order = np.argsort(-entries.size)
    block_size = 8 + 16 * max(1, CACHE_CELLS // 64 // width**2)  # an odd number of cache lines
    return [order[start : start + block_size] for start in range(0, len(order), block_size)]


def build_normal_equations(entries: SparseRows, vectors: Floats) -> Floats:
    """Build one least-squares problem from each row of `entries`.

    Args:
        entries: Rows in descending order of size. An entry's id selects a feature vector, and its
            value is the target.
        vectors: Shape `(n_vectors, width)`.

    Returns:
        The `sums`, of shape `(n_cells, n_problems)`.
    """
    width = vectors.shape[1]
    problem_count = len(entries.size)
    sums = np.zeros((get_packed_indices(width)[-1, -1] + 1, problem_count))
    _add_outer_products(entries, vectors, np.empty((UNROLL_FACTOR, width + 1, problem_count)), sums)
    return sums


def solve_normal_equations(sums: Floats, width: int) -> Floats:
    """Return the solutions, of shape `(n_problems, width)`. This overwrites `sums`."""
    _solve_in_place(sums, get_packed_indices(width), np.empty(sums.shape[1]))
    return sums[-width - 1 : -1].T


@jit_cached
def add_stored_sums(stored: Floats, rows: Ints, sums: Floats) -> None:
    """Compute `sums += stored[rows].T` without a temporary array."""
    for problem, row in enumerate(rows):
        for cell in range(len(sums)):
            sums[cell, problem] += stored[row, cell]


@jit_cached
def store_sums(stored: Floats, rows: Ints, sums: Floats) -> None:
    """Assign `stored[rows] = sums.T`."""
    for problem, row in enumerate(rows):
        for cell in range(len(sums)):
            stored[row, cell] = sums[cell, problem]


@jit_cached
def _add_outer_products(entries: SparseRows, vectors: Floats, z: Floats, sums: Floats) -> None:
    """Add `z z'` for `UNROLL_FACTOR` entries per pass, of each problem that has entries left."""
    active_count = len(entries.size)
    width = vectors.shape[1]
    for first in range(0, entries.size[0], UNROLL_FACTOR):
        while entries.size[active_count - 1] <= first:
            active_count -= 1
        for slot in range(UNROLL_FACTOR):
            for problem in range(active_count):
                # Past the end of a row, multiplying by False pads with zeros without a branch.
                index = min(first + slot, entries.size[problem] - 1)
                entry = entries.start[problem] + index
                in_range = index == first + slot
                vector = vectors[entries.ids[entry]]
                for i in range(width):
                    z[slot, i, problem] = in_range * vector[i]
                z[slot, width, problem] = in_range * entries.values[entry]
        for i in range(width + 1):
            for j in range(i + 1):
                for problem in range(active_count):
                    total = 0.0
                    for slot in range(UNROLL_FACTOR):
                        total += z[slot, i, problem] * z[slot, j, problem]
                    sums[np.uint64(i * (i + 1) // 2 + j), problem] += total


@jit_cached
def _solve_in_place(sums: Floats, packed: Ints, multipliers: Floats) -> None:
    """Apply Gaussian elimination and back substitution. Positive definiteness avoids pivoting."""
    width = len(packed) - 1
    problem_count = len(multipliers)
    for k in range(width):
        for i in range(k + 1, width + 1):
            eliminated = sums[packed[i, k]]
            pivot = sums[packed[k, k]]
            for problem in range(problem_count):
                multipliers[problem] = -eliminated[problem] / pivot[problem]
            for j in range(k + 1, i + 1):
                _add_scaled_row(sums, packed[i, j], multipliers, packed[j, k], problem_count)
    for k in range(width - 1, -1, -1):
        solution = sums[packed[width, k]]
        pivot = sums[packed[k, k]]
        for problem in range(problem_count):
            solution[problem] /= pivot[problem]
            multipliers[problem] = -solution[problem]
        for j in range(k):
            _add_scaled_row(sums, packed[width, j], multipliers, packed[k, j], problem_count)


@jit_inline
def _add_scaled_row(
    sums: Floats, target: int, multipliers: Floats, source: int, problem_count: int
) -> None:
    for problem in range(np.uint64(problem_count)):
        sums[np.uint64(target), problem] += multipliers[problem] * sums[np.uint64(source), problem]
