"""The revenue and margin of a market's purchases, against values derived by hand."""

import attrs
import polars as pl
import pytest

import market
from market.log.schema import TABLES, fill_purchase_defaults
from tests.market.model.support import ScriptedSlates, load_fixed_scenario
from tests.support import get_metric_series, load_small_scenario


def test_revenue_margin_and_conversion_follow_purchases():
    scenario = load_fixed_scenario(
        [1, 1], steps=3, items__price=10, items__margin=0.25, consumers__basket=1000, site__slate=2
    )
    log = market.run(scenario, ScriptedSlates([0, 1], [-1, -1], [0, -1]))
    assert get_metric_series(log, "revenue") == [600, 0, 300]
    assert get_metric_series(log, "margin") == [150, 0, 75]
    assert get_metric_series(log, "conversion") == [1, 0, 1]
    with pytest.raises(market.InputError, match="has no prices"):
        market.metrics(market.run(load_small_scenario()), "revenue")


def test_imported_revenue_is_quantity_times_price_paid():
    log = market.run(
        load_fixed_scenario([1], steps=1, consumers__count=3, items__price=10, items__margin=0.5)
    )
    orders = log.purchases.with_columns(
        quantity=pl.Series([2, 1, 3]), price=pl.Series([8.0, 9.0, None])
    )
    tables = {table: [log.scan(table)] for table in TABLES}
    tables["purchases"] = [fill_purchase_defaults(orders.lazy(), log.items["price"])]
    imported = market.Log(attrs.evolve(log.manifest, kind="import"), None, tables)
    assert get_metric_series(imported, "revenue") == [2 * 8 + 9 + 3 * 10]
    assert get_metric_series(imported, "margin") == [6 * 5]
    with pytest.raises(market.InputError, match="has no record of who has left"):
        market.metrics(imported, "retention")
