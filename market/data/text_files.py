"""Read delimited text and JSON, in any encoding or compression."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable
from itertools import chain, compress, count, islice
from operator import methodcaller
from pathlib import Path
from typing import Any

import chardet
import polars as pl

from market.data.options import ImportOptions
from market.data.parsing import AMBIGUOUS_NUMBER
from market.data.query import connect_duckdb
from market.data.tables import HEADER_SEARCH_ROWS, Table, find_header, make_parquet_path
from strategies._utils.errors import InputError, truncate_repr

MAX_BYTES = 16 << 30
OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

_BLOCK_CHARACTERS = 1 << 20
_ENCODING_SAMPLE_BYTES = 128 << 20
# With more candidates, chardet misdetects Western European text.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]

_SEPARATORS = ["::", "\t", ";", ",", "|"]  # those least likely within a value come first
_SEPARATOR_PLACEHOLDER = "\x1f"  # `csv` accepts only separators of one character
_SEPARATOR_SAMPLE_LINES = 200
_BATCH_CELLS = 400_000
_MAX_CELL_CHARACTERS = 1 << 24

_JSON_START = r"""((#|//|/\*).*\n\s*)*\[?\s*\{\s*["']"""
_MAX_RECORD_KEYS = 200  # a nested object with more keys is a dictionary, and stays text


def read_text_file(path: Path, options: ImportOptions, directory: Path) -> Table:
    """Read the file at `path`, and store its cells in the temporary `directory`."""
    utf8_path = directory / "text"
    encoding = _copy_as_utf8(path, utf8_path, options.encoding)
    if not options.encoding and not encoding.startswith("utf"):
        encoding += " (a guess; if the text is not Western European, pass --encoding)"
    with utf8_path.open(encoding="utf-8") as file:
        is_json = re.match(_JSON_START, file.read(4096).lstrip())
    if is_json:
        if line_number := _find_comment(utf8_path):
            raise InputError(f"line {line_number} is a comment, which JSON forbids; remove it")
        frame, keys = _read_json(utf8_path)
        return Table([str(path)], f"JSON, in the encoding {encoding}", frame, keys)
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    try:
        return _read_delimited(utf8_path, str(path), encoding, options)
    except csv.Error as error:
        raise InputError(
            f"a quote is misplaced or never closed, or a cell has more than "
            f"{_MAX_CELL_CHARACTERS:,} characters ({error})"
        ) from None


def _copy_as_utf8(path: Path, utf8_path: Path, encoding: str | None) -> str:
    """Write an uncompressed UTF-8 copy with uniform newlines, and return the source's encoding."""
    open_file = OPENERS.get(path.suffix.lower(), open)
    try:
        with open_file(path, "rb") as source, utf8_path.open("wb") as target:
            encoding = encoding or _detect_encoding(source.read(_ENCODING_SAMPLE_BYTES))
            source.seek(0)
            with io.TextIOWrapper(source, encoding) as text:
                while block := text.read(_BLOCK_CHARACTERS):
                    target.write(block.replace("\ufeff", "").replace("\0", "").encode())
                    if target.tell() > MAX_BYTES:
                        raise InputError(f"the file has more than {MAX_BYTES >> 30} GB of text")
    except LookupError:
        raise InputError(f"unknown encoding {truncate_repr(encoding)}") from None
    except UnicodeError:
        raise InputError(f"the file is not valid {encoding} text; pass --encoding") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"cannot read the file: {error}") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def _detect_encoding(sample: bytes) -> str:
    result = chardet.detect(sample, max_bytes=_ENCODING_SAMPLE_BYTES, include_encodings=_ENCODINGS)
    encoding = result["encoding"]
    if encoding is None:
        raise InputError("cannot detect a text encoding; if the file is text, pass --encoding")
    return "utf-8" if encoding == "ascii" else encoding  # non-ASCII text may follow the sample


def _read_delimited(path: Path, name: str, encoding: str, options: ImportOptions) -> Table:
    with path.open(encoding="utf-8") as file:
        sample = list(islice(filter(str.strip, file), _SEPARATOR_SAMPLE_LINES))
        if not sample:
            raise InputError("the file is empty")
        separator = options.separator or _detect_separator(sample)
        separator = "\t" if separator in ("tab", r"\t") else separator
        file.seek(0)
        reader = _make_csv_reader(file, separator)
        head = list(islice(reader, HEADER_SEARCH_ROWS))
        headers, preamble = find_header(head, options)
        rows = chain(head[len(preamble) :], reader)
        row_count = len(preamble)
        paths = []
        has_escapes = False
        # Polars ingests one string per row much faster than one per cell. The text has no NUL.
        while batch := list(map("\0".join, islice(rows, _BATCH_CELLS // len(headers) + 1))):
            row_count += len(batch)
            paths.append(make_parquet_path(path.parent))
            lines = pl.Series(batch)
            has_escapes |= lines.str.contains(r'\\[^\x00]*"').any()
            cells = _split_cells(lines, len(headers), separator)
            cells.write_parquet(paths[-1], compression="lz4", statistics=False)
        # The reader tolerates stray quotes, unless they could hide rows or be backslash escapes.
        if reader.line_num > row_count or has_escapes:
            file.seek(0)
            _validate_quotes(_make_csv_reader(file, separator, strict=True))
    schema = {f"c{index}": pl.String for index in range(len(headers))}
    frame = (
        pl.scan_parquet(paths, glob=False, schema=schema) if paths else pl.LazyFrame(schema=schema)
    )
    description = f"text separated by {separator!r}, in the encoding {encoding}"
    return Table([name], description, frame, headers, separator, preamble)


def _make_csv_reader(lines: Iterable[str], separator: str, *, strict: bool = False) -> Any:
    if len(separator) > 1:
        lines = map(methodcaller("replace", separator, _SEPARATOR_PLACEHOLDER), lines)
        separator = _SEPARATOR_PLACEHOLDER
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _validate_quotes(reader: Any) -> None:
    try:
        deque(reader, maxlen=0)
    except csv.Error as error:
        raise InputError(
            f"a quote is misplaced or never closed (line {reader.line_num}: {error}); "
            'write a quote within a quoted value as ""'
        ) from None


def _detect_separator(sample: list[str]) -> str:
    """Return the separator with the best score. Spaces occur in any text, so they come last."""
    best_separator = max(_SEPARATORS, key=lambda separator: _score_separator(sample, separator))
    best_score = _score_separator(sample, best_separator)
    if best_score <= len(sample) and _score_separator(sample, " ") > best_score:
        return " "
    return best_separator if best_score else ","


def _score_separator(sample: list[str], separator: str) -> int:
    """Count the cells in rows of equal width. Columns beyond the third add no evidence."""
    widths = Counter(map(len, _make_csv_reader(sample, separator)))
    return max((rows * min(width, 3) for width, rows in widths.items() if width > 1), default=0)


def _split_cells(lines: pl.Series, width: int, separator: str) -> pl.DataFrame:
    """Split at NUL. Reject shifted cells, from an unquoted separator or a gap in aligned text."""
    if len(separator) > 1:  # restore the separators inside quoted values
        lines = lines.str.replace_many([_SEPARATOR_PLACEHOLDER], [separator])
    cells = lines.str.splitn("\0", width + 1).struct.unnest()
    cells.columns = [f"c{index}" for index in range(width + 1)]
    checks = {"more": cells.drop_in_place(f"c{width}").str.contains(r"[^\s\x00]")}
    if separator == " ":
        checks["fewer"] = (lines != "") & cells[:, -1].is_null()
    for comparison, is_invalid in checks.items():
        if is_invalid.any():
            values = truncate_repr(lines.filter(is_invalid)[0].split("\0"))
            raise InputError(
                f"the row {values} has {comparison} than {width} values; "
                "quote any value that is empty or contains the separator"
            )
    return cells


def _find_comment(path: Path) -> int | None:
    with path.open("rb") as file:
        is_comment = map(re.compile(rb"\s*(#|//|/\*)").match, file)
        return next(compress(count(1), is_comment), None)


def _read_json(path: Path) -> tuple[pl.LazyFrame, list[str]]:
    """Return the records' values, which are text unless they are nested, and their keys."""
    # DuckDB receives only temporary paths, because it could treat a user's as a glob or a URL.
    parameters: dict[str, Any] = {"path": str(path)}
    records = "read_json_objects($path, format = 'auto')"
    output_path = make_parquet_path(path.parent)
    with connect_duckdb(path.parent, "cannot read the file as JSON") as connection:
        query = f"select json_group_structure(json) from {records}"
        structure = json.loads(connection.execute(query, parameters).fetchall()[0][0])
        if not isinstance(structure, dict):
            raise InputError("cannot read the file as JSON: every record must be an object")
        keys = sorted(structure)
        columns = []
        for index, key in enumerate(keys):
            cell = f"cells[{index + 1}]"
            cell_type = _resolve_json_type(structure[key])
            if isinstance(cell_type, str):
                is_ambiguous = f"types[{index + 1}] = 'DOUBLE' and {cell} ~ '{AMBIGUOUS_NUMBER}'"
                columns.append(f"if({is_ambiguous}, {cell} || '0', {cell}) c{index}")
            else:
                parameters[f"type{index}"] = json.dumps(cell_type)
                columns.append(f"json_transform({cell}, $type{index}) c{index}")
        pointers = ["/" + key.replace("~", "~0").replace("/", "~1") for key in keys]
        values = "json_extract_string(json, $keys) cells, json_type(json, $keys) as types"
        connection.execute(
            f"copy (select {', '.join(columns)} from (select {values} from {records})) "
            "to $output_path (format parquet, row_group_size 30000)",
            parameters | {"keys": pointers, "output_path": str(output_path)},
        )
    return pl.scan_parquet(output_path, glob=False), keys


def _resolve_json_type(structure: Any) -> Any:
    """Replace by text the parts of a DuckDB JSON structure that have no consistent type."""
    if isinstance(structure, list):
        return list(map(_resolve_json_type, structure))
    if not isinstance(structure, dict):
        return "VARCHAR" if structure in ("JSON", "NULL") else structure
    # DuckDB's field names are case-insensitive.
    if 0 < len(structure) == len({key.lower() for key in structure if key}) <= _MAX_RECORD_KEYS:
        return {key: _resolve_json_type(value) for key, value in structure.items()}
    return "VARCHAR"
