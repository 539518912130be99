"""An A/B test's summary in words."""

import math
from operator import itemgetter
from typing import Any

from market.experiments import phrases
from market.experiments.ab_test.analysis import ABTestAnalysis
from market.experiments.ab_test.design import ALL_A, ALL_B, DESIGN_LABELS, INTERLEAVED, SWITCHBACK
from market.experiments.ab_test.plan import MAX_FEASIBLE_WEEKS, ABTestPlan, PlannedTest
from market.experiments.assumptions import find_money_assumptions
from market.experiments.traffic.history import CAPPED_REVENUE
from market.experiments.traffic.variance import PlanDesign
from market.formatting import format_count, format_interval, format_list, format_number
from market.measures.aggregation import Window
from market.statistics import Significance, classify_difference, read_estimate


def format_verdict(analysis: ABTestAnalysis) -> str:
    """Describe any plan, the true effect, and how often the designs' longest tests find it."""
    design = analysis.design
    result = analysis.result
    length = design.lengths[-1]
    money = find_money_assumptions(result.metadata, design.objective)
    paragraphs = format_plan(analysis.plan) if analysis.plan else []
    paragraphs += phrases.format_revenue_bias(money)
    paragraphs.append(f"A is {design.a} and B is {design.b}. {_format_truth(analysis, length)}")
    if len(analysis.get_true_effect(length).differences):
        rows = analysis.summary.filter(length=length).to_dicts()
        paragraphs.append(_format_tests(rows, design.period))
    paragraphs += phrases.format_assumptions(money)
    paragraphs += phrases.format_failure_count(result)
    return "\n".join(paragraphs)


def format_plan(plan: ABTestPlan) -> list[str]:
    """Return a paragraph on the best test of the objective, and one on any shorter test."""
    best = plan.best
    effect = f"effect of {plan.b} over {plan.a}"
    if best is None:
        text = f"The history gives no variance of {plan.objective}, so no test of it is planned."
    elif best.is_feasible:
        text = (
            f"Test {plan.objective} by a {best.design}, for {_format_weeks(best, plan)}. That has "
            f"80% power at this shop's traffic if the {effect} is {format_effect(best)}."
        )
    else:
        detectable = format_number(best.detectable_effect, 1, percent=True)
        text = (
            f"No test of {plan.objective} is feasible at this shop's traffic. The {effect} is "
            f"{format_effect(best)}, and the smallest that {MAX_FEASIBLE_WEEKS} weeks can detect "
            f"is {detectable}, by a {best.design}."
        )
        if math.isfinite(best.weeks):
            text += f" That test would need {_format_weeks(best, plan)}."
        elif math.isfinite(best.traffic_factor):
            factor = format_number(best.traffic_factor, digits=2)
            text += f" That test would need {factor} times as many consumers."
    return [text, _format_proxy(plan.proxy, plan)] if plan.proxy else [text]


def format_effect(test: PlannedTest) -> str:
    """Format a planned test's relative effect with its interval."""
    return format_interval(test.effect, decimals=2, percent=True, signed=True)


def format_question(test: PlannedTest, objective: str) -> str:
    """Return what `test` measures, as a noun phrase."""
    if test.design == PlanDesign.INTERLEAVED:
        return "credit, not effect"
    scope = ", short term" if test.design == PlanDesign.SWITCHBACK else ""
    return f"{'the objective' if test.metric == objective else 'a proxy'}{scope}"


def _format_proxy(test: PlannedTest, plan: ABTestPlan) -> str:
    limits = []
    if test.metric == CAPPED_REVENUE:
        cap = format_number(plan.traffic.revenue_cap, digits=3)
        limits.append(f"ignores what a visit spends above {cap}")
    elif test.metric != plan.objective:
        limits.append(f"does not show that {plan.objective} follows")
    subject = f"A {test.design}"
    if test.design == PlanDesign.SWITCHBACK:
        limits.append("misses any effect that outlasts a period")
    elif test.design == PlanDesign.INTERLEAVED:
        subject = "Interleaving"
        limits.append(
            "credits each arm with sales that would have happened anyway, so it shows whose items "
            f"are chosen, and not the effect on {plan.objective}"
        )
    return (
        f"{subject} on {test.metric} needs {_format_weeks(test, plan)}, but answers another "
        f"question: it {' and '.join(limits)}."
    )


def _format_weeks(test: PlannedTest, plan: ABTestPlan) -> str:
    """Format the length, with its range over the effect's interval."""
    low, high = test.weeks_range
    notes = []
    if low < high and not math.isnan(test.effect.low):
        notes.append(f"{low:.0f} to {high:.0f}" if math.isfinite(high) else f"{low:.0f} or more")
    if test.weeks > plan.traffic.measured_weeks:
        notes.append("extrapolated from shorter tests")
    return format_count(test.weeks, "week") + (f" ({', '.join(notes)})" if notes else "")


def _format_truth(analysis: ABTestAnalysis, length: int) -> str:
    design = analysis.design
    arms = {ALL_A: "A", ALL_B: "B"}
    if failed := [arms[index] for index in arms if index in analysis.result.failed_conditions]:
        return f"{' and '.join(failed)} failed in every run, so there is no answer."
    truth = analysis.get_true_effect(length)
    significance = classify_difference(truth.absolute, design.lower_is_better)
    if significance == Significance.NO_VALUE:
        return f"No seed gives both a value of {design.objective}, so there is no answer."
    if fallback := _format_fallback(analysis):
        return fallback
    effect = (
        f"Over {Window(design.first_step, length)}, a consumer's {design.objective} is "
        f"{phrases.format_difference(truth)} when everyone has B, "
        f"a true effect of {truth.absolute}."
    )
    if significance == Significance.INCONCLUSIVE:
        return f"We cannot separate these. {effect} {phrases.format_seed_advice(truth)}"
    return f"B is {significance}. {effect}"


def _format_fallback(analysis: ABTestAnalysis) -> str | None:
    """Return a sentence on the arms whose slates are mostly fallback, if there are any."""
    entries = [
        f"{format_number(share, percent=True)} of {arm}'s items"
        for arm, share in analysis.excessive_fallback_shares.items()
    ]
    if not entries:
        return None
    return (
        f"Fallback chose {format_list(entries)}, so the figures do not show which strategy is "
        "better."
    )


def _format_tests(rows: list[dict[str, Any]], period: int | None) -> str:
    """Describe the range of the designs' power in one sentence, given their summary rows."""
    rows = [row for row in rows if row["seeds"]]
    if not rows:
        return "Every test failed or had too few values."
    column, outcome = "power", "find the winner"
    if rows[0]["power"] is None:
        column, outcome = "rejects", "declare a winner"
    lowest = min(rows, key=itemgetter(column))
    highest = max(rows, key=itemgetter(column))
    low, high = (format_number(row[column], percent=True) for row in (lowest, highest))
    if low != high:
        text = (
            f"The share of simulated tests that {outcome} ranges from {low}, with "
            f"{_format_design(lowest, period)}, to {high}, with {_format_design(highest, period)}"
        )
    else:
        subject = "each design" if len(rows) > 1 else _format_design(lowest, period)
        text = f"With {subject}, {low} of the simulated tests {outcome}"

    worst = max(rows, key=lambda row: row["wrong_winner"] or 0)
    if worst["wrong_winner"] and worst["wrong_winner"] > worst["power"]:
        share = format_number(worst["wrong_winner"], percent=True)
        text += f"; with {_format_design(worst, period)}, {share} pick the loser"
    biases = [read_estimate(row, "bias") for row in rows if row["bias_low"] is not None]
    if biased_count := sum(classify_difference(bias).is_conclusive for bias in biases):
        extent = f" in {biased_count} of {len(biases)} designs" if len(rows) > 1 else ""
        text += f"; the estimate is biased{extent}"
    return f"{text}."


def _format_design(row: dict[str, Any], period: int | None) -> str:
    if row["design"] == SWITCHBACK:
        return f"a switchback in periods of {format_count(period or 1, 'step')}"
    label = DESIGN_LABELS[row["design"]]
    if row["design"] == INTERLEAVED:
        return label
    adjustment = ", CUPED" if row["cuped"] else ""
    return f"{label}{adjustment} and {format_number(row['split'], percent=True)} on B"
