"""Breakdowns, which group a metric by a key other than step and segment.

A breakdown evaluates the metric on a `LogView` in which its key replaces the step or the segment,
so it works for any metric, including a user's. Such a metric may join tables on `step` and
`consumer`, so those columns must still identify a visit in the view.
"""

import math
from collections.abc import Callable
from functools import partial

import attrs
import polars as pl

from market.log.reader import Log
from market.log.schema import (
    ALL_SEGMENTS,
    HISTORY_SEGMENT,
    PLACEMENTS,
    VISIT_ITEM_KEY,
    VISIT_KEY,
    VISIT_TABLES,
    ChangeType,
)
from market.measures import placements
from market.measures.aggregation import (
    LogView,
    Window,
    align_to_grid,
    iter_segment_rows,
    match_impressions,
)
from market.measures.base import Metric, evaluate_metric, is_simulated, use_deterministic_sums
from strategies._utils.errors import InputError

_ITEM_TABLES = ("impressions", "purchases")  # all that a metric with `of_items` reads
_NULL_GROUP_CODE = "0" * 9
_ROW_INDEX = pl.int_range(pl.len(), dtype=pl.Int32)


@attrs.frozen
class Breakdown:
    """One value of `by` in `market.metrics`.

    Attributes:
        compute: Returns a metric's table. It must apply the window only if the table has no `step`
            column, because the caller filters on that.
        supports: Returns whether a metric is defined for this breakdown.
    """

    compute: Callable[[Log, Metric, Window], pl.DataFrame]
    supports: Callable[[Metric], bool]


def compute_consumer_means(log: Log, metric: Metric, windows: list[Window]) -> list[pl.DataFrame]:
    """Average each consumer's metric over the steps of each window on which it has a value.

    On a step without a visit, a sum or a count is 0 and a mean has no value.

    Returns:
        For each window, the columns `consumer` and `value`, for the consumers who have a value.
    """
    values = _evaluate_per_consumer(log, metric)
    sentinel = len(log.consumers)
    value = pl.col("value")
    no_visit_value = values.filter(consumer=sentinel).select(value.first()).item()
    means = []
    for window in windows:
        rows = values.filter(window.predicate, pl.col("consumer") < sentinel)
        with use_deterministic_sums():
            sums = rows.group_by("consumer").agg(value.sum(), step_count=pl.len())
        sums = log.consumers.select("consumer").join(
            sums, "consumer", "left", maintain_order="left"
        )
        step_count = pl.col("step_count")
        imputed_count = 0 if no_visit_value is None else window.length - step_count
        mean = (value + imputed_count * (no_visit_value or 0)) / (step_count + imputed_count)
        means.append(sums.fill_null(0).select("consumer", value=mean).drop_nans())
    return means


def _compute_by_consumer(log: Log, metric: Metric, _window: Window) -> pl.DataFrame:
    return _evaluate_per_consumer(log, metric).filter(pl.col("consumer") < len(log.consumers))


def _evaluate_per_consumer(log: Log, metric: Metric) -> pl.DataFrame:
    """Make each consumer a segment, on the steps of their visits only, so the cost is per event.

    A sentinel consumer with the id `n_consumers` has no events, and so gets the metric's value for
    a step without a visit.
    """
    sentinel = log.consumers.tail(1).with_columns(pl.col("consumer") + 1)
    segment = pl.col("consumer").cast(pl.String).alias("segment")
    consumers = pl.concat([log.consumers, sentinel]).with_columns(segment)
    consumers = consumers.drop(HISTORY_SEGMENT, strict=False)
    visits = log.scan("visits").select(VISIT_KEY).collect()
    visits = pl.concat([visits, sentinel.select(pl.lit(1, pl.Int32).alias("step"), "consumer")])
    grid = visits.sort(VISIT_KEY).select("step", segment)
    view = LogView(log, {"consumers": consumers.lazy()}, grid=grid)
    values = evaluate_metric(metric, view, "consumer").filter(pl.col("segment") != ALL_SEGMENTS)
    values = values.select("step", pl.col("segment").cast(pl.Int32).alias("consumer"), "value")
    return values.sort(VISIT_KEY)


def _compute_by_item(log: Log, _metric: Metric, window: Window) -> pl.DataFrame:
    """Compute `ratings` for each item, on the steps on which it increases and on the last."""
    step = pl.col("step")
    purchases = log.scan("purchases").filter(step <= window.last)
    purchases = purchases.select(step.clip(1), "consumer", "item")
    final_rows = log.items.lazy().select("item", step=pl.lit(window.last, pl.Int32), value=0.0)
    cumulative_count = pl.col("value").cum_sum().over("item")
    counts = [
        pl.concat([rows.select("item", "step", value=1.0), final_rows])
        .group_by("step", "item")
        .agg(pl.col("value").sum())
        .sort("step", "item")
        .select("step", pl.lit(segment).alias("segment"), "item", cumulative_count)
        for segment, rows in iter_segment_rows(log, purchases)
    ]
    return pl.concat(counts).sort("step", maintain_order=True).collect()


def _compute_by_visit(log: Log, metric: Metric, window: Window) -> pl.DataFrame:
    """Map each consumer's n-th visit to step n."""
    visit_number = pl.int_range(1, pl.len() + 1, dtype=pl.Int32).over("consumer")
    visits = log.scan("visits").select(*VISIT_KEY, visit_number=visit_number)
    numbered_visits = visits.filter(window.predicate).collect()
    tables = {
        table: log.scan(table)
        .join(numbered_visits.lazy(), VISIT_KEY, "left", maintain_order="left")
        .with_columns(step=pl.col("visit_number").fill_null(0))
        .drop("visit_number")
        for table in VISIT_TABLES
    }
    max_visit_number = numbered_visits.select(pl.max("visit_number").fill_null(0)).item()
    view = LogView(log, tables, last_step=max_visit_number, original=log)
    return align_to_grid(view, evaluate_metric(metric, view)).rename({"step": "visit"})


def _compute_by_age(log: Log, metric: Metric, window: Window) -> pl.DataFrame:
    """Map each item's n-th step on sale to step n. Items launched before step 1 are excluded."""
    if not metric.builtin_name and _can_pool_steps(metric, log):
        log = _separate_visits(log)
    is_new = pl.col("launched") > 0
    first_launch_step = log.items.select(pl.col("launched").filter(is_new).min()).item()
    if first_launch_step is None:
        raise InputError("no item launches during this run, so none has a known age")

    launch_step = pl.lit(log.items["launched"]).gather(pl.col("item"))
    age = pl.when(launch_step > 0).then(pl.col("step") - launch_step + 1).otherwise(0)
    age_in_window = pl.when(window.predicate).then(age).otherwise(0)
    tables = {table: log.scan(table).with_columns(step=age_in_window) for table in _ITEM_TABLES}
    tables["changes"] = _scan_censored_changes(log, window.last).with_columns(step=age)
    first_age = (window.first + 1 - pl.col("launched")).clip(1)
    tables["items"] = log.items.lazy().with_columns(launched=pl.when(is_new).then(first_age))
    max_age = max(0, window.last - first_launch_step + 1)
    view = LogView(log, tables, last_step=max_age, original=log)
    return align_to_grid(view, evaluate_metric(metric, view)).rename({"step": "age"})


def _scan_censored_changes(log: Log, last_step: int) -> pl.LazyFrame:
    """Scan retirements and restocks through `last_step`, and retire all remaining items then.

    An item therefore counts as on sale only at the ages at which it was observed.
    """
    changes = log.scan("changes").filter(
        pl.col("change").is_in([ChangeType.RETIRED, ChangeType.RESTOCKED]),
        pl.col("step") <= last_step,
    )
    retired_items = changes.unique("item", keep="last").filter(change=ChangeType.RETIRED)
    remaining_items = log.items.lazy().join(retired_items, "item", "anti")
    final_retirements = remaining_items.select(
        "item", step=pl.lit(last_step, pl.Int32), change=pl.lit(ChangeType.RETIRED.value)
    )
    return pl.concat([changes, final_retirements], how="diagonal")


def _compute_by_placement(log: Log, metric: Metric, window: Window) -> pl.DataFrame:
    """Map each placement to its step in `placements`."""
    if metric.builtin_name in placements.CAUSED_METRICS:
        view = placements.build_caused_view(log, metric.builtin_name, window)
        values = align_to_grid(view, evaluate_metric(metric, view))
    else:
        log = _prepare_pooling(log, metric, "placement")
        values = _compute_by_impression_key(
            log,
            metric,
            window,
            key=placements.PLACEMENT_STEP,
            max_key=len(PLACEMENTS),
            visits=placements.scan_pages(log, window),
        )
    placement = pl.lit(pl.Series(PLACEMENTS)).gather(pl.col("step") - 1).alias("placement")
    values = values.select(placement, "segment", "value")
    return values.filter(pl.col("placement").is_in(log.manifest.placements))


def _compute_by_rank(log: Log, metric: Metric, window: Window) -> pl.DataFrame:
    """Map rank n to step n."""
    log = _prepare_pooling(log, metric, "rank")
    impressions = log.scan("impressions").filter(window.predicate)
    values = _compute_by_impression_key(
        log,
        metric,
        window,
        key=pl.col("rank"),
        max_key=max(log.manifest.slate, log.manifest.product_slate, log.manifest.cart_slate),
        visits=impressions.select("consumer", step="rank", pages=1),
    )
    return values.rename({"step": "rank"})


def _compute_by_impression_key(
    log: Log, metric: Metric, window: Window, *, key: pl.Expr, max_key: int, visits: pl.LazyFrame
) -> pl.DataFrame:
    """Map each impression's `key`, from 1 to `max_key`, to the step.

    A purchase takes the key of its impression in `match_impressions`. `visits` replaces that table,
    so that the metric `pages` counts pages by key.
    """
    if log.scan("impressions").head(1).collect().is_empty() and not is_simulated(log):
        raise InputError("this log has no slates, so nothing has a placement or a rank")
    key = pl.when(window.predicate).then(key).otherwise(0).cast(pl.Int32)
    impressions = log.scan("impressions").with_columns(group_key=key)
    matches = match_impressions(impressions, log.scan("purchases").filter(source="recommended"))
    purchases = log.scan("purchases").join(
        matches.select(*VISIT_ITEM_KEY, "group_key"), VISIT_ITEM_KEY, "left", maintain_order="left"
    )
    tables = {
        table: rows.with_columns(step=pl.col("group_key").fill_null(0)).drop("group_key")
        for table, rows in [("impressions", impressions), ("purchases", purchases)]
    }
    view = LogView(log, tables | {"visits": visits}, last_step=max_key, original=log)
    return align_to_grid(view, evaluate_metric(metric, view))


def _compute_by_group(
    log: Log, metric: Metric, _window: Window, *, name: str, column: str
) -> pl.DataFrame:
    """Map `column` of the consumers to the segment, and call it `name` in the result."""
    groups = log.consumers[column]
    if groups.is_null().all():
        raise InputError(f"this log's consumers have no {name}")
    # Zero-padded codes sort like the groups, and cannot collide with `ALL_SEGMENTS`.
    codes = groups.rank("dense").fill_null(0).cast(pl.String).str.zfill(len(_NULL_GROUP_CODE))
    consumers = log.consumers.with_columns(segment=codes).drop(HISTORY_SEGMENT, strict=False).lazy()
    view = LogView(log, {"consumers": consumers}, original=log)
    values = align_to_grid(view, evaluate_metric(metric, view, name))
    values = values.filter(~pl.col("segment").is_in([ALL_SEGMENTS, _NULL_GROUP_CODE]))
    group = pl.lit(groups.drop_nulls().unique().sort()).gather(pl.col("segment").cast(pl.Int32) - 1)
    return values.select("step", group.alias(name), "value")


def _compute_by_seller(log: Log, metric: Metric, window: Window) -> pl.DataFrame:
    """Split each consumer into one for each seller, and group those by seller."""
    if log.items["seller"].is_null().all():
        raise InputError("this log's items have no sellers")
    seller = pl.lit(log.items["seller"]).gather(pl.col("item"))
    tables, pairs = _split_consumers({table: log.scan(table) for table in _ITEM_TABLES}, seller)
    # An extra consumer for each item gives a row to a seller without impressions too.
    sellers = pl.concat([pairs["split_key"], log.items["seller"]])
    tables["consumers"] = pl.LazyFrame({"seller": sellers}).with_columns(consumer=_ROW_INDEX)
    view = LogView(log, tables, original=log)
    return _compute_by_group(view, metric, window, name="seller", column="seller")


def _prepare_pooling(log: Log, metric: Metric, breakdown: str) -> Log:
    """Return a log whose steps can be pooled without changing what `metric` computes."""
    if metric.builtin_name:  # those that support pooling join no tables
        return log
    if not _can_pool_steps(metric, log):
        raise InputError(
            f"{metric.name} has no value by {breakdown}, which pools all steps, because its value "
            "on a step depends on more than that step's visits; group the log's tables by "
            f"{breakdown} yourself"
        )
    return _separate_visits(log)


def _can_pool_steps(metric: Metric, log: Log) -> bool:
    """Test whether a step's value depends only on its visits, and not on its number or history.

    The test uses the last step with a purchase, where the history would matter most.
    """
    step = log.scan("purchases").select(pl.max("step")).collect().item() or log.last_step
    tables = {
        table: log.scan(table).filter(step=step).with_columns(step=pl.lit(1, pl.Int32))
        for table in VISIT_TABLES
    }
    isolated_log = _separate_visits(LogView(log, tables, last_step=1))
    expected = evaluate_metric(metric, log).filter(step=step, segment=ALL_SEGMENTS)
    actual = evaluate_metric(metric, isolated_log).filter(step=1, segment=ALL_SEGMENTS)
    return math.isclose(expected["value"].sum(), actual["value"].sum(), rel_tol=1e-6, abs_tol=1e-12)


def _separate_visits(log: Log) -> Log:
    """Give each visit its own copy of its consumer, so that `consumer` alone identifies it."""
    tables = {table: log.scan(table) for table in VISIT_TABLES}
    # Every consumer gets a copy at step 0, so that a segment without visits remains.
    tables["consumers"] = log.scan("consumers").select("consumer", step=pl.lit(0, pl.Int32))
    tables, pairs = _split_consumers(tables, pl.col("step"))
    tables["consumers"] = log.consumers[pairs["consumer"]].lazy().with_columns(consumer=_ROW_INDEX)
    return LogView(log, tables, original=log)


def _split_consumers(
    tables: dict[str, pl.LazyFrame], split_key: pl.Expr
) -> tuple[dict[str, pl.LazyFrame], pl.DataFrame]:
    """Assign a new consumer id to each distinct pair of `consumer` and `split_key`.

    Returns:
        The tables with the new ids, and the pairs in the order of those ids.
    """
    columns = ["consumer", "split_key"]
    tables = {table: rows.with_columns(split_key=split_key) for table, rows in tables.items()}
    all_rows = pl.concat(rows.select(columns) for rows in tables.values())
    pairs = all_rows.unique().sort(columns).collect()
    new_ids = pairs.lazy().with_columns(new_id=_ROW_INDEX)
    split_tables = {
        table: rows.join(new_ids, columns, "left", nulls_equal=True, maintain_order="left")
        .with_columns(consumer="new_id")
        .drop("split_key", "new_id")
        for table, rows in tables.items()
    }
    return split_tables, pairs


def _is_defined_per_visit(metric: Metric) -> bool:
    return not metric.running and not metric.of_market


def _is_defined_per_item(metric: Metric) -> bool:
    return metric.of_items and not metric.of_market


def _is_defined_per_position(metric: Metric) -> bool:
    return _is_defined_per_item(metric) or metric.builtin_name == "pages"


def _is_defined_per_placement(metric: Metric) -> bool:
    return _is_defined_per_position(metric) or metric.builtin_name in placements.CAUSED_METRICS


BREAKDOWNS = {
    "item": Breakdown(_compute_by_item, lambda metric: metric.builtin_name == "ratings"),
    "visit": Breakdown(_compute_by_visit, _is_defined_per_visit),
    "consumer": Breakdown(_compute_by_consumer, _is_defined_per_visit),
    "age": Breakdown(_compute_by_age, lambda metric: metric.of_items),
    "placement": Breakdown(_compute_by_placement, _is_defined_per_placement),
    "rank": Breakdown(_compute_by_rank, _is_defined_per_position),
    "seller": Breakdown(_compute_by_seller, _is_defined_per_item),
    "cohort": Breakdown(partial(_compute_by_group, name="cohort", column="joined"), lambda _: True),
    "arm": Breakdown(partial(_compute_by_group, name="arm", column="arm"), lambda _: True),
}
