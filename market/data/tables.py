"""A table of cells: find its header, and stack it with the tables that have the same one."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median_high
from typing import Self
from uuid import uuid4

import attrs
import polars as pl

from market.data.options import ImportOptions
from market.data.roles import count_known_headers, normalize_header
from strategies._utils.errors import InputError

HEADER_SEARCH_ROWS = 50
MAX_COLUMNS = 2000
WORKBOOK_FORMAT = "a workbook"
SHEET_SEPARATOR = ", sheet "  # between a workbook's path and a sheet's name, in `Table.files`

Row = Sequence[str | None]


@attrs.frozen(eq=False)
class Table:
    """The cells below a header.

    Attributes:
        files: The files or sheets, as messages name them.
        format: The description of the format that the manifest stores.
        frame: The columns c0, c1, ... A stacked table also has `file`, which indexes `files`.
        headers: The header of each column, or None for each if there is no header row.
        separator: The field separator of delimited text.
        preamble: The rows that precede the data, which end with any header.
    """

    files: list[str]
    format: str
    frame: pl.LazyFrame
    headers: Row
    separator: str | None = None
    preamble: Sequence[Row] = ()

    @classmethod
    def from_frame(cls, frame: pl.LazyFrame, name: str = "frame", format: str = "a frame") -> Self:
        """Wrap a frame whose column names are the headers."""
        headers = frame.collect_schema().names()
        cells = frame.select(pl.nth(index).alias(f"c{index}") for index in range(len(headers)))
        return cls([name], format, cells, headers)

    @property
    def name(self) -> str:
        other_count = len(self.files) - 1
        return f"{self.files[0]} and {other_count:,} more" if other_count else self.files[0]

    @property
    def keys(self) -> list[str]:
        """The normalized headers."""
        return [normalize_header(header or "") for header in self.headers]

    def count_rows(self) -> int:
        """Return the number of rows, including empty ones."""
        return int(self.frame.select(pl.len()).collect().item())


def find_header(rows: Sequence[Row], options: ImportOptions) -> tuple[Row, Sequence[Row]]:
    """Return `Table.headers` and `Table.preamble`, given the first rows of a file."""
    stripped = list(map(_strip_row, rows))
    width = max(map(len, stripped))
    if width > MAX_COLUMNS:
        raise InputError(f"the file has {width} columns; the maximum is {MAX_COLUMNS}")
    index = None if options.header is False else _find_header_index(stripped, options)
    if index is None:
        return [None] * max(width, 1), []
    return stripped[index], stripped[: index + 1]


def stack_tables(tables: Iterable[Table], directory: Path) -> list[Table]:
    """Concatenate the tables that have the same headers, so that they are mapped once."""
    groups: dict[tuple[str, ...], list[Table]] = {}
    for table in tables:
        groups.setdefault(tuple(sorted(map(repr, table.headers))), []).append(table)
    return [_stack_group(group, directory) for group in groups.values()]


def save_frame(frame: pl.LazyFrame, directory: Path) -> pl.LazyFrame:
    """Evaluate `frame` to a file in the temporary `directory`, so that rereading it is cheap."""
    path = make_parquet_path(directory)
    frame.sink_parquet(path, compression="lz4", statistics=False)
    return pl.scan_parquet(path, glob=False)


def make_parquet_path(directory: Path) -> Path:
    """Return an unused path in the temporary `directory`."""
    return directory / f"{uuid4().hex}.parquet"


def _stack_group(tables: list[Table], directory: Path) -> Table:
    first = tables[0]
    frames = []
    for index, table in enumerate(tables):
        frame = table.frame
        if table.headers != first.headers:
            frame = frame.rename(dict(zip(_sort_columns(table), _sort_columns(first), strict=True)))
        frames.append(frame.with_columns(file=pl.lit(index, pl.UInt32)))
    frame = pl.concat(frames, how="diagonal")
    return attrs.evolve(
        first,
        files=[table.name for table in tables],
        format=" or ".join(dict.fromkeys(table.format for table in tables)),
        frame=save_frame(frame, directory) if len(tables) > 1 else frame,
        preamble=[row for table in tables for row in table.preamble[:-1]] + [first.headers],
    )


def _sort_columns(table: Table) -> list[str]:
    indices = sorted(range(len(table.headers)), key=lambda index: table.headers[index] or "")
    return [f"c{index}" for index in indices]


def _find_header_index(rows: list[list[str]], options: ImportOptions) -> int | None:
    requested = [
        normalize_header(name) for name in options.columns.values() if not name.isdecimal()
    ]
    match_counts = [count_known_headers(row, options.schema | {"": requested}) for row in rows]
    if max(match_counts) > 1:
        return match_counts.index(max(match_counts))
    value_counts = [sum(map(bool, row)) for row in rows]
    if not any(value_counts):
        return None
    median_count = median_high(filter(None, value_counts))
    index = next(index for index, count in enumerate(value_counts) if count >= median_count)
    # Unknown headers must not be read as data. Data has a digit, or a value that recurs below.
    is_data = any(
        re.search(r"\d", cell)
        or any(row[column : column + 1] == [cell] for row in rows[index + 1 :])
        for column, cell in enumerate(rows[index])
        if cell
    )
    return index if options.header or (match_counts[index] and requested) or not is_data else None


def _strip_row(row: Row) -> list[str]:
    """Strip each cell, and remove the nulls that pad a short row."""
    width = max((index + 1 for index, cell in enumerate(row) if cell is not None), default=0)
    return [(cell or "").strip() for cell in row[:width]]
