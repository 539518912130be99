"""Metrics of diversity: of slates, of sales over the catalog, and of buyers' purchases."""

import operator
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from market.log.reader import Log
from market.log.schema import ALL_SEGMENTS, VISIT_ITEM_KEY, VISIT_KEY
from market.measures.aggregation import (
    VALUE_SCHEMA,
    accumulate_values,
    by_step,
    count_rows,
    divide_values,
    get_original_log,
    iter_segment_rows,
    scan_sales,
)
from market.measures.base import SLATES, LogRequirement, metric
from market.measures.formulas import compute_gini_from_tail_counts
from strategies._utils.arrays import Floats, Ints
from strategies._utils.errors import InputError, truncate_repr

HEAD_SHARE = 0.2  # the best-selling share of the items; the rest are the long tail

ITEM_DISTANCES = LogRequirement(
    "slates of two or more items that have categories or points",
    lambda log: (
        log.manifest.slate > 1
        and SLATES.is_met(log)
        and not (log.items["point"].has_nulls() and log.items["category"].has_nulls())
    ),
)

_SLATE_KEY = (*VISIT_KEY, "page")


@metric(requirement=SLATES, running=True)
def coverage(log: Log) -> pl.DataFrame:
    """The share of the launched items that a strategy has shown so far, excluding fallback."""
    new_item_counts = [
        rows.group_by("item")
        .agg(pl.col("step").min())
        .group_by("step")
        .agg(segment=pl.lit(segment), value=pl.len())
        for segment, rows in iter_segment_rows(log, _scan_strategy_impressions(log))
    ]
    counts = pl.concat(new_item_counts).collect(engine="streaming")  # counts are exact in any order
    return _divide_by_launched_count(log, accumulate_values(log, counts))


@metric(requirement=SLATES, of_market=True)
def step_coverage(log: Log) -> pl.DataFrame:
    """The share of the launched items that a strategy showed in the step, excluding fallback."""
    counts = by_step(log, _scan_strategy_impressions(log), pl.col("item").n_unique())
    return _divide_by_launched_count(log, counts)


@metric(running=True, lower_is_better=True)
def gini(log: Log) -> pl.DataFrame:
    """The Gini coefficient of the sales so far over launched items: 0 is even, 1 is one item."""
    launched_counts = _count_launched_items(log)
    values = []
    for segment, rows in iter_segment_rows(log, scan_sales(log).select(VISIT_ITEM_KEY)):
        sales = rows.select("step", "item").collect()
        # An item's sale with index n increments the number of items with more than n sales.
        sale_indices = sales.select(pl.int_range(pl.len()).over("item")).to_series().to_numpy()
        tail_counts = np.zeros(sale_indices.max(initial=0) + 1, np.int64)
        step_ends = _find_step_ends(log, sales)
        for step in np.flatnonzero(step_ends):
            np.add.at(tail_counts, sale_indices[step_ends[step - 1] : step_ends[step]], 1)
            value = compute_gini_from_tail_counts(tail_counts, launched_counts[step])
            values.append((step, segment, value))
    return pl.DataFrame(values, VALUE_SCHEMA, orient="row")


@metric(requirement=ITEM_DISTANCES)
def diversity(log: Log) -> pl.DataFrame:
    """The mean cosine distance between two items of a slate; 1 for different categories."""
    # The squared norm of the sum of a slate's unit vectors is its size plus all pairs' cosines.
    impressions = log.scan("impressions")
    item = pl.col("item")
    if log.items["point"].has_nulls():
        category = pl.lit(log.items["category"].rank("dense")).gather(item)
        slates = (
            impressions.with_columns(category=category)
            .group_by(*_SLATE_KEY, "category")
            .len()
            .group_by(_SLATE_KEY)
            .agg(size=pl.col("len").sum(), squared_norm=(pl.col("len") ** 2).sum())
        )
    else:
        points = log.items["point"].explode().to_numpy().reshape(len(log.items), -1)
        norms = np.linalg.norm(points, axis=1)
        # An item at the origin has no direction, so it gets an extra axis.
        axes = np.vstack([points.T / np.where(norms > 0, norms, 1), norms == 0])
        coordinates = {
            f"axis{index}": pl.lit(pl.Series(axis)).gather(item) for index, axis in enumerate(axes)
        }
        slates = (
            impressions.select(*_SLATE_KEY, **coordinates)
            .group_by(_SLATE_KEY)
            .agg(pl.all().sum() ** 2, size=pl.len())
            .select(*_SLATE_KEY, "size", squared_norm=pl.reduce(operator.add, list(coordinates)))
        )
    size = pl.col("size").cast(pl.Float64)
    mean_cosine = (pl.col("squared_norm") - size) / (size * (size - 1))
    return by_step(log, slates.filter(size > 1).sort(_SLATE_KEY), (1 - mean_cosine).mean())


@metric(requirement=SLATES, of_items=True)
def novelty(log: Log) -> pl.DataFrame:
    """The mean self-information of the items shown, in bits, given the earlier sales."""

    def compute_self_information(sales: Ints, items: Ints, launched_count: int) -> Floats:
        return np.asarray(np.log2((sales.sum() + launched_count) / (sales[items] + 1)))

    return _average_popularity_score(log, "impressions", compute_self_information)


@metric(requirement=SLATES, lower_is_better=True, of_items=True)
def mean_popularity(log: Log) -> pl.DataFrame:
    """The mean number of earlier sales of the items shown."""
    return _average_popularity_score(
        log, "impressions", lambda sales, items, _: sales[items].astype(float)
    )


@metric(requirement=SLATES, of_items=True)
def long_tail_share(log: Log) -> pl.DataFrame:
    """The share of the items shown that were outside the best-selling fifth."""
    return _average_popularity_score(log, "impressions", _mark_long_tail)


@metric(of_items=True)
def long_tail_sales(log: Log) -> pl.DataFrame:
    """The share of the step's purchases that were outside the best-selling fifth."""
    return _average_popularity_score(log, "purchases", _mark_long_tail)


@metric(running=True)
def distinct_items(log: Log) -> pl.DataFrame:
    """The mean number of distinct items that a buyer has purchased so far."""
    item_counts = count_rows(log, _scan_first_purchases(log, "consumer", "item"))
    buyer_counts = count_rows(log, _scan_first_purchases(log, "consumer"))
    return divide_values(accumulate_values(log, item_counts), accumulate_values(log, buyer_counts))


@metric(running=True, lower_is_better=True)
def homogenisation(log: Log) -> pl.DataFrame:
    """The mean cosine similarity of two buyers' sets of purchases so far."""
    values: list[tuple[int, str, float]] = []
    for segment, rows in iter_segment_rows(log, scan_sales(log).select(VISIT_ITEM_KEY)):
        sales = rows.unique(["consumer", "item"], keep="first", maintain_order=True).collect()
        values += ((step, segment, value) for step, value in _iter_mean_cosines(log, sales))
    return pl.DataFrame(values, VALUE_SCHEMA, orient="row")


@metric(running=True, lower_is_better=True)
def jaccard(log: Log) -> pl.DataFrame:
    """The mean Jaccard index of the purchases so far of a buyer and a random partner."""
    pairs = []
    for segment, members in iter_segment_rows(log, log.consumers.lazy().select("consumer")):
        # The seed is fixed, so that all runs of a market have the same pairs.
        consumers = np.random.default_rng(0).permutation(members.collect()["consumer"].to_numpy())
        pairs.append(_make_pairs(segment, consumers, np.roll(consumers, 1)))
    return _compute_mean_jaccard(log, pl.concat(pairs))


def paired_jaccard(log: Log, partners: ArrayLike) -> pl.DataFrame:
    """Compute the metric `jaccard` for chosen pairs of consumers.

    Args:
        log: The log.
        partners: The id of each consumer's partner, `(n_consumers,)`. A consumer who is their own
            partner is skipped.

    Returns:
        The columns `step`, `segment` and `value`, with values for the segment `all` only.
    """
    partners = np.asarray(partners)
    consumers = np.arange(len(log.consumers))
    if partners.shape != consumers.shape or not np.isin(partners, consumers).all():
        raise InputError(
            f"partners must hold an id from 0 to {len(consumers) - 1} for each of the "
            f"{len(consumers)} consumers, got {truncate_repr(partners.tolist())}"
        )
    return _compute_mean_jaccard(log, _make_pairs(ALL_SEGMENTS, consumers, partners))


def _scan_strategy_impressions(log: Log) -> pl.LazyFrame:
    return log.scan("impressions").filter(~pl.col("fallback")).select(VISIT_ITEM_KEY)


def _scan_first_purchases(log: Log, *keys: str) -> pl.LazyFrame:
    return scan_sales(log).group_by(keys).agg(pl.col("step").min())


def _count_launched_items(log: Log) -> Ints:
    """Count the items launched by each step, from step 0."""
    launch_steps = log.items["launched"].drop_nulls().to_numpy()
    return np.bincount(launch_steps, minlength=log.last_step + 1).cumsum()


def _divide_by_launched_count(log: Log, counts: pl.DataFrame) -> pl.DataFrame:
    launched_counts = _count_launched_items(log)[counts["step"].to_numpy()]
    return divide_values(counts, counts.with_columns(value=launched_counts))


def _find_step_ends(log: Log, rows: pl.DataFrame) -> Ints:
    """Find the end offset of each step, from step 0, in `rows` that are sorted by step."""
    return np.searchsorted(rows["step"].to_numpy(), np.arange(log.last_step + 1), side="right")


def _average_popularity_score(
    log: Log, table: str, compute_scores: Callable[[Ints, Ints, int], Floats]
) -> pl.DataFrame:
    """Average, by step, a score of each row's item that depends on the sales before that step.

    Args:
        log: A log, or a view whose original supplies the real steps.
        table: "impressions" or "purchases".
        compute_scores: Takes the earlier sales `(n_items,)`, the items of one step's rows and the
            number of launched items, and returns a score for each row.
    """
    original = get_original_log(log)
    purchases = original.scan("purchases").select("step", "item").collect()
    purchased_items = purchases["item"].to_numpy()
    purchase_starts = np.append(0, _find_step_ends(original, purchases))
    rows = original.scan(table).select("step", "item").collect()
    items = rows["item"].to_numpy()
    row_ends = _find_step_ends(original, rows)
    launched_counts = _count_launched_items(original)

    sales = np.zeros(len(log.items), np.int64)
    scores = np.zeros(len(rows))
    for step in range(1, original.last_step + 1):
        np.add.at(sales, purchased_items[purchase_starts[step - 1] : purchase_starts[step]], 1)
        step_rows = slice(row_ends[step - 1], row_ends[step])
        scores[step_rows] = compute_scores(sales, items[step_rows], launched_counts[step])
    scored_rows = log.scan(table).select(VISIT_KEY).collect().with_columns(score=scores)
    return by_step(log, scored_rows, pl.col("score").mean())


def _mark_long_tail(sales: Ints, items: Ints, launched_count: int) -> Floats:
    """Return 1 for each of `items` in the long tail, which includes ties with its best seller."""
    boundary_index = len(sales) - 1 - int(HEAD_SHARE * launched_count)
    max_tail_sales = np.partition(sales, boundary_index)[boundary_index]
    return np.asarray(sales[items] <= max_tail_sales, float)


def _iter_mean_cosines(log: Log, sales: pl.DataFrame) -> Iterator[tuple[int, float]]:
    """Yield each step with the mean cosine of two buyers, from `sales` without repeat purchases.

    The squared norm of the sum of all buyers' unit vectors is their count plus all pairs' cosines.
    That sum is updated for each step's buyers only.
    """
    sale_buyers = np.unique(sales["consumer"], return_inverse=True)[1]
    items_by_buyer = sales["item"].to_numpy()[np.argsort(sale_buyers, kind="stable")]
    buyer_starts = np.append(0, np.bincount(sale_buyers).cumsum())
    item_counts = np.zeros(len(buyer_starts), np.int64)  # by buyer, so far
    vector_sum = np.zeros(len(log.items))

    def add_unit_vectors(buyers: Ints, sign: int) -> None:
        counts = item_counts[buyers]
        offsets = np.repeat(buyer_starts[buyers] + counts - counts.cumsum(), counts)
        items = items_by_buyer[offsets + np.arange(counts.sum())]
        np.add.at(vector_sum, items, sign / np.sqrt(np.repeat(counts, counts)))

    buyer_count = 0
    step_ends = _find_step_ends(log, sales)
    for step in np.flatnonzero(step_ends).tolist():
        step_buyers = sale_buyers[step_ends[step - 1] : step_ends[step]]
        buyers, new_counts = np.unique(step_buyers, return_counts=True)
        buyer_count += int(np.count_nonzero(item_counts[buyers] == 0))
        add_unit_vectors(buyers, sign=-1)
        item_counts[buyers] += new_counts
        add_unit_vectors(buyers, sign=1)
        if buyer_count > 1:
            cosine_sum = max(0.0, float(vector_sum @ vector_sum - buyer_count))
            yield step, cosine_sum / (buyer_count * (buyer_count - 1))


def _make_pairs(segment: str, consumers: ArrayLike, partners: ArrayLike) -> pl.DataFrame:
    pairs = pl.DataFrame({"consumer": consumers, "partner": partners}).cast(pl.Int64)
    pairs = pairs.filter(pl.col("consumer") != pl.col("partner"))
    return pairs.with_columns(segment=pl.lit(segment))


def _compute_mean_jaccard(log: Log, pairs: pl.DataFrame) -> pl.DataFrame:
    """Average the Jaccard index over the `pairs` in which both consumers have a purchase.

    Each purchase changes the index of its pairs, and those deltas accumulate to each step's sum.
    """
    members = pairs.lazy().with_row_index("pair")
    members = members.unpivot(index=["segment", "pair"]).rename({"value": "consumer"})
    purchases = _scan_first_purchases(log, "consumer", "item").cast({"consumer": pl.Int64})
    is_shared = pl.col("is_shared")
    is_first = pl.col("is_first")
    similarity = pl.col("similarity")
    groups = (
        members.join(purchases, "consumer")
        .sort("pair", "step", "consumer", "item")
        .with_columns(
            is_shared=~pl.struct("pair", "item").is_first_distinct(),
            is_first=pl.struct("pair", "consumer").is_first_distinct(),
        )
        .with_columns(similarity=(is_shared.cum_sum() / (~is_shared).cum_sum()).over("pair"))
        .with_columns(
            delta=(similarity - similarity.shift(fill_value=0)).over("pair"),
            completes_pair=(is_first & (is_first.cum_sum() == 2)).over("pair"),
        )
        .collect()
        .rechunk()
        .group_by("step", "segment")
    )
    similarity_sums = accumulate_values(log, groups.agg(value=pl.sum("delta")))
    pair_counts = accumulate_values(log, groups.agg(value=pl.sum("completes_pair")))
    return divide_values(similarity_sums, pair_counts)
