"""Quoted values and lists in a spec."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strategies import Schedule

texts = st.text(" ,+@=[]'\"\\:é1e.", max_size=8)
values = texts | st.lists(texts | st.integers(0, 9), max_size=3)


@given(values, values)
def test_label_parses_to_same_parameters(first, second):
    schedule = Schedule.of("a", x=first, y=second).then(Schedule.of("b", x=second), step=3)
    assert Schedule.of(str(schedule)) == schedule


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Men's shoes", "Men's shoes"),
        ('12" vinyl', '12" vinyl'),
        ("[draft]", "[draft]"),
        ('"Bags, large + small @ home"', "Bags, large + small @ home"),
        ("'007'", "007"),
        ("""["a]", 'b "c"', 3]""", ["a]", 'b "c"', 3]),
    ],
)
def test_value_is_parsed_between_separators(text, expected):
    stages = Schedule.of(f"a,x={text},y=1+b,x={text}@3").stages
    assert [stage.parameters for stage in stages] == [{"x": expected, "y": 1}, {"x": expected}]


@pytest.mark.parametrize(
    ("spec", "is_registered"),
    [
        ('diverse,base="rules,exclude_categories=Home:Kitchen"', True),
        ('diverse,base="mine.py:Mine,size=2"', False),
        ("diverse,base=\"rules,base='mine.py:Mine'\"", False),
    ],
)
def test_code_reference_is_found_in_quoted_base(spec, is_registered):
    assert Schedule.of(spec).stages[0].is_registered == is_registered
