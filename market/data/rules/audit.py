"""Test each unread column of money against the revenue, by arithmetic that needs no language."""

from itertools import combinations

import attrs
import numpy as np
import polars as pl
from numpy.typing import NDArray

from market.data.column_mapping import MEANING_BY_ROLE, ColumnMapping
from market.data.columns import SAMPLE_ROWS, Column
from market.data.discounts import apply_discounts, find_copies, get_order_keys
from market.data.import_report import ImportReport
from market.data.roles import DISCOUNT_ROLES, ID_HEADER, IGNORE, rank_header
from market.data.rows import get_quantity, parse_rows
from market.data.rules import amounts
from market.data.statuses import is_non_sale_status

INCLUDED_DISCOUNTS = "discounts that the revenue reflects"

_MAX_ERROR_SHARE = 0.005  # of the revenue; a larger error is comparable to a strategy's gain
_MAX_ERROR_RATE = 0.05  # of the lines or orders
_MAX_TERMS = 3  # in the difference between a total and the revenue
_MAX_TERM_CANDIDATES = 12
_MAX_SEARCH_ROWS = 500
_MAX_SALES_TAX_RATE = 0.115
_MAX_VAT_RATE = 0.28
_DEDUCTION_HEADER = f"{amounts.FEE_HEADER}|costs?|cogs|profit|margin"

Values = NDArray[np.float64]


@attrs.frozen
class _Ledger:
    """A sample's lines, or its orders. `unread` has magnitudes, with NaN for an empty cell."""

    is_by_order: bool
    quantity: Values
    gross: Values
    revenue: Values
    unread: dict[Column, Values]

    def is_zero(self, values: Values) -> NDArray[np.bool_]:
        """Mark the values that the rounding of each unit's price can explain."""
        return np.abs(values) <= amounts.ROUNDING_TOLERANCE * (1 + self.quantity)

    def is_tax(self, values: Values) -> NDArray[np.bool_]:
        """Mark the values that can be a sales tax, or VAT, whose rate is a multiple of 0.5%."""
        rates = values / self.gross.clip(amounts.ROUNDING_TOLERANCE)
        is_vat = self.is_zero(values - np.round(rates * 200) / 200 * self.gross)
        max_rates = np.where(is_vat, _MAX_VAT_RATE, _MAX_SALES_TAX_RATE)
        return np.asarray((rates > -0.001) & (rates <= max_rates))

    def is_negligible(self, errors: Values) -> bool:
        """Return whether `errors`, apart from rounding, are rare and small beside the revenue."""
        is_present = ~np.isnan(errors)
        sizes = np.abs(errors[is_present & ~self.is_zero(errors)])
        is_rare = len(sizes) <= _MAX_ERROR_RATE * is_present.sum()
        return bool(is_rare and sizes.sum() <= _MAX_ERROR_SHARE * self.revenue[is_present].sum())


def audit_amounts(mapping: ColumnMapping) -> None:
    """Explain each unread column of money, and ask about those that contradict the revenue."""
    roles_by_column = {}
    explanations = dict(mapping.explanations)
    for column, ledger in _sample_ledgers(mapping, mapping.roles).items():
        if _is_discounted_total(mapping, ledger, column):
            mapping.roles["total"] = column
            audit_amounts(mapping)
            return
        if explanation := _explain_column(mapping, ledger, column, explanations):
            explanations[column] = explanation
        if column in explanations:
            continue
        if amounts.is_money(column):
            explanations[column] = "not part of the revenue"
        if "total" in mapping.options.columns:  # a specified total is the amount paid
            continue
        if mapping.is_unassigned(*DISCOUNT_ROLES) and _ask_for_discount(mapping, ledger, column):
            audit_amounts(mapping)
            return
        roles = _propose_roles(mapping, ledger, column)
        if roles and ("total" not in mapping.overrides or not {*roles}.isdisjoint(DISCOUNT_ROLES)):
            roles_by_column[column] = roles
    mapping.explanations = {
        column: text for column, text in explanations.items() if amounts.is_money(column)
    }
    if roles_by_column:
        _ask_about_conflicts(mapping, roles_by_column)


def find_discount_role(mapping: ColumnMapping, discount: Column, guess: str) -> str | None:
    """Return a form of `discount` with which some total becomes exact, preferring `guess`."""

    def find_exact_totals(roles: dict[str, Column]) -> set[Column]:
        return {
            column
            for column, ledger in _sample_ledgers(mapping, roles, discount).items()
            if ledger.is_negligible(_fit_terms(ledger, column)[1])
        }

    known_totals = find_exact_totals(mapping.roles)
    roles = (
        role
        for role in dict.fromkeys([guess, *DISCOUNT_ROLES])
        if find_exact_totals(mapping.roles | {role: discount}) - known_totals
    )
    return next(roles, None)


def _is_discounted_total(mapping: ColumnMapping, ledger: _Ledger, column: Column) -> bool:
    """Return whether `column` is named as the line's total, and shows discounts that are unread."""
    if not mapping.is_unassigned("total", *DISCOUNT_ROLES) or "price" in mapping.overrides:
        return False
    discounts = np.nan_to_num(ledger.gross - ledger.unread[column])
    discounts = discounts[~ledger.is_zero(discounts)]
    has_fees = any(other.is_named(amounts.FEE_HEADER) for other in ledger.unread)
    is_reduced = len(discounts) > 0 and bool(discounts.min() > 0) and not has_fees
    return is_reduced and _is_total(column) and _propose_roles(mapping, ledger, column) == ["total"]


def _ask_for_discount(mapping: ColumnMapping, ledger: _Ledger, column: Column) -> bool:
    """Ask about the only amount that `column` subtracts, if any, and return whether it has one."""
    subtracted = [term for term, sign in _fit_terms(ledger, column)[0].items() if sign < 0]
    if len(subtracted) != 1 or subtracted[0].is_named(amounts.SURCHARGE_HEADER):
        return False
    role = "order_discount" if amounts.is_order_level(mapping, subtracted[0]) else "discount"
    mapping.ask_for_role(subtracted[0], f"is subtracted in {column}", role, IGNORE)
    return True


def _ask_about_conflicts(mapping: ColumnMapping, roles_by_column: dict[Column, list[str]]) -> None:
    """Ask one question, each of whose answers resolves every conflicting column."""
    ignore_flags = {column: mapping.format_flag(IGNORE, column) for column in roles_by_column}
    answers = {}
    for column, roles in sorted(roles_by_column.items(), key=lambda pair: pair[1] != ["total"]):
        for role in roles:
            others = [
                flag
                for other, flag in ignore_flags.items()
                if other is not column and role != "total"
            ]
            answers[" ".join([mapping.format_flag(role, column), *others])] = MEANING_BY_ROLE[role]
    answers[" ".join(ignore_flags.values())] = "the revenue is right"
    names = " and ".join(map(str, roles_by_column))
    mapping.add_question(
        f"the money in {names} contradicts the revenue from {mapping.amount}", answers
    )


def _sample_ledgers(
    mapping: ColumnMapping, roles: dict[str, Column], omitted: Column | None = None
) -> dict[Column, _Ledger]:
    """Return the ledger against which to test each unread column, largest column first."""
    columns = {
        f"c{column.index}": column
        for column in mapping.unmapped_columns
        if column.is_nonzero and not column.is_named(ID_HEADER) and column is not omitted
    }
    if not columns:
        return {}
    cells = mapping.table.frame
    if key := roles.get("order") or roles.get("consumer"):  # keeps orders whole, even if shuffled
        stride = mapping.table.count_rows() // SAMPLE_ROWS + 1
        cells = cells.filter(pl.col(f"c{key.index}").hash() % stride == 0)
    sample = cells.head(5 * SAMPLE_ROWS).collect(engine="streaming")
    sample = sample.with_columns(
        column.parse(sample[name]).abs().alias(name) for name, column in columns.items()
    )
    rows = parse_rows(sample.lazy(), roles, mapping.options, ImportReport(), extras=list(columns))
    rows = rows.with_columns(quantity=get_quantity(rows), gross="total")
    keys = get_order_keys(rows)
    is_sale = (pl.col("total") >= 0) & (pl.col("quantity") > 0)
    if "item" in rows:  # a row of totals has none
        is_sale &= pl.col("item").is_not_null()
    if "status" in rows:  # one order can have several events
        others = list(filter(is_non_sale_status, rows["status"].unique().drop_nulls()))
        is_sale &= ~pl.col("status").cast(pl.String).is_in(others).fill_null(False)
        keys += [pl.col("time")] if "time" in rows else []
    rows = apply_discounts(rows, ImportReport())
    rows = rows.filter(~find_copies(rows, "file"))
    # An order's amounts may or may not reflect its refunds, so such an order is not tested.
    lines = rows.with_columns(is_complete=is_sale.all().over(keys)).filter(is_sale)
    order_level = {
        name
        for name, column in columns.items()
        if amounts.is_order_level(mapping, column)
        # Lines of equal value make their totals look like an order's.
        and not any(
            ((lines[name] - lines[total]).abs() < 0.01).all() for total in ("gross", "total")
        )
    }
    sums = [pl.max(name) if name in order_level else pl.sum(name) for name in columns]
    orders = (
        lines.filter("is_complete")
        .group_by(keys, maintain_order=True)
        .agg(pl.sum("quantity", "gross", "total"), *sums)
    )
    by_line, by_order = (
        _Ledger(
            frame is orders,
            frame["quantity"].to_numpy(),
            frame["gross"].to_numpy(),
            frame["total"].to_numpy(),
            {column: frame[name].to_numpy() for name, column in columns.items()},
        )
        for frame in (lines, orders)
    )
    return {
        column: by_order if name in order_level else by_line
        for name, column in sorted(columns.items(), key=lambda pair: -lines[pair[0]].sum())
        if lines[name].count()
    }


def _explain_column(
    mapping: ColumnMapping, ledger: _Ledger, column: Column, explanations: dict[Column, str]
) -> str | None:
    """Return what `column` is if it agrees with the revenue, and explain its terms."""
    values = ledger.unread[column]
    is_paid = column.is_named("paid|net|grand")
    if column.is_named(amounts.SURCHARGE_HEADER) and not column.is_named("incl?|including|with"):
        return "tax or postage"
    if column.is_named("invoiced|due|balance|outstanding"):
        return "the progress of payment"
    if column.is_named(_DEDUCTION_HEADER):
        return "a fee, a cost or what remains"
    if ledger.is_negligible(values - ledger.revenue):
        return "the revenue again"
    if ledger.is_negligible(values - ledger.gross) and not is_paid:
        return "the value before discounts"
    if not ledger.is_by_order and not is_paid and ledger.is_tax(values - ledger.gross).all():
        return "the value with tax, or before discounts"
    discounts = ledger.gross - ledger.revenue
    scales = (1, ledger.gross, ledger.gross / 100)  # for an amount, a fraction and a percentage
    if discounts.any() and any(
        ledger.is_negligible(values * scale - discounts) for scale in scales
    ):
        return INCLUDED_DISCOUNTS
    is_unit_price = column.is_named("price|msrp|rrp") or mapping.is_attribute(column)
    is_unit_price &= not (ledger.is_by_order or is_paid or _is_total(column))
    if is_unit_price and ledger.is_negligible((ledger.revenue - values * ledger.quantity).clip(0)):
        return "a list price"
    signs, residuals = _fit_terms(ledger, column)
    subtracted = [other for other, sign in signs.items() if sign < 0]
    if subtracted or not ledger.is_negligible(residuals.clip(max=0)):
        others = ledger.unread if column.is_named("net") else subtracted
        has_fees = any(other.is_named(amounts.FEE_HEADER) for other in others)
        return "a payout, after fees" if has_fees else None
    for other in signs:
        explanations.setdefault(other, f"a part of {column.name}")
    # What remains can be tax, postage at a flat rate, or the postage of a whole order.
    postage = sum(
        np.nan_to_num(ledger.unread[other])
        for other in ledger.unread
        if other.is_named(amounts.SURCHARGE_HEADER) and other is not column
    )
    is_explained = (residuals <= discounts + postage) | ledger.is_tax(residuals)
    is_explained |= ledger.is_tax(residuals * ledger.gross / ledger.revenue.clip(0.01))
    excess = np.where(is_explained, 0, residuals).round(2)
    rates, counts = np.unique(excess, return_counts=True)
    excess[np.isin(excess, rates[counts > max(1, len(excess) / 20)])] = 0
    is_postage = ledger.is_by_order and 2 * np.nansum(excess) < ledger.revenue.sum()
    return "a total with other amounts" if is_postage or ledger.is_negligible(excess) else None


def _fit_terms(ledger: _Ledger, column: Column) -> tuple[dict[Column, int], Values]:
    """Find the other columns that, added to or subtracted from the revenue, give `column`.

    Returns:
        The sign of each term, and the residuals. No terms are used unless most entries match.
    """
    differences = ledger.unread[column] - ledger.revenue
    others = [
        other
        for other, values in ledger.unread.items()
        if other is not column and np.nansum(values) < ledger.gross.sum()
    ]
    others = sorted(others, key=amounts.is_money, reverse=True)[:_MAX_TERM_CANDIDATES]
    terms = [sign * np.nan_to_num(ledger.unread[other]) for other in others for sign in (1, -1)]
    indices = np.flatnonzero(~np.isnan(differences))[:_MAX_SEARCH_ROWS]
    probes = [term[indices] for term in terms]

    def count_matches(subset: tuple[int, ...]) -> float:
        errors = differences[indices] - sum(probes[index] for index in subset)
        count = int((np.abs(errors) < 2 * amounts.ROUNDING_TOLERANCE).sum())
        return count if subset else max(count, len(indices) / 2)

    sizes = range(_MAX_TERMS + 1)
    best = max(
        (subset for size in sizes for subset in combinations(range(len(terms)), size)),
        key=count_matches,
    )
    signs = {others[index // 2]: (-1) ** index for index in best}
    return signs, differences - sum(terms[index] for index in best)


def _propose_roles(mapping: ColumnMapping, ledger: _Ledger, column: Column) -> list[str]:
    """Return the roles by which an unexplained column could change the revenue."""
    values = ledger.unread[column]
    is_present = ~np.isnan(values) & (ledger.revenue > 0)
    readings = (
        {"order_total": values}
        if ledger.is_by_order
        else {"total": values, "price": values * ledger.quantity}
    )
    match_counts = {
        role: ledger.is_zero(readings[role] - ledger.revenue).sum() for role in readings
    }
    role = max(readings, key=lambda role: (match_counts[role], column.is_named(role)))
    ratios = readings[role][is_present] / ledger.revenue[is_present]
    similar_count = ((ratios > 0.4) & (ratios < 2.5)).sum()
    is_similar = amounts.is_money(column) and similar_count > 0.8 * len(ratios)
    is_similar &= column.is_named(amounts.MONEY_HEADER) or not mapping.is_attribute(column)
    is_partial_match = len(values) > match_counts[role] >= 0.25 * len(values)
    if (is_similar or _is_total(column) or is_partial_match) and not amounts.is_discount(column):
        return [role]
    is_sparse = np.mean(~(values > 0)) >= 0.2 and np.mean(values > ledger.gross) <= 0.05
    if is_sparse and ledger.is_by_order and not mapping.has_known_headers:
        return [IGNORE, "order_discount"]  # postage is more likely
    if amounts.is_discount(column) or (is_sparse and not mapping.has_known_headers):
        return ["order_discount", "discount"] if ledger.is_by_order else list(DISCOUNT_ROLES)
    return []


def _is_total(column: Column) -> bool:
    return rank_header(column.header, amounts.TOTAL_HEADERS) is not None
