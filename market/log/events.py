"""A log's tables as one chronological stream of events."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from market.log.reader import Log, LogLike, read_log
from strategies._utils.errors import InputError, truncate_repr

BATCH_ROWS = 200_000

_BEFORE_VISITS, _DURING_VISITS, _AFTER_VISITS = range(3)
# The event name and the phase of the step, by table.
_EVENT_TYPES = {
    "switches": ("switch", _BEFORE_VISITS),
    "visits": ("visit", _DURING_VISITS),
    "impressions": ("impression", _DURING_VISITS),
    "purchases": ("purchase", _DURING_VISITS),
    "changes": ("change", _AFTER_VISITS),
}
_SORT_KEYS = ("phase", "consumer_index")  # temporary columns that order the events of a step


def events(log: LogLike, consumer: int | str | None = None) -> Iterator[dict[str, Any]]:
    """Iterate over a log's events in chronological order.

    Args:
        log: A log or its directory.
        consumer: Keep only this consumer's events, and the switches. In imported data, this is the
            imported id.

    Returns:
        A dict for each event, with its type under `event` and the non-null columns of its row.
        Consumers and items have their imported ids, if any.
    """
    frames = iter_event_frames(log, consumer)
    rows = (row for frame in frames for row in frame.iter_rows(named=True))
    return ({name: value for name, value in row.items() if value is not None} for row in rows)


def iter_event_frames(log: LogLike, consumer: int | str | None = None) -> Iterator[pl.DataFrame]:
    """Iterate over `events(log, consumer)` in frames, with null for a field that an event lacks."""
    return map(_merge_events, _iter_batches(read_log(log), consumer))


def iter_json_lines(log: LogLike, consumer: int | str | None = None) -> Iterator[str]:
    """Yield `events(log, consumer)` as JSON Lines, in strings of many lines."""
    for batch in _iter_batches(read_log(log), consumer):
        lines = _merge_events(pl.collect_all(map(_encode_json, batch), engine="streaming"))
        yield join_lines(lines["line"])


def join_lines(lines: pl.Series) -> str:
    """Concatenate `lines`, with a line break after each."""
    return lines.to_frame().write_csv(include_header=False, quote_style="never")


def apply_labels(log: Log, rows: pl.DataFrame) -> pl.DataFrame:
    """Replace the consumer and item indices in `rows` by imported ids, if `log` has any."""
    for column, table in ("consumer", log.consumers), ("item", log.items), ("context", log.items):
        if column in rows and _is_real(table).any():
            rows = rows.with_columns(get_display_ids(table).gather(rows[column]).alias(column))
    return rows


def get_display_ids(table: pl.DataFrame) -> pl.Series:
    """Return the label of each consumer or item, or else its index as text."""
    index = pl.nth(0).cast(pl.String)
    is_real = _is_real(table)
    if is_real.any():  # a bare index could be mistaken for an imported id
        prefix = pl.when(is_real).then(pl.lit("anonymous:")).otherwise(pl.lit("new:"))
        index = pl.concat_str(prefix, index)
    return table.select(pl.coalesce("label", index)).to_series()


def _is_real(table: pl.DataFrame) -> pl.Series:
    """Return whether each consumer or item is from imported data, even if its label is private."""
    is_real = table["label"].is_not_null()
    if "history_consumer" in table:
        is_real |= table["history_consumer"].is_not_null()
    return is_real


def _find_consumer_index(log: Log, consumer: int | str) -> int:
    ids = get_display_ids(log.consumers)
    index = ids.index_of(str(consumer))
    if index is None:
        partial_matches = ids.filter(ids.str.contains(str(consumer), literal=True))
        hint = f"; did you mean {partial_matches[0]!r}?" if len(partial_matches) else ""
        raise InputError(f"this log has no consumer {truncate_repr(consumer)}{hint}")
    return index


def _iter_batches(log: Log, consumer: int | str | None) -> Iterator[list[pl.DataFrame]]:
    """Iterate over ranges of steps of about `BATCH_ROWS` events, with a frame for each table."""
    tables = {table: log.scan(table) for table in _EVENT_TYPES}
    if consumer is not None:
        index = _find_consumer_index(log, consumer)
        for table in tables.keys() - {"switches"}:
            tables[table] = tables[table].filter(consumer=index)
    step_ranges = (
        pl.concat(rows.group_by("step").len() for rows in tables.values())
        .group_by("step")
        .agg(pl.col("len").sum().cast(pl.Int64))
        .sort("step")
        .group_by(pl.col("len").cum_sum() // BATCH_ROWS, maintain_order=True)
        .agg(first=pl.col("step").min(), last=pl.col("step").max())
    )
    return (
        [
            _to_events(log, table, rows.filter(pl.col("step").is_between(first, last)).collect())
            for table, rows in tables.items()
        ]
        for _, first, last in step_ranges.collect().iter_rows()
    )


def _to_events(log: Log, table: str, rows: pl.DataFrame) -> pl.DataFrame:
    """Add the event name, titles, labels and `_SORT_KEYS`, and drop the all-null columns."""
    event, phase = _EVENT_TYPES[table]
    consumer_index = rows["consumer"] if "consumer" in rows else pl.lit(None, pl.Int32)
    if "item" in rows and "title" in log.items:
        rows.insert_column(rows.columns.index("item") + 1, log.items["title"].gather(rows["item"]))
    used_columns = [column.name for column in rows if column.count() or column.name == "step"]
    rows = apply_labels(log, rows.select(used_columns))
    rows = rows.with_columns(event=pl.lit(event), phase=phase, consumer_index=consumer_index)
    return rows.select("event", pl.exclude("event"))


def _encode_json(rows: pl.DataFrame) -> pl.LazyFrame:
    """Encode each event in the column `line`, without its null fields."""
    line = pl.struct(pl.exclude(_SORT_KEYS)).struct.json_encode()
    if any(column.has_nulls() for column in rows.drop(_SORT_KEYS)):
        # A quote inside a JSON string is always escaped, so this cannot match a user's text.
        line = line.str.replace_all(r',"\w+":null', "")
    return rows.lazy().select("step", *_SORT_KEYS, line=line)


def _merge_events(batch: list[pl.DataFrame]) -> pl.DataFrame:
    merged = pl.concat(batch, how="diagonal_relaxed")
    return merged.sort("step", *_SORT_KEYS, maintain_order=True).drop(_SORT_KEYS)
