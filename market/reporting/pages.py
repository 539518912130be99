"""The report of each kind of result: its summary, followed by charts and detailed sections."""

import json
import math
from collections.abc import Iterator
from typing import Any

import attrs
import polars as pl
import tomli_w

from market.experiments import phrases
from market.experiments.ab_test.ab_test import ABTest
from market.experiments.assumptions import is_number
from market.experiments.comparison.analysis import StudyAnalysis
from market.experiments.comparison.design import NO_SLATE_LABEL
from market.experiments.comparison.findings import Leaderboard, build_findings
from market.experiments.comparison.study import get_analysis
from market.experiments.comparison.verdict import (
    format_headlines,
    format_qualifications,
    format_side_effects,
)
from market.experiments.off_policy.study import OffPolicyStudy
from market.experiments.reproduction import Reproduction
from market.experiments.result import ExperimentMetadata, ExperimentResult, get_result
from market.experiments.tuning.result import Tuning, get_search
from market.experiments.tuning.trials import TrialState
from market.formatting import format_count, format_interval, format_number
from market.log.reader import Log
from market.measures.base import SLATES
from market.measures.builtin.population import SELLERS
from market.measures.compute import get_default_metrics, get_unavailable_metrics, resolve_metrics
from market.measures.registry import BUILTIN_METRICS, CORE_METRICS, normalize_metric_list
from market.reporting import charts
from market.reporting.charts import data as chart_data
from market.reporting.charts.comparison import plot_gain_by_assumption, plot_trials
from market.reporting.charts.diagnostics import plot_fit_distributions, plot_off_policy_estimates
from market.reporting.charts.style import plot_bars
from market.reporting.charts.time_series import find_per_visit_metric
from market.reporting.document import Document, Explanation, Listing, Section, Table
from market.reporting.experiment_summaries import (
    summarize_ab_test,
    summarize_off_policy_study,
    summarize_reproduction,
    summarize_tuning,
)
from market.reporting.fit_summary import summarize_fit
from market.reporting.import_summary import summarize_import
from market.reporting.study_summary import (
    build_metric_tables,
    build_segment_table,
    get_fit_warnings,
    summarize_run,
    summarize_study,
)
from market.statistics import Estimate, PairedDifference

MAX_LISTED_FAILURES = 10
MAX_LISTED_TRIALS = 10
HISTORY_METRICS = ["purchases", "mean_rating", "revenue", "gini", "long_tail_sales"]
# A log stores a rating as a purchase, so a history of ratings shows these under other names.
RATING_METRIC_NAMES = {"purchases": "new_ratings", "long_tail_sales": "long_tail_ratings"}


def build_run_page(log: Log, metrics: Any) -> Document:
    """Build the report of one run, with curves of the default metrics and of `metrics`."""
    names = get_default_metrics(log, [*CORE_METRICS, "clicks", "ctr"])
    analysis = StudyAnalysis.from_log(log, [*names, *normalize_metric_list(metrics)])
    metadata = analysis.result.metadata
    findings = build_findings(analysis)
    summary = attrs.evolve(
        summarize_run(analysis),
        headlines=format_headlines(analysis, findings),
        remarks=format_qualifications(analysis, findings),
        warnings=get_fit_warnings(metadata) + _get_incomplete_warnings(log),
    )
    sections = [
        _build_curves_section(analysis, list(analysis.metric_info)),
        *_build_market_sections(analysis),
        *_build_fit_sections(metadata),
        _build_provenance_section(metadata),
    ]
    advice = "This is one run. To tell strategies apart, compare them over several seeds."
    return summary.extend(sections, remarks=[advice])


def build_history_page(log: Log, metrics: Any) -> Document:
    """Build the report of an imported history or log of impressions."""
    has_sales = not log.manifest.slate
    renames = RATING_METRIC_NAMES if log.manifest.feedback == "ratings" else {}
    defaults = [
        attrs.evolve(BUILTIN_METRICS[name], name=renames.get(name, name))
        for name in get_default_metrics(log, HISTORY_METRICS if has_sales else ["clicks"])
    ]
    analysis = StudyAnalysis.from_log(log, [*defaults, *normalize_metric_list(metrics)])
    unavailable = [
        (requirement, ", ".join(names))
        for requirement, names in get_unavailable_metrics(log).items()
    ]
    summary = summarize_import(log)
    sections = [
        *summarize_run(analysis).sections,
        _build_curves_section(analysis, list(analysis.metric_info)),
        *(_build_market_sections(analysis) if has_sales else []),
        Section(
            "How it was read", [part for section in summary.sections for part in section.parts]
        ),
        Section("Absent metrics", [Table(["this history has no", "so it lacks"], unavailable)]),
    ]
    return attrs.evolve(summary, sections=sections, warnings=_get_incomplete_warnings(log))


def build_study_page(analysis: StudyAnalysis, metrics: Any) -> Document:
    """Build the report of a study, with curves of the metrics that it or `metrics` named."""
    compared = {index for group in analysis.groups.values() for index in group}
    if compared <= analysis.result.failed_conditions:  # only a no-slate reference has values
        return _add_run_information(summarize_study(analysis), analysis.result)
    metadata = analysis.result.metadata
    added = resolve_metrics(analysis.get_first_log(), metrics) if metrics else []
    analysis = analysis.add_metrics([*normalize_metric_list(metrics), "purchases"])
    findings = build_findings(analysis)
    sections = []
    if analysis.comparison_count:
        sections.append(Section("Differences", [charts.differences(analysis)]))
    if analysis.assumptions:
        sections.append(_build_assumptions_section(analysis, findings.leaderboards[0]))
    if "credited_revenue" in analysis.metric_info and "steps" not in analysis.design.varied_keys:
        sections.append(_build_revenue_section(analysis))
    if analysis.trials:
        verdicts = [
            " ".join([f"With {name}:", *format_headlines(trial, build_findings(trial))])
            for name, trial in analysis.trials.items()
        ]
        sections.append(Section("Sensitivity trials", verdicts))
    names = [*metadata.requested_metrics, *(metric.name for metric in added)]
    sections.append(_build_curves_section(analysis, names))
    if keys := analysis.design.varied_keys:
        sections.append(Section("Sweeps", [charts.sweep(analysis, key) for key in keys]))
    descriptions = [(name, info.description) for name, info in analysis.metric_info.items()]
    tables = build_metric_tables(analysis, list(analysis.metric_info))
    sections += [
        *_build_market_sections(analysis),
        *_build_fit_sections(metadata),
        Section("Every metric", [*tables, Table(["metric", "meaning"], descriptions)]),
    ]
    page = summarize_study(analysis).extend(
        sections, remarks=format_side_effects(analysis, findings)
    )
    return _add_run_information(page, analysis.result)


def build_ab_test_page(test: ABTest) -> Document:
    """Build the report of an A/B test."""
    plots = []
    if test.summary["estimate"].count():
        plots.append(charts.abtest(test, "estimate"))
    if test.summary["power"].count():
        plots.append(charts.abtest(test, "power"))
    summary = summarize_ab_test(test)
    sections = list(summary.sections)
    sections.insert(2, Section("", plots))  # after the longest tests, and their plan or sizes
    page = attrs.evolve(summary, sections=sections)
    return _add_run_information(page, get_result(test))


def build_off_policy_page(study: OffPolicyStudy) -> Document:
    """Build the report of an off-policy study."""
    summary = summarize_off_policy_study(study)
    truths, *other_sections = summary.sections
    truths = Section(truths.heading, [*truths.parts, plot_off_policy_estimates(study)])
    page = attrs.evolve(summary, sections=[truths, *other_sections])
    return _add_run_information(page, get_result(study))


def build_tuning_page(tuning: Tuning, metrics: Any) -> Document:
    """Build the report of a tuning, with held-out curves of `metrics`."""
    summary = summarize_tuning(tuning)
    study_page = build_study_page(get_analysis(tuning.study), metrics)
    sections = list(study_page.sections)
    sections.insert(len(summary.sections), _build_search_section(tuning))
    warnings = study_page.warnings + get_search(tuning).failures[:MAX_LISTED_FAILURES]
    return attrs.evolve(summary, sections=sections, warnings=warnings)


def build_reproduction_page(reproduction: Reproduction) -> Document:
    """Build the report of a reproduction."""
    figures = [Section(caption, [chart]) for caption, chart in reproduction.figures.items()]
    return summarize_reproduction(reproduction).extend(figures)


def _add_run_information(page: Document, result: ExperimentResult[Any]) -> Document:
    """Add an experiment's failed runs and its scenario."""
    page = attrs.evolve(page, warnings=page.warnings + result.failures[:MAX_LISTED_FAILURES])
    return page.extend([_build_provenance_section(result.metadata)])


def _get_incomplete_warnings(log: Log) -> list[str]:
    if log.complete:
        return []
    return [f"This run is incomplete: it holds {log.last_step} of {log.manifest.steps} steps."]


def _build_provenance_section(metadata: ExperimentMetadata) -> Section:
    def drop_nulls(table: dict[str, Any]) -> dict[str, Any]:  # TOML has no null
        return {key: value for key, value in table.items() if value is not None}

    scenario = json.loads(json.dumps(metadata.scenario), object_hook=drop_nulls)
    versions = ", ".join(f"{name} {version}" for name, version in metadata.versions.items())
    return Section("What was run", [Listing("The scenario", tomli_w.dumps(scenario)), versions])


def _build_fit_sections(metadata: ExperimentMetadata) -> Iterator[Section]:
    if check := metadata.fit_check:
        summary = summarize_fit(check)
        parts = [*summary.headlines, *summary.sections[0].parts, *plot_fit_distributions(check)]
        yield Section(summary.title, parts)


def _build_curves_section(analysis: StudyAnalysis, metrics: list[str]) -> Section:
    names = dict.fromkeys([analysis.objective, *metrics])
    return Section("Step by step", [charts.curves(analysis, name) for name in names])


def _build_market_sections(analysis: StudyAnalysis) -> Iterator[Section]:
    """Yield the sections on placements, consumers, items and sellers that the logs support."""
    if not chart_data.has_sample_runs(analysis):
        return
    if "clicks" in analysis.metric_info or len(analysis.get_first_log().manifest.placements) > 1:
        yield _build_placement_section(analysis)

    parts: list[Any] = []
    if analysis.segments:
        parts += [build_segment_table(analysis), charts.segments(analysis)]
    if metric := find_per_visit_metric(analysis):
        parts.append(charts.cold_start(analysis, metric))
    if parts:
        yield Section("Segments and new consumers", parts)

    yield Section("The catalogue", [charts.long_tail(analysis), charts.ratings_per_item(analysis)])

    log = analysis.get_first_log()
    if SELLERS.is_met(log):
        parts = []
        if SLATES.is_met(log):
            parts.append(charts.curves(analysis, "active_sellers"))
            parts.append(charts.sellers(analysis, "impressions"))
        yield Section("The sellers", [*parts, charts.sellers(analysis, "purchases")])


def _build_placement_section(analysis: StudyAnalysis) -> Section:
    log = analysis.get_first_log()
    names = "pages", "clicks", "ctr", "purchases", "revenue", "caused_revenue"
    metrics = [name for name in names if BUILTIN_METRICS[name].is_available(log)]
    means = chart_data.estimate_breakdown(analysis, metrics, "placement")
    labels = chart_data.get_first_group(analysis)["series"].to_list()
    means = means.sort(pl.col("series").cast(pl.Enum(labels)), maintain_order=True)
    records: dict[tuple[str, str], dict[str, str]] = {}
    for label, placement, metric, mean in means.select(
        "series", "placement", "metric", "mean"
    ).rows():
        record = records.setdefault((label, placement), {"strategy": label, "placement": placement})
        record[metric] = format_number(mean, 0 if mean and mean.is_integer() else None)
    plots = [
        plot_bars(
            means.filter(metric=metric).with_columns(bar="series", panel="placement"),
            labels,
            title=f"{chart_data.format_metric_title(metric)} by placement",
            x_title=metric,
            subtitle=chart_data.format_sample_subtitle(analysis, "intervals"),
        )
        for metric in ("clicks", "purchases", "caused_revenue")
        if metric in metrics
    ]
    seed_count = min(len(analysis.result.seeds), chart_data.SAMPLE_SEED_COUNT)
    average = f", as a mean of {seed_count} seeds" if seed_count > 1 else ""
    explanation = Explanation(
        f"Totals over {analysis.steps}{average}. A purchase counts where its item was clicked or "
        "shown, so those found only by searching are left out. Caused revenue is what a placement "
        "adds to those before it in the visit."
    )
    parts = [explanation, Table.from_records(records.values()), *plots]
    if "ctr" in metrics:
        parts.append(charts.ranks(analysis))
    return Section("Clicks and sales by placement", parts)


def _build_revenue_section(analysis: StudyAnalysis) -> Section:
    step_count = analysis.steps.length
    revenue = analysis.get_run_values("revenue") * step_count
    references = analysis.no_slate_conditions
    series = chart_data.get_series_labels(analysis)
    metrics = {
        "credited to the slate": "credited_revenue",
        "caused in the same visit": "caused_revenue",
    }
    records = []
    bars = []
    for condition, label, market in series.iter_rows():
        totals = {
            title: Estimate(
                *(value * step_count for value in analysis.estimate_mean(condition, metric))
            )
            for title, metric in metrics.items()
        }
        percentage = None
        if condition in references:
            gain = PairedDifference(
                revenue[condition], revenue[references[condition]], len(references)
            )
            totals["gain over no slate"] = gain.absolute
            percentage = format_interval(gain.relative, decimals=1, percent=True, signed=True)
        cells = {title: str(total) for title, total in totals.items()}
        records.append(
            {"market": market, "strategy": label, **cells, "gain in percent": percentage}
        )
        bar = f"{market}: {label}" if market else label
        bars += [
            (bar, label, title, *total)
            for title, total in totals.items()
            if not math.isnan(total.mean)
        ]
    period = phrases.format_period(analysis.result.metadata, analysis.steps)
    explanation = Explanation(
        f"Total revenue {period[0].lower()}{period[1:]}. A dashboard credits the slate with every "
        "sale of an item that it showed, though much of that would have been spent anyway. What it "
        "caused is what the same visits would not have spent without it. The gain over a run with "
        "no slate also counts what it does to later visits."
    )
    rows = pl.DataFrame(bars, ["bar", "series", "panel", "mean", "low", "high"], orient="row")
    chart = plot_bars(
        rows.fill_nan(None),
        series["series"].to_list(),
        title="Credited and caused revenue",
        x_title="revenue",
        subtitle=chart_data.format_seed_subtitle(analysis.result.seeds, "intervals"),
    )
    return Section("What the slate earns", [explanation, Table.from_records(records), chart])


def _build_assumptions_section(analysis: StudyAnalysis, board: Leaderboard) -> Section:
    note = "These are settings of the scenario, from its [sensitivity] table, and not findings."
    table = Table.from_records(
        {
            "key": assumption.key,
            "stated value": phrases.format_key_value(assumption.stated),
            "distribution": phrases.format_distribution(assumption),
            "in this study": "drawn" if assumption.key in analysis.draws else "held",
            "meaning": assumption.meaning,
        }
        for assumption in analysis.assumptions
    )
    parts = [note, table]
    rival = board.rival or NO_SLATE_LABEL
    lead = board.leads.get(rival) or board.no_slate_lead
    if lead and any(is_number(value) for values in analysis.draws.values() for value in values):
        title = f"Difference of {board.leader} from {rival}, by assumption"
        parts.append(plot_gain_by_assumption(analysis, lead, title))
    return Section("Assumptions", parts)


def _build_search_section(tuning: Tuning) -> Section:
    objective = tuning.study.objective
    explanation = Explanation(
        "This section alone is from the search's seeds. Its best trials were chosen for their "
        "values on those seeds, so the values overstate them, and cannot be compared with the "
        "held-out ones."
    )
    complete_trials = tuning.trials.filter(state=TrialState.COMPLETE.value)
    is_descending = not get_analysis(tuning.study).lower_is_better
    best_trials = complete_trials.unique("spec", keep="first", maintain_order=True).sort(
        "mean", descending=is_descending, maintain_order=True
    )
    seeds = format_count(len(tuning.search_seeds), "search seed")
    table = Table(
        ["best trials", f"{objective} on {seeds}"],
        best_trials.select("spec", "mean").head(MAX_LISTED_TRIALS).rows(),
    )
    plots = [plot_trials(tuning, entry) for entry in get_search(tuning).ranges]
    return Section("The search", [explanation, *plots, table])
