"""Subtract the discounts of lines and of orders."""

import polars as pl

from market.data.import_report import STATUS_RETURN, ImportReport
from market.data.parsing import get_optional_column

_TOTAL = pl.col("total")
_DISCOUNT_COLUMNS = ("discount", "order_discount", "order_total")


def apply_discounts(rows: pl.DataFrame, report: ImportReport) -> pl.DataFrame:
    """Reduce each `total` to what was paid. An order's discount is shared by its lines' values."""
    if "total" in rows and not {*_DISCOUNT_COLUMNS}.isdisjoint(rows.columns):
        rows = rows.with_columns(_compute_line_discounts(rows))
        if "order_discount" in rows or "order_total" in rows:
            rows = rows.with_columns(is_copy=find_copies(rows, "file"))
            rows = rows.with_columns(discount=pl.col("discount") + _share_order_discounts(rows))
        rows = report.reduce_totals(
            rows, "discounts", _TOTAL.sign() * (_TOTAL.abs() - pl.col("discount")).clip(0)
        )
    return rows.drop(*_DISCOUNT_COLUMNS, "line", "is_copy", strict=False)


def get_order_keys(rows: pl.DataFrame) -> list[pl.Expr]:
    """Return the keys of a line's order. Without an id, an order is a consumer and a time."""
    keys = [pl.col(role) for role in ("consumer", "order") if role in rows]
    has_no_id = pl.col("order").is_null() if "order" in rows else pl.lit(True)
    return [
        *keys,
        pl.when(has_no_id).then("time" if "time" in rows else "file").alias("order_time"),
    ]


def find_copies(rows: pl.DataFrame, source: str) -> pl.Series:
    """Mark lines that an earlier `source`, such as a file, has. Equal lines in one are distinct."""
    is_copy = pl.repeat(False, len(rows), eager=True)
    if rows[source].n_unique() < 2:
        return is_copy
    roles = ("consumer", "item", "time", "order", "rating", "quantity", "total")
    keys = [role for role in roles if role in rows and role != source]
    candidates = rows.with_row_index().filter(pl.struct(keys).hash().is_duplicated())  # usually few
    occurrence = pl.int_range(pl.len()).over(source, *keys)
    copies = candidates.filter(~pl.struct(*keys, occurrence=occurrence).is_first_distinct())
    return is_copy.scatter(copies["index"], True)


def _compute_line_discounts(rows: pl.DataFrame) -> pl.Expr:
    """Move the discounts of a bundle's parts to the bundle, whose line is the one that is kept."""
    discount = get_optional_column("discount", 0.0).alias("discount")
    if "parent" not in rows or "line" not in rows:
        return discount
    is_bundle = pl.col("parent").is_null()
    part_discounts = (
        pl.when(~is_bundle).then(discount).sum().over("file", pl.coalesce("parent", "line"))
    )
    return pl.when(is_bundle).then(pl.max_horizontal(discount, part_discounts)).otherwise(0.0)


def _share_order_discounts(rows: pl.DataFrame) -> pl.Expr:
    is_sale = _TOTAL > 0
    if "parent" in rows:
        is_sale &= pl.col("parent").is_null()
    if "status" in rows:
        is_sale &= pl.col("status").ne_missing(STATUS_RETURN)
    keys = get_order_keys(rows)
    is_counted = is_sale & ~pl.col("is_copy")
    net = pl.when(is_sale).then(_TOTAL - pl.col("discount"))
    order_net = (net * is_counted).sum().over(keys)
    # An order's discount includes its lines' own, and may include one on postage.
    if "order_total" in rows:
        remainder = order_net - pl.max("order_total").over(keys)
    else:
        line_discounts = (pl.col("discount") * is_counted).sum().over(keys)
        remainder = pl.col("order_discount").abs().max().over(keys) - line_discounts
    return (remainder.clip(0) * net / order_net).fill_nan(0).fill_null(0)
