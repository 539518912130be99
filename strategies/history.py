"""The history that strategies learn from, and the builder that the site writes it with."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias, TypedDict, TypeVar, Unpack, cast

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from strategies._utils.arrays import EMPTY, AppendableColumns, Floats, Ints, make_read_only
from strategies._utils.errors import InputError
from strategies._utils.validation import validate_features
from strategies.eligibility import Eligibility
from strategies.impressions import (
    ImpressionLoader,
    Impressions,
    ImpressionStore,
    normalize_impression_columns,
)
from strategies.purchase_index import PurchaseIndex
from strategies.session import OpenSessions, Placement, Session

Feedback = Literal["ratings", "purchases"]
Labels = NDArray[np.object_]
LabelsLike = Sequence[str | None] | Labels
CsrArray: TypeAlias = "sparse.csr_array[np.float64]"

_PURCHASE_DTYPES: dict[str, type] = {
    "consumers": np.int64,
    "items": np.int64,
    "ratings": np.float64,
    "steps": np.int64,
}
# The scenario key that provides an attribute, for the error when it is missing.
_ATTRIBUTE_KEYS = {
    "category": "items.public_categories=true",
    "price": "items.price",
    "margin": "items.price",
    "stock": "items.stock",
    "seller": "sellers.count",
}


@attrs.frozen(eq=False, slots=False, kw_only=True)
class History:
    """What a site has recorded: read-only arrays with an entry for each purchase, oldest first.

    Within a run it is append-only, so `len(history)` is a valid cursor for `since`.

    Attributes:
        consumers: The consumer of each purchase.
        items: The item of each purchase.
        ratings: The rating of each purchase, which is 1 if `feedback` is "purchases".
        steps: The step of each purchase.
        n_consumers: The number of consumers, including those who have not joined yet.
        n_items: The number of items, including those that have not launched yet.
        feedback: "ratings" or "purchases".
        step: The step being served.
        last_step: The last step of the run, or None outside a run.
        is_assigned: Whether consumers take the top of their slate, whatever their tastes.
        eligibility: Which items each consumer may be recommended now.
        attributes: Arrays of shape `(n_items,)` by name. Where the market has them, they are
            `price`, `margin`, `stock`, `category`, `seller` (or -1) and `launched` (NaN before it).
        item_features: An array of shape `(n_items, n_features)`, or None.
        consumer_features: An array of shape `(n_consumers, n_features)`, or None.
        item_labels: The shop's id of each item, with None for a simulated item, or None.
        consumer_labels: The same for each consumer.
        category_labels: The name of each index in `attributes["category"]`, or None.
        lineage: A token shared by all prefixes of one sequence of purchases.
    """

    consumers: Ints
    items: Ints
    ratings: Floats
    steps: Ints
    n_consumers: int
    n_items: int
    feedback: Feedback
    step: int
    last_step: int | None = None
    is_assigned: bool = False
    eligibility: Eligibility = attrs.field(repr=False)
    attributes: Mapping[str, NDArray[Any]] = attrs.field(repr=False)
    item_features: Floats | None = attrs.field(default=None, repr=False)
    consumer_features: Floats | None = attrs.field(default=None, repr=False)
    item_labels: Labels | None = attrs.field(default=None, repr=False)
    consumer_labels: Labels | None = attrs.field(default=None, repr=False)
    category_labels: Labels | None = attrs.field(default=None, repr=False)
    lineage: object = attrs.field(repr=False)
    _purchase_index: PurchaseIndex = attrs.field(repr=False)
    _impression_store: ImpressionStore = attrs.field(repr=False)
    _impression_cutoff: int = attrs.field(repr=False)  # the first step that `impressions` omits

    @classmethod
    def of(
        cls,
        consumers: ArrayLike,
        items: ArrayLike,
        ratings: ArrayLike | None = None,
        *,
        n_consumers: int,
        n_items: int,
        steps: ArrayLike = 0,
        on_sale: ArrayLike = True,
        repeats: bool = False,
        attributes: Mapping[str, NDArray[Any] | None] | None = None,
        impressions: Mapping[str, ArrayLike] | None = None,
        context: Mapping[int, int] | None = None,
        sessions: Mapping[int, Mapping[str, Sequence[int]]] | None = None,
        placement: Placement | None = None,
        item_features: ArrayLike | None = None,
        consumer_features: ArrayLike | None = None,
        item_labels: Sequence[str | None] | None = None,
        consumer_labels: Sequence[str | None] | None = None,
        category_labels: Sequence[str | None] | None = None,
    ) -> "History":
        """Build a history outside a run, at the step after its last purchase or impression.

        Args:
            consumers: The consumer of each purchase, oldest first.
            items: The item of each purchase.
            ratings: The rating of each purchase. Without them, `feedback` is "purchases".
            n_consumers: The number of consumers.
            n_items: The number of items.
            steps: The step of each purchase, or one step for all.
            on_sale: Whether each item is on sale, or one value for all.
            repeats: Whether owned items stay eligible.
            attributes: Arrays of shape `(n_items,)` by name, such as `price`.
            impressions: Columns of `Impressions` by name, with at least `consumers` and `items`.
            context: By consumer, the item whose product page they are on.
            sessions: By consumer, lists of item ids by field of `Session`.
            placement: The kind of page. By default "product" if there is a context, or else "home".
            item_features: An array of shape `(n_items, n_features)`.
            consumer_features: An array of shape `(n_consumers, n_features)`.
            item_labels: The shop's id of each item.
            consumer_labels: The shop's id of each consumer.
            category_labels: The name of each category index.

        Raises:
            InputError: If an id is out of range, or an argument has the wrong shape.
        """
        consumers = np.asarray(consumers, np.int64)
        items = np.asarray(items, np.int64)
        if consumers.ndim != 1 or consumers.shape != items.shape:
            raise InputError(
                "consumers and items must be 1-D and of the same length, "
                f"got shapes {consumers.shape} and {items.shape}"
            )
        impression_columns = normalize_impression_columns(
            impressions or {"consumers": [], "items": []}
        )
        context_pairs = np.array(list((context or {}).items()), np.int64).reshape(-1, 2)
        context_consumers, context_items = context_pairs.T
        placement = placement or ("product" if context else "home")
        open_sessions = OpenSessions.from_items(placement, sessions or {})
        consumer_ids, item_ids = zip(
            (consumers, items),
            (impression_columns["consumers"], impression_columns["items"]),
            (context_consumers, context_items),
            *open_sessions.events.values(),
            strict=True,
        )
        _validate_ids("consumer", consumer_ids, n_consumers)
        _validate_ids("item", item_ids, n_items)

        eligibility = Eligibility(n_consumers, np.full(n_items, on_sale, bool), repeats)
        eligibility.record_purchases(consumers, items)
        eligibility.set_context(context_consumers, context_items, open_sessions)
        builder = HistoryBuilder(
            n_consumers,
            "purchases" if ratings is None else "ratings",
            eligibility,
            item_features=item_features,
            consumer_features=consumer_features,
            item_labels=item_labels,
            consumer_labels=consumer_labels,
            category_labels=category_labels,
        )
        builder.set_attributes(**cast(AttributeArrays, attributes or {}))  # any name is allowed
        builder.append_purchases(consumers, items, ratings, steps)
        builder.append_impressions(impression_columns)
        last_step = max(
            np.asarray(steps).max(initial=0), impression_columns["steps"].max(initial=0)
        )
        return builder.get_history(int(last_step) + 1)

    def __len__(self) -> int:
        return len(self.items)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():  # a copied or unpickled array is writable
            vars(self)[name] = make_read_only(value) if isinstance(value, np.ndarray) else value

    @property
    def context(self) -> Ints:
        """For each consumer, the item whose product page they are on, or -1."""
        return self.eligibility.context

    @property
    def placement(self) -> Placement:
        """The kind of page being served: "home", "product" or "cart"."""
        return self.eligibility.sessions.placement

    @property
    def impressions(self) -> Impressions:
        """The items that the site displayed, in the steps that this history covers."""
        return self._impression_store.get_before(self._impression_cutoff)

    @property
    def matrix(self) -> CsrArray:
        """Each pair's latest rating, of shape `(n_consumers, n_items)`. Zeros are explicit."""
        return _make_read_only_matrix(self._matrix)

    @property
    def counts(self) -> CsrArray:
        """Each pair's number of purchases, of shape `(n_consumers, n_items)`."""
        return _make_read_only_matrix(self._counts)

    def get_session(self, consumers: ArrayLike) -> Session:
        """Return what the current visit of each of `consumers` has shown, clicked and added."""
        consumers = np.asarray(consumers, np.int64)
        sessions = self.eligibility.sessions
        return Session(*(sessions.get_items(name, consumers) for name in Session._fields))

    def get_sequences(self, consumers: ArrayLike, length: int) -> Ints:
        """Return the last `length` items that each of `consumers` purchased, oldest first.

        Rows are padded on the left with -1, so the last column holds the latest item. The items of
        one step keep their order in `items`: by page in a run, and arbitrary within a basket.

        Returns:
            An array of shape `(len(consumers), length)`.

        Raises:
            InputError: If `consumers` is not a 1-D array of ids, or `length` is not a count.
        """
        consumers = np.asarray(consumers, np.int64)
        if consumers.ndim != 1:
            raise InputError(f"consumers must be 1-D, got shape {consumers.shape}")
        _validate_ids("consumer", [consumers], self.n_consumers)
        if not isinstance(length, int | np.integer) or length < 0:
            raise InputError(f"length must be an integer >= 0, got {length!r}")
        sequences = self._purchase_index.find_latest(self.consumers, consumers, length)
        is_purchase = sequences != EMPTY
        sequences[is_purchase] = self.items[sequences[is_purchase]]
        return sequences

    def before(self, step: int) -> Self:
        """Return the purchases and impressions before `step`. Eligibility stays current."""
        prefix = self.head(int(np.searchsorted(self.steps, step)))
        return attrs.evolve(prefix, impression_cutoff=min(step, self._impression_cutoff))

    def since(self, cursor: int) -> Self:
        """Return the purchases after the first `cursor`."""
        return self._slice_purchases(
            slice(cursor, None), lineage=object(), purchase_index=PurchaseIndex(self.n_consumers)
        )

    def head(self, count: int) -> Self:
        """Return the first `count` purchases. Eligibility stays current."""
        return self._slice_purchases(slice(count))

    @cached_property
    def _counts(self) -> CsrArray:
        return self._build_matrix(slice(None), np.ones(len(self)))

    @cached_property
    def _matrix(self) -> CsrArray:
        pairs = self.consumers * self.n_items + self.items
        _, reversed_indices = np.unique(pairs[::-1], return_index=True)
        last_indices = len(pairs) - 1 - reversed_indices
        return self._build_matrix(last_indices, self.ratings[last_indices])

    def _build_matrix(self, indices: Ints | slice, values: Floats) -> CsrArray:
        rows = self.consumers[indices].astype(np.int32)
        columns = self.items[indices].astype(np.int32)
        return sparse.csr_array((values, (rows, columns)), (self.n_consumers, self.n_items))

    def _slice_purchases(self, rows: slice, **changes: Any) -> Self:
        columns = {name: getattr(self, name)[rows] for name in _PURCHASE_DTYPES}
        return attrs.evolve(self, **columns, **changes)


Entries = TypeVar("Entries", History, Impressions)


class Cursor:
    """The read offset of an incremental strategy in a history, or in its impressions."""

    def __init__(self) -> None:
        self._lineage: object = None
        self._offset = 0

    def follows(self, history: History | Impressions) -> bool:
        """Return whether `history` extends what was read. If not, reset any state learned."""
        return history.lineage is self._lineage and len(history) >= self._offset

    def advance(self, history: Entries) -> Entries:
        """Return the unread entries of `history`, and mark them as read."""
        start = self._offset if self.follows(history) else 0
        self._lineage = history.lineage
        self._offset = len(history)
        return history.since(start)


class AttributeArrays(TypedDict, total=False):
    """Public item attributes, each of shape `(n_items,)`, or None if the market lacks it.

    Attributes:
        price: The current unit price.
        margin: The current unit margin, in currency units.
        category: The category index, if categories are public.
        seller: The seller index, or -1.
        stock: The number of units in stock, if stock is limited.
        launched: The first step on sale, which a history has as NaN until then. By default, 0.
    """

    price: Floats | None
    margin: Floats | None
    category: Ints | None
    seller: Ints | None
    stock: Floats | None
    launched: Ints | Floats | None


class HistoryBuilder:
    """The only writer of a `History`. Strategies never see it, and its caller owns `eligibility`.

    Args:
        n_consumers: The number of consumers.
        feedback: "ratings" or "purchases".
        eligibility: The live eligibility that every history refers to.
        item_features: An array of shape `(n_items, n_features)`.
        consumer_features: An array of shape `(n_consumers, n_features)`.
        item_labels: The shop's id of each item.
        consumer_labels: The shop's id of each consumer.
        category_labels: The name of each category index.
        impression_loader: Loads the initial impressions, if a strategy reads them.
        last_step: The last step of the run, or None outside a run.
        is_assigned: Whether consumers take the top of their slate, whatever their tastes.

    Raises:
        InputError: If features or labels have the wrong shape, or a feature is not finite.
    """

    def __init__(
        self,
        n_consumers: int,
        feedback: Feedback,
        eligibility: Eligibility,
        *,
        item_features: ArrayLike | None = None,
        consumer_features: ArrayLike | None = None,
        item_labels: LabelsLike | None = None,
        consumer_labels: LabelsLike | None = None,
        category_labels: LabelsLike | None = None,
        impression_loader: ImpressionLoader | None = None,
        last_step: int | None = None,
        is_assigned: bool = False,
    ) -> None:
        n_items = len(eligibility.on_sale)
        self._purchases = AppendableColumns(_PURCHASE_DTYPES)
        self._impressions = ImpressionStore(impression_loader)
        if category_labels is not None:
            category_labels = make_read_only(np.array(category_labels, object))
        self._history = History(
            **self._purchases.get_views(),
            n_consumers=n_consumers,
            n_items=n_items,
            feedback=feedback,
            step=1,
            last_step=last_step,
            is_assigned=is_assigned,
            eligibility=eligibility,
            attributes={},
            item_features=_copy_features("item_features", item_features, n_items),
            consumer_features=_copy_features("consumer_features", consumer_features, n_consumers),
            item_labels=_copy_labels("item_labels", item_labels, n_items),
            consumer_labels=_copy_labels("consumer_labels", consumer_labels, n_consumers),
            category_labels=category_labels,
            lineage=object(),
            purchase_index=PurchaseIndex(n_consumers),
            impression_store=self._impressions,
            impression_cutoff=1,
        )

    def set_attributes(self, step: float = math.inf, /, **arrays: Unpack[AttributeArrays]) -> None:
        """Replace the item attributes with copies of `arrays`, and hide launches after `step`."""
        launched = arrays.get("launched")
        if launched is None:
            launched = np.zeros(self._history.n_items)
        arrays["launched"] = np.where(np.less_equal(launched, step), launched, np.nan)
        self._history = attrs.evolve(self._history, attributes=_AttributeSnapshot(arrays))

    def append_purchases(
        self, consumers: Ints, items: Ints, ratings: ArrayLike | None, steps: ArrayLike
    ) -> None:
        """Append purchases. Without `ratings` each is rated 1, and `steps` may be a scalar."""
        ratings = 1.0 if ratings is None else ratings
        self._purchases.append(
            {"consumers": consumers, "items": items, "ratings": ratings, "steps": steps}
        )
        self._history = attrs.evolve(self._history, **self._purchases.get_views())

    def append_impressions(self, columns: Mapping[str, Any]) -> None:
        """Append impressions, with an array for each column of `Impressions`."""
        self._impressions.append(columns)

    def append_impressions_lazily(self, get_columns: ImpressionLoader) -> None:
        """Append impressions that a log also has. They cost nothing until a strategy reads any."""
        self._impressions.append_lazily(get_columns)

    def set_impression_loader(self, loader: ImpressionLoader) -> None:
        """Set the function that loads all lazily appended impressions. A copy does not keep it."""
        self._impressions.loader = loader

    def get_history(self, step: int) -> History:
        """Return the history for serving `step`, which must follow all appended purchases.

        The same object is returned until something changes, so its matrices stay cached.
        """
        if step != self._history.step:
            self._history = attrs.evolve(self._history, step=step, impression_cutoff=step)
        return self._history


class _AttributeSnapshot(Mapping[str, NDArray[Any]]):
    """Read-only copies of the item attributes that are not None."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = {
            name: np.array(array) for name, array in arrays.items() if array is not None
        }

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._arrays and name in _ATTRIBUTE_KEYS:
            key = _ATTRIBUTE_KEYS[name]
            raise KeyError(f"items have no public attribute {name}; in a scenario, set {key}")
        return make_read_only(self._arrays[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def _validate_ids(entity: str, id_arrays: Sequence[Ints], count: int) -> None:
    ids = np.concatenate(id_arrays)
    if len(ids) and not 0 <= ids.min() <= ids.max() < count:
        invalid_id = ids.min() if ids.min() < 0 else ids.max()
        raise InputError(f"{entity} ids must be from 0 to {count - 1}, got {invalid_id}")


def _copy_features(name: str, features: ArrayLike | None, count: int) -> Floats | None:
    return None if features is None else make_read_only(validate_features(name, features, count))


def _copy_labels(name: str, labels: LabelsLike | None, count: int) -> Labels | None:
    if labels is None:
        return None
    if len(labels) != count:
        raise InputError(f"{name} must have {count} entries, got {len(labels)}")
    return make_read_only(np.array(labels, object))


def _make_read_only_matrix(matrix: CsrArray) -> CsrArray:
    """Return a shallow read-only copy, so that no caller can modify the cached matrix."""
    view = copy.copy(matrix)
    view.data = make_read_only(view.data)
    view.indices = make_read_only(view.indices)
    view.indptr = make_read_only(view.indptr)
    return view
