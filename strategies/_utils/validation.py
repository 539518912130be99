"""Validation of scenario keys and strategy parameters against their type annotations."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    TypeVar,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
)

import attrs
import numpy as np
from numpy.typing import ArrayLike

from strategies._utils.arrays import Floats
from strategies._utils.errors import InputError, truncate_repr

# mypy sees `config_class` as an import, which it re-exports only if it is listed here.
__all__ = ["Count", "Probability", "Range", "Weight", "config_class", "strategy_class"]

T = TypeVar("T")

_TYPE_NAMES = {
    Any: "any value",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a string",
}


@attrs.frozen
class Range:
    """Inclusive bounds on a number, as in `Annotated[float, Range(0, 1)]`."""

    low: float
    high: float = math.inf

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"of at least {self.low:,}"
        return f"from {self.low:,} to {self.high:,}"


Probability = Annotated[float, Range(0, 1)]
Weight = Annotated[float, Range(0, 10**9)]
Count = Annotated[int, Range(1, 10**9)]


def validate_value(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` converted to the type `annotation`. An unsupported type accepts any value.

    Raises:
        InputError: If the value does not match. The message refers to it as `name`.
    """
    try:
        return _convert_value(value, annotation)
    except (TypeError, OverflowError):
        raise InputError(
            f"{name} must be {_describe_type(annotation)}, got {truncate_repr(value)}"
        ) from None


def validate_features(name: str, features: ArrayLike, row_count: int) -> Floats:
    """Return a copy of `features` as a float array of shape `(row_count, n_features)`.

    Raises:
        InputError: If it has another shape, is empty, or has a value that is not a finite number.
    """
    requirement = f"{name} must be a 2-D array of finite numbers with {row_count} rows"
    try:
        matrix = np.array(features, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{requirement}, got {truncate_repr(features)}") from None
    if matrix.ndim != 2 or len(matrix) != row_count or not matrix.size:
        raise InputError(f"{requirement}, got shape {matrix.shape}")
    if not np.isfinite(matrix).all():
        raise InputError(f"{requirement}, got the value {matrix[~np.isfinite(matrix)][0]}")
    return matrix


if TYPE_CHECKING:
    from attrs import frozen as config_class
else:

    def config_class(cls):
        """Make a frozen attrs class that validates each keyword against its annotation."""
        return attrs.frozen(cls, kw_only=True, field_transformer=_add_converters)


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(attrs.field,))
def strategy_class(cls: type[T]) -> type[T]:
    """Make a mutable `config_class`, which keeps its trained state in fields with `init=False`."""
    return attrs.define(cls, kw_only=True, eq=False, slots=False, field_transformer=_add_converters)


def _add_converters(_: type, fields: list[Any]) -> list[Any]:
    def validate_field(value: Any, field: Any) -> Any:
        return validate_value(field.name, value, field.type)

    converter = attrs.Converter(validate_field, takes_field=True)
    return [field.evolve(converter=converter) if field.init else field for field in fields]


def _convert_value(value: Any, annotation: Any) -> Any:
    """Return `value` as the type `annotation`, or raise `TypeError`."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):
        for option in arguments:
            try:
                return _convert_value(value, option)
            except TypeError:
                continue
        raise TypeError
    if origin is Annotated:
        value = _convert_value(value, arguments[0])
        ranges = (argument for argument in arguments if isinstance(argument, Range))
        _require(all(bounds.low <= value <= bounds.high for bounds in ranges))
    elif origin is Literal:
        _require(any(type(value) is type(option) and value == option for option in arguments))
    elif origin is tuple and arguments[1:] == (...,):
        _require(isinstance(value, list | tuple))
        return tuple(_convert_value(element, arguments[0]) for element in value)
    elif origin is dict:
        _require(isinstance(value, Mapping))
        return {
            _convert_value(key, arguments[0]): _convert_value(element, arguments[1])
            for key, element in value.items()
        }
    elif annotation in (int, float):
        _require(isinstance(value, Integral if annotation is int else Real))
        _require(not isinstance(value, bool) and math.isfinite(value))
        return annotation(value)
    elif annotation in (bool, str, NoneType) or _is_checkable_class(annotation):
        _require(isinstance(value, annotation))
    return value


def _is_checkable_class(annotation: Any) -> bool:
    return isinstance(annotation, type) and (
        attrs.has(annotation) or getattr(annotation, "_is_runtime_protocol", False)
    )


def _require(condition: bool) -> None:
    if not condition:
        raise TypeError


def _describe_type(annotation: Any) -> str:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):
        return " or ".join(_describe_type(option) for option in arguments if option is not NoneType)
    if origin is Annotated:
        return " ".join([_describe_type(arguments[0]), *map(str, arguments[1:])])
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is tuple:
        return f"a list, each entry {_describe_type(arguments[0])}"
    if origin is dict:
        return f"a table, each entry {_describe_type(arguments[1])}"
    return _TYPE_NAMES.get(annotation, f"a {getattr(annotation, '__name__', annotation)}")
