"""The two taste models of a fitted market: latent factors and item neighborhoods."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Self

import attrs
import numpy as np
from scipy import sparse

from market.model.pairs import PairLayout, Pairs, add_sparse_entries, count_identity_prefix
from strategies._kernels import jit_cached
from strategies._kernels.sparse_rows import SparseRows, get_row_ids, get_row_values
from strategies._utils.arrays import EMPTY, Floats, Ints, is_outer_product, split_batches
from strategies._utils.threads import limit_blas_threads


@attrs.frozen(eq=False, kw_only=True)
class ItemWeights:
    """A sparse matrix with a column for each item, as plain CSR arrays that can be saved."""

    indptr: Ints
    indices: Ints
    weights: Floats
    n_items: int

    @classmethod
    def from_matrix(cls, matrix: "sparse.csr_array[np.float64]") -> Self:
        """Convert a matrix of shape `(n_consumers, n_items)`."""
        return cls(
            indptr=matrix.indptr.astype(np.int64),
            indices=matrix.indices.astype(np.int64),
            weights=matrix.data,
            n_items=matrix.shape[1],
        )

    @property
    def rows(self) -> SparseRows:
        return SparseRows(self.indptr[:-1], np.diff(self.indptr), self.indices, self.weights)  # type: ignore[arg-type]

    def get_weights(self, consumers: Ints, items: Ints) -> Floats:
        """Return the weight of each pair of broadcast ids, or 0 if it has no entry."""
        values = np.zeros(np.broadcast(consumers, items).shape)
        add_sparse_entries(values, consumers, items, self.rows)
        return values

    def scale(self, factor: float) -> Self:
        """Return a copy with all weights multiplied by `factor`."""
        return attrs.evolve(self, weights=self.weights * factor)

    def select_consumers(self, consumers: Ints) -> Self:
        """Return a copy with the rows of `consumers`, in that order."""
        return self.from_matrix(self._to_matrix()[consumers])

    def to_rows(self, n_rows: int) -> SparseRows:
        """Return a copy of `rows` that is extended to `n_rows` with empty rows."""
        indptr = np.pad(self.indptr, (0, n_rows + 1 - len(self.indptr)), "edge")
        return attrs.evolve(self, indptr=indptr).rows._replace(ids=self.indices.astype(np.uint32))

    def move(self, consumers: Ints, items: Ints, share: float) -> Self:
        """Return a copy in which `share` of each consumer's row norm has moved to their item."""
        matrix = self._to_matrix()
        retention = np.ones(len(self.indptr) - 1)
        retention[consumers] -= share
        norms = np.sqrt(matrix[consumers].power(2).sum(axis=1))
        gains = sparse.csr_array((share * norms, (consumers, items)), matrix.shape)
        return self.from_matrix(sparse.csr_array(matrix * retention[:, None]) + gains)

    def is_valid(self, n_consumers: int, n_items: int) -> bool:
        """Return whether the arrays form a CSR matrix of shape `(n_consumers, n_items)`."""
        return bool(
            self.indptr.shape == (n_consumers + 1,)
            and self.n_items == n_items
            and self.indices.shape == self.weights.shape == (self.indptr[-1],)
            and self.indptr[0] == 0
            and (np.diff(self.indptr) >= 0).all()
            and is_in_range(self.indices, n_items)
        )

    def _to_matrix(self) -> "sparse.csr_array[np.float64]":
        shape = len(self.indptr) - 1, self.n_items
        return sparse.csr_array((self.weights, self.indices, self.indptr), shape)


@attrs.define(eq=False, kw_only=True)
class Affinity(ABC):
    """A score of `consumer_bias + item_bias + personal term + loyalty` for each consumer and item.

    Each subclass defines the personal term. Methods take id arrays that broadcast.

    Attributes:
        consumer_bias: `(n_consumers,)`.
        item_bias: `(n_items,)`.
        loyalty: Weights on the items that each consumer bought, if the history has repeats.
    """

    consumer_bias: Floats
    item_bias: Floats
    loyalty: ItemWeights | None = None

    def predict(
        self, consumers: Ints, items: Ints, item_template_ids: Ints | None = None
    ) -> Floats:
        """Return the affinity of each pair. The arguments are as in `compute_utility`."""
        return self.compute_utility(
            consumers, items, rated=True, item_template_ids=item_template_ids
        )

    def compute_utility(
        self,
        consumers: Ints,
        items: Ints,
        *,
        rated: bool,
        item_template_ids: Ints | None = None,
        offset: Floats | float = 0.0,
    ) -> Floats:
        """Return the utility of each pair.

        Args:
            consumers: Consumer ids.
            items: Item ids.
            rated: If true, utility is the affinity `a`. For orders `a` is unbounded, so utility is
                `a / (1 + a)`, and 0 for a negative `a`.
            item_template_ids: For each item id, the fitted item whose parameters it takes. Loyalty
                is not copied from a template.
            offset: Added to the utility. It is indexed like `items`.
        """
        templates = items if item_template_ids is None else item_template_ids[items]
        values = self.compute_personal_term(consumers, templates)
        if self.loyalty:
            add_sparse_entries(values, consumers, items, self.loyalty.rows)
        layout = PairLayout.from_ids(consumers, items)
        _convert_to_utility(
            layout.as_table(values),
            layout.align_consumer_values(self.consumer_bias[consumers]),
            layout.align_item_values(self.item_bias[templates]),
            layout.align_item_values(offset),
            rated,
        )
        return values

    @abstractmethod
    def compute_personal_term(self, consumers: Ints, items: Ints) -> Floats:
        """Return the personal term of each pair, in a new array."""

    def scale(self, factor: float) -> None:
        """Multiply the personal term and the loyalty by `factor`."""
        if self.loyalty:
            self.loyalty = self.loyalty.scale(factor)

    def select_consumers(self, consumers: Ints) -> Self:
        """Return a copy that holds `consumers`, in that order."""
        loyalty = self.loyalty and self.loyalty.select_consumers(consumers)
        return attrs.evolve(self, consumer_bias=self.consumer_bias[consumers], loyalty=loyalty)

    def move(self, consumers: Ints, items: Ints, share: float) -> None:
        """Move each consumer's parameters `share` of the way toward their entry of `items`."""
        if self.loyalty:
            self.loyalty = self.loyalty.move(consumers, items, share)

    def is_valid(self, n_consumers: int, n_items: int) -> bool:
        """Return whether the arrays are consistent with these counts and with each other."""
        return (
            self.consumer_bias.shape == (n_consumers,)
            and self.item_bias.shape == (n_items,)
            and (self.loyalty is None or self.loyalty.is_valid(n_consumers, n_items))
        )


@attrs.define(eq=False, kw_only=True)
class FactorAffinity(Affinity):
    """An affinity whose personal term is a dot product of latent factors.

    Attributes:
        consumer_factors: `(n_consumers, n_factors)`.
        item_factors: `(n_items, n_factors)`.
    """

    consumer_factors: Floats
    item_factors: Floats

    def compute_personal_term(self, consumers: Ints, items: Ints) -> Floats:
        if is_outer_product(consumers, items):
            return self._compute_outer_product(consumers[:, 0], np.array(items[0], np.int64))
        shape = np.broadcast(consumers, items).shape
        consumers, items = (ids.ravel() for ids in np.broadcast_arrays(consumers, items))
        values = np.empty(len(items))
        for batch in split_batches(len(items), self.item_factors.shape[1]):
            values[batch] = np.einsum(
                "nf,nf->n", self.consumer_factors[consumers[batch]], self.item_factors[items[batch]]
            )
        return values.reshape(shape)

    def scale(self, factor: float) -> None:
        super().scale(factor)
        self.consumer_factors = self.consumer_factors * factor

    def select_consumers(self, consumers: Ints) -> Self:
        selected = super().select_consumers(consumers)
        return attrs.evolve(selected, consumer_factors=self.consumer_factors[consumers])

    def move(self, consumers: Ints, items: Ints, share: float) -> None:
        super().move(consumers, items, share)
        origins = self.consumer_factors[consumers]
        directions = self.item_factors[items]
        origin_norms = np.linalg.norm(origins, axis=1, keepdims=True)
        direction_norms = np.linalg.norm(directions, axis=1, keepdims=True)
        targets = directions * origin_norms / (direction_norms + 1e-12)
        self.consumer_factors[consumers] += share * (targets - origins)

    def is_valid(self, n_consumers: int, n_items: int) -> bool:
        n_factors = self.item_factors.shape[-1]
        return (
            self.consumer_factors.shape == (n_consumers, n_factors)
            and self.item_factors.shape == (n_items, n_factors)
            and super().is_valid(n_consumers, n_items)
        )

    def _compute_outer_product(self, consumers: Ints, items: Ints) -> Floats:
        # `items` is usually the whole catalog, whose factors cost more to copy than to multiply.
        prefix_length = count_identity_prefix(items)
        factors = self.consumer_factors[consumers]
        table = np.empty((len(consumers), len(items)))
        with limit_blas_threads():
            np.matmul(factors, self.item_factors[:prefix_length].T, out=table[:, :prefix_length])
            other_factors = self.item_factors[items[prefix_length:]]
            np.matmul(factors, other_factors.T, out=table[:, prefix_length:])
        return table


@attrs.define(eq=False, kw_only=True)
class NeighborAffinity(Affinity):
    """An affinity whose personal term is an item-based nearest-neighbor score.

    Attributes:
        profiles: The weight of each item in each consumer's history.
        neighbor_ids: Each item's most similar items, `(n_items, n_neighbors)`, padded with `EMPTY`.
        similarity: The similarity of each entry of `neighbor_ids`.
    """

    profiles: ItemWeights
    neighbor_ids: Ints
    similarity: Floats

    def compute_personal_term(self, consumers: Ints, items: Ints) -> Floats:
        pairs = Pairs.from_ids(consumers, items, len(self.consumer_bias))
        n_items = len(self.neighbor_ids)
        if not is_in_range(pairs.items - EMPTY, n_items + 1):
            raise IndexError(
                f"items must be from {EMPTY} to {n_items - 1}, "
                f"got {pairs.items.min()} to {pairs.items.max()}"
            )
        profiles = self.profiles.rows
        # Both kernels give the same sums, so call the one that has fewer terms to add.
        sources = self._sources
        n_gathered = (
            sources.size[pairs.items].sum() * len(pairs.consumers) / max(1, len(pairs.items))
        )
        n_scattered = profiles.size[np.unique(consumers)].sum() * self.neighbor_ids.shape[1]
        if n_gathered < n_scattered:
            values = _gather_neighbor_scores(profiles, sources, pairs)
        else:
            values = _scatter_neighbor_scores(profiles, self.neighbor_ids, self.similarity, pairs)
        return values.reshape(np.broadcast(consumers, items).shape)

    def scale(self, factor: float) -> None:
        super().scale(factor)
        self.profiles = self.profiles.scale(factor)

    def select_consumers(self, consumers: Ints) -> Self:
        selected = super().select_consumers(consumers)
        return attrs.evolve(selected, profiles=self.profiles.select_consumers(consumers))

    def move(self, consumers: Ints, items: Ints, share: float) -> None:
        super().move(consumers, items, share)
        self.profiles = self.profiles.move(consumers, items, share)

    def is_valid(self, n_consumers: int, n_items: int) -> bool:
        n_neighbors = self.neighbor_ids.shape[-1]
        return (
            self.profiles.is_valid(n_consumers, n_items)
            and self.neighbor_ids.shape == self.similarity.shape == (n_items, n_neighbors)
            and is_in_range(self.neighbor_ids - EMPTY, n_items + 1)
            and super().is_valid(n_consumers, n_items)
        )

    @cached_property
    def _sources(self) -> SparseRows:
        """For each item, those that have it as a neighbor. `EMPTY` indexes an extra empty row."""
        is_neighbor = self.neighbor_ids != EMPTY
        neighbors = SparseRows.allocate(is_neighbor.sum(axis=1))
        neighbors.ids[:] = self.neighbor_ids[is_neighbor]
        neighbors.values[:] = self.similarity[is_neighbor]
        return neighbors.transpose(len(self.neighbor_ids) + 1)


def is_in_range(ids: Ints, count: int) -> bool:
    """Return whether `0 <= id < count` for all `ids`."""
    return bool(((ids >= 0) & (ids < count)).all())


@jit_cached
def _convert_to_utility(
    table: Floats, consumer_bias: Floats, item_bias: Floats, offset: Floats, rated: bool
) -> None:
    """Add the biases, apply the link and add the offset in one pass, since rows can be long."""
    for row in range(len(table)):
        values = table[row]
        row_item_bias = item_bias[row % len(item_bias)]
        row_offset = offset[row % len(item_bias)]
        for column in range(len(values)):
            affinity = values[column] + consumer_bias[row] + row_item_bias[column]
            clipped = affinity if affinity > 0 else 0.0
            values[column] = (affinity if rated else clipped / (1 + clipped)) + row_offset[column]


@jit_cached
def _gather_neighbor_scores(profiles: SparseRows, sources: SparseRows, pairs: Pairs) -> Floats:
    """Multiply each pair's profile by the similarities of the items that point to its item."""
    values = np.empty((len(pairs.consumers), pairs.items.shape[1]))
    weights = np.zeros(len(sources.size))
    consumer = EMPTY
    for row in pairs.order:
        if pairs.consumers[row] != consumer:
            for item in get_row_ids(profiles, consumer):
                weights[item] = 0
            consumer = pairs.consumers[row]
            profile_weights = get_row_values(profiles, consumer)
            for entry, item in enumerate(get_row_ids(profiles, consumer)):
                weights[item] += profile_weights[entry]
        for column, item in enumerate(pairs.items[row % len(pairs.items)]):
            similarities = get_row_values(sources, item)
            total = 0.0
            for entry, source in enumerate(get_row_ids(sources, item)):
                total += weights[source] * similarities[entry]
            values[row, column] = total
    return values


@jit_cached
def _scatter_neighbor_scores(
    profiles: SparseRows, neighbor_ids: Ints, similarity: Floats, pairs: Pairs
) -> Floats:
    """Score all items once for each consumer, and read the scores of that consumer's pairs."""
    values = np.empty((len(pairs.consumers), pairs.items.shape[1]))
    scores = np.zeros(len(neighbor_ids) + 1)  # `EMPTY` indexes the extra last element
    consumer = EMPTY
    for row in pairs.order:
        if pairs.consumers[row] != consumer:
            if pairs.prefix_length == len(neighbor_ids):
                scores[:] = 0
            else:
                for item in get_row_ids(profiles, consumer):
                    for index in range(neighbor_ids.shape[1]):
                        scores[neighbor_ids[item, index]] = 0
            consumer = pairs.consumers[row]
            weights = get_row_values(profiles, consumer)
            for entry, item in enumerate(get_row_ids(profiles, consumer)):
                for index in range(neighbor_ids.shape[1]):
                    scores[neighbor_ids[item, index]] += weights[entry] * similarity[item, index]
        items = pairs.items[row % len(pairs.items)]
        for column in range(pairs.prefix_length):
            values[row, column] = scores[column]
        for column in range(pairs.prefix_length, len(items)):
            values[row, column] = scores[items[column]]
    return values
