"""Charts that compare whole runs: by strategy, by a varied or tuned key, and by slate rank."""

from typing import Any, Literal

import altair as alt
import polars as pl

from market.experiments.assumptions import is_number
from market.experiments.comparison.analysis import StudyAnalysis
from market.experiments.phrases import format_unit
from market.experiments.tuning.result import Tuning, get_search
from market.experiments.tuning.space import ParameterRange
from market.experiments.tuning.trials import TrialState
from market.log.schema import ALL_SEGMENTS
from market.reporting.charts import data
from market.reporting.charts.data import Source
from market.reporting.charts.style import (
    CHARACTER_WIDTH,
    COLORS,
    GRAY,
    ROW_HEIGHT,
    Chart,
    create_chart,
    encode_series,
    encode_tooltips,
    escape_labels,
    finalize_chart,
    plot_bands,
)
from market.statistics import PairedDifference, estimate, estimate_by_group, rise_and_peak
from strategies._utils.errors import InputError, make_unknown_name_error
from strategies._utils.validation import validate_value

DRAW_PANEL_HEIGHT = 150  # in pixels
MIN_LOG_SCALE_RATIO = 15  # a sweep whose values span this ratio gets a logarithmic axis
_TRIAL_COLORS = {"best": COLORS[3], TrialState.COMPLETE: COLORS[0], TrialState.PRUNED: GRAY}
# The title and the subtitle of each summary of a learning curve.
_CURVE_SUMMARIES = {
    "rising_step": (
        "rising step",
        "Yamashita et al.'s measure: the first step that is 0.05 above random's mean, if any is",
    ),
    "peak": (
        "peak value",
        "Yamashita et al.'s measure: not the highest point, but the mean of 31 steps from the rise",
    ),
}


def differences(source: Source, metric: Any = None, segment: str = ALL_SEGMENTS) -> Chart:
    """Plot each strategy's paired difference from the baseline, by default on the objective."""
    analysis = data.load_analysis(source, metric)
    if not analysis.comparison_count:
        raise InputError("this chart needs a study of two or more strategies or markets, got one")
    name = data.get_metric_name(analysis, metric)
    rows = data.select_rows(analysis.summary, name, segment).filter(pl.col("verdict") != "baseline")
    # Markets differ in their baseline if the first strategy is withheld in only some of them.
    baselines = rows["baseline"].drop_nulls().unique()
    baseline = baselines.item() if len(baselines) == 1 else "each market's baseline"
    labels = data.get_series_labels(analysis)
    rows = rows.join(labels, "condition", maintain_order="left").select(
        "series", "panel", mean="difference", low="difference_low", high="difference_high"
    )
    series = labels["series"].unique(maintain_order=True).to_list()
    x_title = f"difference in {name}{format_unit(name)}"
    color = encode_series(series)["color"].legend(None)
    y = alt.Y(
        "series:N",
        sort=escape_labels(series),
        title=None,
        axis=alt.Axis(labelLimit=300, labelFontSize=12),
    )
    low = alt.X("low:Q", title=x_title, axis=alt.Axis(tickCount=6))
    mean = alt.X("mean:Q", title=x_title)
    tooltips = encode_tooltips(mean=x_title, low="low", high="high")
    base = create_chart(rows)
    chart = alt.layer(
        base.mark_rule(color=GRAY).encode(x=alt.datum(0)),
        base.mark_rule(strokeWidth=2).encode(low, y, color, x2="high:Q"),
        base.mark_circle(size=70, opacity=1).encode(mean, y, color, tooltip=tooltips),
    )
    marks = "intervals, paired by seed and widened for the number of comparisons"
    return finalize_chart(
        chart,
        rows,
        f"Difference from {baseline}",
        data.format_seed_subtitle(analysis.result.seeds, marks),
        height=ROW_HEIGHT * rows["series"].n_unique() + 1,
        label_width=min(300, CHARACTER_WIDTH * max(map(len, series))),
    )


def plot_gain_by_assumption(analysis: StudyAnalysis, lead: PairedDifference, title: str) -> Chart:
    """Plot the difference `lead` on each seed against each numeric assumption's draw."""
    gains = lead.by_seed.tolist()
    points = [
        (key, float(value), gain, f"seed {seed}")
        for key, values in analysis.draws.items()
        for value, gain, seed in zip(values, gains, analysis.result.seeds, strict=True)
        if is_number(value)
    ]
    schema = {"panel": pl.String, "x": pl.Float64, "mean": pl.Float64, "series": pl.String}
    rows = pl.DataFrame(points, schema, orient="row").drop_nans()
    y_title = f"difference in {analysis.objective}{format_unit(analysis.objective)}"
    has_facets = rows["panel"].n_unique() > 1
    x_title = None if has_facets else "".join(rows["panel"][:1])
    x = alt.X("x:Q", title=x_title, scale=alt.Scale(zero=False), axis=alt.Axis(tickCount=4))
    base = create_chart(rows)
    chart = alt.layer(
        base.mark_rule(color=GRAY).encode(y=alt.datum(0)),
        base.mark_circle(size=60, opacity=0.8, color=COLORS[0]).encode(
            x, alt.Y("mean:Q", title=y_title), tooltip=encode_tooltips(x="draw", mean=y_title)
        ),
    )
    subtitle = data.join_subtitles("One point for each seed", data.format_market_subtitle(analysis))
    chart = finalize_chart(chart, rows, title, subtitle, height=DRAW_PANEL_HEIGHT)
    return chart.resolve_scale(x="independent") if has_facets else chart


def sweep(
    source: Source,
    key: str | None = None,
    metric: Any = None,
    segment: str = ALL_SEGMENTS,
    of: Literal["mean", "peak", "rising_step"] = "mean",
) -> Chart:
    """Plot a metric against a varied key.

    Args:
        source: A study or its directory.
        key: A varied key. By default, the first.
        metric: A metric. By default, the objective.
        segment: A segment's name. By default, all consumers.
        of: The mean, or one of the values of `rise_and_peak` in a study that has `random`.
    """
    validate_value("of", of, Literal["mean", "peak", "rising_step"])
    analysis = data.load_analysis(source, metric)
    name = data.get_metric_name(analysis, metric)
    varied_keys = analysis.design.varied_keys
    if not varied_keys:
        raise InputError("this chart needs a study that varies a key, with --vary or vary=")
    key = key or varied_keys[0]
    if key not in varied_keys:
        raise make_unknown_name_error("varied key", key, varied_keys)
    records = []
    for index, condition in enumerate(analysis.design.conditions):
        other_values = dict(condition.values)
        if (value := other_values.pop(key, None)) is not None:
            panel = ", ".join(f"{other}={label}" for other, label in other_values.items())
            records.append(
                {"condition": index, "series": condition.family, "x": value, "panel": panel}
            )
    summary = data.select_rows(analysis.summary, name, segment)
    title = data.format_metric_title(name) + format_unit(name)
    subtitle = data.format_seed_subtitle(analysis.result.seeds, "intervals")
    if of != "mean":
        title, subtitle = _CURVE_SUMMARIES[of]
        values = _summarize_curves(analysis, name, segment, of)
        mean = pl.col("condition").replace_strict(values, default=None, return_dtype=pl.Float64)
        null = pl.lit(None, pl.Float64)
        summary = summary.with_columns(mean=mean.fill_nan(None), low=null, high=null)
    rows = pl.DataFrame(records, strict=False).join(summary, "condition", maintain_order="left")
    rows = rows.select("series", "panel", "x", "mean", "low", "high")

    series = rows["series"].unique(maintain_order=True).to_list()
    base = create_chart(rows).encode(**_encode_swept_key(rows["x"], key, series))
    color = encode_series(series)
    y = alt.Y("mean:Q", title=title, scale=alt.Scale(zero=False))
    tooltips = encode_tooltips(mean=title)
    chart = alt.layer(
        base.mark_rule(strokeWidth=1.5).encode(alt.Y("low:Q", title=title), y2="high:Q", **color),
        base.mark_circle(size=60, opacity=1).encode(y, **color, tooltip=tooltips),
    )
    if rows["x"].dtype.is_numeric():
        chart += base.mark_line().encode(y, **encode_series(series, dashed=True))
    return finalize_chart(chart, rows, f"{title} by {key}", subtitle)


def plot_trials(tuning: Tuning, entry: ParameterRange) -> Chart:
    """Plot each trial against one parameter, on the seeds that all trials share."""
    is_best = pl.col("trial") == get_search(tuning).best_trial
    rows = (
        tuning.trials.filter(pl.col("state") != TrialState.NO_VALUE.value)
        .sort(is_best, maintain_order=True)  # so that the best is drawn on top
        .select(
            series=pl.when(is_best).then(pl.lit("best")).otherwise("state"),
            x=entry.key,
            mean="first_mean",
        )
    )
    key, objective = escape_labels([entry.key, tuning.study.objective])
    scale = alt.Scale(
        type="log" if entry.is_logarithmic else "linear", domain=[entry.low, entry.high], nice=False
    )
    colors = {str(label): color for label, color in _TRIAL_COLORS.items()}
    chart = (
        create_chart(rows)
        .mark_circle(size=70, opacity=0.85)
        .encode(
            alt.X("x:Q", title=key, scale=scale),
            alt.Y("mean:Q", title=objective, scale=alt.Scale(zero=False)),
            **encode_series(list(colors), colors=colors),
            tooltip=encode_tooltips(x=key, mean=objective),
        )
    )
    subtitle = "One point for each trial, on the first search seeds, which all trials share"
    return finalize_chart(chart, rows, f"Trials by {entry.key}", subtitle)


def ranks(source: Source, metric: Any = "ctr") -> Chart:
    """Plot `metric` by the rank on the slate, pooled over all pages."""
    analysis = data.load_analysis(source)
    name = data.get_metric_name(analysis, metric)
    points = data.estimate_breakdown(analysis, [metric], "rank")
    points = points.rename({"rank": "x"}).drop_nulls("mean")
    chart = plot_bands(points, data.get_first_group(analysis)["series"].to_list(), "rank", name)
    placements = analysis.get_first_log().manifest.placements
    subtitle = data.join_subtitles(
        data.format_sample_subtitle(analysis),
        "all kinds of page together" if len(placements) > 1 else "",
    )
    return finalize_chart(chart, points, f"{data.format_metric_title(name)} by rank", subtitle)


def _encode_swept_key(column: pl.Series, key: str, series: list[str]) -> dict[str, Any]:
    values = column.unique(maintain_order=True).to_list()
    if not column.dtype.is_numeric():
        return {
            "x": alt.X("x:N", title=key, sort=escape_labels(values), axis=alt.Axis(labelAngle=0)),
            "xOffset": alt.XOffset("series:N", sort=escape_labels(series)),
        }
    is_logarithmic = min(values) > 0 and max(values) / min(values) >= MIN_LOG_SCALE_RATIO
    scale = alt.Scale(
        type="log" if is_logarithmic else "linear", zero=False, nice=False, padding=15
    )
    # Without a precision, Vega rounds the labels to that of its own ticks, so 15 reads as 20.
    axis = alt.Axis(values=sorted(values), format=",.12~r", grid=False)
    return {"x": alt.X("x:Q", title=key, scale=scale, axis=axis)}


def _summarize_curves(
    analysis: StudyAnalysis, metric: str, segment: str, statistic: str
) -> dict[int, float]:
    """Return each condition's rising step or peak, measured from `random` in its market."""
    conditions = analysis.design.conditions
    baselines = analysis.match_by_market(
        [index for index, condition in enumerate(conditions) if condition.spec == "random"]
    )
    if not baselines:
        raise InputError(
            f"of={statistic!r} is measured from random's level, so add random to the study"
        )
    rows = analysis.result.values.filter(metric=metric, segment=segment)
    means = estimate_by_group(rows, ["condition", "step"])
    curves = {index: means.filter(condition=index)["mean"].to_numpy() for index in baselines}
    summaries = {}
    for index, baseline in baselines.items():
        if index != baseline:
            rising_step, peak = rise_and_peak(curves[index], estimate(curves[baseline]).mean)
            summaries[index] = float(peak if statistic == "peak" else rising_step)
    return summaries
