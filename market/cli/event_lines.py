"""Events as the lines of structlog's console renderer, formatted a column at a time."""

from collections.abc import Iterator
from typing import Any

import polars as pl
from structlog.dev import ConsoleRenderer

from market.formatting import escape_control_characters
from market.log.events import iter_event_frames, join_lines
from market.log.reader import LogLike

DECIMALS = 4
EVENT_WIDTH = 12
CHUNK_ROWS = 25_000  # fewer than in a batch, so that the first lines appear sooner


def iter_console_lines(log: LogLike, consumer: str | None, *, colors: bool) -> Iterator[str]:
    """Yield `events(log, consumer)` as `event key=value ...`, in strings of many lines."""
    renderer = ConsoleRenderer(EVENT_WIDTH, colors=colors, sort_keys=False)
    frames = iter_event_frames(log, consumer)
    for events in (chunk for frame in frames for chunk in frame.iter_slices(CHUNK_ROWS)):
        fields = [_format_field(renderer, column) for column in events]
        line = pl.concat_str(fields, separator=" ", ignore_nulls=True)
        yield join_lines(events.select(line).to_series())


def _format_field(renderer: ConsoleRenderer, column: pl.Series) -> pl.Expr:
    """Format each non-null value of `column`. A call of `renderer` for each would be slow."""

    def render_value(value: Any) -> str:
        field = renderer(None, "", {column.name: escape_control_characters(str(value))})
        return field.ljust(EVENT_WIDTH) if column.name == "event" else field

    if column.dtype.is_numeric():
        numbers = _format_floats(column) if column.dtype.is_float() else column
        return pl.format(render_value("{}"), numbers)
    fields = {value: render_value(value) for value in column.drop_nulls().unique()}
    return pl.col(column.name).replace_strict(fields, default=None, return_dtype=pl.String)


def _format_floats(values: pl.Series) -> pl.Series:
    """Return `str(round(value, DECIMALS))` for each of `values`."""
    # Polars rounds differently near a tie, and has another notation for NaN and for large values.
    scaled = values.abs() * 10**DECIMALS
    indices = ((scaled > 1e12) | ((scaled % 1 - 0.5).abs() < 1e-3)).arg_true()
    texts = [str(round(value, DECIMALS)) for value in values.gather(indices)]
    return (
        values.round(DECIMALS).cast(pl.String).scatter(indices, pl.Series(texts, dtype=pl.String))
    )
