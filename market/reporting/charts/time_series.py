"""Charts along time: by step, and by a consumer's visit number."""

import math
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from market.experiments.comparison.analysis import StudyAnalysis
from market.experiments.comparison.design import NO_SLATE_LABEL, Role
from market.log.schema import ALL_SEGMENTS
from market.log.time_steps import add_steps
from market.measures.registry import BUILTIN_METRICS
from market.reporting.charts import data
from market.reporting.charts.data import Source
from market.reporting.charts.style import (
    COLORS,
    Chart,
    create_chart,
    encode_series,
    encode_x,
    finalize_chart,
    plot_bands,
)

MAX_POINTS = 250  # per curve; a longer run is averaged over bins of steps
# Of `cold_start`.
MAX_VISITS = 30
MIN_VISITORS = 10
# A total by visit number would only show that fewer consumers reach later visits.
PER_VISIT_METRICS = (
    *("precision", "utility", "utility_per_visit", "conversion"),
    *("ndcg", "recall", "regret", "mean_rating"),
)
# Of `ratings_per_item`.
SAMPLE_ITEM_COUNT = 100
SAMPLE_STEP_COUNT = 40
MAX_PANELS = 9


def curves(source: Source, metric: Any = None, segment: str = ALL_SEGMENTS) -> Chart:
    """Plot `metric`, by default the objective, by step, with a mark at each switch."""
    analysis = data.load_analysis(source, metric)
    name = data.get_metric_name(analysis, metric)
    rows = data.select_rows(analysis.result.values, name, segment)
    subject = data.format_metric_title(name) + ("" if segment == ALL_SEGMENTS else f" of {segment}")
    labels = _get_labels_with_references(analysis)
    return _plot_by_step(analysis, rows, labels, name, title=f"{subject} by step")


def segments(source: Source, metric: Any = None) -> Chart:
    """Plot `metric` by step in the study's first market, with a panel for each segment."""
    analysis = data.load_analysis(source, metric)
    name = data.get_metric_name(analysis, metric)
    rows = _split_by_segment(analysis.result.values.filter(metric=name))
    labels = data.get_first_group(analysis)
    note = data.format_market_subtitle(analysis)
    title = f"{data.format_metric_title(name)} by segment"
    return _plot_by_step(analysis, rows, labels, name, title=title, note=note)


def cold_start(source: Source, metric: Any = None) -> Chart:
    """Plot `metric` by a consumer's n-th visit, in the study's first market."""
    analysis = data.load_analysis(source)
    if metric is None and analysis.objective in BUILTIN_METRICS:
        metric = find_per_visit_metric(analysis)
    metric = metric or analysis.objective
    name = data.get_metric_name(analysis, metric)
    rows = data.compute_sample_metrics(analysis, [metric, "visits"], "visit")
    # Few consumers reach the latest visits, and their noise would set the scale.
    visitors = pl.col("value").filter(pl.col("metric") == "visits")
    min_visitors = pl.min_horizontal(MIN_VISITORS, visitors.max().over("segment"))
    rows = rows.filter(visitors.mean().over("segment", "visit") >= min_visitors, metric=name)
    rows = _split_by_segment(rows).filter(pl.col("visit") <= MAX_VISITS).rename({"visit": "x"})
    points = analysis.estimate_bands(rows, ["series", "panel", "x"])
    points = points.drop("metric").drop_nulls("mean")
    labels = data.get_first_group(analysis)["series"].to_list()
    chart = plot_bands(points, labels, "a consumer's n-th visit", name)
    subtitle = data.format_sample_subtitle(analysis)
    title = f"Cold start: {data.format_metric_title(name)} by visit"
    return finalize_chart(chart, points, title, subtitle)


def find_per_visit_metric(analysis: StudyAnalysis) -> str | None:
    """Return the objective if it is in `PER_VISIT_METRICS`, or else the first that was measured."""
    names = [name for name in PER_VISIT_METRICS if name in analysis.metric_info]
    return analysis.objective if analysis.objective in names else next(iter(names), None)


def ratings_per_item(source: Source) -> Chart:
    """Plot the cumulative ratings of 100 random items, in the first run of the first market."""
    analysis = data.load_analysis(source)
    labels = dict(data.get_first_group(analysis).head(MAX_PANELS).iter_rows())
    noun = "ratings"
    frames = []
    for run, log in analysis.result.iter_logs(list(labels)):
        if (label := labels.pop(run.condition, None)) is None:
            continue
        noun = log.manifest.feedback
        items = np.sort(np.random.default_rng(0).permutation(len(log.items))[:SAMPLE_ITEM_COUNT])
        steps = np.unique(np.linspace(0, log.last_step, SAMPLE_STEP_COUNT + 1).round().astype(int))
        purchases = log.scan("purchases").filter(pl.col("item").is_in(items.tolist())).collect()
        counts = np.zeros((len(items), len(steps)), int)
        indices = items.searchsorted(purchases["item"]), steps.searchsorted(purchases["step"])
        np.add.at(counts, indices, 1)
        columns = {
            "item": items.repeat(len(steps)),
            "x": np.tile(steps, len(items)),
            "count": counts.cumsum(axis=1).ravel(),
            "panel": label,
        }
        frames.append(pl.DataFrame(columns))
    rows = _add_dates(analysis, pl.concat(frames))
    lines = create_chart(rows).mark_line(strokeWidth=0.8, opacity=0.45, color=COLORS[0])
    y = alt.Y("count:Q", title=f"{noun} so far")
    chart = lines.encode(encode_x(rows, "step"), y, detail="item:N")
    subtitle = f"A line for each of {rows['item'].n_unique()} items picked at random, in one run"
    subtitle = data.join_subtitles(subtitle, data.format_market_subtitle(analysis))
    return finalize_chart(chart, rows, f"{noun} per item", subtitle)


def _split_by_segment(rows: pl.DataFrame) -> pl.DataFrame:
    """Make each segment a `panel`, and drop the total if there are segments."""
    if rows["segment"].n_unique() > 1:
        rows = rows.filter(pl.col("segment") != ALL_SEGMENTS)
    return rows.with_columns(panel="segment")


def _get_labels_with_references(analysis: StudyAnalysis) -> pl.DataFrame:
    labels = data.get_series_labels(analysis)
    references = [
        (index, NO_SLATE_LABEL, condition.market)
        for index, condition in enumerate(analysis.design.conditions)
        if condition.role is Role.REFERENCE and condition.market in analysis.groups
    ]
    return pl.concat([labels, pl.DataFrame(references, labels.schema, orient="row")])


def _plot_by_step(
    analysis: StudyAnalysis,
    rows: pl.DataFrame,
    labels: pl.DataFrame,
    metric: str,
    *,
    title: str,
    note: str = "",
) -> Chart:
    """Plot the `rows` of the conditions in `labels`. One of the two has the column `panel`."""
    rows = rows.join(labels, "condition", maintain_order="left")
    bin_size = math.ceil(rows.select(pl.max("step")).item() / MAX_POINTS)
    keys = ["condition", "series", "panel", "x"]
    rows = rows.with_columns(x=_get_bin_center(pl.col("step"), bin_size))
    rows = rows.group_by(*keys, "metric", "seed", maintain_order=True).agg(pl.mean("value"))
    points = analysis.estimate_bands(rows, keys).drop("metric")
    switches = _find_switches(analysis, bin_size)
    points = points.join(switches, ["condition", "x"], "left", maintain_order="left")
    points = _add_dates(analysis, points)
    series = labels["series"].to_list()
    chart = plot_bands(points, series, "step", metric)
    subtitles = [data.format_seed_subtitle(analysis.result.seeds), note]
    if points["switch"].any():
        rules = create_chart(points).transform_filter("datum.switch == 'true'")
        rules = rules.mark_rule(strokeDash=[4, 3])
        chart += rules.encode(x=alt.X("x:Q", title="step"), **encode_series(series))
        subtitles.append("dashed lines mark switches")
    if bin_size > 1:
        subtitles.append(f"each point averages {bin_size} steps")
    return finalize_chart(chart, points, title, data.join_subtitles(*subtitles))


def _get_bin_center(step: Any, bin_size: int) -> Any:
    """Return the middle step of the bin of `step`, which is an integer or an expression."""
    return (step - 1) // bin_size * bin_size + (bin_size + 1) // 2


def _find_switches(analysis: StudyAnalysis, bin_size: int) -> pl.DataFrame:
    """Return the `x` at which each `condition` switched strategy on the first seed."""
    result = analysis.result
    rows = {
        (run.condition, _get_bin_center(step, bin_size), True)
        for run, log in result.iter_logs(seeds=result.seeds[:1])
        for step in log.switches["step"]
        if step > 1
    }
    schema = {"condition": pl.Int64, "x": pl.Int32, "switch": pl.Boolean}
    return pl.DataFrame(sorted(rows), schema, orient="row")


def _add_dates(analysis: StudyAnalysis, points: pl.DataFrame) -> pl.DataFrame:
    """Add the `date` on which step `x` began, if this is an imported history with timestamps."""
    log = analysis.result.single_log
    if log is None:
        return points
    start = log.manifest.details.get("start")
    step_length = log.manifest.details.get("step")
    if not (start and step_length):
        return points
    return points.with_columns(date=add_steps(start, step_length, pl.col("x") - 1).dt.epoch("ms"))
