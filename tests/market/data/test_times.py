"""Times are on the shop's own clock."""

from datetime import datetime

import polars as pl
import pytest

import market


def import_times(*times, **options):
    rows = pl.DataFrame({"user": "u", "item": list("abc")[: len(times)], "time": times})
    return market.import_history(rows, **options).purchases["time"].to_list()


@pytest.mark.parametrize(
    ("text", "timezone", "expected"),
    [
        ("2024-03-04 08:00:00 +1100", None, datetime(2024, 3, 4, 8)),
        ("2024-03-04T08:00:00Z", None, datetime(2024, 3, 4, 8)),
        ("2024-03-03T21:00:00Z", "Australia/Sydney", datetime(2024, 3, 4, 8)),
        ("2024-07-03 22:00 UTC", "Australia/Sydney", datetime(2024, 7, 4, 8)),
        ("2024-03-04T08:00:00.000-03:30", "UTC", datetime(2024, 3, 4, 11, 30)),
        ("2024-03-04 08:00:00+05", "UTC", datetime(2024, 3, 4, 3)),
        ("1709499600", "Australia/Sydney", datetime(2024, 3, 4, 8)),
        ("2024-03-04 08:00", "Australia/Sydney", datetime(2024, 3, 4, 8)),
    ],
)
def test_time_is_converted_to_shop_clock(text, timezone, expected):
    assert import_times(text, timezone=timezone) == [expected]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("202403040830", datetime(2024, 3, 4, 8, 30)),
        ("202403049999", datetime(1976, 5, 31, 15, 4, 9, 999_000)),  # no valid time of day
    ],
)
def test_twelve_digits_are_a_date_and_time_if_valid_and_else_unix_time(text, expected):
    assert import_times(text) == [expected]


@pytest.mark.parametrize("format", ["%Y%m%d%H", "%Y%m%d%H%M%S000"])
def test_digits_that_start_with_a_date_are_not_unix_times(format):
    times = [datetime(2024, 3, 4, 8), datetime(2024, 3, 25, 23)]
    assert import_times(*(int(time.strftime(format)) for time in times)) == times


@pytest.mark.parametrize("format", ["%Y%m", "%y%m%d", "%y%m%d%H%M", "%d%m%Y", "%m%d%Y"])
def test_other_dates_without_separators_need_time_format(format):
    times = [datetime(2024, 1, 1), datetime(2024, 11, 1)]
    numbers = [int(time.strftime(format)) for time in times]
    with pytest.raises(market.InputError, match=f"--time-format {format} "):
        import_times(*numbers)
    assert import_times(*numbers, time_format=format) == times


def test_invalid_date_does_not_make_the_others_unix_times():
    with pytest.raises(market.InputError, match="cannot parse the time '20240230'"):
        import_times(20240228, 20240229, 20240230)


def test_time_format_may_end_with_zone():
    options = {"time_format": "%d.%m.%Y %H:%M %z", "timezone": "UTC"}
    assert import_times("04.03.2024 08:00 +0100", **options) == [datetime(2024, 3, 4, 7)]


def test_offsets_beyond_daylight_saving_are_ambiguous():
    assert len(import_times("2024-01-01 08:00 +0100", "2024-07-01 08:00 +0200")) == 2
    with pytest.raises(market.InputError, match="--timezone"):
        import_times("2024-01-01 08:00 +0100", "2024-01-01 08:00 -0500")


def test_unknown_timezone_is_rejected():
    with pytest.raises(market.InputError, match=r"--timezone must be .* got 'Mars/Base'"):
        import_times("2024-01-01", timezone="Mars/Base")
