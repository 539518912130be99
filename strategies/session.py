"""The visits in progress, as strategies see them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from strategies._utils.arrays import EMPTY, Ints
from strategies._utils.errors import make_unknown_name_error

Placement = Literal["home", "product", "cart"]
# By field of `Session`, the consumers and the items of its events, oldest first.
SessionEvents = Mapping[str, tuple[Ints, Ints]]

_NO_EVENTS = np.empty(0, np.int64), np.empty(0, np.int64)


class Session(NamedTuple):
    """The earlier pages of the current visits: a row of item ids for each consumer.

    Rows are oldest first, and are padded on the right with -1. They are empty on the home page.

    Attributes:
        impressions: The items on those pages' slates.
        clicks: The items that the consumer clicked on those slates.
        basket: The items that are in the basket now.
    """

    impressions: Ints
    clicks: Ints
    basket: Ints


class OpenSessions:
    """The visits that one round serves. Their events are loaded only if a strategy reads them.

    Attributes:
        placement: The kind of page that the round serves.
    """

    def __init__(
        self, placement: Placement = "home", load_events: Callable[[], SessionEvents] = dict
    ) -> None:
        self.placement = placement
        self._load_events = load_events

    @classmethod
    def from_items(
        cls, placement: Placement, sessions: Mapping[int, Mapping[str, Sequence[int]]]
    ) -> Self:
        """Convert `sessions`, which has each consumer's item ids by field of `Session`."""
        pairs: dict[str, list[tuple[int, int]]] = {name: [] for name in Session._fields}
        for consumer, session in sessions.items():
            for name, items in session.items():
                if name not in pairs:
                    raise make_unknown_name_error("session field", name, pairs)
                pairs[name] += [(consumer, item) for item in items]
        events = {}
        for name, rows in pairs.items():
            table = np.array(rows, np.int64).reshape(-1, 2)
            events[name] = table[:, 0], table[:, 1]
        return cls(placement, events.copy)

    @cached_property
    def events(self) -> SessionEvents:
        """The events of every field, sorted stably by consumer."""
        events = self._load_events()
        sorted_events = {}
        for name in Session._fields:
            consumers, items = events.get(name, _NO_EVENTS)
            order = consumers.argsort(kind="stable")
            sorted_events[name] = consumers[order], items[order]
        return sorted_events

    def get_items(self, name: str, consumers: Ints) -> Ints:
        """Return the field `name` of the `Session` of `consumers`."""
        event_consumers, items = self.events[name]
        starts = np.searchsorted(event_consumers, consumers)[:, None]
        ends = np.searchsorted(event_consumers, consumers, side="right")[:, None]
        indices = starts + np.arange((ends - starts).max(initial=0))
        return np.where(indices < ends, items.take(indices, mode="clip"), EMPTY)
