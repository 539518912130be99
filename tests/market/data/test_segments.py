"""Segments from a column of the history or of a consumer file."""

import polars as pl
import pytest

import market
from market import InputError
from market.data.segments import MAX_SEGMENTS
from tests.support import assert_same_events

ORDERS = pl.DataFrame({"Customer ID": ["1", "2", "3"], "item": ["a", "b", "a"]})


def get_segments(log):
    return dict(log.consumers["label", "segment"].rows())


def import_tiers(rows, columns=("consumer", "Tier")):
    orders = pl.DataFrame(rows, columns, orient="row")
    orders = orders.with_columns(item=pl.format("i{}", pl.int_range(pl.len())))
    return market.import_history(orders, segment="Tier")


def import_consumer_file(tmp_path, text, **options):
    path = tmp_path / "customers.csv"
    path.write_text(text)
    return market.import_history(ORDERS, consumers=path, **options)


def test_consumer_gets_latest_value_that_is_not_missing():
    tiers = ["gold", "gold", "silver", "NULL", None]
    rows = [("a", tier, f"2024-01-0{day}") for day, tier in enumerate(tiers, 1)]
    log = import_tiers(rows[::-1], ["consumer", "Tier", "date"])
    assert get_segments(log) == {"a": "silver"}
    assert "several values for 1 consumer; each gets their latest" in str(log.manifest.details)


def test_first_file_may_have_no_rows(tmp_path):
    (tmp_path / "2023.csv").write_text("user,item\n")
    (tmp_path / "2024.csv").write_text("user,item,Tier\nann,a,gold\nbo,b,silver\n")
    log = market.import_history(tmp_path, segment="Tier")
    assert get_segments(log) == {"ann": "gold", "bo": "silver"}


def test_consumer_gets_most_frequent_value_without_times():
    log = import_tiers([("a", "silver"), ("a", "Silver"), ("a", "gold")])
    assert get_segments(log) == {"a": "silver"}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["Top tier", "Top tier", "TOP  TIER "], ["Top tier"] * 3),
        (["1", "1.0", "01"], ["1", "1", "01"]),
        (["NA", "", "N/A", None], ["NA", "(missing)", "(missing)", "(missing)"]),
        (["all", "Other", "new"], ["all (Tier)", "Other (Tier)", "new (Tier)"]),
        (["(missing)", None], ["(missing) (Tier)", "(missing)"]),
        (["all", "all (Tier)"], ["all (Tier) (Tier)", "all (Tier)"]),
        (["=1+1", "<b>x</b>", "^a.*$"], ["=1+1", "<b>x</b>", "^a.*$"]),
    ],
)
def test_values_become_segment_names(values, expected):
    log = import_tiers([(f"c{index}", value) for index, value in enumerate(values)])
    assert log.consumers["segment"].to_list() == expected


def test_values_with_fewest_purchases_are_pooled():
    rows = [(f"c{index}", f"t{index}") for index in range(30) for _ in range(index + 1)]
    kept = [f"t{index}" for index in range(30 - MAX_SEGMENTS, 30)]
    assert import_tiers(rows).consumers["segment"].to_list() == ["(other)"] * 18 + kept


def test_segment_column_keeps_its_other_role():
    orders = ORDERS.with_columns(status=pl.Series(["paid", "cancelled", "shipped"]))
    log = market.import_history(orders, segment="status")
    assert get_segments(log) == {"1": "paid", "3": "shipped"}
    assert log.purchases.equals(market.import_history(orders).purchases)


def test_segmenting_by_currency_still_asks_about_mixed_currencies():
    orders = ORDERS.with_columns(price=2.5, currency=pl.Series(["EUR", "GBP", "EUR"]))
    with pytest.raises(InputError, match="several currencies"):
        market.import_history(orders, segment="currency")


@pytest.mark.parametrize(
    ("text", "segment"),
    [
        ("customer_id,Country\n1,France\n2,Spain\n9,Peru\n", None),
        ("id;Name;Loyalty tier\n2.0;Bo;Spain\n1.0;Al;France\n", None),
        ("email,user_id,Land\na@b.c,1,France\nd@e.f,2,Spain\n", "land"),
        ("id,Customer ID,Land\n1,2,Spain\n2,1,France\n3,9,Peru\n", "Land"),
        ("Customers\n\nid,Land\n1,France\n1,France\n\n2,Spain\n3,\n", "Land"),
        ("1,F,France\n2,M,Spain\n", 3),
    ],
)
def test_consumer_file_equals_column_of_history(tmp_path, text, segment):
    orders = ORDERS.with_columns(Land=pl.Series(["France", "Spain", None]))
    expected = market.import_history(orders, segment="Land")
    assert get_segments(expected) == {"1": "France", "2": "Spain", "3": "(missing)"}
    assert_same_events(import_consumer_file(tmp_path, text, segment=segment), expected)


@pytest.mark.parametrize(
    ("text", "segment", "message"),
    [
        ("id,Country\n1,France\n", "Contry", "customers.csv: unknown segment column .* 'Country'"),
        ("id,Name,Country\n1,Al,France\n", None, "pass --segment .* 'Name', 'Country'"),
        ("id,Country\nC1,France\n", None, "no id in 'id', such as 'C1', is among"),
        ("id,Country\n", "Country", "customers.csv: the file has no rows of data"),
        ("Kunde,Country\n1,France\n", "Country", "no column is named as the consumer's id"),
        ("id,Country\n1,\n9,Peru\n", "Country", "no consumer has a value in 'Country'"),
    ],
)
def test_invalid_consumer_file_is_rejected(tmp_path, text, segment, message):
    with pytest.raises(InputError, match=message):
        import_consumer_file(tmp_path, text, segment=segment)
