"""`market.metrics`: selecting the metrics of a log, and computing their table."""

from typing import Any

import attrs
import polars as pl

from market.log.events import apply_labels
from market.log.reader import Log, LogLike, read_log
from market.log.schema import VISIT_TABLES
from market.measures.aggregation import LogView, Window, WindowLike, align_to_grid, list_segments
from market.measures.base import Metric, evaluate_metric
from market.measures.breakdowns import BREAKDOWNS
from market.measures.registry import (
    ALL_METRICS,
    BUILTIN_METRICS,
    CORE_METRICS,
    find_metric,
    normalize_metric_list,
)
from strategies._utils.errors import InputError, make_unknown_name_error
from strategies._utils.validation import validate_value


def metrics(
    log: LogLike, names: Any = None, *, by: str | None = None, window: WindowLike = None
) -> pl.DataFrame:
    """Compute metrics from a log.

    Args:
        log: A log or its directory.
        names: One metric, a list of them, or a dict of them by name. A metric is a registered name,
            `file.py:function` or a function, and `all` selects every built-in one that the log
            supports. By default, the core metrics that the log supports.
        by: The name of a breakdown, such as `cohort`.
        window: The first and last step to read. A running metric restarts at the first.

    Returns:
        The columns `step`, `segment`, `metric` and `value`, where the segment `all` is all
        consumers. A breakdown's column replaces `step` or `segment`, except that `item` is added.

    Raises:
        InputError: If an argument is invalid, or the log or the breakdown does not support a
            requested metric.
    """
    validate_value("by", by, str | None)
    log = read_log(log)
    if by == "segment":  # the table is grouped by segment without a breakdown
        if len(list_segments(log)) == 1:
            raise InputError(
                "this log's consumers have no segments; import them with --segment, or define "
                "[consumers.segments.NAME]; --by cohort groups consumers by when they joined"
            )
        by = None
    if by is not None and by not in BREAKDOWNS:
        raise make_unknown_name_error("breakdown", by, BREAKDOWNS)
    steps = Window.from_bounds(window, log.last_step)
    tables = []
    for metric in resolve_metrics(log, names, by):
        view = _drop_visits_before(log, steps.first) if metric.running else log
        if by:
            values = BREAKDOWNS[by].compute(view, metric, steps)
        else:
            values = align_to_grid(view, evaluate_metric(metric, view))
        if "step" in values:
            values = values.filter(steps.predicate)
        tables.append(values.select(pl.exclude("value"), metric=pl.lit(metric.name), value="value"))
    return apply_labels(log, pl.concat(tables))


def resolve_metrics(log: Log, names: Any = None, by: str | None = None) -> list[Metric]:
    """Resolve the arguments of `metrics` to a list of distinct metrics.

    Raises:
        InputError: If the log or the breakdown does not support a named metric, or two different
            metrics have the same name.
    """
    resolved: dict[str, Metric] = {}
    for name in normalize_metric_list(names):
        for metric in _list_supported(log, by) if name == ALL_METRICS else [find_metric(name)]:
            _validate_support(metric, log, by)
            if resolved.setdefault(metric.name, metric) != metric:
                raise InputError(
                    f"two metrics are called {metric.name}; from Python, name metrics with a dict"
                )
    if resolved:
        return list(resolved.values())
    is_impression_import = log.manifest.kind == "import" and log.manifest.slate > 0
    default_names = ["clicks", "ctr"] if is_impression_import else CORE_METRICS
    return _list_supported(log, by, default_names) or _list_supported(log, by)


def get_default_metrics(log: Log, names: list[str]) -> list[str]:
    """Filter the log's objective and `names` to the built-in metrics that the log supports."""
    return [
        name
        for name in [log.manifest.objective, *names]
        if name in BUILTIN_METRICS and BUILTIN_METRICS[name].is_available(log)
    ]


def get_unavailable_metrics(log: Log) -> dict[str, list[str]]:
    """Group the names of the built-in metrics that `log` does not support by the missing data."""
    unavailable: dict[str, list[str]] = {}
    for metric in BUILTIN_METRICS.values():
        if metric.requirement and not metric.is_available(log):
            unavailable.setdefault(metric.requirement.description, []).append(metric.name)
    return unavailable


def _drop_visits_before(log: Log, first_step: int) -> Log:
    """Return a view in which a running metric restarts. From step 1, prior purchases remain."""
    if first_step == 1:
        return log
    is_included = pl.col("step") >= first_step
    return LogView(log, {table: log.scan(table).filter(is_included) for table in VISIT_TABLES})


def _list_supported(log: Log, by: str | None, names: list[str] | None = None) -> list[Metric]:
    """List the built-in metrics, all or of `names`, that both the log and the breakdown support."""
    candidates = (BUILTIN_METRICS[name] for name in names or BUILTIN_METRICS)
    return [
        metric
        for metric in candidates
        if (by is None or BREAKDOWNS[by].supports(metric)) and metric.is_available(log)
    ]


def _validate_support(metric: Metric, log: Log, by: str | None) -> None:
    if metric.requirement and not metric.is_available(log):
        raise InputError(
            f"{metric.name} is unavailable: this log has no {metric.requirement.description}"
        )
    if by is None or BREAKDOWNS[by].supports(metric):
        return
    if not metric.builtin_name and BREAKDOWNS[by].supports(attrs.evolve(metric, of_items=True)):
        decorator = "@market.metric(of_items=True)"
        hint = f"if it reads only impressions and purchases, decorate it with {decorator}"
    else:
        hint = f"these do: {', '.join(supported.name for supported in _list_supported(log, by))}"
    raise InputError(f"{metric.name} has no value by {by}; {hint}")
