"""Construction of a strategy from a name, a class or an instance, with validated parameters."""

import copy
import inspect
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import attrs

from strategies._utils.errors import (
    InputError,
    make_unknown_name_error,
    prefix_errors,
    truncate_repr,
)
from strategies._utils.plugins import EntryPointGroup, is_code_reference, load_code_reference
from strategies._utils.validation import validate_value
from strategies.spec import Schedule, ServingOptions, Stage, StrategyDefaults, has_code_base

if TYPE_CHECKING:
    from strategies.base import Strategy

STRATEGIES = EntryPointGroup("recmarket.strategies", "strategy")
REQUIRED = inspect.Parameter.empty  # the default of a parameter that has none

_SITE_SETTINGS = attrs.fields_dict(ServingOptions)
# A constructor takes only its parameters, so this passes the rest to `create_component`.
_component_context: ContextVar[tuple[StrategyDefaults, Stage | None]] = ContextVar(
    "component_context", default=({}, None)
)


@attrs.frozen
class StrategyInfo:
    """The description of a registered strategy.

    Attributes:
        name: The name of its entry point.
        package: The name and version of the distribution that provides it.
        description: The first line of its docstring.
        parameters: The default of each parameter, or `REQUIRED`.
        problem: The error message if it cannot be loaded, and otherwise None.
    """

    name: str
    package: str = ""
    description: str = ""
    parameters: dict[str, Any] = attrs.field(factory=dict)
    problem: str | None = None


def available() -> list[StrategyInfo]:
    """List every registered strategy, with its parameters and their defaults."""
    return [_describe_strategy(name) for name in STRATEGIES.list_names()]


def create(strategy: Any, **parameters: Any) -> "Strategy":
    """Create a new instance of a strategy.

    Args:
        strategy: A spec such as `user-cf,neighbors=15`, a class, or an instance to copy.
        **parameters: Parameters, which override those in the spec.

    Raises:
        InputError: If the strategy is unknown or a schedule, or a parameter is invalid.
    """
    return _build_stage(load_stage(_parse_single_stage(strategy, parameters)), {})


def create_component(strategy: Any, **parameters: Any) -> "Strategy":
    """Create a strategy that is part of the one under construction, with the scenario's defaults.

    Raises:
        InputError: As `create` does, or if `strategy` names code that the user's spec did not.
    """
    defaults, loaded_base = _component_context.get()
    stage = _parse_single_stage(strategy, parameters)
    if isinstance(strategy, str) and not stage.is_registered:
        # The spec may come from an untrusted scenario file, so it must not import code.
        if loaded_base is None or stage != loaded_base:
            raise InputError(f"{truncate_repr(strategy)} is not a registered name")
        stage = loaded_base
    return _build_stage(stage, defaults)


@contextmanager
def provide_components(stage: Stage, defaults: StrategyDefaults) -> Iterator[None]:
    """Give `defaults` and the loaded base of `stage` to each `create_component` in the block."""
    token = _component_context.set((_omit_defaults(stage, defaults), stage.loaded_base))
    try:
        yield
    finally:
        _component_context.reset(token)


def list_component_names(stage: Stage, defaults: StrategyDefaults) -> list[str]:
    """Return the registered strategies that the strategy of `stage` is built from, at any depth."""
    factory = load_factory(stage)
    if _is_strategy_instance(factory) or not _has_components(factory):
        return []
    names = list(factory.component_names)
    base = {
        **get_keyword_defaults(factory),
        **stage.get_defaults(defaults),
        **stage.parameters,
    }.get("base")
    if isinstance(base, str):
        base_stage = _parse_single_stage(base, {})
        if base_stage.is_registered:
            names += [
                base_stage.name,
                *list_component_names(base_stage, _omit_defaults(stage, defaults)),
            ]
    return names


def load_stage(stage: Stage) -> Stage:
    """Import the code that `stage` and its base refer to, unless it is already imported.

    This runs code, so a stage that is not `is_registered` must come from the user.
    """
    if stage.is_registered:
        return stage
    factory = load_factory(stage)
    loaded_base = None
    if _has_components(factory) and has_code_base(stage.parameters):
        base_stage = _parse_single_stage(stage.parameters["base"], {})
        is_loaded = stage.loaded_base == base_stage
        with prefix_errors(f"{stage.name}: base"):
            loaded_base = stage.loaded_base if is_loaded else load_stage(base_stage)
    return attrs.evolve(stage, loaded_strategy=factory, loaded_base=loaded_base)


def load_factory(stage: Stage) -> Any:
    """Return the class, function or instance of `stage`, and import it unless it is loaded."""
    return stage.loaded_strategy or load_strategy(stage.strategy)


def load_strategy(strategy: Any) -> Any:
    """Import the object that a registered name or a code reference denotes. Return others as is."""
    if not isinstance(strategy, str):
        return strategy
    if strategy.endswith(".py"):
        raise InputError(f"a file reference needs a class name, as in {strategy}:Class")
    if is_code_reference(strategy):
        return load_code_reference(strategy)
    return STRATEGIES.load(strategy)


def build_strategy(factory: Any, parameters: Mapping[str, Any]) -> "Strategy":
    """Construct a strategy that shares no state with any other run.

    Args:
        factory: A class or a function to call, or an instance to deep-copy.
        parameters: The keyword arguments of the call. An instance takes none.

    Raises:
        InputError: If a parameter is invalid, the call fails, or the result is not a strategy.
    """
    if _is_strategy_instance(factory):
        if parameters:
            raise InputError(f"cannot set {', '.join(parameters)} on an instance; pass its class")
        return _validate_signature(copy.deepcopy(factory))
    resolved = resolve_parameters(factory, parameters)
    if reserved := [name for name in get_keyword_defaults(factory) if name in _SITE_SETTINGS]:
        raise InputError(
            f"the parameter {reserved[0]} is a site setting, so its value would never reach the "
            "constructor; rename it"
        )
    if missing := [name for name, value in resolved.items() if value is REQUIRED]:
        raise InputError(f"required parameter {missing[0]} is not set")
    arguments = {name: resolved[name] for name in parameters}
    try:
        strategy = factory(**arguments)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot construct the strategy with parameters {truncate_repr(arguments)}: "
            f"{type(error).__name__}: {error}"
        ) from error
    if not _is_strategy_instance(strategy):
        raise InputError(
            f"{type(strategy).__name__} is not a strategy: "
            "define a recommend method, or subclass Scorer"
        )
    return _validate_signature(strategy)


def resolve_parameters(factory: Any, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the value of every parameter: validated from `parameters`, or else its default.

    If `factory` is an instance, return the attributes named after its constructor's keywords.

    Raises:
        InputError: If `factory` is not callable, or a parameter is unknown or invalid.
    """
    if _is_strategy_instance(factory):
        return get_stored_parameters(factory)
    if not callable(factory):
        raise InputError(f"{truncate_repr(factory)} is not a strategy: it has no recommend method")
    defaults = get_keyword_defaults(factory)
    annotations = _get_annotations(factory)
    has_var_keyword = any(
        parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(factory).parameters.values()
    )
    for name in parameters:
        if name not in defaults and not has_var_keyword:
            raise make_unknown_name_error("parameter", name, defaults)
    return defaults | {
        name: validate_value(name, value, annotations.get(name))
        for name, value in parameters.items()
    }


def get_keyword_defaults(factory: Any) -> dict[str, Any]:
    """Return the default, or `REQUIRED`, of each parameter that `factory` accepts by keyword."""
    try:
        parameters = inspect.signature(factory).parameters.values()
    except ValueError:  # some built-in types have no signature
        return {}
    return {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    }


def get_stored_parameters(instance: Any) -> dict[str, Any]:
    """Return the attributes of `instance` that are named after its constructor's keywords."""
    names = get_keyword_defaults(type(instance))
    return {name: getattr(instance, name) for name in names if hasattr(instance, name)}


def _parse_single_stage(strategy: Any, parameters: Mapping[str, Any]) -> Stage:
    stage, *switches = Schedule.of(strategy, **parameters).stages
    if switches:
        raise InputError(f"expected a single strategy, got the schedule {truncate_repr(strategy)}")
    return stage


def _build_stage(stage: Stage, defaults: StrategyDefaults) -> "Strategy":
    # The site applies serving options only to the outermost strategy.
    _, parameters = ServingOptions.split_parameters(stage.get_defaults(defaults))
    with prefix_errors(stage.name), provide_components(stage, defaults):
        return build_strategy(load_factory(stage), parameters | stage.parameters)


def _omit_defaults(stage: Stage, defaults: StrategyDefaults) -> StrategyDefaults:
    """Remove the defaults of `stage`, so that a default base that names it cannot recurse."""
    return {name: values for name, values in defaults.items() if name != stage.strategy}


def _has_components(factory: Any) -> bool:
    """Return whether `factory` calls `create_component`, on its `base` if it has one."""
    return hasattr(factory, "component_names")


def _is_strategy_instance(value: Any) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "recommend", None))


def _validate_signature(strategy: Any) -> "Strategy":
    """Return `strategy` if its `recommend` or `score` accepts the arguments of the protocol."""
    from strategies.base import Scorer  # deferred, because it imports Numba and SciPy

    method = "recommend"
    arguments = ["history", "consumers", "k", "rng"]
    if isinstance(strategy, Scorer):
        method = "score"
        arguments.remove("k")
    try:
        inspect.signature(getattr(strategy, method)).bind(*arguments)
    except TypeError as error:
        raise InputError(
            f"expected the signature {method}(self, {', '.join(arguments)}): {error}"
        ) from None
    return typing.cast("Strategy", strategy)


def _get_annotations(factory: Any) -> dict[str, Any]:
    """Return the type of each parameter: the constructor's hint, or else its attrs field's."""
    fields = attrs.fields(factory) if attrs.has(factory) else ()
    annotations = {field.alias: field.type for field in fields if field.init}
    # A subclass of an attrs class, such as `Reranker`, can define its own constructor.
    with suppress(NameError, TypeError):  # a plugin's type hints need not resolve at run time
        constructor = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]
        annotations |= typing.get_type_hints(constructor, include_extras=True)
    return annotations


def _describe_strategy(name: str) -> StrategyInfo:
    try:
        factory = STRATEGIES.load(name)
        return StrategyInfo(
            name,
            package=STRATEGIES.get_distribution(name),
            description=(factory.__doc__ or "").strip().partition("\n")[0],
            parameters=resolve_parameters(factory, {}),
        )
    except InputError as error:
        return StrategyInfo(name, problem=str(error))
