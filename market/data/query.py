"""Run the user's SQL over the tables, in a DuckDB that has no other access to files or hosts."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from market.data.tables import SHEET_SEPARATOR, Table, make_parquet_path
from strategies._utils.errors import InputError

_TABLE_FUNCTIONS = ("unnest", "range", "generate_series", "json_each", "json_tree")
# A column of other values stays text, since a number would lose leading zeros or final digits.
_INTEGER = r"^(0|-?[1-9]\d{0,17})$"
_DECIMAL = r"^-?(0|[1-9]\d{0,8})(\.\d{1,6})?$"


@contextmanager
def connect_duckdb(directory: Path, error_prefix: str) -> Iterator[Any]:
    """Open a database that can access only the temporary `directory`, and convert its errors."""
    import duckdb

    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "memory_limit": "1GB",  # by default, it holds a whole file in memory
        "threads": 1,
        "temp_directory": str(directory / "duckdb"),
    }
    try:
        with duckdb.connect(config=config) as connection:
            connection.execute("set enable_progress_bar = false")
            connection.execute("set allowed_directories = [?]", [str(directory)])
            connection.execute("set enable_external_access = false")
            connection.execute("set lock_configuration = true")
            yield connection
    except duckdb.Error as error:
        message = str(error).splitlines()[0].replace(f' in file "{directory / "text"}"', "")
        raise InputError(f"{error_prefix}: {message}") from None


def run_query(query: str, tables: list[Table], decimal_mark: str | None, directory: Path) -> Table:
    """Return the result of one SELECT statement.

    Each table is named after its file or sheet, and `input` has the rows of all of them.
    """
    paths_by_name = defaultdict(list)
    for table in tables:
        path = make_parquet_path(directory)
        _convert_types(table, decimal_mark).sink_parquet(path)
        file_name = Path(table.name).name.rpartition(SHEET_SEPARATOR)[2].lower()
        for name in {"input", file_name, file_name.partition(".")[0]} - {""}:
            paths_by_name[name].append(str(path))
    names = ", ".join([name for name in sorted(paths_by_name) if "." not in name][:20])
    with connect_duckdb(directory, f"--query failed on the tables {names}") as connection:
        _validate_query(query, connection)
        for name, paths in paths_by_name.items():
            connection.read_parquet(paths, union_by_name=True).create_view(name)
        path = make_parquet_path(directory)
        connection.sql(query).write_parquet(str(path))
    return Table.from_frame(pl.scan_parquet(path, glob=False), "the result of --query", "a table")


def _validate_query(query: str, connection: Any) -> None:
    """Accept one SELECT that calls no table function with side effects, such as logging."""

    def validate_node(node: dict[str, Any]) -> dict[str, Any]:
        is_call = node.get("type") == "TABLE_FUNCTION"
        if is_call and (name := node["function"]["function_name"]) not in _TABLE_FUNCTIONS:
            raise InputError(f"--query cannot call {name}; name a file as a table: from 'a.csv'")
        return node

    connection.extract_statements(query)  # raises a syntax error
    text = connection.execute("select json_serialize_sql(?::varchar)", [query]).fetchall()[0][0]
    if len(json.loads(text, object_hook=validate_node).get("statements", ())) != 1:
        raise InputError("--query must be one SELECT statement")


def _convert_types(table: Table, decimal_mark: str | None) -> pl.LazyFrame:
    """Name the columns by their headers, and convert plain numbers so that SQL can use them."""
    patterns: dict[Any, str] = {pl.Int64: _INTEGER}
    if (decimal_mark or ("," if table.separator == ";" else ".")) == ".":
        patterns[pl.Float64] = _DECIMAL
    text = pl.selectors.string().str.strip_chars()
    frame = table.frame.with_columns(pl.when(text != "").then(text))
    for dtype, pattern in patterns.items():
        is_number = frame.select(pl.selectors.string().str.contains(pattern).all()).collect()
        frame = frame.cast({column.name: dtype for column in is_number if column[0]})
    names = [
        header if header and header not in table.headers[:index] else f"column{index + 1}"
        for index, header in enumerate(table.headers)
    ]
    return frame.select(pl.nth(index).alias(name) for index, name in enumerate(names))
