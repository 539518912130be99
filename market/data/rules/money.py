"""Rules that map prices, totals, discounts, refunds and costs. Values decide, not only headers."""

import math

import polars as pl

from market.data.column_mapping import ColumnMapping
from market.data.columns import Column, format_values, select_by_header
from market.data.roles import CURRENCY, DISCOUNT_ROLES, IGNORE, REFUND_ROLES
from market.data.rules import amounts, audit

_EXACT_DISCOUNT_HEADER = (
    r"^((line|item|lineitem|unit|order|cart|total) )*(discounts?|disc)"
    r"( (amount|amt|value|total|rate|percent|percentage|pct|per unit|per item))*( [a-z]{3})?$"
)
_CENTS = r"[.,]\d\d$"
_EXACT_COST_HEADER = r"^((total|line|item|product|standard) )*(costs?|cogs)( of goods.*)?$"


def map_amount(mapping: ColumnMapping) -> None:
    """Find the unit price or the line total. Of the two, only a total grows with the quantity."""
    if not mapping.is_unassigned("total") or "price" in mapping.overrides:
        return
    available = [column for column in mapping.unmapped_columns if column.is_nonzero]
    if any(column.is_named(amounts.FEE_HEADER) for column in available):  # "net" is then a payout
        available = [column for column in available if not column.is_named("net")]
    per_line = [column for column in available if not amounts.is_order_level(mapping, column)]
    totals = select_by_header(per_line, amounts.TOTAL_HEADERS)
    if column := mapping.roles.get("price") or next(iter(totals), None):
        exponents = _compute_quantity_exponents(mapping, column)
        if "price" not in mapping.roles:
            mapping.roles["total"] = column
            mapping.is_net |= column.is_named("net|paid")
            if 2 * (exponents.abs() < 0.3).sum() > len(exponents):
                mapping.ask_for_role(column, "does not grow with the quantity", "price", "total")
        elif _is_proportional(exponents) and not column.is_named("unit|each|per"):
            mapping.roles["total"] = mapping.roles.pop("price")
        elif (
            _is_proportional(exponents)
            or 2 * exponents.is_between(0.7, 1.3).sum() > len(exponents) > 1
        ):
            mapping.ask_for_role(column, "grows with the quantity", "total", "price")
    else:
        _map_unnamed_amount(mapping, available)


def ask_for_item_price(mapping: ColumnMapping) -> None:
    """Ask about an item file's unread money, if the purchases would otherwise have no revenue."""
    columns = list(filter(amounts.is_money, mapping.unmapped_columns))
    if columns and mapping.is_unassigned("price"):
        answers = {mapping.format_flag("price", column): "it is the price" for column in columns}
        mapping.add_question(
            "the item file has money", answers | {"--items-column price=none": "none is"}
        )


def check_currency(mapping: ColumnMapping) -> None:
    """Ask before adding amounts in several currencies."""
    amount = mapping.amount
    if amount is None or amount.is_named(CURRENCY):
        return
    currencies = {amount: amount.cells.str.extract(r"(\p{Sc}|[A-Z]{3})").drop_nulls()}
    for column in mapping.unmapped_columns:
        has_codes = column.compute_match_rate(f"(?i)^{CURRENCY}$") > 0.5
        if has_codes or column.is_named("^(order )?currency( code)?$"):
            currencies[column] = column.distinct_values
    for column, names in currencies.items():
        if names.n_unique() > 1:
            meaning = "you need no prices" if column is amount else "they are in one currency"
            answers = {
                "--query SQL": "SQL converts the amounts",
                mapping.format_flag(IGNORE, column): meaning,
            }
            mapping.add_question(
                f"{column} has several currencies: {format_values(names)}", answers
            )


def map_refunds(mapping: ColumnMapping) -> None:
    """Map an amount refunded, and the signed payment that sizes a refund row without a total."""
    returned = mapping.roles.get("returned")
    has_refunded_units = mapping.has_net_quantity or (returned and returned.is_numeric)
    has_order_events = "status" in mapping.roles and mapping.get_cells("item").has_nulls()
    for column in filter(amounts.is_money, mapping.unmapped_columns):
        if column.is_named(f"{amounts.SURCHARGE_HEADER}|{amounts.FEE_HEADER}"):
            continue
        if not column.is_named(amounts.REFUND_HEADER):
            if has_order_events and column.is_named("net|gross") and (column.numbers < 0).any():
                mapping.roles.setdefault("payment", column)
        elif (
            has_refunded_units
            or (mapping.is_net and "total" in mapping.roles)
            or not mapping.is_unassigned(*REFUND_ROLES)
        ):
            mapping.explanations[column] = "refunds that another column has"
        elif column.is_named("order"):
            mapping.roles["order_refund"] = column
        elif amounts.is_order_level(mapping, column):
            mapping.ask_for_role(column, "may be refunds", "order_refund", "refund", IGNORE)
        else:
            mapping.roles["refund"] = column


def map_discount(mapping: ColumnMapping) -> None:
    """Map a discount that the price does not include. The audit examines any further one."""
    is_settled = mapping.is_net or not {"total", *DISCOUNT_ROLES}.isdisjoint(mapping.overrides)
    for column in mapping.unmapped_columns:
        is_flag = column.is_in_range(0, 1, step=1) and not column.is_named(_EXACT_DISCOUNT_HEADER)
        if is_flag or not amounts.is_discount(column):
            continue
        if is_settled or "order_total" in mapping.roles or _is_net_of_discount(mapping, column):
            mapping.explanations[column] = audit.INCLUDED_DISCOUNTS
        elif mapping.is_unassigned(*DISCOUNT_ROLES):
            role, is_certain = _guess_discount_role(mapping, column)
            proven_role = audit.find_discount_role(mapping, column, role)
            if proven_role or (is_certain and column.is_named(_EXACT_DISCOUNT_HEADER)):
                mapping.roles[proven_role or role] = column
            else:
                mapping.ask_for_role(column, "may be a discount", role, *DISCOUNT_ROLES, IGNORE)


def map_cost(mapping: ColumnMapping) -> None:
    """Map a column named `cost`, for a unit or for the line as its relation to quantity shows."""
    for column in mapping.unmapped_columns:
        is_cost = column.is_named(_EXACT_COST_HEADER) and column.is_numeric
        if is_cost and mapping.is_unassigned("cost", "line_cost"):
            exponents = _compute_quantity_exponents(mapping, column)
            if len(exponents) or (mapping.quantities.abs() == 1).all():
                mapping.roles["line_cost" if _is_proportional(exponents) else "cost"] = column
            else:
                mapping.ask_for_role(column, "is a cost", "cost", "line_cost", IGNORE)


def _map_unnamed_amount(mapping: ColumnMapping, columns: list[Column]) -> None:
    """Ask about the column that most resembles a price, unless it is clearly the line total."""

    def is_total(column: Column) -> bool:
        return _is_proportional(_compute_quantity_exponents(mapping, column))

    def rank_column(column: Column) -> tuple[bool, bool, float]:
        totals = column.numbers * mapping.quantities
        is_factor = any(
            ((totals - other.numbers).abs() < 0.02).all()
            for other in columns
            if other is not column
        )
        return not amounts.is_order_level(mapping, column), is_factor, float(totals.abs().sum())

    # Some currencies have no cents, so beside a quantity any round number may be money.
    allows_integers = "quantity" in mapping.roles and not mapping.has_known_headers
    other_amounts = f"{amounts.SURCHARGE_HEADER}|{amounts.FEE_HEADER}|{amounts.DISCOUNT_HEADER}"
    candidates = []
    for column in columns:
        is_round = allows_integers and column.is_in_range(0, 1e8, step=10)
        is_amount = amounts.is_money(column) or is_round or is_total(column)
        if is_amount and not column.is_named(other_amounts):
            candidates.append(column)
    if not candidates:
        return
    column = max(candidates, key=rank_column)
    roles = ["total", "price"] if is_total(column) else ["price", "total"]
    if (
        len(candidates) == 1
        and is_total(column)
        and column.is_named("amount|total|revenue|sales|paid|spen[dt]")
    ):
        mapping.roles["total"] = column
    elif amounts.is_order_level(mapping, column):
        mapping.ask_for_role(column, "may be the total of each order", "total=none", *roles)
    else:
        mapping.ask_for_role(column, "may be money", *roles, "total=none")


def _guess_discount_role(mapping: ColumnMapping, column: Column) -> tuple[str, bool]:
    """Return the likeliest form of a discount, and whether it is certain."""
    prices = mapping.unit_prices.abs()
    is_amount = column.is_named("amount|amt|value|total") or column.compute_match_rate(r"\p{Sc}")
    if column.is_named("rate|percent|percentage|pct") or column.compute_match_rate("%"):
        return "discount_rate", True
    if column.is_named("unit|per item"):
        return "unit_discount", True
    if column.is_named("order|cart"):
        return "order_discount", True
    if not is_amount and column.is_in_range(0, 0.99):
        # A rate is not written like the prices, or would be negligible as an amount.
        has_cents = mapping.amount is not None and mapping.amount.compute_match_rate(_CENTS) == 1
        is_negligible = len(column.distinct_numbers) > 2 and 2 * (prices >= 10).sum() > len(prices)
        return "discount_rate", is_negligible or (
            has_cents and column.compute_match_rate(_CENTS) < 1
        )
    if not is_amount and column.is_in_range(0, 100, step=5):
        return "discount_rate", False
    exceeds_line = (column.numbers.abs() > prices * mapping.quantities.abs() + 0.01).any()
    if amounts.is_order_level(mapping, column):
        return "order_discount", exceeds_line
    return "discount", not exceeds_line


def _is_net_of_discount(mapping: ColumnMapping, discount: Column) -> bool:
    """Return whether discounted lines have lower prices than the same item's other lines.

    If no item has both kinds of line, the header of the price or total decides.
    """
    is_discounted = discount.numbers.fill_null(0) != 0
    lines = pl.DataFrame({"item": mapping.get_cells("item"), "price": mapping.unit_prices})
    base_price = pl.when(~is_discounted).then("price")
    lines = lines.with_columns(base=base_price).with_columns(pl.median("base").over("item"))
    reductions = (lines["base"] - lines["price"]).filter(is_discounted).drop_nulls()
    if len(reductions):
        return 2 * (reductions > amounts.ROUNDING_TOLERANCE).sum() > len(reductions)
    if total := mapping.roles.get("total"):
        return not total.is_named("price|sub ?total|row total|gross")
    return mapping.roles["price"].is_named("net|final|discounted|paid")


def _is_proportional(exponents: pl.Series) -> bool:
    return exponents.is_between(0.98, 1.02).sum() >= 0.6 * len(exponents) > 0


def _compute_quantity_exponents(mapping: ColumnMapping, column: Column) -> pl.Series:
    """Return the log-log slope of amount against quantity, between successive lines of an item.

    It is 0 for a unit price, and 1 for a line total.
    """
    items = mapping.get_cells("item")
    lines = pl.DataFrame({"item": items, "quantity": mapping.quantities, "amount": column.numbers})
    lines = lines.filter(pl.col("item").is_not_null(), pl.col("quantity") > 0, pl.col("amount") > 0)
    log_ratios = lines.select(pl.col("quantity", "amount").log().diff().over("item"))
    log_ratios = log_ratios.filter(pl.col("quantity").abs() > math.log(1.1))
    return log_ratios["amount"] / log_ratios["quantity"]
