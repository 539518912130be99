"""A study's findings in words."""

import math
from collections.abc import Iterator

import numpy as np

from market.experiments import phrases
from market.experiments.comparison.analysis import StudyAnalysis
from market.experiments.comparison.design import NO_SLATE_LABEL
from market.experiments.comparison.findings import (
    Leaderboard,
    StudyFindings,
    build_findings,
    compare_on_metric,
)
from market.experiments.phrases import format_difference
from market.formatting import format_count, format_list, format_number
from market.log.schema import ALL_SEGMENTS
from market.statistics import PairedDifference, Significance, classify_difference

MAX_LISTED_SEGMENTS = 4  # with more, only those with a significant difference get a figure

_RELATIONS = {"<": "below about ", ">": "above about ", "=": "", "!=": "not "}


def format_headlines(analysis: StudyAnalysis, findings: StudyFindings) -> list[str]:
    """Return the verdict's opening paragraphs: any caveat, then the answer in each market."""
    paragraphs = phrases.format_revenue_bias(findings.money)
    for board in findings.leaderboards:
        sentences = [f"With {board.name}:"] if board.name else []
        if board.scores:
            sentences += _format_ranking(analysis, board)
        sentences += format_unranked(analysis, board)
        paragraphs.append(" ".join(sentences))
    return paragraphs


def format_qualifications(analysis: StudyAnalysis, findings: StudyFindings) -> list[str]:
    """Return the verdict's remaining paragraphs, on whatever limits the answer."""
    paragraphs = []
    if assumptions := " ".join(_format_assumptions(analysis, findings)):
        paragraphs.append(assumptions)
    paragraphs += _format_trials(analysis, findings.leaderboards[0])
    if findings.fixed_specs:
        slates = (
            f"{spec} on {placement} pages" for placement, spec in findings.fixed_specs.items()
        )
        paragraphs.append(f"Every strategy, even none, ran beside {' and '.join(slates)}.")
    if fallback := " ".join(_format_fallback(analysis, findings)):
        paragraphs.append(fallback)
    run_count = len(analysis.result.runs)
    for problem, count in (
        ("failed", findings.failed_run_count),
        (f"gave no value of {analysis.objective}", findings.valueless_run_count),
    ):
        if count and run_count > 1:
            paragraphs.append(
                f"{count} of {run_count} runs {problem}, and these figures leave them out."
            )
    return paragraphs


def format_side_effects(analysis: StudyAnalysis, findings: StudyFindings) -> list[str]:
    """Return a paragraph on the leader's effect on the long tail and on each segment, if any."""
    board, *other_markets = findings.leaderboards
    if other_markets or board.baseline not in board.leads:
        return []
    subjects = {("long_tail_sales", ALL_SEGMENTS): "the long tail's share of sales"}
    compared = {board.conditions[board.leader], board.conditions[board.baseline]}
    for segment in analysis.segments:
        if not analysis.find_fallback_shares(segment).keys() & compared:
            subjects[analysis.objective, segment] = f"{analysis.objective} for {segment} consumers"
    effects = []
    inconclusive_segments = []
    for (metric, segment), subject in subjects.items():
        difference = compare_on_metric(analysis, board, board.baseline, metric, segment)
        is_optional = segment != ALL_SEGMENTS and len(analysis.segments) > MAX_LISTED_SEGMENTS
        if is_optional and classify_difference(difference.absolute) is Significance.INCONCLUSIVE:
            inconclusive_segments.append(segment)
        elif len(difference.differences):
            effects.append(f"{subject} is {format_difference(difference)}")
    clauses = [format_list(effects)] if effects else []
    if inconclusive_segments:
        clauses.append(f"we cannot separate the two for {format_list(inconclusive_segments)}")
    opening = f"With {board.leader} in place of {board.baseline}{format_averaging(analysis)}"
    return [f"{opening}, {'; '.join(clauses)}."] if clauses else []


def format_objective(analysis: StudyAnalysis) -> str:
    """Return the objective's name, followed by the study's window if it has one."""
    if analysis.design.window is None:
        return analysis.objective
    return f"{analysis.objective} over {analysis.steps}"


def format_averaging(analysis: StudyAnalysis) -> str:
    """Return the clause that qualifies a mean over drawn assumptions, if any were drawn."""
    return ", on average over the assumptions" if analysis.draws else ""


def format_unranked(analysis: StudyAnalysis, board: Leaderboard) -> Iterator[str]:
    """Say why conditions have no verdict. The withheld ones can be many, and share a sentence."""
    withheld = [label for label in board.unranked if label in board.withheld]
    for label in board.unranked:
        if label not in withheld:
            problem = (
                "failed in every run" if label in board.failed else f"has no {analysis.objective}"
            )
            yield f"{label} {problem}, so there is no verdict on it."
    if withheld:
        shares = [format_number(board.withheld[label], percent=True) for label in withheld]
        possessive, pronoun = ("its", "it") if len(withheld) == 1 else ("their", "them")
        yield (
            f"{format_list(withheld)} left {format_list(shares)} of {possessive} positions to the "
            f"site's fallback, so there is no verdict on {pronoun}."
        )


def _format_ranking(analysis: StudyAnalysis, board: Leaderboard) -> Iterator[str]:
    leader = board.leader
    objective = format_objective(analysis)
    verb = "ends at" if analysis.metric_info[analysis.objective].running else "averages"
    unit = phrases.format_unit(analysis.objective)
    score = f"{verb} {format_number(board.scores[leader].mean)}{unit}"
    if board.winner:
        scope = " of those with a value" if board.unranked else ""
        average = format_averaging(analysis)
        yield f"{leader} is best on {objective}{scope}{average}."
    elif board.tied:
        yield f"On {objective}, we cannot separate {format_list([leader, *board.tied])}."
    else:
        yield f"On {objective}, {leader} {score}."

    # The lead is stated over the rival, and over the closest of the other conditions.
    labels = [board.rival, *(board.tied or board.leads)][:2]
    leads = {label: board.leads[label] for label in labels if label is not None}
    leads = {label: lead for label, lead in leads.items() if len(lead.differences)}
    stated_leads = list(leads.items())
    if analysis.reports_totals and board.no_slate_lead:
        stated_leads.append((NO_SLATE_LABEL, board.no_slate_lead))
    if analysis.draws and stated_leads:
        yield from _format_gains(analysis, leader, stated_leads)
        yield from _format_sensitivity(analysis, board)
    elif analysis.reports_totals and stated_leads:
        period = phrases.format_period(analysis.result.metadata, analysis.steps)
        gains = [
            f"{phrases.format_money_difference(lead, analysis.steps.length)} than {label}"
            for label, lead in stated_leads
        ]
        yield f"{period}, {leader} brings {', and '.join(gains)}."
    elif board.leads:
        gains = [f"{format_difference(lead)} than {label}" for label, lead in stated_leads]
        comparison = f", which is {format_list(gains)}" if gains else ""
        yield f"{leader if board.tied else 'It'} {score}{comparison}."
    elif analysis.draws:
        values = analysis.get_run_values(analysis.objective)[board.conditions[leader]]
        yield f"Its median is {phrases.format_prediction(values[~np.isnan(values)])}."
    if board.tied and board.tied[0] in leads:
        yield phrases.format_seed_advice(
            leads[board.tied[0]], f"{leader}'s lead over {board.tied[0]}"
        )
    if board.leads:
        yield from _format_drawbacks(board, analysis.lower_is_better)


def _format_drawbacks(board: Leaderboard, lower_is_better: bool) -> Iterator[str]:
    """Say if the leader sells less than its rival, or does no better than an empty page."""
    for metric, decline in board.declines.items():
        yield f"But its {metric} are {format_difference(decline)} than under {board.rival}."
    lead = board.no_slate_lead
    if lead is None or math.isnan(lead.absolute.low):
        return
    significance = classify_difference(lead.absolute, lower_is_better)
    comparison = f"{format_difference(lead)} than that"
    if significance == Significance.WORSE:
        yield f"But showing no slate does better: {board.leader} is {comparison}."
    elif significance == Significance.INCONCLUSIVE:
        yield f"But we cannot separate {board.leader} from showing no slate: it is {comparison}."


def _format_gains(
    analysis: StudyAnalysis, leader: str, leads: list[tuple[str, PairedDifference]]
) -> Iterator[str]:
    """State the median and the range of each lead over the draws."""
    noun, preposition = ("difference", "from") if analysis.lower_is_better else ("gain", "over")
    opening = f"The median {noun} of {leader} {preposition}"
    step_count = None
    if analysis.reports_totals:
        period = phrases.format_period(analysis.result.metadata, analysis.steps)
        opening = f"{period}, t{opening[1:]}"
        step_count = analysis.steps.length
    for index, (label, lead) in enumerate(leads):
        subject = f"{preposition.title()} {label} it is" if index else f"{opening} {label} is"
        yield f"{subject} {phrases.format_gain_range(lead, step_count)}."


def _format_sensitivity(analysis: StudyAnalysis, board: Leaderboard) -> Iterator[str]:
    """State each condition's probability of being best, and what the winner depends on."""
    probabilities = [
        f"{format_number(probability, percent=True)} for {label}"
        for label, probability in board.best_probabilities.items()
        if not math.isnan(probability)
    ]
    if probabilities:
        indices = [board.conditions[label] for label in board.scores]
        is_missing = np.isnan(analysis.get_run_values(analysis.objective)[indices])
        draws = format_count(int(np.sum(~is_missing.any(axis=0))), "draw")
        yield f"In {draws}, the probability of being best is {format_list(probabilities)}."
    for reversal in board.reversals:
        yield (
            f"The winner depends on {reversal.key}: {reversal.rival} beats {board.leader} where it "
            f"is {_RELATIONS[reversal.relation]}{phrases.format_key_value(reversal.value, 2)}."
        )


def _format_assumptions(analysis: StudyAnalysis, findings: StudyFindings) -> Iterator[str]:
    drawn = [entry for entry in analysis.assumptions if entry.key in analysis.draws]
    held = [entry for entry in analysis.assumptions if entry.key not in analysis.draws]
    if drawn:
        yield f"Each seed draws these assumptions: {phrases.format_distributions(drawn)}."
        yield (
            "A range is a prediction interval, whose percentage is the share of markets with such "
            "assumptions in which it holds the result."
        )
    if held:
        yield phrases.format_held_assumptions(held)
    if findings.money:
        yield from phrases.format_money_notes(findings.money)


def _format_trials(analysis: StudyAnalysis, board: Leaderboard) -> list[str]:
    """Name the sensitivity trials of a study of format 1 or 2 that have another leader."""
    changes = []
    for name, trial in analysis.trials.items():
        trial_board = build_findings(trial).leaderboards[0]
        if board.leads and trial_board.leads and trial_board.leader != board.leader:
            changes.append(f"{trial_board.leader} leads with {name}")
    return [f"In the sensitivity trials, {format_list(changes)}."] if changes else []


def _format_fallback(analysis: StudyAnalysis, findings: StudyFindings) -> Iterator[str]:
    """Name the segments that fallback served, and say what it showed."""
    for segment, shares in findings.fallback_shares.items():
        entries = [
            f"{name} ({format_number(share, percent=True)})" for name, share in shares.items()
        ]
        yield (
            f"In the segment {segment}, the site's fallback filled most positions under "
            f"{format_list(entries)}, and the totals include that."
        )
    if not (findings.fallback_shares or analysis.withheld_conditions):
        return
    if analysis.result.metadata.site.fallback == "popular":
        yield "The fallback shows best sellers, because site.fallback is popular."
    else:
        yield "The fallback shows random items; for best sellers, set site.fallback to popular."
