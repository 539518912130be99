"""The batched least-squares solver."""

import numpy as np
import pytest
from scipy import sparse

from strategies._kernels.sparse_rows import SparseRows
from strategies.als.solver import build_normal_equations, solve_normal_equations, split_blocks
from tests.support import make_rng


@pytest.mark.parametrize("width", [1, 3, 18])
def test_batched_solutions_match_numpy(width):
    rng = make_rng()
    vectors = rng.normal(size=(60, width))
    targets = rng.normal(size=(40, 60))
    is_observed = rng.random((40, 60)) < rng.uniform(0.6, 1, (40, 1))
    entries = SparseRows.from_sparse(sparse.csr_array(np.where(is_observed, targets, 0)))
    (block,) = split_blocks(entries, width)
    solutions = solve_normal_equations(build_normal_equations(entries.take(block), vectors), width)
    for solution, row in zip(solutions, block, strict=True):
        expected = np.linalg.lstsq(vectors[is_observed[row]], targets[row, is_observed[row]])[0]
        np.testing.assert_allclose(solution, expected)
