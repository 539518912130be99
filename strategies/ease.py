"""EASE, a linear item-to-item model, with an incrementally updated inverse Gram matrix."""

from typing import Annotated

import attrs
import numpy as np
from scipy import linalg, sparse

from strategies._utils.arrays import Floats, Ints
from strategies._utils.errors import InputError
from strategies._utils.validation import Range, strategy_class
from strategies.base import Refitter
from strategies.gains import Target, find_unused_target, should_predict_ratings, standardize_ratings
from strategies.history import CsrArray, Cursor, History
from strategies.memory import MemoryRequirements, RunSize, estimate_distinct_count

MAX_ITEMS = 10_000  # the inverse then takes 800 MB, and an inversion about 10**12 operations
SCORE_DECIMALS = 9  # rounding makes mathematically equal scores tie
RESIDUAL_TOLERANCE = 1e-11  # an updated inverse with a larger residual is recomputed
SPARE_COLUMNS = 64  # so that a new item rarely requires copying the inverse
MIN_TRIANGULAR_RANK = 100  # from this rank, it is faster to update one triangle and mirror it
MIRROR_BLOCK_SIZE = 128


@strategy_class
class Ease(Refitter):
    """A linear model of each item from all the others, in closed form (Steck, 2019).

    With X the purchases or ratings, and P the inverse of X'X + regularisation I:

        scores = X B, where B[i, j] = -P[i, j] / P[j, j] and B[j, j] = 0

    Attributes:
        regularisation: The L2 penalty on B.
        target: What X holds for a rating: its standard score ("rating"), or 1 more ("gain"). "auto"
            is the gain, unless consumers take whatever they are shown.
    """

    regularisation: Annotated[float, Range(0.001, 10**9)] = 500.0
    target: Target = "auto"

    _cursor: Cursor = attrs.field(init=False, repr=False, factory=Cursor)
    _column_items: Ints = attrs.field(init=False, repr=False)  # X has only the purchased items
    _gram: "InverseGram" = attrs.field(init=False, repr=False)

    def accept(self, history: History) -> None:
        """Raise `InputError` if the market has more than `MAX_ITEMS` items."""
        if history.n_items > MAX_ITEMS:
            raise InputError(
                f"EASE inverts an item-by-item matrix, so it supports at most {MAX_ITEMS:,} items, "
                f"got {history.n_items:,}; use item-cf or mf"
            )

    def find_unused_parameters(self, history: History) -> dict[str, str]:
        """Return why each parameter that has no effect on `history` has none."""
        return find_unused_target(self.target, history)

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Estimate the bytes of the inverse, its copy during growth, and the sparse Gram matrix."""
        cells = min(size.items_bought, MAX_ITEMS) ** 2  # `accept` rejects more, with better advice
        return {"items.count": 16 * cells + 12 * estimate_distinct_count(size.item_pairs, cells)}

    def fit(self, history: History, rng: np.random.Generator) -> None:
        self.accept(history)
        is_continuation = self._cursor.follows(history)
        if not is_continuation:
            self._column_items = np.empty(0, np.int64)
        new_items = np.setdiff1d(self._cursor.advance(history).items, self._column_items)
        self._column_items = np.append(self._column_items, new_items)
        matrix = history.matrix[:, self._column_items]
        if history.feedback == "ratings":
            matrix.data = standardize_ratings(matrix.data)
            if not should_predict_ratings(self.target, history):
                matrix.data += 1
        if is_continuation:
            self._gram.update(matrix)
        else:
            self._gram = InverseGram(matrix, self.regularisation)

    def predict(self, history: History, consumers: Ints) -> Floats:
        profiles = self._gram.matrix[consumers]
        predictions = self._gram.multiply(profiles)
        predictions /= -self._gram.inverse.diagonal()
        predictions += profiles.toarray()  # cancels the diagonal term, so that B[j, j] = 0
        predictions = predictions[:, : len(self._column_items)]
        scores = np.full((len(consumers), history.n_items), np.nan)
        scores[:, self._column_items] = predictions.round(SCORE_DECIMALS)
        scores[np.diff(profiles.indptr) == 0] = np.nan
        return scores


class InverseGram:
    """The inverse of a regularized Gram matrix, with low-rank updates when few rows change.

    Single precision would halve the cost, but near ties would then rank differently on another
    processor, and after a full inversion than after an update.

    Attributes:
        matrix: X. It may be padded with empty columns, which do not affect the others.
        inverse: The inverse of X'X + regularization I.
    """

    matrix: CsrArray
    inverse: Floats

    def __init__(self, matrix: CsrArray, regularization: float) -> None:
        self._regularization = regularization
        self._compute_inverse(matrix)

    def multiply(self, rows: CsrArray) -> Floats:
        """Return `rows @ inverse`."""
        # Column-major `rows` read each row of the inverse once.
        return np.asarray(rows.tocsc() @ self.inverse)

    def update(self, matrix: CsrArray) -> None:
        """Replace X with `matrix`, which has the same rows and may have additional columns."""
        width = max(matrix.shape[1], len(self.inverse))
        changes = _pad_columns(matrix, width) - _pad_columns(self.matrix, width)
        changed_rows = np.flatnonzero(np.diff(changes.indptr))
        if 8 * len(changed_rows) > width:  # a full inversion is then about as fast
            self._compute_inverse(matrix)
            return
        if width > len(self.inverse):
            self._grow_inverse(width + SPARE_COLUMNS)
        self.matrix = _pad_columns(matrix, len(self.inverse))
        if len(changed_rows):
            changes = _pad_columns(changes, len(self.inverse))
            self._replace_rows(self.matrix[changed_rows], changes[changed_rows])
            if not self._is_accurate():
                self._compute_inverse(matrix)

    def _compute_inverse(self, matrix: CsrArray) -> None:
        self.matrix = matrix
        self.inverse = np.empty((0, 0))  # free the previous inverse first
        gram = (matrix.T @ matrix).toarray(order="F")
        gram[np.diag_indices_from(gram)] += self._regularization
        factor = linalg.cho_factor(gram, lower=True, overwrite_a=True, check_finite=False)[0]
        self.inverse = linalg.lapack.dpotri(factor, lower=True, overwrite_c=True)[0].T
        _mirror_upper_triangle(self.inverse)

    def _grow_inverse(self, width: int) -> None:
        previous_width = len(self.inverse)
        inverse = np.zeros((width, width))
        np.fill_diagonal(inverse, 1 / self._regularization)
        inverse[:previous_width, :previous_width] = self.inverse
        self.inverse = inverse

    def _replace_rows(self, new: CsrArray, changes: CsrArray) -> None:
        """Add `new' new - old' old` to the Gram matrix, where `old = new - changes`.

        By the Woodbury identity, the inverse loses `projected' C^-1 projected` for a small matrix
        C. The eigenvectors of C turn that into a signed sum of outer products, which is symmetric.
        """
        projected_new = self.multiply(new)
        projected = np.vstack([projected_new, projected_new - self.multiply(changes)])
        rows = sparse.vstack([new, new - changes], format="csr")
        signs = np.repeat([1.0, -1.0], new.shape[0])
        eigenvalues, eigenvectors = np.linalg.eigh(np.diag(signs) + rows @ projected.T)
        eigenvectors /= np.sqrt(np.abs(eigenvalues))
        factors = eigenvectors.T @ projected
        self._subtract_squares(factors, np.sign(eigenvalues))

    def _subtract_squares(self, factors: Floats, signs: Floats) -> None:
        """Subtract `factors' diag(signs) factors` from the inverse in place, which NumPy cannot."""
        gemm = linalg.blas.dgemm
        syrk = linalg.blas.dsyrk
        target = self.inverse.T  # BLAS is column-major
        if len(factors) < MIN_TRIANGULAR_RANK:
            self.inverse = gemm(-1, factors.T * signs, factors, 1, target, overwrite_c=True).T
            return
        for sign in -1, 1:
            target = syrk(-sign, factors[signs == sign].T, 1, target, lower=True, overwrite_c=True)
        self.inverse = target.T
        _mirror_upper_triangle(self.inverse)

    def _is_accurate(self) -> bool:
        """Return whether the Gram matrix and then its inverse reproduce a probe vector."""
        probe = np.cos(np.arange(len(self.inverse)))
        product = self.matrix.T @ (self.matrix @ probe) + self._regularization * probe
        residual = np.abs(self.inverse @ product - probe).max()
        return bool(residual <= RESIDUAL_TOLERANCE)  # false for NaN


def _mirror_upper_triangle(matrix: Floats) -> None:
    """Copy the upper triangle of `matrix` to the lower, in blocks that stay in the CPU cache."""
    for start in range(0, len(matrix), MIRROR_BLOCK_SIZE):
        stop = start + MIRROR_BLOCK_SIZE
        matrix[stop:, start:stop] = matrix[start:stop, stop:].T
        block = matrix[start:stop, start:stop]
        np.copyto(block, block.T, where=np.tri(len(block), dtype=bool))


def _pad_columns(matrix: CsrArray, width: int) -> CsrArray:
    if width == matrix.shape[1]:
        return matrix
    return sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), (matrix.shape[0], width))
