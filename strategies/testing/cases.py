"""Generated test cases: small synthetic runs that Hypothesis can shrink and a report can print."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast, get_args

import attrs
import numpy as np
from hypothesis import strategies as st

from strategies._utils.arrays import EMPTY, Floats
from strategies.eligibility import Eligibility
from strategies.history import AttributeArrays, Feedback, History, HistoryBuilder
from strategies.impressions import normalize_impression_columns
from strategies.session import OpenSessions, Placement, Session

RATINGS = 1.0, 5.0, 2.0, 3.0, 4.0, 0.0, 2.5
MAX_CONSUMERS = 6  # that appear in one case
MAX_ITEMS = 9  # that appear in one case
MAX_STEPS = 4
MAX_SLATE_SIZE = 4
MAX_SESSION_ITEMS = 3  # of one visitor
MAX_PRINTED_LINES = 60


class Purchase(NamedTuple):
    consumer: int
    item: int
    rating: float


class Impression(NamedTuple):
    consumer: int
    item: int
    rank: int
    clicked: bool


class SessionEvent(NamedTuple):
    consumer: int
    field: str  # of `Session`
    item: int


@attrs.frozen(kw_only=True)
class Step:
    """One request, and the events since the previous request.

    Attributes:
        purchases: The new purchases.
        visitors: The consumers to serve, in ascending order.
        impressions: The new impressions, which need not match the strategy's slates.
        off_sale: The items that are off sale.
        placement: The kind of page that the visitors are on.
        context: The item of that page if it is a product page, and otherwise -1.
        session_events: The events on the visitors' earlier pages. The home page has none.
        is_stale: Whether the strategy gets the previous step's history again, as under `refresh`.
    """

    purchases: tuple[Purchase, ...]
    visitors: tuple[int, ...]
    impressions: tuple[Impression, ...] = ()
    off_sale: frozenset[int] = frozenset()
    placement: Placement = "home"
    context: int = EMPTY
    session_events: tuple[SessionEvent, ...] = ()
    is_stale: bool = False

    @property
    def sessions(self) -> dict[int, dict[str, list[int]]]:
        """By consumer, the item ids of each nonempty field of their `Session`."""
        sessions: dict[int, dict[str, list[int]]] = {}
        for consumer, field, item in self.session_events:
            sessions.setdefault(consumer, {}).setdefault(field, []).append(item)
        return sessions


@attrs.frozen(kw_only=True)
class GeneratedCase:
    """A small market and a sequence of requests.

    Attributes:
        n_consumers: The number of consumers.
        n_items: The number of items.
        feedback: "ratings" or "purchases".
        repeats: Whether owned items stay eligible.
        k: The number of positions on a slate.
        steps: The requests, in order.
        has_metadata: Whether items and consumers have synthetic features and labels.
        catalog: A market's history, whose attributes, features and labels replace synthetic ones.
    """

    n_consumers: int
    n_items: int
    feedback: Feedback
    repeats: bool
    k: int
    steps: tuple[Step, ...]
    has_metadata: bool
    catalog: History | None

    @property
    def purchases(self) -> tuple[Purchase, ...]:
        """The purchases of all steps."""
        return tuple(purchase for step in self.steps for purchase in step.purchases)

    @property
    def impressions(self) -> tuple[Impression, ...]:
        """The impressions of all steps."""
        return tuple(impression for step in self.steps for impression in step.impressions)

    @property
    def active_consumers(self) -> tuple[int, ...]:
        """The consumers who purchase or visit, in ascending order."""
        visitors = {consumer for step in self.steps for consumer in step.visitors}
        return tuple(sorted(visitors | {purchase.consumer for purchase in self.purchases}))

    @property
    def complexity(self) -> tuple[int, ...]:
        """The sort key by which the minimal failing case is selected."""
        event_count = len(self.purchases) + len(self.impressions)
        event_count += sum(len(step.session_events) for step in self.steps)
        visit_count = sum(len(step.visitors) for step in self.steps)
        flags = [self.repeats, self.has_metadata]
        for step in self.steps:
            flags += [step.is_stale, step.placement != "home"]
        option_count = flags.count(True) + sum(len(step.off_sale) for step in self.steps)
        return event_count, visit_count, option_count, self.n_consumers, self.n_items, self.k

    def iter_histories(self) -> Iterator[History]:
        """Yield the history of each step. All share one eligibility, which each step updates."""
        item_ids = np.arange(self.n_items)
        eligibility = Eligibility(self.n_consumers, np.ones(self.n_items, bool), self.repeats)
        builder = self._create_builder(eligibility)
        cutoff = 0
        for index, step in enumerate(self.steps):
            purchases = np.reshape(step.purchases, (-1, 3))
            consumers = purchases[:, 0].astype(np.int64)
            items = purchases[:, 1].astype(np.int64)
            ratings = purchases[:, 2] if self.feedback == "ratings" else None
            builder.append_purchases(consumers, items, ratings, index)
            builder.append_impressions(_build_impression_columns(step, index))
            eligibility.record_purchases(consumers, items)
            eligibility.set_on_sale(~np.isin(item_ids, list(step.off_sale)))
            sessions = OpenSessions.from_items(step.placement, step.sessions)
            eligibility.set_context(np.array(step.visitors), np.array(step.context), sessions)
            if not step.is_stale:
                cutoff = index + 1
            yield builder.get_history(index + 1).before(cutoff)

    def merge_steps(self, visitors: tuple[int, ...]) -> "GeneratedCase":
        """Return a case with one request for `visitors`, after all purchases and impressions."""
        last_step = self.steps[-1]
        step = Step(
            purchases=self.purchases,
            visitors=visitors,
            impressions=self.impressions,
            placement=last_step.placement,
            context=last_step.context,
            session_events=tuple(
                event for event in last_step.session_events if event.consumer in visitors
            ),
        )
        return attrs.evolve(self, steps=(step,))

    def __str__(self) -> str:
        header = f"n_consumers={self.n_consumers}, n_items={self.n_items}, feedback={self.feedback}"
        if self.repeats:
            header += ", repeats allowed"
        if self.has_metadata:
            header += ", with features and labels"
        lines = [header]
        for step_number, step in enumerate(self.steps, 1):
            for consumer, item, rank, clicked in step.impressions:
                suffix = " and clicks it" if clicked else ""
                lines.append(f"consumer {consumer} is shown item {item} at rank {rank}{suffix}")
            for consumer, item, rating in step.purchases:
                suffix = f" and rates it {rating:g}" if self.feedback == "ratings" else ""
                lines.append(f"consumer {consumer} buys item {item}{suffix}")
            for consumer, session in step.sessions.items():
                lines.append(f"consumer {consumer} has the session {session}")
            request = f"step {step_number}: k={self.k} for consumers {list(step.visitors)}"
            if step.off_sale:
                request += f", with items {sorted(step.off_sale)} off sale"
            if step.context != EMPTY:
                request += f", on the page of item {step.context}"
            if step.placement == "cart":
                request += ", in the cart"
            if step.is_stale:
                request += ", with the history not refreshed"
            lines.append(request)
        if len(lines) > MAX_PRINTED_LINES:
            lines[MAX_PRINTED_LINES - 1 : -1] = ["..."]
        return "\n".join(lines)

    def _create_builder(self, eligibility: Eligibility) -> HistoryBuilder:
        metadata: dict[str, Any] = {}
        if self.catalog is not None:
            names = "item_features", "consumer_features", "item_labels", "consumer_labels"
            metadata = {name: getattr(self.catalog, name) for name in (*names, "category_labels")}
        elif self.has_metadata:
            metadata = {
                "item_features": _make_features(self.n_items, width=3),
                "consumer_features": _make_features(self.n_consumers, width=2),
                "item_labels": [f"item-{index}" for index in range(self.n_items)],
                "consumer_labels": [f"consumer-{index}" for index in range(self.n_consumers)],
            }
        builder = HistoryBuilder(self.n_consumers, self.feedback, eligibility, **metadata)
        if self.catalog is not None:
            builder.set_attributes(**cast(AttributeArrays, self.catalog.attributes))
        else:
            ids = np.arange(self.n_items)
            builder.set_attributes(
                price=np.asarray(10 + ids % 4, float),
                margin=np.asarray(3 + ids % 2, float),
                category=ids % 3,
                seller=ids // 2,
                stock=np.asarray(50 + ids, float),
            )
        return builder


@st.composite
def generate_cases(draw: st.DrawFn, catalog: History | None = None) -> GeneratedCase:
    """Generate cases in a synthetic market, or among a few consumers and items of `catalog`."""
    n_consumers = draw(_generate_sizes(MAX_CONSUMERS))
    n_items = draw(_generate_sizes(MAX_ITEMS))
    rare_flags = st.sampled_from([False, False, True])
    if catalog is None:
        feedback: Feedback = draw(st.sampled_from(["purchases", "ratings"]))
        repeats = draw(rare_flags)
        has_metadata = draw(st.sampled_from([False, True, True, True]))
        consumer_ids = st.integers(0, n_consumers - 1)
        item_ids = st.integers(0, n_items - 1)
    else:
        feedback = catalog.feedback
        repeats = catalog.eligibility.repeats
        has_metadata = False
        consumer_ids = st.sampled_from(draw(_generate_id_lists(catalog.n_consumers, n_consumers)))
        item_ids = st.sampled_from(draw(_generate_id_lists(catalog.n_items, n_items)))
        n_consumers = catalog.n_consumers
        n_items = catalog.n_items
    ranks = st.integers(1, MAX_SLATE_SIZE)
    impressions = st.builds(Impression, consumer_ids, item_ids, ranks, st.booleans())
    purchases = st.builds(Purchase, consumer_ids, item_ids, st.sampled_from(RATINGS))

    steps = []
    owned_pairs: set[tuple[int, int]] = set()
    for _ in range(draw(_generate_sizes(MAX_STEPS))):
        valid_purchases = []
        min_size = draw(st.sampled_from([0, 3, 8]))
        for purchase in draw(st.lists(purchases, min_size=min_size, max_size=12)):
            pair = purchase.consumer, purchase.item
            if repeats or pair not in owned_pairs:
                owned_pairs.add(pair)
                valid_purchases.append(purchase)
        visitors = tuple(sorted(draw(st.sets(consumer_ids, min_size=1))))
        placement: Placement = draw(st.sampled_from(get_args(Placement)))
        session_events = () if placement == "home" else draw(_generate_sessions(visitors, item_ids))
        step = Step(
            purchases=tuple(valid_purchases),
            off_sale=draw(st.frozensets(item_ids)) if draw(rare_flags) else frozenset(),
            visitors=visitors,
            impressions=tuple(draw(st.lists(impressions, max_size=6))),
            placement=placement,
            context=draw(item_ids) if placement == "product" else EMPTY,
            session_events=session_events,
            is_stale=draw(rare_flags),
        )
        steps.append(step)
    return GeneratedCase(
        n_consumers=n_consumers,
        n_items=n_items,
        feedback=feedback,
        repeats=repeats,
        k=draw(_generate_sizes(MAX_SLATE_SIZE)),
        steps=tuple(steps),
        has_metadata=has_metadata,
        catalog=catalog,
    )


def make_empty_history_case(case: GeneratedCase) -> GeneratedCase:
    """Reduce `case` to its last request, with no purchases or impressions."""
    return attrs.evolve(case, steps=(Step(purchases=(), visitors=case.steps[-1].visitors),))


def make_cold_consumer_case(case: GeneratedCase) -> GeneratedCase:
    """Reduce `case` to one request for a consumer whose id exceeds every id in the history."""
    # A catalog has a fixed number of consumers, so its last one becomes the cold consumer.
    consumer = case.n_consumers if case.catalog is None else case.n_consumers - 1
    purchases = tuple(purchase for purchase in case.purchases if purchase.consumer != consumer)
    step = Step(purchases=purchases, visitors=(consumer,))
    return attrs.evolve(case, steps=(step,), n_consumers=consumer + 1)


def make_exhausted_catalog_case(case: GeneratedCase) -> GeneratedCase:
    """Reduce `case` to one request for consumer 0, who owns every item."""
    purchases = [Purchase(0, item, RATINGS[item % 2]) for item in range(case.n_items)]
    if case.catalog is None:
        other_purchases = {
            (purchase.consumer, purchase.item): purchase
            for purchase in case.purchases
            if purchase.consumer != 0
        }
        purchases = [*other_purchases.values(), *purchases]
    else:  # each case is as long as the catalog, so make them all equal and run only one
        case = attrs.evolve(case, k=MAX_SLATE_SIZE)
    step = Step(purchases=tuple(purchases), visitors=(0,))
    return attrs.evolve(case, steps=(step,), repeats=False)


@st.composite
def _generate_sessions(
    draw: st.DrawFn, visitors: tuple[int, ...], item_ids: st.SearchStrategy[int]
) -> tuple[SessionEvent, ...]:
    """Generate events as in a run: a click has an impression, and a basket has no duplicate."""
    # An item that is in the basket and has no impression was found by search.
    fields = st.sampled_from([("basket",), ("impressions",), Session._fields[:2], Session._fields])
    sessions = st.dictionaries(item_ids, fields, max_size=MAX_SESSION_ITEMS)
    return tuple(
        SessionEvent(consumer, field, item)
        for consumer in visitors
        for item, item_fields in draw(sessions).items()
        for field in item_fields
    )


def _generate_id_lists(id_count: int, size: int) -> st.SearchStrategy[list[int]]:
    return st.lists(st.integers(0, id_count - 1), min_size=size, max_size=size)


def _generate_sizes(max_size: int) -> st.SearchStrategy[int]:
    """Generate sizes weighted by size: large ones give data to learn, and small ones shrink."""
    return st.sampled_from([size for size in range(1, max_size + 1) for _ in range(size)])


def _make_features(count: int, width: int) -> Floats:
    return np.asarray(np.cos(np.outer(np.arange(count), np.arange(1, width + 1))))


def _build_impression_columns(step: Step, step_index: int) -> dict[str, Any]:
    consumers, items, ranks, clicked = np.reshape(step.impressions, (-1, 4)).T
    purchased_pairs = {(purchase.consumer, purchase.item) for purchase in step.purchases}
    return normalize_impression_columns(
        {
            "consumers": consumers,
            "items": items,
            "ranks": ranks,
            "steps": step_index,
            "clicked": clicked,
            "bought": [pair in purchased_pairs for pair in zip(consumers, items, strict=True)],
        }
    )
