"""Concentration curves: how evenly sales and exposure spread over items and sellers."""

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from market.measures.aggregation import Window, scan_sales
from market.reporting.charts import data
from market.reporting.charts.data import Source
from market.reporting.charts.style import Chart, finalize_chart, plot_bands
from market.statistics import estimate_by_group


def long_tail(source: Source) -> Chart:
    """Plot the share of sales that goes to the best-selling items, in the study's first market."""
    analysis = data.load_analysis(source)
    result = analysis.result
    labels = dict(data.get_first_group(analysis).iter_rows())
    curves = []
    for run, log in result.iter_logs(labels, result.seeds[: data.SAMPLE_SEED_COUNT]):
        window = Window.from_bounds(analysis.design.window, log.last_step)
        items = scan_sales(log).filter(window.predicate).select("item").collect().to_series()
        counts = np.bincount(items, minlength=len(log.items))
        is_launched = (log.items["launched"] <= window.last).fill_null(False).to_numpy()
        curves.append(_compute_curve(counts[is_launched], labels[run.condition]))
    has_ratings = result.single_log and result.single_log.manifest.details.get("scale")
    noun, order = ("ratings", "most rated") if has_ratings else ("sales", "best sellers")
    chart, points = _plot_curves(curves, list(labels.values()), f"items, {order}", noun)
    subtitle = f"The nearer the diagonal, the more evenly {noun} spread. "
    subtitle += data.format_sample_subtitle(analysis)
    return finalize_chart(chart, points, "The long tail", subtitle)


def sellers(source: Source, metric: str = "purchases") -> Chart:
    """Plot the share of a total, such as revenue, that goes to the largest sellers."""
    analysis = data.load_analysis(source)
    name = data.get_metric_name(analysis, metric)
    rows = data.compute_sample_metrics(analysis, [metric], "seller")
    totals = rows.group_by("series", "seed", "seller", maintain_order=True).agg(pl.sum("value"))
    curves = [
        _compute_curve(run_totals["value"], label)
        for (label, _), run_totals in totals.group_by("series", "seed", maintain_order=True)
    ]
    labels = data.get_first_group(analysis)["series"].to_list()
    chart, points = _plot_curves(curves, labels, "sellers, largest", name)
    subtitle = "The nearer the diagonal, the more even the sellers' shares. "
    subtitle += data.format_sample_subtitle(analysis)
    return finalize_chart(chart, points, f"{data.format_metric_title(name)} by seller", subtitle)


def _compute_curve(totals: ArrayLike, label: str) -> pl.DataFrame:
    """Return the percentage `value` of the sum that the largest `x` percent of `totals` hold."""
    descending = np.sort(totals)[::-1]
    cumulative_shares = np.append(0, descending.cumsum()) / (descending.sum() or 1)
    x = np.linspace(0, 1, 101)
    shares = np.interp(x, np.linspace(0, 1, len(cumulative_shares)), cumulative_shares)
    return pl.DataFrame({"series": label, "x": 100 * x, "value": 100 * shares})


def _plot_curves(
    curves: list[pl.DataFrame], labels: list[str], x_subject: str, y_subject: str
) -> tuple[Chart, pl.DataFrame]:
    """Average the runs' curves by series, and return the chart with its points."""
    points = estimate_by_group(pl.concat(curves), ["series", "x"])
    points = points.with_columns(pl.col("low", "high").clip(0, 100))
    return plot_bands(points, labels, f"% of {x_subject} first", f"% of {y_subject}"), points
