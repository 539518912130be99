"""Join tables that have only some of the required columns, such as orders and their lines."""

import re
from collections import Counter
from pathlib import Path

import attrs
import polars as pl

from market.data.ids import normalize_ids
from market.data.import_report import ImportReport
from market.data.options import ImportOptions
from market.data.roles import ID_HEADER, normalize_header, to_words
from market.data.tables import SHEET_SEPARATOR, WORKBOOK_FORMAT, Table, save_frame
from strategies._utils.errors import InputError


def join_tables(
    tables: list[Table], options: ImportOptions, directory: Path, report: ImportReport
) -> list[Table]:
    """Return the tables that have rows of history, with the columns of the others joined to them.

    Raises:
        InputError: A table shares no key with the others.
    """

    def has_role(table: Table, role: str) -> bool:
        return any(options.rank_header(header, role) is not None for header in table.headers)

    complete = [
        table for table in tables if all(has_role(table, role) for role in options.id_roles)
    ]
    if complete:  # the other sheets of a workbook are notes and summaries
        for table in tables:
            if table not in complete and table.format == WORKBOOK_FORMAT:
                report.notes.append(f"{table.name} was not read; to read it, pass --sheet")
        tables = [table for table in tables if table in complete or table.format != WORKBOOK_FORMAT]
    others = [table for table in tables if table not in complete and any(table.headers)]
    if len(tables) == 1 or not others:
        return tables
    lines = max(
        complete or others,
        key=lambda table: (has_role(table, "item"), has_role(table, "order"), table.count_rows()),
    )
    remaining = [table for table in tables if table not in (lines, *others)]
    others = [table for table in others if table is not lines]
    stems = _get_stems(others)
    while others:
        keys = {
            other: key
            for other in others
            if (key := _find_key(lines, other, stems[other], options))
        }
        if not keys:
            raise InputError(
                f"{others[0].name} lacks a consumer or an item column, and has no unique key in "
                f"common with {lines.name}; omit it, pass it with --items, or join it with --query"
            )
        other, key = next(iter(keys.items()))
        lines = _join_table(lines, other, key, directory, report)
        others.remove(other)
    return [lines, *remaining]


def _get_stems(tables: list[Table]) -> dict[Table, str]:
    """Return each table's normalized sheet name and file name. A shared file name is omitted."""
    parts = {table: table.files[0].partition(SHEET_SEPARATOR) for table in tables}
    table_counts = Counter(path for path, _, _ in parts.values())
    return {
        table: normalize_header(sheet if table_counts[path] > 1 else sheet + Path(path).stem)
        for table, (path, _, sheet) in parts.items()
    }


def _find_key(
    lines: Table, other: Table, stem: str, options: ImportOptions
) -> tuple[int, int] | None:
    """Return the indices of the columns by which most `lines` reference one row of `other`."""
    candidates = []
    for left, key in enumerate(lines.keys):
        # `order_id` references `id` in orders.csv, and a bare `id` references nothing.
        is_reference = key.endswith("id") and key != "id" and key.removesuffix("id") in stem
        target = "id" if is_reference and key not in other.keys else key
        if key not in ("", "id") and target in other.keys:
            is_id = re.search(ID_HEADER, to_words(lines.headers[left] or "")) is not None
            rank = (options.rank_header(key, "order") is not None, is_id)
            candidates.append((rank, left, other.keys.index(target)))
    for _, left, right in sorted(candidates, key=lambda candidate: candidate[0], reverse=True):
        keys = _select_records(other, right).select("key").collect()["key"]
        is_matched = lines.frame.select(_get_key(left).is_in(keys.implode()).mean())
        if keys.is_unique().all() and (is_matched.collect().item() or 0) >= 0.5:
            return left, right
    return None


def _join_table(
    lines: Table, other: Table, key: tuple[int, int], directory: Path, report: ImportReport
) -> Table:
    left, right = key
    indices = [index for index in range(len(other.headers)) if index != right]
    cells = {f"c{len(lines.headers) + offset}": f"c{index}" for offset, index in enumerate(indices)}
    records = _select_records(other, right).select("key", **cells)
    keyed_lines = lines.frame.with_columns(key=_get_key(left))
    if count := records.join(keyed_lines, "key", "anti").select(pl.len()).collect().item():
        report.notes.append(f"{count:,} of the rows in {other.name} match no line, and are unused")
    frame = keyed_lines.join(records, "key", "left", maintain_order="left").drop("key")
    return attrs.evolve(
        lines,
        format=f"{lines.format}, joined to {Path(other.name).name} on {lines.headers[left]}",
        frame=save_frame(frame, directory),
        headers=[*lines.headers, *(other.headers[index] for index in indices)],
    )


def _select_records(table: Table, index: int) -> pl.LazyFrame:
    """Add the column `key`, and remove the copies of a row that overlapping exports have."""
    records = table.frame.drop("file").with_columns(key=_get_key(index))
    return records.filter(pl.col("key") != "").unique()


def _get_key(index: int) -> pl.Expr:
    return normalize_ids(pl.col(f"c{index}").str.strip_chars())
