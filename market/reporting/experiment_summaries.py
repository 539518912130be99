"""The summaries of an A/B test, of off-policy estimates, of a tuning and of a reproduction."""

import math
from collections.abc import Iterable
from itertools import groupby
from typing import Any

import attrs
import polars as pl

from market.experiments.ab_test.ab_test import ABTest
from market.experiments.ab_test.design import INTERLEAVED, SWITCHBACK
from market.experiments.ab_test.plan import (
    MAX_FEASIBLE_WEEKS,
    MAX_PREDICTED_WEEKS,
    ABTestPlan,
    PlannedTest,
)
from market.experiments.ab_test.verdict import format_effect, format_question
from market.experiments.comparison.study import get_analysis
from market.experiments.off_policy.analysis import TRUTH_LABELS
from market.experiments.off_policy.study import OffPolicyStudy
from market.experiments.reproduction import FAILS, HOLDS, INCONCLUSIVE, Claim, Reproduction, Test
from market.experiments.result import Experiment, get_result
from market.experiments.tuning.result import Tuning, get_search
from market.experiments.tuning.verdict import format_headlines, format_remarks
from market.formatting import NumberText, format_count, format_interval, format_number
from market.measures.aggregation import Window
from market.reporting.document import Document, Explanation, Section, Table
from market.reporting.study_summary import get_fit_warnings, summarize_study
from market.statistics import read_estimate

RATE_DIGITS = 3  # significant digits, because a click rate can be far below 0.01
_SIZE_CAVEAT = (
    "The consumers needed are those to enrol in this market. In a market of that size, a "
    "strategy that learns has another effect, so set consumers.count and run the test again."
)
_FORM_ASSUMPTIONS = {
    "position": "the reward of a position depends only on the item in it",
    "cascade": "the reward of a position does not depend on the positions below it",
    "slate": "a reward may depend on the whole slate",
}


def summarize_ab_test(test: ABTest) -> Document:
    """Summarize each design's estimates, and the size that it needs."""
    legend = Explanation(
        f"Effects are B minus A, in {test.objective} for one consumer in one step. The true effect "
        "compares a run in which everyone has B with one in which everyone has A, and the bias is "
        "a test's estimate minus that. Power is the share of tests that declare the true winner. "
        "It is blank where the true effect may be zero."
    )
    method = (
        "A test splits the consumers into two arms, and compares them with Welch's t-test at the "
        "5% level. With shared history both arms learn from everyone, and with separate history "
        "each learns from its own consumers."
    )
    if SWITCHBACK in test.summary["design"]:
        method += " In a switchback, all have A or B by turns, and the test pairs the periods."
    if INTERLEAVED in test.summary["design"]:
        method += (
            " With interleaving, A and B take turns at the positions of every slate, and the test "
            "sets each consumer's response to B's items against their response to A's."
        )
    planning = Explanation(
        "The smallest effect is the one that the longest test finds four times in five. To find "
        "the true effect that often, a test needs either that many consumers at the same length, "
        "or that many steps with the same consumers. Both allow for the effect's variation between "
        "seeds, and assume that its mean stays as it is. They are blank unless the design clearly "
        "favours the true winner."
    )
    is_longest = pl.col("length") == test.lengths[-1]
    longest_tests = test.summary.filter(is_longest)
    estimates: list[Any] = [_build_estimates_table(longest_tests, test)]
    if INTERLEAVED in test.summary["design"]:
        estimates.append(
            f"Interleaving estimates the {test.objective} credited to B's items minus that "
            "credited to A's, which shows who is ahead but not by how much."
        )
    steps = Window(test.first_step, test.lengths[-1])
    sections = [_build_plan_section(test.plan)] if test.plan else []
    sections.append(
        Section(f"Simulated tests over {steps}", [*estimates, legend, Explanation(method)])
    )
    if not (test.plan and test.plan.best):  # a plan supersedes the sizes of a simulated sample
        caveats = [_SIZE_CAVEAT] if longest_tests["consumers_needed"].count() else []
        sizes = [_build_planning_table(longest_tests, test), *caveats, planning]
        sections.append(Section("What 80% power needs", sizes))
    if len(test.lengths) > 1:
        shorter_tests = test.summary.filter(~is_longest)
        sections.append(Section("Shorter tests", [_build_estimates_table(shorter_tests, test)]))
    run_count = len(get_result(test).runs)
    return _build_document(
        test,
        f"An A/B test in {test.name}",
        f"{run_count:,} runs on {format_count(len(test.seeds), 'seed')}",
        sections,
    )


def summarize_estimates(estimates: pl.DataFrame) -> Document:
    """Summarize the table that `market.ope` returns for a log."""
    reward, form = estimates.select("reward", "form").row(0)
    rows = estimates.rename({"low": "estimate_low", "high": "estimate_high"})
    table = Table.from_records(
        {
            "strategy": row["strategy"],
            "estimator": row["estimator"],
            f"{reward} per impression": (
                "withheld" if row["withheld"] else _format_rate(row, "estimate")
            ),
            "effective sample": format_number(row["ess"], 0),
            "fallback": format_number(row["fallback_share"] or None, percent=True),
        }
        for row in rows.iter_rows(named=True)
    )
    remarks = []
    groups = estimates.drop_nulls("withheld").group_by("strategy", "withheld", maintain_order=True)
    for strategy, reason, estimators in groups.agg("estimator").iter_rows():
        subject = f"{estimators[0]} for {strategy}" if len(estimators) == 1 else strategy
        remarks.append(f"{subject} is withheld, because {reason}.")
    if estimates["estimate"].count():
        remarks.append(f"The intervals are 95%, and assume that {_FORM_ASSUMPTIONS[form]}.")
        remarks.append("dm has no interval, because its model's bias is unknown.")
    return Document(title="Off-policy estimates", remarks=remarks, sections=[Section("", [table])])


def summarize_off_policy_study(study: OffPolicyStudy) -> Document:
    """Summarize the true values, and each estimator's error against them."""
    reward, form = study.values.select("reward", "form").row(0)
    titles = {
        "same_requests": "same requests",
        "deployed": "deployed",
        "gap": "deployed less same requests",
        "ndcg": "offline nDCG",
    }
    truths = Table.from_records(
        {"strategy": row["strategy"]} | {titles[name]: _format_rate(row, name) for name in titles}
        for row in study.truths.iter_rows(named=True)
    )
    method = Explanation(
        "On the same requests, a target learns from the logger's history and its slates are shown "
        "to the logger's visitors, one step at a time. Deployed, it serves the whole period and "
        "learns from its own results. The offline score is its nDCG on the last fifth of the "
        "purchases in the logger's run."
    )
    sections = [Section(f"The truth, in {reward} per impression", [truths, method])]
    for truth, label in TRUTH_LABELS.items():
        errors = Table.from_records(
            {
                "strategy": row["strategy"],
                "estimator": row["estimator"],
                "bias": _format_rate(row, "bias"),
                "error": format_number(row["error"], digits=RATE_DIGITS),
                "coverage": format_number(row["coverage"], percent=True),
                "withheld": format_number(row["withheld"], percent=True),
                "picks winner": format_number(row["picks_winner"], percent=True),
            }
            for row in study.summary.filter(truth=truth).iter_rows(named=True)
        )
        sections.append(Section(f"The estimators against the value {label}", [errors]))
    legend = Explanation(
        "Bias is the mean of the estimate less the truth, with its 95% interval, and error is the "
        "root of the mean squared difference. Coverage is the share of the intervals shown that "
        f"hold the truth; dm has none. The estimators assume that {_FORM_ASSUMPTIONS[form]}."
    )
    return _build_document(
        study,
        f"Off-policy estimates in {study.name}",
        f"{format_count(len(study.targets), 'target')} on {format_count(len(study.seeds), 'log')}",
        [*sections, Section("How to read the tables", [legend])],
    )


def summarize_tuning(tuning: Tuning) -> Document:
    """Summarize a tuning by the tables of its held-out study, and its own verdict."""
    analysis = get_analysis(tuning.study)
    search = get_search(tuning)
    return attrs.evolve(
        summarize_study(analysis),
        title=f"Tuning {search.strategy} in {tuning.study.name}",
        subtitle=(
            f"{format_count(len(tuning.trials), 'trial')}, and a study of the best on "
            f"{len(tuning.study.seeds)} held-out seeds"
        ),
        headlines=format_headlines(analysis, search, tuning.spec),
        remarks=format_remarks(analysis, search, tuning.trials),
    )


def summarize_reproduction(reproduction: Reproduction) -> Document:
    """Summarize each claim under each interpretation."""
    verdicts = [claim.verdict for claim in reproduction.claims]
    holds, fails, inconclusive = map(verdicts.count, (HOLDS, FAILS, INCONCLUSIVE))
    headline = (
        f"Of {format_count(len(verdicts), 'verdict')} on the paper's claims, "
        f"{holds} {'holds' if holds == 1 else 'hold'}, "
        f"{fails} {'does' if fails == 1 else 'do'} not and "
        f"{inconclusive} {'is' if inconclusive == 1 else 'are'} inconclusive."
    )
    statements = groupby(reproduction.claims, lambda claim: f"{claim.name}. {claim.statement}")
    return Document(
        title=reproduction.title,
        subtitle="A reproduction",
        headlines=[headline],
        remarks=[reproduction.note],
        sections=[Section(text, [_build_claims_table(claims)]) for text, claims in statements],
    )


def _build_document(
    experiment: Experiment[Any], title: str, subtitle: str, sections: list[Section]
) -> Document:
    headline, *remarks = experiment.verdict.splitlines()
    return Document(
        title=title,
        subtitle=subtitle,
        headlines=[headline],
        remarks=remarks,
        warnings=get_fit_warnings(get_result(experiment).metadata),
        sections=sections,
    )


def _build_plan_section(plan: ABTestPlan) -> Section:
    table = Table.from_records(
        {
            "design": test.design.value,
            "metric": test.metric,
            "weeks": NumberText(_format_plan_weeks(test)),
            "effect": format_effect(test),
            "detectable": NumberText(format_number(test.detectable_effect, 1, percent=True)),
            "measures": format_question(test, plan.objective),
        }
        for test in plan.tests
    )
    legend = (
        f"The weeks give 80% power with half of the shop on B. A test of {MAX_FEASIBLE_WEEKS} "
        "weeks finds the detectable effect."
    )
    method = (
        "The effects are simulated. The variances are those of the real history of "
        f"{format_count(plan.traffic.consumer_count, 'consumer')}, except that interleaving's is "
        "simulated and scaled to the real traffic. The same consumers keep returning, so a split's "
        "variance has a floor that no length removes. CUPED lowers it, by subtracting what each "
        "consumer's last year predicts. A test whose effect favours the other arm never suffices."
    )
    if plan.traffic.revenue_cap is not None:
        cap = format_number(plan.traffic.revenue_cap, digits=3)
        method += f" Capped revenue counts at most {cap} of a visit."
    return Section("Real tests at this shop's traffic", [table, legend, Explanation(method)])


def _format_plan_weeks(test: PlannedTest) -> str:
    if math.isfinite(test.weeks):
        return format_number(test.weeks, 0)
    return f">{MAX_PREDICTED_WEEKS}" if math.isfinite(test.traffic_factor) else "never"


def _build_estimates_table(rows: pl.DataFrame, test: ABTest) -> Table:
    length_title = "steps" if test.first_step == 1 else "through step"
    return Table.from_records(
        {
            **_get_design_cells(row, test),
            length_title: None if row["length"] == test.lengths[-1] else row["length"],
            "true effect": str(read_estimate(row, "true_effect")),
            "estimate": str(read_estimate(row, "estimate")),
            "bias": str(read_estimate(row, "bias")),
            "power": format_number(row["power"], percent=True),
            "picks the loser": format_number(row["wrong_winner"], percent=True),
            "declares a winner": (
                format_number(row["rejects"], percent=True) if row["power"] is None else None
            ),
        }
        for row in rows.iter_rows(named=True)
    )


def _build_planning_table(rows: pl.DataFrame, test: ABTest) -> Table:
    records = []
    for row in rows.iter_rows(named=True):
        record = _get_design_cells(row, test)
        for column in "smallest_effect", "consumers_needed", "steps_needed":
            text = "too many" if row[column] == math.inf else format_number(row[column], digits=2)
            record[column.replace("_", " ")] = text
        record["traffic saved"] = format_number(row["traffic_saved"], percent=True)
        records.append(record)
    return Table.from_records(records)


def _get_design_cells(row: dict[str, Any], test: ABTest) -> dict[str, str]:
    design = f"{row['design']}, CUPED" if row["cuped"] else row["design"]
    if design == SWITCHBACK:
        design += f", period {test.period}"
    return {"design": design, "on B": format_number(row["split"], percent=True)}


def _build_claims_table(claims: Iterable[Claim]) -> Table:
    """Tabulate one statement's interpretations, with a row for each test and related figure."""
    rows = []
    for claim in claims:
        details = [[test.what, str(test.estimate), _format_bounds(test)] for test in claim.tests]
        details += [[line, "", ""] for line in claim.beside.splitlines()]
        first, *rest = details or [["", "", ""]]
        rows.append([claim.reading, claim.verdict, *first])
        rows += [["", "", *cells] for cells in rest]
    return Table(["interpretation", "verdict", "test", "measured", "criterion"], rows)


def _format_bounds(test: Test) -> str:
    bounds = {"above": test.above, "below": test.below}
    return " and ".join(
        f"{side} {bounds[side]:g}" for side in bounds if math.isfinite(bounds[side])
    )


def _format_rate(row: dict[str, Any], column: str) -> str:
    return format_interval(read_estimate(row, column), digits=RATE_DIGITS)
