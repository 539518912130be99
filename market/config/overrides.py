"""Overrides by dotted key, as in `--set consumers.count=2000` and `--set user-cf.neighbors=15`."""

import tomllib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import attrs

from market.config.schema import Scenario
from market.config.serialization import (
    TomlTable,
    from_table,
    get_object_parameters,
    get_table_keys,
    replace_object_parameter,
    to_table,
)
from market.model.choice.logit import LogitChoice
from strategies._utils.errors import (
    InputError,
    make_unknown_name_error,
    prefix_errors,
    truncate_repr,
)
from strategies._utils.plugins import is_code_reference
from strategies.registry import STRATEGIES
from strategies.spec import MAX_SPEC_LENGTH, Schedule, format_value, parse_value

StrategyParameters = dict[str, dict[str, Any]]  # by strategy name, and then by parameter

_SECTIONS = get_table_keys(Scenario)


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse `KEY=VALUE`. A list or a table is written as in TOML, and a string needs no quotes.

    Raises:
        InputError: If `text` is malformed or too long.
    """
    key, _, value = (part.strip() for part in text.partition("="))
    if not key or not value or len(text) > MAX_SPEC_LENGTH:
        raise InputError(f"write a setting as KEY=VALUE, not {truncate_repr(text)}")
    if value[0] not in "[{\"'":
        return key, parse_value(value)
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except (ValueError, RecursionError):
        raise InputError(
            f"{key}: {truncate_repr(value)} is not a TOML list, table or string"
        ) from None


def split_overrides(
    overrides: Mapping[str, Any], strategy_names: Collection[str] = ()
) -> tuple[dict[str, Any], StrategyParameters]:
    """Split `overrides` into scenario keys and strategy parameters.

    Args:
        overrides: Values by dotted key.
        strategy_names: Names to accept besides those of the registered strategies.

    Raises:
        InputError: If a key starts with neither a scenario key nor a strategy's name.
    """
    scenario_overrides: dict[str, Any] = {}
    parameters: StrategyParameters = defaultdict(dict)
    for key, value in overrides.items():
        prefix, _, parameter = key.partition(".")
        if prefix in _SECTIONS:
            scenario_overrides[key] = value
        elif parameter and (prefix in strategy_names or prefix in STRATEGIES.list_names()):
            parameters[prefix][parameter] = value
        elif is_code_reference(key):
            raise InputError(f"write {key} without its file, as {key.rpartition(':')[2]}")
        else:
            names = {*strategy_names, *STRATEGIES.list_names()} if parameter else ()
            raise make_unknown_name_error("key", prefix, [*_SECTIONS, *names])
    return scenario_overrides, dict(parameters)


def reject_unused_overrides(keys: Iterable[str], strategy_names: Collection[str]) -> None:
    """Raise `InputError` if a key is a parameter of a strategy that is not in `strategy_names`."""
    for key in keys:
        _, parameters = split_overrides({key: None}, strategy_names)
        if unused := parameters.keys() - strategy_names:
            raise InputError(f"{key} would change nothing: no strategy here is {unused.pop()}")


def apply_overrides(scenario: Scenario, overrides: Mapping[str, Any]) -> Scenario:
    """Return a validated copy of `scenario` with `overrides`, which are values by dotted key.

    The defaults of `scenario.unset_keys` are resolved again, for the overridden scenario.
    """
    if not overrides:
        return scenario
    scenario_overrides, parameters = split_overrides(overrides)
    table = _make_editable_table(scenario)
    set_dotted_keys(table, scenario_overrides)
    loaded_tastes = [scenario.taste, scenario_overrides.get("taste")]
    original = scenario
    scenario = from_table(table, scenario.source, loaded_tastes)
    if original.fitted:
        _reject_lost_calibration(original, scenario, scenario_overrides)

    # The round trip has validated the table, so its structure can now be relied on.
    table = _make_editable_table(scenario)
    for name, values in parameters.items():
        table["strategies"][name] = table["strategies"].get(name, {}) | values
    site = table["site"]
    for section in site, *site["arms"].values(), site.get("product", {}), site.get("cart", {}):
        if "strategy" in section:
            section["strategy"] = _remove_overridden_parameters(section["strategy"], parameters)
    return from_table(table, scenario.source, [scenario.taste])


def set_dotted_keys(table: TomlTable, values: Mapping[str, Any]) -> None:
    """Set `values`, by dotted key, in a scenario's table. Their order does not matter."""

    def get_sort_key(key: str) -> tuple[bool, int, bool]:
        # A table or its kind precedes its keys, which it would otherwise replace. The flag that
        # removes a dynamic follows them, since they would create it again.
        return isinstance(values[key], bool), key.count("."), not key.endswith(".kind")

    for key in sorted(values, key=get_sort_key):
        with prefix_errors(key):
            _set_key(table, key.split("."), values[key])


def _set_key(table: TomlTable, path: list[str], value: Any) -> None:
    """Set the key at `path` in a scenario's table, and create any missing sections.

    A new `kind` clears the other keys of its section. A user-defined object is reconstructed with
    the new parameter. False removes a dynamic, and True keeps it.

    Raises:
        InputError: If `path` passes through a value that has no keys, or a boolean is given for a
            dynamic that the scenario lacks.
    """
    *sections, key = path
    for depth, section in enumerate(sections, start=1):
        child = table.setdefault(section, {})
        if depth == len(sections) and get_object_parameters(child):
            table[section] = replace_object_parameter(child, key, value)
            return
        if not isinstance(child, dict):
            raise InputError(f"{section} has no keys that can be set")
        table = child
    if sections == ["dynamics"] and isinstance(value, bool):
        if key not in table:
            raise InputError(
                f"{format_value(value)} applies only to a dynamic that the scenario has; "
                f"it has {', '.join(table) or 'none'}"
            )
        if not value:
            del table[key]
        return
    if key == "kind" and table.get("kind", value) != value:
        table.clear()
    table[key] = to_table(value)


def _reject_lost_calibration(
    original: Scenario, scenario: Scenario, overrides: Mapping[str, Any]
) -> None:
    """Raise `InputError` if `overrides` reset what a fit calibrated in `original` to a default."""
    if not scenario.fitted:
        raise InputError("taste cannot be replaced: the market's other keys were fitted with it")
    default_taste = LogitChoice().taste
    for key, choice in scenario.choices.items():
        original_choice = original.choices.get(key, original.consumers.choice)
        if not (isinstance(choice, LogitChoice) and isinstance(original_choice, LogitChoice)):
            continue
        table = overrides.get(key)
        is_stated = f"{key}.taste" in overrides or (isinstance(table, Mapping) and "taste" in table)
        if choice.taste == default_taste != original_choice.taste and not is_stated:
            raise InputError(
                f"{key} would lose its fitted keys, such as taste = {original_choice.taste:g}; "
                "override single keys of consumers.choice, or state taste too"
            )


def _make_editable_table(scenario: Scenario) -> TomlTable:
    """Return the scenario's table without the keys that were left to their defaults."""
    table: TomlTable = to_table(scenario)
    for key in scenario.unset_keys:
        section, _, name = key.rpartition(".")
        del (table[section] if section else table)[name]
    return table


def _remove_overridden_parameters(spec: str, overrides: StrategyParameters) -> str:
    """Remove the parameters in `overrides` from `spec`, where they would take precedence."""
    stages = []
    for stage in Schedule.of(spec).stages:
        overridden = overrides.get(stage.name, ())
        kept = {name: value for name, value in stage.parameters.items() if name not in overridden}
        stages.append(attrs.evolve(stage, parameters=kept))
    return str(Schedule(tuple(stages)))
