"""The stages that ratings, orders, impressions and item files share: from files to typed rows."""

from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from market.data.column_mapping import ColumnMapping
from market.data.columns import format_preview
from market.data.import_report import ImportReport
from market.data.joining import join_tables
from market.data.nesting import flatten_table
from market.data.options import ImportOptions
from market.data.query import run_query
from market.data.readers import Source, convert_read_errors, read_tables
from market.data.roles import HISTORY_SCHEMA, IMPRESSION_SCHEMA
from market.data.rows import parse_rows
from market.data.rules import apply_rules
from market.data.tables import Table, stack_tables
from market.log.details import FileGroupDetails
from strategies._utils.errors import InputError, make_unknown_name_error


def load_rows(sources: list[Source], options: ImportOptions, report: ImportReport) -> pl.DataFrame:
    """Read, map and parse `sources`.

    Returns:
        The rows of `parse_rows`, in which `file` indexes `report.file_names`. While a
        question about an id column is open, its ids are all "?".
    """
    if not sources:
        raise InputError("files_or_frame is empty; pass one or more files")
    frames = {}
    mappings = []
    with TemporaryDirectory(prefix="recmarket-") as directory:
        for table in load_tables(sources, options, Path(directory), report):
            with convert_read_errors(table.name):
                mapping = ColumnMapping(table, options, report)
                mappings.append(mapping)
                if any(column.cells.count() for column in mapping.columns):
                    apply_rules(mapping)
                    frames[table.name] = _parse_table(mapping)
    for name in options.ignore:
        if not any(mapping.find_columns(name) for mapping in mappings):
            raise make_unknown_name_error("column", name, map(str, mappings[0].table.headers))
    if not frames:
        raise InputError(f"{mappings[0].table.name} has no rows of data")
    _check_compatible(frames)
    rows = pl.concat(frames.values(), how="diagonal")
    report.parsing["history"] = list(map(_describe_mapping, mappings))
    report.parsing["rows"] = len(rows) + report.dropped_rows.total()
    return rows


def load_tables(
    sources: list[Source], options: ImportOptions, directory: Path, report: ImportReport
) -> list[Table]:
    """Read `sources` as flat tables of text, which are stored in the temporary `directory`."""
    tables = [table for source in sources for table in read_tables(source, options, directory)]
    with convert_read_errors(tables[0].name if len(tables) == 1 else "the files"):
        if options.query is not None:
            tables = [run_query(options.query, tables, options.decimal, directory)]
        tables = stack_tables((flatten_table(table, options) for table in tables), directory)
        if options.schema is HISTORY_SCHEMA or options.schema is IMPRESSION_SCHEMA:
            return join_tables(tables, options, directory, report)
        return tables


def _parse_table(mapping: ColumnMapping) -> pl.DataFrame:
    table = mapping.table
    report = mapping.report
    if not report.file_names:  # later stages ask about the rows of all tables
        report.previews[table.name] = format_preview(mapping.columns)
    for role, column in mapping.roles.items():
        report.column_names.setdefault(role, str(column))
    report.dropped_rows["above the header"] += sum(map(any, table.preamble[:-1]))
    rows = parse_rows(table.frame, mapping.roles, mapping.options, report)
    placeholders = {
        role: pl.lit("?", report.text_dtype)
        for role in mapping.options.id_roles
        if role not in rows
    }
    rows = rows.with_columns(pl.col("file") + len(report.file_names), **placeholders)
    report.file_names += table.files
    return rows


def _check_compatible(frames: dict[str, pl.DataFrame]) -> None:
    """Reject a role that only some tables have, if rows would be lost or values invented."""
    for role in ("rating", "time", "quantity", "position", "click", "propensity"):
        name_by_presence = {role in rows: name for name, rows in frames.items()}
        if len(name_by_presence) > 1:
            raise InputError(
                f"{name_by_presence[True]} has a {role} column and {name_by_presence[False]} has "
                f"none; pass an item file with --items, or pass --{role} none"
            )


def _describe_mapping(mapping: ColumnMapping) -> FileGroupDetails:
    all_roles = [*(HISTORY_SCHEMA | IMPRESSION_SCHEMA), "segment"]
    roles = [role for role in all_roles if role in mapping.roles]
    unused = [column for column in mapping.columns if column not in mapping.roles.values()]
    layout = f", in the layout of {mapping.preset_name}" if mapping.preset_name else ""
    return FileGroupDetails(
        files=[Path(name).name for name in mapping.table.files],
        format=mapping.table.format + layout,
        header=mapping.has_header,
        columns={role: mapping.roles[role].name for role in roles},
        unused=[column.name for column in unused if column.header or not mapping.has_header],
        amounts={column.name: text for column, text in mapping.explanations.items()},
    )
