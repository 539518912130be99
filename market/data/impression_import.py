"""Import a site's impressions, with their positions, propensities and clicks."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import polars as pl

from market.data.catalog import build_catalog, load_item_files
from market.data.ids import encode_ids, unify_ids
from market.data.import_report import ImportReport
from market.data.loading import load_rows
from market.data.options import ColumnName, ImportOptions
from market.data.parsing import get_categories, map_categories
from market.data.readers import find_sources, get_default_name
from market.data.recording import write_log
from market.data.roles import IMPRESSION_SCHEMA
from market.data.times import parse_time_column
from market.log.reader import Log
from strategies._utils.errors import InputError, truncate_repr

MAX_POSITION = 1000

_CLICKED = r"(?i)^(1([.,]0+)?|t|true|y|yes)$"
_NOT_CLICKED = r"(?i)^(0([.,]0+)?|f|false|n|no)$"


def import_impressions(
    files_or_frame: Any,
    out: str | Path | None = None,
    *,
    query: str | None = None,
    consumer: ColumnName = None,
    item: ColumnName = None,
    position: ColumnName = None,
    click: ColumnName = None,
    propensity: ColumnName = None,
    time: ColumnName = None,
    randomized: bool = False,
    allow_drops: str | Iterable[str] = (),
    ignore: str | Iterable[str | int] = (),
    items: Any = None,
    items_columns: Mapping[str, ColumnName] | None = None,
    step: str | None = None,
    day_first: bool | None = None,
    time_format: str | None = None,
    name: str | None = None,
    timezone: str | None = None,
    header: bool | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
) -> Log:
    """Import a table with one row per impression as an event log.

    The arguments that are not listed here are as in `import_history`.

    Args:
        consumer: The column of consumer ids. A row without one is a visit by a new consumer.
        position: The column of positions on the slate, from 0 or from 1.
        click: The column of booleans that mark the clicked impressions.
        propensity: The column of probabilities of showing that item in that position.
        randomized: Whether each row's item was assigned uniformly at random. Positions are then
            optional, and propensities default to 1 over the number of items.

    Raises:
        InputError: The input is invalid or ambiguous. The message lists all open questions.
    """
    options = ImportOptions.from_arguments(locals(), IMPRESSION_SCHEMA)
    sources = find_sources(files_or_frame)
    report = ImportReport()
    with report.collect_questions():
        item_file = load_item_files(options, report)
        rows = load_rows(sources, options, report)
        rows = report.drop_rows(rows, "no item", pl.col("item").is_null())
        report.require_rows(rows)
        rows = parse_time_column(rows, options, report)
        report.check_drop_rates(len(rows), options)
    rows, item_labels = encode_ids(unify_ids(rows, "item", report), "item")
    rows, consumer_labels = _encode_consumers(rows, report)
    if randomized and "propensity" not in rows:
        rows = rows.with_columns(propensity=1 / len(item_labels))
    rows = rows.select(
        "consumer",
        "item",
        "time",
        rank=_convert_positions_to_ranks(rows, report),
        clicked=_parse_clicks(rows["click"], report),
        propensity=_validate_propensities(rows, report),
    )
    item_catalog = build_catalog(item_labels, item_file, [], report)
    name = name or get_default_name(sources)
    return write_log(rows, consumer_labels.to_frame(), item_catalog, name, options, report)


def _encode_consumers(rows: pl.DataFrame, report: ImportReport) -> tuple[pl.DataFrame, pl.Series]:
    """Encode the consumers as `encode_ids` does, with a new unlabeled id for each anonymous row."""
    if "consumer" in rows and rows["consumer"].count():
        rows, labels = encode_ids(unify_ids(rows, "consumer", report), "consumer")
    else:
        rows = rows.with_columns(consumer=pl.lit(None, pl.Int32))
        labels = pl.Series("label", dtype=pl.String)
    anonymous_count = rows["consumer"].null_count()
    if anonymous_count:
        report.notes.append(f"{anonymous_count:,} rows have no consumer id, so each gets a new one")
    new_ids = pl.col("consumer").is_null().cum_sum().cast(pl.Int32) + len(labels) - 1
    rows = rows.with_columns(pl.col("consumer").fill_null(new_ids))
    return rows, labels.extend_constant(None, anonymous_count)


def _convert_positions_to_ranks(rows: pl.DataFrame, report: ImportReport) -> pl.Series | pl.Expr:
    if "position" not in rows:
        return pl.lit(1, pl.Int32)
    positions = rows["position"]
    is_valid = (positions.is_between(0, MAX_POSITION) & (positions % 1 == 0)).fill_null(False)
    if not is_valid.all():
        invalid = positions.filter(~is_valid)[0]
        expected = f"an integer from 0 to {MAX_POSITION:,}"
        actual = None if invalid is None else f"{invalid:g}"
        raise _make_value_error("position", expected, actual, report)
    if positions.min() == 0:
        report.notes.append("the positions count from 0, so each rank is one more")
        return positions.cast(pl.Int32) + 1
    return positions.cast(pl.Int32)


def _parse_clicks(cells: pl.Series, report: ImportReport) -> pl.Series:
    """Parse booleans. An empty cell is false, unless the column also has explicit false values."""
    values = get_categories(cells)
    is_false = values.str.contains(_NOT_CLICKED)
    invalid = values.filter(~is_false & ~values.str.contains(_CLICKED))
    if len(invalid) or (cells.has_nulls() and is_false.any()):
        actual = truncate_repr(invalid[0]) if len(invalid) else None
        raise _make_value_error("click", "1 or 0, true or false, or yes or no", actual, report)
    return map_categories(cells, lambda text: text.str.contains(_CLICKED)).fill_null(False)


def _validate_propensities(rows: pl.DataFrame, report: ImportReport) -> pl.Series | pl.Expr:
    if "propensity" not in rows:
        return pl.lit(None, pl.Float64)
    propensities = rows["propensity"]
    invalid = propensities.filter(~propensities.is_between(0, 1, "right"))
    if len(invalid):
        raise _make_value_error("propensity", "> 0 and <= 1", f"{invalid[0]:g}", report)
    if count := propensities.null_count():
        report.notes.append(f"{count:,} rows have no propensity, so `ope` will reject their steps")
    return propensities


def _make_value_error(
    role: str, expected: str, actual: str | None, report: ImportReport
) -> InputError:
    return InputError(
        f"each {role} in {report.column_names[role]} must be {expected}, got "
        f"{actual or 'a missing value'}; correct it, or specify another column with --{role}"
    )
