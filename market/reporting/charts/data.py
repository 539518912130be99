"""Selecting and labeling a study's values for a chart."""

from pathlib import Path
from typing import Any

import polars as pl

from market.experiments.comparison.analysis import WITHHELD_VERDICT, StudyAnalysis
from market.experiments.comparison.study import Study, get_analysis
from market.experiments.loading import open_results
from market.log.reader import Log
from market.log.schema import ALL_SEGMENTS
from market.measures.compute import get_default_metrics, resolve_metrics
from market.measures.registry import find_metric
from strategies._utils.errors import InputError, make_unknown_name_error

Source = Study | StudyAnalysis | Log | str | Path
SAMPLE_SEED_COUNT = 5  # for the charts that have to reopen the logs
_METRIC_TITLES = {"ctr": "click-through rate", "ndcg": "NDCG"}


def load_analysis(source: Source, metric: Any = None) -> StudyAnalysis:
    """Return the analysis of a study or of one run, with `metric` among its values."""
    if isinstance(source, StudyAnalysis):
        return source.add_metrics(metric)
    results = open_results(source)
    if isinstance(results, Log):
        names = metric or [*get_default_metrics(results, []), *resolve_metrics(results)]
        return StudyAnalysis.from_log(results, names)
    if not isinstance(results, Study):
        raise InputError(f"this chart needs a run or a study, got {type(results).__name__}")
    return get_analysis(results).add_metrics(metric)


def get_metric_name(analysis: StudyAnalysis, metric: Any) -> str:
    """Return the name under which `analysis` holds `metric`, or the objective's for None."""
    if metric is None or (isinstance(metric, str) and metric in analysis.metric_info):
        return metric or analysis.objective
    return find_metric(metric).name


def format_metric_title(name: str) -> str:
    """Return a metric's name as the subject of a chart's title."""
    return _METRIC_TITLES.get(name, name.replace("_", " "))


def select_rows(rows: pl.DataFrame, metric: str, segment: str) -> pl.DataFrame:
    """Return the rows of `metric` and `segment`, from a study's values or its summary."""
    selected = rows.filter(metric=metric, segment=segment)
    if selected.is_empty():
        raise make_unknown_name_error("segment", segment, rows["segment"].unique())
    return selected


def get_series_labels(analysis: StudyAnalysis) -> pl.DataFrame:
    """Return the `series` and the `panel` of each `condition` that is compared."""
    suffixes = dict.fromkeys(analysis.withheld_conditions, f" ({WITHHELD_VERDICT})")
    suffixes |= dict.fromkeys(analysis.result.failed_conditions, " (failed)")
    rows = [
        (condition, label + suffixes.get(condition, ""), market)
        for market, group in analysis.groups.items()
        for condition, label in group.items()
    ]
    return pl.DataFrame(rows, ["condition", "series", "panel"], orient="row")


def get_first_group(analysis: StudyAnalysis) -> pl.DataFrame:
    """Return the `series` of each `condition` in the study's first market.

    Raises:
        InputError: Unless `has_sample_runs`.
    """
    if not has_sample_runs(analysis):
        raise InputError(
            "this chart shows the study's first market, whose runs failed on the seeds "
            f"{analysis.result.seeds[:SAMPLE_SEED_COUNT]}: {analysis.result.failures[0]}"
        )
    labels = get_series_labels(analysis)
    return labels.filter(pl.col("panel") == pl.col("panel").first()).drop("panel")


def has_sample_runs(analysis: StudyAnalysis) -> bool:
    """Return whether any compared run succeeded on the first seeds of the first market."""
    conditions = next(iter(analysis.groups.values()))
    seeds = analysis.result.seeds[:SAMPLE_SEED_COUNT]
    runs = analysis.result.runs
    return any(run.condition in conditions and run.seed in seeds for run in runs if not run.error)


def compute_sample_metrics(analysis: StudyAnalysis, metrics: list[Any], by: str) -> pl.DataFrame:
    """Compute a breakdown from the first seeds of the first market, with its `series`."""
    group = get_first_group(analysis)
    seeds = analysis.result.seeds[:SAMPLE_SEED_COUNT]
    rows = analysis.compute_metrics(metrics, group["condition"].to_list(), by=by, seeds=seeds)
    return rows.join(group, "condition", maintain_order="left")


def estimate_breakdown(analysis: StudyAnalysis, metrics: list[Any], by: str) -> pl.DataFrame:
    """Return the mean and interval of that breakdown for all consumers, by series and metric."""
    rows = compute_sample_metrics(analysis, metrics, by).filter(segment=ALL_SEGMENTS)
    return analysis.estimate_bands(rows, ["series", by])


def format_seed_subtitle(seeds: list[int], marks: str = "bands") -> str:
    """Say how many seeds a chart averages, and what its `marks` show."""
    return f"Mean of {len(seeds)} seeds, with 95% {marks}" if len(seeds) > 1 else ""


def format_market_subtitle(analysis: StudyAnalysis) -> str:
    """Name the first market, if the study has others."""
    first_market, *other_markets = analysis.groups
    return f"only with {first_market}" if other_markets else ""


def format_sample_subtitle(analysis: StudyAnalysis, marks: str = "bands") -> str:
    """Describe a chart of the first seeds in the first market."""
    seeds = analysis.result.seeds[:SAMPLE_SEED_COUNT]
    return join_subtitles(format_seed_subtitle(seeds, marks), format_market_subtitle(analysis))


def join_subtitles(*parts: str) -> str:
    return "; ".join(filter(None, parts))
