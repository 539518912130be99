"""Charts that check a method: an A/B test, an off-policy estimator or a fitted market."""

from itertools import cycle
from pathlib import Path
from typing import Literal

import altair as alt
import polars as pl

from market.evaluation.validation import MARKET, OFFLINE, Validation
from market.experiments.ab_test.ab_test import ABTest, read_abtest
from market.experiments.ab_test.design import DESIGN_LABELS, INTERLEAVED
from market.experiments.off_policy.analysis import TRUTH_LABELS
from market.experiments.off_policy.study import OffPolicyStudy
from market.fitting.check import FitCheck
from market.reporting.charts.data import format_seed_subtitle
from market.reporting.charts.style import (
    COLORS,
    GRAY,
    HEIGHT,
    Chart,
    create_chart,
    encode_series,
    encode_tooltips,
    finalize_chart,
    plot_bands,
)
from strategies._utils.errors import InputError, truncate_repr
from strategies._utils.validation import validate_value


def abtest(source: ABTest | str | Path, of: Literal["estimate", "power"] = "estimate") -> Chart:
    """Plot each design's estimate beside the true effect, or its power, by the test's length."""
    validate_value("of", of, Literal["estimate", "power"])
    test = read_abtest(source) if isinstance(source, str | Path) else source
    if not isinstance(test, ABTest):
        raise InputError(f"source must be an ABTest or its directory, got {truncate_repr(source)}")

    def select_points(rows: pl.DataFrame, column: str, label: pl.Expr) -> pl.DataFrame:
        percentage = (100 * pl.col("split")).round(1).cast(pl.String).str.strip_suffix(".0")
        return rows.select(
            series=label,
            panel=pl.format("{}% on B", percentage),
            x=pl.col("length") - test.first_step + 1,
            mean=column,
            low=f"{column}_low",
            high=f"{column}_high",
        )

    label = pl.col("design").replace(DESIGN_LABELS)
    label = pl.when("cuped").then(label + ", CUPED").otherwise(label)
    # A design has the same color in both charts, and no design has the true effect's.
    designs = test.summary.select(label.unique(maintain_order=True)).to_series()
    colors = dict(zip(designs, cycle(COLORS[:-1]))) | {"true effect": COLORS[-1]}
    if of == "power":
        points = select_points(test.summary, "power", label)
        title = "Power by test length"
        y_title = "share of tests that find the winner"
    else:
        # Interleaving estimates a direction, which cannot be compared with the true effect.
        estimates = select_points(test.summary.filter(pl.col("design") != INTERLEAVED), of, label)
        truths = test.summary.unique(["split", "length"], keep="first", maintain_order=True)
        points = pl.concat([estimates, select_points(truths, "true_effect", pl.lit("true effect"))])
        title = "What a test estimates, and the truth"
        y_title = f"effect of B on {test.objective}"
    chart = plot_bands(points, points["series"].to_list(), "test length, in steps", y_title, colors)
    chart += create_chart(points).mark_rule(color=GRAY).encode(y=alt.datum(0))
    return finalize_chart(chart, points, title, format_seed_subtitle(test.seeds))


def plot_off_policy_estimates(study: OffPolicyStudy) -> Chart:
    """Plot each log's reported estimates below its two true values, with a panel per target."""
    truth_labels = {truth: truth.replace("_", " ") for truth in TRUTH_LABELS}
    values = study.values.with_columns(panel=pl.Series(study.targets).gather(study.values["cell"]))
    runs = values.filter(estimator="ips")
    truths = [
        runs.select("panel", row=pl.lit(label), series=pl.lit("truth"), value=truth)
        for truth, label in truth_labels.items()
    ]
    estimates = values.filter(pl.col("withheld").is_null()).select(
        "panel", row="estimator", series=pl.lit("estimate"), value="estimate"
    )
    rows = pl.concat([*truths, estimates]).drop_nulls()
    row_labels = [*truth_labels.values(), *study.estimators]
    unit = f"{study.values['reward'][0]} per impression"
    y = alt.Y("row:N", title=None, scale=alt.Scale(domain=row_labels))
    base = create_chart(rows).encode(y, **encode_series(["truth", "estimate"]))
    dots = base.mark_circle(size=30, opacity=0.4).encode(
        alt.X("value:Q", title=unit, axis=alt.Axis(tickCount=4)),
        tooltip=encode_tooltips(value=unit),
    )
    means = base.mark_tick(thickness=2, size=18, opacity=1).encode(
        alt.X("mean(value):Q", title=unit), color=alt.value("black")
    )
    return finalize_chart(
        dots + means,
        rows,
        "Estimates beside the truth",
        "A dot for each log, and a bar at their mean. Withheld estimates are left out",
        height=24 * len(row_labels),
        label_width=90,
    )


def plot_fit_distributions(check: FitCheck) -> list[Chart]:
    """Plot each simulated distribution of a fit check beside the real one."""
    charts = []
    null = pl.lit(None, pl.Float64)
    subtitle = "In the last backtest, which the fit had not seen"
    for (title,), rows in check.distributions.partition_by("chart", as_dict=True).items():
        points = rows.select("x", series="source", mean="value", low=null, high=null)
        y_title, _, x_title = title.partition(" by ")
        chart = plot_bands(points, ["real", "simulated"], x_title, y_title)
        charts.append(finalize_chart(chart, points, title, subtitle, height=180))
    return charts


def validation(source: Validation) -> Chart:
    """Plot each strategy's observed gain against the market's prediction and its offline nDCG."""
    validate_value("source", source, Validation)
    gains = source.gains.drop_nulls("observed")
    points = pl.concat(
        gains.select(
            "low", "high", series="strategy", panel=pl.lit(panel), x=score, mean="observed"
        )
        for panel, score in ((f"{MARKET}: predicted gain", "predicted"), (OFFLINE, "ndcg"))
    ).drop_nulls("x")
    labels = gains["strategy"].to_list()
    title = f"observed gain in {source.outcome}s"
    x = alt.X(
        "x:Q", title=None, scale=alt.Scale(zero=False, padding=12), axis=alt.Axis(tickCount=5)
    )
    base = create_chart(points).encode(x)
    color = encode_series(labels)["color"]
    # Seven colors and eight shapes give each strategy a distinct mark.
    shape = alt.Shape("series:N", scale=alt.Scale(domain=labels), legend=color["legend"])
    chart = alt.layer(
        base.mark_rule(color=GRAY).encode(alt.Y("low:Q", title=title), y2="high:Q"),
        base.mark_point(filled=True, size=90, opacity=1).encode(
            alt.Y("mean:Q", title=title),
            color,
            shape,
            tooltip=encode_tooltips(x="score", mean="observed", low="low", high="high"),
        ),
    )
    subtitle = "Bars are 95% intervals. A predictor agrees if its points rise from left to right"
    chart = finalize_chart(chart, points, "Predictions and the experiment", subtitle, height=HEIGHT)
    return chart.resolve_scale(x="independent")
