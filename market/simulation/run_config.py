"""All inputs of a run except its seed, validated before anything is sampled or written."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from market.config.ineffective_keys import reject_ineffective_keys
from market.config.loading import ScenarioLike, get_scenario_label, load_scenario
from market.config.memory import MemoryEstimate
from market.config.overrides import reject_unused_overrides, split_overrides
from market.config.schema import Scenario
from market.simulation.serving import StrategyRunner
from strategies import registry
from strategies._utils.errors import InputError, make_unknown_name_error, prefix_errors
from strategies._utils.plugins import METRICS, is_code_reference
from strategies.session import Placement
from strategies.spec import Schedule, ServingOptions, StrategyDefaults


@attrs.frozen
class RunConfig:
    """A scenario and the strategies that serve it.

    Attributes:
        scenario: The scenario, with the overrides applied.
        schedules: The schedule of each arm, or one under the key None if the site has no arms.
    """

    scenario: Scenario
    schedules: dict[str | None, Schedule]

    def create_runners(self) -> dict[str | None, list[StrategyRunner]]:
        """Construct new strategies for one run: a runner for each stage, by arm."""
        return {
            arm: create_runners(self.scenario, schedule) for arm, schedule in self.schedules.items()
        }

    def create_fixed_runners(self) -> dict[Placement, list[StrategyRunner]]:
        """Construct one arm's runners for each placement that `schedules` does not serve."""
        return {
            placement: create_runners(self.scenario, Schedule.of(spec))
            for placement, spec in self.scenario.site.fixed_specs.items()
        }

    def estimate_memory(self, *, log_in_memory: bool = False) -> MemoryEstimate:
        """Estimate one run's peak memory, including its log if `log_in_memory` is true."""
        runner_lists = list(self.create_runners().values())
        runner_lists += list(self.create_fixed_runners().values()) * len(self.schedules)
        last_steps = []  # pairs of a strategy and the last step on which it can serve
        for runners in runner_lists:
            last_step = self.scenario.steps
            for runner in reversed(runners):
                last_steps.append((runner.strategy, last_step))
                if runner.stage.condition == "step":
                    last_step = min(last_step, runner.stage.threshold - 1)
        return MemoryEstimate.from_scenario(self.scenario, last_steps, log_in_memory=log_in_memory)


def build_run_config(
    scenario: ScenarioLike, strategy: Any = None, values: Mapping[str, Any] | None = None
) -> RunConfig:
    """Load and validate a scenario and its strategies.

    Args:
        scenario: A bundled scenario's name, a file's path or a `Scenario`.
        strategy: Replaces the scenario's strategy and arms. A dict replaces the strategies of the
            arms that it names.
        values: Overrides by dotted key, for the scenario or for a strategy's parameters.

    Raises:
        InputError: If a key, an arm, a strategy or the objective is invalid.
    """
    strategy_by_arm = strategy if isinstance(strategy, Mapping) else {None: strategy}
    requested = {
        arm: load_user_code(Schedule.of(arm_strategy))
        for arm, arm_strategy in strategy_by_arm.items()
        if arm_strategy is not None
    }
    unregistered_names = {
        stage.name
        for schedule in requested.values()
        for stage in schedule.stages
        if not stage.is_registered
    }
    overrides = values or {}
    _, parameters = split_overrides(overrides, unregistered_names)
    scenario_overrides = {
        key: value
        for key, value in overrides.items()
        if key.partition(".")[0] not in unregistered_names
    }
    scenario = load_scenario(scenario, scenario_overrides)
    _validate_plugin_references(scenario)

    site = scenario.site
    label = get_scenario_label(scenario)
    if unknown_arms := requested.keys() - {None} - site.arms.keys():
        raise make_unknown_name_error("arm", unknown_arms.pop(), site.arms)
    # The runners are constructed here only to validate their parameters.
    schedules = {}
    for arm in [None] if None in requested or not site.arms else site.arms:
        if arm in requested:
            schedules[arm] = requested[arm].with_parameters(parameters)
            create_runners(scenario, schedules[arm])
        else:
            key = (
                site.get_strategy_key(site.placement)
                if arm is None
                else f"site.arms.{arm}.strategy"
            )
            schedules[arm] = Schedule.of(site.get_strategy_specs()[key])
            with prefix_errors(f"{label}: {key}"):
                create_runners(scenario, schedules[arm])
    for placement, spec in site.fixed_specs.items():
        with prefix_errors(f"{label}: {site.get_strategy_key(placement)}"):
            create_runners(scenario, Schedule.of(spec))
    return RunConfig(scenario, schedules)


def build_final_run_config(
    scenario: ScenarioLike, strategy: Any, values: Mapping[str, Any] | None
) -> RunConfig:
    """Call `build_run_config` for a run whose strategies no script will switch.

    Raises:
        InputError: Also if `values` sets a parameter of a strategy that is not scheduled.
    """
    config = build_run_config(scenario, strategy, values)
    scheduled_names = [
        *list_strategy_names(config.schedules.values(), config.scenario.strategies),
        *config.scenario.site.fixed_strategy_names,
    ]
    reject_unused_overrides(values or {}, scheduled_names)
    reject_ineffective_keys([config.scenario])
    return config


def create_runners(scenario: Scenario, schedule: Schedule) -> list[StrategyRunner]:
    """Construct a runner for each stage of `schedule`, with the defaults of `scenario`.

    Raises:
        InputError: If a stage starts after the last step, or its parameters are invalid.
    """
    for stage in schedule.stages:
        if stage.condition == "step" and stage.threshold > scenario.steps:
            raise InputError(
                f"the switch to {stage.label} at step {stage.threshold} "
                f"comes after the last step, {scenario.steps}"
            )
    fallback = scenario.site.fallback
    return [StrategyRunner(stage, scenario.strategies, fallback) for stage in schedule.stages]


def load_user_code(schedule: Schedule) -> Schedule:
    """Import each `file.py:Class` once, so that every run, on any machine, uses the same code."""
    return Schedule(tuple(map(registry.load_stage, schedule.stages)))


def list_strategy_names(schedules: Iterable[Schedule], defaults: StrategyDefaults) -> list[str]:
    """Return the names of the strategies in `schedules`, and of those that they are built from."""
    names = []
    for schedule in schedules:
        for stage in schedule.stages:
            names += [stage.name, *registry.list_component_names(stage, defaults)]
    return names


def _validate_plugin_references(scenario: Scenario) -> None:
    """Validate the scenario's default strategy parameters, and its objective."""
    label = get_scenario_label(scenario)
    for name, defaults in scenario.strategies.items():
        with prefix_errors(f"{label}: strategies.{name}"):
            factory = registry.STRATEGIES.load(name)
            _, parameters = ServingOptions.split_parameters(defaults)
            registry.resolve_parameters(factory, parameters)
    # A code reference is imported only when it is passed to a study as an argument.
    if not is_code_reference(scenario.objective):
        with prefix_errors(f"{label}: objective"):
            METRICS.get_entry_point(scenario.objective)
