"""Expanding strategies and varied values into a study's conditions and their run configurations.

A varied scenario key makes several markets. A varied parameter or placeholder makes several
candidates of the strategies that have it. Every candidate runs in every market.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, product
from typing import Any

import attrs
import numpy as np

from market.config.overrides import split_overrides
from market.config.schema import Scenario
from market.experiments.assumptions import is_number
from market.experiments.comparison.design import NO_SLATE_LABEL, NO_SLATE_STRATEGY, Condition
from market.experiments.runner import build_condition_config, validate_overrides
from market.simulation.provenance import get_simple_parameters
from market.simulation.run_config import RunConfig, list_strategy_names, load_user_code
from strategies._utils.errors import InputError, truncate_repr
from strategies.basic import NoSlate
from strategies.spec import Schedule, format_value, get_strategy_names

MAX_CONDITIONS = 2000
Sweeps = Mapping[str, Iterable[Any]]  # the values of each varied key

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_MEMORY_ADDRESS = re.compile(r" at 0x\w+")
_FIXED_KEYS = ("objective", "name", "description", "site.strategy", "sensitivity")


@attrs.frozen
class _Candidate:
    """A strategy with its varied values filled in. `Condition` documents the shared fields.

    Attributes:
        overrides: The varied parameters of the strategies that it is built from, by dotted key.
    """

    label: str
    family: str
    schedule: Schedule
    values: dict[str, Any] = attrs.field(factory=dict)
    overrides: dict[str, Any] = attrs.field(factory=dict)
    is_reference: bool = False

    @property
    def spec(self) -> str:
        """The schedule as text, which is `none` however that strategy was given."""
        strategies = (stage.strategy for stage in self.schedule.stages)
        if all(strategy is NoSlate or type(strategy) is NoSlate for strategy in strategies):
            return NO_SLATE_STRATEGY
        return str(self.schedule)


def build_conditions(
    scenario: Scenario,
    strategies: Mapping[str | int, Any],
    vary: Sweeps,
    overrides: Mapping[str, Any],
    *,
    add_reference: bool,
) -> list[tuple[Condition, RunConfig]]:
    """Return every condition of a study with its validated configuration.

    Args:
        scenario: The market before any override.
        strategies: The strategies by label, or by index where the spec serves as the label.
        vary: The values of each varied scenario key, parameter or placeholder.
        overrides: Dotted keys that apply to every condition.
        add_reference: Give every market a condition with no slate on any page.
    """
    sweeps = {key: _validate_sweep(key, values) for key, values in vary.items()}
    combination_count = math.prod(map(len, sweeps.values())) * len(strategies)
    if combination_count > MAX_CONDITIONS:
        raise InputError(
            f"a study can have at most {MAX_CONDITIONS:,} combinations of strategy and varied "
            f"values, got {combination_count:,}"
        )
    if conflicts := sweeps.keys() & overrides.keys():
        raise InputError(f"{conflicts.pop()} is both set and varied")
    candidates = _build_candidates(scenario, strategies, sweeps)
    markets = _build_markets(scenario, candidates, sweeps, overrides)
    builder = _ConditionBuilder(scenario, overrides, sweeps)
    references = builder.build_references(candidates, markets) if add_reference else []
    return [
        builder.build_condition(candidate, market)
        for market in markets
        for candidate in candidates + references
    ]


def label_value(value: Any) -> str | float:
    """Convert the value of a key to a table cell: a number, or else text."""
    if is_number(value):
        return value
    text = format_value(value)
    if isinstance(value, dict | list | tuple) or not _MEMORY_ADDRESS.search(text):
        return _MEMORY_ADDRESS.sub("", text)
    name = getattr(value, "__name__", type(value).__name__)
    parameters = get_simple_parameters(value).items()
    arguments = ", ".join(f"{key}={format_value(argument)}" for key, argument in parameters)
    return f"{name}({arguments})" if arguments else name


@attrs.frozen
class _ConditionBuilder:
    scenario: Scenario
    overrides: Mapping[str, Any]
    sweeps: Sweeps

    def build_condition(
        self, candidate: _Candidate, market: dict[str, Any]
    ) -> tuple[Condition, RunConfig]:
        condition = Condition(
            strategy=candidate.label,
            family=candidate.family,
            market=_format_assignments(market, self.sweeps),
            values=_label_values(market | candidate.values, self.sweeps),
            is_reference=candidate.is_reference,
            spec=candidate.spec,
        )
        overrides = {**self.overrides, **market, **candidate.overrides}
        config = build_condition_config(self.scenario, candidate.schedule, overrides)
        if candidate.is_reference and (keys := _list_other_slate_keys(config)):
            overrides |= dict.fromkeys(keys, NO_SLATE_STRATEGY)
            config = build_condition_config(self.scenario, candidate.schedule, overrides)
        return condition, config

    def build_references(
        self, candidates: list[_Candidate], markets: list[dict[str, Any]]
    ) -> list[_Candidate]:
        """Return the no-slate reference, unless the user's own `none` shows nothing on any page."""
        label = NO_SLATE_STRATEGY
        for candidate in candidates:
            if candidate.spec == NO_SLATE_STRATEGY:
                configs = (self.build_condition(candidate, market)[1] for market in markets)
                if not any(map(_list_other_slate_keys, configs)):
                    return []
                label = NO_SLATE_LABEL
        if any(candidate.label == label for candidate in candidates):
            label = f"{NO_SLATE_LABEL} on any page"
        return [_Candidate(label, label, Schedule.of(NO_SLATE_STRATEGY), is_reference=True)]


def _list_other_slate_keys(config: RunConfig) -> list[str]:
    """Return the keys of the other pages' strategies, which the no-slate reference turns off.

    A study of product pages or of the cart turns off only that placement.
    """
    site = config.scenario.site
    return [
        site.get_strategy_key(placement)
        for placement, spec in site.fixed_specs.items()
        if site.placement == "home" and spec != NO_SLATE_STRATEGY
    ]


def _validate_sweep(key: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"give the values of {key} as a list, not {truncate_repr(values)}")
    sweep = [
        value.item() if isinstance(value, np.generic) else value
        for value in islice(values, MAX_CONDITIONS + 1)
    ]
    if not sweep or len(set(map(format_value, sweep))) < len(sweep):
        raise InputError(
            f"{key} needs one or more values, all different, got {truncate_repr(sweep)}"
        )
    return sweep


def _build_candidates(
    scenario: Scenario, strategies: Mapping[str | int, Any], sweeps: dict[str, list[Any]]
) -> list[_Candidate]:
    candidates: dict[str, _Candidate] = {}
    for name, strategy in strategies.items():
        for candidate in _expand_strategy(scenario, name, strategy, sweeps):
            if candidate.label in candidates:
                raise InputError(
                    f"{candidate.label} is in the study twice; "
                    "from Python, name strategies with a dict"
                )
            candidates[candidate.label] = candidate
    return list(candidates.values())


def _expand_strategy(
    scenario: Scenario, name: str | int, strategy: Any, sweeps: dict[str, list[Any]]
) -> Iterator[_Candidate]:
    """Yield a candidate for each combination of the strategy's placeholders and parameters."""
    placeholders = _PLACEHOLDER.findall(strategy) if isinstance(strategy, str) else []
    if missing := set(placeholders) - sweeps.keys():
        raise InputError(f"{strategy} has a placeholder, so vary it: --vary {missing.pop()}=...")
    for substitutions in _expand_grid({key: sweeps[key] for key in placeholders}):
        spec = strategy
        for key, value in substitutions.items():
            spec = spec.replace(f"{{{key}}}", format_value(value))
        schedule = load_user_code(Schedule.of(spec))
        stage_names = get_strategy_names([schedule])
        names = list_strategy_names([schedule], scenario.strategies)  # with any base or component
        keys = [key for key in sweeps if "." in key and key.split(".")[0] in names]
        for parameters in _expand_grid({key: sweeps[key] for key in keys}):
            variant = schedule.with_parameters(split_overrides(parameters, names)[1])
            values = substitutions | parameters
            overrides = {
                key: value
                for key, value in parameters.items()
                if key.split(".")[0] not in stage_names
            }
            if isinstance(name, str):
                family = name
                label = _append_assignments(name, values, sweeps)
            else:
                family = strategy if placeholders else str(schedule)
                label = _append_assignments(str(variant), overrides, sweeps)
            yield _Candidate(label, family, variant, values, overrides)


def _build_markets(
    scenario: Scenario,
    candidates: list[_Candidate],
    sweeps: dict[str, list[Any]],
    overrides: Mapping[str, Any],
) -> list[dict[str, Any]]:
    """Return the overrides of each market: every combination of the varied scenario keys."""
    schedules = [candidate.schedule for candidate in candidates]
    strategy_keys = {key for candidate in candidates for key in candidate.values}
    other_sweeps = {key: values for key, values in sweeps.items() if key not in strategy_keys}
    for key in _FIXED_KEYS:
        if key in other_sweeps or (key == "site.strategy" and key in overrides):
            raise InputError(f"a study cannot change {key}")
    validate_overrides([*overrides, *other_sweeps], scenario, schedules)
    return _expand_grid(other_sweeps)


def _expand_grid(sweeps: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(sweeps, values, strict=True)) for values in product(*sweeps.values())]


def _format_assignments(values: Mapping[str, Any], sweeps: Sweeps) -> str:
    return ", ".join(f"{key}={label}" for key, label in _label_values(values, sweeps).items())


def _append_assignments(label: str, values: Mapping[str, Any], sweeps: Sweeps) -> str:
    return f"{label},{_format_assignments(values, sweeps)}" if values else label


def _label_values(values: Mapping[str, Any], sweeps: Sweeps) -> dict[str, str | float]:
    """Convert varied values to table cells. Objects with equal labels are numbered."""
    labels = {key: label_value(value) for key, value in values.items()}
    for key, value in values.items():
        if not isinstance(value, str | int | float):
            ids = [id(option) for option in sweeps[key] if label_value(option) == labels[key]]
            if len(ids) > 1:
                labels[key] = f"{labels[key]} #{ids.index(id(value)) + 1}"
    return labels
