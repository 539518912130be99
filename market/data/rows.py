"""Convert a table's mapped columns to typed rows, with one column per role."""

import math
from collections.abc import Sequence
from functools import partial

import polars as pl

from market.data.columns import MAX_CATEGORIES, Column
from market.data.ids import fill_missing_ids
from market.data.import_report import STATUS_CANCELLED, STATUS_SALE, STATUS_UNKNOWN, ImportReport
from market.data.options import ImportOptions
from market.data.parsing import (
    AMBIGUOUS_NUMBER,
    FALSE_WORDS,
    MISSING_VALUE,
    convert_likes,
    detect_decimal_marks,
    get_categories,
    map_categories,
    normalize_words,
    parse_numbers,
)
from market.data.roles import (
    ITEM_FILE_SCHEMA,
    NONE,
    NUMERIC_ROLES,
    QUANTITY_HEADER,
    REVERSAL_ROLES,
    format_flag,
)
from market.data.statuses import classify_status
from market.data.tables import WORKBOOK_FORMAT
from market.data.times import MISSING_TIME
from strategies._utils.errors import InputError, truncate_repr


def parse_rows(
    cells: pl.LazyFrame,
    roles: dict[str, Column],
    options: ImportOptions,
    report: ImportReport,
    extras: Sequence[str] = (),
) -> pl.DataFrame:
    """Parse the columns of `roles`, and keep `file` and the columns `extras`.

    Times stay text, since their format depends on all files. In a history, `total` is a line's
    value before its `discount`, and `reversed_quantity` is infinite for a whole line.
    """
    rows = cells.select("file", *extras, **_extract_text(roles, report.text_dtype)).collect(
        engine="streaming"
    )
    is_empty = pl.all_horizontal(pl.col(role).is_null() for role in roles if role in rows)
    rows = report.drop_rows(rows, "empty row", is_empty)
    id_roles = [role for role in ("consumer", "item") if role in rows]
    if id_roles:
        is_header = pl.all_horizontal(pl.col(role) == roles[role].name for role in id_roles)
        rows = report.drop_rows(rows, "header repeated", is_header)
    rows = _parse_numbers(fill_missing_ids(rows), roles, options, report)
    if options.schema is ITEM_FILE_SCHEMA:
        return rows
    return _compute_reversed_quantities(_compute_amounts(rows, roles), roles)


def get_quantity(rows: pl.DataFrame) -> pl.Expr:
    """Return the expression for each line's quantity, which defaults to 1."""
    return pl.col("quantity").fill_null(1) if "quantity" in rows else pl.lit(1.0)


def _extract_text(roles: dict[str, Column], text_dtype: pl.DataType) -> dict[str, pl.Expr]:
    """Select each role as stripped text, with null for an empty cell."""
    text = {role: pl.col(f"c{column.index}").str.strip_chars() for role, column in roles.items()}
    if "discount_rate" in text:
        text["discount_rate"] = text["discount_rate"].str.replace("%$", "e-2")
    columns: dict[str, pl.Expr] = {
        role: pl.when(cell != "").then(cell) for role, cell in text.items()
    }
    time_of_day = columns.pop("clock", None)
    if time_of_day is not None and "time" in columns:
        date = columns["time"].str.strip_suffix(" 00:00:00")
        timestamp = date + " " + time_of_day.str.extract(r"(\d{1,2}:\d\d.*)")
        columns["time"] = pl.coalesce(pl.when(~date.str.contains(":")).then(timestamp), date)
    return columns | {
        role: cell.cast(text_dtype) for role, cell in columns.items() if role != "time"
    }


def _parse_numbers(
    rows: pl.DataFrame, roles: dict[str, Column], options: ImportOptions, report: ImportReport
) -> pl.DataFrame:
    if "rating" in rows:
        dtype = rows["rating"].dtype
        rows = rows.with_columns(
            map_categories(rows["rating"], lambda text: convert_likes(text).cast(dtype))
        )
    # A row without ids may be a footer with words in numeric columns, so it is not validated.
    ids = [role for role in ("file", *options.id_roles) if role in rows]
    has_ids = rows.select(pl.all_horizontal(pl.col(ids).is_not_null())).to_series()
    values_by_role = {
        role: get_categories(rows[role].filter(has_ids)) for role in roles if role in NUMERIC_ROLES
    }
    if not values_by_role:
        return rows
    separator = next(iter(roles.values())).table.separator
    decimal_mark = options.decimal or _choose_decimal_mark(
        pl.concat(values_by_role.values()), separator, report
    )
    parse = partial(parse_numbers, decimal_mark=decimal_mark)
    for role, values in values_by_role.items():
        invalid = values.filter(parse(values).is_null() & ~values.str.contains(MISSING_VALUE))
        if len(invalid):
            problem = f"{truncate_repr(invalid[0])} in {roles[role]} is not a number"
            if options.schema is not ITEM_FILE_SCHEMA:
                raise InputError(f"{problem}; correct it, or pass {format_flag(role, NONE)}")
            report.notes.append(
                f"{roles[role].table.name}: {problem}; such a {role} is taken as unknown"
            )
        rows = rows.with_columns(map_categories(rows[role], parse))
    return rows


def _choose_decimal_mark(values: pl.Series, separator: str | None, report: ImportReport) -> str:
    """Return the mark that the other values show, and ask if a value such as 1,234 needs one."""
    if separator is None:  # a stored number has a point, whichever mark the text cells have
        values = values.filter(
            ~values.str.contains(r"^-?\d+\.\d+$") | values.str.contains(AMBIGUOUS_NUMBER)
        )
    marks = detect_decimal_marks(values)
    if len(marks) == 1:
        return marks.pop()
    ambiguous = values.filter(parse_numbers(values, ".") != parse_numbers(values, ","))
    if separator != ";" and not marks:
        ambiguous = ambiguous.filter(ambiguous.str.contains(","))
    if len(ambiguous):
        answers = {"--decimal .": "the decimal mark is a point", "--decimal ,": "it is a comma"}
        report.add_question(f"the number {truncate_repr(ambiguous[0])} has two readings", answers)
    return "."


def _compute_amounts(rows: pl.DataFrame, roles: dict[str, Column]) -> pl.DataFrame:
    """Convert amounts per unit and rates to each line's `total` and `discount`."""
    quantity = get_quantity(rows)
    if "line_cost" in rows:
        rows = rows.with_columns(
            cost=pl.when(quantity != 0).then((pl.col("line_cost") / quantity).abs())
        )
    amounts = {"total": pl.col("total"), "price": pl.col("price") * quantity}
    if amounts.keys().isdisjoint(roles):
        return rows
    # Exports differ in the sign of a return's amount, and in that of a discount.
    gross = pl.coalesce(amount for role, amount in amounts.items() if role in rows)
    rows = rows.with_columns(total=pl.when(quantity < 0).then(-gross.abs()).otherwise(gross))
    factors = {"discount": pl.lit(1), "unit_discount": quantity.abs(), "discount_tax": pl.lit(-1)}
    if column := roles.get("discount_rate"):
        rate = pl.col("discount_rate").abs()
        is_percentage = rate.max() > 1
        # A percent sign makes a fraction, and so does a workbook's percent format.
        if not column.compute_match_rate("%") and WORKBOOK_FORMAT not in column.table.format:
            is_percentage |= (rate == rate.round()).all()
        divisor = pl.when(is_percentage).then(100).otherwise(1)
        factors["discount_rate"] = pl.col("total").abs() / divisor
    if discounts := [pl.col(role).abs() * factors[role] for role in factors if role in rows]:
        rows = rows.with_columns(discount=pl.sum_horizontal(discounts))
    return rows.drop("price", "line_cost", *factors.keys() - {"discount"}, strict=False)


def _compute_reversed_quantities(rows: pl.DataFrame, roles: dict[str, Column]) -> pl.DataFrame:
    quantities = []
    for role in REVERSAL_ROLES:
        if role not in rows:
            continue
        column = roles[role]
        if column.is_named(QUANTITY_HEADER):
            quantities.append(map_categories(rows[role], column.parse).abs())
        else:
            is_reversed = map_categories(rows[role], partial(_is_reversal, column))
            quantities.append(is_reversed.replace_strict({True: math.inf}, default=0.0))
    if not quantities:
        return rows
    rows = rows.with_columns(reversed_quantity=pl.sum_horizontal(quantities))
    return rows.drop(REVERSAL_ROLES, strict=False)


def _is_reversal(column: Column, values: pl.Series) -> pl.Series:
    """Mark the canceling statuses or, in other columns, every time, reason or true value."""
    is_set = ~(normalize_words(values).is_in(FALSE_WORDS) | values.str.contains(MISSING_TIME))
    if len(values) > MAX_CATEGORIES:
        return is_set
    outcomes = pl.Series(map(classify_status, values), dtype=pl.String)
    has_statuses = (outcomes != STATUS_UNKNOWN).any() and not column.is_named("reason")
    return outcomes == STATUS_CANCELLED if has_statuses else is_set & (outcomes != STATUS_SALE)
