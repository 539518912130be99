"""The numeric primitives of kernels, compared with NumPy."""

import numba
import numpy as np

from strategies._kernels.primitives import exp


def test_exp_is_within_two_ulps_of_numpy():
    compiled_exp = numba.njit(lambda values: np.array([exp(value) for value in values]))
    edge_cases = [-700, -1e-300, 0, 700]
    values = np.append(edge_cases, 700 * np.random.default_rng(0).uniform(-1, 1, 100_000) ** 3)
    np.testing.assert_array_max_ulp(compiled_exp(values), np.exp(values), 2)
    assert compiled_exp(np.zeros(1)) == 1
