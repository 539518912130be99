"""Give each consumer one segment, from a column of the history or of a consumer file."""

from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from market.data.column_mapping import ColumnMapping
from market.data.columns import Column, format_values, select_by_header
from market.data.ids import NULL_ID, normalize_ids
from market.data.import_report import ImportReport
from market.data.loading import load_tables
from market.data.options import ImportOptions
from market.data.readers import convert_read_errors, find_sources
from market.data.roles import CONSUMER_FILE_SCHEMA, normalize_header, rank_header
from market.formatting import format_count
from market.log.schema import ALL_SEGMENTS
from strategies._utils.errors import InputError, truncate_repr

MAX_SEGMENTS = 12  # each adds a row for every step, metric and run, and a panel to some charts
POOLED_SEGMENT = "(other)"
MISSING_SEGMENT = "(missing)"
# A fitted market's scenario has the segments "existing" and "new", and calls a remainder "other".
RESERVED_NAMES = {ALL_SEGMENTS, "existing", "new", "other", POOLED_SEGMENT, MISSING_SEGMENT}


def count_segment_values(rows: pl.DataFrame) -> pl.DataFrame:
    """Return each `consumer` and `segment` of `rows`, with its last `time` and its `row_count`."""
    counts = rows.group_by("consumer", "segment").agg(pl.max("time"), row_count=pl.len())
    return counts.cast({"consumer": pl.String, "segment": pl.String})


def assign_segments(
    labels: pl.Series,
    purchase_counts: pl.Series,
    history_values: pl.DataFrame | None,
    options: ImportOptions,
    report: ImportReport,
) -> pl.Series:
    """Return the segment of each consumer, and note how the values were changed.

    Args:
        labels: The label of each consumer id.
        purchase_counts: The number of purchases of each consumer id.
        history_values: The result of `count_segment_values`, or None to read `options.consumers`.
        options: The import's options.
        report: Receives the notes.

    Raises:
        InputError: A consumer file is invalid, or no consumer has a value.
    """
    consumers = pl.DataFrame({"consumer": normalize_ids(labels), "purchases": purchase_counts})
    if history_values is None:
        values, column_name = _read_consumer_files(consumers["consumer"], options, report)
    else:
        values = history_values
        column_name = _get_history_header(report, "segment")
    values = values.with_columns(consumer=normalize_ids(values["consumer"]))
    values = _normalize_values(values.join(consumers, "consumer", "semi"))
    if values.is_empty():
        raise InputError(f"no consumer has a value in {truncate_repr(column_name)}")

    if conflict_count := values.filter(pl.col("consumer").is_duplicated())["consumer"].n_unique():
        rule = "latest" if values["time"].count() else "most frequent"
        report.notes.append(
            f"{truncate_repr(column_name)} has several values for "
            f"{format_count(conflict_count, 'consumer')}; each gets their {rule} one"
        )
    values = values.sort(
        "time", "row_count", "segment", descending=[True, True, False], nulls_last=True
    ).unique("consumer", keep="first")
    consumers = consumers.join(values, "consumer", "left", maintain_order="left")
    names = _choose_names(consumers, column_name, report)
    segments = consumers["segment"].replace_strict(names, default=None).fill_null(MISSING_SEGMENT)

    sizes = segments.value_counts().sort("count", "segment", descending=[True, False])
    entries = (f"{truncate_repr(name)} ({count:,})" for name, count in sizes.rows())
    report.notes.append(
        f"the segments from {truncate_repr(column_name)}, with their numbers of consumers, are "
        + ", ".join(entries)
    )
    return segments


def _get_history_header(report: ImportReport, role: str) -> str:
    """Return the first header that has `role` in the history. An empty file has no roles."""
    groups = (group["columns"] for group in report.parsing["history"])
    return next((columns[role] for columns in groups if role in columns), "")


def _normalize_values(values: pl.DataFrame) -> pl.DataFrame:
    """Drop missing values, and merge those that differ only in case, spacing or encoding."""
    # "NA" is kept, because it is also North America and Namibia.
    text = normalize_ids(pl.col("segment").str.replace_all(r"\s+", " ").str.strip_chars())
    segment = pl.col("segment")
    values = values.with_columns(segment=text).filter(segment != "", ~segment.str.contains(NULL_ID))
    values = values.with_columns(segment.mode().max().over(segment.str.to_lowercase()))
    return values.group_by("consumer", "segment").agg(pl.max("time"), pl.sum("row_count"))


def _choose_names(
    consumers: pl.DataFrame, column_name: str, report: ImportReport
) -> dict[str, str]:
    """Map each value to its segment. The smallest are pooled, and reserved names get a suffix."""
    totals = consumers.drop_nulls("segment").group_by("segment").agg(pl.sum("purchases"))
    values = totals.sort("purchases", "segment", descending=[True, False])["segment"].to_list()
    names = dict.fromkeys(values[MAX_SEGMENTS:], POOLED_SEGMENT)
    if names:
        report.notes.append(
            f"{truncate_repr(column_name)} has {len(values):,} values; all but the {MAX_SEGMENTS} "
            f"with the most purchases are pooled as {POOLED_SEGMENT!r}"
        )
    for value in values[:MAX_SEGMENTS]:
        name = value
        while name.lower() in RESERVED_NAMES or (name != value and name in values):
            name += f" ({column_name})"
        names[value] = name
    return names


def _read_consumer_files(
    keys: pl.Series, options: ImportOptions, report: ImportReport
) -> tuple[pl.DataFrame, str]:
    """Return the files' values as `count_segment_values` does, and the name of their column."""
    history_header = _get_history_header(report, "consumer")
    id_headers = [normalize_header(history_header), *CONSUMER_FILE_SCHEMA["consumer"]]
    file_options = ImportOptions(
        schema=CONSUMER_FILE_SCHEMA | {"consumer": id_headers},
        columns={"segment": options.segment},
        encoding=options.encoding,
    )
    frames = []
    with TemporaryDirectory(prefix="recmarket-") as directory:
        sources = find_sources(options.consumers)
        for table in load_tables(sources, file_options, Path(directory), report):
            with convert_read_errors(table.name):
                mapping = ColumnMapping(table, file_options, report)
                if all(column.is_empty for column in mapping.columns):
                    raise InputError("the file has no rows of data")
                id_column = _find_id_column(mapping, keys)
                column = mapping.roles.get("segment") or _find_segment_column(mapping, id_column)
                cells = _read_cells(id_column), _read_cells(column)
                frames.append(pl.DataFrame(cells, ["consumer", "segment"]))
    if not frames:
        raise InputError("consumers is empty; pass one or more files")
    rows = pl.concat(frames).drop_nulls("consumer").with_columns(time=pl.lit(None, pl.Datetime))
    return count_segment_values(rows), column.name


def _find_id_column(mapping: ColumnMapping, keys: pl.Series) -> Column:
    """Return the column that has the history's ids, as a file may have both ids and emails."""
    patterns = mapping.options.schema["consumer"]
    ranks = {column: rank_header(column.header, patterns) for column in mapping.columns}
    candidates = [column for column in mapping.columns if ranks[column] is not None]
    if not mapping.has_header:
        candidates = mapping.columns[:1]
    if not candidates:
        raise InputError(
            "no column is named as the consumer's id; name it as in the history, or consumer"
        )
    candidates.sort(key=lambda column: ranks[column] or 0)
    counts = [
        keys.is_in(normalize_ids(_read_cells(column)).implode()).sum() for column in candidates
    ]
    if not max(counts):
        raise InputError(
            f"no id in {candidates[0]}, such as {format_values(candidates[0].cells, 2)}, is among "
            f"the history's consumers, such as {format_values(keys, 2)}"
        )
    # Row numbers can match more ids by chance, so the header decides among the plausible columns.
    pairs = zip(candidates, counts, strict=True)
    return next(column for column, count in pairs if 2 * count > max(counts))


def _find_segment_column(mapping: ColumnMapping, id_column: Column) -> Column:
    others = [column for column in mapping.unmapped_columns if column is not id_column]
    matches = select_by_header(others, CONSUMER_FILE_SCHEMA["segment"]) or others
    if len(matches) != 1:
        names = ", ".join(map(str, matches or mapping.columns))
        raise InputError(f"pass --segment with the column of segments; choose from {names}")
    return matches[0]


def _read_cells(column: Column) -> pl.Series:
    """Read the whole column, of which `column.cells` is only a sample."""
    return column.table.frame.select(f"c{column.index}").collect().to_series().str.strip_chars()
