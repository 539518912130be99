"""Statistics of a column's sampled values, and the preview of them that questions include."""

import re
import shlex
from collections.abc import Sequence
from functools import cached_property

import attrs
import polars as pl

from market.data.parsing import (
    FALSE_WORDS,
    MISSING_VALUE,
    TRUE_WORDS,
    detect_decimal_marks,
    get_distinct_words,
    mask_matches,
    parse_numbers,
)
from market.data.roles import NONE, normalize_header, rank_header, to_words
from market.data.tables import Table
from market.data.times import is_mostly_dates
from strategies._utils.errors import truncate_repr

SAMPLE_ROWS = 20_000
MAX_CATEGORIES = 40  # distinct values in a column of statuses, codes or booleans

_MAX_DISTINCT_VALUES = 1000
_MAX_PREVIEW_COLUMNS = 60
_MIN_UNIX_SECONDS = 9e8  # in 1998
_MAX_UNIX_SECONDS = 2.2e9  # in 2039


@attrs.frozen(slots=False, eq=False)
class Column:
    """One column of a table. Columns compare by identity.

    Attributes:
        table: The table.
        index: The column's index in the table, from 0.
        cells: The stripped text of the first `SAMPLE_ROWS` rows, with null for missing values.
        is_truncated: Whether the table may have more rows than the sample.
        decimal_mark: The mark by which to read a value such as `1,234`.
    """

    table: Table
    index: int
    cells: pl.Series
    is_truncated: bool
    decimal_mark: str

    def __str__(self) -> str:
        return truncate_repr(self.header) if self.header else self.name

    @property
    def header(self) -> str:
        return self.table.headers[self.index] or ""

    @property
    def name(self) -> str:
        return self.header or f"column {self.index + 1}"

    @cached_property
    def key(self) -> str:
        """The normalized header."""
        return normalize_header(self.header)

    @property
    def argument(self) -> str:
        """The shell text that selects the column: its header if that is plain, or its number."""
        is_plain = re.fullmatch(r"[^\W\d][\w .()#-]{0,60}", self.header) and self.key != NONE
        is_unique = self.table.headers.count(self.header) == 1
        return shlex.quote(self.header) if is_plain and is_unique else str(self.index + 1)

    @cached_property
    def distinct_values(self) -> pl.Series:
        """The distinct values. If the sample has few, the whole table is scanned for rare ones."""
        values = self.cells.drop_nulls().unique(maintain_order=True)
        if self.is_truncated and len(values) <= MAX_CATEGORIES:
            text = self.table.frame.select(f"c{self.index}").unique().collect(engine="streaming")
            remaining = _mask_missing(text.to_series().sort())
            values = pl.concat([values, remaining.filter(remaining != self.name)])
        return values.drop_nulls().unique(maintain_order=True).head(_MAX_DISTINCT_VALUES)

    @cached_property
    def numbers(self) -> pl.Series:
        """The sample, parsed as numbers."""
        return self.parse(self.cells)

    @cached_property
    def distinct_numbers(self) -> pl.Series:
        """The distinct values as numbers. Empty unless most of them are numeric."""
        numbers = self.parse(self.distinct_values).drop_nulls()
        return numbers if 2 * len(numbers) > len(self.distinct_values) else numbers.clear()

    @property
    def is_numeric(self) -> bool:
        return len(self.distinct_numbers) > 0

    @property
    def is_nonzero(self) -> bool:
        return (self.distinct_numbers != 0).any()

    @property
    def is_boolean(self) -> bool:
        return get_distinct_words(self.distinct_values) <= TRUE_WORDS | FALSE_WORDS

    @property
    def is_empty(self) -> bool:
        return not self.cells.count() and self.distinct_values.is_empty()

    @cached_property
    def has_dates(self) -> bool:
        return is_mostly_dates(self.distinct_values.head(MAX_CATEGORIES))

    @property
    def has_times(self) -> bool:
        """Whether it has dates or Unix times."""
        return self.has_dates or any(
            self.is_in_range(_MIN_UNIX_SECONDS * scale, _MAX_UNIX_SECONDS * scale)
            for scale in (1, 1e3, 1e6, 1e9)
        )

    @property
    def has_duplicates(self) -> bool:
        return self.cells.drop_nulls().n_unique() < self.cells.count()

    @property
    def is_sequential(self) -> bool:
        """Whether most rows differ from the previous one by 1, like row numbers."""
        return 2 * (self.numbers.diff().abs() == 1).sum() > len(self.cells)

    def parse(self, text: pl.Series) -> pl.Series:
        """Parse some of the column's cells as numbers, with null for an invalid one."""
        return parse_numbers(text.str.strip_chars().str.strip_suffix("%"), self.decimal_mark)

    def compute_match_rate(self, pattern: str) -> float:
        """Return the share of the distinct values that contain the regular expression."""
        match_count = int(self.distinct_values.str.contains(pattern).sum())
        return match_count / max(len(self.distinct_values), 1)

    def is_named(self, pattern: str) -> bool:
        """Return whether the regular expression `pattern` matches whole words of the header."""
        return bool(re.search(rf"\b({pattern})\b", to_words(self.header)))

    def is_in_range(self, low: float, high: float, *, step: float | None = None) -> bool:
        """Return whether it is numeric, within `[low, high]`, and in multiples of any `step`."""
        is_valid = self.distinct_numbers.is_between(low, high)
        if step:
            is_valid &= (self.distinct_numbers / step).round(6) % 1 == 0
        return self.is_numeric and is_valid.all()

    def is_determined_by(self, keys: pl.Series, min_repeats: int = 1) -> bool:
        """Return whether equal keys imply equal cells, in `min_repeats` rows or more."""
        pairs = pl.DataFrame({"key": keys, "cell": self.cells}).drop_nulls()
        return len(pairs) - min_repeats >= pairs["key"].n_unique() == pairs.n_unique()

    def is_line_number(self, order_keys: pl.Series) -> bool:
        """Return whether it numbers the lines of every order alike, as 1, 2, 3 or 10, 20, 30."""
        lines = pl.DataFrame({"order": order_keys, "number": self.numbers})
        ratios = lines.select(pl.col("number") / pl.int_range(1, pl.len() + 1).over("order"))
        return len(self.distinct_numbers) > 1 and ratios["number"].drop_nulls().n_unique() == 1


def sample_columns(table: Table, decimal_mark: str | None) -> list[Column]:
    """Build the columns of `table`, omitting empty rows and repeated headers from the sample."""
    sample = table.frame.drop("file").head(SAMPLE_ROWS).collect()
    is_truncated = len(sample) == SAMPLE_ROWS
    is_data = (
        ~pl.nth(index).str.strip_chars().is_in(["", header or ""])
        for index, header in enumerate(table.headers)
    )
    cells = list(map(_mask_missing, sample.filter(pl.any_horizontal(is_data))))
    if decimal_mark is None:
        marks = detect_decimal_marks(pl.concat(text.drop_nulls().head(200) for text in cells))
        decimal_mark = "," if marks == {","} else "."
    return [
        Column(table, index, text, is_truncated, decimal_mark) for index, text in enumerate(cells)
    ]


def select_by_header(columns: Sequence[Column], patterns: list[str]) -> list[Column]:
    """Return the columns whose headers match the first of `patterns` that any header matches."""
    ranks = [rank_header(column.header, patterns) for column in columns]
    best = min((rank for rank in ranks if rank is not None), default=-1)
    return [column for column, rank in zip(columns, ranks, strict=True) if rank == best]


def format_values(values: pl.Series, count: int = 4) -> str:
    """Format the first `count` distinct values."""
    distinct = values.drop_nulls().unique(maintain_order=True)
    return ", ".join(repr(value[:28]) for value in distinct.head(count))


def format_preview(columns: Sequence[Column]) -> str:
    """Format a line for each non-empty column, with its number, header and first few values."""
    non_empty = [column for column in columns if column.cells.count()]
    headers = [truncate_repr(column.header)[:30] if column.header else "" for column in non_empty]
    width = max(map(len, headers), default=0)
    lines = [
        f"{column.index + 1:>4}  {header:<{width}}  {format_values(column.cells)}"
        for column, header in zip(non_empty[:_MAX_PREVIEW_COLUMNS], headers, strict=False)
    ]
    if len(non_empty) > len(lines):
        lines.append(f"and {len(non_empty) - len(lines)} more")
    return "\n".join(lines)


def _mask_missing(cells: pl.Series) -> pl.Series:
    return mask_matches(cells.str.strip_chars(), MISSING_VALUE)
