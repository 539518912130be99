"""Settle order lines: apply returns, refunds and cancellations, and merge an item's lines."""

import polars as pl

from market.data.discounts import get_order_keys
from market.data.import_report import STATUS_CANCELLED, STATUS_RETURN, ImportReport
from market.data.parsing import get_optional_column
from market.data.roles import REFUND_ROLES
from market.data.rows import get_quantity

_PAIR = ["consumer", "item"]
_QUANTITY = pl.col("quantity")
_TOTAL = pl.col("total")
_PRICE_TOLERANCE = 0.005


def is_refund(rows: pl.DataFrame) -> pl.Expr:
    """Mark the rows that reverse a sale: by a negative quantity or amount, or by their status."""
    masks = {
        "quantity": _QUANTITY < 0,
        "total": _TOTAL < 0,
        "status": pl.col("status") == STATUS_RETURN,
    }
    return pl.any_horizontal(
        pl.lit(False), *(masks[role] for role in masks if role in rows)
    ).fill_null(False)


def match_refunds(rows: pl.DataFrame) -> pl.DataFrame:
    """Give each refund the consumer of the sale that has its order id, and its item if any."""
    if "order" not in rows or not rows.select(is_refund(rows).any()).item():
        return rows
    orders = rows.select(pl.col("order").filter(is_refund(rows))).to_series()
    sales = (
        rows.filter(~is_refund(rows), pl.col("order").is_in(orders.implode()))
        .select("order", "item", buyer="consumer")
        .drop_nulls()
    )
    whole_orders = sales.with_columns(item=pl.lit(None, sales["item"].dtype))
    buyers = pl.concat([sales, whole_orders]).unique().unique(["order", "item"], keep="none")
    if buyers.is_empty():
        return rows
    keys = rows.select("order", "item")
    matches = keys.join(buyers, keys.columns, "left", nulls_equal=True, maintain_order="left")
    refund_buyer = pl.when(is_refund(rows)).then(matches["buyer"])
    return rows.with_columns(consumer=pl.coalesce(refund_buyer, "consumer"))


def settle_orders(rows: pl.DataFrame, report: ImportReport) -> pl.DataFrame:
    """Return one purchase per item and order, with its net `quantity` and any unit `price`."""
    has_prices = "total" in rows
    rows = rows.with_columns(
        quantity=get_quantity(rows), total=get_optional_column("total", pl.lit(None, pl.Float64))
    )
    refunded_consumers = rows.select(pl.col("consumer").filter(is_refund(rows))).to_series()
    if len(refunded_consumers):
        has_refund = rows["consumer"].is_in(refunded_consumers.implode())
        rows = pl.concat(
            [rows.filter(~has_refund), _apply_refunds(rows.filter(has_refund), report)]
        )
    rows = report.drop_rows(rows, "zero quantity", _QUANTITY == 0)
    if "status" in rows:
        rows = report.drop_rows(rows, STATUS_CANCELLED, _is_canceled(rows))
    if "reversed_quantity" in rows:
        remaining = (_QUANTITY - pl.col("reversed_quantity").fill_null(0)).clip(0)
        rows = _reduce_quantities(rows.with_columns(remaining=remaining), STATUS_CANCELLED, report)
    if "refund" in rows:
        rows = _reduce_by_share(rows, pl.col("refund").abs() / _TOTAL, report)
    if "order_refund" in rows and has_prices:
        share = pl.col("order_refund").abs().max() / _TOTAL.sum()
        rows = _reduce_by_share(rows, share.over(get_order_keys(rows)), report)
    merged = _merge_order_lines(rows, report)
    return merged if has_prices else merged.drop("price")


def _apply_refunds(rows: pl.DataFrame, report: ImportReport) -> pl.DataFrame:
    """Apply returns of units, and then credits, which are refunds of money or of whole orders."""
    unit_price = (_TOTAL / _QUANTITY).abs()
    paid = pl.when(~is_refund(rows) & (_QUANTITY > 0)).then(unit_price)
    is_price_paid = unit_price.is_between(
        paid.min() - _PRICE_TOLERANCE, paid.max() + _PRICE_TOLERANCE
    ).over(_PAIR)
    has_units = (_QUANTITY < 0) | _TOTAL.is_null() | is_price_paid.fill_null(False)
    is_return = is_refund(rows) & pl.col("item").is_not_null() & has_units
    columns = rows.columns
    rows = rows.with_columns(
        quantity=pl.when(is_return).then(-_QUANTITY.abs()).otherwise(_QUANTITY),
        is_credit=is_refund(rows) & ~is_return,
    )
    has_return = rows.select(
        ((_QUANTITY < 0) & ~pl.col("is_credit")).any().over(_PAIR) & ~pl.col("is_credit")
    ).to_series()
    rows = pl.concat([rows.filter(~has_return), _apply_returns(rows.filter(has_return), report)])
    if rows["is_credit"].any():
        rows = _apply_credits(rows, report)
    return rows.select(columns)


def _apply_returns(rows: pl.DataFrame, report: ImportReport) -> pl.DataFrame:
    """Subtract each negative quantity from its own order, or else from the latest earlier units."""
    time = pl.col("time")
    sort_keys = [time]
    if "order" in rows:
        order = pl.col("order")
        order_time = pl.when(order.is_null()).then(time).otherwise(time.min().over(*_PAIR, order))
        # Without times, only the order id relates a return to its purchase.
        is_return_order = (_QUANTITY < 0).all().over(*_PAIR, order)
        sort_keys = [order_time, is_return_order, order.cast(pl.String)]
    rows = report.drop_rows(rows, "zero quantity", _QUANTITY == 0)
    rows = rows.sort(*sort_keys, _QUANTITY < 0, _TOTAL / _QUANTITY, _QUANTITY, descending=True)
    # In reverse time order, a line keeps the units that raise the running total to a new maximum.
    peak = _QUANTITY.cum_sum().cum_max().clip(0)
    rows = rows.with_columns(remaining=(peak - peak.shift(fill_value=0)).over(_PAIR).round(9))
    rows = report.drop_rows(rows, STATUS_RETURN, _QUANTITY < 0)
    return _reduce_quantities(rows, "cancelled later", report)


def _apply_credits(rows: pl.DataFrame, report: ImportReport) -> pl.DataFrame:
    """Share each credit among the lines of its order and item, else its item, else its order."""
    is_credit = pl.col("is_credit")
    # A credit without an amount is for a whole order, unless another column shows a part.
    default_share = pl.lit(1.0)
    if "payment" in rows:
        payments = pl.col("payment")
        default_share = (payments.abs() / payments.filter(~is_credit).sum()).fill_null(1)
    for role in REFUND_ROLES:
        if role in rows:
            rows = rows.with_columns(
                pl.when(~is_credit).then(role),
                amount=get_optional_column("amount", pl.coalesce("total", role)),
            )
    amount = get_optional_column("amount", "total").abs()
    share = (
        pl.when(amount.is_null())
        .then(default_share)
        .otherwise(amount / _TOTAL.filter(~is_credit).sum())
    )
    for roles in (["order", "item"], ["item"], ["order"]):
        if all(role in rows for role in roles):
            has_keys = pl.all_horizontal(pl.col(roles).is_not_null())
            is_matched = is_credit & has_keys & (~is_credit).any()
            rows = rows.with_columns(
                share=share.filter(is_matched).sum().over("consumer", *roles),
                is_matched=is_matched.over("consumer", *roles),
            )
            rows = report.drop_rows(rows, STATUS_RETURN, pl.col("is_matched"))
            rows = _reduce_by_share(rows, pl.col("share"), report)
    rows = report.drop_rows(rows, "negative price", is_credit & (_TOTAL < 0))
    return report.drop_rows(rows, STATUS_RETURN, is_credit)


def _is_canceled(rows: pl.DataFrame) -> pl.Expr:
    """Mark canceled lines. Some exports have the status only on an order's first line."""
    is_canceled = pl.col("status") == STATUS_CANCELLED
    if "reversed_quantity" in rows:
        is_reversed = pl.col("reversed_quantity").is_infinite()
        is_canceled = pl.when(is_canceled.is_not_null()).then(is_canceled | is_reversed)
    order_keys = ["time", "order"] if "order" in rows else ["time"]
    has_order_key = pl.any_horizontal(pl.col(order_keys).is_not_null())
    return is_canceled.fill_null(is_canceled.any().over("consumer", *order_keys) & has_order_key)


def _reduce_quantities(rows: pl.DataFrame, reason: str, report: ImportReport) -> pl.DataFrame:
    """Reduce each quantity to the column `remaining`, and record the money removed."""
    rows = report.drop_rows(rows, reason, pl.col("remaining") == 0)
    rows = report.reduce_totals(rows, reason, _TOTAL * (pl.col("remaining") / _QUANTITY))
    return rows.with_columns(quantity="remaining").drop("remaining")


def _reduce_by_share(rows: pl.DataFrame, share: pl.Expr, report: ImportReport) -> pl.DataFrame:
    """Refund a share of each line's total. A line that is refunded in full is no purchase."""
    rows = rows.with_columns(share=share.fill_nan(0).fill_null(0).round(12))
    rows = report.drop_rows(rows, "cancelled later", pl.col("share") >= 1)
    return report.reduce_totals(rows, "refunded in part", _TOTAL * (1 - pl.col("share")))


def _merge_order_lines(rows: pl.DataFrame, report: ImportReport) -> pl.DataFrame:
    priced_quantity = pl.when(_TOTAL.is_not_null()).then(_QUANTITY).otherwise(0).sum()
    price = (_TOTAL.sum() / priced_quantity).round(9).fill_nan(None)
    merged = rows.group_by("item", *get_order_keys(rows)).agg(
        pl.min("time"), _QUANTITY.sum(), price=price
    )
    report.dropped_rows["merged within an order"] += len(rows) - len(merged)
    return merged.drop("order_time")
