"""Drawing each seed's values of the uncertain keys, for a probabilistic sensitivity analysis."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache, reduce
from pathlib import Path
from typing import Any, get_args, get_type_hints

import attrs
import scipy

from market.config.overrides import apply_overrides, split_overrides
from market.config.schema import Scenario
from market.config.serialization import to_table
from market.experiments.assumptions import Assumption, is_number, is_overlapping, to_scenario_key
from market.experiments.execution.job import simulate_run
from market.experiments.runner import list_strategies_in_use
from market.log.reader import Log
from market.simulation.run_config import RunConfig, build_run_config
from strategies._utils.arrays import Floats
from strategies._utils.errors import InputError, prefix_errors, truncate_repr
from strategies._utils.validation import Range
from strategies.registry import STRATEGIES
from strategies.spec import ServingOptions

# Each block of seeds has its own scrambling, so that a large seed needs no long sequence.
SEEDS_PER_BLOCK = 1024
# These define what a study compares and measures, which must be the same on every seed.
_FIXED_KEYS = (
    *("objective", "name", "description", "sensitivity", "steps"),
    *("site.strategy", "site.arms", "site.placement"),
    *("site.product.strategy", "site.cart.strategy"),
)
_EXTREME_QUANTILES = (1e-6, 1 - 1e-6)


def select_drawn_keys(configs: Sequence[RunConfig], held_keys: Collection[str]) -> list[str]:
    """Return the keys of `[sensitivity]` that a study draws, after validating their values.

    Args:
        configs: The configuration of each condition.
        held_keys: The keys that the user sets or varies.

    Raises:
        InputError: If an entry of the table is invalid.
    """
    scenario = configs[0].scenario
    in_use = list_strategies_in_use(scenario, [config.schedules[None] for config in configs])
    table = to_table(scenario)
    keys = []
    for key in scenario.sensitivity:
        _, parameters = split_overrides({key: None})
        if any(is_overlapping(key, held) for held in held_keys) or parameters.keys() - in_use:
            continue
        if any(is_overlapping(key, fixed) for fixed in _FIXED_KEYS):
            raise InputError(f"a study cannot draw {key}, which must be the same on every seed")
        assumption = Assumption.from_table(table, key)
        extremes = (_get_quantile(scenario, assumption, level) for level in _EXTREME_QUANTILES)
        for value in assumption.choices or assumption.bounds or extremes:
            _apply_draw(configs[0], {key: value})
        keys.append(key)
    return keys


def draw_assumptions(scenario: Scenario, keys: Collection[str], seed: int) -> dict[str, Any]:
    """Return the value of each of `keys` on `seed`, or None where it stays unset.

    The seed indexes a scrambled Sobol sequence with a dimension for each key of the table. So a
    draw depends neither on the study's other seeds nor on which other keys are held.
    """
    block, index = divmod(seed, SEEDS_PER_BLOCK)
    levels = _generate_sobol_block(len(scenario.sensitivity), block)[index]
    table = to_table(scenario)
    return {
        key: _get_quantile(scenario, Assumption.from_table(table, key), float(level))
        for key, level in zip(scenario.sensitivity, levels, strict=True)
        if key in keys
    }


def simulate_draw(
    sensitivity: dict[str, Any], keys: list[str], config: RunConfig, seed: int, directory: Path
) -> Log:
    """Run `config` with the seed's draw of `keys`, and write the log to `directory`.

    The table `sensitivity` is an argument so that it is part of the run's identity in the cache.
    """
    draw = draw_assumptions(config.scenario.replace_fields(sensitivity=sensitivity), keys, seed)
    with prefix_errors(f"the assumptions drawn for seed {seed}"):
        config = _apply_draw(config, draw)
    return simulate_run(config, seed, directory)


def _apply_draw(config: RunConfig, draw: dict[str, Any]) -> RunConfig:
    # A strategy's parameter becomes the scenario's default, so a value in its spec is held.
    overrides = {to_scenario_key(key): value for key, value in draw.items() if value is not None}
    return build_run_config(config.scenario, config.schedules[None], overrides)


@cache
def _generate_sobol_block(dimension_count: int, block: int) -> Floats:
    return scipy.stats.qmc.Sobol(dimension_count, rng=block).random(SEEDS_PER_BLOCK)


def _get_quantile(scenario: Scenario, assumption: Assumption, level: float) -> Any:
    """Return the quantile of the assumption's distribution at `level`, which is in [0, 1)."""
    if assumption.choices:
        return assumption.choices[int(level * len(assumption.choices))]
    if assumption.bounds and assumption.stated is None:  # its table may not exist yet
        scenario = apply_overrides(scenario, {assumption.key: assumption.bounds[0]})
    annotations = list(_flatten_annotation(_find_annotation(scenario, assumption.key)))
    examples = assumption.bounds or [assumption.stated]
    is_integer = float not in annotations and all(isinstance(value, int) for value in examples)
    if assumption.bounds:
        low, high = assumption.bounds
        return low + int(level * (high - low + 1)) if is_integer else low + level * (high - low)

    mean = assumption.stated
    error = assumption.error
    if not is_number(mean):
        raise InputError(
            f"{assumption.key} has an error, so the scenario must set it to a number, "
            f"not {truncate_repr(mean)}"
        )
    if not error:
        return mean
    valid = next((part for part in annotations if isinstance(part, Range)), Range(-math.inf))
    limits = (valid.low - mean) / error, (valid.high - mean) / error
    value = float(scipy.stats.truncnorm.ppf(level, *limits, loc=mean, scale=error))
    return round(value) if is_integer else value


def _find_annotation(scenario: Scenario, key: str) -> Any:
    """Return the type annotation of a dotted key, or None if it has none."""

    def get_child(parent: Any, name: str) -> Any:
        return parent.get(name) if isinstance(parent, dict) else getattr(parent, name, None)

    *path, name = to_scenario_key(key).split(".")
    if path[:-1] != ["strategies"]:
        owner: Any = type(reduce(get_child, path, scenario))
    elif name in attrs.fields_dict(ServingOptions):
        owner = ServingOptions
    else:
        owner = STRATEGIES.load(path[-1])
    if attrs.has(owner):
        return getattr(attrs.fields_dict(owner).get(name), "type", None)
    with suppress(NameError):  # the type hints of a user's class need not resolve at run time
        return get_type_hints(owner.__init__, include_extras=True).get(name)
    return None


def _flatten_annotation(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _flatten_annotation(argument)
