"""The one procedure behind every experiment: run, measure, analyze and save."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs

from market.config.ineffective_keys import reject_ineffective_keys
from market.config.overrides import reject_unused_overrides
from market.config.schema import Scenario
from market.config.serialization import to_table
from market.experiments.execution.dispatch import RunDispatcher, resolve_seeds
from market.experiments.execution.job import Measure, Simulate, simulate_run
from market.experiments.result import (
    DesignT,
    Experiment,
    ExperimentMetadata,
    ExperimentResult,
    get_result,
)
from market.experiments.storage import identify_scenario_file, lock_directory, save_result
from market.measures.base import Metric
from market.measures.registry import find_metric
from market.simulation.provenance import get_fitted_market_details, get_versions, to_json_compatible
from market.simulation.run_config import RunConfig, build_run_config, list_strategy_names
from strategies._utils.errors import InputError, prefix_errors
from strategies._utils.plugins import is_code_reference
from strategies.spec import Schedule

ExperimentT = TypeVar("ExperimentT", bound=Experiment[Any])

_ROUTING_KEYS = {
    f"site.{name}"
    for name in ("strategy", "arms", "history", "separate_from", "interleaved", "switchback")
}


@attrs.frozen(kw_only=True)
class RunOptions:
    """The options that every experiment takes. `market.compare` documents them."""

    seeds: int | Iterable[int] = 20
    jobs: int | None = None
    scheduler: str | None = None
    fresh: bool = False
    resume: bool = False
    out: str | Path | None = None


def run_experiment(
    scenario: Scenario,
    design: DesignT,
    configs: Sequence[RunConfig],
    options: RunOptions,
    *,
    measure: Measure,
    analyze: Callable[[ExperimentResult[DesignT]], ExperimentT],
    simulate: Simulate = simulate_run,
    keep_temporary_logs: bool = False,
) -> ExperimentT:
    """Run every condition on every seed, and save and return the analyzed result.

    Args:
        scenario: The market that the result's metadata describes.
        design: The description of the conditions.
        configs: The run configuration of each condition.
        options: The seeds, the workers and the output directory.
        measure: Reduces one run's log to its rows of `ExperimentResult.values`, on a worker.
        analyze: Builds the public object from the result.
        simulate: Writes the log of one configuration and seed, on a worker.
        keep_temporary_logs: Without `options.out`, keep the logs for as long as the result.
    """
    reject_ineffective_keys([config.scenario for config in configs])
    seeds = resolve_seeds(options.seeds)
    dispatcher = RunDispatcher(
        configs, seeds, options.jobs, options.scheduler, options.fresh, options.resume, simulate
    )
    with lock_directory(options.out, design.definition_file) as (directory, temporary_directory):
        finished = dispatcher.run(measure, directory)
        result = ExperimentResult(
            name=scenario.name,
            design=design,
            seeds=seeds,
            runs=finished.runs,
            values=finished.values,
            metadata=_build_metadata(scenario),
            directory=directory if options.out or keep_temporary_logs else None,
            reused_count=finished.reused_count,
            temporary_directory=temporary_directory if keep_temporary_logs else None,
        )
        experiment = analyze(result)
        save_result(get_result(experiment), experiment.summary, directory)
    return experiment


def build_condition_config(
    scenario: Scenario, schedule: Schedule, overrides: Mapping[str, Any]
) -> RunConfig:
    """Build one condition's configuration, without the overrides of strategies that it lacks."""
    prefixes = {*attrs.fields_dict(Scenario), *list_strategies_in_use(scenario, [schedule])}
    relevant = {key: value for key, value in overrides.items() if key.split(".")[0] in prefixes}
    return build_run_config(scenario, schedule, relevant)


def list_strategies_in_use(scenario: Scenario, schedules: Iterable[Schedule]) -> list[str]:
    """Return the names of the strategies in `schedules` and on the site's other pages."""
    return [
        *list_strategy_names(schedules, scenario.strategies),
        *scenario.site.fixed_strategy_names,
    ]


def validate_overrides(
    keys: Iterable[str], scenario: Scenario, schedules: Iterable[Schedule]
) -> None:
    """Raise `InputError` if a key sets a parameter of a strategy that no condition uses."""
    reject_unused_overrides(keys, list_strategies_in_use(scenario, schedules))


def reject_routing_overrides(keys: Iterable[str]) -> None:
    """Raise `InputError` if a key says who serves the home page, which the experiment decides."""
    for key in keys:
        if ".".join(key.split(".")[:2]) in _ROUTING_KEYS:
            raise InputError(
                f"{key} would change nothing: this experiment sets the site's strategies and arms"
            )


def resolve_objective(scenario: Scenario, objective: Any, metrics: Iterable[Metric] = ()) -> Metric:
    """Return the metric that `objective` names, or by default the scenario's.

    Args:
        scenario: Its objective must be a registered name, since a scenario file never runs code.
        objective: A name, `file.py:function`, a function, or None.
        metrics: Metrics that the user named, which `objective` may refer to.
    """
    with prefix_errors("objective"):
        if objective is None and is_code_reference(scenario.objective):
            raise InputError(
                f"a scenario can name registered metrics only, not {scenario.objective!r}"
            )
        for metric in metrics:
            if metric.name == objective:
                return metric
        return find_metric(objective or scenario.objective)


def _build_metadata(scenario: Scenario) -> ExperimentMetadata:
    scenario_file = identify_scenario_file(Path(scenario.source)) if scenario.source else None
    return ExperimentMetadata(
        scenario=to_json_compatible(to_table(scenario)),
        versions=get_versions(),
        scenario_file=scenario_file,
        **get_fitted_market_details(scenario),
    )
