"""The parameters to tune, with the type and the scale of each range."""

import math
from collections.abc import Mapping
from typing import Any

import attrs

from market.config.overrides import split_overrides
from market.config.schema import Scenario
from market.simulation.run_config import create_runners
from market.simulation.serving import StrategyRunner
from strategies._utils.errors import InputError, prefix_errors, truncate_repr
from strategies._utils.validation import validate_value
from strategies.spec import Schedule, get_strategy_names

MAX_LINEAR_RATIO = 10  # a positive range whose bounds have a larger ratio is logarithmic
SIGNIFICANT_DIGITS = 3

Setting = dict[str, float]  # a value for each tuned parameter, by dotted key


@attrs.frozen
class ParameterRange:
    """The values that one parameter may take.

    Attributes:
        key: The dotted key, such as `user-cf.neighbors`.
        low: The least value.
        high: The greatest value.
        is_integer: Whether it takes integers only.
    """

    key: str
    low: float
    high: float
    is_integer: bool

    @property
    def is_logarithmic(self) -> bool:
        return self.low > 0 and self.high > MAX_LINEAR_RATIO * self.low

    def round_value(self, value: float) -> float:
        """Round a sampled value, so that the spec that is run is short enough to paste."""
        if self.is_integer:
            return round(value)
        scale = value if self.is_logarithmic else self.high - self.low
        decimals = SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(scale))
        return min(max(round(value, decimals), self.low), self.high)

    def normalize_value(self, value: float) -> float:
        """Map `value` to the range's scale, on which `low` is 0 and `high` is 1."""
        if self.is_logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def build_ranges(
    scenario: Scenario, schedule: Schedule, bounds: Mapping[str, Any], overrides: Mapping[str, Any]
) -> list[ParameterRange]:
    """Validate the bounds of each parameter against the strategy, and infer its type.

    Args:
        scenario: Provides the default parameters.
        schedule: The strategy to tune.
        bounds: The least and the greatest value, by dotted key or by the first stage's parameter.
        overrides: The keys that the user sets, which would take precedence over a tuned value.
    """
    if not isinstance(bounds, Mapping) or not bounds:
        raise InputError(
            "parameters must map one or more names to (low, high), "
            f"such as {{'neighbors': (5, 100)}}, not {truncate_repr(bounds)}"
        )
    stage_names = get_strategy_names([schedule])
    ranges: dict[str, ParameterRange] = {}
    for name, pair in bounds.items():
        key = name if "." in name else f"{stage_names[0]}.{name}"
        if key.partition(".")[0] not in stage_names:
            raise InputError(
                f"cannot tune {name}: only a parameter that the spec {schedule} can set is tunable"
            )
        if key in ranges or key in overrides:
            raise InputError(f"{key} is tuned, and is also set or tuned elsewhere; keep one")
        with prefix_errors(f"the range of {name}"):
            ranges[key] = _build_range(scenario, schedule, key, pair)
    return list(ranges.values())


def apply_setting(schedule: Schedule, setting: Setting) -> Schedule:
    """Return `schedule` with the parameters of `setting`."""
    _, parameters = split_overrides(setting, get_strategy_names([schedule]))
    return schedule.with_parameters(parameters)


def _build_range(scenario: Scenario, schedule: Schedule, key: str, pair: Any) -> ParameterRange:
    numbers = validate_value("the bounds", pair, tuple[int | float, ...])
    if len(numbers) != 2 or numbers[0] >= numbers[1]:
        raise InputError(f"expected two bounds with low < high, got {truncate_repr(pair)}")
    # A runner converts a parameter to its annotated type, so `weight=0:1` gives floats. Without an
    # annotation, a float as the default or as a bound does.
    stage_name, _, parameter = key.partition(".")
    variants = [schedule, *(apply_setting(schedule, {key: number}) for number in numbers)]
    has_floats = any(
        isinstance(_get_parameter(runner, parameter), float)
        for variant in variants
        for runner in create_runners(scenario, variant)
        if runner.stage.name == stage_name
    )
    low, high = map(float, numbers)
    return ParameterRange(key, low, high, is_integer=not has_floats)


def _get_parameter(runner: StrategyRunner, name: str) -> Any:
    """Return a parameter's value after conversion, which an attrs class does in its fields."""
    value = runner.parameters.get(name)
    return getattr(runner.strategy, name, value) if attrs.has(type(runner.strategy)) else value
