"""Strategies that re-rank the items of a base strategy: `diverse`, `fair` and their base class."""

from typing import Annotated

import attrs
import numpy as np
from scipy import sparse

from strategies import registry
from strategies._kernels import jit_cached, jit_inline
from strategies._utils.arrays import EMPTY, Bools, Floats, Ints
from strategies._utils.errors import InputError, prefix_errors
from strategies._utils.validation import Probability, Range, strategy_class
from strategies.base import Strategy, request_slates, validate_strategy
from strategies.history import CsrArray, Cursor, History
from strategies.memory import MemoryRequirements, RunSize, get_memory_requirements

NO_SELLER = 0  # the index of the seller of items that have none, which has no quota
QUOTA_TOLERANCE = 1e-9  # a quota that is mathematically an integer must not be rounded down


@strategy_class
class Reranker:
    """The base class of re-rankers. A subclass implements `recommend`, and calls `ranker` in it.

    Attributes:
        base: The strategy to re-rank: a spec or a strategy object.
        ranker: The strategy created from `base`. It is not a parameter.
    """

    base: str | Strategy = "user-cf"

    component_names = ()  # the registered strategies that it creates besides `base`

    ranker: Strategy = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        with prefix_errors("base"):
            self.ranker = registry.create_component(self.base)
        for flag, default in {"warm_start": False, "fallback": True}.items():
            if not hasattr(self, flag):  # a subclass's flag takes precedence over the ranker's
                setattr(self, flag, getattr(self.ranker, flag, default))

    def accept(self, history: History) -> None:
        """Raise `InputError` if the base strategy rejects the market."""
        validate_strategy(self._get_ranker(), history)

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Return the memory requirements of the base strategy."""
        return get_memory_requirements(self._get_ranker(), size)

    def _get_ranker(self) -> Strategy:
        if not hasattr(self, "ranker"):
            raise InputError(
                "a Reranker's constructor must call super().__init__(base=base) to create ranker"
            )
        return self.ranker


@strategy_class
class Diverse(Reranker):
    """Another strategy's best items, re-ranked to reduce the similarity within a slate.

    For each position in turn, it selects the remaining candidate with the lowest

        (1 - weight) * rank + weight * similarity

    The similarity is the cosine of two items' sets of buyers, summed over the items selected so
    far. Both terms are scaled to run from 0 to 1 over the candidates.

    Attributes:
        base: The strategy to re-rank: a spec or a strategy object.
        weight: The weight of the similarity. 0 keeps the order of `base`.
        pool: The number of candidates requested from `base` for each position.
    """

    weight: Probability = 0.5
    pool: Annotated[int, Range(1, 100)] = 5

    _cursor: Cursor = attrs.field(init=False, repr=False, factory=Cursor)
    _item_vectors: CsrArray = attrs.field(init=False, repr=False)
    _transposed_vectors: CsrArray = attrs.field(init=False, repr=False)

    def recommend(
        self, history: History, consumers: Ints, k: int, rng: np.random.Generator
    ) -> Ints:
        pool_size = min(self.pool * k, history.n_items)
        candidates = request_slates(self.ranker, history, np.asarray(consumers), pool_size, rng)
        rows = np.arange(len(consumers))
        slates = np.full((len(consumers), k), EMPTY)
        rank_cost = (1 - self.weight) * np.linspace(0, 1, pool_size)
        similarity = np.zeros(candidates.shape)
        for position in range(min(k, pool_size)):
            if position:
                similarity += self._compute_cosines(history, slates[:, position - 1], candidates)
            similarity[candidates == EMPTY] = 0
            maximum = similarity.max(axis=1, keepdims=True)
            cost = rank_cost + self.weight * similarity / np.where(maximum > 0, maximum, 1)
            selected = np.where(candidates == EMPTY, np.inf, cost).argmin(axis=1)
            slates[:, position] = candidates[rows, selected]
            candidates[rows, selected] = EMPTY
        return slates

    def _compute_cosines(self, history: History, items: Ints, candidates: Ints) -> Floats:
        """Return the cosine of `items[i]` and `candidates[i, j]`, arbitrary if either is EMPTY."""
        if not len(history):
            return np.zeros(candidates.shape)
        if len(self._cursor.advance(history)):
            buyers = history.matrix.T.tocsr()
            buyer_counts = np.diff(buyers.indptr)
            unit_values = np.repeat(buyer_counts, buyer_counts) ** -0.5
            self._item_vectors = sparse.csr_array(
                (unit_values, buyers.indices, buyers.indptr), buyers.shape
            )
            self._transposed_vectors = self._item_vectors.T.tocsr()
        cosines = (self._item_vectors[items] @ self._transposed_vectors).toarray()
        return np.take_along_axis(cosines, candidates, axis=1)


@strategy_class
class Fair(Reranker):
    """Another strategy's items, re-ranked to give every seller a minimum of exposure.

    Each seller with an item on sale has a quota of impressions, and an unmet quota carries over:

        quota = floor * impressions / sellers

    A seller below its quota takes the last positions of sellers above theirs: first from the
    visitors whose candidates rank its items highest, and then from any visitor.

    Attributes:
        base: The strategy to re-rank: a spec or a strategy object.
        floor: Each seller's quota, as a fraction of an equal share of the impressions.
        pool: The number of candidates requested from `base` for each position.
    """

    base: str | Strategy = "mf"
    floor: Probability = 0.5
    pool: Annotated[int, Range(1, 100)] = 5

    _cursor: Cursor = attrs.field(init=False, repr=False, factory=Cursor)
    _backlog: Floats = attrs.field(init=False, repr=False)  # by seller, the unmet quota
    _is_active: Bools = attrs.field(init=False, repr=False)  # by seller, at the last request

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        self.warm_start = True  # the backlog carries over between steps

    def accept(self, history: History) -> None:
        """Raise `InputError` if the market has no sellers, or if the base strategy rejects it."""
        _get_seller_indices(history)
        super().accept(history)

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Estimate the bytes of the base strategy, and of the impressions unless it reads them."""
        return {**size.impressions_read, **super().memory_needs(size)}

    def recommend(
        self, history: History, consumers: Ints, k: int, rng: np.random.Generator
    ) -> Ints:
        consumers = np.asarray(consumers)
        sellers = _get_seller_indices(history)
        pool_size = max(k, min(self.pool * k, history.n_items))
        candidates = request_slates(self.ranker, history, consumers, pool_size, rng)
        slates = candidates[:, :k].copy()
        row_order = rng.permutation(len(consumers))

        deficits = self._compute_deficits(history, sellers, slates[slates != EMPTY])
        _reassign_positions(slates, candidates[:, k:].copy(), row_order, sellers, deficits)
        if (deficits > 0).any():
            # Try every item of the sellers still in deficit, rotated differently for each visitor.
            is_needed = (deficits[sellers] > 0) & history.eligibility.on_sale
            items = rng.permutation(np.flatnonzero(is_needed))
            items = items[(row_order[:, None] + np.arange(len(items))) % len(items)]
            eligible = np.take_along_axis(history.eligibility.mask(consumers), items, axis=1)
            candidates = np.where(eligible, items, EMPTY)
            _reassign_positions(slates, candidates, row_order, sellers, deficits)
        return slates

    def _compute_deficits(self, history: History, sellers: Ints, slate_items: Ints) -> Ints:
        """Return each seller's quota and backlog, minus its entries in `slate_items`."""
        backlog = self._update_backlog(history, sellers)  # it needs the previous `_is_active`
        self._is_active = np.bincount(sellers, history.eligibility.on_sale) > 0
        self._is_active[NO_SELLER] = False
        quotas = np.where(self._is_active, backlog, 0) + self._compute_quotas(len(slate_items))
        required = np.floor(quotas + QUOTA_TOLERANCE).astype(np.int64)
        return required - np.bincount(sellers[slate_items], minlength=len(required))

    def _update_backlog(self, history: History, sellers: Ints) -> Floats | float:
        """Return the backlog to the first request after new impressions, and 0 to any other."""
        is_continuation = self._cursor.follows(history.impressions)
        new = self._cursor.advance(history.impressions)
        if not is_continuation:
            self._backlog = np.zeros(sellers.max() + 1)
        if not is_continuation or not len(new):
            return 0.0
        quotas = np.where(self._is_active, self._backlog, 0) + self._compute_quotas(len(new))
        impression_counts = np.bincount(sellers[new.items], minlength=len(self._backlog))
        self._backlog = np.maximum(0, quotas - impression_counts)
        return self._backlog

    def _compute_quotas(self, impression_count: int) -> Floats:
        quota = self.floor * impression_count / max(1, self._is_active.sum())
        return np.where(self._is_active, quota, 0.0)


def _get_seller_indices(history: History) -> Ints:
    """Return each item's seller id plus 1, which is `NO_SELLER` for an item without a seller."""
    if "seller" not in history.attributes:
        raise InputError("this market has no sellers; set sellers.count")
    return np.asarray(history.attributes["seller"] + 1, np.int64)


@jit_cached
def _reassign_positions(
    slates: Ints, candidates: Ints, row_order: Ints, sellers: Ints, deficits: Ints
) -> None:
    """Move candidates of sellers in deficit into `slates`, and update `deficits`.

    It tries the first candidate of every row, then the second of every row, and so on.
    """
    for column in range(candidates.shape[1]):
        for row in row_order:
            item = candidates[row, column]
            if item == EMPTY or deficits[sellers[item]] <= 0:
                continue
            position = _find_surplus_position(item, slates[row], sellers, deficits)
            if position != EMPTY:
                deficits[sellers[slates[row, position]]] += 1
                slates[row, position] = item
                deficits[sellers[item]] -= 1


@jit_inline
def _find_surplus_position(item: int, slate: Ints, sellers: Ints, deficits: Ints) -> int:
    """Return the last position whose seller has a surplus, or EMPTY if none or `item` is there."""
    surplus_position = EMPTY
    for position, slate_item in enumerate(slate):
        if slate_item == item:
            return EMPTY
        if slate_item != EMPTY and deficits[sellers[slate_item]] < 0:
            surplus_position = position
    return surplus_position
