"""Lookup of metrics: built in, registered by a plugin, or passed as code."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from market.measures.base import Metric
from strategies._utils.errors import InputError, truncate_repr
from strategies._utils.plugins import METRICS, is_code_reference, load_code_reference

BUILTIN_METRICS: dict[str, Metric] = METRICS.load_builtins()
CORE_METRICS = [
    "precision",
    "utility",
    "ratings",
    "coverage",
    "gini",
    "slate_share",
    "fallback_share",
]
MONEY_METRICS = ["conversion", "revenue", "margin"]
SIGNED_METRICS = ["caused_purchases", "caused_revenue", "margin"]  # these can be negative
ALL_METRICS = "all"  # a name that selects every built-in metric that the log supports


def normalize_metric_list(metrics: Any) -> list[Any]:
    """Convert None, one metric or several to a list. A mapping's keys rename its metrics."""
    if metrics is None:
        return []
    if isinstance(metrics, Mapping):
        return [_rename_metric(find_metric(metric), name) for name, metric in metrics.items()]
    if isinstance(metrics, Iterable) and not isinstance(metrics, str):
        return list(metrics)
    return [metrics]


def find_metric(metric: Any) -> Metric:
    """Resolve a registered name, a `file.py:function` reference or a function to a `Metric`.

    Raises:
        InputError: If the name is unknown or reserved, or the object is not callable.
    """
    if isinstance(metric, Metric):
        return metric
    if not isinstance(metric, str):
        name = getattr(metric, "__name__", type(metric).__name__)
        function = metric
    elif is_code_reference(metric):
        name = metric.rpartition(":")[2]
        function = load_code_reference(metric)
    elif metric in BUILTIN_METRICS:
        return BUILTIN_METRICS[metric]
    else:
        name = metric
        function = METRICS.load(metric)
    if not callable(function):
        raise InputError(
            f"{truncate_repr(metric)} is not a metric: it must be a function of the log"
        )
    resolved = function if isinstance(function, Metric) else Metric(name, function)
    return _rename_metric(resolved, name)


def _rename_metric(metric: Metric, name: Any) -> Metric:
    if not isinstance(name, str) or not name or name == ALL_METRICS or is_code_reference(name):
        raise InputError(
            f"{truncate_repr(name)} cannot be a metric's name; use a word without a colon"
        )
    if name in BUILTIN_METRICS and metric is not BUILTIN_METRICS[name]:
        raise InputError(f"a built-in metric is called {name}; give yours another name")
    return attrs.evolve(metric, name=name)
