"""Reducing one run of an A/B test to each arm's mean, variance and size, by test length.

The unit of analysis is the consumer, whose metric is averaged over the test's steps. In a
switchback it is the period.
"""

import polars as pl

from market.experiments.ab_test.design import (
    INTERLEAVED,
    SWITCHBACK,
    TOTAL_PREFIX,
    list_period_pairs,
)
from market.experiments.traffic.variance import apply_cuped
from market.log.reader import Log
from market.log.schema import ALL_SEGMENTS
from market.measures.aggregation import LogView, Window
from market.measures.base import Metric
from market.measures.breakdowns import compute_consumer_means
from market.measures.compute import metrics, resolve_metrics
from strategies._utils.arrays import Floats


def measure_arms(
    log: Log,
    *,
    metric: Metric,
    windows: list[Window],
    before: int,
    history_covariates: Floats | None,
    plan_metrics: list[str | Metric],
) -> pl.DataFrame:
    """Return the columns `arm, length, mean, variance, n, cuped, fallback_share` for one run.

    A split by consumer also gets rows that are adjusted by CUPED, if there is any covariate.

    Args:
        log: The run. If it has no arms, `arm` is empty.
        metric: The objective.
        windows: The steps of each test length. `length` is a window's last step.
        before: The number of steps before the test, which give a covariate.
        history_covariates: A covariate for each consumer of a fitted market's history.
        plan_metrics: Each adds a column with its mean total per step in the longest test.
    """
    (metric,) = resolve_metrics(log, metric)
    site = log.manifest.scenario["site"]
    if period := site.get(SWITCHBACK):
        rows = _measure_switchback(log, metric, windows, period).with_columns(cuped=False)
    elif site.get(INTERLEAVED):
        rows = _measure_interleaving(log, metric, windows).with_columns(cuped=False)
    else:
        rows = _measure_split(log, metric, windows, before, history_covariates)

    is_tested = pl.col("placement") == site["placement"]
    impressions = log.scan("impressions").filter(windows[-1].predicate, is_tested)
    fallback_share = impressions.select(pl.mean("fallback")).collect().item()
    constants = {"fallback_share": fallback_share}
    for plan_metric in plan_metrics:
        totals = metrics(log, plan_metric, window=windows[-1]).filter(segment=ALL_SEGMENTS)
        constants[TOTAL_PREFIX + totals["metric"][0]] = totals["value"].mean()
    return rows.with_columns(
        pl.lit(value, pl.Float64).alias(name) for name, value in constants.items()
    )


def _measure_split(
    log: Log, metric: Metric, windows: list[Window], before: int, history_covariates: Floats | None
) -> pl.DataFrame:
    pre_periods = [Window(1, before)] if before else []
    means = compute_consumer_means(log, metric, windows + pre_periods)
    consumers = log.consumers.select("consumer", pl.col("arm").fill_null(""))
    if history_covariates is not None:  # a newcomer has bought nothing
        history = pl.Series(history_covariates).gather(log.consumers["history_consumer"])
        consumers = consumers.with_columns(history=history.fill_null(0))
    if before:
        pre_period = means.pop().rename({"value": "pre_period"})
        consumers = consumers.join(pre_period, "consumer", "left")
    covariate_columns = consumers.drop("consumer", "arm").columns

    frames = []
    for cuped in [False, True] if covariate_columns else [False]:
        for window, values in zip(windows, means, strict=True):
            rows = values.join(consumers, "consumer", maintain_order="left")
            if cuped:
                covariates = rows.select(covariate_columns).to_numpy()
                rows = rows.with_columns(value=apply_cuped(rows["value"].to_numpy(), covariates))
            statistics = rows.group_by("arm", maintain_order=True).agg(
                length=pl.lit(window.last, pl.Int64),
                mean=pl.mean("value"),
                variance=pl.var("value"),
                n=pl.len(),
            )
            frames.append(statistics.with_columns(cuped=cuped))
    return pl.concat(frames)


def _measure_interleaving(log: Log, metric: Metric, windows: list[Window]) -> pl.DataFrame:
    """Pair each consumer's metric over A's items with the same over B's items."""
    means = {}
    for team in "A", "B":
        impressions = log.scan("impressions").filter(team=team)
        keys = ["step", "consumer", "item"]
        purchases = log.scan("purchases").join(impressions, keys, "semi", maintain_order="left")
        view = LogView(log, {"impressions": impressions, "purchases": purchases})
        means[team] = compute_consumer_means(view, metric, windows)
    return pl.concat(
        _summarize_pairs(a.join(b, "consumer", suffix="_b", maintain_order="left"), window.last)
        for window, a, b in zip(windows, means["A"], means["B"], strict=True)
    )


def _measure_switchback(
    log: Log, metric: Metric, windows: list[Window], period: int
) -> pl.DataFrame:
    """Pair consecutive periods, and use the pairs that lie wholly within each window."""
    starts = [
        start + offset for start in list_period_pairs(windows[-1], period) for offset in (0, period)
    ]
    periods = [Window(start, start + period - 1) for start in starts]
    consumer_means = compute_consumer_means(log, metric, periods)
    means = pl.DataFrame(
        {
            "period": [(start - 1) // period for start in starts],
            "value": [values["value"].mean() for values in consumer_means],
        },
        {"period": pl.Int32, "value": pl.Float64},
    )
    arms = log.scan("visits").select("arm", period=(pl.col("step") - 1) // period).unique()
    means = means.join(arms.collect(), "period").with_columns(pair=pl.col("period") // 2)
    pairs = means.filter(arm="A").join(means.filter(arm="B"), "pair", suffix="_b").drop_nulls()
    last_step = (pl.col("pair") + 1) * 2 * period
    return pl.concat(
        _summarize_pairs(pairs.filter(last_step <= window.last).sort("pair"), window.last)
        for window in windows
    )


def _summarize_pairs(pairs: pl.DataFrame, length: int) -> pl.DataFrame:
    """Summarize A's `value` and B's `value_b` so that Welch's test equals the paired t-test.

    B gets the variance of the differences, and A gets none.
    """
    return pl.concat(
        pairs.select(
            arm=pl.lit(arm),
            length=pl.lit(length, pl.Int64),
            mean=pl.mean(column),
            variance=(pl.col(column) - pl.col("value")).var(),
            n=pl.len(),
        )
        for arm, column in [("A", "value"), ("B", "value_b")]
    )
