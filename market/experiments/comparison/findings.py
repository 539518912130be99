"""What a study shows, as typed values. Only runs that gave a value count as evidence."""

from collections.abc import Iterator

import attrs
import numpy as np

from market.experiments.assumptions import MoneyAssumptions, find_money_assumptions
from market.experiments.comparison.analysis import StudyAnalysis
from market.experiments.comparison.design import NO_SLATE_STRATEGY, Role
from market.experiments.comparison.sensitivity import Reversal, find_reversals
from market.log.schema import ALL_SEGMENTS
from market.statistics import Estimate, PairedDifference, Significance, classify_difference
from strategies.session import Placement

MAX_RELATIVE_DECLINE = 0.05  # a larger fall in purchases or clicks qualifies a lead


@attrs.frozen(kw_only=True)
class Leaderboard:
    """The ranking of one comparison group on the objective. Conditions go by their labels.

    Attributes:
        name: The group's market.
        conditions: The index of every condition in the group, the baseline first.
        scores: The mean of each condition that has a value, the best first.
        leads: The leader's difference from each other condition in `scores`.
        tied: The best conditions that differ significantly from neither the leader nor each other.
        beaten: The conditions that the leader significantly beats.
        withheld: The conditions whose slates were mostly fallback, with its share.
        failed: The conditions whose runs all failed.
        no_slate_lead: The leader's difference from the no-slate reference, if it was measured.
        declines: The counts, such as purchases, that are clearly lower than under the rival.
        best_probabilities: If assumptions were drawn, the share of draws on which each is best.
        reversals: The values of those assumptions at which another condition beats the leader.
    """

    name: str
    conditions: dict[str, int]
    scores: dict[str, Estimate]
    leads: dict[str, PairedDifference]
    tied: list[str]
    beaten: list[str]
    withheld: dict[str, float]
    failed: list[str]
    no_slate_lead: PairedDifference | None = None
    declines: dict[str, PairedDifference] = attrs.field(factory=dict)
    best_probabilities: dict[str, float] = attrs.field(factory=dict)
    reversals: list[Reversal] = attrs.field(factory=list)

    @property
    def leader(self) -> str:
        """The condition with the best mean. `scores` must not be empty."""
        return next(iter(self.scores))

    @property
    def winner(self) -> str | None:
        """The leader, if it significantly beats each of one or more other conditions."""
        return self.leader if self.leads and self.beaten == list(self.leads) else None

    @property
    def baseline(self) -> str:
        return next(iter(self.conditions))

    @property
    def rival(self) -> str | None:
        """The baseline or, if that leads or has no value, the runner-up."""
        return self.baseline if self.baseline in self.leads else next(iter(self.leads), None)

    @property
    def unranked(self) -> list[str]:
        """The conditions that have no value."""
        return [label for label in self.conditions if label not in self.scores]


@attrs.frozen(kw_only=True)
class StudyFindings:
    """Everything that a study's verdict says.

    Attributes:
        leaderboards: The ranking in each market.
        money: What qualifies the result, if the objective is an amount of money.
        fallback_shares: By segment, the strategies whose slates are mostly fallback there but
            not overall, with the share.
        fixed_specs: The strategies of the pages that the compared ones do not serve, if that
            matters: in a study of product pages or the cart, or beside the user's `none`.
        failed_run_count: The number of runs that failed.
        valueless_run_count: The number of runs that gave no value of the objective.
    """

    leaderboards: list[Leaderboard]
    money: MoneyAssumptions | None
    fallback_shares: dict[str, dict[str, float]]
    fixed_specs: dict[Placement, str]
    failed_run_count: int
    valueless_run_count: int


def build_findings(analysis: StudyAnalysis) -> StudyFindings:
    """Derive a study's findings from its statistics."""
    result = analysis.result
    conditions = analysis.design.conditions
    values = analysis.get_run_values(analysis.objective)
    valueless_runs = [
        run
        for run in result.runs
        if not run.error
        and conditions[run.condition].role is not Role.REFERENCE
        and run.condition not in analysis.withheld_conditions
        and np.isnan(values[run.condition, result.seeds.index(run.seed)])
    ]
    return StudyFindings(
        leaderboards=[_rank_group(analysis, name) for name in analysis.groups],
        money=find_money_assumptions(result.metadata, analysis.objective),
        fallback_shares=dict(_find_fallback_shares(analysis)),
        fixed_specs=_find_fixed_specs(analysis),
        failed_run_count=len(result.failures),
        valueless_run_count=len(valueless_runs),
    )


def compare_on_metric(
    analysis: StudyAnalysis,
    board: Leaderboard,
    label: str,
    metric: str,
    segment: str = ALL_SEGMENTS,
) -> PairedDifference:
    """Return the leader's difference from the condition `label` on any metric and segment."""
    values = analysis.get_run_values(metric, segment)
    return attrs.evolve(
        board.leads[label],
        treatment=values[board.conditions[board.leader]],
        control=values[board.conditions[label]],
    )


def _rank_group(analysis: StudyAnalysis, name: str) -> Leaderboard:
    group = analysis.groups[name]
    values = analysis.get_run_values(analysis.objective)
    comparisons = analysis.comparison_count
    indices = [index for index in group if not np.isnan(values[index]).all()]
    # Rank on the seeds that all conditions have, so that failing on a hard seed is no advantage.
    shared_seeds = ~np.isnan(values[indices]).any(axis=0)
    shared_values = values[:, shared_seeds] if shared_seeds.any() else values
    indices.sort(
        key=lambda index: np.nanmean(shared_values[index]), reverse=not analysis.lower_is_better
    )

    def classify_pair(index: int, other: int) -> Significance:
        difference = PairedDifference(values[index], values[other], comparisons)
        return classify_difference(difference.absolute, analysis.lower_is_better)

    leads = {
        group[index]: PairedDifference(values[indices[0]], values[index], comparisons)
        for index in indices[1:]
    }
    inseparable: list[int] = []
    for index in indices:
        if not any(classify_pair(index, other).is_conclusive for other in inseparable):
            inseparable.append(index)
    board = Leaderboard(
        name=name,
        conditions={label: index for index, label in group.items()},
        scores={group[i]: analysis.estimate_mean(i, analysis.objective) for i in indices},
        leads=leads,
        tied=[group[index] for index in inseparable[1:]],
        beaten=[
            group[index]
            for index in indices[1:]
            if classify_pair(indices[0], index) is Significance.BETTER
        ],
        withheld={
            group[index]: share
            for index, share in analysis.withheld_conditions.items()
            if index in group
        },
        failed=[group[index] for index in group if index in analysis.result.failed_conditions],
    )
    if not indices:
        return board
    if analysis.draws and leads:
        probabilities = analysis.estimate_best_probabilities(name, analysis.objective)
        sign = -1 if analysis.lower_is_better else 1
        advantages = {label: sign * lead.by_seed for label, lead in leads.items()}
        board = attrs.evolve(
            board,
            best_probabilities={group[index]: probabilities[index] for index in indices},
            reversals=find_reversals(advantages, analysis.draws),
        )
    return attrs.evolve(
        board,
        no_slate_lead=_compare_with_reference(analysis, indices[0]),
        declines=dict(_find_declines(analysis, board)),
    )


def _compare_with_reference(analysis: StudyAnalysis, index: int) -> PairedDifference | None:
    """Return the difference from the reference of the same market, if there is one."""
    reference = analysis.no_slate_conditions.get(index)
    if reference is None or analysis.design.conditions[reference].role is not Role.REFERENCE:
        return None
    values = analysis.get_run_values(analysis.objective)
    comparisons = len(analysis.no_slate_conditions)
    difference = PairedDifference(values[index], values[reference], comparisons)
    return difference if len(difference.differences) else None


def _find_declines(
    analysis: StudyAnalysis, board: Leaderboard
) -> Iterator[tuple[str, PairedDifference]]:
    if board.rival is None:
        return
    # Showing one best seller and nothing else maximizes the click-through rate.
    for metric in ["purchases", "clicks"] if analysis.objective == "ctr" else ["purchases"]:
        difference = compare_on_metric(analysis, board, board.rival, metric)
        if difference.relative.high < -MAX_RELATIVE_DECLINE:
            yield metric, difference


def _find_fallback_shares(analysis: StudyAnalysis) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield each segment with its strategies' excessive fallback shares, in the worst market."""
    for segment in analysis.segments:
        shares: dict[str, float] = {}
        for index, share in analysis.find_fallback_shares(segment).items():
            if index not in analysis.withheld_conditions:
                label = analysis.design.conditions[index].strategy
                shares[label] = max(share, shares.get(label, 0))
        if shares:
            yield segment, shares


def _find_fixed_specs(analysis: StudyAnalysis) -> dict[Placement, str]:
    specs = analysis.result.metadata.site.fixed_specs
    if "home" in specs:
        return specs
    if any(condition.role is Role.NO_SLATE_CANDIDATE for condition in analysis.design.conditions):
        return {placement: spec for placement, spec in specs.items() if spec != NO_SLATE_STRATEGY}
    return {}
