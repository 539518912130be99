import math

import pytest

import market
from market.formatting import (
    NumberText,
    format_cell,
    format_interval,
    format_list,
    format_number,
    format_table,
)


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        (None, {}, "-"),
        (math.nan, {"percent": True}, "-"),
        (0.0, {}, "0"),
        (1e-14, {}, "0"),
        (0.01234, {}, "0.0123"),
        (12.345, {}, "12.35"),
        (12345.6, {}, "12,346"),
        (12345.6, {"digits": 2}, "12,000"),
        (0.00030086, {"digits": 3}, "0.000301"),
        (0.5, {"digits": 3}, "0.5"),
        (0.256, {"percent": True}, "26%"),
        (0.256, {"decimals": 1, "percent": True, "signed": True}, "+25.6%"),
    ],
)
def test_format_number(value, options, expected):
    assert format_number(value, **options) == expected


def test_format_interval_uses_equal_decimals_and_omits_missing_bounds():
    assert format_interval((9.5, 8.25, 10.75)) == "9.50 [8.25, 10.75]"
    assert format_interval((9.5, math.nan, math.nan)) == "9.500"


def test_estimate_that_rounds_to_zero_has_no_sign():
    assert str(market.estimate([-1e-9, -1e-9])) == "0.0000"


def test_format_cell_gives_whole_numbers_no_decimals():
    assert (format_cell(95.0), format_cell(0.25)) == ("95", "0.2500")


def test_format_list_uses_semicolons_if_a_name_has_a_comma():
    assert format_list(["a", "b", "c"]) == "a, b and c"
    assert format_list(["a,k=1", "b", "c"]) == "a,k=1; b and c"


def test_format_table_aligns_numbers_right_and_escapes_control_characters():
    table = format_table(["name", "count"], [["a\x1b", NumberText("1,000")], ["b", 7]])
    assert table.splitlines() == ["name   count", "a\\x1b  1,000", "b          7"]
