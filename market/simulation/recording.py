"""The conversion of a run's events into rows of the log's tables."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from market.log.schema import HISTORY_SEGMENT, PLACEMENTS, SOURCES
from market.log.writer import DictionaryEncodedColumn, LogRows
from market.model.outcome import Outcome, Purchases
from market.model.world import NEVER, Change, World
from market.simulation.candidate_statistics import CandidateStatistics
from market.simulation.counterfactual_sales import VisitSales, sum_home_sales
from market.simulation.dynamics import DynamicsRunner
from market.simulation.routing import Router
from market.simulation.visits import Visits
from strategies._utils.arrays import EMPTY, Ints

Records = Iterator[tuple[str, LogRows]]  # pairs of a table's name and rows for it


def iter_initial_records(
    world: World,
    segment_names: list[str],
    router: Router,
    prior_purchases: Purchases,
    prior_steps: Ints | None,
    dynamics: DynamicsRunner,
) -> Records:
    """Yield the rows of step 0: consumers, items, features, prior purchases and initial changes."""
    consumer_rows = {
        "consumer": np.arange(world.n_consumers),
        "segment": pl.Series(segment_names).gather(world.consumers.segment),
        "joined": _mask_steps_after(world.consumers.joined, world.steps),
        "arm": pl.Series(router.consumer_arm_names, dtype=pl.String).gather(router.arm_indices),
    }
    # A log is shared, so it has a real consumer's index in the private dataset, and not their id.
    if (history_ids := world.consumers.history_ids) is not None:
        null_count = world.n_consumers - len(history_ids)
        consumer_rows["history_consumer"] = pl.Series(history_ids).extend_constant(None, null_count)
    if (history_segments := world.consumers.history_segments) is not None:
        consumer_rows[HISTORY_SEGMENT] = pl.Series(history_segments, dtype=pl.String)
    yield "consumers", pl.DataFrame(consumer_rows)
    yield "items", _build_item_rows(world)
    history = router.histories.get_history()
    features = {"consumer": history.consumer_features, "item": history.item_features}
    for entity, matrix in features.items():
        if matrix is not None:
            yield "features", pl.DataFrame({entity: np.arange(len(matrix)), "values": matrix})
    prior_rows = _build_purchase_rows(0, prior_purchases)
    if prior_steps is not None:
        prior_rows["prior_step"] = pl.Series(prior_steps)  # in an array, -1 would mean null
    yield "purchases", prior_rows
    yield from iter_change_records(0, dynamics.last_changes, dynamics.change_names)


def iter_visit_records(
    visits: Visits,
    outcome: Outcome,
    router: Router,
    candidate_statistics: CandidateStatistics,
    sales_without_slate: VisitSales | None,
) -> Records:
    """Yield one step's switches, visits, impressions and purchases."""
    step = outcome.step
    for label, arm in router.switches:
        yield "switches", pl.DataFrame({"step": [step], "strategy": [label], "arm": [arm]})
    arm_indices = router.arm_indices[outcome.visitors]
    visit_rows = {
        "step": np.full(len(outcome.visitors), step),
        "consumer": outcome.visitors,
        "strategy": DictionaryEncodedColumn(router.label_indices, router.labels),
        "arm": DictionaryEncodedColumn(arm_indices, router.visit_arm_names),
        "buying": outcome.buying,
        "relevant_on_offer": candidate_statistics.relevant_count,
        "best_utility": candidate_statistics.best_utility,
        "pages": visits.count_pages() if visits.has_later_pages else 1,
    }
    purchase_rows = _build_purchase_rows(step, outcome.purchases)
    purchase_rows["page"] = outcome.purchases.pages if visits.has_later_pages else 1
    if visits.has_cart:
        visit_rows["reached_cart"] = visits.get_cart_flags()
    if home_sales := sum_home_sales(visits):
        visit_rows["purchases_with_home_slate"] = home_sales.purchase_counts
        visit_rows["revenue_with_home_slate"] = home_sales.revenue
    counterfactual = visits.counterfactual
    if sales_without_slate:
        visit_rows["purchases_without_slate"] = sales_without_slate.purchase_counts
        visit_rows["revenue_without_slate"] = sales_without_slate.revenue
        visit_rows["lost_sales"] = counterfactual.lost_sales
        prompted = counterfactual.get_prompted_flags(outcome.purchases)
        purchase_rows["prompted"] = _encode_flags(prompted)
    if visits.stock_allocator:
        lost_sales = visits.stock_allocator.count_lost_sales(counterfactual.lost_sales)
        visit_rows["lost_sales"] = lost_sales
    yield "visits", visit_rows
    yield "impressions", _build_impression_rows(visits, outcome, router.arms)
    yield "purchases", purchase_rows


def iter_change_records(step: int, changes: list[Change], names: list[str]) -> Records:
    """Yield the rows of `changes`, which were made after `step`, and whose names are in `names`."""
    for change in changes:
        columns = {"consumer": change.consumers, "item": change.items, "value": change.values}
        lengths = [len(column) for column in columns.values() if column is not None]
        row_count = max(lengths, default=1)
        rows: dict[str, Any] = {
            "step": np.full(row_count, step),
            "change": DictionaryEncodedColumn(np.full(row_count, names.index(change.name)), names),
        }
        for name, column in columns.items():
            null = np.nan if name == "value" else EMPTY
            rows[name] = np.broadcast_to(null, row_count) if column is None else column
        yield "changes", rows


def _build_item_rows(world: World) -> pl.DataFrame:
    items = world.items
    categories = None
    if world.preferences.categories is not None:
        categories = pl.Series(world.preferences.categories)
        if items.category_labels is not None:
            categories = pl.Series(items.category_labels, dtype=pl.String).gather(categories)
    # The arrays are copied, because Polars would share memory that the run goes on to modify.
    rows: dict[str, Any] = {
        "item": np.arange(world.n_items),
        "label": items.labels,
        "category": categories,
        "launched": _mask_steps_after(items.launched, world.steps),
        "price": copy.copy(items.usual_price),
        "margin": copy.copy(items.margin),
        "point": copy.copy(world.preferences.item_points),
    }
    if items.price is not None and items.usual_price is not None and items.margin is not None:
        discount = np.nan_to_num(items.usual_price - items.price)  # a promotion may have begun
        rows["margin"] = items.margin + discount
    if items.seller is not None:
        rows["seller"] = pl.Series([None, *items.seller_labels]).gather(items.seller + 1)
    if items.titles:
        rows["title"] = items.titles
    return pl.DataFrame(rows)


def _build_impression_rows(visits: Visits, outcome: Outcome, arms: list[str | None]) -> LogRows:
    impressions = outcome.impressions
    rows: dict[str, Any] = {
        "step": np.full(len(impressions), outcome.step),
        "consumer": impressions.consumers,
        "rank": impressions.ranks,
        "item": impressions.items,
        "fallback": impressions.fallback,
        "explored": impressions.explored,
        "utility": impressions.utility,
        "relevant": impressions.relevant,
    }
    if len(arms) > 1 and (impressions.team >= 0).any():
        rows["team"] = DictionaryEncodedColumn(impressions.team + 1, [None, *arms])
    if not np.isnan(impressions.propensity).all():
        rows["propensity"] = impressions.propensity
        rows["marginal_propensity"] = impressions.marginal_propensity
    if visits.choices.has_clicks:
        can_click = visits.choices.can_click(impressions.consumers)
        rows["clicked"] = _encode_flags(np.where(can_click, impressions.clicked, EMPTY))
    if not visits.has_later_pages:
        return rows | {"page": 1, "placement": PLACEMENTS[0]}
    # `PLACEMENTS` is home, product and cart, and only a product page has a context item.
    placements = np.where(impressions.pages == 1, 0, np.where(impressions.context == EMPTY, 2, 1))
    return rows | {
        "page": impressions.pages,
        "placement": DictionaryEncodedColumn(placements, PLACEMENTS),
        "context": impressions.context,
    }


def _build_purchase_rows(step: int, purchases: Purchases) -> dict[str, Any]:
    # `SOURCES` begins with "organic" and "recommended", so `from_slate` is an index into it.
    sources = purchases.from_slate if step else np.full(len(purchases), SOURCES.index("prior"))
    return {
        "step": np.full(len(purchases), step),
        "consumer": purchases.consumers,
        "item": purchases.items,
        "rating": purchases.ratings,
        "utility": purchases.utility,
        "source": DictionaryEncodedColumn(sources, SOURCES),
        "quantity": purchases.quantity,
        "price": purchases.price,
    }


def _encode_flags(flags: Ints) -> DictionaryEncodedColumn:
    """Encode -1, 0 and 1 as null, false and true."""
    return DictionaryEncodedColumn(flags + 1, [None, False, True])


def _mask_steps_after(steps: Ints, last_step: int) -> pl.Series:
    """Return `steps` with null for each that exceeds `last_step`."""
    return pl.Series(np.where(steps <= last_step, steps, NEVER)).replace(NEVER, None)
