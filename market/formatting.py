"""Text formatting of numbers, intervals, lists and tables, shared by verdicts and reports."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

MISSING = "-"
ZERO_TOLERANCE = 1e-12  # a smaller difference is rounding error
# For `str.translate`: what a terminal would obey or XML forbids, apart from tabs and line breaks.
CONTROL_ESCAPES = {
    code: ascii(chr(code))[1:-1]
    for code in (*range(0x20), *range(0x7F, 0xA0), 0xFFFE, 0xFFFF)
    if chr(code) not in "\t\n\r"
}


class NumberText(str):
    """A formatted number, which a table aligns to the right."""


def format_number(
    value: float | None,
    decimals: int | None = None,
    *,
    digits: int | None = None,
    percent: bool = False,
    signed: bool = False,
) -> str:
    """Format a number with thousands separators. None and NaN give `MISSING`.

    Args:
        value: The number.
        decimals: The number of decimals. By default, it follows from the magnitude.
        digits: Round to this many significant digits instead, without trailing zeros.
        percent: Show a fraction as a percentage.
        signed: Prefix a positive number with a plus sign.
    """
    if value is None or math.isnan(value):
        return MISSING
    if digits is not None:
        rounded = float(f"{round(value, 9):.{digits}g}")
        return f"{rounded:z,.12f}".rstrip("0").removesuffix(".")
    if decimals is None:
        decimals = 0 if percent else _choose_decimals(abs(value))
    sign = "+" if signed else ""
    return format(value, f"{sign}z,.{decimals}{'%' if percent else 'f'}")


def format_interval(estimate: Sequence[float], **options: Any) -> str:
    """Format `(mean, low, high)` as `mean [low, high]`, or as the mean if it has no interval.

    `options` are those of `format_number`. By default, all three have the same decimals.
    """
    mean, low, high = estimate
    if math.isnan(mean):
        return MISSING
    has_interval = high - low >= ZERO_TOLERANCE
    if not options:
        magnitude = max(map(abs, estimate)) if has_interval else abs(mean)
        options = {"decimals": _choose_decimals(magnitude)}
    mean_text, low_text, high_text = (format_number(value, **options) for value in estimate)
    return f"{mean_text} [{low_text}, {high_text}]" if has_interval else mean_text


def format_count(count: float, noun: str) -> str:
    """Format a count with its regular noun, as in `1 step` and `1,200 steps`."""
    return f"{format_number(count, 0)} {noun}{'' if count == 1 else 's'}"


def format_list(names: Sequence[str]) -> str:
    """Join names as `a, b and c`, with semicolons if a name contains a comma."""
    if len(names) < 2:
        return "".join(names)
    separator = "; " if any("," in name for name in names) else ", "
    return f"{separator.join(names[:-1])} and {names[-1]}"


def format_cell(value: Any) -> str:
    """Format one value of a table. Integers are ids or counts, and are left as they are."""
    if value is None:
        return MISSING
    if not isinstance(value, float):
        return str(value)
    if value.is_integer() or abs(value) >= 1000:
        return format_number(value, 0)
    return format_number(value, 1 if abs(value) >= 100 else 4)


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Format rows as aligned plain text, with numbers right-aligned and no cell truncated."""
    columns = list(zip(*rows, strict=True)) or [()] * len(header)
    padded_columns = map(_pad_column, header, columns)
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded_columns, strict=True))


def escape_control_characters(text: str) -> str:
    """Replace unprintable characters by escape sequences, so text cannot control a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _choose_decimals(magnitude: float) -> int:
    """Return the decimals that show about four significant digits, and at most four decimals."""
    if magnitude < ZERO_TOLERANCE:
        return 0
    return sum(magnitude < limit for limit in (1000, 100, 10, 0.1))


def _pad_column(name: str, column: Sequence[Any]) -> list[str]:
    """Return the header and the cells at equal width. Each distinct value is formatted once."""
    from rich.cells import cell_len  # a run from Python prints no table, and skips this import

    name = escape_control_characters(name)
    texts = {value: escape_control_characters(format_cell(value)) for value in set(column)}
    width = max(map(cell_len, [name, *texts.values()]))
    is_numeric = any(isinstance(value, int | float | NumberText) for value in texts)

    def pad_text(text: str) -> str:
        padding = " " * (width - cell_len(text))
        return padding + text if is_numeric else text + padding

    padded = {value: pad_text(text) for value, text in texts.items()}
    return [pad_text(name), *map(padded.__getitem__, column)]
