"""Classify order statuses and event types by their words, as sales or otherwise."""

import re
import shlex
from collections.abc import Iterable

import polars as pl

from market.data.discounts import find_copies
from market.data.import_report import (
    STATUS_CANCELLED,
    STATUS_NOT_PURCHASED,
    STATUS_RETURN,
    STATUS_SALE,
    STATUS_UNKNOWN,
    ImportReport,
)
from market.data.options import ImportOptions
from market.data.parsing import get_optional_column, map_categories
from market.data.roles import to_words
from strategies._utils.errors import InputError, make_unknown_name_error, truncate_repr

REVERSAL_PATTERN = (
    r"cancel(l?ed|l?ations?|s)?|refund(ed|s)?|return(ed|s)?|void(ed)?|charge ?back|reversed"
)

_FAILED = r"fail(ed|ure)?|declined|denied|rejected|expired"
_UNPAID = r"un ?paid|(not( yet)?|never) paid|(awaiting|pending|no) payment|payment pending"
_VIEW_EVENT = (
    r"(page|product)?view(ed|s)?|pv|click(ed|s)?|impression|(addto|removefrom)?carts?|wish ?list"
)
_BROWSING_EVENT = (
    rf"{_VIEW_EVENT}|search|(addto|removefrom)?basket|wish ?listed|fav(ou?rited?)?|(dis|un)?liked?|"
    r"(begin|start) checkout|brows(e|ed|ing)|select (item|promotion)|session start|first visit|"
    r"add (payment|shipping) info|scroll|user engagement"
)
_PURCHASED = r"purchased?|bought|buy|sale|sold|transaction"
_PURCHASE_EVENT = (
    rf"((item|product|ecommerce|in app) )?({_PURCHASED})( (item|product|completed?))?|"
    r"orders?( (placed|completed?))?|(place|placed|completed?) (order|purchase)|payment"
)
# The first pattern that matches whole words of a status determines its outcome.
_RULES = {
    rf"(part(ly|ial|ially)?|not|no) ({REVERSAL_PATTERN})": STATUS_SALE,
    rf"({REVERSAL_PATTERN})( request)? ({_FAILED})": STATUS_SALE,
    rf"{REVERSAL_PATTERN}|{_FAILED}|{_UNPAID}": STATUS_CANCELLED,
    r"abandoned|fraud(ulent)?|draft|deleted|trash": STATUS_CANCELLED,
    rf"(not( yet)?|no|never) ({_PURCHASED}|completed?|successful|confirmed|approved)": (
        STATUS_UNKNOWN
    ),
    rf"{_PURCHASED}|^({_PURCHASE_EVENT})$|paid|complete(d)?|success(ful)?|collect": STATUS_SALE,
    _BROWSING_EVENT: STATUS_NOT_PURCHASED,
    r"(un)?(shipped|fulfilled)|delivered|dispatched|invoiced|confirmed|approved": STATUS_SALE,
    r"processing|^(received|ordered)$": STATUS_SALE,
}
_OUTCOME_DTYPE = pl.Enum(
    [STATUS_SALE, STATUS_UNKNOWN, STATUS_CANCELLED, STATUS_RETURN, STATUS_NOT_PURCHASED]
)
_MAX_LISTED_STATUSES = 40
_MAX_UNKNOWN_SHARE = 0.01  # of the sales; a larger error is comparable to a good strategy's gain


def classify_status(status: str) -> str:
    """Return the `STATUS_*` outcome that the words of `status` indicate."""
    words = to_words(status)
    matches = (outcome for rule, outcome in _RULES.items() if re.search(rf"\b({rule})\b", words))
    return next(matches, STATUS_UNKNOWN)


def is_non_sale_status(value: str) -> bool:
    """Return whether `value`, from any column, is unambiguously a status other than a sale."""
    filler = "order|item|product|payment|page|detail|add|added|to|by|customer|wc"
    status = f"{REVERSAL_PATTERN}|failed|declined|un ?paid|{_VIEW_EVENT}"
    return bool(re.fullmatch(f"(({filler}) )*({status})( ({filler}))*", to_words(value)))


def apply_statuses(
    rows: pl.DataFrame, options: ImportOptions, report: ImportReport
) -> pl.DataFrame:
    """Replace each `status` by its outcome, and make the total of a refund negative."""
    if "status" not in rows:
        if options.keep_statuses or options.exclude_statuses:
            raise InputError(
                "--keep-status and --exclude-status require a status column; "
                "specify it with --column status=COL"
            )
        return rows
    column_name = report.column_names["status"]
    counts = rows["status"].drop_nulls().value_counts().cast({"status": pl.String})
    row_counts = dict(counts.sort("count", "status", descending=[True, False]).iter_rows())
    kept = _match_statuses(row_counts, options.keep_statuses)
    excluded = _match_statuses(row_counts, options.exclude_statuses)
    if conflicts := sorted(kept & excluded):
        raise InputError(f"status {conflicts[0]!r} is in both --keep-status and --exclude-status")
    outcomes = {status: classify_status(status) for status in row_counts}
    overrides = dict.fromkeys(kept, STATUS_SALE) | dict.fromkeys(excluded, STATUS_CANCELLED)
    purchases = [status for status in outcomes if re.fullmatch(_PURCHASE_EVENT, to_words(status))]
    if "rating" in rows:
        events = _select_statuses(outcomes, STATUS_NOT_PURCHASED)
        is_rated_event = rows["status"].is_in(events) & rows["rating"].is_not_null()
        if "rating" not in options.columns and is_rated_event.any():
            answers = {"--rating none": "you want the purchases", "--rating COL": "the ratings"}
            report.add_question(
                f"events such as {events[0]!r} in {column_name} have ratings", answers
            )
        canceled = _select_statuses(outcomes | overrides, STATUS_CANCELLED)
        outcomes = dict.fromkeys(canceled, STATUS_CANCELLED)
    else:
        outcomes = _resolve_outcomes(rows, outcomes, overrides, purchases, report)
    row_outcomes = map_categories(
        rows["status"],
        lambda text: text.replace_strict(
            outcomes, default=STATUS_SALE, return_dtype=_OUTCOME_DTYPE
        ),
    )
    is_purchase_event = rows["status"].is_in(purchases)
    rows = rows.with_columns(row_outcomes)
    if "total" in rows and STATUS_RETURN in outcomes.values():
        rows = rows.with_columns(
            total=pl.when(status=STATUS_RETURN).then(-pl.col("total").abs()).otherwise("total")
        )
    if purchases and {"order", "time"} <= {*rows.columns}:  # a reloaded page repeats its event
        is_event = is_purchase_event & rows["order"].is_not_null()
        is_copy = is_event.clone().scatter(
            is_event.arg_true(), find_copies(rows.filter(is_event), "time")
        )
        rows = report.drop_rows(rows, "sent twice", is_copy)
    report.parsing["statuses"] = {
        outcome: {status: row_counts[status] for status in _select_statuses(outcomes, outcome)}
        for outcome in _OUTCOME_DTYPE.categories
        if outcome in outcomes.values()
    }
    return rows


def _select_statuses(outcomes: dict[str, str], outcome: str) -> list[str]:
    return [status for status in outcomes if outcomes[status] == outcome]


def _match_statuses(statuses: Iterable[str], names: list[str]) -> set[str]:
    """Return the `statuses` that equal one of `names`, ignoring case."""
    requested = {name.strip().casefold() for name in names}
    if missing := sorted(requested - {status.casefold() for status in statuses}):
        raise make_unknown_name_error("status", missing[0], statuses)
    return {status for status in statuses if status.casefold() in requested}


def _resolve_outcomes(
    rows: pl.DataFrame,
    outcomes: dict[str, str],
    overrides: dict[str, str],
    purchases: list[str],
    report: ImportReport,
) -> dict[str, str]:
    """Apply the defaults, by which an unknown order status is a sale, and an event type is not.

    Args:
        rows: The rows, with their statuses as text.
        outcomes: The outcome that each status's words indicate, by descending frequency.
        overrides: The outcomes that the user specified.
        purchases: The statuses that name a purchase event.
        report: Receives a question if the words do not determine which rows are sales.
    """
    is_event_log = STATUS_NOT_PURCHASED in outcomes.values()
    has_only_codes = {*outcomes.values()} == {STATUS_UNKNOWN} and len(outcomes) > 1
    unresolved = {status: outcomes[status] for status in outcomes if status not in overrides}
    other_sales = [
        status for status in _select_statuses(unresolved, STATUS_SALE) if status not in purchases
    ]
    # An unknown status without items, such as a payout, matters only if it may be a refund.
    with_items = set(rows["status"].filter(rows["item"].is_not_null()).unique())
    is_credit = (get_optional_column("total", 0.0) < 0) & pl.col("consumer").is_not_null()
    relevant = with_items | set(rows.filter(is_credit)["status"].unique())
    unknown = [
        status for status in _select_statuses(unresolved, STATUS_UNKNOWN) if status in relevant
    ]
    itemless = {*_select_statuses(outcomes, STATUS_UNKNOWN)} - with_items
    resolved = outcomes | dict.fromkeys(itemless, STATUS_NOT_PURCHASED)
    ambiguous = []
    if STATUS_SALE in overrides.values() and (is_event_log or has_only_codes):
        resolved |= dict.fromkeys(unknown + other_sales, STATUS_NOT_PURCHASED)
    elif is_event_log and purchases:
        ambiguous = other_sales
        resolved |= dict.fromkeys(unknown, STATUS_NOT_PURCHASED)
    elif unknown:
        # A constant status distinguishes no rows. Excluding an unknown status accepts the others.
        excluded = _select_statuses(overrides, STATUS_CANCELLED)
        is_accepted = len(outcomes) == 1 or STATUS_UNKNOWN in map(outcomes.get, excluded)
        is_material = not is_accepted and _compute_share(rows, unknown) > _MAX_UNKNOWN_SHARE
        if is_material or is_event_log or (not overrides and (has_only_codes or purchases)):
            ambiguous = unknown
        report.notes.append(
            "statuses that were not recognised count as sales; "
            "to leave one out, add --exclude-status STATUS"
        )
    if ambiguous:
        has_sales = STATUS_SALE in (outcomes | overrides).values()
        _ask_for_sales(ambiguous[:_MAX_LISTED_STATUSES], 0 if has_sales else 1, report)
    resolved |= {
        status: outcome
        for status, outcome in overrides.items()
        if outcome == STATUS_SALE or status not in itemless
    }
    if purchases:  # a refund is then an event of its own
        refunds = (status for status in outcomes if to_words(status) in ("refund", "return"))
        resolved |= {status: STATUS_RETURN for status in refunds if resolved[status] != STATUS_SALE}
    return resolved


def _compute_share(rows: pl.DataFrame, statuses: list[str]) -> float:
    """Return the share that `statuses` have, by rows or by money if that is larger."""
    is_selected = pl.col("status").is_in(statuses)
    amount = get_optional_column("total", 0.0).abs()
    amount_share = pl.when(is_selected).then(amount).sum() / (amount.sum() + 1e-9)
    return float(rows.select(pl.max_horizontal(is_selected.mean(), amount_share)).item())


def _ask_for_sales(statuses: list[str], sale_count: int, report: ImportReport) -> None:
    """Ask about `statuses`, and propose that the first `sale_count` are sales."""

    def format_flags(kept_count: int) -> str:
        return " ".join(
            f"--{'keep' if index < kept_count else 'exclude'}-status {shlex.quote(status)}"
            for index, status in enumerate(statuses)
        )

    names = ", ".join(map(truncate_repr, statuses))
    report.add_question(
        f"cannot determine which of {names} in {report.column_names['status']} are sales; "
        "keep or exclude each, and keep a refund that has a negative amount",
        {format_flags(sale_count): "that is right", format_flags(len(statuses)): "all are sales"},
    )
