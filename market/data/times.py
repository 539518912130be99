"""Parse times, on the shop's own clock."""

import re
from datetime import datetime

import polars as pl

from market.data.import_report import ImportReport
from market.data.options import ImportOptions
from market.data.parsing import MISSING_VALUE, mask_matches
from strategies._utils.errors import InputError, truncate_repr

# Databases store these sentinel dates for a missing time.
MISSING_TIME = MISSING_VALUE + r"|^(0000-00-00|0001-01-01|1900-01-01|9999-12-31)"

_UNIX_FORMAT = "Unix times"
_ZONE = r"(:\d\d(?:\.\d+)?(?: [AP]M)?) ?(Z|UTC|GMT|(?:UTC|GMT)?[+-]\d\d(?::?\d\d)?)$"
_DAY_MICROSECONDS = 86_400_000_000
# For each numeric time format, its unit in microseconds and its epoch in days from 1970.
_TIME_UNITS = {
    "seconds": (1e6, 0),
    "milliseconds": (1e3, 0),
    "days": (_DAY_MICROSECONDS, 0),
    "spreadsheet": (_DAY_MICROSECONDS, -25_569),
}
_DATE_FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%m %d, %Y", "%a %b %d %Y", "%a, %d %b %Y"]
_DATE_FORMATS += [
    prefix + year for prefix in ("%d %B ", "%d-%B-", "%B %d, ", "%B %d ") for year in ("%Y", "%y")
]
_DAY_FIRST_FORMATS = ["%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", "%d.%m.%Y", "%d.%m.%y"]
_MONTH_FIRST_FORMATS = ["%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y"]
_DIGIT_FORMAT_WIDTHS = {
    "%Y%m%d": 8,
    "%Y%m%d%H": 10,
    "%Y%m%d%H%M": 12,
    "%Y%m%d%H%M%S": 14,
    "%Y%m%d%H%M%S%3f": 17,
    "%Y%m": 6,
    "%y%m%d": 6,
    "%y%m%d%H%M": 10,
    "%d%m%y": 6,
    "%m%d%y": 6,
    "%d%m%Y": 8,
    "%m%d%Y": 8,
}
_TIME_SUFFIXES = [""] + [
    separator + time_of_day
    for separator in (" ", "T", ", ")
    for time_of_day in ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p")
]
_TIME_SUFFIXES += [" %H", "T%H"]
_AMBIGUOUS_DATE = r"^\d{1,2}[-/]\d{1,2}[-/]\d"
_DATE_PREFIX = (
    r"^((?:19|20)\d{6}|\d{1,4}[-/. ]\w{1,9}[-/., ]+\d{1,4}|"
    r"(?:\pL+,? ){1,2}\d\d?,? (?:\pL+ )?\d{2,4})(?:$|[T, ]+\d)"
)
_PLAUSIBLE_TIME_RANGE = datetime(1900, 1, 1), datetime(2200, 1, 1)


def parse_time_column(
    rows: pl.DataFrame, options: ImportOptions, report: ImportReport
) -> pl.DataFrame:
    """Parse the times of all files together, as naive datetimes, and drop rows that have none.

    If no row has a time, all rows are kept, and `time` is null.
    """
    time = pl.col("time")
    row_text = rows.get_column("time", default=pl.Series("time", dtype=pl.String))
    # An order's lines share a time, so each run of equal values is parsed once.
    run_ids = row_text.rle_id()
    text = row_text.filter(run_ids.diff().fill_null(1) > 0)
    text = mask_matches(text, MISSING_TIME)
    if text.is_null().all():
        report.notes.append("there are no times, so the whole history is one step")
        return rows.with_columns(time=pl.lit(None, pl.Datetime("us")))
    clock_text, offsets = _split_offsets(text)
    times, format = _parse_times(clock_text, options, report)
    report.parsing["times"] = format
    if value := text.filter(times.is_null()).drop_nulls().first():
        raise InputError(
            f"{report.file_names[rows.filter(time == value)['file'][0]]}: times in "
            f"{report.column_names['time']}: cannot parse the time {truncate_repr(value)} in the "
            "column's format; correct it, or pass a --time-format such as '%d/%m/%Y %H:%M', "
            "or --time none"
        )
    if (times > datetime(1971, 1, 1)).any():  # the Unix times 0 and -1 are then sentinels
        times = times.set(times.dt.epoch("s").is_in([0, -1]), None)
    elif format == _UNIX_FORMAT:
        report.notes.append(
            "the times are small numbers, taken as seconds; if they count days, "
            "pass --time-format days"
        )
    if format in (_UNIX_FORMAT, "seconds", "milliseconds") or re.search("%[#:]*z|%s", format):
        offsets = offsets.fill_null(0)
    times = _convert_to_timezone(times, offsets, options.timezone, report)
    rows = rows.with_columns(time=times.gather(run_ids))
    return report.drop_rows(rows, "no time", time.is_null())


def is_mostly_dates(values: pl.Series) -> bool:
    """Return whether most of a small sample of values start with a date in one known format."""
    candidates = values.filter(values.str.contains(_DATE_PREFIX))
    if 2 * len(candidates) <= len(values):
        return False
    dates = candidates.str.extract(_DATE_PREFIX)
    formats = [*_DATE_FORMATS, *_DAY_FIRST_FORMATS, *_MONTH_FIRST_FORMATS, "%d-%m-%y", "%Y%m%d"]
    return any(_parse_with_format(dates, format).count() == len(dates) for format in formats)


def _split_offsets(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the times without their zones, and the UTC offsets in minutes, or null."""
    if not text.str.contains(_ZONE).any():
        return text, pl.repeat(None, len(text), dtype=pl.Int16, eager=True)
    digits = text.str.extract(_ZONE, 2).str.replace_all("[A-Z:]", "").str.pad_end(5, "0")
    hours = digits.cast(pl.Int16) / 100  # with the minutes as hundredths
    minutes = hours * 100 - hours.cast(pl.Int16) * 40
    return text.str.replace(_ZONE, "$1"), minutes.round().cast(pl.Int16)


def _convert_to_timezone(
    times: pl.Series, offsets: pl.Series, timezone: str | None, report: ImportReport
) -> pl.Series:
    """Convert the times that have an offset. By default, that offset is the shop's own."""
    if timezone is None:
        if (offsets - offsets.min() > 60).any():  # more than daylight saving time explains
            answers = {"--timezone UTC": "the shop uses UTC", "--timezone ZONE": "not"}
            report.add_question(
                f"the times in {report.column_names['time']} are in several zones", answers
            )
        return times
    if offsets.is_null().all():
        report.notes.append(f"the times have no zone, so they are taken as already in {timezone}")
    utc = (pl.lit(times) - pl.duration(minutes=pl.lit(offsets))).dt.replace_time_zone("UTC")
    local = utc.dt.convert_time_zone(timezone).dt.replace_time_zone(None)
    return pl.select(local.fill_null(times)).to_series()


def _parse_times(
    text: pl.Series, options: ImportOptions, report: ImportReport
) -> tuple[pl.Series, str]:
    """Return the times, with null for an invalid one, and a description of their format."""
    format = options.time_format or _detect_numeric_time_format(text, report)
    if format is None:
        return _parse_calendar_times(text, options.day_first, report)
    if format == _UNIX_FORMAT or format in _TIME_UNITS:
        return _parse_numeric_times(text, format), format
    try:
        return _parse_with_format(text, re.sub(" ?(%[#:]*z|%?Z|UTC|GMT)$", "", format)), format
    except pl.exceptions.PolarsError:
        raise InputError(f"--time-format {truncate_repr(format)} is invalid") from None


def _parse_time_numbers(text: pl.Series) -> pl.Series:
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() == text.null_count():
        return numbers
    has_digit_groups = text.str.contains(r"^\d{1,3}([.,\s]\d{3}){2,}$")
    text = text.str.replace_all(r"\D", "").zip_with(has_digit_groups, text.str.replace(",", "."))
    return text.cast(pl.Float64, strict=False)


def _detect_numeric_time_format(text: pl.Series, report: ImportReport) -> str | None:
    """Infer the format of numeric times from their digits. Return None for other times."""
    sample = _parse_time_numbers(text.drop_nulls().gather_every(len(text) // 1000 + 1))
    if sample.is_empty() or 2 * sample.null_count() > len(sample):
        return None
    median = float(sample.median())  # type: ignore[arg-type]
    if 25_569 < median < 60_000:
        return "spreadsheet"
    digits = sample.unique().cast(pl.Int64, strict=False).cast(pl.String)
    formats = [
        format
        for format, width in _DIGIT_FORMAT_WIDTHS.items()
        if 10 ** (width - 2) <= median < 10**width
        and 2 * _parse_with_format(digits, format).count() > len(digits)
    ]
    if not formats:
        return _UNIX_FORMAT
    if not formats[0].startswith("%Y%m%d"):
        answers = {f"--time-format {format}": "that is their format" for format in formats}
        report.add_question(
            f"the times in {report.column_names['time']}, such as "
            f"{truncate_repr(text.drop_nulls()[0])}, may be dates without separators",
            answers | {"--time-format seconds": "they are Unix times"},
        )
    return formats[0]


def _parse_numeric_times(text: pl.Series, format: str) -> pl.Series:
    numbers = _parse_time_numbers(text)
    unit, epoch_days = _TIME_UNITS.get(format) or (_infer_unix_units(numbers), 0)
    microseconds = (numbers * unit + epoch_days * _DAY_MICROSECONDS).cast(pl.Int64, strict=False)
    times = _mask_implausible_times(microseconds.cast(pl.Datetime("us")))
    # A spreadsheet's fraction of a day is seldom exact.
    return times.dt.round("1s") if format == "spreadsheet" else times


def _infer_unix_units(numbers: pl.Series) -> pl.Series:
    """Return each number's unit in microseconds, because units differ even within a file."""
    unit_indices = sum((numbers >= limit).cast(pl.Int8) for limit in (1e10, 1e13, 1e16))
    return pl.Series([1e6, 1e3, 1.0, 1e-3]).gather(unit_indices)


def _parse_calendar_times(
    text: pl.Series, day_first: bool | None, report: ImportReport
) -> tuple[pl.Series, str]:
    """Try each possible order of day and month, and use the one that parses the most values."""
    if day_first is not None:
        # Detection omits two cases: 24-01-15 could start with the year, and 01.15.2024 is not used.
        formats = [*_DAY_FIRST_FORMATS, "%d-%m-%y"]
        if not day_first:
            formats = [f"%m{format[2]}%d{format[5:]}" for format in formats]
        candidates = [formats]
    elif text.str.contains(_AMBIGUOUS_DATE).any():
        candidates = [_DAY_FIRST_FORMATS, _MONTH_FIRST_FORMATS]
    else:
        candidates = [_DAY_FIRST_FORMATS]
    results = [_parse_mixed_formats(text, formats) for formats in candidates]
    results.sort(key=lambda result: result[0].null_count())
    times, description = results[0]
    alternative, _ = results[-1]
    if times.null_count() == alternative.null_count() and (times != alternative).any():
        example = truncate_repr(text.filter(times != alternative)[0])
        answers = {"--day-first": "the day is first", "--month-first": "the month is"}
        report.add_question(f"the order of day and month in {example} is ambiguous", answers)
    return times, description


def _parse_mixed_formats(text: pl.Series, extra_date_formats: list[str]) -> tuple[pl.Series, str]:
    """Repeatedly detect the format of the first unparsed value, and apply it to the column."""
    date_formats = _DATE_FORMATS + extra_date_formats
    formats = [date_format + suffix for suffix in _TIME_SUFFIXES for date_format in date_formats]
    times = pl.repeat(None, len(text), dtype=pl.Datetime("us"), eager=True)
    used_formats = []
    while len(unparsed_indices := (times.is_null() & text.is_not_null()).arg_true()):
        example = text.slice(unparsed_indices[0], 1)
        matches = (format for format in formats if _parse_with_format(example, format).count())
        format = next(matches, None)
        if format is None:
            break
        times = times.fill_null(_parse_with_format(text, format))
        used_formats.append(format)
        formats.remove(format)
    return times, " or ".join(used_formats)


def _parse_with_format(text: pl.Series, format: str) -> pl.Series:
    if width := _DIGIT_FORMAT_WIDTHS.get(format):  # a date stored as a number loses a leading 0
        text = text.str.zfill(width)
    if format.endswith("%H"):  # Polars rejects an hour without minutes
        text = text + ":00"
        format += ":%M"
    times = text.str.to_datetime(format, time_unit="us", strict=False, cache=False)
    return _mask_implausible_times(times.dt.replace_time_zone(None))


def _mask_implausible_times(times: pl.Series) -> pl.Series:
    """Set out-of-range times to null. For example, %Y reads "24" as the year 24."""
    return pl.select(pl.when(times.is_between(*_PLAUSIBLE_TIME_RANGE)).then(times)).to_series()
