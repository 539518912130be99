"""The conversion of timestamps to steps."""

from datetime import datetime, timedelta

import polars as pl
import pytest

from market import InputError
from market.log.time_steps import choose_step_length, parse_step_length, to_steps

WEDNESDAY = datetime(2024, 1, 3)


def get_day(offset):
    return WEDNESDAY + timedelta(days=offset)


@pytest.mark.parametrize(
    ("step", "expected"),
    [("day", [1, 6, 30]), ("1w", [1, 2, 5]), ("2 weeks", [1, 1, 3]), ("1mo", [1, 1, 2])],
)
def test_to_steps_follows_calendar(step, expected):
    times = pl.Series([get_day(0.9), get_day(5), get_day(29)])
    assert to_steps(times, parse_step_length(step)).to_list() == expected


def test_default_step_is_one_day_for_short_dense_history():
    spans = range(100), range(400), range(0, 100, 7)
    steps = [choose_step_length(pl.Series(list(map(get_day, span)))) for span in spans]
    assert steps == ["1d", "1w", "1w"]


@pytest.mark.parametrize("step", ["0d", "1m", "-1w", "soon", ""])
def test_parse_step_length_rejects_invalid_text(step):
    with pytest.raises(InputError, match="step length"):
        parse_step_length(step)
