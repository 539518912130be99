"""Strategy specs, such as `item-cf+user-cf,neighbors=50@30`, and the schedules that they denote."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any, Literal, Self, cast, get_args

import attrs

from strategies._utils.errors import (
    InputError,
    make_unknown_name_error,
    prefix_errors,
    truncate_repr,
)
from strategies._utils.plugins import is_code_reference
from strategies._utils.validation import Count, Probability, config_class, validate_value

SwitchCondition = Literal["step", "ratings", "own"]
StrategyDefaults = Mapping[str, Mapping[str, Any]]  # parameters, by strategy name

MAX_SPEC_LENGTH = 10_000
_STAGE_SEPARATOR = re.compile(r"(?<![\d.][eE])\+|\+(?!\d)")  # a plus sign, except as in 1e+3
_CODE_REFERENCE_END = re.compile(r":[^\W\d][\w.]*$")  # as in file.py:Class, unlike a URL
_STRING = r"""(?:"(?:[^"\\]|\\.)*+"|'[^']*+')"""
# A whole value that is quoted or in brackets, in which separators are ordinary characters.
_LITERAL = re.compile(rf"""=\s*+(?:{_STRING}|\[(?:{_STRING}|[^]["'])*+\])(?=\s*+(?:[,+@]|$))""")
_BOOLEANS = {"true": True, "false": False}


@attrs.frozen
class Stage:
    """One strategy of a schedule, and the condition from which it serves.

    Attributes:
        strategy: A registered name, a code reference, a class or an instance.
        parameters: The strategy's parameters and serving options.
        condition: What is compared with `threshold`: the step ("step"), the number of ratings in
            the history ("ratings"), or the visitor's number of ratings ("own").
        threshold: The minimum value at which the stage serves.
        loaded_strategy: The object that `strategy` refers to, once it is imported.
        loaded_base: The stage that the parameter `base` denotes, once its code is imported.
    """

    strategy: Any
    parameters: dict[str, Any] = attrs.field(factory=dict)
    condition: SwitchCondition = "step"
    threshold: int = 1
    loaded_strategy: Any = attrs.field(default=None, eq=False)
    loaded_base: "Stage | None" = attrs.field(default=None, eq=False)

    @property
    def name(self) -> str:
        """The prefix of the strategy's dotted keys, as in `user-cf.neighbors`."""
        if isinstance(self.strategy, str):
            return self.strategy.rpartition(":")[2]
        return cast(str, getattr(self.strategy, "__name__", type(self.strategy).__name__))

    @property
    def label(self) -> str:
        """The spec of the strategy and its parameters, without the condition."""
        reference = self.strategy if isinstance(self.strategy, str) else self.name
        assignments = (_format_assignment(name, value) for name, value in self.parameters.items())
        return ",".join([reference, *assignments])

    @property
    def is_registered(self) -> bool:
        """Whether the stage names only entry points, so that an untrusted file may contain it."""
        is_name = isinstance(self.strategy, str) and not is_code_reference(self.strategy)
        return is_name and not has_code_base(self.parameters)

    def get_defaults(self, defaults: StrategyDefaults) -> Mapping[str, Any]:
        """Return the entry of `defaults` for `strategy`, which has one only by registered name."""
        return defaults.get(self.strategy, {}) if isinstance(self.strategy, str) else {}


@attrs.frozen
class Schedule:
    """A sequence of strategies. The last stage whose condition holds serves each visitor.

    Attributes:
        stages: Each strategy, with its parameters and the condition from which it serves.
    """

    stages: tuple[Stage, ...]

    @classmethod
    def of(cls, strategy: Any, **parameters: Any) -> "Schedule":
        """Build a schedule from a spec, a class, an instance or another schedule.

        Args:
            strategy: The strategy, or the whole schedule.
            **parameters: Overrides for the parameters of the first stage.

        Raises:
            InputError: If the spec is malformed.
        """
        if isinstance(strategy, Schedule):
            stages = strategy.stages
        elif isinstance(strategy, str):
            with prefix_errors(f"strategy {truncate_repr(strategy)}"):
                stages = _parse_spec(strategy)
        else:
            stages = (Stage(strategy),)
        first, *switches = stages
        return cls((attrs.evolve(first, parameters=first.parameters | parameters), *switches))

    def then(
        self,
        strategy: Any,
        *,
        step: int | None = None,
        ratings: int | None = None,
        own: int | None = None,
    ) -> Self:
        """Return this schedule followed by a switch to `strategy`, on exactly one condition.

        Args:
            strategy: Anything that `Schedule.of` accepts.
            step: Switch at this step.
            ratings: Switch when the history has this many ratings.
            own: Switch for each consumer who has this many ratings.
        """
        arguments: dict[SwitchCondition, int | None] = {
            "step": step,
            "ratings": ratings,
            "own": own,
        }
        thresholds = {name: value for name, value in arguments.items() if value is not None}
        if len(thresholds) != 1:
            raise InputError(
                "a switch needs exactly one of step, ratings and own, "
                f"got {' and '.join(thresholds) or 'none'}"
            )
        condition, threshold = thresholds.popitem()
        first, *switches = Schedule.of(strategy).stages
        first = attrs.evolve(
            first, condition=condition, threshold=validate_value(condition, threshold, Count)
        )
        return type(self)(_validate_order((*self.stages, first, *switches)))

    def with_parameters(self, by_strategy: StrategyDefaults) -> Self:
        """Return a copy in which `by_strategy[stage.name]` overrides each stage's parameters.

        Raises:
            InputError: If an override names code, since a scenario's `[sensitivity]` can set it.
        """
        for name, overrides in by_strategy.items():
            if has_code_base(overrides):
                raise InputError(
                    f"{name}.base must be a registered name, got {overrides['base']!r}; "
                    f"name code in the strategy's spec, as in {name},base=file.py:Class"
                )
        stages = (
            attrs.evolve(stage, parameters={**stage.parameters, **by_strategy.get(stage.name, {})})
            for stage in self.stages
        )
        return type(self)(tuple(stages))

    def __str__(self) -> str:
        first, *switches = self.stages
        spec = first.label
        for stage in switches:
            prefix = "" if stage.condition == "step" else f"{stage.condition}="
            spec += f"+{stage.label}@{prefix}{stage.threshold}"
        return spec


@config_class
class ServingOptions:
    """The options that the site applies around any strategy, as in `user-cf,explore=0.1`.

    Attributes:
        explore: The probability that a position holds an exploratory item.
        explore_with: How exploratory items are sampled.
        refresh: The number of steps between updates of the strategy's history.
    """

    explore: Probability = 0.0
    explore_with: Literal["random", "little-seen", "softmax"] = "random"
    refresh: Count = 1

    @classmethod
    def split_parameters(
        cls, parameters: Mapping[str, Any]
    ) -> tuple["ServingOptions", dict[str, Any]]:
        """Split a stage's `parameters` into the serving options and the strategy's parameters."""
        remaining = dict(parameters)
        options = {
            name: remaining.pop(name) for name in attrs.fields_dict(cls) if name in remaining
        }
        return cls(**options), remaining


def get_strategy_names(schedules: Iterable[Schedule]) -> list[str]:
    """Return the name of every stage of `schedules`, in order."""
    return [stage.name for schedule in schedules for stage in schedule.stages]


def has_code_base(parameters: Mapping[str, Any]) -> bool:
    """Return whether the spec in `parameters["base"]` has a code reference, at any depth."""
    base = parameters.get("base")
    try:
        stages = _parse_spec(base) if isinstance(base, str) else ()
    except InputError:  # a plugin's `base` need not be a spec, and a malformed one imports nothing
        return False
    return any(
        _CODE_REFERENCE_END.search(stage.strategy) or has_code_base(stage.parameters)
        for stage in stages
    )


def parse_value(text: str) -> Any:
    """Parse `text` as an integer, a float or a boolean, or else return it as a string."""
    text = text.strip()
    for number_type in int, float:
        try:
            return number_type(text)
        except ValueError:
            continue
    return _BOOLEANS.get(text.lower(), text)


def format_value(value: Any) -> str:
    """Format a parameter's value as it is written in a spec, without quotes around a string."""
    if isinstance(value, bool | list | tuple):
        with suppress(TypeError):  # a list of objects has no such form
            return json.dumps(value, ensure_ascii=False)
    return str(value)


def _format_assignment(name: str, value: Any) -> str:
    """Format `name=value`, and quote a string that would otherwise be parsed as something else."""
    assignment = f"{name}={format_value(value)}"
    if not isinstance(value, str):
        return assignment
    # An unclosed quote or bracket could pair with one in a later value.
    if not value.startswith(("'", '"', "[")):
        with suppress(InputError):
            if _parse_spec(f"_,{assignment}") == (Stage("_", {name: value}),):
                return assignment
    return f"{name}={json.dumps(value, ensure_ascii=False)}"


def _split_outside_literals(text: str, separator: str | re.Pattern[str]) -> list[str]:
    """Split `text` at each match of the one-character pattern `separator` outside a `_LITERAL`."""
    masked = _LITERAL.sub(lambda literal: "_" * len(literal[0]), text)
    indices = [match.start() for match in re.finditer(separator, masked)]
    return [text[start + 1 : stop] for start, stop in pairwise([-1, *indices, len(text)])]


def _parse_parameter(text: str) -> Any:
    """Parse a TOML string or list, or else a bare value."""
    if _LITERAL.fullmatch(f"={text}"):
        with suppress(ValueError):
            return tomllib.loads(f"value = {text}")["value"]
    return parse_value(text)


def _parse_spec(spec: str) -> tuple[Stage, ...]:
    if len(spec) > MAX_SPEC_LENGTH:
        raise InputError(
            f"a spec cannot be longer than {MAX_SPEC_LENGTH:,} characters, got {len(spec):,}"
        )
    first, *switches = _split_outside_literals(spec, _STAGE_SEPARATOR)
    if len(_split_outside_literals(first, "@")) > 1:
        raise InputError("the first strategy starts at step 1; write a switch as first+second@30")
    return _validate_order((_parse_stage(first), *map(_parse_switch, switches)))


def _parse_stage(text: str) -> Stage:
    name, *assignments = (part.strip() for part in _split_outside_literals(text, ","))
    if not name:
        raise InputError("a strategy's name is missing")
    parameters: dict[str, Any] = {}
    for assignment in assignments:
        key, _, value = (part.strip() for part in assignment.partition("="))
        if not key or not value:
            raise InputError(
                f"a parameter must have the form name=value, got {truncate_repr(assignment)}; "
                'write a value with commas as name="a, b", and a list as name=["a", "b"]'
            )
        if key in parameters:
            raise InputError(f"parameter {key} is set twice")
        parameters[key] = _parse_parameter(value)
    return Stage(name, parameters)


def _parse_switch(text: str) -> Stage:
    stage_text, *condition_parts = _split_outside_literals(text, "@")
    if not condition_parts:
        raise InputError(
            f"the switch to {truncate_repr(text)} has no condition; "
            "append one, such as @30, @ratings=5000 or @own=10"
        )
    condition, _, threshold_text = "@".join(condition_parts).rpartition("=")
    condition = condition.strip() or "step"
    if condition not in get_args(SwitchCondition):
        raise make_unknown_name_error("condition", condition, get_args(SwitchCondition))
    threshold = validate_value(f"the switch's {condition}", parse_value(threshold_text), Count)
    return attrs.evolve(
        _parse_stage(stage_text), condition=cast(SwitchCondition, condition), threshold=threshold
    )


def _validate_order(stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
    """Return `stages` if the thresholds of each condition are strictly increasing."""
    last_thresholds: dict[SwitchCondition, int] = {}
    for stage in stages[1:]:
        last_threshold = last_thresholds.get(stage.condition, 0)
        if stage.threshold <= last_threshold:
            raise InputError(
                "switches must be in increasing order, got "
                f"{stage.condition}={stage.threshold} after {stage.condition}={last_threshold}"
            )
        last_thresholds[stage.condition] = stage.threshold
    return stages
