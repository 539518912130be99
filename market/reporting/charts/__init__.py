"""The charts that `market.charts` offers. Each takes a study, a log, or the directory of one."""

from market.reporting.charts.comparison import differences, ranks, sweep
from market.reporting.charts.concentration import long_tail, sellers
from market.reporting.charts.diagnostics import abtest, validation
from market.reporting.charts.time_series import cold_start, curves, ratings_per_item, segments

__all__ = [
    "abtest",
    "cold_start",
    "curves",
    "differences",
    "long_tail",
    "ranks",
    "ratings_per_item",
    "segments",
    "sellers",
    "sweep",
    "validation",
]
