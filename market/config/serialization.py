"""Conversion between a `Scenario` and the nested tables of files, overrides and manifests."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from types import GenericAlias
from typing import Any, get_args

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn

from market.config.schema import (
    Arm,
    CartPage,
    Consumers,
    Items,
    ProductPage,
    Scenario,
    Segment,
    Sellers,
    Site,
)
from market.model.choice import CHOICES
from market.model.choice.base import Choice
from market.model.dynamics import DYNAMICS
from market.model.dynamics.base import Dynamic
from market.model.fitted.market import FittedMarket
from market.model.fitted.storage import read_parameters
from market.model.preferences import TASTES
from market.model.preferences.base import Taste
from market.model.preferences.vector import VectorTaste
from strategies._utils.errors import (
    InputError,
    make_unknown_name_error,
    prefix_errors,
    truncate_repr,
)
from strategies.registry import get_keyword_defaults, get_stored_parameters, resolve_parameters

TomlTable = dict[str, Any]

CUSTOM_KIND = "custom"  # the `kind` under which a manifest describes a user-defined component

# The built-in classes that implement each protocol, by the value of the key `kind`.
_COMPONENT_CLASSES: dict[Any, dict[str, type]] = {
    Taste | FittedMarket: TASTES | {"fitted": FittedMarket},
    Choice: CHOICES,
    Dynamic: DYNAMICS,
}
_REQUIRED_METHODS: dict[Any, str] = {Taste | FittedMarket: "draw", Choice: "choose"}
KIND_BY_CLASS = {
    cls: kind for classes in _COMPONENT_CLASSES.values() for kind, cls in classes.items()
}
SCHEMA_CLASSES = {
    Scenario,
    Items,
    Consumers,
    Segment,
    Sellers,
    Site,
    Arm,
    ProductPage,
    CartPage,
    *KIND_BY_CLASS,
}
_MAPPING_TYPES = {dict[str, Segment], dict[str, Arm], dict[str, Dynamic]}
_OPTIONAL_TYPES = {Choice | None, ProductPage | None, CartPage | None, Sellers | None}
_NESTED_TYPES = {*_COMPONENT_CLASSES, *SCHEMA_CLASSES, *_MAPPING_TYPES, *_OPTIONAL_TYPES}


def to_table(value: Any) -> Any:
    """Convert a scenario, or a part of one, to dicts and lists. User-defined objects are kept."""
    if isinstance(value, dict):
        return {key: to_table(entry) for key, entry in value.items()}
    if isinstance(value, tuple):
        return list(map(to_table, value))
    cls = type(value)
    if cls not in SCHEMA_CLASSES:
        return value
    kind = {"kind": KIND_BY_CLASS[cls]} if cls in KIND_BY_CLASS else {}
    fields = {key: getattr(value, key) for key in get_table_keys(cls)}
    return kind | {key: to_table(entry) for key, entry in fields.items() if entry is not None}


def from_table(
    table: Mapping[str, Any], source: str | Path | None = None, loaded_tastes: Iterable[Any] = ()
) -> Scenario:
    """Build and validate a scenario from its table.

    Args:
        table: The nested table, as in a TOML file.
        source: The path of the scenario's file.
        loaded_tastes: As for `load_fitted_parameters`.

    Raises:
        InputError: For the first invalid value, with its dotted key.
    """
    table = _add_default_kinds(table, source, loaded_tastes)
    try:
        scenario = _converter.structure(table, Scenario)
    except cattrs.BaseValidationError as error:
        raise _convert_first_error(error, path=[]) from None
    scenario = scenario.replace_fields(source=str(source) if source else None)
    return load_fitted_parameters(scenario, loaded_tastes)


def read_site(table: Mapping[str, Any]) -> Site:
    """Build the site of a valid scenario's table, without loading a fitted market."""
    return _converter.structure(table.get("site", {}), Site)


def load_fitted_parameters(scenario: Scenario, loaded_tastes: Iterable[Any] = ()) -> Scenario:
    """Return `scenario` with the parameters of its fitted market, if it has one.

    Args:
        scenario: The scenario. `taste.arrays` is relative to the directory of its `source`.
        loaded_tastes: Tastes whose parameters are reused if they are from the same file.

    Raises:
        InputError: If the file cannot be read, or the scenario conflicts with its dataset.
    """
    taste = scenario.fitted
    if not taste:
        return scenario
    cached_parameters = (
        candidate.loaded_parameters
        for candidate in (taste, *loaded_tastes)
        if isinstance(candidate, FittedMarket)
        and (candidate.arrays, candidate.digest) == (taste.arrays, taste.digest)
    )
    parameters = next(filter(None, cached_parameters), None)
    if parameters is None:
        with prefix_errors("taste.arrays"):
            path = Path(scenario.source or "").parent / taste.arrays
            parameters = read_parameters(path, taste.digest)
    taste = attrs.evolve(taste, loaded_parameters=parameters)
    _reject_dataset_conflicts(scenario, taste)
    return scenario.replace_fields(taste=taste)


def get_table_keys(cls: type) -> list[str]:
    """Return the fields of a schema class that are keys of its table."""
    return [field.name for field in attrs.fields(cls) if field.init and field.eq]


def list_choice_tables(scenario: TomlTable) -> list[TomlTable]:
    """Return the choices that the consumers of a log's scenario use. An import has none."""
    if "consumers" not in scenario:
        return []
    consumers = scenario["consumers"]
    segments = consumers.get("segments", {}).values()
    choices = [segment.get("choice", consumers["choice"]) for segment in segments]
    count = consumers["count"]
    sizes = (segment.get("count") or segment.get("share", 0) * count for segment in segments)
    has_remainder = sum(sizes) + 0.5 < count
    return [*choices, consumers["choice"]] if has_remainder else choices


def get_object_parameters(component: Any) -> dict[str, Any]:
    """Return the constructor keywords that a user-defined object stores as attributes."""
    if isinstance(component, partial):
        return dict(component.keywords)
    return get_stored_parameters(component)


def replace_object_parameter(component: Any, name: str, value: Any) -> Any:
    """Reconstruct a user-defined object with one keyword changed, so derived state changes too.

    Raises:
        InputError: If the object does not store one of its other keywords as an attribute.
    """
    if isinstance(component, partial):
        return partial(component, **{name: value})
    cls = type(component)
    parameters = get_object_parameters(component)
    for keyword in get_keyword_defaults(cls):
        if keyword != name and keyword not in parameters:
            raise InputError(
                f"{cls.__name__} cannot be reconstructed: keep {keyword} as self.{keyword}"
            )
    parameters[name] = resolve_parameters(cls, {name: value})[name]
    replacement = cls(**parameters)
    for attribute, attribute_value in getattr(component, "__dict__", {}).items():
        vars(replacement).setdefault(attribute, attribute_value)
    return replacement


def _add_default_kinds(
    table: Mapping[str, Any], source: str | Path | None, loaded_tastes: Iterable[Any]
) -> TomlTable:
    """Return `table` with the default `kind` in a `taste` or `consumers.choice` that has none."""

    def lacks_kind(component: Any) -> bool:
        return isinstance(component, dict) and "kind" not in component

    table = dict(table)
    if lacks_kind(table.get("taste")):
        table["taste"] = {"kind": KIND_BY_CLASS[VectorTaste]} | table["taste"]
    consumers = table.get("consumers")
    if isinstance(consumers, dict) and lacks_kind(consumers.get("choice")):
        # The default depends on the rest of the scenario.
        without_choice = table | {"consumers": consumers | {"choice": None}}
        default = from_table(without_choice, source, loaded_tastes).consumers.choice
        choice = {"kind": KIND_BY_CLASS[type(default)]} | consumers["choice"]
        table["consumers"] = consumers | {"choice": choice}
    return table


def _reject_dataset_conflicts(scenario: Scenario, taste: FittedMarket) -> None:
    """Reject the keys that contradict a fitted market's dataset."""
    dataset = taste.parameters.dataset
    items = scenario.items
    if items.count < dataset.n_items:
        raise InputError(
            f"items.count cannot be below the {dataset.n_items:,} items of the fitted history, "
            f"got {items.count:,}"
        )
    if taste.noise is not None and dataset.ratings is None:
        raise InputError("taste.noise is for ratings, and this market was fitted to orders")
    if scenario.sellers and dataset.sellers:
        raise InputError("sellers cannot be set: each item's seller comes from the real history")
    for key in "price", "price_spread", "margin", "margin_spread":
        column = key.removesuffix("_spread")
        is_set = getattr(items, key) != attrs.fields_dict(Items)[key].default
        if is_set and getattr(dataset, column) is not None:
            raise InputError(
                f"items.{key} cannot be set: each {column} comes from the real history"
            )
    for key, choice in scenario.choices.items():
        kind = KIND_BY_CLASS.get(type(choice), "logit")
        if kind != "logit":
            raise InputError(
                f'{key}.kind cannot be "{kind}" in a fitted market: its sales are calibrated for '
                '"logit", which also supports site.product, site.cart, clicks and forced = true'
            )
    segments = scenario.nonempty_segments.values()
    if any(segment.prior_ratings or segment.prior_share for segment in segments):
        raise InputError(
            "prior_ratings and prior_share cannot be set: a fitted market has its real history"
        )


def _require_table(value: Any) -> TomlTable:
    if not isinstance(value, Mapping):
        raise InputError(f"expected a table, not {truncate_repr(value)}")
    return dict(value)


def _make_schema_hook(cls: Any) -> Callable[[Any, Any], Any]:
    """Make the cattrs hook for a schema class, which also rejects unknown keys."""
    # The classes validate their scalars, which cattrs would coerce first, as from 2.9 to 2.
    passthrough = cattrs.override(struct_hook=lambda value, _: value)
    overrides: Any = {
        field.name: passthrough for field in attrs.fields(cls) if field.type not in _NESTED_TYPES
    }
    structure = make_dict_structure_fn(cls, _converter, **overrides)
    keys = get_table_keys(cls)

    def structure_table(value: Any, _: Any) -> Any:
        if isinstance(value, cls):
            return value
        for key in _require_table(value):
            if key not in keys:
                raise make_unknown_name_error("key", key, keys)
        return structure(value, cls)

    return structure_table


def _structure_component(value: Any, protocol: Any) -> Any:
    """Build a taste, choice or dynamic from an object, a kind's name, or a table with a `kind`."""
    if isinstance(value, type):
        raise InputError(f"pass an object, {value.__name__}(), and not its class")
    if isinstance(value, protocol):
        return value
    if protocol in _REQUIRED_METHODS and callable(value):
        method = _REQUIRED_METHODS[protocol]
        raise InputError(f"pass an object with a method {method}, not a function")
    classes = _COMPONENT_CLASSES[protocol]
    table = {"kind": value} if isinstance(value, str) else _require_table(value)
    kind = table.pop("kind", None)
    if kind is None:
        raise InputError(f"kind is missing; choose from {', '.join(classes)}")
    if kind == CUSTOM_KIND:
        raise InputError("a user-defined object is not stored, so it must be passed in again")
    if not isinstance(kind, str) or kind not in classes:
        raise make_unknown_name_error("kind", kind, classes)
    return _converter.structure(table, classes[kind])


def _structure_mapping(value: Any, annotation: Any) -> Any:
    """Build the segments, arms or dynamics, by name."""
    entries = _require_table(value)
    entry_type = get_args(annotation)[1]
    if entry_type is Dynamic:  # the name is the default kind, as in `[dynamics.churn]`
        entries = {
            name: {"kind": name} | entry if isinstance(entry, dict) else entry
            for name, entry in entries.items()
        }
    mapping_type: Any = GenericAlias(Mapping, (str, entry_type))
    return _converter.structure(entries, mapping_type)


def _convert_first_error(error: BaseException, path: list[str]) -> InputError:
    """Convert the first leaf of a cattrs exception group to an error with its dotted key."""
    for note in getattr(error, "__notes__", ()):
        path = [*path, str(getattr(note, "name", None) or note.index)]
    if isinstance(error, BaseExceptionGroup):
        return _convert_first_error(error.exceptions[0], path)
    key = ".".join(path)
    if isinstance(error, KeyError):
        return InputError(f"{key} is missing")
    if not isinstance(error, InputError):
        raise error
    message = str(error)
    starts_with_field_name = message.partition(" must be ")[0].isidentifier()
    separator = "." if starts_with_field_name else ": "
    return InputError(f"{key}{separator}{message}" if key else message)


_converter = cattrs.Converter()
_converter.register_structure_hook_factory(SCHEMA_CLASSES.__contains__, _make_schema_hook)
_converter.register_structure_hook_func(_COMPONENT_CLASSES.__contains__, _structure_component)
_converter.register_structure_hook_func(_MAPPING_TYPES.__contains__, _structure_mapping)
