"""Selecting a log's rows, and aggregating them into a metric's values by step and segment."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, Self

import attrs
import polars as pl
import polars.selectors as cs

from market.log.reader import Log
from market.log.schema import ALL_SEGMENTS, HISTORY_SEGMENT, TABLES, VISIT_ITEM_KEY, VISIT_KEY
from strategies._utils.errors import InputError, truncate_repr
from strategies._utils.validation import Range, validate_value

VALUE_SCHEMA = pl.Schema({"step": pl.Int32, "segment": pl.String, "value": pl.Float64})
REVENUE = pl.col("price") * pl.col("quantity")  # of a row of `purchases`

WindowLike = tuple[int | None, int | None] | None


class Window(NamedTuple):
    """An inclusive range of steps, such as those after a burn-in."""

    first: int
    last: int

    @classmethod
    def from_bounds(cls, bounds: Any, last_step: int) -> Self:
        """Validate a user's `WindowLike`. A bound of None defaults to 1 or to `last_step`.

        Raises:
            InputError: Unless `bounds` is None or a pair with `1 <= first <= last <= last_step`.
        """
        if bounds is None:
            return cls(1, last_step)
        if not isinstance(bounds, tuple | list) or len(bounds) != 2:
            raise InputError(f"window must be a first and a last step, got {truncate_repr(bounds)}")
        first, last = bounds
        first = validate_value(
            "the window's first step",
            1 if first is None else first,
            Annotated[int, Range(1, last_step)],
        )
        last = validate_value(
            "the window's last step",
            last_step if last is None else last,
            Annotated[int, Range(first, last_step)],
        )
        return cls(first, last)

    @property
    def length(self) -> int:
        """The number of steps."""
        return self.last - self.first + 1

    @property
    def predicate(self) -> pl.Expr:
        """Whether a row's `step` is in the window."""
        return pl.col("step").is_between(self.first, self.last)

    def __str__(self) -> str:
        if self.first == self.last:
            return f"step {self.first}"
        return f"steps {self.first} to {self.last}"


class LogView(Log):
    """A log with some tables replaced, so that an unmodified metric groups by another key.

    Args:
        log: The log that supplies the other tables.
        tables: The replacements, by name.
        last_step: Replaces `log.last_step`.
        original: A log with the real steps and the same impressions and purchases, row for row. A
            metric that depends on earlier steps reads those from it.
        grid: The `step` and `segment` pairs that can have a value, if not all can.
    """

    def __init__(
        self,
        log: Log,
        tables: dict[str, pl.LazyFrame],
        *,
        last_step: int | None = None,
        original: Log | None = None,
        grid: pl.DataFrame | None = None,
    ) -> None:
        manifest = attrs.evolve(
            log.manifest,
            last_step=log.last_step if last_step is None else last_step,
            launches_in_changes=False,  # `log.scan` has applied them
        )
        frames = {table: [tables.get(table, log.scan(table))] for table in TABLES}
        super().__init__(manifest, None, frames)
        self.original = None if original is None else get_original_log(original)
        self.grid = grid


def get_original_log(log: Log) -> Log:
    """Return the `original` of a `LogView` that has one, or else `log`."""
    return log.original if isinstance(log, LogView) and log.original is not None else log


def scan_sales(log: Log) -> pl.LazyFrame:
    """Scan the purchases from step 1 on, which excludes the prior purchases."""
    return log.scan("purchases").filter(pl.col("step") > 0)


def match_impressions(impressions: pl.LazyFrame, purchases: pl.LazyFrame) -> pl.LazyFrame:
    """Select each purchase's impression in the same visit: the first clicked, or else the first."""
    return (
        impressions.join(purchases, VISIT_ITEM_KEY, "semi")
        .sort(~pl.col("clicked"), "page")
        .unique(VISIT_ITEM_KEY, keep="first")
    )


def list_segments(log: Log) -> list[str]:
    """List `ALL_SEGMENTS`, and then the segments of each column in alphabetical order."""
    columns = _get_segment_columns(log)
    return [ALL_SEGMENTS, *(name for column in columns for name in column.unique().sort())]


def iter_segment_rows(log: Log, rows: pl.LazyFrame) -> Iterator[tuple[str, pl.LazyFrame]]:
    """Yield each name of `list_segments` with the `rows` of that segment's consumers."""
    yield ALL_SEGMENTS, rows
    for column in _get_segment_columns(log):
        table = _add_segment_column(rows, column).collect()
        partitions = table.partition_by("segment", as_dict=True)
        for segment in column.unique().sort():
            yield segment, partitions.get((segment,), table.clear()).drop("segment").lazy()


def by_step(log: Log, rows: pl.LazyFrame | pl.DataFrame, value: pl.Expr) -> pl.DataFrame:
    """Aggregate rows by step, for all consumers and for each segment.

    `by_step(log, log.scan("purchases"), pl.col("rating").mean())` is a complete metric.

    Args:
        log: The log that the metric received.
        rows: A frame with the columns `step` and `consumer`.
        value: An expression that aggregates rows to one number.

    Returns:
        The columns `step`, `segment` and `value`. A step without rows has the aggregate of an empty
        frame, which is 0 for a sum or a count. It has no value for a mean.
    """
    if not isinstance(value, pl.Expr):
        raise InputError(
            "by_step: value must be a Polars expression such as pl.col('price').sum(), "
            f"got {truncate_repr(value)}"
        )
    values = aggregate_in_memory(log, rows, value)
    if values.schema["value"] == pl.List:
        raise InputError(f"by_step: value must aggregate, as with .sum() or .mean(), got {value}")
    empty_result = rows.lazy().clear().select(value=value).cast(pl.Float64).fill_nan(None).collect()
    if empty_result["value"].is_null().all():
        return values
    values = align_to_grid(log, values, first_step=0)
    return values.with_columns(pl.col("value").fill_null(empty_result.item()))


def aggregate_in_memory(
    log: Log, rows: pl.LazyFrame | pl.DataFrame, value: pl.Expr
) -> pl.DataFrame:
    """Aggregate like `by_step`, but only for the steps and segments that have rows."""
    if value.meta.has_multiple_outputs():
        columns = cs.all()
    else:
        columns = cs.by_name({*VISIT_KEY, *value.meta.root_names()}, require_all=False)
    # One chunk, because the rounding of a sum depends on the chunk boundaries.
    rows = rows.lazy().select(columns).collect().rechunk().lazy()
    return pl.concat(query.collect() for query in _iter_queries(log, rows, value))


def aggregate_streaming(log: Log, rows: pl.LazyFrame, value: pl.Expr) -> pl.DataFrame:
    """Aggregate like `aggregate_in_memory`, without loading all the rows.

    The order of summation varies, so `value` must be exact in any order: a count or a proportion.
    """
    return pl.concat(query.collect(engine="streaming") for query in _iter_queries(log, rows, value))


def count_rows(log: Log, rows: pl.LazyFrame) -> pl.DataFrame:
    """Count `rows` for every step from 0 and every segment."""
    counts = align_to_grid(log, aggregate_streaming(log, rows, pl.len()), first_step=0)
    return counts.with_columns(pl.col("value").fill_null(0))


def accumulate_values(log: Log, values: pl.DataFrame) -> pl.DataFrame:
    """Compute each segment's cumulative sum of `values`, from step 0."""
    total = pl.col("value").fill_null(0).cum_sum().over("segment")
    return align_to_grid(log, values, first_step=0).with_columns(total)


def divide_values(numerators: pl.DataFrame, denominators: pl.DataFrame) -> pl.DataFrame:
    """Divide by step and segment. A missing numerator is 0, and a denominator of 0 gives null."""
    operands = denominators.cast(VALUE_SCHEMA).join(
        numerators.cast(VALUE_SCHEMA).rename({"value": "numerator"}),
        ["step", "segment"],
        "left",
        maintain_order="left",
    )
    quotient = pl.col("numerator").fill_null(0) / pl.col("value").replace(0, None)
    return operands.select("step", "segment", value=quotient)


def align_to_grid(log: Log, values: pl.DataFrame, first_step: int = 1) -> pl.DataFrame:
    """Return a row for every step and segment, in order, with null where `values` has none."""
    if isinstance(log, LogView) and log.grid is not None:
        grid = log.grid
    else:
        steps = pl.int_range(first_step, log.last_step + 1, dtype=pl.Int32, eager=True)
        segments = pl.DataFrame({"segment": list_segments(log)})
        grid = steps.to_frame("step").join(segments, how="cross", maintain_order="left_right")
    return grid.join(values.cast(VALUE_SCHEMA), ["step", "segment"], "left", maintain_order="left")


def _iter_queries(log: Log, rows: pl.LazyFrame, value: pl.Expr) -> Iterator[pl.LazyFrame]:
    """Yield the aggregation over all consumers, and then that by segment if there are segments."""
    overall = rows.group_by("step").agg(value=value)
    yield overall.select("step", pl.lit(ALL_SEGMENTS).alias("segment"), "value")
    for column in _get_segment_columns(log):
        yield _add_segment_column(rows, column).group_by("step", "segment").agg(value=value)


def _get_segment_columns(log: Log) -> list[pl.Series]:
    """Return each column that divides the consumers: by scenario, and by imported history."""
    columns = (
        log.consumers[name] for name in ("segment", HISTORY_SEGMENT) if name in log.consumers
    )
    return [column for column in columns if (column != ALL_SEGMENTS).any()]


def _add_segment_column(rows: pl.LazyFrame, column: pl.Series) -> pl.LazyFrame:
    return rows.with_columns(segment=pl.lit(column).gather(pl.col("consumer")))
