"""The mapping of a table's columns to roles, which the user's flags start and rules complete."""

from functools import cached_property

import polars as pl

from market.data.columns import (
    Column,
    format_preview,
    format_values,
    sample_columns,
    select_by_header,
)
from market.data.import_report import ImportReport
from market.data.options import ImportOptions
from market.data.roles import (
    IGNORE,
    NONE,
    ORDER_ROLES,
    count_known_headers,
    format_flag,
    normalize_header,
)
from market.data.tables import Table
from strategies._utils.errors import InputError, make_unknown_name_error, truncate_repr

MEANING_BY_ROLE = {
    "rating": "it is the rating, or true means liked",
    "time": "it is when the event happened",
    "quantity": "it is the number of units",
    "price": "it is the price of one unit",
    "total": "it is what the whole line was sold for",
    "order_total": "it is what all of the order's lines were sold for",
    "discount": "it is an amount off the line",
    "unit_discount": "it is an amount off each unit",
    "order_discount": "it is an amount off the order",
    "discount_rate": "it is a fraction or a percentage off",
    "refund": "it is an amount refunded on the line",
    "order_refund": "it is an amount refunded on the order",
    "cost": "it is the cost of one unit",
    "line_cost": "it is the cost of the whole line",
    "cancelled": "a value in it cancels the line",
    "status": "it tells which rows are sales; add --exclude-status STATUS for each other value",
    "total=none": "no column has the money of a line",
    IGNORE: "it changes nothing",
}


class ColumnMapping:
    """The roles of a table's columns.

    Attributes:
        columns: All columns of the table.
        overrides: The column name or "none" by role, that the user specified or a question assumes.
        roles: The column of each mapped role.
        ignored: The columns that rules must neither map nor ask about.
        explanations: Why each unread column of money does not change the revenue.
        preset_name: The export format that was detected, if any.
        is_net: Whether the price or total is known to be after discounts.
    """

    def __init__(self, table: Table, options: ImportOptions, report: ImportReport) -> None:
        self.table = table
        self.options = options
        self.report = report
        self.columns = sample_columns(table, options.decimal)
        self.overrides = dict(options.columns)
        self.roles: dict[str, Column] = {}
        self.ignored = [column for name in options.ignore for column in self.find_columns(name)]
        self.explanations: dict[Column, str] = {}
        self.preset_name: str | None = None
        self.is_net = False
        for role, name in options.columns.items():
            self._apply_override(role, name)

    @property
    def has_header(self) -> bool:
        return any(self.table.headers)

    @property
    def has_order_lines(self) -> bool:
        return bool(ORDER_ROLES & self.roles.keys())

    @property
    def has_net_quantity(self) -> bool:
        """Whether the quantity excludes refunded units, as in `Quantity (- Refund)`."""
        return "quantity" in self.roles and self.roles["quantity"].is_named("net|refunds?")

    @cached_property
    def has_known_headers(self) -> bool:
        """Whether the headers seem to be in English, so that one without a rule is irrelevant."""
        known_count = count_known_headers(self.table.headers, self.options.schema)
        has_ids = all(map(self.get_inferred_column, ("consumer", "item"))) and self.has_header
        return has_ids or known_count > min(3, len(self.columns) / 2)

    @property
    def unmapped_columns(self) -> list[Column]:
        """The non-empty columns that have no role and are not ignored."""
        unavailable = {*self.roles.values(), *self.ignored}
        return [column for column in self.columns if not (column in unavailable or column.is_empty)]

    @property
    def order_keys(self) -> pl.Series:
        """Each sampled row's order: its order id, or else its consumer and time, or null."""
        if "order" in self.roles:
            return self.get_cells("order")
        return self.get_cells("consumer") + "\t" + self.get_cells("time")

    @property
    def amount(self) -> Column | None:
        """The column from which the revenue is computed."""
        return self.roles.get("total") or self.roles.get("price")

    @property
    def quantities(self) -> pl.Series:
        return self.columns[0].parse(self.get_cells("quantity")).fill_null(1)

    @property
    def unit_prices(self) -> pl.Series:
        total = self.roles.get("total")
        return total.numbers / self.quantities if total else self.roles["price"].numbers

    def get_cells(self, role: str) -> pl.Series:
        """Return the sample of `role`, which is all null if the role has no column."""
        nulls = self.columns[0].cells.clear(len(self.columns[0].cells))
        return self.roles[role].cells if role in self.roles else nulls

    def get_inferred_column(self, role: str) -> Column | None:
        """Return the column of `role`, unless the user specified it."""
        return None if role in self.overrides else self.roles.get(role)

    def is_unassigned(self, *roles: str) -> bool:
        """Return whether none of `roles` has a column or an override."""
        return {*roles}.isdisjoint({*self.roles, *self.overrides})

    def is_attribute(self, column: Column, min_repeats: int = 1) -> bool:
        """Return whether `column` describes the consumer or the item, and not the event."""
        keys = map(self.get_cells, ("consumer", "item"))
        return any(column.is_determined_by(key, min_repeats) for key in keys)

    def find_columns(self, name: str) -> list[Column]:
        """Look up `name` as an exact header, then as a normalized header, then as a number."""
        key = normalize_header(name)
        return (
            [column for column in self.columns if column.name == name]
            or [column for column in self.columns if key and column.key == key]
            or [column for column in self.columns if str(column.index + 1) == name]
        )

    def require_column(self, role: str, name: str) -> Column:
        """Return the one column that `name` selects for `role`, or raise `InputError`."""
        matches = self.find_columns(name)
        if not matches:
            names = [column.name for column in self.columns]
            raise make_unknown_name_error(f"{role} column", name, names)
        if len(matches) > 1:
            raise InputError(
                f"several columns are named {truncate_repr(name)}; pass the column number, from 1"
            )
        return matches[0]

    def format_flag(self, role: str, column: Column | None = None) -> str:
        """Format the flag that gives `role` to `column`, or to a placeholder."""
        role, _, value = role.partition("=")  # as in "total=none"
        return format_flag(
            role, value or (column.argument if column else "COL"), self.options.schema
        )

    def add_question(self, problem: str, answers: dict[str, str]) -> None:
        """Record a question, as `ImportReport.add_question` does, with a preview of this table."""
        self.report.add_question(problem, answers)
        self.report.previews[self.table.name] = format_preview(self.columns)

    def ask_for_role(self, column: Column, problem: str, *roles: str) -> None:
        """Ask which of `roles` the column has, and assume the first that is still available."""
        ranked = sorted(roles, key=lambda role: self.roles.get(role, column) is not column)
        answers = {self.format_flag(role, column): MEANING_BY_ROLE[role] for role in ranked}
        self.add_question(
            f"{column} {problem}: {format_values(column.distinct_values, 8)}", answers
        )
        self.roles = {role: mapped for role, mapped in self.roles.items() if mapped is not column}
        if ranked[0] not in self.options.schema:
            self.ignored.append(column)
        else:
            self.roles[ranked[0]] = column
            self.overrides[ranked[0]] = column.name

    def _apply_override(self, role: str, name: str) -> None:
        if name == NONE and not self.find_columns(name):
            # Rules must not ask about the disabled column.
            self.ignored += select_by_header(self.columns, ["|".join(self.options.schema[role])])
            return
        column = self.require_column(role, name)
        if column in self.roles.values():
            raise InputError(f"{column} already has a role, so it cannot be the {role} column")
        self.roles[role] = column
