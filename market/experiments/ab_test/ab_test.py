"""Running an A/B test, beside the two runs that a real shop cannot have: all A and all B."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import polars as pl

from market.config.loading import ScenarioLike, load_scenario
from market.config.schema import MAX_STEPS, Scenario
from market.experiments.ab_test.analysis import ABTestAnalysis
from market.experiments.ab_test.attribution import validate_attribution
from market.experiments.ab_test.design import (
    CONSUMER_SPLITS,
    DESIGN_LABELS,
    INTERLEAVED,
    SWITCHBACK,
    ABTestDesign,
    list_period_pairs,
)
from market.experiments.ab_test.outcomes import measure_arms
from market.experiments.ab_test.plan import ABTestPlan
from market.experiments.ab_test.verdict import format_verdict
from market.experiments.execution.isolation import isolate_schedule
from market.experiments.result import Experiment, ExperimentResult
from market.experiments.runner import (
    RunOptions,
    build_condition_config,
    reject_routing_overrides,
    resolve_objective,
    run_experiment,
    validate_overrides,
)
from market.experiments.storage import load_result
from market.experiments.traffic.variance import compute_covariates, measure_traffic
from market.measures.aggregation import Window, WindowLike
from market.measures.registry import BUILTIN_METRICS
from market.model.dynamics.supply import Restocking
from market.simulation.run_config import build_run_config
from strategies._utils.errors import InputError, make_unknown_name_error, prefix_errors
from strategies._utils.validation import Count, Range, validate_value
from strategies.spec import Schedule

DEFAULT_SPLITS = (0.1, 0.5)
DEFAULT_PERIOD_COUNT = 20  # in a switchback test
INTERIM_LENGTH_COUNT = 12  # a test is measured at this many lengths, to see how its variance falls
Split = Annotated[float, Range(0.001, 0.999)]
# Disables any switchback or interleaving that the scenario itself has.
_NO_DESIGN_OVERRIDES = {"site.switchback": None, "site.interleaved": False}


class ABTest(Experiment[ABTestDesign]):
    """The result of `abtest`. Every effect is B minus A.

    Attributes:
        a: The control's strategy.
        b: The treatment's strategy.
        objective: The name of the metric.
        lower_is_better: Whether a negative effect favors B.
        designs: Each design, with B's share of the consumers or of the time.
        lengths: The steps after which each test is evaluated.
        first_step: The first step of the test.
        before: The number of initial steps in which everyone had A.
        consumers: The number of consumers, if it was recorded.
        period: The steps in a switchback's period, if there is a switchback.
    """

    def __init__(self, result: ExperimentResult[ABTestDesign]) -> None:
        super().__init__(result)
        self._analysis = ABTestAnalysis(result)
        design = result.design
        self.a: str = design.a
        self.b: str = design.b
        self.objective: str = design.objective
        self.lower_is_better: bool = design.lower_is_better
        self.designs: list[tuple[str, float]] = design.designs
        self.lengths: list[int] = design.lengths
        self.first_step: int = design.first_step
        self.before: int = design.before
        self.consumers: int | None = design.consumers
        self.period: int | None = design.period

    @property
    def summary(self) -> pl.DataFrame:
        """A row for each design, split and test length."""
        return self._analysis.summary

    @property
    def plan(self) -> ABTestPlan | None:
        """In a fitted market with dates, the real tests ranked by the weeks that they need."""
        return self._analysis.plan

    @property
    def verdict(self) -> str:
        """Any plan and the true effect in words, and how often the longest tests find it."""
        return format_verdict(self._analysis)


def abtest(
    scenario: ScenarioLike,
    a: Any,
    b: Any,
    *,
    designs: Iterable[str] = ("shared", "separate"),
    splits: Iterable[float] | None = None,
    period: int | None = None,
    before: int = 0,
    lengths: Iterable[int] | None = None,
    values: Mapping[str, Any] | None = None,
    seeds: int | Iterable[int] = 20,
    objective: Any = None,
    window: WindowLike = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    fresh: bool = False,
    resume: bool = False,
    out: str | Path | None = None,
) -> ABTest:
    """Measure B's true effect over A, and whether an A/B test would find it.

    The arguments that are not listed here are those of `compare`.

    Args:
        a: The control's strategy.
        b: The treatment's strategy.
        designs: Any of `shared`, `separate`, `interleaved` and `switchback`.
        splits: B's shares of the consumers, for the first two designs. By default 0.1 and 0.5.
        period: The steps after which a switchback changes arms.
        before: The number of initial steps in which everyone has A. CUPED uses them.
        lengths: The steps after which each test is evaluated. By default a quarter, a half and
            all of the run, or of `window`.
    """
    scenario = load_scenario(scenario)
    reject_routing_overrides(values or {})
    overrides = dict(values or {}) | _NO_DESIGN_OVERRIDES
    arms = {"A": isolate_schedule(Schedule.of(a)), "B": isolate_schedule(Schedule.of(b))}
    arm_labels = {arm: str(schedule) for arm, schedule in arms.items()}
    validate_overrides(overrides, scenario, arms.values())
    tests = _list_tests(designs, splits)
    before = validate_value("before", before, Annotated[int, Range(0, MAX_STEPS - 1)])
    if before:
        with prefix_errors("before the test, B's consumers have A"):
            arms["B"] = isolate_schedule(arms["A"]).then(arms["B"], step=before + 1)
    configs = [build_condition_config(scenario, schedule, overrides) for schedule in arms.values()]
    scenario = configs[0].scenario
    metric = resolve_objective(scenario, objective or overrides.get("objective"))
    if objective in list(BUILTIN_METRICS):  # `oracle` maximizes the scenario's objective
        overrides["objective"] = objective
    validate_attribution(metric, (design for design, _ in tests))

    steps = Window.from_bounds(window, scenario.steps)
    if before >= steps.last:
        raise InputError(
            f"before={before} starts the test at step {before + 1}, after the window has ended "
            f"at step {steps.last}"
        )
    steps = Window(max(steps.first, before + 1), steps.last)
    if any(design == SWITCHBACK for design, _ in tests):
        period = _resolve_period(period, steps, scenario)
    elif period is not None:
        raise InputError(f"period={period} would change nothing without the design switchback")
    consumer_count = scenario.consumers.include_arrivals(scenario.steps).count
    for design, split in tests:
        if design in CONSUMER_SPLITS and min(split, 1 - split) * consumer_count < 2:
            raise InputError(f"a split of {split} leaves an arm with fewer than two consumers")
        site_overrides = _build_site_overrides(arms, design, split, before, period)
        configs.append(build_run_config(scenario, arms, overrides | site_overrides))
    lengths = _resolve_lengths(lengths, steps)

    traffic = measure_traffic(scenario)
    design_record = ABTestDesign(
        a=arm_labels["A"],
        b=arm_labels["B"],
        objective=metric.name,
        lower_is_better=metric.lower_is_better,
        designs=tests,
        lengths=lengths,
        first_step=steps.first,
        before=before,
        consumers=consumer_count,
        period=period,
        traffic=traffic,
    )
    measure = partial(
        measure_arms,
        metric=metric,
        windows=_list_windows(steps.first, lengths),
        before=before,
        history_covariates=compute_covariates(scenario, metric.name),
        plan_metrics=traffic.proxy_metrics if traffic else [],
    )
    return run_experiment(
        scenario,
        design_record,
        configs,
        RunOptions(
            seeds=seeds, jobs=jobs, scheduler=scheduler, fresh=fresh, resume=resume, out=out
        ),
        measure=measure,
        analyze=ABTest,
    )


def read_abtest(folder: str | Path) -> ABTest:
    """Open the A/B test that `abtest` saved in `folder`."""
    return ABTest(load_result(folder, ABTestDesign))


def _list_tests(designs: Iterable[str], splits: Iterable[float] | None) -> list[tuple[str, float]]:
    """Return each design with each share that B gets in it."""
    requested = DEFAULT_SPLITS if splits is None else splits
    shares = sorted({validate_value("split", split, Split) for split in requested})
    tests = []
    for design in dict.fromkeys([designs] if isinstance(designs, str) else designs):
        if design not in DESIGN_LABELS:
            raise make_unknown_name_error("design", design, DESIGN_LABELS)
        tests += [(design, share) for share in (shares if design in CONSUMER_SPLITS else [0.5])]
    if not tests:
        raise InputError("an A/B test needs at least one design and one split")
    if splits is not None and (unused := set(shares) - {share for _, share in tests}):
        raise InputError(
            f"split={min(unused)} would change nothing without the design shared or separate"
        )
    return tests


def _resolve_period(period: int | None, steps: Window, scenario: Scenario) -> int:
    """Default to whole restocking cycles, so that no period sells the next one's stock."""
    reason = ""
    if period is None:
        dynamics = scenario.dynamics.values()
        cycle = math.lcm(
            *(_get_cycle_length(dynamic) for dynamic in dynamics if isinstance(dynamic, Restocking))
        )
        period = math.ceil(max(1, steps.length // DEFAULT_PERIOD_COUNT) / cycle) * cycle
        if period == cycle > 1:
            reason = ", the restocking cycle with its lead time"
    period = int(validate_value("period", period, Count))
    if len(list_period_pairs(steps, period)) < 2:
        raise InputError(
            f"{steps} hold fewer than two pairs of periods of {period}{reason}; a test needs two, "
            "and the first pair begins at step 1"
        )
    return period


def _get_cycle_length(restocking: Restocking) -> int:
    """Return the steps until a sold unit is certainly replaced, in whole review intervals."""
    interval = restocking.every or 1
    return interval * (1 + math.ceil(restocking.lead_time / interval))


def _build_site_overrides(
    arms: dict[str, Schedule], design: str, split: float, before: int, period: int | None
) -> dict[str, Any]:
    arm_tables = {}
    for arm, schedule in arms.items():
        # A scenario cannot name code, so such an arm gets a placeholder that its config replaces.
        is_registered = all(stage.is_registered for stage in schedule.stages)
        arm_tables[arm] = {"strategy": str(schedule) if is_registered else "none"}
    overrides: dict[str, Any] = {"site.arms": arm_tables, "site.history": "shared"}
    if design == SWITCHBACK:
        return overrides | {"site.switchback": period}
    if design == INTERLEAVED:
        return overrides | {"site.interleaved": True}
    return overrides | {
        "site.arms.B.share": split,
        "site.history": design,
        "site.separate_from": before + 1 if design == "separate" else 1,
    }


def _resolve_lengths(lengths: Iterable[int] | None, steps: Window) -> list[int]:
    if lengths is None:
        lengths = [steps.first - 1 + max(1, steps.length // divisor) for divisor in (4, 2, 1)]
    bounds = Annotated[int, Range(steps.first, steps.last)]
    lengths = sorted({validate_value("length", length, bounds) for length in lengths})
    if not lengths:
        raise InputError("an A/B test needs at least one length, and lengths is empty")
    return lengths


def _list_windows(first_step: int, lengths: list[int]) -> list[Window]:
    """Return a window for each of `lengths`, and for interim lengths in geometric progression."""
    step_counts = np.geomspace(1, lengths[-1] - first_step + 1, INTERIM_LENGTH_COUNT)
    interim_lengths = (first_step - 1 + step_counts.round().astype(int)).tolist()
    return [Window(first_step, last) for last in sorted({*lengths, *interim_lengths})]
