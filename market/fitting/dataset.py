"""Reading an imported log as an `InteractionDataset`, and the views of it that the fit shares."""

from typing import Any, NamedTuple

import attrs
import numpy as np
import polars as pl
from scipy import sparse

from market.formatting import format_count, format_number
from market.log.events import get_display_ids
from market.log.reader import Log
from market.log.schema import ALL_SEGMENTS, HISTORY_SEGMENT
from market.log.time_steps import get_start_time, parse_step_length, to_steps
from market.model.fitted.dataset import InteractionDataset
from strategies._utils.arrays import Floats, Ints
from strategies._utils.errors import InputError
from strategies.history import CsrArray, History

MIN_PURCHASES = 20
MIN_STEPS = 3
MAX_PURCHASES = 50_000_000
MAX_ITEMS = 400_000
N_SYNTHETIC_STEPS = 25
COMMON_REPEAT_SHARE = 0.01  # of the purchases
MIN_REPEAT_RATIO = 0.1  # of the real repeats to those of a random assignment
PRICE_HALF_LIVES = 4  # of a sale's weight in the base price, over the length of the history


class Baskets(NamedTuple):
    """The baskets of some visits.

    Attributes:
        matrix: 1 where a basket holds an item, `(n_baskets, n_items)`.
        consumers: The consumer of each basket.
    """

    matrix: CsrArray
    consumers: Ints


def count_baskets(matrix: CsrArray) -> Ints:
    """Return the number of baskets that hold each item, given a `Baskets.matrix`."""
    return np.bincount(matrix.indices, minlength=matrix.shape[1])


def read_dataset(log: Log, step: str | None = None) -> InteractionDataset:
    """Read the purchases of an imported history, or the sales of a run.

    Args:
        log: A log that `import_history` or a simulation wrote.
        step: The step length, such as `1w`. By default, that of the import.

    Raises:
        InputError: If `log` is too small or too large, or if `step` is invalid.
    """
    _validate_log(log)
    rows = log.purchases.filter(pl.col("step") > 0)
    consumers = log.consumers.with_columns(label=get_labels(log, "consumer"))
    items = log.items.with_columns(label=get_labels(log, "item"))
    if log.manifest.kind == "run":  # as in an import, keep only the ids that have a purchase
        consumers = consumers[rows["consumer"].unique().sort()]
        items = items[rows["item"].unique().sort()]
        rows = rows.with_columns(pl.col("consumer", "item").rank("dense") - 1)
    price = _fill_with_median(items["price"])
    steps, step = _assign_steps(rows, step, log.manifest.details.get("step"))
    rows = rows.with_columns(step=steps).sort("step", maintain_order=True)
    times = rows.get_column("time", default=pl.Series())
    rows = _merge_duplicates(rows, price)
    dataset = InteractionDataset(
        consumers=_to_ints(rows["consumer"]),
        items=_to_ints(rows["item"]),
        steps=_to_ints(rows["step"]),
        ratings=rows["rating"].to_numpy() if log.manifest.feedback == "ratings" else None,
        quantities=None if (rows["quantity"] == 1).all() else rows["quantity"].to_numpy(),
        paid=None if price is None else rows["price"].to_numpy(),
        step=step,
        start=step and get_start_time(times, step).item().isoformat(),
        last_step_fraction=1.0,
        consumer_labels=consumers["label"].to_list(),
        item_labels=items["label"].to_list(),
        titles=items.get_column("title", default=items["label"].clear(len(items))).to_list(),
        categories=items["category"].to_list(),
        price=price,
        margin=_fill_with_median(items["margin"]),
        sellers=items["seller"].to_list() if items["seller"].count() else [],
        segments=_get_segments(consumers, log),
    )
    return attrs.evolve(
        dataset,
        price=compute_base_prices(dataset),
        last_step_fraction=_compute_last_step_fraction(dataset, times),
    )


def get_labels(log: Log, column: str) -> pl.Series:
    """Return the label of each "consumer" or "item". A run's default to their ids."""
    table = log.consumers if column == "consumer" else log.items
    return get_display_ids(table) if log.manifest.kind == "run" else table["label"]


def compute_base_prices(dataset: InteractionDataset) -> Floats | None:
    """Return each item's recency-weighted mean unit price, to 2 decimals or at least 3 digits."""
    if dataset.paid is None or dataset.price is None:
        return dataset.price
    weights = dataset.units * 0.5 ** (PRICE_HALF_LIVES * (1 - dataset.steps / dataset.last_step))
    mean = np.bincount(dataset.items, weights * dataset.paid) / np.bincount(dataset.items, weights)
    scale = 10 ** np.maximum(2, 2 - np.floor(np.log10(np.abs(mean) + 1e-12)))
    return np.where(np.isclose(mean, dataset.price), dataset.price, np.round(mean * scale) / scale)


def find_launch_steps(dataset: InteractionDataset) -> Ints:
    """Return the step of each item's first sale, `(n_items,)`."""
    launch_steps = np.full(dataset.n_items, dataset.last_step)
    np.minimum.at(launch_steps, dataset.items, dataset.steps)
    return launch_steps


def build_history(dataset: InteractionDataset, repeats: bool = False, **options: Any) -> History:
    """Build a strategy's `History` of `dataset`. `repeats` and `options` go to `History.of`."""
    return History.of(
        dataset.consumers,
        dataset.items,
        dataset.ratings,
        repeats=repeats,
        n_consumers=dataset.n_consumers,
        n_items=dataset.n_items,
        **options,
    )


def has_repeats(dataset: InteractionDataset) -> bool:
    """Return whether `dataset` holds orders in which consumers buy items again.

    A few repeats occur even where a site hides what a consumer owns. So they count only if they
    are common, or not far rarer than if each step's purchases went to its buyers at random.
    """
    if dataset.ratings is not None:
        return False

    def count_repeats(items: Ints) -> int:
        rows = pl.DataFrame({"pair": dataset.consumers * dataset.n_items + items})
        return rows.with_columns(step=dataset.steps).n_unique() - rows.n_unique()

    n_repeats = count_repeats(dataset.items)
    if n_repeats >= COMMON_REPEAT_SHARE * len(dataset):
        return True
    shuffled = np.argsort(dataset.steps + np.random.default_rng(0).random(len(dataset)))
    return n_repeats > MIN_REPEAT_RATIO * count_repeats(dataset.items[shuffled])


def get_purchases(dataset: InteractionDataset) -> pl.DataFrame:
    """Return the `step`, `consumer` and `item` of each purchase."""
    columns = {"step": dataset.steps, "consumer": dataset.consumers, "item": dataset.items}
    return pl.DataFrame(columns)


def get_visits(dataset: InteractionDataset) -> pl.DataFrame:
    """Return the `consumer`, `step` and basket `size` of each visit, in chronological order."""
    visits = get_purchases(dataset).group_by("consumer", "step", maintain_order=True)
    return visits.agg(size=pl.len().cast(pl.Int64))


def build_baskets(dataset: InteractionDataset) -> Baskets:
    """Return the basket of each visit, sorted by step and then by consumer."""
    keys, rows = np.unique(
        dataset.steps * dataset.n_consumers + dataset.consumers, return_inverse=True
    )
    entries = np.ones(len(dataset)), (rows, dataset.items)
    matrix = sparse.csr_array(entries, (len(keys), dataset.n_items))
    return Baskets(matrix, keys % dataset.n_consumers)


def _validate_log(log: Log) -> None:
    n_purchases = log.scan("purchases").filter(pl.col("step") > 0).select(pl.len()).collect().item()
    n_consumers = len(log.consumers)
    n_items = len(log.items)
    if n_purchases > MAX_PURCHASES or n_items > MAX_ITEMS:
        raise InputError(
            f"{format_count(n_purchases, 'purchase')} of {format_count(n_items, 'item')} exceed "
            f"the limit of {format_number(MAX_PURCHASES)} purchases and "
            f"{format_number(MAX_ITEMS)} items; import a shorter period"
        )
    if n_purchases < MIN_PURCHASES or min(n_consumers, n_items) < 2:
        raise InputError(
            f"there is too little history: {format_count(n_purchases, 'purchase')}, "
            f"{format_count(n_consumers, 'consumer')} and {format_count(n_items, 'item')}; "
            f"at least {MIN_PURCHASES}, 2 and 2 are required"
        )


def _get_segments(consumers: pl.DataFrame, log: Log) -> list[str | None]:
    """Return the shop's own segments. Those of a run's scenario are not carried over."""
    column = HISTORY_SEGMENT if log.manifest.kind == "run" else "segment"
    has_segments = column in consumers and (consumers[column] != ALL_SEGMENTS).any()
    return consumers[column].to_list() if has_segments else []


def _assign_steps(
    rows: pl.DataFrame, requested_step: str | None, import_step: str | None
) -> tuple[pl.Series | Ints, str | None]:
    """Return the step of each row, and the step length, which is None for synthetic steps."""
    if requested_step is None:
        if rows["step"].n_unique() >= MIN_STEPS:
            return rows["step"], import_step
        return _generate_synthetic_steps(rows), None
    step = parse_step_length(requested_step)
    if import_step is None:
        raise InputError(f"--step {step} needs times, and this history has none")
    steps = to_steps(rows["time"], step)
    if steps.n_unique() < MIN_STEPS:
        raise InputError(
            f"the history falls in fewer than {MIN_STEPS} steps of {step}; give a shorter --step"
        )
    return steps, step


def _generate_synthetic_steps(rows: pl.DataFrame) -> Ints:
    """Assign a random step to each order, or to each row if there are no usable order ids."""
    has_orders = (
        "order" in rows
        and rows["order"].n_unique() >= N_SYNTHETIC_STEPS
        and not rows["order"].has_nulls()
    )
    groups = _to_ints(rows["order"].rank("dense")) - 1 if has_orders else np.arange(len(rows))
    ranks: Ints = np.random.default_rng(0).permutation(groups.max() + 1)[groups]
    return 1 + ranks % N_SYNTHETIC_STEPS


def _to_ints(column: pl.Series) -> Ints:
    return column.cast(pl.Int64).to_numpy(writable=True)


def _fill_with_median(column: pl.Series) -> Floats | None:
    """Replace missing values by the median. Return None if all are missing."""
    column = column.fill_nan(None)
    median = column.median()
    return None if median is None else column.fill_null(median).to_numpy()


def _merge_duplicates(rows: pl.DataFrame, list_prices: Floats | None) -> pl.DataFrame:
    """Merge the rows of each step, consumer and item, preserving total units and revenue."""
    key = ["step", "consumer", "item"]
    if list_prices is not None:
        list_price = pl.lit(pl.Series(list_prices)).gather(pl.col("item"))
        rows = rows.with_columns(pl.col("price").fill_null(list_price))
    deduplicated = rows.unique(key, keep="last", maintain_order=True)
    if len(deduplicated) == len(rows) or rows["rating"].is_not_null().any():
        return deduplicated
    total_units = pl.col("quantity").sum().over(key)
    rows = rows.with_columns(revenue=pl.col("price") * pl.col("quantity"))
    rows = rows.with_columns(total_units, price=pl.col("revenue").sum().over(key) / total_units)
    return rows.unique(key, keep="last", maintain_order=True)


def _compute_last_step_fraction(dataset: InteractionDataset, times: pl.Series) -> float:
    """Return the fraction of earlier purchases that were no later in their step than the last."""
    if dataset.start is None:
        return 1.0
    starts = dataset.get_start_times(dataset.run_steps)
    timestamps = times.to_numpy()
    offsets = timestamps - starts[np.searchsorted(starts, timestamps, side="right") - 1]
    earlier_offsets = offsets[timestamps < starts[-1]]
    fraction = float(np.mean(earlier_offsets <= timestamps.max() - starts[-1]))
    return max(1 / len(earlier_offsets), fraction)
