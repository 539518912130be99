"""The encoding of requests as observations, from only the information in a strategy's history.

The environments and `Policy` share it, so an agent has the same inputs in training and in a study.
"""

from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from gymnasium import spaces

from strategies._kernels import jit_cached
from strategies._utils.arrays import EMPTY, Bools, Ints
from strategies.history import History

EpisodeType = Literal["run", "consumer"]
Observation = dict[str, Any]
IntOrBatch = TypeVar("IntOrBatch", int, Ints)

MAX_FLOAT32 = np.finfo(np.float32).max
RECENT_ITEM_COUNT = 10
MAX_BASKET_SIZE = 10  # the observation omits any further items


class Request(NamedTuple, Generic[IntOrBatch]):
    """One consumer's request for a page, or a batch of them in which each field has a first axis.

    Attributes:
        consumer: The consumer's id.
        context: The item whose page is requested, or -1 for the home page and the cart.
        k: The slate size. It is 0 if the consumer is not waiting for a page.
        eligible: Whether each item is eligible, along the last axis.
    """

    consumer: IntOrBatch
    context: IntOrBatch
    k: IntOrBatch
    eligible: Bools


class RecentImpressions:
    """The items of each consumer's latest impressions.

    Attributes:
        items: Shape `(n_consumers, RECENT_ITEM_COUNT)`, oldest first, padded on the left with -1.
    """

    def __init__(self, n_consumers: int) -> None:
        self.items = np.full((n_consumers, RECENT_ITEM_COUNT), EMPTY)

    def append(self, consumers: Ints, items: Ints) -> None:
        """Append impressions, oldest first."""
        _shift_rows(self.items, consumers, items)


class ObservationEncoder:
    """Encodes one step's requests.

    Args:
        history: The step's history.
        recent_impressions: Those of the earlier steps. Without them, as under `episode="run"`,
            observations have no recent items.
    """

    def __init__(self, history: History, recent_impressions: RecentImpressions | None) -> None:
        self._history = history
        self._recent_impressions = recent_impressions
        self._step = min(history.step, history.last_step or history.step)  # the run may have ended
        self._item_tables: Observation = {}
        if history.item_features is not None:
            self._item_tables["item_features"] = history.item_features.astype(np.float32)
        if (price := history.attributes.get("price")) is not None:
            self._item_tables["price"] = np.fmax(price, 0, dtype=np.float32)  # NaN becomes 0

    def encode_request(self, request: Request[Any]) -> Observation:
        """Return the observation of `request`. Its arrays are copies that the agent may modify.

        In a batch, the entries that all consumers share have no batch axis.
        """
        observation: Observation = {
            "step": self._step,
            "consumer": request.consumer,
            "context": np.array(request.context)[..., None],
            "basket": self._encode_basket(request),
            "places": request.k,
            "action_mask": request.eligible.view(np.int8).copy(),
        }
        for name, table in self._item_tables.items():
            observation[name] = table.copy()
        if (features := self._history.consumer_features) is not None:
            observation["consumer_features"] = features[request.consumer].astype(np.float32)
        if self._recent_impressions:
            impressions = self._recent_impressions.items.take(request.consumer, axis=0)
            purchases = self._history.get_sequences(np.ravel(request.consumer), RECENT_ITEM_COUNT)
            observation |= self._encode_items("recent_item", purchases.reshape(impressions.shape))
            observation |= self._encode_items("recent_impression", impressions)
        return observation

    def build_space(self, step_count: int, max_slate_size: int) -> spaces.Dict:
        """Return the space that contains every observation of a run."""
        history = self._history
        subspaces: dict[str, Any] = {
            "step": spaces.Discrete(step_count + 1),
            "consumer": spaces.Discrete(history.n_consumers),
            "places": spaces.Discrete(max_slate_size + 1),
            "action_mask": spaces.MultiBinary(history.n_items),
        }
        example = self.encode_request(Request(0, EMPTY, 0, history.eligibility.on_sale))
        for name in example.keys() - subspaces.keys():
            shape = example[name].shape
            if example[name].dtype == np.float32:
                subspaces[name] = spaces.Box(-MAX_FLOAT32, MAX_FLOAT32, shape)
            else:
                # An item id can be -1, and Stable-Baselines3 supports neither a `Discrete` that
                # starts below 0 nor a `Box` with no axis.
                subspaces[name] = spaces.Box(EMPTY, history.n_items - 1, shape, np.int64)
        return spaces.Dict(subspaces)  # which sorts the keys

    def _encode_basket(self, request: Request[Any]) -> Ints:
        """Return the cart's context, padded on the right with -1. Other pages have none."""
        basket = np.full((*request.eligible.shape[:-1], MAX_BASKET_SIZE), EMPTY)
        if self._history.placement == "cart":
            session = self._history.get_session(np.ravel(request.consumer))
            items = session.basket[:, :MAX_BASKET_SIZE]
            basket[..., : items.shape[1]] = items
        return basket

    def _encode_items(self, name: str, items: Ints) -> Observation:
        """Return the ids and the features of `items`. Only features carry over to another seed."""
        entries: Observation = {f"{name}s": items}
        if (features := self._item_tables.get("item_features")) is not None:
            padded_features = np.concatenate([features, np.zeros_like(features[:1])])  # row -1
            entries[f"{name}_features"] = padded_features.take(items, axis=0)
        return entries


@jit_cached
def _shift_rows(table: Ints, rows: Ints, values: Ints) -> None:
    """Shift each of `values` into its row of `table` from the right."""
    for index, row in enumerate(rows):
        for column in range(table.shape[1] - 1):
            table[row, column] = table[row, column + 1]
        table[row, -1] = values[index]
