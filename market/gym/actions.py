"""The decoding of an agent's actions into slates, which the environments and `Policy` share."""

from typing import Any, Literal

import numpy as np
import scipy  # loads `scipy.spatial` lazily, on first use
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray

from strategies._kernels import jit_cached
from strategies._utils.arrays import EMPTY, Bools, Floats, Ints
from strategies._utils.errors import InputError, truncate_repr
from strategies.history import History

ActionType = Literal["slate", "query"]


def build_action_space(
    action_type: ActionType, history: History, max_slate_size: int
) -> spaces.Space[Any]:
    """Return the space of one consumer's actions.

    Raises:
        InputError: If `action_type` is "query", and the market has no item features.
    """
    if action_type == "slate":
        return spaces.MultiDiscrete(np.full(max_slate_size, history.n_items))
    return spaces.Box(-1, 1, _require_item_features(history).shape[1:])


def decode_actions(
    action_type: ActionType, actions: ArrayLike, history: History, k: int, eligible: Bools
) -> Ints:
    """Return the slates of shape `(len(eligible), k)`, with -1 in any position left unfilled.

    Args:
        action_type: Whether an action is item ids or a query.
        actions: An action for each row of `eligible`.
        history: Provides the item features.
        k: The slate size.
        eligible: Each consumer's eligible items, of shape `(n_consumers, n_items)`.

    Raises:
        InputError: If an action has the wrong length or dtype, or a value that is not allowed.
    """
    actions = np.asarray(actions)
    if action_type == "slate":
        return _decode_item_ids(actions, k, eligible)
    return _find_nearest_items(actions, _require_item_features(history), k, eligible)


def _decode_item_ids(actions: NDArray[Any], k: int, eligible: Bools) -> Ints:
    """Return the first `k` items of each action, with -1 for any ineligible or repeated one."""
    if actions.ndim != 2 or actions.shape[1] < k or actions.dtype.kind not in "iu":
        raise InputError(
            f'action="slate" needs {k} integer item ids, got {truncate_repr(actions[0].tolist())}'
        )
    slates = actions[:, :k].astype(np.int64, order="C")
    if (row := _remove_invalid_items(slates, eligible)) != EMPTY:
        raise InputError(
            f"action must have item ids from 0 to {eligible.shape[1] - 1}, "
            f"got {actions[row, :k].tolist()}"
        )
    return slates


@jit_cached
def _remove_invalid_items(slates: Ints, eligible: Bools) -> int:
    """Replace ineligible and repeated items by -1. Return a row with an unknown id, or else -1."""
    for row in range(len(slates)):
        for position, item in enumerate(slates[row]):
            if not EMPTY <= item < eligible.shape[1]:
                return row
            if not eligible[row, item] or item in slates[row, :position]:
                slates[row, position] = EMPTY
    return EMPTY


def _find_nearest_items(queries: NDArray[Any], features: Floats, k: int, eligible: Bools) -> Ints:
    """Return the `k` eligible items with the least Euclidean distance to each query."""
    n_items, n_features = features.shape
    if queries.shape[1:] != (n_features,) or queries.dtype.kind not in "iuf":
        raise InputError(
            f'action="query" needs a number for each of the {n_features} item features, '
            f"got {truncate_repr(queries[0].tolist())}"
        )
    if not np.isfinite(queries).all():
        raise InputError(f"a query must be finite, got {queries[~np.isfinite(queries)][0]}")
    # Unlike a matrix product, `cdist` rounds alike in any batch, so `Policy` breaks ties alike.
    distances = scipy.spatial.distance.cdist(queries, features, "sqeuclidean")
    distances[~eligible] = np.inf
    count = min(k, n_items)
    rows = np.arange(len(queries))[:, None]
    nearest = distances.argpartition(count - 1)[:, :count]
    nearest = nearest[rows, distances[rows, nearest].argsort(kind="stable")]
    slates = np.full((len(queries), k), EMPTY)
    slates[:, :count] = np.where(eligible[rows, nearest], nearest, EMPTY)
    return slates


def _require_item_features(history: History) -> Floats:
    if history.item_features is None:
        raise InputError(
            'action="query" needs item features; set items.feature_noise, '
            "or fit the market with an item file"
        )
    return history.item_features
