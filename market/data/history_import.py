"""Import a shop's ratings or order lines. docs/guides/importing.md specifies the rules."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import polars as pl

from market.data import catalog, ids, orders, ratings, segments
from market.data.discounts import apply_discounts, find_copies
from market.data.import_report import STATUS_NOT_PURCHASED, ImportReport
from market.data.loading import load_rows
from market.data.options import ColumnName, ImportOptions
from market.data.readers import Source, find_sources, get_default_name
from market.data.recording import write_log
from market.data.roles import HISTORY_SCHEMA
from market.data.statuses import apply_statuses
from market.data.times import parse_time_column
from market.log.reader import Log
from strategies._utils.errors import InputError

_BATCH_ROWS = 500_000


def import_history(
    files_or_frame: Any,
    out: str | Path | None = None,
    *,
    query: str | None = None,
    consumer: ColumnName = None,
    item: ColumnName = None,
    rating: ColumnName = None,
    time: ColumnName = None,
    quantity: ColumnName = None,
    price: ColumnName = None,
    total: ColumnName = None,
    order: ColumnName = None,
    columns: Mapping[str, ColumnName] | None = None,
    ignore: str | Iterable[str | int] = (),
    items: Any = None,
    items_columns: Mapping[str, ColumnName] | None = None,
    segment: ColumnName = None,
    consumers: Any = None,
    exclude: str | Iterable[str] = (),
    exclude_consumers: str | Iterable[str] = (),
    keep_statuses: str | Iterable[str] = (),
    exclude_statuses: str | Iterable[str] = (),
    zero_is_rating: bool | None = None,
    randomized: bool = False,
    allow_drops: str | Iterable[str] = (),
    step: str | None = None,
    day_first: bool | None = None,
    time_format: str | None = None,
    timezone: str | None = None,
    header: bool | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    name: str | None = None,
) -> Log:
    """Import ratings or order lines as an event log.

    Columns are detected from their headers and values. To specify one, pass its header, its number
    from 1, or "none" to leave the role unread. Other options that are None are detected too.

    Args:
        files_or_frame: A file, directory, glob pattern, Polars or pandas frame, or a list of those.
        out: A new or empty directory for the log. None keeps the log in memory.
        query: A SELECT statement whose result is imported. Each table is named after its file.
        consumer: The column of consumer ids.
        item: The column of item ids.
        rating: The column of ratings. Without one, the rows are purchases.
        time: The column of event times.
        quantity: The column of quantities, which are negative for returns.
        price: The column of unit prices.
        total: The column of amounts paid for whole lines.
        order: The column of order ids.
        columns: The columns of other roles, such as `{"status": "State"}`.
        ignore: Columns to leave unread.
        items: Files or frames of item attributes, in any form that `files_or_frame` accepts.
        items_columns: The columns of `items`, by role.
        segment: The column of each consumer's segment, such as their country.
        consumers: Files or frames with a row for each consumer, from which `segment` is read.
        exclude: Item ids to drop. "none" keeps postage and fees.
        exclude_consumers: Consumer ids to drop.
        keep_statuses: Statuses to count as sales.
        exclude_statuses: Statuses to count as canceled.
        zero_is_rating: Whether 0 is a rating, or means unrated.
        randomized: Whether each rated item was assigned to its consumer uniformly at random.
        allow_drops: Drop reasons that may apply to most rows, such as "no-consumer".
        step: The length of a step, such as "12h", "1d", "2w" or "1mo".
        day_first: Whether the day precedes the month in a date such as 01/02/2024.
        time_format: A strftime format, or a unit such as "seconds" or "days".
        timezone: The shop's zone, such as "Europe/Paris". By default, times stay as written.
        header: Whether the files have a header row.
        sheet: The only sheet to read from a workbook.
        encoding: The text encoding.
        separator: The field separator of delimited text.
        decimal: The decimal mark, "." or ",".
        name: The name of the log. By default, that of the file or directory.

    Returns:
        The log. Its `manifest.details` describe how the input was parsed and what was dropped.

    Raises:
        InputError: The input is invalid or ambiguous. The message lists all open questions.
    """
    options = ImportOptions.from_arguments(locals(), HISTORY_SCHEMA)
    sources = find_sources(files_or_frame)
    report = ImportReport()
    with report.collect_questions():
        rows, attributes, segment_values = _load_history(sources, options, report)
        has_ratings = "rating" in rows
        if randomized and not has_ratings:
            raise InputError(
                "--randomized needs an outcome for each row, but found no rating column; "
                "specify it with --rating, or pass --impressions if the outcome is a click"
            )
        # The prices of the remaining rows come last, so that they take precedence.
        attribute_sets = [attributes, catalog.aggregate_item_attributes(rows)]
        needs_prices = not has_ratings and "price" not in rows
        item_file = catalog.load_item_files(options, report, needs_prices=needs_prices)
        rows, item_labels = ids.encode_ids(rows, "item")
        item_catalog = catalog.build_catalog(item_labels, item_file, attribute_sets, report)
        if not has_ratings:
            rows, item_catalog = catalog.drop_charges(rows, item_catalog, options.exclude, report)
            report.require_rows(rows)
    rows, consumer_labels = ids.encode_ids(rows, "consumer")
    ids.warn_of_guest_id(rows, consumer_labels, report)
    consumer_table = consumer_labels.to_frame()
    if segment is not None or consumers is not None:
        purchase_counts = ids.count_rows_by_id(rows, "consumer")
        consumer_table = consumer_table.with_columns(
            segments.assign_segments(
                consumer_labels, purchase_counts, segment_values, options, report
            )
        )
    name = name or get_default_name(sources)
    return write_log(rows, consumer_table, item_catalog, name, options, report)


def _load_history(
    sources: list[Source], options: ImportOptions, report: ImportReport
) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame | None]:
    """Return the settled rows, and the item attributes and any segments from before settlement."""
    # Each stage rebinds `rows`, which frees the previous stage's memory.
    rows = load_rows(sources, options, report)
    rows = ratings.drop_incidental_ratings(rows, options, report)
    rows = apply_statuses(rows, options, report)
    if "total" in rows:
        report.amount_read = float(rows["total"].sum()) + sum(report.dropped_amounts.values())
    rows = orders.match_refunds(apply_discounts(rows, report))
    if "status" in rows:
        is_other_event = pl.col("status") == STATUS_NOT_PURCHASED
        rows = report.drop_rows(rows, STATUS_NOT_PURCHASED, is_other_event)
    if "parent" in rows:
        rows = report.drop_rows(rows, "part of another line", pl.col("parent").is_not_null())
    rows = report.drop_rows(rows, "no consumer", pl.col("consumer").is_null())
    is_order_refund = orders.is_refund(rows) & ("order" in rows and "rating" not in rows)
    rows = report.drop_rows(rows, "no item", pl.col("item").is_null() & ~is_order_refund)
    report.require_rows(rows)
    rows = parse_time_column(rows, options, report)
    for role, excluded_ids in ("consumer", options.exclude_consumers), ("item", options.exclude):
        rows = ids.exclude_ids(ids.unify_ids(rows, role, report), role, excluded_ids, report)
    rows = ratings.drop_unrated_rows(rows, options.zero_is_rating, report)
    attributes = catalog.aggregate_item_attributes(rows)
    segment_values = segments.count_segment_values(rows) if "segment" in rows else None
    rows = rows.drop(*catalog.ITEM_ATTRIBUTES, "parent", "segment", strict=False)
    rows = _settle_rows(rows, report)
    report.require_rows(rows)
    report.check_drop_rates(len(rows), options)
    return rows, attributes, segment_values


def _settle_rows(rows: pl.DataFrame, report: ImportReport) -> pl.DataFrame:
    """Settle batches of consumers, which bounds the peak memory. No rule spans two consumers."""
    settle = ratings.settle_ratings if "rating" in rows else orders.settle_orders
    batch_count = len(rows) // _BATCH_ROWS + 1
    batch_indices = rows["consumer"].to_physical() % batch_count
    results = []
    for index in range(batch_count):
        batch = rows.filter(batch_indices == index).rechunk()
        batch = report.drop_rows(batch, "also in another file", find_copies(batch, "file"))
        results.append(settle(batch, report))
    return pl.concat(results)
