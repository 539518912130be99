"""Read files and data frames of every supported format as tables."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from market.data.options import ImportOptions
from market.data.parsing import AMBIGUOUS_NUMBER, disambiguate_numbers
from market.data.tables import (
    HEADER_SEARCH_ROWS,
    SHEET_SEPARATOR,
    WORKBOOK_FORMAT,
    Table,
    find_header,
)
from market.data.text_files import MAX_BYTES, OPENERS, read_text_file
from strategies._utils.errors import (
    InputError,
    make_unknown_name_error,
    prefix_errors,
    truncate_repr,
)

_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_ARCHIVE_SUFFIXES = {".zip", ".tar", ".tgz", ".7z", ".rar"}
_PARQUET_SUFFIXES = {".parquet", ".pq"}
_TEXT_SUFFIXES = {".csv", ".tsv", ".txt", ".dat", ".data", ".inter", ".json", ".jsonl", ".ndjson"}
_DOCUMENTATION_FILE = r"(?i)(read.?me|licen[cs]e|copying|notes?)\b.*\.txt"

Source = Path | Table


def find_sources(inputs: Any) -> list[Source]:
    """Expand a data frame, file, directory or glob pattern, or a collection of those."""
    if isinstance(inputs, pl.DataFrame | pl.LazyFrame):
        return [Table.from_frame(inputs.lazy())]
    if type(inputs).__module__.startswith("pandas") and hasattr(inputs, "columns"):
        return [_convert_pandas_frame(inputs)]
    if isinstance(inputs, str | os.PathLike):
        return list(_find_files(Path(inputs)))
    if isinstance(inputs, Sequence | Iterator | set) and not isinstance(inputs, bytes):
        return [source for element in inputs for source in find_sources(element)]
    raise InputError(
        f"cannot import {truncate_repr(inputs)}; pass files, or a Polars or pandas frame"
    )


def get_default_name(sources: list[Source]) -> str:
    """Return the default name of a log: that of its only file, or of its files' directory."""
    paths = {source.resolve() for source in sources if isinstance(source, Path)}
    if len(paths) == 1:
        return paths.pop().name.partition(".")[0] or "history"
    is_on_one_drive = len({path.anchor for path in paths}) == 1
    return (Path(os.path.commonpath(paths)).name if is_on_one_drive else "") or "history"


def read_tables(source: Source, options: ImportOptions, directory: Path) -> list[Table]:
    """Read the table of `source`, or one table for each non-empty sheet of a workbook.

    The tables are lazy, and are readable only while the temporary `directory` exists.
    """
    if isinstance(source, Table):
        return [source]
    suffix = source.suffix.lower()
    with convert_read_errors(source):
        if source.stat().st_size > MAX_BYTES:
            raise InputError(f"the file is larger than {MAX_BYTES >> 30} GB")
        if suffix in _ARCHIVE_SUFFIXES or ".tar." in source.name:
            raise InputError("the file is an archive; extract it, and pass the extracted files")
        if suffix in _WORKBOOK_SUFFIXES:
            return _read_workbook(source, options)
        if suffix in _PARQUET_SUFFIXES:
            frame = pl.scan_parquet(source.absolute(), glob=False, hive_partitioning=False)
            return [Table.from_frame(frame, str(source), "Parquet")]
        return [read_text_file(source, options, directory)]


@contextmanager
def convert_read_errors(name: object) -> Iterator[None]:
    """Name the file in any error. Lazy Polars may detect a corrupt file at any `collect`."""
    with prefix_errors(name):
        try:
            yield
        except (pl.exceptions.PolarsError, OSError) as error:
            raise InputError(f"cannot read the file: {str(error).splitlines()[0]}") from None


def _find_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        suffixes = {*_TEXT_SUFFIXES, *OPENERS, *_PARQUET_SUFFIXES, *_WORKBOOK_SUFFIXES}
        candidates = [
            file
            for file in path.iterdir()
            if file.suffix.lower() in suffixes
            and not file.name.startswith((".", "~$"))
            and not re.fullmatch(_DOCUMENTATION_FILE, file.name)
        ]
    else:  # not every shell expands glob patterns
        candidates = list(map(Path, glob.glob(str(path))))  # noqa: PTH207
    files = sorted(file for file in candidates if file.is_file())
    if not files:
        raise InputError(f"{path} has no data files" if path.is_dir() else f"no such file: {path}")
    return files


def _read_workbook(path: Path, options: ImportOptions) -> list[Table]:
    import fastexcel

    try:
        workbook = fastexcel.read_excel(path)
        if options.sheet not in (None, *workbook.sheet_names):
            raise make_unknown_name_error("sheet", options.sheet, workbook.sheet_names)
        names = [options.sheet] if options.sheet else workbook.sheet_names
        sheets = {name: _read_sheet(workbook, name) for name in names}
    except fastexcel.FastExcelError as error:
        raise InputError(f"cannot read the workbook: {str(error).splitlines()[0]}") from None
    tables = []
    for name, cells in sheets.items():
        if len(cells):
            headers, preamble = find_header(cells.head(HEADER_SEARCH_ROWS).rows(), options)
            frame = cells.lazy().slice(len(preamble)).select(pl.nth(range(len(headers))))
            file_name = f"{path}{SHEET_SEPARATOR}{name}"
            tables.append(Table([file_name], WORKBOOK_FORMAT, frame, headers, preamble=preamble))
    if not tables:
        raise InputError("the workbook is empty")
    return tables


def _read_sheet(workbook: Any, name: str) -> pl.DataFrame:
    text = workbook.load_sheet(name, header_row=None, dtypes="string").to_polars()
    # As a boolean, every number is non-null and all text is null, even text that looks numeric.
    booleans = workbook.load_sheet(name, header_row=None, dtypes="boolean").to_polars()
    return pl.select(
        pl.when(boolean.is_null())
        .then(cell)
        .otherwise(disambiguate_numbers(pl.lit(cell)))
        .alias(f"c{index}")
        for index, (cell, boolean) in enumerate(zip(text, booleans, strict=True))
    )


def _convert_pandas_frame(frame: Any) -> Table:
    """Convert one column at a time, because `pl.from_pandas` requires PyArrow."""
    if any(name and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    if frame.columns.has_duplicates:
        duplicate = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"the frame has two columns named {truncate_repr(duplicate)}")
    columns = {}
    for name, column in frame.items():
        values = column.to_numpy()
        if values.dtype.kind not in "iufM" or values.dtype != column.dtype:
            cells = column.astype(object).where(column.notna(), None)
            values = pl.Series(list(map(_convert_pandas_cell, cells)), strict=False)
        elif values.dtype.kind == "M":  # Polars has no time unit as coarse as seconds
            values = values.astype("datetime64[us]")
        columns[str(name)] = values
    return Table.from_frame(pl.LazyFrame(columns))


def _convert_pandas_cell(value: Any) -> Any:
    """Convert a scalar to text, because a nullable or object column can mix types."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, list | tuple | dict):
        return value
    is_ambiguous = isinstance(value, float) and re.match(AMBIGUOUS_NUMBER, str(value))
    return f"{value}0" if is_ambiguous else str(value)
