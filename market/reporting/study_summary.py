"""The summaries of a single run and of a study."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from market.experiments.comparison.analysis import WITHHELD_VERDICT, StudyAnalysis
from market.experiments.comparison.findings import build_findings
from market.experiments.comparison.verdict import (
    format_headlines,
    format_objective,
    format_qualifications,
)
from market.experiments.phrases import format_unit
from market.experiments.result import ExperimentMetadata
from market.formatting import format_count, format_number
from market.log.reader import Log
from market.log.schema import ALL_SEGMENTS
from market.measures.registry import MONEY_METRICS
from market.reporting.document import Document, Explanation, Section, Table
from market.statistics import read_estimate

METRICS_PER_TABLE = 4


def summarize_run(analysis: StudyAnalysis) -> Document:
    """Summarize the single run behind `analysis`, with each metric's mean and end points."""
    log = analysis.get_first_log()
    records = []
    rows = analysis.result.values.filter(segment=ALL_SEGMENTS)
    for (metric,), metric_rows in rows.partition_by("metric", as_dict=True).items():
        values = metric_rows["value"]
        mean = None if analysis.metric_info[metric].running else values.mean()
        records.append(
            {"metric": metric, "mean": mean, "first step": values[0], "last step": values[-1]}
        )
    manifest = log.manifest
    return Document(
        title=f"{manifest.name} under {manifest.strategy}, seed {manifest.seed}",
        subtitle=_format_log_size(log),
        sections=[Section("", [Table.from_records(records)])],
    )


def summarize_study(analysis: StudyAnalysis) -> Document:
    """Summarize a study: its verdict, its objective, and the metrics that the user named."""
    result = analysis.result
    findings = build_findings(analysis)
    requested = [name for name in result.metadata.requested_metrics if name != analysis.objective]
    parts: list[Any] = [_build_objective_table(analysis)]
    if notes := " ".join(_format_table_notes(analysis)):
        parts.append(notes)
    sections = [Section("", parts + build_metric_tables(analysis, requested))]
    if analysis.draws and analysis.comparison_count:
        sections.append(Section("Over the draws of the assumptions", [_build_draw_table(analysis)]))
    money_metrics = [name for name in MONEY_METRICS if name in analysis.metric_info]
    if analysis.no_slate_conditions:
        gains = _build_estimate_table(analysis, money_metrics, "over_none")
        if gains.rows:
            sections.append(Section("Gain per step over showing no slate", [gains]))
    if result.metadata.offline_scores:
        explanation = Explanation(
            "Offline, each strategy learns from the earlier part of the real history and is "
            "scored on predicting the rest. That rewards guessing what people would have bought "
            "anyway."
        )
        table = build_offline_table(analysis)
        sections.append(Section("Offline against closed-loop", [explanation, table]))
    return Document(
        title=f"A study of {result.name}",
        subtitle=(
            f"{format_count(len(result.runs), 'run')} on "
            f"{format_count(len(result.seeds), 'seed')}, "
            f"judged by {format_objective(analysis)}"
        ),
        headlines=format_headlines(analysis, findings),
        remarks=format_qualifications(analysis, findings),
        warnings=get_fit_warnings(result.metadata),
        sections=sections,
    )


def get_fit_warnings(metadata: ExperimentMetadata) -> list[str]:
    """Return a fitted market's warnings, which belong beside any result from it."""
    return metadata.fit_check.warnings if metadata.fit_check else []


def build_metric_tables(analysis: StudyAnalysis, metrics: Sequence[str]) -> list[Table]:
    """Tabulate each condition's mean of `metrics`, a few metrics per table."""
    return [
        _build_estimate_table(analysis, metrics[start : start + METRICS_PER_TABLE], "mean")
        for start in range(0, len(metrics), METRICS_PER_TABLE)
    ]


def build_segment_table(analysis: StudyAnalysis) -> Table:
    """Tabulate the objective and its difference from the baseline in each segment."""
    is_comparison = len(analysis.design.conditions) > 1
    records = []
    for row in analysis.summary.filter(metric=analysis.objective).iter_rows(named=True):
        if (segment := row["segment"]) == ALL_SEGMENTS:
            continue
        verdict = row["verdict"] if is_comparison else None
        if row["condition"] in analysis.find_fallback_shares(segment):
            verdict = WITHHELD_VERDICT
        records.append(
            {"segment": segment, **_get_comparison_cells(analysis, row), "verdict": verdict}
        )
    return Table.from_records(records)


def build_offline_table(analysis: StudyAnalysis) -> Table:
    """Tabulate the strategies' offline ranks beside their ranks in the simulation."""
    scores = analysis.result.metadata.offline_scores
    means = {row["condition"]: row["mean"] for row in _iter_rows(analysis, analysis.objective)}
    ndcgs = pl.Series([score.ndcg for score in scores], dtype=pl.Float64)
    simulated = pl.Series([means[score.condition] for score in scores], dtype=pl.Float64)
    offline_ranks = ndcgs.rank("min", descending=True)
    simulated_ranks = simulated.rank("min", descending=not analysis.lower_is_better)
    records = []
    for index, score in enumerate(scores):
        reasons = [score.reason] if score.reason else []
        if score.condition in analysis.result.failed_conditions:
            reasons.append("every run failed")
        elif score.condition in analysis.withheld_conditions:
            reasons.append("its simulated slates were mostly fallback")
        elif simulated[index] is None:
            reasons.append(f"no run gave any {analysis.objective}")
        records.append(
            {
                "strategy": score.strategy,
                "offline nDCG": score.ndcg,
                "offline rank": offline_ranks[index],
                f"simulated {analysis.objective}": simulated[index],
                "simulated rank": simulated_ranks[index],
                "reason": "; ".join(reasons),
            }
        )
    return Table.from_records(records)


def _format_log_size(log: Log) -> str:
    visit_count = log.scan("visits").select(pl.len()).collect().item()
    purchase_count = log.scan("purchases").select((pl.col("step") > 0).sum()).collect().item()
    return (
        f"{len(log.consumers):,} consumers and {len(log.items):,} items; "
        f"{log.last_step:,} steps, {visit_count:,} visits, {purchase_count:,} purchases"
    )


def _build_objective_table(analysis: StudyAnalysis) -> Table:
    purchases = {
        row["condition"]: format_number(row["mean"], 1) for row in _iter_rows(analysis, "purchases")
    }
    costs = {
        condition: f"{format_number(seconds, digits=2)} s"
        for condition, seconds in analysis.costs.drop_nulls().rows()
    }
    return Table.from_records(
        _get_comparison_cells(analysis, row)
        | {"verdict": row["verdict"] or "reference"}
        | {"purchases per step": purchases.get(row["condition"])}
        | {"CPU per run": costs.get(row["condition"])}
        for row in _iter_rows(analysis, analysis.objective)
    )


def _build_draw_table(analysis: StudyAnalysis) -> Table:
    """Tabulate each condition's median difference, and its probability of being best."""
    unit = format_unit(analysis.objective)
    return Table.from_records(
        _get_label_cells(analysis, row)
        | {
            f"median difference{unit}": format_number(row["gain"]),
            "range": _format_range(row["gain_low"], row["gain_high"]),
            "range's coverage": format_number(row["gain_coverage"], percent=True),
            "probability of being best": format_number(row["probability_best"], percent=True),
        }
        for row in _iter_rows(analysis, analysis.objective)
        if row["baseline"]
    )


def _format_range(low: float | None, high: float | None) -> str | None:
    return None if low is None else f"{format_number(low)} to {format_number(high)}"


def _format_table_notes(analysis: StudyAnalysis) -> Iterator[str]:
    """Explain how the objective's table differs from the verdict."""
    objective = analysis.objective
    check = analysis.result.metadata.fit_check
    if check and check.has_forecast_error(objective):
        yield (
            f"The intervals of {objective} are wide because they include the error of the "
            "fit's forecast. That error is shared by all strategies, so go by the differences."
        )
    if analysis.draws:
        yield "This table's intervals are those of means over the assumptions."
    if analysis.reports_totals and analysis.steps.length > 1:
        yield f"The verdict's amounts are totals over all {analysis.steps.length} steps."


def _build_estimate_table(analysis: StudyAnalysis, metrics: Sequence[str], column: str) -> Table:
    """Tabulate the summary's estimate `column`, with conditions as rows and metrics as columns."""
    records: dict[int, dict[str, Any]] = {}
    for metric in metrics:
        for row in _iter_rows(analysis, metric):
            if row[column] is not None:
                record = records.setdefault(row["condition"], _get_label_cells(analysis, row))
                record[metric] = str(read_estimate(row, column))
    return Table.from_records(records[condition] for condition in sorted(records))


def _get_comparison_cells(analysis: StudyAnalysis, row: dict[str, Any]) -> dict[str, str]:
    unit = format_unit(analysis.objective)
    return _get_label_cells(analysis, row) | {
        analysis.objective + unit: str(read_estimate(row, "mean")),
        "difference" + unit: str(read_estimate(row, "difference")),
        "change": format_number(row["change"], 1, percent=True, signed=True),
    }


def _get_label_cells(analysis: StudyAnalysis, row: dict[str, Any]) -> dict[str, str]:
    condition = analysis.design.conditions[row["condition"]]
    return {"market": condition.market, "strategy": condition.strategy}


def _iter_rows(analysis: StudyAnalysis, metric: str) -> Iterator[dict[str, Any]]:
    return analysis.summary.filter(metric=metric, segment=ALL_SEGMENTS).iter_rows(named=True)
