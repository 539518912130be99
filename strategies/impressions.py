"""The items that a site has displayed and their outcomes, for strategies that learn from them."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import attrs
import numpy as np

from strategies._utils.arrays import EMPTY, AppendableColumns, Bools, Floats, Ints
from strategies._utils.errors import InputError, make_unknown_name_error

ImpressionLoader = Callable[[], Mapping[str, Any]]  # returns an array for each column

IMPRESSION_DTYPES: dict[str, type] = {
    "consumers": np.int64,
    "items": np.int64,
    "ranks": np.int64,
    "steps": np.int64,
    "context": np.int64,
    "clicked": np.bool_,
    "bought": np.bool_,
    "propensity": np.float64,
}
_DEFAULTS = {
    "ranks": 1,
    "steps": 0,
    "context": EMPTY,
    "clicked": False,
    "bought": False,
    "propensity": np.nan,
}


@attrs.frozen(eq=False, kw_only=True)
class Impressions:
    """Read-only arrays with an entry for each displayed item, oldest first.

    Attributes:
        consumers: The consumer who saw the item.
        items: The item.
        ranks: Its rank on the slate, from 1.
        steps: The step of the visit.
        context: The item on whose product page the slate appeared, or -1.
        clicked: Whether the consumer clicked the item.
        bought: Whether the consumer purchased it in the same visit.
        propensity: The probability with which it was selected, or NaN if that is unknown.
        lineage: A token shared by all prefixes of one sequence of impressions.
    """

    consumers: Ints
    items: Ints
    ranks: Ints
    steps: Ints
    context: Ints
    clicked: Bools
    bought: Bools
    propensity: Floats
    lineage: object = attrs.field(repr=False)

    def __len__(self) -> int:
        return len(self.items)

    def since(self, cursor: int) -> Self:
        """Return the entries after the first `cursor`."""
        columns = {name: getattr(self, name)[cursor:] for name in IMPRESSION_DTYPES}
        return attrs.evolve(self, **columns, lineage=object())


class ImpressionStore:
    """The impressions behind a history, which are loaded from a log only if they are read.

    Most strategies never read impressions, which far outnumber purchases.

    Args:
        loader: Loads the initial impressions on the first read. By default there are none.
    """

    def __init__(self, loader: ImpressionLoader | None = None) -> None:
        self.loader = loader
        self._has_deferred_rows = loader is not None
        self._columns: AppendableColumns | None = None  # None until the first read or `append`
        self._lineage = object()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loader": None}  # it refers to the log, which must not be copied

    def append(self, columns: Mapping[str, Any]) -> None:
        """Append impressions, with an array for each of `IMPRESSION_DTYPES`."""
        self._load_columns().append(columns)

    def append_lazily(self, get_columns: ImpressionLoader) -> None:
        """Append `get_columns()` if the store has been read, and else defer them to `loader`."""
        if self._columns is None:
            self._has_deferred_rows = True
        else:
            self._columns.append(get_columns())

    def get_before(self, step: int) -> Impressions:
        """Return the impressions of the steps before `step`."""
        columns = self._load_columns()
        row_count = int(np.searchsorted(columns.get_views()["steps"], step))
        return Impressions(**columns.get_views(row_count), lineage=self._lineage)

    def _load_columns(self) -> AppendableColumns:
        if self._columns is None:
            columns = AppendableColumns(IMPRESSION_DTYPES)
            if self._has_deferred_rows:
                if self.loader is None:
                    raise InputError(
                        "a copied history cannot load its impressions; "
                        "read history.impressions once before copying it"
                    )
                columns.append(self.loader())
            self._columns = columns
        return self._columns


def normalize_impression_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return an array of equal length for every column of `Impressions`.

    Args:
        columns: A sequence or a scalar, by name. All but `consumers` and `items` have defaults.

    Raises:
        InputError: If a column is unknown or missing, lengths differ, `steps` decreases, or a rank
            is below 1.
    """
    if unknown_names := columns.keys() - IMPRESSION_DTYPES.keys():
        raise make_unknown_name_error(
            "column of impressions", unknown_names.pop(), IMPRESSION_DTYPES
        )
    values = _DEFAULTS | dict(columns)
    try:
        arrays: list[Any] = [
            np.array(values[name], dtype, ndmin=1) for name, dtype in IMPRESSION_DTYPES.items()
        ]
        normalized = dict(zip(IMPRESSION_DTYPES, np.broadcast_arrays(*arrays), strict=True))
    except KeyError as error:
        raise InputError(f"impressions must have the column {error}") from None
    except ValueError as error:
        raise InputError(f"impressions must have numeric columns of one length: {error}") from None
    steps = normalized["steps"]
    if len(decreases := np.flatnonzero(np.diff(steps) < 0)):
        index = decreases[0]
        raise InputError(
            f"impressions must be oldest first, got step {steps[index + 1]} after {steps[index]}"
        )
    if (normalized["ranks"] < 1).any():
        raise InputError(f"impression ranks must be >= 1, got {normalized['ranks'].min()}")
    return normalized
