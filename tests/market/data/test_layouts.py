"""One ledger imports to the same purchases and revenue in every layout, or raises a question."""

import json
from datetime import date, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import event, given
from hypothesis import strategies as st

import market
from market.data.import_report import AmbiguousInputError

PRICES = {"mug": 12.40, "jug": 31.00, "pot": 57.80, "tin": 6.20}
ORDER_COLUMNS = [
    "order_id",
    "customer_id",
    "order_date",
    "order_discount",
    "order_refund",
    "shipping",
    "grand_total",
]
ORDERS = st.lists(
    st.fixed_dictionaries(
        {
            "consumer": st.sampled_from(["ann", "bo", "cy"]),
            "quantities": st.dictionaries(
                st.sampled_from(sorted(PRICES)), st.integers(1, 4), min_size=1
            ),
            "discount_rate": st.sampled_from([0, 0, 0.1, 0.25]),
            "refund_share": st.sampled_from([0, 0, 0.5, 1]),
        }
    ),
    min_size=1,
    max_size=6,
)
FIRST_ORDER = {
    "consumer": "di",
    "quantities": {"mug": 2, "pot": 1},
    "discount_rate": 0,
    "refund_share": 0,
}
DISCOUNT_FORMS = [
    "discount_amount",
    "unit_discount",
    "discount_pct",
    "order_discount",
    "line_total",
    "Bezahlt",
]
REFUND_FORMS = ["order_refund", "refund_amount", "negative price", "order row"]
SHAPES = ["one file", "shards", "overlapping files", "two tables", "nested JSON", "nested Parquet"]


def build_lines(orders, discount_form, refund_form, has_totals):
    """Return the rows of a flat export, and the expected (quantity, revenue) by order and item."""
    rows = []
    expected = {}
    for index, order in enumerate(orders):
        rate = order["discount_rate"]
        share = order["refund_share"]
        gross = sum(PRICES[item] * quantity for item, quantity in order["quantities"].items())
        paid = gross * (1 - rate)
        header = {"order_id": f"o{index}", "customer_id": order["consumer"]}
        header["order_date"] = str(date(2024, 1, 1) + timedelta(index))
        totals = {"shipping": 4.95, "grand_total": paid + 4.95} if has_totals else {}
        for item, quantity in order["quantities"].items():
            price = PRICES[item]
            total = price * quantity * (1 - rate)
            discounts = [
                price * quantity * rate,
                price * rate,
                100 * rate,
                gross * rate,
                total,
                total,
            ]
            row = header | totals | {"sku": item, "quantity": quantity, "unit_price": price}
            row[discount_form] = discounts[DISCOUNT_FORMS.index(discount_form)]
            refunds = {"order_refund": paid * share, "refund_amount": total * share}
            rows.append(
                row | ({refund_form: refunds[refund_form]} if refund_form in refunds else {})
            )
            if share and refund_form == "negative price":
                rows.append(
                    header
                    | totals
                    | {"sku": item, "quantity": quantity, "unit_price": -total * share / quantity}
                )
            if share < 1:
                expected[f"o{index}", item] = (quantity, total * (1 - share))
        if share and refund_form == "order row":
            rows.append(header | totals | {"quantity": 1, "unit_price": -paid * share})
    return pl.DataFrame(rows, infer_schema_length=None).with_columns(
        pl.col(pl.Float64).round(6)
    ), expected


def write_files(rows, shape, directory):
    order_columns = [name for name in ORDER_COLUMNS if name in rows]
    orders = rows.group_by("order_id", maintain_order=True).agg(
        pl.col(order_columns[1:]).max(), lines=pl.struct(pl.exclude(order_columns))
    )
    middle = len(rows) // 2
    tables = {
        "one file": [rows],
        "shards": [rows[:middle], rows[middle:, ::-1]],
        "overlapping files": [rows[: middle + 1], rows[middle - 1 :]],
        "two tables": [orders.drop("lines"), rows.drop(order_columns[1:])],
    }
    for index, table in enumerate(tables.get(shape, [])):
        table.write_csv(directory / f"{index}.csv")
    if shape == "nested JSON":
        orders.write_json(directory / "orders.json")
    if shape == "nested Parquet":
        orders.write_parquet(directory / "orders.parquet")


@given(
    orders=ORDERS,
    forms=st.tuples(st.sampled_from(DISCOUNT_FORMS), st.sampled_from(REFUND_FORMS), st.booleans()),
    shape=st.sampled_from(SHAPES),
    seed=st.integers(0, 9),
)
def test_every_layout_imports_same_ledger(orders, forms, shape, seed):
    rows, expected = build_lines([FIRST_ORDER, *orders], *forms)
    with TemporaryDirectory() as directory:
        write_files(rows.sample(fraction=1, shuffle=True, seed=seed), shape, Path(directory))
        try:
            log = market.import_history(directory, allow_drops="cancellation")
        except AmbiguousInputError as error:
            event("question")
            assert forms[0] in error.flags or forms[1] in error.flags
            return
    purchases = log.purchases.select("order", "item", "quantity", "price").rows()
    labels = log.items["label"]
    actual = {
        (order, labels[item]): (quantity, quantity * price)
        for order, item, quantity, price in purchases
    }
    assert actual == {key: pytest.approx(value, abs=1e-4) for key, value in expected.items()}
    money = log.manifest.details["money"]
    assert money["read"] - sum(money["dropped"].values()) == pytest.approx(money["revenue"])


@pytest.mark.parametrize("form", ["frame", "pandas", "JSON"])
def test_parallel_lists_are_expanded_together(tmp_path, form):
    baskets = [
        {"user": "u", "sku": ["a", "b"], "qty": [1, 3], "tags": ["x", "y", "z"]},
        {"user": "v", "sku": ["b"], "qty": [2], "tags": []},
    ]
    (file := tmp_path / "baskets.jsonl").write_text("\n".join(map(json.dumps, baskets)))
    source = {"frame": pl.DataFrame(baskets), "pandas": pd.DataFrame(baskets), "JSON": file}[form]
    purchases = market.import_history(source).purchases
    assert purchases.select("consumer", "item", "quantity").rows() == [
        (0, 0, 1),
        (0, 1, 3),
        (1, 1, 2),
    ]


def test_only_list_with_items_is_expanded(tmp_path):
    lines = [{"product": {"id": "a"}, "price": 5}, {"product": {"id": "b"}, "price": 7}]
    order = {"customer": {"id": 1}, "notes": [{"text": "x"}, {"text": "y"}], "lines": lines}
    (tmp_path / "o.json").write_text(json.dumps({"orders": [order]}))
    assert market.import_history(tmp_path).purchases["price"].to_list() == [5, 7]


def test_chain_of_tables_is_joined(tmp_path):
    (tmp_path / "lines.csv").write_text("id,order_id,sku\n1,2,a\n2,2,b\n3,1,a\n4,9,a\n")
    (tmp_path / "orders.csv").write_text("id,customer_id\n1,x\n2,y\n3,y\n")
    (tmp_path / "people.csv").write_text("customer_id,customer_unique_id\nx,ann\ny,bo\n")
    log = market.import_history(tmp_path)
    assert log.consumers["label"].gather(log.purchases["consumer"]).to_list() == ["bo", "bo", "ann"]
    assert log.manifest.details["dropped"] == {"no consumer": 1}
    assert "orders.csv match no line" in log.manifest.details["notes"][0]


def write_workbook(path, sheets):
    with xlsxwriter.Workbook(path) as workbook:
        for name, lines in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, line in enumerate(lines.split()):
                sheet.write_row(index, 0, line.split(","))
    return path


def get_buyers(log):
    return log.consumers["label"].gather(log.purchases["consumer"]).to_list()


@pytest.mark.parametrize("file_name", ["shop.xlsx", "orders.xlsx"])
def test_reference_column_selects_sheet_by_name(tmp_path, file_name):
    sheets = {
        "Lines": "order_id,sku 1,a 1,b 2,a",
        "Customers": "id,customer_unique_id 1,ann 2,bo",
        "Orders": "id,customer_id 1,2 2,1",
    }
    log = market.import_history(write_workbook(tmp_path / file_name, sheets))
    assert sorted(get_buyers(log)) == ["ann", "bo", "bo"]


def test_reference_column_selects_only_other_sheet_by_file_name(tmp_path):
    sheets = {"Lines": "order_id,sku 1,a 1,b 2,a", "Sheet2": "id,customer_id 1,bo 2,ann"}
    log = market.import_history(write_workbook(tmp_path / "orders.xlsx", sheets))
    assert sorted(get_buyers(log)) == ["ann", "bo", "bo"]


def test_table_without_unique_key_is_rejected(tmp_path):
    (tmp_path / "lines.csv").write_text("order_id,sku\n1,a\n")
    (tmp_path / "orders.csv").write_text("order_id,customer_id\n1,x\n1,y\n")
    with pytest.raises(market.InputError, match=r"orders.csv .* no unique key .*--query"):
        market.import_history(tmp_path)
