"""The real A/B test to run next: metrics and designs, ranked by the weeks that they need.

The simulation gives each metric's relative effect, and the real history gives its variance.
"""

from collections.abc import Mapping

import attrs
import numpy as np

from market.experiments.comparison.analysis import StudyAnalysis
from market.experiments.comparison.findings import Leaderboard
from market.experiments.traffic.variance import PlanDesign, TrafficProfile, VarianceCurve
from market.statistics import Estimate, PairedDifference, classify_difference, get_power_multiplier
from strategies._utils.arrays import Bools, Floats

MAX_FEASIBLE_WEEKS = 26
MAX_PREDICTED_WEEKS = 260
_DIRECT_DESIGNS = (PlanDesign.SPLIT, PlanDesign.CUPED)


@attrs.frozen(kw_only=True)
class PlannedTest:
    """One design with one metric, at the shop's real traffic.

    Attributes:
        design: The design.
        metric: The metric's name.
        measures_objective: Whether it estimates the effect on the objective. If not, it answers
            another question: its metric is a proxy, it interleaves, which credits sales that
            would have happened anyway, or it is a switchback, which misses any delayed effect.
        effect: What it would find, as B minus A over A, with its interval over the seeds.
        weeks: The length for 80% power at the mean of `effect`. It is infinite beyond
            `MAX_PREDICTED_WEEKS`, and if `effect` favors the arm that loses on the objective.
        weeks_range: `weeks` at the stronger and at the weaker end of the effect's interval.
        detectable_effect: The minimum detectable relative effect in `MAX_FEASIBLE_WEEKS`.
        traffic_factor: The multiple of the shop's consumers with which it would take that long.
            It is a lower bound for a switchback, whose periods differ at any size.
    """

    design: PlanDesign
    metric: str
    measures_objective: bool
    effect: Estimate
    weeks: float
    weeks_range: tuple[float, float]
    detectable_effect: float
    traffic_factor: float

    @property
    def is_feasible(self) -> bool:
        return self.weeks <= MAX_FEASIBLE_WEEKS


@attrs.frozen(kw_only=True)
class ABTestPlan:
    """The tests that could confirm the simulated difference between two strategies.

    Attributes:
        a: The control's strategy.
        b: The treatment's strategy.
        objective: The name of the metric that decides between them.
        tests: Every design and metric, the shortest first.
        traffic: The history's profile, which has the cap of `capped_revenue`.
    """

    a: str
    b: str
    objective: str
    tests: list[PlannedTest]
    traffic: TrafficProfile

    @property
    def best(self) -> PlannedTest | None:
        """The shortest test of the objective, feasible or not. None if no history records it."""
        return next((test for test in self.tests if test.measures_objective), None)

    @property
    def is_feasible(self) -> bool:
        """Whether `best` takes at most `MAX_FEASIBLE_WEEKS`."""
        return self.best is not None and self.best.is_feasible

    @property
    def proxy(self) -> PlannedTest | None:
        """The shortest feasible test of another question, if it is shorter than `best`.

        Its effect must be significant, since the largest of several noisy effects is overstated.
        """
        limit = self.best.weeks if self.best else np.inf
        shorter_tests = (test for test in self.tests if test.is_feasible and test.weeks < limit)
        return next(
            (test for test in shorter_tests if classify_difference(test.effect).is_conclusive), None
        )


def plan_next_test(analysis: StudyAnalysis, board: Leaderboard) -> ABTestPlan | None:
    """Plan a test of a study's leader, as B, against its rival, from the saved values alone.

    Args:
        analysis: The study's statistics, from `get_analysis(study)`.
        board: One of `build_findings(analysis).leaderboards`.

    Returns:
        None if the study has no `TrafficProfile`, or if fewer than two strategies have a value.
    """
    if analysis.design.traffic is None or board.rival is None:
        return None
    differences = {}
    for metric in analysis.metric_info:
        values = analysis.get_run_values(metric)
        differences[metric] = PairedDifference(
            values[board.conditions[board.leader]], values[board.conditions[board.rival]]
        )
    return build_plan(
        analysis.design.traffic,
        differences,
        a=board.rival,
        b=board.leader,
        objective=analysis.objective,
        lower_is_better=analysis.lower_is_better,
    )


def build_plan(
    traffic: TrafficProfile,
    differences: Mapping[str, PairedDifference],
    *,
    a: str,
    b: str,
    objective: str,
    lower_is_better: bool,
    interleaving: tuple[Estimate, VarianceCurve] | None = None,
) -> ABTestPlan | None:
    """Rank the tests of the metrics that both arguments have, or return None if there are none.

    Args:
        traffic: The real history's profile.
        differences: All B against all A in the simulation, by metric, with the objective.
        a: The control's strategy.
        b: The treatment's strategy.
        objective: The name of the metric that decides between them.
        lower_is_better: Whether a negative effect on `objective` favors B.
        interleaving: The relative effect and the variance of an interleaved test of `objective`.
    """
    objective_sign = np.sign(differences[objective].absolute.mean)
    proxy_sign = -objective_sign if lower_is_better else objective_sign  # more of a proxy is better
    candidates = [
        (design, metric, differences[metric].relative, curve)
        for metric, curves in traffic.curves.items()
        if metric in differences
        for design, curve in curves.items()
    ]
    if interleaving:
        candidates.append((PlanDesign.INTERLEAVED, objective, *interleaving))

    tests = []
    for design, metric, effect, curve in candidates:
        sign = objective_sign if metric == objective else proxy_sign
        if np.isnan(effect.mean + sign):
            continue
        lengths, detectable = _list_detectable_effects(traffic, design, curve)
        smallest = float(detectable[lengths <= MAX_FEASIBLE_WEEKS].min(initial=np.inf))
        size, *size_bounds = (_standardize_effect(value, sign) for value in effect)
        weeks, *bounds = (
            _find_weeks(lengths, detectable < value) for value in [size, *size_bounds]
        )
        tests.append(
            PlannedTest(
                design=design,
                metric=metric,
                measures_objective=metric == objective and design in _DIRECT_DESIGNS,
                effect=effect,
                weeks=weeks,
                weeks_range=(min(weeks, *bounds), max(bounds)),
                detectable_effect=smallest,
                traffic_factor=(smallest / size) ** 2 if size > 0 else np.inf,
            )
        )
    if not tests:
        return None
    tests.sort(key=lambda test: (test.weeks, test.traffic_factor, test.detectable_effect))
    return ABTestPlan(a=a, b=b, objective=objective, tests=tests, traffic=traffic)


def _list_detectable_effects(
    traffic: TrafficProfile, design: PlanDesign, curve: VarianceCurve
) -> tuple[Floats, Floats]:
    """Return each possible length in weeks, and its minimum detectable relative effect."""
    period_counts = np.arange(1, MAX_PREDICTED_WEEKS // traffic.period_weeks + 1)
    if design == PlanDesign.SWITCHBACK:  # a paired t-test of two or more pairs of periods
        period_counts = period_counts[3::2]
        multiplier = get_power_multiplier(period_counts / 2 - 1)
    else:
        multiplier = get_power_multiplier(traffic.consumer_count - 2)
    weeks = period_counts * traffic.period_weeks
    return weeks, multiplier * np.sqrt(curve.predict(weeks))


def _standardize_effect(effect: float, sign: float) -> float:
    """Return `sign * effect` over the growth of the standard error, if it scales B's outcomes."""
    return float(sign * effect / np.sqrt((1 + (1 + effect) ** 2) / 2))


def _find_weeks(lengths: Floats, is_sufficient: Bools) -> float:
    """Return the first sufficient length in whole weeks, or infinity."""
    return float(np.ceil(lengths[is_sufficient].min(initial=np.inf).round(6)))
