"""The `Metric` type: a function of the log with its flags, and how it is evaluated."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import attrs
import polars as pl

from market.log.reader import Log
from market.log.schema import ALL_SEGMENTS
from market.measures.aggregation import VALUE_SCHEMA, list_segments
from strategies._utils.errors import InputError, make_unknown_name_error, wrap_errors

MetricFunction = Callable[[Log], pl.DataFrame]


@attrs.frozen
class LogRequirement:
    """Data that a metric needs and that not every log has.

    Attributes:
        description: The data's name, which completes "this log has no ...".
        is_met: Returns whether a log has the data.
    """

    description: str
    is_met: Callable[[Log], bool]

    @classmethod
    def from_column(cls, description: str, table: str, column: str) -> Self:
        """Require a non-null value in `column` of `table`."""
        return cls(description, partial(has_values, table=table, column=column))


def has_values(log: Log, table: str, column: str) -> bool:
    """Return whether `column` of `table` has any non-null value."""
    return not log.scan(table).select(column).drop_nulls().head(1).collect().is_empty()


def is_simulated(log: Log) -> bool:
    """Return whether `log` comes from a run, and not from an import."""
    return log.manifest.kind == "run"


SLATES = LogRequirement("slates", is_simulated)


@attrs.frozen
class Metric:
    """A named function of the log.

    Attributes:
        name: Its name in results.
        function: Returns a frame with the columns `step`, `value` and, optionally, `segment`.
        requirement: Data that the log must have.
        running: Each value is cumulative, so the last one summarizes the run.
        lower_is_better: The lowest value ranks first.
        of_items: It reads only impressions and purchases.
        of_market: It divides by the number of consumers or items on a step, so it is undefined for
            a single visit.
    """

    name: str
    function: MetricFunction
    requirement: LogRequirement | None = None
    running: bool = False
    lower_is_better: bool = False
    of_items: bool = False
    of_market: bool = False

    def __call__(self, log: Log) -> pl.DataFrame:
        return self.function(log)

    @property
    def description(self) -> str:
        """The first line of the function's docstring."""
        function = self.function.func if isinstance(self.function, partial) else self.function
        return (function.__doc__ or "").strip().partition("\n")[0]

    @property
    def builtin_name(self) -> str | None:
        """The name of the built-in metric that this is, even if renamed. None for a custom one."""
        module = getattr(self.function, "__module__", None) or ""
        return self.function.__name__ if module.startswith(f"{__package__}.builtin.") else None

    def is_available(self, log: Log) -> bool:
        """Return whether `log` meets the requirement, if there is one."""
        return self.requirement is None or self.requirement.is_met(log)


def metric(**flags: Any) -> Callable[[MetricFunction], Metric]:
    """Return a decorator that sets a metric's flags. A plain function has them all false.

    Args:
        **flags: Fields of `Metric`. `running` makes a study read the last value instead of the
            mean, and `lower_is_better` ranks the lowest value first. `of_items` allows the
            breakdowns `age`, `placement`, `rank` and `seller`. `of_market` excludes `visit` and
            `consumer`.
    """
    return lambda function: Metric(function.__name__, function, **flags)


def evaluate_metric(metric: Metric, log: Log, breakdown: str | None = None) -> pl.DataFrame:
    """Call `metric` on `log`, and validate its result.

    Args:
        metric: The metric.
        log: A log or a view.
        breakdown: The name of the breakdown whose groups replace the segments of `log`, if any.

    Returns:
        A frame of `VALUE_SCHEMA`, for the steps from 1 and the segments that have a value.

    Raises:
        InputError: If the result has the wrong columns, duplicate rows or an unknown segment.
        RunError: If the metric raises any other exception.
    """
    context = f"metric {metric.name}"
    with wrap_errors(context, ignore=InputError), use_deterministic_sums():
        values = metric(log)
        if isinstance(values, pl.LazyFrame):
            values = values.collect()
        if not isinstance(values, pl.DataFrame) or not {"step", "value"} <= {*values.columns}:
            actual = values.columns if isinstance(values, pl.DataFrame) else type(values).__name__
            raise InputError(
                f"{context} must return a Polars frame with step and value, got {actual}"
            )
        if "segment" not in values:
            if breakdown:
                raise InputError(
                    f"{metric.name} has no value by {breakdown}, because it returns no segment "
                    "column; group with market.by_step"
                )
            values = values.with_columns(segment=pl.lit(ALL_SEGMENTS))
        if values.select("step", "segment").is_duplicated().any():
            raise InputError(f"{context} returned several values for a step and segment")
        segments = list_segments(log)
        if unknown_segments := set(values["segment"].unique()) - set(segments):
            raise make_unknown_name_error(
                f"segment from {context}:", unknown_segments.pop(), segments
            )
        values = values.select(VALUE_SCHEMA.names()).cast(VALUE_SCHEMA)
    return values.filter(pl.col("value").is_not_nan(), pl.col("step").is_between(1, log.last_step))


@contextmanager
def use_deterministic_sums() -> Iterator[None]:
    """Make Polars sum each group in row order, so that results are reproducible to the last bit.

    The streaming engine does not, and the in-memory engine delegates large aggregations to it
    unless POLARS_NO_PARTITION is set. Polars 2.2 has no `Config` option or `collect` argument for
    that, so the variable is set for the whole process during the block.
    """
    variable = "POLARS_NO_PARTITION"
    was_set = variable in os.environ
    os.environ.setdefault(variable, "1")
    try:
        with pl.Config(engine_affinity="in-memory"):
            yield
    finally:
        if not was_set:
            os.environ.pop(variable, None)
