"""The strategy protocol, its base classes, and the functions through which the site calls it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from strategies._kernels.keyed_random import Key, draw_key
from strategies._kernels.sparse_rows import SparseRows
from strategies._utils.arrays import BATCH_CELLS, EMPTY, Floats, Ints, split_batches
from strategies._utils.errors import InputError
from strategies._utils.threads import limit_blas_threads
from strategies.history import Cursor, History
from strategies.ranking import InvalidSlateError, fill_slates, rank_rows, validate_slates

Scores: TypeAlias = "NDArray[Any] | sparse.sparray[Any] | sparse.spmatrix[Any]"


@runtime_checkable
class Strategy(Protocol):
    """Any object that builds slates. The keywords of its constructor are its parameters."""

    def recommend(
        self, history: History, consumers: Ints, k: int, rng: np.random.Generator
    ) -> Ints:
        """Return a slate for each consumer.

        Args:
            history: The data that the site has recorded.
            consumers: The ids of the consumers to serve.
            k: The number of positions on a slate.
            rng: The only source of randomness that the strategy may use.

        Returns:
            Distinct eligible item ids of shape `(len(consumers), k)`, best first, padded with -1.
        """


class Scorer(ABC):
    """Base class for a strategy that scores items. It filters, ranks and breaks ties."""

    @abstractmethod
    def score(self, history: History, consumers: Ints, rng: np.random.Generator) -> Scores:
        """Score the items for `consumers`. A higher score ranks first.

        Returns:
            A dense or sparse array of shape `(len(consumers), n_items)`, or a dense array of shape
            `(n_items,)` that all consumers share. An item whose score is NaN, or absent from a
            sparse array, is not recommended.
        """

    def recommend(
        self, history: History, consumers: Ints, k: int, rng: np.random.Generator
    ) -> Ints:
        """Return each consumer's `k` top-scoring eligible items, with ties broken at random."""
        consumers = np.array(consumers, np.int64)
        tie_key = draw_key(rng)
        shortlists = self._score_shortlists(history, consumers, k, rng)
        if shortlists is None:
            return self._rank_all_items(history, consumers, k, rng, tie_key)
        slates = np.full((len(consumers), k), EMPTY)
        rank_rows(slates, consumers, history.eligibility, tie_key, shortlists)
        is_short = (slates == EMPTY).any(axis=1)
        slates[is_short] = self._rank_all_items(history, consumers[is_short], k, rng, tie_key)
        return slates

    def _score_shortlists(
        self, history: History, consumers: Ints, k: int, rng: np.random.Generator
    ) -> SparseRows | None:
        """Return only each consumer's highest scores, if a bound makes that faster than `score`.

        Every score in a row must equal that of `score`, and exceed all that the row omits. A row
        may be empty: `recommend` calls `score` for those with fewer than `k` eligible items.
        """
        return None

    def _rank_all_items(
        self, history: History, consumers: Ints, k: int, rng: np.random.Generator, tie_key: Key
    ) -> Ints:
        slates = np.full((len(consumers), k), EMPTY)
        for rows, scores in iter_score_batches(self, history, consumers, rng):
            if isinstance(scores, SparseRows):
                rank_rows(slates[rows], consumers[rows], history.eligibility, tie_key, scores)
            else:
                fill_slates(slates[rows], consumers[rows], history.eligibility, tie_key, scores)
        return slates


class Refitter(Scorer):
    """Base class for a model that is refitted once for each new history, not for each batch."""

    @abstractmethod
    def fit(self, history: History, rng: np.random.Generator) -> None:
        """Fit the model to the entire `history`, which is never empty."""

    @abstractmethod
    def predict(self, history: History, consumers: Ints) -> Scores:
        """Return the scores for `consumers`, in any format that `Scorer.score` allows."""

    def score(self, history: History, consumers: Ints, rng: np.random.Generator) -> Scores:
        """Call `fit` if `history` has new purchases, and then `predict`, with one BLAS thread."""
        if not len(history):
            return np.full(history.n_items, np.nan)
        with limit_blas_threads():
            if len(self._fit_cursor.advance(history)):
                self.fit(history, rng)
            return self.predict(history, consumers)

    @cached_property
    def _fit_cursor(self) -> Cursor:
        return Cursor()  # created on first use, so that a subclass need not call `super().__init__`


def is_score_ranked(strategy: object) -> bool:
    """Return whether `strategy` is a `Scorer` that does not override `recommend`."""
    return getattr(type(strategy), "recommend", None) is Scorer.recommend


def iter_score_batches(
    scorer: Scorer, history: History, consumers: Ints, rng: np.random.Generator
) -> Iterator[tuple[slice, SparseRows | Floats]]:
    """Call `scorer.score` on batches of `consumers` whose scores take bounded memory.

    Yields:
        A slice of `consumers` and its scores. Shared scores of shape `(n_items,)` are requested
        only once, and their slice covers all remaining consumers.
    """
    start = 0
    batch_size = max(1, BATCH_CELLS // history.n_items)
    while start < len(consumers):
        batch = consumers[start : start + batch_size]
        scores = _convert_scores(
            scorer.score(history, batch.copy(), rng), len(batch), history.n_items
        )
        if not isinstance(scores, SparseRows):
            yield slice(start, len(consumers)), scores
            return
        yield slice(start, start + len(batch)), scores
        start += len(batch)
        # Sparse scores take less memory, so the next batch can be larger.
        max_batch_size = max(1, BATCH_CELLS * len(batch) // max(1, len(scores.ids)))
        batch_size = min(8 * batch_size, max_batch_size)


def validate_strategy(
    strategy: Strategy, history: History, requested: Mapping[str, Any] | None = None
) -> None:
    """Call the optional method `strategy.accept`, so that it can reject a market before step 1.

    Args:
        strategy: The strategy.
        history: The first history that it will be called with.
        requested: The parameters that the user set for it. A scenario's defaults are not among
            them, because they must survive a change of the market.

    Raises:
        InputError: If the strategy rejects the market, or one of `requested` has no effect in it.
    """
    if accept := getattr(strategy, "accept", None):
        accept(history)
    if requested and (find_unused := getattr(strategy, "find_unused_parameters", None)):
        for name, reason in find_unused(history).items():
            if name in requested:
                raise InputError(f"{name}={requested[name]} would have no effect: {reason}")


def request_slates(
    strategy: Strategy, history: History, consumers: Ints, k: int, rng: np.random.Generator
) -> Ints:
    """Call `strategy.recommend` in batches of bounded memory, and validate the slates.

    Returns:
        Item ids of shape `(len(consumers), k)`.

    Raises:
        InvalidSlateError: If the strategy returns an invalid slate.
    """
    if is_score_ranked(strategy):  # `Scorer.recommend` batches, and its slates are always valid
        return strategy.recommend(history, consumers, k, rng)
    slates = np.full((len(consumers), k), EMPTY)
    width = k if isinstance(strategy, Scorer) else history.n_items
    for batch in split_batches(len(consumers), width):
        batch_slates = strategy.recommend(history, consumers[batch].copy(), k, rng)
        slates[batch] = validate_slates(batch_slates, consumers[batch], k, history.eligibility)
    return slates


def get_strategy_propensities(
    strategy: Strategy, method: str, history: History, consumers: Ints, slates: Ints
) -> Floats | None:
    """Return the probabilities that a stochastic strategy reports for its slates.

    Args:
        strategy: The strategy that has just returned `slates`.
        method: "propensities" or "marginal_propensities".
        history: The history that it was called with.
        consumers: The consumer of each row.
        slates: Item ids of shape `(len(consumers), k)`.

    Returns:
        An array with the shape of `slates`, or None if the strategy does not implement `method`.

    Raises:
        InvalidSlateError: If the shape is wrong, or a probability is outside (0, 1].
    """
    if not hasattr(strategy, method):
        return None
    # An inherited method is invalid for a subclass that selects items differently.
    for namespace in map(vars, type(strategy).__mro__):
        if method in namespace:
            break
        if "score" in namespace or "recommend" in namespace:
            return None
    result = getattr(strategy, method)(history, consumers.copy(), slates.copy())
    propensities = np.array(result, float)
    if propensities.shape != slates.shape:
        raise InvalidSlateError(
            f"returned {method} of shape {propensities.shape}, expected {slates.shape}"
        )
    is_invalid = (slates != EMPTY) & ((propensities <= 0) | (propensities > 1))
    if is_invalid.any():
        raise InvalidSlateError(
            f"returned {method} that are not all above 0 and at most 1, "
            f"such as {propensities[is_invalid][0]}"
        )
    return propensities


def require_features(features: Floats | None, entity: Literal["item", "consumer"]) -> Floats:
    """Return `features`, or raise `InputError` if they are None."""
    if features is None:
        raise InputError(
            f"the strategy needs {entity} features, but history.{entity}_features is None; set "
            f"{entity}s.feature_noise in a scenario that is not fitted"
        )
    return features


def _convert_scores(scores: Any, n_consumers: int, n_items: int) -> SparseRows | Floats:
    """Validate the result of `Scorer.score`, and return sparse rows or one shared dense row."""
    is_sparse = sparse.issparse(scores)
    if not is_sparse:
        scores = np.asarray(scores, np.float64)
        if scores.shape == (n_items,):
            return np.asarray(scores)
    if scores.shape != (n_consumers, n_items):
        raise ValueError(
            f"score returned shape {scores.shape}, expected {(n_consumers, n_items)}, "
            f"or a dense array of shape {(n_items,)} for all consumers"
        )
    if not is_sparse:
        return SparseRows.from_dense(scores)
    rows = SparseRows.from_sparse(scores)
    if rows.ids.max(initial=0) >= n_items:
        raise ValueError(
            f"score returned a sparse array of shape {scores.shape} "
            f"with the column index {rows.ids.max()}"
        )
    return rows
