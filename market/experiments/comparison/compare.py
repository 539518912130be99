"""Running a study."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import polars as pl

from market.config.loading import ScenarioLike, get_scenario_label, load_scenario
from market.config.schema import Scenario
from market.evaluation.labels import index_strategies
from market.evaluation.offline import offline
from market.experiments.assumptions import UNSET_LABEL
from market.experiments.comparison.analysis import StudyAnalysis
from market.experiments.comparison.design import ComparisonDesign, MetricInfo, Role
from market.experiments.comparison.fallback import placement_fallback_share
from market.experiments.comparison.grid import Sweeps, build_conditions, label_value
from market.experiments.comparison.sampling import (
    draw_assumptions,
    select_drawn_keys,
    simulate_draw,
)
from market.experiments.comparison.study import Study
from market.experiments.execution.isolation import call_isolated
from market.experiments.execution.job import simulate_run
from market.experiments.result import ExperimentResult, OfflineScore
from market.experiments.runner import RunOptions, resolve_objective, run_experiment
from market.experiments.traffic.variance import measure_traffic
from market.log.reader import Log
from market.measures import compute
from market.measures.aggregation import Window, WindowLike
from market.measures.base import Metric
from market.measures.registry import (
    ALL_METRICS,
    BUILTIN_METRICS,
    CORE_METRICS,
    MONEY_METRICS,
    find_metric,
    normalize_metric_list,
)
from market.simulation.run_config import RunConfig
from strategies._utils.errors import InputError, RunError, prefix_errors

# Measured in every study whose logs support them.
DEFAULT_METRICS = [
    *CORE_METRICS,
    *("utility_per_visit", "purchases", "long_tail_sales", "clicks", "ctr"),
]
DEFAULT_PRICED_METRICS = [*MONEY_METRICS, "credited_revenue", "caused_revenue"]


def compare(
    scenario: ScenarioLike,
    strategies: Any = None,
    *,
    vary: Sweeps | None = None,
    values: Mapping[str, Any] | None = None,
    seeds: int | Iterable[int] = 10,
    objective: Any = None,
    metrics: Any = None,
    window: WindowLike = None,
    sensitivity: bool = True,
    jobs: int | None = None,
    scheduler: str | None = None,
    fresh: bool = False,
    resume: bool = False,
    out: str | Path | None = None,
) -> Study:
    """Run each strategy on the same seeds, and compare it with the first.

    Args:
        scenario: A bundled scenario's name, a TOML file or a `Scenario`.
        strategies: A list of specs, classes or objects, or a dict of them by label. By default,
            the scenario's strategy.
        vary: A list of values for each varied scenario key, parameter or placeholder.
        values: Overrides by dotted key, as with `--set`.
        seeds: A count of seeds from 0, or the seeds themselves.
        objective: The metric that decides the winner. By default, the scenario's.
        metrics: Further metrics to measure, as for `market.metrics`.
        window: The first and the last step to measure.
        sensitivity: Whether each seed draws the keys of `[sensitivity]` from their distributions.
            If false, they keep their stated values.
        jobs: The number of worker processes. By default, one per core if memory allows.
        scheduler: The address of a Dask scheduler to run on.
        fresh: Reuse no finished run.
        resume: Also reuse finished runs that have user code or third-party plugins.
        out: The directory in which to save the study and its report.
    """
    run_study = prepare_study(
        load_scenario(scenario),
        strategies,
        vary=vary,
        overrides=values or {},
        objective=objective,
        metrics=metrics,
        window=window,
        sensitivity=sensitivity,
    )
    return run_study(
        RunOptions(seeds=seeds, jobs=jobs, scheduler=scheduler, fresh=fresh, resume=resume, out=out)
    )


def prepare_study(
    scenario: Scenario,
    strategies: Any,
    *,
    vary: Sweeps | None = None,
    overrides: Mapping[str, Any],
    objective: Any,
    metrics: Any = None,
    window: WindowLike,
    sensitivity: bool,
    is_screening: bool = False,
) -> Callable[[RunOptions], Study]:
    """Validate the study that `compare` describes, and return a function that runs it.

    With `is_screening`, it only ranks the strategies on the objective, and so has no no-slate
    reference, no offline scores and no default metrics but the fallback's share.
    """
    strategies = {} if strategies is None else index_strategies(strategies)
    if not strategies and scenario.site.arms:
        raise InputError("this scenario splits its site into arms; name the strategies to compare")
    extra_metrics = [
        name if name == ALL_METRICS else find_metric(name)
        for name in normalize_metric_list(metrics)
    ]
    custom_metrics = [metric for metric in extra_metrics if isinstance(metric, Metric)]
    objective = objective or overrides.get("objective")
    requested_metrics = [resolve_objective(scenario, objective, custom_metrics), *custom_metrics]
    has_money_metric = any(metric.name in MONEY_METRICS for metric in requested_metrics)
    if objective in list(BUILTIN_METRICS):  # `oracle` maximizes the scenario's objective
        overrides = {**overrides, "objective": objective}
    has_prices = scenario.has_prices or "items.price" in {*overrides, *(vary or {})}
    conditions, configs = zip(
        *build_conditions(
            scenario,
            strategies or {0: scenario.site.strategy},
            vary or {},
            overrides,
            add_reference=(has_prices or has_money_metric) and not is_screening,
        ),
        strict=True,
    )
    for config in configs:
        Window.from_bounds(window, config.scenario.steps)  # raises before anything is written
    with prefix_errors(f"{get_scenario_label(scenario)}: sensitivity"):
        drawn_keys = select_drawn_keys(configs, [*overrides, *(vary or {})]) if sensitivity else []
    scenario = configs[0].scenario
    # An override such as `items.price` changes the default objective. Where only some markets
    # have churn, their default applies, because a mean per visit would reward that churn.
    markets = (config.scenario for config in configs)
    churn_markets = (market for market in markets if market.objective == "total_utility")
    objective = resolve_objective(next(churn_markets, scenario), objective, custom_metrics)
    named_metrics = {metric.name: metric for metric in [objective, *custom_metrics]}
    measured_metrics = [objective, *extra_metrics]
    if scenario.site.fixed_specs:
        measured_metrics.append(placement_fallback_share)
    traffic = None if is_screening else measure_traffic(scenario)
    plan_metrics = traffic.extra_metrics if traffic else []
    measured_metrics += [metric for metric in plan_metrics if metric.name not in named_metrics]

    def analyze_result(result: ExperimentResult[ComparisonDesign]) -> Study:
        measured = result.values["metric"].unique(maintain_order=True).to_list()
        known_metrics = {
            **BUILTIN_METRICS,
            placement_fallback_share.name: placement_fallback_share,
            **{metric.name: metric for metric in plan_metrics},
            **named_metrics,
        }
        metric_info = {name: MetricInfo.from_metric(known_metrics[name]) for name in measured}
        metadata = attrs.evolve(
            result.metadata,
            requested_metrics=measured if ALL_METRICS in extra_metrics else list(named_metrics),
            offline_scores=[] if is_screening else _compute_offline_scores(result.design, configs),
        )
        draws = _label_draws(scenario, drawn_keys, result.seeds)
        design = attrs.evolve(result.design, metric_info=metric_info, draws=draws, traffic=traffic)
        result = attrs.evolve(result, design=design, metadata=metadata)
        return Study(StudyAnalysis(result, named_metrics))

    return partial(
        run_experiment,
        scenario,
        ComparisonDesign(
            objective=objective.name, conditions=list(conditions), metric_info={}, window=window
        ),
        configs,
        measure=partial(_measure_run, measured_metrics, window, is_screening=is_screening),
        analyze=analyze_result,
        simulate=(
            partial(simulate_draw, scenario.sensitivity, drawn_keys) if drawn_keys else simulate_run
        ),
        keep_temporary_logs=True,
    )


def _label_draws(scenario: Scenario, keys: list[str], seeds: list[int]) -> dict[str, list[Any]]:
    draws = [draw_assumptions(scenario, keys, seed) for seed in seeds] if keys else []
    return {
        key: [UNSET_LABEL if draw[key] is None else label_value(draw[key]) for draw in draws]
        for key in keys
    }


def _measure_run(
    requested: list[Any], window: WindowLike, log: Log, *, is_screening: bool
) -> pl.DataFrame:
    # A built-in metric goes by name, because its copy on a worker is another object.
    requested = [
        metric.name if isinstance(metric, Metric) and metric.name in BUILTIN_METRICS else metric
        for metric in requested
    ]
    defaults = ["fallback_share"] if is_screening else list(DEFAULT_METRICS)
    if not is_screening and log.items["price"].is_not_null().any():
        defaults += DEFAULT_PRICED_METRICS
        details = log.manifest.details
        if "fit" in details:
            defaults.remove("conversion")  # every visit of a history has a purchase
            if not details["real_margins"]:
                defaults.remove("margin")  # an assumed margin is not a result
    names = [*requested, *compute.get_default_metrics(log, defaults)]
    return compute.metrics(log, names, window=window)


def _compute_offline_scores(
    design: ComparisonDesign, configs: Sequence[RunConfig]
) -> list[OfflineScore]:
    """Score the first market's strategies on its real history, if it is a fitted market."""
    if not configs[0].scenario.fitted:
        return []
    scores = []
    for index, condition in enumerate(design.conditions):
        if condition.market == design.conditions[0].market and condition.role is not Role.REFERENCE:
            try:
                ndcg, reason = call_isolated(_score_offline, configs[index])
            except RunError as error:
                ndcg, reason = None, f"it failed offline: {error}"
            scores.append(OfflineScore(index, condition.strategy, ndcg, reason))
    return scores


def _score_offline(config: RunConfig) -> tuple[float | None, str | None]:
    scores = offline(config.scenario, [config.schedules[None]], k=config.scenario.site.slate)
    return scores["ndcg"][0], scores["reason"][0]
