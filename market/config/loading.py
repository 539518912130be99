"""Loading of scenarios from TOML files, by path or by installed name."""

import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from market.config.overrides import apply_overrides, set_dotted_keys, split_overrides
from market.config.schema import Scenario
from market.config.serialization import from_table, load_fitted_parameters
from strategies._utils.errors import InputError, prefix_errors
from strategies._utils.plugins import EntryPointGroup

ScenarioLike = Scenario | str | Path

# The entry point NAME refers to the package that contains `NAME.toml`.
SCENARIOS = EntryPointGroup("recmarket.scenarios", "scenario")
MAX_FILE_BYTES = 1_000_000


def load_scenario(scenario: ScenarioLike, values: Mapping[str, Any] | None = None) -> Scenario:
    """Load and validate a scenario.

    Args:
        scenario: An installed name, the path of a TOML file, or a `Scenario`.
        values: Overrides by dotted key, such as `{"consumers.count": 2000}`. Defaults that depend
            on other keys are resolved after these are applied.

    Raises:
        InputError: If the file cannot be read, or a key or value is invalid.
    """
    values = values or {}
    if not isinstance(scenario, Scenario):
        path = find_scenario_file(scenario)
        text = scenario_text(path)
        with prefix_errors(scenario):
            try:
                table = tomllib.loads(text)
            except (ValueError, RecursionError) as error:
                raise InputError(f"the file is not valid TOML: {error}") from None
            table = {"name": path.stem} | table
            try:
                scenario = from_table(table, path.absolute())
            except InputError:
                # The overrides may supply a key that the file lacks, or replace an invalid one.
                applied = split_overrides(values)[0]
                set_dotted_keys(table, applied)
                scenario = from_table(table, path.absolute())
                values = {key: value for key, value in values.items() if key not in applied}
    with prefix_errors(get_scenario_label(scenario)):
        scenario = load_fitted_parameters(scenario)  # validates one that was built in Python
        return apply_overrides(scenario, values)


def scenarios() -> dict[str, str]:
    """Return the description of each installed scenario, by name."""
    descriptions = dict.fromkeys(SCENARIOS.list_names(), "(cannot be read)")
    for name in descriptions:
        with suppress(InputError, tomllib.TOMLDecodeError):
            descriptions[name] = str(tomllib.loads(scenario_text(name)).get("description", ""))
    return descriptions


def scenario_text(scenario: str | Path) -> str:
    """Return the TOML text of an installed scenario, or of a file.

    Raises:
        InputError: If the file is unreadable, too large or not UTF-8.
    """
    path = find_scenario_file(scenario)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path}: a scenario file can be at most {MAX_FILE_BYTES:,} bytes")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None


def find_scenario_file(scenario: str | Path) -> Path:
    """Resolve a name or a path to a file. An installed name takes precedence over a file name."""
    if isinstance(scenario, Path):
        return scenario
    if isinstance(scenario, str) and scenario not in SCENARIOS.list_names():
        with suppress(OSError):
            if scenario.lower().endswith(".toml") or "/" in scenario or Path(scenario).is_file():
                return Path(scenario)
    return Path(SCENARIOS.load(scenario).__path__[0], f"{scenario}.toml")


def get_scenario_label(scenario: Scenario) -> str:
    """Return the scenario's name in messages: its file name, if it has one."""
    return Path(scenario.source).name if scenario.source else scenario.name
