"""The user's options for an import, in validated form."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import attrs
import polars as pl

from market.data.roles import HISTORY_SCHEMA, RoleSchema, normalize_header, rank_header
from market.log.time_steps import parse_step_length
from strategies._utils.errors import InputError, make_unknown_name_error, truncate_repr

ColumnName = str | int | None  # a header, a column number from 1, or "none"


def _to_string_list(values: str | Iterable[object]) -> list[str]:
    return [values] if isinstance(values, str) else list(map(str, values))


def _to_column_names(columns: Mapping[str, ColumnName] | None) -> dict[str, str]:
    return {role: str(name) for role, name in (columns or {}).items() if name is not None}


@attrs.frozen(kw_only=True)
class ImportOptions:
    """The arguments that `import_history` documents, and the `schema` of the files' roles.

    `columns` includes the roles that have their own argument, such as `consumer`. `needs_prices`
    is set for an item file if the history has no prices.
    """

    schema: RoleSchema
    columns: dict[str, str] = attrs.field(converter=_to_column_names)
    ignore: list[str] = attrs.field(default=(), converter=_to_string_list)
    exclude: list[str] = attrs.field(default=(), converter=_to_string_list)
    exclude_consumers: list[str] = attrs.field(default=(), converter=_to_string_list)
    keep_statuses: list[str] = attrs.field(default=(), converter=_to_string_list)
    exclude_statuses: list[str] = attrs.field(default=(), converter=_to_string_list)
    allow_drops: list[str] = attrs.field(default=(), converter=_to_string_list)
    step: str | None = attrs.field(
        default=None, converter=attrs.converters.optional(parse_step_length)
    )
    items: Any = None
    items_columns: dict[str, str] = attrs.field(default=None, converter=_to_column_names)
    needs_prices: bool = False
    segment: ColumnName = None
    consumers: Any = None
    zero_is_rating: bool | None = None
    randomized: bool = False
    query: str | None = None
    day_first: bool | None = None
    time_format: str | None = None
    timezone: str | None = None
    header: bool | None = None
    sheet: str | None = None
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    out: str | Path | None = None

    def __attrs_post_init__(self) -> None:
        if unknown_roles := sorted(self.columns.keys() - self.schema.keys()):
            raise make_unknown_name_error("role", unknown_roles[0], self.schema)
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be '.' or ',', got {truncate_repr(self.decimal)}")
        try:
            pl.Series(dtype=pl.Datetime).dt.replace_time_zone(self.timezone)
        except pl.exceptions.ComputeError:
            zone = truncate_repr(self.timezone)
            raise InputError(f"--timezone must be like Europe/Paris or UTC, got {zone}") from None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], schema: RoleSchema) -> Self:
        """Select the options among an entry point's `arguments`."""
        values = {key: arguments[key] for key in attrs.fields_dict(cls) if key in arguments}
        roles = _to_column_names({role: arguments.get(role) for role in schema})
        values["columns"] = _to_column_names(values.get("columns")) | roles
        return cls(schema=schema, **values)

    @property
    def id_roles(self) -> list[str]:
        """The roles that every table must have."""
        return ["consumer", "item"] if self.schema is HISTORY_SCHEMA else ["item"]

    def rank_header(self, header: str | None, role: str) -> int | None:
        """Return the priority, from 0, with which `header` selects `role`, if it does."""
        name = self.columns.get(role)
        return rank_header(header, [normalize_header(name)] if name else self.schema.get(role, []))
