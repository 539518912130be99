"""The rows that `import_history` keeps and drops, its notes, and the resulting log."""

import json
import re
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import market
from market.data import history_import, recording
from strategies._utils.errors import InputError
from tests.support import assert_same_events

START = datetime(2024, 1, 3)  # a Wednesday
ORDERS = """\
InvoiceNo,StockCode,Description,Quantity,InvoiceDate,UnitPrice,CustomerID
1,10,MUG,2,2024-01-01 09:00,3.0,17850.0
1,10,MUG,1,2024-01-01 09:00,6.0,17850.0
1,11,CUP,4,2024-01-01 09:00,1.0,17850.0
1,POST,POSTAGE,1,2024-01-01 09:00,5.0,17850.0
2,10,MUG,1,2024-01-02 09:00,3.0,
3,10,MUG,5,2024-01-02 10:00,3.0,17850.0
C4,11,CUP,-4,2024-01-03 09:00,1.0,17850.0
C4,10,mug?,-2,2024-01-03 09:00,3.0,17850.0
5,12,JUG,1,2024-01-04 09:00,9.0,12.0
"""


def make_frame(header, *rows):
    return pl.DataFrame(list(rows), header.split(), orient="row")


def get_day(offset):
    return START + timedelta(days=offset)


def get_dropped_rows(log):
    return log.manifest.details["dropped"]


@pytest.fixture
def orders(tmp_path):
    (tmp_path / "orders.csv").write_text(ORDERS)
    return tmp_path / "orders.csv"


def test_id_labels_are_preserved_in_all_output(cli):
    Path("r.csv").write_text("user,item,rating\n007,007,1\n7,7,2\nNA,NA,3\n")
    assert cli("import", "r.csv", "--out", "log").code == 0
    events = map(json.loads, cli("events", "log", "--format", "json").out.splitlines())
    purchases = {
        e["consumer"]: (e["item"], e["rating"]) for e in events if e["event"] == "purchase"
    }
    assert purchases == {"007": ("007", 1), "7": ("7", 2), "NA": ("NA", 3)}
    by_item = json.loads(cli("metrics", "log", "--by", "item", "--format", "json").out)
    assert {row["item"] for row in by_item} == {"007", "7", "NA"}
    assert "consumer=7" not in cli("events", "log", "--consumer", "007").out


@pytest.mark.parametrize("lines", ["u,a,4,100\nu,a,1.5,200", "u,a,1.5,200\nu,a,4,100"])
def test_duplicate_rating_keeps_latest(cli, lines):
    Path("r.csv").write_text(f"user,item,rating,timestamp\n{lines}\n")
    assert "-1  rated twice" in cli("import", "r.csv", "--out", "log").out
    assert market.read_log("log").purchases["rating"].to_list() == [1.5]


def test_positional_mapping_is_printed_and_flags_override_it(cli):
    Path("r.csv").write_text("10,1\n20,1\n")
    output = cli("import", "r.csv", "--out", "one").out
    assert "no header" in output
    assert "consumer   column 1" in output
    assert market.read_log("one").consumers["label"].to_list() == ["10", "20"]
    assert "consumer   column 2" in cli("import", "r.csv", "--item", 1, "--out", "two").out
    assert market.read_log("two").consumers["label"].to_list() == ["1"]


def test_zero_rating_is_kept():
    log = market.import_history(make_frame("user item rating", ("u", "a", 0), ("u", "b", 10)))
    assert log.purchases["rating"].to_list() == [0, 10]
    assert (log.manifest.feedback, log.manifest.details["scale"]) == ("ratings", [0, 10])


def test_constant_rating_imports_as_purchases():
    log = market.import_history(
        make_frame("user item rating day", *[("u", "a", 1, get_day(n)) for n in (0, 1)])
    )
    assert log.manifest.feedback == "purchases"
    assert log.purchases["rating"].to_list() == [None, None]


def test_sparsely_rated_orders_import_as_purchases_unless_rating_is_specified():
    rows = make_frame(
        "user item qty rating", ("u", "a", 1, 5), ("u", "b", 1, 2), ("u", "c", 1, None)
    )
    assert len(market.import_history(rows).purchases) == 3
    assert get_dropped_rows(market.import_history(rows, rating="rating")) == {"no rating": 1}


def test_history_without_times_has_one_step_and_keeps_last_rating():
    log = market.import_history(make_frame("user item rating", ("u", "a", 4), ("u", "a", 2)))
    assert log.purchases.select("step", "rating", "time").rows() == [(1, 2, None)]
    assert (log.manifest.details["step"], log.complete) == (None, True)


def test_order_lines_are_merged_and_reduced_by_returns(orders):
    log = market.import_history(orders, exclude="POST")
    assert log.purchases.select(
        "step", "consumer", "item", "quantity", "price", "order"
    ).rows() == [
        (1, 1, 0, 3, 4, "1"),
        (2, 1, 0, 3, 3, "3"),
        (4, 0, 1, 1, 9, "5"),
    ]
    assert log.visits.select("step", "consumer").rows() == [(1, 1), (2, 1), (4, 0)]
    assert log.consumers.select("label", "joined").rows() == [("12.0", 4), ("17850.0", 1)]
    assert log.items.select("label", "title", "launched", "price").rows() == [
        ("10", "MUG", 1, 3.5),
        ("12", "JUG", 4, 9),
    ]
    assert get_dropped_rows(log) == {
        "cancellation": 2,
        "cancelled later": 1,
        "excluded code": 1,
        "merged within an order": 1,
        "no consumer": 1,
    }


@pytest.mark.slow
def test_postage_is_dropped_unless_exclude_is_none(cli, orders):
    output = cli("import", orders, "--out", "log").out
    assert re.search(r"-1  postage or fee +-5.00", output) and "POST: POSTAGE, in 1" in output
    assert_same_events(market.read_log("log"), market.import_history(orders, exclude="POST"))
    assert "Note" not in cli("import", orders, "--exclude", "none", "--out", "all").out
    assert "POST" in market.read_log("all").items["label"]
    assert "POST" in market.import_history(orders, exclude="12,none").items["label"]
    assert "no item 'PSOT' to exclude" in cli("import", orders, "--exclude", "12,PSOT").out


def make_history_with_item(code, title, buyer_count=1):
    """Return 40 products with two sales each, and the item `code` with `buyer_count` sales."""
    products = [(f"u{n % 7}", f"{100 + n // 2}", f"Mug {n // 2}") for n in range(80)]
    return make_frame(
        "user item title", *products, *[(f"v{n}", code, title) for n in range(buyer_count)]
    )


@pytest.mark.parametrize(
    ("code", "title", "is_kept"),
    [
        ("7", "Express Delivery", False),
        ("7", "Shipping & Handling", False),
        ("shipping_fee", None, False),
        ("M", "Manual", False),
        ("7", "Manual", True),
        ("7", "Postage stamp album", True),
        ("PRAM", "Baby carriage", True),
    ],
)
def test_charge_is_detected_by_title_and_code(code, title, is_kept):
    log = market.import_history(make_history_with_item(code, title))
    assert (code in log.items["label"]) == is_kept
    assert len(log.consumers) == (8 if is_kept else 7)


def test_frequent_possible_charge_is_ambiguous():
    rows = make_history_with_item("7", "Delivery", buyer_count=9)
    with pytest.raises(InputError, match=r"(?s)7: Delivery, in 9.*--exclude 7.*--exclude none"):
        market.import_history(rows)
    assert len(market.import_history(rows, exclude="7").items) == 40
    assert len(market.import_history(rows, exclude="none").items) == 41


def test_return_reverses_order_with_same_id():
    rows = [("u", "a", 1, "first", get_day(0)), ("u", "a", 1, "second", get_day(1))]
    rows.append(("u", "a", -1, "first", get_day(2)))
    log = market.import_history(make_frame("user item qty order date", *rows))
    assert log.purchases["order"].to_list() == ["second"]


def test_status_on_first_line_applies_to_whole_order():
    rows = [
        ("u", "a", "voided", get_day(0)),
        ("u", "b", None, get_day(0)),
        ("u", "c", None, get_day(1)),
    ]
    log = market.import_history(make_frame("email sku financial_status created_at", *rows))
    assert log.items["label"].to_list() == ["c"]


def test_margin_is_computed_from_cost(orders):
    items = make_frame("sku price cost", ("10", "99", "1.25"), ("12", "from 5", "n/a"))
    log = market.import_history(orders, items=items, exclude=["POST"])
    assert log.items.select("price", "margin").rows() == [(3.5, 2.25), (9, None)]


def test_duplicate_file_is_counted_once(orders):
    duplicated = market.import_history([orders, orders])
    assert_same_events(duplicated, market.import_history(orders))
    assert get_dropped_rows(duplicated)["also in another file"] == 8


def test_integer_and_float_forms_of_id_are_unified():
    log = market.import_history(make_frame("user item", ("5", "a"), ("5.0", "b"), ("05", "a")))
    assert log.consumers["label"].to_list() == ["5", "05"]


def test_note_distinguishes_unicode_forms_of_id():
    log = market.import_history(make_frame("user item", ("u", "caf\xe9"), ("v", "cafe\u0301")))
    assert len(log.items) == 1
    assert r"'cafe\u0301' and 'caf\xe9'" in log.manifest.details["notes"][-1]


def test_emails_and_categories_ignore_case():
    rows = [("Bo@x.example", "a", "TOYS"), ("bo@x.example", "b", "Toys"), ("Bo", "c", "Toys")]
    log = market.import_history(make_frame("email item category", *rows, ("bo", "c", "Toys")))
    assert log.consumers["label"].to_list() == ["Bo", "bo", "Bo@x.example"]
    assert log.items["category"].to_list() == ["Toys"] * 3


@pytest.mark.parametrize(
    ("ids", "expected"),
    [("NA 1 2", "1 2"), ("NA NA u1 N/A nan --", "u1"), ("NA NA JB", "JB NA")],
)
def test_word_for_missing_id_is_not_consumer(ids, expected):
    rows = pl.DataFrame({"user": ids.split(), "item": "a"})
    log = market.import_history(rows, allow_drops="no-consumer")
    assert log.consumers["label"].to_list() == expected.split()


def test_randomized_ratings_are_marked(cli):
    rows = make_frame("user item rating", ("u", "a", 4), ("u", "b", 2))
    rows.write_csv("r.csv")
    assert cli("import", "r.csv", "--randomized", "--out", "log").code == 0
    assert market.read_log("log").manifest.details["randomized"] is True
    assert market.import_history(rows).manifest.details["randomized"] is False
    assert_same_events(market.read_log("log"), market.import_history(rows))


def test_randomized_purchases_are_rejected():
    with pytest.raises(InputError, match=r"--randomized needs an outcome.*--impressions"):
        market.import_history(make_frame("user item", ("u", "a")), randomized=True)


def test_guest_placeholder_id_adds_note():
    rows = pl.DataFrame({"user": ["0"] * 9 + ["1", "2", "NULL"], "item": range(12)})
    assert "--exclude-consumer=0" in market.import_history(rows).manifest.details["notes"][-1]
    log = market.import_history(rows, exclude_consumers="0")
    assert get_dropped_rows(log) == {"excluded consumer": 9, "no consumer": 1}


ORDER_LINES = st.lists(
    st.tuples(st.sampled_from("uv"), st.sampled_from("ab"), st.integers(-3, 3), st.integers(0, 4)),
    max_size=14,
)


@given(ORDER_LINES)
def test_returns_reverse_latest_units_for_any_row_order(lines):
    lines = [("w", "a", 1, 0), *lines]
    units_by_pair = {}
    for consumer, item, quantity, offset in sorted(lines, key=lambda line: (line[3], line[2] < 0)):
        units = units_by_pair.setdefault((consumer, item), [])
        units[:] = units + [get_day(offset)] * quantity if quantity >= 0 else units[:quantity]
    expected = {
        (*pair, time, units.count(time)) for pair, units in units_by_pair.items() for time in units
    }
    rows = make_frame("user item qty date", *[(*line[:3], get_day(line[3])) for line in lines])
    log = market.import_history(
        rows.with_columns(price=2), allow_drops=["zero quantity", "cancellation"]
    )
    purchases = [e for e in market.events(log) if e["event"] == "purchase"]
    assert {(e["consumer"], e["item"], e["time"], e["quantity"]) for e in purchases} == expected
    assert len(purchases) + sum(get_dropped_rows(log).values()) == len(lines)
    money = log.manifest.details["money"]
    assert money["revenue"] == 2 * sum(map(len, units_by_pair.values()))
    assert money["read"] - sum(money["dropped"].values()) == pytest.approx(money["revenue"])


def test_batch_size_does_not_change_events(orders, tmp_path, monkeypatch):
    expected = market.import_history(orders)
    monkeypatch.setattr(history_import, "_BATCH_ROWS", 2)
    monkeypatch.setattr(recording, "FLUSH_ROWS", 1)
    market.import_history(orders, tmp_path / "log")
    assert_same_events(market.read_log(tmp_path / "log"), expected)


def test_metrics_command_lists_unavailable_metrics(cli, orders):
    cli("import", orders, "--out", "log")
    assert "no true tastes: ndcg, precision" in cli("metrics", "log").err
    for by in "item", "visit", "cohort":
        assert cli("metrics", "log", "--metric", "all", "--by", by).code == 0
    assert market.metrics("log", "purchases")["value"].to_list() == [1, 1, 0, 1]


def read_report_without_library(path):
    """Return the report's HTML with its charts, but without the embedded chart library."""
    return re.sub(r"<script>.*?</script>", "", path.read_text(), count=1, flags=re.DOTALL)


def test_report_shows_time_range_and_parsing_details(orders):
    page = read_report_without_library(
        market.report(market.import_history(orders, exclude="POST"), orders.parent / "r.html")
    )
    assert "4 steps of 1 day, from 2024-01-01 to 2024-01-04" in page
    indices = [
        page.index(words) for words in ("Step by step", "CustomerID", "excluded code", "Absent")
    ]
    assert indices == sorted(indices)


def test_report_of_ratings_uses_rating_terms(tmp_path):
    log = market.import_history(make_frame("user item rating", ("u", "a", 4), ("u", "b", 2)))
    page = read_report_without_library(market.report(log, tmp_path / "r.html"))
    assert "2 ratings; 1 consumer and 2 items" in page
    assert "there are no times" in page
    assert not re.search(
        "(?i)purchase|sales|seller", re.sub("(?s)Absent metrics.*?</table>", "", page)
    )


def test_non_empty_output_directory_is_unchanged(cli, orders):
    result = cli("import", orders, "--out", ".")
    assert result.code == 2
    assert "is not an empty directory" in result.err
    assert [file.name for file in Path().iterdir()] == ["orders.csv"]


def test_line_total_is_converted_to_unit_price():
    rows = make_frame("user item qty paid", ("u", "a", 4, 10.0), ("u", "b", None, 3.0))
    log = market.import_history(rows, total="paid")
    assert log.purchases.select("quantity", "price").rows() == [(4, 2.5), (1, 3)]


def test_seller_is_read_from_item_file():
    items = make_frame("sku brand manufacturer_id", ("a", "Private", 69))
    log = market.import_history(make_frame("user item", ("u", "a"), ("u", "b")), items=items)
    assert log.items["seller"].to_list() == ["69", None]
