"""Operations on columns: lookup of categories, and parsing of text as numbers and likes."""

from collections.abc import Callable

import numpy as np
import polars as pl

MISSING_VALUE = r"(?i)^(|-+|\?|na|n/a|#n/a|nan|nat|null|none|<na>|\\n)$"
AMBIGUOUS_NUMBER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # such as 1,234

LIKE_WORDS = {"like", "liked", "up", "thumbup", "thumbsup", "upvote", "\N{THUMBS UP SIGN}"}
DISLIKE_WORDS = {"dislike", "disliked", "down", "thumbdown", "thumbsdown", "downvote"}
DISLIKE_WORDS |= {"\N{THUMBS DOWN SIGN}"}
# Unlike the words above, these have a meaning only together with their header.
TRUE_WORDS = {"1", "+1", "1.0", "true", "t", "yes", "y", "positive"}
FALSE_WORDS = {"0", "0.0", "-1", "-1.0", "false", "f", "no", "n", "negative"}
POSITIVE_WORDS = LIKE_WORDS | TRUE_WORDS
NEGATIVE_WORDS = DISLIKE_WORDS | FALSE_WORDS

_OTHER_MARK = {".": ",", ",": "."}
_CURRENCY = r"(\p{Sc}|[A-Z]{1,2}\$|[A-Z]{3}|kr\.?|zł|Kč)"


def map_categories(column: pl.Series, function: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Apply `function` to a categorical column, evaluating it only on the distinct strings."""
    categories = column.unique().drop_nulls()
    codes = categories.to_physical().to_numpy()
    index_by_code = np.zeros(codes.max(initial=0) + 1, np.uint32)
    index_by_code[codes] = np.arange(len(codes))
    results = function(categories.cast(pl.String)).alias(column.name)
    return results.gather(pl.Series(index_by_code).gather(column.to_physical()))


def get_categories(column: pl.Series) -> pl.Series:
    """Return the sorted distinct strings of a categorical column."""
    return column.unique().drop_nulls().cast(pl.String).sort()


def get_optional_column(name: str, default: str | float | pl.Expr) -> pl.Expr:
    """Return the column `name`, with `default` for a null, and throughout if there is no column."""
    return pl.coalesce(pl.col(f"^{name}$"), default)  # a pattern may match no column


def mask_matches(text: pl.Series, pattern: str) -> pl.Series:
    """Replace by null the values that contain the regular expression `pattern`."""
    return pl.select(pl.when(~text.str.contains(pattern)).then(text)).to_series()


def disambiguate_numbers(text: pl.Expr) -> pl.Expr:
    """Write a cell that was stored as the number 1.234 as `1.2340`, which has only one reading."""
    return pl.when(text.str.contains(AMBIGUOUS_NUMBER)).then(text + "0").otherwise(text)


def detect_decimal_marks(values: pl.Series) -> set[str]:
    """Return each mark, "." or ",", that is the only valid decimal mark for some of `values`."""
    text = _normalize_numbers(values)
    fits_point, fits_comma = (text.str.contains(_build_number_pattern(mark)) for mark in ".,")
    evidence = {".": fits_point & ~fits_comma, ",": fits_comma & ~fits_point}
    return {mark for mark, is_evidence in evidence.items() if is_evidence.any()}


def parse_numbers(values: pl.Series, decimal_mark: str) -> pl.Series:
    """Parse numbers that may have thousands separators and currency signs.

    Args:
        values: Numbers as text.
        decimal_mark: The preferred mark, which decides only a value such as `1,234`.

    Returns:
        Floats, with null for a value that is not a finite number.
    """
    text = pl.lit(_normalize_numbers(values))
    readings = []
    for mark in (decimal_mark, _OTHER_MARK[decimal_mark]):
        digits = text.str.replace_all(_OTHER_MARK[mark], "", literal=True).str.replace(",", ".")
        number = digits.cast(pl.Float64, strict=False)
        is_valid = text.str.contains(_build_number_pattern(mark)) & number.is_finite()
        readings.append(pl.when(is_valid).then(number))
    return pl.select(pl.coalesce(readings)).to_series()


def normalize_words(values: pl.Series) -> pl.Series:
    """Remove case, spaces, hyphens and emoji skin tones, to compare with the `*_WORDS` sets."""
    unhyphenated = values.str.to_lowercase().str.replace_all(r"(\pL)-", "$1")
    return unhyphenated.str.replace_all(r"[\s_\p{Emoji_Modifier}\uFE0F]", "")


def get_distinct_words(values: pl.Series) -> set[str]:
    """Return the distinct normalized values that are not missing."""
    words = normalize_words(values.drop_nulls().unique())
    return set(words.filter(~words.str.contains(MISSING_VALUE)))


def convert_likes(ratings: pl.Series) -> pl.Series:
    """Replace likes by "1" and dislikes by "0", if `ratings` has no other values."""
    words = get_distinct_words(ratings)
    if not words <= POSITIVE_WORDS | NEGATIVE_WORDS or all(word[-1].isdecimal() for word in words):
        return ratings
    digits = dict.fromkeys(POSITIVE_WORDS, "1") | dict.fromkeys(NEGATIVE_WORDS, "0")
    return normalize_words(ratings).replace(digits)


def _normalize_numbers(values: pl.Series) -> pl.Series:
    """Remove spaces, apostrophes and currencies, and write negative numbers with a hyphen."""
    text = values.str.normalize("NFKC").str.replace_all(r"[\s'\u2019]", "")
    text = text.str.replace("\u2212", "-")
    text = text.str.replace(r"^\((.+)\)$", "-$1")  # accounting notation
    return text.str.replace(f"^(-?){_CURRENCY}", "$1").str.replace(f"{_CURRENCY}$", "")


def _build_number_pattern(decimal_mark: str) -> str:
    integer_part = rf"(\d*|[1-9]\d{{0,2}}([{_OTHER_MARK[decimal_mark]}]\d{{3}})+)"
    return rf"^[+-]?{integer_part}([{decimal_mark}]\d*)?([eE][+-]?\d+)?$"
